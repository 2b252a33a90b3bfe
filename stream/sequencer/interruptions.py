"""Events that change what is in doubt. The batch ends before one, so that the engine can see to it."""

from typing import Any

from warptape.kernels import records
from warptape.kernels.features.spec import DAY_NS
from warptape.kernels.native.jit import rare_subroutine, subroutine
from warptape.stream.clock import is_believed
from warptape.stream.sequencer.bars import UNUSABLE, is_late_history, is_unfit_history, use_of_stand_in
from warptape.stream.sequencer.intervals import interval_of
from warptape.stream.sequencer.layout import (
    BARS_LOST,
    BOOK_UNKNOWN,
    BOOKS_MAX,
    FROM_SAME_BARS,
    GAP_ENDS,
    NEVER,
    OLD_TIMES_BEGIN,
    STAND_INS_BEGIN,
    instrument_at,
    length_at,
    series_of,
)
from warptape.stream.sequencer.orders import interruption_by_order

_OLD_BEFORE_TS = 400 * DAY_NS  # the first bars of a later start lie wholly after 0


@subroutine
def interruption_by(sequencer: Any, event: Any) -> int:
    """0 if there is none, as there no longer is once the engine has seen to it."""
    instrument = instrument_at(sequencer.instruments, event.instrument)
    if event.ts < _OLD_BEFORE_TS and _is_first(sequencer, event):
        return OLD_TIMES_BEGIN
    if event.flags & records.STAND_IN:
        return int(_by_stand_in(sequencer, instrument, event))
    if event.kind == records.LEVEL and not instrument.has_book and sequencer.book_count < BOOKS_MAX:
        is_known = event.flags & records.STARTS_SNAPSHOT or instrument.flags & records.STALE_BOOK
        if not is_known:
            return BOOK_UNKNOWN
    cause = interruption_by_order(sequencer, instrument, event) if event.kind == records.ORDER else 0
    if cause:
        return int(cause)
    if event.kind == records.BAR and event.flags & records.WARM_UP:
        return int(_by_history(sequencer, instrument, event))
    if event.flags & records.WARM_UP or not is_believed(event):
        return 0
    if ends_gap(sequencer, event):
        return GAP_ENDS
    if event.ts <= sequencer.idle_until_ts and _was_outrun(sequencer, instrument, event):
        return BARS_LOST
    if sequencer.mixes_clocks and early_end(sequencer, event) > max(instrument.gap_until_ts, 0):
        return BARS_LOST
    return 0


@subroutine
def ends_gap(sequencer: Any, event: Any) -> bool:
    """For news of the market, or a clock that stands for some."""
    is_live = not event.flags & (records.WARM_UP | records.STAND_IN) and is_believed(event)
    is_after = event.ts >= max(sequencer.greatest_ts, sequencer.gap_open_until_ts)
    return bool(sequencer.gap_open_until_ts and is_live and is_after)


@rare_subroutine
def early_end(sequencer: Any, event: Any) -> int:
    """The end of its instrument's bar that a silence closed, if the event would otherwise be first."""
    after_ts = max(sequencer.idle_from_ts, event.ts - sequencer.grace_ns)
    for length in range(sequencer.length_count):
        series = series_of(sequencer, event.instrument, length)
        if series.grade != FROM_SAME_BARS and after_ts < series.closed_ts <= sequencer.idle_until_ts:
            return int(series.closed_ts)
    return 0


@rare_subroutine
def _is_first(sequencer: Any, event: Any) -> bool:
    newcomer = instrument_at(sequencer.instruments, sequencer.instruments_max)
    return bool(is_believed(event) and not (sequencer.greatest_ts or newcomer.reached_ts))


@rare_subroutine
def _by_stand_in(sequencer: Any, instrument: Any, event: Any) -> int:
    if not instrument.takes_stand_ins:
        return STAND_INS_BEGIN
    for length in range(sequencer.length_count if instrument.gap_until_ts != NEVER else 0):
        is_taken = is_believed(event) and use_of_stand_in(sequencer, length, event) != UNUSABLE
        if length_at(sequencer.lengths, length).is_used and not is_taken:
            return BARS_LOST
    return 0


@rare_subroutine
def _by_history(sequencer: Any, instrument: Any, event: Any) -> int:
    """A length misses history that comes too late, or that it cannot use while it has none of its own."""
    for length in range(sequencer.length_count if instrument.gap_until_ts != NEVER else 0):
        setting, series = length_at(sequencer.lengths, length), series_of(sequencer, event.instrument, length)
        is_unfit = is_unfit_history(setting, event) and not (series.closed_ts or series.source_end_ts)
        if setting.is_used and (is_unfit or is_late_history(sequencer, length, event)):
            return BARS_LOST
    return 0


@rare_subroutine
def _was_outrun(sequencer: Any, instrument: Any, event: Any) -> bool:
    """Whether a silence closed the event's bar. That was then a stall, and no lack of events."""
    is_in_bars = event.kind == records.TRADE or event.kind == records.BAR
    for length in range(sequencer.length_count):
        setting = length_at(sequencer.lengths, length)
        if setting.is_used and (is_in_bars or setting.reads_ticks):
            end_ts = interval_of(
                sequencer, length, event.ts - (event.kind == records.BAR), event.flags
            ).end_ts
            if max(sequencer.idle_from_ts, instrument.gap_until_ts) < end_ts <= sequencer.idle_until_ts:
                return True
    return False

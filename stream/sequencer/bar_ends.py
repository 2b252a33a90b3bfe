"""A bar closes after its end, by the grace. A step at the end keeps the tick features as they stood then."""

from typing import Any

from warptape.kernels.native.addresses import ints_at
from warptape.kernels.native.jit import rare_subroutine, subroutine
from warptape.kernels.records import LENGTH_INDEX, NO_PLACE
from warptape.kernels.triggers import BAR_END
from warptape.stream.sequencer import layout
from warptape.stream.sequencer.intervals import interval_of
from warptape.stream.sequencer.steps import add_bar_step


@subroutine
def pass_bar_ends(sequencer: Any, slot: int, ts: int, flags: int) -> None:
    """Call before an instrument's event at that time."""
    if ts >= layout.instrument_at(sequencer.instruments, slot).next_end_ts:
        _add_ends(sequencer, slot, ts, flags)


@subroutine
def expect_end(sequencer: Any, slot: int, length: int, bar: Any, is_off_grid: bool) -> None:
    """A vendor's bar has come that will close later."""
    series = layout.series_of(sequencer, slot, length)
    instrument = layout.instrument_at(sequencer.instruments, slot)
    if layout.length_at(sequencer.lengths, length).reads_ticks and bar.end_ts > instrument.reached_ts:
        series.next_start_ts, series.next_end_ts, series.next_flags = bar.start_ts, bar.end_ts, bar.flags
        series.is_off_grid = is_off_grid
        instrument.next_end_ts = min(instrument.next_end_ts, bar.end_ts)


@subroutine
def forget_next_end(sequencer: Any, slot: int, length: int) -> None:
    """Its bars are to come from another source."""
    series = layout.series_of(sequencer, slot, length)
    instrument = layout.instrument_at(sequencer.instruments, slot)
    if series.is_off_grid:
        series.is_off_grid = False
        series.next_end_ts = series.kept_end_ts = instrument.next_end_ts = instrument.reached_ts


@rare_subroutine
def place_of_end(sequencer: Any, slot: int, length: int, end_ts: int) -> int:
    for place in range(sequencer.open_bars_max):
        if layout.kept_end_of(sequencer, slot, length, place).ts == end_ts:
            return place
    return NO_PLACE


@rare_subroutine
def _add_ends(sequencer: Any, slot: int, ts: int, flags: int) -> None:
    """Earliest first, as windows only move forward. An interval with no trade yet may get a straggler."""
    instrument = layout.instrument_at(sequencer.instruments, slot)
    while instrument.next_end_ts <= ts:
        earliest, earliest_ts = layout.NOBODY, layout.NEVER
        for length in range(sequencer.length_count):
            if not layout.length_at(sequencer.lengths, length).reads_ticks:
                continue
            series = layout.series_of(sequencer, slot, length)
            closed_ts = _closed_until(sequencer, series, length, ts)
            if series.next_end_ts <= closed_ts or series.next_end_ts == series.kept_end_ts:
                _expect_next(sequencer, slot, length, max(closed_ts, series.next_end_ts), flags)
            if series.next_end_ts < earliest_ts:
                earliest, earliest_ts = length, series.next_end_ts
        instrument.next_end_ts = earliest_ts
        if earliest_ts <= ts:
            _add_end(sequencer, slot, earliest)


@subroutine
def _closed_until(sequencer: Any, series: Any, length: int, ts: int) -> int:
    """No bar that ends by then is waited for. A vendor's may still come after the clock has passed it."""
    length_ns = layout.length_at(sequencer.lengths, length).length_ns
    oldest_ts = ts - (sequencer.grace_ns // length_ns + 2) * length_ns
    return int(max(oldest_ts, sequencer.clock_ts) if series.grade == layout.FROM_TRADES else oldest_ts)


@subroutine
def _expect_next(sequencer: Any, slot: int, length: int, after_ts: int, flags: int) -> None:
    series = layout.series_of(sequencer, slot, length)
    if series.is_off_grid:
        span_ns = series.next_end_ts - series.next_start_ts
        series.next_start_ts = after_ts - (after_ts - series.next_end_ts) % span_ns
        series.next_end_ts = series.next_start_ts + span_ns
    else:
        interval = interval_of(sequencer, length, after_ts, flags)
        series.next_start_ts, series.next_end_ts = interval.start_ts, interval.end_ts
        series.next_flags = flags


@subroutine
def _add_end(sequencer: Any, slot: int, length: int) -> None:
    series = layout.series_of(sequencer, slot, length)
    step = add_bar_step(sequencer, slot, BAR_END, series.next_start_ts, series.next_end_ts, series.next_flags)
    step.values[LENGTH_INDEX] = length
    step.place = series.end_count & sequencer.open_bars_max - 1
    kept = layout.kept_end_of(sequencer, slot, length, step.place)
    kept.ts = series.kept_end_ts = series.next_end_ts
    kept.flags = layout.instrument_at(sequencer.instruments, slot).flags
    series.end_count += 1
    for output in range(sequencer.output_count):
        ints_at(sequencer.row_indexes)[output * sequencer.steps_max + sequencer.step_count - 1] = -1

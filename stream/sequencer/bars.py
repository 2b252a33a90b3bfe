"""Building bars from trades or from the source's bars, and closing them when the clock says so."""

from math import inf
from typing import Any

from warptape.kernels.features.intervals import FROM_1970, IN_DAYS, IN_MONTHS
from warptape.kernels.features.spec import DAY_NS, HOUR_NS, MONTH_NS, WEEK_NS
from warptape.kernels.native.addresses import ints_at, row_at
from warptape.kernels.native.jit import rare_subroutine, subroutine
from warptape.kernels.records import (
    ADDS_VOLUME,
    AFTER_GAP,
    BAR_START_TS,
    CLOSE,
    DATED,
    FROM_EPOCH,
    HIGH,
    INCOMPLETE,
    LATE,
    LOW,
    NO_PLACE,
    NO_TIME,
    OPEN,
    OVERTAKEN,
    PRICE,
    SETS_HIGH_LOW,
    SETS_LAST,
    SIZE,
    STAND_IN,
    TIME_MIN_NS,
    UNCONFIRMED,
    VOLUME,
    WARM_UP,
    WITH_STAND_IN,
)
from warptape.kernels.triggers import BAR_CLASSES, BUILT_BAR, PASSED_BAR, TAKEN_BAR
from warptape.stream.sequencer.bar_ends import expect_end, forget_next_end, place_of_end
from warptape.stream.sequencer.intervals import interval_of, interval_of_dated, interval_of_days, own_interval
from warptape.stream.sequencer.layout import (
    FROM_LONGER_BARS,
    FROM_SAME_BARS,
    FROM_SHORTER_BARS,
    FROM_TRADES,
    LATE_BAR,
    NEVER,
    NO_FAULT,
    NOBODY,
    OWN_GRID,
    REVISED_BAR,
    due_at,
    instrument_at,
    kept_end_of,
    length_at,
    open_bar_of,
    series_of,
)
from warptape.stream.sequencer.steps import add_bar_step, add_rows, doubt_rows, row_of
from warptape.stream.sequencer.wall_clock import SHORTEST_DAY_NS

# What a vendor's bar that stands in for lost trades is good for.
UNUSABLE, AS_PART, AS_HISTORY = range(3)


@subroutine
def add_trade(sequencer: Any, length: int, event: Any, flags: int) -> bool:
    """Returns False if its bar has closed."""
    series = _series_graded(sequencer, length, event, FROM_TRADES)
    interval = interval_of(sequencer, length, event.ts, flags)
    if interval.end_ts <= max(sequencer.clock_ts, series.closed_ts):
        return False
    bar = open_bar(sequencer, interval, event.instrument, event.flags)
    price = event.values[PRICE]
    if flags & ADDS_VOLUME:
        bar.values[VOLUME] += event.values[SIZE]
    if flags & (SETS_HIGH_LOW | SETS_LAST):
        _widen(bar, price, price)
    if flags & SETS_LAST:
        _set_ends(bar, event.ts, price, price)
    return True


@rare_subroutine
def add_source_bar(sequencer: Any, length: int, event: Any, is_timely: bool) -> int:
    """Makes at most one step, so that the event has one row. Returns why it was not used, or NO_FAULT."""
    setting = length_at(sequencer.lengths, length)
    slot = event.instrument
    flags = 0 if is_timely else LATE
    fault = NO_FAULT
    start_ts = event[BAR_START_TS]
    ts = event.ts if is_timely else sequencer.greatest_ts
    if setting.is_used and is_timely:
        grade = _grade(ts - start_ts, setting)
        series = _series_graded(sequencer, length, event, grade)
        interval = _interval_for(sequencer, length, event, grade)
        is_late = interval.due_ts <= sequencer.clock_ts
        if grade < series.grade or is_unfit_history(setting, event):
            pass  # a finer source makes this instrument's bars
        elif event.ts <= max(series.source_end_ts, series.closed_ts):
            flags, fault = LATE, REVISED_BAR
        elif grade == FROM_SHORTER_BARS and is_late:
            flags, fault = LATE, LATE_BAR
        elif grade == FROM_SHORTER_BARS or (setting.is_shared and not is_late):
            series.source_end_ts = event.ts
            _hold(sequencer, length, interval, event, grade != FROM_SHORTER_BARS)
            if grade != FROM_SHORTER_BARS:
                return NO_FAULT
        else:
            sequencer.boundary += 1
            flags = LATE if setting.is_shared else 0
            _close(sequencer, slot, length, TAKEN_BAR, event, start_ts, ts, ts, event.received_ts, flags)
            return NO_FAULT
    step = _add_values(sequencer, slot, PASSED_BAR << BAR_CLASSES * length, event, start_ts, ts)
    instrument = instrument_at(sequencer.instruments, slot)
    seen_ts = max(ts, instrument.reached_ts)
    flags = flags | instrument.flags
    add_rows(sequencer, step, ts, seen_ts, event.received_ts, start_ts or FROM_EPOCH, event.flags, flags)
    return fault


@subroutine
def is_unfit_history(setting: Any, event: Any) -> bool:
    """Whether it is a past bar that ours cannot be joined from, as when it was fetched for other features."""
    span_ns = max(event.ts - event[BAR_START_TS], 1)
    straddles = setting.counting == FROM_1970 and setting.length_ns % span_ns != 0
    is_unfit = straddles or setting.is_filled or _grade(span_ns, setting) == FROM_LONGER_BARS
    return bool(event.flags & WARM_UP and is_unfit)


@rare_subroutine
def is_late_history(sequencer: Any, length: int, event: Any) -> bool:
    """Whether it is a past bar that would be part of one of ours, had the clock not passed that already."""
    series = series_of(sequencer, event.instrument, length)
    grade = _grade(event.ts - event[BAR_START_TS], length_at(sequencer.lengths, length))
    if grade != FROM_SHORTER_BARS or event.ts <= max(series.source_end_ts, series.closed_ts):
        return False
    return bool(_interval_for(sequencer, length, event, grade).due_ts <= sequencer.clock_ts)


@rare_subroutine
def use_of_stand_in(sequencer: Any, length: int, event: Any) -> int:
    setting, series = length_at(sequencer.lengths, length), series_of(sequencer, event.instrument, length)
    if not setting.is_used or event.ts <= series.closed_ts:
        return UNUSABLE
    interval = interval_of(sequencer, length, event.ts - 1, event.flags)
    if interval.start_ts <= event[BAR_START_TS] and interval.end_ts > sequencer.clock_ts:
        return AS_PART
    is_whole = _grade(event.ts - event[BAR_START_TS], setting) == FROM_SAME_BARS
    return AS_HISTORY if is_whole and event.flags & WARM_UP and not setting.is_filled else UNUSABLE


@rare_subroutine
def add_stand_in(sequencer: Any, length: int, event: Any) -> None:
    """It joins the trades of an open interval, as those that it stands for would have."""
    use = use_of_stand_in(sequencer, length, event)
    if use == AS_PART:
        _hold(sequencer, length, interval_of(sequencer, length, event.ts - 1, event.flags), event, False)
    elif use == AS_HISTORY:
        sequencer.boundary += 1
        slot, start_ts = event.instrument, event[BAR_START_TS]
        _close(sequencer, slot, length, TAKEN_BAR, event, start_ts, event.ts, event.ts, event.received_ts, 0)


@rare_subroutine
def close_due_bars(sequencer: Any, event: Any) -> bool:
    """Close bars up to the clock, oldest first. Returns False if the batch filled before they all had."""
    received_ts = event.received_ts
    while sequencer.next_due_ts <= sequencer.clock_ts:
        if sequencer.step_count >= sequencer.batch_max:
            return False
        place = 0
        while due_at(sequencer.due, place).due_ts != sequencer.next_due_ts:
            place += 1
        due = due_at(sequencer.due, place)
        length = place // sequencer.open_bars_max % sequencer.length_count
        compared_ts = TIME_MIN_NS
        last_end_ts = _last_end(sequencer, place, length)
        while due.first != NOBODY:
            if (
                sequencer.step_count >= sequencer.batch_max
                and not length_at(sequencer.lengths, length).is_shared
            ):
                return False
            slot = due.first
            bar = open_bar_of(sequencer, slot, place)
            due.first, bar.due_ts = bar.next, NO_TIME
            if bar.first_ts != NEVER:
                row_ts = max(bar.end_ts, last_end_ts if bar.flags & DATED else TIME_MIN_NS)
                sequencer.boundary += row_ts > compared_ts  # no row is compared with a later one
                compared_ts = max(compared_ts, row_ts)
                trigger_bit = TAKEN_BAR if bar.is_whole else BUILT_BAR
                _close(
                    sequencer,
                    slot,
                    length,
                    trigger_bit,
                    bar,
                    bar.start_ts,
                    bar.end_ts,
                    row_ts,
                    received_ts,
                    0,
                )
                _conflate_at_end(sequencer, row_ts)
                if event.flags & (UNCONFIRMED | WARM_UP):
                    doubt_rows(sequencer, sequencer.step_count - 1)
        due.due_ts = NEVER
        _find_next_due(sequencer)
    return True


@subroutine
def _last_end(sequencer: Any, place: int, length: int) -> int:
    """Of the bars that are compared as they close here. The rows of dated ones all stand at that time."""
    last_end_ts = TIME_MIN_NS
    slot = due_at(sequencer.due, place).first if length_at(sequencer.lengths, length).is_shared else NOBODY
    while slot != NOBODY:
        bar = open_bar_of(sequencer, slot, place)
        last_end_ts = max(last_end_ts, bar.end_ts)
        slot = bar.next
    return last_end_ts


@subroutine
def _grade(span_ns: int, setting: Any) -> int:
    """Days, weeks and months vary in length."""
    if setting.counting == IN_MONTHS:
        span_ns = (span_ns + MONTH_NS // 5) // MONTH_NS * MONTH_NS
    elif setting.counting == IN_DAYS:
        span_ns = WEEK_NS if WEEK_NS - DAY_NS - HOUR_NS <= span_ns < WEEK_NS == setting.length_ns else span_ns
        span_ns = (span_ns + HOUR_NS) // DAY_NS * DAY_NS
    if span_ns == setting.length_ns:
        return FROM_SAME_BARS
    return FROM_SHORTER_BARS if span_ns < setting.length_ns else FROM_LONGER_BARS


@subroutine
def _interval_for(sequencer: Any, length: int, event: Any, grade: int) -> Any:
    """Where a vendor's bar goes. History joins the bar that the live feed goes on with."""
    is_of_days = length_at(sequencer.lengths, length).counting in (IN_DAYS, IN_MONTHS)
    is_daily = event.ts - event[BAR_START_TS] >= SHORTEST_DAY_NS and not event.flags & WARM_UP
    if grade == FROM_SHORTER_BARS and is_of_days and is_daily:
        return interval_of_days(sequencer, length, event)
    if grade != FROM_SHORTER_BARS and event.flags & DATED:
        return interval_of_dated(sequencer, length, event)
    interval = interval_of(sequencer, length, event.ts - 1, event.flags)
    if grade != FROM_SHORTER_BARS and interval.end_ts != event.ts:
        interval = own_interval(sequencer, length, interval.number, event[BAR_START_TS], event.ts)
    return interval


@subroutine
def _hold(sequencer: Any, length: int, interval: Any, event: Any, is_whole: bool) -> None:
    """Keep a vendor's bar, whole or as a part, until the clock closes its interval."""
    bar = open_bar(sequencer, interval, event.instrument, event.flags)
    bar.values[VOLUME] += event.values[VOLUME]
    _widen(bar, event.values[HIGH], event.values[LOW])
    _set_ends(bar, event.ts, event.values[OPEN], event.values[CLOSE])
    bar.end_ts = max(bar.end_ts, event.ts)
    bar.is_whole = is_whole
    bar.start_ts = event[BAR_START_TS] if is_whole else bar.start_ts
    expect_end(sequencer, event.instrument, length, bar, interval.grid == OWN_GRID)


@subroutine
def _close(
    sequencer: Any,
    slot: int,
    length: int,
    trigger_bit: int,
    bar: Any,
    start_ts: int,
    end_ts: int,
    row_ts: int,
    received_ts: int,
    flags: int,
) -> None:
    """`bar` is an open bar or an event."""
    setting = length_at(sequencer.lengths, length)
    series_of(sequencer, slot, length).closed_ts = end_ts
    step = _add_values(sequencer, slot, trigger_bit << BAR_CLASSES * length, bar, start_ts, end_ts)
    instrument = instrument_at(sequencer.instruments, slot)
    is_late = flags & LATE
    lacks_until_ts = max(instrument.gap_until_ts, sequencer.lengths_begun_ts[length])
    # A whole bar lacks nothing, but one that waited for the clock may have lost those that follow it.
    precedes_loss = end_ts + sequencer.grace_ns < instrument.gap_until_ts and not bar.flags & STAND_IN
    if (trigger_bit == BUILT_BAR and start_ts < lacks_until_ts) or precedes_loss:
        step.marks |= INCOMPLETE
        flags |= AFTER_GAP
    if bar.flags & STAND_IN:
        step.marks |= WITH_STAND_IN
    if setting.reads_ticks and instrument.reached_ts >= end_ts:
        step.marks |= OVERTAKEN
        step.place = place_of_end(sequencer, slot, length, end_ts)
        flags |= LATE if step.place == NO_PLACE else kept_end_of(sequencer, slot, length, step.place).flags
    else:
        flags |= instrument.flags
    if setting.is_shared:
        instrument.compared_ts = max(instrument.compared_ts, sequencer.clock_ts if is_late else row_ts)
    add_rows(sequencer, step, row_ts, row_ts, received_ts, start_ts or FROM_EPOCH, bar.flags, flags)


@subroutine
def _add_values(sequencer: Any, slot: int, trigger_bit: int, bar: Any, start_ts: int, end_ts: int) -> Any:
    ints_at(sequencer.boundaries)[sequencer.step_count] = sequencer.boundary
    step = add_bar_step(sequencer, slot, trigger_bit, start_ts, end_ts, bar.flags)
    for index in range(5):
        step.values[index] = bar.values[index]
    return step


@subroutine
def _conflate_at_end(sequencer: Any, end_ts: int) -> None:
    """A bar that waited for others is not late, however long after its end the next event came."""
    for output in range(sequencer.output_count):
        row = row_of(sequencer, output, sequencer.step_count - 1)
        if row >= 0 and sequencer.conflated_outputs >> output & 1:
            row_at(sequencer.headers, row).known_ts = end_ts


@subroutine
def _series_graded(sequencer: Any, length: int, event: Any, grade: int) -> Any:
    """The instrument's series. When a better source first speaks, what a worse one had begun is void."""
    series = series_of(sequencer, event.instrument, length)
    if grade > series.grade and not event.flags & WARM_UP:
        if series.grade:
            _void_bars(sequencer, event.instrument, length)
        series.grade = grade
    return series


@rare_subroutine
def _void_bars(sequencer: Any, slot: int, length: int) -> None:
    series = series_of(sequencer, slot, length)
    series.source_end_ts = min(series.closed_ts, NO_TIME)
    forget_next_end(sequencer, slot, length)
    for place in range(sequencer.place_count):
        if place // sequencer.open_bars_max % sequencer.length_count == length:
            _empty(open_bar_of(sequencer, slot, place))


@subroutine
def open_bar(sequencer: Any, interval: Any, slot: int, flags: int) -> Any:
    bar = open_bar_of(sequencer, slot, interval.place)
    due_ts = interval.due_ts
    if bar.due_ts == NO_TIME:
        _empty(bar)
        bar.due_ts, bar.start_ts, bar.end_ts = due_ts or 1, interval.start_ts, interval.end_ts
        bar.next = NOBODY
        due = due_at(sequencer.due, interval.place)
        if due.first == NOBODY:
            due.due_ts, due.first = due_ts, slot
            sequencer.next_due_ts = min(sequencer.next_due_ts, due_ts)
        else:
            open_bar_of(sequencer, due.last, interval.place).next = slot
        due.last = slot
        if due_ts > due.due_ts:  # vendors in different zones end one day at different times
            due.due_ts = due_ts
            _find_next_due(sequencer)
    bar.flags = flags | bar.flags & STAND_IN
    return bar


@rare_subroutine
def _find_next_due(sequencer: Any) -> None:
    sequencer.next_due_ts = NEVER
    for place in range(sequencer.place_count):
        sequencer.next_due_ts = min(sequencer.next_due_ts, due_at(sequencer.due, place).due_ts)


@subroutine
def _empty(bar: Any) -> None:
    bar.first_ts, bar.last_ts = NEVER, TIME_MIN_NS
    bar.flags = bar.is_whole = 0
    bar.values[HIGH], bar.values[LOW], bar.values[VOLUME] = -inf, inf, 0.0


@subroutine
def _widen(bar: Any, high: float, low: float) -> None:
    bar.values[HIGH], bar.values[LOW] = max(bar.values[HIGH], high), min(bar.values[LOW], low)


@subroutine
def _set_ends(bar: Any, ts: int, first: float, last: float) -> None:
    """Open and close follow event time, and then arrival."""
    if ts < bar.first_ts:
        bar.first_ts, bar.values[OPEN] = ts, first
    if ts >= bar.last_ts:
        bar.last_ts, bar.values[CLOSE] = ts, last

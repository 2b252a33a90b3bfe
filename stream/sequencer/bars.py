"""Building bars from trades or from the source's bars, and closing them when the clock says so."""

from math import inf
from typing import Any

from warptape.kernels.addresses import ints_at
from warptape.kernels.features.triggers import BAR_CLASSES, BUILT_BAR, PASSED_BAR, TAKEN_BAR
from warptape.kernels.jit import subroutine
from warptape.kernels.records import ADDS_VOLUME, LATE, NO_TIME, SETS_HIGH_LOW, SETS_LAST, WARM_UP
from warptape.stream.sequencer.layout import (
    FROM_LONGER_BARS,
    FROM_SAME_BARS,
    FROM_SHORTER_BARS,
    FROM_TRADES,
    LATE_BAR,
    NEVER,
    NO_FAULT,
    NOBODY,
    REVISED_BAR,
    due_at,
    length_at,
    open_bar_at,
    series_at,
)
from warptape.stream.sequencer.steps import add_rows, add_step

OPEN, HIGH, LOW, CLOSE, VOLUME = range(5)


@subroutine
def add_trade(desk: Any, length: int, event: Any, flags: int) -> bool:
    """Returns False if its bar has closed."""
    series = _series_graded(desk, length, event, FROM_TRADES)
    if _look_up_interval(desk, length, event.ts) <= max(desk.clock_ts, series.closed_ts):
        return False
    bar, price = _open_bar(desk, length, event), event.values[0]
    if flags & ADDS_VOLUME:
        bar.values[VOLUME] += event.values[1]
    if flags & (SETS_HIGH_LOW | SETS_LAST):
        _widen(bar, price, price)
    if flags & SETS_LAST:
        _set_ends(bar, event.ts, price, price)
    return True


@subroutine
def add_source_bar(desk: Any, length: int, event: Any, is_timely: bool) -> int:
    """Makes at most one step, so that the event has one row. Returns why it was not used, or NO_FAULT."""
    setting = length_at(desk.lengths, length)
    span_ns, length_ns = event.ts - event.detail, setting.length_ns
    grade = (
        FROM_SAME_BARS
        if span_ns == length_ns
        else FROM_SHORTER_BARS
        if span_ns < length_ns
        else FROM_LONGER_BARS
    )
    is_late = _look_up_interval(desk, length, event.ts - 1) <= desk.clock_ts
    moves, flags, fault = PASSED_BAR, 0 if is_timely else LATE, NO_FAULT
    if setting.is_used and is_timely:
        series = _series_graded(desk, length, event, grade)
        if grade < series.grade:
            pass  # a finer source makes this instrument's bars
        elif event.ts <= max(series.source_end_ts, series.closed_ts):
            flags, fault = LATE, REVISED_BAR
        elif grade == FROM_SHORTER_BARS and is_late:
            flags, fault = LATE, LATE_BAR
        elif grade == FROM_SHORTER_BARS or (setting.is_shared and not is_late):
            series.source_end_ts = event.ts
            bar = _open_bar(desk, length, event)
            bar.values[VOLUME] += event.values[VOLUME]
            _widen(bar, event.values[HIGH], event.values[LOW])
            _set_ends(bar, event.ts, event.values[OPEN], event.values[CLOSE])
            if grade != FROM_SHORTER_BARS:
                bar.start_ts, bar.end_ts, bar.is_whole = event.detail, event.ts, True
                return NO_FAULT
        else:
            series.closed_ts = event.ts
            desk.boundary += 1
            moves, flags = TAKEN_BAR, LATE if setting.is_shared else 0
    moves, ts = moves << BAR_CLASSES * length, event.ts if is_timely else desk.greatest_ts
    _add_bar_step(desk, event.instrument, moves, event, event.detail, ts, event.received_ts, flags)
    return fault


@subroutine
def close_due_bars(desk: Any, received_ts: int) -> bool:
    """Close bars up to the clock, oldest first. Returns False if the batch filled before they all had."""
    while desk.next_due_ts <= desk.clock_ts:
        if desk.step_count >= desk.batch_max:
            return False
        index = 0
        while due_at(desk.due, index).due_ts != desk.next_due_ts:
            index += 1
        due, length = due_at(desk.due, index), index // desk.open_bars_max
        desk.boundary += 1
        while due.first != NOBODY:
            if desk.step_count >= desk.batch_max and not length_at(desk.lengths, length).is_shared:
                return False
            slot = due.first
            bar = open_bar_at(desk.bars, slot * desk.length_count * desk.open_bars_max + index)
            due.first, bar.due_ts = bar.next, NO_TIME
            if bar.first_ts != NEVER:
                series_at(desk.series, slot * desk.length_count + length).closed_ts = bar.end_ts
                moves = (TAKEN_BAR if bar.is_whole else BUILT_BAR) << BAR_CLASSES * length
                _add_bar_step(desk, slot, moves, bar, bar.start_ts, bar.end_ts, received_ts, 0)
        due.due_ts = desk.next_due_ts = NEVER
        for other in range(desk.length_count * desk.open_bars_max):
            desk.next_due_ts = min(desk.next_due_ts, due_at(desk.due, other).due_ts)
    return True


@subroutine
def _add_bar_step(
    desk: Any, slot: int, moves: int, bar: Any, start_ts: int, end_ts: int, received_ts: int, flags: int
) -> None:
    """`bar` is an open bar or an event."""
    ints_at(desk.boundaries)[desk.step_count] = desk.boundary
    step = add_step(desk, slot, moves, end_ts, start_ts, bar.flags)
    for index in range(5):
        step.values[index] = bar.values[index]
    add_rows(desk, step, end_ts, received_ts, start_ts, bar.flags, flags)


@subroutine
def _series_graded(desk: Any, length: int, event: Any, grade: int) -> Any:
    """The instrument's series. When a better source first speaks, what a worse one had begun is void."""
    place = event.instrument * desk.length_count + length
    series = series_at(desk.series, place)
    if grade > series.grade and not event.flags & WARM_UP:
        for index in range(desk.open_bars_max if series.grade else 0):
            _empty(open_bar_at(desk.bars, place * desk.open_bars_max + index))
        series.grade, series.source_end_ts = grade, NO_TIME if series.grade else series.source_end_ts
    return series


@subroutine
def _look_up_interval(desk: Any, length: int, ts: int) -> int:
    """Returns its end. Most events fall in the same one as the last, and so need no division."""
    setting = length_at(desk.lengths, length)
    if not setting.latest_start_ts <= ts < setting.latest_due_ts:
        number = ts // setting.length_ns + 1
        setting.latest_due_ts = number * setting.length_ns
        setting.latest_start_ts = setting.latest_due_ts - setting.length_ns
        setting.latest_place = length * desk.open_bars_max + (number & desk.open_bars_max - 1)
    return int(setting.latest_due_ts)


@subroutine
def _open_bar(desk: Any, length: int, event: Any) -> Any:
    """The instrument's bar in the interval last looked up."""
    setting, bars_per_slot = length_at(desk.lengths, length), desk.length_count * desk.open_bars_max
    index, due_ts = setting.latest_place, setting.latest_due_ts
    bar = open_bar_at(desk.bars, event.instrument * bars_per_slot + index)
    if bar.due_ts != due_ts:
        _empty(bar)
        bar.due_ts, bar.start_ts, bar.end_ts = due_ts, setting.latest_start_ts, due_ts
        bar.next, bar.is_whole = NOBODY, False
        due = due_at(desk.due, index)
        if due.first == NOBODY:
            due.due_ts, due.first = due_ts, event.instrument
            desk.next_due_ts = min(desk.next_due_ts, due_ts)
        else:
            open_bar_at(desk.bars, due.last * bars_per_slot + index).next = event.instrument
        due.last = event.instrument
    bar.flags = event.flags
    return bar


@subroutine
def _empty(bar: Any) -> None:
    bar.first_ts, bar.last_ts = NEVER, NO_TIME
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

"""Just before the clock closes an interval, every instrument that has no bar in it gets a flat one."""

from math import nan
from typing import Any

from warptape.kernels import records
from warptape.kernels.features.spec import DAY_NS, HOUR_NS, WEEK_NS
from warptape.kernels.native.addresses import floats_at, step_at
from warptape.kernels.native.jit import rare_subroutine, subroutine
from warptape.kernels.records import CLOSE, NO_TIME, ROUND_THE_CLOCK
from warptape.kernels.triggers import BAR_CLASSES, BUILT_BAR, TAKEN_BAR
from warptape.stream.sequencer import layout
from warptape.stream.sequencer.bars import close_due_bars, open_bar
from warptape.stream.sequencer.clocks.layout import ALWAYS, IN_REGULAR_HOURS, MARKETS, clock_at, series_of
from warptape.stream.sequencer.intervals import interval_of
from warptape.stream.sequencer.layout import NEVER, NOBODY
from warptape.stream.sequencer.wall_clock import local_seconds, time_at

# Forex is shut, in summer or in winter, from 21:00 UTC on Friday until 22:00 on Sunday.
_FIRST_WEEKEND_TS, _WEEKEND_NS = DAY_NS + 21 * HOUR_NS, 49 * HOUR_NS


@subroutine
def fill_and_close(clocks: Any, sequencer: Any, event: Any) -> bool:
    """In order of time, as only a few intervals can be open at once. False if the batch has filled."""
    while True:
        length, market, end_ts = _next_to_fill(clocks, sequencer, event)
        clock_ts = sequencer.clock_ts
        if length != NOBODY:
            sequencer.clock_ts = end_ts - 1
        first_step = sequencer.step_count
        has_room = sequencer.next_due_ts > sequencer.clock_ts or close_due_bars(sequencer, event)
        sequencer.clock_ts = clock_ts
        note_closes(clocks, sequencer, first_step)
        if length == NOBODY or not has_room:
            return bool(has_room)
        sequencer.clock_ts = max(clock_ts, end_ts)  # the end of the input closes a bar early
        _fill(clocks, sequencer, length, market)


@subroutine
def note_closes(clocks: Any, sequencer: Any, first_step: int) -> None:
    for index in range(first_step, sequencer.step_count):
        step = step_at(sequencer.steps, index)
        for length in range(sequencer.length_count):
            clock = clock_at(clocks.clocks, length)
            if clock.is_filled and (BUILT_BAR | TAKEN_BAR) << BAR_CLASSES * length >> step.trigger & 1:
                series_of(clock, step.instrument).values[CLOSE] = step.values[CLOSE]


@subroutine
def note_event(clocks: Any, sequencer: Any, length: int, event: Any) -> None:
    """An instrument has bars from its first event on."""
    series = series_of(clock_at(clocks.clocks, length), event.instrument)
    is_bar = event.kind == records.BAR
    ts = event.ts - is_bar
    if series.start_ts == NO_TIME:
        series.start_ts, series.flags, series.values[CLOSE] = ts or 1, event.flags & ROUND_THE_CLOCK, nan
        begin_filling(clocks, sequencer, length, series.flags)
    if event.flags & records.STAND_IN or not (is_bar or event.flags & records.DATED):
        return
    is_of_trades = layout.series_of(sequencer, event.instrument, length).grade == layout.FROM_TRADES
    start_ts = interval_of(sequencer, length, ts, event.flags).start_ts
    if event.flags & records.DATED or not (is_of_trades or start_ts <= event[records.BAR_START_TS]):
        series.is_off_grid = True
        sequencer.counted[layout.BAR_OFF_GRID] += 1


@rare_subroutine
def begin_filling(clocks: Any, sequencer: Any, length: int, flags: int) -> None:
    market = ALWAYS if flags else IN_REGULAR_HOURS
    if clock_at(clocks.clocks, length).fill_end_ts[market] == NEVER:
        _aim(
            clocks,
            sequencer,
            length,
            market,
            interval_of(sequencer, length, sequencer.clock_ts, flags).start_ts,
        )


@subroutine
def _next_to_fill(clocks: Any, sequencer: Any, event: Any) -> tuple[int, int, int]:
    """Its length, market and end. At the end of the input, it is one that the input has reached into."""
    found = NOBODY, 0, NEVER
    for length in range(sequencer.length_count):
        clock = clock_at(clocks.clocks, length)
        for market in range(MARKETS):
            end_ts = clock.fill_end_ts[market]
            is_due = end_ts <= sequencer.clock_ts
            if event.kind == records.END and end_ts != NEVER:
                interval = interval_of(sequencer, length, clock.fill_ts[market], market * ROUND_THE_CLOCK)
                is_open = layout.due_at(sequencer.due, interval.place).due_ts == end_ts
                is_due = is_open or interval.start_ts < sequencer.greatest_ts
            if is_due and end_ts < found[2]:
                found = length, market, end_ts
    return found


@rare_subroutine
def _fill(clocks: Any, sequencer: Any, length: int, market: int) -> None:
    clock, flags = clock_at(clocks.clocks, length), market * ROUND_THE_CLOCK
    interval = interval_of(sequencer, length, clock.fill_ts[market], flags)
    weekend_end_ts = interval.start_ts - (interval.start_ts - _FIRST_WEEKEND_TS) % WEEK_NS + _WEEKEND_NS
    for slot in range(sequencer.instrument_count):
        series = series_of(clock, slot)
        is_shut = series.is_forex and flags and interval.end_ts <= weekend_end_ts
        has_begun = NO_TIME != series.start_ts < interval.end_ts and series.flags == flags
        is_closed = layout.series_of(sequencer, slot, length).closed_ts >= interval.end_ts
        if not has_begun or is_closed or is_shut or series.is_off_grid:
            continue
        bar = layout.open_bar_of(sequencer, slot, interval.place)
        if bar.due_ts == NO_TIME:
            open_bar(sequencer, interval, slot, flags)
        if bar.first_ts == NEVER:  # it has had no trade that sets a price
            bar.first_ts, bar.values[records.VOLUME] = interval.start_ts, 0.0
            for index in range(records.VOLUME):
                bar.values[index] = series.values[CLOSE]
    _aim(clocks, sequencer, length, market, interval.end_ts)


@rare_subroutine
def _aim(clocks: Any, sequencer: Any, length: int, market: int, from_ts: int) -> None:
    clock = clock_at(clocks.clocks, length)
    ts = clock.fill_ts[market] = from_ts if market == ALWAYS else _when_open(clocks, sequencer, from_ts)
    clock.fill_end_ts[market] = NEVER
    if ts < records.TIME_MAX_NS:
        clock.fill_end_ts[market] = interval_of(sequencer, length, ts, market * ROUND_THE_CLOCK).end_ts


@subroutine
def _when_open(clocks: Any, sequencer: Any, from_ts: int) -> int:
    """The first time in regular hours from then on."""
    opens_s, closes_s = floats_at(clocks.opens_s), floats_at(clocks.closes_s)
    local_seconds(sequencer, from_ts)
    for day in range(max(sequencer.session, 0), clocks.day_count):
        if closes_s[day] > opens_s[day] and time_at(sequencer, int(closes_s[day])) > from_ts:
            return int(max(from_ts, time_at(sequencer, int(opens_s[day]))))
    return int(NEVER)

"""The interval of a bar that a time falls in."""

from typing import Any

from warptape.kernels.features.calendar import DAY_S, MONTHS_BEFORE_1970
from warptape.kernels.features.intervals import FROM_1970, FROM_OPEN, IN_DAYS, IN_MONTHS
from warptape.kernels.features.spec import DAY_NS, HOUR_NS, MONTH_NS
from warptape.kernels.native.addresses import longs_at
from warptape.kernels.native.jit import rare_subroutine, subroutine
from warptape.kernels.records import BAR_START_TS, EASTMOST_NS, IN_UTC_DAYS
from warptape.stream.sequencer.layout import EXCHANGE_GRID, GRIDS, OWN_GRID, UTC_GRID, interval_at, length_at
from warptape.stream.sequencer.wall_clock import (
    date_of_bar,
    is_local_midnight,
    local_seconds,
    session_start,
    time_at,
)

DAYS_AFTER_MONDAY = 3
"""1 January 1970 was a Thursday."""


@subroutine
def interval_of(sequencer: Any, length: int, ts: int, flags: int) -> Any:
    """It lasts until the next call. Most events fall in the same one as the last, and so need no division."""
    is_utc = length_at(sequencer.lengths, length).counting == FROM_1970 or flags & IN_UTC_DAYS
    grid = UTC_GRID if is_utc else EXCHANGE_GRID
    interval = interval_at(sequencer.intervals, length * GRIDS + grid)
    if not interval.start_ts <= ts < interval.end_ts:
        _find_interval(sequencer, length, grid, ts)
    return interval


@subroutine
def own_interval(sequencer: Any, length: int, number: int, start_ts: int, end_ts: int) -> Any:
    """One that a vendor's bars have set, and that is on neither of our grids."""
    return _set_interval(sequencer, length, OWN_GRID, number, start_ts, end_ts)


@subroutine
def interval_of_dated(sequencer: Any, length: int, bar: Any) -> Any:
    """Bars of one date wait for each other and for the session's, whichever midnights their files have."""
    next_date = (bar.ts + EASTMOST_NS) // DAY_NS
    session_end_ts = session_start(sequencer, next_date)
    interval = own_interval(sequencer, length, next_date, bar[BAR_START_TS], bar.ts)
    interval.due_ts = max(bar.ts, session_end_ts, next_date * DAY_NS)
    if length_at(sequencer.lengths, length).counting in (IN_DAYS, IN_MONTHS):
        of_sessions = interval_of(sequencer, length, session_end_ts - 1, 0)
        interval.place = of_sessions.place if of_sessions.end_ts == session_end_ts else interval.place
    return interval


@subroutine
def interval_of_days(sequencer: Any, length: int, bar: Any) -> Any:
    """The week or month of a vendor's daily bar, from and to the time of day at which that starts."""
    date = date_of_bar(sequencer, bar[BAR_START_TS], bar.flags)
    days = (bar.ts - bar[BAR_START_TS] + DAY_NS // 2) // DAY_NS
    number, first, stop = _period_of(sequencer, length, date + days - 1)
    offset_ns = bar[BAR_START_TS] - date * DAY_NS
    start_ts, end_ts = first * DAY_NS + offset_ns, stop * DAY_NS + offset_ns
    if offset_ns and is_local_midnight(sequencer, bar[BAR_START_TS]):
        start_ts, end_ts = time_at(sequencer, first * DAY_S), time_at(sequencer, stop * DAY_S)
    interval = own_interval(sequencer, length, number, start_ts, end_ts)
    interval.due_ts += HOUR_NS  # the vendor's clocks may go back meanwhile
    if length_at(sequencer.lengths, length).is_shared:
        interval.due_ts = max(interval.due_ts, session_start(sequencer, stop), stop * DAY_NS)
    return interval


@rare_subroutine
def _find_interval(sequencer: Any, length: int, grid: int, ts: int) -> None:
    setting = length_at(sequencer.lengths, length)
    length_ns = setting.length_ns
    if grid == UTC_GRID and setting.counting in (FROM_1970, FROM_OPEN):
        number = ts // length_ns
        start_ts, end_ts = number * length_ns, (number + 1) * length_ns
    elif grid == UTC_GRID:
        number, first, stop = _period_of(sequencer, length, ts // DAY_NS)
        start_ts, end_ts = first * DAY_NS, stop * DAY_NS
    elif setting.counting == FROM_OPEN:
        session = _session_of(sequencer, ts)
        # No calendar knows 1970, so its first day has the usual hours.
        opens_s = longs_at(sequencer.opens_s)[max(session, 0)] + min(session, 0) * DAY_S
        start_ts = ts - (ts - time_at(sequencer, opens_s)) % length_ns
        # A session's first bar may be short, and needs a number apart from the last one before it.
        number = start_ts // length_ns + 2 * session
        end_ts = min(start_ts + length_ns, session_start(sequencer, session + 1))
        start_ts = max(start_ts, session_start(sequencer, session))
    else:
        number, first, stop = _period_of(sequencer, length, _session_of(sequencer, ts))
        start_ts, end_ts = session_start(sequencer, first), session_start(sequencer, stop)
    _set_interval(sequencer, length, grid, number, min(start_ts, ts), end_ts)


@subroutine
def _session_of(sequencer: Any, ts: int) -> int:
    """By its start, which a clock that goes back could otherwise pass twice."""
    local_seconds(sequencer, ts)
    return int(sequencer.session + (ts >= session_start(sequencer, sequencer.session + 1)))


@rare_subroutine
def _period_of(sequencer: Any, length: int, date: int) -> tuple[int, int, int]:
    """The number of the period that holds the date, its first date, and that of the next."""
    setting = length_at(sequencer.lengths, length)
    if setting.counting == IN_MONTHS:
        starts = longs_at(sequencer.month_starts + 8 * MONTHS_BEFORE_1970)
        months = setting.length_ns // MONTH_NS
        month = date * DAY_NS // MONTH_NS + 1
        while starts[month] > date:
            month -= 1
        number = month // months
        return number, starts[number * months], starts[(number + 1) * months]
    days = setting.length_ns // DAY_NS
    shift = DAYS_AFTER_MONDAY if days % 7 == 0 else 0
    number = (date + shift) // days
    return number, number * days - shift, (number + 1) * days - shift


@subroutine
def _set_interval(sequencer: Any, length: int, grid: int, number: int, start_ts: int, end_ts: int) -> Any:
    interval = interval_at(sequencer.intervals, length * GRIDS + grid)
    interval.start_ts, interval.end_ts, interval.due_ts, interval.number = start_ts, end_ts, end_ts, number
    interval.grid = grid
    interval.place = (grid * sequencer.length_count + length) * sequencer.open_bars_max + (
        number & sequencer.open_bars_max - 1
    )
    return interval

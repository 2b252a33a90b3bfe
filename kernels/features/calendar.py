"""An exchange's time zone and trading hours, as tables that kernels can read."""

from bisect import bisect_left
from dataclasses import dataclass, field
from datetime import datetime
from functools import cache
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
from numpy.typing import NDArray

from warptape.kernels.errors import WarptapeError
from warptape.kernels.records import SECOND_NS, TIME_MAX_NS

DAY_S = 86_400
FIRST_DAY, LAST_DAY = "1990-01-01", "2045-12-31"
SESSION_START_S = 4 * 3600
_WEEK_S = 7 * DAY_S
_DEFAULT = "XNYS"
"""Its zone and session are spelled out below, because the calendar library takes a second to import."""


@dataclass(frozen=True, eq=False)
class DayTable:
    """A value for each day since 1970."""

    name: str
    values: NDArray[np.float64] = field(repr=False)


@cache
def months() -> DayTable:
    days = np.arange(TIME_MAX_NS // SECOND_NS // DAY_S + 2).astype("datetime64[D]")
    return DayTable("month", (days.astype("datetime64[M]").astype(np.int64) % 12 + 1).astype(np.float64))


@cache
def regular_hours(calendar: str) -> tuple[DayTable, DayTable]:
    """Each day's open and close, in seconds on the local clock since 1970.

    They are equal on a day without trading, and null outside the calendar's span.
    """
    kind = type(_one_month(calendar))
    first_day = max(np.datetime64(FIRST_DAY), np.datetime64(kind.bound_min() or FIRST_DAY, "D"))
    last_day = min(np.datetime64(LAST_DAY), np.datetime64(kind.bound_max() or LAST_DAY, "D"))
    exchange = kind(start=str(first_day), end=str(last_day))
    sessions = exchange.sessions.to_numpy("datetime64[D]").astype(np.int64)
    tables = []
    for edge in ("open", "close"):
        values = np.arange(last_day.astype(np.int64) + 1.0) * DAY_S
        values[: first_day.astype(np.int64)] = np.nan
        local = exchange.schedule[edge].dt.tz_convert(exchange.tz).dt.tz_localize(None)
        values[sessions] = local.to_numpy("datetime64[s]").astype(np.int64)
        tables.append(DayTable(f"{calendar} {edge}", values))
    return tables[0], tables[1]


@cache
def zone_offsets(calendar: str) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The times, in seconds, from which each offset from UTC holds, and those offsets."""
    zone = ZoneInfo("America/New_York") if calendar == _DEFAULT else _one_month(calendar).tz

    def offset_s(time_s: int) -> int:
        offset = datetime.fromtimestamp(time_s, zone).utcoffset()
        return int(offset.total_seconds()) if offset else 0

    starts, offsets = [0], [offset_s(0)]
    for week_s in range(0, TIME_MAX_NS // SECOND_NS, _WEEK_S):
        if offset_s(week_s + _WEEK_S) != offsets[-1]:
            week = range(week_s, week_s + _WEEK_S + 1)
            starts.append(week[bisect_left(week, True, key=lambda time_s: offset_s(time_s) != offsets[-1])])
            offsets.append(offset_s(starts[-1]))
    return np.array([*starts, np.iinfo(np.int64).max]), np.array(offsets)


def session_start_s(calendar: str) -> int:
    """04:00 on the session's date, or the open if that is earlier: futures open the evening before."""
    if calendar == _DEFAULT:
        return SESSION_START_S
    exchange = _one_month(calendar)
    day = exchange.sessions[-1]
    opening = exchange.session_open(day).tz_convert(exchange.tz).tz_localize(None)
    return min(SESSION_START_S, int((opening - day).total_seconds()))


@cache
def _one_month(calendar: str) -> Any:
    import exchange_calendars

    if calendar not in exchange_calendars.get_calendar_names():
        raise WarptapeError(
            f"calendar: {calendar!r} is not known; use a market code such as XNYS, XLON or CMES"
        )
    return exchange_calendars.get_calendar(calendar, start="2024-01-01", end="2024-02-01")

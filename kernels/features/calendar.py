"""An exchange's time zone and trading hours, as tables that kernels can read."""

import logging
from bisect import bisect_left
from dataclasses import dataclass, field
from datetime import datetime
from functools import cache
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np
from numpy.typing import NDArray

from warptape.kernels.errors import WarptapeError
from warptape.kernels.primitives.arithmetic import DAYS_BEFORE_1970
from warptape.kernels.records import SECOND_NS, TIME_MAX_NS

log = logging.getLogger(__name__)

DAY_S = 86_400
FIRST_DAY, LAST_DAY = "1990-01-01", "2045-12-31"
MONTHS_BEFORE_1970 = 12 * 170
SESSION_START_S = 4 * 3600
_WEEK_S = 7 * DAY_S
_DEFAULT = "XNYS"
"""Its zone and session are spelled out below, because the calendar library takes a second to import."""


@dataclass(frozen=True, eq=False)
class DayTable:
    """A value for each day, from DAYS_BEFORE_1970 on."""

    name: str
    values: NDArray[np.float64] = field(repr=False)
    covers_all_days: bool = field(default=False, repr=False)

    @property
    def since_1970(self) -> NDArray[np.float64]:
        return self.values[DAYS_BEFORE_1970:]


@cache
def month_starts() -> NDArray[np.int64]:
    """The first day of each month from 1800, with room for the longest bar around any time."""
    return np.arange(-MONTHS_BEFORE_1970, 12 * 140).astype("M8[M]").astype("M8[D]").astype(np.int64)


@cache
def months() -> DayTable:
    days = np.arange(-DAYS_BEFORE_1970, TIME_MAX_NS // SECOND_NS // DAY_S + 2).astype("datetime64[D]")
    numbers = days.astype("datetime64[M]").astype(np.int64) % 12 + 1
    return DayTable("month", numbers.astype(np.float64), covers_all_days=True)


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
        tables.append(DayTable(f"{calendar} {edge}", np.append(np.full(DAYS_BEFORE_1970, np.nan), values)))
    return tables[0], tables[1]


@cache
def zone_offsets(calendar: str) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The times, in seconds, from which each offset from UTC holds, and those offsets."""
    zone = ZoneInfo("America/New_York") if calendar == _DEFAULT else _one_month(calendar).tz

    def offset_s(time_s: int) -> int:
        offset = datetime.fromtimestamp(time_s, zone).utcoffset()
        return int(offset.total_seconds()) if offset else 0

    first_s = -DAYS_BEFORE_1970 * DAY_S
    starts, offsets = [first_s], [offset_s(first_s)]
    for week_s in range(first_s, TIME_MAX_NS // SECOND_NS, _WEEK_S):
        if offset_s(week_s + _WEEK_S) != offsets[-1]:
            week = range(week_s, week_s + _WEEK_S + 1)
            starts.append(week[bisect_left(week, True, key=lambda time_s: offset_s(time_s) != offsets[-1])])
            offsets.append(offset_s(starts[-1]))
    return np.array([*starts, np.iinfo(np.int64).max]), np.array(offsets)


@cache
def session_offsets(calendar: str) -> DayTable:
    """Each session's offset from UTC in seconds. If it changes, that of the open, or else the lesser."""
    starts_s, offsets_s = zone_offsets(calendar)
    changes_s = starts_s[1:-1] + offsets_s[:-1]
    days = np.arange(-DAYS_BEFORE_1970, TIME_MAX_NS // SECOND_NS // DAY_S + 2)
    edges_s = days * DAY_S + session_start_s(calendar) + np.array([[0], [DAY_S]])
    opens, closes = (table.values for table in regular_hours(calendar))
    trading = np.flatnonzero(closes > opens)
    edges_s[:, trading] = opens[trading]
    least_s = offsets_s[changes_s.searchsorted(edges_s)].min(axis=0).astype(np.float64)
    return DayTable(f"{calendar} offset", least_s, covers_all_days=True)


def session_start_s(calendar: str) -> int:
    """04:00 on the session's date, or the open if that is earlier: futures open the evening before."""
    return SESSION_START_S if calendar == _DEFAULT else min(SESSION_START_S, usual_hours_s(calendar)[0])


def session_at(calendar: str, ts: int) -> tuple[int, int]:
    """The session's date, in days since 1970, and the time at which it began."""
    starts_s, offsets_s = zone_offsets(calendar)
    time_s = ts // SECOND_NS
    offset_s = int(offsets_s[starts_s.searchsorted(time_s, "right") - 1])
    session, elapsed_s = divmod(time_s + offset_s - session_start_s(calendar), DAY_S)
    return session, (time_s - elapsed_s) * SECOND_NS


def usual_hours_s(calendar: str) -> tuple[int, int]:
    """An ordinary day's open and close, from its local midnight."""
    exchange = _one_month(calendar)
    day = exchange.sessions[-1]
    opening, closing = (
        int((edge(day).tz_convert(exchange.tz).tz_localize(None) - day).total_seconds())
        for edge in (exchange.session_open, exchange.session_close)
    )
    return opening, closing


@cache
def hours_on_any_day(calendar: str) -> NDArray[np.int64]:
    """As `regular_hours`, but with the usual ones for a day on which the calendar has none."""
    days = np.arange(TIME_MAX_NS // SECOND_NS // DAY_S + 2)
    hours = days * DAY_S + np.array(usual_hours_s(calendar))[:, None]
    opens, closes = (table.since_1970 for table in regular_hours(calendar))
    trading = np.flatnonzero(closes > opens)
    hours[:, trading] = opens[trading], closes[trading]
    return hours


@cache
def extended_hours(calendar: str) -> NDArray[np.int64]:
    """US stocks trade from 04:00 until four hours after the close. Others have only regular hours."""
    opens, closes = hours = hours_on_any_day(calendar)
    if _one_month(calendar).name != _DEFAULT:
        return hours
    return np.array([opens // DAY_S * DAY_S + SESSION_START_S, closes + 4 * 3600])


def warn_if_unknown(calendar: str, first_day: int, last_day: int) -> bool:
    """Say so, and return True, if the calendar does not cover these sessions."""
    known = np.flatnonzero(~np.isnan(regular_hours(calendar)[0].since_1970))[[0, -1]]
    if is_unknown := bool(first_day < known[0] or last_day > known[1]):
        log.warning(
            "the calendar %s is known from %s to %s, and the input goes beyond that: its hours and "
            "holidays are null there. A newer exchange-calendars may know more",
            calendar,
            *known.astype("datetime64[D]"),
        )
    return is_unknown


@cache
def _one_month(calendar: str) -> Any:
    import exchange_calendars

    if calendar not in exchange_calendars.get_calendar_names():
        raise WarptapeError(
            f"calendar: {calendar!r} is not known; use a market code such as XNYS, XLON or CMES"
        )
    return exchange_calendars.get_calendar(calendar, start="2024-01-01", end="2024-02-01")

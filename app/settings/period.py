"""`start` and `end`."""

import re
from contextlib import suppress
from typing import Annotated, Any

from pydantic import BeforeValidator

from warptape.connectors.files.layouts import is_zone
from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.spec import DAY_NS
from warptape.stream.period import ALL_TIME, Period


def _check_time(given: Any) -> str:
    """Whatever spells itself as ISO 8601 does: a date, a datetime, or a time of NumPy or pandas."""
    with suppress(ValueError):
        if re.match(r"(18[1-9]|19\d|20\d)\d-\d\d", text := str(given)) and _read(text, "UTC"):
            return text
    raise ValueError("write a date or a time from 1810 to 2099, as in 2026-03-10 or '2026-03-10 09:30-04:00'")


Time = Annotated[str, BeforeValidator(_check_time)]


def read_period(start: str | None, end: str | None, zone: str | None) -> Period:
    """A time that states no zone is in this one, or else in UTC."""
    if not (start or end):
        return ALL_TIME
    if zone and not is_zone(zone):
        raise WarptapeError(f"unknown time zone {zone!r}: use a name like America/New_York")
    start_ts, start_day = _read(start, zone or "UTC") if start else (Period.start_ts, None)
    end_ts, end_day = _read(end, zone or "UTC") if end else (Period.end_ts, None)
    if start_ts >= end_ts:
        raise WarptapeError(f"end is {end}, which is not after the start: rows stop just before the end")
    return Period(start_ts, end_ts, start_day, end_day)


def _read(text: str, zone: str) -> tuple[int, int | None]:
    """The time, and its date if it is a midnight."""
    import pandas as pd

    time = pd.Timestamp(text)
    zoned = time if time.tz else time.tz_localize(zone, ambiguous=True, nonexistent="shift_forward")
    return zoned.value, time.tz_localize(None).value // DAY_NS if time == time.normalize() else None

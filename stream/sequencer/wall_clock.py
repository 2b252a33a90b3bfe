"""The exchange's wall clock and sessions, and the date of a bar."""

from typing import Any

from warptape.kernels.addresses import longs_at
from warptape.kernels.features.calendar import DAY_S
from warptape.kernels.features.spec import DAY_NS, HOUR_NS
from warptape.kernels.jit import rare_subroutine, subroutine
from warptape.kernels.records import DATED, EASTMOST_NS, ROUND_THE_CLOCK, SECOND_NS

SHORTEST_DAY_NS = DAY_NS - HOUR_NS
"""Daylight saving takes an hour from one."""


@subroutine
def local_seconds(desk: Any, ts: int) -> int:
    """Afterwards `desk.session` is that time's too."""
    if not desk.second_start_ts <= ts < desk.second_end_ts:
        _look_up_second(desk, ts // SECOND_NS)
    return int(desk.local_s)


@rare_subroutine
def _look_up_second(desk: Any, time_s: int) -> None:
    desk.second_start_ts, desk.second_end_ts = time_s * SECOND_NS, (time_s + 1) * SECOND_NS
    desk.local_s = max(time_s + _offset_s(desk, time_s), 0)
    desk.session = max(desk.local_s - desk.session_start_s, 0) // DAY_S
    desk.first_session = min(desk.first_session, desk.session)
    desk.last_session = max(desk.last_session, desk.session)


@subroutine
def _offset_s(desk: Any, time_s: int) -> int:
    starts_s = longs_at(desk.zone_starts_s)
    while time_s >= starts_s[desk.zone + 1]:
        desk.zone += 1
    while time_s < starts_s[desk.zone] and desk.zone > 0:
        desk.zone -= 1
    return int(longs_at(desk.zone_offsets_s)[desk.zone])


@rare_subroutine
def time_at(desk: Any, local_s: int) -> int:
    """The time at which the wall clock shows this."""
    return (local_s - _offset_s(desk, local_s - _offset_s(desk, local_s))) * SECOND_NS


@subroutine
def session_start(desk: Any, session: int) -> int:
    return int(time_at(desk, session * DAY_S + desk.session_start_s))


@subroutine
def is_local_midnight(desk: Any, ts: int) -> bool:
    return bool(local_seconds(desk, ts) % DAY_S == 0)


@rare_subroutine
def date_of_bar(desk: Any, start_ts: int, flags: int) -> int:
    """For one of a day or longer: the date of its midnight, or else the session of its start."""
    is_midnight = is_local_midnight(desk, start_ts) or start_ts % DAY_NS == 0
    if is_midnight or flags & DATED:
        return (start_ts + EASTMOST_NS) // DAY_NS
    return start_ts // DAY_NS if flags & ROUND_THE_CLOCK else int(desk.session)

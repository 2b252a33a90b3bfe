"""The exchange's wall clock and sessions, and the date of a bar."""

from typing import Any

from warptape.kernels.features.calendar import DAY_S
from warptape.kernels.features.spec import DAY_NS, HOUR_NS
from warptape.kernels.native.addresses import longs_at
from warptape.kernels.native.jit import rare_subroutine, subroutine
from warptape.kernels.records import DATED, EASTMOST_NS, ROUND_THE_CLOCK, SECOND_NS

SHORTEST_DAY_NS = DAY_NS - HOUR_NS
"""Daylight saving takes an hour from one."""


@subroutine
def local_seconds(sequencer: Any, ts: int) -> int:
    """Afterwards `sequencer.session` is that time's too."""
    if not sequencer.second_start_ts <= ts < sequencer.second_end_ts:
        _look_up_second(sequencer, ts // SECOND_NS)
    return int(sequencer.local_s)


@rare_subroutine
def _look_up_second(sequencer: Any, time_s: int) -> None:
    sequencer.second_start_ts, sequencer.second_end_ts = time_s * SECOND_NS, (time_s + 1) * SECOND_NS
    sequencer.local_s = time_s + _offset_s(sequencer, time_s)
    sequencer.session = (sequencer.local_s - sequencer.session_start_s) // DAY_S
    sequencer.first_session = min(sequencer.first_session, sequencer.session)
    sequencer.last_session = max(sequencer.last_session, sequencer.session)


@subroutine
def _offset_s(sequencer: Any, time_s: int) -> int:
    starts_s = longs_at(sequencer.zone_starts_s)
    while time_s >= starts_s[sequencer.zone + 1]:
        sequencer.zone += 1
    while time_s < starts_s[sequencer.zone] and sequencer.zone > 0:
        sequencer.zone -= 1
    return int(longs_at(sequencer.zone_offsets_s)[sequencer.zone])


@rare_subroutine
def time_at(sequencer: Any, local_s: int) -> int:
    """The time at which the wall clock shows this."""
    return (local_s - _offset_s(sequencer, local_s - _offset_s(sequencer, local_s))) * SECOND_NS


@subroutine
def session_start(sequencer: Any, session: int) -> int:
    return int(time_at(sequencer, session * DAY_S + sequencer.session_start_s))


@subroutine
def is_local_midnight(sequencer: Any, ts: int) -> bool:
    return bool(local_seconds(sequencer, ts) % DAY_S == 0)


@rare_subroutine
def date_of_bar(sequencer: Any, start_ts: int, flags: int) -> int:
    """For one of a day or longer: the date of its midnight, or else the session of its start."""
    is_midnight = is_local_midnight(sequencer, start_ts) or start_ts % DAY_NS == 0
    if is_midnight or flags & DATED:
        return (start_ts + EASTMOST_NS) // DAY_NS
    return start_ts // DAY_NS if flags & ROUND_THE_CLOCK else int(sequencer.session)

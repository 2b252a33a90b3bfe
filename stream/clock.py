"""Every rule about believing a time. One wild time would close all bars, and make all that follows late.

is_believed      everywhere: not a minute ahead of its arrival unless VOUCHED for, nor marked WILD_TIME below
vet_events       a live feed: no leap that the next event contradicts, whatever the host's clock says
mark_lone_leaps  a file of frames without arrival times: not a minute ahead of both neighbours
lone_leaps       a table, whose rows may be sparse: not a day ahead of both neighbours
count_strays     a file's first events: not ten years before the rest
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from warptape.kernels.features.spec import DAY_NS
from warptape.kernels.native.jit import kernel, subroutine
from warptape.kernels.records import (
    CELL,
    CLOCK,
    KINDS,
    NO_TIME,
    SECOND_NS,
    TIME_MIN_NS,
    VOUCHED,
    WILD_TIME,
    Records,
)
from warptape.stream.whole_events import message_end

AHEAD_MAX_NS = 60 * SECOND_NS
TABLE_AHEAD_MAX_NS = DAY_NS
BEHIND_MAX_NS = 3650 * DAY_NS
_STRAYS_MAX = 10

AHEAD_NS = 5 * SECOND_NS
"""A time is a leap if it is this much further on than the time that has passed explains."""
LEAP_NS = 600 * SECOND_NS
"""The same, for a time that the host's clock agrees with, and for a recording's."""
CLOCK_ERROR_MAX_NS = DAY_NS
"""How wrong the host's clock may be. A feed that is further behind it is a recording."""
INSISTENCE_NS = 30 * SECOND_NS
"""A feed that sends only impossible times for this long has the better clock."""

# The fields of a live feed's state. Checkpoints of version 1 end at DELAY_NS.
LATEST_TS = 0  # the greatest trusted event time, or 0
LATEST_RECEIVED_TS = 1  # when that arrived
SILENT_SINCE = 2  # the wall-clock time from which silence is counted
DOUBTED_TS = 3  # a leap that found no witness, if no event has come since
SLOTS_SEEN = 4
DELAY_NS = 5  # how late the feed is meant to be
RECKONED_TS = 6  # where the feed would be if it were not lagging, or 0
RECKONED_AT = 7  # the wall-clock time of that
IMPOSSIBLE_SINCE = 8  # the arrival of the first impossible time after a trusted one
IMPOSSIBLE_AFTER_TS = 9  # that trusted one
STATE_WORDS = 10


@subroutine
def is_believed(event: Any) -> bool:
    return not (_is_ahead_of_arrival(event) or event.flags & WILD_TIME)


@subroutine
def merging_ts(event: Any) -> int:
    """Its place among other sources' events. A time that is not believed must not hold back those behind."""
    if event.flags & WILD_TIME:
        return TIME_MIN_NS
    return int(event.received_ts if _is_ahead_of_arrival(event) else event.ts)


@subroutine
def _is_ahead_of_arrival(event: Any) -> bool:
    return bool(
        event.received_ts != NO_TIME
        and event.ts > event.received_ts + AHEAD_MAX_NS
        and not (event.flags & VOUCHED or event.kind == CLOCK)
    )


@kernel
def vet_events(events: Records, state: NDArray[np.int64], is_final: bool) -> int:
    """Mark a live feed's wild times, and return how many events are settled. The rest need more to follow.

    Arrival times miss small leaps, say nothing on a delayed feed or a served recording, and may be wrong.
    So a time is held against the feed's own, and a leap against the next event, for which it must wait.
    """
    wild_until = 0
    for index in range(len(events)):
        event = events[index]
        state[SLOTS_SEEN] = max(state[SLOTS_SEEN], event.instrument + 1)
        if not KINDS[event.kind].is_market or event.flags & (WILD_TIME | VOUCHED):
            continue
        leap_ns = event.ts - state[LATEST_TS] - max(0, event.received_ts - state[LATEST_RECEIVED_TS])
        is_ahead = _is_ahead_of_arrival(event)
        if leap_ns > AHEAD_NS or is_ahead:
            leap_ns = _unexplained_ns(event, state, leap_ns)
            if is_ahead and leap_ns > AHEAD_MAX_NS and _is_impossible(event, state):
                continue
            step_max_ns = _step_max_ns(event, state)
            is_second_leap = state[DOUBTED_TS] > 0 and event.ts > state[DOUBTED_TS] - step_max_ns
            if index >= wild_until and leap_ns > step_max_ns and not is_second_leap:
                witness = _witness(events, index)
                if witness == len(events):
                    if not is_final:
                        return index
                    wild_until, state[DOUBTED_TS] = witness, event.ts
                elif events[witness].ts < event.ts - leap_ns // 2:
                    wild_until = witness
            event.flags |= VOUCHED if is_ahead and index >= wild_until else 0
        if index < wild_until:
            event.flags |= WILD_TIME
            continue
        state[DOUBTED_TS] = 0
        if event.ts >= state[LATEST_TS]:
            state[LATEST_TS] = event.ts
            state[LATEST_RECEIVED_TS] = state[SILENT_SINCE] = event.received_ts
    return len(events)


@subroutine
def _unexplained_ns(event: Any, state: NDArray[np.int64], leap_ns: int) -> int:
    """A feed that catches up makes no leap. Its first event has only the host's clock to go by."""
    if not state[LATEST_TS]:
        return int(event.ts - event.received_ts) if _is_ahead_of_arrival(event) else 0
    reckoned_ts = state[RECKONED_TS] + max(0, event.received_ts - state[RECKONED_AT])
    return int(min(leap_ns, event.ts - reckoned_ts)) if state[RECKONED_TS] else leap_ns


@subroutine
def _is_impossible(event: Any, state: NDArray[np.int64]) -> bool:
    """Of a time far ahead of both the host's clock and the feed's: whether no witness could save it."""
    if event.ts > event.received_ts + CLOCK_ERROR_MAX_NS:
        return True
    if state[IMPOSSIBLE_AFTER_TS] != state[LATEST_TS]:
        state[IMPOSSIBLE_AFTER_TS] = state[LATEST_TS]
        state[IMPOSSIBLE_SINCE] = event.received_ts
    return bool(state[LATEST_TS] and abs(event.received_ts - state[IMPOSSIBLE_SINCE]) < INSISTENCE_NS)


@subroutine
def _step_max_ns(event: Any, state: NDArray[np.int64]) -> int:
    ahead_ns = event.ts - (event.received_ts - state[DELAY_NS])
    return LEAP_NS if abs(ahead_ns) <= AHEAD_NS or ahead_ns < -CLOCK_ERROR_MAX_NS else AHEAD_NS


@subroutine
def _witness(events: Records, index: int) -> int:
    """The next event that is not of the same message, as the levels of a book are."""
    suspect = events[index]
    for later in range(index + 1, len(events)):
        event = events[later]
        if KINDS[event.kind].is_market and (event.ts != suspect.ts or event.instrument != suspect.instrument):
            return later
    return len(events)


@kernel
def mark_lone_leaps(events: Records, previous_ts: int, next_ts: int) -> int:
    """Takes the times on both sides of these events, and returns the last that is believed."""
    end = 0
    for at in range(len(events)):
        event = events[at]
        if event.ts - previous_ts > AHEAD_MAX_NS and event.received_ts == NO_TIME:
            end = end if end > at else message_end(events, at)
            if event.ts - (events[end].ts if end < len(events) else next_ts) > AHEAD_MAX_NS:
                event.flags |= WILD_TIME
                continue
        previous_ts = event.ts
    return previous_ts


def lone_leaps(ts: NDArray[np.int64], is_start: bool) -> NDArray[np.bool_]:
    """A mask of a table's times. The last cannot be judged yet, nor the first unless it starts the table."""
    is_wild = np.zeros(len(ts), bool)
    is_wild[:-1] = ts[:-1] - ts[1:] > TABLE_AHEAD_MAX_NS
    is_wild[1:] &= ts[1:] - ts[:-1] > TABLE_AHEAD_MAX_NS
    is_wild[0] &= is_start
    return is_wild


def count_strays(first_events: Records) -> int:
    """How many of a file's first records are over ten years before all that follow, and fewer than those.

    The clock has not started yet, so it could not call them late.
    """
    places = np.flatnonzero(first_events["kind"] != CELL)[: 2 * _STRAYS_MAX + 1]
    ts = first_events["ts"][places]
    for count in range((len(ts) - 1) // 2, 0, -1):
        if ts[count:].min() - ts[:count].max() > BEHIND_MAX_NS:
            kinds = KINDS[first_events["kind"][places[:count]]]
            return int(places[count - 1]) + 1 if (kinds["is_market"] & ~kinds["is_in_parts"]).all() else 0
    return 0

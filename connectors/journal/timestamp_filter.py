"""The feed's own time: how far it has got in silence, and which timestamps are too wild to trust.

The engine doubts a time that is a minute ahead of its own arrival. That misses smaller leaps, and says
nothing on a delayed feed or a served recording. So a leap is checked against the event after it, for
which it must wait. A host's clock that is steadily wrong makes no leaps.
"""

import numpy as np
from numpy.typing import NDArray

from warptape.kernels.native.jit import kernel, subroutine
from warptape.kernels.records import LEVEL, SECOND_NS, WILD_TIME, Records
from warptape.stream.sequencer.planning import AHEAD_MAX_NS

LEAP_NS = 600 * SECOND_NS
"""A time is a leap if it is this much further on than the wall clock explains."""
AHEAD_NS = 5 * SECOND_NS
"""This much is a leap, for a time that is also so far ahead of where the feed should be."""
WITNESS_WAIT_NS = SECOND_NS
SILENCE_MIN_NS = SECOND_NS // 10

# The fields of the state.
LATEST_TS = 0  # the greatest trusted event time, or 0
LATEST_RECEIVED_TS = 1  # when that arrived
SILENT_SINCE = 2  # the wall-clock time from which silence is counted
DOUBTED_TS = 3  # a leap that found no witness, if no event has come since
SLOTS_SEEN = 4
DELAY_NS = 5  # how late the feed is meant to be
STATE_WORDS = 6


class TimestampFilter:
    def __init__(self) -> None:
        self.state = np.zeros(STATE_WORDS, np.int64)

    def vet(self, events: Records, *, is_final: bool = False) -> int:
        """Mark wild times, and return how many events are settled. The rest need more to follow them."""
        return vet_events(events, self.state, is_final)

    def silent_time(self, now: int) -> int | None:
        """The event time that the feed has reached by keeping silent, if it has."""
        silence_ns = now - int(self.state[SILENT_SINCE])
        if not self.state[LATEST_TS] or silence_ns < SILENCE_MIN_NS:
            return None
        return int(self.state[LATEST_TS]) + silence_ns

    def restart_silence(self, now: int) -> None:
        """Time during which nobody listened was not silence."""
        self.state[SILENT_SINCE] = now

    @property
    def latest_ts(self) -> int:
        return int(self.state[LATEST_TS])

    @property
    def slots_seen(self) -> int:
        """How many instruments the events so far have named."""
        return int(self.state[SLOTS_SEEN])


@kernel
def vet_events(events: Records, state: NDArray[np.int64], is_final: bool) -> int:
    wild_until = 0
    for index in range(len(events)):
        event = events[index]
        state[SLOTS_SEEN] = max(state[SLOTS_SEEN], event.instrument + 1)
        if event.kind > LEVEL or event.flags & WILD_TIME or event.ts > event.received_ts + AHEAD_MAX_NS:
            continue
        leap_ns = event.ts - state[LATEST_TS] - max(0, event.received_ts - state[LATEST_RECEIVED_TS])
        step_max_ns = AHEAD_NS if event.ts > event.received_ts - state[DELAY_NS] + AHEAD_NS else LEAP_NS
        is_second_leap = state[DOUBTED_TS] > 0 and event.ts > state[DOUBTED_TS] - step_max_ns
        if index >= wild_until and state[LATEST_TS] and leap_ns > step_max_ns and not is_second_leap:
            witness = _witness(events, index)
            if witness == len(events):
                if not is_final:
                    return index
                wild_until, state[DOUBTED_TS] = witness, event.ts
            elif events[witness].ts < event.ts - leap_ns // 2:
                wild_until = witness
        if index < wild_until:
            event.flags |= WILD_TIME
            continue
        state[DOUBTED_TS] = 0
        if event.ts >= state[LATEST_TS]:
            state[LATEST_TS] = event.ts
            state[LATEST_RECEIVED_TS] = state[SILENT_SINCE] = event.received_ts
    return len(events)


@subroutine
def _witness(events: Records, index: int) -> int:
    """The next event that is not of the same message, as the levels of a book are."""
    suspect = events[index]
    for later in range(index + 1, len(events)):
        event = events[later]
        if event.kind <= LEVEL and (event.ts != suspect.ts or event.instrument != suspect.instrument):
            return later
    return len(events)

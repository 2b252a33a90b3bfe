"""Marks a lone time that is far ahead of both its neighbours, so that it cannot move the clock."""

import numpy as np

from warptape.connectors.files.reading import Reader
from warptape.kernels.jit import kernel
from warptape.kernels.records import EVENT, NO_TIME, SECOND_NS, TIME_MAX_NS, WILD_TIME, Records

FAR_AHEAD_NS = 60 * SECOND_NS


class WildTimes:
    """Passes a reader's events on in place, looking one event ahead."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._next = np.empty(1, EVENT)
        self._has_next = False
        self._previous_ts = NO_TIME

    @property
    def progress(self) -> float:
        return self._reader.progress

    def read_into(self, events: Records) -> int:
        count = int(self._has_next)
        events[:count] = self._next[:count]
        if count < len(events):
            count += self._reader.read_into(events[count:])
        self._has_next = bool(count and self._reader.read_into(self._next))
        next_ts = int(self._next["ts"][0]) if self._has_next else TIME_MAX_NS
        self._previous_ts = _mark(events[:count], self._previous_ts, next_ts)
        return count

    def close(self) -> None:
        self._reader.close()


@kernel
def _mark(events: Records, previous_ts: int, next_ts: int) -> int:
    for at in range(len(events)):
        event = events[at]
        following_ts = events[at + 1]["ts"] if at + 1 < len(events) else next_ts
        lead_ns = min(event["ts"] - previous_ts, event["ts"] - following_ts)
        if lead_ns > FAR_AHEAD_NS and event["received_ts"] == NO_TIME:
            event["flags"] |= WILD_TIME
        else:
            previous_ts = event["ts"]
    return previous_ts

"""Times that a file's other events show to be wrong."""

import numpy as np

from warptape.connectors.files.reading import Reader, join
from warptape.kernels.native.jit import kernel
from warptape.kernels.records import (
    ENDS_MESSAGE,
    EVENT,
    LEVEL,
    NO_TIME,
    SECOND_NS,
    TIME_MAX_NS,
    WILD_TIME,
    Records,
)

FAR_AHEAD_NS = 60 * SECOND_NS
FAR_BEHIND_NS = 3650 * 86_400 * SECOND_NS
_STRAYS_MAX = 10


def count_strays(first_events: Records) -> int:
    """How many of a file's first events are over ten years before all that follow, and fewer than those.

    The clock has not started yet, so it could not call them late.
    """
    ts = first_events["ts"][: 2 * _STRAYS_MAX + 1]
    for count in range((len(ts) - 1) // 2, 0, -1):
        if ts[count:].min() - ts[:count].max() > FAR_BEHIND_NS:
            return count if (first_events["kind"][:count] < LEVEL).all() else 0
    return 0


class WildTimes:
    """Marks a lone event or book message far ahead of both its neighbours, so that it moves no clock."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._ahead = np.empty(0, EVENT)
        self._previous_ts = NO_TIME

    @property
    def progress(self) -> float:
        return self._reader.progress

    def read_into(self, events: Records) -> int:
        count = min(len(self._ahead), len(events))
        events[:count], self._ahead = self._ahead[:count], self._ahead[count:]
        if count < len(events):
            count += self._reader.read_into(events[count:])
        if count:
            self._previous_ts = _mark(
                events[:count], self._previous_ts, self._ts_after(events[count - 1 : count])
            )
        return count

    def close(self) -> None:
        self._reader.close()

    def _ts_after(self, last: Records) -> int:
        """Read ahead to the first event that is not of the same message."""
        is_whole = _message_end(last, 0) == 1
        while (place := 0 if is_whole else _message_end(self._ahead, 0)) >= len(self._ahead):
            more = np.empty(len(self._ahead) + 1, EVENT)
            if not (count := self._reader.read_into(more)):
                return TIME_MAX_NS
            self._ahead = join([self._ahead, more[:count]])
        return int(self._ahead["ts"][place])


@kernel
def _message_end(events: Records, start: int) -> int:
    """The place after the message that goes on at `start`: beyond the events, if it is unfinished."""
    for at in range(start, len(events)):
        if events[at]["kind"] != LEVEL or events[at]["flags"] & ENDS_MESSAGE:
            return at + 1
    return len(events) + 1


@kernel
def _mark(events: Records, previous_ts: int, next_ts: int) -> int:
    end = 0
    for at in range(len(events)):
        event = events[at]
        if event["ts"] - previous_ts > FAR_AHEAD_NS and event["received_ts"] == NO_TIME:
            end = end if end > at else _message_end(events, at)
            if event["ts"] - (events[end]["ts"] if end < len(events) else next_ts) > FAR_AHEAD_NS:
                event["flags"] |= WILD_TIME
                continue
        previous_ts = event["ts"]
    return previous_ts

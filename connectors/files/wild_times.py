"""Reads ahead in a file of frames, so that each time can be judged by the one after it."""

import numpy as np

from warptape.connectors.files.reading import Reader, join
from warptape.kernels.records import EVENT, NO_TIME, TIME_MAX_NS, Records
from warptape.stream.clock import mark_lone_leaps
from warptape.stream.whole_events import message_end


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
            next_ts = self._ts_after(events[count - 1 : count])
            self._previous_ts = mark_lone_leaps(events[:count], self._previous_ts, next_ts)
        return count

    def close(self) -> None:
        self._reader.close()

    def _ts_after(self, last: Records) -> int:
        """Read ahead to the first event that is not of the same message."""
        is_whole = message_end(last, 0) == 1
        while (place := 0 if is_whole else message_end(self._ahead, 0)) >= len(self._ahead):
            more = np.empty(len(self._ahead) + 1, EVENT)
            if not (count := self._reader.read_into(more)):
                return TIME_MAX_NS
            self._ahead = join([self._ahead, more[:count]])
        return int(self._ahead["ts"][place])

"""Playing a recording at a multiple of its own speed."""

import asyncio
from collections.abc import AsyncIterator

import numpy as np

from warptape.kernels.records import END, NO_TIME, SECOND_NS, TIME_MIN_NS, WILD_TIME, Records


class Pace:
    """Says when recorded events are due: by arrival time where there is one, else by event time."""

    def __init__(self, speed: float) -> None:
        self._recorded_ns_per_s = speed * SECOND_NS
        self._origin: tuple[int, float] | None = None
        self._given_count = self._due_count = 0

    @property
    def share_due(self) -> float:
        """Of the events given so far. A source reads ahead, so its own progress is too high by this."""
        return self._due_count / (self._given_count or 1)

    async def due(self, events: Records) -> AsyncIterator[int]:
        """Yield how many more of the events are due, sleeping in between, until all are."""
        times = np.where(events["received_ts"] == NO_TIME, events["ts"], events["received_ts"])
        times[(events["kind"] == END) | (events["flags"] & WILD_TIME != 0)] = TIME_MIN_NS
        times = np.maximum.accumulate(times)
        now_s = asyncio.get_running_loop().time
        if self._origin is None and times[-1] != TIME_MIN_NS:
            self._origin = int(times[times != TIME_MIN_NS][0]), now_s()
        first_ns, start_s = self._origin or (TIME_MIN_NS, now_s())
        due_s = start_s + (times - first_ns) / self._recorded_ns_per_s
        done = 0
        self._given_count = self._given_count + len(events)
        while done < len(events):
            await asyncio.sleep(max(due_s[done] - now_s(), 0))
            reached = max(int(due_s.searchsorted(now_s(), "right")), done + 1)
            self._due_count += reached - done
            yield reached - done
            done = reached

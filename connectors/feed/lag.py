"""Where the feed has got to, judged from its last few frames without decoding them."""

import time
from collections import deque
from collections.abc import Callable
from statistics import median_low

from warptape.kernels.records import SECOND_NS

LAG_MEMORY_NS = 60 * SECOND_NS


class LagEstimator:
    """Each answer is a median, so one wild timestamp does not sway it."""

    def __init__(self, event_ts: Callable[[bytes], int | None], delay_s: float) -> None:
        self.event_ts = event_ts
        self._delay_ns = round(delay_s * SECOND_NS)
        self._frames: deque[tuple[bytes, int]] = deque(maxlen=5)

    def add(self, frame: bytes, received_ts: int) -> None:
        self._frames.append((frame, received_ts))

    def recent_ts(self) -> int | None:
        """An event time from shortly before the last frame."""
        times = [ts for ts, _ in self._samples()]
        return median_low(times) if times else None

    def feed_ts(self) -> int:
        """The event time that the feed is at now, even if it is silent."""
        lags = [received_ts - ts for ts, received_ts in self._samples()]
        return time.time_ns() - max(0, median_low(lags) if lags else self._delay_ns)

    def lag_s(self) -> float | None:
        since = time.time_ns() - LAG_MEMORY_NS
        lags = [received_ts - ts for ts, received_ts in self._samples() if received_ts > since]
        return max(0, median_low(lags) - self._delay_ns) / SECOND_NS if lags else None

    def _samples(self) -> list[tuple[int, int]]:
        return [(ts, received_ts) for frame, received_ts in self._frames if (ts := self.event_ts(frame))]

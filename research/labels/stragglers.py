"""Events that come later than the grace. A label that was released at once would lack them."""

import numpy as np

from warptape.kernels.records import LATE, SECOND_NS, TIME_MIN_NS, Records
from warptape.stream.rejects import Rejects

OVERDUE_MAX_NS = 30 * SECOND_NS
"""Anything later is a stray print, and not a feed that lags. To wait for such would only fill the memory."""
_TIMES = ["ts", "known_ts"]


def stragglers_among(header: Records) -> Records:
    return header[_TIMES][np.flatnonzero(header["flags"] & LATE)]


class Patience:
    """Labels wait twice as long as any event so far has been overdue."""

    def __init__(self, grace_ns: int, rejects: Rejects) -> None:
        self._grace_ns, self._rejects = grace_ns, rejects
        self._wait_ns = 0
        self._complete_ts = TIME_MIN_NS

    def note(self, stragglers: Records) -> None:
        overdue_ns = stragglers["known_ts"] - self._grace_ns - stragglers["ts"]
        self._wait_ns = max(self._wait_ns, 2 * int(overdue_ns[overdue_ns <= OVERDUE_MAX_NS].max(initial=0)))
        if len(missed := stragglers["ts"][stragglers["ts"] <= self._complete_ts]):
            where = f"an event of {missed[0].astype('M8[ns]')}Z came after labels that may need it"
            self._rejects.add("late_for_labels", len(missed), f"{where}; a longer `grace` waits for such")

    def complete_ts(self, settled_ts: int) -> int:
        """Up to when labels may be released, now that the engine has settled this far."""
        self._complete_ts = max(self._complete_ts, settled_ts - self._wait_ns)
        return self._complete_ts

"""The count of everything that could not be used, by reason."""

import logging
import threading
from collections import Counter

log = logging.getLogger(__name__)


class Rejects:
    """Counts bad input, and logs where each reason was first seen. Any thread may call."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._lock = threading.Lock()

    def add(self, reason: str, count: int = 1, where: str = "") -> None:
        """`reason` is a fixed snake_case word, as it labels metrics; `where` names the file and line."""
        if not count:
            return
        with self._lock:
            is_new = reason not in self._counts
            self._counts[reason] += int(count)
        if is_new:
            log.warning("%s%s (counted; later ones are not logged)", f"{where}: " if where else "", reason)

    def counts(self) -> dict[str, int]:
        with self._lock:
            return dict(self._counts)


class UncountedRejects(Rejects):
    """For an engine whose events another engine gets too, and counts."""

    def add(self, reason: str, count: int = 1, where: str = "") -> None:
        pass

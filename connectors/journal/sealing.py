"""Compresses a journal's finished files, away from the path of a tick."""

import logging
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from warptape.connectors.journal.segments import segment_path, write_sealed
from warptape.connectors.outage import Outage

log = logging.getLogger(__name__)


class Sealer:
    """A file is replaced whole and keeps its positions, so readers and checkpoints need not know."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._sealed_until = -1
        self._deleting = threading.Lock()
        self._outage = Outage(log, "the journal is being compressed again")

    def seal(self, starts: Iterable[int]) -> None:
        """Those of these files that need it. What fails is left as it is, for the next call."""
        unfinished = self._folder / "sealing"
        for start in (start for start in starts if start > self._sealed_until):
            path = segment_path(self._folder, start)
            try:
                with suppress(FileNotFoundError):  # deleted meanwhile
                    if write_sealed(path, unfinished):
                        with self._deleting:
                            path.stat()
                            unfinished.replace(path)
            except OSError as error:
                return self._outage.note(f"cannot compress the journal in {self._folder}: {error.strerror}")
            finally:
                with suppress(OSError):
                    unfinished.unlink()
            self._sealed_until = start
            self._outage.end()

    def delete(self, start: int) -> None:
        """So that sealing cannot bring the file back."""
        with self._deleting:
            segment_path(self._folder, start).unlink(missing_ok=True)

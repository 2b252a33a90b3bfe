"""Batches of rows as Arrow's. A large batch is turned into columns while the next is computed."""

from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from warptape.stream.encoding.arrow import to_arrow
from warptape.stream.engine import Engine
from warptape.stream.rows import Rows

_LARGE_BYTES = 1 << 20


class RowTables:
    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._spaces = [np.empty(0, np.uint8)] * 2
        self._thread: ThreadPoolExecutor | None = None
        self._coming: Future[pa.RecordBatch] | None = None
        self._batches: list[pa.RecordBatch] = []

    def claim(self, engine: Engine, size_bytes: int) -> NDArray[np.uint8]:
        """For the next batch's rows: not the memory of the last, which may still be read."""
        self._spaces.reverse()
        if len(self._spaces[0]) <= size_bytes:
            self._spaces[0] = engine.allocate(min(2 * size_bytes + 1, engine.result_bytes_max))
        return self._spaces[0]

    def add(self, rows: Rows) -> None:
        """Call it for every batch, even one with no rows."""
        self._wait()
        convert = partial(to_arrow, rows, is_kept=True, threads=self._threads)
        if self._threads > 1 and rows.values.nbytes >= _LARGE_BYTES:
            self._thread = self._thread or ThreadPoolExecutor(1, "columns")
            self._coming = self._thread.submit(convert)
        elif len(rows):
            self._batches.append(convert())

    def take(self) -> list[pa.RecordBatch]:
        """All that were added since the last call. No thread is left."""
        if self._thread:
            self._thread.shutdown()
            self._thread = None
        self._wait()
        batches, self._batches = self._batches, []
        return batches

    def _wait(self) -> None:
        coming, self._coming = self._coming, None
        if coming:
            self._batches.append(coming.result())

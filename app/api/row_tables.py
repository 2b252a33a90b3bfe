"""Batches of rows as Arrow's. A large batch is turned into columns while the next is computed."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from warptape.stream.encoding.arrow import to_arrow
from warptape.stream.engine import Engine
from warptape.stream.rows import Rows

_LARGE_BYTES = 1 << 20
_AT_ONCE = 3
"""Part of a conversion holds the GIL, and the rest is shared among threads. So several go on together."""


class RowTables:
    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._spaces = deque([np.empty(0, np.uint8)] * (_AT_ONCE + 1 if threads > 1 else 1))
        self._pools: tuple[ThreadPoolExecutor, ...] = ()
        self._coming: deque[Future[pa.RecordBatch]] = deque()
        self._batches: list[pa.RecordBatch] = []

    def claim(self, engine: Engine, size_bytes: int) -> NDArray[np.uint8]:
        """For the next batch's rows: memory that no conversion is reading."""
        self._wait(len(self._spaces) - 1)
        if len(self._spaces[0]) <= size_bytes:
            self._spaces[0] = engine.allocate(size_bytes * 5 // 4 + 1)
        return self._spaces[0]

    def add(self, rows: Rows) -> None:
        if self._threads > 1 and rows.values.nbytes >= _LARGE_BYTES:
            self._pools = self._pools or tuple(
                ThreadPoolExecutor(size, "columns") for size in (_AT_ONCE, self._threads)
            )
            of_batches, of_columns = self._pools
            self._coming.append(of_batches.submit(to_arrow, rows, is_kept=True, threads=of_columns))
            self._spaces.rotate(-1)
        elif len(rows):
            self._wait(0)
            self._batches.append(to_arrow(rows, is_kept=True))

    def take(self) -> list[pa.RecordBatch]:
        """All that were added since the last call. No thread is left."""
        pools, self._pools = self._pools, ()
        for pool in pools:
            pool.shutdown()
        self._wait(0)
        batches, self._batches = self._batches, []
        return batches

    def _wait(self, unfinished_max: int) -> None:
        while len(self._coming) > unfinished_max:
            self._batches.append(self._coming.popleft().result())

"""A Parquet file whose row groups are encoded on several threads.

Arrow writes a file on one. So each group becomes a file of its own in memory, and those are joined.
"""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import pyarrow as pa
from pyarrow import parquet

from warptape.connectors.sinks.parquet_footer import moved

ENCODERS_MAX = 12
_LABELS = ("symbol", "venue", "flags")
_MARK = b"PAR1"
_TAIL_BYTES = 8
"""The footer's length, and the mark again."""


class ParquetGroups:
    """Its bytes are the same for any number of threads. It writes nothing before its first group."""

    def __init__(
        self, write: Callable[[Any], object], schema: pa.Schema, threads: int, labels: Sequence[str] = _LABELS
    ) -> None:
        """The `labels` get dictionaries. Those of floats would take most of the time, for nothing."""
        self._labels = list(labels)
        self.encoders = min(threads, ENCODERS_MAX)
        self._write, self._schema = write, schema
        self._threads = ThreadPoolExecutor(self.encoders, "parquet")
        self._appender = ThreadPoolExecutor(1, "parquet file")
        self._coming: deque[Future[None]] = deque()
        self._footer = parquet.read_metadata(pa.BufferReader(self._encoded(None)))
        self._written_bytes = 0

    def add(self, make_rows: Callable[[], pa.RecordBatch]) -> None:
        """It is called on another thread. Only the last `encoders` of them may not have returned yet."""
        encoded = self._threads.submit(self._encoded, make_rows)
        earlier = self._coming[-1] if self._coming else None
        self._coming.append(self._appender.submit(self._append, encoded, earlier))
        while self._coming and (len(self._coming) > self.encoders or self._coming[0].done()):
            self._coming.popleft().result()

    def finish(self) -> None:
        while self._coming:
            self._coming.popleft().result()
        self._threads.shutdown()
        self._appender.shutdown()
        self._footer.write_metadata_file(ending := pa.BufferOutputStream())
        self._write(memoryview(ending.getvalue())[len(_MARK) if self._written_bytes else 0 :])

    def _encoded(self, make_rows: Callable[[], pa.RecordBatch] | None) -> pa.Buffer:
        options = {"use_dictionary": self._labels, "write_page_index": False}
        with parquet.ParquetWriter(file := pa.BufferOutputStream(), self._schema, **options) as writer:
            if make_rows and len(rows := make_rows()):
                writer.write_batch(rows, len(rows))
        return file.getvalue()

    def _append(self, encoded: Future[pa.Buffer], earlier: Future[None] | None = None) -> None:
        if earlier:
            earlier.result()  # nothing is written after a failure
        file = memoryview(encoded.result()).cast("B")
        footer_start = len(file) - _TAIL_BYTES - int.from_bytes(file[-_TAIL_BYTES : -len(_MARK)], "little")
        start = len(_MARK) if self._written_bytes else 0
        footer = moved(
            bytes(file[footer_start:-_TAIL_BYTES]), self._written_bytes - start, self._footer.num_row_groups
        )
        alone = _MARK + footer + len(footer).to_bytes(4, "little") + _MARK
        self._footer.append_row_groups(parquet.read_metadata(pa.BufferReader(alone)))
        self._write(file[start:footer_start])
        self._written_bytes += footer_start - start

"""A table as chunks of Arrow columns, and the two kinds that need no parsing."""

from collections.abc import Generator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from warptape.connectors.files.reading import BLOCK_EVENTS
from warptape.kernels.errors import WarptapeError
from warptape.kernels.records import Records


class Chunk(NamedTuple):
    columns: pa.RecordBatch
    numbers: Records  # of each row, as the user would count lines or rows
    malformed: Records = np.empty(0, np.int64)  # the numbers of lines that are not rows


Chunks = Generator[Chunk, None, None]


class Table:
    """Rows that can be read any number of times."""

    name: str
    column_names: list[str]
    row_word = "row"
    file_name: str | None = None
    bar_ns: int | None = None  # if the format settles it
    progress = 0.0
    # A text format may give these as int64 and float64, where their cells are plain.
    whole_columns: Sequence[str] = ()
    real_columns: Sequence[str] = ()

    def chunks(self, names: list[str]) -> Chunks:
        """The named columns, of which the first holds times."""
        raise NotImplementedError


class MemoryTable(Table):
    def __init__(self, table: pa.Table, name: str) -> None:
        self.name = name
        self.column_names = table.column_names
        self.bar_ns = _stated_bar_ns(table.schema)
        self._table = table

    def chunks(self, names: list[str]) -> Chunks:
        table = self._table.select(names)
        for start in range(0, len(table), BLOCK_EVENTS):
            rows = pa.concat_batches(table.slice(start, BLOCK_EVENTS).to_batches())
            self.progress = (start + len(rows)) / len(table)
            yield Chunk(rows, np.arange(start + 1, start + 1 + len(rows)))


class ParquetTable(Table):
    def __init__(self, path: Path) -> None:
        import pyarrow.parquet as pq

        self.name, self.file_name = str(path), path.name
        try:
            with pq.ParquetFile(path) as file:
                self._schema = file.schema_arrow
        except (pa.ArrowException, OSError) as error:
            raise self._damaged(error) from None
        self.column_names = self._schema.names
        self.bar_ns = _stated_bar_ns(self._schema)

    def chunks(self, names: list[str]) -> Chunks:
        import pyarrow.parquet as pq

        labels = [
            name for name in names[1:] if self._schema.field(name).type in (pa.string(), pa.large_string())
        ]
        start = 1
        try:
            with pq.ParquetFile(
                self.name, read_dictionary=labels, buffer_size=1 << 18, pre_buffer=False
            ) as file:
                for rows in file.iter_batches(BLOCK_EVENTS, columns=names, use_threads=False):
                    self.progress = (start - 1 + len(rows)) / file.metadata.num_rows
                    yield Chunk(rows, np.arange(start, start + len(rows)))
                    start += len(rows)
        except (pa.ArrowException, OSError) as error:
            raise self._damaged(error) from None

    def _damaged(self, error: Exception) -> WarptapeError:
        return WarptapeError(f"{self.name}: the Parquet file is truncated or damaged ({str(error).strip()})")


def _stated_bar_ns(schema: pa.Schema) -> int | None:
    """`fetch` states it, as a few sparse bars do not show their length."""
    stated = (schema.metadata or {}).get(b"warptape.bar_ns", b"")
    return int(stated) if stated.isdigit() else None

"""A Parquet file as a table."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import pyarrow as pa
from pyarrow import parquet

from warptape.connectors.files.reading import BLOCK_EVENTS
from warptape.connectors.files.tables.table import ArrowTable, Chunks, undamaged
from warptape.connectors.files.text import TextFile


class ParquetTable(ArrowTable):
    format = "Parquet"

    def __init__(self, file: TextFile, threads: int) -> None:
        self.path, self._file, self._threads = file.path, file, threads
        with self._open() as parquet:
            super().__init__(file.name, parquet.schema_arrow, parquet.metadata.num_rows)

    def is_sorted_by(self, name: str) -> bool:
        """Each row group must declare the order, and their ranges must follow each other."""
        if not pa.types.is_timestamp(kind := self._schema.field(name).type) and not pa.types.is_integer(kind):
            return False
        with self._open() as file:
            groups = list(map(file.metadata.row_group, range(file.num_row_groups)))
        bounds = []
        for group in groups:
            if not (order := group.sorting_columns) or order[0].descending:
                return False
            column = group.column(order[0].column_index)
            if column.path_in_schema != name or not (column.is_stats_set and column.statistics.has_min_max):
                return False
            bounds += [column.statistics.min_raw, column.statistics.max_raw]
        # Counts in several units would be in order too, though their times are not.
        return bounds == sorted(bounds) and bool(bounds) and 0 < bounds[-1] < 100 * bounds[0]

    def chunks(self, names: list[str]) -> Chunks:
        text_types = pa.string(), pa.large_string()
        with self._open([name for name in names[1:] if self._schema.field(name).type in text_types]) as file:
            has_spare_threads = self._threads > len(names)  # Arrow takes one for each column
            yield from self._numbered(
                file.iter_batches(BLOCK_EVENTS, columns=names, use_threads=has_spare_threads)
            )

    @contextmanager
    def _open(self, labels: Sequence[str] = ()) -> Iterator[parquet.ParquetFile]:
        options = {"read_dictionary": labels, "buffer_size": 1 << 18, "pre_buffer": False}
        with (
            undamaged(self._file, self.format),
            parquet.ParquetFile(self._file.stored_at, **options) as file,
        ):
            yield file

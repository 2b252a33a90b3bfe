"""A Parquet file as a table."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from warptape.connectors.files.reading import BLOCK_EVENTS, Reading
from warptape.connectors.files.tables.cells import to_numpy
from warptape.connectors.files.tables.table import ArrowTable, Chunks, undamaged
from warptape.connectors.files.text import TextFile
from warptape.kernels.records import Records


class ParquetTable(ArrowTable):
    format = "Parquet"

    def __init__(self, file: TextFile, reading: Reading) -> None:
        self.path, self._file, self._reading = file.path, file, reading
        with self._open() as parquet:
            super().__init__(file.name, parquet.schema_arrow, parquet.metadata.num_rows)

    def is_sorted_by(self, name: str) -> bool:
        """The ranges of its row groups must follow each other, and each must be in order."""
        if not pa.types.is_timestamp(kind := self._schema.field(name).type) and not pa.types.is_integer(kind):
            return False
        with self._open() as file:
            metadata = file.metadata
        place = [metadata.schema.column(at).path for at in range(metadata.num_columns)].index(name)
        bounds, undeclared = [], []
        for index, group in enumerate(map(metadata.row_group, range(metadata.num_row_groups))):
            column, order = group.column(place), group.sorting_columns
            if not (column.is_stats_set and column.statistics.has_min_max):
                return False
            bounds += [column.statistics.min_raw, column.statistics.max_raw]
            if not order or order[0].descending or order[0].column_index != place:
                undeclared.append(index)
        # Counts in several units would be in order too, though their times are not.
        if not (bounds == sorted(bounds) and bounds and 0 < bounds[-1] < 100 * bounds[0]):
            return False
        if not undeclared:
            return True
        shares = np.array_split(undeclared, min(self._reading.threads, len(undeclared)))
        with ThreadPoolExecutor(len(shares), "survey") as threads:
            each = threads.map if len(shares) > 1 else map
            return all(each(partial(self._rises, name, metadata), shares))

    def _rises(self, name: str, metadata: parquet.FileMetaData, groups: Records) -> bool:
        with self._open(metadata=metadata) as file:
            latest = 0
            batches = file.iter_batches(BLOCK_EVENTS, groups.tolist(), [name], use_threads=False)
            for batch in self._reading.until_closed(batches):
                counts = to_numpy(batch[0].cast(pa.int64(), safe=False), -1)
                if counts[0] < latest or (counts[1:] < counts[:-1]).any():
                    return False
                latest = counts[-1]
        return True

    def chunks(self, names: list[str]) -> Chunks:
        text_types = pa.string(), pa.large_string()
        with self._open([name for name in names[1:] if self._schema.field(name).type in text_types]) as file:
            has_spare_threads = self._reading.threads > len(names)  # Arrow takes one for each column
            yield from self._numbered(
                file.iter_batches(BLOCK_EVENTS, columns=names, use_threads=has_spare_threads)
            )

    @contextmanager
    def _open(
        self, labels: Sequence[str] = (), metadata: parquet.FileMetaData | None = None
    ) -> Iterator[parquet.ParquetFile]:
        options = {"read_dictionary": labels, "buffer_size": 1 << 18, "pre_buffer": False}
        with (
            undamaged(self._file, self.format),
            parquet.ParquetFile(self._file.stored_at, metadata=metadata, **options) as file,
        ):
            yield file

"""A table as chunks of Arrow columns, and the kinds that need no parsing."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from warptape.connectors.files.layouts import Layout
from warptape.connectors.files.reading import BLOCK_EVENTS
from warptape.connectors.files.text import (
    FLOOD,
    LINE_BYTES_MAX,
    LINE_ENDS_PER_BYTE_MAX,
    SHEET_LINE_ENDS,
    TextFile,
    printable,
)
from warptape.kernels.errors import WarptapeError
from warptape.kernels.records import Records

_ARROW_GROWTH_MAX = 1000
_ARROW_SCAN_BYTES = 16 << 20
_ZSTD_MARK = 0xFD2FB528


class Chunk(NamedTuple):
    columns: pa.RecordBatch
    numbers: Records  # of each row, as the user would count lines or rows
    malformed: Records = np.empty(0, np.int64)  # the numbers of lines that are not rows


Chunks = Generator[Chunk, None, None]


class Match(NamedTuple):
    """A table's layout."""

    name: str
    layout: Layout
    groups: dict[str, str]  # what its `file_name` found
    reasons: tuple[str, ...]

    def filled(self, template: str) -> str:
        """Empty if the file's name lacks one of its parts."""
        try:
            return template.format_map(self.groups)
        except KeyError:
            return ""


class Table:
    """Rows that can be read any number of times."""

    name: str
    column_names: list[str]
    row_word = "row"
    format = "a table in memory"
    path: Path | None = None
    match: Match | None = None  # if the names of its columns come from a layout
    bar_ns: int | None = None  # if the format settles it
    progress = 0.0
    # A text format may give these as int64 and float64, where their cells are plain.
    whole_columns: Sequence[str] = ()
    real_columns: Sequence[str] = ()

    def is_sorted_by(self, name: str) -> bool:
        """Whether the format can show quickly that this column never falls."""
        return False

    def chunks(self, names: list[str]) -> Chunks:
        """The named columns, of which the first holds times."""
        raise NotImplementedError


class ArrowTable(Table):
    def __init__(self, name: str, schema: pa.Schema, row_count: int) -> None:
        self.name, self.column_names, self._schema, self._row_count = name, schema.names, schema, row_count
        # `fetch` states the length, as a few sparse bars do not show it.
        if (stated := (schema.metadata or {}).get(b"warptape.bar_ns", b"")).isdigit():
            self.bar_ns = int(stated)

    def _numbered(self, batches: Iterable[pa.RecordBatch]) -> Chunks:
        done = 0
        for rows in batches:
            done += len(rows)
            self.progress = done / self._row_count
            yield Chunk(rows, np.arange(done - len(rows) + 1, done + 1))


class MemoryTable(ArrowTable):
    def __init__(self, table: pa.Table, name: str) -> None:
        super().__init__(name, table.schema, len(table))
        self._table = table

    def chunks(self, names: list[str]) -> Chunks:
        table = self._table.select(names)
        parts = (table.slice(start, BLOCK_EVENTS) for start in range(0, len(table), BLOCK_EVENTS))
        return self._numbered(pa.concat_batches(part.to_batches()) for part in parts)


class FeatherTable(ArrowTable):
    format = "Arrow"

    def __init__(self, file: TextFile) -> None:
        from pyarrow import dataset

        self.path, self._file = file.path, file
        with undamaged(file, self.format):
            rows = dataset.dataset(file.stored_at, format="ipc")
            super().__init__(file.name, rows.schema, rows.count_rows(use_threads=False))
        # A batch is unpacked whole, and may be the whole file.
        if self._row_count > SHEET_LINE_ENDS + LINE_ENDS_PER_BYTE_MAX * file.size_bytes:
            raise WarptapeError(f"{file.name}: {FLOOD}")
        if _zstd_bytes(file) > LINE_BYTES_MAX + _ARROW_GROWTH_MAX * file.size_bytes:
            raise WarptapeError(f"{file.name}: the Arrow file unpacks to too much: save it with lz4")

    def chunks(self, names: list[str]) -> Chunks:
        return self._numbered(self._batches(names))

    def _batches(self, names: list[str]) -> Iterator[pa.RecordBatch]:
        options = pa.ipc.IpcReadOptions(
            included_fields=[*map(self.column_names.index, names)], use_threads=False
        )
        with undamaged(self._file, self.format), pa.OSFile(str(self._file.stored_at)) as stored:
            file = pa.ipc.open_file(stored, options=options)
            for batch in map(file.get_batch, range(file.num_record_batches)):
                batch.validate(full=True)  # the reader believes a file's offsets
                yield from (batch.slice(at, BLOCK_EVENTS) for at in range(0, len(batch), BLOCK_EVENTS))


def _zstd_bytes(file: TextFile) -> int:
    """What an Arrow file's first buffers unpack to, which the library does not tell.

    Each is aligned, and has its length before zstd's mark. Arrow's other codec cannot grow much.
    """
    words = np.fromfile(file.stored_at, "<u8", min(file.size_bytes, _ARROW_SCAN_BYTES) // 8)
    lengths = words[:-1][words[1:].astype(np.uint32) == _ZSTD_MARK]
    return int(lengths[lengths < 1 << 40].sum())  # a larger one is chance


@contextmanager
def undamaged(file: TextFile, form: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError) as error:
        cause = printable(str(error).strip())
        raise WarptapeError(f"{file.name}: the {form} file is truncated or damaged ({cause})") from None

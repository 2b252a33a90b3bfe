"""CSV as people save it: any usual separator, with titles or with no header, with empty and broken lines."""

import csv
import re
from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from warptape.connectors.files.reading import Reading, UnusableFile
from warptape.connectors.files.tables.cells import to_numpy
from warptape.connectors.files.tables.plain_csv import REAL, SKIP, TEXT, WHOLE, read_plain
from warptape.connectors.files.tables.recognition import count_known, layout_without_header
from warptape.connectors.files.tables.table import Chunk, Chunks, Table
from warptape.connectors.files.text import SHEET_LINE_ENDS, TextFile, count_lines, whole_lines
from warptape.kernels.native.scanning import PADDING

HEADER_LINE_MAX = 50
HEADER_BYTES_MAX = 1 << 18
_ROW_LINES_MAX = 100
_ROW_LETTERS_MAX = 1 << 18
_CHUNK_BYTES = 2 << 20  # an open file takes about 15 times this, and a merge has dozens
_PLAIN_BYTES_MIN = 1 << 20  # less is not worth loading a kernel for
_SEPARATORS = ",;\t|"


class CsvTable(Table):
    """A block goes to the scanner if it is plain, to Arrow if each line is a row, and else to `csv`.

    No type is guessed, so a ticker `NA` survives and one bad cell spoils only its row.
    The rows of a table that `is_ragged` may leave out their last cells, if those are empty.
    """

    row_word = "line"

    def __init__(self, file: TextFile, head: bytes, reading: Reading, is_ragged: bool = False) -> None:
        self.name, self.path, self._file, self._is_ragged = file.name, file.path, file, is_ragged
        stored = head[: HEADER_BYTES_MAX + 1].splitlines(keepends=True)[:HEADER_LINE_MAX]
        lines = _decoded(stored)
        first = next((at for at, line in enumerate(lines) if line.strip()), 0)
        rows = {(at, mark): _row(lines, at, mark) for at in range(first, len(lines)) for mark in _SEPARATORS}
        # The header is the first line with the most known names.
        known = {choice: count_known(cells or [], reading) for choice, (cells, _) in rows.items()}
        at, self._separator = max(known, key=known.__getitem__)
        if "\0" in lines[at]:
            raise UnusableFile(f"{self.name}: unknown format: it is not text, Parquet, Arrow, Excel or DBN")
        first_rows = {mark: rows[first, mark][0] or [] for mark in _SEPARATORS}
        if found := layout_without_header(self, first_rows, known[at, self._separator], reading):
            self.match, self._separator = found
            self.column_names, line_count = list(self.match.layout.names), first
        else:
            names, length = rows[at, self._separator]
            self.column_names, line_count = [name.strip() for name in names or []], at + length
        self.format = f"text, with cells separated by {self._separator!r}"
        self.first_number = line_count + 1
        self._header_bytes = sum(map(len, stored[:line_count]))
        if self._header_bytes > HEADER_BYTES_MAX:
            raise UnusableFile(f"{self.name}: its header is over the limit of {HEADER_BYTES_MAX >> 10} kB")

    def chunks(self, names: list[str]) -> Chunks:
        line, skip_bytes, rest = self.first_number, self._header_bytes, b""
        blocks = whole_lines(self._file.chunks(_CHUNK_BYTES, SHEET_LINE_ENDS), self.name, PADDING)
        for block in chain(blocks, [PADDING]):
            padded, skip_bytes, rest = rest + block[skip_bytes:], 0, b""
            if padded == PADDING:
                continue
            self.progress = self._file.progress
            line_count = count_lines(np.frombuffer(padded, np.uint8), ord("\n"))
            if rows := self._plain(padded, names, line_count) or self._tidy(padded, names, line_count):
                yield Chunk(rows, np.arange(line, line + line_count))
            else:
                lines = padded.removesuffix(PADDING).splitlines(keepends=True)
                chunk, line_count = self._untidy(_decoded(lines), names, line, is_last=block is PADDING)
                rest = b"".join(lines[line_count:])
                if line_count:
                    yield chunk
            line += line_count

    def _plain(self, padded: bytes, names: list[str], line_count: int) -> pa.RecordBatch | None:
        if names[0] not in self.whole_columns or len(padded) < _PLAIN_BYTES_MIN:
            return None
        kinds = dict.fromkeys(self.whole_columns, WHOLE) | dict.fromkeys(self.real_columns, REAL)
        in_order = [kinds.get(name, TEXT) if name in names else SKIP for name in self.column_names]
        if columns := read_plain(padded, line_count, self._separator, in_order):
            arrays = [columns[self.column_names.index(name)] for name in names]
            return pa.RecordBatch.from_arrays(arrays, names)
        return None

    def _tidy(self, padded: bytes, names: list[str], line_count: int) -> pa.RecordBatch | None:
        """The block, if each of its lines is a row with a time."""
        block = padded.removesuffix(PADDING)
        last_line = block[block.rfind(b"\n", 0, -1) + 1 :]
        if b'"' in block and (f'{self._separator} "'.encode() in block or last_line.count(b'"') % 2):
            return None
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(block),
                pyarrow.csv.ReadOptions(
                    use_threads=False, block_size=len(block) + 1, column_names=self.column_names
                ),
                pyarrow.csv.ParseOptions(delimiter=self._separator, ignore_empty_lines=False),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(names, "string"), include_columns=names
                ),
            )
        except pa.ArrowInvalid:
            return None
        rows = table.combine_chunks().to_batches()[0]
        return rows if len(rows) == line_count and to_numpy(pc.binary_length(rows[0])).all() else None

    def _untidy(self, lines: list[str], names: list[str], line: int, is_last: bool) -> tuple[Chunk, int]:
        """Also how many lines were used. A row whose quote is still open is left for the next block."""
        width, at = len(self.column_names), 0
        places = [*map(self.column_names.index, names)]
        cells_kept: list[str] = []
        numbers, malformed = [], []
        while at < len(lines):
            if not lines[at].strip(f'{self._separator}" \t\r\n'):
                at += 1
                continue
            cells, length = _row(lines, at, self._separator)
            if cells is None and at + length == len(lines) and not is_last:
                break
            if cells and (self._is_ragged or (len(cells) >= width and not "".join(cells[width:]).strip())):
                cells += [""] * (width - len(cells))
                cells_kept += map(cells.__getitem__, places)
                numbers.append(line + at)
                at += length
            else:  # only its first line is given up, so that a stray quote cannot swallow those after it
                malformed.append(line + at)
                at += 1
        columns = [pa.array(cells_kept[start :: len(names)], pa.string()) for start in range(len(names))]
        return Chunk(pa.record_batch(columns, names), np.array(numbers), np.array(malformed)), at


def _decoded(lines: Sequence[bytes]) -> list[str]:
    """Without spaces after a closing quote, which a strict reader would refuse."""
    texts = (line.decode(errors="replace") for line in lines)
    return [re.sub(r'" +(?=[,;\t|\r\n])', '"', text) if '" ' in text else text for text in texts]


def _row(lines: list[str], at: int, separator: str) -> tuple[list[str] | None, int]:
    """The cells of the row that starts here, unless its quotes are amiss, and how many lines were read."""
    if '"' not in lines[at]:  # a reader takes longer to make than such a line to split
        return lines[at].rstrip("\r\n").split(separator), 1
    reader = csv.reader(_within_limits(lines, at), delimiter=separator, skipinitialspace=True, strict=True)
    try:
        return next(reader), reader.line_num
    except csv.Error:
        return None, reader.line_num


def _within_limits(lines: list[str], at: int) -> Iterator[str]:
    """The lines that a row may take. Quotes that never close must not gather a file in memory."""
    letters_left = _ROW_LETTERS_MAX
    for line in lines[at : at + _ROW_LINES_MAX]:
        yield line
        if (letters_left := letters_left - len(line)) < 0:
            break

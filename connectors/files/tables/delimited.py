"""CSV as people save it: any usual separator, with titles or with no header, with empty and broken lines."""

import re
from collections.abc import Callable
from itertools import chain, compress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from warptape.connectors.files.reading import Reading, UnusableFile
from warptape.connectors.files.tables.cells import is_text, matches, to_numpy
from warptape.connectors.files.tables.recognition import count_known, layout_without_header
from warptape.connectors.files.tables.table import Chunk, Chunks, Table
from warptape.connectors.files.text import SHEET_LINE_ENDS, TextFile, count_lines, whole_lines

HEADER_LINE_MAX = 50
HEADER_BYTES_MAX = _ROW_BYTES_MAX = 1 << 18
_CHUNK_BYTES = 2 << 20  # an open file takes about 15 times this, and a merge has dozens
_THREAD_BYTES = 1 << 19
_TYPED_BYTES_MIN = 1 << 18  # less gains nothing from types, and messages can then quote cells as written
_SEPARATORS = ",;\t|"
_WITHIN_QUOTES = r'(?:[^"\n]+|"")*+(?:\n(?:[^"\n]+|"")*+){0,99}'
_STRAY = "\uffff"  # in place of a quote that nothing closes


class CsvTable(Table):
    """Arrow reads each block. One whose lines are not all rows is mended first.

    No type is guessed, so a ticker `NA` survives and one bad cell spoils only its row.
    The rows of a table that `is_ragged` may have any number of cells, none of which holds a separator.
    """

    row_word = "line"

    def __init__(self, file: TextFile, head: bytes, reading: Reading, is_ragged: bool = False) -> None:
        self.name, self.path, self._file, self._is_ragged = file.name, file.path, file, is_ragged
        self._threads = reading.threads
        stored = head[: HEADER_BYTES_MAX + 1].splitlines(keepends=True)[:HEADER_LINE_MAX]
        lines = {mark: _lines(b"".join(stored) + b"\n", mark)[0] for mark in _SEPARATORS}
        first = next((at for at, line in enumerate(stored) if line.strip()), 0)
        # The header is the first line with the most known names.
        known = {
            (at, mark): count_known(_names(lines[mark][at], mark), reading)
            for at in range(first, len(stored))
            for mark in _SEPARATORS
        }
        at, self._mark = max(known, key=known.__getitem__)
        if "\0" in (header := lines[self._mark][at]):
            raise UnusableFile(f"{self.name}: unknown format: it is not text, Parquet, Arrow, Excel or DBN")
        first_rows = {mark: _cells(lines[mark][first], mark) for mark in _SEPARATORS}
        if found := layout_without_header(self, first_rows, known[at, self._mark], reading):
            self.match, self._mark = found
            self.column_names, line_count = list(self.match.layout.names), first
        else:
            self.column_names, line_count = _cells(header, self._mark), at + 1 + header.count("\r")
        self.format = f"text, with cells separated by {self._mark!r}"
        self.first_number = line_count + 1
        self._header_bytes = sum(map(len, stored[:line_count]))
        if self._header_bytes > HEADER_BYTES_MAX:
            raise UnusableFile(f"{self.name}: its header is over the limit of {HEADER_BYTES_MAX >> 10} kB")

    def chunks(self, names: list[str]) -> Chunks:
        line, rest = self.first_number, b""
        types = texts = dict.fromkeys(names, "string")
        if self._file.size_bytes >= _TYPED_BYTES_MIN:
            known = dict.fromkeys(self.whole_columns, "uint64") | dict.fromkeys(self.real_columns, "double")
            types = {name: known.get(name, "string") for name in names}
        blocks = whole_lines(self._file.chunks(_CHUNK_BYTES, SHEET_LINE_ENDS), self.name)
        for block in chain([next(blocks, b"")[self._header_bytes :]], blocks, [b""]):
            self.progress = self._file.progress
            rows = None if rest else self._tidy(block, types)
            if not (rows or rest) and types != texts and (rows := self._tidy(block, texts)):
                types = texts  # later blocks are likely to fail too
            if rows:
                yield Chunk(rows, np.arange(line, line + len(rows)))
                line += len(rows)
                continue
            lines, rest = _lines(rest + block, self._mark, bool(block) and len(rest) < _ROW_BYTES_MAX)
            if any(text.strip(f'{self._mark}" \t') for text in lines):
                yield self._mended(dict(enumerate(lines, line)), texts)
            line += len(lines)

    def _tidy(self, block: bytes, types: dict[str, str]) -> pa.RecordBatch | None:
        """The block, if each of its lines is a row with a time."""
        last_line = block[block.rfind(b"\n", 0, -1) + 1 :]
        # Arrow would keep a quote that follows a space. One search for both edges is far slower than two.
        spaced = (re.search(f'[{edge}] +"'.encode(), b"\n" + block) for edge in (self._mark, "\n"))
        if b'"' in block and (last_line.count(b'"') % 2 or any(spaced)):
            return None
        try:
            rows = self._parse(block, types)
        except pa.ArrowInvalid:
            return None
        times = pc.binary_length(rows[0]) if is_text(rows[0]) else rows[0]
        return rows if len(rows) == count_lines(block) and to_numpy(times).all() else None

    def _mended(self, lines: dict[int, str], types: dict[str, str]) -> Chunk:
        """Without empty rows, and empty cells beyond the header's. Other misfits are given up."""
        filled = [number for number, line in lines.items() if line.strip(f'{self._mark}" \t')]
        rows = {number: lines[number] for number in filled if _STRAY not in lines[number]}
        numbers = list(rows)

        def mend(row: csv.InvalidRow) -> str:
            number, excess = numbers[row.number - 1], row.actual_columns - row.expected_columns
            kept, *beyond = row.text.rsplit(self._mark, max(excess, 0))
            rows[number] = kept + self._mark * -excess
            if not (self._is_ragged or (beyond and {"", '""'}.issuperset(map(str.strip, beyond)))):
                del rows[number]
            return "skip"

        columns = self._parse("\n".join([*rows.values(), "\n"]).encode(), types, mend)
        if len(columns) < len(rows):
            columns = self._parse("\n".join([*rows.values(), "\n"]).encode(), types, mend)
        malformed = [number for number in filled if number not in rows]
        # Two stray quotes may have joined good lines, which are then read one by one.
        joined = [number for number in malformed if "\r" in lines[number]]
        if any("\r" in row for row in rows.values()):
            both = f"\r.*[{self._mark}]|[{self._mark}].*\r"  # as no number, time or symbol has
            joined += compress(rows, np.any([matches(cells, both) for cells in columns.columns], axis=0))
        if joined:
            for first in joined:
                for number, line in enumerate(lines[first].split("\r"), first):
                    [lines[number]], _ = _lines(f"{line}\n".encode(), self._mark)
            return self._mended(lines, types)
        return Chunk(columns, np.array(list(rows)), np.array(malformed))

    def _parse(self, text: bytes, types: dict[str, str], mend: Callable | None = None) -> pa.RecordBatch:
        # With threads, Arrow cannot tell `mend` the number of a row.
        has_threads = self._threads > 1 and len(text) > _THREAD_BYTES and not mend
        part_bytes = _THREAD_BYTES if has_threads else len(text) + 1
        misfits = {"invalid_row_handler": mend, "ignore_empty_lines": bool(mend)}
        wanted = {"column_types": types, "include_columns": list(types)}
        table = csv.read_csv(
            pa.BufferReader(text),
            csv.ReadOptions(use_threads=has_threads, block_size=part_bytes, column_names=self.column_names),
            csv.ParseOptions(delimiter=self._mark, newlines_in_values=b'"' in text, **misfits),
            csv.ConvertOptions(**wanted, null_values=[""], check_utf8=not text.isascii()),
        )
        batches = table.combine_chunks().to_batches()
        return batches[0] if batches else pa.RecordBatch.from_pylist([], table.schema)


def _lines(block: bytes, mark: str, may_go_on: bool = False) -> tuple[list[str], bytes]:
    """Lines with no open quote, which would swallow those after it; and a last row that `may_go_on`.

    A row of several lines is all on its first, with returns for its breaks, and the others are left empty.
    """
    text = block.decode(errors="replace").replace("\r\n", "\n").replace("\r", "\n")
    text = text.replace("\ufeff", "")  # of files that were joined: Arrow would drop only one that comes first
    if '"' in text:
        closing = rf'" *(?=[{mark}\n])' + r"|\Z" * may_go_on
        quoted = rf'(?<![^{mark}\n]) *(?:("{_WITHIN_QUOTES}(?:{closing}))|")'
        text = re.sub(quoted, lambda cell: (cell[1] or _STRAY).rstrip(" ").replace("\n", "\r"), text)
    *rows, rest = text.split("\n")
    lines = [line for row in rows for line in (row, *[""] * row.count("\r"))]
    return lines, rest.replace("\r", "\n").encode()


def _names(line: str, mark: str) -> list[str]:
    """Near enough to look for a header by, and far quicker than `_cells`."""
    return re.sub('"([^"]*)"', lambda cell: cell[1].replace(mark, " "), line).split(mark)


def _cells(line: str, mark: str) -> list[str]:
    options = csv.ReadOptions(use_threads=False), csv.ParseOptions(delimiter=mark)
    header = csv.read_csv(pa.BufferReader(f"{line} \n".encode()), *options)  # an empty line would be skipped
    return [name.replace(_STRAY, "").strip() for name in header.column_names]

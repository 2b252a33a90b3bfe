"""Formats whose rows are written out as CSV, so that they are recognised and read as any other table is."""

import logging
import warnings
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, time
from typing import Any
from zipfile import ZipFile

from warptape.connectors.files.reading import Reading, UnusableFile
from warptape.connectors.files.tables.delimited import CsvTable
from warptape.connectors.files.tables.recognition import recognise
from warptape.connectors.files.tables.rest import load_json
from warptape.connectors.files.text import FLOOD, LINE_BYTES_MAX, SHEET_LINE_ENDS, TextFile, printable
from warptape.kernels.errors import WarptapeError

log = logging.getLogger(__name__)

_WORKBOOK_GROWTH_MAX = 100  # real ones unpack to about ten times their size
_WORKBOOK_FREE_BYTES = 16 << 20
_CELLS_MAX = 64 << 20


def lists_table(file: TextFile, reading: Reading) -> CsvTable:
    """A JSON list of rows, each a list of cells."""
    table = _csv_table((row if isinstance(row, list) else [row] for row in load_json(file)), file, reading)
    table.format, table.row_word = "JSON", "row"
    return table


def sheet_table(file: TextFile, reading: Reading) -> CsvTable:
    """A workbook's first sheet that has a known layout."""
    import openpyxl

    with ZipFile(file.stored_at) as archive:
        sizes = {entry.filename: entry.file_size for entry in archive.infolist()}
    held_bytes = sum(size for name, size in sizes.items() if not name.startswith("xl/worksheets/"))
    if held_bytes > LINE_BYTES_MAX or sum(sizes.values()) > (
        _WORKBOOK_FREE_BYTES + _WORKBOOK_GROWTH_MAX * file.size_bytes
    ):
        raise WarptapeError(f"{file.name}: the workbook unpacks to too much: save it as CSV")
    try:
        # It warns of styles and extensions that it does not keep.
        with file.stored_at.open("rb") as stored, warnings.catch_warnings(action="ignore"):
            book = openpyxl.load_workbook(stored, read_only=True, data_only=True, keep_links=False)
            return _first_usable(book.worksheets, file, reading)
    except WarptapeError:
        raise
    except Exception as error:  # the library lets through whatever its parsers raise
        raise WarptapeError(f"{file.name}: the workbook is damaged ({error!r:.200})") from None


def _first_usable(sheets: Sequence[Any], file: TextFile, reading: Reading) -> CsvTable:
    faults = []
    for sheet in sheets:
        sheet.reset_dimensions()  # the stated ones may be wrong, and would cut it short
        try:
            table = _csv_table(sheet.values, file, reading)
            recognise(table, reading)
        except UnusableFile as fault:
            faults.append(fault)
            continue
        if others := [other.title for other in sheets if other is not sheet]:
            log.warning("%s: only the sheet %r is read, and not %.200r", file.name, sheet.title, others)
        table.format, table.row_word = f"Excel, the sheet {printable(sheet.title)}", "row"
        return table
    raise faults[0] if faults else UnusableFile(f"{file.name}: the workbook has no sheet")


def _csv_table(rows: Iterable[Sequence[Any]], file: TextFile, reading: Reading) -> CsvTable:
    text = TextFile.saved(_lines(rows, file.name), file.path)
    if not (head := text.head()).strip():
        raise UnusableFile(f"{file.name}: the file is empty")
    return CsvTable(text, head, reading, is_ragged=True)


def _lines(rows: Iterable[Sequence[Any]], where: str) -> Iterator[bytes]:
    cell_count = byte_count = 0
    for number, row in enumerate(rows):
        line = "\t".join(map(_cell, row)).encode(errors="replace") + b"\n"
        cell_count, byte_count = cell_count + len(row), byte_count + len(line)
        if number > SHEET_LINE_ENDS or cell_count > _CELLS_MAX or byte_count > 16 * _CELLS_MAX:
            raise WarptapeError(f"{where}: {FLOOD}")
        yield line


def _cell(value: Any) -> str:
    """A sheet holds a date as its midnight. Without tabs and line breaks, each cell keeps its place."""
    if isinstance(value, datetime) and value.time() == time():
        value = value.date()
    return "" if value is None else '"{}"'.format(" ".join(str(value).split()).replace('"', '""'))

"""Recognises a file's format by its content, whatever its name."""

import re

from warptape.connectors.files.frames import FrameReader, venue_of_frames
from warptape.connectors.files.reading import Reader, Reading, UnusableFile
from warptape.connectors.files.text import TextFile

ZIP_MARK = b"PK\x03\x04"

_PARQUET_MARK, _ARROW_MARK = b"PAR1", b"ARROW1"
_UNREAD_FORMATS = {
    b"\xd0\xcf\x11\xe0": "an old or encrypted Excel workbook: save it as .xlsx or CSV",
    b'{"topic":"orderbook.': "a recording of Bybit's order-book frames, for which there is no decoder",
}


def open_reader(file: TextFile, head: bytes, reading: Reading) -> Reader:
    if not head.strip():
        raise UnusableFile(f"{file.name}: the file is empty")
    for mark, advice in _UNREAD_FORMATS.items():
        if head.startswith(mark):
            raise UnusableFile(f"{file.name}: this is {advice}")
    is_dbn = re.match(rb"DBN[\x00-\x08]", head)
    if head.startswith((_PARQUET_MARK, _ARROW_MARK, ZIP_MARK)):
        if file.packing:
            raise UnusableFile(f"{file.name}: Parquet, Arrow, Excel or zip inside {file.packing}: unpack it")
    elif not is_dbn and (venue := venue_of_frames(file, head)):
        reading.zones.add_zoned(file.name)
        return FrameReader(file, head, venue, reading)

    # Arrow's compute functions are slow to import.
    from warptape.connectors.files.tables import converted, delimited, reader, rest, table

    rows: table.Table
    if head.startswith(_PARQUET_MARK):
        from warptape.connectors.files.tables.parquet import ParquetTable

        rows = ParquetTable(file, reading)
    elif head.startswith(_ARROW_MARK):
        rows = table.FeatherTable(file)
    elif head.startswith(ZIP_MARK):
        rows = converted.sheet_table(file, reading)
    elif is_dbn:
        from warptape.connectors.files.tables.dbn import dbn_table

        rows = dbn_table(file, reading)
    elif re.match(rb"\s*\[\s*\[\s*\d", head):
        rows = converted.lists_table(file, reading)
    elif re.match(rb'\s*(\{|\[\s*[\[{\]"\d])', head):
        rows = rest.rest_table(file, reading)
    else:
        rows = delimited.CsvTable(file, head, reading)
    return reader.TableReader(rows, reading, file)

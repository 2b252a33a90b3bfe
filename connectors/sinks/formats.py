"""Parquet, CSV and JSON lines."""

import re
from functools import partial
from itertools import cycle

import pyarrow as pa

from warptape.connectors.sinks.destination import Destination
from warptape.kernels.features.schema import RowSchema
from warptape.stream.encoding.arrow import arrow_schema, to_arrow
from warptape.stream.encoding.json import JsonEncoder
from warptape.stream.rows import OPAQUE_ROW, Rows, blank_rows

ROW_GROUP_BYTES = 32 << 20
_FORMULA_START = r"^([=+\-@\t\r])"


class JsonLinesWriter:
    def __init__(self, destination: Destination, schema: RowSchema) -> None:
        self._destination = destination
        self.encode = JsonEncoder(schema, separator=b"\n").joined
        self.encode(blank_rows(schema))

    def write(self, rows: Rows) -> None:
        self._destination.write(self.encode(rows))

    def finish(self) -> None:
        self._destination.write(b"")


class CsvWriter:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""

    def __init__(self, destination: Destination, schema: RowSchema) -> None:
        self._destination = destination
        self._no_rows = blank_rows(schema)
        self._names = [re.sub(_FORMULA_START, r"'\1", name) for name in arrow_schema(schema).names]
        self._needs_header = True
        self._encode(self._no_rows)

    def write(self, rows: Rows) -> None:
        self._needs_header = self._needs_header and not self._destination.continues()
        self._destination.write(self._encode(rows))
        self._needs_header = False

    def finish(self) -> None:
        self.write(self._no_rows)

    def _encode(self, rows: Rows) -> pa.Buffer:
        from pyarrow import compute, csv

        symbol, venue, *numbers = to_arrow(rows).columns
        names = [compute.replace_substring_regex(text, _FORMULA_START, r"'\1") for text in (symbol, venue)]
        batch = pa.RecordBatch.from_arrays([*names, *numbers], names=self._names)
        text = pa.BufferOutputStream()
        csv.write_csv(batch, text, csv.WriteOptions(include_header=self._needs_header))
        return text.getvalue()


class ParquetWriter:
    """Gathers rows into groups of one size, whatever the batches were."""

    def __init__(self, destination: Destination, schema: RowSchema, threads: int = 1) -> None:
        from warptape.connectors.sinks.parquet import ParquetGroups

        self._file = ParquetGroups(destination.write, arrow_schema(schema), threads)
        rows_each = max(1, ROW_GROUP_BYTES // schema.row_bytes)
        self._groups = cycle(blank_rows(schema, rows_each) for _ in range(self._file.encoders + 1))
        self._group, self._count = next(self._groups), 0
        to_arrow(blank_rows(schema))

    def write(self, rows: Rows) -> None:
        self._instruments = rows.instruments
        done = 0
        while done < len(rows):
            count = min(len(rows) - done, len(self._group) - self._count)
            own, given = slice(self._count, self._count + count), slice(done, done + count)
            self._group.header.view(OPAQUE_ROW)[own] = rows.header.view(OPAQUE_ROW)[given]
            self._group.values[own] = rows.values[given]
            done += count
            self._count += count
            if self._count == len(self._group):
                self._write_group()

    def finish(self) -> None:
        if self._count:
            self._write_group()
        self._file.finish()

    def _write_group(self) -> None:
        group, count = self._group, self._count
        self._file.add(
            partial(
                to_arrow, Rows(group.schema, self._instruments, group.header[:count], group.values[:count])
            )
        )
        self._group, self._count = next(self._groups), 0


Writer = ParquetWriter | CsvWriter | JsonLinesWriter
"""Making one compiles its kernels, and writes nothing. `finish` leaves a valid file, even with no rows."""
WRITERS: dict[str, type[Writer]] = {".parquet": ParquetWriter, ".csv": CsvWriter, ".jsonl": JsonLinesWriter}

"""Rows as Avro records, each after the five bytes by which a schema registry's clients find its schema."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.schema import RowSchema
from warptape.kernels.native.arrays import copy_bytes
from warptape.kernels.native.jit import kernel, subroutine
from warptape.kernels.records import FROM_EPOCH, NO_TIME, Records
from warptape.stream.encoding.description import header_fields
from warptape.stream.encoding.texts import InstrumentTexts, Texts
from warptape.stream.rows import Rows

_TYPES = {"string": "string", "int64": "long", "float64": "double", "float32": "float"}
_NULL, _PRESENT = 0, 2  # the branches of a union, as Avro writes 0 and 1
_INTEGERS_BYTES_MAX = 5 * 11


def avro_schema(schema: RowSchema) -> dict[str, Any]:
    """Every column may be null and is by default, so a registry lets features be added and removed."""
    fields = [_field(**field) for field in header_fields(schema)]
    fields += [_field(name, schema.dtype, nullable=True) for name in schema.columns]
    columns: dict[str, str] = {}
    for field in fields:
        column = field.get("column", field["name"])
        if (other := columns.setdefault(field["name"], column)) != column:
            raise WarptapeError(f"the columns {other!r} and {column!r} have one name in Avro: rename one")
    return {"type": "record", "name": "Row", "namespace": "warptape", "fields": fields}


def _field(name: str, type: str, nullable: bool) -> dict[str, Any]:
    field: dict[str, Any] = {"name": re.sub(r"\W", "_", name, flags=re.ASCII), "type": _TYPES[type]}
    if nullable:
        field |= {"type": ["null", field["type"]], "default": None}
    return field if field["name"] == name else field | {"column": name}


class AvroEncoder:
    """For one thread at a time. Every call must have the same instruments."""

    def __init__(self, schema_id: int) -> None:
        prefix = b"\0" + schema_id.to_bytes(4)
        self._openings = InstrumentTexts(
            lambda symbol, venue: (
                prefix + _string(symbol) + (bytes([_PRESENT]) + _string(venue) if venue else bytes([_NULL]))
            )
        )

    def encode(self, rows: Rows) -> Texts:
        """One record a row."""
        openings, schema = self._openings.by_slot(rows.instruments), rows.schema
        values_bytes = schema.values_bytes + len(schema.columns)
        row_bytes_max = self._openings.longest_bytes + _INTEGERS_BYTES_MAX + values_bytes
        texts = Texts(np.empty(len(rows) * row_bytes_max, np.uint8), np.empty(len(rows) + 1, np.int64))
        value_bytes = rows.values.reshape(-1).view(np.uint8)
        _write_rows(*openings, rows.header, rows.values, value_bytes, schema.on_bars, *texts)
        return texts


def _string(text: str) -> bytes:
    encoded, length = text.encode(), np.empty(10, np.uint8)
    return length[: _write_long(length, 0, len(encoded))].tobytes() + encoded


@kernel
def _write_rows(
    openings: NDArray,
    opening_starts: NDArray,
    header: Records,
    values: NDArray,
    value_bytes: NDArray,
    on_bars: bool,
    data: NDArray,
    starts: NDArray,
) -> None:
    columns, width = values.shape[1], values.itemsize
    at = starts[0] = 0
    for row in range(len(header)):
        head = header[row]
        start = opening_starts[head.instrument]
        at = copy_bytes(data, at, openings, start, opening_starts[head.instrument + 1] - start)
        at = _write_long(data, at, head.ts)
        at = _write_time(data, at, head.received_ts)
        at = _write_long(data, at, head.seq)
        at = _write_long(data, at, np.int64(head.flags))
        if on_bars:
            at = _write_time(data, at, head.bar_start)
        for column in range(columns):
            is_null = np.isnan(values[row, column])
            data[at] = _NULL if is_null else _PRESENT
            at += 1
            if not is_null:
                at = copy_bytes(data, at, value_bytes, (row * columns + column) * width, width)
        starts[row + 1] = at


@subroutine
def _write_time(data: NDArray, at: int, ts: int) -> int:
    data[at] = _NULL if ts == NO_TIME else _PRESENT
    return at + 1 if ts == NO_TIME else _write_long(data, at + 1, ts * (ts != FROM_EPOCH))


@kernel
def _write_long(data: NDArray, at: int, value: int) -> int:
    """Zigzag, then seven bits a byte, lowest first."""
    rest = np.uint64((value << 1) ^ (value >> 63))
    while rest > np.uint64(0x7F):
        data[at] = rest & np.uint64(0x7F) | np.uint64(0x80)
        rest >>= np.uint64(7)
        at += 1
    data[at] = rest
    return at + 1

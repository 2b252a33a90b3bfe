"""Rows as Arrow record batches.

Arrays are made from buffers, because `pyarrow.array` imports pandas.
"""

import threading
from concurrent.futures import Executor
from functools import lru_cache
from weakref import WeakKeyDictionary

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from warptape.kernels.backend import plain_memory
from warptape.kernels.features.schema import RowSchema
from warptape.kernels.native.jit import kernel
from warptape.kernels.records import FROM_EPOCH, NO_TIME, Records
from warptape.stream.encoding.texts import InstrumentTexts, Texts
from warptape.stream.instruments import Instruments
from warptape.stream.rows import Rows

_INTEGER_FIELDS = ("ts", "received_ts", "seq", "flags", "bar_start")
_KEPT_APART_BYTES = 8 << 20
_PART_BYTES_MIN = 4 << 20
_TILE = 64  # the marks of validity in one of its columns make a word

_names: WeakKeyDictionary[Instruments, tuple[InstrumentTexts, InstrumentTexts]] = WeakKeyDictionary()
_names_lock = threading.Lock()


@lru_cache(maxsize=64)
def arrow_schema(schema: RowSchema) -> pa.Schema:
    """The flat row: symbol, venue, ts, received_ts, seq, flags, bar_start on bars, then the columns."""
    return pa.schema(
        [(name, pa.string()) for name in ("symbol", "venue")]
        + [(name, pa.int64()) for name in integer_fields(schema)]
        + [(name, pa.type_for_alias(schema.dtype)) for name in schema.columns]
    )


def to_arrow(rows: Rows, *, is_kept: bool = False, threads: Executor | None = None) -> pa.RecordBatch:
    """A copy of the rows, with real nulls. Any thread may call. Say if it `is_kept` along with later ones."""
    columns = [*_name_columns(rows), *_integer_columns(rows), *_value_columns(rows, is_kept, threads)]
    return pa.RecordBatch.from_arrays(columns, schema=arrow_schema(rows.schema))


def integer_fields(schema: RowSchema) -> tuple[str, ...]:
    return _INTEGER_FIELDS if schema.on_bars else _INTEGER_FIELDS[:-1]


def _name_columns(rows: Rows) -> list[pa.Array]:
    with _names_lock:
        if rows.instruments not in _names:
            _names[rows.instruments] = (
                InstrumentTexts(lambda symbol, _: symbol.encode()),
                InstrumentTexts(lambda _, venue: (venue or "").encode()),
            )
        symbols, venues = (texts.by_row(rows.instruments, rows.header) for texts in _names[rows.instruments])
    has_venue = np.packbits(venues.starts[1:] != venues.starts[:-1], bitorder="little")
    return [_strings(symbols, None), _strings(venues, pa.py_buffer(has_venue))]


def _strings(texts: Texts, validity: pa.Buffer | None) -> pa.Array:
    buffers = [validity, pa.py_buffer(texts.starts.astype(np.int32)), pa.py_buffer(texts.data)]
    return pa.Array.from_buffers(pa.string(), len(texts.starts) - 1, buffers)


def _integer_columns(rows: Rows) -> list[pa.Array]:
    block = _allocate(len(integer_fields(rows.schema)), len(rows), np.dtype(np.int64))
    block[:, len(rows) :] = 0  # Arrow's IPC writer may send this padding
    validity = np.full((len(block), block.shape[1] // 8), 255, np.uint8)
    _spread_header(rows.header, block, validity)
    return _columns(block, validity, len(rows))


def _value_columns(rows: Rows, is_kept: bool, threads: Executor | None) -> list[pa.Array]:
    block = _allocate(len(rows.schema.columns), len(rows), rows.values.dtype, is_kept)
    validity = np.empty((len(block), block.shape[1] // 8), np.uint8)

    def fill(columns: slice) -> None:
        _transpose(rows.values, columns.start, block[columns], validity[columns])
        block[columns, len(rows) :] = 0

    if threads and block.nbytes >= 2 * _PART_BYTES_MIN:
        width = -(-_PART_BYTES_MIN // block[0].nbytes)
        list(threads.map(fill, (slice(first, first + width) for first in range(0, len(block), width))))
    else:
        fill(slice(0, None))
    return _columns(block, validity, len(rows))


def _allocate(columns: int, rows: int, dtype: np.dtype, is_kept: bool = False) -> NDArray:
    """Columns by rows. Each column's bitmap starts on a byte.

    Arrow's pool reuses pages, but what is kept needs fresh ones, and huge pages take far fewer faults.
    """
    stride = -(-rows // 8) * 8
    size_bytes = columns * stride * dtype.itemsize
    memory = (plain_memory if is_kept and size_bytes >= _KEPT_APART_BYTES else pa.allocate_buffer)(size_bytes)
    return np.frombuffer(memory, dtype).reshape(columns, stride)


def _columns(block: NDArray, validity: NDArray, rows: int) -> list[pa.Array]:
    """Slices of one long array, which are much cheaper to make than arrays."""
    buffers = [pa.py_buffer(validity.reshape(-1)), pa.py_buffer(block.reshape(-1))]
    whole = pa.Array.from_buffers(pa.from_numpy_dtype(block.dtype), block.size, buffers)
    columns, stride = block.shape
    return [whole.slice(column * stride, rows) for column in range(columns)]


@kernel
def _spread_header(header: Records, block: NDArray, validity: NDArray) -> None:
    for row in range(len(header)):
        head, mark = header[row], 1 << (row & 7)
        block[0, row] = head.ts
        block[1, row] = head.received_ts
        block[2, row] = head.seq
        block[3, row] = head.flags
        if head.received_ts == NO_TIME:
            validity[1, row >> 3] ^= mark
        if len(block) == len(_INTEGER_FIELDS):
            block[4, row] = head.bar_start * (head.bar_start != FROM_EPOCH)
            validity[4, row >> 3] ^= mark * (head.bar_start == NO_TIME)


@kernel
def _transpose(values: NDArray, first_column: int, block: NDArray, validity: NDArray) -> None:
    """By way of a tile in the nearest cache, so that both arrays are walked in runs of whole lines."""
    tile = np.empty((_TILE, _TILE), values.dtype)
    for top in range(0, len(values), _TILE):
        height = min(len(values) - top, _TILE)
        for left in range(0, len(block), _TILE):
            width = min(len(block) - left, _TILE)
            for row in range(height):
                source = values[top + row, first_column + left :]
                for column in range(width):
                    tile[row, column] = source[column]
            for column in range(width):
                target, bits = block[left + column, top:], np.int64(0)
                for row in range(height):
                    value = target[row] = tile[row, column]
                    bits |= np.int64(value == value) << row
                for byte in range((height + 7) // 8):
                    validity[left + column, top // 8 + byte] = bits >> 8 * byte

"""Rows as JSON objects.

orjson prints a whole batch's values as one array, each as the shortest text that reads back exactly,
and NaN as null. A kernel then deals them out among the keys.
"""

from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from warptape.kernels.features.schema import RowSchema
from warptape.kernels.native.addresses import Fields, address_of, byte_array_at, integers, longs_at, record_of
from warptape.kernels.native.arrays import BLOCK_BYTES, copy_bytes, find_either
from warptape.kernels.native.jit import lean_kernel, subroutine
from warptape.kernels.records import FROM_EPOCH, NO_TIME, Records
from warptape.stream.encoding.texts import InstrumentTexts, Texts
from warptape.stream.rows import Rows

_COMMA, _BRACKET, _ZERO = b",]0"
_INTEGER_BYTES_MAX = 20
_PADDING = " " * BLOCK_BYTES  # so that whole blocks may be read at the last value

# Places in the table of fixed pieces; the columns' keys follow.
_RECEIVED_TS, _SEQ, _FLAGS, _BAR_START, _NULL, _ENDING, _FIRST_COLUMN = range(7)

# Numba takes longer to accept an array than to write a row, so those that seldom change go by address.
_WORK = integers(
    "on_bars", "pieces", "piece_starts", "piece_count", "openings", "opening_starts", "data", "starts"
)
_work_at = record_of(_WORK)
_MINUS = ord("-")


class JsonEncoder:
    """Encodes one output's rows, each followed by `separator`. For one thread at a time.

    What it gives is overwritten by the next call. Every call must have the same instruments.
    """

    def __init__(self, schema: RowSchema, separator: bytes = b"") -> None:
        header_keys = [_key(name) for name in ("received_ts", "seq", "flags", "bar_start")]
        pieces = [*header_keys, b"null", b"}" + separator, *map(_key, schema.columns)]
        self._pieces = Texts.of(pieces, padding_bytes=BLOCK_BYTES)
        numbers_bytes_max = 5 * _INTEGER_BYTES_MAX + len(schema.columns) * BLOCK_BYTES
        self._fixed_bytes_max = sum(map(len, pieces)) + numbers_bytes_max
        self._openings = InstrumentTexts(_opening)
        self._instrument_count = self._rows_max = -1
        self.memory = Texts.of([])
        """It begins with the latest rows' texts."""
        self._work = Fields(
            _WORK,
            on_bars=schema.on_bars,
            pieces=address_of(self._pieces.data),
            piece_starts=address_of(self._pieces.starts),
            piece_count=len(pieces),
        )

    def encode(self, rows: Rows) -> Texts:
        """One text a row."""
        size = len(self.joined(rows))
        return Texts(self.memory.data[:size], self.memory.starts[: len(rows.header) + 1])

    def joined(self, rows: Rows) -> memoryview:
        """All the rows as one text."""
        header = rows.header
        if len(header) > self._rows_max or len(rows.instruments.names) != self._instrument_count:
            self._prepare(rows)
        numbers = orjson.dumps((rows.values.ravel(), _PADDING), option=orjson.OPT_SERIALIZE_NUMPY)
        return self._text[: _write_rows(self._work.address, header, numbers)]

    def _prepare(self, rows: Rows) -> None:
        """Take up new instruments, and make room."""
        self._instrument_count = len(rows.instruments)  # first, as another thread may be adding to them
        openings = self._openings.by_slot(rows.instruments)
        data, starts = self.memory
        if len(rows) > self._rows_max:
            self._rows_max = max(len(rows), 2 * self._rows_max)
            starts = np.empty(self._rows_max + 1, np.int64)
        size_max = self._rows_max * (self._fixed_bytes_max + self._openings.longest_bytes) + BLOCK_BYTES
        if size_max > len(data):
            data = np.empty(size_max, np.uint8)
        self.memory = Texts(data, starts)
        self._text = data.data
        self._work.update(
            openings=address_of(openings.data),
            opening_starts=address_of(openings.starts),
            data=address_of(data),
            starts=address_of(starts),
        )


def _key(name: str) -> bytes:
    return b"," + orjson.dumps(name) + b":"


def _opening(symbol: str, venue: str | None) -> bytes:
    return orjson.dumps({"symbol": symbol, "venue": venue or None})[:-1] + _key("ts")


@lean_kernel
def _write_rows(work_address: int, header: Records, numbers: bytes) -> int:
    work = _work_at(work_address, 0)
    # Nothing reads the lengths of these three.
    openings, pieces = byte_array_at(work.openings, 0), byte_array_at(work.pieces, 0)
    data = byte_array_at(work.data, 0)
    opening_starts, piece_starts = longs_at(work.opening_starts), longs_at(work.piece_starts)
    starts = longs_at(work.starts)
    on_bars = work.on_bars
    piece_count = work.piece_count
    at = starts[0] = 0
    number_at = 2  # past "[["
    for row in range(len(header)):
        head = header[row]
        start = opening_starts[head.instrument]
        at = copy_bytes(data, at, openings, start, opening_starts[head.instrument + 1] - start)
        at = _write_integer(data, at, head.ts)

        fields = (head.received_ts, head.seq, np.int64(head.flags), head.bar_start)
        for field in range(_BAR_START + on_bars):
            at = _write_piece(data, at, pieces, piece_starts, field)
            if fields[field] == NO_TIME and (field == _RECEIVED_TS or field == _BAR_START):  # noqa: SIM109
                at = _write_piece(data, at, pieces, piece_starts, np.int64(_NULL))
            else:
                is_from_epoch = field == _BAR_START and fields[field] == FROM_EPOCH
                at = _write_integer(data, at, 0 if is_from_epoch else fields[field])

        for key in range(_FIRST_COLUMN, piece_count):
            at = _write_piece(data, at, pieces, piece_starts, key)
            length = find_either(numbers, number_at, _COMMA, _BRACKET)
            copy_bytes(data, at, numbers, number_at, BLOCK_BYTES)
            at += length
            number_at += length + 1
        at = starts[row + 1] = _write_piece(data, at, pieces, piece_starts, np.int64(_ENDING))
    return at


@subroutine
def _write_piece(data: NDArray, at: int, pieces: NDArray, starts: Any, piece: int) -> int:
    start = starts[piece]
    length = starts[piece + 1] - start
    if length > BLOCK_BYTES:
        return copy_bytes(data, at, pieces, start, length)
    copy_bytes(data, at, pieces, start, BLOCK_BYTES)  # what comes next overwrites the excess
    return at + length


@subroutine
def _write_integer(data: NDArray, at: int, value: int) -> int:
    if value < 0:
        data[at] = _MINUS
        at, value = at + 1, -value
    rest, ten = np.uint64(value), np.uint64(10)
    end = at + 1
    power = ten
    while power <= rest and end - at < 19:
        end += 1
        power *= ten
    place = end
    while rest >= ten:  # two digits at a time, as each division waits for the last
        rest, pair = divmod(rest, ten * ten)
        place -= 2
        data[np.uint64(place)] = pair // ten + np.uint64(_ZERO)
        data[np.uint64(place + 1)] = pair % ten + np.uint64(_ZERO)
    if place > at:
        data[np.uint64(at)] = rest + np.uint64(_ZERO)
    return end

"""Rows as JSON objects.

orjson prints a whole batch's values as one array, each as the shortest text that reads back exactly,
and NaN as null. A kernel then deals them out among the keys.
"""

import numpy as np
import orjson
from numpy.typing import NDArray

from warptape.kernels.features.schema import RowSchema
from warptape.kernels.jit import kernel, subroutine
from warptape.kernels.records import NO_TIME, Records
from warptape.stream.encoding.memory import BLOCK_BYTES, copy_bytes, find_either
from warptape.stream.encoding.texts import InstrumentTexts, Texts
from warptape.stream.rows import Rows

_COMMA, _BRACKET, _ZERO = b",]0"
_INTEGER_BYTES_MAX = 20
_PADDING = " " * BLOCK_BYTES  # so that whole blocks may be read at the last value

# Places in the table of fixed pieces; the columns' keys follow.
_RECEIVED_TS, _SEQ, _FLAGS, _BAR_START, _NULL, _ENDING, _FIRST_COLUMN = range(7)


class JsonEncoder:
    """Encodes one output's rows, each followed by `separator`. For one thread at a time."""

    def __init__(self, schema: RowSchema, separator: bytes = b"") -> None:
        header_keys = [_key(name) for name in ("received_ts", "seq", "flags", "bar_start")]
        pieces = [*header_keys, b"null", b"}" + separator, *map(_key, schema.columns)]
        self._pieces = Texts.of(pieces, padding_bytes=BLOCK_BYTES)
        self._fixed_bytes_max = sum(map(len, pieces)) + 5 * _INTEGER_BYTES_MAX
        self._openings = InstrumentTexts(_opening)
        self._on_bars = schema.on_bars

    def encode(self, rows: Rows) -> Texts:
        """One text a row."""
        numbers = orjson.dumps((rows.values.reshape(-1), _PADDING), option=orjson.OPT_SERIALIZE_NUMPY)
        openings = self._openings.by_slot(rows.instruments)
        row_bytes_max = self._fixed_bytes_max + self._openings.longest_bytes
        data = np.empty(len(numbers) + len(rows) * row_bytes_max + BLOCK_BYTES, np.uint8)
        starts = np.empty(len(rows) + 1, np.int64)
        text = np.frombuffer(numbers, np.uint8)
        size = _write_rows(rows.header, self._on_bars, text, *openings, *self._pieces, data, starts)
        return Texts(data[:size], starts)


def _key(name: str) -> bytes:
    return b"," + orjson.dumps(name) + b":"


def _opening(symbol: str, venue: str | None) -> bytes:
    return orjson.dumps({"symbol": symbol, "venue": venue or None})[:-1] + _key("ts")


@kernel
def _write_rows(
    header: Records,
    on_bars: bool,
    numbers: NDArray,
    openings: NDArray,
    opening_starts: NDArray,
    pieces: NDArray,
    piece_starts: NDArray,
    data: NDArray,
    starts: NDArray,
) -> int:
    at = starts[0] = 0
    number_at = 2  # past "[["
    for row in range(len(header)):
        head = header[row]
        start = opening_starts[head.instrument]
        at = copy_bytes(data, at, openings, start, opening_starts[head.instrument + 1] - start)
        at = _write_integer(data, at, head.ts)

        integers = (head.received_ts, head.seq, np.int64(head.flags), head.bar_start)
        for field in range(_BAR_START + on_bars):
            at = _write_piece(data, at, pieces, piece_starts, field)
            if integers[field] == NO_TIME and (field == _RECEIVED_TS or field == _BAR_START):  # noqa: SIM109
                at = _write_piece(data, at, pieces, piece_starts, np.int64(_NULL))
            else:
                at = _write_integer(data, at, integers[field])

        for key in range(_FIRST_COLUMN, len(piece_starts) - 1):
            at = _write_piece(data, at, pieces, piece_starts, key)
            length = find_either(numbers, number_at, _COMMA, _BRACKET)
            copy_bytes(data, at, numbers, number_at, BLOCK_BYTES)
            at += length
            number_at += length + 1
        at = starts[row + 1] = _write_piece(data, at, pieces, piece_starts, np.int64(_ENDING))
    return at


@subroutine
def _write_piece(data: NDArray, at: int, pieces: NDArray, starts: NDArray, piece: int) -> int:
    start = starts[piece]
    length = starts[piece + 1] - start
    if length > BLOCK_BYTES:
        return copy_bytes(data, at, pieces, start, length)
    copy_bytes(data, at, pieces, start, BLOCK_BYTES)  # what comes next overwrites the excess
    return at + length


@subroutine
def _write_integer(data: NDArray, at: int, value: int) -> int:
    """Times, counts and flags are never negative."""
    rest, ten = np.uint64(value), np.uint64(10)
    end, power = at + 1, ten
    while power <= rest and end - at < 19:
        end += 1
        power *= ten
    for place in range(end - 1, at - 1, -1):
        data[np.uint64(place)] = rest % ten + np.uint64(_ZERO)
        rest //= ten
    return end

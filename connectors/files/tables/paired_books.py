"""Orders that tell only of flow, each event's followed by the levels that a second file gives for it.

LOBSTER's messages leave out the orders from before the open, and all that happens beyond the file's levels.
A book that is built from them alone keeps orders that have gone, and is soon crossed.
"""

from collections.abc import Callable, Iterator

import numpy as np

from warptape.connectors.files.reading import BLOCK_EVENTS, Blocks, pick
from warptape.connectors.files.tables.orders import ROW_INDEX
from warptape.connectors.files.text import CHUNK_BYTES, TextFile, whole_lines
from warptape.kernels import records
from warptape.kernels.errors import WarptapeError
from warptape.kernels.records import ENDS_MESSAGE, ORDER, STARTS_SNAPSHOT, Records

_LEVEL_CELLS = 4  # ask, its size, bid, its size


def with_books(
    blocks: Blocks, file: TextFile, price_scale: float, count_messages: Callable[[], int]
) -> Blocks:
    books = _BookRows(file)
    step = max(BLOCK_EVENTS // books.side_count, 1)
    for block in blocks:
        for start in range(0, len(block), step):
            yield _woven(block[start : start + step], books, price_scale)
    if books.count() != count_messages():
        raise books.mismatch()


def _woven(events: Records, books: "_BookRows", price_scale: float) -> Records:
    is_order = events["kind"] == ORDER
    is_end = is_order & (events["flags"] & ENDS_MESSAGE != 0)
    cells = books.take(events["values"][is_end, ROW_INDEX].astype(np.int64))
    events["values"][is_order, ROW_INDEX] = np.nan
    events["flags"][is_order] &= records.ROUND_THE_CLOCK | records.DATED
    woven = pick(events, np.repeat(np.arange(len(events)), 1 + is_end * books.side_count))
    places = np.flatnonzero(is_end) + np.arange(len(cells)) * books.side_count + 1
    places = places[:, None] + np.arange(books.side_count)
    prices, sizes = cells[:, 0::2], cells[:, 1::2]
    woven["kind"][places], woven["detail"][places] = records.LEVEL, 0
    woven["side"][places] = np.resize([-1, 1], books.side_count) * (sizes > 0)
    woven["values"][places, records.PRICE] = prices * (sizes > 0) / price_scale
    woven["values"][places, records.SIZE], woven["values"][places, records.ACTION] = sizes, np.nan
    woven["flags"][places[:, 0]] |= STARTS_SNAPSHOT
    woven["flags"][places[:, -1]] |= ENDS_MESSAGE
    woven["flags"][woven["kind"] == ORDER] |= records.ONLY_FLOW
    return woven


class _BookRows:
    """Read once, and in order."""

    def __init__(self, file: TextFile) -> None:
        self._file, self._parts = file, _parts(file)
        self._first, self._held = 0, np.empty((0, 0), np.int64)
        self._advance()
        self.side_count = self._held.shape[1] // 2

    def take(self, indices: Records) -> Records:
        if (np.diff(indices, prepend=self._first) < 0).any():
            raise self.mismatch("its messages are not in order of time")
        taken = []
        while True:
            cut = np.searchsorted(indices, self._first + len(self._held))
            taken.append(self._held[indices[:cut] - self._first])
            if not len(indices := indices[cut:]):
                return np.concatenate(taken)
            self._advance()

    def count(self) -> int:
        return self._first + len(self._held) + sum(map(len, self._parts))

    def mismatch(self, cause: str = "it does not have one row for each message") -> WarptapeError:
        return _fault(self._file, cause)

    def _advance(self) -> None:
        if (part := next(self._parts, None)) is None:
            raise self.mismatch()
        self._first, self._held = self._first + len(self._held), part


def _parts(file: TextFile) -> Iterator[Records]:
    width, line = 0, 1
    for block in whole_lines(file.chunks(CHUNK_BYTES), file.name):
        lines = block.splitlines()
        has_header = line == 1 and lines[0].lstrip(b'" ')[:1].isalpha()
        if rows := list(filter(bytes.strip, lines[has_header:])):
            try:
                cells = np.loadtxt(rows, delimiter=",", quotechar='"', ndmin=2)
            except ValueError as error:
                raise _fault(file, f"from line {line + has_header} on: {error!s:.100}") from None
            width = width or cells.shape[1]
            if cells.shape[1] != width or width % _LEVEL_CELLS or (cells[:, 1::2] < 0).any():
                raise _fault(file, "its rows are not levels of an ask, its size, a bid and its size")
            if not ((cells == cells.round()) & (abs(cells) < 2**53)).all():
                raise _fault(file, f"from line {line + has_header} on, some cells are not whole numbers")
            yield cells.astype(np.int64)
        line += len(lines)


def _fault(file: TextFile, cause: str) -> WarptapeError:
    advice = "use both files as they came, or read the messages alone with --layout lobster-orders"
    return WarptapeError(f"{file.name}: {cause}; {advice}")

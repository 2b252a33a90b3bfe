"""Several streams of events as one, in order of time; and so a sort of any size within a memory bound.

One sort runs at a time, and waits its turn on disk.
"""

import tempfile
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from warptape.connectors.files.event_columns import PLACES, EventColumns, pack
from warptape.connectors.files.reading import (
    BLOCK_EVENTS,
    Blocks,
    LooseBlocks,
    Reading,
    arrival,
    blocks_of,
    join,
    pick,
)
from warptape.kernels.errors import WarptapeError
from warptape.kernels.native.jit import lean_kernel, subroutine
from warptape.kernels.records import BAR, CELL, EVENT, KINDS, ROW_KIND, TIME_MIN_NS, WILD_TIME, Records
from warptape.stream.clock import merging_ts
from warptape.stream.whole_events import is_mid_message

# The orders of a merge. In that of files, equal times go by their kinds' `tie_rank`, and messages stay whole.
OF_FILES, BY_TIME, BY_ARRIVAL = range(3)

OPEN_SOURCES_MAX = 32
IN_MEMORY_EVENTS_MAX = 2_000_000
_BUFFER_EVENTS = 1 << 14
# Keys that come before and after any time.
_FIRST, _SPENT = np.uint64(0), np.uint64(np.iinfo(np.uint64).max)
_NONE = -1
_CURSOR = np.dtype(
    [("places", PLACES), ("row", "i8"), ("count", "i8"), ("key", "u8"), ("is_mid_message", "?")], align=True
)
"""A source's block, and how far it has been taken."""


class Merger:
    """Streams as one source. Each keeps its own order, and the earlier stream wins a tie."""

    def __init__(self, streams: Sequence[LooseBlocks], order: int) -> None:
        self._streams, self._order = streams, order
        self._cursors = np.zeros(0, _CURSOR)
        self._in_hand: dict[int, EventColumns] = {}  # kept alive for the cursors
        self._spent: Iterable[int] = ()

    def read_into(self, events: Records) -> int:
        if not len(self._cursors):
            self._start()
        for source in self._spent:
            block = next(filter(len, self._streams[source]), np.empty(0, EVENT))
            columns = self._in_hand[source] = EventColumns.of(block)
            cursor = self._cursors[source]
            cursor["places"], cursor["row"], cursor["count"] = columns.places(), 0, len(columns)
        count, spent = _take_earliest(self._cursors, self._order, events)
        self._spent = () if spent == _NONE else (spent,)
        return int(count)

    def _start(self) -> None:
        while len(streams := self._streams) > OPEN_SOURCES_MAX:
            groups = [streams[at : at + OPEN_SOURCES_MAX] for at in range(0, len(streams), OPEN_SOURCES_MAX)]
            self._streams = [spilled(blocks_of(Merger(group, self._order))) for group in groups]
        self._cursors = np.zeros(len(streams), _CURSOR)
        self._spent = range(len(streams))


def spilled(blocks: Iterable[Records]) -> Blocks:
    """The same events from a scratch file. It is written now, so that whatever made them can be freed."""
    stream = _through_file(blocks)
    next(stream)
    return stream


def _through_file(blocks: Iterable[Records]) -> Blocks:
    with tempfile.SpooledTemporaryFile(max_size=1 << 20) as file:
        for block in blocks:
            try:
                file.write(block.view(np.uint8).data)
            except OSError as error:
                fault = f"cannot sort in {tempfile.gettempdir()} ({error})"
                raise WarptapeError(f"{fault}: set TMPDIR to a folder with room") from None
        file.seek(0)
        yield np.empty(0, EVENT)
        while data := file.read(_BUFFER_EVENTS * EVENT.itemsize):
            yield np.frombuffer(data, EVENT).copy()


@lean_kernel
def _take_earliest(cursors: Records, order: int, events: Records) -> tuple[int, int]:
    """Fill `events` until a source's block runs out. Return the count, and that source."""
    for source in range(len(cursors)):
        cursor = cursors[source]
        if not cursor.count:
            cursor.key = _SPENT
        elif cursor.is_mid_message:
            cursor.key = _FIRST
        else:
            pack(cursor.places, cursor.row, events[0])
            cursor.key = _key(events[0], order)
    count = 0
    while count < len(events):
        source, key_max = _earliest(cursors)
        cursor = cursors[source]
        if cursor.key == _SPENT:
            break
        count = _take_run(cursor, key_max, order, events, count)
        if cursor.row == cursor.count:
            return count, source
    return count, _NONE


@subroutine
def _earliest(cursors: Records) -> tuple[int, np.uint64]:
    """The source that comes next, and the greatest key with which it stays ahead of the others."""
    source, key_max = 0, _SPENT
    for other in range(1, len(cursors)):
        if cursors[other].key < cursors[source].key:
            source, key_max = other, cursors[source].key - np.uint64(1)
        else:
            key_max = min(key_max, cursors[other].key)
    return source, key_max


@subroutine
def _take_run(cursor: Any, key_max: np.uint64, order: int, events: Records, count: int) -> int:
    """An event is written before it is judged. If it must wait, the next is written over it."""
    row, is_inside = cursor.row, cursor.is_mid_message
    for _ in range(min(cursor.count - row, len(events) - count)):
        event = events[np.uint64(count)]
        pack(cursor.places, row, event)
        if not is_inside and key_max != _SPENT:
            key = _key(event, order)
            if key > key_max:
                cursor.key = key
                break
        is_bars_cell = event["kind"] == CELL and event[ROW_KIND] == BAR  # it has a time of its own
        is_inside = order == OF_FILES and is_mid_message(event) and not is_bars_cell
        row, count = row + 1, count + 1
    cursor.row, cursor.is_mid_message = row, is_inside
    return count


@subroutine
def _key(event: Records, order: int) -> np.uint64:
    if order != OF_FILES:
        ts = event["received_ts"] if order == BY_ARRIVAL and event["received_ts"] else event["ts"]
        return np.uint64(ts - TIME_MIN_NS)
    kind = np.uint8(event[ROW_KIND]) if event["kind"] == CELL else event["kind"]
    tie_rank = 1 if event["flags"] & WILD_TIME else KINDS[kind].tie_rank
    ts = merging_ts(event)  # those before 1970 give up their last bits, to make room for the rank
    return np.uint64((ts if ts > 0 else ts >> 4) - (TIME_MIN_NS >> 4) + 1) << np.uint64(2) | np.uint64(
        tie_rank
    )


def sorted_blocks(blocks: Iterable[Records], order: int, reverse_ties: bool, reading: Reading) -> Blocks:
    """The events BY_TIME or BY_ARRIVAL. Equal times keep their order, or take the opposite one."""
    step = -1 if reverse_ties else 1
    runs, held = [], []
    for block in blocks:
        held.append(block)
        if sum(map(len, held)) >= IN_MEMORY_EVENTS_MAX:
            runs.append(spilled(_emptied_in_order(held, order, step)))
    if held:
        runs.append(spilled(_emptied_in_order(held, order, step)))
    return (
        runs[0] if len(runs) == 1 else spilled(reading.until_closed(blocks_of(Merger(runs[::step], order))))
    )


def _emptied_in_order(held: list[Records], order: int, step: int) -> Blocks:
    events = join(held)[::step]
    held.clear()
    places = np.argsort(arrival(events) if order == BY_ARRIVAL else events["ts"], kind="stable")
    for start in range(0, len(events), BLOCK_EVENTS):
        yield pick(events, places[start : start + BLOCK_EVENTS])

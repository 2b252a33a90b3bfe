"""Several streams of events as one, in order of time; and so a sort of any size within a memory bound.

One sort runs at a time, and waits its turn on disk.
"""

import tempfile
from collections.abc import Iterable, Sequence

import numpy as np

from warptape.connectors.files.reading import BLOCK_EVENTS, Blocks, Reading, arrival, join, opaque, pick
from warptape.kernels.errors import WarptapeError
from warptape.kernels.native.jit import kernel, subroutine
from warptape.kernels.records import BAR, CELL, EVENT, KINDS, ROW_KIND, TIME_MIN_NS, WILD_TIME, Records
from warptape.stream.clock import merging_ts
from warptape.stream.whole_events import is_mid_message

# The orders of a merge. In that of files, equal times go by their kinds' `tie_rank`, and messages stay whole.
OF_FILES, BY_TIME, BY_ARRIVAL = range(3)

OPEN_SOURCES_MAX = 32
IN_MEMORY_EVENTS_MAX = 2_000_000
_BUFFER_EVENTS = 1 << 14
# Keys that come before and after any time.
_MID_MESSAGE, _SPENT = np.uint64(0), np.uint64(np.iinfo(np.uint64).max)


def merge(streams: Sequence[Blocks], order: int) -> Blocks:
    """Each stream keeps its own order, and the earlier stream wins a tie."""
    if len(streams) > OPEN_SOURCES_MAX:
        groups = [streams[at : at + OPEN_SOURCES_MAX] for at in range(0, len(streams), OPEN_SOURCES_MAX)]
        yield from merge([spilled(merge(group, order)) for group in groups], order)
    elif len(streams) == 1:
        yield from streams[0]
    else:
        sources = list(map(_in_pieces, streams))
        buffers = np.empty((len(sources), _BUFFER_EVENTS), EVENT)
        heads = np.zeros(len(sources), np.int64)
        counts = np.array(list(map(_refill, buffers, sources)))
        keys = np.full(len(sources), _SPENT)
        while counts.any():
            block = np.empty(_BUFFER_EVENTS, EVENT)
            count, last = _take_earliest(buffers, heads, counts, keys, order, block)
            yield block[:count]
            if heads[last] == counts[last]:
                heads[last] = 0
                counts[last] = _refill(buffers[last], sources[last])


def _in_pieces(blocks: Blocks) -> Blocks:
    for block in blocks:
        yield from (block[at : at + _BUFFER_EVENTS] for at in range(0, len(block), _BUFFER_EVENTS))


def _refill(buffer: Records, pieces: Blocks) -> int:
    piece = next(pieces, buffer[:0])
    opaque(buffer)[: len(piece)] = opaque(piece)
    return len(piece)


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


@kernel
def _take_earliest(
    buffers: Records, heads: Records, counts: Records, keys: Records, order: int, block: Records
) -> tuple[int, int]:
    """Fill `block` until a buffer runs out. Return the count, and the source of the last event."""
    for source in range(len(keys)):
        if keys[source] != _MID_MESSAGE or not counts[source]:
            keys[source] = _key(buffers[source, heads[source]], order) if counts[source] else _SPENT
    for count in range(len(block)):
        source = 0
        for other in range(1, len(keys)):
            if keys[other] < keys[source]:
                source = other
        event = buffers[source, heads[source]]
        block[count] = event
        heads[source] += 1
        is_spent = heads[source] == counts[source]
        is_bars_cell = event["kind"] == CELL and event[ROW_KIND] == BAR  # it has a time of its own
        if order == OF_FILES and is_mid_message(event) and not is_bars_cell:
            keys[source] = _MID_MESSAGE
        else:
            keys[source] = _SPENT if is_spent else _key(buffers[source, heads[source]], order)
        if is_spent:
            break
    return count + 1, source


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
    return runs[0] if len(runs) == 1 else spilled(reading.until_closed(merge(runs[::step], order)))


def _emptied_in_order(held: list[Records], order: int, step: int) -> Blocks:
    events = join(held)[::step]
    held.clear()
    places = np.argsort(arrival(events) if order == BY_ARRIVAL else events["ts"], kind="stable")
    for start in range(0, len(events), BLOCK_EVENTS):
        yield pick(events, places[start : start + BLOCK_EVENTS])

"""Sorts any number of events within a memory bound. One sort runs at a time, and waits its turn on disk."""

import logging
import tempfile
from collections.abc import Callable, Iterable, Iterator
from itertools import chain

import numpy as np
import pyarrow as pa

from warptape.connectors.files.reading import BLOCK_EVENTS, Blocks, join, pick
from warptape.kernels.errors import WarptapeError
from warptape.kernels.records import EVENT, Records

log = logging.getLogger(__name__)

IN_MEMORY_EVENTS_MAX = 2_000_000
SORT_MEMORY_BYTES = 512 << 20

_RECORD = pa.binary(EVENT.itemsize)
_SCHEMA = pa.schema({"key": pa.int64(), "tie": pa.int64(), "event": _RECORD})

SortKey = Callable[[Records], Records]


def sorted_blocks(blocks: Iterator[Records], key: SortKey, reverse_ties: bool) -> Blocks:
    """The events by `key`. Equal keys keep their order, or take the opposite one."""
    held, count = [], 0
    for block in blocks:
        held.append(block)
        count += len(block)
        if count > IN_MEMORY_EVENTS_MAX:
            rest = chain((held.pop(0) for _ in range(len(held))), blocks)
            yield from _sorted_on_disk(rest, key, -1 if reverse_ties else 1)
            return
    if held:
        events = join(held)[:: -1 if reverse_ties else 1]
        held.clear()
        order = np.argsort(key(events), kind="stable")
        for start in range(0, count, BLOCK_EVENTS):
            yield pick(events, order[start : start + BLOCK_EVENTS])


def spilled(blocks: Iterable[Records]) -> Blocks:
    """The same events by way of a scratch file, so that whatever made them is freed before they are used."""
    with tempfile.SpooledTemporaryFile(max_size=1 << 20) as file:
        for block in blocks:
            try:
                file.write(block.view(np.uint8).data)
            except OSError as error:
                raise _no_room(error) from None
        file.seek(0)
        while data := file.read(BLOCK_EVENTS // 4 * EVENT.itemsize):
            yield np.frombuffer(data, EVENT).copy()


def _sorted_on_disk(blocks: Iterable[Records], key: SortKey, tie_step: int) -> Iterator[Records]:
    import duckdb

    faults: list[BaseException] = []

    def batches() -> Iterator[pa.RecordBatch]:
        count = 0
        try:
            for block in blocks:
                ties = np.arange(count, count + len(block)) * tie_step
                count += len(block)
                records = pa.py_buffer(np.ascontiguousarray(block).view(np.uint8))
                events = pa.Array.from_buffers(_RECORD, len(block), [None, records])
                yield pa.record_batch([key(block), ties, events], schema=_SCHEMA)
        except BaseException as fault:  # DuckDB would reduce it to the text of a traceback
            faults.append(fault)

    log.info("sorting by time in %s, within %d MB of memory", tempfile.gettempdir(), SORT_MEMORY_BYTES >> 20)
    with tempfile.TemporaryDirectory(prefix="warptape-sort-") as folder:
        settings: dict[str, str | bool | int | float | list[str]] = {
            "memory_limit": f"{SORT_MEMORY_BYTES}B",
            "temp_directory": folder,
            "threads": 1,
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
        }
        try:
            with duckdb.connect(config=settings) as database:
                database.execute("SET enable_progress_bar = false")
                stream = pa.RecordBatchReader.from_batches(_SCHEMA, batches()).__arrow_c_stream__()
                query = database.from_arrow(stream).order("key, tie").select("event")
                for batch in query.to_arrow_reader(BLOCK_EVENTS):
                    if faults:
                        break
                    yield np.frombuffer(batch["event"].cast(_RECORD).buffers()[1], EVENT, batch.num_rows)
        except (duckdb.IOException, duckdb.OutOfMemoryException, OSError) as error:
            raise _no_room(error) from None
    if faults:
        raise faults[0]


def _no_room(error: Exception) -> WarptapeError:
    cause = str(error).splitlines()[0]
    return WarptapeError(
        f"cannot sort in {tempfile.gettempdir()} ({cause}): set TMPDIR to a folder with room"
    )

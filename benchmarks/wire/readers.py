"""The strategy's end: a process of its own, which notes when each row could be read."""

import gc
import math
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np

from benchmarks.wire import PATIENCE_S, SPINS, Failure
from warptape import RingReader

KEPT_LINES = 20_000


class Lines:
    """Counts the lines in a pipe, and keeps the last to be checked."""

    lost = 0

    def __init__(self, descriptor: int, total: int) -> None:
        os.set_blocking(descriptor, not SPINS)
        self._read_into = os.fdopen(descriptor, "rb", buffering=0, closefd=False).readinto
        self._buffer, self._count, self._keep_after = bytearray(b"-" * (1 << 20)), 0, total - KEPT_LINES - 1
        # Filled now, as page faults would count against the subject.
        self._kept, self._kept_bytes = bytearray(b"-" * (1024 * KEPT_LINES + len(self._buffer))), 0

    def wait(self) -> tuple[int, int]:
        """The time at which there were more rows, and their number so far."""
        while (size := self._read_into(self._buffer)) is None:
            pass
        time_ns = time.perf_counter_ns()
        if not size:
            raise Failure(f"its output ended after {self._count:,} rows")
        self._count += self._buffer.count(b"\n", 0, size)
        if self._count > self._keep_after:
            self._kept[self._kept_bytes : self._kept_bytes + size] = memoryview(self._buffer)[:size]
            self._kept_bytes += size
        return time_ns, self._count

    def last(self) -> list[bytes]:
        return bytes(self._kept[: self._kept_bytes]).splitlines()[-KEPT_LINES:]


class Ring:
    """Reads as a user's strategy would."""

    def __init__(self, name: str) -> None:
        self._reader = RingReader(name, follow=False, spin_s=math.inf if SPINS else 0)
        self._reader.poll()
        self.lost = 0

    def wait(self) -> tuple[int, int]:
        if (batch := self._reader.read()) is None:
            raise Failure(f"the service {self._reader.state}")
        is_intact, time_ns = batch.is_intact(), time.perf_counter_ns()
        self._batch = batch
        self.lost += batch.lost + (0 if is_intact else len(batch))
        return time_ns, batch.position + len(batch)

    def last(self) -> dict[str, float]:
        return dict(zip(self._batch.columns, self._batch.values[-1].tolist(), strict=True))


class Readings(NamedTuple):
    times_ns: np.ndarray
    counts: np.ndarray
    lost: int
    """Of the rows after the warm-up, those that were overwritten before they were read."""
    last: Any

    def time_of(self, counts: np.ndarray) -> np.ndarray:
        return self.times_ns[self.counts.searchsorted(counts)]


@contextmanager
def reading(open_source: Callable[[], Lines | Ring], warm_up: int, total: int) -> Iterator[Callable[[], Any]]:
    """Gives a function that waits: the first time for the warm-up's rows, and then for `Readings`."""
    ours, theirs = multiprocessing.Pipe(duplex=False)
    context = multiprocessing.get_context("fork")
    process = context.Process(target=_read, args=(open_source, warm_up, total, theirs), daemon=True)
    process.start()
    theirs.close()

    def hear() -> Any:
        if not ours.poll(PATIENCE_S):
            raise Failure(f"rows were still missing after {PATIENCE_S} s")
        if isinstance(message := ours.recv(), Exception):
            raise message
        return message

    try:
        hear()
        yield hear
    finally:
        process.kill()
        process.join()
        ours.close()


def _read(open_source: Callable[[], Lines | Ring], warm_up: int, total: int, parent: Connection) -> None:
    gc.disable()
    try:
        source, times_ns, counts = open_source(), np.full(total, -1), np.full(total, -1)
        times_view, counts_view, reads, count = times_ns.data, counts.data, 0, 0
        parent.send(None)
        while count < warm_up:
            _, count = source.wait()
        source.lost = 0
        parent.send(None)
        while count < total:
            times_view[reads], count = source.wait()
            counts_view[reads] = count
            reads += 1
        if count > total:
            raise Failure(f"it gave {count:,} rows, not {total:,}")
        parent.send(Readings(times_ns[:reads], counts[:reads], source.lost, source.last()))
    except Exception as error:
        parent.send(error)

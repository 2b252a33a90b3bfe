"""Threads that each run one share of a batch. They wait in compiled code, and so never need the GIL."""

import os
import threading
import weakref
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from warptape.kernels.native.addresses import address_of, call, record_of
from warptape.kernels.native.jit import entry_of, kernel, subroutine
from warptape.kernels.native.stages import Stage
from warptape.kernels.native.threads import SEMAPHORE, sem_init, sem_post, sem_wait

SEAT = np.dtype(
    [("start", SEMAPHORE), ("done", SEMAPHORE), *((name, "i8") for name in ("entry", "record", "step_count"))]
)
SEAT_BYTES, DONE_OFFSET = SEAT.itemsize, SEMAPHORE.itemsize
seat_at = record_of(SEAT)


class Crew:
    """The caller is its first member. The others start at its first run, and end when it is dropped."""

    def __init__(self, size: int) -> None:
        self._seats = np.zeros(size, SEAT)
        self._threads_process: int | None = None
        _open_seats(address_of(self._seats), size)
        for compiled in (_serve, _run_seats):
            entry_of(compiled)  # compiles it now

    def run(self, stages: Sequence[Stage], step_count: int) -> None:
        """All at once, and wait for them."""
        if self._threads_process != os.getpid():  # a fork takes no threads along
            self._start_threads()
        seats = self._seats[: len(stages)]
        seats["entry"] = [stage.entry for stage in stages]
        seats["record"] = [stage.record for stage in stages]
        seats["step_count"] = step_count
        _run_seats(address_of(seats), len(seats))

    def _start_threads(self) -> None:
        for number in range(1, len(self._seats)):
            threading.Thread(target=_sit, args=(self._seats[number:],), name="features", daemon=True).start()
        weakref.finalize(self, _dismiss, self._seats).atexit = False
        self._threads_process = os.getpid()


def _sit(seats: NDArray) -> None:
    """The thread holds the array, and so keeps it alive."""
    _serve(address_of(seats))


def _dismiss(seats: NDArray) -> None:
    seats["entry"] = 0
    _run_seats(address_of(seats), len(seats))


@kernel
def _open_seats(seats: int, count: int) -> None:
    for number in range(count):
        sem_init(seats + number * SEAT_BYTES, 0, 0)
        sem_init(seats + number * SEAT_BYTES + DONE_OFFSET, 0, 0)


@kernel
def _serve(address: int) -> None:
    is_dismissed = False
    while not is_dismissed:
        _wait(address)
        is_dismissed = not _work(address)
        sem_post(address + DONE_OFFSET)


@kernel
def _run_seats(seats: int, count: int) -> None:
    for number in range(1, count):
        sem_post(seats + number * SEAT_BYTES)
    if _work(seats):
        for number in range(1, count):
            _wait(seats + number * SEAT_BYTES + DONE_OFFSET)


@subroutine
def _work(address: int) -> bool:
    seat = seat_at(address, 0)
    entry = seat.entry
    if entry:
        call(entry, (seat.record, seat.step_count))
    return bool(entry)


@subroutine
def _wait(semaphore: int) -> None:
    while np.int32(sem_wait(semaphore)):  # a signal has come
        pass

"""Threads that each run one share of a batch. They wait in compiled code, and so never need the GIL."""

import os
import threading
import weakref
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from warptape.kernels.native.addresses import address_of, call, record_of
from warptape.kernels.native.jit import brief_kernel, entry_of, kernel, subroutine
from warptape.kernels.native.stages import Stage
from warptape.kernels.native.threads import SEMAPHORE, sem_init, sem_post, sem_wait

SEAT = np.dtype(
    [("start", SEMAPHORE), ("done", SEMAPHORE), *((name, "i8") for name in ("entry", "record", "step_count"))]
)
SEAT_BYTES, DONE_OFFSET = SEAT.itemsize, SEMAPHORE.itemsize
seat_at = record_of(SEAT)


class Crew:
    """A thread starts when it is first needed, and all end when the crew is dropped."""

    def __init__(self, size: int) -> None:
        self._seats = np.zeros(size, SEAT)
        self._seated, self._threads_process = 0, os.getpid()
        _open_seats(address_of(self._seats), size)
        for compiled in (_serve, _start_seats, _await_seats):
            entry_of(compiled)  # compiles it now
        weakref.finalize(self, _dismiss, self._seats).atexit = False

    def run(self, stages: Sequence[Stage], step_count: int, meanwhile: Callable[[], object]) -> None:
        """All at once, while the caller does other work. Then wait for them."""
        seats = self._seats[: len(stages)]
        self._start_threads(len(seats))
        seats["entry"] = [stage.entry for stage in stages]
        seats["record"] = [stage.record for stage in stages]
        seats["step_count"] = step_count
        # Ctrl-C is raised after any call. None may come between these and their `try`, or threads would be
        # left writing to memory that is then freed.
        address, count = address_of(seats), len(seats)
        try:
            _start_seats(address, count)
            meanwhile()
        finally:
            _await_seats(address, count)

    def _start_threads(self, count: int) -> None:
        if self._threads_process != os.getpid():  # a fork takes no threads along
            self._seated, self._threads_process = 0, os.getpid()
        for number in range(self._seated, count):
            threading.Thread(target=_sit, args=(self._seats[number:],), name="features", daemon=True).start()
            self._seated += 1


def _sit(seats: NDArray) -> None:
    """The thread holds the array, and so keeps it alive."""
    _serve(address_of(seats))


def _dismiss(seats: NDArray) -> None:
    seats["entry"] = 0
    _start_seats(address_of(seats), len(seats))


@kernel
def _open_seats(seats: int, count: int) -> None:
    for number in range(count):
        sem_init(seats + number * SEAT_BYTES, 0, 0)
        sem_init(seats + number * SEAT_BYTES + DONE_OFFSET, 0, 0)


@kernel
def _serve(address: int) -> None:
    seat = seat_at(address, 0)
    _wait(address)
    while seat.entry:
        call(seat.entry, (seat.record, seat.step_count))
        sem_post(address + DONE_OFFSET)
        _wait(address)


@brief_kernel
def _start_seats(seats: int, count: int) -> None:
    for number in range(count):
        sem_post(seats + number * SEAT_BYTES)


@kernel
def _await_seats(seats: int, count: int) -> None:
    for number in range(count):
        _wait(seats + number * SEAT_BYTES + DONE_OFFSET)


@subroutine
def _wait(semaphore: int) -> None:
    while np.int32(sem_wait(semaphore)):  # a signal has come
        pass

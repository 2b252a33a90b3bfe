"""Kernels that other kernels call by address, so that none has to be compiled with the rest."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numba
import numpy as np
from numpy.typing import NDArray

from warptape.kernels.native.addresses import address_of, call, longs_at
from warptape.kernels.native.jit import entry_of, kernel

FINISHED, UNFINISHED = 0, 1
"""What a stage returns. One that would take long, or must wait for a device, leaves its work unfinished."""


class Stage(NamedTuple):
    """A kernel, and the address that is its first argument. The second is a batch's count of steps."""

    entry: int
    record: int
    finish: Callable[[], object] | None = None
    """Does what the kernel has left unfinished, however long that takes."""
    memory: object = None
    """Kept alive for the kernel."""

    def run(self, step_count: int) -> None:
        if _call_stage(self.entry, self.record, step_count) == UNFINISHED and self.finish:
            self.finish()


def stage_of(compiled: Any, record: int, finish: Callable[[], object] | None = None) -> Stage:
    return Stage(entry_of(compiled), record, finish)


def stage_over(compiled: Any, parts: tuple[Any, ...]) -> Stage:
    """For a kernel that wants arrays. It finds `parts`, a tuple of arrays, integers and tuples, at [0]."""
    words = np.fromiter(_words_of(parts), np.int64)
    entry = entry_of(compiled, numba.types.CPointer(numba.typeof(parts)))
    return Stage(entry, address_of(words), memory=(parts, words))


def table_of(stages: Sequence[Stage]) -> NDArray[np.int64]:
    return np.array([stage[:2] for stage in stages], np.int64)


def in_turn(stages: Sequence[Stage]) -> Stage:
    """Several as one. None of them may leave work unfinished."""
    table = np.append(table_of(stages), 0)
    return Stage(entry_of(_call_in_turn), address_of(table), memory=(stages, table))


def _words_of(part: Any) -> Iterator[int]:
    """As Numba lays values out in memory. An array has no owner there, so it is never freed."""
    if isinstance(part, tuple):
        for member in part:
            yield from _words_of(member)
    elif isinstance(part, np.ndarray):
        yield from (0, 0, part.size, part.itemsize, address_of(part), *part.shape, *part.strides)
    else:
        yield part


@kernel
def _call_stage(entry: int, record: int, step_count: int) -> int:
    return int(call(entry, (record, step_count)))


@kernel
def _call_in_turn(table_address: int, step_count: int) -> int:
    table, at = longs_at(table_address), 0
    while table[at]:
        call(table[at], (table[at + 1], step_count))
        at += 2
    return FINISHED

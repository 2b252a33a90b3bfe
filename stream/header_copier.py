"""Brings a batch's planned headers to their rows: on a thread of its own, if there is other work to do."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from warptape.kernels.crew import Crew
from warptape.kernels.native.addresses import address_of, longs_at
from warptape.kernels.native.jit import kernel
from warptape.kernels.native.stages import FINISHED, stage_of
from warptape.kernels.native.system import copy

BESIDE_BYTES_MIN = 256 << 10
"""Less takes no longer to copy than a thread takes to wake."""
_THREADS_MIN = 3

Copy = tuple[NDArray[np.uint8], NDArray[np.uint8]]
"""A target and its source."""


class HeaderCopier:
    """It empties the lists that it is given, so none is copied twice."""

    def __init__(self, output_count: int, threads: int) -> None:
        self._orders = np.zeros((output_count, 3), np.int64)
        self._crew = Crew(1) if threads >= _THREADS_MIN else None
        self._stages = [stage_of(_copy_each, address_of(self._orders))] if self._crew else []

    def copy(self, copies: list[Copy]) -> None:
        while copies:
            target, source = copies.pop()
            target[:] = source

    def copy_beside(self, copies: list[Copy], work: Callable[[], None]) -> None:
        """The work must leave the sources alone."""
        if self._crew and sum(len(source) for _, source in copies) >= BESIDE_BYTES_MIN:
            self._orders[:] = [
                (address_of(target), address_of(source), len(source)) for target, source in copies
            ]
            self._crew.run(self._stages, len(copies), work)
            copies.clear()
        else:
            self.copy(copies)
            work()

    def close(self) -> None:
        self._crew = None


@kernel
def _copy_each(orders_address: int, count: int) -> int:
    orders = longs_at(orders_address)
    for at in range(0, 3 * count, 3):
        copy(orders[at], orders[at + 1], orders[at + 2])
    return FINISHED

"""The memory of a batch's rows: where each output lies in it, and how the planned headers get there."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from warptape.kernels.backend import Block
from warptape.kernels.crew import Crew
from warptape.kernels.features.schema import RowSchema
from warptape.kernels.native.addresses import address_of, longs_at
from warptape.kernels.native.jit import kernel
from warptape.kernels.native.stages import FINISHED, stage_of
from warptape.kernels.native.system import copy
from warptape.kernels.records import ROW
from warptape.stream.instruments import Instruments
from warptape.stream.rows import Rows
from warptape.stream.sequencer.sequencer import Sequencer

ALIGNMENT_BYTES, ROW_BYTES = 64, ROW.itemsize
BESIDE_BYTES_MIN = 256 << 10
"""Less takes no longer to copy than a thread takes to wake."""
_BESIDE_THREADS_MIN = 3

Bytes = NDArray[np.uint8]
Claim = Callable[[int], Bytes]
"""Gives that many bytes of aligned memory from `Engine.allocate`, for one batch's rows."""


class Results:
    def __init__(
        self, schemas: Sequence[RowSchema], instruments: Instruments, sequencer: Sequencer, threads: int
    ) -> None:
        self._schemas, self._instruments, self._sequencer = schemas, instruments, sequencer
        self._row_bytes = [schema.values_bytes for schema in schemas]
        self._copies: list[tuple[Bytes, Bytes]] = []  # the targets and sources of headers that are due
        self._orders = np.zeros((len(schemas), 3), np.int64)  # the same for a kernel
        self._crew = Crew(1) if threads >= _BESIDE_THREADS_MIN else None
        self._stages = [stage_of(_copy_each, address_of(self._orders))] if self._crew else []

    def size_bytes(self, row_counts: Sequence[int]) -> int:
        sizes = zip(row_counts, self._row_bytes, strict=True)
        return sum(_aligned(count * ROW_BYTES) + _aligned(count * row_bytes) for count, row_bytes in sizes)

    def lay_out(self, row_counts: Sequence[int], claim: Claim) -> tuple[list[Rows], list[Block]]:
        """Empty rows for the batch that was last planned, and where the back end is to write their values."""
        memory, start = claim(self.size_bytes(row_counts)), 0
        rows, blocks, self._copies = [], [], []
        for output, (schema, count) in enumerate(zip(self._schemas, row_counts, strict=True)):
            header = memory[start : start + count * ROW_BYTES]
            start += _aligned(len(header))
            values = np.ndarray((count, len(schema.columns)), schema.dtype, memory, start)
            blocks.append((address_of(memory) + start, values.nbytes))
            start += _aligned(values.nbytes)
            rows.append(Rows(schema, self._instruments, np.ndarray(count, ROW, header), values))
            self._copies.append((header, self._sequencer.headers(output, count)))
        return rows, blocks

    def copy_headers(self) -> None:
        """Unless that has been done."""
        while self._copies:
            target, source = self._copies.pop()
            target[:] = source

    def copy_headers_beside(self, work: Callable[[], None]) -> None:
        """On another thread, if they are many. The work must leave them alone."""
        if self._crew and sum(len(source) for _, source in self._copies) >= BESIDE_BYTES_MIN:
            copies, self._copies = self._copies, []
            self._orders[:] = [
                (address_of(target), address_of(source), len(source)) for target, source in copies
            ]
            self._crew.run(self._stages, len(copies), work)
        else:
            self.copy_headers()
            work()

    def close(self) -> None:
        self._crew = None


def _aligned(size_bytes: int) -> int:
    return (size_bytes + ALIGNMENT_BYTES - 1) & -ALIGNMENT_BYTES


@kernel
def _copy_each(orders_address: int, count: int) -> int:
    orders = longs_at(orders_address)
    for at in range(0, 3 * count, 3):
        copy(orders[at], orders[at + 1], orders[at + 2])
    return FINISHED

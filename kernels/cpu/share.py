"""One thread's part in a batch: the books and features of a range of instruments."""

import numpy as np
from numpy.typing import NDArray

from warptape.kernels.backend import Backend, StepArrays
from warptape.kernels.cpu.books import BOOKS, run_books
from warptape.kernels.cpu.interpreter import run_table
from warptape.kernels.cpu.table import Buffers, InstructionTable
from warptape.kernels.features.program import nodes_of
from warptape.kernels.native.addresses import Fields, address_of
from warptape.kernels.native.jit import kernel
from warptape.kernels.native.stages import Stage, in_turn, stage_of
from warptape.kernels.primitives.book import QUOTE_BOOK_WORDS


class Share:
    """It has registers of its own, and writes to the rows and ports that all shares have in common."""

    def __init__(self, backend: Backend, buffers: Buffers, edges: NDArray[np.int64]) -> None:
        """`edges` begins with its first slot, and the one after its last."""
        program = backend.program
        self._steps_in_chunk = steps_in_chunk = np.zeros(len(backend.book_addresses), np.uint8)
        self._tables = [InstructionTable(program, phase, buffers) for phase in program.phases]
        for table in self._tables:
            table.fields.update(
                edges=address_of(edges),
                state_bytes=program.initial_state.nbytes,
                steps_in_chunk=address_of(steps_in_chunk),
            )
        self.point_at_state(backend.state_address)
        self._no_book = np.zeros(QUOTE_BOOK_WORDS)
        self._queries = np.ascontiguousarray(program.book_queries)
        self._book_fields = Fields(
            BOOKS,
            edges=address_of(edges),
            book_addresses=address_of(backend.book_addresses),
            no_book=address_of(self._no_book),
            queries=address_of(self._queries),
            query_count=len(self._queries),
            ports=address_of(buffers.ports),
            port_count=program.port_count,
            faults=address_of(backend.book_faults),
        )
        self.books = stage_of(run_books, self._book_fields.address)
        self.phases = [stage_of(run_table, table.fields.address) for table in self._tables]
        self._wholes: dict[bool, Stage] = {}
        self.operations_per_step = sum(node.lanes for node in nodes_of(program.phases))

    def whole(self, has_books: bool) -> Stage:
        """All of a batch that needs no host operation."""
        if has_books not in self._wholes:
            self._wholes[has_books] = in_turn([self.books] * has_books + self.phases)
        return self._wholes[has_books]

    def point_at_steps(self, side: StepArrays) -> None:
        for fields in (self._book_fields, *(table.fields for table in self._tables)):
            fields.update(steps=address_of(side.steps), step_slots=address_of(side.step_slots))

    def point_at_state(self, address: int) -> None:
        for table in self._tables:
            table.fields["state"] = address


@kernel
def deal(slots: NDArray[np.int32], instrument_count: int, edges: NDArray[np.int64]) -> int:
    """Cut the instruments into ranges with about as many steps each, and return how many ranges there are.

    Ranges change little from batch to batch, so an instrument's state stays in one core's cache.
    """
    counts = np.zeros(instrument_count, np.int32)
    for slot in slots:
        counts[slot] += 1
    shares, dealt, in_share = 0, 0, 0
    for slot in range(len(counts)):
        shares_left = len(edges) - 1 - shares
        is_full = (2 * in_share + counts[slot]) * shares_left > 2 * (len(slots) - dealt)
        if is_full and in_share and counts[slot] and shares_left > 1:
            shares, dealt, in_share = shares + 1, dealt + in_share, 0
            edges[shares] = slot
        in_share += counts[slot]
    edges[shares + 1] = len(counts)
    return shares + 1

"""Runs books and instruction tables on one core."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
from numpy.typing import NDArray

from warptape.kernels.backend import Backend, Block, HostOpStages, RunHostOps
from warptape.kernels.cpu.books import BOOKS, run_books
from warptape.kernels.cpu.interpreter import run_table
from warptape.kernels.cpu.table import Buffers, InstructionTable
from warptape.kernels.features.program import Program
from warptape.kernels.native.addresses import Fields, address_of
from warptape.kernels.native.stages import Stage, stage_of
from warptape.kernels.primitives.book import QUOTE_BOOK_WORDS


class CpuBackend(Backend):
    def __init__(self, program: Program, steps_max: int, instruments_max: int, book_levels_max: int) -> None:
        super().__init__(program, steps_max, instruments_max, book_levels_max)
        ports = self._stage(8 * steps_max * program.port_count).view(np.float64)
        self._ports = ports.reshape(steps_max, program.port_count)
        self._result_addresses = np.zeros(len(program.outputs), np.int64)
        self._pool_address = np.array([self.pool.address])
        self._overflowed_steps = np.zeros(1 + steps_max, np.int32)
        self.overflow_address = address_of(self._overflowed_steps)
        buffers = Buffers(
            self._ports,
            self.row_indexes,
            self._result_addresses,
            self._pool_address,
            self._overflowed_steps,
            self.skips,
        )
        self._tables = [(phase, InstructionTable(program, phase, buffers)) for phase in program.phases]
        self._steps_in_chunk = np.zeros(instruments_max, np.uint8)
        for _, table in self._tables:
            table.fields.update(
                steps=address_of(self.steps),
                state_bytes=program.initial_state.nbytes,
                steps_in_chunk=address_of(self._steps_in_chunk),
            )
        self._point_at_state()
        self._no_book = np.zeros(QUOTE_BOOK_WORDS)
        self._queries = np.ascontiguousarray(program.book_queries)
        self._book_fields = Fields(
            BOOKS,
            steps=address_of(self.steps),
            book_addresses=address_of(self.book_addresses),
            no_book=address_of(self._no_book),
            queries=address_of(self._queries),
            query_count=len(self._queries),
            ports=address_of(ports),
            port_count=program.port_count,
            faults=address_of(self.book_faults),
        )

    def stages(self, host_ops: HostOpStages) -> list[Stage] | None:
        books = stage_of(run_books, self._book_fields.address)  # loads now, and not at the first book
        stages = [books] if self.books or len(self._queries) else []
        for phase, table in self._tables:
            if (following := host_ops(phase, self._ports)) is None:
                return None
            stages += [stage_of(run_table, table.fields.address), *following]
        return stages

    def aim_stages(self, results: Sequence[Block], row_counts_address: int = 0) -> None:
        for index, (address, _) in enumerate(results):
            self._result_addresses[index] = address

    def host_ports(self, step_count: int) -> AbstractContextManager[NDArray[np.float64]]:
        return nullcontext(self._ports[:step_count])

    def run(
        self,
        count: int,
        results: Sequence[Block],
        host_op: RunHostOps | None,
        meanwhile: Callable[[], None] | None = None,
        keeps_steps: bool = False,
    ) -> None:
        self.make_room(count)
        if self.books or len(self._queries) or not count:
            run_books(self._book_fields.address, count)
        self.aim_stages(results)
        for phase, table in self._tables:
            run_table(table.fields.address, count)
            if host_op and phase.host_ops:
                host_op(phase, count)

    def warm_up(self) -> None:
        self.run(0, [], None)

    def take_overflows(self) -> NDArray[np.bool_] | None:
        if not self._overflowed_steps[0]:
            return None
        rows = self.row_indexes[:, np.flatnonzero(self._overflowed_steps[1:])]
        outputs, places = np.nonzero(rows >= 0)
        found = np.zeros(self.row_indexes.shape, bool)
        found[outputs, rows[outputs, places]] = True
        self._overflowed_steps[:] = 0
        return found

    def _point_at_state(self) -> None:
        self._pool_address[0] = self.pool.address
        for _, table in self._tables:
            table.fields["state"] = self.state_address

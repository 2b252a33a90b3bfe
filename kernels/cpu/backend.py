"""Runs books and instruction tables on one core."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warptape.kernels.addresses import address_of, floats_at, step_at
from warptape.kernels.backend import Backend, Block, RunExchanges, plain_memory
from warptape.kernels.cpu.interpreter import run_table
from warptape.kernels.cpu.table import Buffers, Table
from warptape.kernels.features.program import Program
from warptape.kernels.jit import kernel
from warptape.kernels.primitives.book import QUOTE_BOOK_WORDS, answer_queries, apply_level
from warptape.kernels.primitives.portable import at
from warptape.kernels.records import OF_LEVEL


class CpuBackend(Backend):
    def __init__(self, program: Program, steps_max: int, instruments_max: int, book_levels_max: int) -> None:
        super().__init__(program, steps_max, instruments_max, book_levels_max)
        ports = self._stage(8 * steps_max * program.port_count).view(np.float64)
        self._ports = ports.reshape(steps_max, program.port_count)
        self._result_addresses = np.zeros(len(program.outputs), np.int64)
        self._pool_address = np.array([self.pool.address])
        self._overflowed_steps = np.zeros(1 + steps_max, np.int32)
        buffers = Buffers(
            self._ports, self.row_indexes, self._result_addresses, self._pool_address, self._overflowed_steps
        )
        self._tables = [(phase, Table(program, phase, buffers)) for phase in program.phases]
        self._steps_address = address_of(self.steps)
        self._steps_in_chunk = np.zeros(instruments_max, np.uint8)
        self._scratch = np.zeros(QUOTE_BOOK_WORDS)

    def run(
        self,
        count: int,
        results: Sequence[Block],
        exchange: RunExchanges | None,
        meanwhile: Callable[[], None] | None = None,
        keeps_steps: bool = False,
    ) -> None:
        self._make_room(count)
        steps, queries = self._steps_address, self.program.book_queries
        if self.books or len(queries) or not count:
            _run_books(
                steps, count, self.book_addresses, self._scratch, queries, self._ports, self.book_faults
            )
        for index, (address, _) in enumerate(results):
            self._result_addresses[index] = address
        state = self.state_address, self.program.initial_state.nbytes
        for phase, table in self._tables:
            run_table(steps, count, *state, self._steps_in_chunk, *table.arguments)
            if exchange and phase.exchanges:
                exchange(phase, self._ports[:count])
        if self._overflowed_steps[0]:
            self._report_overflows()

    def warm_up(self) -> None:
        self.run(0, [], None)

    def _report_overflows(self) -> None:
        rows = self.row_indexes[:, np.flatnonzero(self._overflowed_steps[1:])]
        outputs, places = np.nonzero(rows >= 0)
        self._overflows[1:].reshape(self.row_indexes.shape)[outputs, rows[outputs, places]] = 1
        self._overflows[0] = len(outputs) > 0
        self._overflowed_steps[:] = 0

    def _point_at_state(self) -> None:
        self._pool_address[0] = self.pool.address

    def _reserve(self, length: int, dtype: type = np.float64, is_dense: bool = False) -> Any:
        return plain_memory(8 * length, is_dense).view(dtype)

    def _store(self, target: Any, values: Any) -> None:
        target[...] = values

    def _fetch(self, source: Any) -> NDArray[np.float64]:
        return np.array(source)

    def _address(self, array: Any) -> int:
        return address_of(array)

    def _spare_bytes(self) -> int:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * 3 // 4


@kernel
def _run_books(
    steps: int,
    count: int,
    book_addresses: NDArray[np.int64],
    scratch: NDArray[np.float64],
    queries: NDArray[np.float64],
    ports: NDArray[np.float64],
    faults: NDArray[np.uint8],
) -> None:
    no_book = floats_at(scratch.ctypes.data)
    for index in range(count):
        step = step_at(steps, index)
        book = floats_at(book_addresses[step.instrument] or np.int64(scratch.ctypes.data))
        if step.marks & OF_LEVEL:
            faults[index] = apply_level(book, step)
        if len(queries):
            own_ports = at(floats_at(ports.ctypes.data), index * ports.shape[1])
            answer_queries(book, no_book, step, floats_at(queries.ctypes.data), len(queries), own_ports)

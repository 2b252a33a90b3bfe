"""Runs books and instruction tables on one core."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warptape.kernels.addresses import address_of, floats_at, step_at
from warptape.kernels.backend import Backend, RunExchanges, plain_memory
from warptape.kernels.cpu.machine import INSTRUCTION, call_loop, instruction_at, member_at
from warptape.kernels.cpu.table import Buffers, Table
from warptape.kernels.features.program import HISTORY_SLACK, Program
from warptape.kernels.features.triggers import BOOK_LEVEL, BOOK_MESSAGE
from warptape.kernels.jit import kernel
from warptape.kernels.primitives.book import QUOTE_BOOK_WORDS, answer_queries, apply_level
from warptape.kernels.primitives.portable import at
from warptape.kernels.records import STEP, Records

STEP_BYTES, INSTRUCTION_BYTES = STEP.itemsize, INSTRUCTION.itemsize


class CpuBackend(Backend):
    def __init__(self, program: Program, steps_max: int, instruments_max: int, book_levels_max: int) -> None:
        super().__init__(program, steps_max, instruments_max, book_levels_max)
        self._ports = np.zeros((steps_max, program.port_count))
        self._result_addresses = np.zeros(len(program.outputs), np.int64)
        buffers = Buffers(self._ports, self.row_indexes, self._result_addresses)
        self._tables = [Table(program, phase, buffers) for phase in program.phases]
        self._steps_in_chunk = np.zeros(instruments_max, np.uint8)
        self._scratch = np.zeros(QUOTE_BOOK_WORDS)

    def allocate(self, size_bytes: int) -> NDArray[np.uint8]:
        return plain_memory(size_bytes)

    def run(self, count: int, results: Sequence[NDArray[Any]], exchange: RunExchanges | None) -> None:
        steps, queries = self.steps[:count], self.program.book_queries
        if self.books or len(queries) or not count:
            _run_books(steps, self.book_addresses, self._scratch, queries, self._ports, self.book_faults)
        for index, values in enumerate(results):
            self._result_addresses[index] = address_of(values)
        for phase, table in zip(self.program.phases, self._tables, strict=True):
            _run_table(
                steps,
                self.state,
                table.instructions.view(np.uint8),
                table.domains,
                table.members.view(np.uint8),
                table.member_counts,
                table.chunk_steps,
                table.history_triggers,
                self._steps_in_chunk,
            )
            if exchange and phase.exchanges:
                exchange(phase, self._ports[:count])

    def warm_up(self) -> None:
        self.run(0, [], None)

    def _reserve(self, length: int, dtype: type = np.float64) -> Any:
        return self.allocate(8 * length).view(dtype)

    def _store(self, target: Any, values: Any) -> None:
        target[...] = values

    def _fetch(self, source: Any) -> NDArray[np.float64]:
        return np.array(source)

    def _address(self, array: Any) -> int:
        return int(array.ctypes.data)

    def _spare_bytes(self) -> int:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * 3 // 4


@kernel
def _run_books(
    steps: Records,
    book_addresses: NDArray[np.int64],
    scratch: NDArray[np.float64],
    queries: NDArray[np.float64],
    ports: NDArray[np.float64],
    faults: NDArray[np.uint8],
) -> None:
    no_book = floats_at(scratch.ctypes.data)
    for index in range(len(steps)):
        step = step_at(steps.ctypes.data, index)
        book = floats_at(book_addresses[step.instrument] or np.int64(scratch.ctypes.data))
        if step.moves & (BOOK_LEVEL | BOOK_MESSAGE):
            faults[index] = apply_level(book, step)
        if len(queries):
            own_ports = at(floats_at(ports.ctypes.data), index * ports.shape[1])
            answer_queries(book, no_book, step, floats_at(queries.ctypes.data), len(queries), own_ports)


@kernel
def _run_table(
    steps: Records,
    state: NDArray[np.float64],
    instructions: NDArray[np.uint8],
    domains: NDArray[np.int64],
    members: NDArray[np.uint8],
    member_counts: NDArray[np.int64],
    chunk_steps: int,
    history_triggers: int,
    steps_in_chunk: NDArray[np.uint8],
) -> None:
    first_step, first_state = np.int64(steps.ctypes.data), np.int64(state.ctypes.data)
    start = 0
    while start < len(steps):
        # A history is written for the whole chunk before it is read, so its slack bounds the chunk.
        stop = start
        while stop < min(start + chunk_steps, len(steps)):
            step = step_at(first_step, stop)
            if steps_in_chunk[np.uint32(step.instrument)] == HISTORY_SLACK:
                break
            steps_in_chunk[np.uint32(step.instrument)] += step.moves & history_triggers != 0
            stop += 1
        for index in range(start, stop):
            steps_in_chunk[np.uint32(step_at(first_step, index).instrument)] = 0

        for domain in range(len(domains)):
            listed, mask, count = members.ctypes.data + domain * members.strides[0], domains[domain], 0
            for index in range(start, stop):
                step, member = step_at(first_step, index), member_at(np.int64(listed), count)
                member.step = first_step + index * STEP_BYTES
                member.state = first_state + step.instrument * state.strides[0]
                member.index, member.moves = index, step.moves
                count += step.moves & mask != 0
            member_counts[domain] = count

        for offset in range(0, len(instructions), INSTRUCTION_BYTES):
            address = np.int64(instructions.ctypes.data) + offset
            instruction = instruction_at(address, 0)
            if member_counts[instruction.domain]:
                call_loop(instruction.loop, address, member_counts[instruction.domain])
        start = stop

"""Runs books and instruction tables on the CPU. A large batch is dealt out among threads, by instrument."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import numpy as np
from numpy.typing import NDArray

from warptape.kernels.backend import THREADS_MAX, Backend, Block, HostOpStages, RunHostOps
from warptape.kernels.cpu.share import Share, deal
from warptape.kernels.cpu.table import Buffers
from warptape.kernels.crew import Crew
from warptape.kernels.features.program import Program
from warptape.kernels.native.addresses import address_of
from warptape.kernels.native.stages import Stage

SHARE_OPERATIONS_MIN = 200_000
"""About 0.2 ms of work. A thread takes a quarter of that to wake."""
SHARE_STEPS_MIN = 256
_BOOK_OPERATIONS = 50


class CpuBackend(Backend):
    def __init__(self, program: Program, steps_max: int, instruments_max: int, book_levels_max: int) -> None:
        super().__init__(program, steps_max, instruments_max, book_levels_max)
        ports = self._stage(8 * steps_max * program.port_count).view(np.float64)
        self._ports = ports.reshape(steps_max, program.port_count)
        self._result_addresses = np.zeros(len(program.outputs), np.int64)
        self._pool_address = np.array([self.pool.address])
        self._overflowed_steps = np.zeros(1 + steps_max, np.int32)
        self.overflow_address = address_of(self._overflowed_steps)
        self._buffers = Buffers(
            self._ports,
            np.array([address_of(own) for own in self.row_indexes], np.int64),
            self._result_addresses,
            self._pool_address,
            self._overflowed_steps,
            self.skips,
        )
        self._edges = np.zeros(THREADS_MAX + 1, np.int64)
        self._edges[1] = instruments_max
        self._shares: list[Share] = []
        self._side = 0  # of the last run
        (self._alone,) = self._first_shares(1)
        self._crew: Crew | None = None

    @property
    def _has_books(self) -> bool:
        return bool(self.books or len(self.program.book_queries))

    def stages(self, host_ops: HostOpStages) -> list[Stage] | None:
        stages = [self._alone.books] if self._has_books else []
        for phase, own in zip(self.program.phases, self._alone.phases, strict=True):
            if (following := host_ops(phase, self._ports)) is None:
                return None
            stages += [own, *following]
        return stages

    def aim_stages(self, results: Sequence[Block], row_counts_address: int = 0) -> None:
        self._aim(results, 0)

    def _aim(self, results: Sequence[Block], side: int) -> None:
        if side != self._side:
            self._side, arrays = side, self.sides[side]
            self._buffers.row_index_addresses[:] = [address_of(own) for own in arrays.row_indexes]
            for share in self._shares:
                share.point_at_steps(arrays)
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
        side: int = 0,
    ) -> None:
        self.make_room(count)
        self._aim(results, side)
        shares = self._deal(count)
        try:
            if self._crew and len(shares) > 1 and meanwhile and keeps_steps and not host_op:
                self._crew.run([share.whole(self._has_books) for share in shares], count, meanwhile)
                return
            if self._has_books or not count:
                self._run_all([share.books for share in shares], count)
            for number, phase in enumerate(self.program.phases):
                self._run_all([share.phases[number] for share in shares], count)
                if host_op and phase.host_ops:
                    host_op(phase, count)
        finally:
            self._edges[1] = self._instruments_max  # the compiled turn runs the first share alone

    def _deal(self, count: int) -> list[Share]:
        operations = count * (self._alone.operations_per_step + _BOOK_OPERATIONS * self._has_books)
        wanted = min(self.threads, operations // SHARE_OPERATIONS_MIN, count // SHARE_STEPS_MIN)
        if not self._crew or wanted < 2:
            return self._first_shares(1)
        slots = self.sides[self._side].step_slots[:count]
        return self._first_shares(deal(slots, self.instrument_count, self._edges[: wanted + 1]))

    def _first_shares(self, count: int) -> list[Share]:
        while len(self._shares) < count:
            self._shares.append(Share(self, self._buffers, self._edges[len(self._shares) :]))
            self._shares[-1].point_at_steps(self.sides[self._side])
        return self._shares[:count]

    def _run_all(self, stages: list[Stage], count: int) -> None:
        if len(stages) > 1 and self._crew:
            self._crew.run(stages[1:], count, partial(stages[0].run, count))
        else:
            stages[0].run(count)

    def warm_up(self) -> None:
        if self.threads > 1:
            self._crew = Crew(self.threads)
            deal(self.step_slots[:0], 0, self._edges[:2].copy())
            self._alone.whole(False)
        self.run(0, [], None)

    def close(self) -> None:
        self._crew = None

    def take_overflows(self) -> NDArray[np.bool_] | None:
        if not self._overflowed_steps[0]:
            return None
        rows = self.sides[self._side].row_indexes[:, np.flatnonzero(self._overflowed_steps[1:])]
        outputs, places = np.nonzero(rows >= 0)
        found = np.zeros(self.row_indexes.shape, bool)
        found[outputs, rows[outputs, places]] = True
        self._overflowed_steps[:] = 0
        return found

    def _point_at_state(self) -> None:
        self._pool_address[0] = self.pool.address
        for share in self._shares:
            share.point_at_state(self.state_address)

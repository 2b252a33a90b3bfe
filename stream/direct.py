"""An engine's ordinary batch as one compiled call: sequencing, books, features and flags."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warptape.kernels.addresses import Fields, address_of, call, integers, longs_at, record_of, step_at
from warptape.kernels.cpu.backend import CpuBackend
from warptape.kernels.jit import entry_of, subroutine
from warptape.stream.rows import Rows
from warptape.stream.sequencer.layout import desk_at
from warptape.stream.sequencer.planning import plan_batch
from warptape.stream.sequencer.sequencer import Sequencer

DIRECT = integers("plan", "desk", "stages", "stage_count", "exchange_triggers", "pool_steps_left")
direct_at = record_of(DIRECT)


class Direct(Fields):
    """Between `begin` and `end`, `compute` stands in for `Engine.process`, which must not be called."""

    def __init__(
        self,
        backend: CpuBackend,
        sequencer: Sequencer,
        room: Sequence[Rows],
        exchange_triggers: int,
        finish: Callable[[list[Rows], int, bool], tuple[Rows, ...]],
    ) -> None:
        """`room` has each output's headers and values, at their longest."""
        super().__init__(DIRECT)
        self._backend, self._sequencer, self._room, self._finish = backend, sequencer, room, finish
        self._results = [(address_of(rows.values), rows.values.nbytes) for rows in room]
        self._stages: NDArray[np.int64] = np.zeros((0, 2), np.int64)
        self._stages_are_for: tuple[bool, bool] | None = None
        self.update(plan=entry_of(plan_batch), desk=sequencer.address, exchange_triggers=exchange_triggers)

    def begin(self) -> None:
        has_books = bool(self._backend.books)
        if (needs := (has_books, bool(self._sequencer["unfilled_count"]))) != self._stages_are_for:
            stages = self._backend.stages() + self._sequencer.flagging_stages(has_books)
            self._stages = np.array([(entry_of(kernel), record) for kernel, record in stages], np.int64)
            self._stages_are_for = needs
            self.update(stages=address_of(self._stages), stage_count=len(stages))
        self._backend.aim_at(self._results)
        self["pool_steps_left"] = self._backend.pool.steps_left

    def rows(self) -> tuple[Rows, ...]:
        """Of the batch that was last computed. They last until the next."""
        rows = [
            Rows(room.schema, room.instruments, room.header[:count], room.values[:count])
            for room, count in zip(self._room, self._sequencer.row_counts, strict=True)
        ]
        return self._finish(rows, self._sequencer.closed_ts(), False)

    def end(self) -> None:
        self._backend.pool.steps_left = self["pool_steps_left"]


@subroutine
def compute(direct_address: int, events: int, count: int) -> bool:
    """False if the batch needs Python, and so has only been planned."""
    direct = direct_at(direct_address, 0)
    call(direct.plan, (direct.desk, events, count))
    desk = desk_at(direct.desk, 0)
    is_whole = desk.record_count == count and not desk.last_kind
    needs_memory = desk.new_book_count > 0 or desk.step_count > direct.pool_steps_left
    if not is_whole or needs_memory or _has_step(desk, direct.exchange_triggers):
        return False
    direct.pool_steps_left -= desk.step_count
    stages = longs_at(direct.stages)
    for stage in range(direct.stage_count):
        call(stages[2 * stage], (stages[2 * stage + 1], desk.step_count))
    return True


@subroutine
def _has_step(desk: Any, triggers: int) -> bool:
    found = 0
    for index in range(desk.step_count if triggers else 0):
        found |= step_at(desk.steps, index).moves & triggers
    return found != 0

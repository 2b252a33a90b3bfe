"""The program of a bar's condition. It runs on the host, as the sequencer needs its answer at each trade."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warptape.kernels import triggers
from warptape.kernels.cpu.backend import CpuBackend
from warptape.kernels.features.expression import walk
from warptape.kernels.features.program import Program
from warptape.kernels.native.addresses import address_of
from warptape.kernels.native.stages import table_of
from warptape.stream.sequencer.clocks.hooks import OF_BOOKS

_POOL_STEPS = 4096
"""Its windows of a duration are given room for this many steps at a time."""


class Condition:
    def __init__(self, program: Program, clock: Any, instruments_max: int, book_levels_max: int) -> None:
        """`clock` is the CLOCK record through which kernels call it."""
        self._clock = clock
        self.backend = CpuBackend(program, 1, instruments_max, book_levels_max)
        self._fingerprint = np.frombuffer(program.fingerprint.encode(), np.uint8)
        self._result = np.zeros(1)
        self.backend.aim_stages([(address_of(self._result), self._result.nbytes)])
        self.backend.row_indexes[:] = 0
        (condition,) = program.outputs[0].features.values()
        read = triggers.ANY_TRADE
        for x in walk([condition]):
            read |= x.moves
        clock["triggers"] = read & (triggers.EVERY_STEP & ~triggers.ANY_BAR | triggers.BUILT_BAR)
        clock["trade_triggers"] = condition.moves & triggers.ANY_TRADE or triggers.VOLUME_TRADE
        clock["step"], clock["result"] = address_of(self.backend.steps), address_of(self._result)
        if read & triggers.BOOK_MESSAGE:
            clock["books"] = address_of(self.backend.book_addresses)
        self._point_at_stages()

    def prepare_for(self, event: Any) -> None:
        """Give it the memory that the event may need."""
        backend, slot = self.backend, int(event["instrument"])
        if self._clock["books"] and event["kind"] in OF_BOOKS and slot not in backend.books:
            backend.open_book(slot)
            self._point_at_stages()
        backend.make_room(_POOL_STEPS)
        self._clock["pool_steps_left"] = _POOL_STEPS if backend.program.pool_words_per_step else sys.maxsize

    def admit(self, instrument_count: int) -> None:
        self.backend.admit(instrument_count)

    def snapshot(self) -> dict[str, NDArray[Any]]:
        return self.backend.snapshot() | {"fingerprint": self._fingerprint}

    def restore(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        """It begins anew if another release laid its state out otherwise."""
        if self.backend.instrument_count:
            self.backend.reset(0, self.backend.instrument_count)
        if np.array_equal(arrays["fingerprint"], self._fingerprint):
            self.backend.restore(arrays)
        self._point_at_stages()
        self._clock["pool_steps_left"] = 0

    def _point_at_stages(self) -> None:
        self._stages = table_of(self.backend.stages(lambda _phase, _ports: []) or [])
        self._clock["stages"], self._clock["stage_count"] = address_of(self._stages), len(self._stages)

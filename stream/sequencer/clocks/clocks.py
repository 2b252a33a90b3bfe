"""Owns the other clocks' memory."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warptape.kernels.features import calendar
from warptape.kernels.features.compiler import compile_condition
from warptape.kernels.features.program import Program
from warptape.kernels.features.spec import FeatureSet
from warptape.kernels.native.addresses import Fields, address_of
from warptape.kernels.native.jit import entry_of
from warptape.kernels.records import CLOSE
from warptape.kernels.triggers import VOLUME_TRADE
from warptape.stream.checkpoint import join_parts, part_of
from warptape.stream.rejects import Rejects
from warptape.stream.sequencer.clocks import hooks, layout
from warptape.stream.sequencer.clocks.conditions import Condition
from warptape.stream.sequencer.layout import NEVER
from warptape.stream.sequencer.sequencer import Sequencer


class Clocks:
    """It does nothing for a program whose bars are all plain ones of time."""

    def __init__(
        self, features: FeatureSet, program: Program, sequencer: Sequencer, instruments_max: int
    ) -> None:
        self._clocks = np.zeros(len(program.bar_lengths), layout.CLOCK)
        self._clocks["fill_end_ts"] = NEVER
        self._state = Fields(layout.CLOCKS, sequencer=sequencer.address, clocks=address_of(self._clocks))
        self._series: dict[int, NDArray[Any]] = {}
        self._conditions: dict[int, Condition] = {}
        self._count = 0
        for index, (length, clock) in enumerate(zip(program.bar_lengths, self._clocks, strict=True)):
            if not (length.rule or length.is_filled):
                continue
            self._series[index] = np.zeros(instruments_max, layout.SERIES)
            clock["series"], clock["is_filled"] = address_of(self._series[index]), length.is_filled
            if rule := length.rule:
                clock["closes_by"], clock["amount"] = rule.closes_by, rule.amount
                clock["trade_triggers"] = VOLUME_TRADE
            if rule and rule.condition:
                own = compile_condition(features, rule.condition)
                self._conditions[index] = Condition(own, clock, instruments_max, features.book_levels_max)
            if length.is_filled:
                opens_s, closes_s = (table.since_1970 for table in calendar.regular_hours(features.calendar))
                self._state.update(opens_s=address_of(opens_s), closes_s=address_of(closes_s))
                self._state["day_count"] = len(opens_s)
                hooks.resume_filling(self._state.address, index)  # compile now
        if self._series:
            sequencer.call_around_events(
                self._state.address, entry_of(hooks.before_event), entry_of(hooks.after_event)
            )

    def admit(self, names: Sequence[tuple[str, str | None]]) -> None:
        """Takes every instrument's symbol and venue."""
        for series in self._series.values():
            series["is_forex"][self._count : len(names)] = ["/" in name[0] for name in names[self._count :]]
        self._count = len(names)
        for condition in self._conditions.values():
            condition.admit(len(names))

    def prepare_for(self, event: Any) -> None:
        for condition in self._conditions.values():
            condition.prepare_for(event)

    def count_overflows(self, rejects: Rejects) -> None:
        for condition in self._conditions.values():
            if condition.backend.take_overflows() is not None:
                cause = (
                    "a window in the condition of `bar` needs more than limits.window_memory, so it is null"
                )
                rejects.add("window_overflow", 1, cause)

    def forget(self, slot: int) -> None:
        """Its earlier prices are on another scale."""
        for index, series in self._series.items():
            if self._clocks["is_filled"][index]:
                series["values"][slot, CLOSE] = np.nan
            else:
                series[slot] = 0
        for condition in self._conditions.values():
            condition.backend.reset(slot, slot + 1)

    def snapshot(self) -> dict[str, NDArray[Any]]:
        arrays = {f"{index}/series": series[: self._count].copy() for index, series in self._series.items()}
        return arrays | join_parts(
            {f"{at}/condition": each.snapshot() for at, each in self._conditions.items()}
        )

    def restore(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        """After the sequencer."""
        self._clocks["fill_end_ts"] = NEVER
        for index, series in self._series.items():
            saved = arrays[f"{index}/series"][: self._count]
            is_forex = series["is_forex"].copy()
            series[: self._count] = 0
            series[: len(saved)] = saved
            series["is_forex"] = is_forex
            if self._clocks["is_filled"][index]:
                hooks.resume_filling(self._state.address, index)
        for index, condition in self._conditions.items():
            condition.restore(part_of(arrays, f"{index}/condition"))

"""The work between a program's phases: scoring models, and reading other symbols."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import starmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warptape.kernels.array_types import Floats, Ints, Ints32
from warptape.kernels.backend import Backend
from warptape.kernels.features.ports import (
    CrossSection,
    GroupNumber,
    LatestOfSymbol,
    ModelScores,
    OtherSymbol,
)
from warptape.kernels.features.program import HostOp, Phase
from warptape.kernels.features.spec import FeatureSet
from warptape.kernels.models.scoring import DevicePorts
from warptape.kernels.native.stages import Stage
from warptape.kernels.primitives.arithmetic import TIE_TOLERANCE
from warptape.kernels.records import SECOND_NS
from warptape.kernels.triggers import ANY_TICK
from warptape.stream.instruments import Instruments, names_for
from warptape.stream.latest_values import LatestValues, latest_of_symbols
from warptape.stream.models import Model

log = logging.getLogger(__name__)

ABSENT_AFTER_NS = 60 * SECOND_NS
"""A symbol whose ticks are read is reported if it has had no event by then."""
_GLANCE_STEPS = 256
"""One of a batch's first steps is usually due, which spares reading all the others twice."""

Operation = Callable[[Ints32, Ints32, Floats], Floats]
"""From each step's slot, boundary and row of inputs to its row of results."""
Amendment = Callable[[Ints, Floats], Floats]
"""From the indexes of an operation's steps, and its results, to those that the features get."""


class HostOps:
    def __init__(
        self,
        features: FeatureSet,
        backend: Backend,
        models: Mapping[tuple[str, str], Model],
        instruments: Instruments,
        boundaries: Ints32,
    ) -> None:
        self._backend = backend
        self._step_triggers = backend.steps["trigger"]
        self._slots = backend.steps["instrument"]
        self._boundaries = boundaries
        self._operations: dict[HostOp, Operation] = {}
        self.others: dict[HostOp, OtherSymbolValue] = {}
        self.amendments: dict[HostOp, Amendment] = {}
        self.triggers = self.bar_triggers = 0
        for host_op in (host_op for phase in backend.program.phases for host_op in phase.host_ops):
            self.triggers |= host_op.triggers
            self.bar_triggers |= 0 if host_op.triggers & ANY_TICK else host_op.triggers
            match host_op.operation:
                case ModelScores(output, name):
                    self._operations[host_op] = models[output, name]
                case CrossSection(statistic):
                    has_groups = len(host_op.input_ports) > len(host_op.result_ports)
                    function = _within_groups if has_groups else _cross_section
                    self._operations[host_op] = partial(function, statistic)
                case OtherSymbol(name):
                    value = OtherSymbolValue(name, instruments, len(host_op.input_ports))
                    self._operations[host_op] = self.others[host_op] = value
                case GroupNumber(groups):
                    self._operations[host_op] = GroupNumbers(groups, instruments)
        self._latest = {
            id(phase): LatestValues(own, features, instruments, backend)
            for phase, own in latest_of_symbols(backend.program.phases)
        }
        self._absent_from_ts: int | None = 0 if self._latest else None

    def are_due(self, step_count: int) -> bool:
        counts = (_GLANCE_STEPS, step_count) if step_count > _GLANCE_STEPS else (step_count,)
        return bool(self.triggers) and any(self._are_among(self.triggers, count).any() for count in counts)

    def _are_among(self, triggers: int, step_count: int) -> Ints:
        return np.int64(triggers) >> self._step_triggers[:step_count] & 1

    def run(self, phase: Phase, step_count: int) -> None:
        """Fill the result ports of the phase's host operations."""
        backend = self._backend
        on_host = []
        latest = self._latest.get(id(phase))
        for host_op in self._one_by_one(phase):
            operation = self._operations[host_op]
            if not len(due := np.flatnonzero(self._are_among(host_op.triggers, step_count))):
                continue
            if isinstance(operation, Model) and operation.is_on_gpu and (address := backend.gpu_ports()):
                columns = host_op.input_ports + host_op.result_ports
                on_gpu = DevicePorts(address, backend.program.port_count, due, columns)
                operation.score_ports(self._slots[due], on_gpu)
            else:
                on_host.append((host_op, operation, due))
        if on_host or latest:
            with backend.host_ports(step_count) as ports:
                if latest:
                    latest.run(ports, step_count)
                for host_op, operation, due in on_host:
                    inputs = ports[due[:, None], np.array(host_op.input_ports, np.intp)]
                    results = operation(self._slots[due], self._boundaries[due], inputs)
                    if amend := self.amendments.get(host_op):
                        results = amend(due, results)
                    ports[due[:, None], host_op.result_ports] = results

    def stages(self, phase: Phase, ports: Floats) -> list[Stage] | None:
        """The same, compiled, for a batch with none of the `bar_triggers`. None if ticks need Python."""
        stages = [latest.stage(ports)] if (latest := self._latest.get(id(phase))) else []
        for host_op in (host_op for host_op in self._one_by_one(phase) if host_op.triggers & ANY_TICK):
            model = self._operations[host_op]
            if not (isinstance(model, Model) and (own := model.stages(host_op, self._backend.steps, ports))):
                return None
            stages += own
        return stages

    def warn_of_absent_symbols(self, greatest_ts: int, *, is_end: bool = False) -> None:
        """Once, as a misspelt name would show only as nulls."""
        if self._absent_from_ts is None or not greatest_ts:
            return
        self._absent_from_ts = self._absent_from_ts or greatest_ts + ABSENT_AFTER_NS
        if is_end or greatest_ts >= self._absent_from_ts:
            self._absent_from_ts = None
            if absent := {name for latest in self._latest.values() for name in latest.absent_symbols()}:
                log.warning(
                    "%.300r is null for now: no symbol of that name has been seen yet", sorted(absent)
                )

    def snapshot(self) -> dict[str, NDArray[Any]]:
        arrays = {str(index): other.carried.copy() for index, other in enumerate(self.others.values())}
        for latest in self._latest.values():
            arrays |= latest.snapshot()
        return arrays

    def restore(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        for index, other in enumerate(self.others.values()):
            other.carried = arrays[str(index)].copy()
        for latest in self._latest.values():
            latest.restore(arrays)

    def _one_by_one(self, phase: Phase) -> list[HostOp]:
        return [each for each in phase.host_ops if not isinstance(each.operation, LatestOfSymbol)]


class OtherSymbolValue:
    """One symbol's value at this boundary, or at the last one where it had a bar."""

    def __init__(self, name: str, instruments: Instruments, lanes: int) -> None:
        self._name, self._instruments = name, instruments
        self.is_named = np.zeros(0, bool)
        self.warns = True
        self.carried = np.full(lanes, np.nan)

    def __call__(self, slots: Ints32, boundaries: Ints32, inputs: Floats) -> Floats:
        if new_names := self._instruments.names[len(self.is_named) :]:
            matches = [self._name in names_for(symbol, venue) for symbol, venue in new_names]
            if self.warns and not len(self.is_named) and not any(matches):
                log.warning("[%r] is null for now: no symbol of that name has been seen yet", self._name)
            self.is_named = np.append(self.is_named, matches)
        own = np.flatnonzero(self.is_named[slots])
        values = np.vstack([self.carried, inputs[own]])
        self.carried = values[-1]
        seen_by_boundary = np.bincount(boundaries[own], minlength=boundaries.max() + 1).cumsum()
        return values.take(seen_by_boundary.take(boundaries), axis=0)


class GroupNumbers:
    def __init__(self, groups: Sequence[Sequence[str]], instruments: Instruments) -> None:
        self._by_name = {name: number for number, names in enumerate(groups, 1) for name in names}
        self._instruments = instruments
        self._by_slot = np.zeros(0)

    def __call__(self, slots: Ints32, _boundaries: Ints32, _inputs: Floats) -> Floats:
        if new_names := self._instruments.names[len(self._by_slot) :]:
            find = self._by_name.get
            numbers = [find(exact) or find(plain) or np.nan for exact, plain in starmap(names_for, new_names)]
            self._by_slot = np.append(self._by_slot, numbers)
        return self._by_slot[slots, None]


def _within_groups(statistic: str, slots: Ints32, boundaries: Ints32, inputs: Floats) -> Floats:
    """The last input numbers the groups, and is null for an instrument that is in none."""
    results = np.full((len(inputs), inputs.shape[1] - 1), np.nan)
    if len(members := np.flatnonzero(~np.isnan(inputs[:, -1]))):
        numbers, groups = np.unique(inputs[members, -1], return_inverse=True)
        _, sections = np.unique(boundaries[members] * np.int64(len(numbers)) + groups, return_inverse=True)
        results[members] = _cross_section(statistic, slots, sections.astype(np.int32), inputs[members, :-1])
    return results


def _cross_section(statistic: str, _slots: Any, boundaries: Ints32, inputs: Floats) -> Floats:
    """A statistic of the values that are not null at each boundary."""
    with np.errstate(all="ignore"):
        results = np.column_stack([_of_lane(statistic, boundaries, lane) for lane in inputs.T])
    return np.where(np.isfinite(results), results, np.nan)


def _of_lane(statistic: str, boundaries: Ints32, lane: Floats) -> Floats:
    # Sorting makes the sums independent of the order in which the instruments arrived.
    order = np.lexsort((lane, boundaries))
    order = order[~np.isnan(lane[order])]
    groups = boundaries[order]
    values = lane[order]
    group_count = boundaries.max() + 1
    counts = np.bincount(groups, minlength=group_count)
    if statistic == "count":
        return counts[boundaries].astype(np.float64)
    starts = np.cumsum(counts) - counts
    if statistic.endswith("rank"):
        tolerance = TIE_TOLERANCE if statistic == "rank" else 0.0
        is_new = np.ones(len(values), bool)
        is_new[1:] = (np.diff(groups) != 0) | (np.diff(values) > tolerance * np.abs(values[1:]))
        runs = np.cumsum(is_new) - 1
        ranks = np.full(len(lane), np.nan)
        ranks[order] = (np.flatnonzero(is_new) + (np.bincount(runs) + 1) / 2)[runs] - starts[groups]
        return ranks
    least = np.append(values, np.nan)[starts]  # measuring from a member keeps a flat universe exact
    means = least + np.bincount(groups, values - least[groups], group_count) / counts
    if statistic == "mean":
        return np.asarray(means[boundaries])
    variances = np.bincount(groups, (values - means[groups]) ** 2, group_count) / counts
    return np.asarray(np.sqrt(variances)[boundaries])

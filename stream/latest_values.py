"""Named symbols' tick features, as their latest events left them, for every instrument's steps to read.

A bar must not read what came after its end. Bars end on a grid of time, so the last value in each of its
latest cells is kept.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warptape.kernels.array_types import Floats
from warptape.kernels.backend import Backend
from warptape.kernels.features.ports import LatestOfSymbol
from warptape.kernels.features.program import HostOp, Phase
from warptape.kernels.features.spec import FeatureSet
from warptape.kernels.native.jit import lean_kernel, subroutine
from warptape.kernels.native.stages import FINISHED, Stage, stage_over
from warptape.kernels.records import LATENESS_NS, OF_BAR, SECOND_NS
from warptape.kernels.triggers import ANY_TICK, bar_close
from warptape.stream.instruments import Instruments, names_for

CELLS_AFTER_GRACE = 64
"""A vendor's bar may come later than the grace."""
CELLS_MAX = 16_384
_CELL_NS_MAX = 60 * SECOND_NS
"""Sessions start and open on whole minutes."""


def latest_of_symbols(phases: Sequence[Phase]) -> Iterator[tuple[Phase, dict[str, HostOp]]]:
    """The phases that have such host operations, and those by their names in a snapshot."""
    for number, phase in enumerate(phases):
        if own := [each for each in phase.host_ops if isinstance(each.operation, LatestOfSymbol)]:
            yield phase, {f"latest {number}.{place}": each for place, each in enumerate(own)}


class LatestValues:
    """Of one phase's host operations. Each lane of each has a ring of cells."""

    def __init__(
        self,
        host_ops: Mapping[str, HostOp],
        features: FeatureSet,
        instruments: Instruments,
        backend: Backend,
    ) -> None:
        self._instruments, self._steps = instruments, backend.steps
        lengths = enumerate(backend.program.bar_lengths)
        self._closed_by_trades = sum(bar_close(index) for index, length in lengths if length.rule)
        """Such a bar stands with its last trade in the order of events."""
        self._names: dict[str, int] = {}
        self._spans: dict[str, slice] = {}
        lanes: list[tuple[int, int, int]] = []
        for part, host_op in host_ops.items():
            assert isinstance(host_op.operation, LatestOfSymbol)
            name = self._names.setdefault(host_op.operation.name, len(self._names))
            self._spans[part] = slice(len(lanes), len(lanes) + len(host_op.input_ports))
            lanes += [(name, *ports) for ports in zip(host_op.input_ports, host_op.result_ports, strict=True)]
        self._lanes = np.array(lanes, np.int64)
        self._cell_ns = math.gcd(_CELL_NS_MAX, *(output.bar_ns for output in features.outputs))
        cells = min(features.grace_ns // self._cell_ns + CELLS_AFTER_GRACE, CELLS_MAX)
        self._newest = np.zeros(len(lanes), np.int64)
        self._times = np.zeros((cells, len(lanes)), np.int64)
        self._values = np.full((cells, len(lanes)), np.nan)
        self._latest = np.full(len(lanes), np.nan)
        self._is_named = np.zeros((instruments.limit, len(self._names)), np.uint8)
        self._is_read = np.zeros(instruments.limit, np.uint8)
        self._slot_count = 0
        self.run(np.zeros((0, 0)), 0)

    def run(self, ports: Floats, step_count: int) -> None:
        _exchange((self._parts(ports),), step_count)

    def stage(self, ports: Floats) -> Stage:
        """The same for a compiled caller, until there are new instruments."""
        return stage_over(_exchange, self._parts(ports))

    def absent_symbols(self) -> list[str]:
        self._admit()
        counts = self._is_named[: self._slot_count].sum(axis=0)
        return [name for name, index in self._names.items() if not counts[index]]

    def snapshot(self) -> dict[str, NDArray[Any]]:
        """Each lane's cells, the newest first."""
        places = self._places(len(self._times), slice(None))
        arrays = {"times": self._times[places], "values": self._values[places]}
        return {
            f"{part}/{name}": arrays[name][:, span] for part, span in self._spans.items() for name in arrays
        }

    def restore(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        """It may have been saved with another grace, and so with more or fewer cells."""
        self._newest[:], self._times[:], self._values[:] = 0, 0, np.nan
        for part, span in self._spans.items():
            times, values = (arrays[f"{part}/{name}"][: len(self._times)] for name in ("times", "values"))
            places = self._places(len(times), span)
            self._times[places], self._values[places] = times, values
        self._latest[:] = self._values[0]

    def _places(self, count: int, span: slice) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        cells = (self._newest[span] - np.arange(count)[:, None]) % len(self._times)
        return cells, np.arange(len(self._lanes))[span]

    def _admit(self) -> None:
        for symbol, venue in self._instruments.names[self._slot_count :]:
            for name in self._names.keys() & names_for(symbol, venue):
                self._is_named[self._slot_count, self._names[name]] = self._is_read[self._slot_count] = 1
            self._slot_count += 1

    def _parts(self, ports: Floats) -> tuple[Any, ...]:
        self._admit()
        rings = self._newest, self._times, self._values, self._cell_ns
        names = self._is_read, self._is_named
        return self._steps, ports, self._lanes, names, self._latest, rings, self._closed_by_trades


@lean_kernel
def _exchange(parts: Any, step_count: int) -> int:
    steps, ports, lanes, (is_read, is_named), latest, rings, closed_by_trades = parts[0]
    for index in range(step_count):
        step = steps[index]
        if is_read[step.instrument] and ANY_TICK >> step.trigger & 1:
            reached_ts = step.ts + int(step.values[LATENESS_NS])
            for lane in range(len(lanes)):
                if is_named[step.instrument, lanes[lane, 0]]:
                    latest[lane] = ports[index, lanes[lane, 1]]
                    _keep(rings, lane, reached_ts, latest[lane])
        if step.marks & OF_BAR and not closed_by_trades >> step.trigger & 1:
            for lane in range(len(lanes)):
                ports[index, lanes[lane, 2]] = _value_before(rings, lane, step.ts)
        else:
            for lane in range(len(lanes)):
                ports[index, lanes[lane, 2]] = latest[lane]
    return FINISHED


@subroutine
def _keep(rings: Any, lane: int, ts: int, value: float) -> None:
    newest, times, values, cell_ns = rings
    last_ts = times[newest[lane], lane]
    if ts // cell_ns > last_ts // cell_ns:
        newest[lane] = (newest[lane] + 1) % len(times)
    times[newest[lane], lane], values[newest[lane], lane] = max(ts, last_ts), value


@subroutine
def _value_before(rings: Any, lane: int, end_ts: int) -> float:
    """Null if it is no longer kept, as when the end is off the grid and its cell has had a later tick."""
    newest, times, values, cell_ns = rings
    for age in range(len(times)):
        cell = (newest[lane] - age) % len(times)
        if times[cell, lane] < end_ts:
            return float(values[cell, lane])
        if times[cell, lane] // cell_ns * cell_ns < end_ts:
            break
    return math.nan

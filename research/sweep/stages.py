"""Cuts a position's expression into what the engine computes once, and fused stages over the grid.

Whatever depends on no parameter is *given*: a column of the engine's rows. So is whatever moves on ticks,
compares symbols or has a table of weights, with a column for each value of its own parameters. The rest
steps once a bar, in a loop that keeps its state in registers. A part that has state but few of the parameters
can be a stage of its own, which runs once for each of their values and hands on a *tile*: its results for a
few bars.

A stage's lines are valid both in Python and in C++. They hold only numbers and the names of primitives.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warptape.kernels.array_types import Ints
from warptape.kernels.codegen.binder import bind
from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.builtins import extent_of
from warptape.kernels.features.expression import LANES_MAX, Axis, Expr, Form, lane_count
from warptape.kernels.gpu.translate import literal
from warptape.kernels.primitives import arithmetic, order, weighted
from warptape.kernels.primitives.families import ITEM_WORDS
from warptape.kernels.primitives.feedback import Feedback
from warptape.kernels.primitives.portable import Primitive, Real
from warptape.research.recorded_data import BAR_CLOSE
from warptape.research.sweep.account import account

SHARERS_MIN = 4
"""A part becomes a stage only if this many sets would read each of its lanes."""
ALWAYS_FLOAT64 = (
    *(arithmetic.logarithm, arithmetic.exponential, arithmetic.power),
    *(arithmetic.arctangent, arithmetic.arcsine, arithmetic.arccosine, account),
)
"""Money, and the functions whose float32 versions round differently on each device."""


@dataclass(eq=False)
class SweepStage:
    """It has a lane for each combination of its parameters. Arrays here broadcast to the grid's shape."""

    parameters: tuple[int, ...]
    constants: list[NDArray[Any]] = field(default_factory=list)
    offsets: list["NDArray[Any] | tuple[SweepStage, int]"] = field(default_factory=list)
    """Where each lane reads or writes: among the given columns, or in one of a stage's tiles."""
    tiles: int = 0
    states: dict[str, tuple[float, ...]] = field(default_factory=dict)
    buffer_words: int = 0
    loads: dict[str, str] = field(default_factory=dict)
    """Values in memory, with `{bar}` in place of the bar's number."""
    lines: list[str] = field(default_factory=list)
    functions: set[tuple[str, str]] = field(default_factory=set)
    """By module and name, so that a stage can be sent to another machine."""

    @cached_property
    def depth(self) -> int:
        """How many stages its inputs have come through, by the longest way."""
        owners = (offset[0] for offset in self.offsets if isinstance(offset, tuple))
        return max((owner.depth + 1 for owner in owners if owner is not self), default=0)


@dataclass(frozen=True)
class SweepProgram:
    stages: list[SweepStage]
    """Each comes after those that it reads. The last has every parameter, and keeps the accounts."""
    shape: tuple[int, ...]
    dtype: Real
    histories: list[int]
    """The given columns whose past is read. Each is its own history, for all lanes at once."""


def cut(
    position: Expr, axes: Sequence[Axis], dtype: Real, ends_ts: Sequence[Ints]
) -> tuple[SweepProgram, list[Expr]]:
    """The program, and the expressions that it must be given. The markets' `ends_ts` size its windows."""
    cutter = _Cutter(axes, dtype, ends_ts)
    last = cutter.stage(frozenset(axes))
    signal = cutter.value(last, position)
    for index, name in enumerate(("opening", "closing", "cost")):
        last.loads[name] = f"prices[{{bar}} * 3 + {index}]"
    last.lines.append(f"{cutter.function(last, account)}(money, double({signal}), opening, closing, cost)")
    stages = sorted(cutter.stages.values(), key=lambda stage: len(stage.parameters))
    return SweepProgram(stages, tuple(map(len, axes)), dtype, cutter.histories), list(cutter.given)


class _Cutter:
    def __init__(self, axes: Sequence[Axis], dtype: Real, ends_ts: Sequence[Ints]) -> None:
        self._ends_ts = ends_ts
        self.stages: dict[frozenset[Axis], SweepStage] = {}
        self.given: dict[Expr, int] = {}
        self.histories: list[int] = []
        self._axes = list(axes)
        self._dtype = dtype
        self._names: dict[tuple[Any, ...], str] = {}
        self._tiles: dict[Expr, tuple[SweepStage, int]] = {}
        self._has_state, self._feedback = cache(self._find_state), cache(self._spell_feedback)

    def stage(self, axes: frozenset[Axis]) -> SweepStage:
        return self.stages.setdefault(axes, SweepStage(tuple(sorted(map(self._axes.index, axes)))))

    def function(self, stage: SweepStage, op: Primitive) -> str:
        stage.functions.add((op.function.__module__, op.name))
        return f"wide_{op.name}" if op in ALWAYS_FLOAT64 else op.name

    def value(self, stage: SweepStage, x: Expr) -> str:
        if (stage, x) not in self._names:
            self._names[stage, x] = self._place(stage, x)
        return self._names[stage, x]

    def _place(self, stage: SweepStage, x: Expr) -> str:
        if x.value is not None:
            if not x.axes:
                return f"real({literal(float(x.value))})"
            stage.constants.append(self._on_grid(x.value, x.axes))
            return f"constant_{len(stage.constants) - 1}"
        if x.op in (Form.SAMPLE, Form.PULSE) and x.moves == BAR_CLOSE:  # as does every step here
            return self.value(stage, x.inputs[0])
        if _is_given(x):
            first = self._column(x)
            lanes = np.arange(lane_count(x.axes)).reshape([len(axis) for axis in x.axes])
            column = _offset(stage, self._on_grid(first + lanes, x.axes)) if x.axes else first
            return _load(stage, f"given[{{bar}} * width + {column}]")
        if self._is_shared(x) and (home := self.stage(frozenset(x.axes))) is not stage:
            offset = _offset(stage, self._tile(home, x))
            return _load(stage, f"earlier[({{bar}} - start) * stride + {offset}]")
        if x.op is Form.PICK and isinstance(x.inputs[0].op, Feedback):
            return self._feedback(stage, x.inputs[0])[x.detail]
        if x.op is Form.PICK:
            return f"{self.value(stage, x.inputs[0])}[{x.detail}]"
        return self._call(stage, x)

    def _call(self, stage: SweepStage, x: Expr) -> str:
        op = x.op
        assert isinstance(op, Primitive)
        if self._dtype == "float32" and (op in ITEM_WORDS or op is weighted.timed_decayed):
            raise WarptapeError(
                "strategy.dtype: float32 is too coarse for windows of a duration; use float64"
            )
        operands = [
            self._history(stage, y, x) if y.op is Form.HISTORY else self.value(stage, y) for y in x.inputs
        ]
        return self._bound(stage, op, operands, x)

    def _spell_feedback(self, stage: SweepStage, x: Expr) -> list[str]:
        assert isinstance(x.op, Feedback)
        state = _state(stage, x.op.initial_state)
        names: dict[str, list[str]] = {
            "operand": [self.value(stage, y) for y in x.inputs],
            "state": [f"{state}[{word}]" for word in range(len(x.op.stored))],
            "result": [],
        }
        for op, operands in x.op.lines:
            names["result"].append(self._bound(stage, op, [names[kind][at] for kind, at in operands], x))
        stage.lines += [f"{state}[{word}] = {names['result'][at]}" for word, at in enumerate(x.op.stored)]
        return names["result"]

    def _bound(self, stage: SweepStage, op: Primitive, operands: list[str], x: Expr) -> str:
        is_wide = op in ALWAYS_FLOAT64
        call = bind(
            op,
            self.function(stage, op),
            [f"double({operand})" for operand in operands] if is_wide else operands,
            state=lambda: _state(stage, op.initial_state),
            buffer=lambda: _buffer(stage, self._window_words(x) if op in ITEM_WORDS else x.detail),
            size=lambda: str(x.detail),
            pool="buffer",  # never used, as a window's own buffer is made long enough
        )
        return _line(stage, f"real({call.value})" if is_wide else call.value)

    def _window_words(self, window: Expr) -> int:
        assert isinstance(window.op, Primitive)
        longest_ns, step_ns = extent_of(window)
        counts = (np.arange(len(ts)) - np.searchsorted(ts, ts - longest_ns) for ts in self._ends_ts)
        items = max((int(count.max()) for count in counts), default=0)
        if window.op is not order.timed_order:  # which keeps each value, and not one item for a whole hop
            items = min(items, longest_ns // step_ns)
        return ITEM_WORDS[window.op] << (items + 2).bit_length()

    def _history(self, stage: SweepStage, history: Expr, reader: Expr) -> str:
        series = history.inputs[0]
        window = next(y.value for y in reader.inputs if y.value is not None)
        words = 1 << int(window.max()).bit_length() if series.axes else 0
        if (key := (stage, history, words)) not in self._names:
            latest = self.value(stage, series)
            count = _state(stage, (0.0,))
            if series.axes:
                ring, _ = _buffer(stage, words)
                mask = str(words - 1)
                stage.functions.add(("warptape.kernels.primitives.windows", "push"))
                stage.lines.append(f"{count}[0] = push({ring}, {mask}, {count}[0], {latest})")
            else:
                if (column := self._column(series)) not in self.histories:
                    self.histories.append(column)
                ring = f"at(rings, {self.histories.index(column)} * ring_words)"
                mask = "ring_words - 1"
                stage.lines.append(f"{count}[0] += real({latest} == {latest})")
            self._names[key] = _line(stage, f"History({ring}, {mask}, int({count}[0]))")
        return self._names[key]

    def _tile(self, home: SweepStage, x: Expr) -> tuple[SweepStage, int]:
        if x not in self._tiles:
            value = self.value(home, x)
            self._tiles[x] = home, home.tiles
            home.tiles += 1
            home.lines.append(f"tiles[(bar - start) * stride + {_offset(home, self._tiles[x])}] = {value}")
        return self._tiles[x]

    def _column(self, x: Expr) -> int:
        if lane_count(x.axes) > LANES_MAX:
            raise WarptapeError(
                "strategy.grid: a feature of ticks, of weights, or across symbols, takes "
                f"{lane_count(x.axes):,} combinations of parameters; the limit is {LANES_MAX:,}"
            )
        return self.given.setdefault(x, sum(lane_count(other.axes) for other in self.given))

    def _is_shared(self, x: Expr) -> bool:
        has_sharers = SHARERS_MIN * lane_count(x.axes) <= lane_count(self._axes)
        return has_sharers and self._has_state(x)

    def _find_state(self, x: Expr) -> bool:
        return not _is_given(x) and (x.remembers or any(map(self._has_state, x.inputs)))

    def _on_grid(self, values: NDArray[Any], axes: Sequence[Axis]) -> NDArray[Any]:
        ordered = values.transpose([axes.index(axis) for axis in self._axes if axis in axes])
        return ordered.reshape([len(axis) if axis in axes else 1 for axis in self._axes])


def _is_given(x: Expr) -> bool:
    if x.op is Form.PICK:
        return _is_given(x.inputs[0])
    has_own_pace = x.op in (Form.SAMPLE, Form.PULSE) or x.remembers
    return (
        not x.axes or x.op in (Form.HOST_OP, weighted.weighted_sum) or (has_own_pace and x.moves != BAR_CLOSE)
    )


def _line(stage: SweepStage, value: str) -> str:
    stage.lines.append(f"value_{len(stage.lines)} = {value}")
    return f"value_{len(stage.lines) - 1}"


def _load(stage: SweepStage, place: str) -> str:
    stage.loads[name := f"load_{len(stage.loads)}"] = place
    return name


def _offset(stage: SweepStage, offset: NDArray[Any] | tuple[SweepStage, int]) -> str:
    stage.offsets.append(offset)
    return f"offset_{len(stage.offsets) - 1}"


def _state(stage: SweepStage, initial: tuple[float, ...]) -> str:
    stage.states[name := f"state_{len(stage.states)}"] = initial
    return name


def _buffer(stage: SweepStage, words: int) -> tuple[str, str]:
    stage.buffer_words += words
    return f"at(buffer, {stage.buffer_words - words})", str(words)

"""Expressions: what a feature means, before it is laid out for a device.

Equal expressions are the same object, so common subexpressions are shared as they are built.
"""

import hashlib
import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property, reduce
from operator import or_
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import ArrayLike, NDArray

from warptape.kernels.features.triggers import EVERY_STEP
from warptape.kernels.primitives import arithmetic
from warptape.kernels.primitives.portable import Primitive, interpreted

LANES_MAX = 4096
lanes_allowed = ContextVar("lanes_allowed", default=LANES_MAX)
"""A sweep raises it while it reads its formulas, as its grids never become columns."""

Axis = tuple[str, ...]
"""The labels of a parameter grid. Equal grids go together, and different ones multiply."""


class ArgumentError(Exception):
    """A function cannot take what it was given. The parser adds where that was."""


class Form(Enum):
    """What an expression can be, besides a primitive."""

    CONSTANT = auto()
    PICK = auto()  # one of a primitive's several results
    HISTORY = auto()  # the latest values of a series, shared by its windows
    SAMPLE = auto()  # the input, as it stands when something else moves
    PULSE = auto()  # the input on some steps, and null on all others
    EXCHANGE = auto()  # computed outside the feature kernels: by a book, a model, or across symbols


@dataclass(frozen=True, eq=False)
class Expr:
    op: Primitive | Form
    inputs: tuple["Expr", ...]
    detail: Any
    """A primitive's `size` or table, the index of a pick, or what an exchange does."""
    axes: tuple[Axis, ...]
    moves: int
    """The triggers on which operators that read this will step."""
    changes: int
    """The triggers on which its value can change: more than `moves`, where time alone changes it."""
    guards: frozenset[tuple[int, "Expr | None"]]
    """It really moves when one of these triggers fires and its guard, if any, is not null."""
    is_never_null: bool = False
    value: NDArray[np.float64] | None = None
    """A constant's value, with a dimension for each axis."""
    is_duration: bool = False

    @cached_property
    def digest(self) -> str:
        """Names the expression's structure, the same in every process."""
        value = None if self.value is None else self.value.tobytes()
        parts = (
            self.op.name,
            [expr.digest for expr in self.inputs],
            self.detail,
            self.axes,
            self.moves,
            value,
        )
        return hashlib.sha256(repr(parts).encode()).hexdigest()


_known: WeakValueDictionary[Hashable, Expr] = WeakValueDictionary()


def constant(value: ArrayLike, axes: tuple[Axis, ...] = (), is_duration: bool = False) -> Expr:
    array = np.array(value, np.float64)
    expr = Expr(Form.CONSTANT, (), None, axes, 0, 0, frozenset(), value=array, is_duration=is_duration)
    return _known.setdefault((array.tobytes(), axes, is_duration), expr)


def derive(op: Primitive | Form, *inputs: Expr, detail: Any = 0, **overrides: Any) -> Expr:
    """An expression that moves and changes with its inputs, unless `overrides` say otherwise."""
    axes = tuple(dict.fromkeys(axis for expr in inputs for axis in expr.axes))
    if len(axes) > 1 and lane_count(axes) > lanes_allowed.get():
        raise ArgumentError(
            f"these grids multiply to {lane_count(axes):,} columns; the limit is {LANES_MAX:,}"
        )
    traits: dict[str, Any] = {
        "moves": reduce(or_, (expr.moves for expr in inputs), 0),
        "changes": reduce(or_, (expr.changes for expr in inputs), 0),
        "guards": frozenset().union(*(expr.guards for expr in inputs)),
    } | overrides
    return _known.setdefault((op, inputs, detail, *traits.values()), Expr(op, inputs, detail, axes, **traits))


def source(
    op: Primitive | Form, triggers: int, *inputs: Expr, detail: Any, is_never_null: bool = False
) -> Expr:
    """An expression that moves on `triggers`, whatever its inputs do."""
    guards = frozenset({(triggers, None)})
    return derive(
        op,
        *inputs,
        detail=detail,
        moves=triggers,
        changes=triggers,
        guards=guards,
        is_never_null=is_never_null,
    )


def ambient(op: Primitive, *inputs: Expr, detail: Any = 0) -> Expr:
    """A reading of the time, which is fresh on every step but makes nothing move."""
    return derive(op, *inputs, detail=detail, changes=EVERY_STEP)


def number(x: Expr) -> Expr:
    if x.is_duration:
        raise ArgumentError("this needs a number, not a duration")
    return x


def apply(op: Primitive, *inputs: Expr) -> Expr:
    """An operation without state, worked out at once if its inputs are constants."""
    expr = derive(op, *map(number, inputs))
    if any(operand.value is None for operand in inputs):
        return expr
    values = evaluate(op, [lane_values(operand, expr.axes) for operand in inputs])
    return constant(values.reshape([len(axis) for axis in expr.axes]), expr.axes)


def evaluate(op: Primitive, operands: Sequence[NDArray[np.float64]]) -> NDArray[np.float64]:
    function = interpreted(op.function)
    with np.errstate(all="ignore"):
        return np.array(
            [function(*lane) for lane in zip(*np.broadcast_arrays(*operands), strict=True)], float
        )


def gated(x: Expr) -> Expr:
    """`x`, but null on the steps where the operators beneath it were given null and stood still."""
    if not x.moves:
        raise ArgumentError("this needs a series that moves with events, such as price, mid or close")
    certain = reduce(or_, (triggers for triggers, guard in x.guards if guard is None), 0)
    doubtful = [(triggers, guard) for triggers, guard in x.guards if guard and triggers & ~certain]
    if not doubtful:
        return x
    pulses = sorted((pulse(guard, triggers) for triggers, guard in doubtful), key=lambda expr: expr.digest)
    pulses += [pulse(constant(1), certain)] if certain else []
    return apply(arithmetic.when, reduce(lambda a, b: apply(arithmetic.fill_null, a, b), pulses), x)


def pulse(x: Expr, triggers: int) -> Expr:
    return derive(Form.PULSE, x, detail=triggers, moves=triggers, changes=EVERY_STEP)


def stateful(op: Primitive, x: Expr, *inputs: Expr, detail: int = 0, expires: bool = False) -> Expr:
    """An operation on `inputs` that steps when the gated series `x` has a value."""
    moves = reduce(or_, (expr.moves for expr in inputs))
    guards = frozenset({(moves, None if x.is_never_null else x)})
    return derive(op, *inputs, detail=detail, changes=EVERY_STEP if expires else moves, guards=guards)


def pick(expr: Expr, index: int) -> Expr:
    return derive(Form.PICK, expr, detail=index)


def lane_count(axes: Sequence[Axis]) -> int:
    return math.prod(len(axis) for axis in axes)


def lane_labels(axes: Sequence[Axis]) -> list[tuple[str, ...]]:
    return list(itertools.product(*axes))


def lane_values(expr: Expr, axes: Sequence[Axis]) -> NDArray[np.float64]:
    """A constant, spread over the lanes of `axes`, which include its own."""
    assert expr.value is not None
    ordered = expr.value.transpose([expr.axes.index(axis) for axis in axes if axis in expr.axes])
    shape = [len(axis) if axis in expr.axes else 1 for axis in axes]
    return np.broadcast_to(ordered.reshape(shape), [len(axis) for axis in axes]).ravel()


def one_lane(expr: Expr, labels: Mapping[Axis, str]) -> Expr:
    """The expression for one column of a grid."""
    done: dict[Expr, Expr] = {}

    def narrow(expr: Expr) -> Expr:
        if expr.axes and expr not in done:
            if expr.value is not None:
                index = tuple(axis.index(labels[axis]) for axis in expr.axes)
                done[expr] = constant(expr.value[index], is_duration=expr.is_duration)
            else:
                guards = frozenset((triggers, guard and narrow(guard)) for triggers, guard in expr.guards)
                traits = {"moves": expr.moves, "changes": expr.changes, "guards": guards}
                done[expr] = derive(expr.op, *map(narrow, expr.inputs), detail=expr.detail, **traits)
        return done.get(expr, expr)

    return narrow(expr)

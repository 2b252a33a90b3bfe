"""A label's formula: the language of features, and the functions that look ahead.

Those are known here alone, so no feature, function or model can call one.
"""

import ast
import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.builtins import WINDOW_MAX
from warptape.kernels.features.compiler import COLUMNS_MAX
from warptape.kernels.features.expression import (
    ArgumentError,
    Expr,
    Form,
    constant,
    lane_labels,
    moving,
    number,
    one_lane,
    source,
    walk,
)
from warptape.kernels.features.operators import ZERO
from warptape.kernels.features.parser import Formula, FormulaError, Value, suggestion
from warptape.kernels.features.ports import LatestOfSymbol
from warptape.kernels.features.resampling import kept_to_bars
from warptape.kernels.features.scope import LOOKING_AHEAD, FeatureScope
from warptape.kernels.features.spec import DAY_NS
from warptape.research.recorded_data import BAR_CLOSE

FORWARD_MEASURES = ("return", "direction", "value", "diff", "max", "min", "sum", "volatility")
BARRIER_MEASURES = ("touch", "returns", "seconds")
_MEASURES_OF_ENDS = ("return", "direction", "value", "diff")


class LabelSpan(NamedTuple):
    """A horizon or a delay. At most one field is set."""

    steps: int = 0
    """Of the series itself."""
    sessions: int = 0
    days: int = 0
    """Of the calendar, for whole weeks."""
    duration_ns: int = 0

    @property
    def shortest_ns(self) -> int:
        return self.duration_ns + (self.sessions + self.days) * DAY_NS * 3 // 4


@dataclass(frozen=True)
class Forward:
    """Marks a call that looks ahead. Its inputs are a series, two for each span, and any barriers."""

    measure: str


@dataclass(frozen=True)
class Look:
    """The stretch of a series that such a call reads."""

    series: Expr
    horizon: LabelSpan
    delay: LabelSpan
    label: str = field(compare=False)
    symbols: frozenset[str] = frozenset()
    """If it is made of named symbols' ticks alone, it is followed at their events, and not the row's own."""


class Labels:
    """Each is arithmetic on calls that look ahead, and on operands that the engine computes for the row."""

    def __init__(self, scope: FeatureScope, formulas: Mapping[str, str]) -> None:
        """Labels are added to the scope, so that they can read each other. Read its features first."""
        self.columns: dict[str, Expr] = {}
        self.looks: dict[Expr, Look] = {}
        self.operands: list[Expr] = []
        self._seen: set[Expr] = set()
        # A label may have an input's name, which goes on meaning the input.
        keys = {name: f"label {name}" if name in scope.library.inputs else name for name in formulas}
        for name, formula in formulas.items():
            if not re.fullmatch(r"[A-Za-z_]\w{0,63}", name, re.ASCII):
                raise WarptapeError(
                    f"label {name!r}: a name has at most 64 letters, digits and _, and no digit first"
                )
            if name in scope.features or name in scope.others:
                raise name_is_taken(name)
            scope.others[keys[name]] = partial(_read, scope, name, formula)
        for name, key in keys.items():
            try:
                self._add(name, {name + stem[len(key) :]: x for stem, x in scope.columns(key).items()})
            except RecursionError:
                raise WarptapeError(f"label {name}: a formula is nested too deeply") from None

    def read_every_step(self, series: Expr) -> bool:
        """Otherwise they read only its values at given times, and when it trades."""
        return any(
            call.detail.measure not in _MEASURES_OF_ENDS
            or any(span.steps or span.sessions or span.days for span in (look.horizon, look.delay))
            for call, look in self.looks.items()
            if look.series == series
        )

    def _add(self, name: str, stems: Mapping[str, Expr]) -> None:
        if not _looks_ahead(*stems.values()):
            raise WarptapeError(f"label {name}: it does not look ahead, so it belongs among the features")
        for stem, x in stems.items():
            for lane in lane_labels(x.axes):
                if (column := "_".join((stem, *lane))) in self.columns:
                    raise name_is_taken(column)
                self.columns[column] = one_lane(x, dict(zip(x.axes, lane, strict=True)))
                self._take_apart(self.columns[column], name)
            if len(self.columns) > COLUMNS_MAX:
                raise WarptapeError(f"there are more than {COLUMNS_MAX:,} columns of labels")

    def _take_apart(self, x: Expr, label: str) -> None:
        if x in self._seen or x.value is not None:
            return
        self._seen.add(x)
        parts = x.inputs
        if isinstance(x.detail, Forward):
            series, spans = kept_to_bars(parts[0], BAR_CLOSE), (_span(*parts[1:3]), _span(*parts[3:5]))
            is_in_time = not (any(span.steps for span in spans) or series.moves & BAR_CLOSE)
            self.looks[x] = Look(
                series, *spans, label, _symbols(series, label) if is_in_time else frozenset()
            )
            parts = barriers_of(x)
        elif not _looks_ahead(x):
            self.operands.append(x)
            parts = ()
        elif not x.can_be_evaluated:
            raise WarptapeError(
                f"label {label}: only arithmetic within a row can read what looks ahead. Put windows and "
                "other symbols inside the call, as in forward_return(close['SPY'], '5m')"
            )
        for part in parts:
            self._take_apart(part, label)


def barriers_of(call: Expr) -> tuple[Expr, ...]:
    return call.inputs[5:]


def name_is_taken(name: str) -> WarptapeError:
    return WarptapeError(f"label {name}: rows already have a column of this name")


def _looks_ahead(*expressions: Expr) -> bool:
    return any(isinstance(x.detail, Forward) for x in walk(expressions))


def _symbols(series: Expr, label: str) -> frozenset[str]:
    """Those whose ticks the series is arithmetic on."""
    terms, seen, pending = set(), set(), [series]
    while pending:
        if (x := pending.pop()).moves and x not in seen:
            seen.add(x)
            pending += x.inputs if x.is_arithmetic else ()
            terms |= set() if x.is_arithmetic else {x}
    named = [x.detail.name for x in terms if isinstance(x.detail, LatestOfSymbol)]
    if 0 < len(named) < len(terms):
        raise WarptapeError(
            f"label {label}: the series moves with the row's symbol and with {min(named)}. Give each its "
            f"own call, as in forward_diff(mid, '5s') - forward_diff(mid[{min(named)!r}], '5s'), or follow "
            "it at the row's own quotes with sample(x, mid)"
        )
    return frozenset(named)


def _span(length: Expr, is_in_weeks: Expr) -> LabelSpan:
    assert length.value is not None
    days, rest_ns = divmod(amount := int(length.value), DAY_NS)
    if not length.is_duration:
        return LabelSpan(steps=amount)
    if rest_ns:
        return LabelSpan(duration_ns=amount)
    return LabelSpan(days=days) if is_in_weeks.value else LabelSpan(sessions=days)


def _read(scope: FeatureScope, name: str, formula: str) -> Value:
    try:
        return _LabelFormula(scope).read(formula)
    except FormulaError as error:
        raise WarptapeError(f"label {name}: {error.pointing_into(formula)}") from None


class _LabelFormula(Formula):
    def __init__(self, scope: FeatureScope) -> None:
        super().__init__(scope, {})
        self._own_functions = scope.functions
        self._spellings: dict[Value, str] = {}
        """'1w' and '7d' are one duration, but the second is seven sessions."""
        self._functions: dict[str, Callable[..., Value]] = {
            **{f"forward_{measure}": partial(self._forward, measure) for measure in FORWARD_MEASURES},
            "triple_barrier": self._triple_barrier,
        }

    def _value(self, node: ast.expr) -> Value:
        match node:
            case ast.Constant(str(text)):
                self._spellings[x := super()._value(node)] = text
                return x
            case ast.Call(ast.Name(name), arguments, keywords) if name in self._functions:
                return self._call_ahead(name, arguments, keywords)
            case ast.Call(ast.Name(name)) if name.startswith(LOOKING_AHEAD):
                if name not in self._own_functions:
                    raise ArgumentError(f"{name!r} is not a function{suggestion(name, self._functions)}")
        return super()._value(node)

    def _call_ahead(self, name: str, arguments: list[ast.expr], keywords: list[ast.keyword]) -> Value:
        given = [self.series(argument) for argument in arguments]
        named = {str(keyword.arg): self.series(keyword.value) for keyword in keywords}
        if len(named) < len(keywords):
            raise ArgumentError("an argument is given twice")
        try:
            inspect.signature(self._functions[name]).bind(*given, **named)
        except TypeError as error:
            barriers = "upper, lower=upper, " * (name == "triple_barrier")
            raise ArgumentError(f"{error}; call it as {name}(x, horizon, {barriers}delay=0)") from None
        return self._functions[name](*given, **named)

    def _forward(self, measure: str, x: Expr, horizon: Expr, delay: Expr = ZERO) -> Expr:
        return source(Form.HOST_OP, x.moves, *self._inputs(x, horizon, delay), detail=Forward(measure))

    def _triple_barrier(
        self, x: Expr, horizon: Expr, upper: Expr, lower: Expr | None = None, delay: Expr = ZERO
    ) -> Value:
        barriers = number(upper), number(lower or upper)
        if _looks_ahead(*barriers) or any(y.value is not None and not (y.value > 0).all() for y in barriers):
            raise ArgumentError("a barrier is a return above zero that is known at the row, such as 0.01")
        inputs = *self._inputs(x, horizon, delay), *barriers
        return {
            name: source(Form.HOST_OP, x.moves, *inputs, detail=Forward(name)) for name in BARRIER_MEASURES
        }

    def _inputs(self, x: Expr, horizon: Expr, delay: Expr) -> tuple[Expr, ...]:
        if _looks_ahead(moving(x)):
            raise ArgumentError("the series looks ahead already; to start later, give a delay")
        inputs = x, horizon, self._is_in_weeks(horizon), delay, self._is_in_weeks(delay)
        if not np.all(horizon.value):
            raise ArgumentError("this needs a horizon above zero")
        return inputs

    def _is_in_weeks(self, span: Expr) -> Expr:
        if span.value is None or not (span.is_duration or all(map(_is_count, span.value.flat))):
            raise ArgumentError(
                f"a horizon or a delay is a duration, such as '5m', or a count up to {WINDOW_MAX:,}"
            )
        texts = [lane[-1] if lane else self._spellings.get(span, "") for lane in lane_labels(span.axes)]
        flags = [text.strip().endswith(("w", "W")) for text in texts]
        return constant(np.reshape(flags, span.value.shape), span.axes)


def _is_count(value: float) -> bool:
    return 0 <= value <= WINDOW_MAX and value == int(value)

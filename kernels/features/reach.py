"""How far back each operator reaches, and so how long a lost event goes on spoiling it.

Every operator with memory becomes one `Reach`, or a short chain of them. An expression is in doubt while
any of its reaches is. `stream/doubts` keeps the count for each instrument.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property

from warptape.kernels.features import operators
from warptape.kernels.features.builtins import extent_of, longest, over_period
from warptape.kernels.features.expression import Expr, Form, Timelike, apply, constant, pick, series_of, walk
from warptape.kernels.features.ports import BookQuery, GroupNumber, LatestOfSymbol, ModelScores, OtherSymbol
from warptape.kernels.features.spec import ModelSpec
from warptape.kernels.primitives import (
    arithmetic,
    periods,
    readings,
    recurrences,
    row_readings,
    timed,
    weighted,
    windows,
)
from warptape.kernels.primitives.families import BUFFERED, ITEM_WORDS
from warptape.kernels.records import AFTER_GAP, PARTIAL_SESSION, PARTIAL_TOTAL, SECOND_NS
from warptape.kernels.triggers import ANY_BAR, ANY_CELL, ANY_TICK, EVERY_STEP

_MICROSECONDS = constant(1e6)
NEGLIGIBLE_WEIGHT = 1e-12
"""An exponential mean has forgotten what weighs less. A difference of two is then still right to 1e-9."""
_HALF_LIVES = 60
"""A million lost values then weigh as little, and a variance magnifies what is left."""

# What ends a doubt.
(
    STEPS,  # `amount` sound steps
    NAMED_SYMBOL,  # a sound bar, or tick, of the symbol that it names
    ALL_SYMBOLS,  # a close at which every symbol's input is sound, `amount` ns clear of any gap
    NOTHING,
    DURATION,  # `amount` ns
    SESSION,  # the start of the next
) = range(6)


@dataclass(frozen=True, eq=False)
class Reach:
    operator: Expr
    kind: int
    triggers: int
    """The steps at which it takes in its inputs, and their doubt."""
    amount: int
    inputs: frozenset["Reach"]
    gate: Expr | None = None
    """A step at which this is null does not count."""
    own_flag: int = AFTER_GAP

    @cached_property
    def flag(self) -> int:
        return max(self.own_flag, flag_of(self.inputs))

    @property
    def follows_named_ticks(self) -> bool:
        return isinstance(self.operator.detail, LatestOfSymbol)

    @property
    def compares_bars(self) -> bool:
        """Whether it is an operation across the symbols whose bars close together."""
        return self.kind in (NAMED_SYMBOL, ALL_SYMBOLS) and not self.follows_named_ticks

    @cached_property
    def level(self) -> int:
        """How many of those lie on its longest path."""
        return self.compares_bars + max((reach.level for reach in self.inputs), default=0)

    @cached_property
    def reads_bars(self) -> bool:
        return any(not reach.triggers & ~ANY_BAR or reach.reads_bars for reach in self.inputs)

    @cached_property
    def depth(self) -> int:
        return 1 + max((reach.depth for reach in self.inputs), default=0)

    @property
    def key(self) -> str:
        """The same in every program that has the operator."""
        return f"{self.operator.digest}/{self.kind}-{self.amount}-{self.flag}-{self.depth}"


Reaches = frozenset[Reach]


def flag_of(reaches: Reaches) -> int:
    """The one flag that covers a value: that of the longest memory beneath it."""
    return max((reach.flag for reach in reaches), default=AFTER_GAP)


class ReachFinder:
    def __init__(
        self, models: Mapping[tuple[str, str], ModelSpec], bar_span_ns: Callable[[int], int]
    ) -> None:
        """`bar_span_ns` gives the longest that a bar can be among some triggers, or 0."""
        self.found: list[Reach] = []
        """Each comes after its inputs."""
        self._models, self._bar_span_ns = models, bar_span_ns
        self.of, self._of_differences = cache(self._find), cache(self._find_differences)
        self._latest = cache(self._find_latest)

    def _find(self, x: Expr) -> Reaches:
        match x:
            case Expr(op=readings.field | readings.in_halt) | Expr(detail=BookQuery()):
                return self._add(x, STEPS, 1, ())
            case Expr(op=row_readings.trade_exchange | row_readings.trade_has):
                return self._add(x, STEPS, 1, ())
            case Expr(op=row_readings.cell):
                return self._add(x, STEPS, 1, (), triggers=ANY_CELL)
            case Expr(op=Form.PICK, inputs=(Expr(op=recurrences.recent) as recent,), detail=0 | 1):
                return self._latest(recent, x.detail + 1)
            case Expr(
                op=Form.PICK, inputs=(Expr(op=windows.moments | windows.early_moments) as moments,), detail=2
            ):
                return self._of_operator(moments, self._of_differences)
            case Expr(op=Form.PICK, inputs=(Expr(op=timed.timed_moments) as moments,), detail=1):
                return self._of_operator(moments, self._of_differences)
            case Expr(op=windows.covariance | timed.timed_covariance):
                return self._of_operator(x, self._of_differences)
            case Expr(op=arithmetic.less, inputs=(least, count)) if least.value is not None:
                # A count that has passed a number is past it for good.
                counter = _counter_of(count)
                return self._latest(counter, max(longest(least), 0) + 1) if counter else self.of(count)
            case Expr(op=Form.SAMPLE, inputs=(series,)) if self.of(series):
                return self._add(x, STEPS, 1, self.of(series), triggers=x.changes)
            case Expr(op=readings.as_of_end, inputs=(series, _)):
                # A bar that closes later reads the series as it was, before the step that cleared it.
                until_now = self._add(x, STEPS, 2, self.of(series), triggers=EVERY_STEP)
                return self._add(x, DURATION, 0, until_now, triggers=EVERY_STEP)
            case Expr(op=Form.HOST_OP):
                return self._of_host_op(x, _union(map(self.of, x.inputs)))
        return self._of_operator(x, self.of) if x.remembers else _union(map(self.of, x.inputs))

    def _find_differences(self, x: Expr) -> Reaches:
        """For a reader that a constant offset would not move, as a regression on a count is."""
        if recent := _counter_of(x):
            return self._latest(recent, 1)
        if x.op in (Form.HISTORY, Form.PULSE, arithmetic.when):
            return _union(map(self._of_differences, x.inputs))
        return self.of(x)

    def _find_latest(self, recent: Expr, count: int) -> Reaches:
        return self._add(recent, STEPS, count, self.of(recent.inputs[0]), gate=series_of(recent))

    def _of_operator(self, x: Expr, of: Callable[[Expr], Reaches]) -> Reaches:
        inputs = _union(map(of, x.inputs))
        if x.op in ITEM_WORDS:
            return self._over_duration(x, sum(extent_of(x)), inputs, is_held=x.op is timed.timed_lag)
        if x.op is recurrences.kept:
            return self._add(x, STEPS, 1, inputs, gate=series_of(x))
        if x.op is periods.in_period:
            return self._of_long_bar(x, inputs)
        if x.op is recurrences.smooth:
            return self._of_smooth(x, inputs)
        if x.op in (weighted.decayed, weighted.timed_decayed):
            return self._of_decayed(x, inputs)
        if x.op in (recurrences.accumulate, recurrences.running_max):
            return self._over_period(x, inputs)
        if x.op in BUFFERED or x.inputs[0].op is Form.HISTORY:
            count = longest(next(operand for operand in x.inputs if operand.value is not None))
            return self._add(x, STEPS, count + (x.op is windows.lag), inputs, gate=series_of(x))
        return self._endless(x, inputs)

    def _over_duration(self, x: Expr, duration_ns: int, inputs: Reaches, *, is_held: bool) -> Reaches:
        """A window is null until its first value. One that `is_held` keeps the last value that left it."""
        begun = self._add(x, STEPS, 1, inputs, gate=series_of(x))
        if x.op is timed.timed_lag and x.moves & ANY_TICK:
            # A tick that comes out of order may be older than a lost one, and so not replace it.
            inputs = self._add(x, DURATION, 0, inputs)
        if is_held:
            inputs = self._add(x, STEPS, 2, inputs, gate=series_of(x))
        # A bar that was lost would have entered the window at its end, which may be after the gap.
        return begun | self._add(x, DURATION, duration_ns + self._bar_span_ns(x.moves), inputs)

    def _of_smooth(self, x: Expr, inputs: Reaches) -> Reaches:
        _, count, weight = x.inputs
        if weight.value is not None and (least := float(weight.value.min())) > 0:
            fading = math.ceil(math.log(NEGLIGIBLE_WEIGHT) / math.log1p(-least)) if least < 1 else 0
            return self._add(x, STEPS, min(longest(count) + fading, 1 << 62), inputs, gate=series_of(x))
        if time_constant_s := _time_constant_s(weight):
            fading_ns = min(math.ceil(-math.log(NEGLIGIBLE_WEIGHT) * time_constant_s * SECOND_NS), 1 << 61)
            faded = self._over_duration(x, fading_ns, inputs, is_held=True)
            return self._add(x, STEPS, longest(count), faded, gate=series_of(x))
        return self._endless(x, inputs)

    def _of_decayed(self, x: Expr, inputs: Reaches) -> Reaches:
        """Weights count against those of the latest values, of which a sample's variance needs two."""
        rate = x.inputs[-2].value
        assert rate is not None
        if x.op is weighted.timed_decayed:
            fading_ns = min(math.ceil(_HALF_LIVES * float(rate.max())), 1 << 61)
            faded = self._over_duration(x, fading_ns, inputs, is_held=False)
            return self._add(x, STEPS, 2, faded, gate=series_of(x))
        if (decay := float(rate.max())) == 1:
            return self._endless(x, inputs)
        fading = math.ceil(-_HALF_LIVES / math.log2(decay)) if decay else 0
        return self._add(x, STEPS, 2 + fading, inputs, gate=series_of(x))

    def _over_period(self, x: Expr, inputs: Reaches) -> Reaches:
        series, period = x.inputs
        if period.op is readings.session:
            return self._add(x, SESSION, 0, inputs, own_flag=PARTIAL_SESSION)
        if x.op is recurrences.running_max and _is_the_time(series):
            passed = self._add(x, DURATION, self._bar_span_ns(x.moves), inputs)
            return self._add(x, STEPS, 1, passed, gate=series_of(x))
        if period.moves or not period.changes:
            return self._endless(x, inputs)
        # The first step after a gap may only seem to begin a period.
        stepped = self._add(x, STEPS, 2, inputs, gate=series_of(x))
        one_each = apply(arithmetic.when, series.inputs[0], operators.ONE)
        is_first = operators.equal(over_period(recurrences.accumulate, one_each, period), operators.ONE)
        begins = operators.divide(one_each, is_first)  # null unless it is
        return self._add(x, STEPS, 1, stepped, gate=begins, own_flag=PARTIAL_SESSION)

    def _of_long_bar(self, x: Expr, inputs: Reaches) -> Reaches:
        """A bar so far is a session's. A past one is sound once the bar with the gap has been replaced."""
        if not longest(x.inputs[4]):
            return self._add(x, SESSION, 0, inputs, own_flag=PARTIAL_SESSION)
        # The first step after a gap may only seem to begin a period.
        stepped = self._add(x, STEPS, 2, inputs)
        return self._add(x, STEPS, 2, stepped, gate=pick(x, 0), own_flag=PARTIAL_SESSION)

    def _of_host_op(self, x: Expr, inputs: Reaches) -> Reaches:
        if isinstance(x.detail, GroupNumber):
            return frozenset()
        if isinstance(x.detail, OtherSymbol | LatestOfSymbol):
            return self._add(x, NAMED_SYMBOL, 1, inputs)
        if not isinstance(x.detail, ModelScores):
            return self._add(x, ALL_SYMBOLS, self._bar_span_ns(x.moves), inputs)
        model = self._models[x.detail.output, x.detail.model]
        if model.is_stateless:  # every step replaces its score, even one with a null input
            return self._add(x, STEPS, 1, inputs)
        if model.mode == "carried":
            return self._endless(x, inputs)
        return self._add(x, STEPS, model.window, inputs, gate=pick(x, 0))

    def _endless(self, x: Expr, inputs: Reaches) -> Reaches:
        return self._add(x, NOTHING, 1, inputs, own_flag=PARTIAL_TOTAL)

    def _add(
        self,
        x: Expr,
        kind: int,
        amount: int,
        inputs: Iterable[Reach],
        *,
        triggers: int = 0,
        gate: Expr | None = None,
        own_flag: int = AFTER_GAP,
    ) -> Reaches:
        gate = gate if gate and _may_be_null(gate) else None
        self.found.append(Reach(x, kind, triggers or x.moves, amount, frozenset(inputs), gate, own_flag))
        return frozenset(self.found[-1:])


def _union(sets: Iterable[Reaches]) -> Reaches:
    return frozenset().union(*sets)


def _may_be_null(x: Expr) -> bool:
    return _may_be_null(x.inputs[0]) if x.op is Form.PULSE and x.inputs[0].moves else not x.is_never_null


def _counter_of(x: Expr) -> Expr | None:
    """The operator behind `counted(series)`, if that is what x is."""
    match x:
        case Expr(op=arithmetic.when, inputs=(_, Expr(op=Form.PICK, detail=2, inputs=(recent,)))):
            return recent if recent.op is recurrences.recent else None
    return None


def _is_the_time(x: Expr) -> bool:
    return x.op is readings.microseconds or (x.op is arithmetic.when and _is_the_time(x.inputs[1]))


def _time_constant_s(weight: Expr) -> float | None:
    """Of the weight that `ema` has over a duration: fill_null(1 - exp(-elapsed(x) / seconds), 1)."""
    rate = next((x.inputs[0] for x in walk([weight]) if x.op is arithmetic.exponential), weight)
    match rate:
        case Expr(op=arithmetic.divide, inputs=(Expr(inputs=(_, Expr(inputs=(span, _)))), seconds)):
            elapsed_s = operators.divide(span, _MICROSECONDS)
            decay = operators.divide(operators.subtract(operators.ZERO, elapsed_s), seconds)
            share = operators.subtract(operators.ONE, apply(arithmetic.exponential, decay))
            if span.timelike is Timelike.SPAN and seconds.value is not None:
                is_that = weight.digest == apply(arithmetic.fill_null, share, operators.ONE).digest
                return float(seconds.value.max()) if is_that else None
    return None

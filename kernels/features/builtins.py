"""The functions that are made straight from primitives. `library/` builds the rest from these."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np

from warptape.kernels import triggers
from warptape.kernels.features import calendar
from warptape.kernels.features.expression import (
    ArgumentError,
    Expr,
    Form,
    Timelike,
    ambient,
    apply,
    constant,
    derive,
    gated,
    moving,
    number,
    pick,
    pulse,
    rebuilt,
    source,
    stateful,
)
from warptape.kernels.features.ports import BookQuery
from warptape.kernels.features.status_inputs import status_inputs
from warptape.kernels.primitives import arithmetic, book, queues, readings, recurrences, timed, windows
from warptape.kernels.primitives.families import ITEM_WORDS
from warptape.kernels.primitives.portable import Primitive
from warptape.kernels.records import SECOND_NS, SIDE

NULL = constant(np.nan)
WINDOW_MAX = 1_000_000
DURATION_MIN_NS, DURATION_MAX_NS = SECOND_NS // 1000, 366 * calendar.DAY_S * SECOND_NS
SEASON_SLOTS_MAX = 10_080  # the minutes of a week
AMOUNTS = ("price", "size", "venue_side", "volume")
"""Inputs that belong to one trade or bar. The others stand until they move again."""
NO_LOOKING_AHEAD = "a feature cannot look ahead; only the labels of a training set can"


@dataclass(frozen=True)
class Setting:
    """What an output's features mean by a bar and by the exchange."""

    bar_triggers: int
    calendar: str
    window_bytes_max: int
    bar_ns: int = 0
    """0 where a trade closes a bar."""
    is_from_open: bool = False
    is_filled: bool = False


def raw_inputs(bar_triggers: int, is_filled: bool = False) -> dict[str, Expr]:
    """Empty bars have no prices until an instrument's first trade."""

    def field(mask: int, index: int, name: str) -> Expr:
        own = mask if name in AMOUNTS else 0
        is_never_null = mask != triggers.TOP_OF_BOOK and not (is_filled and mask == bar_triggers)
        return source(readings.field, mask, detail=index, is_never_null=is_never_null, counts_once=own)

    def fields(mask: int, *names: str) -> dict[str, Expr]:
        return {name: field(mask, index, name) for index, name in enumerate(names)}

    return {
        **fields(triggers.VOLUME_TRADE, "price", "size"),
        "venue_side": field(triggers.VOLUME_TRADE, SIDE, "venue_side"),
        **fields(triggers.LAST_TRADE, "last"),
        **fields(triggers.TOP_OF_BOOK, "bid", "bid_size", "ask", "ask_size"),
        **fields(bar_triggers, "open", "high", "low", "close", "volume"),
        **status_inputs(),
        "null": NULL,
    }


def builtins(setting: Setting) -> dict[str, Callable[..., Expr]]:
    """Each takes its arguments in the order of its entry in the library."""
    time = partial(ambient, timelike=Timelike.TIME)
    return {
        "abs": partial(apply, arithmetic.magnitude),
        "floor": partial(apply, arithmetic.round_down),
        "sqrt": partial(apply, arithmetic.square_root),
        "log": partial(apply, arithmetic.logarithm),
        "exp": partial(apply, arithmetic.exponential),
        "sin": partial(apply, arithmetic.sine),
        "atan": partial(apply, arithmetic.arctangent),
        "asin": partial(apply, arithmetic.arcsine),
        "acos": partial(apply, arithmetic.arccosine),
        "tanh": partial(apply, arithmetic.hyperbolic_tangent),
        "max": lambda *series: reduce(partial(apply, arithmetic.greatest), series),
        "min": lambda *series: reduce(partial(apply, arithmetic.least), series),
        "where": partial(apply, arithmetic.where),
        "fill_null": partial(apply, arithmetic.fill_null),
        "when": partial(apply, arithmetic.when),
        "sample": sample,
        "latest": partial(recent, index=0),
        "counted": counted,
        "lag": lambda x, n: as_lag_of(
            x, over_duration(setting, timed.timed_lag, n, x) if n.is_duration else lag(x, n)
        ),
        "smooth": lambda x, n, weight: recurrence(recurrences.smooth, x, count(n), share(weight)),
        "accumulate": partial(over_period, recurrences.accumulate),
        "running_max": partial(over_period, recurrences.running_max),
        "past_mean": past_mean,
        "hold": hold,
        "bucket_imbalance": bucket_imbalance,
        "seconds": lambda duration: constant(duration_of(duration) / SECOND_NS, duration.axes),
        "book_price": partial(ask_book, book.PRICE_AT, count),
        "book_size": partial(ask_book, book.SIZE_AT, count),
        "depth": partial(ask_book, book.DEPTH, count),
        "depth_within": partial(ask_book, book.DEPTH_WITHIN, positive),
        "fill_price": partial(ask_book, book.FILL_PRICE, positive),
        "book_levels": lambda side: ask_book(book.LEVEL_COUNT, positive, side, constant(1)),
        "book_orders": partial(ask_book, book.ORDERS_AT, count),
        "size_added": partial(ask_flow, book.ADDED),
        "size_cancelled": partial(ask_flow, book.CANCELLED),
        "size_executed": partial(ask_flow, book.EXECUTED),
        "microseconds": partial(time, readings.microseconds),
        "local_time": partial(time, readings.local_seconds),
        "session": partial(ambient, readings.session),
        "month": lambda: look_up(calendar.months(), local_day()),
        "session_open": lambda: as_time(session_edge(setting, 0)),
        "session_close": lambda: as_time(session_edge(setting, 1)),
    }


def count(n: Expr, least: int = 1) -> Expr:
    if n.is_duration:
        raise ArgumentError("this takes a count, not a duration")
    if n.value is None:
        raise ArgumentError("a window or count must be a constant, not a series")
    if n.value.min() < 0 == least:
        raise ArgumentError(NO_LOOKING_AHEAD)
    for value in n.value.flat:
        if not (least <= value <= WINDOW_MAX and value == int(value)):
            raise ArgumentError(
                f"a count must be a whole number from {least} to {WINDOW_MAX:,}, not {value:.10g}"
            )
    return n


def positive(x: Expr) -> Expr:
    if x.value is None or x.is_duration or not (x.value > 0).all():
        raise ArgumentError("this takes a constant above zero")
    return x


def whole(x: Expr, name: str) -> Expr:
    if x.value is None or x.is_duration or not ((x.value >= 0) & (x.value % 1 == 0)).all():
        raise ArgumentError(f"{name} must be a constant whole number, and not below 0")
    return x


def share(x: Expr) -> Expr:
    if x.value is not None and not x.is_duration and ((x.value < 0) | (x.value > 1)).any():
        raise ArgumentError("a weight or decay must be from 0 to 1")
    return x


def duration_of(window: Expr) -> Any:
    if window.value is None or not window.is_duration:
        raise ArgumentError("this takes a duration, such as '30s'")
    if window.value.min() < DURATION_MIN_NS or window.value.max() > DURATION_MAX_NS:
        raise ArgumentError("a duration must be from '1ms' to '366d'")
    return window.value


def with_step(window: Expr, step: Expr) -> Expr:
    """The duration, as a window whose start moves in hops of `step`."""
    if step.axes or (duration_of(window) % duration_of(step)).any():
        raise ArgumentError("the window must be a whole number of steps, as in '1d' with step='1m'")
    return constant(duration_of(window), window.axes, True, int(duration_of(step)))


def longest(n: Expr) -> int:
    assert n.value is not None
    return int(n.value.max())


def sample(x: Expr, on: Expr) -> Expr:
    own = x.counts_once & on.moves if x.counts_once & on.moves == on.moves else 0
    traits = {"moves": moving(on).moves, "changes": on.moves, "guards": on.guards, "counts_once": own}
    return derive(Form.SAMPLE, number(x), **traits)


def recurrence(op: Primitive, x: Expr, *operands: Expr, buffer_words: int = 0) -> Expr:
    """Only `x` makes it step, or a sum would take a value again whenever its period moved."""
    x = gated(x)
    operands = tuple(sample(y, x) if y.moves & ~x.moves else number(y) for y in operands)
    return stateful(op, x, x, *operands, detail=buffer_words)


def over_period(op: Primitive, x: Expr, period: Expr) -> Expr:
    """A period of the clock, such as the session, also ends while x stands still."""
    if period.moves or not period.changes:
        return recurrence(op, x, period)
    x = gated(x)
    return stateful(op, x, pulse(x, x.moves), period, expires=True)


def recent(x: Expr, index: int) -> Expr:
    return x if index == 0 and x.is_never_null else pick(recurrence(recurrences.recent, x), index)


def counted(x: Expr) -> Expr:
    return apply(arithmetic.when, recent(x, 0), recent(x, 2))


def over_count(op: Primitive, x: Expr, *operands: Expr) -> Expr:
    """The first constant among the operands is the count."""
    return stateful(op, x, derive(Form.HISTORY, x), *operands)


def over_duration(
    setting: Setting, op: Primitive, window: Expr, *series: Expr, options: Iterable[Expr] = ()
) -> Expr:
    """With a step, all the events of a hop are given one instant, and so share one item."""
    series = tuple(map(gated, series))
    instants = [ambient(readings.event_instant), ambient(readings.latest_instant)]
    if window.detail:
        instants = [apply(readings.hop_end, instant, constant(window.detail)) for instant in instants]
    start = apply(readings.window_start, instants[1], constant(duration_of(window), window.axes))
    words_max = constant(1 << (setting.window_bytes_max // 8).bit_length() - 1)
    operands = *(pulse(x, x.moves) for x in series), *options, instants[0], start, words_max
    return stateful(op, series[0], *operands, detail=queues.BUFFER_ITEMS * ITEM_WORDS[op], expires=True)


def extent_of(window: Expr) -> tuple[int, int]:
    """The longest duration and the step, in ns, of what `over_duration` made."""
    instant, duration = window.inputs[-2].inputs
    return longest(duration), longest(instant.inputs[1]) if instant.inputs else 1


def lag(x: Expr, n: Expr) -> Expr:
    if not n.axes and longest(count(n, least=0)) <= 1:
        return recent(x, longest(n))
    return over_count(windows.lag, gated(x), count(n, least=0))


def as_lag_of(x: Expr, lagged: Expr) -> Expr:
    """An earlier trade's price is still a trade's own."""
    return rebuilt(lagged, lagged.inputs, counts_once=x.counts_once & lagged.moves)


def past_mean(x: Expr, slot: Expr, slots: Expr) -> Expr:
    if longest(count(slots)) > SEASON_SLOTS_MAX:
        raise ArgumentError(f"a season has at most {SEASON_SLOTS_MAX:,} slots")
    return recurrence(recurrences.past_mean, x, slot, buffer_words=2 * longest(slots))


def hold(price: Expr, *rules: Expr) -> Expr:
    if any(rule.is_duration for rule in rules):
        raise ArgumentError("this needs a number, not a duration")
    return recurrence(recurrences.hold, price, *(sample(rule, price) for rule in rules))


def bucket_imbalance(side: Expr, size: Expr, bucket_volume: Expr, n: Expr) -> Expr:
    operands = size, positive(bucket_volume), count(n)
    return recurrence(recurrences.vpin, side, *operands, buffer_words=longest(n))


def ask_book(question: int, check: Callable[[Expr], Expr], side: Expr, parameter: Expr) -> Expr:
    query = BookQuery(question, book_side(side))
    return source(Form.HOST_OP, triggers.TOP_OF_BOOK, check(parameter), detail=query)


def ask_flow(flow: int, side: Expr) -> Expr:
    """It does not step on quotes, which would repeat it."""
    query = BookQuery(book.FLOW, book_side(side))
    return source(Form.HOST_OP, triggers.BOOK_MESSAGE, constant(flow), detail=query)


def book_side(side: Expr) -> int:
    if side.value is None or side.axes or side.is_duration or abs(side.value) != 1:
        raise ArgumentError("the side of a book is BID or ASK")
    return int(side.value)


def look_up(table: calendar.DayTable, day: Expr) -> Expr:
    return derive(arithmetic.look_up, day, detail=table)


def local_day() -> Expr:
    return apply(arithmetic.divide, ambient(readings.local_seconds), constant(calendar.DAY_S))


def as_time(x: Expr) -> Expr:
    return rebuilt(x, x.inputs, timelike=Timelike.TIME)


def session_edge(setting: Setting, edge: int) -> Expr:
    """The start (0) or end (1) of the session's regular hours: for crypto and forex, the whole day."""
    day = ambient(readings.session)
    midnight = apply(arithmetic.add, day, constant(edge))
    whole_day = apply(arithmetic.multiply, midnight, constant(calendar.DAY_S))
    regular = look_up(calendar.regular_hours(setting.calendar)[edge], day)
    return apply(arithmetic.where, ambient(readings.in_utc_session), whole_day, regular)

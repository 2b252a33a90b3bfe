"""Longer bars than an output's own: sessions, the opening range, or any length.

Each field reads trades and the output's bars. Seen from a bar's row the trades drop out, as all pulses of
ticks do, so that there it is joined from bars alone.
"""

from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from warptape.kernels import triggers
from warptape.kernels.array_types import Ints
from warptape.kernels.features import builtins
from warptape.kernels.features.builtins import NULL, Setting, duration_of
from warptape.kernels.features.calendar import DAY_S, session_offsets, usual_hours_s, zone_offsets
from warptape.kernels.features.expression import (
    ArgumentError,
    Expr,
    Form,
    ambient,
    apply,
    constant,
    derive,
    pick,
    pulse,
    rebuilt,
    source,
)
from warptape.kernels.features.operators import (
    ONE,
    ZERO,
    add,
    both,
    either,
    floor_divide,
    is_false,
    multiply,
    subtract,
)
from warptape.kernels.features.spec import DAY_NS, WEEK_NS, length_text
from warptape.kernels.primitives import arithmetic, periods, readings
from warptape.kernels.records import SECOND_NS

Bar = dict[str, Expr]
FIELDS = ("open", "high", "low", "close", "volume")
_DAYS_AFTER_MONDAY = 3  # of 1 January 1970

_where, _fill_null = partial(apply, arithmetic.where), partial(apply, arithmetic.fill_null)
_less, _equal = partial(apply, arithmetic.less_exactly), partial(apply, arithmetic.equal_exactly)


def resampling_functions(setting: Setting) -> dict[str, Callable[..., Bar]]:
    return {
        "resample": partial(resample, setting),
        "today": partial(today, setting),
        "opening_range": partial(opening_range, setting),
    }


def resample(setting: Setting, duration: Expr, extended: Expr) -> Bar:
    is_of_days = _lengths_ns(setting, duration) >= DAY_NS
    if is_of_days.any() != is_of_days.all():
        raise ArgumentError("the lengths of one grid must all be shorter than a day, or all be whole days")
    is_in = _counts(setting, duration, extended)
    return _joined(setting, _period(setting, duration), is_in, bool(is_of_days.all()), is_past=True)


def today(setting: Setting, extended: Expr) -> Bar:
    return _in_session(setting, _counts(setting, constant(DAY_NS, is_duration=True), extended))


def opening_range(setting: Setting, duration: Expr) -> Bar:
    lengths_ns = _lengths_ns(setting, duration)
    if (lengths_ns % SECOND_NS).any() or lengths_ns.max() >= DAY_NS:
        raise ArgumentError("an opening range is a whole number of seconds, and shorter than a day")
    start, end = ambient(readings.local_seconds), _end_s(setting)
    opening = builtins.session_edge(setting, 0)
    closing = add(opening, constant(lengths_ns // SECOND_NS, duration.axes))
    touches = both(both(_less(opening, end), _less(start, closing)), _in_hours(setting, ZERO))
    sticks_out = either(_less(start, opening), _less(closing, end))
    across_edge = _in_session(setting, both(touches, sticks_out))["close"]
    is_whole = _fill_null(multiply(across_edge, ZERO), ONE)
    # A bar that ends with the range shows it, but a tick in its last second does not.
    shows_at_end = _where(_is_bar(setting), constant(setting.bar_ns >= SECOND_NS), ZERO)
    is_known = both(_less(closing, add(end, shows_at_end)), is_whole)
    return {name: _where(is_known, x, NULL) for name, x in _in_session(setting, touches).items()}


def kept_to_bars(x: Expr, bar_triggers: int, *, needs_a_bar: bool = True) -> Expr:
    """x at each close, if ticks move it only through longer bars; and otherwise x as it is.

    Unless it also reads a bar of the output's own, it would then step more often than it did.
    """
    sources, seen, pending = 0, set(), [x]
    while pending:
        if (part := pending.pop()) not in seen and part.op is not periods.in_period:
            seen.add(part)
            is_source = part.op in (Form.HOST_OP, Form.SAMPLE) or not part.inputs
            sources |= part.moves * is_source
            pending += () if is_source else part.inputs
    is_of_bars = sources == bar_triggers or not (sources or needs_a_bar)
    return source(Form.SAMPLE, bar_triggers, x, detail=0) if is_of_bars and x.moves & ~bar_triggers else x


def _lengths_ns(setting: Setting, duration: Expr) -> Ints:
    lengths_ns: Ints = duration_of(duration).astype(np.int64)
    for length_ns in map(int, lengths_ns.flat):
        if length_ns > DAY_NS and length_ns % DAY_NS:
            raise ArgumentError("a length of over a day must be a whole number of days")
        is_cut_at_sessions = setting.is_from_open and setting.bar_ns < DAY_NS <= length_ns
        if setting.bar_ns and length_ns % setting.bar_ns and not is_cut_at_sessions:
            raise ArgumentError(
                f"{length_text(length_ns)} cannot be joined from bars of {length_text(setting.bar_ns)}: "
                "set `bar` to a length that divides it"
            )
    return lengths_ns


def _period(setting: Setting, duration: Expr) -> Expr:
    """It rises where a bar of that length would begin."""
    session, lengths_ns = ambient(readings.session), _lengths_ns(setting, duration)
    by_lane = partial(constant, axes=duration.axes)
    if lengths_ns.min() >= DAY_NS:
        shifts = np.where(lengths_ns % WEEK_NS, 0, _DAYS_AFTER_MONDAY)
        return floor_divide(add(session, by_lane(shifts)), by_lane(lengths_ns // DAY_NS))
    from_1970 = apply(readings.hop_number, ambient(readings.event_instant), by_lane(lengths_ns))
    if not setting.is_from_open or not (SECOND_NS % lengths_ns).any():
        return from_1970
    if (lengths_ns % SECOND_NS).any():
        raise ArgumentError("counted from the open, this takes a whole number of seconds")
    since_open_s = subtract(ambient(readings.local_seconds), builtins.session_edge(setting, 0))
    in_session = floor_divide(since_open_s, by_lane(lengths_ns // SECOND_NS))
    from_open = add(multiply(session, constant(4 * DAY_S)), in_session)
    return _where(ambient(readings.in_utc_session), from_1970, from_open)


def _counts(setting: Setting, duration: Expr, extended: Expr) -> Expr:
    """Whether a step is part of a bar of that length."""
    is_in = both(_in_hours(setting, extended), _fits(setting, duration))
    if not extended.value and 0 < setting.bar_ns < DAY_NS and _lies_across_hours(setting):
        raise ArgumentError(
            f"bars of {length_text(setting.bar_ns)} lie across the open or close of {setting.calendar}, so "
            "regular hours cannot be cut from them. Give extended=1 for all hours, which changes nothing for "
            "crypto and forex; or set a shorter `bar`, and read the longer ones with resample"
        )
    return is_in


def _lies_across_hours(setting: Setting) -> bool:
    """Whether the output's bars do so on an ordinary day, in summer or in winter."""
    hours_s = np.array(usual_hours_s(setting.calendar))
    origins_s = hours_s[:1] if setting.is_from_open else zone_offsets(setting.calendar)[1][-2:]
    return bool(((hours_s - origins_s[:, None]) * SECOND_NS % setting.bar_ns).any())


def _in_hours(setting: Setting, extended: Expr) -> Expr:
    """A bar counts if it reaches into regular hours. A vendor's daily bar stands at its midnight."""
    if extended.axes or extended.is_duration or extended.value not in (0, 1):
        raise ArgumentError("extended is 0 or 1")
    if extended.value:
        return ONE
    now = ambient(readings.local_seconds)
    opening, closing = (builtins.session_edge(setting, edge) for edge in (0, 1))
    is_daily = both(_is_bar(setting), _equal(now, multiply(ambient(readings.session), constant(DAY_S))))
    is_open = both(_less(opening, _end_s(setting)), _less(now, closing))
    return either(is_daily, _fill_null(is_open, ZERO))


def _is_bar(setting: Setting) -> Expr:
    return ambient(readings.fires, detail=setting.bar_triggers) if setting.bar_ns else ZERO


def _end_s(setting: Setting) -> Expr:
    """The whole second of the wall clock by which a step is over. A vendor's bar may be longer than `bar`."""
    offset_s = builtins.look_up(session_offsets(setting.calendar), ambient(readings.session))
    utc_s = floor_divide(add(ambient(readings.microseconds), constant(999_999)), constant(1_000_000))
    of_bar = add(utc_s, _where(ambient(readings.in_utc_session), ZERO, offset_s))
    return _where(_is_bar(setting), of_bar, add(ambient(readings.local_seconds), ONE))


def _fits(setting: Setting, duration: Expr) -> Expr:
    """Whether a step is no longer than that. A vendor's day may end at midnight in any zone."""
    lengths_ns = _lengths_ns(setting, duration)
    rounding_s = np.where(lengths_ns % SECOND_NS, 3, 1)
    too_long_s = lengths_ns // SECOND_NS + np.where(lengths_ns >= DAY_NS, DAY_S, rounding_s)
    span_s = subtract(_end_s(setting), ambient(readings.local_seconds))
    return _less(span_s, constant(too_long_s, duration.axes))


def _in_session(setting: Setting, is_in: Expr) -> Bar:
    return _joined(setting, ambient(readings.session), is_in, True, is_past=False)


def _joined(setting: Setting, period: Expr, is_in: Expr, is_of_sessions: bool, *, is_past: bool) -> Bar:
    """A bar that a trade closes may lie across sessions, so with such bars only the trades are read."""
    inputs = builtins.raw_inputs(setting.bar_triggers, setting.is_filled)
    bars = setting.bar_triggers if setting.bar_ns else 0
    kinds = {
        triggers.ANY_TRADE: periods.AT_TRADE,
        triggers.TOP_OF_BOOK: periods.AT_QUOTE,
        bars: periods.AT_BAR,
    }
    event = reduce(_fill_null, (pulse(constant(kind), mask) for mask, kind in kinds.items() if mask))
    ends_idle = is_false(ambient(readings.in_utc_session)) if is_of_sessions else ZERO
    found = {}
    for index, name in enumerate(FIELDS):
        sources = [inputs["size" if name == "volume" else "last"], *[inputs[name]] * bool(bars)]
        x = _where(is_in, reduce(_fill_null, (pulse(each, each.moves) for each in sources)), NULL)
        operands = event, x, period, constant(index), constant(is_past), ends_idle
        joined = derive(periods.in_period, *operands, changes=event.moves)
        value = pick(joined, 1)
        found[name] = rebuilt(value, value.inputs, guards=frozenset({(event.moves, pick(joined, 0))}))
    return found

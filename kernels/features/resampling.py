"""Longer bars than an output's own: sessions, the opening range, or any length.

Each field reads trades and the output's bars. Seen from a bar's row the trades drop out, as all pulses of
ticks do, so that there it is joined from bars alone.
"""

from collections.abc import Callable
from functools import partial, reduce

from warptape.kernels import triggers
from warptape.kernels.features import builtins
from warptape.kernels.features.builtins import NULL, Setting, duration_of
from warptape.kernels.features.calendar import DAY_S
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
    length_ns = _length_ns(setting, duration)
    period = _period(setting, length_ns)
    return _joined(setting, period, _in_hours(setting, extended), length_ns >= DAY_NS, is_past=True)


def today(setting: Setting, extended: Expr) -> Bar:
    _length_ns(setting, constant(DAY_NS, is_duration=True))
    return _joined(setting, ambient(readings.session), _in_hours(setting, extended), True, is_past=False)


def opening_range(setting: Setting, duration: Expr) -> Bar:
    if (length_ns := _length_ns(setting, duration)) % SECOND_NS or length_ns >= DAY_NS:
        raise ArgumentError("an opening range is a whole number of seconds, and shorter than a day")
    opening, now = builtins.session_edge(setting, 0), ambient(readings.local_seconds)
    left_s = subtract(add(opening, constant(length_ns // SECOND_NS)), add(now, _span_s(setting)))
    is_in = both(both(is_false(_less(now, opening)), is_false(_less(left_s, ZERO))), _in_hours(setting, ZERO))
    # A bar that ends with the range shows it, but a tick in its last second does not.
    is_over = _less(left_s, _where(_is_bar(setting), constant(setting.bar_ns >= SECOND_NS), ZERO))
    bar = _joined(setting, ambient(readings.session), is_in, True, is_past=False)
    return {name: _where(is_over, x, NULL) for name, x in bar.items()}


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


def _length_ns(setting: Setting, duration: Expr) -> int:
    if duration.axes:
        raise ArgumentError("this takes one duration, not a grid")
    length_ns = int(duration_of(duration))
    if length_ns > DAY_NS and length_ns % DAY_NS:
        raise ArgumentError("a length of over a day must be a whole number of days")
    is_cut_at_sessions = setting.is_from_open and setting.bar_ns < DAY_NS <= length_ns
    if setting.bar_ns and length_ns % setting.bar_ns and not is_cut_at_sessions:
        raise ArgumentError(
            f"{length_text(length_ns)} cannot be joined from bars of {length_text(setting.bar_ns)}: "
            "set `bar` to a length that divides it"
        )
    return length_ns


def _period(setting: Setting, length_ns: int) -> Expr:
    """It rises where a bar of that length would begin."""
    session = ambient(readings.session)
    if length_ns >= DAY_NS:
        shift = 0 if length_ns % WEEK_NS else _DAYS_AFTER_MONDAY
        return floor_divide(add(session, constant(shift)), constant(length_ns // DAY_NS))
    from_1970 = apply(readings.hop_number, ambient(readings.event_instant), constant(length_ns))
    if not setting.is_from_open or not SECOND_NS % length_ns:
        return from_1970
    if length_ns % SECOND_NS:
        raise ArgumentError("counted from the open, this takes a whole number of seconds")
    since_open_s = subtract(ambient(readings.local_seconds), builtins.session_edge(setting, 0))
    in_session = floor_divide(since_open_s, constant(length_ns // SECOND_NS))
    from_open = add(multiply(session, constant(4 * DAY_S)), in_session)
    return _where(ambient(readings.in_utc_session), from_1970, from_open)


def _in_hours(setting: Setting, extended: Expr) -> Expr:
    """A bar counts if it reaches into regular hours. A vendor's daily bar stands at its midnight."""
    if extended.value is None or extended.axes or extended.is_duration:
        raise ArgumentError("extended is 0 or 1")
    if extended.value:
        return ONE
    now = ambient(readings.local_seconds)
    opening, closing = (builtins.session_edge(setting, edge) for edge in (0, 1))
    is_daily = both(_is_bar(setting), _equal(now, multiply(ambient(readings.session), constant(DAY_S))))
    is_open = both(_less(opening, add(now, _span_s(setting))), _less(now, closing))
    return either(is_daily, _fill_null(is_open, ZERO))


def _is_bar(setting: Setting) -> Expr:
    return ambient(readings.fires, detail=setting.bar_triggers) if setting.bar_ns else ZERO


def _span_s(setting: Setting) -> Expr:
    """How many seconds of the wall clock a step lies in."""
    return _where(_is_bar(setting), constant(max(setting.bar_ns // SECOND_NS, 1)), ONE)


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

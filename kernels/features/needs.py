"""What features need of their input, so that a run can say what is missing."""

import logging
from collections.abc import Mapping
from functools import cache

from warptape.kernels.features.expression import Expr, walk
from warptape.kernels.features.spec import OutputSpec
from warptape.kernels.primitives import arithmetic, periods, readings, recurrences
from warptape.kernels.primitives.feedback import Feedback
from warptape.kernels.triggers import (
    ANY_TRADE,
    AUCTION_IMBALANCE,
    BAR_END,
    BOOK_MESSAGE,
    EVERY_STEP,
    PRICE_BANDS,
    TOP_OF_BOOK,
)

log = logging.getLogger(__name__)

_NAMES_MAX = 12
_EVENTS_OF = {
    TOP_OF_BOOK: "quotes",
    BOOK_MESSAGE: "orders",
    PRICE_BANDS: "price bands",
    AUCTION_IMBALANCE: "imbalances",
}
_ROWS_NEED = {
    "event": "trades, quotes, bars or book messages",
    "trade": "trades",
    "quote": "quotes or book messages",
    "book": "book messages",
    "bar": "a bar to close",
    "status": "halts, price bands or imbalances",
}


def first_on_wall_clock(features: Mapping[str, Expr]) -> str | None:
    """The name of a feature that reads sessions or local time, and so depends on the zone of the input."""
    for name, feature in features.items():
        if any(x.op in (readings.local_seconds, readings.session) for x in walk([feature])):
            return name
    return None


def warn_of_no_rows(output: OutputSpec) -> None:
    need = _ROWS_NEED[output.on]
    if output.on == "bar" and output.bar_rule:
        need = f"trades that close a bar of {output.bar_rule!r}"
    log.warning("the output %r has no rows: with on = %r, a row needs %s", output.name, output.on, need)


def warn_of_unmoved(features: Mapping[str, Expr], triggers_seen: int) -> None:
    """Name the features that an input with only these classes of step can never move."""
    seen = triggers_seen & EVERY_STEP & ~BAR_END

    @cache
    def has_value(x: Expr) -> bool:
        if x.value is not None:
            return bool((x.value == x.value).any())
        if x.op is arithmetic.fill_null:
            return any(map(has_value, x.inputs))
        if x.op is arithmetic.where:
            return has_value(x.inputs[0]) and any(map(has_value, x.inputs[1:]))
        needed = x.inputs[:1] if x.op is recurrences.hold or isinstance(x.op, Feedback) else x.inputs
        needed = x.inputs[:2] if x.op is periods.in_period else needed
        return bool(x.is_arithmetic or not x.moves or x.moves & seen) and all(map(has_value, needed))

    unmoved = {name: x for name, x in features.items() if x.moves and not (x.moves & seen and has_value(x))}
    if not unmoved or not seen:
        return
    sources = (x for x in walk(unmoved.values()) if x.moves and not any(each.moves for each in x.inputs))
    lacking = {x.moves for x in sources if not x.moves & seen}
    kinds = {_EVENTS_OF.get(mask, "trades" if mask & ANY_TRADE else "bars") for mask in lacking}
    names = [*unmoved][:_NAMES_MAX] + [f"and {len(unmoved) - _NAMES_MAX} more"] * (len(unmoved) > _NAMES_MAX)
    log.warning(
        "the input has no %s, so it can never move: %s",
        " or ".join(sorted(kinds)) or "events of the right kind",
        ", ".join(names),
    )

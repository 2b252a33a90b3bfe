"""One field of a long bar, such as a session's high, from trades or else from shorter bars."""

import math
from math import inf, nan

from warptape.kernels.primitives.portable import Pointer, primitive
from warptape.kernels.records import HIGH, LOW, OPEN, VOLUME

AT_QUOTE, AT_TRADE, AT_BAR = 0.0, 1.0, 2.0


@primitive(-inf, nan, nan, -inf)
def in_period(
    state: Pointer, event: float, x: float, period: float, field: float, is_past: float, ends_idle: float
) -> tuple[float, float]:
    """1 or null for whether it has stepped, and the value: so far, or of the last whole period that had one.

    Bars count only in a period without trades. Without trades a quote ends a period only if that `ends_idle`,
    as its last bar may be yet to come.
    """
    current, value, past, traded = state[0], state[1], state[2], state[3]
    stepped = nan
    if period > current and (event != AT_QUOTE or traded > -inf or ends_idle > 0.0):
        if not math.isnan(value):
            past = value
            stepped = 1.0 if is_past > 0.0 else nan
        current, value = period, nan
    if period == current and not math.isnan(x) and (event == AT_TRADE or period > traded):
        if math.isnan(value):
            value = x
        elif field == VOLUME:
            value += x
        elif field != OPEN and (field != HIGH or x > value) and (field != LOW or x < value):
            value = x
        stepped = stepped if is_past > 0.0 else 1.0
    traded = period if event == AT_TRADE and period > traded else traded
    state[0], state[1], state[2], state[3] = current, value, past, traded
    return stepped, past if is_past > 0.0 else value

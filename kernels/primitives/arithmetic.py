"""Operations without state. Null is NaN, it spreads, and no result is infinite."""

import math
from math import inf, nan

from warptape.kernels.primitives.portable import Pointer, portable, primitive
from warptape.kernels.records import SECOND_NS, TIME_MIN_NS

DAYS_BEFORE_1970 = -TIME_MIN_NS // (86_400 * SECOND_NS) + 400
"""Those that tables of days have. A year's bar may start before the earliest time."""
WHOLE_FROM = 2.0**52
"""Every float this large is a whole number."""
TIE_TOLERANCE = 1e-9
"""Relative. Decimal prices are not exact in binary, so a two-cent spread is seldom exactly 0.02."""


@portable
def finite(x: float) -> float:
    return x if abs(x) < inf else nan


@portable
def tie_width(x: float, y: float) -> float:
    return TIE_TOLERANCE * abs(x if abs(x) > abs(y) else y)


@portable
def ties(x: float, y: float) -> bool:
    return abs(x - y) <= tie_width(x, y)


@portable
def truth(holds: bool, x: float, y: float) -> float:
    return nan if math.isnan(x) | math.isnan(y) else (1.0 if holds else 0.0)


@primitive()
def add(x: float, y: float) -> float:
    return finite(x + y)


@primitive()
def subtract(x: float, y: float) -> float:
    return finite(x - y)


@primitive()
def multiply(x: float, y: float) -> float:
    return finite(x * y + 0.0)  # adding zero turns -0 into 0


@primitive()
def divide(x: float, y: float) -> float:
    return finite(x / y + 0.0)


@primitive()
def power(x: float, y: float) -> float:
    return nan if math.isnan(x) | math.isnan(y) else finite(x**y)


@primitive()
def magnitude(x: float) -> float:
    return abs(x)


@primitive()
def round_down(x: float) -> float:
    return float(math.floor(x)) if abs(x) < WHOLE_FROM else x


@primitive()
def square_root(x: float) -> float:
    return math.sqrt(x) if x >= 0.0 else nan


@primitive()
def logarithm(x: float) -> float:
    return math.log(x) if x > 0.0 else nan


@primitive()
def exponential(x: float) -> float:
    return math.exp(x) if x < 709.78 else nan


@primitive()
def sine(x: float) -> float:
    return math.sin(x)


@primitive()
def arctangent(x: float) -> float:
    return math.atan(x)


@primitive()
def arcsine(x: float) -> float:
    return math.asin(x) if abs(x) <= 1.0 else nan


@primitive()
def arccosine(x: float) -> float:
    return math.acos(x) if abs(x) <= 1.0 else nan


@primitive()
def hyperbolic_tangent(x: float) -> float:
    return math.tanh(x)


@primitive()
def greatest(x: float, y: float) -> float:
    return x if (x > y) | math.isnan(x) else y


@primitive()
def least(x: float, y: float) -> float:
    return x if (x < y) | math.isnan(x) else y


@primitive()
def less(x: float, y: float) -> float:
    return truth(y - x > tie_width(x, y), x, y)


@primitive()
def equal(x: float, y: float) -> float:
    return truth(ties(x, y), x, y)


@primitive()
def less_exactly(x: float, y: float) -> float:
    return truth(x < y, x, y)


@primitive()
def equal_exactly(x: float, y: float) -> float:
    return truth(x == y, x, y)


@primitive()
def where(condition: float, x: float, y: float) -> float:
    return nan if math.isnan(condition) else (x if condition != 0.0 else y)


@primitive()
def fill_null(x: float, fallback: float) -> float:
    return fallback if math.isnan(x) else x


@primitive()
def when(ready: float, x: float) -> float:
    return nan if math.isnan(ready) else x


@primitive()
def look_up(table: Pointer, size: int, day: float) -> float:
    index = day + DAYS_BEFORE_1970
    return table[int(index)] if index >= 0.0 and index < size else nan

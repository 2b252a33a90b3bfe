"""What each function that looks ahead makes of its stretch of a series, for many rows at once."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from warptape.kernels.array_types import Floats, Ints
from warptape.kernels.primitives.arithmetic import TIE_TOLERANCE
from warptape.kernels.records import SECOND_NS
from warptape.research.labels.horizons import Stretch
from warptape.research.labels.paths import GREATEST, LEAST, SQUARED_RETURNS, SUM, combined, first_reaching


class Touch(NamedTuple):
    touch: Floats
    """1 at the upper barrier, -1 at the lower, and 0 at the horizon."""
    returns: Floats
    seconds: Floats


def first_touch(stretch: Stretch, upper: Floats, lower: Floats) -> Touch:
    start, paths = stretch.start.values, stretch.paths

    def first_at(sign: int, barrier: Floats) -> Ints:
        levels = sign * start + abs(start) * barrier
        return first_reaching(paths, sign, levels - TIE_TOLERANCE * abs(levels))

    ups, downs = first_at(1, upper), first_at(-1, lower)
    at = np.minimum(ups, downs)
    is_touched = at < paths.stops
    step, _ = stretch.steps.take(paths.slots, at)
    found = (
        np.sign(downs - ups),
        (np.where(is_touched, step["value"], stretch.end.values) - start) / start,
        (np.where(is_touched, step["ts"], stretch.end.ts) - stretch.start.ts) / SECOND_NS,
    )
    has_barriers = (upper > 0) & (lower > 0) & (abs(start) > 0)
    return Touch(*(np.where(has_barriers, each, np.nan) for each in found))


def _diff(stretch: Stretch) -> Floats:
    return stretch.end.values - stretch.start.values


def _direction(stretch: Stretch) -> Floats:
    tolerance = 0 if stretch.is_of_times else TIE_TOLERANCE
    is_tie = abs(_diff(stretch)) <= tolerance * np.maximum(abs(stretch.start.values), abs(stretch.end.values))
    return np.where(is_tie, 0, np.sign(_diff(stretch)))


def _extreme(how: int, stretch: Stretch) -> Floats:
    paths = stretch.paths
    return np.where(paths.firsts < paths.stops, combined(paths, how), stretch.end.values)


def _volatility(stretch: Stretch) -> Floats:
    paths = stretch.paths
    _, has_start_step = stretch.steps.take(paths.slots, paths.firsts - 1)
    return np.where(has_start_step, np.sqrt(combined(paths, SQUARED_RETURNS)), np.nan)


MEASURES: dict[str, Callable[[Stretch], Floats]] = {
    "return": lambda stretch: _diff(stretch) / stretch.start.values,
    "direction": _direction,
    "value": lambda stretch: stretch.end.values,
    "diff": _diff,
    "max": lambda stretch: _extreme(GREATEST, stretch),
    "min": lambda stretch: _extreme(LEAST, stretch),
    "sum": lambda stretch: combined(stretch.paths, SUM),
    "volatility": _volatility,
}

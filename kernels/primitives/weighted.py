"""Series weighed by their age: by any weights, over a length that varies, or by decay."""

import math
from math import inf, nan

from warptape.kernels.primitives.arithmetic import finite
from warptape.kernels.primitives.instants import later_of, time_at
from warptape.kernels.primitives.portable import History, Pointer, portable, primitive
from warptape.kernels.primitives.windows import past


@primitive()
def weighted_sum(table: Pointer, x: History, n: float, first: float) -> float:
    """The table has this lane's n weights from `first` on, the latest value's first."""
    if x.pushed < n:
        return nan
    total = 0.0
    for age in range(int(n)):
        total += table[int(first) + age] * past(x, age)
    return finite(total)


@primitive()
def variable_lag(x: History, span: float, n: float) -> float:
    return past(x, int(n)) if n >= 0.0 and n < span and n < x.pushed else nan


@primitive(0.0, 0.0, 0.0, nan)
def variable_mean(state: Pointer, buffer: Pointer, x: float, longest: float, n: float) -> float:
    """The buffer is a binary tree of sums, whose leaves are a ring of the values. No sum is ever reduced."""
    if math.isnan(x):
        return state[3]
    length, earlier = int(longest), int(state[0])
    slot = earlier + 1 if earlier + 1 < length else 0
    state[0], state[1] = float(slot), state[1] + (1.0 if state[1] < longest else 0.0)
    state[2] = state[2] + 1.0 if x == buffer[length + earlier] else 1.0  # how many in a row are equal
    buffer[length + slot] = x
    node = (length + slot) // 2
    while node > 0:
        buffer[node] = buffer[2 * node] + buffer[2 * node + 1]
        node = node // 2
    state[3] = nan
    if n >= 1.0 and n < state[1] + 1.0:
        first = slot + 1 - int(n)
        total = sum_of_leaves(buffer, length + (first if first > 0 else 0), length + slot + 1)
        total += sum_of_leaves(buffer, 2 * length + first, 2 * length)  # where the ring wraps
        state[3] = x if n < state[2] + 1.0 else finite(total / float(int(n)))
    return state[3]


@portable
def sum_of_leaves(tree: Pointer, first: int, stop: int) -> float:
    total = 0.0
    while first < stop:
        total += (tree[first] if first & 1 else 0.0) + (tree[stop - 1] if stop & 1 else 0.0)
        first, stop = (first + 1) // 2, stop // 2
    return total


# PAIRS is the square of the weights' sum, less the sum of their squares.
WEIGHT, PAIRS, TOTAL, MEAN, SCATTER, LATEST = range(6)


@portable
def take_in(state: Pointer, x: float, decay: float, weight: float) -> None:
    """West's update. A difference that overflows must not spoil the sums for good."""
    older, gap = state[WEIGHT] * decay, x - state[MEAN]
    share = weight / (older + weight)
    scatter = state[SCATTER] * decay + older * share * gap * gap
    if scatter < inf:
        state[WEIGHT], state[PAIRS] = older + weight, state[PAIRS] * decay * decay + 2.0 * older * weight
        state[TOTAL], state[SCATTER] = state[TOTAL] * decay + weight * x, scatter
        state[MEAN] = x if share == 1.0 else state[MEAN] + gap * share


@portable
def decayed_results(state: Pointer, decay: float, ddof: float) -> tuple[float, float, float]:
    """The sum, the mean and the variance."""
    weight = state[WEIGHT]
    if weight == 0.0:
        return nan, nan, nan
    freedom = (1.0 - ddof) * weight * weight + ddof * state[PAIRS]
    variance = finite(state[SCATTER] * weight / freedom) if freedom > 0.0 else nan
    return finite(state[TOTAL] * decay), state[MEAN], variance


@primitive(*[0.0] * 5)
def decayed(state: Pointer, x: float, decay: float, ddof: float) -> tuple[float, float, float]:
    """Each step multiplies the earlier weights by `decay`."""
    if not math.isnan(x):
        take_in(state, x, decay, 1.0)
    return decayed_results(state, 1.0, ddof)


@portable
def decay_between(earlier: float, later: float, half_life_ns: float) -> float:
    elapsed_ns = time_at(later) - time_at(earlier) if earlier != 0.0 and later != 0.0 else 0
    return 0.5 ** (float(elapsed_ns) / half_life_ns) if elapsed_ns > 0 else 1.0


@primitive(*[0.0] * 6)
def timed_decayed(
    state: Pointer, x: float, now: float, latest: float, half_life_ns: float, ddof: float
) -> tuple[float, float, float]:
    """A value weighs by its own time, so neither ties nor disorder matter. Being read changes no state."""
    if not math.isnan(x):
        weight = decay_between(now, state[LATEST], half_life_ns)
        take_in(state, x, decay_between(state[LATEST], now, half_life_ns), weight)
        state[LATEST] = later_of(state[LATEST], now)
    return decayed_results(state, decay_between(state[LATEST], latest, half_life_ns), ddof)

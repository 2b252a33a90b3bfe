"""Windows of a duration: 60 epoch-aligned buckets and the current one.

They are also run on steps that bring no value (x is null), so that old buckets expire. Nothing is
ever subtracted: the closed buckets are summed up again when they change, so there is no drift.
state[0] is the current bucket, which never goes back.
"""

import math
from math import inf, nan

from warptape.kernels.primitives.arithmetic import finite
from warptape.kernels.primitives.portable import Pointer, at, portable, primitive

BUCKETS_IN_DURATION = 60
BUCKETS = BUCKETS_IN_DURATION + 1
MOMENT_WORDS = 5  # count, means of x and y, and centred sums of xx and xy
BEFORE_TIME = -float(BUCKETS)


@portable
def slide(state: Pointer, buffer: Pointer, bucket: float, words: int, empty: float) -> bool:
    """Move the window on to `bucket`, emptying those that it opens. Returns whether it moved."""
    if bucket <= state[0]:
        return False
    opened = int(bucket - state[0]) if bucket - state[0] < BUCKETS else BUCKETS
    for age in range(opened):
        for word in range(words):
            buffer[(int(bucket) + BUCKETS - age) % BUCKETS * words + word] = empty
    state[0] = bucket
    return True


@portable
def fits(state: Pointer, x: float, bucket: float) -> bool:
    return not math.isnan(x) and bucket > state[0] - BUCKETS


@primitive(BEFORE_TIME, 0.0)
def timed_sum(state: Pointer, buffer: Pointer, x: float, bucket: float) -> float:
    closed_changed = slide(state, buffer, bucket, 1, 0.0)
    current = int(state[0]) % BUCKETS
    if fits(state, x, bucket):
        buffer[int(bucket) % BUCKETS] += x
        closed_changed |= bucket < state[0]
    if closed_changed:
        closed = 0.0
        for slot in range(BUCKETS):
            closed += buffer[slot] if slot != current else 0.0
        state[1] = closed
    return finite(state[1] + buffer[current])


@primitive(BEFORE_TIME, -inf)
def timed_max(state: Pointer, buffer: Pointer, x: float, bucket: float) -> float:
    if slide(state, buffer, bucket, 1, -inf):
        state[1] = -inf
        for slot in range(BUCKETS):
            state[1] = buffer[slot] if buffer[slot] > state[1] else state[1]
    if fits(state, x, bucket) and x > buffer[int(bucket) % BUCKETS]:
        buffer[int(bucket) % BUCKETS] = x
        state[1] = x if x > state[1] else state[1]
    return finite(state[1])


@primitive(BEFORE_TIME, nan)
def timed_lag(state: Pointer, buffer: Pointer, x: float, bucket: float) -> float:
    """The last value in or before the oldest bucket, so that on bars it reaches back just the duration."""
    if state[0] >= 0.0:
        expired = int(bucket - state[0]) if bucket - state[0] < BUCKETS else BUCKETS
        for age in range(expired):
            last = buffer[(int(state[0]) + 1 + age) % BUCKETS]
            state[1] = state[1] if math.isnan(last) else last
    slide(state, buffer, bucket, 1, nan)
    if fits(state, x, bucket):
        buffer[int(bucket) % BUCKETS] = x
    oldest = buffer[(int(state[0]) + 1) % BUCKETS]
    return state[1] if math.isnan(oldest) else oldest


@portable
def merge(into: Pointer, other: Pointer) -> None:
    """Combine two sets of moments (Chan, Golub and LeVeque)."""
    if other[0] > 0.0:
        share = other[0] / (into[0] + other[0])
        x_gap, y_gap, weight = other[1] - into[1], other[2] - into[2], into[0] * share
        into[0] += other[0]
        into[1] += x_gap * share
        into[2] += y_gap * share
        into[3] += other[3] + x_gap * weight * x_gap
        into[4] += other[4] + x_gap * weight * y_gap


@primitive(BEFORE_TIME, *[0.0] * 2 * MOMENT_WORDS)
def timed_moments(
    state: Pointer, buffer: Pointer, x: float, y: float, bucket: float
) -> tuple[float, float, float]:
    """The mean and variance of x, and its covariance with y."""
    closed, scratch = at(state, 1), at(state, 1 + MOMENT_WORDS)
    closed_changed = slide(state, buffer, bucket, MOMENT_WORDS, 0.0)
    current = int(state[0]) % BUCKETS
    if fits(state, x + y, bucket):
        scratch[0], scratch[1], scratch[2], scratch[3], scratch[4] = 1.0, x, y, 0.0, 0.0
        merge(at(buffer, int(bucket) % BUCKETS * MOMENT_WORDS), scratch)
        closed_changed |= bucket < state[0]
    if closed_changed:
        for word in range(MOMENT_WORDS):
            closed[word] = 0.0
        for slot in range(BUCKETS):
            if slot != current:
                merge(closed, at(buffer, slot * MOMENT_WORDS))
    for word in range(MOMENT_WORDS):
        scratch[word] = closed[word]
    merge(scratch, at(buffer, current * MOMENT_WORDS))
    count = scratch[0]
    if count == 0.0:
        return nan, nan, nan
    return finite(scratch[1]), finite(scratch[3] / count), finite(scratch[4] / count)

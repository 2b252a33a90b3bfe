"""Windows of a duration. Each holds the values after its `start`, in a queue with an item for each instant.

They are also run on steps that bring no value (x is null), so that old items leave. A window that would
pass `words_max` loses its oldest items early, and is null until they would have left anyway.
"""

import math
from math import nan

from warptape.kernels.primitives.arithmetic import finite
from warptape.kernels.primitives.instants import later_of
from warptape.kernels.primitives.portable import Pointer, Queue, portable, primitive
from warptape.kernels.primitives.queues import (
    COUNT,
    NEWEST,
    OLDEST,
    QUEUE_WORDS,
    count_until,
    drop_oldest,
    item,
    item_at,
    shrink,
    splice,
)
from warptape.kernels.primitives.windows import is_worn

# Words of every window's state, after its queue's.
START = QUEUE_WORDS  # it never goes back
LEFT = QUEUE_WORDS + 1  # the latest instant that has left
OWN = QUEUE_WORDS + 2
EMPTY = (0.0,) * OWN

VALUE = 1
VALUE_WORDS = 2


@portable
def must_drop(window: Queue, start: float, words_max: float) -> bool:
    state = window.state
    state[START] = later_of(state[START], start)
    return state[COUNT] > 0.0 and (
        state[OLDEST] <= state[START] or state[COUNT] * window.item_words >= words_max
    )


@portable
def drop(window: Queue) -> None:
    state = window.state
    state[LEFT] = later_of(state[LEFT], state[OLDEST])
    drop_oldest(window)


@portable
def has_overflowed(state: Pointer) -> bool:
    return state[LEFT] > state[START] and state[LEFT] != 0.0


@primitive(*EMPTY, nan)
def timed_lag(
    state: Pointer,
    buffer: Pointer,
    size: int,
    pool: Pointer,
    x: float,
    now: float,
    start: float,
    words_max: float,
) -> float:
    """The last value at or before the start."""
    window = Queue(state, buffer, size, pool, VALUE_WORDS)
    if not math.isnan(x):
        item_at(window, now)[VALUE] = x
    while must_drop(window, start, words_max):
        is_latest = later_of(state[LEFT], state[OLDEST]) == state[OLDEST]
        state[OWN] = item(window, 0)[VALUE] if is_latest else state[OWN]
        drop(window)
    shrink(window)
    return nan if has_overflowed(state) else state[OWN]


@primitive(*EMPTY)
def timed_max(
    state: Pointer,
    buffer: Pointer,
    size: int,
    pool: Pointer,
    x: float,
    now: float,
    start: float,
    words_max: float,
) -> float:
    """Only values that are above all later ones are kept, so the oldest is the greatest."""
    window = Queue(state, buffer, size, pool, VALUE_WORDS)
    if not math.isnan(x):
        stop = count_until(window, now)
        rival = stop - 1 if stop > 0 and item(window, stop - 1)[0] == now else stop
        if rival == state[COUNT] or item(window, rival)[VALUE] < x:
            first = stop
            while first > 0 and item(window, first - 1)[VALUE] <= x:
                first -= 1
            splice(window, first, stop, now)[VALUE] = x
    while must_drop(window, start, words_max):
        drop(window)
    shrink(window)
    return item(window, 0)[VALUE] if state[COUNT] > 0.0 and not has_overflowed(state) else nan


TOTAL, ROUNDING, MAGNITUDES, WEAR = range(OWN, OWN + 4)
SUM_WEAR_MAX = 1e12
"""A sum keeps its rounding errors, so it is rebuilt only when an outlier, or all but zeros, has left."""


@portable
def tally_value(state: Pointer, x: float, sign: float) -> None:
    total = state[TOTAL] + sign * x
    taken = total - state[TOTAL]
    state[ROUNDING] += (state[TOTAL] - (total - taken)) + (sign * x - taken)
    state[TOTAL] = total
    state[WEAR] += state[MAGNITUDES]
    state[MAGNITUDES] += sign * abs(x)


@primitive(*EMPTY, 0.0, 0.0, 0.0, 0.0)
def timed_sum(
    state: Pointer,
    buffer: Pointer,
    size: int,
    pool: Pointer,
    x: float,
    now: float,
    start: float,
    words_max: float,
) -> float:
    window = Queue(state, buffer, size, pool, VALUE_WORDS)
    if not math.isnan(x):
        own = item_at(window, now)
        if own[VALUE] != 0.0:
            tally_value(state, own[VALUE], -1.0)
        own[VALUE] += x
        tally_value(state, own[VALUE], 1.0)
    while must_drop(window, start, words_max):
        tally_value(state, item(window, 0)[VALUE], -1.0)
        drop(window)
    shrink(window)
    if not state[WEAR] <= SUM_WEAR_MAX * finite(state[MAGNITUDES]):
        state[TOTAL], state[ROUNDING], state[MAGNITUDES], state[WEAR] = 0.0, 0.0, 0.0, 0.0
        for index in range(int(state[COUNT])):
            tally_value(state, item(window, index)[VALUE], 1.0)
    has_begun = state[NEWEST] != 0.0
    return finite(state[TOTAL] + state[ROUNDING]) if has_begun and not has_overflowed(state) else nan


# An item of moments: its count, then the mean and centred squares of x. One of pairs goes on with those of y,
# and their centred products.
ITEM_COUNT, ITEM_X, ITEM_Y, ITEM_PRODUCTS = 1, 2, 4, 6
MOMENT_WORDS, PAIR_WORDS = 4, 8
# The window's sums. Those of x and y are each taken around an origin, as in `windows.moments`.
VALUES, X, Y, PRODUCTS = OWN, OWN + 1, OWN + 5, OWN + 9
ORIGIN, OFFSETS, SQUARES, SQUARES_WEAR = range(4)


@portable
def add_to_item(own: Pointer, place: int, x: float) -> None:
    """Welford's update, after the count has risen."""
    gap = x - own[place]
    own[place] += gap / own[ITEM_COUNT]
    own[place + 1] += gap * (x - own[place])


@portable
def tally_series(state: Pointer, sums: int, own: Pointer, place: int, sign: float) -> float:
    offset = own[place] - state[sums + ORIGIN]
    squares = own[place + 1] + own[ITEM_COUNT] * offset * offset
    state[sums + OFFSETS] += sign * own[ITEM_COUNT] * offset
    state[sums + SQUARES_WEAR] += state[sums + SQUARES] + squares
    state[sums + SQUARES] += sign * squares
    return offset


@portable
def tally_item(window: Queue, own: Pointer, sign: float) -> None:
    window.state[VALUES] += sign * own[ITEM_COUNT]
    x_offset = tally_series(window.state, X, own, ITEM_X, sign)
    if window.item_words == PAIR_WORDS:
        y_offset = tally_series(window.state, Y, own, ITEM_Y, sign)
        window.state[PRODUCTS] += sign * (own[ITEM_PRODUCTS] + own[ITEM_COUNT] * x_offset * y_offset)


@portable
def scatter(state: Pointer, sums: int) -> float:
    return finite(state[sums + SQUARES] - state[sums + OFFSETS] * state[sums + OFFSETS] / state[VALUES])


@portable
def restart_series(state: Pointer, sums: int, origin: float) -> None:
    state[sums + ORIGIN], state[sums + OFFSETS], state[sums + SQUARES] = origin, 0.0, 0.0
    state[sums + SQUARES_WEAR] = 0.0


@portable
def slide_moments(window: Queue, x: float, y: float, now: float, start: float, words_max: float) -> bool:
    """Returns whether the window has a result."""
    state, has_pairs = window.state, window.item_words == PAIR_WORDS
    if not (math.isnan(x) or math.isnan(y)):
        own = item_at(window, now)
        if own[ITEM_COUNT] > 0.0:
            tally_item(window, own, -1.0)
        own[ITEM_COUNT] += 1.0
        x_gap = x - own[ITEM_X]
        add_to_item(own, ITEM_X, x)
        if has_pairs:
            add_to_item(own, ITEM_Y, y)
            own[ITEM_PRODUCTS] += x_gap * (y - own[ITEM_Y])
        tally_item(window, own, 1.0)
    while must_drop(window, start, words_max):
        tally_item(window, item(window, 0), -1.0)
        drop(window)
    shrink(window)
    count = int(state[COUNT])
    if count == 0:
        return False
    if is_worn(state[X + SQUARES_WEAR], scatter(state, X), state[COUNT]) or (
        has_pairs and is_worn(state[Y + SQUARES_WEAR], scatter(state, Y), state[COUNT])
    ):
        state[VALUES] = 0.0
        restart_series(state, X, item(window, count - 1)[ITEM_X])
        if has_pairs:
            restart_series(state, Y, item(window, count - 1)[ITEM_Y])
            state[PRODUCTS] = 0.0
        for index in range(count):
            tally_item(window, item(window, index), 1.0)
        state[X + SQUARES_WEAR] = 0.0
        if has_pairs:
            state[Y + SQUARES_WEAR] = 0.0
    return not has_overflowed(state)


@primitive(*EMPTY, *[0.0] * 5)
def timed_moments(
    state: Pointer,
    buffer: Pointer,
    size: int,
    pool: Pointer,
    x: float,
    now: float,
    start: float,
    words_max: float,
) -> tuple[float, float]:
    """The mean and the variance."""
    if not slide_moments(Queue(state, buffer, size, pool, MOMENT_WORDS), x, x, now, start, words_max):
        return nan, nan
    return finite(state[X + ORIGIN] + state[X + OFFSETS] / state[VALUES]), abs(scatter(state, X)) / state[
        VALUES
    ]


@primitive(*EMPTY, *[0.0] * 10)
def timed_covariance(
    state: Pointer,
    buffer: Pointer,
    size: int,
    pool: Pointer,
    x: float,
    y: float,
    now: float,
    start: float,
    words_max: float,
) -> float:
    if not slide_moments(Queue(state, buffer, size, pool, PAIR_WORDS), x, y, now, start, words_max):
        return nan
    return finite(
        (state[PRODUCTS] - state[X + OFFSETS] * state[Y + OFFSETS] / state[VALUES]) / state[VALUES] + 0.0
    )

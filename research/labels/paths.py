"""Sums, extremes and first passages over the steps between each label's start and its end.

Each takes the logarithm of a path's steps for a row, however much the rows' paths overlap.
"""

from typing import NamedTuple

import numpy as np

from warptape.kernels.array_types import Floats, Ints
from warptape.kernels.native.jit import inlined, kernel, subroutine
from warptape.research.labels.timeline import Store

GREATEST, LEAST, SUM, SQUARED_RETURNS = range(4)


class Paths(NamedTuple):
    """A row's steps are those from `firsts` until `stops`. An instrument's rows should lie together."""

    steps: Store
    slots: Ints
    firsts: Ints
    stops: Ints


@kernel
def combined(paths: Paths, how: int) -> Floats:
    """Up a tree of pairs. Unlike a difference of running sums, that loses no digits to earlier steps.

    Steps are paired by their count since the instrument's first, so rounding does not depend on batches.
    """
    found = np.full(len(paths.slots), np.nan if how in (GREATEST, LEAST) else 0.0)
    for first_row, stop_row, low, high in _by_instrument(paths):
        run, values = paths.steps.runs[paths.slots[first_row]], paths.steps.values
        nodes = np.empty(high - low)
        for at in range(low, high):
            value = values[at].value
            nodes[at - low] = np.log(value / values[at - 1].value) ** 2 if how == SQUARED_RETURNS else value
        origin = run.first - run.dropped
        firsts, stops = paths.firsts[first_row:stop_row] - origin, paths.stops[first_row:stop_row] - origin
        _climb(nodes, low - origin, firsts, stops, how, found[first_row:stop_row])
    return found


@kernel
def first_reaching(paths: Paths, sign: int, levels: Floats) -> Ints:
    """The first step whose value, times the sign, is at least each level; or else the stop."""
    found = paths.stops.copy()
    for first_row, stop_row, low, high in _by_instrument(paths):
        leaves = 1
        while leaves <= high - low:
            leaves *= 2
        highs = np.full(2 * leaves, np.inf)  # a heap, in which a spare leaf ends every search
        for at in range(low, high):
            highs[leaves + at - low] = sign * paths.steps.values[at].value
        for node in range(leaves - 1, 0, -1):
            highs[node] = max(highs[2 * node], highs[2 * node + 1])
        for row in range(first_row, stop_row):
            if paths.firsts[row] < paths.stops[row]:
                leaf = _next_leaf_reaching(highs, leaves + paths.firsts[row] - low, levels[row])
                found[row] = min(low + leaf - leaves, paths.stops[row])
    return found


@inlined
def _by_instrument(paths: Paths) -> list[tuple[int, int, int, int]]:
    """The first and the stop of each one's rows, and of the steps that those read, if they read any."""
    groups, row = [], 0
    while row < len(paths.slots):
        first_row, low, high = row, len(paths.steps.values), 0
        while row < len(paths.slots) and paths.slots[row] == paths.slots[first_row]:
            if paths.firsts[row] < paths.stops[row]:
                low, high = min(low, paths.firsts[row]), max(high, paths.stops[row])
            row += 1
        if low < high:
            groups.append((first_row, row, low, high))
    return groups


@subroutine
def _climb(nodes: Floats, base: int, firsts: Ints, stops: Ints, how: int, found: Floats) -> None:
    """At each level, a row takes the odd nodes at its edges and leaves the pairs. `base` numbers node 0."""
    count, is_any_left = len(nodes), True
    while is_any_left:
        is_any_left = False
        for row in range(len(found)):
            first, stop = firsts[row], stops[row]
            if first < stop:
                is_any_left = True
                total = found[row]
                with_first = _combine(total, nodes[first - base], how)
                total = with_first if first & 1 else total
                with_last = _combine(total, nodes[stop - 1 - base], how)
                found[row] = with_last if stop & 1 else total
                firsts[row], stops[row] = (first + 1) >> 1, stop >> 1
        odd = base & 1
        base, count = (base + 1) >> 1, (count - odd) >> 1
        for at in range(count):
            nodes[at] = _combine(nodes[odd + 2 * at], nodes[odd + 2 * at + 1], how)


@subroutine
def _combine(a: float, b: float, how: int) -> float:
    return np.fmax(a, b) if how == GREATEST else np.fmin(a, b) if how == LEAST else a + b


@subroutine
def _next_leaf_reaching(highs: Floats, node: int, level: float) -> int:
    """Onward over ever longer blocks, then down into the first that reaches the level."""
    while highs[node] < level:
        node = (node + 1) >> (node & 1)
    while 2 * node < len(highs):
        node = 2 * node + (highs[2 * node] < level)
    return node

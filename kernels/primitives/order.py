"""Order within a window: quantiles, ranks, and the place of the greatest value. Values compare exactly.

A window of a count is null until it has had `least` values.
"""

import math
from math import inf, nan

from warptape.kernels.native.pointers import at
from warptape.kernels.primitives.arithmetic import finite
from warptape.kernels.primitives.instants import later_of
from warptape.kernels.primitives.portable import History, Pointer, Queue, portable, primitive
from warptape.kernels.primitives.queues import (
    BLOCK,
    COUNT,
    HEAD,
    NEWEST,
    OLDEST,
    count_until,
    item,
    ring_words,
    shrink,
    splice,
)
from warptape.kernels.primitives.timed import (
    EMPTY,
    OWN,
    START,
    VALUE,
    drop,
    has_overflowed,
    must_drop,
)
from warptape.kernels.primitives.treaps import (
    GREATER,
    KEY,
    NODE_WORDS,
    SERIAL,
    SMALLER,
    add_node,
    count_preceding,
    key_at,
    remove_node,
    subtree_size,
)
from warptape.kernels.primitives.windows import past

SHORT_WINDOW_MAX = 128
"""Up to this many values, a pass over an array is quicker than a path through a tree."""
RANK = -1.0
"""In place of a quantile, it asks for the latest value's rank."""


@portable
def between(low: float, high: float, share: float) -> float:
    return finite(low + (high - low) * share) if share > 0.0 else low


@portable
def share_of_rank(below: float, equal: float, count: float, ties: float) -> float:
    """Of the ranks that equal values span, `ties` chooses: 0 for the least, and 1 for the greatest."""
    return (below + 1.0 + ties * (equal - 1.0)) / count


@portable
def ask_tree(nodes: Pointer, root: float, latest: float, q: float, ties: float) -> float:
    count = subtree_size(nodes, root)
    if q == RANK:
        below = count_preceding(nodes, root, latest, -inf)
        return share_of_rank(below, count_preceding(nodes, root, latest, inf) - below, count, ties)
    rank = float(int(q * (count - 1.0)))
    low, share = key_at(nodes, root, rank), q * (count - 1.0) - rank
    return between(low, key_at(nodes, root, rank + 1.0), share) if share > 0.0 else low


@primitive()
def short_rank(x: History, n: float, least: float, ties: float) -> float:
    if x.pushed < least:
        return nan
    count, latest, below, equal = x.pushed if x.pushed < n else int(n), past(x, 0), 0, 0
    for age in range(count):
        below += int(past(x, age) < latest)
        equal += int(past(x, age) == latest)
    return share_of_rank(float(below), float(equal), float(count), ties)


@primitive(0.0, 0.0, nan)
def short_quantile(state: Pointer, buffer: Pointer, x: float, n: float, least: float, q: float) -> float:
    """The buffer holds a ring of n values, and then the same values in order."""
    if math.isnan(x):
        return state[2]
    slot, count, ordered = int(state[0]), int(state[1]), at(buffer, int(n))
    leaving = buffer[slot]
    if count < n:  # a value that is greater than all the others stands in for the one that leaves
        ordered[count] = inf
        leaving, count = inf, count + 1
    # One pass takes that out and puts x in. It has no branch, as no processor could predict where x goes.
    before = -inf
    for index in range(count - 1):
        own, following = ordered[index], ordered[index + 1]
        staying = own if own < leaving else following
        least_fit = before if before > x else x
        ordered[index] = staying if staying < least_fit else least_fit
        before = staying
    ordered[count - 1], buffer[slot] = before if before > x else x, x
    state[0], state[1] = float(slot + 1 if slot + 1 < n else 0), float(count)
    position = q * (state[1] - 1.0)
    rank = int(position)
    if count >= least:
        state[2] = between(ordered[rank], ordered[rank + int(rank + 1 < count)], position - float(rank))
    return state[2]


@primitive(0.0, 0.0, nan)
def long_order(
    state: Pointer, buffer: Pointer, x: float, n: float, least: float, q: float, ties: float
) -> float:
    """The buffer holds the link to a treap's root, and then a ring of its n nodes."""
    if math.isnan(x):
        return state[2]
    slot = state[0]
    place = 1 + NODE_WORDS * int(slot)
    if state[1] < n:
        state[1] += 1.0
    else:
        remove_node(buffer, buffer, buffer[place + KEY], slot)
    add_node(buffer, buffer, float(place), x, slot)
    state[0] = slot + 1.0 if slot + 1.0 < n else 0.0
    if state[1] >= least:
        state[2] = ask_tree(buffer, buffer[0], x, q, ties)
    return state[2]


# An item has its value and that value's serial, in order of time. Its other words are room for one node of
# the treap, which is its own unless events came out of order.
ITEM_SERIAL, ITEM_NODE = 2, 3
ORDER_WORDS, PLACE_WORDS = 8, 4
ARRIVALS, ROOT = OWN, OWN + 1


@portable
def ring_of(window: Queue) -> Pointer:
    return at(item(window, 0), -int(window.state[HEAD]))


@portable
def node_place(window: Queue, index: int) -> float:
    return float(((int(window.state[HEAD]) + index * ORDER_WORDS) & (ring_words(window) - 1)) + ITEM_NODE)


@portable
def moved_link(link: float, head: int, words: int) -> float:
    return float((int(link) - head) & (words - 1)) if link > 0.0 else 0.0


@portable
def relink(window: Queue, head: int, words: int) -> None:
    """After the items have moved from a ring of that head and size to the start of another."""
    window.state[ROOT] = moved_link(window.state[ROOT], head, words)
    for index in range(int(window.state[COUNT])):
        node = at(item(window, index), ITEM_NODE)
        node[SMALLER] = moved_link(node[SMALLER], head, words)
        node[GREATER] = moved_link(node[GREATER], head, words)


@portable
def add_in_order(window: Queue, x: float, now: float) -> None:
    state = window.state
    count, place = int(state[COUNT]), count_until(window, now)
    head, words = int(state[HEAD]), ring_words(window)
    splice(window, count, count, now if place == count else state[NEWEST])
    if ring_words(window) != words:
        relink(window, head, words)
    for later in range(count, place, -1):
        for word in range(ITEM_NODE):
            item(window, later)[word] = item(window, later - 1)[word]
    state[ARRIVALS] += 1.0
    own = item(window, place)
    own[0], own[VALUE], own[ITEM_SERIAL] = now, x, state[ARRIVALS]
    state[OLDEST] = item(window, 0)[0]
    add_node(ring_of(window), at(state, ROOT), node_place(window, count), x, state[ARRIVALS])


@portable
def drop_from_order(window: Queue) -> None:
    nodes, root, oldest = ring_of(window), at(window.state, ROOT), item(window, 0)
    freed = remove_node(nodes, root, oldest[VALUE], oldest[ITEM_SERIAL])
    if freed != node_place(window, 0):  # another item's node is in the room that goes
        key, serial = oldest[ITEM_NODE + KEY], oldest[ITEM_NODE + SERIAL]
        remove_node(nodes, root, key, serial)
        add_node(nodes, root, freed, key, serial)
    drop(window)


@primitive(*EMPTY, 0.0, 0.0)
def timed_order(
    state: Pointer,
    buffer: Pointer,
    size: int,
    pool: Pointer,
    x: float,
    q: float,
    ties: float,
    now: float,
    start: float,
    words_max: float,
) -> float:
    window = Queue(state, buffer, size, pool, ORDER_WORDS)
    if not math.isnan(x) and now > later_of(state[START], start):
        add_in_order(window, x, now)
    while must_drop(window, start, words_max):
        drop_from_order(window)
    block, head, words = state[BLOCK], int(state[HEAD]), ring_words(window)
    shrink(window)
    if state[BLOCK] != block:
        relink(window, head, words)
    if state[COUNT] == 0.0 or has_overflowed(state):
        return nan
    return ask_tree(ring_of(window), state[ROOT], item(window, int(state[COUNT]) - 1)[VALUE], q, ties)


@portable
def displaces(later: float, earlier: float, latest: float) -> bool:
    """Of equal values the earliest stands, unless `latest` is true."""
    return (later > earlier) | ((later == earlier) & (latest != 0.0))


@primitive(0.0, 0.0, 0.0, 0.0)
def rolling_argmax(
    state: Pointer, buffer: Pointer, x: float, n: float, least: float, latest: float
) -> tuple[float, float]:
    """The greatest value's age, and that value.

    The buffer is a ring of the values that no later one displaces, each with its step, counted modulo n.
    """
    first, count, turn, length = int(state[0]), int(state[1]), state[2], int(n)
    if not math.isnan(x):
        turn = turn + 1.0 if turn + 1.0 < n else 0.0
        if count > 0 and buffer[2 * first + 1] == turn:
            first, count = first + 1 if first + 1 < length else 0, count - 1
        free = first + count if first + count < length else first + count - length
        while count > 0 and displaces(x, buffer[2 * (free if free > 0 else length) - 2], latest):
            free, count = (free if free > 0 else length) - 1, count - 1
        buffer[2 * free], buffer[2 * free + 1] = x, turn
        state[0], state[1], state[2] = float(first), float(count + 1), turn
        state[3] += 1.0 if state[3] < n else 0.0
    if state[3] < least:
        return nan, nan
    age = turn - buffer[2 * first + 1]
    return age if age >= 0.0 else age + n, buffer[2 * first]


@primitive(*EMPTY, 0.0)
def timed_argmax(
    state: Pointer,
    buffer: Pointer,
    size: int,
    pool: Pointer,
    x: float,
    latest: float,
    now: float,
    start: float,
    words_max: float,
) -> float:
    """How many values have arrived since the greatest. Only those that no later one displaces are kept."""
    window = Queue(state, buffer, size, pool, PLACE_WORDS)
    if not math.isnan(x):
        state[ARRIVALS] += 1.0
        stop = count_until(window, now)
        stands = stop == state[COUNT] or not displaces(item(window, stop)[VALUE], x, latest)
        if stop > 0 and item(window, stop - 1)[0] == now:
            stands = displaces(x, item(window, stop - 1)[VALUE], latest)
        if stands:
            first = stop
            while first > 0 and displaces(x, item(window, first - 1)[VALUE], latest):
                first -= 1
            own = splice(window, first, stop, now)
            own[VALUE], own[ITEM_SERIAL] = x, state[ARRIVALS]
    while must_drop(window, start, words_max):
        drop(window)
    shrink(window)
    if state[COUNT] == 0.0 or has_overflowed(state):
        return nan
    return state[ARRIVALS] - item(window, 0)[ITEM_SERIAL]

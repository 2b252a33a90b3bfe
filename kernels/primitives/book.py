"""An order book's levels, and the questions that features ask of it.

A book is a header and two sides. A side is a header and a sorted run of (key, size) pairs, best
first, that floats in the middle of its array: a change moves whichever end is nearer, so changes
near the top are cheap, and so is a snapshot in either order. A key is the price, negated for bids.
In a book of orders, each side has a second run with its levels' counts of orders. The sequencer keeps the
orders themselves, and says what each does to its level.
"""

import math
from math import nan

from warptape.kernels.native.pointers import at, move
from warptape.kernels.primitives.arithmetic import TIE_TOLERANCE, finite
from warptape.kernels.primitives.portable import Pointer, Step, portable
from warptape.kernels.records import (
    ASK,
    ASK_SIZE,
    BID,
    BID_SIZE,
    BOOK_OVERFLOW,
    CROSSED,
    DROPPED,
    EMPTIED,
    EXECUTED_SIZE,
    LEFT,
    PRICE,
    RESIZED,
    RESTORED,
    SET,
    SIDE,
    SIZE,
    SNAPSHOT_STARTS,
    UNMOVED,
)
from warptape.kernels.triggers import BOOK_MESSAGE, TOP_OF_BOOK

# Words of a book's header.
MADE_OF, OVERFLOWED, LEVELS_MAX, ROOM, IS_MID_EVENT, FLOWS = range(6)
NOTHING, LEVELS, ORDERS, LEVELS_WITH_FLOWS = 0.0, 1.0, 2.0, 3.0
# Words of each side's flows: the sizes in the latest event.
ADDED, CANCELLED, EXECUTED = range(FLOW_WORDS := 3)
# Words of a side's header.
FIRST, COUNT = 0, 1
BOOK_HEADER_WORDS, SIDE_HEADER_WORDS, LEVEL_WORDS = FLOWS + 2 * FLOW_WORDS, 2, 3
QUOTE_BOOK_WORDS = BOOK_HEADER_WORDS + 2 * (SIDE_HEADER_WORDS + LEVEL_WORDS)
NEAR_LEVELS = 32
"""Most changes are among these, so a deep book need not be searched."""

# A query is a row of floats: its question, side (+1 bids, -1 asks), parameter and port.
QUERY_WORDS = 4
PRICE_AT, SIZE_AT, DEPTH, DEPTH_WITHIN, FILL_PRICE, LEVEL_COUNT, ORDERS_AT, FLOW = range(8)


@portable
def side_of(book: Pointer, sign: float) -> Pointer:
    skipped = 0 if sign > 0.0 else SIDE_HEADER_WORDS + LEVEL_WORDS * int(book[ROOM])
    return at(book, BOOK_HEADER_WORDS + skipped)


@portable
def levels_of(side: Pointer) -> Pointer:
    return at(side, SIDE_HEADER_WORDS + 2 * int(side[FIRST]))


@portable
def order_counts_of(book: Pointer, side: Pointer) -> Pointer:
    return at(side, SIDE_HEADER_WORDS + 2 * int(book[ROOM]) + int(side[FIRST]))


@portable
def flows_of(book: Pointer, sign: float) -> Pointer:
    return at(book, FLOWS + (0 if sign > 0.0 else FLOW_WORDS))


@portable
def shift_levels(book: Pointer, side: Pointer, first: int, count: int, distance: int) -> None:
    levels = at(levels_of(side), 2 * first)
    move(at(levels, 2 * distance), levels, 2 * count)
    if book[MADE_OF] == ORDERS:
        orders = at(order_counts_of(book, side), first)
        move(at(orders, distance), orders, count)


@portable
def place_of(side: Pointer, key: float) -> int:
    """That of the first level that is no better."""
    levels, place, span = levels_of(side), 0, int(side[COUNT])
    if span > NEAR_LEVELS and key <= levels[2 * NEAR_LEVELS]:
        for level in range(NEAR_LEVELS):  # these comparisons need not wait for each other
            place += 1 if levels[2 * level] < key else 0
        return place
    while span > 0:
        half = span // 2
        place += span - half if levels[2 * (place + half)] < key else 0
        span = half
    return place


@portable
def remove_level(book: Pointer, side: Pointer, place: int) -> None:
    count = int(side[COUNT])
    side[COUNT] -= 1.0
    if 2 * place < count:
        shift_levels(book, side, 0, place, 1)
        side[FIRST] += 1.0
    else:
        shift_levels(book, side, place + 1, count - place - 1, -1)


@portable
def insert_level(book: Pointer, side: Pointer, place: int) -> None:
    count, room = int(side[COUNT]), int(book[ROOM])
    if side[FIRST] == 0.0 or side[FIRST] + count == room:
        centred = (room - count) // 2
        shift_levels(book, side, 0, count, centred - int(side[FIRST]))
        side[FIRST] = float(centred)
    if 2 * place < count:
        shift_levels(book, side, 0, place, -1)
        side[FIRST] -= 1.0
    else:
        shift_levels(book, side, place, count - place, 1)
    if count < book[LEVELS_MAX]:
        side[COUNT] += 1.0
    else:  # the worst level falls off the end
        book[OVERFLOWED] = 1.0


@portable
def set_level(book: Pointer, side: Pointer, key: float, amount: float) -> None:
    place = place_of(side, key)
    is_known = place < side[COUNT] and levels_of(side)[2 * place] == key
    if amount == 0.0:
        if is_known:
            remove_level(book, side, place)
        return
    if not is_known:
        insert_level(book, side, place)
    levels_of(side)[2 * place], levels_of(side)[2 * place + 1] = key, amount


@portable
def add_to_level(book: Pointer, side: Pointer, key: float, amount: float, orders: float) -> None:
    """A level lasts while it has orders. Only in a book that has overflowed can their sizes run out first."""
    place = place_of(side, key)
    if place < side[COUNT] and levels_of(side)[2 * place] == key:
        amount += levels_of(side)[2 * place + 1]
        orders += order_counts_of(book, side)[place]
        if orders <= 0.0 or amount <= 0.0:
            remove_level(book, side, place)
            return
    elif orders > 0.0:
        insert_level(book, side, place)
    else:
        return
    levels_of(side)[2 * place], levels_of(side)[2 * place + 1] = key, amount
    order_counts_of(book, side)[place] = orders


@portable
def empty_book(book: Pointer) -> None:
    side_of(book, 1.0)[COUNT], side_of(book, -1.0)[COUNT], book[OVERFLOWED] = 0.0, 0.0, 0.0


@portable
def apply_order(book: Pointer, step: Step) -> None:
    if book[IS_MID_EVENT] == 0.0:
        for index in range(2 * FLOW_WORDS):
            book[FLOWS + index] = 0.0
    book[MADE_OF], book[IS_MID_EVENT] = ORDERS, 1.0
    change, sign, gained = step.place, step.values[SIDE], step.values[SIZE]
    if change == EMPTIED:
        empty_book(book)
    elif change != UNMOVED:
        orders = -1.0 if (change == LEFT) | (change == DROPPED) else 0.0 if change == RESIZED else 1.0
        add_to_level(book, side_of(book, sign), -sign * step.values[PRICE], gained, orders)
    if (change != RESTORED) & (change != DROPPED):
        flows, placed = flows_of(book, sign), gained + step.values[EXECUTED_SIZE]
        flows[ADDED if placed > 0.0 else CANCELLED] += abs(placed)
        flows[EXECUTED] += step.values[EXECUTED_SIZE]


@portable
def best_price(book: Pointer, sign: float) -> float:
    side = side_of(book, sign)
    return -sign * levels_of(side)[0] if side[COUNT] > 0.0 else nan


@portable
def best_size(book: Pointer, sign: float) -> float:
    side = side_of(book, sign)
    return levels_of(side)[1] if side[COUNT] > 0.0 else nan


@portable
def apply_level(book: Pointer, step: Step) -> int:
    """Change one level. A message's last step then becomes a quote, and the book's faults are returned."""
    if step.place == SET:
        book[MADE_OF], sign = LEVELS if book[IS_MID_EVENT] == 0.0 else LEVELS_WITH_FLOWS, step.values[SIDE]
        if step.values[SNAPSHOT_STARTS] != 0.0:
            empty_book(book)
        if sign != 0.0:
            set_level(book, side_of(book, sign), -sign * step.values[PRICE], step.values[SIZE])
    else:
        apply_order(book, step)
    if not BOOK_MESSAGE >> step.trigger & 1:
        return 0
    book[IS_MID_EVENT] = 0.0
    bid, ask = best_price(book, 1.0), best_price(book, -1.0)
    step.values[BID], step.values[BID_SIZE] = bid, best_size(book, 1.0)
    step.values[ASK], step.values[ASK_SIZE] = ask, best_size(book, -1.0)
    return (CROSSED if bid > ask else 0) | (BOOK_OVERFLOW if book[OVERFLOWED] != 0.0 else 0)


@portable
def book_of_quote(book: Pointer, step: Step) -> None:
    """Make a book of one level a side, in QUOTE_BOOK_WORDS floats."""
    book[ROOM] = 1.0
    for index in range(2):
        sign = 1.0 - 2.0 * index
        side, price = side_of(book, sign), step.values[2 * index]
        side[FIRST], side[COUNT] = 0.0, 0.0 if math.isnan(price) else 1.0
        levels_of(side)[0], levels_of(side)[1] = -sign * price, step.values[2 * index + 1]


@portable
def answer(book: Pointer, question: int, sign: float, parameter: float) -> float:
    side = side_of(book, sign)
    levels, count = levels_of(side), int(side[COUNT])
    if question == LEVEL_COUNT:
        return float(count)
    if question == PRICE_AT:
        return -sign * levels[2 * int(parameter) - 2] if parameter <= count else nan
    if question == SIZE_AT:
        return levels[2 * int(parameter) - 1] if parameter <= count else nan
    if question >= ORDERS_AT:
        if question == FLOW:
            return finite(flows_of(book, sign)[int(parameter)]) if book[MADE_OF] >= ORDERS else nan
        is_counted = book[MADE_OF] == ORDERS and parameter <= count
        return order_counts_of(book, side)[int(parameter) - 1] if is_counted else nan
    if count == 0:
        return nan
    total = 0.0
    if question == FILL_PRICE:
        wanted = parameter
        for level in range(count):
            taken = wanted if wanted < levels[2 * level + 1] else levels[2 * level + 1]
            total += taken * (levels[2 * level] - levels[0])
            wanted -= taken
            if wanted <= TIE_TOLERANCE * parameter:
                return finite(-sign * (levels[0] + total / parameter))
        return nan
    worst_key = levels[2 * count - 2]
    if question == DEPTH_WITHIN:
        mid = (best_price(book, 1.0) + best_price(book, -1.0)) / 2.0
        if math.isnan(mid):
            return nan
        worst_key = -sign * mid + abs(mid) * (parameter * 1e-4 * (1.0 + TIE_TOLERANCE))
    elif parameter < count:
        count = int(parameter)
    for level in range(count):
        if levels[2 * level] > worst_key:
            break
        total += levels[2 * level + 1]
    return finite(total)


@portable
def answer_queries(
    book: Pointer, scratch: Pointer, step: Step, queries: Pointer, query_count: int, ports: Pointer
) -> None:
    """Answer from the instrument's depth, or from the step's quote if it has sent none."""
    if not TOP_OF_BOOK >> step.trigger & 1:
        return
    if book[MADE_OF] == NOTHING:
        book = scratch
        book_of_quote(book, step)
    for index in range(query_count):
        query = at(queries, index * QUERY_WORDS)
        # A quote from another source may come while a venue's event has changed only some orders.
        is_whole = book[IS_MID_EVENT] == 0.0
        ports[int(query[3])] = answer(book, int(query[0]), query[1], query[2]) if is_whole else nan

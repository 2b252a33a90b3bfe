"""Each book's live orders, and what news of one does to the book's levels.

An instrument's orders lie in a hash table of its own, with linear probing. A removal closes its gap, so
nothing is left of an order that has gone.
"""

from typing import Any

import numpy as np

from warptape.kernels import records
from warptape.kernels.features.spec import HOUR_NS
from warptape.kernels.native.addresses import integers, prefetch, record_of
from warptape.kernels.native.jit import kernel, subroutine
from warptape.kernels.primitives.arithmetic import TIE_TOLERANCE, ties
from warptape.kernels.records import ACTION, ORDER_ID, PRICE, SIZE, STALE_BOOK, STARTS_SNAPSHOT
from warptape.stream.sequencer.layout import BOOK_UNKNOWN, BOOKS_MAX, ORDERS_UNFIT, UNKNOWN_ORDER

LIVE_ORDER = np.dtype(
    [
        ("id", "i8"),
        ("price", "f8"),
        ("signed_size", "f8"),  # negative for an ask, and 0 in a free place
        ("filled", "f8"),  # what has traded, and is yet to be taken off
    ]
)
ORDER_TABLE = integers("orders", "room", "count", "is_begun", "is_mid_event", "snapshot_received_ts")
"""Its room is a power of two. The last is 0 unless its latest order was of a snapshot."""
live_order_at, order_table_at = record_of(LIVE_ORDER), record_of(ORDER_TABLE)

ROOM_MIN = 256
NO_LEVEL = -1
_ORDER_BYTES = LIVE_ORDER.itemsize
_SCATTER = 0x61C8864680B583EB  # 2**64 over the square of the golden ratio

Change = tuple[int, tuple[float, float, float, float]]
"""How a level changes, and its step's values."""
_NOTHING = 0.0, 0.0, 0.0, 0.0


@subroutine
def interruption_by_order(sequencer: Any, instrument: Any, event: Any) -> int:
    if event.flags & records.ONLY_FLOW or (not instrument.has_book and sequencer.book_count >= BOOKS_MAX):
        return 0
    table = order_table_at(sequencer.order_tables, event.instrument)
    if 4 * table.count > table.room or not table.room or table.room > max(32 * table.count, ROOM_MIN):
        return ORDERS_UNFIT
    if instrument.flags & STALE_BOOK:
        return 0
    is_known = _starts_snapshot(table, event) or (
        table.is_begun and _agrees(_find(table, event[ORDER_ID]), event)
    )
    return 0 if is_known and not event.flags & records.AFTER_LOSS else BOOK_UNKNOWN


@subroutine
def fetch_order_ahead(sequencer: Any, event: Any) -> None:
    if 0 <= event.instrument < sequencer.instrument_count:
        table = order_table_at(sequencer.order_tables, event.instrument)
        prefetch(table.orders + (_home(event[ORDER_ID]) & table.room - 1) * _ORDER_BYTES)


@subroutine
def take_order(sequencer: Any, instrument: Any, event: Any) -> tuple[Change, Change]:
    """Two changes of levels, which may be NO_LEVEL. An event that has changed no order makes none."""
    table = order_table_at(sequencer.order_tables, event.instrument)
    action, price, size = int(event.values[ACTION]), event.values[PRICE], event.values[SIZE]
    executed = size if action == records.EXECUTE else 0.0
    if event.flags & records.ONLY_FLOW:
        table.is_begun = False
        gained = size if action == records.ADD else -size
        return (NO_LEVEL, _NOTHING), (records.UNMOVED, (price, gained, float(event.side), executed))
    is_idle = action == records.NO_CHANGE or action == records.FILL
    first, starts_snapshot = (NO_LEVEL, _NOTHING), _starts_snapshot(table, event)
    if starts_snapshot or not (table.is_begun or is_idle):
        for place in range(table.room if table.count else 0):
            live_order_at(table.orders, place).signed_size = 0.0
        table.count, table.is_begun, first = 0, True, (records.EMPTIED, _NOTHING)
        table.is_mid_event = True
        if starts_snapshot and not event.flags & records.AFTER_LOSS:
            instrument.flags &= ~STALE_BOOK
    has_changed = table.is_mid_event or not is_idle
    table.is_mid_event = has_changed and not event.flags & records.ENDS_MESSAGE
    table.snapshot_received_ts = (event.received_ts or 1) if action == records.RESTORE else 0
    place = _place_of(table, event[ORDER_ID])
    order = live_order_at(table.orders, place)
    agrees = _agrees(order, event)
    sequencer.counted[UNKNOWN_ORDER] += not agrees
    side, held = float(event.side), abs(order.signed_size)
    if is_idle:
        order.filled += size if action == records.FILL and held else 0.0
        return first, (records.UNMOVED if has_changed else NO_LEVEL, _NOTHING)
    if action >= records.CANCEL:
        if not agrees:
            if held:
                first = records.DROPPED, _resize(table, place, 0.0, 0.0)[1]
            return first, (records.UNMOVED, (price, -size, side, executed))
        return first, _resize(table, place, 0.0 if action == records.DELETE else held - size, executed)
    if held and order.price == price and order.signed_size * side > 0.0:
        return first, _resize(table, place, size, 0.0)
    if held:
        first = _resize(table, place, 0.0, 0.0)
        order = _find(table, event[ORDER_ID])
    if not size:
        return first, (records.UNMOVED, _NOTHING)
    order.id, order.price, order.signed_size, order.filled = event[ORDER_ID], price, side * size, 0.0
    table.count += 1
    change = records.RESTORED if action == records.RESTORE else records.JOINED
    return first, (change, (price, size, side, 0.0))


@kernel
def fill_table(table_address: int, orders: int, count: int) -> None:
    table = order_table_at(table_address, 0)
    for index in range(count):
        order = live_order_at(orders, index)
        _copy(order, _find(table, order.id))
    table.count = count


@subroutine
def _starts_snapshot(table: Any, event: Any) -> bool:
    """Early files of Databento's have no record that clears the book first."""
    goes_on = table.snapshot_received_ts and event.received_ts <= table.snapshot_received_ts + HOUR_NS
    return bool(event.flags & STARTS_SNAPSHOT or (event.values[ACTION] == records.RESTORE and not goes_on))


@subroutine
def _agrees(order: Any, event: Any) -> bool:
    """Whether the book has the order as the event supposes. Hidden orders have fills, but are in no book."""
    action, held = int(event.values[ACTION]), abs(order.signed_size)
    if action == records.ADD or action == records.RESTORE:
        return not held
    if action == records.NO_CHANGE or action == records.FILL:
        return True
    size = event.values[SIZE]
    if action == records.DELETE:  # its size may be left at 0
        return bool(held and (not size or ties(held, size)))
    return bool(held and (action == records.MODIFY or held > size or ties(held, size)))


@subroutine
def _resize(table: Any, place: int, size: float, executed: float) -> Change:
    order = live_order_at(table.orders, place)
    price, held, side = order.price, abs(order.signed_size), np.sign(order.signed_size)
    executed += order.filled
    if size > held * TIE_TOLERANCE:  # parts of a fractional size may not sum to it
        order.signed_size, order.filled = side * size, 0.0
        return records.RESIZED, (price, size - held, side, executed)
    _remove(table, place)
    return records.LEFT, (price, -held, side, executed)


@subroutine
def _remove(table: Any, gap: int) -> None:
    mask = table.room - 1
    place = gap + 1 & mask
    while live_order_at(table.orders, place).signed_size:
        order = live_order_at(table.orders, place)
        if place - _home(order.id) & mask >= place - gap & mask:
            _copy(order, live_order_at(table.orders, gap))
            gap = place
        place = place + 1 & mask
    live_order_at(table.orders, gap).signed_size = 0.0
    table.count -= 1


@subroutine
def _find(table: Any, order_id: int) -> Any:
    return live_order_at(table.orders, _place_of(table, order_id))


@subroutine
def _place_of(table: Any, order_id: int) -> int:
    """Where the order is, or else where it would go."""
    mask = table.room - 1
    place = _home(order_id) & mask
    while (
        live_order_at(table.orders, place).signed_size and live_order_at(table.orders, place).id != order_id
    ):
        place = place + 1 & mask
    return int(place)


@subroutine
def _home(order_id: int) -> int:
    """Ids may differ only in their low bits, or only in their high ones."""
    mixed = np.uint64(order_id) * np.uint64(_SCATTER)
    return int(np.int64((mixed ^ mixed >> np.uint64(32)) * np.uint64(_SCATTER) >> np.uint64(32)))


@subroutine
def _copy(order: Any, target: Any) -> None:
    target.id, target.price = order.id, order.price
    target.signed_size, target.filled = order.signed_size, order.filled

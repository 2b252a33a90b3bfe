"""Rows that each tell of one order, with the trades among them."""

import hashlib
import re

import numpy as np
import pyarrow as pa

from warptape.connectors.files.reading import Blocks, UnusableFile, join
from warptape.connectors.files.tables import cells, values
from warptape.connectors.files.tables.naming import UNWANTED
from warptape.connectors.files.tables.rows import TableRows
from warptape.kernels import records
from warptape.kernels.errors import WarptapeError
from warptape.kernels.native.jit import lean_kernel
from warptape.kernels.records import ACTION, ENDS_MESSAGE, EVENT, ORDER, STARTS_SNAPSHOT, Records

ROW_INDEX = 3
"""The place in an order's values for the index of its row, where a second file goes row for row."""

_CLEAR, _UNKNOWN = -1, -2
_ACTIONS = {
    "add": records.ADD,
    "modify": records.MODIFY,
    "cancel": records.CANCEL,
    "delete": records.DELETE,
    "execute": records.EXECUTE,
    "fill": records.FILL,
    "clear": _CLEAR,
    "none": records.NO_CHANGE,
}
# The bits of `order_flags`, which are Databento's.
_LAST, _TOP_OF_BOOK, _SNAPSHOT, _LEVEL, _AFTER_GAP = 128, 64, 32, 16, 4
_INSTANT_EVENTS_MAX = 2_000_000
# In place of the count of losses that a book has seen.
_OWN_LOSS, _FORGOTTEN = -1, -2


class OrderLog:
    """One pass over a table's rows, in their own order. A row that is given up spoils its book."""

    def __init__(self, where: str, instruments_max: int, starts_afresh: bool, is_paired: bool) -> None:
        self._where, self._is_paired = where, is_paired
        self.row_count = 0  # malformed ones too
        self._losses_seen = np.full(instruments_max, _FORGOTTEN * starts_afresh)
        self._losses = 0  # of rows whose instrument is not known
        self._malformed = np.empty(0, np.int64)

    def note_malformed(self, row_numbers: Records) -> None:
        self._losses += len(self._malformed)
        self._malformed = row_numbers
        self.row_count += len(row_numbers)

    def events(self, rows: TableRows, markets: Records, trades: Records, trade_rows: Records) -> Records:
        """A row that is a trade gives that first."""
        flags = self._fill(rows, markets)
        malformed_before = np.searchsorted(self._malformed, rows.row_numbers)
        if self._is_paired:
            rows.values.append(
                self.row_count - len(self._malformed) + malformed_before + np.arange(len(rows))
            )
        self.row_count += len(rows)
        losses = self._losses + malformed_before
        is_nameless = (rows.fields["instrument"] < 0) & (rows.fields["instrument"] != UNWANTED)
        if is_nameless.any():
            losses += is_nameless.cumsum()
            self._losses += int(is_nameless.sum())
        events = np.empty(len(rows) + len(trades), EVENT)
        orders = rows.events().write(events[len(trades) :])
        return events[
            : _weave(orders, rows.kept, flags, losses, trades, trade_rows, self._losses_seen, events)
        ]

    def _fill(self, rows: TableRows, markets: Records) -> Records:
        """Returns the rows' flags."""
        layout, columns = rows.spelling.layout, rows.columns
        meanings = dict.fromkeys(layout.trade_actions, "none") | layout.order_actions
        actions = cells.translate(
            columns["action"], lambda word: _ACTIONS.get(meanings.get(word, ""), _UNKNOWN), np.int8
        )
        rows.reject("bad_action", actions == _UNKNOWN, "action")
        is_order = actions > records.NO_CHANGE
        is_placed = is_order & (actions <= records.MODIFY)
        sides = values.sides_of(rows)
        rows.reject("bad_side", is_placed & (abs(sides) != 1), "side")
        prices, sizes = values.checked_prices(rows, "price", markets, is_placed), rows.numbers("size")
        rows.reject("bad_size", is_order & ~((sizes >= 0) & (sizes < np.inf)), "size")
        ids, has_id = _ids(columns["order_id"])
        rows.reject("bad_order_id", is_order & ~has_id, "order_id")
        rows.fields |= {"kind": ORDER, "side": sides * (abs(sides) == 1), records.ORDER_ID: ids}
        rows.values = [prices, sizes, actions]
        if "order_flags" not in columns:
            return (actions != records.NO_CHANGE) * np.uint8(_LAST)
        numbers = rows.numbers("order_flags")
        rows.reject("bad_flags", ~((numbers >= 0) & (numbers < 256)), "order_flags")
        with np.errstate(invalid="ignore"):
            flags = numbers.astype(np.uint8)
        if (is_placed & rows.kept & (flags & (_TOP_OF_BOOK | _LEVEL) != 0)).any():
            raise UnusableFile(
                f"{self._where}: its flags say that its rows are whole levels, and not single orders: "
                "ask Databento for MBP-1 or MBP-10, or read only its trades with --layout databento-trades"
            )
        return flags


def _ids(column: pa.Array) -> tuple[Records, Records]:
    """As integers, and whether each row has one. A float cannot hold a long id."""
    if pa.types.is_floating(column.type):
        numbers = cells.numbers(column, ".")
        is_exact = abs(numbers) < 2 ** (np.finfo(column.type.to_pandas_dtype()).nmant + 1)
        return np.where(is_exact, numbers, 0).astype(np.int64), is_exact
    try:
        whole = (column if pa.types.is_integer(column.type) else cells.to_text(column)).cast(
            pa.uint64(), safe=False
        )
        return cells.to_numpy(whole).view(np.int64), cells.is_filled(whole)
    except pa.ArrowInvalid:
        return cells.translate(column, _id, np.uint64).view(np.int64), cells.is_filled(column)


def _id(text: str) -> int:
    if (digits := re.fullmatch(r"(\d{1,20})(\.0)?", text)) and int(digits[1]) < 2**64:
        return int(digits[1])
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


@lean_kernel
def _weave(
    orders: Records,
    kept: Records,
    flags: Records,
    losses: Records,
    trades: Records,
    trade_rows: Records,
    losses_seen: Records,
    events: Records,
) -> int:
    """`orders` are the last of `events`."""
    count = trade = 0
    for row in range(len(orders)):
        is_trade = trade < len(trades) and trade_rows[trade] == row
        if is_trade:
            events[count] = trades[trade]
            count, trade = count + 1, trade + 1
        order = orders[row]
        if order.instrument < 0:
            continue
        action, seen = order.values[ACTION], losses_seen[order.instrument]
        if not kept[row]:
            losses_seen[order.instrument] = min(seen, _OWN_LOSS)
            continue
        if action == records.NO_CHANGE and not flags[row] & (_LAST | _AFTER_GAP):
            continue
        losses_seen[order.instrument] = losses[row]
        if (seen != losses[row] and action != _CLEAR) or flags[row] & _AFTER_GAP:
            order.flags |= records.AFTER_LOSS
        order.flags |= STARTS_SNAPSHOT * (action == _CLEAR or seen == _FORGOTTEN)
        order.flags |= ENDS_MESSAGE * (flags[row] & _LAST != 0)
        if flags[row] & _SNAPSHOT:
            order.ts = order.received_ts or order.ts  # its orders bear the times of their last changes
            order.values[ACTION] = records.RESTORE if action == records.ADD else action
        if action == _CLEAR:
            order.values[ACTION] = records.NO_CHANGE
        elif is_trade and action == records.NO_CHANGE:  # so that `with_true_ends` doubts its end
            order.values[ACTION], order.values[records.SIZE] = records.FILL, 0.0
        events[count] = order
        count += 1
    return count


def with_true_ends(blocks: Blocks, where: str, are_marked: bool, instruments_max: int) -> Blocks:
    """Where no column marks the end of an event, an instrument's orders of one time are one event.

    Where one does, a trade and its fill may bear the mark of the cancellation that follows them.
    """
    held = np.empty(0, EVENT)
    ended_in_run = np.zeros(instruments_max, np.int64)
    for block in filter(len, blocks):
        events = join([held, block]) if len(held) else block
        cut = _drop_early_ends(events, are_marked, ended_in_run)
        ended_in_run[:] = 0
        if len(held := events[cut:]) > _INSTANT_EVENTS_MAX:
            raise WarptapeError(f"{where}: more than {_INSTANT_EVENTS_MAX:,} orders share one time")
        yield events[:cut]
    yield held


@lean_kernel
def _drop_early_ends(events: Records, are_marked: bool, ended_in_run: Records) -> int:
    """Returns the place of the first end that the next block may yet show to be early."""
    cut, run = len(events), 1
    for at in range(len(events) - 1, -1, -1):
        event = events[at]
        run += at + 1 < len(events) and event.ts != events[at + 1].ts
        if event.kind == ORDER and event.flags & ENDS_MESSAGE:
            if not are_marked or event.values[ACTION] == records.FILL:
                if ended_in_run[event.instrument] == run:
                    event.flags ^= ENDS_MESSAGE
                elif run == 1:
                    cut = at
            ended_in_run[event.instrument] = run
    return cut

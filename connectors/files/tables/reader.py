"""A table's events in time order, sorted if they must be, with rows of levels grouped into book messages."""

import logging
from collections.abc import Iterable
from itertools import islice
from typing import Literal

import numpy as np

from warptape.connectors.files.book_files import book_file_of
from warptape.connectors.files.merging import BY_ARRIVAL, BY_TIME, sorted_blocks
from warptape.connectors.files.reading import Blocks, Reading, arrival, join, pick
from warptape.connectors.files.tables.bars import last_versions
from warptape.connectors.files.tables.depth import with_sides_kept
from warptape.connectors.files.tables.events import TableEvents
from warptape.connectors.files.tables.extras import within_their_bars
from warptape.connectors.files.tables.facts import table_facts
from warptape.connectors.files.tables.identities import with_trades_told_apart
from warptape.connectors.files.tables.orders import OrderLog, with_true_ends
from warptape.connectors.files.tables.paired_books import with_books
from warptape.connectors.files.tables.table import Table
from warptape.connectors.files.text import TextFile
from warptape.kernels.errors import WarptapeError
from warptape.kernels.native.jit import kernel, subroutine
from warptape.kernels.records import ENDS_MESSAGE, NO_TIME, STARTS_SNAPSHOT, TIME_MAX_NS, WILD_TIME, Records
from warptape.stream.clock import TABLE_AHEAD_MAX_NS, lone_leaps

log = logging.getLogger(__name__)

# Recorded depth is huge and comes in order of arrival, so only its start is checked.
_DEPTH_SURVEY_CHUNKS = 8

Order = Literal["rising", "falling", "mixed"]

MESSAGE_LEVELS_MAX = 2_000_000


class TableReader:
    def __init__(self, table: Table, reading: Reading, file: TextFile | None = None) -> None:
        self.progress = 0.0
        self._table = table
        self._reading = reading
        self._events = TableEvents(table, reading)
        self._event_count = 0
        layout = self._events.layout
        self._book_file = book_file_of(file) if file and layout.has_book_file else None
        if layout.has_book_file and not self._book_file:
            log.warning(
                "%s: its `orderbook` file is not beside it. A book of the messages alone lacks some orders, "
                "and keeps others that have gone, so it is flagged as stale and may be far from the true one",
                table.name,
            )
        self._orders = None
        if self._events.has_orders:
            limit = reading.instruments.limit
            self._orders = OrderLog(table.name, limit, layout.starts_afresh, self._book_file is not None)

    def facts(self) -> dict[str, str]:
        book = {"book": f"from {self._book_file.name}"} if self._book_file else {}
        return table_facts(self._table, self._events) | book

    def blocks(self) -> Blocks:
        order, wild_from_ts = self._survey()
        if order == "falling" and self._events.has_orders:
            raise WarptapeError(f"{self._table.name}: its orders run newest first: reverse its rows")
        blocks = self._as_stored(1.0) if order == "rising" else self._sorted(order == "falling")
        if self._events.layout.shares_ids:
            blocks = with_trades_told_apart(blocks, self._reading.instruments.limit)
        if self._events.has_levels:
            blocks = whole_messages(blocks, self._table.name)
        elif orders := self._orders:
            are_marked = "order_flags" in self._events.names
            blocks = with_true_ends(blocks, self._table.name, are_marked, self._reading.instruments.limit)
            if self._book_file:
                price_scale = self._events.spelling.price_scale
                blocks = with_books(blocks, self._book_file, price_scale, lambda: orders.row_count)
        elif self._events.has_bars:
            blocks = last_versions(blocks, self._table.name, self._reading)
            blocks = within_their_bars(blocks) if self._events.extra_names() else blocks
        elif self._events.layout.keeps_empty_side:
            blocks = with_sides_kept(blocks, self._reading.instruments.limit)
        for block in blocks:
            if wild_from_ts < TIME_MAX_NS:
                block["flags"][block["ts"] >= wild_from_ts] |= WILD_TIME
            yield block

    def _as_stored(self, share_of_work: float, is_reversed: bool = False) -> Blocks:
        for block in self._events.blocks(is_reversed, self._orders):
            self.progress = self._table.progress * share_of_work
            self._event_count += len(block)
            yield block

    def _sorted(self, is_newest_first: bool) -> Blocks:
        order = BY_ARRIVAL if self._events.has_books else BY_TIME
        reverse_ties = is_newest_first and order == BY_TIME
        for block in sorted_blocks(self._as_stored(0.5, reverse_ties), order, reverse_ties, self._reading):
            self.progress += len(block) / max(self._event_count, 1) / 2
            yield block

    def _survey(self) -> tuple[Order, int]:
        """The order of the rows, and the time from which they are wild. Disorder ends the pass early."""
        events = self._events
        is_recorded_depth = self._events.has_books and "received_time" in events.names
        has_plain_times = not is_recorded_depth and "date" not in events.names
        if has_plain_times and self._table.is_sorted_by(events.names["time"]):
            return "rising", TIME_MAX_NS
        by_time, by_arrival = _Trend(allows_wild=not events.has_bars), _Trend(allows_wild=False)
        trends = [by_time] * (not is_recorded_depth) + [by_arrival] * ("received_time" in events.names)
        for ts, received_ts in islice(events.times(), _DEPTH_SURVEY_CHUNKS if is_recorded_depth else None):
            by_time.add(ts)
            if received_ts is not None:
                by_arrival.add(np.where(received_ts == NO_TIME, ts, received_ts))
            if not any(trend.rises or trend.falls for trend in trends):
                break
        for trend in trends:
            if trend.finish() == "rising":
                return "rising", trend.wild_from_ts
        return trends[0].finish(), TIME_MAX_NS


class _Trend:
    """Whether times never fall, or never rise.

    A lone time more than a day ahead of all the ordinary ones is wild: no reason to sort, and left in place.
    """

    def __init__(self, allows_wild: bool) -> None:
        self.rises = self.falls = True
        self.wild_from_ts = TIME_MAX_NS
        self._allows_wild = allows_wild
        self._tail = np.empty(0, np.int64)  # the last two times; the very last cannot be judged yet

    def add(self, ts: Records) -> None:
        is_start = len(self._tail) < 2
        ts = np.concatenate([self._tail, ts])
        self.falls = self.falls and not (ts[1:] > ts[:-1]).any()
        if (ts[1:] < ts[:-1]).any():
            if self._allows_wild:
                is_wild = lone_leaps(ts, is_start)
                self.wild_from_ts = int(ts[is_wild].min(initial=self.wild_from_ts))
                ts = ts[~is_wild]
            self.rises = self.rises and not (ts[1:] < ts[:-1]).any()
        self._tail = ts[-2:]

    def finish(self) -> Order:
        has_wild = self.wild_from_ts < TIME_MAX_NS
        is_mistaken = has_wild and (self.falls or self.wild_from_ts - self._tail[-1] <= TABLE_AHEAD_MAX_NS)
        if self.rises and not is_mistaken:
            return "rising"
        return "falling" if self.falls else "mixed"


def whole_messages(blocks: Iterable[Records], where: str) -> Blocks:
    """Rows that share an instrument and a time are one message. Each snapshot message replaces the book."""
    held: list[Records] = []
    for block in filter(len, blocks):
        first, last = _outer_instants(block)
        if held and arrival(held[-1][-1:]) == arrival(block[:1]):
            held.append(block[:first])
            block = block[first:]
            last = max(last - first, 0)
        if len(block):
            if held:
                yield _marked(join(held))
            if last:
                yield _marked(block[:last])
            held = [block[last:]]
        if sum(map(len, held)) > MESSAGE_LEVELS_MAX:
            raise WarptapeError(f"{where}: more than {MESSAGE_LEVELS_MAX:,} levels share one time")
    if held:
        yield _marked(join(held))


def _marked(levels: Records) -> Records:
    if _are_interleaved(levels):
        # Bring together each instrument's rows of one instant, at the place of its first.
        instants = (np.diff(arrival(levels), prepend=0) != 0).cumsum() << 32 | levels["instrument"]
        _, firsts, groups = np.unique(instants, return_index=True, return_inverse=True)
        levels = pick(levels, np.argsort(firsts[groups], kind="stable"))
    _mark(levels)
    return levels


@subroutine
def _arrive_together(one: Records, other: Records) -> bool:
    return bool((one["received_ts"] or one["ts"]) == (other["received_ts"] or other["ts"]))


@kernel
def _outer_instants(levels: Records) -> tuple[int, int]:
    """Where the rows end that arrived with the first, and where those start that arrived with the last."""
    end = 1
    start = len(levels) - 1
    while end < len(levels) and _arrive_together(levels[0], levels[end]):
        end += 1
    while start and _arrive_together(levels[start - 1], levels[start]):
        start -= 1
    return end, start


@kernel
def _are_interleaved(levels: Records) -> bool:
    for at in range(1, len(levels)):
        before, level = levels[at - 1], levels[at]
        if before["instrument"] != level["instrument"] and _arrive_together(before, level):
            return True
    return False


@kernel
def _mark(levels: Records) -> None:
    """The levels of a snapshot arrive together, but may each bear the time of their last change."""
    levels[-1]["flags"] |= ENDS_MESSAGE
    for at in range(len(levels) - 1, 0, -1):
        before, level = levels[at - 1], levels[at]
        in_snapshot = level["flags"] & STARTS_SNAPSHOT
        if (
            _arrive_together(before, level)
            and before["instrument"] == level["instrument"]
            and before["flags"] & STARTS_SNAPSHOT == in_snapshot
            and (in_snapshot or before["ts"] == level["ts"])
        ):
            level["flags"] ^= in_snapshot
        else:
            before["flags"] |= ENDS_MESSAGE

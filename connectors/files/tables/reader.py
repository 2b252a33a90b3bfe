"""A table's events in time order, sorted if they must be."""

import logging
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Literal

import numpy as np

from warptape.connectors.files.book_files import book_file_of
from warptape.connectors.files.event_columns import packed
from warptape.connectors.files.merging import BY_ARRIVAL, BY_TIME, sorted_blocks
from warptape.connectors.files.reading import Blocks, LooseBlocks, Reading
from warptape.connectors.files.tables.bars import last_versions
from warptape.connectors.files.tables.depth import with_sides_kept
from warptape.connectors.files.tables.events import TableEvents
from warptape.connectors.files.tables.extras import within_their_bars
from warptape.connectors.files.tables.facts import table_facts
from warptape.connectors.files.tables.identities import with_trades_told_apart
from warptape.connectors.files.tables.messages import whole_messages
from warptape.connectors.files.tables.orders import OrderLog, with_true_ends
from warptape.connectors.files.tables.paired_books import with_books
from warptape.connectors.files.tables.table import Table
from warptape.connectors.files.text import TextFile
from warptape.kernels.errors import WarptapeError
from warptape.kernels.records import NO_TIME, TIME_MAX_NS, WILD_TIME, Records
from warptape.stream.clock import TABLE_AHEAD_MAX_NS, lone_leaps

log = logging.getLogger(__name__)

# Recorded depth is huge and comes in order of arrival, so only its start is checked.
_DEPTH_SURVEY_CHUNKS = 8

Order = Literal["rising", "falling", "mixed"]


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

    def blocks(self) -> LooseBlocks:
        order, wild_from_ts = self._survey()
        if order == "falling" and self._events.has_orders:
            raise WarptapeError(f"{self._table.name}: its orders run newest first: reverse its rows")
        blocks = self._as_stored(1.0) if order == "rising" else self._sorted(order == "falling")
        for step in self._finishing_steps(wild_from_ts):
            blocks = step(packed(block) for block in blocks)
        yield from blocks

    def _finishing_steps(self, wild_from_ts: int) -> Iterator[Callable[[Blocks], Blocks]]:
        """What can be done only to events in order. Plain trades and quotes need none."""
        events, name, limit = self._events, self._table.name, self._reading.instruments.limit
        if events.layout.shares_ids:
            yield lambda blocks: with_trades_told_apart(blocks, limit)
        if events.has_levels:
            yield lambda blocks: whole_messages(blocks, name)
        elif orders := self._orders:
            yield lambda blocks: with_true_ends(blocks, name, "order_flags" in events.names, limit)
            if file := self._book_file:
                yield lambda blocks: with_books(
                    blocks, file, events.spelling.price_scale, lambda: orders.row_count
                )
        elif events.has_bars:
            yield lambda blocks: last_versions(blocks, name, self._reading)
            if events.extra_names():
                yield within_their_bars
        elif events.layout.keeps_empty_side:
            yield lambda blocks: with_sides_kept(blocks, limit)
        if wild_from_ts < TIME_MAX_NS:
            yield lambda blocks: _with_wild_times(blocks, wild_from_ts)

    def _as_stored(self, share_of_work: float, is_reversed: bool = False) -> LooseBlocks:
        for block in self._events.blocks(is_reversed, self._orders):
            self.progress = self._table.progress * share_of_work
            self._event_count += len(block)
            yield block

    def _sorted(self, is_newest_first: bool) -> LooseBlocks:
        order = BY_ARRIVAL if self._events.has_books else BY_TIME
        reverse_ties = is_newest_first and order == BY_TIME
        stored = map(packed, self._as_stored(0.5, reverse_ties))
        for block in sorted_blocks(stored, order, reverse_ties, self._reading):
            self.progress += len(block) / max(self._event_count, 1) / 2
            yield block

    def _survey(self) -> tuple[Order, int]:
        """The order of the rows, and the time from which they are wild. Disorder ends the pass early."""
        events = self._events
        is_recorded_depth = self._events.has_books and "received_time" in events.names
        # Only a pass over the times can tell whether all are midnights.
        has_plain_times = not (is_recorded_depth or "date" in events.names or events.clock.are_midnights)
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


def _with_wild_times(blocks: Blocks, wild_from_ts: int) -> Blocks:
    for block in blocks:
        block["flags"][block["ts"] >= wild_from_ts] |= WILD_TIME
        yield block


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

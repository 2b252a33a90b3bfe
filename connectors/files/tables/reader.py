"""A table's events in time order: streamed if its rows are in order already, and otherwise sorted."""

from collections import Counter
from collections.abc import Iterable
from itertools import islice
from typing import Literal

import numpy as np

from warptape.connectors.files.reading import Blocks, BlockSource, Reading
from warptape.connectors.files.sorting import sorted_blocks, spilled
from warptape.connectors.files.tables.bars import refusing_disorder
from warptape.connectors.files.tables.books import MESSAGE_LEVELS_MAX, arrival, whole_messages
from warptape.connectors.files.tables.events import TableEvents
from warptape.connectors.files.tables.table import Table
from warptape.kernels.errors import WarptapeError
from warptape.kernels.records import NO_TIME, TIME_MAX_NS, WILD_TIME, Records
from warptape.stream.clock import TABLE_AHEAD_MAX_NS, lone_leaps

# Recorded depth is huge and comes in order of arrival, so only its start is checked.
_DEPTH_SURVEY_CHUNKS = 4

Order = Literal["rising", "falling", "mixed"]


class TableReader(BlockSource):
    def __init__(self, table: Table, reading: Reading) -> None:
        super().__init__(self._in_time_order())
        self._table = table
        self._reading = reading
        self._events = TableEvents(table, reading)
        self._stage: Literal["survey", "stream", "sort"] = "survey"
        self._tally: Counter[str] = Counter()  # events through each step of a sort

    @property
    def progress(self) -> float:
        if self._stage == "sort":
            done = self._tally["sorted"] + self._tally["given"]
            return (self._table.progress + done / max(self._tally["read"], 1)) / 3
        return self._table.progress if self._stage == "stream" else 0.0

    def _in_time_order(self) -> Blocks:
        order, wild_from_ts = self._survey()
        self._table.progress = 0.0
        self._stage = "stream" if order == "rising" else "sort"
        blocks = self._blocks_as_stored() if order == "rising" else self._sorted(order == "falling")
        if self._events.has_books:
            refusal = f"{self._table.name}: more than {MESSAGE_LEVELS_MAX:,} levels share one time"
            blocks = whole_messages(blocks, WarptapeError(refusal))
        for block in blocks:
            if wild_from_ts < TIME_MAX_NS:
                block["flags"][block["ts"] >= wild_from_ts] |= WILD_TIME
            yield block

    def _blocks_as_stored(self) -> Blocks:
        if self._reading.needs_ordered_bars and self._events.has_bars:
            return refusing_disorder(self._events.blocks(), self._table, self._reading)
        return self._events.blocks()

    def _survey(self) -> tuple[Order, int]:
        """The order of the rows, and the time from which they are wild. Disorder ends the pass early."""
        events = self._events
        is_recorded_depth = events.has_books and "received_time" in events.names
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

    def _sorted(self, is_newest_first: bool) -> Blocks:
        key = arrival if self._events.has_books else lambda events: events["ts"]
        reverse_ties = is_newest_first and not self._events.has_books
        unsorted = self._tallied(self._blocks_as_stored(), "read")
        ordered = self._tallied(sorted_blocks(unsorted, key, reverse_ties), "sorted")
        return self._tallied(spilled(ordered), "given")

    def _tallied(self, blocks: Iterable[Records], step: str) -> Blocks:
        for block in blocks:
            self._reading.stop_if_closed()
            self._tally[step] += len(block)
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

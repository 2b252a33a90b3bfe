"""One table's rows as events, in the table's own order."""

import logging
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import cache, cached_property

import numpy as np
import pyarrow as pa

from warptape.connectors.files.ahead import on_own_thread
from warptape.connectors.files.event_columns import EventColumns, packed
from warptape.connectors.files.reading import BLOCK_EVENTS, LooseBlocks, Reading, UnusableFile, join, pick
from warptape.connectors.files.tables import cells, depth, extras, values
from warptape.connectors.files.tables import columns as named
from warptape.connectors.files.tables.bars import find_bars
from warptape.connectors.files.tables.naming import BAD_SYMBOL, CRYPTO, SPREAD, UNWANTED, Naming
from warptape.connectors.files.tables.orders import OrderLog
from warptape.connectors.files.tables.recognition import recognise
from warptape.connectors.files.tables.rows import TableRows
from warptape.connectors.files.tables.spelling import SAMPLE_ROWS, Columns, Spelling
from warptape.connectors.files.tables.table import Chunk, Table
from warptape.connectors.files.tables.times import (
    BAD_TIME,
    TIME_FAULTS,
    TimeParser,
    day_comes_first,
    is_time,
)
from warptape.connectors.files.text import printable
from warptape.kernels.errors import WarptapeError
from warptape.kernels.records import DATED, EVENT, EXTENDED_HOURS, ROUND_THE_CLOCK, Records
from warptape.stream.instruments import NO_SLOT

log = logging.getLogger(__name__)

_MARKS = (-1, -99, -999, -9999, -99999, -999999)  # the usual ones for a missing price
_TIME_HELP = (
    "a time is a date from 1810 on, or a count of s, ms, us or ns since 1970 that falls between 1980 and 2100"
)


class TableEvents:
    """The first rows settle what names cannot: the decimal mark, trades or levels, and the length of bars."""

    def __init__(self, table: Table, reading: Reading) -> None:
        self._table = table
        self._reading = reading
        self._first_fault = ""
        self._has_rows = False
        self.match, self.names = recognise(table, reading)
        self.layout = self.match.layout
        if self.layout.note:
            log.warning("%s: %s", table.name, self.layout.note)
        self.has_bars, self.has_orders = "open" in self.names, "order_id" in self.names
        # A price that the user has chosen apart from the range, such as an adjusted close, may lie outside.
        mapped = named.mapping_within(reading.columns, table.column_names)
        self._within_range = [name for name in ("open", "close") if name not in mapped or "high" in mapped]
        self.depth = named.count_levels(self.names)

        chunk, written = self._first_rows()
        with self._explaining(chunk):
            self.spelling = Spelling(table.name, self.match, written, self.names["time"] == "ts_event")
            self.timezone = self.spelling.timezone or reading.timezone
            self.clock = TimeParser(self.timezone, cache(self._is_day_first))
            columns = self.spelling.respelled(written)
            ts = self.clock.parse(columns["time"], columns.get("date"))
            self._check_times(ts, chunk, written)
            # Totals, and rows of units, have no time and must settle nothing.
            timed = cells.from_numpy(np.flatnonzero(is_time(ts)) if is_time(ts).any() else np.arange(len(ts)))
            columns, ts = _taken(columns, timed), ts[cells.to_numpy(timed)]
            self.has_levels = self._are_levels({name: each[:SAMPLE_ROWS] for name, each in columns.items()})
            self._fall_back(columns)
            self.has_books = self.has_levels or self.has_orders or self.depth > 0
            self.naming = Naming(table, reading, self.match, self.has_books)
            self.names = self.naming.settle(self.names, columns, int(ts[0]))
            self.bars = None
            if self.has_bars:
                columns = {ours: chunk.columns[name] for ours, name in self.names.items()}
                columns = self.spelling.respelled(_taken(columns, timed))
                self.bars = find_bars(table, reading, self.match, self.names["time"], columns, ts, self.clock)
        self.names.pop("bar", None)
        self._kind = self.has_bars, self.has_levels, self.has_orders, "price" in self.names
        self._extras = reading.extra_columns.add_table(self._kind, table.column_names)
        self._check_extras()
        if "date" not in self.names and self.spelling.decimal_mark != ",":
            times = [
                name for name in named.TIMES if name in self.names and self.layout.time_of_day != "digits"
            ]
            ids = ["order_id"] * self.has_orders + ["id"] * (self.layout.shares_ids and "id" in self.names)
            table.whole_columns = [self.names[name] for name in times + ids]
            table.real_columns = [self.names[name] for name in filter(named.is_number, self.names)]
        self._check_zone()
        is_overruled = self.clock.saw_no_zone and reading.timezone not in (None, self.timezone)
        if is_overruled and self.timezone == self.layout.timezone:
            log.warning(
                "%s: its times are read in %s, as the layout %s says, and not in --timezone: for another "
                "zone, set `timezone` in a layout like it under [layouts]",
                table.name,
                self.timezone,
                self.match.name,
            )

    def times(self) -> Iterator[tuple[Records, Records | None]]:
        """Only the usable times and their arrival times, a chunk at a time. Nothing is counted."""
        for chunk, columns in on_own_thread(
            self._chunks(name for name in named.TIMES if name in self.names), self._reading
        ):
            with self._explaining(chunk):
                columns = self.spelling.respelled(columns)
                ts = self.clock.parse(columns["time"], columns.get("date"))
                received_ts = self._arrivals(columns)
            usable = slice(None) if is_time(ts.min(initial=0)) else is_time(ts)
            yield ts[usable], None if received_ts is None else received_ts[usable]

    def extra_names(self) -> list[str]:
        """The columns that its rows give cells for. It depends on the other tables."""
        return self._reading.extra_columns.of_kind(self._kind)

    def blocks(self, is_reversed: bool, orders: OrderLog | None) -> LooseBlocks:
        extra_names = self.extra_names()
        for chunk, columns in on_own_thread(self._chunks(self.names, self._extras), self._reading):
            self._reject_malformed(chunk)
            if orders:
                orders.note_malformed(chunk.malformed)
            # A row of levels makes many events.
            width = self.depth + len(extra_names)
            step = max(BLOCK_EVENTS // width if width else len(chunk.numbers), 1)
            for start in range(0, len(chunk.numbers), step):
                numbers = chunk.numbers[start : start + step]
                with self._explaining(chunk._replace(numbers=numbers)):
                    part = {name: column[start : start + step] for name, column in columns.items()}
                    part = self.spelling.respelled(part)
                    events: Records | EventColumns
                    if orders:
                        events = self._orders(orders, part, numbers)
                    else:
                        events, rows = self._events(part, numbers)
                    if extra_names:
                        rows = np.arange(len(numbers))[rows]
                        own = chunk.columns.slice(start, step)
                        given = {name: self._extra(name, own, numbers) for name in extra_names}
                        events = extras.with_cells(packed(events), rows, given, is_reversed)
                self._has_rows |= len(events) > 0
                yield events
        if not self._has_rows:
            raise self._no_usable_row()

    def _orders(self, orders: OrderLog, columns: Columns, row_numbers: Records) -> Records:
        rows, markets = self._headed(columns, row_numbers)
        is_trade = cells.translate(columns["action"], self.layout.trade_actions.__contains__, bool)
        trades = np.empty(0, EVENT)
        if len(places := np.flatnonzero(is_trade & rows.kept)):
            found, kept = self._of_one_kind(_taken(columns, cells.from_numpy(places)), row_numbers[places])
            trades, places = packed(found), places[kept]
        return orders.events(rows, markets, trades, places)

    def _events(self, columns: Columns, row_numbers: Records) -> tuple[Records | EventColumns, Records]:
        """As `_of_one_kind`, where a row may be both a quote and a trade."""
        quote_names = [name for name in columns if named.is_quoted(name)]
        if "action" not in columns and not (quote_names and "price" in columns):
            return self._of_one_kind(columns, row_numbers)
        if "action" in columns:
            is_trade = cells.translate(columns["action"], self.layout.trade_actions.__contains__, bool)
            is_quote = np.full(len(is_trade), bool(quote_names))
        else:  # a row with a price is a trade, and any other a quote
            is_trade = cells.is_filled(columns["price"])
            is_quote = ~is_trade
            for name in filter(named.is_price, quote_names):
                is_quote |= cells.is_filled(columns[name])
        parts = []
        for is_chosen, others in (
            (is_quote, named.TRADE_VALUES),
            (is_trade & ("price" in columns), quote_names),
        ):
            if len(places := np.flatnonzero(is_chosen)):
                own = {name: columns[name] for name in columns.keys() - set(others)}
                own = _taken(own, cells.from_numpy(places))
                events, rows = self._of_one_kind(own, row_numbers[places])
                parts.append((packed(events), places[rows]))
        if not parts:
            return np.empty(0, EVENT), np.empty(0, np.int64)
        # A row that is both gives its quote or book, and then its trade.
        rows = np.concatenate([places for _, places in parts])
        order = np.argsort(rows, kind="stable")
        return pick(join([events for events, _ in parts]), order), rows[order]

    def _extra(self, name: str, columns: pa.RecordBatch, row_numbers: Records) -> Records:
        if name not in self._extras:
            return np.full(len(row_numbers), np.nan)
        numbers = extras.numbers(columns[name], self.spelling.decimal_mark)
        if len(bad := np.flatnonzero(np.isinf(numbers))):
            fault = f"{printable(name)} {str(columns[name][bad[0]])[:40]!r}, which is taken as null"
            self._reading.rejects.add("bad_cell", len(bad), f"{self._place(row_numbers[bad[0]])} ({fault})")
        return np.where(np.isinf(numbers), np.nan, numbers)

    def _check_extras(self) -> None:
        for name in self._extras:
            where = f"column({name!r}): {self._table.name}"
            if self._table.column_names.count(name) > 1:
                raise WarptapeError(f"{where} has two columns of this name")
            if self.has_levels or self.has_orders:
                raise WarptapeError(f"{where} has levels or orders: put it with trades, quotes or bars")
            with closing(self._chunks(["time"], [name])) as chunks:
                chunk, _ = next(chunks)
            with self._explaining(chunk):
                numbers = extras.numbers(chunk.columns[name], self.spelling.decimal_mark)
            if np.isinf(numbers).any() and not np.isfinite(numbers).any():
                cell = str(chunk.columns[name][int(np.isinf(numbers).argmax())])[:40]
                raise WarptapeError(f"{where} has {cell!r} in this column, and no numbers")

    def _of_one_kind(self, columns: Columns, row_numbers: Records) -> tuple[Records | EventColumns, Records]:
        """The events, and the rows that they come from, as indices or a mask."""
        rows, markets = self._headed(columns, row_numbers)
        if named.count_levels(columns):
            return depth.snapshots(rows, markets, self.depth)
        if self.bars:
            values.fill_bars(rows, markets, self.bars, self._within_range)
        elif self.has_levels:
            values.fill_levels(rows, markets)
        elif "bid" in columns:
            values.fill_quotes(rows, markets)
        else:
            values.fill_trades(rows, markets)
            if self._is_unzoned() and (rows.fields["flags"] & EXTENDED_HOURS).any():
                raise self._reading.zones.refusal("what its Form T trades may set depends on the time of day")
        events = rows.events()
        return events if rows.kept.all() else pick(packed(events), rows.kept), rows.kept

    def _headed(self, columns: Columns, row_numbers: Records) -> tuple[TableRows, Records]:
        """Rows with their instruments and times, and their markets."""
        rows = TableRows(columns, row_numbers, self.spelling, self._reject, lambda: self._signed)
        rows.fields["instrument"] = slots = self.naming.slots(columns, len(rows))
        rows.fields["ts"] = ts = self.clock.parse(columns["time"], columns.get("date"))
        if (received_ts := self._arrivals(columns)) is not None:
            rows.fields["received_ts"] = received_ts
        self._check_zone()
        if not (are_named := slots.min() >= 0):
            rows.kept &= slots != UNWANTED
            self._has_rows |= not rows.kept.all()  # rows of other symbols are no fault of the file
        if not is_time(ts.min()):
            for fault, reason in TIME_FAULTS.items():
                rows.reject(reason, ts == fault, "time")
        self.naming.check_constants(columns, is_time(ts))
        if not are_named:
            rows.reject("bad_symbol", slots == BAD_SYMBOL, "symbol")
            rows.reject("too_many_instruments", slots == NO_SLOT, "symbol")
        markets = self.naming.markets_of(slots)
        rows.fields["flags"] = (markets >= CRYPTO) * np.uint16(ROUND_THE_CLOCK)
        if not self.bars and self.has_dates_alone():
            rows.fields["flags"] |= np.uint16(DATED)
        return rows, markets

    def _is_unzoned(self) -> bool:
        return self.clock.saw_no_zone and not self.timezone

    def has_dates_alone(self) -> bool:
        if self.bars:
            return self.bars.is_dated
        return self.clock.are_midnights and self._is_unzoned() and not self.clock.saw_zone

    def _check_zone(self) -> None:
        """Dates alone have no need of one, and can be put in order with anything."""
        if self.has_dates_alone():
            return
        if self.clock.saw_zone or self.spelling.timezone:
            self._reading.zones.add_zoned(self._table.name)
        if self._is_unzoned():
            self._reading.zones.add_unzoned(self._table.name, self.bars.length_ns if self.bars else 0)

    def _arrivals(self, columns: Columns) -> Records | None:
        if "received_time" not in columns:
            return None
        return self.clock.parse(columns["received_time"], columns.get("date")).clip(min=0)

    def _chunks(
        self, our_names: Iterable[str], extra_names: Iterable[str] = ()
    ) -> Generator[tuple[Chunk, Columns], None, None]:
        names = {ours: self.names[ours] for ours in our_names}
        wanted = list(dict.fromkeys([*names.values(), *extra_names]))
        for chunk in self._reading.until_closed(self._table.chunks(wanted)):
            yield chunk, {ours: chunk.columns[name] for ours, name in names.items()}

    def _first_rows(self) -> tuple[Chunk, Columns]:
        with closing(self._chunks(self.names)) as chunks:
            chunk, columns = next(chunks, (None, {}))
        if chunk and len(chunk.numbers):
            return chunk, columns
        if chunk:
            self._reject_malformed(chunk)
        raise self._no_usable_row()

    @cached_property
    def _signed(self) -> Records:
        """By slot, whether it has two different negative prices. A stray one, or a mark, is a fault."""
        lowest, highest = np.zeros(len(self.naming.markets)), np.full(len(self.naming.markets), -np.inf)
        price_names = list(filter(named.is_price, self.names))
        naming = self.names.keys() & {"symbol", "share_class", "venue", "exchange"}
        for chunk, columns in self._chunks(["time", *naming, *price_names]):
            with self._explaining(chunk):
                for prices in (self.spelling.numbers(name, columns[name]) for name in price_names):
                    if len(places := np.flatnonzero(prices < 0)):
                        places = places[np.isfinite(prices[places]) & ~np.isin(prices[places], _MARKS)]
                        names = self.spelling.respelled({name: columns[name] for name in naming})
                        slots = self.naming.slots(names, len(prices))[places]
                        np.minimum.at(lowest, slots, prices[places])
                        np.maximum.at(highest, slots, prices[places])
        is_signed: Records = (lowest < highest) & (self.naming.markets != SPREAD)
        if is_signed[:BAD_SYMBOL].any():
            advice = "if they are faults, set negative_prices = false in a layout under [layouts]"
            log.warning("%s: its prices of zero and less are taken as real; %s", self._table.name, advice)
        return is_signed

    def _fall_back(self, columns: Columns) -> None:
        """A column that is often 0 gives way to the layout's second choice."""
        for ours in self.layout.fallbacks:
            second = self.names.pop(named.fallback_of(ours), None)
            is_unused = ours not in columns or (self.spelling.numbers(ours, columns[ours]) == 0).mean() > 0.1
            if second and is_unused and ours not in self._reading.columns:
                self.names[ours] = second

    def _check_times(self, ts: Records, chunk: Chunk, columns: Columns) -> None:
        """When nearly all times are bad, the column is at fault, and the few others pass only by luck."""
        if (is_bad := ts == BAD_TIME).mean() > 0.95:
            first = int(is_bad.argmax())
            cell = f"{printable(self.names['time'])} {str(columns['time'][first])[:40]!r}"
            fault = f"is not a usable time, like {is_bad.sum()} of the first {len(ts)} rows: {_TIME_HELP}"
            raise UnusableFile(f"{self._place(chunk.numbers[first])}: {cell} {fault}")

    def _are_levels(self, sample: Columns) -> bool:
        """Levels have the columns of trades, but a snapshot mark, or bids and asks for sides and no ids."""
        if not {"side", "size"} <= sample.keys() or "action" in sample or any(map(named.is_quoted, sample)):
            return False
        if self.layout.kind:
            return self.layout.kind == "levels"
        if "is_snapshot" in sample or "id" in sample or "taker" in self.names["side"].lower():
            return "is_snapshot" in sample
        if cells.translate(sample["side"], lambda word: word.lower() in values.BOOK_SIDES, bool).mean() > 0.5:
            return True
        if (self.spelling.numbers("size", sample["size"]) == 0).mean() > 0.05:
            raise WarptapeError(
                f"{self._table.name}: it has the sides of trades, but many sizes are 0, as those of level-2 "
                'changes are: set kind = "trades" or "levels" in a layout under [layouts]'
            )
        return False

    def _is_day_first(self) -> bool | None:
        if self.layout.day_first is not None:
            return self.layout.day_first
        name = "date" if "date" in self.names else "time"
        findings = (day_comes_first(columns[name]) for _, columns in self._chunks([name]))
        return next((finding for finding in findings if finding is not None), None)

    def _reject_malformed(self, chunk: Chunk) -> None:
        if len(chunk.malformed):
            fault = f"not the {len(self._table.column_names)} cells of the header"
            self._reject("malformed_row", len(chunk.malformed), chunk.malformed[0], fault)

    def _reject(self, reason: str, count: int, row_number: int, fault: str) -> None:
        self._first_fault = self._first_fault or f"{self._table.row_word} {row_number}: {reason} ({fault})"
        self._reading.rejects.add(reason, count, f"{self._place(row_number)} ({fault})")

    def _no_usable_row(self) -> UnusableFile:
        cause = self._first_fault and f"no usable row. The first fault is at {self._first_fault}"
        nothing = "no trades" if "action" in self.names and not self.has_orders else "no rows"
        return UnusableFile(f"{self._table.name} has {cause or nothing}")

    def _place(self, row_number: int) -> str:
        return f"{self._table.name} {self._table.row_word} {row_number}"

    @contextmanager
    def _explaining(self, chunk: Chunk) -> Iterator[None]:
        try:
            yield
        except cells.AmbiguousCell as fault:
            raise WarptapeError(f"{self._place(chunk.numbers[fault.index])}: {fault}") from None
        except (pa.ArrowNotImplementedError, pa.ArrowInvalid) as fault:
            cause = printable(str(fault))
            raise WarptapeError(f"{self._table.name}: a column's type cannot be read ({cause})") from None


def _taken(columns: Columns, indices: pa.Array) -> Columns:
    return {name: column.take(indices) for name, column in columns.items()}

"""One table's rows as events, in the table's own order."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cache

import numpy as np
import pyarrow as pa

from warptape.connectors.files.reading import Blocks, Reading, UnusableFile, join, pick
from warptape.connectors.files.tables import values
from warptape.connectors.files.tables.bars import infer_bar_ns
from warptape.connectors.files.tables.cells import AmbiguousCell, find_decimal_mark, labels, numbers
from warptape.connectors.files.tables.layout import BAR_PRICES, QUOTE_VALUES, choose_columns, plain_name
from warptape.connectors.files.tables.naming import BAD_SYMBOL, CRYPTO, UNWANTED, Naming, unnamed_symbol
from warptape.connectors.files.tables.rows import TableRows
from warptape.connectors.files.tables.table import Chunk, Table
from warptape.connectors.files.tables.times import DAY_NS, TIME_FAULTS, TimeParser, day_comes_first
from warptape.kernels.errors import WarptapeError
from warptape.kernels.records import ROUND_THE_CLOCK, SECOND_NS, Records
from warptape.stream.instruments import NO_SLOT

log = logging.getLogger(__name__)

_SAMPLE_ROWS = 2000
_TIMES = ("time", "date", "received_time")
_NUMBERS = ("price", "size", "volume", *BAR_PRICES, *QUOTE_VALUES)
_TIME_HELP = "; a time is a date, or a count of s, ms, us or ns since 1970 that falls between 1980 and 2100"


class TableEvents:
    def __init__(self, table: Table, reading: Reading) -> None:
        self._table = table
        self._reading = reading
        self.names = choose_columns(table.name, table.column_names, reading.columns)
        self._times = TimeParser(reading.timezone, cache(self._is_day_first))
        self._first_fault = ""
        self._has_rows = False
        with closing(self._chunks(self.names)) as chunks:
            if not (
                first := next(((chunk, columns) for chunk, columns in chunks if len(chunk.numbers)), None)
            ):
                raise self._no_usable_row()
        chunk, columns = first
        sample = {name: column[:_SAMPLE_ROWS] for name, column in columns.items()}
        self._decimal_mark = find_decimal_mark(sample[name] for name in _NUMBERS if name in sample)
        self.has_bars = "open" in columns
        self.has_books = (
            "side" in columns
            and "bid" not in columns
            and ("is_snapshot" in columns or _has_book_sides(sample))
        )
        is_tardis = (
            plain_name(self.names.get("received_time", "")) == "localtimestamp" and "exchange" in columns
        )
        symbol = None if "symbol" in columns else unnamed_symbol(table, reading)
        self._naming = Naming(reading, symbol, is_tardis, self.has_books)
        with self._explaining(chunk):
            self._bar_ns = self._find_bar_ns(columns) if self.has_bars else 0
        table.progress = 0.0

    def times(self) -> Iterator[tuple[Records, Records | None]]:
        """Only the usable times and arrival times, a chunk at a time. Nothing is counted."""
        for chunk, columns in self._chunks({name: self.names[name] for name in _TIMES if name in self.names}):
            with self._explaining(chunk):
                ts, received_ts = (
                    self._times.parse(columns["time"], columns.get("date")),
                    self._arrivals(columns),
                )
            usable = slice(None) if ts.min(initial=1) > 0 else ts > 0
            yield ts[usable], None if received_ts is None else received_ts[usable]

    def blocks(self) -> Blocks:
        for chunk, columns in self._chunks(self.names):
            if len(chunk.malformed):
                self._reject(
                    "malformed_row", len(chunk.malformed), chunk.malformed[0], "not the header's columns"
                )
            if len(chunk.numbers):
                with self._explaining(chunk):
                    events = self._events(columns, chunk.numbers)
                self._has_rows |= len(events) > 0
                yield events
        if not self._has_rows:
            raise self._no_usable_row()

    def _events(self, columns: dict[str, pa.Array], row_numbers: Records | range) -> Records:
        if "bid" in columns and "price" in columns:
            return self._quotes_and_trades(columns, np.asarray(row_numbers))
        rows = self._filled(columns, row_numbers)
        return rows.events if rows.kept.all() else pick(rows.events, rows.kept)

    def _quotes_and_trades(self, columns: dict[str, pa.Array], row_numbers: Records) -> Records:
        """A row with a price is a trade, and any other a quote. One with both is a quote, then a trade."""
        has = {
            name: ~np.isnan(numbers(columns[name], self._decimal_mark)) for name in ("price", "bid", "ask")
        }
        parts, places = [], []
        for chosen, other in ((has["bid"] | has["ask"] | ~has["price"], "price"), (has["price"], "bid")):
            indices = np.flatnonzero(chosen)
            taken = pa.Array.from_buffers(pa.int64(), len(indices), [None, pa.py_buffer(indices)])
            own = {name: column.take(taken) for name, column in columns.items() if name != other}
            rows = self._filled(own, row_numbers[indices])
            parts.append(rows.events if rows.kept.all() else pick(rows.events, rows.kept))
            places.append(indices[rows.kept])
        return pick(join(parts), np.argsort(np.concatenate(places), kind="stable"))

    def _filled(self, columns: dict[str, pa.Array], row_numbers: Records | range) -> TableRows:
        rows = TableRows(columns, row_numbers, self._decimal_mark, self._reject)
        events = rows.events
        events["instrument"] = slots = self._naming.slots(columns, len(events))
        events["ts"] = ts = self._times.parse(columns["time"], columns.get("date"))
        if (received_ts := self._arrivals(columns)) is not None:
            events["received_ts"] = received_ts
        self._say_if_no_zone()
        rows.kept &= slots != UNWANTED
        self._has_rows |= not rows.kept.all()
        for fault, reason in TIME_FAULTS.items():
            rows.reject(reason, ts == fault, "time")
        rows.reject("bad_symbol", slots == BAD_SYMBOL, "symbol")
        rows.reject("too_many_instruments", slots == NO_SLOT, "symbol")
        markets = self._naming.markets.take(slots)
        events["flags"] = (markets >= CRYPTO) * np.uint16(ROUND_THE_CLOCK)
        if self.has_bars:
            values.fill_bars(rows, markets, self._bar_ns)
        elif self.has_books:
            values.fill_levels(rows, markets)
        elif "bid" in columns:
            values.fill_quotes(rows, markets)
        else:
            values.fill_trades(rows, markets)
        return rows

    def _arrivals(self, columns: dict[str, pa.Array]) -> Records | None:
        if "received_time" not in columns:
            return None
        return self._times.parse(columns["received_time"], columns.get("date")).clip(min=0)

    def _chunks(self, names: dict[str, str]):  # type: ignore[no-untyped-def]
        for chunk in self._table.chunks(list(dict.fromkeys(names.values()))):
            yield chunk, {ours: chunk.columns[name] for ours, name in names.items()}

    def _is_day_first(self) -> bool | None:
        dates = {"date": self.names.get("date", self.names["time"])}
        findings = (day_comes_first(columns["date"]) for _, columns in self._chunks(dates))
        return next((finding for finding in findings if finding is not None), None)

    def _find_bar_ns(self, columns: dict[str, pa.Array]) -> int:
        starts = self._times.parse(columns["time"], columns.get("date"))
        if not (usable := starts > 0).any():
            return self._reading.bar_ns or 60 * SECOND_NS  # the rows will be refused for their times
        symbols = labels(columns["symbol"])[1] if "symbol" in columns else np.zeros(len(starts), np.int64)
        bar_ns = self._table.bar_ns or infer_bar_ns(starts[usable], symbols[usable], self._reading.timezone)
        if self.names["time"] == "window_start" and (bar_ns or 0) < DAY_NS:
            bar_ns = min(bar_ns or DAY_NS, 60 * SECOND_NS)  # the vendor's flat files hold minutes or days
        if not (bar_ns := bar_ns or self._reading.bar_ns):
            raise WarptapeError(
                f"{self._table.name}: one bar a symbol does not show their length: give --bar"
            )
        log.info("%s: bars of %g s, timed by their starts", self._table.name, bar_ns / SECOND_NS)
        return bar_ns

    def _say_if_no_zone(self) -> None:
        if self._times.saw_no_zone and not self._reading.timezone and not hasattr(self, "_has_said"):
            self._has_said = True
            log.warning(
                "%s: times have no zone and are read as UTC; --timezone gives another", self._table.name
            )

    def _reject(self, reason: str, count: int, row_number: int, cell: str) -> None:
        place = f"{self._table.row_word} {row_number} ({cell})"
        self._first_fault = self._first_fault or f"{place}: {reason}{_TIME_HELP * (reason == 'bad_time')}"
        self._reading.rejects.add(reason, count, f"{self._table.name} {place}")

    def _no_usable_row(self) -> UnusableFile:
        cause = (
            f"no usable row. The first fault is at {self._first_fault}" if self._first_fault else "no rows"
        )
        return UnusableFile(f"{self._table.name} has {cause}")

    @contextmanager
    def _explaining(self, chunk: Chunk) -> Iterator[None]:
        try:
            yield
        except AmbiguousCell as fault:
            place = f"{self._table.row_word} {chunk.numbers[fault.index]}"
            raise WarptapeError(f"{self._table.name} {place}: {fault}") from None
        except (pa.ArrowNotImplementedError, pa.ArrowInvalid) as fault:
            raise WarptapeError(
                f"{self._table.name}: a column has a type that cannot be read ({fault})"
            ) from None


def _has_book_sides(sample: dict[str, pa.Array]) -> bool:
    words, rows = labels(sample["side"])
    is_book_side = np.array([word.lower() in values.BOOK_SIDES for word in words]).take(rows)
    return "id" not in sample and bool(is_book_side.mean() > 0.5)

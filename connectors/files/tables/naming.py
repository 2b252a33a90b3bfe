"""Which instrument each row of a table is about."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import numpy as np
import pyarrow as pa

from warptape.connectors.files.file_symbols import NamedBy, read_name
from warptape.connectors.files.reading import Reading
from warptape.connectors.files.tables.cells import (
    encoded,
    from_numpy,
    is_filled,
    label_texts,
    labels,
    to_numpy,
)
from warptape.connectors.files.tables.spelling import Columns
from warptape.connectors.files.tables.table import Match, Table
from warptape.connectors.symbols import canonical_symbol, is_futures_spread, is_pair
from warptape.kernels.errors import WarptapeError
from warptape.kernels.native.addresses import address_of, ints_at
from warptape.kernels.native.jit import lean_kernel
from warptape.kernels.records import Records
from warptape.stream.instruments import INSTRUMENTS_MAX, NAME_BYTES_MAX, NO_SLOT

# In place of a slot, besides NO_SLOT.
UNWANTED, BAD_SYMBOL = -2, -3

# Markets, which differ in hours, conditions and the prices that they allow.
STOCK, OPTION, SPREAD, CRYPTO, FOREX = range(5)

_DEBRIS = re.compile('["\N{REPLACEMENT CHARACTER}]')  # of a cell broken over lines, or of another encoding
_PAIR = re.compile(r"[A-Z0-9]{2,}([-/])[A-Z]{3,}")
_FLOAT_ID = re.compile(r"^(\d+)\.0$")  # as pandas saves integers beside blanks
_OPTION = re.compile(r"\d{6}[CP]\d{8}$")
_MARKETS = {"crypto": CRYPTO, "forex": FOREX}
# Columns that tell instruments apart only where they vary, and what they then are.
_TELLING = {"instrument_id": "symbol", "publisher": "venue"}


class Naming:
    """Turns symbol and venue columns into slots.

    An `exchange` column names the venue only for crypto and for books: a stock is one instrument wherever
    it trades. A layout's market holds for all rows, whatever their symbols look like.
    """

    def __init__(self, table: Table, reading: Reading, match: Match, has_books: bool) -> None:
        self.markets = np.zeros(reading.instruments.limit - BAD_SYMBOL, np.uint8)  # by slot, or by fault
        self._instruments = reading.instruments
        self._wanted = set(map(canonical_symbol, reading.symbols))
        self._table = table
        self._reading = reading
        self._match = match
        self._named_by: NamedBy | None = None
        self._constants: dict[str, tuple[str, str]] = {}  # by our name: the table's name, and its one value
        self._has_books = has_books
        self._dictionary: pa.Array | None = None
        self._slot = lru_cache(INSTRUMENTS_MAX)(self._find_slot)
        self._market = lru_cache(INSTRUMENTS_MAX)(self._find_market)

    def settle(self, names: dict[str, str], first: Columns, first_ts: int) -> dict[str, str]:
        """The columns to read, now that the first rows have shown which of them name instruments."""
        names = dict(names)
        if "instrument_id" in names and "symbol" in names:
            unused = {"instrument_id"} if is_filled(first["symbol"]).any() else {"symbol", "share_class"}
            names = {ours: name for ours, name in names.items() if ours not in unused}
        if "symbol" not in names and self._table.path:
            groups = self._match.groups
            stated = self._match.filled(self._match.layout.symbol)
            first_day = np.datetime64(first_ts, "ns").astype("M8[D]").item()
            self._named_by = read_name(self._table.path, first_day, stated, groups.get("source", ""))
        is_named = bool(self._named_by and self._named_by.is_clear)
        for ours, meaning in _TELLING.items():
            if ours in names and meaning in names:
                del names[ours]
            elif ours in names:
                value, *others = _distinct(first[ours])
                is_given = len(self._reading.symbols) == 1 and value not in self._wanted
                if others or (meaning == "symbol" and value and not (is_named or is_given)):
                    names[meaning] = names.pop(ours)
                else:
                    self._constants[ours] = names[ours], value
        if "symbol" not in names and self._named_by:
            self._reading.file_symbols.add(self._named_by)
        elif "symbol" not in names and len(self._reading.symbols) != 1:
            raise WarptapeError(f"{self._table.name} has no symbol column: add one, or give one symbol")
        return names

    @cached_property
    def _symbol(self) -> str:
        """That of a table with no column for it. It depends on the other files, so it is asked for late."""
        if not self._named_by:
            return self._reading.symbols[0]
        return self._reading.file_symbols.symbol_of(self._named_by, self._table.name, self._reading.symbols)

    def check_constants(self, columns: Columns, is_usable: Records) -> None:
        for ours, (name, value) in self._constants.items():
            if ours in columns and set(_distinct(columns[ours], is_usable)) - {value}:
                raise WarptapeError(
                    f"{self._table.name}: its column {name!r} begins with one value, but has others later: "
                    f"name it as {_TELLING[ours]} under [columns]"
                )

    def slots(self, columns: Columns, count: int) -> Records:
        if "symbol" in columns:
            dictionary, rows = encoded(columns["symbol"])
            if not (self._dictionary is not None and self._dictionary.equals(dictionary)):
                self._dictionary = dictionary
                self._symbols = _Symbols(label_texts(dictionary), self._slot, self._market)
            known = self._symbols
        else:
            known, rows = _Symbols([self._symbol], self._slot, self._market), np.zeros(count, np.int32)
        places, are_venues = columns.get("venue"), "venue" in columns or self._has_books
        if places is None and "exchange" in columns and (are_venues or known.has_crypto):
            places = columns["exchange"]
        if places is None:
            return _looked_up(known.slots_on(""), rows)
        names, venue_rows = encoded(places)
        venues = [name.removesuffix(".0") for name in label_texts(names)]
        is_crypto_alone = known.texts[1:] in ([], [""]) and known.has_crypto
        if (are_venues or is_crypto_alone) and not venue_rows.any():  # one venue for all, as is usual
            return _looked_up(known.slots_on(venues[0]), rows)
        pairs = from_numpy(rows * np.int64(len(venues)) + venue_rows).dictionary_encode()
        slots = []
        for pair in pairs.dictionary.to_pylist():
            symbol, venue = known.texts[pair // len(venues)], venues[pair % len(venues)]
            slots.append(self._slot(symbol, venue if are_venues or self._market(symbol) == CRYPTO else ""))
        return _looked_up(np.array(slots, np.int32), to_numpy(pairs.indices))

    def markets_of(self, slots: Records) -> Records:
        return _looked_up(self.markets, slots)

    def _find_slot(self, written: str, venue: str) -> int:
        symbol = canonical_symbol(_FLOAT_ID.sub(r"\1", written))
        is_name = all(len(name.encode()) <= NAME_BYTES_MAX and name.isprintable() for name in (symbol, venue))
        if not symbol or not is_name or _DEBRIS.search(symbol + venue):
            return BAD_SYMBOL
        if self._wanted and symbol not in self._wanted:
            return UNWANTED
        if (slot := self._instruments.slot(symbol, venue or None)) != NO_SLOT:
            self.markets[slot] = self._market(written)
        return slot

    def _find_market(self, written: str) -> int:
        if market := self._match.layout.market:
            return _MARKETS[market]
        if is_pair(written):
            return CRYPTO if written.startswith("X:") else FOREX
        if pair := _PAIR.fullmatch(written):
            return CRYPTO if pair[1] == "-" else FOREX
        return SPREAD if is_futures_spread(written) else OPTION if _OPTION.search(written) else STOCK


@dataclass
class _Symbols:
    """Those of a chunk. The next chunk of a Parquet row group has the same, and a market has thousands."""

    texts: list[str]
    slot_of: Callable[[str, str], int]
    market_of: Callable[[str], int]
    _slots: dict[str, Records] = field(default_factory=dict)

    def slots_on(self, venue: str) -> Records:
        if venue not in self._slots:
            self._slots[venue] = np.array([self.slot_of(text, venue) for text in self.texts], np.int32)
        return self._slots[venue]

    @cached_property
    def has_crypto(self) -> bool:
        return CRYPTO in map(self.market_of, self.texts)


def _looked_up(table: Records, indices: Records) -> Records:
    """`table[indices]`, for which NumPy would first widen them. A damaged file's get the last entry."""
    indices, found = np.ascontiguousarray(indices, np.int32), np.empty(len(indices), table.dtype)
    _look_up(table, address_of(indices), found)
    return found


@lean_kernel
def _look_up(table: Records, indices_address: int, found: Records) -> None:
    for row in range(len(found)):
        index = ints_at(indices_address)[row]
        found[row] = table[index if -len(table) <= index < len(table) else -1]


def _distinct(column: pa.Array, chosen: Records | slice = slice(None)) -> list[str]:
    if pa.types.is_integer(column.type) and not column.null_count and len(column):
        numbers = to_numpy(column)
        if numbers.min() == numbers.max():
            return [str(numbers[0])] * bool(isinstance(chosen, slice) or chosen.any())
    words, rows = labels(column)
    return [*dict.fromkeys(words[index] for index in np.flatnonzero(np.bincount(rows[chosen])))]

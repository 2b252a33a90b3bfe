"""The prices, sizes and flags of each kind of row."""

import re
import zlib
from collections.abc import Iterable
from functools import partial

import numpy as np
import pyarrow as pa

from warptape.connectors.files.tables.bars import TableBars
from warptape.connectors.files.tables.cells import labels, to_numpy, to_text, translate
from warptape.connectors.files.tables.columns import BAR_PRICES
from warptape.connectors.files.tables.conditions import condition_ids, exchange_id
from warptape.connectors.files.tables.naming import CRYPTO, OPTION, SPREAD, STOCK
from warptape.connectors.files.tables.rows import TableRows
from warptape.connectors.files.tables.spelling import Columns
from warptape.connectors.symbols import IDENTITY_MULTIPLIER, IDENTITY_SEED
from warptape.connectors.venues import DEFAULT_VENUE
from warptape.kernels import records
from warptape.kernels.native.jit import kernel, lean_kernel, subroutine
from warptape.kernels.records import Records
from warptape.kernels.trade_codes import trade_codes

BOOK_SIDES = {"bid": 1, "bids": 1, "ask": -1, "asks": -1, "offer": -1}

_SIDES = BOOK_SIDES | dict.fromkeys(["buy", "b", "1", "+1", "1.0"], 1)
_SIDES |= dict.fromkeys(["sell", "s", "a", "-1", "-1.0"], -1)
_SIDES |= dict.fromkeys(["", "unknown", "none", "n", "0", "0.0"], 0)
_TRUTHS = dict.fromkeys(["true", "t", "yes", "1", "1.0"], 1)
_TRUTHS |= dict.fromkeys(["false", "f", "no", "0", "0.0", ""], 0)
_TAKER_SIDES = {word: 1 - 2 * is_buyer_maker for word, is_buyer_maker in _TRUTHS.items()} | {"": 0}
_UNKNOWN_WORD = 2
_ZERO = ord("0")
_NOT_NEW_TRADES = (10, 11, 12)  # records of a cancellation, an error and a correction
_OUTSIDE_SHARE_MAX = 0.05  # of the price: a settlement or an auction may lie a little outside a bar
_CRYPTO_SIDES = {1: -1, 2: 1}  # by condition


def fill_bars(rows: TableRows, markets: Records, length: TableBars, within_range: Iterable[str]) -> None:
    starts, ends = length.bounds(rows.fields["ts"])
    rows.fields |= {"kind": records.BAR, records.BAR_START_TS: starts, "ts": ends}
    rows.fields["flags"] |= length.is_dated * np.uint16(records.DATED)
    prices = {name: checked_prices(rows, name, markets) for name in BAR_PRICES}
    rows.values = list(prices.values())
    high, low = prices["high"], prices["low"]
    rows.reject("bad_price", high < low, "high")
    for name in within_range:
        if ((prices[name] > high) | (prices[name] < low)).any():
            with np.errstate(invalid="ignore"):  # rows that are given up may hold infinities
                margin = np.maximum(high - low, _OUTSIDE_SHARE_MAX * abs(high))
                rows.reject(
                    "outside_range", (prices[name] > high + margin) | (prices[name] < low - margin), name
                )
    rows.values.append(volumes := rows.numbers("volume"))  # an index has none
    rows.reject("bad_size", np.isinf(volumes) | (volumes < 0), "volume")


def fill_levels(rows: TableRows, markets: Records) -> None:
    """Every level of a snapshot gets STARTS_SNAPSHOT here; `whole_messages` leaves it on the first."""
    rows.values = [checked_prices(rows, "price", markets), _sizes(rows, "size")]
    sides, is_snapshot = sides_of(rows), _words(rows, "is_snapshot", _TRUTHS)
    rows.reject("bad_side", (sides == 0) | (sides == _UNKNOWN_WORD), "side")
    rows.reject("bad_snapshot_mark", is_snapshot == _UNKNOWN_WORD, "is_snapshot")
    rows.fields |= {"kind": records.LEVEL, "side": sides}
    rows.fields["flags"] |= (is_snapshot == 1) * np.uint16(records.STARTS_SNAPSHOT)


def fill_quotes(rows: TableRows, markets: Records) -> None:
    rows.fields["kind"] = records.QUOTE
    rows.values = [
        *quoted_side(rows, markets, "bid", "bid_size"),
        *quoted_side(rows, markets, "ask", "ask_size"),
    ]
    if (conditions := rows.columns.get("conditions")) is not None:
        ids = partial(condition_ids, spelling=rows.spelling.conditions, of_quote=True)
        flags = translate(conditions, lambda text: DEFAULT_VENUE.quote_flags(ids(text)), np.uint16)
        rows.fields["flags"] |= flags * (markets == STOCK)


def quoted_side(rows: TableRows, markets: Records, name: str, size_name: str) -> tuple[Records, Records]:
    """Its prices and sizes, which are both NaN where it is empty."""
    price, size = rows.numbers(name), rows.numbers(size_name)
    odd_count, blank_count = _count_odd_sides(_frozen(price), _frozen(size))
    if odd_count == blank_count:  # nothing is at fault, so one pass has done for all those below
        return _blanked(_frozen(price), _frozen(size)) if blank_count else (price, size)
    is_signed = _are_signed(rows, (price < 0) | ((price == 0) & (size > 0)), markets)
    rows.reject("bad_price", np.isinf(price) | ((price < 0) & ~is_signed), name)
    rows.reject("bad_size", np.isinf(size) | (size < 0), size_name)
    is_empty = (np.isnan(price) & (size >= 0)) | ((price == 0) & ~(is_signed & (size > 0)))
    if is_empty.any():
        price, size = np.where(is_empty, np.nan, price), np.where(is_empty, np.nan, size)
    return price, size


def _frozen(column: Records) -> Records:
    """Always of one type for a kernel, as Arrow's columns cannot be written to."""
    view = np.ascontiguousarray(column).view()
    view.flags.writeable = False
    return view


@lean_kernel
def _count_odd_sides(prices: Records, sizes: Records) -> tuple[int, int]:
    """Those that are not plainly good; and of those, the plainly empty."""
    odd_count = blank_count = 0
    for row in range(len(prices)):
        price, size = prices[row], sizes[row]
        is_good = (price > 0) & (price < np.inf) & ~((size < 0) | (size == np.inf))
        odd_count += not is_good
        blank_count += _is_blank(price, size)
    return odd_count, blank_count


@kernel
def _blanked(prices: Records, sizes: Records) -> tuple[Records, Records]:
    kept_prices, kept_sizes = np.empty(len(prices)), np.empty(len(prices))
    for row in range(len(prices)):
        is_blank = _is_blank(prices[row], sizes[row])
        kept_prices[row] = np.nan if is_blank else prices[row]
        kept_sizes[row] = np.nan if is_blank else sizes[row]
    return kept_prices, kept_sizes


@subroutine
def _is_blank(price: float, size: float) -> bool:
    return ((price == 0) | (price != price)) & ((size == 0) | (size != size))


def fill_trades(rows: TableRows, markets: Records) -> None:
    columns, layout = rows.columns, rows.spelling.layout
    if "correction" in columns:
        corrections = _codes(columns["correction"])
        rows.reject("correction_record", np.isin(corrections, _NOT_NEW_TRADES), "correction")
        rows.reject("void_trade", np.isin(corrections, layout.void_corrections), "correction")
    has_sizes = "size" in columns
    rows.values = [
        checked_prices(rows, "price", markets),
        _sizes(rows, "size") if has_sizes else np.zeros(len(rows)),
    ]
    usual_flags = records.REGULAR_TRADE if has_sizes else records.SETS_LAST | records.SETS_HIGH_LOW
    flags = np.full(len(rows), usual_flags, np.uint16)
    sides = sides_of(rows)
    rows.reject("bad_side", sides == _UNKNOWN_WORD, "side")
    sides = -sides if layout.sides_are_makers else sides
    if "side" not in columns and "is_buyer_maker" in columns:
        sides = _words(rows, "is_buyer_maker", _TAKER_SIDES)
        rows.reject("bad_side", sides == _UNKNOWN_WORD, "is_buyer_maker")
    if layout.sideless_actions and "action" in columns:
        sides = np.where(translate(columns["action"], layout.sideless_actions.__contains__, bool), 0, sides)
    codes = np.zeros(1)
    if "exchange" in columns:
        codes = translate(columns["exchange"], lambda text: trade_codes(exchange_id(text), ()), np.float64)
    if (conditions := columns.get("conditions")) is not None:
        spelling, (texts, places) = rows.spelling.conditions, labels(conditions)
        ids = [condition_ids(text, spelling) for text in texts]
        stock_flags = np.array(list(map(DEFAULT_VENUE.trade_flags, ids)), np.uint16).take(places)
        own_codes = np.array([trade_codes(None, each) for each in ids], np.float64).take(places)
        codes = codes + (own_codes if spelling == "numbers" else own_codes * (markets == STOCK))
        # Options have numbers in the same table, but letters with other meanings.
        flags = np.where(markets <= (OPTION if spelling == "numbers" else STOCK), stock_flags, flags)
        if (is_sideless_crypto := (markets == CRYPTO) & (sides == 0)).any():
            sides = np.where(is_sideless_crypto, translate(conditions, _crypto_side, np.int8), sides)
    rows.values += [np.array([np.nan]), np.where(codes, codes, np.nan)]
    rows.fields |= {"kind": records.TRADE, "side": sides, "flags": rows.fields["flags"] | flags}
    if "id" in columns:
        rows.fields[records.TRADE_IDENTITY] = _identities(columns)


def checked_prices(rows: TableRows, name: str, markets: Records, matters: Records | bool = True) -> Records:
    prices = rows.numbers(name)
    is_bad = ~np.isfinite(prices)
    if (is_low := (prices <= 0) & matters).any():
        is_bad |= is_low & ~_are_signed(rows, is_low, markets)
    rows.reject("bad_price", is_bad & matters, name)
    return prices


def sides_of(rows: TableRows) -> Records:
    return _words(rows, "side", _SIDES)


def _are_signed(rows: TableRows, matters: Records, markets: Records) -> Records:
    """Whether each row's price may be zero or less, for the rows where it matters."""
    is_spread, stated = markets == SPREAD, rows.spelling.layout.negative_prices
    if stated is None and (matters & rows.kept & ~is_spread).any():
        return is_spread | rows.signed().take(rows.fields["instrument"])
    return is_spread | bool(stated)


def _sizes(rows: TableRows, name: str) -> Records:
    sizes = rows.numbers(name)
    rows.reject("bad_size", ~np.isfinite(sizes) | (sizes < 0), name)
    return sizes


def _words(rows: TableRows, name: str, meanings: dict[str, int]) -> Records:
    if name not in rows.columns:
        return np.zeros(len(rows), np.int8)
    return translate(rows.columns[name], lambda word: meanings.get(word.lower(), _UNKNOWN_WORD), np.int8)


def _crypto_side(text: str) -> int:
    return next((_CRYPTO_SIDES[each] for each in condition_ids(text, "numbers") if each in _CRYPTO_SIDES), 0)


def _codes(column: pa.Array) -> Records:
    """Small whole numbers, such as exchange ids. A name has a number of its own, and an empty cell is 0."""
    if pa.types.is_integer(column.type):
        return to_numpy(column.cast(pa.int64(), safe=False))
    return translate(column, _code, np.int64)


def _code(text: str) -> int:
    return int(float(text)) if re.fullmatch(r"\d{1,9}(\.0*)?", text) else zlib.crc32(text.encode())


def _identities(columns: Columns) -> Records:
    ids = to_text(columns["id"])
    places = np.zeros((2, len(ids)), np.int64)
    for index, name in enumerate(("exchange", "facility")):
        if name in columns:
            places[index] = _codes(columns[name])
    _, offsets, text = ids.buffers()
    ends = np.frombuffer(offsets, np.int32, len(ids) + 1, ids.offset * 4).copy()
    identities = np.zeros(len(ids), np.int64)
    _hash_ids(np.frombuffer(text or b"", np.uint8).copy(), ends, places, identities)
    return identities


@kernel
def _hash_ids(text: Records, ends: Records, places: Records, identities: Records) -> None:
    """`trade_identity` for a column. Files write 0 where a trade has no id."""
    for row in range(len(identities)):
        size = ends[row + 1] - ends[row]
        if size > 1 or (size == 1 and text[ends[row]] != _ZERO):
            identity = IDENTITY_SEED
            for at in range(ends[row], ends[row + 1]):
                identity = (identity ^ text[at]) * IDENTITY_MULTIPLIER
            for place in range(2):
                identity = (identity ^ places[place, row]) * IDENTITY_MULTIPLIER
            identities[row] = identity & (2**63 - 1)

"""What a table holds, told from the names of its columns."""

import logging
import re
from collections.abc import Collection, Mapping, Sequence
from itertools import count
from typing import get_args

from warptape.connectors.files.layouts import Column, Layout
from warptape.connectors.files.reading import KNOWN_FRAMES, UnusableFile
from warptape.kernels.errors import WarptapeError

log = logging.getLogger(__name__)

# For each of our names, the columns that it may be, best first.
ALIASES = {
    "time": "bar_start window_start sip_timestamp ts timestamp ts_event datetime event_time "
    "participant_timestamp open_time t time start",
    "date": "date day",
    "received_time": "received_time received_ts local_timestamp received_timestamp ts_recv r",
    "symbol": "symbol ticker sym sym_root pair product_id instrument",
    "share_class": "sym_suffix share_class",
    "instrument_id": "instrument_id security_id permno conid",
    "venue": "venue",
    "exchange": "exchange x",
    "price": "price trade_price price_level p px last value",
    "size": "decimal_size size trade_size amount quantity new_quantity qty s volume",
    "side": "side taker_side tks",
    "is_buyer_maker": "is_buyer_maker buyer_maker buyer_is_maker",
    "conditions": "conditions c",
    "correction": "correction",
    "id": "trade_id id i",
    "facility": "facility trf_id trfi",
    "is_snapshot": "is_snapshot snapshot",
    "bid": "bid bid_price best_bid best_bid_price bid_px bid_px_00 bp",
    "bid_size": "bid_size bid_amount bid_qty best_bid_qty bid_quantity bid_volume bid_sz bid_sz_00 bs",
    "ask": "ask ask_price best_ask best_ask_price ask_px ask_px_00 offer ap",
    "ask_size": "ask_size ask_amount ask_qty best_ask_qty ask_quantity ask_volume ask_sz ask_sz_00 as",
    "open": "open o",
    "high": "high h",
    "low": "low l",
    "close": "close close_last c",
    "volume": "volume vol v",
}

BAR_PRICES = ("open", "high", "low", "close")
QUOTE_VALUES = ("bid", "bid_size", "ask", "ask_size")
TRADE_VALUES = (
    "price",
    "size",
    "side",
    "is_buyer_maker",
    "conditions",
    "correction",
    "id",
    "facility",
    "is_snapshot",
    "action",
)
TIMES = ("time", "date", "received_time")

_ORDER_VALUES = ("action", "order_id", "side", "price", "size")
_COMMON = (*TIMES, "symbol", "share_class", "instrument_id", "venue", "exchange")
_NEEDED = {"bars": BAR_PRICES, "quotes": ("bid", "ask"), "trades": ("price", "size")}
_USED = {
    "bars": (*BAR_PRICES, "volume", "publisher", "bar"),
    "quotes": (*QUOTE_VALUES, "conditions", "publisher"),
    "books": ("publisher",),
    "trades": TRADE_VALUES,
    "orders": ("order_id", "order_flags", "publisher"),
}
# In the short keys of REST replies, a capital changes the meaning.
_CASED = {"T": {"T": "symbol"}, "P": {"p": "bid", "s": "bid_size", "P": "ask", "S": "ask_size"}}
_TIMELY = re.compile(r"(?!.*(close|end)).*(?<!sen)(?<!real)time(?!zone|frame|span|s$)")
_END = re.compile(
    r"(?i:(?<![a-z])(end(?!p)|clos(e|ing)))|(?<=[a-z])(End|Close)|(?i:^(bar|window|period|time)end)"
)
_OF_TIME = re.compile(r"time|date|ts$|^(bar|window|period|interval)?end$")
_INDEXES = ("", "unnamed0", "index", "indexlevel0")


def plain_name(name: str) -> str:
    """`Bid Price`, `bid_price` and `<BIDPRICE>` are one name."""
    return re.sub(r"[\W_]", "", name.casefold())


def names_an_end(name: str) -> bool:
    """As `end_time`, `closeTime` and `bar_end` do."""
    return _END.search(name) is not None


def of_level(ours: str, level: int) -> str:
    return f"{ours}[{level}]"


def fallback_of(ours: str) -> str:
    return f"{ours}[or]"


def count_levels(our_names: Collection[str]) -> int:
    return next(level for level in count() if of_level("bid", level) not in our_names)


def is_quoted(ours: str) -> bool:
    return ours.partition("[")[0] in QUOTE_VALUES


def is_price(ours: str) -> bool:
    return ours.partition("[")[0] in ("price", "bid", "ask", *BAR_PRICES)


def is_number(ours: str) -> bool:
    return is_price(ours) or is_quoted(ours) or ours in ("size", "volume", "order_flags")


_CANDIDATES = {ours: list(map(plain_name, names.split())) for ours, names in ALIASES.items()}


def find_columns(names: Sequence[str], mapping: Mapping[str, str]) -> dict[str, str]:
    """The table's name for each of ours that it has. One that is mapped to nothing is left out."""
    found: dict[str, str] = {}
    for capital, meanings in _CASED.items():
        if capital in names and capital.lower() in names:
            found |= {ours: name for name, ours in meanings.items() if name in names}
    by_plain_name = {plain_name(name): name for name in reversed(names) if name not in found.values()}
    for ours, name in mapping.items():
        if name and (name in names or plain_name(name) in by_plain_name):
            found[ours] = name if name in names else by_plain_name[plain_name(name)]
    free = {plain: name for plain, name in by_plain_name.items() if name not in found.values()}
    for ours, candidates in _CANDIDATES.items():
        if ours not in found and (name := next((free[plain] for plain in candidates if plain in free), "")):
            found[ours] = name
    return {ours: name for ours, name in found.items() if mapping.get(ours) != ""}


def mapping_within(mapping: Mapping[str, str], names: Sequence[str]) -> dict[str, str]:
    """Without what is meant for other tables."""
    present = {"", *map(plain_name, names)}
    return {ours: name for ours, name in mapping.items() if plain_name(name) in present}


def choose_columns(
    where: str, names: Sequence[str], mapping: Mapping[str, str], layout: Layout
) -> dict[str, str]:
    """The columns to read, by our names, with the time first. Levels have the columns of trades."""
    if unknown := [ours for ours in mapping if ours not in get_args(Column)]:
        raise WarptapeError(f"columns: {unknown[0]!r} is not one of {', '.join(get_args(Column))}")
    seconds = {fallback_of(ours): name for ours, name in layout.fallbacks.items()}
    found = find_columns(names, dict(layout.columns.items()) | seconds | mapping_within(mapping, names))
    levels = _find_levels(names, layout)
    if "time" not in found and (name := _unusual_time(where, names, found)) is not None:
        found["time"] = found.pop("date") if name == found.get("date") else name
    kinds = [kind for kind, needed in _NEEDED.items() if all(ours in found for ours in needed)]
    if levels:
        kinds = ["books", *(kind for kind in kinds if kind == "trades")]
    if layout.order_actions:
        if missing := [ours for ours in _ORDER_VALUES if ours not in found]:
            raise UnusableFile(f"{where}: its layout is one of orders, but it has no column for {missing[0]}")
        kinds = ["trades", "orders"]
    elif "action" in found and not layout.trade_actions:
        raise WarptapeError(f"{where}: with a column for action, its layout must list the `trade_actions`")
    unmapped = (name for name in names if name not in mapping.values())
    is_vouched = "price" in mapping or "price" in layout.columns or layout.kind
    marks = [name for name in unmapped if plain_name(name) in ("action", "orderid")]
    if "trades" in kinds and marks and not found.keys() & {"id", "action"} and not is_vouched:
        doubt = f"{where}: its column {marks[0]!r} suggests single orders, not trades or level-2 changes"
        advice = (
            "if they are trades, name their price column under [columns], and if they are orders, "
            "give their `order_actions` under [layouts]"
        )
        kinds.remove("trades")
        if not kinds:
            raise UnusableFile(f"{doubt}; {advice}")
        log.warning("%s, so only its %s are read; %s", doubt, kinds[0], advice)
    if not kinds and plain_name(found.get("price", "")) == "value":
        kinds = ["trades"]  # an index has values, but no sizes
    if not kinds or "time" not in found:
        raise UnusableFile(f"{where}: {_what_is_missing(names, found)}")
    used = [ours for kind in (["bars"] if "bars" in kinds else kinds) for ours in _USED[kind]]
    chosen = {ours: found[ours] for ours in (*_COMMON, *used, *seconds) if ours in found} | levels
    if "symbol" not in chosen:
        chosen.pop("share_class", None)
    if repeated := [name for name in chosen.values() if names.count(name) > 1]:
        raise WarptapeError(f"{where}: two columns are named {repeated[0]!r}")
    return chosen


def _find_levels(names: Sequence[str], layout: Layout) -> dict[str, str]:
    """The columns of a book's levels, which are numbered from 0 or from 1."""
    by_plain_name = {plain_name(name): name for name in names}
    found: dict[str, str] = {}
    for n in range(len(names) if layout.levels else 0):
        own = {ours: by_plain_name.get(plain_name(name.format(n=n))) for ours, name in layout.levels.items()}
        if all(own.values()):
            level = len(found) // len(own)
            found |= {of_level(ours, level): str(name) for ours, name in own.items()}
        elif n:
            break
    return found


def _unusual_time(where: str, names: Sequence[str], found: Mapping[str, str]) -> str | None:
    """The only column with a time in its name, else the date, else the index of pandas, else an end."""
    timely = [name for name in names if name not in found.values() and _TIMELY.match(plain_name(name))]
    if len(timely) == 1:
        log.info("%s: its times are taken from the column %r", where, timely[0])
        return timely[0]
    if timely:
        choices = " or ".join(map(repr, timely))
        raise UnusableFile(f"{where}: its times may be in {choices}; name one as time under [columns]")
    # yfinance heads its index with the name of the columns' first level, which is Price.
    indexes = (*_INDEXES, "price") if "close" in found else _INDEXES
    free = (name for name in names if name not in found.values())
    ends = [name for name in free if names_an_end(name) and _OF_TIME.search(plain_name(name))]
    others = [*(name for name in names if plain_name(name) in indexes), *ends]
    return found.get("date") or next(iter(others), None)


def _what_is_missing(names: Sequence[str], found: Mapping[str, str]) -> str:
    kind = max(_NEEDED, key=lambda kind: sum(ours in found for ours in _NEEDED[kind]) / len(_NEEDED[kind]))
    missing = [ours for ours in ("time", *_NEEDED[kind]) if ours not in found]
    if not found.keys() & _NEEDED[kind]:
        fault = f"unknown layout: not {KNOWN_FRAMES}, nor a table of trades, quotes, bars or levels"
    else:
        fault = f"it looks like {kind}, but has no column for {' or '.join(missing)}"
    seen = ", ".join(names)[:200]
    advice = "other names can be mapped under [columns] in the configuration"
    return f"{fault}. Its columns are {seen!r}; {advice}"

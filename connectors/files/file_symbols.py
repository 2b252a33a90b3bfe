"""The symbols of files that have no column for them. Two files share one only if their names agree."""

import logging
import re
from collections import defaultdict
from datetime import date, timedelta
from pathlib import Path
from typing import NamedTuple

from warptape.kernels.errors import WarptapeError

log = logging.getLogger(__name__)

_EXTENSIONS = re.compile(
    r"(?i)(\.(csv|tsv|txt|json|parquet|pq|feather|arrow|xlsx|dbn|gz|zstd?|xz|bz2|zip))+$"
)
_CAPITALS = re.compile(r"[A-Z][A-Z0-9.:-]*")
_PARTITION = re.compile(r"(?i)(?:symbol|ticker)=(.+)")
# Words that tell the files of one instrument apart: dates, lengths of bars, and kinds of data.
_FILLER = re.compile(
    r"(?i)[\d.()t:]*\d[\d.()z:]*|\d+(s|m|h|d|w|mo|wk|sec|second|min|minute|hour|day)s?"
    r"|m(1|5|15|30)|h[14]|[dw]1|q[1-4]|\d{4}[qhw]\d\d?|v\d"
    r"|(trade|quote|tick|bar|candle|kline|agg|book|orderbook|snapshot|update|price|minute|second|day)s?"
    r"|ohlcv?|n?bbo|l[12]|level[12]?|daily|hourly|data|history|depth"
    r"|(page|part|chunk)\d*|train|test|old|new|copy|to|(year|month|date|day)=.*"
    r"|jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
    r"|january|february|march|april|june|july|august|september|october|november|december"
)
_NUMERIC_TICKER = re.compile(r"[A-Za-z]+[_ ]((?!19|20)\d{4}|[036]0\d{4})(?!\d)")  # as in Asian markets
_EXCHANGE = re.compile(r"JPX?|TSE|TYO|T[WP]|TWSE|TPEX?|HK(EX)?|SEHK|KRX?|KOSPI|KOSDAQ|S[HZ]|SZ?SE|KLSE")
# A length of bar that ends a symbol: after a mark, or straight after a pair of currencies.
_PERIOD = r"M(1|5|15|30)|H[14]|[DW]1|MN1|Daily|Weekly|Monthly"
_LENGTH = re.compile(
    rf"(?:(?<=^[A-Z]{{6}})|(?<=^[A-Z]{{3}}USDT))({_PERIOD}|1|5|15|30|60|240|1440|10080|43200)(?=$|[_ ])"
    rf"|(?<=[A-Z\d])[-,]({_PERIOD}|\d+(m|min|h|d))(?=$|[_ ])"
)


class NamedBy(NamedTuple):
    """What a file's name says of its instrument."""

    symbol: str
    is_clear: bool
    """A layout, a folder `symbol=...` or capitals mark it as a symbol."""
    words: tuple[str, ...]
    """All that may be part of the instrument's name. They are its folders', if its own name has none."""
    has_odd_number: bool = False
    """Its last word may be a ticker, a contract's month, or the number of a part."""


def read_name(path: Path, first_day: date, stated: str = "", source: str = "") -> NamedBy:
    """`stated` is the symbol that a layout finds in the name, and `source` its exchange."""
    stated = stated or next((found[1] for found in map(_PARTITION.match, path.parts) if found), "")
    if stated:
        symbol = stated.upper() if stated.islower() else stated
        return NamedBy(symbol, True, tuple(filter(None, [source, *re.split("[_-]", symbol)])))
    stem = _LENGTH.sub("", without_extensions(path.name))
    # Of `SPY_1m`, `v3_trades_AAPL` and `btc-perp-20220201`, the symbols are SPY, AAPL and btc-perp.
    capitals = [word for word in re.split(r"[_ ]", stem) if _CAPITALS.fullmatch(word)]
    symbol = re.split(r"[_ ]|-\d{4}", capitals[0] if capitals else stem)[0] or stem
    if capitals:
        others = (word for word in _words(stem) if _CAPITALS.fullmatch(word))
        words = [*dict.fromkeys([*symbol.split("-"), *others])]
    else:
        words = _words(stem)
    is_exchange, has_odd_number = _EXCHANGE.fullmatch(symbol), False
    if (number := _NUMERIC_TICKER.match(stem)) and (is_exchange or not _spells(number[1], first_day)):
        words, has_odd_number = [*words, number[1]], bool(capitals and not is_exchange)
    folders = [word for part in path.absolute().parent.parts[1:] for word in _words(without_extensions(part))]
    return NamedBy(symbol, bool(capitals), tuple(words or folders), has_odd_number)


def _spells(number: str, day: date) -> bool:
    """Whether it is the month or the day of a file's first row, in some zone or session."""
    days = (day + timedelta(offset) for offset in (0, 1, -1))
    return any(
        number == each.strftime(form) for each in days for form in ("%y%m", "%m%y", "%m%d", "%d%m", "%y%m%d")
    )


def without_extensions(name: str) -> str:
    return _EXTENSIONS.sub("", name)


def _words(name: str) -> list[str]:
    return [word for word in re.split(r"[_ ,-]", name) if word and not _FILLER.fullmatch(word)]


class FileSymbols:
    """Every file is added before any is asked about."""

    def __init__(self) -> None:
        self._by_symbol: dict[str, set[NamedBy]] = defaultdict(set)
        self._has_left_out = False

    def add(self, name: NamedBy) -> None:
        self._by_symbol[name.symbol].add(name)

    def symbol_of(self, name: NamedBy, where: str, given: tuple[str, ...]) -> str:
        symbol = self._distinct(name)
        if len(given) == 1:
            # Where the names are those of several instruments, the option chooses among them.
            is_a_choice = any(
                given[0] == self._distinct(other) and other.is_clear == name.is_clear
                for alike in (given[0], name.symbol)
                for other in self._by_symbol.get(alike, ())
            )
            is_mentioned = f"_{given[0].replace('-', '_')}_" in f"_{'_'.join(name.words)}_"
            names_another = name.is_clear or _words(symbol)  # as `quotes` does not
            if symbol == given[0] or is_mentioned or not (is_a_choice and names_another):
                return given[0]
            if not self._has_left_out:
                log.warning(
                    "%s is left out, as is any other file whose name gives a symbol other than %s; if they "
                    "are one instrument, set it as `symbol` in a layout under [layouts]",
                    where,
                    given[0],
                )
            self._has_left_out = True
        elif name.has_odd_number and symbol != name.symbol and symbol not in given:
            raise WarptapeError(
                f"{where}: another file's name has {name.symbol} too, and {name.words[-1]} is not the date "
                f"of its rows. If they are one instrument, give --symbol {name.symbol}; if not, give a "
                "layout under [layouts] a `file_name` with a group (?P<symbol>...) that takes in the number"
            )
        elif symbol != name.symbol:
            advice = "if they are one instrument, give --symbol"
            log.warning(
                "%s: its symbol is %s, as another file's name also has %s; %s",
                where,
                symbol,
                name.symbol,
                advice,
            )
        else:
            log.warning("%s has no symbol column, so its symbol is %s; --symbol gives another", where, symbol)
        return symbol

    def _distinct(self, name: NamedBy) -> str:
        rivals = {other.words for other in self._by_symbol[name.symbol]}
        if len(rivals) == 1 or name.words == tuple(name.symbol.split("-")):
            return name.symbol
        if name.symbol in "_".join(name.words) or name.is_clear:
            return "_".join(name.words)
        shared = set.intersection(*map(set, rivals))
        return "_".join(word for word in name.words if word not in shared) or name.symbol

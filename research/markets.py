"""What a strategy trades, bar by bar: one symbol, or the legs of a spread."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from warptape.kernels.array_types import Floats, Ints, Mask
from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.builtins import raw_inputs
from warptape.kernels.features.expression import Expr, ambient, walk
from warptape.kernels.features.ports import OtherSymbol
from warptape.kernels.features.spec import DAY_NS, HOUR_NS, MONTH_NS, WEEK_NS, length_text
from warptape.kernels.primitives import readings
from warptape.kernels.records import EASTMOST_NS, Records
from warptape.research.costs import Costs
from warptape.research.recorded_data import BAR_CLOSE, RecordedData
from warptape.research.recorded_rows import RecordedRows, record_rows
from warptape.research.strategy import Strategy
from warptape.stream.period import is_of_days

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Market:
    """It has a bar whenever its first leg has one."""

    legs: dict[str, float]
    ts: Ints
    """The end of each bar."""
    marks_ts: Ints
    fills_ts: Ints
    """The times that are reported for its close and its open."""
    bars: dict[str, Floats]
    """Legs by bars, for each field and cost. A leg with no bar has its last close and costs, and nulls."""
    columns: Floats
    """Bars by the columns that were asked for."""
    has_utc_sessions: bool
    first: int = 0
    """The first bar of the period. Those before it only warm the features."""

    @property
    def name(self) -> str:
        return "/".join(self.legs)

    @property
    def is_crypto(self) -> bool:
        """Forex has UTC's days for sessions too."""
        return self.has_utc_sessions and "/" not in next(iter(self.legs))

    def in_period(self) -> "Market":
        rows = slice(self.first, None)
        bars = {field: values[:, rows] for field, values in self.bars.items()}
        by_bar = {name: getattr(self, name)[rows] for name in ("ts", "marks_ts", "fills_ts", "columns")}
        return replace(self, bars=bars, first=0, **by_bar)

    def price(self, field: str) -> Floats:
        """Of one unit. An open is null, and nothing trades, unless every leg has a bar."""
        return self._weighted(field).sum(axis=0)

    def gross(self, field: str) -> Floats:
        """The value of one unit's legs, long and short together."""
        return abs(self._weighted(field)).sum(axis=0)

    def unit_costs(self) -> Floats:
        """Of trading one unit at each open, either way."""
        costs = self.gross("half_spread") if "half_spread" in self.bars else 0.0
        by_leg = self.bars["cost_per_unit"] + self.bars["cost_share"] * abs(self.bars["open"])
        return costs + (np.abs([*self.legs.values()])[:, None] * by_leg).sum(axis=0)

    def _weighted(self, field: str) -> Floats:
        return np.array([*self.legs.values()])[:, None] * self.bars[field]


def read_markets(
    data: RecordedData,
    strategy: Strategy,
    features: Mapping[str, Expr],
    columns: Sequence[Expr],
    fields: Sequence[str],
) -> list[Market]:
    """Run the engine once, for the fields of each bar and the value of each column as it closes.

    `features` are those that the columns come from, by the names that messages should give.
    """
    output, costs, inputs = data.output, Costs(strategy, features), raw_inputs(BAR_CLOSE)
    if output.bar_rule and len(strategy.legs) > 1:
        raise WarptapeError(
            f"strategy.legs: with bar = {output.bar_rule!r} the legs' bars never open together; "
            "use fills = 'quotes'"
        )
    fields = list(dict.fromkeys([*fields, *["volume"] * output.empty_bars]))
    of_legs = [*map(inputs.__getitem__, fields), *costs.columns]
    of_calendar = ambient(readings.session), ambient(readings.in_utc_session)
    (rows,) = record_rows(data, features, [data.output_of([*of_legs, *columns, *of_calendar], "bar")])
    heads, values = rows.heads, rows.values
    if not len(heads):
        needs = "enough trades" if output.bar_rule else "bars or trades"
        raise WarptapeError(f"the input makes no bars: a strategy needs {needs}, before any `end`")
    if not output.bar_rule:
        _warn_of_longer_bars(int((heads["ts"] - heads["bar_start"]).max()), output.bar_ns)
    check_named_symbols(rows, columns)
    # Files write one day's midnight in different zones.
    is_daily = abs(heads["ts"] - heads["bar_start"] - 3 * DAY_NS // 2) <= DAY_NS // 2 + HOUR_NS
    heads["paired_ts"] = np.where(is_daily, (values[:, -2].astype(np.int64) + 1) * DAY_NS, heads["ts"])
    markets = []
    for legs in legs_of(strategy, rows):
        first, *others = map(rows.of, legs)
        own, own_heads = values.take(first, axis=0), heads.take(first)
        aligned = [
            _aligned(values[each, : len(of_legs)], heads.take(each), own_heads, fields) for each in others
        ]
        is_too_soon = _starts_too_soon(own_heads["bar_start"], own_heads, may_be_days=not output.bar_rule)
        own[is_too_soon, fields.index("open")] = np.nan
        bars = {
            field: np.array([leg[:, index] for leg in (own, *aligned)]) for index, field in enumerate(fields)
        }
        bars |= costs.of_fills(np.array([leg[:, len(fields) : len(of_legs)] for leg in (own, *aligned)]))
        if output.empty_bars:  # nobody traded at their prices
            bars["open"][(bars["volume"] == 0) & (bars["open"] == np.roll(bars["close"], 1, axis=1))] = np.nan
            bars["close"] = np.nan_to_num(bars["close"])
        given, ts = np.ascontiguousarray(own[:, len(of_legs) : -len(of_calendar)]), own_heads["ts"].copy()
        market = Market(legs, ts, ts, ts, bars, given, has_utc_sessions=bool(own[0, -1]))
        markets.append((market, rows.period.has_begun(own_heads)))
    obstacle = (
        "a leg has no bar there, or it begins before the signal is known. If its files are of one market, "
        "give --timezone"
    )
    return started(markets, obstacle)


def legs_of(strategy: Strategy, rows: RecordedRows) -> list[dict[str, float]]:
    """Of each market."""
    alone = [{name: 1.0} for name in dict.fromkeys(strategy.symbols or rows.by_name)]
    return [dict(strategy.legs)] if strategy.legs else alone


def check_named_symbols(rows: RecordedRows, columns: Sequence[Expr]) -> None:
    symbols = {name.partition("@")[0] for name in rows.by_name}
    for x in walk(columns):
        if isinstance(x.detail, OtherSymbol) and x.detail.name.partition("@")[0] not in symbols:
            raise rows.absence_of(x.detail.name)


def started(markets: Sequence[tuple[Market, Mask]], obstacle: str) -> list[Market]:
    """Each comes with its bars in the period. Nothing is filled before them, or where a cost is null."""
    found = []
    for market, has_begun in markets:
        if not has_begun.any():
            log.warning("%s has no bars from `start` on", market.name)
            continue
        opens, first = market.bars["open"], int(has_begun.argmax())
        opens[:, : first + 1] = np.nan
        if len(market.ts) > first + 1 and np.isnan(market.price("open")[first + 1 :]).mean() > 0.5:
            log.warning("%s cannot trade at most opens: %s", market.name, obstacle)
        opens[np.isnan(market.bars["cost_per_unit"] + market.bars["cost_share"])] = np.nan
        found.append(replace(market, first=first))
    if not found:
        raise WarptapeError("there is nothing to trade from `start` on")
    return found


def _warn_of_longer_bars(longest_ns: int, bar_ns: int) -> None:
    """Months vary in length, and a day's row may stand at a later midnight than its own."""
    months = round(longest_ns / MONTH_NS)
    if months and abs(longest_ns - months * MONTH_NS) <= WEEK_NS // 2:
        longest_ns = months * MONTH_NS
    elif longest_ns > max(bar_ns, DAY_NS - HOUR_NS - 1):
        longest_ns = (longest_ns + HOUR_NS) // DAY_NS * DAY_NS
    if longest_ns > bar_ns:
        log.warning(
            "the input's bars are longer than `bar`: set it to '%s' before going live",
            length_text(longest_ns),
        )


def _starts_too_soon(starts_ts: Ints, signals: Records, may_be_days: bool = True) -> Mask:
    """Which opens came before something that the last signal saw.

    Days may overlap when the clocks change, and a date alone stands for a midnight further west too.
    """
    are_days = may_be_days & is_of_days(signals)
    overlap_ns = are_days * np.where(starts_ts % DAY_NS, HOUR_NS, DAY_NS - EASTMOST_NS)
    return np.append(False, starts_ts[1:] < (signals["seen_ts"] - overlap_ns)[:-1])


def _aligned(bars: Floats, heads: Records, wanted: Records, fields: Sequence[str]) -> Floats:
    latest = np.searchsorted(heads["paired_ts"], wanted["paired_ts"], "right") - 1
    found = bars.take(latest, axis=0)
    closes = np.where(latest < 0, 0.0, found[:, fields.index("close")])  # nothing is held before a first bar
    is_missing = heads["paired_ts"][latest] != wanted["paired_ts"]
    found[is_missing | _starts_too_soon(heads["bar_start"][latest], wanted), : len(fields)] = np.nan
    found[latest < 0] = np.nan
    found[:, fields.index("close")] = closes
    return found

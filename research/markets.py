"""What a strategy trades, bar by bar: one symbol, or the legs of a spread."""

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

from warptape.connectors.symbols import canonical_symbol
from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.builtins import Setting, raw_inputs
from warptape.kernels.features.exchanges import OtherSymbol
from warptape.kernels.features.expression import Expr
from warptape.kernels.records import SECOND_NS
from warptape.research.history import BAR_CLOSE, History, walk
from warptape.research.strategy import Strategy

log = logging.getLogger(__name__)

BASIS_POINT = 1e-4
_YEAR_NS = 365.25 * 86_400 * SECOND_NS

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Market:
    """It has a bar whenever its first leg has one."""

    legs: dict[str, float]
    ts: NDArray[np.int64]
    """The end of each bar."""
    bars: dict[str, Floats]
    """Legs by bars, for each field. Where a leg has no bar, its close is carried and the rest are null."""
    columns: Floats
    """Bars by the columns that were asked for."""

    @property
    def name(self) -> str:
        return "/".join(self.legs)

    def price(self, field: str) -> Floats:
        """Of one unit. An open is null, and nothing trades, unless every leg has a bar."""
        return np.sum(
            [weight * leg for weight, leg in zip(self.legs.values(), self.bars[field], strict=True)], axis=0
        )

    def gross(self, field: str) -> Floats:
        """The value of one unit's legs, long and short together."""
        return np.sum(
            [abs(weight * leg) for weight, leg in zip(self.legs.values(), self.bars[field], strict=True)],
            axis=0,
        )


def unit_cost(strategy: Strategy, leg_units: float, gross: Any) -> Any:
    """Commission and slippage for that many units of legs, of that value in all."""
    share = (strategy.commission_bps + strategy.slippage_bps) * BASIS_POINT
    return (strategy.commission + strategy.slippage) * leg_units + share * gross


def bars_per_year(strategy: Strategy, ts: NDArray[np.int64]) -> float:
    return strategy.bars_per_year or (len(ts) - 1) * _YEAR_NS / max(int(ts[-1] - ts[0]), 1)


def read_markets(
    history: History, strategy: Strategy, columns: Sequence[Expr], fields: Sequence[str]
) -> list[Market]:
    """Run the engine once, for the fields of each bar and the value of each expression as it closes."""
    inputs = raw_inputs(Setting(BAR_CLOSE, history.features.calendar))
    names, slots, ts, values = _bar_rows(history, [*(inputs[field] for field in fields), *columns])
    order = np.argsort(slots, kind="stable")
    groups = np.split(order, np.cumsum(np.bincount(slots, minlength=len(names)))[:-1])
    rows_by_name = {name: rows for name, rows in zip(names, groups, strict=True) if len(rows)}

    def rows_of(symbol: str) -> NDArray[np.int64]:
        if (rows := rows_by_name.get(canonical_symbol(symbol))) is None:
            raise WarptapeError(
                f"strategy: there are no bars of {symbol}, only of {', '.join(rows_by_name):.200}"
            )
        return rows

    for x in walk(columns):
        if isinstance(x.detail, OtherSymbol) and not any(
            x.detail.name.partition("@")[0] == name.partition("@")[0] for name in rows_by_name
        ):
            raise WarptapeError(
                f"strategy: there are no bars of {x.detail.name}, only of {', '.join(rows_by_name):.200}"
            )
    markets = []
    for legs in (
        [strategy.legs]
        if strategy.legs
        else [{name: 1.0} for name in dict.fromkeys(strategy.symbols or rows_by_name)]
    ):
        first, *others = map(rows_of, legs)
        own, own_ts = values.take(first, axis=0), ts.take(first)
        aligned = [own, *(_aligned(values[rows, : len(fields)], ts[rows], own_ts, fields) for rows in others)]
        bars = {field: np.array([leg[:, index] for leg in aligned]) for index, field in enumerate(fields)}
        markets.append(Market(dict(legs), own_ts, bars, np.ascontiguousarray(own[:, len(fields) :])))
    return markets


def _bar_rows(
    history: History, expressions: Sequence[Expr]
) -> tuple[list[str], NDArray[Any], NDArray[Any], Floats]:
    """The instruments' names, then each row's instrument, time and values."""
    with closing(history.engine([history.output_of(expressions, "bar")])) as engine:
        # Memory is taken only as it is written. The rows are copied again as they are grouped.
        width, count, longest_ns = len(engine.schemas[0].columns), 0, 0
        room = psutil.virtual_memory().available // 4 // (8 * width + 12)
        slots, ts, values = np.empty(room, np.int32), np.empty(room, np.int64), np.empty((room, width))
        for events in history.events(engine, needs_ordered_bars=True):
            for (rows,) in (batch.rows for batch in engine.process(events)):
                if (count := count + len(rows)) > room:
                    raise WarptapeError(
                        f"{room:,} bars of {width:,} values fill the memory: use fewer or longer bars"
                    )
                longest_ns = (rows.header["ts"] - rows.header["bar_start"]).max(initial=longest_ns)
                new = slice(count - len(rows), count)
                slots[new], ts[new], values[new] = rows.header["instrument"], rows.header["ts"], rows.values
    rejected = engine.rejects.counts()
    if repeats := rejected.get("revised_bar"):
        raise WarptapeError(f"{repeats:,} bars are repeated or out of order: do two of the files overlap?")
    if rejected:
        log.warning("rejected: %s", rejected)
    if longest_ns > history.output.bar_ns:
        log.warning(
            "the input's bars are longer than `bar`: set it to '%ds' before going live",
            longest_ns // SECOND_NS,
        )
    if not count:
        raise WarptapeError("the input makes no bars: a strategy needs bars or trades")
    venues = Counter(symbol for symbol, _ in engine.instruments.names)
    names = [
        f"{symbol}@{venue}" if venues[symbol] > 1 and venue else symbol
        for symbol, venue in engine.instruments.names
    ]
    return names, slots[:count], ts[:count], values[:count]


def _aligned(
    bars: Floats, ts: NDArray[np.int64], wanted_ts: NDArray[np.int64], fields: Sequence[str]
) -> Floats:
    latest = np.searchsorted(ts, wanted_ts, "right") - 1
    found = bars.take(latest, axis=0)
    closes = np.where(latest < 0, 0.0, found[:, fields.index("close")])  # nothing is held before a first bar
    found[ts[latest] != wanted_ts] = np.nan
    found[:, fields.index("close")] = closes
    return found

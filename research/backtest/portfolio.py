"""One parameter set over all of its markets, with one account. Its signal comes from the live engine."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa

from warptape.kernels.array_types import Ints
from warptape.research.annualising import bars_per_year
from warptape.research.backtest.trader import FIELDS, Fill, Trader
from warptape.research.grid import Value
from warptape.research.markets import Market, read_markets
from warptape.research.quoted_markets import read_quoted_markets
from warptape.research.recorded_data import RecordedData
from warptape.research.signals import live_formulas, position_and_its_features
from warptape.research.strategy import POSITION, Strategy
from warptape.research.sweep.account import sharpe

_FILLS = pa.schema(
    zip(Fill._fields, [pa.int64(), pa.string(), pa.string(), *[pa.float64()] * 5], strict=True)
)


@dataclass(frozen=True)
class Backtest:
    parameters: dict[str, Value]
    summary: dict[str, float | None]
    """`pnl`, `sharpe`, `max_drawdown` and `trades`, as in a sweep."""
    trades: pa.Table
    """A row for each fill of each leg."""
    equity: pa.Table
    """`ts`, `equity`, `drawdown` and gross `exposure`, at each mark."""
    markets: tuple[str, ...]
    """The symbols that it traded, or its spread."""


def run_backtest(data: RecordedData, strategy: Strategy, chosen: Mapping[str, Value]) -> Backtest:
    features, functions = live_formulas(data, strategy, chosen)
    data = replace(data, features=replace(data.features, functions=functions))
    named = position_and_its_features(data.scope(features), strategy)
    is_quoted = strategy.fills == "quotes"
    read = read_quoted_markets if is_quoted else partial(read_markets, fields=FIELDS)
    markets = [each.in_period() for each in read(data, strategy, named, [named[POSITION]])]
    rules = strategy.backtest
    fills: list[Fill] = []
    traders = [Trader(market, np.nan_to_num(market.columns[:, 0]), strategy, fills) for market in markets]

    def work_orders(due: list[Trader], equity: float) -> None:
        spare = math.inf
        if rules.exposure_max:
            spare = rules.exposure_max * equity - sum(each.exposure for each in traders)
        for trader in due:
            before = trader.exposure
            trader.trade(spare + before)
            spare -= trader.exposure - before

    ts, owners_by_step = _steps_of(markets)
    pnls, exposures = np.zeros((2, len(ts)))
    # A decision knows only the marks that were taken by its own time.
    known_steps = np.minimum(ts.searchsorted(ts - strategy.delay, "right") - 1, np.arange(len(ts)))
    equity = rules.capital
    work_orders(traders if is_quoted else [], equity)
    for step, owners in enumerate(owners_by_step):
        due = [traders[owner] for owner in owners]
        if not is_quoted:  # every order is worked before any of these bars' closes is known
            work_orders(due, equity)
        for trader in due:
            trader.mark()
        pnls[step] = sum(each.pnl for each in traders)
        exposures[step] = sum(each.exposure for each in traders)
        equity = rules.capital + (pnls[known_steps[step]] if known_steps[step] >= 0 else 0.0)
        for trader in due:
            trader.decide(equity)
        if is_quoted:  # an order arrives at the very time of the mark
            work_orders(due, equity)

    drawdowns = np.maximum.accumulate(np.maximum(pnls, 0.0)) - pnls
    squares = np.square(np.diff(pnls, prepend=0.0)).sum()
    yearly = strategy.bars_per_year or bars_per_year(ts, any(market.is_crypto for market in markets))
    ratio = float(sharpe(pnls[-1], squares, len(ts), yearly))
    summary = {
        "pnl": float(pnls[-1]),
        "sharpe": None if math.isnan(ratio) else ratio,
        "max_drawdown": float(drawdowns.max()),
        "trades": sum(trader.trades for trader in traders),
    }
    curve = pa.table({"ts": ts, "equity": rules.capital + pnls, "drawdown": drawdowns, "exposure": exposures})
    trades = pa.Table.from_pylist([fill._asdict() for fill in fills], _FILLS)
    return Backtest(dict(chosen), summary, trades, curve, tuple(market.name for market in markets))


def _steps_of(markets: list[Market]) -> tuple[Ints, Iterator[list[int]]]:
    """The time of each mark, and the markets that have it. One market's rows of one time take turns."""
    all_ts = np.concatenate([each.marks_ts for each in markets])
    turns = np.concatenate(
        [np.arange(len(each.ts)) - each.marks_ts.searchsorted(each.marks_ts) for each in markets]
    )
    order = np.lexsort((turns, all_ts))
    owners = np.repeat(np.arange(len(markets)), [len(each.ts) for each in markets])[order].tolist()
    firsts = np.flatnonzero(np.append(True, (np.diff(all_ts[order]) != 0) | (np.diff(turns[order]) != 0)))
    return all_ts[order][firsts], (owners[first:stop] for first, stop in pairwise([*firsts, len(owners)]))

"""Fills at the bid and the ask, costs as formulas, and strategies on other clocks."""

import tomllib
from bisect import bisect_right
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import warptape
from support import lean
from support.backtests import plain_crossover, plain_gains, plain_summary, random_bars
from support.events import T0
from warptape.kernels.errors import WarptapeError
from warptape.research.grid import METRICS

CROSSOVER = {
    "position": "where(ema(close, 5) > ema(close, slow), 1, -1)",
    "grid": {"slow": [20]},
    "bars_per_year": 1,
}
QUOTED = {"fills": "quotes", "delay": "50ms"}


@pytest.fixture(scope="module")
def ticks(real_data):
    return lean.trades(real_data, "IBM"), lean.quotes(real_data, "IBM")


def plain_fills(quotes, times, positions, delay):
    """An order takes the quote that it finds, or else the first firm one before the next order arrives."""
    quotes = quotes.assign(ts=lean.nanoseconds(quotes["timestamp"])).drop_duplicates("ts", keep="last")
    quotes_ts, bids, asks = (quotes[name].tolist() for name in ("ts", "bid", "ask"))
    arrivals_ts = (times + pd.Timedelta(delay).value).tolist()
    held, fills = 0, []
    for row, ((ts, next_ts), wanted) in enumerate(zip(pairwise(arrivals_ts), positions, strict=False)):
        at = bisect_right(quotes_ts, ts) - 1
        while bids[at] > asks[at] and at + 1 < len(bids) and quotes_ts[at + 1] < next_ts:
            at += 1
        if (change := (wanted or 0) - held) and bids[at] <= asks[at]:
            fills.append((row, max(ts, quotes_ts[at]), change, asks[at] if change > 0 else bids[at]))
            held += change
    last_mid = quotes[quotes["ts"] <= arrivals_ts[-1]].query("bid <= ask").eval("(bid + ask) / 2").iloc[-1]
    return pd.DataFrame(fills, columns=["row", "ts", "units", "price"]), held * last_mid


def metrics(results):
    return {name: results[name][0].as_py() for name in METRICS}


@pytest.mark.parametrize("delay", ["0ms", "250ms", "150s"])
def test_bars_decide_and_real_quotes_fill(ticks, delay):
    trades, quotes = ticks
    costs = {"commission": 0.002, "slippage_bps": "1e4 * (high - low) / close / 10"}
    strategy, period = (
        CROSSOVER | costs | {"fills": "quotes", "delay": delay},
        {"end": "2013-10-08T19:00:00Z"},
    )
    backtest = warptape.backtest(list(ticks), strategy, **period)
    bars = trades.set_index("timestamp")["price"].resample("1min").ohlc().dropna()[:"2013-10-08 14:59"]
    positions = plain_crossover(bars["close"].tolist(), 5, 20)
    ends_ts = lean.nanoseconds(bars.index) + 60 * 10**9
    fills, worth = plain_fills(quotes[quotes["timestamp"] < period["end"]], ends_ts, positions, delay)
    ours = backtest.trades.to_pandas()
    assert len(fills) > 30
    assert_allclose(ours[["units", "price"]], fills[["units", "price"]], 1e-12)
    assert_array_equal(ours["ts"], fills["ts"])
    shares = bars.eval("(high - low) / close / 10").to_numpy()[fills["row"]]
    assert_allclose(ours["cost"], fills["units"].abs() * (0.002 + shares * fills["price"]), 2e-3)
    assert backtest.summary["pnl"] == pytest.approx(
        worth - fills["units"] @ fills["price"] - ours["cost"].sum()
    )
    assert backtest.summary == pytest.approx(
        metrics(warptape.sweep(list(ticks), strategy, device="cpu", **period))
    )


def test_every_real_quote_decides_and_the_promoted_features_agree(ticks):
    quotes = ticks[1][20_000:40_000]
    config = {"on": "quote", "strategy": QUOTED | {"position": "(imbalance > 0.55) - (imbalance < -0.55)"}}
    backtest = warptape.backtest(quotes, config=config)
    lean_to = quotes.eval("(bid_size - ask_size) / (bid_size + ask_size)").round(9)
    positions = (lean_to > 0.55).astype(int) - (lean_to < -0.55)
    fills, worth = plain_fills(quotes, lean.nanoseconds(quotes["timestamp"]), positions, "50ms")
    fills = fills[fills["ts"] <= quotes["timestamp"].iloc[-1].value]
    assert len(fills) > 500
    assert_allclose(backtest.trades.to_pandas()[["units", "price"]], fills[["units", "price"]], 1e-12)
    assert backtest.summary["pnl"] == pytest.approx(worth - fills["units"] @ fills["price"])
    assert_array_equal(
        warptape.replay(quotes, config=tomllib.loads(warptape.promote(config)))["position"], positions
    )


def made_up(*quotes, symbol="A"):
    """Each is seconds, a bid and an ask, and perhaps their sizes."""
    table = pd.DataFrame(
        [(*each, 100, 100)[:5] for each in quotes], columns=["s", "bid", "ask", "bid_size", "ask_size"]
    )
    return table.assign(symbol=symbol, timestamp=T0 + table.pop("s") * 10**9)


def fills_of(quotes, strategy):
    trades = warptape.backtest(quotes, {"fills": "quotes", "delay": "0s"} | strategy, on="quote").trades
    return [tuple(row.values()) for row in trades.select(["symbol", "units", "price"]).to_pylist()]


def test_the_quoted_size_of_its_own_side_bounds_a_fill():
    quotes = made_up((0, 9, 11, 99, 4), (1, 9, 12, 99, 40), (2, 9, 12))
    strategy = {"position": "5", "backtest": {"volume_share": 0.5}}
    assert fills_of(quotes, strategy) == [("A", 2, 11), ("A", 3, 12)]


def test_nothing_fills_at_a_crossed_quote_at_a_null_cost_or_after_the_input():
    quotes = made_up((0, 11, 9), (1, 9, 11), (2, 9, 12), (3, 9, 13))
    assert fills_of(quotes, {"position": "1"}) == [("A", 1, 11)]
    assert fills_of(quotes, {"position": "1", "slippage": "sma(spread, 3)"}) == [("A", 1, 12)]
    assert fills_of(quotes, {"position": "1", "delay": "4s"}) == []


def test_an_order_after_a_daily_bar_waits_for_the_next_sessions_first_quote():
    quotes = made_up((0, 9, 11), (86_400, 22, 21), (86_401, 19, 21), (86_402, 29, 31))
    trades = pd.DataFrame(
        {"symbol": "A", "timestamp": T0 + np.array([0, 86_399]) * 10**9, "price": 10, "size": 1}
    )
    fills = warptape.backtest([quotes, trades], QUOTED | {"position": "1"}, bar="1d").trades
    assert fills.select(["ts", "price"]).to_pylist() == [{"ts": T0 + 86_401 * 10**9, "price": 21}]


def test_a_size_is_chosen_at_the_price_of_the_decision_and_a_stop_watches_the_mid():
    quotes = made_up((0, 10, 10), (1, 20, 20), (2, 20, 20), (3, 8, 8), (4, 7, 7), (5, 7, 7))
    strategy = {"entry": "1", "stop_loss": 1, "delay": "1s", "backtest": {"capital": 100, "equity_share": 1}}
    assert fills_of(quotes, strategy) == [("A", 10, 20), ("A", -10, 7)]


def test_each_leg_crosses_its_own_spread_and_pays_its_own_costs():
    quotes = [made_up((0, 9, 11), (1, 9, 11), (2, 9, 11)), made_up((0, 20, 24), (2, 20, 24), symbol="B")]
    strategy = QUOTED | {"position": "1", "legs": {"A": 1, "B": -2}, "slippage": "spread / 10"}
    settings = {"bar": "1s", "empty_bars": True}
    backtest = warptape.backtest(quotes, strategy, **settings)
    assert backtest.trades.select(["units", "price", "cost"]).to_pydict() == {
        "units": [1, -2],
        "price": [11, 20],
        "cost": [0.2, 0.8],
    }
    assert backtest.summary["pnl"] == pytest.approx(-6)
    assert metrics(warptape.sweep(quotes, strategy, device="cpu", **settings)) == pytest.approx(
        backtest.summary
    )


def test_a_cost_on_bars_is_read_at_the_signal_and_a_strategy_needs_no_grid():
    bars = random_bars()
    strategy = {"position": "where(ema(close, 5) > ema(close, 20), 1, -1)", "slippage": "(high - low) / 2"}
    strategy |= {"bars_per_year": 1}
    opens, highs, lows, closes = (bars[name].to_pylist() for name in ("open", "high", "low", "close"))
    gains = plain_gains(
        plain_crossover(closes, 5, 20), opens, closes, lambda at: (highs[at - 1] - lows[at - 1]) / 2
    )
    results = warptape.sweep(bars, strategy, device="cpu")
    assert results.column_names == [*METRICS]
    assert metrics(results) == pytest.approx(plain_summary(*gains))
    assert warptape.backtest(bars, strategy, results=results).summary == pytest.approx(metrics(results))


@pytest.mark.parametrize("bar", ["3 trades", "when sum_reaches(size, 20000)"])
def test_sweeps_on_bars_that_trades_close(ticks, bar):
    bars = warptape.replay(ticks[0], {"o": "open", "c": "close"}, on="bar", bar=bar).to_pydict()
    expected = plain_summary(*plain_gains(plain_crossover(bars["c"], 5, 20), bars["o"], bars["c"]))
    assert metrics(warptape.sweep(ticks[0], CROSSOVER, bar=bar, device="cpu")) == pytest.approx(expected)
    assert warptape.backtest(ticks[0], CROSSOVER, bar=bar).summary == pytest.approx(expected)


def test_nothing_fills_in_an_empty_bar():
    bars = random_bars(count=300, missing=0.5)
    rows = warptape.replay(
        bars, {"o": "open", "c": "close", "v": "volume"}, on="bar", empty_bars=True
    ).to_pydict()
    opens = [opening if volume else None for opening, volume in zip(rows["o"], rows["v"], strict=True)]
    expected = plain_summary(*plain_gains(plain_crossover(rows["c"], 5, 20), opens, rows["c"]))
    assert opens.count(None) > 100
    assert metrics(warptape.sweep(bars, CROSSOVER, empty_bars=True, device="cpu")) == pytest.approx(expected)


def test_the_gpu_sweeps_quoted_fills_and_longer_bars_as_the_engine_trades_them(gpu):
    prices = 100 + np.random.default_rng(0).normal(0, 0.05, 3000).cumsum()
    quotes = made_up(*((at, price - 0.01, price + 0.02) for at, price in enumerate(prices)))
    ticks = [quotes, quotes[["symbol", "timestamp"]].assign(price=prices, size=1)]
    strategy = QUOTED | {"position": "sign(close - sma(resample('1m').close, n))", "grid": {"n": [2, 3]}}
    for bar in ("10s", "7 trades"):
        results = warptape.sweep(ticks, strategy, bar=bar, device="gpu")
        summary = warptape.backtest(ticks, strategy, parameters={"n": 2}, bar=bar).summary
        assert summary["trades"] > 10 and summary == pytest.approx(metrics(results))


@pytest.mark.parametrize(
    ("strategy", "settings", "message"),
    [
        ({"fills": "quotes"}, {}, "needs a delay"),
        ({"delay": "1s"}, {}, "goes with fills = 'quotes'"),
        (QUOTED | {"delay": "soon"}, {}, "not a duration"),
        (QUOTED, {}, "the input has no quotes"),
        (QUOTED, {"on": "quote"}, "a sweep decides at bars"),
        (QUOTED | {"backtest": {"stop_bps": 5}}, {}, "never rest"),
        ({"slippage": "slow / 100"}, {}, "cannot depend on a parameter"),
        ({"slippage": "sprad"}, {}, "strategy.slippage: .*not an input"),
        ({"commission": -1}, {}, "greater than or equal to 0"),
        ({"legs": {"A": 1, "B": -1}}, {"bar": "5 trades"}, "never open together"),
    ],
)
def test_mistakes_are_refused(strategy, settings, message):
    with pytest.raises(WarptapeError, match=message):
        warptape.sweep(random_bars(count=50), CROSSOVER | strategy, device="cpu", **settings)

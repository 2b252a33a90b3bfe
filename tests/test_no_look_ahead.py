"""A row is as of its time: later input changes nothing in it, so on random walks nothing can be predicted."""

import random

import numpy as np
import pyarrow as pa
import pytest

import warptape
from support.events import (
    DEVICES,
    T0,
    assert_same_rows,
    bar,
    collect,
    ended,
    feature_set,
    new_engine,
    quote,
    random_market,
    run,
    trade,
    with_known_book,
)
from support.formulas import random_formula
from support.models import lstm_model
from warptape.kernels.features.spec import FeatureSet, ModelSpec, OutputSpec, duration_ns
from warptape.kernels.records import EVENT, KINDS, SECOND_NS, TRADE

FIXED = {
    "drift": "last / close - 1",
    "crossing": "cross_above(close, vwap())",
    "age": "microseconds() - sample(microseconds(), price)",
    "quoted": "sma(sample(spread, close), 2)",
    "longer": "close / resample('14s').close",
    "busy": "rolling_sum(size, '3s') / rolling_sum(volume, '4s')",
    "other": "mid['BBB']",
    "versus": "close - ema(last - rolling_max(last, '2s')['AAA'], 3)",
}


def in_time_order(events):
    return with_known_book(events[np.lexsort((KINDS["tie_rank"][events["kind"]], events["ts"]))])


def market(seed, length_ms):
    """The third symbol has the vendor's bars in place of trades, and the first has both."""
    events, draw = random_market(seed, 900, symbols=4), np.random.default_rng(seed)
    events = events[(events["instrument"] != 2) | (events["kind"] != TRADE)]
    length_s = length_ms / 1000 * draw.choice([0.5, 1, 1, 2])
    starts = np.arange(0, (events["ts"].max() - T0) / SECOND_NS, length_s) + draw.choice([0, 0, 0.1])
    bars = np.array([bar(0, 60 + draw.normal(), slot=slot) for _ in starts for slot in (0, 2)], EVENT)
    bars["detail"] = T0 + (starts.repeat(2) * 1000).round().astype(int) * 10**6
    bars["ts"] = bars["detail"] + round(length_s * SECOND_NS)
    return in_time_order(np.concatenate([events, bars[draw.random(len(bars)) < 0.8]]))


def standing_by(rows, cut_ts, conflate_ns):
    stands = (rows["ts"] // conflate_ns + 1) * conflate_ns if conflate_ns else rows["ts"]
    order = np.flatnonzero(stands <= cut_ts)
    order = order[np.lexsort((rows["bar_start"][order], rows["ts"][order], rows["instrument"][order]))]
    return {
        name: column[order] for name, column in rows.items() if name not in ("known_ts", "seq", "received_ts")
    }


@pytest.mark.parametrize(
    ("seed", "device"),
    [
        *((seed, "cpu") for seed in range(24)),
        *(pytest.param(seed, "gpu", marks=pytest.mark.gpu) for seed in range(4)),
        (0, "emulated"),
    ],
)
def test_cutting_the_input_changes_no_row_that_stands_by_then(seed, device):
    rng = random.Random(seed)
    on, length_ms = ("bar", "event", "bar", "trade")[seed % 4], rng.choice([500, 1000, 7000])
    conflate = "0s" if on == "bar" else rng.choice(["0s", "700ms", "3s"])
    formulas = FIXED | {f"x{index}": random_formula(rng, 3, smooth_only=False) for index in range(12)}
    models = (ModelSpec("score", lstm_model(2, units=(4,)), ("drift", "mid"), 3, on="bar"),) * (seed % 3 == 2)
    grace_ns = duration_ns(rng.choice(["0s", "300ms", "2s", "9s"]))
    features = feature_set(formulas, on, f"{length_ms}ms", conflate, models=models, grace_ns=grace_ns)
    events = market(seed, length_ms)
    engine = new_engine(features, device=device)
    whole = collect(engine, ended(events))
    assert np.isfinite(whole["drift"]).mean() > 0.3

    ends = np.unique(events["ts"] // (length_ms * 10**6) + 1) * length_ms * 10**6
    for cut_ts in (*rng.sample([*ends], 3), *rng.sample([*events["ts"]], 2)):
        engine = new_engine(features, device=device)
        rows = collect(engine, ended(events[events["ts"] <= cut_ts]))
        assert_same_rows(*(standing_by(each, cut_ts, duration_ns(conflate)) for each in (rows, whole)), 1e-12)


@pytest.mark.parametrize("device", DEVICES)
def test_a_bars_row_is_the_same_whatever_the_grace(device):
    features = {
        "last_price": "last",
        "best": "book_size(BID, 1)",
        "minute": "rolling_sum(size, '1s')",
        "traded": "volume",
    }
    features |= FIXED | {"ribbon": "zscore(close - ema(mid, [2, 9]), 3)", "place": "rank(sample(mid, close))"}
    events = in_time_order(random_market(7, 1500))
    rows = [
        run(features, events, device, on="bar", bar="1s", grace_ns=grace_s * SECOND_NS)
        for grace_s in (0, 2, 20)
    ]
    np.testing.assert_array_equal(rows[0]["minute"], rows[0]["traded"])
    for other in rows[1:]:
        assert_same_rows(other | {"known_ts": rows[0]["known_ts"]}, rows[0])


def test_a_straggler_enters_only_the_bar_and_tick_rows_do_not_wait():
    features = {
        "price_then": "last",
        "traded": "rolling_sum(size, '1m')",
        "bar_close": "close",
        "bar_volume": "volume",
    }
    events = [trade(58, 10), quote(60.5, 1, 2), trade(59, 11), trade(61, 12), trade(63, 13)]
    assert [run(features, events, on="bar")[name][0] for name in features] == [10, 100, 11, 200]
    assert run(features, events, on="trade")["price_then"].tolist() == [10, 11, 12, 13]


def test_a_bar_that_only_a_straggler_opens_has_the_ticks_of_its_own_end():
    events = [trade(0.5, 10), trade(10.5, 12), trade(9.5, 11)]
    rows = run({"then": "last", "recent": "rolling_sum(size, '9500ms')"}, events, on="bar", bar="1s")
    assert (rows["then"].tolist(), rows["recent"].tolist()) == ([10, 10, 11], [100, 100, 200])


@pytest.mark.parametrize("on", ["bar", "event"])
def test_a_vendors_bar_that_comes_late_has_the_quotes_of_its_end(on):
    events = [quote(59, 1, 3), quote(60, 3, 5), quote(64, 5, 7), bar(0, 10)]
    rows = run({"quoted": "mid", "gap": "close - mid"}, events, on=on)
    assert (rows["quoted"][-1], rows["gap"][-1]) == (2, 8)


def test_lengths_of_bar_keep_their_ends_apart():
    features = {"then": "last", "recent": "rolling_sum(size, '2s')"}
    outputs = tuple(OutputSpec(features, f"every {s}", "bar", s * SECOND_NS) for s in (1, 3, 10))
    events = ended(random_market(5, 1500))
    for index, output in enumerate(outputs):
        together, alone = new_engine(FeatureSet(outputs)), new_engine(FeatureSet((output,)))
        assert_same_rows(collect(together, events, index), collect(alone, events))


@pytest.fixture(scope="module")
def walks():
    """Two symbols' trades and quotes, about every 300 ms for 5 hours. Each price is a martingale."""
    draw, count = np.random.default_rng(11), 120_000
    symbols, ts = draw.choice(["A", "B"], count), T0 + draw.integers(1, 300, count).cumsum() * 10**6
    moves = draw.normal(0, 0.01, count)
    prices = 100 + np.where(
        symbols == "A", (moves * (symbols == "A")).cumsum(), (moves * (symbols == "B")).cumsum()
    )
    columns = {
        "price": prices,
        "size": draw.integers(1, 9, count),
        "bid": prices - 0.01,
        "ask": prices + 0.01,
    }
    return pa.table({"symbol": symbols, "timestamp": ts, **columns})


PREDICTORS = {
    "drift": "last / close - 1",
    "lean": "mid / close - 1",
    "swing": "zscore(close - mid, 5)",
    "recent": "returns(last, '3s')",
    "sampled": "diff(sample(mid, close)) - diff(close)",
    "place": "rank(sample(returns(last, '2s'), close))",
    "other": "sample(last / lag(last, '1s'), close)['B']",
    "others_ticks": "mid['B'] / close['B'] - 1",
}


@pytest.mark.parametrize("grace", ["0s", "2s", "30s"])
@pytest.mark.parametrize(
    "rows", [{"on": "bar"}, {"on": "event", "conflate": "10s"}, {"on": "bar", "empty_bars": True}]
)
@pytest.mark.slow
def test_on_random_walks_no_feature_predicts_a_label(walks, rows, grace):
    labels = {"mid_next": "forward_return(mid, '10s')", "soon": "forward_return(last, 5)"}
    labels |= {"close_next": "forward_return(close, '10s')"}
    table = warptape.dataset(walks, PREDICTORS, labels, bar="10s", grace=grace, **rows).read_all().to_pandas()
    assert len(table) > 3500 and table[[*labels]].notna().mean().min() > 0.99
    correlations = table[[*PREDICTORS, *labels]].corr(method="spearman").loc[[*PREDICTORS], [*labels]]
    assert correlations.abs().max().max() < 4 / len(table) ** 0.5


@pytest.mark.parametrize("grace", ["2s", "30s"])
@pytest.mark.slow
def test_on_random_walks_no_strategy_has_an_edge(walks, grace):
    signals = "where(k == 0, last - close, where(k == 1, mid - close, zscore(close - mid, 2 + k)))"
    strategy = {
        "position": f"sign(fill_null({signals}, 0) + 1e-6 * returns(last, '1s'))",
        "grid": {"k": [0, 1, 2]},
    }
    results = warptape.sweep(walks, strategy | {"bars_per_year": 1}, bar="10s", grace=grace, device="cpu")
    assert min(results["trades"].to_pylist()) > 300
    assert np.abs(results["sharpe"]).max() < 4 / 1800**0.5  # as a t-statistic of the 1,800 bars


@pytest.mark.parametrize("bar", ["30 trades", "when cusum(diff(last), 0.04)"])
@pytest.mark.slow
def test_on_random_walks_bars_that_trades_close_predict_nothing_either(walks, bar):
    predictors = {name: x for name, x in PREDICTORS.items() if name not in ("drift", "sampled", "place")}
    predictors |= {"move": "returns(close)", "longer": "close / resample('1m').close"}
    labels = {"close_next": "forward_return(close, 1)", "mid_next": "forward_return(mid, '10s')"}
    table = warptape.dataset(walks, predictors, labels, on="bar", bar=bar).read_all().to_pandas()
    correlations = table[[*predictors, *labels]].corr(method="spearman").loc[[*predictors], [*labels]]
    assert len(table) > 3500 and correlations.abs().max().max() < 4 / len(table) ** 0.5


@pytest.mark.parametrize("delay", ["0s", "25s"])
@pytest.mark.slow
def test_on_random_walks_fills_on_quotes_lose_the_spread_and_no_more(walks, delay):
    strategy = {"position": "sign(returns(mid, '3s'))", "fills": "quotes", "delay": delay, "symbols": ["A"]}
    backtest = warptape.backtest(walks, strategy, on="quote")
    half_spreads = 0.01 * np.abs(backtest.trades["units"]).sum()
    assert half_spreads > 100 and abs(backtest.summary["pnl"] + half_spreads) < 4 * 0.01 * 60_000**0.5

"""Labels as expressions, against plain loops over each row's future."""

import json
import math

import numpy as np
import pandas as pd
import pytest

import warptape
from warptape.research import datasets, recorded_data
from warptape.research.labels.entries import LABEL_ENTRIES
from warptape.research.labels.formulas import FORWARD_MEASURES

SECOND = 10**9


@pytest.fixture(scope="module")
def ticks():
    """Simulated trades and quotes in cents, so that barriers are met exactly. Some share their times."""
    draw, count = np.random.default_rng(3), 1500
    ts = pd.Timestamp("2026-03-10 14:00Z").value + draw.integers(0, 4, count).cumsum() * SECOND // 4
    price = (100 + draw.integers(-2, 3, count).cumsum() / 100).round(2)
    table = pd.DataFrame({"symbol": draw.choice([*"ABC"], count, p=[0.7, 0.28, 0.02]), "ts": ts})
    is_trade = draw.random(count) < 0.4
    trades = table.assign(price=price, size=draw.integers(1, 9, count))[is_trade]
    return [trades, table.assign(bid=price - 0.01, ask=price + draw.choice([0.01, 0.03], count))[~is_trade]]


def paths(series, rows, horizon_ns, last_ts, delay_ns=0):
    """For each row: when its label starts, the value then, and the later steps. None if the input ends."""
    by_symbol = {
        symbol: (own["ts"].to_numpy(), own["x"].to_numpy()) for symbol, own in series.groupby("symbol")
    }
    for symbol, start_ts in zip(rows["symbol"], rows["ts"] + delay_ns, strict=True):
        ts, values = by_symbol[symbol]
        first, stop = np.searchsorted(ts, [start_ts, start_ts + horizon_ns], "right")
        start = values[first - 1] if first else math.nan
        is_whole = start_ts + horizon_ns <= last_ts
        yield (start, ts[first:stop] - start_ts, values[first:stop]) if is_whole else None


def plain_labels(path, horizon_ns, upper, lower):
    if path is None:
        return {}
    start, after_ns, values = path
    end = values[-1] if len(values) else start
    found = {
        "change": end - start,
        "last": end,
        "top": max(values, default=end),
        "bottom": min(values, default=end),
        "total": sum(values),
        "swing": math.sqrt(sum(np.diff(np.log([start, *values])) ** 2)) + 0 * start,
    }
    if not math.isnan(start + upper):
        touches = (
            (1 if value > start else -1, value, waited_ns)
            for value, waited_ns in zip(values, after_ns, strict=True)
            if not -lower + 1e-9 < value / start - 1 < upper - 1e-9
        )
        touch, value, waited_ns = next(touches, (0, end, horizon_ns))
        found |= {"hit_touch": touch, "hit_returns": value / start - 1, "hit_seconds": waited_ns / SECOND}
    return found


def check_every_measure(data, series, horizon, upper, lower, delay="0s", **options):
    """`upper` is a formula, which the rows also have as a feature."""
    names = {"change": "diff", "last": "value", "top": "max", "bottom": "min", "total": "sum"}
    wanted = {
        name: f"forward_{kind}({series}, '{horizon}', delay='{delay}')"
        for name, kind in (names | {"swing": "volatility"}).items()
    }
    wanted["hit"] = f"triple_barrier({series}, '{horizon}', upper, {lower}, delay='{delay}')"
    rows = warptape.dataset(data, {"upper": upper}, wanted, **options).read_all().to_pandas()
    steps_on = {"mid": "quote", "price": "trade", "close": "bar"}[series]
    steps = warptape.replay(data, {"x": series}, **options | {"on": steps_on}).to_pandas().dropna(subset="x")
    last_ts = max(warptape.replay(data, {"x": "price"})["ts"].to_numpy())
    horizon_ns, delay_ns = (pd.Timedelta(text).value for text in (horizon, delay))
    futures = zip(paths(steps, rows, horizon_ns, last_ts, delay_ns), rows["upper"], strict=True)
    expected = pd.DataFrame([plain_labels(path, horizon_ns, above, lower) for path, above in futures])
    assert {*expected["hit_touch"].dropna()} == {-1, 0, 1}
    pd.testing.assert_frame_equal(rows[expected.columns], expected, rtol=1e-9, atol=1e-13, check_dtype=False)


@pytest.mark.parametrize("block_events", [7, 100, 65_536])
@pytest.mark.parametrize(("series", "on", "delay"), [("mid", "trade", "0s"), ("price", "event", "750ms")])
def test_each_measure_equals_its_definition_in_any_batches(
    ticks, monkeypatch, block_events, series, on, delay
):
    monkeypatch.setattr(recorded_data, "BLOCK_EVENTS", block_events)
    monkeypatch.setattr(datasets, "GROUP_BYTES", 1)
    check_every_measure(ticks, series, "20s", "2 * sma(spread, 5) / 100", 0.0005, delay, on=on)


@pytest.mark.slow
def test_each_measure_on_real_ticks(real_data):
    day = [real_data / f"lean/tick/ibm/20131007_{kind}.zip" for kind in ("trade", "quote")]
    rows = {"on": "trade", "start": "2013-10-07 14:00Z", "end": "2013-10-07 15:00Z"}
    trades, quotes = (
        warptape.frame(day, {name: name for name in names}, **rows | {"on": on}).drop(
            columns=["seq", "flags"]
        )
        for on, names in (("trade", ("price", "size")), ("quote", ("bid", "ask")))
    )
    check_every_measure(
        [trades.dropna(), quotes], "mid", "30s", "3 * abs(spread) / mid + 1e-5", 3e-4, on="trade"
    )


@pytest.mark.slow
def test_counts_of_real_bars_equal_pandas(real_data):
    wanted = {
        "gain": "log(forward_max(high, [5, 30]) / close)",
        "risk": "forward_volatility(close, 30)",
        "shares": "forward_sum(volume, 30, delay=2)",
    }
    features = {name: name for name in ("high", "close", "volume")}
    rows = warptape.frame(real_data / "bars/SPY_1m.parquet", features, wanted, on="bar")
    expected = {
        **{f"gain_{n}": np.log(rows["high"].rolling(n).max().shift(-n) / rows["close"]) for n in (5, 30)},
        "risk": np.sqrt((np.log(rows["close"]).diff() ** 2).rolling(30).apply(sum, raw=True).shift(-30)),
        "shares": rows["volume"].rolling(30).sum().shift(-32),
    }
    pd.testing.assert_frame_equal(rows[[*expected]], pd.DataFrame(expected), rtol=1e-9, atol=1e-14)


def test_markouts_over_a_grid_read_the_rows_own_side(ticks):
    wanted = {
        "markout": "side * forward_return(mid, ['1s', '5s'])",
        "good": "where(markout_5s > 0, bps(markout_5s), null)",
    }
    options = {"on": "trade", "functions": {"bps(x)": "1e4 * x"}}
    rows = warptape.dataset(ticks, {"by": "side"}, wanted, **options).read_all().to_pandas()
    assert [*rows.columns[-4:]] == ["known_ts", "markout_1s", "markout_5s", "good"]
    mids = ticks[1].assign(mid=(ticks[1]["bid"] + ticks[1]["ask"]) / 2)

    def mid_after(seconds):
        later = rows[["symbol"]].assign(ts=rows["ts"] + seconds * SECOND)
        found = pd.merge_asof(later, mids, on="ts", by="symbol")["mid"]
        return found.where(later["ts"] <= max(table["ts"].max() for table in ticks))

    for seconds in (1, 5):
        expected = rows["by"] * (mid_after(seconds) - mid_after(0)) / mid_after(0)
        np.testing.assert_allclose(rows[f"markout_{seconds}s"], expected, rtol=1e-12)
    np.testing.assert_allclose(rows["good"], 1e4 * expected.where(expected > 0), rtol=1e-12)
    assert rows["good"].count() > 100


def test_a_grid_tells_a_week_from_seven_sessions():
    days = pd.bdate_range("2026-03-02", periods=15)
    bars = pd.DataFrame({"time": days, **dict.fromkeys(("open", "high", "low", "close"), np.arange(15) + 1)})
    wanted = {"y": "forward_diff(close, ['1W', '7D'])", "top": "forward_max(close, '2D') - close"}
    first = warptape.frame(bars, {"x": "close"}, wanted, on="bar", symbol="A").iloc[0]
    assert first[["y_1W", "y_7D", "top"]].tolist() == [5, 7, 2]


def test_labels_change_no_feature_even_by_taking_an_inputs_name(ticks):
    features = {"trend": "ema(mid, 5)", "flow": "rolling_sum(side * size, '10s')"}
    wanted = {"mid": "forward_value(mid, '5s')", "side": "side * forward_diff(mid, '5s') / trend"}
    rows = warptape.dataset(ticks, features, wanted).read_all()
    assert rows.drop_columns(["known_ts", *wanted]) == warptape.replay(ticks, features)
    with pytest.raises(warptape.WarptapeError, match="cannot look ahead"):
        warptape.dataset(ticks, {"x": "peek(mid)"}, wanted, functions={"peek(x)": "forward_value(x, 1)"})


@pytest.mark.parametrize("horizon", ["'20s'", "15"])
def test_a_label_reads_nothing_after_its_stated_end(ticks, horizon):
    def labelled(tables):
        wanted = {"y": f"forward_volatility(mid, {horizon})", "z": "forward_return(price, '2s')"}
        return warptape.dataset(tables, {"x": "mid"}, wanted, label_end=True).read_all().to_pandas()

    rows = labelled(ticks)
    cut_ts = rows["ts"][700]
    quotes = ticks[1].assign(ask=ticks[1]["ask"] + (ticks[1]["ts"] > cut_ts))
    is_changed = labelled([ticks[0], quotes])["y"].fillna(0) != rows["y"].fillna(0)
    assert is_changed[rows["ts"] < cut_ts].any() and not is_changed[rows["label_end_ts"] <= cut_ts].any()


@pytest.mark.parametrize("train", ["before", "around"])
def test_purged_splits_keep_just_the_rows_that_overlap_no_test_label(ticks, train):
    rows = warptape.frame(ticks, {"x": "mid"}, {"y": "forward_return(mid, [3, 9])"}).dropna()
    rows = rows[rows["symbol"] != "C"].sample(frac=1, random_state=0)
    embargo = pd.Timedelta("5s")
    splits = warptape.purged_splits(rows, 4, train=train, embargo="5s" if train == "before" else embargo)
    for trained, tested in splits:
        first, last = rows["ts"].iloc[tested].min(), rows["label_end_ts"].iloc[tested].max()
        expected = [
            place
            for place, row in enumerate(rows.itertuples())
            if row.label_end_ts + embargo < first or (train == "around" and row.ts - embargo > last)
        ]
        assert trained.tolist() == expected
    tested = np.concatenate([tested for _, tested in splits])
    assert len(splits) == 4 and len({*tested}) == len(tested)
    assert len(tested) / len(rows) == pytest.approx(1 if train == "around" else 0.8, abs=0.02)


def test_splits_that_cannot_be_made_are_refused(ticks):
    labelled = ticks, {"x": "mid"}, {"y": "forward_return(mid, '1m')"}
    with pytest.raises(warptape.WarptapeError, match="label_end=True"):
        warptape.purged_splits(warptape.dataset(*labelled).read_all())
    rows = warptape.dataset(*labelled, label_end=True).read_all()
    with pytest.raises(warptape.WarptapeError, match="no row is left to train fold 1"):
        warptape.purged_splits(rows, 20)
    with pytest.raises(warptape.WarptapeError, match="folds is 1"):
        warptape.purged_splits(rows, 1, train="around")


@pytest.mark.parametrize("bar", ["5s", "7 trades"])
@pytest.mark.parametrize(
    "formula", ["close / vwap()", "volume * last", "today().high - close", "close - mid"]
)
def test_in_bars_rows_a_series_of_ticks_and_bars_steps_on_bars(ticks, formula, bar):
    labels = {"value": "forward_value(x, 2)", "sum": "forward_sum(x, 2)"}
    rows = warptape.frame(ticks, {"x": formula}, labels, on="bar", bar=bar)
    rows = rows[rows["symbol"] == "A"]
    next_one, next_two = (rows["x"].shift(-steps)[:-3] for steps in (1, 2))
    assert next_two.count() > 50
    np.testing.assert_array_equal(rows["value"][:-3], next_two)
    np.testing.assert_allclose(rows["sum"][:-3], next_one + next_two, atol=1e-9)


def test_in_trades_rows_a_series_that_reads_volume_steps_on_bars(ticks):
    label = {"y": "forward_sum(volume * last, '20s')"}
    rows = warptape.frame(ticks, {"x": "last"}, label, on="trade", bar="5s").query("symbol == 'A'").dropna()
    bars = warptape.frame(ticks, {"x": "volume * last"}, on="bar", bar="5s").query("symbol == 'A'")
    sums = [bars["x"][bars["ts"].between(ts, ts + pd.Timedelta("20s"), "right")].sum() for ts in rows["ts"]]
    assert len(sums) > 300
    np.testing.assert_allclose(rows["y"], sums)


def test_a_label_sees_a_halt_in_which_nothing_is_quoted(tmp_path):
    start_ms = 1773151200_000
    quotes = [
        {"ev": "Q", "sym": "A", "bp": 9, "bs": 1, "ap": 11, "as": 1, "t": start_ms + at * 1000}
        for at in (1, 9, 400)
    ]
    bands = [
        {
            "ev": "LULD",
            "T": "A",
            "h": 12,
            "l": 8,
            "i": [indicator],
            "z": 3,
            "t": (start_ms + at * 1000) * 10**6,
        }
        for at, indicator in ((0, 16), (10, 17), (310, 18))
    ]
    events = bands[0], *quotes[:2], *bands[1:], quotes[2]
    (path := tmp_path / "frames.jsonl").write_text("\n".join(json.dumps([event]) for event in events))
    rows = warptape.frame(path, {"x": "mid"}, {"y": "forward_max(halted, '5s')"}, on="quote")
    assert rows["y"][:2].tolist() == [0, 1]


@pytest.mark.parametrize("formula", ["mid['A']", "mid['A'] - mid['B']"])
@pytest.mark.parametrize("block_events", [41, 1 << 16])
def test_a_label_follows_other_symbols_at_their_own_ticks(ticks, formula, block_events, monkeypatch):
    monkeypatch.setattr(recorded_data, "BLOCK_EVENTS", block_events)
    monkeypatch.setattr(datasets, "GROUP_BYTES", block_events)
    labels = {"diff": f"forward_diff({formula}, '3s')", "high": f"forward_max({formula}, '3s')"}
    rows = warptape.dataset(ticks, {"x": "last"}, labels, on="trade").read_all().to_pandas()
    quotes = ticks[1][[f"'{symbol}'" in formula for symbol in ticks[1]["symbol"]]]
    a, b = (((quotes["bid"] + quotes["ask"]) / 2).where(quotes["symbol"] == name).ffill() for name in "AB")
    series = quotes.assign(symbol="all", x=a - b if "B" in formula else a)
    last_ts = max(each["ts"].max() for each in ticks)
    found = [
        plain_labels(each, 0, 1, 1) for each in paths(series, rows.assign(symbol="all"), 3 * SECOND, last_ts)
    ]
    expected = pd.DataFrame(found).dropna(subset="change")
    assert len(expected) > 500 and expected["change"][rows["symbol"] == "C"].any()
    np.testing.assert_allclose(
        rows.loc[expected.index, ["diff", "high"]], expected[["change", "top"]], atol=1e-9
    )


def test_a_label_of_own_and_other_ticks_must_say_which_it_follows(ticks):
    with pytest.raises(warptape.WarptapeError, match="Give each its own call"):
        warptape.frame(ticks, {"x": "mid"}, {"y": "forward_diff(mid - mid['A'], '3s')"})
    assert warptape.frame(ticks, {"x": "mid"}, {"y": "forward_diff(sample(mid - mid['A'], mid), '3s')"})[
        "y"
    ].any()


def test_every_function_of_labels_is_listed_with_an_example_that_works(ticks):
    labels = {entry.name.upper(): entry.example for entry in LABEL_ENTRIES}
    assert len(labels) == len(FORWARD_MEASURES) + 1
    assert warptape.frame(ticks, {"x": "mid"}, labels).notna().any().all()

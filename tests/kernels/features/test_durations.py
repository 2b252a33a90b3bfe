"""Windows of a duration, against pandas and against a direct computation of each window."""

import logging

import numpy as np
import pandas as pd
import pytest

import warptape
from support.events import (
    DEVICES,
    GPU,
    T0,
    assert_same_rows,
    collect,
    feature_set,
    new_engine,
    quote,
    run,
    trade,
    trades_of,
)
from warptape.kernels.errors import WarptapeError
from warptape.kernels.primitives.pool import HEADER_WORDS
from warptape.kernels.records import SECOND_NS, WINDOW_OVERFLOW


def centred(x):
    return x - x[-1] - np.mean(x - x[-1])


DIRECT = {
    "rolling_sum(size, {n})": lambda x, y: y.sum(),
    "rolling_count(price, {n})": lambda x, y: len(x),
    "rolling_max(price, {n})": lambda x, y: x.max(),
    "rolling_min(size, {n})": lambda x, y: y.min(),
    "sma(price, {n})": lambda x, y: x.mean(),
    "std(price, {n})": lambda x, y: np.mean(centred(x) ** 2) ** 0.5,
    "cov(price, size, {n})": lambda x, y: np.mean(centred(x) * centred(y)),
    "rolling_vwap({n})": lambda x, y: x @ y / y.sum(),
}


def features_over(window):
    return {f"x{index}": formula.format(n=window) for index, formula in enumerate(DIRECT)}


def disordered(count=1500):
    """Bursts, ties and lulls, with trades that are late by up to twice the window."""
    draw = np.random.default_rng(3)
    events = trades_of((50 + draw.normal(0, 0.02, count).cumsum()).round(2), draw.integers(1, 99, count) / 10)
    gaps_ms = draw.choice([0, 1, 10, 4000], count, p=[0.3, 0.5, 0.197, 0.003])
    events["ts"] = (
        T0 + (gaps_ms.cumsum() - draw.integers(0, 2000, count) * (draw.random(count) < 0.1)) * 10**6
    )
    return events


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("step_ms", [0, 100])
def test_a_window_ends_at_the_greatest_time_so_far_and_takes_late_events_that_it_covers(device, step_ms):
    events, window = disordered(), "'1s'" + f", step='{step_ms}ms'" * (step_ms > 0)
    rows = run(features_over(window) | {"then": f"lag(price, {window})"}, events, device)
    ts, prices, sizes = (
        events["ts"] // (step_ms * 10**6 or 1) * (step_ms * 10**6 or 1),
        *events["values"].T[:2],
    )
    for index in range(len(events)):
        start_ts = ts[: index + 1].max() - SECOND_NS
        inside, before = (
            np.flatnonzero(ts[: index + 1] > start_ts),
            np.flatnonzero(ts[: index + 1] <= start_ts),
        )
        expected = [direct(prices[inside], sizes[inside]) for direct in DIRECT.values()]
        expected.append(prices[before[ts[before] == ts[before].max()][-1]] if len(before) else np.nan)
        actual = [rows[name][index] for name in (*features_over(""), "then")]
        np.testing.assert_allclose(actual, expected, rtol=1e-10, atol=1e-14, err_msg=f"row {index}")


def test_a_later_quote_moves_the_window_of_a_late_trade():
    rows = run(
        {"traded": "rolling_sum(size, '10s')"}, [trade(0, 1), quote(15, 1, 2), trade(9, 1)], on="trade"
    )
    assert rows["traded"].tolist() == [100, 100]


@pytest.mark.parametrize("device", DEVICES)
def test_a_grid_of_durations_equals_each_alone_in_any_batches(device):
    events, windows = disordered(), [f"{ms}ms" for ms in range(10, 1500, 10)]
    rows = run({"z": f"zscore(price, {windows})"}, events, device, batch_max=200)
    for window in windows[::37]:
        np.testing.assert_array_equal(
            rows[f"z_{window}"], run({"z": f"zscore(price, '{window}')"}, events)["z"]
        )


def pool_words(engine):
    return len(engine.snapshot()["backend/pool"]) - HEADER_WORDS


@pytest.mark.parametrize("device", DEVICES)
def test_symbols_that_burst_in_turn_share_their_memory(device):
    symbols = [f"S{index}" for index in range(16 if device == "emulated" else 400)]
    engine = new_engine(feature_set({"x": "rolling_sum(size, '2s')"}), symbols, device=device)
    for slot in range(len(symbols)):
        events = trades_of(np.ones(1001))
        events["instrument"], events["ts"][-1] = slot, events["ts"][-1] + 10 * SECOND_NS
        assert collect(engine, events)["x"][-2:].tolist() == [100_000, 100]
    assert pool_words(engine) < 5000 + 2 * 128 * len(symbols)


def test_a_hopping_window_has_fixed_memory():
    engine = new_engine(feature_set({"x": "rolling_sum(size, '1m', step='1s')"}))
    assert collect(engine, trades_of(np.ones(200_000)))["x"][-1] == 60_000 * 100
    assert pool_words(engine) <= 256


@pytest.mark.parametrize("device", DEVICES)
def test_the_pool_grows_and_is_saved(device, monkeypatch):
    monkeypatch.setattr("warptape.kernels.backend.RESERVED_STATE_BYTES", 1 << 16)
    features, events = feature_set(features_over("'1h'")), disordered(3000)
    first, second = new_engine(features, device=device, batch_max=500), new_engine(features, device=device)
    collect(first, events[:2000])
    second.restore(first.snapshot())
    whole = collect(new_engine(features), events)
    assert_same_rows(collect(second, events[2000:]), {name: column[2000:] for name, column in whole.items()})


@pytest.mark.parametrize("device", DEVICES)
def test_past_its_limit_a_window_is_null_flagged_and_counted_until_it_fits(device, caplog):
    features = {"total": "rolling_sum(size, '1s')", "hopping": "rolling_sum(size, '1s', step='100ms')"}
    engine = new_engine(feature_set(features, window_bytes_max=1024), device=device)
    events = trades_of(np.ones(102))
    events["ts"][-2:] = T0 + 1020 * 10**6, T0 + 1060 * 10**6
    with caplog.at_level(logging.WARNING):
        rows = collect(engine, events)
    is_over = np.isnan(rows["total"])
    assert np.flatnonzero(is_over).tolist() == [*range(63, 101)] and rows["total"][-1] == 41 * 100
    assert (rows["flags"] == is_over * WINDOW_OVERFLOW).all() and not np.isnan(rows["hopping"]).any()
    assert engine.rejects.counts() == {"window_overflow": 38} and "step=" in caplog.text


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("sma(mid, 20, step='1m')", "step goes with a window of a duration"),
        ("sma(mid, '90s', step='1m')", "whole number of steps"),
    ],
)
def test_a_step_that_does_not_fit_is_refused(formula, message):
    with pytest.raises(WarptapeError, match=message):
        new_engine(feature_set({"x": formula}))


def test_a_users_function_takes_a_step():
    functions, events = {"busy(d)": "rolling_count(price, d)"}, disordered()
    rows = run(
        {"own": "busy('1s', step='1s')", "built_in": "rolling_count(price, '1s', step='1s')"},
        events,
        functions=functions,
    )
    np.testing.assert_array_equal(rows["own"], rows["built_in"])


@pytest.mark.parametrize("device", ["cpu", GPU])
def test_the_real_day_equals_pandas(real_inputs, device):
    others = {"p": "price", "s": "size", "then": "lag(price, '5m')", "change": "returns(price, '5m')"}
    others |= {"z": "zscore(price, '5m')", "link": "corr(price, size, '5m')", "weighted": "wma(price, '5m')"}
    others |= {"realised": "realised_volatility(price, '5m')", "rate": "trade_rate('5m')"}
    rows = warptape.replay(
        real_inputs / "stocks_trades.csv", features_over("'5m'") | others, on="trade", device=device
    )
    assert len(rows) > 380_000
    for _, own in rows.to_pandas().dropna(subset="p").groupby("symbol"):
        own = own.set_index(pd.to_datetime(own["ts"].to_numpy()))
        prices, sizes = own["p"].rolling("5min"), own["s"].rolling("5min")
        earlier = pd.merge_asof((own[["ts"]] - 300 * SECOND_NS), own[["ts", "p"]], on="ts")["p"].to_numpy()
        expected = {
            "x0": sizes.sum(),
            "x1": prices.count(),
            "x2": prices.max(),
            "x3": sizes.min(),
            "x4": prices.mean(),
        }
        expected |= {
            "x7": (own["p"] * own["s"]).rolling("5min").sum() / sizes.sum(),
            "rate": prices.count() / 300,
        }
        expected |= {"then": earlier, "change": (own["p"] - earlier) / earlier}
        for name, values in expected.items():
            np.testing.assert_allclose(own[name], values, rtol=1e-9, err_msg=name)

        # pandas' running sums of squares drift, so these windows are computed afresh.
        ts, x, y = (own[name].to_numpy() for name in ("ts", "p", "s"))
        for end in range(50, len(own), 101):
            start = np.searchsorted(ts, ts[end] - 300 * SECOND_NS, "right")
            xs, ys = x[start : end + 1], y[start : end + 1]
            deviation, product = np.mean(centred(xs) ** 2) ** 0.5, np.mean(centred(xs) * centred(ys))
            direct = {"x5": deviation, "weighted": np.average(xs, weights=np.arange(len(xs)) + 1)}
            direct["realised"] = np.linalg.norm(
                np.log(x[max(start, 1) : end + 1] / x[max(start, 1) - 1 : end])
            )
            if deviation and ys.std():
                direct |= {
                    "x6": product,
                    "z": centred(xs)[-1] / deviation,
                    "link": product / deviation / ys.std(),
                }
            for name, value in direct.items():
                assert own[name].iloc[end] == pytest.approx(value, rel=1e-9, abs=1e-10), (name, end)


def test_in_a_real_bars_row_a_minute_of_trades_is_its_volume(real_inputs):
    features = {
        "traded": "rolling_sum(size, '1m')",
        "hopping": "rolling_sum(size, '1m', step='10s')",
        "v": "volume",
    }
    rows = warptape.replay(real_inputs / "stocks_trades.csv", features, on="bar")
    assert len(rows) > 2000 and rows["traded"] == rows["hopping"] == rows["v"]

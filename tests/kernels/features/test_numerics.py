"""Windows at awkward scales, after outliers, on flat series and after very many events."""

import os
from fractions import Fraction
from math import nan

import numpy as np
import pytest

from support.events import DEVICES, collect, feature_set, new_engine, quote, run, trade, trades_of
from warptape.kernels.records import SECOND_NS

N = 20
FEATURES = {
    "total": f"rolling_sum(price, {N})",
    "mean": f"sma(price, {N})",
    "spread_of": f"variance(price, {N})",
    "joint": f"cov(price, size, {N})",
    "weighted": f"wma(price, {N})",
    "z": f"zscore(price, {N})",
    "deviation": f"std(price, {N})",
    "timed_mean": "sma(price, '60ms')",
    "timed_std": "std(price, '60ms')",
    "timed_total": "rolling_sum(price, '60ms')",
    "strength": "rsi(price, 14)",
    "trend": f"ema(price, {N})",
    "link": f"corr(price, size, {N})",
    "turnover": "accumulate(size)",
    "squared": "price * price",
}


def exact(prices, sizes):
    """The last window, in rational numbers."""
    xs, ys = ([Fraction(value) for value in column[-N:]] for column in (prices, sizes))
    mean = sum(xs) / N
    return {
        "total": sum(xs),
        "mean": mean,
        "spread_of": sum((x - mean) ** 2 for x in xs) / N,
        "joint": sum((x - mean) * y for x, y in zip(xs, ys, strict=True)) / N,
        "weighted": sum(x * weight for weight, x in enumerate(xs, 1)) / (N * (N + 1) // 2),
        "timed_total": sum(map(Fraction, prices[-60:])),
    }


def assert_exact(rows, prices, sizes, ends):
    for end in ends:
        for name, value in exact(prices[:end], sizes[:end]).items():
            assert rows[name][end - 1] == pytest.approx(float(value), rel=1e-10, abs=0), (name, end)


def walk(count, seed=0):
    random = np.random.default_rng(seed)
    return np.cumsum(random.normal(size=count)), random.uniform(1, 9, count)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("level", "tick"), [(1e-9, 1e-13), (1e5, 0.01), (1e12, 0.01), (1e100, 1e95), (-40, 0.01)]
)
def test_windows_are_exact_at_any_scale(device, level, tick):
    moves, sizes = walk(400)
    prices = level + tick * moves
    assert_exact(run(FEATURES, trades_of(prices, sizes), device), prices, sizes, range(N, 400, 13))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("outlier", [1e6, 1e15, 1e300])
def test_an_outlier_leaves_no_trace_and_nothing_is_infinite(device, outlier):
    moves, sizes = walk(500)
    prices = 100 + moves / 100
    prices[50] = outlier
    sizes[200], prices[200 + N] = outlier, 1e6  # one leaves the window just as the other enters
    prices[300:360], sizes[320] = 100.1, outlier  # it passes while the other series is flat
    rows = run(FEATURES, trades_of(prices, sizes), device)
    assert_exact(rows, prices, sizes, [*range(112, 200, 9), *range(221, 240), *range(361, 400)])
    assert rows["timed_std"][111] == pytest.approx(prices[52:112].std(), rel=1e-10)
    assert not any(np.isinf(rows[name]).any() for name in FEATURES)


@pytest.mark.parametrize("device", DEVICES)
def test_a_flat_window_is_exactly_flat_whatever_came_before(device):
    moves, sizes = walk(300)
    prices = np.concatenate([np.full(70, 0.1), 168.37 + moves[:100] / 100, np.full(130, 168.41)])
    rows = run(FEATURES, trades_of(prices, sizes), device)
    for flat, price in ((slice(61, 70), 0.1), (slice(231, 300), 168.41)):
        values = dict.fromkeys(["mean", "timed_mean", "weighted"], price)
        values |= dict.fromkeys(["deviation", "timed_std", "joint"], 0) | {"z": nan, "link": nan}
        for name, value in values.items():
            np.testing.assert_array_equal(rows[name][flat], value, name)
    assert rows["deviation"][170 + N - 1] == 0 < rows["deviation"][170 + N - 2]
    assert (rows["strength"][69], rows["trend"][69]) == (50, 0.1)


def test_flat_bars_give_what_ta_lib_gives():
    formulas = ["cci(5)", "adx(3)", "mfi(5)", "williams_r(5)", "stochastic(5).d", "atr(5)", "garman_klass(5)"]
    features = {f"x{index}": formula for index, formula in enumerate(formulas)}
    rows = run(features, [trade(60 * minute, 0.07) for minute in range(20)], on="bar")
    assert [rows[name][-1] for name in features] == [0] * len(features)


def test_comparisons_see_decimal_ties_at_any_scale():
    features = {"under": "spread < 0.02", "same": "spread == 0.02", "tiny": "1e-30 * bid < 1e-30 * ask"}
    rows = run(features, [quote(0, cents / 100, (cents + 2) / 100) for cents in range(1, 900_000, 997)])
    assert (set(rows["under"]), set(rows["same"]), set(rows["tiny"])) == ({0}, {1}, {1})


def test_float32_rows_are_rounded_once_and_never_infinite():
    rows = run({"x": "price"}, [trade(0, 0.1), trade(1, 1e39)], dtype="float32")
    np.testing.assert_array_equal(rows["x"], np.array([0.1, nan], np.float32), strict=True)


def test_nothing_drifts_in_a_long_run():
    """The full proof takes some 20 s: TEST_DRIFT_MILLIONS=100 uv run pytest -k drifts"""
    blocks = 10 * int(os.environ.get("TEST_DRIFT_MILLIONS", 3))
    block, names = 100_000, ["total", "mean", "spread_of", "joint", "turnover"]
    engine = new_engine(feature_set({name: FEATURES[name] for name in names}, on="quote"))
    moves, sizes = walk(block)
    prices = 5000 + moves / 100
    events = trades_of(prices, sizes, step_ns=1000)
    for _ in range(blocks):
        for _ in engine.process(events):
            pass
        events["ts"] += SECOND_NS // 10
    rows = collect(engine, [quote(blocks / 10, 1, 2)])
    expected = exact(prices, sizes) | {"turnover": blocks * sum(map(Fraction, sizes))}
    for name in names:
        assert rows[name][0] == pytest.approx(
            float(expected[name]), rel=1e-15 if name == "turnover" else 1e-10, abs=0
        )

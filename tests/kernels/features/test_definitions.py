"""Features on ticks, and random expressions, against a plain reading of the language."""

import random

import numpy as np
import pytest

from support.events import (
    DEVICES,
    assert_same_rows,
    collect,
    ended,
    feature_set,
    new_engine,
    random_market,
    run,
)
from support.formulas import random_formula
from support.plain_features import Plain

WINDOWED = """
    lag(mid, {n}); diff(price, {n}); returns(bid, {n}); log_returns(last, {n}); ema(bid, {n}); sma(price, {n})
    rolling_sum(side * size, {n}); rolling_count(mid, {n}); rolling_max(bid, {n}); rolling_min(last, {n})
    std(price, {n}); variance(bid, {n}); wma(price, {n}); slope(bid, {n}); cov(price, bid, {n})
    corr(size, bid, {n}); beta(price, ask_size, {n}); zscore(last, {n}); minmax(bid, {n}); rolling_vwap({n})
    realised_volatility(bid, {n}); parkinson({n}); garman_klass({n}); order_flow_imbalance({n})
    kyle_lambda({n}); amihud({n})"""
OTHERS = """
    price; size; last; side; bid; ask; bid_size; ask_size; mid; spread; microprice; imbalance; open
    high; low; close; volume; abs(price - mid); sign(side); floor(size / 300); ceil(size / 300)
    round(size / 7, 2); sqrt(imbalance); log(side); exp(spread); exp(size * 2); sin(pi * imbalance)
    cos(size); tanh(1e-12 * size); max(price, bid); min(price, bid); size // 300; -size % 300
    size ** 1.5; 1 / (size - 100); where(spread < 0.02, 1, 0); spread <= 0.02
    (price >= ask) | ~(size > 300) & (bid < 50); fill_null(bid, -1); is_null(bid); when(bid, price)
    clip(price, 49.99, 50.01); cross_above(price, mid); cross_below(bid, vwap()); lag(bid); lag(bid, 0)
    latest(where(size > 700, price, null)); sma(sample(spread, close), 3); counted(bid); skip(price, 9)
    elapsed(bid); smooth(mid, 3, 0.1); wilder(bid, 4); ema(ema(bid, 3), 3); accumulate(size)
    running_max(bid); running_min(price); ewma_volatility(bid, 0.9); effective_spread()
    trade_rate('2s'); vpin(250, 3); vpin(5000, 4); outlier(price, 10, 2); filter_outliers(price, 10, 2)"""


def formulas_in(text):
    return [formula.strip() for formula in text.replace("\n", ";").split(";") if formula.strip()]


def one_symbol(seed, count):
    events = random_market(seed, 3 * count, symbols=2)
    events = events[events["instrument"] == 0][:count]
    return events[np.argsort(events["ts"], kind="stable")]


def check_against_plain(formulas, events, device, on, floor):
    features = {f"x{index}": formula for index, formula in enumerate(formulas)}
    rows, plain = run(features, events, device, on=on, bar="1s", grace_ns=0), Plain(events, "1s")
    for name, formula in features.items():
        expected = plain.column(formula, on)
        scale = np.nanmax(abs(expected), initial=0) if np.isfinite(expected).any() else 0
        np.testing.assert_allclose(rows[name], expected, 1e-9, 1e-10 * scale + floor, err_msg=formula)
    return rows


@pytest.mark.parametrize("device", DEVICES)
def test_each_function_follows_its_definition(device):
    formulas = formulas_in(WINDOWED.format(n=7) + WINDOWED.format(n="'3s'") + OTHERS)
    rows = check_against_plain(formulas, one_symbol(1, 700), device, "event", floor=0)
    assert all(np.isfinite(column).any() for column in rows.values())


@pytest.mark.parametrize("on", ["event", "trade", "quote", "bar"])
def test_random_expressions_step_hold_and_expire_as_defined(on):
    rng = random.Random(on)
    formulas = [random_formula(rng, 4, smooth_only=True) for _ in range(100)]
    check_against_plain(formulas, one_symbol(2, 300), "cpu", on, floor=1e-9)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("on", ["event", "bar"])
def test_random_expressions_depend_on_no_batch_size_restart_device_or_later_event(on, device):
    rng, events = random.Random(on), random_market(3, 1500)
    formulas = {f"x{index}": random_formula(rng, 3, smooth_only=False) for index in range(40)}
    features = feature_set(formulas, on=on, bar="1s")
    whole = collect(new_engine(features, device=device), ended(events))
    assert np.mean([np.isfinite(column).any() for column in whole.values()]) > 0.8

    for batch_max in (97,) if device == "emulated" else (1, 37):  # an emulated launch is slow
        assert_same_rows(
            collect(new_engine(features, device=device, batch_max=batch_max), ended(events)), whole
        )

    first, second = new_engine(features, device=device), new_engine(features)
    before = collect(first, events[:700])
    cut = len(before["ts"])
    assert_same_rows(before, {name: column[:cut] for name, column in whole.items()})
    second.restore(first.snapshot())  # on the CPU, whichever device began
    after = collect(second, ended(events[700:]))
    assert_same_rows(after, {name: column[cut:] for name, column in whole.items()}, 1e-9 * (device != "cpu"))

"""Bars of an amount or a condition, empty bars, and rows on a condition."""

from dataclasses import replace
from math import nan

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import warptape
from support import lean
from support.clocks import CLOCKS
from support.events import (
    DEVICES,
    T0,
    assert_same_rows,
    bar,
    collect,
    control,
    ended,
    event,
    new_engine,
    quote,
    random_market,
    trade,
)
from support.models import lstm_model, runtime_scores
from warptape.kernels import records
from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.spec import FeatureSet, ModelSpec, OutputSpec
from warptape.kernels.records import AFTER_GAP, SECOND_NS

FIELDS = ("open", "high", "low", "close", "volume")
BAR = {f"my_{name}": name for name in FIELDS}
MIXED = BAR | {
    "trend": "ema(close, 3) - sma(mid, 4)",
    "swing": "zscore(close - mid, 3)",
    "flow": "rolling_sum(side * size, '3s')",
    "recent": "sma(close, '5s')",
    "versus": "close - close['BBB']",
}
each_clock = pytest.mark.parametrize("clock", CLOCKS)


def features_of(features=MIXED, **keys):
    return FeatureSet((OutputSpec(features, **{"on": "bar"} | keys),))


def run(events, features=BAR, **keys):
    return collect(new_engine(features_of(features, **keys)), ended(events))


def bars_in(rows):
    return np.column_stack([rows[name] for name in BAR]).tolist()


def joined(parts):
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


@pytest.fixture(scope="module")
def ticks(real_data):
    return lean.trades(real_data, "IBM"), lean.quotes(real_data, "IBM")


def assert_bars_end_at(rows, trades, is_last):
    groups = trades.groupby(np.cumsum([False, *is_last[:-1]]))
    expected = groups["price"].ohlc().assign(volume=groups["size"].sum())[: sum(is_last)]
    assert len(expected) > 50
    assert_array_equal(rows[[*BAR]], expected)
    assert_array_equal(rows["ts"], lean.nanoseconds(trades["timestamp"][is_last]))
    assert_array_equal(rows["bar_start"], lean.nanoseconds(groups["timestamp"].first()[: len(rows)]))


def reaching(values, amount):
    total, found = 0, []
    for value in values:
        total += value
        found.append(abs(total) >= amount)
        total *= not found[-1]
    return found


def plain_cusum(values, threshold):
    """As in López de Prado's Advances in Financial Machine Learning."""
    rise = fall = 0.0
    for value in values:
        rise, fall = max(0, rise + value), min(0, fall + value)
        if fall < -threshold:
            fall = 0.0
            yield True
        else:
            yield rise > threshold
            rise *= rise <= threshold


@pytest.mark.parametrize("rule", ["500 trades", "100000 shares", "5000000 dollars"])
def test_bars_of_an_amount_on_real_trades(ticks, rule):
    trades, (amount, unit) = ticks[0], rule.split()
    features = BAR | {"mean": "sma(close, 5)", "tick_mean": "sma(price, 30)", "quoted": "bid"}
    rows = warptape.replay(list(ticks), features, on="bar", bar=rule).to_pandas()
    amounts = {
        "trades": np.ones(len(trades)),
        "shares": trades["size"],
        "dollars": trades.eval("price * size"),
    }
    is_last = reaching(amounts[unit], float(amount))
    assert_bars_end_at(rows, trades, is_last)
    assert_allclose(rows["mean"], rows["my_close"].rolling(5).mean(), 1e-12)
    assert_allclose(rows["tick_mean"], trades["price"].rolling(30).mean()[is_last], 1e-12)
    quoted = pd.merge_asof(trades[is_last], ticks[1], on="timestamp", allow_exact_matches=False)
    assert_array_equal(rows["quoted"], quoted["bid"])


def test_bars_on_a_condition_on_real_trades(ticks):
    trades = ticks[0]
    signs = np.sign(trades["price"].diff()).replace(0, nan).ffill().fillna(0)
    rows = warptape.replay(trades, BAR, on="bar", bar="when sum_reaches(side * size, 5000)").to_pandas()
    assert_bars_end_at(rows, trades, reaching(signs * trades["size"], 5000))
    rows = warptape.replay(trades, BAR, on="bar", bar="when cusum(log_returns(last), 0.002)").to_pandas()
    assert_bars_end_at(rows, trades, [False, *plain_cusum(np.log(trades["price"]).diff()[1:], 0.002)])


def test_rows_on_a_condition_and_their_labels_on_real_bars(real_data):
    bars = pd.read_parquet(real_data / "bars/SPY_1m.parquet")
    features, labels = {"x": "close", "move": "log_returns(close)"}, {"y": "forward_return(close, 5)"}
    given = warptape.dataset(bars, features, labels, symbol="SPY", on="bar", when="cusum(move, 0.004)")
    rows = given.read_all().to_pandas()
    is_kept = [False, *plain_cusum(np.log(bars["close"]).diff()[1:], 0.004)]
    assert len(rows) > 500 and [*rows][-4:] == ["x", "move", "known_ts", "y"]
    assert_array_equal(rows["x"], bars["close"][is_kept])
    assert_array_equal(rows["seq"], np.arange(len(rows)))
    assert_allclose(rows["y"], (bars["close"].shift(-5) / bars["close"] - 1)[is_kept], atol=1e-15)


def test_labels_count_bars_that_share_a_time(ticks):
    labels = {"y": "forward_diff(close, 2)"}
    rows = warptape.dataset(ticks[0], BAR, labels, on="bar", bar="3 trades").read_all().to_pandas()
    assert rows["ts"].duplicated().sum() > 500
    assert_allclose(rows["y"], -rows["my_close"].diff(-2), atol=1e-12)


def test_a_thin_fund_has_a_bar_for_every_minute_of_regular_hours(real_data):
    import exchange_calendars

    bars = pd.read_csv(real_data / "bars/DBB_1min_2023-07-10_to_2025-07-08.csv.gz", parse_dates=["timestamp"])
    bars["timestamp"] = bars["timestamp"].dt.tz_localize("UTC").dt.as_unit("ns")
    rows = warptape.replay(bars, BAR, symbol="DBB", on="bar", empty_bars=True).to_pandas()
    given = bars.set_index("timestamp")
    minutes = exchange_calendars.get_calendar("XNYS", start="2023-07-01").minutes_in_range(
        *given.index[[0, -1]]
    )
    expected = given.reindex(given.index.union(minutes.as_unit("ns")))
    expected = expected.fillna(dict.fromkeys(FIELDS[:4], expected["close"].ffill()) | {"volume": 0})
    assert len(expected) > 4 * len(bars)
    assert_array_equal(rows["bar_start"], lean.nanoseconds(expected.index))
    assert_array_equal(rows[[*BAR]], expected[[*FIELDS]])


def test_quotes_alone_give_a_row_for_each_interval(ticks):
    quotes = ticks[1].set_index("timestamp")
    rows = warptape.replay(
        ticks[1], {"x": "bid", "y": "close"}, on="bar", bar="10s", empty_bars=True
    ).to_pandas()
    expected = quotes["bid"].resample("10s").last().ffill().between_time("09:30", "15:59:59")
    assert_array_equal(rows["bar_start"], lean.nanoseconds(expected.index))
    assert_array_equal(rows["x"], expected)
    assert rows["y"].isna().all()


def test_every_instrument_is_ranked_in_every_interval_from_its_first_event():
    events = [
        trade(0.5, 10),
        trade(1.2, 20, slot=1),
        trade(1.5, 99, flags=records.ADDS_VOLUME),
        trade(3.5, 30),
    ]
    rows = run(
        events, {"x": "close", "v": "volume", "n": "cross_count(close)"}, bar_ns=SECOND_NS, empty_bars=True
    )
    found = sorted(zip((rows["ts"] - T0) // SECOND_NS, *(rows[name] for name in "xvn"), strict=True))
    assert found == [
        *[(1, 10, 100, 1), (2, 10, 0, 2), (2, 20, 100, 2), (3, 10, 0, 2), (3, 20, 0, 2)],
        *[(4, 20, 0, 2), (4, 30, 100, 2)],
    ]


def test_forex_has_no_empty_bars_at_the_weekend_and_crypto_has():
    times = pd.to_datetime(["2024-03-01 18:30", "2024-03-03 21:30", "2024-03-04 01:30"], utc=True)
    trades = pd.DataFrame({"timestamp": times.repeat(2), "symbol": ["EUR/USD", "BTC-USD"] * 3})
    rows = warptape.frame(trades.assign(price=1.0, size=1), BAR, on="bar", bar="1h", empty_bars=True)
    hours = rows.groupby("symbol")["bar_start"].apply(lambda starts: starts.dt.hour.tolist())
    assert hours["EUR/USD"] == [18, 19, 20, 21, 22, 23, 0, 1]
    assert hours["BTC-USD"] == [hour % 24 for hour in range(18, 74)]


def test_a_vendors_bars_off_the_grid_are_counted_and_not_filled():
    engine = new_engine(features_of(BAR, empty_bars=True))
    rows = collect(engine, ended([bar(0, 1, length_s=300), bar(900, 2, length_s=300)]))
    assert rows["my_close"].tolist() == [1, 2] and engine.rejects.counts() == {"bar_off_grid": 2}


def test_odd_lots_add_to_the_amount_and_set_prices_only_in_a_bar_that_has_no_others():
    odd = {"flags": records.ADDS_VOLUME}
    events = [trade(0, 99, 1, **odd), trade(1, 10, 1), trade(2, 1, 9, **odd)]
    events += [trade(3, 5, 1, **odd), trade(4, 7, 1, flags=0), trade(5, 6, 2, **odd), trade(6, 8, 2)]
    assert bars_in(run(events, bar_rule="3 shares")) == [[10, 10, 10, 10, 11], [5, 6, 5, 6, 3]]
    assert len(run([trade(at, 1, 0.1) for at in range(20)], bar_rule="1 shares")["ts"]) == 2


def test_a_condition_counts_only_at_the_steps_that_move_it():
    events = [
        trade(0, 10),
        trade(1, 12),
        trade(2, 12, flags=records.ADDS_VOLUME),
        quote(3, 1, 2),
        trade(4, 12),
    ]
    assert len(run(events, bar_rule="when diff(last) > 1")["ts"]) == 1
    assert len(run(events, {"x": "last"}, on="event", when="diff(last) > 1")["ts"]) == 1
    assert len(run(events, {"x": "last"}, on="trade", when="spread == 1")["ts"]) == 1


def test_a_bar_over_a_gap_is_flagged_and_so_are_its_windows():
    events = [trade(10 * at, 10 + at) for at in range(16)]
    events.insert(3, control(records.GAP, 25))
    rows = run(events, {"x": "sma(close, 2)"}, bar_rule="2 trades")
    assert (rows["flags"] & AFTER_GAP).tolist() == [0, 1, 1, 0, 0, 0, 0, 0]
    rows = run(events, {"x": "price"}, on="trade", when="price % 5 == 0")
    assert (rows["flags"] & AFTER_GAP).tolist() == [0, 1, 0, 0]


def test_a_vendors_bars_do_not_make_good_the_trades_that_a_gap_took():
    stand_in = {"flags": records.STAND_IN}
    events = [trade(10 * at, 10 + at) for at in range(16)]
    events[3:3] = [event(records.GAP, 21, slot=-1, **stand_in), bar(22, 50, length_s=1, **stand_in)]
    rows = run(events, {"x": "sma(close, 2)"}, bar_rule="2 trades")
    assert (rows["flags"] & AFTER_GAP).tolist() == [0, 1, 1, 0, 0, 0, 0, 0]


def test_a_reset_empties_the_open_bar_and_the_price_that_empty_bars_carry():
    events = [trade(0.5, 10), quote(4, 1, 2), control(records.RESET, 4, slot=0), trade(4.5, 5), trade(4.6, 6)]
    assert bars_in(run(events, bar_rule="2 trades")) == [[5, 6, 5, 6, 200]]
    assert_array_equal(run(events, bar_ns=SECOND_NS, empty_bars=True)["my_close"], [10, 10, nan, nan, 6])


def test_a_model_steps_on_the_rows_that_the_condition_keeps():
    model = ModelSpec("score", lstm_model(1), ("x",), 4)
    rows = run(random_market(1, 1500), {"x": "size / 500"}, on="trade", when="size > 400", models=(model,))
    expected = runtime_scores(model.onnx, rows["instrument"].tolist(), rows["x"][:, None], window=4)[:, 0]
    assert np.isfinite(expected).sum() > 100
    assert_allclose(rows["score"], expected, atol=1e-5)


@each_clock
@pytest.mark.parametrize("device", DEVICES)
def test_rows_depend_on_no_batch_size_restart_or_device(clock, device):
    features, events = features_of(**CLOCKS[clock]), random_market(3, 2000)
    whole = collect(new_engine(features), ended(events))
    assert len(whole["ts"]) > 40 and np.isfinite(whole["swing"]).any()
    for batch_max in (97,) if device == "emulated" else (1, 37):
        assert_same_rows(
            collect(new_engine(features, device=device, batch_max=batch_max), ended(events)), whole
        )
    first, second = new_engine(features, device=device), new_engine(features)
    before = collect(first, events[:1100])
    second.restore(first.snapshot())
    assert_same_rows(joined([before, collect(second, ended(events[1100:]))]), whole)


@each_clock
def test_other_outputs_change_nothing_and_may_take_the_state_over(clock):
    (own,), events = features_of(**CLOCKS[clock]).outputs, random_market(4, 2000)
    whole = collect(new_engine(FeatureSet((own,))), ended(events))
    others = [
        OutputSpec(MIXED, name, **{"on": "bar"} | keys) for name, keys in CLOCKS.items() if name != clock
    ]
    together = FeatureSet((*others, replace(own, name="own")))
    # An instrument has one `seen_ts` for all its outputs, and `seq` begins anew with other features.
    shared = {"seen_ts": whole["seen_ts"]}
    assert_same_rows(collect(new_engine(together), ended(events), len(others)) | shared, whole)
    first, second = new_engine(together), new_engine(FeatureSet((own,)))
    before = collect(first, events[:1000], len(others))
    second.take_over(first.snapshot())
    rows = joined([before, collect(second, ended(events[1000:]))])
    assert_same_rows(rows | shared | {"seq": whole["seq"]}, whole)


@each_clock
def test_cutting_the_input_changes_no_row_that_stands_by_then(clock):
    events = random_market(5, 1500)
    events = events[events["kind"] != records.LEVEL]
    events = events[np.argsort(events["ts"], kind="stable")]
    features = features_of(**CLOCKS[clock] | {"conflate_ns": 0})
    whole = collect(new_engine(features), ended(events))
    for cut_ts in events["ts"][[300, 701, 1000]]:
        rows = collect(new_engine(features), ended(events[events["ts"] <= cut_ts]))
        ours, expected = (
            {name: column[each["ts"] <= cut_ts] for name, column in each.items() if name != "known_ts"}
            for each in (rows, whole)
        )
        assert len(ours["ts"])
        assert_same_rows(ours, expected)


def test_a_period_ends_before_the_trade_at_its_end():
    times = pd.to_datetime(["2024-01-01", "2024-01-03", "2024-01-04", "2024-01-05"], utc=True)
    trades = pd.DataFrame({"symbol": "A", "timestamp": times, "price": [1.0, 2, 3, 4], "size": 1})
    rows = warptape.replay(trades, BAR, on="bar", bar="2 trades", end="2024-01-05")
    assert rows["my_close"].to_pylist() == [2]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"bar": "0 trades"}, "a whole number above zero"),
        ({"bar": "2.5 trades"}, "a whole number above zero"),
        ({"bar": "inf shares"}, "at most"),
        ({"bar": "5m dollars"}, "needs a plain number"),
        ({"bar": "when"}, "write a formula"),
        ({"bar": "when sise > 1"}, "bar: .*'sise' is not an input"),
        ({"bar": "when close['B'] > 1"}, "cannot read other symbols"),
        ({"bar": "when size > [1, 2]"}, "one series"),
        ({"bar": "5 trades", "empty_bars": True}, "for bars of time"),
        ({"bar": "5 trades", "features": {"x": "rank(close)"}}, "nothing to compare"),
        ({"when": "size > [1, 2]"}, "when: it must be one series"),
        ({"when": "sise"}, "when: .*'sise' is not an input"),
    ],
)
def test_mistakes_are_refused(settings, message):
    trades = pd.DataFrame({"symbol": ["A"], "timestamp": T0, "price": 1.0, "size": 1})
    with pytest.raises(WarptapeError, match=message):
        warptape.replay(trades, **{"features": BAR, "on": "bar"} | settings)

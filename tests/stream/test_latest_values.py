"""Other symbols' tick features, against pandas' merge_asof."""

import numpy as np
import pandas as pd
import pytest

import warptape
from support.events import (
    DEVICES,
    GPU,
    SYMBOLS,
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
)
from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.spec import FeatureSet, OutputSpec
from warptape.kernels.records import SECOND_NS
from warptape.stream.feeds.engines import MultiFeedEngine
from warptape.stream.instruments import Instruments
from warptape.stream.rejects import Rejects

OWN = {"m": "mid", "e": "ema(last, 20)", "v": "rolling_sum(size, '3s')", "f": "fill_null(spread, -1)"}
READ = OWN | {f"{name}_of": f"{name}['BBB']" for name in OWN} | {"grid": "sma(last, [2, 5])['CCC']"}
READ |= {"short": "sma(last, 2)", "gap": "m - m_of", "gap_of": "gap['CCC']", "mean": "sma(price - m_of, 4)"}


def of_symbol(table, symbol, wanted, on, **options):
    own = table[table["instrument"] == SYMBOLS.index(symbol)]
    return pd.merge_asof(wanted[[on]], own, on=on, **options)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("batch_max", [1, 7, 16_384])
def test_each_row_has_the_named_symbols_latest_value_in_the_order_of_events(device, batch_max):
    features = READ | {"traded": "price", "trades": "counted(price)"}
    table = pd.DataFrame(run(features, random_market(3, 600), device, batch_max)).rename_axis("order")
    table = table.reset_index()
    second, third = (of_symbol(table, symbol, table, "order") for symbol in ("BBB", "CCC"))
    for name in OWN:
        np.testing.assert_array_equal(table[f"{name}_of"], second[name], name)
    np.testing.assert_array_equal(table["grid_2"], third["short"])
    np.testing.assert_array_equal(table["gap_of"], third["gap"])
    assert table[["e_of", "grid_5", "gap_of", "mean"]].notna().mean().min() > 0.4

    trades = table.dropna(subset="trades").drop_duplicates(["instrument", "trades"]).dropna(subset="m_of")
    means = (trades["traded"] - trades["m_of"]).groupby(trades["instrument"]).rolling(4).mean()
    np.testing.assert_allclose(trades["mean"], means.droplevel(0).sort_index(), atol=1e-9)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("grace_s", [0, 2, 60])
def test_a_bar_reads_the_value_before_its_end_even_of_a_symbol_that_has_no_bars(device, grace_s):
    random = np.random.default_rng(0)
    times = np.cumsum(random.integers(0, 5, 1500)) / 8
    slots, prices = random.choice(3, 1500, p=[0.1, 0.6, 0.3]), random.integers(50, 99, 1500)
    events = [
        quote(time, price - 1, price + 1, slot=1) if slot == 1 else trade(time, price, slot=slot)
        for time, slot, price in zip(times, slots, prices, strict=True)
    ]
    features = {"other": "mid['BBB']", "before": "lag(sample(mid['BBB'], close))"}
    rows = pd.DataFrame(run(features, events, device, 50, on="bar", bar="1s", grace_ns=grace_s * SECOND_NS))
    ticks = pd.DataFrame({"instrument": slots, "ts": T0 + (times * SECOND_NS).astype(int), "mid": prices})
    expected = of_symbol(ticks, "BBB", rows, "ts", allow_exact_matches=False)["mid"]
    np.testing.assert_array_equal(rows["other"], expected)
    np.testing.assert_array_equal(rows["before"], expected.groupby(rows["instrument"]).shift())


def test_a_bar_that_a_trade_closes_reads_what_that_trade_would():
    output = OutputSpec({"other": "mid['BBB']"}, on="bar", bar_rule="2 trades")
    events = [
        trade(1, 5),
        quote(2, 1, 3, slot=1),
        trade(2, 5),
        trade(3, 5),
        quote(5, 3, 5, slot=1),
        trade(4, 5),
    ]
    assert collect(new_engine(FeatureSet((output,))), ended(events))["other"].tolist() == [2, 4]


def test_a_label_starts_after_the_ticks_that_its_row_has_read():
    """B's trade at 5 s comes before A's at 4 s, whose row has therefore seen the fifth second."""
    trades = pd.DataFrame({"symbol": [*"ABAAAA"], "price": [1.0, 2, 3, 4, 5, 6], "size": 1})
    trades["timestamp"] = T0 + np.array([1, 5, 4, 5, 6, 7]) * SECOND_NS
    trades["received_ts"] = T0 + np.arange(10, 16) * SECOND_NS
    for formula, expected in (("last", 4), ("last['B']", 5)):
        rows = warptape.frame(trades, {"x": formula}, {"then": "forward_value(last, '1s')"})
        assert rows["then"][2] == expected


def test_a_vendors_bar_whose_end_is_no_longer_kept_reads_null_and_not_a_later_tick():
    quotes = [quote(second + 0.5, second, second + 2, slot=1) for second in range(200)]
    events = [*quotes, bar(9, 1, length_s=1), bar(189, 1, length_s=1)]
    rows = run({"other": "mid['BBB']"}, events, on="bar", bar="1s")
    np.testing.assert_array_equal(rows["other"], [np.nan, 190])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("on", ["event", "bar"])
def test_values_survive_a_checkpoint_and_a_change_of_features(device, on):
    features, events = feature_set(READ, on, "1s"), ended(random_market(5, 900))
    whole, first = new_engine(features), new_engine(features, device=device)
    for engine in (whole, first):
        collect(engine, events[:700])
    restored, changed = new_engine(features), new_engine(feature_set({"new": "bid['AAA']"} | READ, on, "1s"))
    restored.restore(first.snapshot())
    changed.take_over(first.snapshot())
    expected = collect(whole, events[700:])
    assert_same_rows(collect(restored, events[700:]), expected)
    taken = collect(changed, events[700:])
    assert_same_rows(*({name: rows[name] for name in whole.schemas[0].columns} for rows in (taken, expected)))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("series", "on"), [("last", "trade"), ("close", "bar")])
def test_an_index_of_500_symbols(device, series, on):
    random = np.random.default_rng(1)
    symbols = [f"S{number:03}" for number in range(500)]
    weights, prices = random.integers(-99, 99, 500) / 1000, random.integers(10, 500, (2, 500))
    formula = " ".join(f"{w:+} * {series}['{symbol}']" for w, symbol in zip(weights, symbols, strict=True))
    events = [trade(60 * minute, prices[minute, slot], slot=slot) for minute in (0, 1) for slot in range(500)]
    engine = new_engine(feature_set({"index": formula}, on), symbols, device=device, batch_max=256)
    np.testing.assert_allclose(collect(engine, ended(events))["index"][[499, 999]], prices @ weights)


def test_venues_are_told_apart_and_an_unknown_name_is_reported_after_a_minute(caplog):
    features = {
        "basis": "mid['BTC-USD@1'] - mid['BTC-USD@23']",
        "any": "mid['BTC-USD']",
        "typo": "mid['BTC']",
    }
    engine = new_engine(feature_set(features), symbols=())
    rows = []
    for second, venue in enumerate([1, 23, 2, 1]):
        slot = engine.instruments.slot("BTC-USD", str(venue))
        assert not caplog.messages
        rows.append(collect(engine, [quote(20 * second, second, 2 * venue + second, slot=slot)]))
    np.testing.assert_array_equal([row["basis"][0] for row in rows], [np.nan, -23, -23, -20])
    assert [row["any"][0] for row in rows] == [1, 24, 4, 4]
    assert caplog.messages == ["['BTC'] is null for now: no symbol of that name has been seen yet"]


def test_several_feeds_are_refused():
    engine = MultiFeedEngine(feature_set({"x": "mid['AAA']"}), Instruments(8), Rejects())
    with pytest.raises(WarptapeError, match=r"write sample\(x, close\)\['AAA'\]"):
        engine.use_feed("other")


def test_groups_come_from_the_configuration():
    bars = pd.DataFrame({"symbol": [*"ABCD"], "timestamp": T0, "volume": 1})
    bars[["open", "high", "low", "close"]] = np.array([[1.0], [3], [8], [9]]).repeat(4, axis=1)
    features = {"mean": "cross_mean(close, by=group('sector'))"}
    groups = {"sector": {"tech": ["A", "B"], "oil": "C"}}
    means = warptape.frame(bars, features, on="bar", groups=groups)["mean"]
    np.testing.assert_array_equal(means, [2, 2, 8, np.nan])
    with pytest.raises(WarptapeError, match="B is in both tech and oil"):
        warptape.frame(bars, features, groups={"sector": {"tech": ["A", "B"], "oil": ["B"]}})


@pytest.mark.parametrize("device", ["cpu", GPU])
def test_real_trades_read_the_index_as_merge_asof_does(real_data, device):
    paths = [real_data / f"lean/tick/{symbol}/20131007_trade.zip" for symbol in ("aig", "ibm", "spy")]
    features = {"trend": "ema(last, 20)", "of_index": "trend['SPY']"}
    rows = warptape.frame(paths, features, device=device).rename_axis("order").reset_index()
    expected = pd.merge_asof(rows[["order"]], rows[rows["symbol"] == "SPY"], on="order")["trend"]
    assert expected.notna().mean() > 0.99
    np.testing.assert_array_equal(rows["of_index"], expected)

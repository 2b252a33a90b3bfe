"""Histories from before 1970, against pandas, and against the same history 28 years later.

The calendar repeats after 28 years, as long as no year such as 1900 lies between.
"""

import json

import numpy as np
import pandas as pd
import pytest

import warptape
from support.command import warptape as command
from support.events import DEVICES, assert_same_rows, collect, ended, feature_set, new_engine
from support.files import read

LATER = pd.Timedelta(days=28 * 365 + 7)
FEATURES = {
    "mean": "sma(close, 5)",
    "sum": "rolling_sum(volume, '10d')",
    "hopping": "rolling_sum(volume, '21d', step='7d')",
    "most": "rolling_max(close, '10d')",
    "middle": "rolling_median(close, '10d')",
    "spread_of": "rolling_std(close, '10d')",
    "earlier": "lag(close, '7d')",
    "smooth_of": "ema(close, '5d')",
    "day": "weekday()",
    "of_year": "month()",
    "monthly": "accumulate(volume, month())",
    "place": "rank(close)",
    "other": "close['B']",
}


def history(first="1968-11-04", last="1971-02-01", symbols="AB"):
    index = pd.MultiIndex.from_product([pd.bdate_range(first, last), [*symbols]], names=["date", "symbol"])
    random = np.random.default_rng(0)
    close = 100 + random.normal(0, 0.2, len(index)).cumsum()
    columns = {"open": close - 0.1, "high": close + 1, "low": close - 1, "close": close}
    return pd.DataFrame(columns | {"volume": random.integers(1, 99, len(index))}, index).reset_index()


def moved(table):
    return table.assign(date=table.date + LATER)


@pytest.mark.parametrize("device", DEVICES)
def test_features_of_a_long_history_equal_pandas(device):
    bars = history("1895-06-03", "1975-01-01", "A")[::3]
    features = {name: FEATURES[name] for name in ("sum", "most", "day", "of_year")}
    features |= {"date": "session()", "wall": "local_time()", "us": "microseconds()"}
    engine = new_engine(feature_set(features, on="bar", bar="1d"), "A", device=device)
    rows = collect(engine, ended(read(bars, bar_ns=86_400 * 10**9).events))
    by_date = bars.set_index("date")
    days = by_date.index.to_numpy("M8[D]").astype(int)
    expected = {
        "sum": by_date.volume.rolling("10D").sum(),
        "most": by_date.close.rolling("10D").max(),
        "day": by_date.index.weekday,
        "of_year": by_date.index.month,
        "date": days,
        "wall": days * 86_400,
        "us": (days + 1) * 86_400 * 10**6,
        "flags": 0,
    }
    for name, values in expected.items():
        np.testing.assert_array_equal(rows[name], values, name)


@pytest.mark.parametrize("zone", [None, "Asia/Tokyo", "America/Phoenix"])
@pytest.mark.parametrize("bar", ["1d", "1w", "1mo"])
def test_rows_equal_those_of_28_years_later(bar, zone):
    old, new = (
        warptape.frame(each, FEATURES, on="bar", bar=bar, timezone=zone, calendar="XTKS", device="cpu")
        for each in (history(), moved(history()))
    )
    assert len(old) > 50 and not old["flags"].any()
    pd.testing.assert_frame_equal(old.assign(ts=old.ts + LATER, bar_start=old.bar_start + LATER), new)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("on", ["trade", "bar"])
def test_ticks_pass_through_the_first_instant_of_1970_and_a_checkpoint(device, on):
    times = pd.date_range("1969-12-31 23:00", "1970-01-01 01:00", freq="20s", tz="UTC")
    trades = pd.DataFrame({"date": times, "price": np.arange(len(times)) % 7 + 1.0, "size": 1})
    trades = trades.assign(
        symbol=np.where(np.arange(len(times)) % 99 < 98, "A", "B"), id=np.arange(len(times))
    )
    features = {
        "v": "rolling_sum(size, '90s')",
        "c": "close",
        "e": "ema(price, '1m')",
        "w": "vwap()",
        "h": "hour()",
    }
    results = []
    for table, shift_ns in (trades, 0), (moved(trades), LATER.value):
        events, settings = ended(read(table).events), feature_set(features, on=on)
        first, second = (new_engine(settings, symbols, device=device) for symbols in ("A", "AB"))
        early = collect(first, events[:50])
        second.restore(first.snapshot())
        rows = collect(second, events[50:])
        rows = {name: np.append(early[name], rows[name]) for name in ("ts", "flags", *features)}
        results.append(rows | {"ts": rows["ts"] - shift_ns})
    assert_same_rows(*results)


def test_old_files_are_merged_sorted_cut_and_written(tmp_path):
    bars = history("1969-12-01", "1970-02-02")
    for symbol, own in bars.groupby("symbol"):
        own[:: 1 if symbol == "A" else -1].to_csv(tmp_path / f"{symbol}.csv", index=False)
    options = ["--on", "bar", "--bar", "1d", "-f", "c=close", "--start", "1969-12-30", "--end", "1970-01-03"]
    text = command("replay", tmp_path / "A.csv", tmp_path / "B.csv", *options, "--out", "-").stdout
    rows, expected = (
        pd.DataFrame(map(json.loads, text.splitlines())),
        bars.query("'1969-12-30' <= date < '1970-01-03'"),
    )
    assert rows.bar_start.tolist() == expected.date.dt.as_unit("ns").astype("int64").tolist()
    np.testing.assert_allclose(rows.c, expected.close)


def test_labels_and_sweeps_reach_back_too():
    bars = history()
    labels = {"steps": "forward_value(close, 2)", "sessions": "forward_value(close, '2d')"}
    rows = warptape.frame(bars, {"c": "close"}, labels, on="bar", bar="1d", device="cpu")
    expected = bars.groupby("symbol").close.shift(-2)
    np.testing.assert_array_equal(rows[[*labels]], np.column_stack([expected, expected]))
    assert (rows.known_ts == rows.ts).all()
    assert rows.label_end_ts[:-4].dt.floor("D").tolist() == rows.ts[4:].tolist()
    strategy = {
        "position": "(close > rolling_max(lag(close, 1), '9d')) - (close < sma(close, n))",
        "grid": {"n": [3, 9]},
    }
    old, new = (
        warptape.sweep(each, strategy=strategy, bar="1d", device="cpu") for each in (bars, moved(bars))
    )
    assert old.equals(new) and np.all(old["trades"].to_numpy() > 10)

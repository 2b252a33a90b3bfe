"""Sessions, the opening range and longer bars, against pandas."""

from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
import talib
from numpy.testing import assert_allclose, assert_array_equal

import warptape
from support import lean
from support.events import (
    DEVICES,
    assert_same_rows,
    bar,
    collect,
    ended,
    feature_set,
    new_engine,
    quote,
    random_market,
    run,
)
from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.spec import DAY_NS
from warptape.kernels.records import ROUND_THE_CLOCK

JOIN = {"open": "first", "high": "max", "low": "min", "close": "last", "volume": "sum"}


def fields_of(rows, name):
    return rows[[f"{name}_{field}" for field in JOIN]]


def before_each(longer, keys):
    """For each key, the last of those longer bars that has an earlier one."""
    return longer.reset_index(drop=True).reindex(longer.index.searchsorted(keys) - 1)


@pytest.fixture(scope="module")
def minutes(real_data):
    import exchange_calendars

    bars = pd.read_parquet(real_data / "bars/SPY_1m.parquet").drop(columns="bar_index").assign(symbol="SPY")
    times = pd.to_datetime(bars["timestamp"], utc=True).dt.tz_convert(lean.ZONE)
    dates = times.dt.tz_localize(None).dt.normalize()
    hours = (
        exchange_calendars.get_calendar("XNYS", start="2024-01-01")
        .schedule.reindex(dates)
        .set_axis(bars.index)
    )
    is_regular = (times >= hours["open"]) & (times < hours["close"])
    return bars.assign(timestamp=times), dates, is_regular, times - hours["open"]


def test_daily_context_from_real_minutes(minutes):
    bars, dates, is_regular, since_open = minutes
    features = {
        "past": "daily()",
        "whole": "daily(extended=1)",
        "week": "resample('1w')",
        "now": "today()",
        "first": "opening_range('30m')",
        "usual": "sma(daily().volume, 20)",
        "range": "day = daily(); atr(day.high, day.low, day.close, 14)",
    }
    rows = warptape.replay(bars, features, on="bar").to_pandas()
    days = bars[is_regular].groupby(dates).agg(JOIN)
    assert len(days) > 250 and not is_regular.all()
    assert_array_equal(fields_of(rows, "past"), before_each(days, dates))
    assert_array_equal(fields_of(rows, "whole"), before_each(bars.groupby(dates).agg(JOIN), dates))
    mondays = dates - pd.to_timedelta(dates.dt.day_of_week, "D")
    assert_array_equal(fields_of(rows, "week"), before_each(bars.groupby(mondays).agg(JOIN), mondays))
    assert_allclose(rows["usual"], before_each(days["volume"].rolling(20).mean(), dates), 1e-12)
    assert_allclose(
        rows["range"], before_each(talib.ATR(days["high"], days["low"], days["close"]), dates), 1e-9
    )
    assert_array_equal(
        rows["now_high"], bars["high"].where(is_regular).groupby(dates).cummax().groupby(dates).ffill()
    )
    opening = (
        bars[is_regular & (since_open < "30min")].groupby(dates).agg(JOIN).reindex(dates).set_axis(bars.index)
    )
    assert_array_equal(fields_of(rows, "first"), opening.where(since_open >= "29min"))


@pytest.mark.parametrize(("origin", "offset"), [("epoch", "0min"), ("open", "30min")])
def test_minutes_read_an_indicator_of_hours(minutes, origin, offset):
    bars = minutes[0]
    rows = warptape.replay(
        bars, {"x": "rsi(resample('1h').close, 14)"}, on="bar", bar_origin=origin
    ).to_pandas()
    hours = (bars["timestamp"].dt.tz_convert("UTC") - pd.Timedelta(offset)).dt.floor("1h")
    assert_allclose(rows["x"], before_each(talib.RSI(bars.groupby(hours)["close"].last(), 14), hours), 1e-9)


@pytest.mark.parametrize("length", ["5min", "20min", "1h"])
def test_a_vendors_bars_count_at_their_own_length_whatever_bar_is(minutes, length):
    bars = minutes[0].set_index("timestamp").resample(length).agg(JOIN).dropna().reset_index()
    features = {"past": "daily(1)", "first": "opening_range('1h')", "two": "resample('2h')"}
    told = warptape.frame(bars, features, symbol="SPY", on="bar", bar=length)
    untold = warptape.frame(bars, features | {"now": "today()"}, symbol="SPY", on="bar")
    pd.testing.assert_frame_equal(untold[told.columns], told)
    opens = minutes[0][minutes[2]].groupby(minutes[1])["open"].first()
    assert untold["now_open"].isin(opens).mean() > 0.9
    assert told["first_high"].notna().any() == (length == "5min")  # the others lie across 09:30 and 10:30


def test_bars_that_are_too_long_give_null(minutes):
    bars = minutes[0].set_index("timestamp").resample("1h", offset="30min").agg(JOIN).dropna().reset_index()
    features = {"half": "opening_range('30m').high", "short": "resample('30m').high"}
    features |= {"first": "opening_range('1h').high", "high": "high"}
    rows = warptape.frame(bars, features, symbol="SPY", on="bar", timezone=lean.ZONE)
    assert rows[["half", "short"]].isna().all(axis=None)
    first = rows.set_index("bar_start").at_time("09:30")
    assert len(first) > 250 and first["first"].equals(first["high"])


@pytest.mark.parametrize("day", ["2024-03-10", "2024-11-03"])
def test_no_bar_seems_too_long_as_the_clocks_change(day):
    times = pd.date_range(day, periods=900, freq="1min", tz="UTC")
    bars = pd.DataFrame({"timestamp": times} | dict.fromkeys(JOIN, 1.0))
    rows = warptape.frame(bars, {"x": "resample('5m').volume", "n": "counted(x)"}, symbol="AAA", on="bar")
    assert (rows["x"][5:] == 5).all() and rows["n"].iloc[-1] == 179


@pytest.mark.parametrize(
    ("position", "lengths"),
    [
        ("close > opening_range({}).high", ["5m", "30m"]),
        ("close > sma(resample({}).close, 3)", ["5m", "1h"]),
        ("close > resample({}).low", ["1d", "1w"]),
    ],
)
def test_their_lengths_can_be_swept(minutes, position, lengths):
    bars = minutes[0][:8000]
    strategy = {"position": position.format("n"), "grid": {"n": lengths}}
    gains = warptape.sweep(bars, strategy, device="cpu")["pnl"].to_pylist()
    grid = warptape.frame(bars, {"x": position.format(lengths)}, on="bar")
    for length, gain in zip(lengths, gains, strict=True):
        signal = warptape.frame(bars, {"x": position.format(repr(length))}, on="bar")["x"]
        assert_array_equal(grid[f"x_{length}"], signal)
        held = signal.fillna(0).shift(fill_value=0)
        paid = (held.diff() * bars["open"]).sum()
        assert gain == pytest.approx(held.iloc[-1] * bars["close"].iloc[-1] - paid) and gain


def test_a_vendors_daily_bars_are_sessions(minutes):
    days = minutes[0].groupby(minutes[1].rename("date")).agg(JOIN)
    rows = warptape.replay(days.reset_index(), {"past": "daily()"}, symbol="SPY", on="bar").to_pandas()
    assert_array_equal(fields_of(rows, "past"), days.shift())


@pytest.mark.parametrize(
    "rows", [{"on": "trade"}, {"on": "quote"}, {"on": "bar"}, {"on": "bar", "bar": "50 trades"}]
)
def test_daily_context_from_real_ticks(real_data, rows):
    trades, quotes = lean.trades(real_data, "IBM"), lean.quotes(real_data, "IBM")
    features = {"past": "daily()", "first": "opening_range('5m')"}
    found = warptape.replay([trades, quotes], features, **rows).to_pandas()
    ends = pd.to_datetime(found["ts"], utc=True).dt.tz_convert(lean.ZONE)
    ticks = trades.set_index("timestamp").rename(columns={"size": "volume"})

    def joined(day, until):
        own = ticks.loc[day].between_time("09:30", until, inclusive="left")
        return [
            *own["price"].iloc[[0, own["price"].argmax(), own["price"].argmin(), -1]],
            own["volume"].sum(),
        ]

    is_second_day = ends > pd.Timestamp("2013-10-08", tz=lean.ZONE)
    assert fields_of(found, "past")[~is_second_day].isna().all(axis=None)
    assert (fields_of(found, "past")[is_second_day] == joined("2013-10-07", "16:00")).all(axis=None)
    is_over = ends >= pd.Timestamp("2013-10-08 09:35", tz=lean.ZONE)
    assert fields_of(found, "first")[is_second_day & ~is_over].isna().all(axis=None)
    assert is_over.any() and (fields_of(found, "first")[is_over] == joined("2013-10-08", "09:35")).all(
        axis=None
    )


def test_ranks_other_symbols_and_labels_take_them_at_each_close(real_data):
    trades = [lean.trades(real_data, symbol) for symbol in ("IBM", "AIG")]
    features = {"gap": "today().open / daily().close", "move": "close / daily().close"}
    features |= {"place": "rank(gap)", "other": "move['IBM']"}
    labels = {"y": "forward_diff(move, 3)"}
    rows = (
        warptape.dataset(trades, features, labels, on="bar", bar="5m")
        .read_all()
        .to_pandas()
        .dropna(subset="move")
    )
    assert rows["place"].count() > 150
    assert_array_equal(rows["place"], rows.groupby("ts")["gap"].rank())
    by_symbol, last_ts = rows.groupby("symbol"), max(each["timestamp"].max() for each in trades).value
    is_known = by_symbol["ts"].shift(-3) <= last_ts  # the input ends within its last bar
    assert_allclose(rows["y"], -by_symbol["move"].diff(-3).where(is_known), atol=1e-15)
    named = rows.loc[rows["symbol"] == "IBM", ["ts", "move"]]
    assert_array_equal(rows["other"], pd.merge_asof(rows[["ts"]], named, on="ts")["move"])


def test_a_quote_does_not_end_a_day_whose_last_bar_is_yet_to_come():
    crypto, midnight_s = {"flags": ROUND_THE_CLOCK}, 10 * 3600
    events = [
        bar(midnight_s - 120, 1, **crypto),
        quote(midnight_s, 1, 2, **crypto),
        bar(midnight_s - 60, 2, **crypto),
    ]
    events += [bar(midnight_s, 3, **crypto), quote(midnight_s + 61, 1, 2, **crypto)]
    assert_array_equal(run({"x": "daily().close"}, events, on="quote")["x"], [np.nan, 2])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("on", ["event", "bar"])
def test_they_depend_on_no_batch_size_restart_device_or_later_event(on, device):
    events = random_market(2, 1500)
    events["ts"] += np.arange(len(events)) // 300 * DAY_NS
    formulas = {"past": "daily()", "now": "today(1)", "first": "opening_range(['1810s', '1812s'])"}
    formulas |= {"mean": "sma(daily().close, [2, 3])", "longer": "ema(resample('5s').high, 3) - mid"}
    features = feature_set(formulas, on=on, bar="1s")
    whole = collect(new_engine(features), ended(events))
    assert all(np.isfinite(column).any() for column in whole.values())
    first, second = new_engine(features, device=device, batch_max=97), new_engine(features, batch_max=1)
    before = collect(first, events[:700])
    second.restore(first.snapshot())
    after = collect(second, ended(events[700:]))
    assert_same_rows({name: np.append(before[name], after[name]) for name in whole}, whole)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("resample('90s')", "cannot be joined from bars of 60s"),
        ("resample('36h')", "whole number of days"),
        ("resample(5)", "takes a duration"),
        ("resample(['5m', '1d'])", "all be shorter than a day"),
        ("daily(close)", "extended is 0 or 1"),
        ("daily(2)", "extended is 0 or 1"),
        ("opening_range('1d')", "shorter than a day"),
    ],
)
def test_mistakes_are_refused(formula, message):
    with pytest.raises(WarptapeError, match=message):
        new_engine(feature_set({"x": formula}))


@pytest.mark.parametrize(
    ("bar", "settings", "fits"),
    [
        ("30m", {}, True),
        ("1h", {}, False),
        ("1h", {"bar_origin": "open"}, False),
        ("65m", {"bar_origin": "open"}, True),
        ("1h", {"calendar": "CMES"}, True),
        ("30m", {"calendar": "XBOM"}, False),
    ],
)
def test_regular_hours_are_refused_on_bars_that_lie_across_their_edges(bar, settings, fits):
    new_engine(feature_set({"x": "today(extended=1)"}, bar=bar, **settings))
    with nullcontext() if fits else pytest.raises(WarptapeError, match="lie across the open or close"):
        new_engine(feature_set({"x": "daily()"}, bar=bar, **settings))

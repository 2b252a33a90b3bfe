"""Days, weeks and months, zones, and what a run says of its input, as a user meets them."""

import json
import logging
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import warptape
from support import command
from warptape import WarptapeError

NEW_YORK = "America/New_York"
BAR = {name[0]: name for name in ("open", "high", "low", "close", "volume")}
JOINED = {"o": "first", "h": "max", "l": "min", "c": "last", "v": "sum"}
CASES = sorted(Path(__file__).with_name("time_cases").iterdir())


@pytest.mark.parametrize("folder", CASES, ids=lambda folder: folder.name)
def test_a_small_case_has_its_right_values(folder):
    case = json.loads((folder / "case.json").read_text())
    lines = command.warptape("replay", *case["args"], "--out", "-", cwd=folder).stdout.splitlines()
    rows = pd.DataFrame(map(json.loads, lines))
    assert rows[[*case["expect"]]].to_dict("list") == case["expect"], case["why"]


def trades_at(times, symbol="A"):
    draw = np.random.default_rng(0)
    return pd.DataFrame(
        {"symbol": symbol, "time": times, "price": draw.uniform(9, 11, len(times)), "size": 1.0}
    )


def bars_at(times, symbol="A"):
    table = trades_at(times, symbol)
    prices = dict.fromkeys(("open", "high", "low", "close"), table["price"])
    return table[["symbol", "time"]].assign(**prices, volume=1.0)


def assert_joined(rows, prices, periods):
    expected = (
        pd.DataFrame(dict.fromkeys("ohlc", prices) | {"v": 1.0}).groupby(np.asarray(periods)).agg(JOINED)
    )
    np.testing.assert_array_equal(rows.select([*BAR]).to_pandas(), expected)


def times_of(rows, column, zone):
    return pd.to_datetime(rows[column].to_numpy(), utc=True).tz_convert(zone).tz_localize(None)


@pytest.mark.parametrize(
    ("bar", "period"), [("1d", "D"), ("1w", "W"), ("7d", "W"), ("1mo", "M"), ("3mo", "Q")]
)
@pytest.mark.parametrize(
    ("calendar", "symbol", "zone", "start_hours"),
    [
        ("XNYS", "A", NEW_YORK, 4),
        ("CMES", "A", "America/Chicago", -7),
        ("XTKS", "A", "Asia/Tokyo", 4),
        ("XNYS", "BTC-USD", "UTC", 0),
    ],
)
def test_days_weeks_and_months_are_made_of_sessions(bar, period, calendar, symbol, zone, start_hours):
    trades = trades_at(pd.date_range("2025-12-20", "2026-12-01", freq="97min", tz=zone), symbol)
    rows = warptape.replay(
        trades, BAR | {"day": "session()", "then": "last"}, on="bar", bar=bar, calendar=calendar
    )
    start = pd.Timedelta(hours=start_hours)
    periods = (trades["time"].dt.tz_localize(None) - start).dt.to_period(period)
    assert_joined(rows, trades["price"], periods)
    firsts = periods.drop_duplicates().dt.start_time.to_numpy()
    assert (times_of(rows, "bar_start", zone) == firsts + start).all() and rows["then"] == rows["c"]
    assert (
        rows["ts"][:-1] == rows["bar_start"][1:] and (rows["day"].to_numpy().astype("M8[D]") == firsts).all()
    )


def test_a_friday_evening_makes_no_saturday_bar():
    trades = trades_at(
        pd.DatetimeIndex(["2026-01-09 10:00", "2026-01-09 19:30", "2026-01-12 04:00"], tz=NEW_YORK)
    )
    assert warptape.replay(trades, {"day": "weekday()"}, on="bar", bar="1d")["day"].to_pylist() == [4, 0]


@pytest.mark.parametrize("bar", ["1h", "4h", "7m"])
def test_hours_can_be_counted_from_the_open(bar):
    trades = trades_at(pd.date_range("2026-03-09", "2026-03-14", freq="3min", tz=NEW_YORK))
    rows = warptape.replay(trades, BAR | {"then": "last"}, on="bar", bar=bar, bar_origin="open")
    local, length = trades["time"].dt.tz_localize(None), pd.Timedelta(bar.replace("m", "min"))
    days = (local - pd.Timedelta("4h")).dt.normalize()
    opens = days + pd.Timedelta("9.5h")
    starts = np.maximum(opens + (local - opens) // length * length, days + pd.Timedelta("4h"))
    assert_joined(rows, trades["price"], starts)
    assert (times_of(rows, "bar_start", NEW_YORK) == starts.unique()).all() and rows["then"] == rows["c"]


@pytest.mark.parametrize(
    "zone", [None, NEW_YORK, "Asia/Tokyo", "Europe/London", "Pacific/Auckland", "America/Los_Angeles"]
)
@pytest.mark.parametrize("calendar", ["XNYS", "CMES", "XTKS"])
def test_a_vendors_daily_bar_belongs_to_its_date_in_any_zone(tmp_path, zone, calendar):
    days = pd.bdate_range("2025-01-01", "2026-04-30", tz=zone)
    (daily := bars_at(days)).to_csv(path := tmp_path / "A.csv", index=False)
    features = BAR | {"day": "weekday()", "place": "rank(close)"}
    for data in (path, daily):
        rows = warptape.replay(data, features, on="bar", bar="1d", calendar=calendar)
        assert rows["day"].to_pylist() == [*days.day_of_week] and rows["flags"].to_numpy().sum() == 0
        assert rows["bar_start"].to_pylist() == [*days.as_unit("ns").asi8]
    for bar, period in (("1w", "W"), ("1mo", "M")):
        rows = warptape.replay(path, features, on="bar", bar=bar, calendar=calendar)
        assert_joined(rows, daily["close"], days.tz_localize(None).to_period(period))


@pytest.mark.parametrize("zone", ["Asia/Tokyo", "Europe/Berlin", "Europe/London"])
def test_midnights_that_were_saved_in_utc_keep_their_dates(zone):
    for step, bar in (("B", "1d"), ("W-MON", "1w"), ("MS", "1mo")):
        starts = pd.date_range("2024-04-01", periods=13, freq=step, tz=zone)
        bars = bars_at(starts[:-1].tz_convert("UTC"))
        rows = warptape.replay(bars, {"day": "weekday()"}, on="bar", bar=bar)
        assert rows["day"].to_pylist() == [*starts[:-1].day_of_week]
        ends = starts[:-1] + pd.DateOffset(days=1) if bar == "1d" else starts[1:]
        assert abs(rows["ts"].to_numpy() - ends.as_unit("ns").asi8).max() <= 3600e9


def test_a_month_is_one_bar_whichever_day_is_its_stamp():
    month_ends = bars_at(["2026-01-30", "2026-02-27", "2026-03-31"])
    rows = warptape.replay(month_ends, BAR, on="bar", bar="1w")
    assert times_of(rows, "bar_start", "UTC").equals(pd.date_range("2026-01-01", periods=3, freq="MS"))
    twice = bars_at(["2026-01-01", "2026-02-01", "2026-03-01", "2026-04-01", "2026-04-13"])
    assert b'"revised_bar": 1' in b"".join(
        warptape.replay(twice, BAR, on="bar", bar="1mo").schema.metadata.values()
    )


@pytest.mark.parametrize("bar", ["1m", "1d", "1w"])
@pytest.mark.parametrize("zone", [NEW_YORK, "Asia/Tokyo"])
def test_bars_of_one_date_are_compared_whichever_midnights_they_have(bar, zone):
    days = pd.bdate_range("2026-03-02", periods=20)
    tables = [bars_at(days), bars_at(days.tz_localize(zone), "B").assign(low=1.0, close=2.0)]
    rows = warptape.dataset(
        tables,
        {"c": "close", "place": "rank(close)"},
        {"next": "forward_return(close, '1d')"},
        on="bar",
        bar=bar,
    ).read_pandas()
    own, other = (rows[rows["symbol"] == symbol] for symbol in "AB")
    assert set(own["place"]) == {2} and set(other["place"]) == {1} and not rows["flags"].any()
    assert [*own["ts"]] == [*other["ts"]]
    if bar != "1w":
        assert (
            own["ts"].to_numpy() >= (days + pd.Timedelta("1D")).tz_localize(zone).as_unit("ns").asi8
        ).all()
        np.testing.assert_allclose(own["next"], own["c"].pct_change().shift(-1))


def test_a_spread_pairs_daily_bars_by_their_dates(caplog):
    days = pd.bdate_range("2026-03-02", periods=20)
    strategy = {
        "position": "k * sign(close - close['B'] - 0.5)",
        "legs": {"A": 1, "B": -1},
        "grid": {"k": [1]},
    }

    def result(zone):
        other = bars_at(days[::-1], "B")[::-1].assign(time=days.tz_localize(zone))
        return warptape.sweep([bars_at(days), other], strategy, bar="1d", device="cpu").to_pylist()[0]

    assert result(NEW_YORK) == result(None) and result(None)["trades"] > 3 and not caplog.text
    assert result("Pacific/Auckland")["trades"] <= 3 and "A/B cannot trade at most opens" in caplog.text


def test_an_output_that_the_input_gives_no_row_is_named(caplog):
    assert not warptape.replay(bars_at(WITH_ZONE["time"]), {"c": "close"}, on="trade")
    assert "has no rows: with on = 'trade', a row needs trades" in caplog.text


def test_ticks_with_dates_alone_need_no_zone():
    days = pd.bdate_range("2026-10-26", periods=12)  # the clocks go back on the way
    trades, labels = trades_at(days), {"next": "forward_return(price, '1d')"}
    rows = warptape.dataset(trades, {"day": "weekday()"}, labels).read_pandas()
    assert [*rows["day"]] == [*days.day_of_week] and [*rows["ts"]] == [*days.as_unit("ns").asi8]
    np.testing.assert_allclose(rows["next"], trades["price"].pct_change().shift(-1))
    assert_joined(warptape.replay(trades, BAR, on="bar", bar="1w"), trades["price"], days.to_period("W"))
    assert warptape.replay(trades, {"day": "weekday()"}, on="bar")["day"].to_pylist() == [*days.day_of_week]


def test_a_session_that_a_symbol_lacks_gives_no_label_whatever_others_do():
    days = pd.bdate_range("2026-03-02", periods=5)
    for table, times in ((bars_at, days), (trades_at, days.tz_localize(NEW_YORK) + pd.Timedelta("10h"))):
        tables = [table(times), table(times[[0, 1, 3]], "B")]
        labels = {"next": "forward_return(close, '1d')", "later": "forward_return(close, '2d')"}
        rows = warptape.dataset(tables, {"c": "close"}, labels, on="bar", bar="1d").read_pandas()
        assert rows[rows["symbol"] == "B"][[*labels]].notna().to_numpy().tolist() == [[1, 0], [0, 1], [0, 0]]


@pytest.mark.parametrize(
    ("horizon", "options"), [("'3h'", {}), ("'1d'", {}), (1, {"bar": "1h", "bar_origin": "open"})]
)
def test_labels_and_bars_beyond_a_calendar_say_so(caplog, horizon, options):
    times = pd.DatetimeIndex(minutes_of(pd.bdate_range("2060-01-05", periods=3), count=200), tz="UTC")
    labels = {"next": f"forward_return(close, {horizon})"}
    warptape.dataset(bars_at(times), {"c": "close"}, labels, on="bar", **options).read_all()
    assert caplog.text.count("the input goes beyond that") == 1


def test_trades_of_other_exchanges_or_with_an_id_of_0_are_not_merged():
    trades = trades_at(WITH_ZONE["time"][[0, 0, 0]]).assign(price=10.0, id=7, exchange=["N", "P", "N"])
    assert len(warptape.replay(trades, {"x": "price"})) == 2
    assert len(warptape.replay(trades.assign(id=0), {"x": "price"})) == 3


@pytest.mark.parametrize("time", ["00:00", "09:30", "16:00"])
def test_a_daily_bar_in_epoch_seconds_belongs_to_the_session_of_its_stamp(time):
    days = pd.DatetimeIndex(
        [f"{day.date()} {time}" for day in pd.bdate_range("2026-02-20", "2026-04-03")], tz=NEW_YORK
    )
    daily = bars_at(days.as_unit("s").asi8)
    assert warptape.replay(daily, {"day": "weekday()"}, on="bar")["day"].to_pylist() == [*days.day_of_week]
    assert_joined(warptape.replay(daily, BAR, on="bar", bar="1mo"), daily["close"], days.month)


@pytest.mark.parametrize(
    ("starts", "ends"),
    [
        (["2026-02-01", "2026-03-01"], ["2026-03-01", "2026-04-01"]),
        (
            ["2026-01-02", "2026-02-02", "2026-03-02", "2026-05-01"],
            ["2026-02-01", "2026-03-01", "2026-04-01", "2026-06-01"],
        ),
        (["2026-01-30", "2026-02-27", "2026-03-31"], ["2026-02-01", "2026-03-01", "2026-04-01"]),
        (["2026-01-20", "2026-01-26"], ["2026-01-26", "2026-02-02"]),
        (["2026-01-08", "2026-01-12", "2026-01-26"], ["2026-01-15", "2026-01-19", "2026-02-02"]),
        (["2026-01-01", "2026-01-08", "2026-01-15"], ["2026-01-08", "2026-01-15", "2026-01-22"]),
    ],
)
def test_a_weekly_or_monthly_bar_is_unknown_until_it_is_over(starts, ends):
    rows = warptape.replay(bars_at(starts), BAR, on="bar")
    assert [*times_of(rows, "ts", "UTC")] == [*pd.to_datetime(ends)]


def test_session_values_are_null_in_a_new_session_until_it_sets_them():
    times = pd.DatetimeIndex(
        ["2026-03-09 15:00", "2026-03-10 03:59", "2026-03-10 04:00", "2026-03-10 09:30"], tz=NEW_YORK
    )
    trades, quotes = (
        trades_at(times[::3]),
        pd.DataFrame({"symbol": "A", "time": times[1:3], "bid": 1, "ask": 2}),
    )
    features = {"mean": "vwap()", "top": "running_max(last, session())", "ever": "running_max(last)"}
    rows = warptape.replay([trades, quotes], features).to_pandas()
    first, second = trades["price"]
    np.testing.assert_allclose(rows[["mean", "top"]].T, [[first, first, np.nan, second]] * 2)
    assert rows["ever"].notna().all()


def test_going_beyond_a_calendar_is_said_once(caplog):
    trades = trades_at(pd.date_range("2060-01-05", periods=3, freq="D", tz="UTC"))
    warptape.replay(trades, {"day": "weekday()"})
    assert not caplog.text
    warptape.replay(trades, {"is_open": "market_open()"}, max_batch=1)
    assert caplog.text.count("the calendar XNYS is known from 1990-01-01 to 2045-12-31") == 1


WITHOUT_ZONE = trades_at(pd.date_range("2026-03-10 09:30", periods=5, freq="min"))
WITH_ZONE = trades_at(pd.date_range("2026-03-10 09:30", periods=5, freq="min", tz=NEW_YORK), "B")


@pytest.mark.parametrize(
    ("data", "formula", "options"),
    [
        (WITHOUT_ZONE, "vwap()", {}),
        (WITHOUT_ZONE, "hour()", {}),
        (WITHOUT_ZONE, "close", {"bar": "1d"}),
        (WITHOUT_ZONE, "close", {"bar": "1h", "bar_origin": "open"}),
        (WITHOUT_ZONE.assign(conditions="12"), "last", {}),
        ([WITHOUT_ZONE, WITH_ZONE], "price", {}),
        ([WITH_ZONE, WITHOUT_ZONE], "price", {}),
    ],
)
def test_a_result_that_depends_on_a_missing_zone_asks_for_it(data, formula, options):
    with pytest.raises(WarptapeError, match=r"its times have no zone, and .*: give --timezone"):
        warptape.replay(data, {"x": formula}, **options)
    assert len(warptape.replay(data, {"x": formula}, timezone=NEW_YORK, **options)) >= 5


def test_other_results_and_dates_need_no_zone():
    assert len(warptape.replay(WITHOUT_ZONE, {"x": "sma(close, '1h')"}, bar="1h")) == 5
    daily = bars_at(["2026-03-06", "2026-03-09"])
    assert warptape.replay([daily, WITH_ZONE], {"x": "weekday()"}, bar="1d")["x"].to_pylist() == [
        4,
        0,
        *[1] * 5,
    ]
    with warptape.FeatureStream({"x": "price"}) as stream, pytest.raises(WarptapeError, match="--timezone"):
        stream.feed(WITH_ZONE)
        stream.feed(WITHOUT_ZONE)


def test_times_compare_exactly():
    trades = trades_at(pd.date_range("2026-03-10 09:29:59", periods=3, freq="s", tz=NEW_YORK))
    open_s = int(trades["time"][1].timestamp())
    features = {"after": "local_time() > session_open()", "at": f"microseconds() / 1e6 == {open_s}"}
    features["moved"] = "sample(microseconds(), price) > lag(sample(microseconds(), price))"
    rows = warptape.replay(trades, features).to_pydict()
    assert (rows["after"], rows["at"], rows["moved"]) == ([0, 0, 1], [0, 1, 0], [None, 1, 1])


def sharpe_scale(bars):
    """The bars in a year, as a sweep and a backtest both take it."""
    strategy = {"position": "k", "grid": {"k": [1]}}
    plain, annual = (
        warptape.sweep(bars, strategy | given, device="cpu")["sharpe"][0].as_py()
        for given in ({"bars_per_year": 1}, {})
    )
    assert warptape.backtest(bars, strategy).summary["sharpe"] == pytest.approx(annual)
    return (annual / plain) ** 2


def minutes_of(days, first="09:30", count=390):
    return [
        time for day in days for time in pd.date_range(f"{day.date()} {first}", periods=count, freq="min")
    ]


@pytest.mark.parametrize(
    ("times", "symbol", "expected"),
    [
        (minutes_of(pd.bdate_range("2026-03-10", periods=1)), "A", 252 * 390),
        (minutes_of(pd.bdate_range("2026-03-06", periods=2)), "A", 252 * 390),
        (minutes_of(pd.to_datetime(["2026-03-10", "2026-09-03"])), "A", 252 * 390),
        (minutes_of(pd.to_datetime(["2026-03-10", "2026-09-03"])), "BTC-USD", 365.25 * 1440),
        (minutes_of(pd.date_range("2026-03-01", periods=2, freq="7D"), "22:00", 7200), "EUR/USD", 252 * 1440),
        (pd.bdate_range("2026-03-02", periods=30, tz=NEW_YORK), "A", 252),
        (pd.date_range("2026-03-02", periods=30), "BTCUSDT", 365.25),
        (minutes_of(pd.bdate_range("2026-03-10", periods=1)), "BTC-USD", 365.25 * 1440),
        (pd.date_range("2026-03-02", periods=30, freq="7D"), "A", 365.25 / 7),
    ],
)
def test_sharpe_is_annualised_by_the_trading_days_that_the_bars_cover(times, symbol, expected):
    assert sharpe_scale(bars_at(times, symbol)) == pytest.approx(expected)


def test_no_leg_is_filled_at_an_open_that_came_before_the_signal():
    hours = pd.date_range("2026-03-10", periods=96, freq="h", tz="UTC")
    strategy = {"position": "k", "legs": {"A": 1, "B": -1}, "grid": {"k": [1]}}
    for other, trades in ((bars_at(hours, "B"), 1), (bars_at(hours[::24], "B"), 0)):
        assert warptape.sweep([bars_at(hours), other], strategy, bar="1h", device="cpu")[
            "trades"
        ].to_pylist() == [trades]


def test_what_the_input_can_never_move_and_what_a_command_ignores_are_named(caplog):
    bars = bars_at(WITH_ZONE["time"])
    features = {
        "mean": "vwap()",
        "gap": "close - mean",
        "either": "fill_null(mid, close)",
        "day": "weekday()",
    }
    with caplog.at_level(logging.WARNING):
        assert len(warptape.replay(bars, features)) == 5
        assert caplog.messages == ["the input has no trades, so it can never move: mean, gap"]
        caplog.clear()
        strategy = {"position": "k * fill_null(gap, 1)", "grid": {"k": [1]}, "backtest": {"lot": 5}}
        assert len(warptape.sweep(bars, strategy, features=features, on="trade", device="cpu")) == 1
    assert caplog.messages == [
        "sweep ignores `on`, `strategy.backtest`",
        "the input has no trades, so it can never move: mean, gap",
    ]

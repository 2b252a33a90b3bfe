"""Where labels start and end, against `merge_asof` and `shift`."""

import numpy as np
import pandas as pd
import pytest

import warptape
from support.events import GPU
from warptape import WarptapeError
from warptape.research import datasets, recorded_data

SECOND = 10**9
NEW_YORK = "America/New_York"


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch, request):
    if "real_inputs" not in request.fixturenames:
        monkeypatch.setattr(recorded_data, "BLOCK_EVENTS", 100)
        monkeypatch.setattr(datasets, "GROUP_BYTES", 1)


def ticks(times, symbol="A", zone=NEW_YORK):
    """The prices are 1, 2, 3 and so on."""
    stamps = pd.DatetimeIndex(times).tz_localize(zone) if zone else pd.DatetimeIndex(times)
    return pd.DataFrame({"symbol": symbol, "time": stamps, "price": np.arange(len(stamps)) + 1.0, "size": 1})


def bars(times, **options):
    table = ticks(times, **options)
    return table[["symbol", "time"]].assign(**dict.fromkeys(("open", "high", "low", "close"), table["price"]))


def labelled(data, formula, features=None, **options):
    return (
        warptape.dataset(data, features or {"x": "price"}, {"y": formula}, **options).read_all().to_pandas()
    )


def ends_of(data, formula, **options):
    """The price at which each row's label ends, if it starts at the row's own."""
    rows = labelled(data, formula, {"x": "close" if "close" in data else "price"}, **options)
    return [None if np.isnan(end) else round(end) for end in rows["x"] * (1 + rows["y"])]


def as_of(series, symbols, ts):
    wanted = pd.DataFrame({"symbol": symbols, "ts": ts}).sort_values("ts", kind="stable")
    return pd.merge_asof(wanted, series, on="ts", by="symbol").set_index(wanted.index).sort_index()["value"]


def reference(series, rows, start_ts, horizon_ns, last_ts):
    start, end = (as_of(series, rows["symbol"], start_ts + ahead_ns) for ahead_ns in (0, horizon_ns))
    return ((end - start) / start).where(start_ts + horizon_ns <= last_ts)


@pytest.fixture(scope="module")
def trades():
    draw = np.random.default_rng(5)
    ts = (
        pd.Timestamp("2026-03-10 10:00", tz=NEW_YORK).value + draw.integers(0, 8, 3000).cumsum() * SECOND // 2
    )
    symbols = draw.choice(["A", "B", "C"], len(ts), p=[0.7, 0.29, 0.01])
    return pd.DataFrame(
        {"symbol": symbols, "ts": ts, "price": 100 + draw.normal(0, 0.01, len(ts)).cumsum(), "size": 1}
    )


@pytest.mark.parametrize("other", ["price", "rank(close)", "close['B']"])
@pytest.mark.parametrize("options", [{"on": "trade"}, {"on": "bar"}, {"on": "trade", "conflate": "10s"}])
def test_labels_start_where_their_row_stands_whatever_its_features(trades, options, other):
    wanted = {"soon": "forward_return(price, '45s')", "late": "forward_return(price, '45s', delay='2s')"}
    wanted |= {"up": "forward_direction(close, '3m')"}
    rows = warptape.dataset(trades, {"x": other}, wanted, **options).read_all().to_pandas()
    start_ts = (rows["ts"] // (10 * SECOND) + 1) * 10 * SECOND if "conflate" in options else rows["ts"]
    prices, last_ts = trades.rename(columns={"price": "value"}), trades["ts"].max()
    closes = warptape.replay(trades, {"value": "close"}, on="bar").to_pandas()
    np.testing.assert_array_equal(rows["soon"], reference(prices, rows, start_ts, 45 * SECOND, last_ts))
    np.testing.assert_array_equal(
        rows["late"], reference(prices, rows, start_ts + 2 * SECOND, 45 * SECOND, last_ts)
    )
    np.testing.assert_array_equal(
        rows["up"], np.sign(reference(closes, rows, start_ts, 180 * SECOND, last_ts))
    )


@pytest.mark.parametrize(("series", "on"), [("price", "trade"), ("close", "bar")])
@pytest.mark.parametrize("delay", [0, 2])
def test_a_count_is_of_the_series_own_steps_also_where_they_share_a_time(trades, series, on, delay):
    rows = labelled(trades, f"forward_return({series}, 3, delay={delay})", {"x": series}, on=on)
    start, end = (rows.groupby("symbol")["x"].shift(-steps) for steps in (delay, delay + 3))
    is_whole = rows.groupby("symbol")["ts"].shift(-delay - 3) <= trades["ts"].max()
    np.testing.assert_array_equal(rows["y"], ((end - start) / start).where(is_whole))


def test_quotes_are_no_steps_of_a_trades_series():
    trades = ticks(["2026-03-10 10:00:00", "2026-03-10 10:00:02", "2026-03-10 10:00:04"])
    quotes = ticks(["2026-03-10 10:00:01", "2026-03-10 10:00:03"]).rename(
        columns={"price": "bid", "size": "ask"}
    )
    np.testing.assert_array_equal(
        labelled([trades, quotes], "forward_return(price, 1)")["y"], [1, 1, 0.5, 0.5, np.nan]
    )


def test_a_label_starts_later_only_where_its_row_has_seen_a_later_event():
    data = ticks([f"2026-03-10 10:00:0{second}" for second in (0, 2, 1, 3, 1, 4, 2)])
    data["symbol"], data["received_time"] = [*"AAAABAB"], data["time"].max() + pd.to_timedelta(range(7), "s")
    rows = labelled(data, "forward_return(price, '1s')")
    np.testing.assert_allclose(rows["y"], [3 / 1 - 1, 4 / 2 - 1, 4 / 2 - 1, 6 / 4 - 1, 7 / 5 - 1, np.nan, 0])


@pytest.mark.parametrize("zone", [None, NEW_YORK, "Asia/Tokyo", "Europe/London"])
def test_a_day_is_the_next_session_over_weekends_holidays_and_changes_of_the_clocks(zone):
    import exchange_calendars

    days = exchange_calendars.get_calendar("XNYS", start="2025-01-02", end="2026-03-09").sessions
    count = len(days)
    for sessions in (1, 5):
        ends = ends_of(bars(days, zone=zone), f"forward_return(close, '{sessions}d')", on="bar")
        assert ends == [*range(1 + sessions, count + 1), *[None] * sessions]


def test_days_count_from_any_row_and_a_session_that_the_input_lacks_gives_null():
    times = ["03-06 15:00", "03-09 14:59", "03-09 15:00", "03-09 15:01", "03-11 15:30", "03-12 15:30"]
    data = ticks([f"2026-{time}" for time in times])
    assert ends_of(data, "forward_return(price, '1d')") == [3, None, None, None, 6, None]
    rows = labelled(data, "forward_return(close, '1d')", {"x": "close"}, on="bar", bar="1d")
    assert rows["y"][0] == 4 / 1 - 1


@pytest.mark.parametrize(
    ("symbol", "days"),
    [
        ("BTC-USD", pd.date_range("2026-03-01", "2026-03-20")),
        ("BTCUSDT", pd.date_range("2026-03-01", "2026-03-20")),
        ("EUR/USD", pd.bdate_range("2026-06-29", "2026-07-10")),
        ("OLD", pd.bdate_range("1985-03-01", "1985-03-20")),
    ],
)
def test_any_day_on_which_the_series_trades_is_a_session(symbol, days):
    ends = ends_of(bars(days, symbol=symbol, zone=None), "forward_return(close, '1d')", on="bar")
    assert ends == [*range(2, len(days) + 1), None]


def test_a_week_is_of_the_calendar_and_a_delay_may_be_a_session():
    days = pd.bdate_range("2026-06-22", "2026-07-10").drop("2026-07-03")
    assert ends_of(bars(days, zone=None), "forward_return(close, '1w')", on="bar")[:6] == [
        6,
        7,
        8,
        9,
        None,
        10,
    ]
    rows = labelled(
        bars(days, zone=None), "forward_return(close, '1d', delay='1d')", {"x": "close"}, on="bar"
    )
    np.testing.assert_array_equal(rows["y"], 1 / rows["x"].shift(-1).where(rows["x"] < len(days) - 1))
    for horizon in ("1w", "7d"):
        weeks = ends_of(bars(days, zone=None), f"forward_return(close, '{horizon}')", on="bar", bar="1w")
        assert weeks[0] == 9


def test_a_horizon_that_ends_while_the_market_is_closed_is_null():
    cases = {
        "2026-11-24 15:58": 1,  # extended hours are open, with trades or without
        "2026-11-24 19:55": 3,
        "2026-11-24 19:56": None,
        "2026-11-25 03:50": 4,  # it trades in this hour
        "2026-11-25 03:58": 5,
        "2026-11-26 09:58": 6,  # and on this holiday
        "2026-11-27 16:58": None,  # an early close
        "2026-11-30 09:30": None,
    }
    assert ends_of(ticks([*cases]), "forward_return(price, '5m')") == [*cases.values()]
    assert ends_of(ticks([*cases], "BTC-USD"), "forward_return(price, '5m')")[2::4] == [3, 7]
    assert ends_of(ticks(["2026-11-27 12:00", "2026-11-30 12:00"]), "forward_return(price, '23h')") == [
        None,
        None,
    ]


def test_times_without_a_zone_are_refused_only_where_a_label_depends_on_it():
    data = ticks(pd.date_range("2026-03-10 15:00", periods=30, freq="min"), zone=None)
    assert ends_of(data, "forward_return(price, '5m')") == [*range(6, 31), *[None] * 5]
    two_days = ticks(["2026-03-10 15:59", "2026-03-11 09:30"], zone=None)
    for horizon in ("5m", "1d"):
        with pytest.raises(WarptapeError, match=r"the label y .*--timezone"):
            labelled(two_days, f"forward_return(price, '{horizon}')")


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize("options", [{"on": "bar", "bar": "10s"}, {"on": "event", "conflate": "1s"}])
def test_the_real_day_equals_merge_asof(real_inputs, device, options):
    day = real_inputs / "stocks.jsonl"
    wanted = {"quoted": "forward_return(mid, '1s')", "traded": "forward_return(last, '5m')"}
    rows = (
        warptape.dataset(day, {"place": "rank(close)"}, wanted, device=device, **options)
        .read_all()
        .to_pandas()
    )
    events = warptape.replay(day, {"quoted": "mid", "traded": "last"}, device="cpu").to_pandas()
    start_ts = (rows["ts"] // SECOND + 1) * SECOND if "conflate" in options else rows["ts"]
    for name, horizon_ns in (("quoted", SECOND), ("traded", 300 * SECOND)):
        series = events[["symbol", "ts"]].assign(value=events[name])
        expected = reference(series, rows, start_ts, horizon_ns, events["ts"].max())
        assert expected.notna().sum() > 4000
        np.testing.assert_array_equal(rows[name], expected)

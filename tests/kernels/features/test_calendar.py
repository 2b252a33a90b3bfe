"""Sessions, the time of day and seasonal means."""

from datetime import datetime
from math import nan
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pytest

from support.events import DEVICES, T0, run, trade, trades_of
from warptape.kernels.records import REGULAR_TRADE, ROUND_THE_CLOCK, SECOND_NS

HOURS = {"opened": "since_open() / 60", "left": "until_close() / 60", "is_open": "market_open()"}
CLOCK = {"seconds": "time_of_day()", "hour": "hour()", "day": "weekday()", "month": "month()"}


def at(text, zone="America/New_York"):
    return datetime.fromisoformat(text).replace(tzinfo=ZoneInfo(zone)).timestamp() - T0 // SECOND_NS


@pytest.mark.parametrize("device", DEVICES)
def test_regular_hours_follow_daylight_saving_early_closes_and_holidays(device):
    cases = {
        "2026-03-06 09:29:30": (-0.5, 390.5, 0),
        "2026-03-06 09:30:00": (0, 390, 1),
        "2026-03-07 12:00:00": (nan, nan, 0),  # a Saturday
        "2026-03-09 09:30:00": (0, 390, 1),  # the clocks have gone forward
        "2026-03-10 03:00:00": (1050, -660, 0),  # still Monday's session
        "2026-11-26 12:00:00": (nan, nan, 0),  # Thanksgiving
        "2026-11-27 12:59:00": (209, 1, 1),
        "2026-11-27 13:00:00": (210, 0, 0),
        "2060-01-05 12:00:00": (nan, nan, nan),
    }
    rows = run(HOURS, [trade(at(time), 1) for time in cases], device)
    np.testing.assert_array_equal(np.column_stack([rows[name] for name in HOURS]), list(cases.values()))


@pytest.mark.parametrize(
    ("calendar", "zone", "time", "expected"),
    [
        ("XLON", "Europe/London", "2026-03-30 08:10", [10, 500, 1]),
        ("CMES", "America/Chicago", "2026-03-08 17:30", [30, 1350, 1]),  # Monday's session opens on Sunday
    ],
)
def test_another_exchange_has_its_own_zone_and_hours(calendar, zone, time, expected):
    rows = run(HOURS, [trade(at(time, zone), 1)], calendar=calendar)
    assert [rows[name][0] for name in HOURS] == expected


@pytest.mark.parametrize("device", DEVICES)
def test_the_wall_clock_and_seasonal_means_equal_pandas(device):
    sizes = np.random.default_rng(0).uniform(1, 9, 3000)
    events = trades_of(sizes, sizes, step_ns=11_003 * SECOND_NS)
    means = {"a": "time_of_day_mean(size, '30m')", "b": "weekday_mean(size)", "c": "month_mean(size)"}
    rows = run(CLOCK | means | {"session_size": "accumulate(size, session())"}, events, device)

    local = pd.to_datetime(events["ts"], utc=True).tz_convert("America/New_York").tz_localize(None)
    seconds = local.hour * 3600 + local.minute * 60 + local.second
    expected = {"seconds": seconds, "hour": local.hour, "day": local.day_of_week, "month": local.month}
    expected["session_size"] = pd.Series(sizes).groupby((local - pd.Timedelta(hours=4)).date).cumsum()
    for name, slots in zip(means, (seconds // 1800, local.day_of_week, local.month), strict=True):
        expected[name] = pd.Series(sizes).groupby(slots).transform(lambda x: x.expanding().mean().shift())
    for name, values in expected.items():
        np.testing.assert_allclose(rows[name], values, rtol=1e-12, err_msg=name)


def test_a_crypto_session_is_the_utc_day_and_never_closes():
    times = ["2026-03-07 23:00", "2026-03-07 23:59:59", "2026-03-08 00:00"]
    flags = REGULAR_TRADE | ROUND_THE_CLOCK
    events = [trade(at(time, "UTC"), price, flags=flags) for price, time in enumerate(times, 1)]
    rows = run(HOURS | {"vwap": "vwap()"}, events)
    assert (rows["vwap"].tolist(), rows["is_open"].tolist(), rows["left"][0]) == ([1, 1.5, 3], [1, 1, 1], 60)


def test_a_bar_belongs_to_the_time_of_its_start():
    rows = run(HOURS, [trade(at("2026-03-10 15:59:30"), 1), trade(at("2026-03-10 16:00"), 1)], on="bar")
    assert rows["is_open"].tolist() == [1, 0]

"""Features across symbols, against pandas."""

import numpy as np
import pandas as pd
import pytest

from support.events import DEVICES, GROUPS, SYMBOLS, bar, collect, ended, feature_set, new_engine, run, trade
from warptape.kernels.records import LATE, SECOND_NS

FEATURES = {
    "gap": "close - close['BBB']",
    "curve": "{near: close['CCC'] - close['BBB'], far: close['DDD'] - close['CCC']}",
    "beta": "beta(returns(close), returns(close['BBB']), 8)",
    "place": "rank(diff(close, [1, 3]))",
    "share": "percent_rank(close)",
    "z": "cross_zscore(close)",
    "again": "rank(sma(z, 2))",
    "absent": "close['ZZZ']",
    "in_sector": "percent_rank(close, by=group('sector'))",
    "sector_mean": "cross_mean(close * [1, 2], group('sector'))",
    "dear_count": "cross_count(close, by=close > 10.145)",
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("source", "grace_s"), [(trade, 2), (bar, 2), (bar, 0)])
def test_all_bars_of_an_interval_close_before_symbols_are_compared(device, source, grace_s):
    random = np.random.default_rng(0)
    cents = pd.DataFrame(random.integers(1000, 1030, (60, 8)), columns=SYMBOLS).mask(
        random.random((60, 8)) < 0.2
    )
    closes = cents / 100
    present = [
        (minute, slot)
        for minute in range(60)
        for slot in random.permutation(8)
        if cents.iat[minute, slot] > 0
    ]
    events = [source(60 * minute, closes.iat[minute, slot], slot=slot) for minute, slot in present]
    rows = run(FEATURES, events, device, batch_max=5, on="bar", grace_ns=grace_s * SECOND_NS)

    def on_own_bars(function, table):
        return table.apply(lambda column: function(column.dropna())).reindex(table.index)

    def beta(own):
        market = carried["BBB"][own.index].pct_change()
        return own.pct_change().rolling(8).cov(market) / market.rolling(8).var()

    carried = closes.ffill()
    z = closes.sub(closes.mean(axis=1), axis=0).div(closes.std(axis=1, ddof=0), axis=0)
    sectors = closes.T.groupby({symbol: name for name, own in GROUPS["sector"].items() for symbol in own})
    is_dear = cents > 1014
    expected = {
        "in_sector": sectors.rank(pct=True).T,
        "sector_mean_2": 2 * sectors.transform("mean").T,
        "dear_count": is_dear.mul(is_dear.sum(axis=1), axis=0)
        + (~is_dear).mul((cents <= 1014).sum(axis=1), axis=0),
        "gap": closes.sub(carried["BBB"], axis=0),
        "curve_far": (0 * closes).add(carried["DDD"] - carried["CCC"], axis=0),
        "beta": on_own_bars(beta, closes),
        "place_3": on_own_bars(lambda own: own.diff(3), cents).rank(axis=1),  # in cents, ties are exact
        "share": closes.rank(axis=1, pct=True),
        "z": z,
        "again": on_own_bars(lambda own: own.rolling(2).mean(), z).round(12).rank(axis=1),
        "absent": closes * np.nan,
    }
    for name, table in expected.items():
        np.testing.assert_allclose(
            rows[name], [table.iat[place] for place in present], 1e-9, 1e-12, err_msg=name
        )
    assert not rows["flags"].any()


def test_a_flat_universe_has_no_z_score_and_a_late_bar_stands_alone():
    events = [*(bar(0, 0.1, slot=slot) for slot in range(3)), bar(60, 1), bar(0, 5, slot=3)]
    rows = run({"z": "cross_zscore(close)", "count": "cross_count(close)"}, events, on="bar")
    assert np.isnan(rows["z"]).all()
    assert (rows["count"].tolist(), rows["flags"].tolist()) == ([3, 3, 3, 1, 1], [0, 0, 0, LATE, 0])


def test_a_venue_can_be_named_and_an_unknown_name_is_reported(caplog):
    features = {"gap": "close - close['BTC-USD@2']", "typo": "close['BTC']"}
    engine = new_engine(feature_set(features, on="bar"), symbols=())
    events = [
        trade(0, 10 * venue, slot=engine.instruments.slot("BTC-USD", str(venue))) for venue in (1, 2, 3)
    ]
    assert collect(engine, ended(events))["gap"].tolist() == [-10, 0, 10]
    assert caplog.messages == ["['BTC'] is null for now: no symbol of that name has been seen yet"]

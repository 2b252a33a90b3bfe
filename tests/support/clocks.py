"""Outputs on each of the other clocks, for `random_market`."""

from warptape.kernels.features.spec import FeatureSet, OutputSpec
from warptape.kernels.records import SECOND_NS

CLOCKS = {
    "trades": {"bar_rule": "7 trades"},
    "dollars": {"bar_rule": "90000 dollars"},
    "imbalance": {"bar_rule": "when sum_reaches(side * size, fill_null(sma(volume, 3) / 9, 900))"},
    "busy": {"bar_rule": "when (rolling_sum(size, '2s') > 3000) & (depth(BID, 2) > 100)"},
    "empty": {"bar_ns": SECOND_NS // 2, "empty_bars": True},
    "rows": {"on": "event", "bar_rule": "5 trades", "when": "cusum(diff(mid), 0.015)"},
    "conflated": {"on": "trade", "when": "size > 400", "conflate_ns": SECOND_NS, "bar_ns": SECOND_NS},
}


def features_on(clock, features):
    return FeatureSet((OutputSpec(features, **{"on": "bar"} | CLOCKS[clock]),))

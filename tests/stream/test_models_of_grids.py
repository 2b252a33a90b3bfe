"""A model whose inputs are the columns of a grid reads them there, and computes none again."""

import numpy as np
import pytest

from support.events import DEVICES, assert_same_rows, collect, feature_set, new_engine, random_market
from support.models import lstm_model
from warptape.kernels.features import lowering
from warptape.kernels.features.program import nodes_of
from warptape.kernels.features.spec import ModelSpec

GRIDS = {
    "gap": "price - ema(price, range(2, 6))",
    "band": "[1, 2] * zscore(mid, [3, 4, 5])",
    "slow": "close - sma(close, [2, 3])",
    "flow": "rolling_sum(size, ['2s', '9s']) / 1000",
    "wide": "price - sma(price, range(2, 20))",
}
INPUTS = (
    *("gap_5", "gap_2", "size / 100", "gap_3", "gap_2", "band_2_3", "band_1_5", "band_2_4"),
    *("slow_3", "slow_2", "flow_9s", "flow_2s", "wide_4", "wide_7"),
)
MARKET = random_market(0, 900)


def features_on(on):
    model = ModelSpec("score", lstm_model(len(INPUTS)), INPUTS, 3, on="trade")
    return feature_set(GRIDS, on=on, bar="2s", models=(model,))


def computing_each_again(features, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(lowering, "GRID_SHARE_MIN", 1)
        return new_engine(features)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("on", ["trade", "event", "bar"])
def test_the_scores_are_those_of_inputs_computed_alone(device, on, monkeypatch):
    features = features_on(on)
    engine = new_engine(features, device=device, model_devices={"score": "cpu"})
    alone = computing_each_again(features, monkeypatch)
    rows = collect(engine, MARKET)
    assert_same_rows(rows, collect(alone, MARKET))
    assert np.isfinite(rows["score"]).mean() > 0.3
    assert len(nodes_of(engine.program.phases)) < len(nodes_of(alone.program.phases))


def test_the_state_of_inputs_computed_alone_is_taken_over(monkeypatch):
    features, (earlier, later) = features_on("trade"), np.array_split(MARKET, 2)
    engine, alone = new_engine(features), computing_each_again(features, monkeypatch)
    collect(alone, earlier)
    assert not engine.lacks(alone.snapshot())
    engine.take_over(alone.snapshot())
    rows, expected = collect(engine, later), collect(alone, later)
    assert_same_rows(rows | {"seq": expected["seq"]}, expected)

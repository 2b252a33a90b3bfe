"""One compiled call for a batch, against the engine's own `process`."""

from dataclasses import replace

import numba
import numpy as np
import pytest
from numpy.testing import assert_allclose

from support.clocks import CLOCKS, features_on
from support.emulator import EmulatedCuda
from support.events import (
    DEVICES,
    assert_same_rows,
    collect,
    feature_set,
    new_engine,
    random_market,
    trades_of,
)
from support.forests import lightgbm_text, random_trees
from support.models import gru_model, lstm_model, mlp_model, runtime_scores, runtime_session
from warptape.kernels.features.spec import ModelSpec
from warptape.kernels.native.addresses import address_of
from warptape.kernels.records import WINDOW_OVERFLOW
from warptape.stream.direct import compute

FEATURES = {
    "trend": "ema(last, 5) - sma(close, 3)",
    "flow": "rolling_sum(side * size, '5s')",
    "deep": "depth(BID, 3)",
    "place": "rank(close)",
    "move": "price - lag(price, 1)",
    "lots": "size / 100",
}
MODEL = ModelSpec("score", lstm_model(2, gain=3), ("move", "lots"), 5, on="trade")
RESIDENT = replace(MODEL, resident=True, symbols=("AAA", "CCC"))
MARKET = random_market(3, 3000)


@numba.njit
def compute_at(direct, events, count):
    return compute(direct, events, count)


def collect_directly(engine, events, between=None):
    """As the service does it, in reads of random sizes. Also gives each read's outcome."""
    random, batches, outcomes = np.random.default_rng(0), [], []
    while len(events):
        read, events = np.split(events, [random.choice([1, 2, 7, 90], p=[0.4, 0.3, 0.28, 0.02])])
        engine.begin_direct()
        if is_done := compute_at(engine.direct.address, address_of(read), len(read)):
            made = [engine.direct_batch()]
        outcomes.append("done" if is_done else "begun" if engine.direct.is_unfinished else "planned")
        engine.end_direct(is_planned=not is_done)
        for batch in made if is_done else engine.process(read):
            batches.append((batch.rows[0].header.copy(), batch.rows[0].values.copy()))
        if between:
            between(len(outcomes))
    header, values = map(np.concatenate, zip(*batches, strict=True))
    columns = dict(zip(engine.schemas[0].columns, values.T, strict=True))
    return {name: header[name] for name in header.dtype.names} | columns, outcomes


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("conflate", ["0s", "1s"])
def test_rows_are_those_of_the_engine(device, conflate):
    features = feature_set(FEATURES, bar="10s", conflate=conflate)
    rows, outcomes = collect_directly(new_engine(features, device=device), MARKET)
    assert_same_rows(rows, collect(new_engine(features, device=device), MARKET))
    assert 0 < outcomes.count("planned") < 0.2 * len(outcomes) and "done" in outcomes


def test_other_symbols_ticks_are_read_within_the_call():
    features = feature_set(FEATURES | {"basis": "ema(mid - flow['BBB'], 3)['CCC']"}, bar="10s")
    rows, outcomes = collect_directly(new_engine(features), MARKET)
    assert_same_rows(rows, collect(new_engine(features), MARKET))
    assert outcomes.count("done") > 0.8 * len(outcomes) and np.isfinite(rows["basis"]).mean() > 0.5


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("clock", CLOCKS)
def test_other_clocks_give_the_rows_of_the_engine(device, clock):
    features = features_on(clock, {name: FEATURES[name] for name in ("trend", "flow", "deep")})
    rows, outcomes = collect_directly(new_engine(features, device=device), MARKET[:1500])
    assert_same_rows(rows, collect(new_engine(features), MARKET[:1500]))
    assert outcomes.count("done") > 0.8 * len(outcomes)


@pytest.mark.parametrize("device", DEVICES[1:])
@pytest.mark.parametrize("memory", ["pinned", "plain"])
def test_rows_too_wide_to_be_written_across_the_link_are_copied(device, memory):
    features = feature_set({f"f{n}": f"last + {n}" for n in range(200)}, on="trade")
    rows, outcomes = collect_directly(new_engine(features, device=device, memory=memory), MARKET)
    assert_same_rows(rows, collect(new_engine(features), MARKET))
    assert "done" in outcomes


def test_a_batch_that_a_slow_gpu_has_begun_is_finished_by_the_engine(monkeypatch):
    monkeypatch.setattr(EmulatedCuda, "is_slow", True)
    features = feature_set(FEATURES, bar="10s")
    rows, outcomes = collect_directly(new_engine(features, device="emulated"), MARKET[:600])
    assert_same_rows(rows, collect(new_engine(features), MARKET[:600]), 1e-9)
    assert outcomes.count("begun") > 0.7 * len(outcomes)


def test_a_window_that_overflows_is_flagged():
    features = feature_set({"sum": "rolling_sum(size, '1h')"}, window_bytes_max=1024)
    events = trades_of(np.ones(900))
    rows, _ = collect_directly(new_engine(features), events)
    assert_same_rows(rows, collect(new_engine(features), events))
    assert rows["flags"][-1] & WINDOW_OVERFLOW


def expected_scores(rows, onnx, spec):
    inputs = np.column_stack([rows[name] for name in spec.inputs])
    scores = runtime_scores(onnx, rows["instrument"], inputs, None if spec.mode == "carried" else spec.window)
    return np.where(np.isin(rows["instrument"], (0, 2)) | (spec.symbols is None), scores[:, 0], np.nan)


@pytest.mark.parametrize(
    ("spec", "device"),
    [
        (MODEL, "cpu"),
        (replace(MODEL, mode="sliding", symbols=RESIDENT.symbols), "cpu"),
        (replace(MODEL, mode="carried"), "cpu"),
        (replace(MODEL, onnx=gru_model(2), mode="sliding"), "cpu"),
        pytest.param(RESIDENT, "gpu", marks=pytest.mark.gpu),
        pytest.param(replace(RESIDENT, mode="carried"), "gpu", marks=pytest.mark.gpu),
    ],
)
def test_scores_are_onnx_runtimes_across_snapshots(spec, device):
    features = feature_set(FEATURES | {"smooth": "ema(score, 3)"}, on="trade", models=(spec,))
    engine, twin = (new_engine(features, model_devices={"score": device}) for _ in range(2))
    rows, outcomes = collect_directly(engine, MARKET, lambda read: read % 50 or engine.snapshot())
    assert_same_rows(rows, collect(twin, MARKET))
    assert_allclose(rows["score"], expected_scores(rows, spec.onnx, spec), atol=1e-5, rtol=0)
    assert outcomes.count("planned") < 0.3 * len(outcomes) and "done" in outcomes
    assert np.isfinite(rows["smooth"]).sum() > 500
    engine.close()
    twin.close()


@pytest.mark.parametrize(("walks_max", "outcome"), [(100_000, "done"), (0, "begun")])
def test_trees_score_within_the_call_unless_that_would_be_slow(monkeypatch, walks_max, outcome):
    monkeypatch.setattr("warptape.kernels.models.trees.cpu._PROMPT_WALKS_MAX", walks_max)
    first, second = (lightgbm_text(random_trees(90, 3, 2, seed), 2, outputs=2) for seed in range(2))
    features = feature_set(FEATURES, on="trade", models=(ModelSpec("score", first, MODEL.inputs),))
    engine = new_engine(features)
    rows, outcomes = collect_directly(
        engine, MARKET, lambda read: read != 99 or engine.swap_model("score", second)
    )
    before, twin = collect(new_engine(features), MARKET), new_engine(features)
    twin.swap_model("score", second)
    is_new = rows["score_version"] != rows["score_version"][0]
    assert_same_rows(
        rows, {name: np.where(is_new, x, before[name]) for name, x in collect(twin, MARKET).items()}
    )
    assert outcomes.count(outcome) > 0.4 * len(outcomes) and 0 < is_new.sum() < len(is_new)


@pytest.mark.parametrize(("products_max", "outcome"), [(10**6, "done"), (0, "begun")])
def test_an_mlp_scores_within_the_call_unless_that_would_be_slow(monkeypatch, products_max, outcome):
    monkeypatch.setattr("warptape.kernels.models.dense.cpu._PROMPT_PRODUCTS_MAX", products_max)
    spec = ModelSpec("score", mlp_model(2, activation="Tanh"), MODEL.inputs)
    features = feature_set(FEATURES, on="trade", models=(spec,))
    rows, outcomes = collect_directly(new_engine(features), MARKET)
    assert_same_rows(rows, collect(new_engine(features), MARKET))
    inputs = np.column_stack([rows[name] for name in spec.inputs]).astype(np.float32)
    expected = runtime_session(spec.onnx).run(None, {"window": inputs})[0][:, 0]
    assert_allclose(
        rows["score"], np.where(np.isnan(inputs).any(axis=1), np.nan, expected), atol=1e-5, rtol=0
    )
    assert outcomes.count(outcome) > 0.4 * len(outcomes)


def test_a_model_too_slow_for_the_sockets_thread_is_finished_by_the_engine(monkeypatch):
    monkeypatch.setattr("warptape.kernels.models.recurrent.cpu._PROMPT_PRODUCTS_MAX", 0)
    second = replace(MODEL, name="other", mode="carried")
    features = feature_set(FEATURES | {"both": "score + other"}, on="trade", models=(MODEL, second))
    rows, outcomes = collect_directly(new_engine(features), MARKET)
    assert_same_rows(rows, collect(new_engine(features), MARKET))
    assert outcomes.count("begun") > 0.4 * len(outcomes)


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_swapped_weights_score_from_the_next_batch(device):
    other = lstm_model(2, (5, 4), seed=1, gain=3)
    engine = new_engine(
        feature_set(FEATURES, on="trade", models=(RESIDENT,)), model_devices={"score": device}
    )
    rows, _ = collect_directly(engine, MARKET, lambda read: read != 200 or engine.swap_model("score", other))
    engine.close()
    versions = rows["score_version"][np.isfinite(rows["score_version"])]
    is_new = rows["score_version"] == versions[-1]
    expected = np.where(is_new, *(expected_scores(rows, onnx, RESIDENT) for onnx in (other, MODEL.onnx)))
    assert_allclose(rows["score"], expected, atol=1e-5, rtol=0)
    assert 100 < is_new.sum() < len(versions) - 100


@pytest.mark.gpu
def test_a_resident_kernel_that_has_left_is_started_again(monkeypatch):
    import cupy

    monkeypatch.setattr("warptape.kernels.models.recurrent.gpu.resident.IDLE_CYCLES", 20_000_000)
    features = feature_set(FEATURES, on="trade", models=(RESIDENT,))
    engine = new_engine(features, model_devices={"score": "gpu"})
    rows, outcomes = collect_directly(
        engine, MARKET, lambda read: read % 20 or cupy.cuda.Device().synchronize()
    )
    engine.close()
    assert_allclose(rows["score"], expected_scores(rows, MODEL.onnx, RESIDENT), atol=1e-5, rtol=0)
    assert "begun" in outcomes


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["fresh", "sliding", "carried"])
@pytest.mark.parametrize("spec", [MODEL, replace(RESIDENT, resident=False), RESIDENT])
def test_with_features_on_the_gpu_a_models_inputs_never_reach_the_host(spec, mode, monkeypatch):
    spec = replace(spec, mode=mode)
    features = feature_set({name: FEATURES[name] for name in spec.inputs}, on="trade", models=(spec,))
    monkeypatch.setattr("warptape.kernels.gpu.backend.GpuBackend.host_ports", None)
    market = random_market(4, 9000)
    engine, resumed = (new_engine(features, device="gpu") for _ in range(2))
    parts = [collect(engine, market[:5]), collect(engine, market[5:6000])]
    resumed.restore(engine.snapshot())
    parts.append(collect(resumed, market[6000:]))
    rows = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    assert_allclose(rows["score"], expected_scores(rows, spec.onnx, spec), atol=1e-5, rtol=0)
    engine.close()
    resumed.close()

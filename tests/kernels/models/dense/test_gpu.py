"""The CUDA kernel for dense layers, against the CPU's and the trainers' own scores."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx.helper import make_node

from support.events import DEVICES, assert_same_rows, feature_set, rows_through_a_swap_and_a_restart
from support.models import EXPORT_WINDOW, EXPORTS, mlp_model, onnx_bytes, score_rows_on, trainers_scores
from support.nvrtc import compile_cuda
from warptape.kernels.features.spec import ModelSpec
from warptape.kernels.gpu.source import COMPILER_OPTIONS
from warptape.kernels.models.dense import scorer
from warptape.kernels.models.dense.gpu import GpuDenseScorer

ROWS = np.random.default_rng(0).normal(size=(40, 3))


@pytest.fixture(params=DEVICES[1:])
def device(request, monkeypatch):
    monkeypatch.setattr(GpuDenseScorer, "BLOCKS_MAX", 7)  # so that a block takes several rows
    return score_rows_on(request.param, scorer, GpuDenseScorer, monkeypatch)


def scores_on(device, file, rows):
    opened = scorer.open_scorer(ModelSpec("score", file, ("x",) * rows.shape[1]), device)
    return opened.score(np.zeros(len(rows), np.int32), rows)


def test_the_kernel_compiles():
    assert compile_cuda(GpuDenseScorer.kernel_source(1024, 3), COMPILER_OPTIONS)


@pytest.mark.parametrize(("inputs", "units"), [(3, ()), (200, (300, 67))])
def test_sums_have_the_bits_of_the_cpus_and_a_null_input_gives_a_null(device, inputs, units):
    rows, file = np.random.default_rng(0).normal(size=(30, inputs)), mlp_model(inputs, units, 3)
    rows[:3, -1] = np.nan, -np.inf, 1e39
    scores = scores_on("gpu", file, rows)
    assert_array_equal(scores, scores_on("cpu", file, rows))
    assert np.isnan(scores[:3]).all() and np.isfinite(scores[3:]).all()


@pytest.mark.parametrize(
    "activation",
    ["LeakyRelu", "Elu", "Tanh", "Sigmoid", "Softplus", "Gelu", "HardSwish", "Exp", "Softmax", "LogSoftmax"],
)
def test_every_activation_matches(device, activation):
    file = mlp_model(3, (9,), 3, activation=activation)
    assert_allclose(scores_on("gpu", file, ROWS), scores_on("cpu", file, ROWS), atol=1e-13, rtol=1e-13)


def test_inputs_are_clipped_and_layers_normalised(device):
    nodes = (
        make_node("Clip", ["window", "low", "high"], ["clipped"]),
        make_node("LayerNormalization", ["clipped", "gain"], ["score"]),
    )
    constants = {"low": np.float32(-0.5), "high": np.float32(0.25), "gain": np.float32([1, 2, 3])}
    file = onnx_bytes(nodes, constants, ["batch", 3])
    assert_array_equal(scores_on("gpu", file, ROWS), scores_on("cpu", file, ROWS))


@pytest.mark.parametrize("name", ["torch_dynamo_mlp", "torch_script_logistic", "keras_mlp"])
def test_an_export_scores_as_its_trainer_does(device, name):
    rows, expected = trainers_scores(name)
    scores = scores_on("gpu", (EXPORTS / f"{name}.onnx").read_bytes(), rows)
    assert_allclose(scores[EXPORT_WINDOW - 1 :], expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("features_are_there", [True, False])
def test_an_engine_gives_the_cpus_rows_through_a_swap_and_a_restart(device, features_are_there):
    inputs = {"move": "100 * (price - lag(price, 3))", "lots": "size / 100", "lean": "imbalance"}
    spec = ModelSpec("score", mlp_model(3, (9,), 3), tuple(inputs))
    features = feature_set(inputs, on="trade", models=(replace(spec, symbols=("AAA", "CCC")),))
    rows_on = partial(rows_through_a_swap_and_a_restart, features, mlp_model(3, (20, 4), 3, seed=1))
    ours = rows_on(device=device if features_are_there else "cpu", model_devices={"score": "gpu"})
    for rows, expected in zip(ours, rows_on(), strict=True):
        assert_same_rows(rows, expected)
        assert 0 < np.isfinite(rows["score_2"]).mean() < 1

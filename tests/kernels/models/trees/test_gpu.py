"""The CUDA kernel against the CPU's, on forests that need no trainer."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from support.events import DEVICES, assert_same_rows, feature_set, rows_through_a_swap_and_a_restart
from support.forests import awkward_rows, lightgbm_text, random_trees
from support.models import score_rows_on
from support.nvrtc import compile_cuda
from warptape.kernels.features.spec import ModelSpec
from warptape.kernels.gpu.source import COMPILER_OPTIONS
from warptape.kernels.models.trees import scorer
from warptape.kernels.models.trees.forest import INPUTS_MAX, OUTPUTS_MAX, Link
from warptape.kernels.models.trees.gpu import GpuTreeScorer
from warptape.kernels.models.trees.reading import forest_for

FEATURES = {"move": "100 * (price - lag(price, 3))", "lots": "size / 100", "lean": "imbalance"}


def spec_of(trees=150, width=3, outputs=1, seed=0, **options):
    file = lightgbm_text(random_trees(trees * outputs, 4, width, seed), width, outputs=outputs, **options)
    return ModelSpec("score", file, ("x",) * width)


@pytest.fixture(params=DEVICES[1:])
def device(request, monkeypatch):
    return score_rows_on(request.param, scorer, GpuTreeScorer, monkeypatch)


def both_scores(spec, rows):
    instruments = np.zeros(len(rows), np.int32)
    return (scorer.open_scorer(spec, device).score(instruments, rows) for device in ("gpu", "cpu"))


@pytest.mark.parametrize("sizes", [(1, 1), (INPUTS_MAX, OUTPUTS_MAX)])
def test_the_kernel_compiles(sizes):
    assert compile_cuda(GpuTreeScorer.kernel_source(*sizes), COMPILER_OPTIONS)


@pytest.mark.parametrize(("trees", "width", "outputs"), [(1, 3, 1), (300, 3, 1), (2, 200, 130)])
def test_sums_have_the_bits_of_the_cpus(device, trees, width, outputs):
    rows = awkward_rows(20 if outputs > 1 else 200, width, random_trees(1, 4, width)[0].thresholds)
    rows[::7, 0], rows[::11, 1] = np.inf, -np.inf
    assert_array_equal(*both_scores(spec_of(trees, width, outputs, is_varied=True), rows))


@pytest.mark.parametrize("count", [0, 1, 16, 17, 32, 75])
def test_rows_from_the_host_go_in_parts(device, monkeypatch, count):
    monkeypatch.setattr("warptape.kernels.models.gpu.rows.PART_BYTES", 16 * 8 * 5)
    assert_array_equal(*both_scores(spec_of(), awkward_rows(count, 3)))


@pytest.mark.parametrize("link", Link)
def test_every_link_matches(device, monkeypatch, link):
    spec = spec_of(5, outputs=3)
    forest = forest_for(spec)._replace(link=link)
    monkeypatch.setattr("warptape.kernels.models.trees.reading.read_forest", lambda _: forest)
    assert_allclose(*both_scores(spec, awkward_rows(40, 3)), rtol=1e-14, atol=0)


@pytest.mark.parametrize("features_are_there", [True, False])
def test_an_engine_gives_the_cpus_rows_through_a_swap_and_a_restart(device, monkeypatch, features_are_there):
    monkeypatch.setattr("warptape.kernels.models.gpu.rows.PART_BYTES", 16 * 8 * 7)
    spec = replace(spec_of(outputs=3, is_varied=True), inputs=tuple(FEATURES), symbols=("AAA", "CCC"))
    features = feature_set(FEATURES | {"after": "score_2 + 1"}, on="trade", models=(spec,))
    rows_on = partial(rows_through_a_swap_and_a_restart, features, spec_of(40, outputs=3, seed=1).onnx)
    ours = rows_on(device=device if features_are_there else "cpu", model_devices={"score": "gpu"})
    for rows, expected in zip(ours, rows_on(), strict=True):
        assert_same_rows(rows, expected)
        assert_array_equal(np.isfinite(rows["after"]), np.isin(rows["instrument"], (0, 2)))


@pytest.mark.gpu
def test_many_rows_of_a_large_forest():
    spec = ModelSpec("score", lightgbm_text(random_trees(1000, 8, 128), 128), ("x",) * 128)
    assert_array_equal(*both_scores(spec, awkward_rows(20_000, 128)))

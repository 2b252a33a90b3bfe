import gc
import logging
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from importlib.resources import files

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from support.events import assert_same_rows, feature_set, rows_through_a_swap_and_a_restart
from support.models import gru_model, lstm_model, lstm_parts, onnx_bytes, runtime_scores
from support.nvrtc import compile_cuda
from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.spec import ModelSpec
from warptape.kernels.models.gpu import OPTIONS
from warptape.kernels.models.recurrent.gpu import resident_layout, wavefront
from warptape.kernels.models.recurrent.gpu.resident_layout import ResidentLayout
from warptape.kernels.models.recurrent.gpu.source import Card, NetworkLayout
from warptape.kernels.models.recurrent.importer.model import import_model
from warptape.kernels.models.recurrent.scorer import open_scorer

H100, T4 = Card(90, 132, 232_448), Card(75, 40, 65_536)
WINDOW = 7
TOLERANCES = {"fp32": 1e-5, "fp16": 2e-3, "bf16": 1e-2, "fp8": 0.1}
SPEC = ModelSpec("score", lstm_model(3, (20, 9), outputs=2), ("a", "b", "c"), WINDOW, "sliding")
RESIDENT = replace(SPEC, resident=True, symbols=("AAA",))


def steps(count, instruments=3, inputs=3):
    random = np.random.default_rng(0)
    return random.integers(instruments, size=count, dtype=np.int32), random.normal(size=(count, inputs))


def assert_follows(scores, exact, tolerance):
    """FP8's tolerance is wider than the scores' spread, so by itself it would pass a constant."""
    assert_allclose(scores, exact, atol=tolerance, rtol=0)
    scored = np.isfinite(exact[:, 0])
    for ours, theirs in zip(scores[scored].T, exact[scored].T, strict=True):
        assert np.corrcoef(ours, theirs)[0, 1] > 0.9


@pytest.mark.parametrize(
    ("precision", "card", "architecture"),
    [("fp32", T4, "sm_75"), ("fp32", H100, "sm_80"), ("bf16", H100, "sm_80"), ("fp8", H100, "sm_90")],
)
@pytest.mark.slow
def test_every_kernel_compiles(precision, card, architecture):
    layout = NetworkLayout(import_model(lstm_model(3, (100,)), 3, WINDOW).network, WINDOW, precision, card)
    assert b"make_runs" in compile_cuda(
        layout.tiled_source("batch.cu", layout.narrow_tiling()), OPTIONS, architecture
    )
    assert b"serve" in compile_cuda(ResidentLayout(layout, carried=False).source(), OPTIONS, architecture)


@pytest.mark.slow
def test_the_kernels_that_feed_a_model_from_features_compile():
    assert b"give_scores" in compile_cuda(
        (files("warptape.kernels.models.gpu") / "ports.cu").read_text(), OPTIONS
    )


@pytest.mark.parametrize("precision", ["fp32", "fp16", "fp8"])
@pytest.mark.slow
def test_the_wavefront_compiles(precision):
    layout = NetworkLayout(import_model(SPEC.onnx, 3, WINDOW).network, WINDOW, precision, H100)
    assert b"advance" in compile_cuda(wavefront.source(layout), OPTIONS, "sm_90a")


def test_a_model_too_wide_for_the_card_is_refused():
    layout = NetworkLayout(import_model(lstm_model(1024, (1024,)), 1024, 1).network, 1, "fp32", T4)
    with pytest.raises(WarptapeError, match="too wide"):
        layout.narrow_tiling()


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "tolerance"), TOLERANCES.items())
@pytest.mark.parametrize("mode", ["fresh", "sliding", "carried"])
@pytest.mark.parametrize("units", [(20, 9), (280, 40)], ids=["tiles", "wavefront"])
@pytest.mark.parametrize("model", [lstm_model, gru_model])
def test_each_precision_is_close_and_gives_the_same_bits_in_large_and_small_batches(
    precision, tolerance, mode, units, model
):
    spec = replace(SPEC, onnx=model(3, units, outputs=2), mode=mode, precision=precision, tolerance=tolerance)
    instruments, inputs = steps(90_000, 6000)
    scorer, twin = open_scorer(spec, "gpu"), open_scorer(spec, "gpu")
    scores, few = scorer.score(instruments, inputs), instruments < 20
    assert scorer.precision == precision
    assert_array_equal(twin.score(instruments[few], inputs[few]), scores[few])
    some = instruments % 19 == 0
    exact = open_scorer(spec, "cpu").score(instruments[some], inputs[some])
    assert_follows(scores[some], exact, tolerance)


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "tolerance"), TOLERANCES.items())
@pytest.mark.parametrize("spec", [SPEC, RESIDENT], ids=["batch", "resident"])
@pytest.mark.parametrize("units", [(20, 9), (280, 40)], ids=["narrow", "wide"])
def test_each_kernel_scores_a_few_steps(precision, tolerance, spec, units):
    """Short enough for a race check, under which a step may take a tenth of a second."""
    onnx, given = lstm_model(3, units, outputs=2), steps(12, instruments=2)
    scorer = open_scorer(replace(spec, onnx=onnx, window=3, precision=precision, tolerance=tolerance), "gpu")
    assert scorer.precision == precision
    assert_follows(scorer.score(*given), runtime_scores(onnx, *given, 3), tolerance)
    scorer.close()


@pytest.mark.gpu
@pytest.mark.parametrize("spec", [SPEC, RESIDENT], ids=["batch", "resident"])
@pytest.mark.parametrize(("units", "window"), [((20, 9), 3), ((210, 40), 20)], ids=["narrow", "wide"])
def test_each_kernel_scores_a_few_steps_of_a_gru(spec, units, window, monkeypatch):
    """The wide resident one has helpers that share their tiles."""
    monkeypatch.setattr(resident_layout, "_CACHED_WEIGHTS_BYTES_MAX", 100_000)
    onnx, given = gru_model(3, units, outputs=2), steps(window + 4, instruments=1)
    scorer = open_scorer(replace(spec, onnx=onnx, window=window), "gpu")
    assert_allclose(scorer.score(*given), runtime_scores(onnx, *given, window), atol=1e-5, rtol=0)
    scorer.close()


@pytest.mark.gpu
@pytest.mark.parametrize("spec", [SPEC, RESIDENT], ids=["batch", "resident"])
def test_fp32_is_as_exact_on_cards_whose_tensor_cores_are_slow_at_it(spec, monkeypatch):
    monkeypatch.setattr("warptape.kernels.models.recurrent.gpu.source._QUICK_AT_TF32", ())
    scorer, given = open_scorer(spec, "gpu"), steps(100)
    assert_allclose(scorer.score(*given), runtime_scores(SPEC.onnx, *given, WINDOW), atol=1e-5, rtol=0)
    scorer.close()


@pytest.mark.gpu
def test_a_precision_over_the_tolerance_steps_up_and_a_checkpoint_pins_it(caplog):
    caplog.set_level(logging.INFO)
    strict = open_scorer(replace(SPEC, precision="bf16", tolerance=1e-7), "gpu")
    assert strict.precision == "fp32"
    assert "bf16 differs from fp32 by" in caplog.text and "stepping up to fp32" in caplog.text
    loose = open_scorer(replace(SPEC, precision="fp16"), "gpu")
    strict.restore(loose.snapshot())
    assert strict.precision == "fp16"
    assert_array_equal(strict.score(*steps(50)), loose.score(*steps(50)))


@pytest.mark.gpu
def test_weights_beyond_fp16_step_up():
    nodes, weights = lstm_parts(3, [5])
    weights["w0"][0, :2] = 1e6
    onnx = onnx_bytes(nodes, weights, ["time", "batch", 3])
    assert open_scorer(replace(SPEC, onnx=onnx, precision="fp16"), "gpu").precision == "fp32"


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("fp16", 2e-3)])
def test_a_resident_model_spread_over_blocks_matches_onnx_runtime(precision, tolerance):
    onnx, given = lstm_model(400, (160, 160, 30)), steps(150, inputs=400)
    spec = replace(RESIDENT, onnx=onnx, inputs=("x",) * 400, window=20, precision=precision)
    scorer = open_scorer(spec, "gpu")
    assert_allclose(scorer.score(*given), runtime_scores(onnx, *given, 20), atol=tolerance, rtol=0)
    scorer.close()


@pytest.mark.gpu
@pytest.mark.parametrize("window", [70, 150])
def test_a_resident_model_with_more_windows_than_its_helpers_take_at_once_matches_onnx_runtime(window):
    scorer, given = open_scorer(replace(RESIDENT, window=window), "gpu"), steps(5 * window, instruments=2)
    assert_allclose(scorer.score(*given), runtime_scores(SPEC.onnx, *given, window), atol=1e-5, rtol=0)
    scorer.close()


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["sliding", "carried"])
@pytest.mark.parametrize("model", [lstm_model, gru_model])
def test_a_resident_model_whose_helpers_share_tiles_gives_the_same_bits(monkeypatch, mode, model):
    spec, scores = replace(RESIDENT, onnx=model(3, (210, 40)), window=20, mode=mode), []
    for bytes_max in (1 << 30, 0):
        monkeypatch.setattr(resident_layout, "_CACHED_WEIGHTS_BYTES_MAX", bytes_max)
        scorer = open_scorer(spec, "gpu")
        scores.append(scorer.score(*steps(120)))
        scorer.close()
    assert np.isfinite(scores[0][-1]).all()
    assert_array_equal(*scores)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["fresh", "sliding", "carried"])
@pytest.mark.parametrize("units", [(20, 9), (130,)], ids=["tiles", "wavefront"])
def test_features_on_the_gpu_are_scored_in_many_passes_as_those_from_the_host_are(monkeypatch, mode, units):
    monkeypatch.setattr("warptape.kernels.models.recurrent.gpu.batch._SCRATCH_BYTES_MAX", 1 << 13)
    monkeypatch.setattr("warptape.kernels.models.recurrent.gpu.batch.Waves.pass_steps", 9)
    inputs = {"a": "10 * (price - lag(price, 3))", "b": "size / 1000", "c": "imbalance"}
    spec = replace(SPEC, onnx=lstm_model(3, units, outputs=2), mode=mode, symbols=("AAA", "CCC"))
    rows_on = partial(
        rows_through_a_swap_and_a_restart, feature_set(inputs, on="trade", models=(spec,)), SPEC.onnx
    )
    for rows, expected in zip(rows_on(device="gpu"), rows_on(model_devices={"score": "gpu"}), strict=True):
        assert_same_rows(rows, expected)
        assert 0 < np.isfinite(rows["score_1"]).mean() < 1


@pytest.mark.gpu
def test_a_resident_kernel_lets_others_work_leaves_when_idle_and_comes_back():
    import cupy

    batch, resident, given = open_scorer(SPEC, "gpu"), open_scorer(RESIDENT, "gpu"), steps(90)
    for part in np.split(np.arange(90), 3):
        scores = resident.score(given[0][part], given[1][part])
        assert_allclose(scores, batch.score(given[0][part], given[1][part]), atol=1e-5, rtol=0)
        cupy.cuda.Device().synchronize()  # returns only once the resident kernel has left
    resident.close()


@pytest.mark.gpu
@pytest.mark.parametrize("ending", ["close", "drop"])
def test_a_resident_kernel_ends_with_its_scorer(ending, monkeypatch):
    monkeypatch.setattr("warptape.kernels.models.recurrent.gpu.resident.IDLE_CYCLES", 30_000_000_000)
    scorer = open_scorer(RESIDENT, "gpu")
    stream = scorer._backend.kernel.stream
    assert stream.done  # other kernels may still be loading
    scorer.score(*steps(5))
    assert not stream.done
    if ending == "close":
        scorer.close()
    del scorer
    gc.collect()
    assert stream.done


@pytest.mark.gpu
def test_a_process_that_fails_with_a_resident_kernel_exits(tmp_path):
    (tmp_path / "model.onnx").write_bytes(SPEC.onnx)
    program = f"""
import numpy
from warptape.kernels.features.spec import ModelSpec
from warptape.kernels.models.recurrent.scorer import open_scorer
onnx = open({str(tmp_path / "model.onnx")!r}, "rb").read()
scorer = open_scorer(ModelSpec("score", onnx, ("x",) * 3, {WINDOW}, resident=True, symbols=("AAA",)), "gpu")
scorer.score(numpy.zeros(1), numpy.zeros((1, 3)))
raise KeyError("planned")
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr.splitlines()[-1]) == (1, "KeyError: 'planned'")


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["sliding", "carried"])
def test_a_resident_kernel_stays_through_a_quiet_spell_and_a_checkpoint(mode, monkeypatch):
    monkeypatch.setattr("warptape.kernels.models.recurrent.gpu.resident.IDLE_CYCLES", 1_500_000_000)
    instruments, inputs = steps(60, instruments=1)
    scorer = open_scorer(replace(RESIDENT, mode=mode), "gpu")
    first, kernel = scorer.score(instruments[:30], inputs[:30]), scorer._backend.kernel
    monkeypatch.setattr(kernel, "_function", None)  # it cannot be launched again
    for _ in range(40):
        time.sleep(0.05)
        scorer.keep_awake()
    saved = scorer.snapshot()
    scores = np.vstack([first, scorer.score(instruments[30:], inputs[30:])])
    scorer.close()
    expected = runtime_scores(SPEC.onnx, instruments, inputs, WINDOW if mode == "sliding" else None)
    assert_allclose(scores, expected, atol=1e-5, rtol=0)
    on_cpu = open_scorer(replace(RESIDENT, mode=mode), "cpu")
    on_cpu.restore(saved)
    assert_allclose(on_cpu.score(instruments[30:], inputs[30:]), expected[30:], atol=1e-5, rtol=0)

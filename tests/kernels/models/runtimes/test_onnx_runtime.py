"""Graphs that only ONNX Runtime serves: their axes, windows and batches, against NumPy."""

import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx.helper import make_node

from support.models import (
    EXPORT_WINDOW,
    EXPORTS,
    lstm_model,
    onnx_bytes,
    runtime_scores,
    runtime_session,
    trainers_scores,
)
from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.spec import ModelSpec
from warptape.stream.models import check_swap, completed, device_for, read_model, serving_of

WINDOW, NAMES = 5, ("a", "b", "c")
WEIGHTS = np.random.default_rng(0).normal(size=(WINDOW, 3)).astype(np.float32)


def sine_of_sum(axes="bti", batch="batch", steps=WINDOW, gain=1):
    """sin(sum(window * WEIGHTS)), which shows any mix-up of steps or inputs."""
    weights = gain * (WEIGHTS if "t" in axes else WEIGHTS[:1])
    ordered = weights.T if "t" in axes and axes.find("i") < axes.find("t") else weights
    constants = {"weights": ordered.reshape([{"t": WINDOW, "i": 3}.get(axis, 1) for axis in axes])}
    constants["summed"] = [place for place, axis in enumerate(axes) if axis != "b"]
    nodes = [
        make_node("Mul", ["window", "weights"], ["terms"]),
        make_node("ReduceSum", ["terms", "summed"], ["sum"], keepdims=0),
        make_node("Sin", ["sum"], ["score"]),
    ]
    return onnx_bytes(nodes, constants, [{"b": batch, "t": steps, "i": 3, "1": 1}[axis] for axis in axes])


def after(*nodes, shape=("batch", 3), **constants):
    """A graph of these nodes, on the sines of its input."""
    return onnx_bytes([make_node("Sin", ["window"], ["sines"]), *nodes], constants, shape)


def opened(file, **keys):
    spec = completed(ModelSpec("score", file, **{"inputs": NAMES} | keys))
    return serving_of(spec).kind.open_scorer(spec, "cpu")


def steps(count=200, seed=0):
    random = np.random.default_rng(seed)
    inputs = random.normal(size=(count, 3))
    inputs[random.integers(count, size=6), 1] = [np.nan, np.inf, 1e39] * 2
    return random.integers(4, size=count, dtype=np.int32), inputs


def expected(instruments, inputs, window=WINDOW, gain=1):
    scores, seen = np.full((len(inputs), 1), np.nan), {}
    for step in np.flatnonzero((abs(inputs) < 1e38).all(axis=1)):
        (rows := seen.setdefault(instruments[step], [])).append(inputs[step])
        if len(rows) >= window:
            scores[step] = np.sin(gain * (np.array(rows[-window:]) * WEIGHTS[:window]).sum())
    return scores


@pytest.mark.parametrize("axes", ["bi", "i", "ti", "bti", "tbi", "bit", "b1ti", "bti1", "b1it"])
@pytest.mark.parametrize(("batch", "time"), [("batch", WINDOW), ("batch", "time"), (1, WINDOW), (4, "time")])
@pytest.mark.parametrize("size", [1, 16])
def test_the_axes_are_found_and_each_instrument_has_a_window_without_its_nulls(axes, batch, time, size):
    window = WINDOW if "t" in axes and (time == "time" or axes == "ti") else 0
    scorer = opened(sine_of_sum(axes, batch, time), window=window, batch=size)
    assert_allclose(
        scorer.score(*steps()), expected(*steps(), WINDOW if "t" in axes else 1), atol=1e-5, rtol=0
    )


def test_windows_outlast_a_swap_and_a_checkpoint_and_can_be_forgotten():
    scorer, twin, (instruments, inputs) = opened(sine_of_sum()), opened(sine_of_sum()), steps()
    scorer.score(instruments[:100], inputs[:100])
    scorer.swap(sine_of_sum("tbi", gain=2))
    with pytest.raises(WarptapeError, match="model 'score': the new file gives 15 scores, not 1"):
        scorer.swap(after(make_node("Neg", ["sines"], ["score"]), shape=("batch", WINDOW, 3)))
    scorer.forget(0)
    scorer.forget(1000)
    snapshot = scorer.snapshot()
    scores = scorer.score(instruments[100:], inputs[100:])
    twin.restore(snapshot)
    assert_array_equal(twin.score(instruments[100:], inputs[100:]), scores)
    assert twin.version == scorer.version
    instruments[:100][instruments[:100] == 0] = 99
    assert_allclose(scores, expected(instruments, inputs, gain=2)[100:], atol=1e-5, rtol=0)


MEAN = make_node("ReduceMean", ["sines", "first"], ["mean"])
CENTRED = MEAN, make_node("Sub", ["sines", "mean"], ["score"])
COUNT = make_node("Shape", ["sines"], ["rows"], end=1), make_node("Cast", ["rows"], ["count"], to=1)
REFUSED = [
    (after(*CENTRED, first=[0]), {}, "it mixes the rows of a batch.*with the other rows; if those rows are"),
    (after(*CENTRED, first=[0], shape=("batch", WINDOW, 3)), {}, "it mixes the rows"),
    (after(*CENTRED, first=[0], shape=(4, 3)), {}, "it mixes the rows"),
    (after(MEAN, make_node("Neg", ["mean"], ["score"]), first=[0]), {}, "no axis for the batch"),
    (after(*COUNT, make_node("Div", ["sines", "count"], ["score"])), {}, "with the size of its batch"),
    (after(make_node("RandomUniformLike", ["sines"], ["score"]), shape=(1, 3)), {}, "other scores each time"),
    (after(make_node("Unheard", ["sines"], ["score"])), {}, "ONNX Runtime cannot load it: .*Unheard"),
    (
        sine_of_sum(),
        {"inputs": NAMES[:2]},
        r"not take rows of 2 inputs: the shape of its input is \[any, 5, 3\]$",
    ),
    (sine_of_sum(steps="time"), {"inputs": NAMES[:2]}, "does not take rows of 2 inputs"),
    (sine_of_sum(), {"inputs": ()}, "does not name its inputs"),
    (sine_of_sum("tbi"), {"window": 4}, "exactly 5 steps, not 4"),
    (sine_of_sum(steps="time"), {}, "give the number of rows that it reads"),
    (sine_of_sum(steps="time"), {"window": 4}, "cannot run it"),
    (sine_of_sum(steps="time"), {"window": 10**9}, "window must be from 1 to 4096"),
    (sine_of_sum("bi"), {"window": 4}, "one row at a time: leave out its window"),
    (sine_of_sum(), {"mode": "carried"}, "leave out its mode"),
    (sine_of_sum(), {"precision": "fp16"}, "leave out its precision"),
    (sine_of_sum(), {"providers": ("CUDA",)}, "knows no provider 'CUDA'; it has .*CPUExecutionProvider"),
]


@pytest.mark.parametrize(("file", "keys", "message"), REFUSED, ids=range(len(REFUSED)))
def test_what_cannot_be_served_gets_one_message(file, keys, message, capfd):
    with pytest.raises(WarptapeError, match=f"^model 'score': .*{message}"):
        opened(file, **keys)
    assert capfd.readouterr() == ("", "")


def test_a_static_int8_graph_is_served_and_a_dynamic_one_is_refused(tmp_path):
    runtime_session(lstm_model(1))  # which turns its telemetry off
    from onnxruntime import quantization

    rows, in_float = trainers_scores("torch_cnn")
    windows = np.lib.stride_tricks.sliding_window_view(rows, EXPORT_WINDOW, axis=0).astype(np.float32)
    examples = iter([{"x": windows}, None])
    static, dynamic = tmp_path / "static.onnx", tmp_path / "dynamic.onnx"
    quantization.quantize_static(
        EXPORTS / "torch_script_cnn.onnx", static, SimpleNamespace(get_next=examples.__next__)
    )
    scores = opened(static.read_bytes()).score(np.zeros(len(rows), np.int32), rows)[EXPORT_WINDOW - 1 :]
    assert_allclose(scores, runtime_session(static).run(None, {"x": windows})[0], atol=1e-5, rtol=0)
    assert_allclose(scores, in_float, atol=0.02, rtol=0)
    quantization.quantize_dynamic(EXPORTS / "torch_script_transformer.onnx", dynamic)
    with pytest.raises(WarptapeError, match="mixes the rows of a batch, as dynamic quantisation"):
        opened(dynamic.read_bytes())


@pytest.mark.parametrize("size", [1, 8])
def test_a_row_on_which_the_graph_fails_has_a_null_score_and_the_others_go_on(size, caplog):
    nodes = [
        make_node("Cast", ["window"], ["places"], to=7),
        make_node("Gather", ["table", "places"], ["score"]),
    ]
    scorer = opened(
        onnx_bytes(nodes, {"table": np.float32([5, 6, np.inf])}, ["batch", 1]), inputs=("a",), batch=size
    )
    scores = scorer.score(np.zeros(4, np.int32), np.array([[1.0], [9], [0], [2]]))
    assert_array_equal(scores[:, 0], [6, np.nan, 5, np.nan])
    assert "the model 'score' gave a null for failure 1: " in caplog.text


def test_providers_take_any_graph_to_onnx_runtime_and_one_that_it_lacks_is_passed_over(caplog):
    spec = ModelSpec("score", lstm_model(3), NAMES, 4, providers=("CPUExecutionProvider",))
    assert "names providers" in serving_of(spec).reason
    scorer = opened(spec.onnx, window=4, providers=("TensorrtExecutionProvider", *spec.providers))
    assert "has no TensorrtExecutionProvider" in caplog.text
    assert_array_equal(scorer.score(*steps()), runtime_scores(spec.onnx, *steps(), 4))


def test_as_many_inputs_as_steps_need_their_order_stated():
    file = after(make_node("Neg", ["sines"], ["score"]), shape=("batch", 3, 3))
    with pytest.raises(WarptapeError, match=r"as many inputs as steps.*time_axis"):
        opened(file)
    window = np.arange(9.0).reshape(3, 3)
    for time_axis, given in (("first", window), ("last", window.T)):
        scores = opened(file, time_axis=time_axis).score(np.zeros(3, np.int32), window)
        assert_allclose(scores[-1], -np.sin(given).ravel(), atol=1e-6)


def test_without_the_extra_the_message_says_why_it_is_needed_and_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    model = onnx.load(EXPORTS / "torch_script_two_way_gru.onnx")
    model.doc_string = "not yet loaded"
    message = r"own kernels refuse it \(.*GRU.*\), and ONNX Runtime is not installed: .*extra `onnxruntime`"
    with pytest.raises(WarptapeError, match=message):
        opened(model.SerializeToString())


def test_telemetry_is_off_before_onnx_runtime_starts():
    script = f"""
import os, sys
os.environ.pop("ORT_DISABLE_TELEMETRY", None)
class Watcher:
    def find_spec(self, name, *_):
        if name == "onnxruntime":
            print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
            os._exit(0)
sys.meta_path.insert(0, Watcher())
from warptape.kernels.features.spec import ModelSpec
from warptape.kernels.models.runtimes import onnx_runtime
onnx_runtime.describe(ModelSpec("score", {sine_of_sum()!r}, {NAMES}))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "1\n"


@pytest.mark.parametrize("location", ["weights", "../weights", "{outside}/weights", "link"])
def test_weights_are_read_only_from_the_models_folder(tmp_path, location):
    (folder := tmp_path / "model").mkdir()
    for place in (tmp_path, folder):
        (place / "weights").write_bytes(np.float32([1, 2, 3]).tobytes())
    (folder / "link").symlink_to(tmp_path / "weights")
    tensor = onnx.numpy_helper.from_array(np.zeros(3, np.float32), "weights")
    onnx.external_data_helper.set_external_data(tensor, location.format(outside=tmp_path))
    tensor.ClearField("raw_data")
    nodes = (
        make_node("Constant", [], ["weights"], value=tensor),
        make_node("Add", ["sines", "weights"], ["score"]),
    )
    (path := folder / "model.onnx").write_bytes(after(*nodes))
    with pytest.raises(WarptapeError, match="its weights are in another file"):
        opened(path.read_bytes())
    if location == "weights":
        assert opened(read_model(path)).score(np.zeros(1, np.int32), np.zeros((1, 3))).tolist() == [[1, 2, 3]]
    else:
        with pytest.raises(WarptapeError, match="cannot read the model"):
            read_model(path)


def test_it_stays_on_the_cpu_and_asking_for_the_gpu_is_refused():
    spec = ModelSpec("score", sine_of_sum(), NAMES)
    assert device_for(spec, None, "gpu") == "cpu"
    assert device_for(replace(spec, onnx=lstm_model(3), window=4), None, "gpu") == "gpu"
    with pytest.raises(WarptapeError, match=r"by its providers: leave out its device"):
        device_for(spec, "gpu", "cpu")


@pytest.mark.parametrize(
    ("file", "message"),
    [
        (EXPORTS.joinpath("../recurrent/exports/keras_plain.onnx").read_bytes(), "is served by warptape's"),
        (EXPORTS.joinpath("keras_cnn.onnx").read_bytes(), "has another window"),
        (
            after(make_node("Neg", ["sines"], ["score"]), shape=("batch", WINDOW, 3)),
            "gives 15 scores and not 1",
        ),
    ],
    ids=range(3),
)
def test_a_swap_that_the_scorer_could_not_make_is_refused_beforehand(file, message):
    old = ModelSpec("score", sine_of_sum(), NAMES)
    check_swap(old, replace(old, onnx=sine_of_sum("bit")))
    with pytest.raises(WarptapeError, match=f"the new model 'score' {message}.*needs a restart"):
        check_swap(old, replace(old, onnx=file))

from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose
from onnx.helper import make_node

from support.models import lstm_model, lstm_parts, onnx_bytes, runtime_session
from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.spec import ModelSpec
from warptape.kernels.models.recurrent.importer import operators
from warptape.kernels.models.recurrent.scorer import open_scorer

EXPORTS = Path(__file__).parent / "exports"
WINDOW = 6
SHAPE = ["time", "batch", 3]
DEVICES = ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)]


def score(model, window, device="cpu", **settings):
    spec = ModelSpec("score", model, ("a", "b", "c"), **{"window": len(window), **settings})
    return open_scorer(spec, device).score(np.zeros(len(window), np.int32), window.astype(float))[-1]


def assert_matches_runtime(model, batch_axis=1, device="cpu", centre=0):
    session = runtime_session(model)
    first, *states = session.get_inputs()
    window = (centre + np.random.default_rng(1).normal(size=(WINDOW, 3))).astype(np.float32)
    feeds = {first.name: np.expand_dims(window, batch_axis)}
    outputs = session.run(None, feeds | {state.name: np.zeros(state.shape, np.float32) for state in states})
    wanted = np.concatenate([output.ravel() for output in outputs[: len(outputs) - len(states)]])
    assert_allclose(score(model, window, device), wanted, atol=1e-5, rtol=0)


def followed_by(*nodes, opset=20, **constants):
    """A small model whose `score` goes on through these nodes to `end`."""
    body, weights = lstm_parts(3, [5], outputs=4)
    weights["head"] *= 8
    return onnx_bytes([*body, *nodes], weights | constants, SHAPE, ["end"], opset)


def preceded_by(*nodes, shape=SHAPE, **constants):
    """A small model that reads the `start` of these nodes."""
    body, weights = lstm_parts(3, [5])
    body[0].input[0] = "start"
    return onnx_bytes([*nodes, *body], weights | constants, shape)


def with_lstm_inputs(**extra):
    nodes, weights = lstm_parts(3, [5])
    nodes[0].input.extend(name if name in extra else "" for name in ("lengths", "h", "c", "p"))
    return onnx_bytes(nodes, weights | extra, SHAPE)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("path", sorted(EXPORTS.glob("*.onnx")), ids=lambda path: path.stem)
def test_real_exports_match_onnx_runtime(path, device):
    assert_matches_runtime(path.read_bytes(), int("time_first" in path.stem), device)


@pytest.mark.parametrize("device", DEVICES)
def test_every_activation_matches_onnx_runtime(device):
    names = "Relu LeakyRelu Elu Selu Gelu Tanh Sigmoid HardSigmoid HardSwish Softplus Erf Exp Softmax"
    names += " LogSoftmax Neg"
    nodes = [make_node(name, ["score"], [name]) for name in names.split()] + [
        make_node("Gelu", ["score"], ["approximate"], approximate="tanh"),
        make_node("Clip", ["score", "low", "high"], ["clipped"]),
        make_node("PRelu", ["score", "slopes"], ["leaky"]),
        make_node("LayerNormalization", ["score", "slopes"], ["normal"]),
        make_node("Sub", ["Tanh", "score"], ["residual"]),
        make_node("Identity", ["top"], ["hidden"]),
    ]
    nodes.append(make_node("Concat", [node.output[0] for node in nodes], ["end"], axis=1))
    constants = {"low": np.float32(-0.1), "high": np.float32(0.2), "slopes": np.float32([0.1, 0.2, 0.3, 2])}
    assert_matches_runtime(followed_by(*nodes, **constants), device=device)


@pytest.mark.parametrize(
    "shape", [[WINDOW, 1, 3], ["time", 1, 3], [WINDOW, "batch", 3], [None, None, None], None]
)
def test_axes_may_be_fixed_or_dynamic(shape):
    assert_matches_runtime(onnx_bytes(*lstm_parts(3, [5, 4]), shape))


@pytest.mark.parametrize("pick", ["Gather", "Slice"])
def test_the_last_step_may_be_cut_from_the_whole_sequence(pick):
    nodes, weights = lstm_parts(3, [5])
    nodes[1:] = [
        make_node(pick, ["every0", "back"] + ["far"] * (pick == "Slice"), ["cut"]),
        make_node("Reshape", ["cut", "flat"], ["top"]),
        make_node("MatMul", ["top", "matrix"], ["product"]),
        make_node("Add", ["head_bias", "product"], ["score"]),
    ]
    weights |= {"back": [-1], "far": [2**62], "flat": [1, 5], "matrix": weights["head"].T}
    assert_matches_runtime(onnx_bytes(nodes, weights, SHAPE))


def test_a_batch_first_layout_and_a_fixed_batch_score_like_the_plain_model():
    nodes, weights = lstm_parts(3, [5], layout=1)
    nodes[1].input[1] = "one"
    window = np.random.default_rng(0).normal(size=(WINDOW, 3))
    wanted = score(lstm_model(3, [5]), window)
    assert score(onnx_bytes(nodes, weights, [4, WINDOW, 3]), window) == wanted


def test_a_model_that_scores_every_step_gives_its_last():
    nodes, weights = lstm_parts(3, [5])
    nodes[1:] = [make_node("MatMul", ["every0", "matrix"], ["score"])]
    model = onnx_bytes(nodes, weights | {"matrix": weights["head"].T}, SHAPE)
    window = np.random.default_rng(0).normal(size=(WINDOW, 1, 3)).astype(np.float32)
    wanted = runtime_session(model).run(None, {"window": window})[0][-1].ravel()
    assert_allclose(score(model, window[:, 0]), wanted, atol=1e-6)


@pytest.mark.parametrize("device", DEVICES)
def test_scaling_away_a_large_mean_loses_no_accuracy(device):
    nodes = (
        make_node("Sub", ["window", "mean"], ["centred"]),
        make_node("Div", ["centred", "spread"], ["start"]),
    )
    model = preceded_by(*nodes, mean=np.float32([6e4, 6e4, 6e4]), spread=np.float32([0.7, 1.1, 3]))
    assert_matches_runtime(model, device=device, centre=6e4)


@pytest.mark.parametrize("centre", [0, 6e4])
@pytest.mark.parametrize("device", DEVICES)
def test_inputs_may_be_clipped_before_and_after_they_are_scaled(centre, device):
    nodes = (
        make_node("Max", ["low", "window"], ["raised"]),
        make_node("Sub", ["raised", "mean"], ["centred"]),
        make_node("Div", ["centred", "spread"], ["scaled"]),
        make_node("Clip", ["scaled", "", "high"], ["start"]),
    )
    constants = {"low": np.float32([-0.5, -np.inf, 0]) + np.float32(centre), "high": np.float32(0.3)}
    model = preceded_by(*nodes, mean=np.float32([centre] * 3), spread=np.float32([0.7, -1.1, 3]), **constants)
    assert_matches_runtime(model, device=device, centre=centre)


@pytest.mark.parametrize(
    ("node", "kind", "columns"),
    [
        (make_node("Greater", ["score", "level"], ["extra"]), onnx.TensorProto.BOOL, [0, 1, 2, 3]),
        (make_node("Shape", ["window"], ["extra"]), onnx.TensorProto.INT64, [0, 1]),
        (make_node("ArgMax", ["score"], ["extra"], axis=1), onnx.TensorProto.INT64, [1]),
    ],
    ids=["comparison", "constant", "label"],
)
def test_only_a_label_makes_two_scores_one(node, kind, columns):
    nodes, weights = lstm_parts(3, [5], outputs=2)
    model = onnx.load_model_from_string(onnx_bytes([*nodes, node], weights | {"level": np.float32(0)}, SHAPE))
    model.graph.output.append(onnx.helper.make_tensor_value_info("extra", kind, None))
    file, window = model.SerializeToString(), np.random.default_rng(0).normal(size=(WINDOW, 1, 3))
    outputs = runtime_session(file).run(None, {"window": window.astype(np.float32)})
    wanted = np.concatenate([output.ravel() for output in outputs])[columns]
    assert_allclose(score(file, window[:, 0]), wanted, atol=1e-5, rtol=0)


def test_a_fixed_length_does_not_limit_a_carried_state():
    window = np.random.default_rng(0).normal(size=(20, 3))
    model = onnx_bytes(*lstm_parts(3, [5]), [1, 1, 3])
    assert score(model, window, mode="carried") == score(lstm_model(3, [5]), window)


def with_external_weights():
    model = onnx.load_model_from_string(lstm_model(3))
    onnx.external_data_helper.set_external_data(model.graph.initializer[2], "model.onnx.data")
    return model.SerializeToString()


def with_a_second_input():
    model = onnx.load_model_from_string(preceded_by(make_node("Sub", ["window", "mean"], ["start"])))
    model.graph.input.append(onnx.helper.make_tensor_value_info("mean", onnx.TensorProto.FLOAT, [3]))
    return model.SerializeToString()


def reading(source, *nodes, **constants):
    """A small model whose head reads `source` in place of the last output."""
    body, weights = lstm_parts(3, [5])
    body[0].output.append("cell")
    body[1].input[0] = source
    return onnx_bytes([body[0], *nodes, *body[1:]], weights | constants, SHAPE)


REFUSED = {
    "not an ONNX file": b"symbol,price\nAAA,1\n",
    "not an ONNX model": b"",
    "external_data=False": with_external_weights(),
    "'mean', a graph input other than the window": with_a_second_input(),
    "takes 4 inputs, not 3": lstm_model(4),
    "exactly 9 steps, not 6": onnx_bytes(*lstm_parts(3, [5]), [9, 1, 3]),
    "exactly 1 steps, not 6": onnx_bytes(*lstm_parts(3, [5]), [1, "batch", 3]),
    "no output comes from an LSTM": onnx_bytes([make_node("Identity", ["window"], ["score"])], {}, SHAPE),
    "resets its state before": onnx_bytes(*lstm_parts(3, [5], cell="GRU"), SHAPE),
    "LSTM node .* before an LSTM": preceded_by(
        make_node("Max", ["window", "low"], ["clipped"]),
        make_node("Add", ["window", "clipped"], ["start"]),
        low=np.float32(-9),
    ),
    "direction is bidirectional": onnx_bytes(*lstm_parts(3, [5], direction="bidirectional"), SHAPE),
    "direction is reverse": onnx_bytes(*lstm_parts(3, [5], direction="reverse"), SHAPE),
    "are HardSigmoid": onnx_bytes(*lstm_parts(3, [5], activations=["HardSigmoid", "Tanh", "Tanh"]), SHAPE),
    "sets clip": onnx_bytes(*lstm_parts(3, [5], clip=1.0), SHAPE),
    "sets input_forget": onnx_bytes(*lstm_parts(3, [5], input_forget=1), SHAPE),
    "sequence_lens": with_lstm_inputs(lengths=np.int32([4])),
    "initial_h is not zero": with_lstm_inputs(h=np.ones((1, 1, 5), np.float32)),
    "initial_c is not zero": with_lstm_inputs(c=np.ones((1, 1, 5), np.float32)),
    "peepholes": with_lstm_inputs(p=np.ones((1, 15), np.float32)),
    "operator Sin": followed_by(make_node("Sin", ["score"], ["end"])),
    "Div node 'end' .* must be a constant": followed_by(
        make_node("Div", ["unit", "score"], ["end"]), unit=np.float32(1)
    ),
    "divides by 0": preceded_by(make_node("Div", ["window", "by"], ["start"]), by=np.float32([1, 0, 1])),
    "NaN or infinite": followed_by(make_node("Mul", ["score", "bad"], ["end"]), bad=np.float32("nan")),
    "Tanh node .* before an LSTM": preceded_by(make_node("Tanh", ["window"], ["start"])),
    "treats the steps of a window differently": preceded_by(
        make_node("Mul", ["window", "ramp"], ["start"]), ramp=np.float32(range(WINDOW)).reshape(-1, 1, 1)
    ),
    "each step of the window in order": preceded_by(
        make_node("Gather", ["window", "backwards"], ["start"]),
        backwards=np.arange(WINDOW)[::-1],
        shape=[6, 1, 3],
    ),
    "not come from the last of 6 steps": reading(
        "first", make_node("Gather", ["every0", "at"], ["first"]), at=0
    ),
    "only the output of the last LSTM layer": reading("cell"),
    "operator ReduceMean": reading("mean", make_node("ReduceMean", ["every0", "zero"], ["mean"], keepdims=0)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_unsupported_is_refused_by_name(message):
    with pytest.raises(WarptapeError, match=f"model 'score': .*{message}"):
        score(REFUSED[message], np.zeros((WINDOW, 3)))


@pytest.mark.parametrize(
    "model",
    [
        reading("eighth", make_node("Gather", ["every0", "at"], ["eighth"]), at=7),
        preceded_by(
            make_node("Slice", ["window", "back", "far", "zero"], ["start"]), back=[-16], far=[2**62]
        ),
        followed_by(
            make_node("Shape", ["window"], ["steps"], end=1),
            make_node("Cast", ["steps"], ["count"], to=1),
            make_node("Div", ["score", "count"], ["end"]),
        ),
    ],
    ids=["fixed step", "cropped", "divided by length"],
)
def test_a_graph_that_depends_on_its_length_cannot_carry_a_state(model):
    with pytest.raises(WarptapeError, match="depends on the length of its input"):
        score(model, np.zeros((20, 3)), mode="carried")


def test_a_misread_graph_is_caught_by_the_reference_evaluator(monkeypatch):
    monkeypatch.setitem(operators.OPERATORS, "Tanh", operators.OPERATORS["Sigmoid"])
    with pytest.raises(WarptapeError, match="ONNX's reference gives"):
        score(followed_by(make_node("Tanh", ["score"], ["end"])), np.zeros((WINDOW, 3)))

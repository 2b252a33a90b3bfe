"""Networks with random weights, and ONNX Runtime's or their trainers' scores for them."""

import io
import os
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

EXPORTS = Path(__file__).parents[1] / "kernels/models/exports"
EXPORT_WINDOW = 6


def trainers_scores(name):
    """Rows, and what the trainer of the export gives for each from the last of its first window on."""
    trainer, _, model = name.replace("_script", "").replace("_dynamo", "").partition("_")
    with np.load(EXPORTS / f"{trainer}_scores.npz") as saved:
        return saved["rows"].astype(float), saved[model]


def onnx_bytes(nodes, weights, shape, outputs=("score",), opset=20):
    """A graph of these nodes on the input `window`."""
    graph = helper.make_graph(
        nodes,
        "model",
        [helper.make_tensor_value_info("window", TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()],
    )
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", opset)])
    return model.SerializeToString()


def lstm_parts(inputs, units, outputs=1, seed=0, gain=1.5, cell="LSTM", **attributes):
    """Nodes and weights from `window` [time, batch, inputs] to `score`, with a layer per entry of `units`."""
    random = np.random.default_rng(seed)

    def draw(*shape):
        return random.uniform(-gain, gain, shape).astype(np.float32) / np.float32(shape[-1] ** 0.5)

    nodes, weights, below = [], {"zero": [0], "one": [1]}, "window"
    for layer, width in enumerate(units):
        gates = {"LSTM": 4, "GRU": 3}[cell] * width
        own = {f"w{layer}": draw(1, gates, inputs), f"r{layer}": draw(1, gates, width)}
        own[f"b{layer}"] = draw(1, 2 * gates)
        made = [f"every{layer}", f"last{layer}"]
        nodes.append(helper.make_node(cell, [below, *own], made, hidden_size=width, **attributes))
        below, inputs = f"sequence{layer}", width
        nodes.append(helper.make_node("Squeeze", [made[0], "one"], [below]))
        weights |= own
    nodes[-1] = helper.make_node("Squeeze", [made[1], "zero"], ["top"])
    nodes.append(helper.make_node("Gemm", ["top", "head", "head_bias"], ["score"], transB=1))
    return nodes, weights | {"head": draw(outputs, inputs), "head_bias": draw(outputs)}


def lstm_model(inputs, units=(8,), outputs=1, seed=0, gain=1.5):
    return onnx_bytes(*lstm_parts(inputs, units, outputs, seed, gain), ["time", "batch", inputs])


def gru_model(inputs, units=(8,), outputs=1, seed=0, gain=1.5):
    parts = lstm_parts(inputs, units, outputs, seed, gain, "GRU", linear_before_reset=1)
    return onnx_bytes(*parts, ["time", "batch", inputs])


def mlp_model(inputs, units=(8,), outputs=1, seed=0, activation="Relu"):
    """It reads `window` [batch, inputs]."""
    random, nodes, weights, below = np.random.default_rng(seed), [], {}, "window"
    for layer, width in enumerate((*units, outputs)):
        own = {
            f"w{layer}": random.normal(0, inputs**-0.5, (inputs, width)),
            f"b{layer}": random.normal(size=width),
        }
        nodes.append(helper.make_node("Gemm", [below, *own], [f"sums{layer}"]))
        nodes.append(helper.make_node(activation, [f"sums{layer}"], [below := f"active{layer}"]))
        weights, inputs = weights | {name: array.astype(np.float32) for name, array in own.items()}, width
    nodes[-1] = helper.make_node("Identity", nodes[-1].input, ["score"])
    return onnx_bytes(nodes, weights, ["batch", len(weights["w0"])])


def runtime_session(onnx):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime  # making a model does not need it

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(onnx, options)


def runtime_scores(onnx, instruments, inputs, window=None):
    """What ONNX Runtime gives `lstm_model` for each step's window; with no window, for all steps so far."""
    session, seen = runtime_session(onnx), {}
    width = session.run(None, {"window": np.zeros((1, 1, inputs.shape[1]), np.float32)})[0].size
    scores = np.full((len(inputs), width), np.nan, np.float32)
    with np.errstate(over="ignore"):
        inputs = inputs.astype(np.float32)
    for step, (instrument, row) in enumerate(zip(instruments, inputs, strict=True)):
        if np.isfinite(row).all():
            rows = seen.setdefault(instrument, [])
            rows.append(row)
            if len(rows) >= (window or 1):
                scores[step] = session.run(None, {"window": np.array(rows[-(window or 0) :])[:, None]})[0]
    return scores


def exported(torch, forward, *layers, shape=(2, 5, 3), is_dynamic=True, is_training=False, inputs=1):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.ModuleList(layers)

        def forward(self, x, y=None):
            return forward(x, *self.layers)

    model, file = Model().train(is_training), io.BytesIO()
    dynamic = ({0: torch.export.Dim.DYNAMIC},) if is_dynamic else None
    examples = tuple(torch.zeros(shape) for _ in range(inputs))
    torch.export.save(torch.export.export(model, examples, dynamic_shapes=dynamic), file)
    return model, file.getvalue()


def score_rows_on(device, kind, gpu_scorer, monkeypatch):
    """Returns the device of the features. If it is emulated, so is that of this kind's scorers."""
    from support.emulator import EmulatedCuda

    real = kind.open_scorer

    def open_scorer(spec, device):
        if device == "cpu":
            return real(spec, device)
        return gpu_scorer(spec, kind.describe(spec).outputs, EmulatedCuda(batch=gpu_scorer.BATCH))

    if device == "emulated":
        monkeypatch.setattr(kind, "open_scorer", open_scorer)
        monkeypatch.setattr("warptape.stream.models.require_gpu", lambda _: None)
    return device

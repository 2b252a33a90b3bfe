"""Builds a training set, trains an LSTM in PyTorch, exports it, and serves it with equal scores.

    uv run --with torch --with onnxscript python examples/train_lstm.py model.onnx [RECORDING...]

With no recording it uses a simulated market. That is how `configs/demo.onnx` is made. The model is a
demonstration of the steps, and claims no predictive power: what it learns there is the simulator's habits.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import torch
from numpy.lib.stride_tricks import sliding_window_view

import warptape
from warptape.connectors.simulated_market.market import SimulatedMarket

FEATURES = {
    "return_bps": "10000 * log_returns(close)",
    "rsi_scaled": "(rsi(close, 14) - 50) / 50",
    "zscore_clipped": "fill_null(clip(zscore(close, 20), -4, 4), 0)",
    "quote_imbalance": "imbalance",
}
ROWS = {"on": "bar", "bar": "200ms"}
WINDOW, UNITS, EPOCHS, BATCH = 16, 16, 3, 256


class Model(torch.nn.Module):
    """The scaling is part of the model, so the service needs nothing but the file."""

    def __init__(self, windows):
        super().__init__()
        self.register_buffer("mean", windows.mean((0, 1)))
        self.register_buffer("deviation", windows.std((0, 1)))
        self.lstm = torch.nn.LSTM(len(FEATURES), UNITS, batch_first=True)
        self.head = torch.nn.Linear(UNITS, 1)

    def forward(self, window):
        outputs, _ = self.lstm((window - self.mean) / self.deviation)
        return self.head(outputs[:, -1])[:, 0]


def training_set(rows):
    """Each window's inputs, its last row, and the row after, whose return is the label."""
    values = np.column_stack([rows[name] for name in FEATURES]).astype(np.float32)
    instruments = np.char.add(
        *(rows[name].fill_null("").to_numpy().astype(str) for name in ("symbol", "venue"))
    )
    is_complete = np.isfinite(values).all(axis=1)  # the service leaves the other rows out of its windows too
    own_rows = (np.flatnonzero(is_complete & (instruments == name)) for name in np.unique(instruments))
    spans = np.concatenate([sliding_window_view(own, WINDOW + 1) for own in own_rows if len(own) > WINDOW])
    return torch.tensor(values[spans[:, :-1]]), torch.tensor(values[spans[:, -1], 0]), spans


def train(windows, labels):
    model = Model(windows)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(windows)).split(BATCH):
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(windows[batch]), labels[batch]).backward()
            optimizer.step()
    return model.eval().requires_grad_(False)


def export(model, path):
    example = torch.zeros(1, WINDOW, len(FEATURES))
    exported = torch.onnx.export(model, (example,), dynamo=True, verbose=False).model_proto
    for node in exported.graph.node:
        node.ClearField("metadata_props")  # stack traces, with local paths
    onnx.save(exported, path)


def main(path, recordings):
    torch.manual_seed(0)
    rows = warptape.replay(recordings, FEATURES, **ROWS)
    windows, labels, spans = training_set(rows)

    # No row is on both sides of the split: training labels end before the first test window begins.
    times = rows["ts"].to_numpy()
    split = np.quantile(times, 0.8, method="lower")
    is_early, is_late = times[spans[:, -1]] < split, times[spans[:, 0]] >= split
    scale = labels[is_early].std()
    model = train(windows[is_early], labels[is_early] / scale)
    scores, late_labels = model(windows[is_late]), labels[is_late] / scale
    print(f"trained on {is_early.sum():,} windows, tested on {is_late.sum():,} later ones")
    errors = ((guess - late_labels).square().mean() for guess in (scores, 0))
    print("mean squared error: {:.3f}, against {:.3f} for a guess of zero".format(*errors))

    export(model, path)
    options = {"model": path, "model_inputs": list(FEATURES), "model_window": WINDOW}
    served = warptape.replay(recordings, FEATURES, **ROWS, **options)["score"].to_numpy()[spans[is_late, -2]]
    np.testing.assert_allclose(served, scores, atol=1e-5, rtol=0)
    print(
        f"warptape's scores from {path} are within {np.abs(served - scores.numpy()).max():.0e} of PyTorch's"
    )


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        simulated = Path(folder, "simulated.jsonl")
        if not sys.argv[2:]:
            simulated.write_bytes(b"\n".join(SimulatedMarket(symbols=100).frames(150_000)))
        main(sys.argv[1], sys.argv[2:] or simulated)

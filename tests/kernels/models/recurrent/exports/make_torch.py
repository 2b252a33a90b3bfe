"""Writes the PyTorch exports in this folder. Needs torch, onnx and onnxscript."""

from pathlib import Path

import onnx
import torch
from torch import nn

FOLDER = Path(__file__).parent
WINDOW, INPUTS, UNITS = 6, 3, 5


class BatchFirst(nn.Module):
    """Scaled inputs, two layers, and a deep head on the last step."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.tensor([0.5, -1.0, 2.0]))
        self.register_buffer("deviation", torch.tensor([2.0, 0.5, 3.0]))
        self.lstm = nn.LSTM(INPUTS, UNITS, 2, batch_first=True, dropout=0.1)
        self.head = nn.Sequential(nn.Linear(UNITS, 8), nn.ReLU(), nn.Linear(8, 1))

    def forward(self, window):
        outputs, _ = self.lstm((window - self.mean) / self.deviation)
        return self.head(outputs[:, -1]).squeeze(-1)


class TimeFirst(nn.Module):
    """Three layers, read through the final state, with class probabilities."""

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(INPUTS, UNITS, 3)
        self.head = nn.Sequential(nn.LayerNorm(UNITS), nn.Linear(UNITS, 3), nn.Softmax(-1))

    def forward(self, window):
        _, (final, _) = self.lstm(window)
        return self.head(final[-1])


class TwoHeads(nn.Module):
    """A projection, layers of two widths, and two outputs."""

    def __init__(self):
        super().__init__()
        self.project = nn.Linear(INPUTS, 4)
        self.lower = nn.LSTM(4, 7, batch_first=True)
        self.upper = nn.LSTM(7, UNITS, batch_first=True, bias=False)
        self.size = nn.Sequential(nn.Linear(UNITS, 4), nn.GELU(), nn.Linear(4, 1), nn.Softplus())
        self.side = nn.Sequential(nn.BatchNorm1d(UNITS), nn.SiLU(), nn.Linear(UNITS, 2), nn.LogSoftmax(1))

    def forward(self, window):
        _, (final, _) = self.upper(self.lower(self.project(window))[0])
        return self.size(final.squeeze(0)), self.side(final.squeeze(0))


class Stateful(nn.Module):
    """Takes its state and returns it, as models that are served step by step do."""

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(INPUTS, UNITS, 2, batch_first=True)
        self.head = nn.Linear(UNITS, 1)

    def forward(self, window, hidden, cell):
        outputs, (hidden, cell) = self.lstm(window, (hidden, cell))
        return torch.tanh(self.head(outputs))[:, -1], hidden, cell


def export(name, model, example, batch_axis=None):
    for exporter, dynamo in (("script", False), ("dynamo", True)):
        path = FOLDER / f"torch_{exporter}_{name}.onnx"
        options = {"input_names": ["window"], "dynamo": dynamo, "external_data": False}
        if batch_axis is not None:
            options["dynamic_axes"] = {"window": {batch_axis: "batch"}}
        torch.onnx.export(model.eval(), example, path, **options)
        exported = onnx.load(path)
        for node in exported.graph.node:
            node.ClearField("metadata_props")  # stack traces, with local paths
        onnx.save(exported, path)


def main():
    torch.manual_seed(0)
    export("batch_first", BatchFirst(), (torch.randn(2, WINDOW, INPUTS),), batch_axis=0)
    export("time_first", TimeFirst(), (torch.randn(WINDOW, 1, INPUTS),))
    export("two_heads", TwoHeads(), (torch.randn(2, WINDOW, INPUTS),), batch_axis=0)
    state = [torch.zeros(2, 1, UNITS) for _ in range(2)]
    export("stateful", Stateful(), (torch.randn(1, WINDOW, INPUTS), *state))


if __name__ == "__main__":
    main()

"""The three model shapes of the LSTM benchmarks, with random weights, and their PyTorch twins."""

from functools import cache

import numpy as np

from support.models import lstm_model
from warptape.kernels.models.recurrent.importer.model import import_model

SHAPES = {"small": (128, (96,) * 2, 64), "medium": (192, (160,) * 3, 96), "large": (512, (736,) * 4, 128)}
"""Inputs, units of each layer, and window."""


def onnx_of(shape):
    """With smaller weights, scores would hardly depend on the inputs, and errors would look too good."""
    return lstm_model(*SHAPES[shape][:2], gain=3.5)


@cache
def network_of(shape):
    return import_model(onnx_of(shape), SHAPES[shape][0], window=2).network


def torch_twin(shape, dtype, is_packed=False):
    """A function from [window, batch, inputs] to scores, on the GPU through cuDNN.

    For narrow layers PyTorch asks for cuDNN's persistent kernels, unless the windows are a packed sequence.
    """
    import torch

    network = network_of(shape)
    lstm = torch.nn.LSTM(network.inputs, network.units, len(network.layers)).requires_grad_(False)
    for layer, (input_weights, recurrent_weights, input_bias, recurrent_bias) in zip(
        network.layers, lstm.all_weights, strict=True
    ):
        for target, source in zip((input_weights, recurrent_weights, input_bias), layer, strict=True):
            reordered = source[..., [0, 2, 3, 1], :].reshape(*source.shape[:-2], -1)
            target.copy_(torch.from_numpy(np.ascontiguousarray(reordered.T)))
        recurrent_bias.zero_()
    lstm = lstm.to("cuda", dtype).eval()
    weights, bias = (torch.tensor(part, device="cuda", dtype=dtype) for part in network.head[0][1:3])

    @torch.inference_mode()
    def score(windows):
        if is_packed:
            batch_sizes = torch.full(windows.shape[:1], windows.shape[1])
            windows = torch.nn.utils.rnn.PackedSequence(windows.flatten(0, 1), batch_sizes)
        return lstm(windows)[1][0][-1] @ weights + bias

    return score

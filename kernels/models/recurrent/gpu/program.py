"""What both GPU paths need: the card, and weights in its memory."""

from typing import Any

import cupy
import numpy as np
from numpy.typing import NDArray

from warptape.kernels.models.recurrent.gpu.source import Card, NetworkLayout


def current_card() -> Card:
    device = cupy.cuda.Device()
    sizes = device.attributes["MultiProcessorCount"], device.attributes["MaxSharedMemoryPerBlockOptin"]
    return Card(int(device.compute_capability), *sizes)


def upload_model(layout: NetworkLayout, weights: NDArray) -> list[Any]:
    """The arrays of `Model` in `runs.cu`."""
    bias = np.stack([layer.bias for layer in layout.layers()])
    parts = layout.network.scaling(limit=1e30), weights, bias, layout.head_weights
    return [cupy.asarray(part) for part in parts]

"""An imported model: input scaling, any stacked recurrent layers, and a head of dense stages."""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warptape.kernels.array_types import Floats, Floats32

GATES = 4
"""Input, output, forget and candidate, in ONNX's order.

A GRU's are update, reset, and the two parts of its candidate: that from its state, and that from its input.
"""


class Activation(IntEnum):
    """What a stage applies to its sums. Those from SOFTMAX on read the whole vector."""

    NONE = 0
    CLIP = 1  # between alpha and beta
    LEAKY_RELU = 2
    ELU = 3
    TANH = 4
    SIGMOID = 5
    SOFTPLUS = 6
    ERF = 7
    EXP = 8
    POSITIVE = 9  # 1 above zero, else 0
    PRODUCT = 10  # multiplies the first half by the second
    SOFTMAX = 11
    LOG_SOFTMAX = 12
    NORMALISE = 13  # to mean 0 and variance 1, with alpha added to the variance


class Layer(NamedTuple):
    input_weights: NDArray  # [inputs, GATES, units]
    recurrent_weights: NDArray  # [units, GATES, units]
    bias: NDArray  # [GATES, units]


class HeadStage(NamedTuple):
    """A dense layer of the head.

    The head works on one vector, which starts as the top layer's output, or else as the inputs. Each stage
    reads the values from `source` on, and appends its own. The last stage's values are the scores.
    """

    source: int
    weights: NDArray  # [inputs, outputs]
    bias: NDArray
    activation: Activation = Activation.NONE
    alpha: float = 0.0
    beta: float = 0.0


STAGE = np.dtype(
    [(name, np.int32) for name in ("source", "inputs", "target", "outputs", "weights", "activation")]
    + [("alpha", np.float32), ("beta", np.float32)]
)
"""A stage as kernels read it. `weights` is the offset of [outputs, inputs] weights, then the biases."""


@dataclass(frozen=True)
class Network:
    centre: Floats32
    scale: Floats32
    """The first layer reads (input - centre) * scale."""
    layers: tuple[Layer, ...]
    head: tuple[HeadStage, ...]
    bounds: Floats
    """The least and the greatest of each input, to which it is clipped before all else."""
    is_gru: tuple[bool, ...]
    """For each layer. The others are LSTMs."""

    @property
    def inputs(self) -> int:
        return len(self.centre)

    @property
    def units(self) -> int:
        """The width of the widest layer."""
        return max(layer.bias.shape[1] for layer in self.layers)

    @property
    def outputs(self) -> int:
        return len(self.head[-1].bias)

    def scaling(self, limit: float) -> Floats32:
        """For each input, its centre and scale, and the least and greatest that it may be once scaled."""
        bounds = np.sort((self.bounds - self.centre) * self.scale, axis=0).clip(-limit, limit)
        return np.column_stack([self.centre, self.scale, *bounds]).astype(np.float32)

    def padded_layers(self, inputs: int, units: int) -> list[Layer]:
        """The layers, all widened to `units` with units that stay at zero."""
        return [
            Layer(
                padded(layer.input_weights, units if index else inputs, GATES, units),
                padded(layer.recurrent_weights, units, GATES, units),
                padded(layer.bias, GATES, units),
            )
            for index, layer in enumerate(self.layers)
        ]

    def packed_head(self) -> tuple[NDArray, Floats32]:
        """The STAGE table, and the weights that it points into."""
        stages = np.zeros(len(self.head), STAGE)
        target = self.layers[-1].bias.shape[1] if self.layers else self.inputs
        offset = 0
        for index, (source, weights, bias, *activation) in enumerate(self.head):
            stages[index] = (source, len(weights), target, len(bias), offset, *activation)
            target += len(bias)
            offset += weights.size + bias.size
        parts = [part for stage in self.head for part in (stage.weights.T.ravel(), stage.bias)]
        return stages, np.concatenate(parts).astype(np.float32)


def padded(array: NDArray, *shape: int) -> Floats32:
    result = np.zeros(shape, np.float32)
    result[tuple(slice(size) for size in array.shape)] = array
    return result


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple

"""Runs dense layers on one core."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warptape.kernels.array_types import Floats, Ints32
from warptape.kernels.features.spec import ModelSpec
from warptape.kernels.models.description import (
    RECURRENT_KEYS,
    UnsupportedError,
    refuse_keys,
    refuse_runtime_keys,
)
from warptape.kernels.models.file_scorer import FileScorer
from warptape.kernels.models.recurrent.head import Head, head_of, run_head
from warptape.kernels.models.recurrent.importer.model import import_dense
from warptape.kernels.models.recurrent.runs import is_valid
from warptape.kernels.models.scoring import COUNT, PromptSteps
from warptape.kernels.native.jit import lean_kernel
from warptape.kernels.native.stages import FINISHED, UNFINISHED, Stage, stage_over

_PROMPT_PRODUCTS_MAX = 8_000_000
"""About 2 ms."""


class DenseNetwork(NamedTuple):
    head: Head
    bounds: Floats
    takes_float32: int
    outputs: int


class CpuDenseScorer(FileScorer):
    def _load(self, spec: ModelSpec) -> None:
        network = checked_network(spec)
        self._check_outputs(network.outputs)
        self._network = network

    def score(self, instruments: Ints32, inputs: Floats) -> Floats:
        if inputs.shape != (len(instruments), len(self._spec.inputs)):
            raise ValueError(f"{len(instruments)} steps cannot have inputs of shape {inputs.shape}")
        return _scores(self._network, inputs)

    def stage(self, steps: PromptSteps, instrument_count: int) -> Stage:
        steps_max = _PROMPT_PRODUCTS_MAX // len(self._network.head.weights)
        return stage_over(_score_promptly, (steps, steps_max, self._network))


def checked_network(spec: ModelSpec) -> DenseNetwork:
    """What a kernel needs, once the CPU's has scored the example rightly."""
    imported = import_dense(spec.onnx, len(spec.inputs))
    refuse_runtime_keys(spec)
    refuse_keys(spec, RECURRENT_KEYS, "it reads one row at a time, in float64")
    read, takes_float32 = imported.network, int(imported.example_type == np.float32)
    network = DenseNetwork(head_of(read, np.float64), read.bounds, takes_float32, read.outputs)
    if disagreement := imported.disagreement(_scores(network, imported.example)[0]):
        raise UnsupportedError(disagreement)
    return network


def _scores(network: DenseNetwork, inputs: Floats) -> Floats:
    scores = np.empty((len(inputs), network.outputs))
    _score(network, np.ascontiguousarray(inputs, np.float64), scores, len(inputs))
    return scores


@lean_kernel
def _score_promptly(parts: Any, _step_count: int) -> int:
    steps, steps_max, own = parts[0]
    if steps.progress[COUNT] > steps_max:
        return UNFINISHED
    _score(own, steps.inputs, steps.scores, steps.progress[COUNT])
    return FINISHED


@lean_kernel
def _score(network: DenseNetwork, inputs: NDArray, scores: NDArray, count: int) -> None:
    head, bounds, takes_float32, outputs = network
    vector = head.vector
    for step in range(count):
        has_inputs = is_valid(inputs, step)
        if has_inputs:
            for column in range(inputs.shape[1]):
                value = (
                    np.float64(np.float32(inputs[step, column])) if takes_float32 else inputs[step, column]
                )
                vector[column] = min(max(value, bounds[0, column]), bounds[1, column])
            run_head(head)
        for column in range(outputs):
            score = vector[len(vector) - outputs + column]
            scores[step, column] = score if has_inputs and abs(score) < np.inf else np.nan

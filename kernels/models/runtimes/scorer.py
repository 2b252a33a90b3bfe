"""Keeps each instrument's window, and has another runtime score it.

The runtimes choose their kernels by a batch's shape, so its size changes a score's last bits. That may be in
one row of a hundred, which no trial would show. So each window has a call to itself, unless `batch` is set.
"""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warptape.kernels.array_types import Floats, Ints32
from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.spec import ModelSpec
from warptape.kernels.growth import grown
from warptape.kernels.models.description import (
    Description,
    UnsupportedError,
    check_window,
    inputs_of,
    refuse_keys,
)
from warptape.kernels.models.file_scorer import FileScorer
from warptape.kernels.models.runtimes.fitting import fit
from warptape.kernels.models.runtimes.graph import FittedGraph, Graph
from warptape.kernels.models.scoring import naming_model

logger = logging.getLogger(__name__)


def describe_graph(spec: ModelSpec, graph: Graph) -> Description:
    _, layout, _, outputs = fitted_graph(spec, graph)
    inputs, runtime = inputs_of(spec, graph.input_names), f"{graph.runtime} on {layout}"
    return Description(inputs, layout.window, outputs, runtime, graph.gpu_obstacle)


def fitted_graph(spec: ModelSpec, graph: Graph) -> FittedGraph:
    refuse_keys(spec, ["mode", "resident"], f"{graph.runtime} runs it as its file stands", UnsupportedError)
    check_window(spec)
    return fit(graph, len(inputs_of(spec, graph.input_names)), spec.window, spec.tolerance, spec.time_axis)


def refitted_graph(spec: ModelSpec, graph: Graph) -> FittedGraph:
    """For a scorer whose window is settled."""
    fitted = fitted_graph(spec, graph)
    if fitted.layout.window != spec.window:
        raise WarptapeError("the new file reads a window, and the old one a single row")
    return fitted


class RuntimeScorer(FileScorer):
    def __init__(self, spec: ModelSpec, load_graph: Callable[[ModelSpec], Graph]) -> None:
        self._load_graph = load_graph
        with naming_model(spec.name):
            inputs, window, outputs, *_ = describe_graph(spec, load_graph(spec))
        self._steps = np.zeros(0, np.int64)
        self._windows = np.zeros((0, window, len(inputs)), np.float32)
        """By instrument, with the oldest row first."""
        self._failures = 0
        if spec.precision != "fp32":
            logger.warning("Model %r: the CPU has no %s; stepping up to fp32", spec.name, spec.precision)
        super().__init__(replace(spec, window=window), outputs)

    def _load(self, spec: ModelSpec) -> None:
        fitted = refitted_graph(spec, self._load_graph(spec))
        self._check_outputs(fitted.outputs)
        self._fitted, self._batch = fitted, min(spec.batch, fitted.layout.fixed_batch or spec.batch)

    def score(self, instruments: Ints32, inputs: Floats) -> Floats:
        scores = np.full((len(inputs), self.outputs), np.nan)
        due = self._due_windows(instruments, inputs)
        while batch := dict(islice(due, self._batch)):
            scores[list(batch)] = self._scores_or_nulls(np.array(list(batch.values())))
        return np.where(np.isfinite(scores), scores, np.nan)

    def forget(self, instrument: int) -> None:
        self._steps[instrument : instrument + 1] = 0

    def snapshot(self) -> dict[str, NDArray[Any]]:
        count = len(np.trim_zeros(self._steps, "b"))
        return super().snapshot() | {
            "steps": self._steps[:count].copy(),
            "windows": self._windows[:count].copy(),
        }

    def restore(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        super().restore(arrays)
        if self._spec.window:
            self._steps, self._windows = arrays["steps"].copy(), arrays["windows"].copy()

    def _due_windows(self, instruments: Ints32, inputs: Floats) -> Iterator[tuple[int, NDArray[Any]]]:
        """Take the steps in, and give each that is to be scored, with its window."""
        with np.errstate(over="ignore"):
            steps = np.flatnonzero(np.isfinite(inputs.astype(np.float32)).all(axis=1)).tolist()
        if not self._spec.window:
            yield from ((step, inputs[step, None]) for step in steps)
            return
        if (needed := int(instruments.max(initial=-1)) + 1) > len(self._steps):
            capacity = max(needed, len(self._steps) * 3 // 2)
            self._steps, self._windows = grown(self._steps, capacity), grown(self._windows, capacity)
        for step, instrument in zip(steps, instruments[steps].tolist(), strict=True):
            window = self._windows[instrument]
            window[:-1], window[-1] = window[1:], inputs[step]
            self._steps[instrument] += 1
            if self._steps[instrument] >= len(window):
                yield step, window.copy()

    def _scores_or_nulls(self, windows: Floats) -> Floats:
        """A graph may fail on one row, as on an index beyond an embedding. That stops no stream."""
        try:
            return self._fitted.score(windows)
        except WarptapeError as error:
            if len(windows) > 1:
                return np.concatenate([self._scores_or_nulls(window[None]) for window in windows])
            self._failures += 1
            if self._failures.bit_count() == 1:
                name = self._spec.name
                logger.warning("the model %r gave a null for failure %d: %s", name, self._failures, error)
            return np.full((1, self.outputs), np.nan)

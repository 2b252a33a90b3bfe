"""Keeps each instrument's window on the GPU, where another runtime reads it.

Every call has the same size, whatever has arrived. So the runtime always takes the same kernels, and a
score does not depend on its batch.
"""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from importlib.resources import files
from typing import Any

import cupy
import numpy as np
from numpy.typing import NDArray

from warptape.kernels.array_types import Floats, Ints32
from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.spec import ModelSpec
from warptape.kernels.growth import grown
from warptape.kernels.models.file_scorer import FileScorer
from warptape.kernels.models.gpu import STEP_UP, constants
from warptape.kernels.models.gpu.launching import compile_kernel
from warptape.kernels.models.gpu.ports import PortFeed
from warptape.kernels.models.runtimes.fitting import difference, trial_windows
from warptape.kernels.models.runtimes.graph import FittedGraph, Graph
from warptape.kernels.models.runtimes.scorer import fitted_graph, refitted_graph
from warptape.kernels.models.runtimes.window_plan import plan_windows
from warptape.kernels.models.scoring import DevicePorts, naming_model

logger = logging.getLogger(__name__)

Capture = Callable[[bytes, tuple[int, ...], str, Any], Graph]
"""From a file, the shape of its input, a precision and a stream, to a graph that runs on CuPy's arrays."""

CALL_SIZE = 256
_TRIAL_WINDOWS = 16
_PART_BYTES = 8 << 20
_THREADS = (256,)


class GpuRuntimeScorer(FileScorer):
    def __init__(self, spec: ModelSpec, load_graph: Callable[[ModelSpec], Graph], capture: Capture) -> None:
        self._load_graph, self._capture = load_graph, capture
        with naming_model(spec.name):
            fitted = fitted_graph(spec, load_graph(spec))
        self._shape = window, width = fitted.layout.window or 1, len(spec.inputs)
        source = (
            constants({"WINDOW": window, "INPUTS": width}) + (files(__package__) / "windows.cu").read_text()
        )
        self._lay_out = compile_kernel(source, "lay_out")
        self._stream = cupy.cuda.Stream(non_blocking=True)
        self._steps = np.zeros(0, np.int64)
        with self._stream:
            self._windows = cupy.zeros((0, *self._shape), np.float32)
            scores = cupy.empty((_PART_BYTES // (4 * (width + fitted.outputs)), fitted.outputs), np.float32)
        self._feed = PortFeed(width, scores, self._stream)
        super().__init__(replace(spec, window=fitted.layout.window), fitted.outputs)

    def _load(self, spec: ModelSpec) -> None:
        on_cpu = refitted_graph(spec, self._load_graph(spec))
        self._check_outputs(on_cpu.outputs)
        call_size = on_cpu.layout.fixed_batch or (spec.batch if spec.batch > 1 else CALL_SIZE)
        layout = on_cpu.layout._replace(fixed_batch=call_size)
        with self._stream:
            call = cupy.zeros((layout.fixed_batch, *self._shape), np.float32)
            self._fitted = self._closest(spec, on_cpu, on_cpu._replace(layout=layout), call)
        self._call = call

    def _closest(self, spec: ModelSpec, on_cpu: FittedGraph, wanted: FittedGraph, call: Any) -> FittedGraph:
        """In the first precision from the one that was asked for whose scores are near enough the CPU's."""
        windows = trial_windows(min(_TRIAL_WINDOWS, len(call)), *self._shape)
        call[: len(windows)] = cupy.asarray(windows, np.float32)
        exact, shape = on_cpu.score(windows), wanted.layout.arranged(call).shape
        precision: str = "bf16" if spec.precision == "fp8" else spec.precision
        while True:
            fitted = wanted._replace(graph=self._capture(spec.onnx, shape, precision, self._stream))
            error = difference(cupy.asnumpy(fitted.score(call)[: len(windows)]), exact)
            finding = f"{precision} on the GPU differs from the CPU by {error:.2g}"
            if error <= spec.tolerance:
                logger.info("Model %r: %s", spec.name, finding)
                return fitted
            finding += f", over the tolerance of {spec.tolerance:g}"
            if precision not in STEP_UP:
                raise WarptapeError(f'{finding}: set its device to "cpu"')
            logger.warning("Model %r: %s; stepping up to %s", spec.name, finding, STEP_UP[precision])
            precision = STEP_UP[precision]

    def score(self, instruments: Ints32, inputs: Floats) -> Floats:
        scores, feed = np.empty((len(inputs), self.outputs)), self._feed
        with np.errstate(over="ignore"):
            rows = inputs.astype(np.float32, order="C")
        for start in range(0, len(rows), len(feed.scores)):
            part = slice(start, start + len(feed.scores))
            count = len(rows[part])
            with self._stream:
                feed.inputs[:count].set(rows[part])
                feed.scores[:count].fill(np.nan)
                self._score_taken(instruments[part], rows[part])
                scores[part] = feed.scores[:count].get()
        return scores

    def score_ports(self, ports: DevicePorts, instruments: Ints32) -> None:
        self._feed.score(ports, instruments, self.version, self._score_taken)

    def forget(self, instrument: int) -> None:
        self._steps[instrument : instrument + 1] = 0

    def snapshot(self) -> dict[str, NDArray[Any]]:
        window = self._spec.window
        count = len(np.trim_zeros(self._steps, "b")) if window else 0
        with self._stream:
            windows = self._windows[:count].get()[:, :window]
        return super().snapshot() | {"steps": self._steps[:count].copy(), "windows": windows}

    def restore(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        super().restore(arrays)
        if self._spec.window:
            with self._stream:
                self._steps, self._windows = arrays["steps"].copy(), cupy.asarray(arrays["windows"])

    def _score_taken(self, instruments: Ints32, marks: NDArray[Any]) -> None:
        """From the feed's inputs to its scores. A step is left out unless its row of `marks` is finite."""
        if (needed := int(instruments.max()) + 1) > len(self._steps):
            capacity = max(needed, len(self._steps) * 3 // 2)
            self._steps, self._windows = grown(self._steps, capacity), grown(self._windows, capacity, cupy)
        steps, call = np.flatnonzero(np.isfinite(marks).all(axis=1)), self._call
        if not len(steps):
            return
        plan = plan_windows(instruments, steps, self._steps, self._shape[0], len(call))
        order, due, due_steps, kept = map(cupy.asarray, plan)
        sources = self._windows, self._feed.inputs, order
        for start in range(0, len(due), len(call)):
            part = due[start : start + len(call)]
            self._lay_out((len(part),), _THREADS, (call, *sources, part))
            scores = self._fitted.score(call)[: len(part)]
            self._feed.scores[due_steps[start : start + len(part)]] = _finite_or_null(scores)
        self._lay_out((len(kept),), _THREADS, (self._windows, *sources, kept))


_finite_or_null = cupy.ElementwiseKernel("float64 x", "float32 y", 'y = isfinite(x) ? x : nanf("")')

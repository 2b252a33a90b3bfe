"""Feeds a model from features that are on the same GPU. The host learns only which steps are valid."""

from collections.abc import Callable
from importlib.resources import files
from typing import Any

import cupy
import numpy as np
from numpy.typing import NDArray

from warptape.kernels.array_types import Floats, Ints32
from warptape.kernels.models.gpu.launching import address, compile_kernel, mapped
from warptape.kernels.models.scoring import NOT_SCORED, DevicePorts

_THREADS = (128,)
_BLOCK_STEPS = 32
_PORTS = np.dtype([(name, np.uint64) for name in ("values", "rows", "columns", "width", "inputs", "outputs")])

ScoreTaken = Callable[[Ints32, Floats], None]
"""From instruments, and a column of references to rows of `inputs`, to the same rows of `scores`."""


class PortFeed:
    def __init__(self, input_count: int, scores: Any, stream: Any) -> None:
        """`scores` has a row for each step that is taken at once."""
        self.scores, self._stream = scores, stream
        steps_max, self._output_count = scores.shape
        with stream:
            self.inputs = cupy.empty((steps_max, input_count), np.float32)
            self._columns = cupy.empty(input_count + self._output_count + 1, np.int32)
        self._columns_held: tuple[int, ...] = ()
        self._rows = mapped(steps_max, np.int32)
        self._references = mapped(steps_max, np.float64)
        self._moves = mapped(2 * steps_max, np.int32).reshape(-1, 2)
        source = (files(__package__) / "ports.cu").read_text()
        self._take, self._give, self._copy = (
            compile_kernel(source, name) for name in ("take_inputs", "give_scores", "copy_rows")
        )

    def score(self, ports: DevicePorts, instruments: Ints32, version: int, score_taken: ScoreTaken) -> None:
        if ports.columns != self._columns_held:
            self._columns.set(np.array(ports.columns, np.int32), self._stream)
            self._stream.synchronize()
            self._columns_held = ports.columns
        sizes = ports.width, self.inputs.shape[1], self._output_count
        on_device = np.array([(ports.address, address(self._rows), address(self._columns), *sizes)], _PORTS)
        for start in range(0, len(instruments), len(self._rows)):
            own, rows = (each[start : start + len(self._rows)] for each in (instruments, ports.rows))
            is_scored = own != NOT_SCORED
            count = int(is_scored.sum())
            self._rows[:count], self._rows[count : len(own)] = rows[is_scored], rows[~is_scored]
            with self._stream:
                if count:
                    targets = self.inputs, address(self.scores), address(self._references), np.int32(count)
                    self._take((-(-count // _BLOCK_STEPS),), _THREADS, (on_device, *targets))
                    self._stream.synchronize()
                    score_taken(own[is_scored], self._references[:count].reshape(-1, 1))
                results = address(self.scores), np.int32(count), np.int32(len(own)), np.float64(version)
                self._give((-(-len(own) // _THREADS[0]),), _THREADS, (on_device, *results))
            self._stream.synchronize()

    def copy_inputs(self, target: Any, target_rows: NDArray[Any], references: NDArray[Any]) -> None:
        """Within `score_taken`, at most once."""
        if count := len(references):
            self._moves[:count, 0], self._moves[:count, 1] = target_rows, references
            arguments = target, self.inputs, address(self._moves), np.int64(self.inputs.shape[1])
            self._copy((count,), _THREADS, arguments, stream=self._stream)

"""A model that another runtime has loaded, and how windows go into it and scores come out."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warptape.kernels.array_types import Floats
from warptape.kernels.errors import WarptapeError

_AXIS_NAMES = {"b": "batch", "t": "time", "i": "inputs", "1": "1"}


class Graph(NamedTuple):
    runtime: str
    sizes: tuple[int, ...]
    """Of its input, with 0 for dynamic axes. Empty if the file does not say."""
    run: Callable[[Floats], list[NDArray[Any]]]
    """From its input to its outputs. It raises whatever the runtime does."""
    input_names: tuple[str, ...] = ()
    gpu_obstacle: str = ""

    def scores(self, given: Floats) -> list[NDArray[Any]]:
        """Its outputs, without a classifier's labels. Two classes give one score, the second's."""
        try:
            with np.errstate(all="ignore"):
                outputs = [np.atleast_1d(output) for output in self.run(given)]
        except Exception as error:  # the runtimes' own errors share no class
            raise WarptapeError(f"{self.runtime} cannot run it: {in_one_line(error)}") from None
        scores = [output for output in outputs if output.dtype.kind == "f"]
        pairs = sum(output.shape[1:] == (2,) for output in outputs)  # a pair of labels is of two targets
        if len(scores) == pairs == 1 < len(outputs) and scores[0].shape[1:] == (2,):
            return [scores[0][:, 1]]
        return scores or [output for output in outputs if output.dtype.kind in "biu"]


class Layout(NamedTuple):
    axes: str
    """Of the graph's input, in order: b is the batch, t time, i the inputs, and 1 a single channel."""
    window: int
    """0 for a graph that reads one row."""
    fixed_batch: int
    """0 for a graph that takes any."""

    def __str__(self) -> str:
        return f"[{', '.join(_AXIS_NAMES[axis] for axis in self.axes)}]"

    def arranged(self, windows: Floats) -> Floats:
        """From [batch, time, inputs]. A fixed batch is filled up with copies."""
        if len(windows) < self.fixed_batch:
            windows = np.resize(windows, (self.fixed_batch, *windows.shape[1:]))
        sizes = dict(zip("bti1", (*windows.shape, 1), strict=True))
        order = sorted(range(3), key=lambda axis: self.axes.find("bti"[axis]))
        return windows.transpose(order).reshape([sizes[axis] for axis in self.axes])


class FittedGraph(NamedTuple):
    graph: Graph
    layout: Layout
    batch_axes: tuple[int, ...]
    """Of each output."""
    outputs: int

    def score(self, windows: Floats) -> Floats:
        """From [batch, time, inputs] to [batch, outputs]."""
        count = self.layout.fixed_batch or len(windows)
        outputs = self.graph.scores(self.layout.arranged(windows))
        if sum(output.size for output in outputs) != count * self.outputs:
            raise WarptapeError(f"it does not always give {self.outputs} scores")
        by_window = (
            (np.moveaxis(output, axis, 0) if axis else output).reshape(count, -1)
            for output, axis in zip(outputs, self.batch_axes, strict=True)
        )
        return np.concatenate(list(by_window), axis=1, dtype=np.float64)[: len(windows)]


def in_one_line(error: Exception) -> str:
    return f"{' '.join(str(error).split()) or type(error).__name__:.400}"

"""Finds which axes of a graph's input are which, and tries whether a score depends on its batch.

A file gives only sizes, so each order of axes that fits them is run. A wrong one mixes the windows up.
"""

from functools import lru_cache
from itertools import count

import numpy as np

from warptape.kernels.array_types import Floats
from warptape.kernels.errors import WarptapeError
from warptape.kernels.models.description import NEEDS_WINDOW, WINDOW_MAX
from warptape.kernels.models.runtimes.graph import FittedGraph, Graph, Layout

_AXES = ("bi", "i", "ti", "bti", "tbi", "bit", "b1ti", "bti1", "b1it")
"""In order of preference."""
_TRIAL_WINDOWS = 7
_NOISE_MAX = 1e-5
"""Of a score, between runs of one shape. A CPU has none, but a GPU's sums may come in any order."""
_VALUES_MAX, _OUTPUTS_MAX = 2**26, 4096


@lru_cache(maxsize=4)  # a start asks several times, and a swap is checked before ticks wait for it
def fit(graph: Graph, width: int, window: int, tolerance: float, time_axis: str | None) -> FittedGraph:
    """For rows of `width` inputs. A `window` of 0 is taken from the graph."""
    errors = []
    for axes, sizes in _readings(graph, width):
        if time_axis and time_axis != _time_axis_of(axes):
            continue
        try:
            fitted = _tried(graph, _layout(axes, sizes, window), width, tolerance)
        except WarptapeError as error:
            errors.append(error)
            continue
        if window and "t" not in axes:
            raise WarptapeError("it reads one row at a time: leave out its window")
        if fitted.layout.window == width > 1 and not time_axis:
            raise WarptapeError(
                "it has as many inputs as steps, so its shape cannot tell which is which: set its time_axis "
                'to "first" for [time, inputs], or to "last" for [inputs, time]'
            )
        return fitted
    raise errors[0] if errors else WarptapeError(f"its input has no time_axis that is {time_axis}")


def _time_axis_of(axes: str) -> str | None:
    return None if "t" not in axes else "first" if axes.index("t") < axes.index("i") else "last"


def _readings(graph: Graph, width: int) -> list[tuple[str, dict[str, int]]]:
    """The orders of axes that have a place for the inputs, each with its sizes by axis."""
    readings = []
    for axes in _AXES:
        if len(declared := graph.sizes or (0,) * len(axes)) == len(axes):
            sizes = dict(zip(axes, declared, strict=True))
            takes_any_width = not sizes["i"] and max(declared) <= 1
            if (sizes["i"] == width or takes_any_width) and sizes.get("1", 1) <= 1:
                readings.append((axes, sizes))
    if not readings:
        shape = ", ".join(str(size or "any") for size in graph.sizes)
        raise WarptapeError(f"it does not take rows of {width} inputs: the shape of its input is [{shape}]")
    return sorted(readings, key=lambda reading: reading[1].get("b", 2) > 1)  # most batches are free, or 1


def _layout(axes: str, sizes: dict[str, int], window: int) -> Layout:
    if "t" not in axes:
        return Layout(axes, 0, sizes.get("b", 1))
    steps = sizes["t"]
    if not window and (steps <= 1 or "b" not in axes):  # these may as well be a batch
        raise WarptapeError(NEEDS_WINDOW)
    if window and steps not in (0, window):
        raise WarptapeError(f"it was exported for a window of exactly {steps} steps, not {window}")
    if steps > WINDOW_MAX:
        raise WarptapeError(f"its window of {steps} steps is over the limit of {WINDOW_MAX}")
    return Layout(axes, window or steps, sizes.get("b", 1))


def _tried(graph: Graph, layout: Layout, width: int, tolerance: float) -> FittedGraph:
    steps = layout.window or 1
    batch = layout.fixed_batch or next(size for size in count(_TRIAL_WINDOWS) if size not in (steps, width))
    if batch * steps * width > _VALUES_MAX:
        raise WarptapeError(f"its input is over the limit of {_VALUES_MAX:,} values")
    windows = trial_windows(batch, steps, width)
    outputs = graph.scores(layout.arranged(windows))
    if batch > 1 and not all(batch in output.shape for output in outputs):
        raise _mixes_rows(layout, "an output has no axis for the batch")
    if not 1 <= (score_count := sum(output.size for output in outputs) // batch) <= _OUTPUTS_MAX:
        raise WarptapeError(f"it gives {score_count:,} scores, and may give from 1 to {_OUTPUTS_MAX:,}")
    batch_axes = tuple(output.shape.index(batch) if batch > 1 else 0 for output in outputs)
    fitted = FittedGraph(graph, layout, batch_axes, score_count)
    _check_independence(fitted, windows, tolerance)
    return fitted


def trial_windows(count: int, steps: int, width: int) -> Floats:
    """From 0 to 1, which suits logarithms and indices too, and with a range of its own for each window."""
    random = np.random.default_rng(0)
    return random.random((count, steps, width)) * random.uniform(0.1, 1, (count, 1, 1))


def _check_independence(fitted: FittedGraph, windows: Floats, tolerance: float) -> None:
    together = fitted.score(windows)
    if difference(fitted.score(windows), together) > _NOISE_MAX:
        raise WarptapeError("it gives the same rows other scores each time: export it in evaluation mode")
    for place, window in enumerate(windows[:_TRIAL_WINDOWS]):
        # With the same size and place, rounding is the same, and only the neighbours have changed.
        among_copies = fitted.score(np.repeat(window[None], len(windows), axis=0))
        if (change := difference(among_copies[place], together[place])) > _NOISE_MAX:
            raise _mixes_rows(fitted.layout, f"a score moves by {change:.1e} with the other rows")
        if (change := difference(fitted.score(window[None])[0], together[place])) > tolerance:
            raise WarptapeError(
                f"a score moves by {change:.1e} with the size of its batch or its place there, "
                f"which is over its tolerance of {tolerance:g}"
            )


def difference(scores: Floats, others: Floats) -> float:
    """Relative, for scores over 1."""
    if (np.isfinite(scores) != (is_finite := np.isfinite(others))).any():
        return np.inf
    scores, others = scores[is_finite], others[is_finite]
    return float(np.max(abs(scores - others) / np.maximum(abs(others), 1), initial=0))


def _mixes_rows(layout: Layout, sign: str) -> WarptapeError:
    advice = f"; if those rows are a window, {NEEDS_WINDOW}" if layout.axes == "bi" else ""
    return WarptapeError(
        f"it mixes the rows of a batch, as dynamic quantisation and training mode do: {sign}{advice}"
    )

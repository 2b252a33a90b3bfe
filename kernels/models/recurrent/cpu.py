"""Makes runs on one core, a tile of them at a time."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warptape.kernels.array_types import Floats32
from warptape.kernels.models.recurrent.backend import BatchBackend, Pass
from warptape.kernels.models.recurrent.head import Head, head_of, run_head
from warptape.kernels.models.recurrent.network import GATES, Network, round_up
from warptape.kernels.models.recurrent.runs import NOWHERE, plan, sort_runs
from warptape.kernels.models.recurrent.simd import add_product, step_cells, step_gru, to_panels
from warptape.kernels.models.scoring import COUNT, PromptSteps
from warptape.kernels.native.arrays import copy_row
from warptape.kernels.native.jit import kernel, subroutine
from warptape.kernels.native.stages import FINISHED, UNFINISHED, Stage, stage_over
from warptape.kernels.native.vectors import PANEL

_ROWS = 72
"""Rows of each matrix product: many runs by one step, or one run by many steps."""
_PASS_STEPS = 512
_PROMPT_PRODUCTS_MAX = 40_000_000
"""About 2 ms."""
_INPUT_MAX = 3e38


class _Weights(NamedTuple):
    scaling: NDArray  # [centre, scale, least, greatest; inputs]
    first: NDArray  # the first layer's input weights
    upper: NDArray  # the other layers' input weights, one after another
    recurrent: NDArray
    bias: NDArray
    is_gru: NDArray


class _Scratch(NamedTuple):
    operands: NDArray  # a layer's inputs, then its outputs, by step and run
    sources: NDArray  # which row of `projected` each step of each run takes
    projected: NDArray  # bias + operands @ input weights
    gates: NDArray
    states: NDArray  # [each layer's outputs and cells, runs, units]
    zero_state: NDArray
    tops: NDArray  # the top layer's output for each scored arrival


class CpuModelBackend(BatchBackend):
    def __init__(self, network: Network, mode: int, window: int) -> None:
        units = round_up(network.units, PANEL)
        super().__init__(network, mode, window, arrays=np, units=units, pass_steps=_PASS_STEPS)
        layers = network.padded_layers(network.inputs, units)
        width = GATES * units
        # With one layer there is nothing to join, so `upper` holds an unused matrix.
        upper = [layer.input_weights for layer in layers[1:]] or [layers[0].recurrent_weights]
        self._weights = _Weights(
            network.scaling(_INPUT_MAX).T.copy(),
            to_panels(layers[0].input_weights.reshape(-1, width)),
            _stacked_panels(upper),
            _stacked_panels([layer.recurrent_weights for layer in layers]),
            np.stack([layer.bias.ravel() for layer in layers]),
            np.array(network.is_gru),
        )
        self._scratch = _Scratch(
            np.zeros((_ROWS, max(network.inputs, units)), np.float32),
            np.zeros(_ROWS, np.int64),
            np.zeros((_ROWS, width), np.float32),
            np.zeros((_ROWS, width), np.float32),
            np.zeros((2 * len(layers), _ROWS, units), np.float32),
            np.zeros((2 * len(layers), units), np.float32),
            np.zeros((_PASS_STEPS, units), np.float32),
        )
        self._head = head_of(network, np.float32)  # as the GPU has them

    def stage(self, steps: PromptSteps, instrument_count: int) -> Stage:
        self._reserve(instrument_count)
        weights = self._weights
        products = self._window * (weights.first.size + 2 * weights.recurrent.size)
        numbers = min(_PROMPT_PRODUCTS_MAX // products, _PASS_STEPS), self._mode, self._window
        planning = self._progress, self._arrivals, self._values, self._unsorted_runs, self._runs, self._places
        memory = self._history, self._states.reshape(-1, *self._scratch.zero_state.shape)
        parts = steps, numbers, planning, memory, weights, self._scratch, self._head
        return stage_over(_score_promptly, parts)

    def _execute(self, work: Pass, scores: Floats32) -> None:
        history, scratch = self._history, self._scratch
        states = self._states.reshape(-1, *scratch.zero_state.shape)
        for runs in (work.runs[: work.early_runs], work.runs[work.early_runs :]):
            if len(runs):
                _make_runs(runs, work.values, history, self._window, states, self._weights, scratch)
        _finish(work.arrivals, work.values, history, scratch.tops, self._head, scores)


def _stacked_panels(matrices: list[NDArray]) -> NDArray:
    units = len(matrices[0])
    panels = to_panels(np.hstack([matrix.reshape(units, -1) for matrix in matrices]))
    return panels.reshape(len(matrices), -1, units, PANEL)


@kernel
def _score_promptly(parts: Any, _step_count: int) -> int:
    steps, (steps_max, mode, window), planning, (history, states), weights, scratch, head = parts[0]
    progress, arrivals, values, unsorted, runs, places = planning
    count = steps.progress[COUNT]
    if count > steps_max:
        return UNFINISHED
    steps.scores[:count] = np.nan
    valid, run_count = plan(
        steps.instruments[:count], steps.inputs, mode, window, progress, arrivals, values, unsorted
    )
    early, _ = sort_runs(unsorted[:run_count], runs, places)
    for wave in (runs[:early], runs[early:run_count]):
        _make_runs(wave, values, history, window, states, weights, scratch)
    _finish(arrivals[:valid], values, history, scratch.tops, head, steps.scores)
    return FINISHED


@kernel
def _make_runs(
    runs: NDArray,
    values: NDArray,
    history: NDArray,
    window: int,
    states: NDArray,
    weights: _Weights,
    scratch: _Scratch,
) -> None:
    for first in range(0, len(runs), _ROWS):
        tile = runs[first : first + _ROWS]
        _load(tile, states, scratch)
        start = np.int64(0)
        while start < tile[0].steps:
            stop = min(start + _ROWS // _unfinished(tile, start), tile[0].steps)
            rows = _gather(tile, start, stop, values, history, window, weights, scratch)
            for layer in range(len(weights.bias)):
                rows = _run_layer(tile, start, stop, layer, rows, weights, scratch)
            start = stop
        _store(tile, states, scratch)


@subroutine
def _unfinished(tile: NDArray, step: int) -> int:
    """Runs come longest first, so those that take this step are the first few."""
    count = len(tile)
    while tile[count - 1].steps <= step:
        count -= 1
    return count


@subroutine
def _load(tile: NDArray, states: NDArray, scratch: _Scratch) -> None:
    _, parts, units = states.shape
    for index in range(len(tile)):
        state = tile[index].load
        source = scratch.zero_state if state == NOWHERE else states[state]
        for part in range(parts):
            copy_row(scratch.states[part], index, source, part, units)


@subroutine
def _store(tile: NDArray, states: NDArray, scratch: _Scratch) -> None:
    _, parts, units = states.shape
    for index in range(len(tile)):
        state = tile[index].store
        for part in range(0 if state == NOWHERE else parts):
            copy_row(states[state], part, scratch.states[part], index, units)


@subroutine
def _gather(
    tile: NDArray,
    start: int,
    stop: int,
    values: NDArray,
    history: NDArray,
    window: int,
    weights: _Weights,
    scratch: _Scratch,
) -> int:
    """Scale the inputs of these steps into `operands`. Neighbours on the same arrival share a row."""
    operands, sources, scaling = scratch.operands, scratch.sources, weights.scaling
    centre, scale, lows, highs = scaling[0], scaling[1], scaling[2], scaling[3]
    rows, taken, previous = 0, 0, NOWHERE
    for step in range(start, stop):
        for index in range(_unfinished(tile, step)):
            run = tile[index]
            arrival = NOWHERE if step < run.remembered else run.arrival + step - run.remembered
            if arrival == NOWHERE or arrival != previous:
                remembered_row = run.instrument * window + (run.position + step) % window
                row = history[remembered_row] if arrival == NOWHERE else values[arrival]
                for column in range(len(centre)):
                    scaled = (row[column] - centre[column]) * scale[column]
                    operands[rows, column] = max(min(scaled, highs[column]), lows[column])
                rows += 1
            sources[taken] = rows - 1
            taken += 1
            previous = arrival
    return rows


@subroutine
def _run_layer(
    tile: NDArray, start: int, stop: int, layer: int, rows: int, weights: _Weights, scratch: _Scratch
) -> np.int64:
    """Replace `rows` operands by the layer's outputs, and return how many those are."""
    operands, sources, projected, gates, _, _, tops = scratch
    outputs, cells = scratch.states[2 * layer], scratch.states[2 * layer + 1]
    recurrent = weights.recurrent[layer]
    units = outputs.shape[1]
    for row in range(rows):
        copy_row(projected, row, weights.bias, layer, GATES * units)
    add_product(projected, operands, weights.upper[layer - 1] if layer else weights.first, rows)
    taken = np.int64(0)
    for step in range(start, stop):
        count = _unfinished(tile, step)
        for index in range(count):
            source = taken + index if layer else sources[taken + index]
            copy_row(gates, index, projected, source, GATES * units)
        add_product(gates, outputs, recurrent, count)
        if weights.is_gru[layer]:
            step_gru(gates, outputs, count)
        else:
            step_cells(gates, cells, outputs, count)
        for index in range(count):
            run = tile[index]
            if layer + 1 < len(weights.bias):
                copy_row(operands, taken + index, outputs, index, units)
            elif step >= run.scored_from:
                copy_row(tops, run.arrival + step - run.remembered, outputs, index, units)
        taken += count
    return taken


@kernel
def _finish(
    arrivals: NDArray,
    values: NDArray,
    history: NDArray,
    tops: NDArray,
    head: Head,
    scores: NDArray,
) -> None:
    """Remember each arrival, and take those that are due through the head."""
    vector = head.vector
    for index in range(len(arrivals)):
        arrival = arrivals[index]
        if arrival.history_row != NOWHERE:
            copy_row(history, arrival.history_row, values, index, values.shape[1])
        if not arrival.scored:
            continue
        for unit in range(head.stages[0].target):
            vector[unit] = tops[index, unit]
        run_head(head)
        for column in range(scores.shape[1]):
            score = np.float32(vector[len(vector) - scores.shape[1] + column])
            if abs(score) < np.inf:
                scores[arrival.step, column] = score

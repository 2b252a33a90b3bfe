"""What a scorer asks of a device, and the bookkeeping that the CPU and GPU share."""

from abc import ABC, abstractmethod
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warptape.kernels.array_types import Floats, Floats32, Ints, Ints32
from warptape.kernels.growth import grown
from warptape.kernels.models.recurrent import runs
from warptape.kernels.models.recurrent.network import Network, padded
from warptape.kernels.models.recurrent.runs import ARRIVAL, CARRIED, FRESH, PROGRESS, RUN, SLIDING
from warptape.kernels.models.scoring import DevicePorts, PromptSteps
from warptape.kernels.native.stages import Stage


class ModelMemory(NamedTuple):
    """All that a model remembers, in a form that no device owns."""

    steps: Ints  # [instruments]
    history: Floats32  # [instruments, window, inputs]: step n is in row n % window
    carried: Floats32  # [instruments, layers, 2, units]: outputs, then cells


class ModelBackend(ABC):
    @abstractmethod
    def score(self, instruments: Ints32, inputs: Floats) -> Floats32: ...

    @abstractmethod
    def forget(self, instrument: int) -> None: ...

    @abstractmethod
    def save(self) -> ModelMemory: ...

    @abstractmethod
    def load(self, memory: ModelMemory) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    def score_ports(self, ports: DevicePorts, instruments: Ints32, version: int) -> None:
        """Only on a GPU."""
        raise NotImplementedError

    def stage(self, steps: PromptSteps, instrument_count: int) -> Stage | None:
        """One that scores as many of the steps as it can at once. None if that always needs Python."""
        return None

    def keep_awake(self) -> None:  # noqa: B027
        """Be as quick at the next step as at the last. Call it often."""

    def rest(self) -> None:  # noqa: B027
        """Leave the device to others until the next step."""


class Pass(NamedTuple):
    """As many steps as a device takes at once."""

    arrivals: NDArray
    values: Floats32
    runs: NDArray
    early_runs: int
    run_steps: int


class BatchBackend(ModelBackend):
    """Plans each batch as runs, in passes of bounded size. A carried state has a window of 1."""

    def __init__(
        self, network: Network, mode: int, window: int, *, arrays: ModuleType, units: int, pass_steps: int
    ) -> None:
        self._network, self._mode, self._window = network, mode, window
        self._arrays, self.pass_steps = arrays, pass_steps
        self._history_rows = 0 if mode == CARRIED else window
        self._states_each = 0 if mode == FRESH else window
        self._progress = np.zeros(0, PROGRESS)
        self._history = arrays.zeros((0, network.inputs), np.float32)
        self._states = arrays.zeros((0, len(network.layers), 2, units), np.float32)
        runs_max = pass_steps * (window if mode == SLIDING else 1)
        self._arrivals = self._allocate(pass_steps, ARRIVAL)
        self._values = self._allocate(pass_steps * network.inputs, np.float32).reshape(pass_steps, -1)
        self._runs = self._allocate(runs_max, RUN)
        self._unsorted_runs = np.empty(runs_max, RUN)
        self._places = np.empty(2 * max(window, pass_steps) + 1, np.int64)

    @abstractmethod
    def _execute(self, work: Pass, scores: Floats32) -> None:
        """Make the runs, remember the arrivals, and write the finite scores into their steps' rows."""

    def _allocate(self, count: int, dtype: Any) -> NDArray:
        """Host memory that the device will read."""
        return np.empty(count, dtype)

    def _to_host(self, array: Any) -> NDArray:
        return array.copy()

    def score(self, instruments: Ints32, inputs: Floats) -> Floats32:
        scores = np.full((len(instruments), self._network.outputs), np.nan, np.float32)
        self._reserve(int(instruments.max(initial=-1)) + 1)
        for start in range(0, len(instruments), self.pass_steps):
            part = slice(start, start + self.pass_steps)
            self._execute(self.plan(instruments[part], inputs[part]), scores[part])
        return scores

    def forget(self, instrument: int) -> None:
        self._progress[instrument : instrument + 1] = 0

    def save(self) -> ModelMemory:
        network = self._network
        steps = self._progress["steps"]
        count = len(np.trim_zeros(steps, "b"))
        history = self._to_host(self._history[: count * self._history_rows])
        states = self._to_host(self._states[: count if self._mode == CARRIED else 0])
        carried = states[..., : network.units]
        carried[steps[: len(carried)] == 0] = 0
        history = history.reshape(count, self._history_rows, network.inputs)
        return ModelMemory(steps[:count].copy(), history, carried)

    def load(self, memory: ModelMemory) -> None:
        self._reserve(len(memory.steps))
        self._progress[:] = 0
        self._progress["steps"][: len(memory.steps)] = memory.steps
        history = memory.history.reshape(-1, self._network.inputs)
        self._history[: len(history)] = self._arrays.asarray(history)
        if len(memory.carried):
            carried = padded(memory.carried, len(memory.carried), *self._states.shape[1:])
            self._states[: len(carried)] = self._arrays.asarray(carried)

    def close(self) -> None:
        self._history, self._states = self._history[:0].copy(), self._states[:0].copy()
        self._progress = self._progress[:0]

    def plan(self, instruments: Ints32, inputs: Floats) -> Pass:
        arrivals, unsorted = self._arrivals, self._unsorted_runs
        # Inputs may be a column of references, which would take a line of the cache each in whole rows.
        values = self._values.ravel()[: inputs.size].reshape(inputs.shape)
        count, run_count = runs.plan(
            instruments, inputs, self._mode, self._window, self._progress, arrivals, values, unsorted
        )
        early_runs, run_steps = runs.sort_runs(unsorted[:run_count], self._runs, self._places)
        return Pass(arrivals[:count], values[:count], self._runs[:run_count], early_runs, run_steps)

    def _reserve(self, instruments: int) -> None:
        if instruments > len(self._progress):
            capacity = max(instruments, len(self._progress) * 3 // 2)
            self._history = grown(self._history, capacity * self._history_rows, self._arrays)
            self._states = grown(self._states, capacity * self._states_each, self._arrays)
            self._progress = grown(self._progress, capacity)

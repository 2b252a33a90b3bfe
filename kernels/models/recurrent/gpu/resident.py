"""The latency path: launches the resident kernel when it is needed, and sees that it ends."""

import time
import weakref
from typing import Any, ClassVar

import cupy
import numpy as np
from numpy.typing import NDArray

from warptape.kernels.array_types import Floats, Floats32, Ints32
from warptape.kernels.errors import WarptapeError
from warptape.kernels.growth import grown
from warptape.kernels.models.gpu.launching import compile_kernel, mapped, pointers
from warptape.kernels.models.gpu.ports import PortFeed
from warptape.kernels.models.recurrent.backend import ModelBackend, ModelMemory
from warptape.kernels.models.recurrent.gpu import mailbox
from warptape.kernels.models.recurrent.gpu.program import upload_model
from warptape.kernels.models.recurrent.gpu.resident_layout import ResidentLayout, room_of
from warptape.kernels.models.recurrent.gpu.source import NetworkLayout
from warptape.kernels.models.recurrent.network import GATES, padded
from warptape.kernels.models.recurrent.runs import CARRIED
from warptape.kernels.models.scoring import DevicePorts, PromptSteps
from warptape.kernels.native.stages import Stage, stage_over

SYMBOLS_MAX = mailbox.NUDGE
IDLE_CYCLES = 2_000_000_000
"""About a second with no request. Then the kernel leaves, so a call that waits for the whole GPU goes on."""
_NUDGE_EVERY_S = 0.1


class ResidentKernel:
    """The kernel and all the memory that it touches, which must outlive it."""

    seated: ClassVar["weakref.WeakSet[ResidentKernel]"] = weakref.WeakSet()
    """Those with a claim on multiprocessors. A kernel's blocks wait for each other, so all must fit."""

    def __init__(self, layout: NetworkLayout, carried: bool) -> None:
        network = layout.network
        units = layout.units
        layers = len(layout.network.layers)
        self._layout = layout
        self._blocks = ResidentLayout(layout, carried)
        self._running = False
        self._function = compile_kernel(self._blocks.source(), "serve", self._blocks.shared_bytes)
        self.stream, self.side_stream = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
        scores = mapped(mailbox.REFERENCES * network.outputs, np.float32).reshape(mailbox.REFERENCES, -1)
        self.feed = PortFeed(network.inputs, scores, self.side_stream)
        request = mailbox.request_start(network.outputs)
        self.words = mapped(request + network.inputs, np.int64)
        self.words[mailbox.SERIAL] = 2  # so that zeroed words are neither an answer nor a sign of readiness
        self.words[mailbox.STOPPED_AT] = 1
        self.words[mailbox.REQUEST] = request
        with self.stream:
            self._model = upload_model(layout, self._blocks.helpers_weights())
            self._sequence = cupy.zeros(layout.window * layout.sequence_row_bytes, np.uint8)
            self.states = cupy.zeros((0, layout.window, layers, 2, units), np.float32)
            self._barrier = cupy.zeros(1, np.uint32)
            self._links: list[Any] = [
                self.words[request:],
                self.words[mailbox.ANSWER :],
                self.words[mailbox.PREPARED :],
                cupy.zeros(network.inputs, np.int64),
                cupy.zeros(GATES * units, np.int64),
                cupy.zeros(layers * units, np.int64),
                cupy.asarray(self._blocks.input_weights()),
                cupy.asarray(self._blocks.recurrent_weights()),
                cupy.zeros(mailbox.STOP * layers * (GATES + 1) * units, np.float32),
                cupy.zeros(SYMBOLS_MAX, np.int32),
                self._barrier,
                self.feed.inputs,
            ]

    def start(self) -> None:
        if self._running and not self.words[mailbox.STOPPED_AT]:
            return
        self._join()
        blocks = self._blocks
        room = room_of(self._layout.card)
        room -= sum(kernel._blocks.count for kernel in self.seated if kernel is not self)
        if blocks.count > room:
            raise WarptapeError(
                f"to be resident it needs {blocks.count} of the GPU's multiprocessors; {room} are free"
            )
        unused = self._sequence
        buffers = pointers(unused, unused, self.states, self._sequence, unused)
        numbers = self.words[mailbox.SERIAL], np.int64(IDLE_CYCLES), np.int32(len(self.states))
        arguments = pointers(*self._model), buffers, pointers(*self._links), *numbers
        self.words[mailbox.STOPPED_AT] = 0
        with self.stream:
            self._barrier.data.memset_async(0, self._barrier.nbytes, self.stream)
            self._function((blocks.count,), (blocks.threads,), arguments, shared_mem=blocks.shared_bytes)
        self.seated.add(self)
        self._running = True

    def stop(self) -> None:
        if self._running and mailbox.await_prepared(self.words, mailbox.SPINS_MAX) != mailbox.STOPPED:
            mailbox.post_alike(self.words, mailbox.STOP, 0)
        self._join()

    def await_steps(self) -> None:
        """Until `states` hold all the steps that have been asked for."""
        if mailbox.await_prepared(self.words, mailbox.SPINS_MAX) != mailbox.ANSWERED:
            self.stream.synchronize()

    def nudge(self) -> None:
        """A kernel that is at work needs none."""
        if mailbox.await_prepared(self.words, 1) == mailbox.ANSWERED and not self.words[mailbox.IS_POSTED]:
            mailbox.post_alike(self.words, mailbox.NUDGE, 0)

    def _join(self) -> None:
        """The serial number at which the kernel stopped is spent, even if no request had it."""
        if self._running:
            self._running = False
            self.stream.synchronize()
            self.words[mailbox.SERIAL] = self.words[mailbox.STOPPED_AT] + 1
            self.words[mailbox.IS_POSTED] = False


class ResidentBackend(ModelBackend):
    """Always slides its windows, which gives the scores of fresh ones.

    The history is only for checkpoints and swaps, and is kept on the side that the inputs come from.
    """

    def __init__(self, layout: NetworkLayout, mode: int, symbols: int = 1) -> None:
        self._network = layout.network
        self._carried = mode == CARRIED
        self.kernel = ResidentKernel(layout, self._carried)
        self._steps = np.zeros(SYMBOLS_MAX, np.int64)
        history_rows = 0 if self._carried else layout.window
        self._history = np.zeros((SYMBOLS_MAX, history_rows, self._network.inputs), np.float32)
        self._device_history: Any = None
        self._nudge_at_s = 0.0
        self._serial_seen = 0
        self._reserve(symbols)
        weakref.finalize(self, self.kernel.stop)  # also runs at exit

    def score(self, instruments: Ints32, inputs: Floats) -> Floats32:
        scores = np.empty((len(instruments), self._network.outputs), np.float32)
        self._reserve(int(instruments.max(initial=-1)) + 1)
        self._move_history_to_host()
        self._ask(instruments, inputs, False, self._history, scores)
        return scores

    def score_ports(self, ports: DevicePorts, instruments: Ints32, version: int) -> None:
        self._reserve(int(instruments.max()) + 1)
        if self._device_history is None:
            with self.kernel.side_stream:
                self._device_history = cupy.asarray(self._history[: len(self.kernel.states)])
        self.kernel.feed.score(ports, instruments, version, self._score_taken)

    def stage(self, steps: PromptSteps, instrument_count: int) -> Stage:
        self._reserve(instrument_count)
        return stage_over(mailbox.ask_promptly, (steps, self.kernel.words, self._steps, self._history))

    def keep_awake(self) -> None:
        if (now_s := time.monotonic()) >= self._nudge_at_s:
            self.kernel.start()
            if self.kernel.words[mailbox.SERIAL] == self._serial_seen:
                self.kernel.nudge()
            self._nudge_at_s = now_s + _NUDGE_EVERY_S
            self._serial_seen = self.kernel.words[mailbox.SERIAL]

    def forget(self, instrument: int) -> None:
        self.kernel.stop()  # so it does not run until its first real step, when all else is loaded
        self._steps[instrument : instrument + 1] = 0
        if self._carried and instrument < len(self.kernel.states):
            state = self.kernel.states[instrument]
            state.data.memset_async(0, state.nbytes, self.kernel.stream)

    def save(self) -> ModelMemory:
        """The kernel goes on."""
        self._fetch_history()
        if self._carried:
            self.kernel.await_steps()
        count = len(np.trim_zeros(self._steps, "b"))
        with self.kernel.side_stream:
            states = self.kernel.states[: count if self._carried else 0].get()
        carried = states[:, 0, :, :, : self._network.units]
        return ModelMemory(self._steps[:count].copy(), self._history[:count].copy(), carried)

    def load(self, memory: ModelMemory) -> None:
        self._reserve(len(memory.steps))
        self._steps[:] = 0
        self._device_history = None
        window = self._history.shape[1]
        if self._carried:
            self.kernel.stop()
            states = self.kernel.states
            carried = memory.carried[:, None] if len(memory.carried) else np.zeros((0,) * states.ndim)
            with self.kernel.stream:
                states.set(padded(carried, *states.shape))
        else:
            for symbol, steps in enumerate(memory.steps):
                rows = memory.history[symbol, np.arange(max(steps - window, 0), steps) % window]
                self.score(np.full(len(rows), symbol, np.int32), rows.astype(np.float64))
        self._steps[: len(memory.steps)] = memory.steps
        self._history[: len(memory.steps)] = memory.history

    def rest(self) -> None:
        self.kernel.stop()
        self.kernel.seated.discard(self.kernel)

    close = rest

    def _ask(
        self, instruments: NDArray, inputs: NDArray, are_references: bool, history: NDArray, scores: NDArray
    ) -> None:
        outcome, step = mailbox.STOPPED, 0
        while outcome == mailbox.STOPPED:
            if not self.kernel.words[mailbox.IS_POSTED]:  # else its answer may be there to collect
                self.kernel.start()
            arguments = instruments, inputs, are_references, step, self._steps, history, scores
            outcome, step = mailbox.ask_each(self.kernel.words, *arguments, mailbox.SPINS_MAX)
        if outcome == mailbox.LATE:
            raise WarptapeError("the resident kernel does not answer: the GPU is busy or has failed")

    def _score_taken(self, instruments: Ints32, references: Floats) -> None:
        remembered = np.full((*self._device_history.shape[:2], 1), -1, np.float32)
        self._ask(instruments, references, True, remembered, self.kernel.feed.scores)
        rows = np.flatnonzero(remembered >= 0)
        self.kernel.feed.copy_inputs(self._device_history, rows, remembered.ravel()[rows])

    def _fetch_history(self) -> None:
        if self._device_history is not None:
            with self.kernel.side_stream:
                self._history[: len(self._device_history)] = self._device_history.get()

    def _move_history_to_host(self) -> None:
        self._fetch_history()
        self._device_history = None

    def _reserve(self, symbols: int) -> None:
        if symbols > SYMBOLS_MAX:
            raise WarptapeError(f"a resident model serves at most {SYMBOLS_MAX} instruments")
        if symbols > len(self.kernel.states):
            self.kernel.stop()
            self._move_history_to_host()
            with self.kernel.stream:
                self.kernel.states = grown(self.kernel.states, symbols, cupy)

"""The latency path: launches the resident kernel when it is needed, and sees that it ends."""

import weakref
from typing import Any, ClassVar

import cupy
import numpy as np
from numpy.typing import NDArray

from warptape.kernels.errors import WarptapeError
from warptape.kernels.lstm.backend import Memory, grown
from warptape.kernels.lstm.gpu import mailbox
from warptape.kernels.lstm.gpu.program import compile_kernel, mapped, pointers, upload_model
from warptape.kernels.lstm.gpu.source import Layout
from warptape.kernels.lstm.gpu.team import Team
from warptape.kernels.lstm.network import GATES, padded
from warptape.kernels.lstm.runs import CARRIED

SYMBOLS_MAX = mailbox.STOP
IDLE_CYCLES = 1_000_000_000
"""About half a second. Then the kernel leaves, so a call that waits for the whole GPU is never stuck."""
_SPARE_MULTIPROCESSORS = 4


class ResidentKernel:
    """The kernel and all the memory that it touches, which must outlive it."""

    seated: ClassVar["weakref.WeakSet[ResidentKernel]"] = weakref.WeakSet()
    """Those with a claim on multiprocessors. A kernel's blocks wait for each other, so all must fit."""

    def __init__(self, layout: Layout, carried: bool) -> None:
        network, units, layers = layout.network, layout.units, len(layout.network.layers)
        self._layout, self._team, self._running = layout, Team(layout, carried), False
        self._function = compile_kernel(self._team.source(), "serve", self._team.shared_bytes)
        self.stream = cupy.cuda.Stream(non_blocking=True)
        request = mailbox.request_start(network.outputs)
        self.words = mapped(request + network.inputs, np.int64)
        self.words[mailbox.SERIAL] = 2  # so that zeroed words are neither an answer nor a sign of readiness
        with self.stream:
            self._model = upload_model(layout, layout.weights())
            self._sequence = cupy.zeros(layout.window * layout.sequence_row_bytes, np.uint8)
            self.states = cupy.zeros((0, layout.window, layers, 2, units), np.float32)
            self._barrier = cupy.zeros(1, np.uint32)
            self._links: list[Any] = [
                self.words[request:],
                self.words[mailbox.ANSWER :],
                self.words[mailbox.PREPARED :],
                cupy.zeros(2 * network.inputs, np.int64),
                cupy.zeros(layers * units, np.int64),
                cupy.asarray(self._team.input_weights()),
                cupy.asarray(self._team.recurrent_weights()),
                cupy.zeros(SYMBOLS_MAX * layers * (GATES + 1) * units, np.float32),
                cupy.zeros(SYMBOLS_MAX, np.int32),
                self._barrier,
            ]

    def start(self) -> None:
        if self._running:
            return
        team, room = self._team, self._layout.card.multiprocessors - _SPARE_MULTIPROCESSORS
        room -= sum(kernel._team.blocks for kernel in self.seated if kernel is not self)
        if team.blocks > room:
            raise WarptapeError(
                f"to be resident it needs {team.blocks} of the GPU's multiprocessors; {room} are free"
            )
        unused = self._sequence
        buffers = pointers(unused, unused, self.states, self._sequence, unused)
        numbers = self.words[mailbox.SERIAL], np.int64(IDLE_CYCLES), np.int32(len(self.states))
        arguments = pointers(*self._model), buffers, pointers(*self._links), *numbers
        with self.stream:
            self._barrier.data.memset_async(0, self._barrier.nbytes, self.stream)
            self._function((team.blocks,), (team.threads,), arguments, shared_mem=team.shared_bytes)
        self.seated.add(self)
        self._running = True

    def stop(self) -> None:
        if self._running:
            mailbox.post_stop(self.words, self._layout.network.inputs)
            self.join()

    def join(self) -> None:
        self._running = False
        self.stream.synchronize()


class ResidentBackend:
    """Always slides its windows, which gives the scores of fresh ones. The history stays on the host."""

    def __init__(self, layout: Layout, mode: int) -> None:
        self._network, self._carried = layout.network, mode == CARRIED
        self.kernel = ResidentKernel(layout, self._carried)
        self._steps = np.zeros(SYMBOLS_MAX, np.int64)
        self._history = np.zeros(
            (SYMBOLS_MAX, 0 if self._carried else layout.window, self._network.inputs), np.float32
        )
        weakref.finalize(self, self.kernel.stop)  # also runs at exit

    def score(self, instruments: NDArray[np.int32], inputs: NDArray[np.float64]) -> NDArray[np.float32]:
        scores = np.empty((len(instruments), self._network.outputs), np.float32)
        step, kernel = 0, self.kernel
        while True:
            kernel.start()
            outcome, step = mailbox.ask_each(
                kernel.words,
                instruments,
                inputs,
                step,
                self._steps[: len(kernel.states)],
                self._history,
                scores,
            )
            if outcome == mailbox.ANSWERED:
                return scores
            if outcome == mailbox.NEW_SYMBOL:
                self._reserve(int(instruments.max()) + 1)
            elif outcome == mailbox.STOPPED:
                kernel.join()
            else:
                raise WarptapeError("the resident kernel does not answer: the GPU is busy or has failed")

    def forget(self, instrument: int) -> None:
        self.kernel.stop()  # so it does not run until its first real step, when all else is loaded
        self._steps[instrument : instrument + 1] = 0
        if self._carried and instrument < len(self.kernel.states):
            state = self.kernel.states[instrument]
            state.data.memset_async(0, state.nbytes, self.kernel.stream)

    def save(self) -> Memory:
        self.close()  # frees its multiprocessors for the weights of a swap
        count = len(np.trim_zeros(self._steps, "b"))
        with self.kernel.stream:
            states = self.kernel.states[: count if self._carried else 0].get()
        carried = states[:, 0, :, :, : self._network.units]
        return Memory(self._steps[:count].copy(), self._history[:count].copy(), carried)

    def load(self, memory: Memory) -> None:
        self._reserve(len(memory.steps))
        self._steps[:] = 0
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

    def close(self) -> None:
        self.kernel.stop()
        self.kernel.seated.discard(self.kernel)

    def _reserve(self, symbols: int) -> None:
        if symbols > SYMBOLS_MAX:
            raise WarptapeError(f"a resident model serves at most {SYMBOLS_MAX} instruments")
        if symbols > len(self.kernel.states):
            self.kernel.stop()
            with self.kernel.stream:
                self.kernel.states = grown(self.kernel.states, symbols, cupy)

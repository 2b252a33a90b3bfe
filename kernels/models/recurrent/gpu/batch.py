"""The throughput path: every run of a batch in one pass over the GPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import cupy
import numpy as np
from numpy.typing import NDArray

from warptape.kernels.array_types import Floats, Floats32, Ints32
from warptape.kernels.errors import WarptapeError
from warptape.kernels.models.gpu.launching import (
    address,
    compile_for_hopper,
    compile_kernel,
    mapped,
    pointers,
)
from warptape.kernels.models.gpu.ports import PortFeed
from warptape.kernels.models.recurrent.backend import BatchBackend, ModelMemory, Pass
from warptape.kernels.models.recurrent.gpu import program, wavefront
from warptape.kernels.models.recurrent.gpu.source import NetworkLayout
from warptape.kernels.models.recurrent.runs import ARRIVAL, RUN, SLIDING
from warptape.kernels.models.scoring import DevicePorts

_SCRATCH_BYTES_MAX = 2**31
_RUNS_MAX = 2**18
_OF_ARRIVALS = "collect", "finish"
_FEED_BYTES = 32 << 20
"""Of inputs that are taken from ports at once: for most models, those of several passes."""
_ARRIVAL_THREADS = (64,)


class Tiles:
    """Makes runs with `batch.cu`, in one launch."""

    def __init__(self, layout: NetworkLayout) -> None:
        self._layout = layout
        self.weights = layout.weights
        self._narrow = layout.narrow_tiling()
        self._wide = layout.wide_tiling()
        sources = {tiling: layout.tiled_source("batch.cu", tiling) for tiling in (self._narrow, self._wide)}
        self._kernels = {
            tiling: compile_kernel(source, "make_runs", tiling.rows * layout.operand_row_bytes)
            for tiling, source in sources.items()
        }
        self.collect, self.finish = (compile_kernel(sources[self._narrow], name) for name in _OF_ARRIVALS)
        self.pass_steps = min(
            self._wide.rows * self._wide.blocks_per_sm * layout.card.multiprocessors,
            _SCRATCH_BYTES_MAX // (layout.window * layout.sequence_row_bytes),
        )

    def scratch_bytes(self, work: Pass) -> int:
        return work.run_steps * self._layout.sequence_row_bytes

    def launch(self, model: NDArray, buffers: NDArray, runs: NDArray, runs_address: int) -> None:
        fills_the_card = len(runs) > 2 * self._narrow.rows * self._layout.card.multiprocessors
        tiling = self._wide if fills_the_card else self._narrow
        grid = (-(-len(runs) // tiling.rows),)
        arguments = model, buffers, np.uint64(runs_address), np.int32(len(runs))
        shared_bytes = tiling.rows * self._layout.operand_row_bytes
        self._kernels[tiling](grid, (32 * tiling.warps,), arguments, shared_mem=shared_bytes)


class Waves:
    """Makes runs with `wavefront.cu`, in a launch for each step."""

    pass_steps = 8192

    def __init__(self, layout: NetworkLayout) -> None:
        self._layout = layout
        source = wavefront.source(layout)
        self.weights = partial(wavefront.weights, layout)
        self._advance = compile_for_hopper(source, "advance", wavefront.SHARED_BYTES)
        self.collect, self.finish = (compile_for_hopper(source, name) for name in _OF_ARRIVALS)

    def scratch_bytes(self, work: Pass) -> int:
        return -(-min(len(work.runs), self.pass_steps) // wavefront.ROWS) * wavefront.tile_bytes(self._layout)

    def launch(self, model: NDArray, buffers: NDArray, runs: NDArray, runs_address: int) -> None:
        layers = len(self._layout.network.layers)
        block = (32 * wavefront.WARPS,)
        for start in range(0, len(runs), self.pass_steps):
            part = runs[start : start + self.pass_steps]
            grid = wavefront.unit_blocks(self._layout), -(-len(part) // wavefront.ROWS), layers + 1
            arguments = model, buffers, np.uint64(runs_address + start * RUN.itemsize), np.int32(len(part))
            for launch in np.arange(part[0]["steps"] + layers, dtype=np.int32):
                self._advance(grid, block, (*arguments, launch), shared_mem=wavefront.SHARED_BYTES)


class GpuModelBackend(BatchBackend):
    def __init__(self, layout: NetworkLayout, mode: int) -> None:
        self.stream = cupy.cuda.Stream(non_blocking=True)
        network = layout.network
        with self.stream:
            self._runner = Waves(layout) if wavefront.suits(layout) else Tiles(layout)
            steps = min(self._runner.pass_steps, _RUNS_MAX // (layout.window if mode == SLIDING else 1))
            super().__init__(network, mode, layout.window, arrays=cupy, units=layout.units, pass_steps=steps)
            self._weights = program.upload_model(layout, self._runner.weights())
            self._device_values = cupy.empty((steps, network.inputs), np.float32)
            self._tops = cupy.empty((steps, layout.units), np.float32)
            self._scratch = cupy.empty(0, np.uint8)
            self._device_runs = cupy.empty(self._runs.nbytes, np.uint8)
            self._device_arrivals = cupy.empty(steps * ARRIVAL.itemsize, np.uint8)
            feed_steps = min(max(steps, _FEED_BYTES // (4 * network.inputs)), _RUNS_MAX)
            feed_scores = cupy.empty((feed_steps, network.outputs), np.float32)
            self._feed = PortFeed(network.inputs, feed_scores, self.stream)
        self._plan_sent = cupy.cuda.Event(disable_timing=True)
        self._model = pointers(*self._weights)
        self._scores = mapped(steps * network.outputs, np.float32).reshape(steps, -1)

    def score(self, instruments: Ints32, inputs: Floats) -> Floats32:
        with self._working():
            return super().score(instruments, inputs)

    def score_ports(self, ports: DevicePorts, instruments: Ints32, version: int) -> None:
        with self._working():
            self._reserve(int(instruments.max()) + 1)
            self._feed.score(ports, instruments, version, self._score_taken)

    def save(self) -> ModelMemory:
        with self.stream:
            return super().save()

    def load(self, memory: ModelMemory) -> None:
        with self.stream:
            super().load(memory)

    def send_plan(self, work: Pass) -> None:
        for target, source in ((self._device_runs, work.runs), (self._device_arrivals, work.arrivals)):
            target.data.copy_from_host_async(source.ctypes.data, source.nbytes, self.stream)
        self._plan_sent.record(self.stream)

    def launch(self, work: Pass, scores: Any = None) -> None:
        """Start the kernels of a pass whose plan and values are on the device."""
        if (scratch_bytes := self._runner.scratch_bytes(work)) > len(self._scratch):
            self._scratch = cupy.empty(1 << (scratch_bytes - 1).bit_length(), np.uint8)
        buffers = pointers(self._device_values, self._history, self._states, self._scratch, self._tops)
        for first, stop in ((0, work.early_runs), (work.early_runs, len(work.runs))):
            if first < stop:
                runs_address = self._device_runs.data.ptr + first * RUN.itemsize
                self._runner.launch(self._model, buffers, work.runs[first:stop], runs_address)
        scores = self._scores if scores is None else scores
        arguments = self._model, buffers, self._device_arrivals, address(scores)
        self._runner.finish((len(work.arrivals),), _ARRIVAL_THREADS, arguments)

    @contextmanager
    def _working(self) -> Iterator[None]:
        try:
            with self.stream:
                yield
        except cupy.cuda.memory.OutOfMemoryError:
            raise WarptapeError("the GPU has no memory left for a model: score fewer symbols") from None

    def _score_taken(self, instruments: Ints32, references: Floats) -> None:
        """Each pass is planned while the GPU makes the one before."""
        for start in range(0, len(instruments), self.pass_steps):
            part = slice(start, start + self.pass_steps)
            self._plan_sent.synchronize()
            work = self.plan(instruments[part], references[part])
            if count := len(work.arrivals):
                self.send_plan(work)
                arguments = self._device_values, self._feed.inputs[part], self._device_arrivals
                self._runner.collect((count,), _ARRIVAL_THREADS, arguments)
                self.launch(work, self._feed.scores[part])

    def _execute(self, work: Pass, scores: Floats32) -> None:
        if len(work.arrivals):
            self._scores[: len(scores)] = np.nan
            self._device_values.data.copy_from_host_async(
                work.values.ctypes.data, work.values.nbytes, self.stream
            )
            self.send_plan(work)
            self.launch(work)
            self.stream.synchronize()
            scores[:] = self._scores[: len(scores)]

    def _allocate(self, count: int, dtype: Any) -> NDArray:
        return mapped(count, dtype)

    def _to_host(self, array: Any) -> NDArray:
        return array.get()

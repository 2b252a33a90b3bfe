"""Takes parameter sets through one market's bars on either device, in chunks that fit a budget."""

import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warptape.kernels.array_types import Floats, Ints
from warptape.kernels.errors import WarptapeError
from warptape.kernels.native.addresses import address_of
from warptape.research.sweep.account import account, next_part, summary
from warptape.research.sweep.source import (
    BLOCK_THREADS,
    LAUNCH,
    TURN,
    cpu_kernels,
    cuda_source,
    tile_slots,
)
from warptape.research.sweep.stages import SweepProgram, SweepStage

_TURNS_QUEUED = 16
_TILE_BYTES_MAX = 32 << 20
"""Tiles are read soon after they are written, so they should stay in the cache."""


class Cpu:
    sets_max, bars_max = 16_384, 4096
    """A chunk's bars stay in a core's cache while it takes one lane after another through them."""
    tiles_are_by_bar, tile_slots = False, 1

    def __init__(self, program: SweepProgram, threads: int, bars_max: int | None = None) -> None:
        self.bars_max = bars_max or self.bars_max
        self._kernels = cpu_kernels(program)
        self._threads = threads
        self._pool = ThreadPoolExecutor(threads, "sweep")
        self.put, self.get = np.ascontiguousarray, np.array
        self.address = address_of

    def run(self, launches: NDArray[Any], bars: range) -> Iterator[int]:
        """Takes a step of `bars` at a time, and tells of the bars that are done."""
        for start in bars:
            launches["start"], launches["stop"] = start, min(start + bars.step, bars.stop)
            self._run_stages(launches)
            yield min(bars.step, bars.stop - start)

    def _run_stages(self, launches: NDArray[Any]) -> None:
        for kernel, launch in zip(self._kernels, launches, strict=True):
            count = int(launch["lanes"][0])
            edges = sorted({count * thread // self._threads for thread in range(self._threads + 1)})
            shares = [self._pool.submit(kernel, address_of(launch), *lanes) for lanes in pairwise(edges)]
            try:
                for share in shares:
                    share.result()
            except KeyboardInterrupt:
                self._pool.shutdown()  # the threads must not outlive the arrays that they write
                raise


class Gpu:
    sets_max = 1 << 21
    bars_max = 16_384
    tiles_are_by_bar = True

    def __init__(self, program: SweepProgram, cuda: Any) -> None:
        self._find_kernel = cuda.compile(cuda_source(program))  # which also keeps it loaded
        self._kernel = self._find_kernel("take_turn")
        self.tile_slots = tile_slots(program)
        self._cuda = cuda
        self.address = cuda.address

    def put(self, array: NDArray[Any]) -> Any:
        source = np.ascontiguousarray(array)
        copy = self._cuda.device_array(max(array.size, 1), array.dtype)
        self._cuda.copy(self.address(copy), address_of(source), source.nbytes)
        self._cuda.wait()
        return copy

    def get(self, array: Any) -> NDArray[Any]:
        copy = np.empty(array.shape, array.dtype)
        self._cuda.copy(address_of(copy), self.address(array), copy.nbytes)
        self._cuda.wait()
        return copy

    def run(self, launches: NDArray[Any], bars: range) -> Iterator[int]:
        launches["start"], launches["stop"] = bars.start, bars.stop
        on_device = self.put(launches)
        slot_words = (bars.step + 1) * launches["stride"].max()
        blocks = int((-(-launches["lanes"] // BLOCK_THREADS)).sum())
        for number in range(len(bars) + self.tile_slots - 1):
            turn = np.array([(self.address(on_device), number, bars.step, slot_words)], TURN)
            self._cuda.launch(self._kernel, (blocks,), BLOCK_THREADS, turn)
            if number % _TURNS_QUEUED == _TURNS_QUEUED - 1:
                self._cuda.wait()
            if number < len(bars):
                yield min(bars.step, bars.stop - bars[number])
        self._cuda.wait()


@dataclass(frozen=True)
class Job:
    program: SweepProgram
    times: Ints
    prices: Floats
    """For each bar: the open, the close, and the cost of trading a unit at the open."""
    given: NDArray[Any]
    edges: list[int]
    """The first bar of each part of the history, then the end."""
    windows: list[range]
    """The runs of parts to report on."""
    bars_per_year: float
    budget_bytes: int


def run_sets(job: Job, sets: Ints, device: Cpu | Gpu, advance: Callable[[int], object] = int) -> Floats:
    """Windows by metrics by sets. `advance` is told each time that so many bars of a set are done."""
    rings = np.zeros((len(job.program.histories), 1 << len(job.times).bit_length()), job.given.dtype)
    for ring, column in zip(rings, job.program.histories, strict=True):
        series = job.given[:, column][~np.isnan(job.given[:, column])]
        ring[: len(series)] = series
    prices, given = (np.pad(array, ((0, 1), (0, 0))) for array in (job.prices, job.given))  # the spare bar
    arrays = {"prices": prices, "given": given, "rings": rings}
    shared = {name: device.put(array) for name, array in arrays.items()}
    fields = {"width": job.given.shape[1], "ring_words": rings.shape[1]}
    fields |= {name: device.address(array) for name, array in shared.items()}
    sets_max, bars_max = _chunk_shape(job, min(len(sets), device.sets_max), device)
    chunks = np.array_split(sets, -(-len(sets) // sets_max))
    results = [_Chunk(job, chunk, device, bars_max, fields).run(advance) for chunk in chunks]
    return np.concatenate(results, axis=2)


def _chunk_shape(job: Job, sets: int, device: Cpu | Gpu) -> tuple[int, int]:
    """The most sets, and then bars, that fit the budget. State has up to half of it, and tiles the rest."""
    program = job.program
    while True:
        state_bytes = 8 * sets * len(account.initial_state) * (len(job.edges) + 1)
        tile_bytes = 0
        for stage in program.stages:
            lanes = min(sets, math.prod(program.shape[index] for index in stage.parameters))
            words = len(stage.constants) + sum(map(len, stage.states.values())) + stage.buffer_words
            state_bytes += lanes * (words * job.given.itemsize + 8 * len(stage.offsets))
            tile_bytes += lanes * stage.tiles * job.given.itemsize * device.tile_slots
        if 2 * max(state_bytes, tile_bytes) <= job.budget_bytes:
            room_bytes = min(job.budget_bytes // 2, max(_TILE_BYTES_MAX, 256 * tile_bytes))
            return sets, min(device.bars_max, room_bytes // max(tile_bytes, 1))
        if sets == 1:
            raise WarptapeError(
                f"strategy.memory_budget is too small: one set needs {2 * state_bytes:,} bytes"
            )
        sets = sets * 3 // 4


class _Chunk:
    """Some sets, with their state on the device."""

    def __init__(
        self, job: Job, sets: Ints, device: Cpu | Gpu, bars_max: int, fields: dict[str, int]
    ) -> None:
        self._job = job
        self._device = device
        self._bars_max = bars_max
        self._count = len(sets)
        self._places = np.unravel_index(sets, job.program.shape) if job.program.shape else ()
        self._lanes = {stage: self._lanes_of(stage) for stage in job.program.stages}
        widths = [len(examples) * stage.tiles for stage, (examples, _) in self._lanes.items()]
        self._first_columns = dict(zip(self._lanes, np.cumsum([0, *widths]), strict=False))
        tile_words = device.tile_slots * (bars_max + 1) * sum(widths)
        self._arrays = [device.put(np.zeros(tile_words, job.given.dtype))]
        fields = fields | dict.fromkeys(("tiles", "earlier"), device.address(self._arrays[0]))
        fields["stride"] = sum(widths) if device.tiles_are_by_bar else 1
        self._launches = np.zeros((len(self._lanes), 1), LAUNCH)
        for stage, launch in zip(self._lanes, self._launches, strict=True):
            for name, value in (fields | self._set_up(stage)).items():
                launch[name] = value

    def run(self, advance: Callable[[int], object]) -> Floats:
        job, device, launches = self._job, self._device, self._launches
        ends = [np.zeros((len(account.initial_state), self._count))]
        for first, stop in pairwise(job.edges):
            if first == stop:
                ends.append(next_part(ends[-1]))
                continue
            accounts = device.put(next_part(ends[-1]))
            launches["accounts"] = device.address(accounts)
            for bars in device.run(launches, range(first, stop, self._bars_max)):
                advance(self._count * bars)
            ends.append(device.get(accounts).reshape(ends[0].shape))
        summaries = []
        for parts in job.windows:
            before, *after = ends[parts.start : parts.stop + 1]
            bars = job.edges[parts.stop] - job.edges[parts.start]
            summaries.append(summary(before, after, bars, job.bars_per_year))
        return np.array(summaries)

    def _lanes_of(self, stage: SweepStage) -> tuple[Ints, Ints]:
        """A set for each lane, and the lane of each set."""
        if len(stage.parameters) == len(self._places):
            return np.arange(self._count), np.arange(self._count)
        shape = [self._job.program.shape[index] for index in stage.parameters]
        combinations = np.ravel_multi_index([self._places[index] for index in stage.parameters], shape)
        narrowed = combinations.astype(np.min_scalar_type(math.prod(shape)))  # which sorts by radix
        _, examples, lanes = np.unique(narrowed, return_index=True, return_inverse=True)
        return examples, lanes

    def _set_up(self, stage: SweepStage) -> dict[str, int]:
        examples = self._lanes[stage][0]
        dtype = self._job.given.dtype
        places = tuple(place[examples] for place in self._places)

        def by_lane(source: NDArray[Any] | tuple[SweepStage, int]) -> Any:
            if not isinstance(source, tuple):
                return np.broadcast_to(source, self._job.program.shape)[places]
            writer, tile = source
            writers, lanes = self._lanes[writer]
            columns = self._first_columns[writer] + tile * len(writers) + lanes[examples]
            return columns if self._device.tiles_are_by_bar else columns * self._bars_max

        arrays = {
            "constants": np.array(list(map(by_lane, stage.constants)), dtype),
            "offsets": np.array(list(map(by_lane, stage.offsets)), np.int64),
            "states": np.array(sum(stage.states.values(), ()), dtype).repeat(len(examples)),
            "buffers": np.zeros(len(examples) * stage.buffer_words, dtype),
        }
        held = {name: self._device.put(array) for name, array in arrays.items()}
        self._arrays += held.values()
        return {"lanes": len(examples)} | {name: self._device.address(array) for name, array in held.items()}

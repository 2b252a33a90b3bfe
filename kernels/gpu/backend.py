"""Runs a batch on the GPU: group the steps, update the books, run each phase, bring the rows back."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from warptape.kernels.addresses import ints_at, step_at
from warptape.kernels.backend import Backend, RunExchanges, plain_memory
from warptape.kernels.features.compiler import OUTPUTS_MAX
from warptape.kernels.features.program import Op, Phase, Program
from warptape.kernels.gpu.source import BLOCK_THREADS, PREFETCH_STEPS, ProgramSource, block_rows
from warptape.kernels.jit import kernel
from warptape.kernels.records import STEP

if TYPE_CHECKING:
    from warptape.kernels.gpu.cuda import Cuda

_ARRIVED = ("arrived_steps", "arrived_rows", "arrived_places", "arrived_starts")
_POINTERS = (
    "steps",
    "rows",
    "origins",
    "starts",
    "state",
    "ports",
    "constants",
    "books",
    "queries",
    "book_faults",
)
_COUNTS = ("step_count", "group_count", "steps_max", "output_count", "port_count", "query_count")
BATCH = np.dtype(
    [*((name, "i8") for name in (*_ARRIVED, *_POINTERS, *_COUNTS)), ("results", "i8", (OUTPUTS_MAX,))]
)
_STEP_COUNT, _GROUP_COUNT, _RESULTS = (
    (BATCH.names or ()).index(name) for name in ("step_count", "group_count", "results")
)

WARP_THREADS = 32
SINGLE_BLOCKS_MAX = 128
DIRECT_BYTES_MAX = 32 << 10
"""Kernels write rows straight to the host up to this size. Beyond it, one copy beats scattered writes."""


class GpuBackend(Backend):
    def __init__(
        self,
        program: Program,
        steps_max: int,
        instruments_max: int,
        book_levels_max: int,
        cuda: "Cuda",
        memory: str,
    ) -> None:
        self._cuda = cuda
        self._memory = memory if memory != "auto" else "unified" if cuda.is_coherent else "pinned"
        self._batch = np.zeros(1, BATCH)
        self._words = self._batch.view(np.int64)
        super().__init__(program, steps_max, instruments_max, book_levels_max)
        source = ProgramSource(program)
        find_kernel = cuda.compile(source.text)
        self._gather, self._run_books = find_kernel("gather"), find_kernel("run_books")
        self._phases = [
            (
                phase,
                find_kernel(f"run_phase_{number}"),
                len(block_rows(phase)),
                any(task.lanes > 1 for task in phase.tasks),
            )
            for number, phase in enumerate(program.phases)
        ]

        self._places, self._starts = (self.allocate(4 * steps_max + 4).view(np.int32) for _ in range(2))
        self._group_of = np.zeros(instruments_max, np.int32)
        self._ports = self.allocate(8 * steps_max * program.port_count).view(np.float64)
        self._grouping = [
            cuda.address(array) for array in (self.steps, self._group_of, self._places, self._starts)
        ]
        arrived = dict(zip(_ARRIVED, (self.steps, self.row_indexes, self._places, self._starts), strict=True))
        # Kernels cannot read plain memory, so it is copied to a twin on the device.
        self._twins = [(self._like(array), array) for array in arrived.values() if self._memory == "plain"]
        self._arrays = arrived | dict(zip(_ARRIVED, (twin for twin, _ in self._twins), strict=False))
        self._arrays |= {
            "steps": self._reserve((steps_max + PREFETCH_STEPS) * STEP.itemsize, np.uint8),
            "rows": self._like(self.row_indexes),
            "origins": self._like(self._places),
            "starts": self._like(self._starts),
            "ports": self._like(self._ports),
            "constants": self._uploaded(source.constants),
            "books": self.book_addresses,
            "queries": self._uploaded(program.book_queries),
            "book_faults": self._like(self.book_faults),
        }
        row_bytes = [
            len(output.schema.columns) * np.dtype(output.schema.dtype).itemsize for output in program.outputs
        ]
        self._check_room(steps_max * sum(row_bytes), f"a batch of {steps_max:,} rows")
        self._results = [self._reserve(steps_max * size_bytes, np.uint8) for size_bytes in row_bytes]
        self._direct_bytes_max = [self._direct_limit(index) for index in range(len(row_bytes))]
        for name, array in (self._arrays | {"state": self.state}).items():
            self._batch[name] = cuda.address(array)
        self._batch["steps_max"], self._batch["output_count"] = steps_max, len(program.outputs)
        self._batch["port_count"], self._batch["query_count"] = program.port_count, len(program.book_queries)

    def allocate(self, size_bytes: int) -> NDArray[np.uint8]:
        if self._memory == "plain" or not size_bytes:
            return plain_memory(size_bytes)
        return self._cuda.host_memory(size_bytes, is_unified=self._memory == "unified")

    def admit(self, instrument_count: int) -> None:
        super().admit(instrument_count)
        self._batch["state"] = self._cuda.address(self.state)

    def warm_up(self) -> None:
        self._cuda.launch(self._run_books, (1,), BLOCK_THREADS, self._batch)
        self.run(0, [], None)

    def run(self, count: int, results: Sequence[NDArray[Any]], exchange: RunExchanges | None) -> None:
        cuda, words = self._cuda, self._words
        groups = _group_by_instrument(count, *self._grouping)
        words[_STEP_COUNT], words[_GROUP_COUNT] = count, groups
        copies = []
        for index, values in enumerate(results):
            is_direct = values.nbytes <= self._direct_bytes_max[index]
            address = words[_RESULTS + index] = cuda.address(values if is_direct else self._results[index])
            if values.nbytes and not is_direct:
                copies.append((cuda.address(values), address, values.nbytes))
        for twin, array in self._twins:
            cuda.copy(cuda.address(twin), cuda.address(array), array[: count + 1].nbytes)

        cuda.launch(self._gather, (4 * count // BLOCK_THREADS + 1,), BLOCK_THREADS, self._batch)
        single_blocks = min(groups * WARP_THREADS // BLOCK_THREADS + 1, SINGLE_BLOCKS_MAX)
        if self.books or len(self.program.book_queries):
            cuda.launch(self._run_books, (single_blocks,), BLOCK_THREADS, self._batch)
            copies.append((cuda.address(self.book_faults), cuda.address(self._arrays["book_faults"]), count))
        for phase, phase_kernel, rows, has_grid in self._phases:
            cuda.launch(
                phase_kernel,
                (max(groups, 1) if has_grid else single_blocks, rows),
                BLOCK_THREADS,
                self._batch,
            )
            if exchange and phase.exchanges:
                self._exchange(phase, count, exchange)
        for copy in copies:
            cuda.copy(*copy)
        cuda.wait()

    def _exchange(self, phase: Phase, count: int, exchange: RunExchanges) -> None:
        ports = self._ports[: count * self.program.port_count]
        on_host, on_device = self._cuda.address(ports), self._cuda.address(self._arrays["ports"])
        self._cuda.copy(on_host, on_device, ports.nbytes)
        self._cuda.wait()
        exchange(phase, ports.reshape(count, -1))
        self._cuda.copy(on_device, on_host, ports.nbytes)

    def _direct_limit(self, output: int) -> float:
        """A grid's lanes write whole stretches of a row, which cross the link as well as a copy does."""
        if self._memory == "plain":
            return 0
        nodes = (node for phase in self.program.phases for task in phase.tasks for node in task.nodes)
        is_all_grids = all(
            node.lanes >= WARP_THREADS for node in nodes if node.op is Op.WRITE and node.detail[0] == output
        )
        return np.inf if is_all_grids and self._memory == "pinned" else DIRECT_BYTES_MAX

    def _like(self, array: NDArray[Any]) -> Any:
        return self._reserve(array.nbytes, np.uint8)

    def _uploaded(self, array: NDArray[Any]) -> Any:
        twin = self._like(array)
        self._store(twin, array)
        return twin

    def _reserve(self, length: int, dtype: type = np.float64) -> Any:
        return self._cuda.device_array(length, dtype)

    def _store(self, target: Any, values: Any) -> None:
        values = np.ascontiguousarray(values) if isinstance(values, np.ndarray) else values
        assert target.nbytes == values.nbytes
        self._cuda.copy(self._cuda.address(target), self._cuda.address(values), target.nbytes)
        self._cuda.wait()

    def _fetch(self, source: Any) -> NDArray[np.float64]:
        values = np.empty(source.shape)
        self._store(values, source)
        return values

    def _address(self, array: Any) -> int:
        return self._cuda.address(array)

    def _spare_bytes(self) -> int:
        return self._cuda.spare_bytes()


@kernel
def _group_by_instrument(
    count: int, steps: int, groups_address: int, places_address: int, starts_address: int
) -> int:
    """A stable counting sort, with groups in order of first arrival. Returns how many there are."""
    group_of, places, starts = ints_at(groups_address), ints_at(places_address), ints_at(starts_address)
    group_count = starts[0] = 0
    for index in range(count):
        instrument = step_at(steps, index).instrument
        if not group_of[instrument]:  # numbered from 1, so that 0 means unseen
            group_count += 1
            group_of[instrument], starts[group_count] = group_count, 0
        places[index] = starts[group_of[instrument]]
        starts[group_of[instrument]] += 1
    for group in range(group_count):
        starts[group + 1] += starts[group]
    for index in range(count):
        instrument = step_at(steps, index).instrument
        places[index] += starts[group_of[instrument] - 1]
        if places[index] + 1 == starts[group_of[instrument]]:
            group_of[instrument] = 0
    return group_count

"""Runs a batch on the GPU: group the steps, update the books, run each phase, bring the rows back."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from warptape.kernels.addresses import address_of
from warptape.kernels.backend import Backend, Block, RunExchanges, plain_memory
from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.program import Op, Phase, Program
from warptape.kernels.gpu.launching import BATCH, LAUNCH, LAUNCHER, launch
from warptape.kernels.gpu.source import BLOCK_THREADS, WARP_THREADS, ProgramSource, blocks_across

if TYPE_CHECKING:
    from warptape.kernels.gpu.cuda import Cuda

ENTRY_BYTES_MAX = 128
DIRECT_BYTES_MAX = 64 << 10
"""Kernels write rows straight to the host up to this size. Beyond it, one copy beats scattered writes."""
GATHER, BOOKS, FIRST_PHASE = range(3)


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
        super().__init__(program, steps_max, instruments_max, book_levels_max)
        row_bytes = [
            len(output.schema.columns) * np.dtype(output.schema.dtype).itemsize for output in program.outputs
        ]
        self._check_room(
            steps_max * (sum(row_bytes) + 8 * program.port_count), f"a batch of {steps_max:,} rows"
        )
        self._results = [self._reserve(steps_max * size_bytes, np.uint8) for size_bytes in row_bytes]
        self._is_streamed = [
            self._memory == "pinned" and _is_all_grids(program, index) for index in range(len(row_bytes))
        ]
        self._direct_bytes_max = 0 if self._memory == "plain" else DIRECT_BYTES_MAX
        self._ports = self._stage(8 * steps_max * program.port_count).view(np.float64)

        source = ProgramSource(program)
        self._find_kernel = cuda.compile(source.text)  # which also keeps the kernels loaded
        self._launches = self._plan_launches()
        self._books_kernel = self._launches["kernel"][BOOKS]
        self._arrays = self._batch_arrays(source.constants)
        self._batch = _record(
            BATCH,
            {name: cuda.address(array) for name, array in self._arrays.items()}
            | {"state": self.state_address, "steps_max": steps_max}
            | {"port_count": program.port_count, "query_count": len(program.book_queries)},
        )
        self._batch["row_bytes"][0, : len(row_bytes)] = row_bytes
        self._result_addresses, self._held_addresses = (
            self._batch["results"][0],
            self._batch["held_results"][0],
        )
        self._launcher_arrays = {
            "batch": self._batch,
            "arguments": np.array([address_of(self._batch)]),
            "launches": self._launches,
            "group_of": np.zeros(instruments_max, np.int32),
            "members": np.zeros(steps_max + 1, np.int32),
            "groups": np.zeros(steps_max, np.int32),
        }
        addresses = {name: address_of(array) for name, array in self._launcher_arrays.items()}
        self._launcher = _record(LAUNCHER, cuda.driver | addresses)
        self._launcher_address = address_of(self._launcher)

    def allocate(self, size_bytes: int) -> NDArray[np.uint8]:
        if self._memory == "plain":
            return plain_memory(size_bytes)
        return self._cuda.host_memory(size_bytes, is_unified=self._memory == "unified")

    def admit(self, instrument_count: int) -> None:
        super().admit(instrument_count)
        self._batch["state"] = self.state_address

    def open_book(self, instrument: int) -> None:
        super().open_book(instrument)
        self._launches["kernel"][BOOKS] = self._books_kernel

    def warm_up(self) -> None:
        self._launch(0, GATHER, len(self._launches), then_wait=True)
        if not self.books and not len(self.program.book_queries):
            self._launches["kernel"][BOOKS] = 0

    def run(
        self,
        count: int,
        results: Sequence[Block],
        exchange: RunExchanges | None,
        meanwhile: Callable[[], None] | None = None,
    ) -> None:
        copies, first, last = [], GATHER, len(self._launches) - 1
        for index, (address, size_bytes) in enumerate(results):
            held = address if size_bytes <= self._direct_bytes_max else self._address(self._results[index])
            if held != address and self._is_streamed[index]:
                last = len(self._launches)
            elif held != address:
                copies.append((address, held, size_bytes))
                address = held
            self._result_addresses[index], self._held_addresses[index] = address, held
        if meanwhile:
            self._launch(count, GATHER, first := BOOKS, then_wait=True)
        for stop, phase in enumerate(self.program.phases, FIRST_PHASE + 1):
            if exchange and phase.exchanges:
                self._launch(count, first, stop, then_wait=False)
                self._exchange(phase, count, exchange)
                first = stop
        self._launch(count, first, last, then_wait=not (copies or meanwhile))
        for copy in copies:
            self._cuda.copy(*copy)
        if meanwhile:
            meanwhile()
        if copies or meanwhile:
            self._cuda.wait()

    def _launch(self, count: int, first: int, stop: int, then_wait: bool) -> None:
        if error := launch(self._launcher_address, count, first, stop, then_wait):
            raise WarptapeError(f"the GPU failed: {self._cuda.describe(error)}")

    def _exchange(self, phase: Phase, count: int, exchange: RunExchanges) -> None:
        ports = self._ports[: count * self.program.port_count]
        on_host, on_device = address_of(ports), self._address(self._arrays["ports"])
        self._cuda.copy(on_host, on_device, ports.nbytes)
        self._cuda.wait()
        exchange(phase, ports.reshape(count, -1))
        self._cuda.copy(on_device, on_host, ports.nbytes)

    def _plan_launches(self) -> NDArray[Any]:
        launches = [("gather", 1, 4, 0), ("run_books", 1, 0, WARP_THREADS)]
        for number, phase in enumerate(self.program.phases):
            team_threads = BLOCK_THREADS if any(task.lanes > 1 for task in phase.tasks) else WARP_THREADS
            launches.append((f"run_phase_{number}", max(blocks_across(phase), 1), 0, team_threads))
        launches.append(("send_held_rows", 1, WARP_THREADS, 0))
        return np.array(
            [(self._cuda.handle(self._find_kernel(name)), *rest) for name, *rest in launches], LAUNCH
        )

    def _batch_arrays(self, constants: NDArray[np.float64]) -> dict[str, Any]:
        places, starts = (self._stage(4 * (len(self.steps) + 2)) for _ in range(2))
        return {
            "arrived_steps": self.steps,
            "arrived_rows": self.row_indexes,
            "arrived_places": places,
            "arrived_starts": starts,
            "entries": self._reserve(len(self.steps) * ENTRY_BYTES_MAX, np.uint8),
            "starts": self._like(starts),
            "ports": self._like(self._ports),
            "constants": self._uploaded(constants),
            "books": self.book_addresses,
            "queries": self._uploaded(self.program.book_queries),
            "book_faults": self.book_faults,
        }

    def _like(self, array: NDArray[Any]) -> Any:
        return self._reserve(array.nbytes, np.uint8)

    def _uploaded(self, array: NDArray[Any]) -> Any:
        twin = self._like(array)
        self._store(twin, array)
        return twin

    def _stage(self, size_bytes: int) -> NDArray[np.uint8]:
        return self._cuda.host_memory(size_bytes, is_unified=False)

    def _reserve(self, length: int, dtype: type = np.float64, is_dense: bool = False) -> Any:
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


def _is_all_grids(program: Program, output: int) -> bool:
    """A grid's lanes write whole stretches of a row, which cross the link as well as a copy does."""
    nodes = (node for phase in program.phases for task in phase.tasks for node in task.nodes)
    return all(
        node.lanes >= WARP_THREADS for node in nodes if node.op is Op.WRITE and node.detail[0] == output
    )


def _record(dtype: np.dtype[Any], fields: dict[str, int]) -> NDArray[Any]:
    record = np.zeros(1, dtype)
    for name, value in fields.items():
        record[name] = value
    return record

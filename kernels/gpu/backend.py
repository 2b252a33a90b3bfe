"""Runs a batch on the GPU: group the steps, update the books, run each phase, bring the rows back."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from warptape.kernels.backend import SMALLER_BATCH, Backend, Block, HostOpStages, RunHostOps, plain_memory
from warptape.kernels.crew import Crew
from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.program import Op, Program, nodes_of
from warptape.kernels.gpu import launching
from warptape.kernels.gpu.launching import BOOKS, gather, gather_few, launch, wait
from warptape.kernels.gpu.source import BLOCK_THREADS, WARP_THREADS, ProgramSource, blocks_across
from warptape.kernels.native.addresses import Fields, address_of
from warptape.kernels.native.stages import Stage, stage_of
from warptape.kernels.triggers import ANY_TICK

if TYPE_CHECKING:
    from warptape.kernels.gpu.cuda import Cuda

ENTRY_BYTES_MAX = 128
DIRECT_BYTES_MAX = 64 << 10
"""Kernels write rows straight to the host up to this size. Beyond it, one copy beats scattered writes."""
DIRECT_GRID_BYTES_MAX = 16 << 20
"""A grid's lanes write whole stretches of a row, which cross the link nearly as well as a copy does."""
FEW_STEPS = 2048
PART_BYTES_MIN = 8 << 20
"""A batch is computed in parts, if each then has this much in rows."""


class GpuBackend(Backend):
    POOL_SHARE = 1 / 128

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
        self._overflows = self._stage(1 + self.row_indexes.size)
        self._overflows[:] = 0
        self.overflow_address = address_of(self._overflows)
        self._row_bytes = row_bytes = [output.schema.values_bytes for output in program.outputs]
        step_bytes = sum(row_bytes) + 8 * program.port_count + ENTRY_BYTES_MAX
        self._check_room(steps_max * step_bytes, f"a batch of {steps_max:,} rows", SMALLER_BATCH)
        self._results = [self._reserve(steps_max * size_bytes, np.uint8) for size_bytes in row_bytes]
        self._held_addresses = [cuda.address(array) for array in self._results]
        self._direct_bytes_max = [self._direct_limit(output) for output in range(len(row_bytes))]
        self._ports = self._stage(8 * steps_max * program.port_count).view(np.float64)

        source = ProgramSource(program)
        self._find_kernel = cuda.compile(source.text)  # which also keeps the kernels loaded
        self._launches = self._plan_launches()
        self._books_kernel = self._launches["kernel"][BOOKS]
        self._arrays = self._batch_arrays(source.constants)
        self._batch = Fields(launching.BATCH, **{name: cuda.address(x) for name, x in self._arrays.items()})
        self._batch.update(steps_max=steps_max, port_count=program.port_count)
        self._batch["query_count"] = len(program.book_queries)
        self._result_addresses = self._batch.record["results"][0]
        self._launcher_arrays = {
            "batch": self._batch.record,
            "arguments": np.array([self._batch.address]),
            "launches": self._launches,
            "step_slots": self.step_slots,
            "counts": np.zeros(instruments_max, np.int32),
            "members": np.zeros(steps_max + 1, np.int32),
        }
        addresses = {name: address_of(array) for name, array in self._launcher_arrays.items()}
        self._launcher = Fields(launching.LAUNCHER, **cuda.driver, **addresses, starts=self._batch["starts"])
        self._launcher_address = self._launcher.address
        routes = zip(self._held_addresses, row_bytes, self._direct_bytes_max, strict=True)
        self._routes = np.array([(0, *route) for route in routes], launching.ROUTE)
        self._prompt = Fields(launching.PROMPT, routes=address_of(self._routes), route_count=len(row_bytes))
        self._prompt.update(launcher=self._launcher_address, launch_count=len(self._launches))
        self._row_counts = np.zeros(len(row_bytes), np.int64)
        self._side = 0
        self._crew: Crew | None = None
        self._point_at_state()

    def allocate(self, size_bytes: int) -> NDArray[np.uint8]:
        if self._memory == "plain":
            return plain_memory(size_bytes)
        return self._cuda.host_memory(size_bytes, is_unified=self._memory == "unified")

    def _point_at_state(self) -> None:
        self._batch.update(state=self.state_address, pool=self.pool.address)

    def open_book(self, instrument: int) -> None:
        super().open_book(instrument)
        self._launches["kernel"][BOOKS] = self._books_kernel

    def close(self) -> None:
        self._crew = None

    def warm_up(self) -> None:
        if self.threads > 1:
            self._crew = Crew(1)
            self._prompt_stage()  # compiles it now
        for start in (gather, gather_few):
            self._check(start(self._launcher_address, 0, 1))
        self._check(launch(self._launcher_address, 0, BOOKS, len(self._launches)))
        self._check(wait(self._launcher_address))
        if not self.books and not len(self.program.book_queries):
            self._launches["kernel"][BOOKS] = 0

    def run(
        self,
        count: int,
        results: Sequence[Block],
        host_op: RunHostOps | None,
        meanwhile: Callable[[], None] | None = None,
        keeps_steps: bool = False,
        side: int = 0,
    ) -> None:
        self.make_room(count)
        self._turn_to(side)
        launcher = self._launcher_address
        total_bytes = 0
        for _, size_bytes in results:
            total_bytes += size_bytes
        part_steps = count // min(total_bytes // PART_BYTES_MIN or 1, launching.PARTS_MAX) + 1
        if FEW_STEPS < count < part_steps and self._crew and meanwhile and keeps_steps and not host_op:
            # Grouping takes half as long as planning, so it is left to another thread.
            self._row_counts[:] = np.array(results)[:, 1] // np.maximum(self._row_bytes, 1)
            self._route(results, address_of(self._row_counts))
            self._crew.run([self._prompt_stage()], count, meanwhile)
            return self._finish_stage()
        self._check((gather if count > FEW_STEPS else gather_few)(launcher, count, part_steps))
        held = self._aim(results)
        if meanwhile and not keeps_steps:
            self._check(wait(launcher))
        first = self._run_to_last_host_op(count, part_steps, host_op) if host_op else BOOKS
        if part_steps < count:
            self._finish_in_parts(count, part_steps, first, held)
        else:
            self._check(launch(launcher, 0, first, len(self._launches)))
            for output, (address, size_bytes) in held.items():
                self._cuda.copy(address, self._held_addresses[output], size_bytes)
        if meanwhile:
            meanwhile()
        self._check(wait(launcher))

    def stages(self, host_ops: HostOpStages) -> list[Stage] | None:
        if any(host_op.triggers & ANY_TICK for phase in self.program.phases for host_op in phase.host_ops):
            return None
        return [self._prompt_stage()]

    def _prompt_stage(self) -> Stage:
        return stage_of(launching.run_promptly, self._prompt.address, self._finish_stage)

    def _turn_to(self, side: int) -> None:
        if side != self._side:
            self._side, (steps, step_slots, row_indexes) = side, self.sides[side]
            self._batch.update(arrived_steps=address_of(steps), arrived_rows=address_of(row_indexes))
            self._launcher["step_slots"] = address_of(step_slots)

    def aim_stages(self, results: Sequence[Block], row_counts_address: int) -> None:
        self._turn_to(0)
        self._route(results, row_counts_address)

    def _route(self, results: Sequence[Block], row_counts_address: int) -> None:
        self._routes["on_host"] = [address for address, _ in results]
        self._prompt["row_counts"] = row_counts_address

    @contextmanager
    def host_ports(self, step_count: int) -> Iterator[NDArray[np.float64]]:
        ports = self._ports[: step_count * self.program.port_count]
        on_host = address_of(ports)
        on_device = self._address(self._arrays["ports"])
        self._cuda.copy(on_host, on_device, ports.nbytes)
        self._cuda.wait()
        yield ports.reshape(step_count, -1)
        self._cuda.copy(on_device, on_host, ports.nbytes)

    def gpu_ports(self) -> int:
        self._cuda.wait()
        return self._address(self._arrays["ports"])

    def take_overflows(self) -> NDArray[np.bool_] | None:
        if not self._overflows[0]:
            return None
        found = self._overflows[1:].reshape(self.row_indexes.shape) != 0
        self._overflows[:] = 0
        return found

    def _aim(self, results: Sequence[Block]) -> dict[int, Block]:
        """Tell the kernels where to write. Returns the outputs whose rows must be copied from there."""
        held = {}
        for output, (address, size_bytes) in enumerate(results):
            if size_bytes > self._direct_bytes_max[output]:
                held[output] = (address, size_bytes)
                address = self._held_addresses[output]
            self._result_addresses[output] = address
        return held

    def _run_to_last_host_op(self, count: int, part_steps: int, host_op: RunHostOps) -> int:
        """Returns the first launch that is left to make."""
        first = BOOKS
        for stop, phase in enumerate(self.program.phases, launching.FIRST_PHASE + 1):
            if phase.host_ops:
                for part in range(-(-count // part_steps)):
                    self._check(launch(self._launcher_address, part, first, stop))
                host_op(phase, count)
                first = stop
        return first

    def _finish_in_parts(self, count: int, part_steps: int, first: int, held: dict[int, Block]) -> None:
        """The rows of one part cross the link while the next part is computed."""
        copies, row_indexes = [], self.sides[self._side].row_indexes
        sent_bytes = dict.fromkeys(held, 0)
        for part, start in enumerate(range(0, count, part_steps)):
            self._check(launch(self._launcher_address, part, first, len(self._launches)))
            mark = self._cuda.mark()
            for output, (address, _) in held.items():
                last_row = int(row_indexes[output, start : min(start + part_steps, count)].max())
                sent = sent_bytes[output]
                ready = (last_row + 1) * self._row_bytes[output]
                if ready > sent:
                    copies.append((mark, address + sent, self._held_addresses[output] + sent, ready - sent))
                    sent_bytes[output] = ready
        self._cuda.copy_beside(copies)

    def _check(self, error: int) -> None:
        if error:
            raise WarptapeError(f"the GPU failed: {self._cuda.describe(error)}")

    def _finish_stage(self) -> None:
        self._check(self._prompt["error"] or wait(self._launcher_address))

    def _direct_limit(self, output: int) -> int:
        if self._memory == "pinned" and _is_all_grids(self.program, output):
            return DIRECT_GRID_BYTES_MAX
        return 0 if self._memory == "plain" else DIRECT_BYTES_MAX

    def _plan_launches(self) -> NDArray[Any]:
        launches = [("gather", 1, 4, 0), ("run_books", 1, 0, WARP_THREADS)]
        for number, phase in enumerate(self.program.phases):
            group_threads = BLOCK_THREADS if any(task.lanes > 1 for task in phase.tasks) else WARP_THREADS
            launches.append((f"run_phase_{number}", max(blocks_across(phase), 1), 0, group_threads))
        found = [(self._cuda.handle(self._find_kernel(name)), *rest) for name, *rest in launches]
        return np.array(found, launching.LAUNCH)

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
            "skips": self.skips,
            "overflows": self._overflows,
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

    def _address(self, array: Any) -> int:
        return self._cuda.address(array)

    def _spare_bytes(self) -> int:
        return self._cuda.spare_bytes()


def _is_all_grids(program: Program, output: int) -> bool:
    writes = (node for node in nodes_of(program.phases) if node.op is Op.WRITE)
    return all(node.lanes >= WARP_THREADS for node in writes if node.detail[0] == output)

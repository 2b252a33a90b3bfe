"""What the engine asks of a device, and the state that both devices keep in the same layout."""

import mmap
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warptape.kernels.errors import NoRoom
from warptape.kernels.features.program import Node, Phase, Program
from warptape.kernels.native import spare_memory
from warptape.kernels.native.addresses import address_of
from warptape.kernels.native.stages import Stage
from warptape.kernels.pools import Memory, Pool
from warptape.kernels.primitives import book
from warptape.kernels.records import STEP, Records

RESERVED_STATE_BYTES = 1 << 30
"""Room for this much state is set aside at the start. Beyond it, state moves to a larger block."""
THREADS_MAX = 256
_HUGE_FROM_BYTES = 4 << 20
SMALLER_STATE = "use fewer symbols, shorter windows, smaller grids or fewer book levels"
SMALLER_WINDOWS = "give long windows a step, as in rolling_sum(size, '1d', step='1m'), or lower --max-batch"
SMALLER_BATCH = "use a lower --max-batch or fewer features"

RunHostOps = Callable[[Phase, int], None]
"""Fills the result ports of a phase's host operations, for that many steps."""
HostOpStages = Callable[[Phase, NDArray[np.float64]], list[Stage] | None]
"""The same for ticks, compiled, in an array of steps by ports. None if that cannot be."""

Block = tuple[int, int]
"""An address in memory from `Backend.allocate`, and a size in bytes."""


def plain_memory(size_bytes: int, is_dense: bool = True) -> NDArray[np.uint8]:
    """Page-aligned, and taking up memory only where it is touched: in huge pages, if it fills densely."""
    try:  # NumPy's zeros may be the allocator's used memory, which it would touch all at once
        memory = mmap.mmap(-1, max(size_bytes, 1), mmap.MAP_PRIVATE)
    except (OSError, OverflowError):
        if not is_dense:
            raise
        raise NoRoom(f"there is no room for {size_bytes >> 20:,} MB on the host; {SMALLER_BATCH}") from None
    if is_dense and size_bytes >= _HUGE_FROM_BYTES:
        with suppress(OSError):  # a kernel without them
            memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)[:size_bytes]


class StepArrays(NamedTuple):
    """A batch, as the sequencer writes it."""

    steps: Records
    step_slots: NDArray[np.int32]
    """Each step's instrument again, so that steps can be grouped without being read."""
    row_indexes: NDArray[np.int32]
    """For each output and step, the row to write, or -1."""


class Backend(ABC):
    """Runs a program on the steps that the sequencer has written to `steps` and the arrays beside it.

    Its memory is the host's, unless a device has its own.
    """

    POOL_SHARE = 1 / 8
    """Of the spare memory, for windows at the start. The host's costs nothing until it is touched."""
    threads = 1
    """How many of the host's may work on a large batch. Set it before `warm_up`."""
    overflow_address: int
    """Of a byte that is set while `take_overflows` has something to give."""

    def __init__(self, program: Program, steps_max: int, instruments_max: int, book_levels_max: int) -> None:
        self.program = program
        self.sides = [self._stage_steps(steps_max) for _ in range(2)]
        """One batch can be planned on one side while another is run from the other. Most use the first."""
        self.steps, self.step_slots, self.row_indexes = self.sides[0]
        self.book_faults = self._stage(steps_max)
        """Row flags, set for the steps that end a book message."""
        self.skips = self._stage(steps_max * len(program.gates) + 1)
        """By step and gate: set where a watched step finds the gate null. Whoever reads it clears it."""
        self.skips[:] = 0
        self.instrument_count = 0
        self.books: dict[int, Any] = {}
        self._instruments_max = instruments_max
        self._instruments_expected = 0
        self._book_header = np.zeros(book.BOOK_HEADER_WORDS)
        self._book_header[[book.LEVELS_MAX, book.ROOM]] = book_levels_max, book_levels_max * 5 // 4 + 4
        self._side_words = book.SIDE_HEADER_WORDS + book.LEVEL_WORDS * int(self._book_header[book.ROOM])
        self.book_addresses = self._reserve(instruments_max, np.int64)
        self._store(self.book_addresses, np.zeros(instruments_max, np.int64))
        self._initial_state = self._reserve(len(program.initial_state))
        self._store(self._initial_state, program.initial_state)
        reserved = max(min(RESERVED_STATE_BYTES, self._spare_bytes() // 4) // program.initial_state.nbytes, 1)
        self._reserve_state(min(reserved, instruments_max))
        self.pool = Pool(
            Memory(self._reserve_pool, self._store, self._fetch, self._address),
            program.pool_words_per_step,
            min(RESERVED_STATE_BYTES, int(self._spare_bytes() * self.POOL_SHARE)),
        )

    def allocate(self, size_bytes: int) -> NDArray[np.uint8]:
        """Host memory for a ring."""
        return plain_memory(size_bytes)

    def _stage(self, size_bytes: int) -> NDArray[np.uint8]:
        """Host memory that kernels use directly."""
        return plain_memory(size_bytes)

    def _stage_steps(self, steps_max: int) -> StepArrays:
        return StepArrays(
            self._stage(steps_max * STEP.itemsize).view(STEP),
            plain_memory(4 * steps_max).view(np.int32),
            self._stage(4 * len(self.program.outputs) * steps_max).view(np.int32).reshape(-1, steps_max),
        )

    @abstractmethod
    def run(
        self,
        count: int,
        results: Sequence[Block],
        host_op: RunHostOps | None,
        meanwhile: Callable[[], None] | None = None,
        keeps_steps: bool = False,
        side: int = 0,
    ) -> None:
        """Run a side's first `count` steps, and write each output's values to its block in `results`.

        A device or a crew that works by itself may call `meanwhile` while it does: at once if that
        `keeps_steps` as they are, and otherwise when it has read them.
        """

    @abstractmethod
    def stages(self, host_ops: HostOpStages) -> list[Stage] | None:
        """What `run` does with ticks, for compiled callers. None if that needs Python."""

    @abstractmethod
    def aim_stages(self, results: Sequence[Block], row_counts_address: int) -> None:
        """Say where the stages write, and where they find each output's count of rows. `run` undoes this."""

    @abstractmethod
    def host_ports(self, step_count: int) -> AbstractContextManager[NDArray[np.float64]]:
        """Within a host operation: an array of steps by ports, to read and write."""

    def gpu_ports(self) -> int | None:
        """Within a host operation: the address of the ports, if they are on a GPU."""
        return None

    @abstractmethod
    def warm_up(self) -> None:
        """Compile and load every kernel."""

    def close(self) -> None:  # noqa: B027
        """End its threads. Its memory goes when it does."""

    @abstractmethod
    def _point_at_state(self) -> None:
        """Tell the kernels where the state and the pool now are."""

    def _reserve(self, length: int, dtype: type = np.float64, is_dense: bool = False) -> Any:
        """An array in the device's memory, with no set contents. A dense one fills from its start."""
        return plain_memory(8 * length, is_dense).view(dtype)

    def _store(self, target: Any, values: Any) -> None:
        """Copy from the host or the device to a contiguous array on the device."""
        target[...] = values

    def _fetch(self, source: Any) -> NDArray[np.float64]:
        """A copy on the host."""
        values = spare_memory.empty(source.shape, np.float64)
        self._store(values, source)
        return values

    def _address(self, array: Any) -> int:
        return address_of(array)

    def _spare_bytes(self) -> int:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * 3 // 4

    @abstractmethod
    def take_overflows(self) -> NDArray[np.bool_] | None:
        """By output and row of the last run: whether a window has passed its limit. None if none has."""

    def check_room_for(self, instrument_count: int) -> None:
        """Raise if the state could not grow to hold that many instruments."""
        if instrument_count > len(self.state):
            self._check_state_room(instrument_count)
            self._instruments_expected = instrument_count

    def admit(self, instrument_count: int) -> None:
        """Give state to the instruments that are new."""
        if instrument_count > len(self.state):
            kept = self.state[: self.instrument_count]
            # Both blocks are held during a move, so going by stages would need more than was checked.
            wanted = min(max(2 * len(self.state), self._instruments_expected), self._instruments_max)
            fitting = self._spare_bytes() // self.program.initial_state.nbytes
            self._reserve_state(max(instrument_count, min(wanted, fitting)))
            self._store(self.state[: len(kept)], kept)
            self._point_at_state()
        self.reset(self.instrument_count, instrument_count)
        self.instrument_count = instrument_count

    def reset(self, first: int, stop: int) -> None:
        fresh = self.state[first:stop]
        done = 1
        self._store(fresh[0], self._initial_state)
        while done < len(fresh):
            more = min(done, len(fresh) - done)
            self._store(fresh[done : done + more], fresh[:more])
            done += more

    @contextmanager
    def editing(self, instrument: int, node: Node) -> Iterator[NDArray[np.float64]]:
        """Between runs: the state of a node that has one lane."""
        held = self.state[instrument][node.state_offset :][: node.state_words]
        words = self._fetch(held)
        yield words
        self._store(held, words)

    def open_book(self, instrument: int) -> None:
        self._check_room(16 * self._side_words, f"{len(self.books) + 1:,} order books")
        memory = self.books[instrument] = self._reserve(book.BOOK_HEADER_WORDS + 2 * self._side_words)
        self._store(memory[: book.BOOK_HEADER_WORDS], self._book_header)
        for side in self._sides(instrument):
            self._store(side[: book.SIDE_HEADER_WORDS], np.zeros(book.SIDE_HEADER_WORDS))
        self._store(self.book_addresses[instrument : instrument + 1], np.array([self._address(memory)]))

    def depth(self, instrument: int, levels: int) -> list[NDArray[np.float64]]:
        """The best bids and the best asks, as rows of price and size."""
        if instrument not in self.books:
            return [np.empty((0, 2)), np.empty((0, 2))]
        found = []
        for side, key_sign in zip(self._sides(instrument), (-1, 1), strict=True):
            first, count = self._fetch(side[: book.SIDE_HEADER_WORDS]).astype(int)
            pairs = self._fetch(side[book.SIDE_HEADER_WORDS + 2 * first :][: 2 * min(count, levels)])
            found.append(pairs.reshape(-1, 2) * (key_sign, 1))
        return found

    def snapshot_bytes(self) -> int:
        """Apart from books."""
        return int(self.state[: self.instrument_count].nbytes) + self.pool.snapshot_bytes()

    def snapshot(self) -> dict[str, NDArray[Any]]:
        arrays = {"features": self._fetch(self.state[: self.instrument_count]), "pool": self.pool.snapshot()}
        for instrument, memory in self.books.items():
            arrays[f"book/{instrument}"] = self._fetch(memory[: book.BOOK_HEADER_WORDS])
            bids, asks = self.depth(instrument, self._side_words)
            arrays |= {f"bids/{instrument}": bids, f"asks/{instrument}": asks}
            if arrays[f"book/{instrument}"][book.MADE_OF] == book.ORDERS:
                for side, name in zip(self._sides(instrument), ("bid_orders", "ask_orders"), strict=True):
                    first, count = self._fetch(side[: book.SIDE_HEADER_WORDS]).astype(int)
                    arrays[f"{name}/{instrument}"] = self._fetch(self._order_counts(side)[first:][:count])
        return arrays

    def restore(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        if saved := len(arrays["features"]):
            self._store(self.state[:saved], arrays["features"])
        self.pool.restore(arrays["pool"])
        self._point_at_state()
        for instrument in (int(name.removeprefix("book/")) for name in arrays if name.startswith("book/")):
            self.open_book(instrument)
            header = arrays[f"book/{instrument}"]
            header = np.pad(header, (0, book.BOOK_HEADER_WORDS - len(header)))  # earlier releases' are short
            header[[book.LEVELS_MAX, book.ROOM]] = self._book_header[[book.LEVELS_MAX, book.ROOM]]
            levels_max = int(header[book.LEVELS_MAX])  # it may have been saved under another limit
            for side, name, key_sign in zip(self._sides(instrument), ("bids", "asks"), (-1, 1), strict=True):
                pairs = arrays[f"{name}/{instrument}"][:levels_max] * (key_sign, 1)
                header[book.OVERFLOWED] = (
                    header[book.OVERFLOWED] or len(arrays[f"{name}/{instrument}"]) > levels_max
                )
                words = np.concatenate([[0, len(pairs)], pairs.ravel()])
                self._store(side[: len(words)], words)
                if len(counts := arrays.get(f"{name[:-1]}_orders/{instrument}", words[:0])[: len(pairs)]):
                    self._store(self._order_counts(side)[: len(counts)], counts)
            self._store(self.books[instrument][: book.BOOK_HEADER_WORDS], header)

    def make_room(self, step_count: int) -> None:
        if self.pool.make_room(step_count, self.instrument_count):
            self._point_at_state()

    def _reserve_pool(self, words: int) -> Any:
        self._check_room(8 * words, "the windows of a duration", SMALLER_WINDOWS)
        return self._reserve(words, is_dense=True)

    def _sides(self, instrument: int) -> Any:
        return self.books[instrument][book.BOOK_HEADER_WORDS :].reshape(2, self._side_words)

    def _order_counts(self, side: Any) -> Any:
        return side[-int(self._book_header[book.ROOM]) :]

    def _reserve_state(self, instrument_count: int) -> None:
        self._check_state_room(instrument_count)
        words = len(self.program.initial_state)
        self.state: Any = self._reserve(instrument_count * words, is_dense=True).reshape(-1, words)
        self.state_address = self._address(self.state)

    def _check_state_room(self, instrument_count: int) -> None:
        size_bytes = instrument_count * self.program.initial_state.nbytes
        self._check_room(size_bytes, f"the features of {instrument_count:,} instruments")

    def _check_room(self, size_bytes: int, purpose: str, advice: str = SMALLER_STATE) -> None:
        if size_bytes > (spare_bytes := self._spare_bytes()):
            raise NoRoom(
                f"there is no room for {purpose}: {size_bytes >> 20:,} MB more is needed, and "
                f"{max(spare_bytes, 0) >> 20:,} MB is free; {advice}"
            )

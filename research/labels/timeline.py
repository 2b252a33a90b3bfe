"""Values by instrument and time, which are added at one end and dropped at the other."""

from typing import NamedTuple

import numpy as np

from warptape.kernels.array_types import Floats, Ints, Mask
from warptape.kernels.growth import grown
from warptape.kernels.native.jit import kernel, rare_subroutine, subroutine
from warptape.kernels.records import Records

_RUN = np.dtype([(name, "i8") for name in ("first", "stop", "limit", "dropped", "last_ts", "has_late")])
"""An instrument's values lie from `first` until `stop`, and have room until `limit`."""
_ROOM_MIN = 8


class Store(NamedTuple):
    """What kernels see of a timeline."""

    values: Records
    runs: Records
    """By slot."""
    used: Ints
    """One number: where the space begins that no run has had."""


class Timeline:
    """Each instrument's values lie together. When they fill their room, they move to one of twice their size.

    Searches need a `tidy` after the last value was added. They are quickest in order of instrument and time.
    """

    def __init__(self, dtype: np.dtype) -> None:
        """Of records with a `ts` and a `value`."""
        self.store = Store(np.zeros(1, dtype), np.zeros(0, _RUN), np.zeros(1, np.int64))
        self._spare = np.zeros(1, dtype)

    @property
    def nbytes(self) -> int:
        return self._count * self.store.values.itemsize

    @property
    def _count(self) -> int:
        return int((self.store.runs["stop"] - self.store.runs["first"]).sum())

    def admit(self, slot_count: int) -> None:
        if slot_count > len(self.store.runs):
            self.store = self.store._replace(runs=grown(self.store.runs, slot_count))

    def repack(self) -> None:
        """Give every instrument room. Two arrays take turns, as fresh pages are slow."""
        values, runs, used = self.store
        needed = 2 * self._count + _ROOM_MIN * len(runs)
        if len(self._spare) < 2 * needed:
            self._spare = np.empty(3 * needed, values.dtype)
        self.store, self._spare = Store(self._spare, runs, used), values
        _move_all(values, self.store)

    def tidy(self, from_ts: int) -> None:
        """Put late values in their places. Before `from_ts`, keep only each instrument's last."""
        _tidy(self.store, from_ts)

    def index_at(self, slots: Ints, ts: Ints) -> Ints:
        """Of each instrument's last value at or before each time; else of the place before all of its own."""
        return _indices_at(self.store, np.ascontiguousarray(slots), np.ascontiguousarray(ts))

    def take(self, slots: Ints, indices: Ints) -> tuple[Records, Mask]:
        """The values there, and which of them are the instrument's own. The others are null."""
        found = np.zeros(len(slots), self.store.values.dtype)
        return found, _take(self.store, np.ascontiguousarray(slots), indices, found)

    def value_at(self, slots: Ints, ts: Ints) -> Floats:
        return self.take(slots, self.index_at(slots, ts))[0]["value"]


@subroutine
def make_room(store: Store, slot: int) -> bool:
    """For one more value. If that fails, it is time to `repack`."""
    run = store.runs[slot]
    return run.stop < run.limit or _move(store.values, store, slot)


@subroutine
def append(store: Store, slot: int, ts: int, value: float) -> Records:
    """Returns the record, for any other fields."""
    run = store.runs[slot]
    added = store.values[run.stop]
    added.ts, added.value = ts, value
    run.has_late |= ts < run.last_ts
    run.last_ts = ts
    run.stop += 1
    return added


@rare_subroutine
def _move(values: Records, to: Store, slot: int) -> bool:
    run, first = to.runs[slot], to.used[0]
    count = run.stop - run.first
    limit = first + 2 * count + _ROOM_MIN
    if limit > len(to.values):
        return False
    source, target = values[run.first : run.stop], to.values[first:limit]
    for at in range(count):
        target[at] = source[at]
    run.first, run.stop, run.limit = first, first + count, limit
    to.used[0] = limit
    return True


@kernel
def _move_all(values: Records, to: Store) -> None:
    to.used[0] = 0
    for slot in range(len(to.runs)):
        _move(values, to, slot)


@kernel
def _tidy(store: Store, from_ts: int) -> None:
    values = store.values
    for run in store.runs:
        if run.has_late:
            own = values[run.first : run.stop]
            for at, value in enumerate(own[np.argsort(own["ts"], kind="mergesort")]):
                own[at] = value
            run.has_late, run.last_ts = False, own[-1].ts
        dropped = max(_first_after(values, run.first, run.stop, from_ts - 1) - 1 - run.first, 0)
        run.first += dropped
        run.dropped += dropped


@kernel
def _indices_at(store: Store, slots: Ints, ts: Ints) -> Ints:
    found = np.empty(len(slots), np.int64)
    for row in range(len(slots)):
        run = store.runs[slots[row]]
        follows = row > 0 and slots[row] == slots[row - 1] and ts[row] >= ts[row - 1]
        low = found[row - 1] + 1 if follows else run.first
        found[row] = _first_after(store.values, low, run.stop, ts[row]) - 1
    return found


@subroutine
def _first_after(values: Records, low: int, high: int, ts: int) -> int:
    """It is as a rule near `low`, so stride out from there before bisecting."""
    stride = 8
    while low + stride < high and values[low + stride].ts <= ts:
        low += stride
        stride *= 2
    count = min(stride, high - low)
    while count > 1:  # with no branch on the values, which could not be predicted
        half = count >> 1
        low += half * (values[low + half].ts <= ts)
        count -= half
    return low + (count > 0 and values[low].ts <= ts)


@kernel
def _take(store: Store, slots: Ints, indices: Ints, found: Records) -> Mask:
    is_own = np.empty(len(slots), np.bool_)
    for row in range(len(slots)):
        run = store.runs[slots[row]]
        is_own[row] = run.first <= indices[row] < run.stop
        if is_own[row]:
            found[row] = store.values[indices[row]]
        else:
            found[row].value = np.nan
    return is_own

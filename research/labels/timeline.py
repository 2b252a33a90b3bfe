"""Values by instrument and time, which are added at one end and dropped at the other."""

from typing import Any, NamedTuple

import numpy as np

from warptape.kernels.array_types import Floats, Ints, Mask
from warptape.kernels.growth import grown
from warptape.kernels.native.addresses import prefetch
from warptape.kernels.native.jit import kernel, lean_kernel, subroutine
from warptape.kernels.records import Records

_RUN = np.dtype(
    [(name, "i8") for name in ("base", "first", "stop", "limit", "dropped", "last_ts", "has_late")]
)
"""An instrument's room is from `base` until `limit`, and its values from `first` until `stop`."""
_ROOM_MIN = 8
_PREFETCH_SLOTS = 6


class Store(NamedTuple):
    """What kernels see of a timeline."""

    values: Records
    runs: Records
    """By slot."""
    used: Ints
    """One number: where the space begins that no run has had."""


class Arrivals(NamedTuple):
    """New values: so many for each of these slots in turn, as they came."""

    slots: Ints
    counts: Ints
    values: Records

    @classmethod
    def of(cls, slots: Ints, values: Records) -> "Arrivals":
        return cls(*_grouped(slots, values))


class Timeline:
    """Each instrument's values lie together. At the end of their room, they move to its start or to another.

    Searches need a `tidy` after the last value was added. They are quickest in order of instrument and time.
    """

    def __init__(self, dtype: np.dtype) -> None:
        """Of records with a `ts` and a `value`."""
        self.store = Store(np.zeros(1, dtype), np.zeros(0, _RUN), np.zeros(1, np.int64))

    @property
    def nbytes(self) -> int:
        return _count(self.store) * self.store.values.itemsize

    def admit(self, slot_count: int) -> None:
        if slot_count > len(self.store.runs):
            self.store = self.store._replace(runs=grown(self.store.runs, slot_count))

    def extend(self, arrivals: Arrivals) -> None:
        values, runs, used = self.store
        if len(arrivals.slots) and not _append(self.store, arrivals):
            needed = 2 * (_count(self.store) + len(arrivals.values)) + _ROOM_MIN * len(runs)
            self.store = Store(np.empty(needed + needed // 4, values.dtype), runs, used)
            _move_all(values, self.store, arrivals)
            _append(self.store, arrivals)

    def tidy(self, from_ts: int, share: int, shares: int) -> None:
        """Put late values in their places. Before `from_ts`, keep only each instrument's last."""
        _tidy(self.store.values, np.array_split(self.store.runs, shares)[share], from_ts)

    def index_at(self, slots: Ints, ts: Ints) -> Ints:
        """Of each instrument's last value at or before each time; else of the place before all of its own."""
        return indices_at(self.store, np.ascontiguousarray(slots), np.ascontiguousarray(ts))

    def take(self, slots: Ints, indices: Ints) -> tuple[Records, Mask]:
        """The values there, and which of them are the instrument's own. The others are null."""
        found = np.zeros(len(slots), self.store.values.dtype)
        return found, _take(self.store, np.ascontiguousarray(slots), indices, found)

    def value_at(self, slots: Ints, ts: Ints) -> Floats:
        return _values_at(self.store, np.ascontiguousarray(slots), np.ascontiguousarray(ts))


@kernel
def by_instrument(slots: Ints) -> tuple[Ints, Ints]:
    """Their positions, in order of slot and else as they came; and the count of each slot."""
    counts = np.zeros(slots.max() + 1 if len(slots) else 0, np.int64)
    for slot in slots:
        counts[slot] += 1
    places, order = counts.cumsum() - counts, np.empty(len(slots), np.int64)
    for at, slot in enumerate(slots):
        order[places[slot]] = at
        places[slot] += 1
    return order, counts


@kernel
def _grouped(slots: Ints, values: Records) -> tuple[Ints, Ints, Records]:
    order, counts = by_instrument(slots)
    grouped = np.empty(len(values), values.dtype)
    for at, place in enumerate(order):
        grouped[at] = values[place]
    present = np.flatnonzero(counts)
    return present, counts[present], grouped


def _count(store: Store) -> int:
    return int((store.runs["stop"] - store.runs["first"]).sum())


@subroutine
def _make_room(store: Store, arrivals: Arrivals) -> bool:
    for index, slot in enumerate(arrivals.slots):
        run, count = store.runs[slot], arrivals.counts[index]
        if run.stop + count <= run.limit:
            continue
        if 3 * (run.stop - run.first + count) <= 2 * (run.limit - run.base):
            _move(store.values, store.values, run, run.base)
        elif not _move_to_new_room(store.values, store, run, count):
            return False
    return True


@kernel
def _move_all(values: Records, to: Store, arrivals: Arrivals) -> None:
    counts = np.zeros(len(to.runs), np.int64)
    for index, slot in enumerate(arrivals.slots):
        counts[slot] = arrivals.counts[index]
    to.used[0] = 0
    for slot, count in enumerate(counts):
        _move_to_new_room(values, to, to.runs[slot], count)


@subroutine
def _move_to_new_room(values: Records, to: Store, run: Any, new_count: int) -> bool:
    base = to.used[0]
    limit = base + 2 * (run.stop - run.first + new_count) + _ROOM_MIN
    if limit > len(to.values):
        return False
    _move(values, to.values, run, base)
    run.base, run.limit, to.used[0] = base, limit, limit
    return True


@subroutine
def _move(values: Records, to: Records, run: Any, first: int) -> None:
    source, target = values[run.first : run.stop], to[first:]
    for at in range(len(source)):
        target[at] = source[at]
    run.first, run.stop = first, first + len(source)


@lean_kernel
def _append(store: Store, arrivals: Arrivals) -> bool:
    """All of them, or none if the store is full."""
    if not _make_room(store, arrivals):
        return False
    slots, taken = arrivals.slots, 0
    for index, count in enumerate(arrivals.counts):
        coming = store.runs[slots[min(index + _PREFETCH_SLOTS, len(slots) - 1)]]
        prefetch(store.values[coming.stop :].ctypes.data)
        run = store.runs[slots[index]]
        source, target = arrivals.values[taken:], store.values[run.stop :]
        last_ts, has_late = run.last_ts, run.has_late
        for at in range(count):
            target[at] = source[at]
            last_ts, has_late = source[at].ts, has_late | (source[at].ts < last_ts)
        run.stop, run.last_ts, run.has_late = run.stop + count, last_ts, has_late
        taken += count
    return True


@kernel
def _tidy(values: Records, runs: Records, from_ts: int) -> None:
    for run in runs:
        if run.has_late:
            own = values[run.first : run.stop]
            for at, value in enumerate(own[np.argsort(own["ts"], kind="mergesort")]):
                own[at] = value
            run.has_late, run.last_ts = False, own[-1].ts
        dropped = max(_first_after(values, run.first, run.stop, from_ts - 1) - 1 - run.first, 0)
        run.first += dropped
        run.dropped += dropped


@kernel
def indices_at(store: Store, slots: Ints, ts: Ints) -> Ints:
    found = np.empty(len(slots), np.int64)
    for row in range(len(slots)):
        run = store.runs[slots[row]]
        follows = row > 0 and slots[row] == slots[row - 1] and ts[row] >= ts[row - 1]
        low = found[row - 1] + 1 if follows else run.first
        found[row] = _first_after(store.values, low, run.stop, ts[row]) - 1
    return found


@kernel
def _values_at(store: Store, slots: Ints, ts: Ints) -> Floats:
    found = np.empty(len(slots))
    for row, at in enumerate(indices_at(store, slots, ts)):
        found[row] = store.values[at].value if at >= store.runs[slots[row]].first else np.nan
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

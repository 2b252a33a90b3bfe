"""The values that a label's series has had, by instrument, from the earliest time that may still be asked."""

import numpy as np

from warptape.kernels.array_types import Floats, Ints, Mask
from warptape.kernels.features.builtins import counted
from warptape.kernels.features.expression import Expr, ambient, apply, gated, pulse
from warptape.kernels.features.spec import OutputSpec
from warptape.kernels.growth import grown
from warptape.kernels.native.jit import kernel
from warptape.kernels.primitives import arithmetic, readings
from warptape.kernels.records import NO_TIME, Records
from warptape.kernels.triggers import ANY_STATUS, BARS_LAST_CELL
from warptape.research.recorded_data import BAR_CLOSE
from warptape.stream.instruments import names_for
from warptape.stream.rows import Rows

_VALUE = np.dtype([("slot", "i8"), ("ts", "i8"), ("value", "f8"), ("step", "i8"), ("session", "i8")])
"""`step` counts the series' own steps, and is 0 in a row where it did not move."""
_EDGE = np.array([(-1, 0, np.nan, 1, 0), (np.iinfo(np.int32).max, 0, np.nan, 1, 0)], _VALUE)
"""These stand before and after all instruments, so that every search finds something."""


class Timeline:
    """Values in order of instrument and time."""

    def __init__(self, values: Records) -> None:
        self.values = values
        self._starts = _starts_of_slots(values[1:-1]) + 1

    def index_at(self, slots: Ints, ts: Ints) -> Ints:
        """Of each instrument's last value at or before each time; else of the value before all of its own."""
        return _last_at(self.values, self._starts, np.ascontiguousarray(slots), np.ascontiguousarray(ts))

    def take(self, slots: Ints, indices: Ints) -> tuple[Records, Mask]:
        """The values there, and which of them are the instrument's own. The others are null."""
        found = self.values.take(indices, mode="clip")
        is_own = found["slot"] == slots
        found["value"][~is_own] = np.nan
        return found, is_own

    def value_at(self, slots: Ints, ts: Ints) -> Floats:
        return self.take(slots, self.index_at(slots, ts))[0]["value"]


class WatchedSeries:
    def __init__(self, x: Expr, output: OutputSpec, symbols: frozenset[str]) -> None:
        """A series of both ticks and bars steps as it would under an operator in that output's rows.

        With `symbols`, it has one timeline for all instruments, in slot 0, made of those symbols' events.
        """
        self._symbols, self._is_named = symbols, np.zeros(0, bool)
        moves = gated(x).moves
        self.is_of_bars = moves == BAR_CLOSE or (output.on == "bar" and bool(moves & BAR_CLOSE))
        self.is_of_intervals = self.is_of_bars and not output.bar_rule
        """Otherwise it steps with events, of which several may share a time."""
        self.also_on = 0 if self.is_of_bars else moves & (ANY_STATUS | BARS_LAST_CELL)
        """Its steps that no event's row shows."""
        self.step_count = counted(x)
        at_steps = apply(arithmetic.when, gated(x), self.step_count)
        self.columns = [x, pulse(at_steps, at_steps.moves), ambient(readings.session)]
        """What the engine must compute for `add`."""
        if self.also_on & BARS_LAST_CELL:
            self.columns.append(ambient(readings.fires, detail=BARS_LAST_CELL))
        self._values, self._spare, self._count = _EDGE.copy(), _EDGE.copy(), 1
        """The first edge, and all values. Both arrays are used again and again, as fresh pages are slow."""
        self.tidy(0)

    @property
    def nbytes(self) -> int:
        return self._count * _VALUE.itemsize

    def add(self, rows: Rows, columns: Floats) -> None:
        header = rows.header
        if self._symbols:
            if new_names := rows.instruments.names[len(self._is_named) :]:
                matches = [not self._symbols.isdisjoint(names_for(*name)) for name in new_names]
                self._is_named = np.append(self._is_named, matches)
            is_named = self._is_named[header["instrument"]]
            header, columns = header[is_named], columns[is_named]
            header["instrument"] = 0
        if self.also_on & BARS_LAST_CELL:  # it stands in its bar's last nanosecond, and is known at the end
            header = header.copy()
            header["ts"] += columns[:, -1] > 0
        if (needed := self._count + len(header) + 1) > len(self._values):
            self._values, self._spare = (
                grown(self._values[: self._count], 2 * needed),
                np.empty(2 * needed, _VALUE),
            )
        self._count = _append(
            self._values, self._count, header, np.ascontiguousarray(columns), self.is_of_bars
        )

    def tidy(self, from_ts: int) -> None:
        """Renew `latest` and `steps`, which last until the next `add`.

        Before `from_ts`, keep each instrument's last value and step.
        """
        ordered = self._spare[: self._count - 1]
        _put_in_order(self._values[1 : self._count], ordered)
        self._count = _thin(ordered, from_ts, self._values)
        self.latest = self.steps = Timeline(self._values[: self._count + 1])
        if (step_count := _pick_steps(self.latest.values, self._spare)) <= self._count:
            self.steps = Timeline(self._spare[:step_count])


@kernel
def _append(values: Records, count: int, header: Records, columns: Floats, is_of_bars: bool) -> int:
    for at in range(len(header)):
        row, value = header[at], values[count]
        value.slot, value.ts, value.value, value.session = (
            row.instrument,
            row.ts,
            columns[at, 0],
            columns[at, 2],
        )
        value.step = 0 if np.isnan(columns[at, 1]) else columns[at, 1]
        # The row of a late event, or of a bar, holds ticks that are of another time than its own.
        is_current = row.seen_ts <= row.ts and row.bar_start == NO_TIME
        count += is_of_bars or is_current or value.step > 0
    return count


@kernel
def _starts_of_slots(values: Records) -> Ints:
    """Where each instrument's values start once they are in order, and then their end."""
    slot_count = 0
    for value in values:
        slot_count = max(slot_count, value.slot + 1)
    starts = np.zeros(slot_count + 1, np.int64)
    for value in values:
        starts[value.slot + 1] += 1
    return starts.cumsum()


@kernel
def _put_in_order(values: Records, ordered: Records) -> None:
    """By instrument and time, and else as they came. Only late events need more than a counting sort."""
    starts = _starts_of_slots(values)
    places = starts.copy()
    for value in values:
        ordered[places[value.slot]] = value
        places[value.slot] += 1
    for slot in range(len(starts) - 1):
        own = ordered[starts[slot] : starts[slot + 1]]
        for at in range(1, len(own)):
            if own[at].ts < own[at - 1].ts:
                own[:] = own[np.argsort(own["ts"], kind="mergesort")]
                break


@kernel
def _thin(ordered: Records, from_ts: int, kept: Records) -> int:
    """Leave out those that a later one before `from_ts` replaces. Returns the place of the last edge."""
    count, first = 1, 0
    while first < len(ordered):
        last_value = last_step = stop = first
        while stop < len(ordered) and ordered[stop].slot == ordered[first].slot:
            if ordered[stop].ts < from_ts:
                last_value, last_step = stop, stop if ordered[stop].step else last_step
            stop += 1
        for at in range(last_step, stop):
            kept[count] = ordered[at]
            count += at >= last_value or ordered[at].step != 0
        first = stop
    kept[count] = _EDGE[1]
    return count


@kernel
def _pick_steps(values: Records, steps: Records) -> int:
    count = 0
    for value in values:
        steps[count] = value
        count += value.step > 0
    return count


@kernel
def _last_at(values: Records, starts: Ints, slots: Ints, ts: Ints) -> Ints:
    found = np.empty(len(slots), np.int64)
    for at in range(len(slots)):
        low, high = starts[min(slots[at], len(starts) - 1)], starts[min(slots[at] + 1, len(starts) - 1)]
        while low < high:
            middle = (low + high) >> 1
            if values[middle].ts <= ts[at]:
                low = middle + 1
            else:
                high = middle
        found[at] = low - 1
    return found

"""The values that a label's series has had, by instrument, from the earliest time that may still be asked."""

from typing import NamedTuple

import numpy as np

from warptape.kernels.array_types import Floats, Ints
from warptape.kernels.features.builtins import counted
from warptape.kernels.features.expression import Expr, ambient, apply, gated, pulse
from warptape.kernels.features.spec import HOUR_NS, OutputSpec
from warptape.kernels.native.jit import kernel
from warptape.kernels.primitives import arithmetic, readings
from warptape.kernels.records import NO_TIME, TIME_MIN_NS, Records
from warptape.kernels.triggers import ANY_STATUS, BARS_LAST_CELL
from warptape.research.labels.timeline import Arrivals, Timeline
from warptape.research.recorded_data import BAR_CLOSE
from warptape.stream.instruments import names_for
from warptape.stream.rows import Rows

_VALUE = np.dtype([("ts", "i8"), ("value", "f8")])
_STEP = np.dtype([*_VALUE.descr, ("count", "i8"), ("session", "i8")])
_SESSIONS_MAX = 1 << 20


class NewValues(NamedTuple):
    slot_count: int
    latest: Arrivals
    steps: Arrivals


class WatchedSeries:
    def __init__(self, x: Expr, output: OutputSpec, symbols: frozenset[str], keeps_every_step: bool) -> None:
        """A series of both ticks and bars steps as it would under an operator in that output's rows.

        With `symbols`, it has one timeline for all instruments, in slot 0, made of those symbols' events.
        Unless it `keeps_every_step`, it keeps the first of each hour and session, which show when it trades.
        """
        self._symbols, self._is_named = symbols, np.zeros(0, bool)
        self._keeps_every_step = keeps_every_step
        moves = gated(x).moves
        self.is_of_bars = moves == BAR_CLOSE or (output.on == "bar" and bool(moves & BAR_CLOSE))
        self.is_of_intervals = self.is_of_bars and not output.bar_rule
        """Otherwise it steps with events, of which several may share a time."""
        self.also_on = 0 if self.is_of_bars else moves & (ANY_STATUS | BARS_LAST_CELL)
        """Its steps that no event's row shows."""
        self.step_count = counted(x)
        at_steps = apply(arithmetic.when, gated(x), self.step_count)
        self.columns = [x, pulse(at_steps, at_steps.moves), ambient(readings.session)]
        """What the engine must compute for `read`."""
        if self.also_on & BARS_LAST_CELL:
            self.columns.append(ambient(readings.fires, detail=BARS_LAST_CELL))
        self.latest, self.steps = Timeline(_VALUE), Timeline(_STEP)
        """Its value at each event, and those at which it moved."""
        self._last_hours = np.zeros(0, np.int64)

    @property
    def nbytes(self) -> int:
        return self.latest.nbytes + self.steps.nbytes

    def read(self, rows: Rows, first_column: int) -> NewValues:
        """A copy of its part of a batch, for `add`. Any thread may call, with batches in any order."""
        header, values, slot_count = rows.header, rows.values, 1 if self._symbols else len(rows.instruments)
        if self._symbols:
            is_named = self._is_named
            if new_names := rows.instruments.names[len(is_named) :]:
                matches = [not self._symbols.isdisjoint(names_for(*name)) for name in new_names]
                self._is_named = is_named = np.append(is_named, matches)
            named = np.flatnonzero(is_named[header["instrument"]])
            header, values = header.take(named), values.take(named, axis=0)
            header["instrument"] = 0
        if self.also_on & BARS_LAST_CELL:  # it stands in its bar's last nanosecond, and is known at the end
            header = header.copy()
            header["ts"] += values[:, first_column + len(self.columns) - 1] > 0
        latest, steps = _pick(
            header, values, first_column, self.is_of_bars, self._keeps_every_step, slot_count
        )
        return NewValues(slot_count, Arrivals.of(*latest), Arrivals.of(*steps))

    def add(self, new: NewValues) -> None:
        steps = new.steps if self._keeps_every_step else self._in_new_hours(new.steps, new.slot_count)
        for timeline, arrivals in ((self.latest, new.latest), (self.steps, steps)):
            timeline.admit(new.slot_count)
            timeline.extend(arrivals)

    def tidy(self, from_ts: int, share: int, shares: int) -> None:
        self.latest.tidy(from_ts, share, shares)
        self.steps.tidy(from_ts, share, shares)

    def _in_new_hours(self, steps: Arrivals, slot_count: int) -> Arrivals:
        if (new_slots := slot_count - len(self._last_hours)) > 0:
            self._last_hours = np.append(self._last_hours, np.full(new_slots, TIME_MIN_NS))
        return Arrivals(*_drop_repeats(steps, self._last_hours))


@kernel
def _hour_in_session(ts: int, session: int) -> int:
    """A number that changes with either. An hour runs up to its end, as a bar does."""
    return (ts - 1) // HOUR_NS * _SESSIONS_MAX + session


@kernel
def _drop_repeats(steps: Arrivals, last_hours: Ints) -> tuple[Ints, Ints, Records]:
    """Those in the same hour and session as their instrument's last."""
    counts, kept = np.zeros_like(steps.counts), np.empty_like(steps.values)
    taken = kept_count = 0
    for index, slot in enumerate(steps.slots):
        for step in steps.values[taken : taken + steps.counts[index]]:
            hour = _hour_in_session(step.ts, step.session)
            if hour != last_hours[slot]:
                kept[kept_count], last_hours[slot] = step, hour
                kept_count += 1
                counts[index] += 1
        taken += steps.counts[index]
    return steps.slots[counts > 0], counts[counts > 0], kept[:kept_count]


@kernel
def _pick(
    header: Records, values: Floats, column: int, is_of_bars: bool, keeps_every_step: bool, slot_count: int
) -> tuple[tuple[Ints, Records], tuple[Ints, Records]]:
    """The slots and the records of its values, and of its steps."""
    latest_slots, latest = np.empty(len(header), np.int64), np.empty(len(header), _VALUE)
    step_slots, steps = np.empty(len(header), np.int64), np.empty(len(header), _STEP)
    last_hours = np.full(slot_count, TIME_MIN_NS)
    latest_count = step_count = 0
    for at, row in enumerate(header):
        slot, ts = row.instrument, row.ts
        value, count, session = values[at, column], values[at, column + 1], int(values[at, column + 2])
        # The row of a late event, or of a bar, holds ticks that are of another time than its own.
        if is_of_bars or (row.seen_ts <= ts and row.bar_start == NO_TIME) or count > 0:
            latest_slots[latest_count], latest[latest_count].ts, latest[latest_count].value = slot, ts, value
            latest_count += 1
        hour = _hour_in_session(ts, session)
        if (keeps_every_step or hour != last_hours[slot]) and count > 0:
            step, step_slots[step_count], last_hours[slot] = steps[step_count], slot, hour
            step.ts, step.value, step.count, step.session = ts, value, count, session
            step_count += 1
    return (latest_slots[:latest_count], latest[:latest_count]), (step_slots[:step_count], steps[:step_count])

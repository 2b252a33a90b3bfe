"""The values that a label's series has had, by instrument, from the earliest time that may still be asked."""

import numpy as np

from warptape.kernels.array_types import Floats
from warptape.kernels.features.builtins import counted
from warptape.kernels.features.expression import Expr, ambient, apply, gated, pulse
from warptape.kernels.features.spec import HOUR_NS, OutputSpec
from warptape.kernels.native.jit import lean_kernel, subroutine
from warptape.kernels.primitives import arithmetic, readings
from warptape.kernels.records import NO_TIME, Records
from warptape.kernels.triggers import ANY_STATUS, BARS_LAST_CELL
from warptape.research.labels.timeline import Store, Timeline, append, make_room
from warptape.research.recorded_data import BAR_CLOSE
from warptape.stream.instruments import names_for
from warptape.stream.rows import Rows

_VALUE = np.dtype([("ts", "i8"), ("value", "f8")])
_STEP = np.dtype([*_VALUE.descr, ("count", "i8"), ("session", "i8")])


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
        """What the engine must compute for `add`."""
        if self.also_on & BARS_LAST_CELL:
            self.columns.append(ambient(readings.fires, detail=BARS_LAST_CELL))
        self.latest, self.steps = Timeline(_VALUE), Timeline(_STEP)
        """Its value at each event, and those at which it moved."""

    @property
    def nbytes(self) -> int:
        return self.latest.nbytes + self.steps.nbytes

    def add(self, rows: Rows, first_column: int) -> None:
        header, values = rows.header, rows.values
        if self._symbols:
            if new_names := rows.instruments.names[len(self._is_named) :]:
                matches = [not self._symbols.isdisjoint(names_for(*name)) for name in new_names]
                self._is_named = np.append(self._is_named, matches)
            named = np.flatnonzero(self._is_named[header["instrument"]])
            header, values = header.take(named), values.take(named, axis=0)
            header["instrument"] = 0
        if self.also_on & BARS_LAST_CELL:  # it stands in its bar's last nanosecond, and is known at the end
            header = header.copy()
            header["ts"] += values[:, first_column + len(self.columns) - 1] > 0
        for timeline in (self.latest, self.steps):
            timeline.admit(1 if self._symbols else len(rows.instruments))
        options = first_column, self.is_of_bars, self._keeps_every_step
        while (added := _add(self.latest.store, self.steps.store, header, values, *options)) < len(header):
            header, values = header[added:], values[added:]
            self.latest.repack()
            self.steps.repack()

    def tidy(self, from_ts: int) -> None:
        self.latest.tidy(from_ts)
        self.steps.tidy(from_ts)


@lean_kernel
def _add(
    latest: Store,
    steps: Store,
    header: Records,
    values: Floats,
    column: int,
    is_of_bars: bool,
    keeps_every_step: bool,
) -> int:
    """Returns how many rows there was room for."""
    for at in range(len(header)):
        row = header[at]
        slot, ts = row.instrument, row.ts
        value, step_count, session = values[at, column], values[at, column + 1], int(values[at, column + 2])
        if not make_room(latest, slot):
            return at
        is_step = step_count > 0
        if is_step and (keeps_every_step or not _has_step_earlier_in_hour(steps, slot, ts, session)):
            if not make_room(steps, slot):
                return at
            step = append(steps, slot, ts, value)
            step.count, step.session = step_count, session
        # The row of a late event, or of a bar, holds ticks that are of another time than its own.
        if is_of_bars or (row.seen_ts <= ts and row.bar_start == NO_TIME) or is_step:
            append(latest, slot, ts, value)
    return len(header)


@subroutine
def _has_step_earlier_in_hour(steps: Store, slot: int, ts: int, session: int) -> bool:
    run = steps.runs[slot]
    if run.first == run.stop:
        return False
    last = steps.values[run.stop - 1]
    return last.ts <= ts and last.session == session and (last.ts - 1) // HOUR_NS == (ts - 1) // HOUR_NS

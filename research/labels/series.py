"""The values that a label's series has had, by instrument, from the earliest time that may still be asked."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from warptape.kernels.array_types import Floats, Ints, Mask
from warptape.kernels.features.builtins import counted
from warptape.kernels.features.expression import Expr, ambient, apply, gated, pulse
from warptape.kernels.primitives import arithmetic, readings
from warptape.kernels.records import NO_TIME, Records
from warptape.research.recorded_data import BAR_CLOSE

_VALUE = np.dtype([("slot", "i8"), ("ts", "i8"), ("value", "f8"), ("step", "i8"), ("session", "i8")])
"""`step` counts the series' own steps, and is 0 in a row where it did not move."""
_EDGE = np.array([(-1, 0, np.nan, 1, 0), (np.iinfo(np.int32).max, 0, np.nan, 1, 0)], _VALUE)
"""These stand before and after all instruments, so that every search finds something."""


class Timeline:
    """Values in order of instrument and time."""

    def __init__(self, values: Records) -> None:
        self.values = values
        self._times = np.unique(values["ts"])
        self._keys = self._key(values["slot"], values["ts"])

    def index_at(self, slots: Ints, ts: Ints) -> Ints:
        """Of each instrument's last value at or before each time; else of the value before all of its own."""
        return np.searchsorted(self._keys, self._key(slots, ts), "right") - 1

    def take(self, slots: Ints, indices: Ints) -> tuple[Records, Mask]:
        """The values there, and which of them are the instrument's own. The others are null."""
        found = self.values.take(indices, mode="clip")
        is_own = found["slot"] == slots
        found["value"][~is_own] = np.nan
        return found, is_own

    def value_at(self, slots: Ints, ts: Ints) -> Floats:
        return self.take(slots, self.index_at(slots, ts))[0]["value"]

    def _key(self, slots: Ints, ts: Ints) -> Ints:
        return slots * (len(self._times) + 1) + np.searchsorted(self._times, ts, "right")


class WatchedSeries:
    def __init__(self, x: Expr, trades_close_bars: bool) -> None:
        self.is_of_bars = x.moves == BAR_CLOSE
        self.is_of_intervals = self.is_of_bars and not trades_close_bars
        """Otherwise it steps with events, of which several may share a time."""
        self.step_count = counted(x)
        at_steps = apply(arithmetic.when, gated(x), self.step_count)
        self.columns = (x, pulse(at_steps, at_steps.moves), ambient(readings.session))
        """What the engine must compute for `add`."""
        self._parts = [_EDGE]
        self.tidy(0)

    def add(self, header: Records, columns: NDArray[Any]) -> None:
        part = np.empty(len(header), _VALUE)
        part["slot"], part["ts"] = header["instrument"], header["ts"]
        part["value"] = columns[:, 0]
        part["step"] = np.nan_to_num(columns[:, 1])
        part["session"] = columns[:, 2]
        # The row of a late event, or of a bar, holds ticks that are of another time than its own.
        is_current = (header["seen_ts"] <= header["ts"]) & (header["bar_start"] == NO_TIME)
        self._parts.append(part if self.is_of_bars else part[is_current | (part["step"] > 0)])

    def tidy(self, from_ts: int) -> None:
        """Renew `latest` and `steps`. Before `from_ts`, keep each instrument's last value and step."""
        values = np.concatenate(self._parts)
        values = values.take(np.lexsort((values["ts"], values["slot"])))
        steps = np.flatnonzero(values["step"])
        is_kept = ~_is_replaced(values, from_ts)
        is_kept[steps] = ~_is_replaced(values.take(steps), from_ts)
        self._parts = [values := values.compress(is_kept)]
        self.latest = Timeline(values)
        self.steps = self.latest if values["step"].all() else Timeline(values.compress(values["step"] > 0))


def _is_replaced(values: Records, from_ts: int) -> Mask:
    return np.append((np.diff(values["slot"]) == 0) & (values["ts"][1:] < from_ts), False)

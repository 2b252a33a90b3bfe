"""Keeps each instrument's last row in each interval of event time, until the clock has passed its end."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warptape.kernels.features.schema import RowSchema
from warptape.kernels.native.jit import kernel
from warptape.kernels.records import AFTER_GAP, ROW, Records
from warptape.stream.rows import OPAQUE_ROW

SPARE_ROWS = 16_384
"""Superseded rows are thinned out once this many have gathered."""

_NONE = -1


class Conflater:
    def __init__(self, schema: RowSchema, interval_ns: int, grace_ns: int, instruments_max: int) -> None:
        self._interval_ns, self._grace_ns = interval_ns, grace_ns
        self._nothing = np.empty(0, ROW), np.empty((0, len(schema.columns)), schema.dtype)
        self._waiting = [(np.empty(0, OPAQUE_ROW), self._nothing[1])]
        self._spare_rows = SPARE_ROWS
        self._open_interval = 0
        self._next_seq = np.zeros(instruments_max, np.int64)
        self._places = np.full(instruments_max, _NONE, np.int64)
        self.pass_on(*self._nothing, clock_ts=0, is_end=True)  # compile now, not on the first event

    def pass_on(
        self, header: Records, values: NDArray[Any], clock_ts: int, is_end: bool
    ) -> tuple[Records, NDArray[Any]]:
        """Take a batch's rows, and return those whose interval is now over."""
        self._spare_rows -= len(header)
        open_interval = clock_ts // self._interval_ns
        if open_interval == self._open_interval and self._spare_rows > 0 and not is_end:
            if len(header):
                self._waiting.append((header.view(OPAQUE_ROW).copy(), values.copy()))
            return self._nothing
        self._waiting.append((header.view(OPAQUE_ROW), values))
        header, values, intervals = self._thin()
        over = len(header) if is_end else int(intervals.searchsorted(open_interval))
        self._waiting = [(header[over:].view(OPAQUE_ROW), values[over:])]
        self._open_interval = open_interval
        self._spare_rows = SPARE_ROWS + len(header) - over
        _stamp(header[:over], intervals, self._interval_ns, self._grace_ns, self._next_seq)
        return header[:over], values[:over]

    def flag_waiting(self, slots: NDArray[np.int64], flags: int) -> None:
        """These instruments may have lost the rows that would have ended their intervals."""
        for header, _ in self._waiting:
            rows = header.view(ROW)
            rows["flags"][np.isin(rows["instrument"], slots)] |= flags

    def raise_seq(self, slots: slice, floor: int) -> None:
        self._next_seq[slots] = np.maximum(self._next_seq[slots], floor)

    def snapshot(self) -> dict[str, NDArray[Any]]:
        header, values, _ = self._thin()
        return {"header": header, "values": values, "next_seq": np.trim_zeros(self._next_seq, "b").copy()}

    def restore(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        self._waiting = [(arrays["header"].view(OPAQUE_ROW), arrays["values"])]
        self._next_seq[: len(arrays["next_seq"])] = arrays["next_seq"]

    def _thin(self) -> tuple[Records, NDArray[Any], NDArray[np.int64]]:
        """The last waiting row of each instrument and interval, by interval and then by arrival."""
        header, values = map(np.concatenate, zip(*self._waiting, strict=True))
        intervals = np.empty(len(header), np.int64)
        _find_intervals(header.view(ROW), self._interval_ns, self._grace_ns, intervals)
        order = intervals.argsort(kind="stable")
        kept = order[_gather_last(header.view(ROW), intervals, order, self._places) :]
        return header[kept].view(ROW), values[kept], intervals[kept]


@kernel
def _find_intervals(header: Records, interval_ns: int, grace_ns: int, intervals: NDArray[np.int64]) -> None:
    """A late row, or one whose time is not believed, counts in an interval that was open when it came."""
    for at in range(len(header)):
        known_ts = header[at]["known_ts"] or header[at]["ts"]  # a snapshot may come before the clock starts
        intervals[at] = min(max(header[at]["ts"], known_ts - grace_ns), known_ts) // interval_ns


@kernel
def _gather_last(
    header: Records, intervals: NDArray[np.int64], order: NDArray[np.int64], places: NDArray[np.int64]
) -> int:
    """Move the rows to keep to the end of `order`, and return where they start. `places` is scratch."""
    start = len(order)
    for position in range(len(order) - 1, -1, -1):
        at = order[position]
        later = places[header[at]["instrument"]]
        if later != _NONE and intervals[later] == intervals[at]:
            header[later]["flags"] |= header[at]["flags"] & AFTER_GAP
        else:
            start -= 1
            order[start] = places[header[at]["instrument"]] = at
    for position in range(start, len(order)):
        places[header[order[position]]["instrument"]] = _NONE
    return start


@kernel
def _stamp(
    header: Records, intervals: NDArray[np.int64], interval_ns: int, grace_ns: int, seqs: NDArray[np.int64]
) -> None:
    for at in range(len(header)):
        row = header[at]
        row["known_ts"], row["seq"] = (intervals[at] + 1) * interval_ns + grace_ns, seqs[row["instrument"]]
        seqs[row["instrument"]] += 1

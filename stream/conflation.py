"""Keeps each instrument's last row in each interval of event time, until the clock has passed its end."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warptape.kernels.features.schema import RowSchema
from warptape.kernels.records import AFTER_GAP, ROW, Records

SPARE_ROWS = 16_384
"""Superseded rows are thinned out once this many have gathered."""


class Conflater:
    def __init__(self, schema: RowSchema, interval_ns: int, grace_ns: int, instruments_max: int) -> None:
        self._interval_ns, self._grace_ns = interval_ns, grace_ns
        self._nothing = np.empty(0, ROW), np.empty((0, len(schema.columns)), schema.dtype)
        self._waiting = [self._nothing]
        self._spare_rows = SPARE_ROWS
        self._open_interval = 0
        self._next_seq = np.zeros(instruments_max, np.int64)

    def pass_on(
        self, header: Records, values: NDArray[Any], clock_ts: int, is_end: bool
    ) -> tuple[Records, NDArray[Any]]:
        """Take a batch's rows, and return those whose interval is now over."""
        if len(header):
            self._waiting.append((header.copy(), values.copy()))
            self._spare_rows -= len(header)
        open_interval = clock_ts // self._interval_ns
        if open_interval == self._open_interval and self._spare_rows > 0 and not is_end:
            return self._nothing
        header, values, intervals = self._thin()
        over = len(header) if is_end else np.searchsorted(intervals, open_interval)
        self._waiting = [(header[over:], values[over:])]
        self._open_interval, self._spare_rows = open_interval, SPARE_ROWS + len(header) - int(over)
        header = header[:over]
        header["known_ts"] = (intervals[:over] + 1) * self._interval_ns + self._grace_ns
        self._number(header)
        return header, values[:over]

    def snapshot(self) -> dict[str, NDArray[Any]]:
        header, values, _ = self._thin()
        return {"header": header, "values": values, "next_seq": np.trim_zeros(self._next_seq, "b").copy()}

    def restore(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        self._waiting = [(arrays["header"], arrays["values"])]
        self._next_seq[: len(arrays["next_seq"])] = arrays["next_seq"]

    def _thin(self) -> tuple[Records, NDArray[Any], NDArray[np.int64]]:
        """The last waiting row of each instrument and interval, by interval and then by arrival."""
        header, values = (np.concatenate(parts) for parts in zip(*self._waiting, strict=True))
        # A late row, or one whose time is not believed, counts in an interval that was open when it came.
        times = np.clip(header["ts"], header["known_ts"] - self._grace_ns, header["known_ts"])
        intervals = times // self._interval_ns
        order = np.lexsort((header["instrument"], intervals))
        is_last = np.ones(len(order), bool)
        is_last[:-1] = (np.diff(intervals[order]) != 0) | (np.diff(header["instrument"][order]) != 0)
        kept = order[is_last]
        if len(kept):
            firsts = np.flatnonzero(np.roll(is_last, 1))
            header["flags"][kept] |= np.bitwise_or.reduceat(header["flags"][order] & AFTER_GAP, firsts)
        kept = kept[np.lexsort((kept, intervals[kept]))]
        return header[kept], values[kept], intervals[kept]

    def _number(self, header: Records) -> None:
        order = np.argsort(header["instrument"], kind="stable")
        slots = header["instrument"][order]
        header["seq"][order] = self._next_seq[slots] + np.arange(len(slots)) - np.searchsorted(slots, slots)
        np.add.at(self._next_seq, slots, 1)

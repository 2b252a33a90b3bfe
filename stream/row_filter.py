"""Keeps the rows of an output whose `when` is true. It is their last column, and is never published."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warptape.kernels.native.jit import kernel
from warptape.kernels.records import AFTER_GAP, ROW, Records
from warptape.stream.rows import OPAQUE_ROW


class RowFilter:
    def __init__(self, instruments_max: int) -> None:
        self._next_seq = np.zeros(instruments_max, np.int64)
        self._owed_flags = np.zeros(instruments_max, np.uint8)
        """A row that was left out for a doubtful value passes its doubt to its instrument's next."""
        self.pass_on(np.empty(0, ROW), np.empty((0, 1)))  # compile now, not on the first event

    def pass_on(self, header: Records, values: NDArray[Any]) -> tuple[Records, NDArray[Any]]:
        is_kept = values[:, -1] > 0
        _stamp(header, is_kept, self._next_seq, self._owed_flags)
        return header.view(OPAQUE_ROW)[is_kept].view(ROW), np.ascontiguousarray(values[is_kept, :-1])

    def raise_seq(self, slots: slice, floor: int) -> None:
        self._next_seq[slots] = np.maximum(self._next_seq[slots], floor)

    def snapshot(self) -> dict[str, NDArray[Any]]:
        arrays: dict[str, NDArray[Any]] = {"next_seq": self._next_seq, "owed_flags": self._owed_flags}
        return {name: np.trim_zeros(array, "b").copy() for name, array in arrays.items()}

    def restore(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        for name, array in (("next_seq", self._next_seq), ("owed_flags", self._owed_flags)):
            array[:] = 0
            array[: len(arrays[name])] = arrays[name]


@kernel
def _stamp(
    header: Records, is_kept: NDArray[np.bool_], seqs: NDArray[np.int64], owed: NDArray[np.uint8]
) -> None:
    for at in range(len(header)):
        row = header[at]
        slot = row["instrument"]
        row["flags"] |= owed[slot]
        owed[slot] = 0 if is_kept[at] else row["flags"] & AFTER_GAP
        row["seq"] = seqs[slot]
        seqs[slot] += is_kept[at]

"""A chunk of rows on its way to being events: its cells, the fields found so far, and the rows given up."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from warptape.connectors.files.tables.cells import numbers
from warptape.kernels.jit import kernel
from warptape.kernels.records import EVENT, Records

Columns = dict[str, pa.Array]
"""By our names."""

Reject = Callable[[str, int, int, str], None]
"""Is told a reason, a count of rows, and the first one's number and fault."""

_FIELDS = ("ts", "received_ts", "instrument", "kind", "side", "flags", "detail")
_VALUES = 5


class TableRows:
    def __init__(
        self, columns: Columns, row_numbers: Records, decimal_mark: str | None, reject: Reject
    ) -> None:
        self.columns = columns
        self.kept = np.ones(len(row_numbers), bool)
        self.fields: dict[str, Any] = {}  # of EVENT: an array, or one value for all
        self.values: list[Records] = []
        self._row_numbers = row_numbers
        self._decimal_mark = decimal_mark
        self._reject = reject

    def __len__(self) -> int:
        return len(self.kept)

    def numbers(self, name: str) -> Records:
        if name not in self.columns:
            return np.full(len(self), np.nan)
        return numbers(self.columns[name], self._decimal_mark)

    def reject(self, reason: str, faulty: Records, name: str) -> None:
        """Give up the rows in the mask, counting those that were not given up already."""
        if faulty.any() and (faulty := faulty & self.kept).any():
            first = int(faulty.argmax())
            cell = self.columns[name][first] if name in self.columns else ""
            self._reject(reason, int(faulty.sum()), self._row_numbers[first], f"{name} {str(cell)[:40]!r}")
            self.kept &= ~faulty

    def events(self) -> Records:
        """One for every row, kept or not."""
        events = np.empty(len(self), EVENT)
        fields = [self._whole(self.fields.get(name, 0), EVENT[name]) for name in _FIELDS]
        values = [*self.values, *[np.full(len(self), np.nan)] * (_VALUES - len(self.values))]
        _pack(events, *fields, tuple(self._whole(column, np.float64) for column in values))
        return events

    def _whole(self, field: Any, dtype: Any) -> Records:
        """Always the same type of array, so that the kernel is compiled once."""
        array = np.ascontiguousarray(field, dtype)[:] if np.ndim(field) else np.full(len(self), field, dtype)
        array.flags.writeable = False
        return array


@kernel
def _pack(
    events: Records,
    ts: Records,
    received_ts: Records,
    instrument: Records,
    kind: Records,
    side: Records,
    flags: Records,
    detail: Records,
    values: tuple[Records, Records, Records, Records, Records],
) -> None:
    first, second, third, fourth, fifth = values
    for row in range(len(events)):
        event = events[row]
        event.ts, event.received_ts, event.instrument = ts[row], received_ts[row], instrument[row]
        event.kind, event.side, event.flags, event.detail = kind[row], side[row], flags[row], detail[row]
        event.values[0], event.values[1], event.values[2] = first[row], second[row], third[row]
        event.values[3], event.values[4] = fourth[row], fifth[row]

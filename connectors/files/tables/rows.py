"""A chunk of rows on its way to being events: its cells, the fields found so far, and the rows given up."""

from collections.abc import Callable
from typing import Any

import numpy as np

from warptape.connectors.files.tables.spelling import Columns, Spelling
from warptape.kernels.native.jit import lean_kernel, subroutine
from warptape.kernels.records import EVENT, Records

Reject = Callable[[str, int, int, str], None]
"""Is told a reason, a count of rows, and the first one's number and fault."""

_FIELDS = ("ts", "received_ts", "instrument", "kind", "side", "flags", "detail")


class TableRows:
    def __init__(
        self,
        columns: Columns,
        row_numbers: Records,
        spelling: Spelling,
        reject: Reject,
        signed: Callable[[], Records],
    ) -> None:
        self.columns = columns
        self.kept = np.ones(len(row_numbers), bool)
        self.fields: dict[str, Any] = {}  # of EVENT: an array, or one value for all
        self.values: list[Records] = []
        self.row_numbers = row_numbers
        self.spelling = spelling
        self._reject = reject
        self.signed = signed  # by slot, whether prices of zero and less are real; it reads the whole table

    def __len__(self) -> int:
        return len(self.kept)

    def numbers(self, name: str) -> Records:
        if name not in self.columns:
            return np.full(len(self), np.nan)
        return self.spelling.numbers(name, self.columns[name])

    def reject(self, reason: str, faulty: Records, name: str) -> None:
        """Give up the rows in the mask, counting those that were not given up already."""
        if faulty.any() and (faulty := faulty & self.kept).any():
            first = int(faulty.argmax())
            cell = self.columns[name][first] if name in self.columns else ""
            self._reject(reason, int(faulty.sum()), self.row_numbers[first], f"{name} {str(cell)[:40]!r}")
            self.kept &= ~faulty

    def events(self, events: Records | None = None) -> Records:
        """One for every row, kept or not."""
        fields = tuple(_column(self.fields.get(name, 0), EVENT[name]) for name in _FIELDS)
        values = tuple(_column(value, np.float64) for value in [*self.values, *[np.nan] * 5][:5])
        events = np.empty(len(self), EVENT) if events is None else events
        _interleave(events, fields, values)
        return events


def _column(value: Any, dtype: Any) -> Records:
    """Always of one type for the kernel, which reads a lone value for every row."""
    column = np.ascontiguousarray(value, dtype).view()
    column.flags.writeable = False
    return column


@subroutine
def _cell(column: Records, row: int) -> Any:
    return column[np.uint64(min(row, len(column) - 1))]


@lean_kernel
def _interleave(events: Records, fields: tuple[Records, ...], values: tuple[Records, ...]) -> None:
    """One pass over the events, where NumPy would make one for each field."""
    ts, received_ts, instrument, kind, side, flags, detail = fields
    for row in range(len(events)):
        event = events[row]
        event["ts"] = _cell(ts, row)
        event["received_ts"] = _cell(received_ts, row)
        event["instrument"] = _cell(instrument, row)
        event["kind"] = _cell(kind, row)
        event["side"] = _cell(side, row)
        event["flags"] = _cell(flags, row)
        event["detail"] = _cell(detail, row)
        for index in range(len(values)):
            event["values"][index] = _cell(values[index], row)

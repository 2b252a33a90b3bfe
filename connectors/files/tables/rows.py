"""A chunk of rows on its way to being events: its cells, the fields found so far, and the rows given up."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from warptape.connectors.files.reading import opaque
from warptape.connectors.files.tables.cells import numbers
from warptape.kernels.records import EVENT, Records

Columns = dict[str, pa.Array]
"""By our names."""

Reject = Callable[[str, int, int, str], None]
"""Is told a reason, a count of rows, and the first one's number and fault."""

_BLANK = np.zeros(1, EVENT)
_BLANK["values"] = np.nan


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
        events = opaque(_BLANK).repeat(len(self)).view(EVENT)
        for name, field in self.fields.items():
            events[name] = field
        for index, column in enumerate(self.values):
            events["values"][:, index] = column
        return events

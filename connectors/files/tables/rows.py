"""A chunk of rows on its way to being events: its cells, the fields found so far, and the rows given up."""

from collections.abc import Callable
from typing import Any

import numpy as np

from warptape.connectors.files.event_columns import EventColumns
from warptape.connectors.files.tables.spelling import Columns, Spelling
from warptape.kernels.records import Records

Reject = Callable[[str, int, int, str], None]
"""Is told a reason, a count of rows, and the first one's number and fault."""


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

    def events(self) -> EventColumns:
        """One for every row, kept or not."""
        return EventColumns(len(self), self.fields, self.values)

"""A chunk of rows on its way to being events: its cells by our names, and the rows given up so far."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa

from warptape.connectors.files.tables.cells import numbers
from warptape.kernels.records import EVENT, Records

Reject = Callable[[str, int, int, str], None]
"""Is told a reason, a count of rows, and the first one's number and faulty cell."""


class TableRows:
    def __init__(
        self,
        columns: dict[str, pa.Array],
        row_numbers: Records | range,
        decimal_mark: str | None,
        reject: Reject,
    ) -> None:
        self.columns = columns
        self.events = np.zeros(len(row_numbers), EVENT)
        self.events["values"] = np.nan
        self.kept = np.ones(len(row_numbers), bool)
        self._row_numbers = row_numbers
        self._decimal_mark = decimal_mark
        self._reject = reject

    def numbers(self, name: str) -> Records:
        if name not in self.columns:
            return np.full(len(self.events), np.nan)
        return numbers(self.columns[name], self._decimal_mark)

    def reject(self, reason: str, faulty: Records, name: str) -> None:
        """Give up the rows in the mask, counting those that were not given up already."""
        if (faulty := faulty & self.kept).any():
            first = int(faulty.argmax())
            cell = self.columns[name][first] if name in self.columns else ""
            self._reject(reason, int(faulty.sum()), self._row_numbers[first], f"{name} {str(cell)[:40]!r}")
            self.kept &= ~faulty

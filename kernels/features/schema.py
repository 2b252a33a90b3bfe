"""The shape of an output's rows."""

from dataclasses import dataclass, field

import numpy as np

from warptape.kernels.records import ROW


@dataclass(frozen=True)
class RowSchema:
    """What sinks need to know about one output."""

    name: str
    columns: tuple[str, ...]
    """Features and scores, with grids spread out; the header's fields come before them."""
    on_bars: bool
    """Whether rows have `bar_start`."""
    dtype: str
    feature_set: str
    """A short hash of all that decides the columns' values."""
    closes_with_trade: bool = field(default=False, repr=False, compare=False)
    """Whether rows are of bars whose `ts` is that of their last trade, and not a time after it."""

    @property
    def values_bytes(self) -> int:
        """Of one row, without its header."""
        return len(self.columns) * np.dtype(self.dtype).itemsize

    @property
    def row_bytes(self) -> int:
        return ROW.itemsize + self.values_bytes

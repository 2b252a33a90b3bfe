"""Rows on their way from the engine to a sink."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from warptape.kernels.features.schema import RowSchema
from warptape.kernels.records import Records
from warptape.stream.instruments import Instruments


@dataclass(slots=True)
class Rows:
    """One batch of one output. The arrays are views of a ring: copy what must outlive the call."""

    schema: RowSchema
    instruments: Instruments
    header: Records
    """ROW records."""
    values: NDArray[Any]
    """C-contiguous, rows by columns, of the schema's dtype. Null is NaN; nothing is infinite."""

    def __len__(self) -> int:
        return len(self.header)

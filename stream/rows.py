"""Rows on their way from the engine to a sink."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warptape.kernels.features.schema import RowSchema
from warptape.kernels.records import ROW, Records
from warptape.stream.instruments import Instruments

OPAQUE_ROW = np.dtype(f"V{ROW.itemsize}")  # NumPy copies records without fields many times as fast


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


def blank_rows(schema: RowSchema, count: int = 0) -> Rows:
    """With nothing in them. Encoders are compiled on these, before the first tick."""
    values = np.zeros((count, len(schema.columns)), schema.dtype)
    return Rows(schema, Instruments(), np.zeros(count, ROW), values)

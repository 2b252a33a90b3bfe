"""Rows with nothing in them, on which encoders are compiled before the first tick."""

import numpy as np

from warptape.kernels.features.schema import RowSchema
from warptape.kernels.records import ROW
from warptape.stream.instruments import Instruments
from warptape.stream.rows import Rows


def blank_rows(schema: RowSchema, count: int = 0) -> Rows:
    values = np.zeros((count, len(schema.columns)), schema.dtype)
    return Rows(schema, Instruments(), np.zeros(count, ROW), values)

"""Typed access to memory by address, for kernels that work on many arrays at once.

Arrays cost a kernel reference counts, index checks and time in every call; addresses cost nothing.
Whoever hands out an address keeps its array alive.
"""

from typing import Any

import numba
import numpy as np
from numba.extending import intrinsic
from numpy.typing import NDArray

from warptape.kernels.records import EVENT, ROW, STEP


def address_of(array: NDArray[Any]) -> int:
    return int(array.__array_interface__["data"][0])


def pointer_to(kind: Any) -> Any:
    """Makes `cast(address)`, which gives a pointer to numbers of that Numba type."""

    @intrinsic
    def cast(_context: Any, address: Any) -> Any:
        pointer = numba.types.CPointer(kind)

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return builder.inttoptr(args[0], context.get_value_type(pointer))

        return pointer(numba.int64), generate

    return cast


def record_of(dtype: np.dtype[Any]) -> Any:
    """Makes `cast(address, index)`, which gives one of the records that start at that address."""

    @intrinsic
    def cast(_context: Any, address: Any, index: Any) -> Any:
        record = numba.from_dtype(dtype)

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            first = builder.inttoptr(args[0], context.get_value_type(record))
            return builder.gep(first, args[1:])

        return record(numba.int64, numba.int64), generate

    return cast


floats_at, singles_at = pointer_to(numba.float64), pointer_to(numba.float32)
ints_at, longs_at = pointer_to(numba.int32), pointer_to(numba.int64)
event_at, step_at, row_at = record_of(EVENT), record_of(STEP), record_of(ROW)

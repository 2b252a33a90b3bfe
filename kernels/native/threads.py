"""What kernels on several threads need: the C library's semaphores, and atomic changes of a float."""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from warptape.kernels.native.system import c_function

SEMAPHORE = np.dtype([("words", "i8", (8,))])
"""Room for a `sem_t`, on a cache line of its own."""
sem_init, sem_post, sem_wait = c_function("sem_init", 3), c_function("sem_post", 1), c_function("sem_wait", 1)


def _atomic(operation: str) -> Any:
    """Makes `change(words, index, value)`, which gives what was there before."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        words, index, value = args
        place = builder.gep(words, [index])
        if operation == "fadd":
            return builder.atomic_rmw(operation, place, value, "acq_rel")
        bits = ir.IntType(64)
        place, value = builder.bitcast(place, bits.as_pointer()), builder.bitcast(value, bits)
        return builder.bitcast(builder.atomic_rmw(operation, place, value, "acq_rel"), ir.DoubleType())

    def typed(_context: Any, words: Any, index: Any, value: Any) -> Any:
        return numba.float64(numba.types.CPointer(numba.float64), numba.int64, numba.float64), generate

    return intrinsic(typed)


exchange, fetch_and_add = _atomic("xchg"), _atomic("fadd")

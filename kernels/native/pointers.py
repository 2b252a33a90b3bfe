"""What portable code does with pointers and with a float's bits. prelude.cu has the GPU's versions."""

from typing import Any

import numba
from numba.core import cgutils
from numba.extending import intrinsic


@intrinsic
def at(_context: Any, pointer: Any, offset: Any) -> Any:
    """`pointer + offset`."""
    return pointer(pointer, numba.int64), lambda _, builder, __, args: builder.gep(args[0], args[1:])


@intrinsic
def move(_context: Any, target: Any, source: Any, count: Any) -> Any:
    """Copy `count` floats between ranges that may overlap."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        cgutils.raw_memmove(builder, args[0], args[1], args[2], itemsize=8, align=8)

    return numba.void(target, source, numba.int64), generate


@intrinsic(prefer_literal=True)
def local_array(_context: Any, zero: Any, words: Any) -> Any:
    """A constant number of values of `zero`'s type, which the compiler can keep in registers."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return cgutils.alloca_once(builder, context.get_value_type(zero), words.literal_value)

    return numba.types.CPointer(zero)(zero, words), generate


def _same_bits(given: Any, wanted: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(wanted))

    return intrinsic(lambda _context, value: (wanted(given), generate))


instant_of = _same_bits(numba.int64, numba.float64)
"""The float with an integer's bits. For those above 0, the order is kept."""
time_of = _same_bits(numba.float64, numba.int64)

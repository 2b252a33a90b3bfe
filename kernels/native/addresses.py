"""Typed access to memory by address, for kernels that work on many arrays at once.

Arrays cost a kernel reference counts, index checks and time in every call; addresses cost nothing.
Whoever hands out an address keeps its array alive.
"""

import ctypes
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from warptape.kernels.records import EVENT, ROW, STEP

_word_at = ctypes.c_size_t.from_address
_OBJECT_HEAD_BYTES = object.__basicsize__


def address_of(array: NDArray[Any]) -> int:
    """Read as NumPy's C macro PyArray_DATA does. `array.ctypes.data` would be a tenth of a small batch."""
    if not isinstance(array, np.ndarray):
        raise TypeError(f"a NumPy array is needed, not {type(array).__name__}")
    return _word_at(id(array) + _OBJECT_HEAD_BYTES).value


def pointer_to(kind: Any) -> Any:
    """Makes `cast(address)`, which gives a pointer to numbers of that Numba type."""
    return intrinsic(lambda _context, address: (numba.types.CPointer(kind)(numba.int64), _emit_cast))


def record_of(dtype: np.dtype[Any]) -> Any:
    """Makes `cast(address, index)`, which gives one of the records that start at that address."""
    return intrinsic(lambda _, address, index: (numba.from_dtype(dtype)(*[numba.int64] * 2), _emit_cast))


def _emit_cast(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    first = builder.inttoptr(args[0], context.get_value_type(signature.return_type))
    return builder.gep(first, args[1:]) if args[1:] else first


def array_of(dtype: np.dtype[Any]) -> Any:
    """Makes `view(address, count)`, which gives an array of the records that start at that address."""

    @intrinsic
    def view(_context: Any, address: Any, count: Any) -> Any:
        kind = numba.from_dtype(dtype)[::1]

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            array = context.make_array(kind)(context, builder)
            size = cgutils.intp_t(dtype.itemsize)
            data = builder.inttoptr(args[0], array.data.type)
            context.populate_array(
                array, data=data, shape=args[1:], strides=[size], itemsize=size, meminfo=None
            )
            return array._getvalue()

        return kind(numba.int64, numba.int64), generate

    return view


class Fields:
    """The integers of one record, which Python reads and writes by name several times as fast this way."""

    def __init__(self, dtype: np.dtype[Any], **values: int) -> None:
        self.record = np.zeros(1, dtype)
        self.address = address_of(self.record)
        self._words = self.record.view(np.int64).data
        self._places = {name: field[1] // 8 for name, field in (dtype.fields or {}).items()}
        self.update(**values)

    def __getitem__(self, name: str) -> int:
        return self._words[self._places[name]]

    def __setitem__(self, name: str, value: int) -> None:
        self._words[self._places[name]] = value

    def address_of(self, name: str) -> int:
        return self.address + 8 * self._places[name]

    def update(self, **values: int) -> None:
        for name, value in values.items():
            self._words[self._places[name]] = value


def integers(*names: str) -> np.dtype[Any]:
    """A record of these fields."""
    return np.dtype([(name, "i8") for name in names])


@intrinsic
def call(_context: Any, function: Any, arguments: Any) -> Any:
    """Call the C function at an address, with a tuple of integers, and return its int."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(ir.IntType(32), [ir.IntType(64)] * len(arguments))
        values = zip(cgutils.unpack_tuple(builder, args[1]), arguments, strict=True)
        words = [context.cast(builder, value, given, numba.int64) for value, given in values]
        return builder.call(builder.inttoptr(args[0], kind.as_pointer()), words)

    return numba.int32(numba.int64, arguments), generate


def _prefetch(is_to_write: bool) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        purpose, keep_nearest, is_data = (cgutils.int32_t(value) for value in (int(is_to_write), 3, 1))
        builder.call(function, [builder.inttoptr(args[0], cgutils.voidptr_t), purpose, keep_nearest, is_data])

    return intrinsic(lambda _context, address: (numba.void(numba.int64), generate))


prefetch = _prefetch(False)
"""Start to bring an address into the cache. Any address will do: it is not read."""
prefetch_to_write = _prefetch(True)
"""The same, and take it from the caches of other cores that have read it."""


floats_at, singles_at = pointer_to(numba.float64), pointer_to(numba.float32)
ints_at, longs_at = pointer_to(numba.int32), pointer_to(numba.int64)
bytes_at, shorts_at = pointer_to(numba.uint8), pointer_to(numba.uint16)
byte_array_at = array_of(np.dtype(np.uint8))
events_at = array_of(EVENT)
event_at, step_at, row_at = record_of(EVENT), record_of(STEP), record_of(ROW)

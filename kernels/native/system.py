"""The C library, zlib and memory ordering, for kernels. Addresses and sizes are plain integers."""

from typing import Any

import llvmlite.binding
import numba
from numba.extending import intrinsic

from warptape.kernels.native.addresses import ints_at, longs_at
from warptape.kernels.native.jit import subroutine
from warptape.kernels.records import SECOND_NS

llvmlite.binding.load_library_permanently("libz.so.1")


def c_function(name: str, argument_count: int) -> Any:
    return numba.types.ExternalFunction(name, numba.int64(*[numba.int64] * argument_count))


recvmsg, write, poll = c_function("recvmsg", 3), c_function("write", 3), c_function("poll", 3)
copy, find_byte, find_bytes = c_function("memmove", 3), c_function("memchr", 3), c_function("memmem", 4)
crc32 = c_function("crc32", 3)
_clock_gettime, _errno_location = c_function("clock_gettime", 2), c_function("__errno_location", 0)


@subroutine
def clock_ns(clock: int, scratch: int) -> int:
    """`scratch` is the address of two words."""
    _clock_gettime(clock, scratch)
    return int(longs_at(scratch)[0] * SECOND_NS + longs_at(scratch)[1])


@subroutine
def errno() -> int:
    return int(ints_at(_errno_location())[0])


def _fence(ordering: str) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.fence(ordering)

    return intrinsic(lambda _context: (numba.void(), generate))


fence = _fence("seq_cst")
"""Neither the compiler nor the processor moves a load or a store across this."""
release_fence = _fence("acq_rel")
"""Earlier writes may not be put off beyond later ones. On x86 it costs no instruction."""

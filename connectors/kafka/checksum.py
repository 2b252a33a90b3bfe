"""CRC-32C for kernels, with the CPU's instruction for it."""

import ctypes
from typing import Any

import google_crc32c


@ctypes.CFUNCTYPE(ctypes.c_uint32, ctypes.c_uint32, ctypes.c_void_p, ctypes.c_size_t)
def _through_python(so_far: int, address: int, size: int) -> int:
    return google_crc32c.extend(so_far, ctypes.string_at(address, size))


def checksum_address() -> int:
    """Of `f(checksum so far, address, size)`: the C library's own, where its package lets that be found."""
    function: Any
    try:
        function = ctypes.CDLL(google_crc32c._crc32c.__file__).crc32c_extend
    except (AttributeError, OSError):
        function = _through_python
    return ctypes.cast(function, ctypes.c_void_p).value or 0

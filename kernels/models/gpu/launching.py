"""Compiling models' kernels with CuPy, and passing memory to them."""

from functools import cache
from typing import Any

import cupy
import cupyx
import numpy as np
from cupy.cuda import driver, nvrtc
from numpy.typing import NDArray

from warptape.kernels.models.gpu import OPTIONS

_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
"""The driver's number for that attribute of a function."""


def compile_kernel(source: str, name: str, shared_bytes: int = 0) -> Any:
    function = cupy.RawKernel(source, name, OPTIONS)
    function.max_dynamic_shared_size_bytes = shared_bytes
    return function


@cache
def compile_for_hopper(source: str, name: str, shared_bytes: int = 0) -> Any:
    """For the target sm_90a, which RawKernel cannot name."""
    program = nvrtc.createProgram(source, "kernel.cu", (), ())
    module = cupy.cuda.Module()
    nvrtc.compileProgram(program, (*OPTIONS, "-arch=sm_90a"))
    module.load(nvrtc.getCUBIN(program))
    nvrtc.destroyProgram(program)
    function = module.get_function(name)
    driver.funcSetAttribute(function.ptr, _MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes)
    return function


def mapped(count: int, dtype: Any) -> NDArray:
    """Host memory that kernels can read and write."""
    return cupyx.zeros_pinned(count * np.dtype(dtype).itemsize, np.uint8).view(dtype)


def address(array: Any) -> np.uint64:
    return np.uint64(array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr)


def pointers(*arrays: Any) -> NDArray:
    """A struct of pointers, which CuPy passes by value. The caller keeps the arrays alive."""
    return np.array([address(array) for array in arrays]).view([("pointers", np.uint64, len(arrays))])

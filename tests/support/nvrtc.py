"""Compiles CUDA source with NVIDIA's run-time compiler, which needs no GPU."""

import ctypes
from functools import cache
from importlib.metadata import PackageNotFoundError, files

import pytest


@cache
def _nvrtc():
    try:
        paths = sorted(str(file.locate()) for file in files("nvidia-cuda-nvrtc") if ".so" in file.name)
    except PackageNotFoundError:
        pytest.skip("NVRTC is not installed")
    # The compiler looks for its built-ins among the libraries already loaded.
    ctypes.CDLL(next(path for path in paths if "libnvrtc-builtins.so" in path), ctypes.RTLD_GLOBAL)
    return ctypes.CDLL(next(path for path in paths if "libnvrtc.so" in path))


def compile_cuda(source, options=(), architecture="sm_90"):
    """The machine code for `source`. Fails the test, with the compiler's log, if there is none."""
    nvrtc, program, size = _nvrtc(), ctypes.c_void_p(), ctypes.c_size_t()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None)
    flags = [flag.encode() for flag in (f"--gpu-architecture={architecture}", *options)]
    failed = nvrtc.nvrtcCompileProgram(program, len(flags), (ctypes.c_char_p * len(flags))(*flags))
    kind = "ProgramLog" if failed else "CUBIN"
    getattr(nvrtc, f"nvrtcGet{kind}Size")(program, ctypes.byref(size))
    result = ctypes.create_string_buffer(size.value)
    getattr(nvrtc, f"nvrtcGet{kind}")(program, result)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    if failed:
        pytest.fail(result.value.decode())
    return result.raw

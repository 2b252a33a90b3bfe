"""Runs the GPU back end's own source on the host, so that its logic is tested where there is no GPU."""

import ctypes
import shutil
import subprocess
import tempfile
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest

from warptape.kernels.gpu.backend import GpuBackend
from warptape.kernels.gpu.launching import BATCH, DRIVER_FUNCTIONS


@cache
def _library(source):
    if not shutil.which("g++"):
        pytest.skip("emulating the GPU needs g++")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "generated.cu").write_text(source)
        host = Path(__file__).with_suffix(".cpp")
        options = ["-std=c++17", "-shared", "-fPIC", "-ffp-contract=off", "-I", folder]
        subprocess.run(["g++", *options, host, "-o", f"{folder}/kernels.so"], check=True)
        return ctypes.CDLL(f"{folder}/kernels.so")


class EmulatedCuda:
    is_coherent = False

    def spare_bytes(self):
        return 1 << 28

    def host_memory(self, size_bytes, is_unified):
        return np.zeros(size_bytes, np.uint8)

    def device_array(self, length, dtype):
        return np.full(length * np.dtype(dtype).itemsize, 0x55, np.uint8).view(dtype)

    def address(self, array):
        return array.ctypes.data

    def copy(self, target, source, size_bytes):
        ctypes.memmove(target, source, size_bytes)

    def mark(self):
        pass

    def copy_beside(self, copies):
        for _, *copy in copies:
            self.copy(*copy)

    def compile(self, source):
        self._library = _library(source)
        assert self._library.size_of_batch() == BATCH.itemsize
        self.driver = {name: self.handle(self._library[name]) for name in DRIVER_FUNCTIONS}
        return partial(getattr, self._library)

    def handle(self, kernel):
        return ctypes.cast(kernel, ctypes.c_void_p).value

    def launch(self, kernel, blocks, threads, argument):
        arguments = ctypes.pointer(ctypes.c_void_p(argument.ctypes.data))
        self._library.cuLaunchKernel(kernel, *(*blocks, 1)[:2], 1, threads, 1, 1, 0, None, arguments, None)

    def wait(self):
        pass


def emulated_backend(memory):
    return partial(GpuBackend, cuda=EmulatedCuda(), memory=memory)

"""The little of CUDA that the back end uses, on streams of its own."""

import ctypes
from collections.abc import Callable, Iterable
from typing import Any

import cupy
import numpy as np
from numpy.typing import NDArray

from warptape.kernels.errors import NoRoom, WarptapeError
from warptape.kernels.gpu.launching import DRIVER_FUNCTIONS
from warptape.kernels.gpu.source import COMPILER_OPTIONS
from warptape.kernels.native.addresses import address_of

_PORTABLE_AND_MAPPED = 3
_runtime = cupy.cuda.runtime


class Cuda:
    def __init__(self, memory_share: float) -> None:
        # A resident model's kernel never ends, so nothing here may wait for the whole device.
        self._stream, self._side_stream = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))
        self._allowed_bytes = int(_runtime.memGetInfo()[1] * memory_share)
        self.is_coherent = bool(cupy.cuda.Device().attributes["PageableMemoryAccessUsesHostPageTables"])
        """Whether the GPU and the host share one view of memory, as on a GH200."""
        library = ctypes.CDLL("libcuda.so.1")
        self.driver = {
            name: ctypes.cast(library[name], ctypes.c_void_p).value or 0 for name in DRIVER_FUNCTIONS
        }
        self.driver |= {"context": cupy.cuda.driver.ctxGetCurrent(), "stream": self._stream.ptr}

    def spare_bytes(self) -> int:
        pool = cupy.get_default_memory_pool()
        return int(min(self._allowed_bytes - pool.used_bytes(), _runtime.memGetInfo()[0] + pool.free_bytes()))

    def host_memory(self, size_bytes: int, is_unified: bool) -> NDArray[np.uint8]:
        """Pinned or unified: either way, kernels can use its address."""
        try:
            owner = (
                cupy.cuda.ManagedMemory(size_bytes or 1)
                if is_unified
                else cupy.cuda.PinnedMemory(size_bytes or 1, _PORTABLE_AND_MAPPED)
            )
        except RuntimeError as error:
            raise NoRoom(f"{size_bytes >> 20:,} MB of ring memory could not be had: {error}") from None
        memory: Any = (ctypes.c_uint8 * size_bytes).from_address(owner.ptr)
        memory.owner = owner
        return np.frombuffer(memory, np.uint8)

    def device_array(self, length: int, dtype: Any) -> Any:
        with self._stream:
            return cupy.empty(length, dtype)

    def address(self, array: Any) -> int:
        return int(array.data.ptr if isinstance(array, cupy.ndarray) else address_of(array))

    def copy(self, target: int, source: int, size_bytes: int) -> None:
        if size_bytes:
            _runtime.memcpyAsync(target, source, size_bytes, _runtime.memcpyDefault, self._stream.ptr)

    def mark(self) -> Any:
        """Stands for the end of the work that has been queued so far."""
        return self._stream.record(cupy.cuda.Event(disable_timing=True))

    def copy_beside(self, copies: Iterable[tuple[Any, int, int, int]]) -> None:
        """Begin each copy at its mark, beside the work that follows that. Later work waits for them all."""
        side = self._side_stream
        for mark, target, source, size_bytes in copies:
            side.wait_event(mark)
            _runtime.memcpyAsync(target, source, size_bytes, _runtime.memcpyDefault, side.ptr)
        self._stream.wait_event(side.record(cupy.cuda.Event(disable_timing=True)))

    def compile(self, source: str) -> Callable[[str], Any]:
        """Returns a way to get the kernels by name. CuPy keeps the machine code in its cache."""
        module = cupy.RawModule(code=source, options=COMPILER_OPTIONS)
        return lambda name: module.get_function(name).kernel

    def handle(self, kernel: Any) -> int:
        """What the driver's own functions know a kernel by."""
        return int(kernel.ptr)

    def launch(self, kernel: Any, blocks: tuple[int, ...], threads: int, argument: NDArray[Any]) -> None:
        kernel(blocks, (threads,), (argument,), stream=self._stream)

    def wait(self) -> None:
        try:
            self._stream.synchronize()
        except RuntimeError as error:
            raise WarptapeError(f"the GPU failed: {error}") from None

    def describe(self, error: int) -> str:
        return str(cupy.cuda.driver.CUDADriverError(error))

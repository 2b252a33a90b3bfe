"""The devices that can run the engine."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, cast

from warptape.kernels.backend import Backend
from warptape.kernels.errors import WarptapeError

Device = Literal["cpu", "gpu"]


def gpu_obstacle() -> str | None:
    """Why no GPU can be used, or None if one can."""
    # With the usual 8 hardware queues, some streams would share one with a resident model, and wait for it.
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "32")
    try:
        import cupy
    except ImportError:
        return "CuPy is not installed (it comes with the extra cuda12 or cuda13)"
    try:
        cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        return f"CUDA finds no GPU ({error})"
    return None


def require_gpu(subject: str = "") -> None:
    if obstacle := gpu_obstacle():
        raise WarptapeError(f"{subject}device gpu: {obstacle}")


def explained(error: BaseException) -> BaseException:
    """CuPy's errors mean that the device has failed, and not the program."""
    is_cupys = type(error).__module__.startswith("cupy")
    return WarptapeError(f"the GPU has failed: {error}") if is_cupys else error


def gpu_name() -> str:
    import cupy

    return str(cupy.cuda.runtime.getDeviceProperties(0)["name"].decode())


def gpu_memory_bytes() -> int:
    """What this process has reserved."""
    import cupy

    return int(cupy.get_default_memory_pool().total_bytes())


def nvtx_range(stage: str, work: Callable[..., Any]) -> Callable[..., Any]:
    """Name a stage's calls on the timeline of Nsight Systems, if that has started this process."""
    if "NVTX_INJECTION64_PATH" not in os.environ or gpu_obstacle():
        return work
    from cupyx.profiler import time_range

    return cast(Callable[..., Any], time_range(stage)(work))


def open_backend(device: Device, memory: str, gpu_memory_share: float) -> Callable[..., Backend]:
    if device == "cpu":
        from warptape.kernels.cpu.backend import CpuBackend

        return CpuBackend
    require_gpu()
    from warptape.kernels.gpu.backend import GpuBackend
    from warptape.kernels.gpu.cuda import Cuda

    return partial(GpuBackend, cuda=Cuda(gpu_memory_share), memory=memory)

"""Which device runs the engine."""

from collections.abc import Callable
from functools import partial
from typing import Literal

from warptape.kernels.backend import Backend
from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.spec import FeatureSet

Device = Literal["cpu", "gpu"]


def gpu_obstacle() -> str | None:
    """Why no GPU can be used, or None if one can."""
    try:
        import cupy
    except ImportError:
        return "CuPy is not installed (it comes with the extra cuda12 or cuda13)"
    try:
        cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        return f"CUDA finds no GPU ({error})"
    return None


def choose_device(requested: Literal["auto", "cpu", "gpu"], features: FeatureSet) -> tuple[Device, str]:
    """The device, and the reason in one line."""
    if requested != "auto":
        return requested, "as asked"
    if obstacle := gpu_obstacle():
        return "cpu", obstacle
    return "gpu", "a GPU is available"


def open_backend(device: Device, memory: str, gpu_memory_share: float) -> Callable[..., Backend]:
    if device == "cpu":
        from warptape.kernels.cpu.backend import CpuBackend

        return CpuBackend
    if obstacle := gpu_obstacle():
        raise WarptapeError(f"device gpu: {obstacle}")
    from warptape.kernels.gpu.backend import GpuBackend
    from warptape.kernels.gpu.cuda import Cuda

    return partial(GpuBackend, cuda=Cuda(gpu_memory_share), memory=memory)

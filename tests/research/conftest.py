import numpy as np
import pytest

from support.emulator import EmulatedCuda
from warptape.research.sweep import sweeping


class _Cuda(EmulatedCuda):
    def launch(self, kernel, blocks, threads, argument):
        # The emulator copies as much as the live engine's argument, which is longer.
        super().launch(kernel, blocks, threads, np.concatenate([argument, np.zeros(8, argument.dtype)]))


@pytest.fixture(params=["emulated", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request, monkeypatch):
    if request.param == "emulated":
        monkeypatch.setattr(sweeping, "open_cuda", _Cuda)
        for name in ("gpu_obstacle", "require_gpu"):
            monkeypatch.setattr(f"warptape.researching.{name}", lambda: None)

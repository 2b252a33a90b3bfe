"""Chooses a model's precision and path on the GPU."""

import logging

import numpy as np

from warptape.kernels.array_types import Floats32
from warptape.kernels.features.spec import ModelSpec
from warptape.kernels.models.gpu import STEP_UP
from warptape.kernels.models.recurrent.backend import ModelBackend
from warptape.kernels.models.recurrent.gpu.batch import GpuModelBackend
from warptape.kernels.models.recurrent.gpu.program import current_card
from warptape.kernels.models.recurrent.gpu.resident import ResidentBackend
from warptape.kernels.models.recurrent.gpu.source import ELEMENTS, NetworkLayout
from warptape.kernels.models.recurrent.network import Network
from warptape.kernels.models.recurrent.runs import CARRIED, FRESH, MODES

logger = logging.getLogger(__name__)

_TRIAL_INSTRUMENTS = 64
_TRIAL_CARRIED_STEPS = 256


def open_backend(spec: ModelSpec, network: Network, window: int, precision: str) -> ModelBackend:
    layout = NetworkLayout(network, window, precision, current_card())
    if spec.resident:
        return ResidentBackend(layout, MODES[spec.mode], len(spec.symbols or ()))
    return GpuModelBackend(layout, MODES[spec.mode])


def choose_precision(
    spec: ModelSpec, network: Network, window: int, precision: str, tolerance: float
) -> tuple[str, float]:
    """The first precision from this one up that is within the tolerance, and its error against FP32."""
    exact = None
    while precision != "fp32":
        if current_card().capability < ELEMENTS[precision].capability_min:
            fault = "needs a newer GPU"
        else:
            exact = _trial(spec, network, window, "fp32") if exact is None else exact
            error = float(np.abs(_trial(spec, network, window, precision) - exact).max())
            fault = f"differs from fp32 by {error:.2g}"
            if error <= tolerance:
                logger.info("Model %r runs in %s, which %s", spec.name, precision, fault)
                return precision, error
            fault += f", over the tolerance of {spec.tolerance:g}"
        logger.warning("Model %r: %s %s; stepping up to %s", spec.name, precision, fault, STEP_UP[precision])
        precision = STEP_UP[precision]
    return precision, 0.0


def _trial(spec: ModelSpec, network: Network, window: int, precision: str) -> Floats32:
    """Scores of seeded windows, which are standard normal after the model's own scaling."""
    mode, steps = (CARRIED, _TRIAL_CARRIED_STEPS) if spec.mode == "carried" else (FRESH, window)
    instruments = np.tile(np.arange(_TRIAL_INSTRUMENTS, dtype=np.int32), steps)
    noise = np.random.default_rng(0).normal(size=(len(instruments), network.inputs))
    backend = GpuModelBackend(NetworkLayout(network, window, precision, current_card()), mode)
    return backend.score(instruments, network.centre + noise / network.scale)[-_TRIAL_INSTRUMENTS:]

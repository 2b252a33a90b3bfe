"""`--device auto` for a recording: time both devices on its own first events, and keep the quicker."""

import logging
import time
from collections.abc import Callable
from contextlib import closing
from typing import Protocol, TypeVar

from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.program import nodes_of
from warptape.kernels.records import Records
from warptape.stream.device import Device
from warptape.stream.engine import Engine
from warptape.stream.models import device_for
from warptape.stream.rejects import Rejects, UncountedRejects

log = logging.getLogger(__name__)
E = TypeVar("E", bound=Engine)

SAMPLE_EVENTS = 1 << 18
GPU_START_S, COMPILE_S_PER_NODE = 3.0, 0.01
"""A replay that is shorter than these cannot gain."""
GAIN_MIN = 1.2
WINDOWS_MIN = 10_000
_TRIAL_S = 0.3


class Recording(Protocol):
    @property
    def progress(self) -> float: ...

    def sample(self, count: int) -> Records: ...


def on_quicker_device(on_cpu: E, open_on: Callable[[Device, Rejects], E], source: Recording) -> E:
    """That engine, or one on the GPU in its place. Neither it nor the source may have been used yet."""
    sample = source.sample(SAMPLE_EVENTS)
    try:
        device, reason = _choose(on_cpu, open_on, sample, source.progress)
        engine = open_on(device, on_cpu.rejects) if device == "gpu" else on_cpu
    except WarptapeError as error:  # if the CPU has the fault too, the run itself will meet it
        engine, reason = on_cpu, f"the trial of the GPU failed: {error}"
    if engine is not on_cpu:
        on_cpu.close()
    log.info("using the %s: %s", engine.device.upper(), reason)
    return engine


def _choose(
    on_cpu: E, open_on: Callable[[Device, Rejects], E], sample: Records, share_read: float
) -> tuple[Device, str]:
    models = (model for output in on_cpu.features.outputs for model in output.models)
    has_windows = any(not model.is_stateless and device_for(model, None, "gpu") == "gpu" for model in models)
    if has_windows and len(sample) >= WINDOWS_MIN:  # a sample would not fill them, and so seem cheap
        return "gpu", "a model reads windows"
    if len(sample) < SAMPLE_EVENTS:
        return "cpu", "the input is short"
    cpu_rate = _events_per_s(open_on("cpu", UncountedRejects()), sample)
    start_s = GPU_START_S + COMPILE_S_PER_NODE * len(list(nodes_of(on_cpu.program.phases)))
    if len(sample) / max(share_read, 1e-9) < cpu_rate * start_s:
        return "cpu", "it will be done before the GPU could gain"
    gpu_rate = _events_per_s(open_on("gpu", UncountedRejects()), sample)
    rates = f"{cpu_rate / 1e6:.3g} million a second on the CPU, and {gpu_rate / 1e6:.3g} on the GPU"
    return "gpu" if gpu_rate > GAIN_MIN * cpu_rate else "cpu", f"the first events go at {rates}"


def _events_per_s(engine: Engine, sample: Records) -> float:
    """In the second half of the trial, as the first touches memory for the first time."""
    with closing(engine):
        marks = [(0, time.perf_counter())]
        for batch in engine.process(sample):
            marks.append((marks[-1][0] + batch.records, time.perf_counter()))
            if len(marks) > 2 and marks[-1][1] - marks[1][1] > _TRIAL_S:
                break
    (first, start_s), (last, end_s) = marks[(len(marks) - 1) // 2], marks[-1]
    return (last - first) / (end_s - start_s)

"""Fresh windows a second and per joule, and their error, beside cuDNN. Needs torch and nvidia-ml-py.

Both sides start from whole windows in the GPU's memory, and reuse nothing between windows.
"""

import time
from itertools import product

import cupy
import numpy as np
import pynvml
import torch

from benchmarks.common.engines import (
    BATCH_MAX,
    full_market,
    history,
    in_ring,
    seconds_for,
    values_of,
    warm_engine,
)
from benchmarks.common.lstm_models import SHAPES, network_of, onnx_of, torch_twin
from benchmarks.harness import Figure, best_seconds, publish
from warptape.kernels.features.spec import FeatureSet, ModelSpec, OutputSpec
from warptape.kernels.models.recurrent.backend import ModelMemory
from warptape.kernels.models.recurrent.gpu.batch import GpuModelBackend
from warptape.kernels.models.recurrent.gpu.program import current_card
from warptape.kernels.models.recurrent.gpu.source import ELEMENTS, NetworkLayout
from warptape.kernels.models.recurrent.runs import FRESH

CUDNN_BATCHES = {"small": (12, 14, 16), "medium": (12, 14, 15), "large": (10, 11, 12)}
"""As powers of two."""
CUDNN_TYPES = {"fp32": torch.float32, "tf32": torch.float32, "fp16": torch.float16}
CHECKED_WINDOWS = 256
SUSTAINED_SECONDS = 1


def sustained(work, windows):
    """Windows a second, and per joule that the whole card uses."""
    card, rounds = pynvml.nvmlDeviceGetHandleByIndex(0), 0
    work()
    start, millijoules = time.perf_counter(), pynvml.nvmlDeviceGetTotalEnergyConsumption(card)
    while (seconds := time.perf_counter() - start) < SUSTAINED_SECONDS:
        work()
        rounds += 1
    joules = (pynvml.nvmlDeviceGetTotalEnergyConsumption(card) - millijoules) / 1000
    return rounds * windows / seconds, rounds * windows / joules


def figures(shape, subject, rates, scores, exact):
    yield Figure(f"{shape}: fresh windows", subject, rates[0], "/s")
    yield Figure(f"{shape}: fresh windows per joule", subject, rates[1], "/J")
    yield Figure(f"{shape}: largest error against float64", subject, np.abs(scores - exact).max(), "")


def cudnn(shape, precision, checked, exact):
    inputs, _, window = SHAPES[shape]
    dtype, torch.backends.cudnn.allow_tf32 = CUDNN_TYPES[precision], precision == "tf32"
    models = {"": torch_twin(shape, dtype), " packed": torch_twin(shape, dtype, is_packed=True)}
    rates = {}

    def work_on(form, batch):
        windows = torch.randn(window, batch, inputs, device="cuda", dtype=dtype)
        return lambda: (models[form](windows), torch.cuda.synchronize())

    for form, batch in product(models, (2**power for power in CUDNN_BATCHES[shape])):
        rate = batch / best_seconds(work_on(form, batch), 2, time.perf_counter)
        rates[form, batch] = rate
        yield Figure(
            f"{shape}: fresh windows, best of 2", f"cuDNN {precision}{form}, batch {batch}", rate, "/s"
        )
    form, batch = max(rates, key=rates.get)
    scores = models[form](checked.to(dtype)).float().cpu().numpy()
    subject = f"cuDNN {precision}{form}, batch {batch}"
    yield from figures(shape, subject, sustained(work_on(form, batch), batch), scores, exact)
    torch.cuda.empty_cache()


def warptape(shape, precision, checked, exact):
    inputs, _, window = SHAPES[shape]
    backend = GpuModelBackend(NetworkLayout(network_of(shape), window, precision, current_card()), FRESH)
    batch = backend.pass_steps
    windows = torch.randn(batch, window, inputs, device="cuda")
    windows[:CHECKED_WINDOWS] = checked.transpose(0, 1)
    instruments, last_steps = np.arange(batch, dtype=np.int32), windows[:, -1].double().cpu().numpy()
    backend.load(ModelMemory(np.full(batch, window - 1), cupy.asarray(windows), np.zeros(0)))
    scores = backend.score(instruments, last_steps)[:CHECKED_WINDOWS]
    seconds = best_seconds(lambda: backend.score(instruments, last_steps), 3, time.perf_counter)
    work = backend.plan(instruments, last_steps)
    backend.send_plan(work)
    with backend.stream:
        rates = sustained(lambda: (backend.launch(work), backend.stream.synchronize()), batch)
    subject = f"warptape {precision}, batch {batch}"
    yield from figures(shape, subject, rates, scores, exact)
    yield Figure(f"{shape}: fresh windows, host to host", subject, batch / seconds, "/s")


def from_events():
    """Trades of the full market, through the engine, to scored rows in host memory."""
    width, _, window = SHAPES["small"]
    inputs = tuple(f"gap_{length}" for length in range(2, 2 + width))
    features = {"gap": f"price - ema(price, range(2, {2 + width}))"}
    model = ModelSpec("score", onnx_of("small"), inputs, window, precision="fp16", tolerance=1)
    engine = warm_engine(
        FeatureSet((OutputSpec(features, on="trade", models=(model,), dtype="float32"),)),
        "gpu",
        history(2 * width),
    )
    stretches = np.split(in_ring(engine, full_market(trade_share=1).events(12 * BATCH_MAX)), 4)
    assert np.isfinite(values_of(engine, stretches[0])).all()
    rate = np.median([len(events) / seconds_for(engine, events) for events in stretches[1:]])
    yield Figure("small: fresh windows, from events to rows", "warptape fp16", rate, "/s")


def measure():
    pynvml.nvmlInit()
    torch.manual_seed(0)
    for shape, (inputs, _, window) in SHAPES.items():
        checked = torch.randn(window, CHECKED_WINDOWS, inputs, device="cuda")
        exact = torch_twin(shape, torch.float64)(checked.double()).cpu().numpy()
        yield Figure(f"{shape}: standard deviation of the scores", "float64", exact.std(), "")
        for precision in CUDNN_TYPES:
            yield from cudnn(shape, precision, checked, exact)
        for precision in ELEMENTS:
            yield from warptape(shape, precision, checked, exact)
            cupy.get_default_memory_pool().free_all_blocks()
    yield from from_events()


if __name__ == "__main__":
    publish("lstm_throughput", measure(), gpu=True)

"""`--device auto`: time the user's own features on each device, once, and keep the quicker.

This is for live runs, which are judged by latency. `stream.trial` chooses for a recording.
"""

import hashlib
import json
import math
import os
import time
from contextlib import closing
from importlib.metadata import version
from typing import Any

import numpy as np

from warptape.connectors.replacing import replacing
from warptape.connectors.venues import venue_at
from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.spec import FeatureSet, ModelSpec
from warptape.kernels.native.jit import cache_folder
from warptape.kernels.records import Records
from warptape.settings import Settings
from warptape.stream.device import Device, gpu_name, gpu_obstacle
from warptape.stream.engine import Engine
from warptape.stream.models import device_for, serving_of
from warptape.stream.rejects import Rejects

MARKET_SYMBOLS = 8000
MARKET_EVENTS_PER_S = 350_000
"""A burst of the whole US stock market."""
SAMPLE_SYMBOLS = 256
FEW_SYMBOLS = 64
BATCH_SIZES = (8, 32, 128, 512, 2048, 8192)
WARM_UP_S, SIZE_S = 0.5, 0.05


def choose_device(settings: Settings, features: FeatureSet, devices: dict[str, Device]) -> tuple[Device, str]:
    """The features' device, given the `model_devices`, and the reason in one line."""
    if settings.device != "auto":
        return settings.device, "as asked"
    if obstacle := gpu_obstacle():
        return "cpu", obstacle
    on_gpu = [model for model in _models(features) if devices.get(model.name) == "gpu"]
    if not all(model.resident for model in on_gpu):
        return "gpu", "a model is scored there in batches"
    if on_gpu and symbol_count(settings) <= FEW_SYMBOLS:
        return "cpu", "a few symbols' features reach a resident model soonest from there"
    waits_s = measured_waits_s(
        features,
        symbol_count(settings),
        simulated_dialect(settings, features),
        batch_max=min(settings.max_batch, BATCH_SIZES[-1]),
        model_devices=devices,
        memory=settings.memory,
        gpu_memory_share=settings.limits.gpu_memory_share,
    )
    device: Device = "gpu" if waits_s["gpu"] < waits_s["cpu"] else "cpu"
    cpu, gpu = (_spoken(waits_s[name]) for name in ("cpu", "gpu"))
    return device, f"in a simulated burst, these features take {cpu} on the CPU and {gpu} on the GPU"


def awaits_a_trial(settings: Settings, devices: dict[str, Device]) -> bool:
    """Whether a recording's own first events should choose the device."""
    return settings.device == "auto" and "gpu" not in devices.values() and not gpu_obstacle()


def model_devices(settings: Settings, features: FeatureSet) -> dict[str, Device]:
    """By name, for the models that do not simply follow their features."""
    sections = (each for output in settings.all_outputs().values() for each in output.models.items())
    devices: dict[str, Device] = {name: section.device for name, section in sections if section.device}
    for model in _models(features):
        if settings.device == "auto" and (model.resident or model.precision != "fp32") and not gpu_obstacle():
            devices.setdefault(model.name, device_for(model, None, "gpu"))
    return devices


def symbol_count(settings: Settings) -> int:
    """How many symbols the subscriptions name, or a whole market's."""
    topics = (topic for feed in settings.all_feeds().values() for topic in feed.subscribe)
    symbols = {topic.partition(".")[2] for topic in topics}
    return MARKET_SYMBOLS if not symbols or "*" in symbols else len(symbols)


def simulated_dialect(settings: Settings, features: FeatureSet) -> str:
    """Only the simulated crypto market has depth."""
    urls = (feed.url for feed in settings.all_feeds().values())
    is_crypto = all("crypto" in url or venue_at(url).is_crypto for url in urls)
    return "crypto" if is_crypto or any(output.on == "book" for output in features.outputs) else "stocks"


def measured_waits_s(features: FeatureSet, symbols: int, dialect: str, **options: Any) -> dict[str, float]:
    """For each device, how long an event waits for its row. Kept for this machine and these features.

    `options` are the engine's.
    """
    weights = [hashlib.sha256(model.onnx).hexdigest() for model in _models(features)]
    machine = (gpu_name(), os.cpu_count(), version("warptape"))
    key = repr((features, weights, symbols, dialect, options, machine))
    path = cache_folder() / "devices" / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"
    if not path.exists():
        waits_s = {"cpu": _wait_s(features, symbols, dialect, "cpu", options)}
        try:
            waits_s["gpu"] = _wait_s(features, symbols, dialect, "gpu", options)
        except WarptapeError:  # no room there just now, which is not worth keeping
            return waits_s | {"gpu": math.inf}
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft:
            draft.write_text(json.dumps(waits_s))
    return dict(json.loads(path.read_text()))


def _wait_s(
    features: FeatureSet, symbols: int, dialect: str, device: Device, options: dict[str, Any]
) -> float:
    from warptape.connectors.simulated_market.market import SimulatedMarket

    market = SimulatedMarket(min(symbols, SAMPLE_SYMBOLS), market=dialect)
    options = {"batch_max": BATCH_SIZES[-1]} | options
    engine = Engine(features, market.instruments(), Rejects(), device=device, **options)
    with closing(engine):
        _batch_s(engine, market.events(100_000), BATCH_SIZES[2], WARM_UP_S)
        batches_s = [_batch_s(engine, market.events(16 * size), size, SIZE_S) for size in BATCH_SIZES]
    on_bars = [model for each in features.outputs for model in each.models if (model.on or each.on) == "bar"]
    devices = options.get("model_devices", {})
    scoring_s = sum(
        _scoring_s(model, symbols, device_for(model, devices.get(model.name), device)) for model in on_bars
    )
    return steady_wait_s(batches_s) + scoring_s


def steady_wait_s(batches_s: list[float]) -> float:
    """A batch is what arrived during the last one, so batches grow until they take no longer than that.

    A device that never keeps up is given the time that it needs for one second's events.
    """
    for size, batch_s in zip(BATCH_SIZES, batches_s, strict=True):
        if batch_s * MARKET_EVENTS_PER_S <= size:
            return batch_s
    return batches_s[-1] / BATCH_SIZES[-1] * MARKET_EVENTS_PER_S


def _batch_s(engine: Engine, events: Records, size: int, budget_s: float) -> float:
    times_s = [time.perf_counter()]
    for start in range(0, len(events), size):
        for _ in engine.process(events[start : start + size]):
            pass
        times_s.append(time.perf_counter())
        if times_s[-1] - times_s[0] > budget_s:
            break
    return float(np.median(np.diff(times_s)))


def _scoring_s(model: ModelSpec, symbols: int, device: Device) -> float:
    """Every symbol's bar closes at once, and the events behind it wait for all their scores."""
    scored = len(model.symbols) if model.symbols else symbols
    sample = np.arange(min(scored, SAMPLE_SYMBOLS), dtype=np.int32)
    inputs = np.random.default_rng(0).normal(size=(len(sample), len(model.inputs)))
    with closing(serving_of(model).kind.open_scorer(model, device)) as scorer:
        for _ in range(model.window + 1):
            start_s = time.perf_counter()
            scorer.score(sample, inputs)
        return (time.perf_counter() - start_s) * scored / len(sample)


def _models(features: FeatureSet) -> list[ModelSpec]:
    return [model for output in features.outputs for model in output.models]


def _spoken(wait_s: float) -> str:
    if math.isinf(wait_s):
        return "more memory than is free"
    return f"{wait_s * 1e6:,.0f} us" if wait_s < 0.01 else f"{wait_s * 1e3:,.0f} ms"

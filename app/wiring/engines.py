"""From settings to an engine."""

import logging
from functools import partial

from warptape.kernels.errors import NoRoom, WarptapeError
from warptape.kernels.features.spec import FeatureSet
from warptape.settings import Settings
from warptape.stream.device import nvtx_range
from warptape.stream.engine import Engine, Watch
from warptape.stream.instruments import Instruments
from warptape.stream.rejects import Rejects
from warptape.wiring.devices import MARKET_SYMBOLS, choose_device, model_devices, symbol_count

log = logging.getLogger(__name__)


def open_engine(
    settings: Settings,
    features: FeatureSet | None = None,
    instruments: Instruments | None = None,
    rejects: Rejects | None = None,
    watch: Watch = nvtx_range,
) -> Engine:
    """Choose a device, say which and why, and compile the features: by default, those of the settings."""
    if features is None and settings.fallback:
        log.info("no features were named, so those of %s.toml are used", settings.fallback)
    features = features or settings.feature_set()
    device, reason = choose_device(settings, features)
    log.info("using the %s: %s", device.upper(), reason)
    devices = model_devices(settings, features)
    for name in (name for name in devices if devices[name] != device):
        log.info("the model %r asks for the %s", name, devices[name].upper())
    engine_on = partial(
        Engine,
        features,
        Instruments(settings.limits.instruments) if instruments is None else instruments,
        rejects or Rejects(),
        model_devices=devices,
        batch_max=settings.max_batch,
        memory=settings.memory,
        gpu_memory_share=settings.limits.gpu_memory_share,
        watch=watch,
    )
    if device == "cpu" or settings.device == "gpu":
        return engine_on(device=device)
    try:  # the measurement had fewer symbols and smaller batches
        engine = engine_on(device="gpu")
        if symbol_count(settings) != MARKET_SYMBOLS:
            check_room_for_feed(engine, settings)
        return engine
    except NoRoom as error:
        log.warning("using the CPU after all, as on the GPU %s", error)
    return engine_on(device="cpu")


def check_room_for_feed(engine: Engine, settings: Settings) -> None:
    """State grows as symbols first trade, which is a bad time to find that it does not fit."""
    count = symbol_count(settings)
    try:
        engine.check_room_for(count)
    except WarptapeError as error:
        if count != MARKET_SYMBOLS:
            engine.close()
            raise
        log.warning("if the feed is a whole market, the run will stop, as %s", error)

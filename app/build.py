"""From settings to the parts of a run: its engine, source and sinks."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from warptape.connectors.files.replay import FileReplay, open_files
from warptape.connectors.files.zones import Zones
from warptape.connectors.shared_memory.address import Address, is_shared_memory
from warptape.connectors.sinks import open_file_sink
from warptape.devices import MARKET_SYMBOLS, awaits_a_trial, choose_device, model_devices, symbol_count
from warptape.kernels.errors import NoRoom, WarptapeError
from warptape.kernels.features.extra_columns import columns_read, refuse_columns
from warptape.kernels.features.schema import RowSchema
from warptape.kernels.features.spec import FeatureSet
from warptape.settings import Settings
from warptape.settings.outputs import NO_FILE, STDOUT
from warptape.settings.root import FILE_KEYS
from warptape.stream.device import Device
from warptape.stream.engine import Engine
from warptape.stream.feeds.engines import MultiFeedEngine
from warptape.stream.instruments import Instruments
from warptape.stream.protocols import Sink
from warptape.stream.rejects import Rejects
from warptape.stream.trial import on_quicker_device

log = logging.getLogger(__name__)


def open_engine(
    settings: Settings,
    features: FeatureSet | None = None,
    instruments: Instruments | None = None,
    rejects: Rejects | None = None,
    **options: Any,
) -> MultiFeedEngine:
    """Choose a device, say which and why, and compile the features: by default, those of the settings.

    `options` are the engine's, in place of those that the settings give.
    """
    features = features or _features_of(settings)
    devices = model_devices(settings, features)
    device, reason = choose_device(settings, features, devices)
    log.info("using the %s: %s", device.upper(), reason)
    for name in (name for name in devices if devices[name] != device):
        log.info("the model %r asks for the %s", name, devices[name].upper())
    instruments = Instruments(settings.limits.instruments) if instruments is None else instruments
    options = _engine_options(settings, devices) | options
    engine_on = partial(MultiFeedEngine, features, instruments, rejects or Rejects(), **options)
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


class RecordingEngine:
    """An engine for files and tables. Under `--device auto`, the first of them settle its device."""

    def __init__(self, settings: Settings, features: FeatureSet | None = None) -> None:
        features = features or _features_of(settings)
        devices = model_devices(settings, features)
        self._settings, self._awaits_trial = settings, awaits_a_trial(settings, devices)
        options: dict[str, Any] = {"threads": settings.recording_threads}
        options |= {} if "max_batch" in settings.model_fields_set else {"batch_max": None}
        instruments = Instruments(settings.limits.instruments)
        self._open_on = lambda device, rejects: MultiFeedEngine(
            features, instruments, rejects, device=device, **_engine_options(settings, devices) | options
        )
        if self._awaits_trial:
            self.engine = self._open_on("cpu", Rejects())
        else:
            self.engine = open_engine(settings, features, **options)
        self._zones = Zones().depend_on(self.engine.program)

    def open_inputs(self, paths: Any) -> FileReplay:
        """This may replace `engine`, the first time."""
        source = open_inputs(paths, self._settings, self.engine, self._zones)
        if self._awaits_trial:
            self._awaits_trial = False
            with ExitStack() as on_failure:
                on_failure.callback(source.close)
                self.engine = on_quicker_device(self.engine, self._open_on, source)
                on_failure.pop_all()
        self.engine.period = self._settings.period()
        return source

    def close(self) -> None:
        self.engine.close()


def _features_of(settings: Settings) -> FeatureSet:
    if settings.fallback:
        log.info("no features were named, so those of %s.toml are used", settings.fallback)
    return settings.feature_set()


def _engine_options(settings: Settings, devices: dict[str, Device]) -> dict[str, Any]:
    return {
        "model_devices": devices,
        "batch_max": settings.max_batch,
        "threads": settings.threads or 1,
        "memory": settings.memory,
        "gpu_memory_share": settings.limits.gpu_memory_share,
    }


def check_for_feeds(engine: MultiFeedEngine, settings: Settings) -> None:
    """Refuse now what a feed cannot give, or would stop the run at the second feed's first event."""
    markets = [feed.label for feed in settings.connections().values()]
    try:
        refuse_columns(engine.program)
        if len(markets) > 1:
            engine.check_for_several_feeds(splits_a_market=len(set(markets)) < len(markets))
    except WarptapeError:
        engine.close()
        raise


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


def open_inputs(paths: Any, settings: Settings, engine: Engine, zones: Zones | None = None) -> FileReplay:
    """Files, folders or tables, merged in time order. Batches of one stream share their `zones`."""
    zones = zones or Zones().depend_on(engine.program)
    options = file_options(settings) | {"zones": zones, "extra_columns": columns_read(engine.program)}
    return open_files(paths, engine.instruments, engine.rejects, settings.period().read_until_ts, **options)


def file_options(settings: Settings) -> dict[str, Any]:
    """How files are read."""
    bar_ns = min((output.bar_ns for output in settings.all_outputs().values()), default=settings.bar_ns)
    return {key: getattr(settings, key) for key in FILE_KEYS} | {
        "bar_ns": bar_ns,
        "threads": settings.recording_threads,
    }


def open_sinks(
    settings: Settings,
    schemas: Sequence[RowSchema],
    epoch: str,
    open_file: Callable[[str, RowSchema], Sink] = open_file_sink,
    is_live: bool = False,
) -> dict[str, list[Sink]]:
    """Each output's file or ring, and its Kafka topic, by output name, for a `Pipeline` to start.

    A run that `is_live` waits for a Kafka that is down, where a replay fails.
    """
    outputs = settings.all_outputs()
    sinks: dict[str, list[Sink]] = {schema.name: [] for schema in schemas}
    for schema in schemas:
        output = outputs[schema.name]
        if is_shared_memory(output.out):
            from warptape.connectors.shared_memory.sink import SharedMemorySink

            sinks[schema.name].append(SharedMemorySink(Address.parse(output.out), schema, epoch))
        elif output.out != NO_FILE:
            sinks[schema.name].append(open_file(output.out, schema))
        if settings.kafka.address:
            from warptape.connectors.kafka.sink import KafkaSink

            sink = KafkaSink(
                settings.kafka.connection(), output.topic, output.format, schema, epoch, is_patient=is_live
            )
            sinks[schema.name].append(sink)
    return sinks


def check_destinations(settings: Settings, inputs: Sequence[Path] = ()) -> None:
    """Before any work is done, refuse what would overwrite an input, mix outputs or fail at the end."""
    targets = [
        (f"the output {name!r}", output.out)
        for name, output in settings.all_outputs().items()
        if output.out != NO_FILE
    ]
    if settings.kafka.address:
        settings.kafka.connection()
    if settings.report:
        targets.append(("the report", str(settings.report)))
        if settings.report.is_dir() or not settings.report.parent.is_dir():
            raise WarptapeError(
                f"cannot write the report {settings.report}: name a file in an existing folder"
            )
    users = {_identity(path): "an input" for given in inputs for path in (given, *given.rglob("*"))}
    for user, target in targets:
        path = Address.parse(target).path if is_shared_memory(target) else Path(target)
        identity = STDOUT if target == STDOUT else _identity(path)
        if users.setdefault(identity, user) != user:
            name = "stdout" if target == STDOUT else target
            raise WarptapeError(f"{name} is both {users[identity]} and {user}: give each its own file")


def _identity(path: Path) -> object:
    """Equal for two names of one file, links included."""
    return (path.stat().st_dev, path.stat().st_ino) if path.exists() else path.resolve()

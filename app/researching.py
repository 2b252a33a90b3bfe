"""From settings to research, for the commands and the Python API alike."""

import json
import logging
import os
import tomllib
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from itertools import starmap
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from warptape.connectors.journal.reader import is_state_folder
from warptape.devices import awaits_a_trial, choose_device, model_devices
from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.spec import length_text
from warptape.research.cluster import open_cluster
from warptape.research.datasets import Dataset
from warptape.research.grid import Grid, Measure, Value, ranked
from warptape.research.recorded_data import RecordedData
from warptape.research.signals import live_formulas
from warptape.research.sweep.sweeping import Sweep
from warptape.settings import Settings
from warptape.settings.ignored import warn_of_ignored
from warptape.settings.outputs import MAIN_OUTPUT
from warptape.settings.root import FILE_KEYS
from warptape.stream.device import Device, gpu_obstacle, require_gpu

log = logging.getLogger(__name__)

_RESULTS_VERSION = 1


def open_recorded_data(inputs: Sequence[Any], settings: Settings) -> RecordedData:
    """Research works on the top-level features, or on the first output if there are none."""
    for given in inputs:
        if isinstance(given, str | os.PathLike) and is_state_folder(Path(given)):
            raise WarptapeError(f"{given} is a state folder: research reads files and tables")
    if settings.strategy.model_fields_set and settings.outputs:
        raise WarptapeError("[strategy] works on the features at the top of its file: leave out [outputs]")
    outputs = {} if settings.strategy.model_fields_set else settings.all_outputs()
    name, output = next(iter(outputs.items()), (MAIN_OUTPUT, settings))
    spec = output.spec(name)
    if settings.strategy.model_fields_set and "on" not in settings.model_fields_set:
        spec = replace(spec, on="bar")  # or a model swept on bars would step at every tick once live
    reading = {key: getattr(settings, key) for key in FILE_KEYS}
    features = settings.feature_set_of(spec)
    limit, threads = settings.limits.instruments, settings.recording_threads
    return RecordedData(inputs, features, reading, limit, settings.period(), threads=threads)


def run_sweep(inputs: Sequence[Any], settings: Settings, ray: str | None) -> pa.Table:
    if not settings.strategy.model_fields_set:
        raise WarptapeError("there is no strategy: give a configuration that has a [strategy] table")
    warn_of_ignored(settings, "sweep")
    data = open_recorded_data(inputs, settings)
    with open_cluster(ray, settings.device) as cluster:
        device = cluster.device if cluster else _sweep_device(settings)
        sweep = Sweep(data, settings.strategy, device)
        bars = sum(len(job.times) for job in sweep.jobs.values())
        log.info(
            "sweeping %s sets over %s bars on the %s", f"{sweep.grid.size:,}", f"{bars:,}", device.upper()
        )
        facts: dict[str, object] = {
            "version": _RESULTS_VERSION,
            "bar_ns": settings.bar_ns,
            "bar_origin": settings.bar_origin,
        }
        facts |= {"bar_rule": settings.bar_rule, "empty_bars": settings.empty_bars}
        results = sweep.run(cluster).replace_schema_metadata({"warptape": json.dumps(facts)})
    if not results["trades"].to_numpy().any():
        log.warning("no set ever traded")
    return results


def open_dataset(inputs: Sequence[Any], settings: Settings, device: Device | None = None) -> Dataset:
    if settings.strategy.model_fields_set:
        raise WarptapeError("[strategy] is for sweeps: `warptape promote` turns it into features")
    data = open_recorded_data(inputs, settings)
    on_cluster = settings.model_copy(update={"device": device}) if device else settings
    devices = model_devices(on_cluster, data.features)
    data = replace(data, threads=settings.threads or 1) if device else data  # a cluster's task has one core
    device = (
        None if awaits_a_trial(on_cluster, devices) else choose_device(on_cluster, data.features, devices)[0]
    )
    return Dataset(replace(data, model_devices=devices), settings.labels, device, settings.label_end)


def run_batch(paths: Sequence[Path], settings: Settings, folder: Path, shards: int, ray: str | None) -> int:
    """Replay each path by itself, to a file for each shard. Returns the number of rows."""
    if folder.is_dir() and any(folder.iterdir()):
        raise WarptapeError(
            f"{folder} is not empty, so old parts would be read with the new: give a new folder"
        )
    for path in paths:
        if not path.exists():
            raise WarptapeError(f"{path}: no such file or folder")
        if folder.resolve().is_relative_to(path.resolve()):
            raise WarptapeError(f"{folder} is inside the input {path}: give another folder")
    warn_of_ignored(settings, "batch")
    with open_cluster(ray, settings.device) as cluster:
        device = cluster.device if cluster else None
        datasets = [open_dataset([path.resolve()], settings, device) for path in paths]
        folder = folder.resolve()
        tasks = [
            (replace(dataset, shard=shard, shards=shards), folder / f"part-{number:05}-{shard:04}.parquet")
            for number, dataset in enumerate(datasets)
            for shard in range(shards)
        ]
        folder.mkdir(parents=True, exist_ok=True)
        return sum(cluster.map(Dataset.write, tasks) if cluster else starmap(Dataset.write, tasks))


def read_results(results: Any) -> pa.Table | None:
    """A sweep's results, from their file or as any table."""
    if not isinstance(results, str | os.PathLike):
        return None if results is None else pa.table(results)
    try:
        return pq.ParquetFile(results).read()
    except (OSError, pa.ArrowException) as error:
        raise WarptapeError(f"cannot read the results {results}: {error}") from None


def choose_sets(
    settings: Settings, results: pa.Table | None, fixed: Mapping[str, Any], by: Measure, count: int
) -> list[dict[str, Value]]:
    """The best sets in the results, with any `fixed` values in place of theirs."""
    facts = json.loads(((results and results.schema.metadata) or {}).get(b"warptape", "{}"))
    if facts.get("version", _RESULTS_VERSION) != _RESULTS_VERSION:
        raise WarptapeError("the results are from a newer version of warptape")
    if "bar_ns" in facts and (bar := facts.get("bar_rule") or facts["bar_ns"]) != settings.bar:
        text = repr(bar) if isinstance(bar, str) else length_text(bar)
        raise WarptapeError(f"the results are of other bars: give --bar {text}")
    if facts and facts.get("empty_bars", False) != settings.empty_bars:
        raise WarptapeError(
            f"the results are of other bars: set empty_bars to {str(not settings.empty_bars).lower()}"
        )
    if facts.get("bar_origin", settings.bar_origin) != settings.bar_origin:
        raise WarptapeError(f"the results are of other bars: set bar_origin to {facts['bar_origin']!r}")
    grid = Grid(settings.strategy.grid)
    best: list[dict[str, Any]] = [{}]
    if results is not None:
        top = ranked(results, [*grid.values], by)[:count]
        if not top[by][0].is_valid:
            raise WarptapeError(f"no set in the results has a {by}, so none is the best: did any trade?")
        best = top.select([*grid.values]).to_pylist()
    chosen = [grid.check_set({**each, **fixed}) for each in best]
    return list({tuple(each.values()): each for each in chosen}.values())


def live_configuration(
    config: str | os.PathLike[str] | Mapping[str, Any], settings: Settings, chosen: Mapping[str, Value]
) -> str:
    """The strategy's configuration, with its rules as features, and without what is for research."""
    import tomli_w

    data = open_recorded_data([], settings)
    features, functions = live_formulas(data, settings.strategy, chosen)
    if not isinstance(config, Mapping):
        config = tomllib.loads(Path(config).expanduser().read_text(encoding="utf-8-sig"))
    for_research = ("strategy", "labels", "label_end", "start", "end", "conflate", "when", "model")
    tree = {key: deepcopy(value) for key, value in config.items() if key not in for_research}
    tree |= {
        "on": settings.strategy.decides_on(data.output),
        "bar": data.output.bar_text,
        "features": features,
    }
    if functions:
        tree["functions"] = functions
    for name, model in settings.models.items():  # the new file has another trigger, and maybe folder
        pinned = {"file": str(model.file.resolve()), "on": model.on or data.output.on}
        tree.setdefault("models", {})[name] = model.model_dump(mode="json", exclude_unset=True) | pinned
    try:
        return tomli_w.dumps(tree)
    except TypeError as error:
        raise WarptapeError(f"config: {error}: give such values as text") from None


def _sweep_device(settings: Settings) -> Device:
    if settings.device == "gpu":
        require_gpu()
    if obstacle := gpu_obstacle() if settings.device != "cpu" else "as asked":
        log.info("using the CPU: %s", obstacle)
    return "cpu" if obstacle else "gpu"

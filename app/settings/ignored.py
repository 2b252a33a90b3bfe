"""The settings that each command has no use for. One that is given all the same is named in a warning."""

import logging
from functools import reduce

from warptape.settings.root import FILE_KEYS, Settings

log = logging.getLogger(__name__)

_OF_RUNS = ("out", "kafka", "topic", "format", "report", "http", "max_batch", "memory")
_OF_ROWS = ("on", "when", "conflate", "dtype", "labels", "label_end")
_IGNORED = {
    "run": (*FILE_KEYS, "start", "end"),
    "replay of a state folder": FILE_KEYS,
    "dataset": _OF_RUNS,
    "batch": _OF_RUNS,
    "sweep": (*_OF_RUNS, *_OF_ROWS, "strategy.backtest"),
    "backtest": (*_OF_RUNS, *_OF_ROWS, "device", "strategy.dtype"),
}


def warn_of_ignored(settings: Settings, command: str) -> None:
    ignored = [key for key in _IGNORED[command] if _is_given(settings, key)]
    is_heeded = settings.on == "bar" or settings.strategy.fills == "quotes"
    if "on" in ignored and (is_heeded or any(not model.on for model in settings.models.values())):
        ignored.remove("on")  # a strategy's models may step by `on` while it decides at bars
    if command.startswith("replay") and "timezone" in ignored and (settings.start or settings.end):
        ignored.remove("timezone")
    if command in ("dataset", "batch"):
        ignored += [f"outputs.{name}" for name in [*settings.all_outputs()][1:]]
    if ignored:
        log.warning("%s ignores %s", command, ", ".join(f"`{key}`" for key in ignored))


def _is_given(settings: Settings, key: str) -> bool:
    *sections, name = key.split(".")
    return name in reduce(getattr, sections, settings).model_fields_set

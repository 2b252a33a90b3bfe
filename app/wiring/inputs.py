"""From settings to a source of recorded events."""

from typing import Any

from warptape.connectors.files import FileReplay, open_files
from warptape.connectors.files.zones import Zones
from warptape.settings import Settings
from warptape.stream.engine import Engine


def open_inputs(paths: Any, settings: Settings, engine: Engine, zones: Zones | None = None) -> FileReplay:
    """Files, folders or tables, merged in time order. Batches of one stream share their `zones`."""
    return open_files(
        paths,
        engine.instruments,
        engine.rejects,
        symbol=settings.symbol,
        timezone=settings.timezone,
        columns=settings.columns,
        bar_ns=min(output.bar for output in settings.all_outputs().values()),
        zones=zones or Zones().depend_on(engine.program),
    )

"""A replay from start to summary: a recording, through the pipeline, to the outputs."""

import asyncio
import logging
import secrets
import signal
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import uvloop

from warptape.build import RecordingEngine, check_destinations, open_sinks
from warptape.connectors.files.replay import FileReplay
from warptape.kernels.errors import WarptapeError
from warptape.monitor import Monitor, Snapshot, conclude, serving
from warptape.monitor.progress import showing_progress
from warptape.replaying.journal import open_epoch_replays, state_folder_in
from warptape.service.files import ReplayFiles
from warptape.settings import Settings
from warptape.settings.outputs import NO_FILE
from warptape.settings.root import HTTP_OFF
from warptape.stopping import leave_if_compiling
from warptape.stream.engine import Engine
from warptape.stream.pace import Pace
from warptape.stream.pipeline import Pipeline, ring_bytes_for, running, tune_interpreter

log = logging.getLogger(__name__)

_CLOSE_TIMEOUT_S = 3600
_INTERRUPTED_CLOSE_TIMEOUT_S = 10


class Recording(Protocol):
    """What is replayed, with the engine that it is played into."""

    engine: Engine
    epoch_name: str
    settings: Settings

    def progress(self) -> float:
        """From 0 to 1."""

    async def consume(self, pipeline: Pipeline, pace: Pace | None) -> None: ...


@dataclass
class _Files:
    engine: Engine
    epoch_name: str
    settings: Settings
    source: FileReplay

    def progress(self) -> float:
        return self.source.progress

    async def consume(self, pipeline: Pipeline, pace: Pace | None) -> None:
        try:
            await pipeline.consume(self.source, pace=pace, in_thread=True)
        finally:
            self.source.close()  # ends a read that an interruption has left running


def replay_paths(paths: Sequence[Path], settings: Settings, speed: float | None) -> int:
    """Replay at a multiple of the recorded pace, or at full speed, and return the exit status."""
    for path in paths:
        if not path.exists():
            raise WarptapeError(f"{path}: no such file or folder")
    check_destinations(settings, paths)
    if settings.http is None and speed is None:
        settings = settings.model_copy(update={"http": HTTP_OFF})  # it would end before anyone could look
    monitor = Monitor(settings)
    with closing(_open_recordings(paths, settings)) as recordings:
        stopped_by = uvloop.run(_play_all(recordings, monitor, Pace(speed) if speed else None))
    snapshot = conclude(monitor)
    if stopped_by:
        log.warning("stopped by %s before the end of the input", stopped_by.name)
        return 128 + stopped_by
    if snapshot.pipeline.rows_unacknowledged:
        raise WarptapeError(f"{snapshot.pipeline.rows_unacknowledged:,} rows could not be written")
    _give_hints(snapshot, settings)
    return 0


def _open_recordings(paths: Sequence[Path], settings: Settings) -> Generator[Recording, None, None]:
    """Files are one recording. A state folder is one for each feature set that it has had."""
    if folder := state_folder_in(paths):
        yield from open_epoch_replays(folder, settings)
    else:
        with closing(RecordingEngine(settings)) as opened, closing(opened.open_inputs(paths)) as files:
            yield _Files(opened.engine, secrets.token_hex(8), settings, files)


async def _play_all(
    recordings: Iterable[Recording], monitor: Monitor, pace: Pace | None
) -> signal.Signals | None:
    files = ReplayFiles(monitor.settings.recording_threads)
    with files.earlier:
        for recording in recordings:
            if stopped_by := await _play(recording, files, monitor, pace):
                return stopped_by
        files.earlier.discard()
    return None


async def _play(
    recording: Recording, files: ReplayFiles, monitor: Monitor, pace: Pace | None
) -> signal.Signals | None:
    engine = recording.engine
    engine.period = monitor.settings.period()
    sinks = open_sinks(recording.settings, engine.schemas, recording.epoch_name, files.open_sink)
    if monitor.settings.http != HTTP_OFF:
        sinks = monitor.tap(engine.schemas, sinks)
    pipeline = Pipeline(engine, sinks, event_ring_bytes=ring_bytes_for(engine.records_at_once))
    if monitor.pipeline:
        pipeline.count_on_from(monitor.pipeline)
    async with serving(monitor), running(pipeline, _INTERRUPTED_CLOSE_TIMEOUT_S):
        tune_interpreter()
        monitor.watch(pipeline)
        try:
            with showing_progress(monitor, lambda: recording.progress() * (pace.share_due if pace else 1)):
                stopped_by = await _until_signal(
                    asyncio.create_task(_consume_all(recording, pipeline, pace)), pipeline
                )
        finally:
            monitor.phase = "stopping"
        if not stopped_by:
            await pipeline.close(_CLOSE_TIMEOUT_S)
    return stopped_by


async def _consume_all(recording: Recording, pipeline: Pipeline, pace: Pace | None) -> None:
    await recording.consume(pipeline, pace)
    await pipeline.acknowledged()


async def _until_signal(work: asyncio.Task[None], pipeline: Pipeline) -> signal.Signals | None:
    caught: list[signal.Signals] = []

    def stop(number: signal.Signals) -> None:
        caught.append(number)
        work.cancel()
        leave_if_compiling(128 + number, lambda: not pipeline.status().events)

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop, number)
    await asyncio.wait([work])
    return caught[0] if work.cancelled() and caught else work.result()


def _give_hints(snapshot: Snapshot, settings: Settings) -> None:
    outputs = settings.all_outputs()
    is_kept = settings.kafka.address or any(output.out != NO_FILE for output in outputs.values())
    if not is_kept and "out" not in settings.model_fields_set:
        log.info("the rows were not kept: add --out FILE, or --out - to print them")

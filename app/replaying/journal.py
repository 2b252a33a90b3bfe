"""A state folder, played again."""

import logging
import sys
from collections.abc import Generator, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

from warptape.build import open_engine
from warptape.connectors.journal.reader import JOURNAL_FOLDER, JournalReader, is_state_folder
from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.extra_columns import refuse_columns
from warptape.kernels.features.spec import FeatureSet
from warptape.replaying.epochs import EpochReplay, agree, end_of, epoch_after, first_checkpoint
from warptape.service.checkpoints import Checkpoint, Checkpoints
from warptape.service.epochs import Epoch
from warptape.service.journal_runner import JournalRunner, time_at
from warptape.service.prepared import Prepared
from warptape.service.rebuild import Rebuild, plan_rebuild
from warptape.settings import Settings, load_settings
from warptape.settings.ignored import warn_of_ignored
from warptape.settings.outputs import MAIN_OUTPUT, OutputSection
from warptape.stream.engine import Engine
from warptape.stream.instruments import Instruments
from warptape.stream.rejects import Rejects

log = logging.getLogger(__name__)


def state_folder_in(paths: Sequence[Path]) -> Path | None:
    """The state folder that the paths name, if they name one or its journal."""
    folders = (path.parent if path.name == JOURNAL_FOLDER and path.is_dir() else path for path in paths)
    folder = next(filter(is_state_folder, folders), None)
    if folder and len(paths) > 1:
        raise WarptapeError(f"{folder} is a state folder, which is replayed alone: name no other path")
    return folder


def open_epoch_replays(folder: Path, settings: Settings) -> Generator[EpochReplay, None, None]:
    """Consume each replay before asking for the next, which closes it.

    Settings that name features give one replay, over the whole journal. Otherwise there is one for each
    feature set that the live runs had, with the rows that they gave.
    """
    warn_of_ignored(settings, "replay of a state folder")
    with closing(JournalReader(folder)) as reader:
        start = reader.start
    checkpoints = Checkpoints(folder)
    checkpoint = first_checkpoint(checkpoints, start) if start else None
    if _names_features(settings):
        with closing(_other_features(folder, settings, start, checkpoint)) as epoch_replay:
            yield epoch_replay
        return
    if not (epoch := checkpoint.epoch if checkpoint else epoch_after(folder, start, -1)):
        raise WarptapeError(f"{folder} no longer says what its features were: name some with -c or -f")
    rejects = Rejects()
    while epoch:
        position = max(epoch.rows_from, checkpoint.position if checkpoint else start)
        if position < end_of(epoch, folder):
            with closing(_as_recorded(folder, settings, start, epoch, rejects)) as epoch_replay:
                yield epoch_replay
            epoch, position = epoch_replay.runner.epoch, epoch_replay.runner.position
        epoch = epoch_after(folder, position, epoch.begun_at)


def _names_features(settings: Settings) -> bool:
    """Whether the user asked for features, if only by a flag such as --on."""
    return not settings.fallback or settings.feature_set() != load_settings(settings.fallback).feature_set()


def _as_recorded(folder: Path, settings: Settings, start: int, epoch: Epoch, rejects: Rejects) -> EpochReplay:
    engine: Engine = open_engine(
        settings,
        epoch.features,
        Instruments(epoch.instruments_max),
        rejects,
        threads=settings.recording_threads,
    )
    runner = JournalRunner(engine, epoch, max(epoch.rows_from, start))
    checkpoints = Checkpoints(folder)
    rebuild = None
    if epoch.begun_at or start:
        if (switched := Prepared(folder).switched()) and switched.epoch.begun_at == epoch.begun_at:
            first = switched.first_checkpoint(folder, partial(open_engine, settings))
        else:
            first = first_checkpoint(checkpoints, start, epoch.begun_at)
        # An earlier release's epoch, or an ingest process's, has another fingerprint.
        is_own = epoch.fingerprint == engine.fingerprint
        earlier = [at for at in checkpoints.places() if at.generation < epoch.begun_at]
        has_lost_origin = epoch.state_from < start or (start and not earlier)
        if first and ((is_own and first.position == epoch.rows_from) or has_lost_origin):
            rebuild = _start_at(folder, runner, first)
        else:
            log.info("rebuilding the state of %s from the journal", time_at(folder, runner.position))
            newest = checkpoints.first_readable(
                at for at in earlier[::-1] if start <= at.position <= runner.position
            )
            runner.admit(newest.names if newest else ())
            rebuild = plan_rebuild(
                folder, engine, newest, start, max(epoch.state_from, start) if is_own else start
            )
    return EpochReplay(folder, runner, with_outputs(settings, epoch.features), rebuild, is_recorded=True)


def _other_features(
    folder: Path, settings: Settings, start: int, checkpoint: Checkpoint | None
) -> EpochReplay:
    engine: Engine = open_engine(settings, threads=settings.recording_threads)
    refuse_columns(engine.program)
    epoch = Epoch(
        features=settings.feature_set(),
        fingerprint=engine.fingerprint,
        instruments_max=engine.instruments.limit,
        begun_at=sys.maxsize,
        state_from=start,
        rows_from=start,
    )
    runner = JournalRunner(engine, epoch, start)
    if checkpoint and agree(runner, checkpoint.epoch):
        return EpochReplay(folder, runner, settings, _start_at(folder, runner, checkpoint), is_recorded=False)
    rebuild = (
        _take_over(folder, runner, checkpoint) if checkpoint else Rebuild(folder, start) if start else None
    )
    if start:
        log.warning(
            "older entries are gone: features that no checkpoint has are starting with empty state at %s",
            time_at(folder, runner.position),
        )
    return EpochReplay(folder, runner, settings, rebuild, is_recorded=False)


def _start_at(folder: Path, runner: JournalRunner[Engine], checkpoint: Checkpoint) -> Rebuild | None:
    """At a checkpoint of the runner's own features."""
    if checkpoint.position > checkpoint.epoch.rows_from:
        log.info("starting at the checkpoint of %s", time_at(folder, checkpoint.position))
    if checkpoint.epoch.fingerprint == runner.engine.fingerprint:
        runner.restore(checkpoint)
        return None
    runner.epoch = checkpoint.epoch
    for name, onnx in checkpoint.epoch.swapped.items():
        runner.engine.swap_model(name, onnx)
    return _take_over(folder, runner, checkpoint)


def _take_over(folder: Path, runner: JournalRunner[Engine], checkpoint: Checkpoint) -> Rebuild:
    runner.admit(checkpoint.names)
    runner.position = checkpoint.position
    return Rebuild(folder, checkpoint.position, [checkpoint.place])


def with_outputs(settings: Settings, features: FeatureSet) -> Settings:
    """Settings whose --out and --topic serve the recorded outputs."""
    outputs = {
        each.name: OutputSection(features=dict(each.features), on=each.on) for each in features.outputs
    }
    main = outputs.pop(MAIN_OUTPUT, OutputSection())
    return settings.model_copy(
        update={"features": main.features, "on": main.on, "models": {}, "outputs": outputs}
    )

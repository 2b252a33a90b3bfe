"""A state folder, played again."""

import asyncio
import logging
import secrets
import sys
from collections.abc import Generator, Sequence
from contextlib import closing
from pathlib import Path

from warptape.connectors.live.entries import Configuration
from warptape.connectors.live.reader import JOURNAL_FOLDER, JournalReader, is_state_folder
from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.spec import FeatureSet
from warptape.service.checkpoints import Checkpoint, Checkpoints
from warptape.service.epochs import Epoch, have_equal_weights
from warptape.service.playback import Playback, time_at
from warptape.settings import Settings, load_settings
from warptape.settings.ignored import warn_of_ignored
from warptape.settings.outputs import MAIN_OUTPUT, OutputSection
from warptape.stream.instruments import Instruments
from warptape.stream.pace import Pace
from warptape.stream.pipeline import Pipeline
from warptape.stream.rejects import Rejects
from warptape.wiring.engines import open_engine

log = logging.getLogger(__name__)


class Leg:
    """A stretch of a journal, with the engine that plays it and the settings that name its outputs."""

    def __init__(self, folder: Path, playback: Playback, settings: Settings, *, is_to_the_end: bool) -> None:
        self.engine, self.settings = playback.engine, settings
        self.epoch_name = secrets.token_hex(8)
        self.following: Epoch | None = None
        """Once this leg has been poured: the epoch with other features that ended it, if one did."""
        self._playback, self._is_to_the_end = playback, is_to_the_end
        self._reader = JournalReader(folder, playback.position)

    def progress(self) -> float:
        return self._reader.progress

    async def pour(self, pipeline: Pipeline, pace: Pace | None = None) -> None:
        """The end of a journal is not the end of the market, so open bars stay open."""
        playback, reader = self._playback, self._reader
        while entry := reader.read(playback.next_stop):
            if not isinstance(entry, Configuration):
                await playback.play(entry, reader.position, pipeline, pace=pace)
                await asyncio.sleep(0)
                continue
            recorded, playback.position = Epoch.parse(entry.payload), reader.position
            if self._is_to_the_end:
                playback.epoch = _shadow(playback, recorded)
            elif recorded.begun_at > playback.epoch.begun_at:
                self.following = recorded
                return

    def close(self) -> None:
        self._reader.close()
        self.engine.close()


def state_folder_in(paths: Sequence[Path]) -> Path | None:
    """The state folder that the paths name, if they name one or its journal."""
    folders = (path.parent if path.name == JOURNAL_FOLDER and path.is_dir() else path for path in paths)
    folder = next(filter(is_state_folder, folders), None)
    if folder and len(paths) > 1:
        raise WarptapeError(f"{folder} is a state folder, which is replayed alone: name no other path")
    return folder


def open_legs(folder: Path, settings: Settings) -> Generator[Leg, None, None]:
    """Pour each leg before asking for the next, which closes it.

    Settings that name features give one leg, over the whole journal. Otherwise there is one for each
    feature set that the live runs had, with the rows that they gave.
    """
    warn_of_ignored(settings, "replay of a state folder")
    with closing(JournalReader(folder)) as reader:
        start = reader.start
    checkpoint = _oldest_checkpoint(folder, start) if start else None
    if _names_features(settings):
        with closing(_other_features(folder, settings, start, checkpoint)) as leg:
            yield leg
        return
    epoch: Epoch | None = checkpoint.epoch if checkpoint else _first_epoch(folder)
    rejects = Rejects()
    while epoch:
        with closing(_as_recorded(folder, settings, start, epoch, checkpoint, rejects)) as leg:
            checkpoint = None
            yield leg
        epoch = leg.following


def _names_features(settings: Settings) -> bool:
    """Whether the user asked for features, if only by a flag such as --on."""
    return not settings.fallback or settings.feature_set() != load_settings(settings.fallback).feature_set()


def _as_recorded(
    folder: Path,
    settings: Settings,
    start: int,
    epoch: Epoch,
    checkpoint: Checkpoint | None,
    rejects: Rejects,
) -> Leg:
    engine = open_engine(settings, epoch.features, Instruments(epoch.instruments_max), rejects)
    playback = Playback(engine, epoch, max(epoch.state_from, start))
    if epoch.state_from < start or epoch.inherits:
        _start_late(folder, playback, checkpoint or _oldest_checkpoint(folder, start, epoch.begun_at))
    return Leg(folder, playback, with_outputs(settings, epoch.features), is_to_the_end=False)


def _other_features(folder: Path, settings: Settings, start: int, checkpoint: Checkpoint | None) -> Leg:
    engine = open_engine(settings)
    epoch = Epoch(
        features=settings.feature_set(),
        fingerprint=engine.fingerprint,
        instruments_max=engine.instruments.limit,
        begun_at=sys.maxsize,
        state_from=start,
        rows_from=start,
    )
    playback = Playback(engine, epoch, start)
    if start:
        _start_late(
            folder, playback, checkpoint if checkpoint and _agree(playback, checkpoint.epoch) else None
        )
    return Leg(folder, playback, settings, is_to_the_end=True)


def _start_late(folder: Path, playback: Playback, checkpoint: Checkpoint | None) -> None:
    if checkpoint and playback.engine.opens(checkpoint.epoch.fingerprint):
        playback.restore(checkpoint)
        log.info("starting at the checkpoint of %s", time_at(folder, playback.position))
    else:
        log.warning(
            "older entries are gone, and no checkpoint has these features: starting with empty state at %s",
            time_at(folder, playback.position),
        )


def _shadow(own: Playback, recorded: Epoch) -> Epoch:
    """The user's own features take a recorded epoch's model swaps only if they are that epoch's too."""
    return own.epoch.model_copy(
        update={"begun_at": recorded.begun_at if _agree(own, recorded) else sys.maxsize}
    )


def _agree(own: Playback, other: Epoch) -> bool:
    return own.engine.opens(other.fingerprint) and have_equal_weights(own.epoch.features, other.features)


def _oldest_checkpoint(folder: Path, start: int, begun_at: int | None = None) -> Checkpoint | None:
    checkpoints = Checkpoints(folder)
    return checkpoints.first_readable(
        place
        for place in checkpoints.places()
        if place.position >= start and begun_at in (None, place.begun_at)
    )


def _first_epoch(folder: Path) -> Epoch:
    with closing(JournalReader(folder)) as reader:
        while entry := reader.read():
            if isinstance(entry, Configuration):
                return Epoch.parse(entry.payload)
    raise WarptapeError(f"{folder} no longer says what its features were: name some with -c or -f")


def with_outputs(settings: Settings, features: FeatureSet) -> Settings:
    """Settings whose --out and --topic serve the recorded outputs."""
    outputs = {
        each.name: OutputSection(features=dict(each.features), on=each.on) for each in features.outputs
    }
    main = outputs.pop(MAIN_OUTPUT, OutputSection())
    return settings.model_copy(
        update={"features": main.features, "on": main.on, "models": {}, "outputs": outputs}
    )

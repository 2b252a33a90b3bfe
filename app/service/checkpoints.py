"""A state folder's checkpoints: what one holds, and which are kept."""

import logging
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from warptape.service.epochs import Epoch
from warptape.stream.checkpoint import Arrays, DamagedCheckpoint, read_checkpoint, write_checkpoint

log = logging.getLogger(__name__)

NEWEST_KEPT = 2
OLDER_KEPT = 6
"""Spread over the journal, so that retention can cut it at several places."""


class Place(NamedTuple):
    """Names a checkpoint. In order, the places are those of the checkpoints from oldest to newest."""

    begun_at: int
    position: int


@dataclass(frozen=True)
class Checkpoint:
    """All state after the journal has been played to `position`. The rows so far are acknowledged."""

    epoch: Epoch
    position: int
    names: Sequence[tuple[str, str | None]]
    """Of all instruments by slot: the entry decoder may hold events of some that the engine has not seen."""
    engine: Arrays
    entry_decoder: Arrays


class Checkpoints:
    """The files under `checkpoints/`. Only the process that holds the journal's lock changes them."""

    def __init__(self, state_folder: Path) -> None:
        self.folder = state_folder / "checkpoints"

    def places(self) -> list[Place]:
        paths = self.folder.glob("-".join(["[0-9]" * 20] * 2) + ".npz")
        return sorted(Place(*map(int, path.stem.split("-"))) for path in paths)

    def save(self, checkpoint: Checkpoint) -> None:
        self.folder.mkdir(exist_ok=True)
        parts = {"engine": checkpoint.engine, "player": checkpoint.entry_decoder}
        write_checkpoint(
            self._path(Place(checkpoint.epoch.begun_at, checkpoint.position)),
            {
                "epoch": checkpoint.epoch.model_dump_json(),
                "position": checkpoint.position,
                "names": checkpoint.names,
            },
            {f"{part}/{name}": array for part, arrays in parts.items() for name, array in arrays.items()},
        )

    def first_readable(self, places: Iterable[Place], *, delete_damaged: bool = False) -> Checkpoint | None:
        for place in places:
            try:
                return self._load(place)
            except DamagedCheckpoint as error:
                log.warning("%s, and is passed over", error)
                if delete_damaged:
                    self.delete([place])
        return None

    def saved_ts(self, checkpoint: Checkpoint) -> int:
        return self._path(Place(checkpoint.epoch.begun_at, checkpoint.position)).stat().st_mtime_ns

    def delete(self, places: Iterable[Place]) -> None:
        for place in places:
            self._path(place).unlink(missing_ok=True)

    def thin(self) -> None:
        """Keep the newest, each feature set's oldest, and a few others as evenly spread as may be."""
        places = self.places()
        while True:
            spare = [
                index
                for index in range(1, len(places) - NEWEST_KEPT)
                if places[index].begun_at == places[index - 1].begun_at
            ]
            if len(spare) <= OLDER_KEPT:
                return
            crowded = min(spare, key=lambda index: places[index + 1].position - places[index - 1].position)
            self.delete([places.pop(crowded)])

    def cut(self, position: int) -> int | None:
        """Delete checkpoints before the position, and return that of the oldest sound one that is left.

        The newest stay whatever the position, so that damage to one always leaves another.
        """
        places = self.places()
        first = min(sum(place.position < position for place in places), len(places) - NEWEST_KEPT)
        if first < 0:
            return None
        with suppress(DamagedCheckpoint):
            self._load(places[first])
            self.delete(places[:first])
            return places[first].position
        log.warning("the checkpoint %s is damaged, and is deleted", self._path(places[first]))
        self.delete([places[first]])
        return None

    def _load(self, place: Place) -> Checkpoint:
        description, arrays = read_checkpoint(self._path(place))
        engine, entry_decoder = (
            {name.removeprefix(part): array for name, array in arrays.items() if name.startswith(part)}
            for part in ("engine/", "player/")
        )
        return Checkpoint(
            Epoch.parse(description["epoch"]),
            description["position"],
            description["names"],
            engine,
            entry_decoder,
        )

    def _path(self, place: Place) -> Path:
        return self.folder / f"{place.begun_at:020d}-{place.position:020d}.npz"

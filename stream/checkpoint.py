"""Checkpoint files, and a folder of them. Each has arrays and a JSON description, and is replaced whole.

It is a NumPy `.npz`, so a zip, whose members each have a CRC-32. Nothing in it is pickled.
"""

import json
import logging
import os
import re
import shutil
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warptape.kernels.errors import WarptapeError

log = logging.getLogger(__name__)

VERSION = 2
_DESCRIPTION = "checkpoint.json"

Arrays = Mapping[str, NDArray[Any]]


class DamagedCheckpoint(WarptapeError):
    pass


class Place(NamedTuple):
    """Names a checkpoint. In order, places run from the oldest to the newest."""

    generation: int
    """Where its features began in the journal, or the consumer group's generation."""
    position: int
    """In the journal, or in a partition of the events topic."""


class CheckpointStore:
    def __init__(self, folder: Path, name_format: str) -> None:
        """The format makes a path in the folder from a place's two numbers, each of a fixed width."""
        self.folder = folder
        self._name_format = name_format

    def path(self, place: Place) -> Path:
        return self.folder / self._name_format.format(*place)

    def places(self) -> list[Place]:
        paths = self.folder.glob(self._name_format.format(0, 0).replace("0", "[0-9]"))
        return sorted(Place(*map(int, re.findall("[0-9]+", str(path))[-2:])) for path in paths)

    def write(self, place: Place, description: Mapping[str, Any], arrays: Arrays) -> None:
        self.path(place).parent.mkdir(exist_ok=True)
        write_checkpoint(self.path(place), description, arrays)

    def read_first(
        self, places: Iterable[Place], *, delete_damaged: bool = False
    ) -> tuple[dict[str, Any], Arrays] | None:
        """The first that is not damaged."""
        for place in places:
            try:
                return read_checkpoint(self.path(place))
            except DamagedCheckpoint as error:
                log.warning("%s, and is passed over", error)
                if delete_damaged:
                    self.delete([place])
        return None

    def delete(self, places: Iterable[Place]) -> None:
        for path in map(self.path, places):
            path.unlink(missing_ok=True)
            if path.parent != self.folder and not any(path.parent.glob("*.npz")):
                shutil.rmtree(path.parent, ignore_errors=True)


def join_parts(parts: Mapping[str, Arrays]) -> dict[str, NDArray[Any]]:
    """Several parts' arrays as one set, each named `part/name`."""
    return {f"{part}/{name}": array for part, arrays in parts.items() for name, array in arrays.items()}


def part_of(arrays: Arrays, part: str) -> Arrays:
    prefix = f"{part}/"
    return {name.removeprefix(prefix): arrays[name] for name in arrays if name.startswith(prefix)}


def write_checkpoint(path: Path, description: Mapping[str, Any], arrays: Arrays) -> None:
    """Return once the file is on the disk. The arrays are not copied, and the GIL is mostly free."""
    unfinished = path.with_name("unfinished")
    try:
        with zipfile.ZipFile(unfinished, "w") as archive:
            contents = {"version": VERSION, "arrays": list(arrays), "description": description}
            archive.writestr(_DESCRIPTION, json.dumps(contents))
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    _write_array(member, np.asarray(array, order="C"))
        put_on_disk(unfinished)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
    put_on_disk(path.parent)


def put_on_disk(path: Path) -> None:
    """Wait until a file's contents, or a folder's names, would survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def read_checkpoint(path: Path) -> tuple[dict[str, Any], Arrays]:
    """The description and the arrays, checked against their checksums."""
    try:
        with zipfile.ZipFile(path) as archive:
            contents = json.loads(archive.read(_DESCRIPTION))
            if contents["version"] > VERSION:
                raise WarptapeError(
                    f"{path} has format version {contents['version']}, and this warptape reads up to "
                    f"{VERSION}: upgrade it, or use a new state folder"
                )
            return contents["description"], {name: _read_array(archive, name) for name in contents["arrays"]}
    except (WarptapeError, PermissionError, MemoryError):
        raise
    except Exception as error:  # damage can make the zip and array readers raise almost anything
        raise DamagedCheckpoint(f"the checkpoint {path} is damaged ({error})") from None


def _write_array(member: Any, array: NDArray[Any]) -> None:
    np.lib.format.write_array_header_2_0(member, np.lib.format.header_data_from_array_1_0(array))
    member.write(array.reshape(-1).view(np.uint8))


def _read_array(archive: zipfile.ZipFile, name: str) -> NDArray[Any]:
    with archive.open(f"{name}.npy") as member:
        array = np.lib.format.read_array(member, allow_pickle=False)
        if member.read(1):  # the checksum is tested only at the member's end
            raise ValueError(f"{name} is longer than its header says")
        return array

"""The checkpoint file: arrays and a JSON description, which is replaced whole or not at all.

It is a NumPy `.npz`, so a zip, whose members each have a CRC-32. Nothing in it is pickled.
"""

import json
import os
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warptape.kernels.errors import WarptapeError

VERSION = 2
_DESCRIPTION = "checkpoint.json"

Arrays = Mapping[str, NDArray[Any]]


class DamagedCheckpoint(WarptapeError):
    pass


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

"""Files that are whole or absent."""

import atexit
import errno
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from warptape.kernels.errors import WarptapeError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_unfinished: set[Path] = set()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A hidden file to write, which takes the place of `path` if all goes well. It is made at once."""
    if path.exists() and not path.is_file():
        raise WarptapeError(f"cannot write {path}: it is a folder or a device")
    unfinished = path.with_name(f".{path.name}.{secrets.token_hex(4)}.part")
    try:
        unfinished.touch()
    except OSError as error:
        raise WarptapeError(f"cannot write {path}: {error.strerror}") from None
    _unfinished.add(unfinished)
    try:
        yield unfinished
        unfinished.replace(path)
    except OSError as error:
        if error.errno not in _NO_ROOM or error.filename:  # a failed write names no file
            raise
        raise WarptapeError(f"cannot write {path}: {os.strerror(error.errno).lower()}") from error
    finally:
        unfinished.unlink(missing_ok=True)
        _unfinished.discard(unfinished)


@atexit.register
def _remove_unfinished() -> None:
    """For a process that ends without leaving their blocks."""
    for path in list(_unfinished):
        path.unlink(missing_ok=True)

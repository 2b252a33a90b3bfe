"""`shm://NAME?size=SIZE`."""

import re
from pathlib import Path
from typing import NamedTuple

from pydantic import ByteSize, TypeAdapter

from warptape.kernels.errors import WarptapeError

SCHEME = "shm://"
FOLDER = Path("/dev/shm")
# Two fit in Docker's 64 MB, as they must while a reader still maps the last run's ring.
SIZE_BYTES = 24 << 20
_SIZE_BYTES_MAX = 1 << 40
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,199}")


class Address(NamedTuple):
    name: str
    size_bytes: int = SIZE_BYTES
    """Of the rows alone."""

    @classmethod
    def parse(cls, text: str) -> "Address":
        name, mark, query = text.removeprefix(SCHEME).partition("?")
        if not _NAME.fullmatch(name):
            raise WarptapeError(
                "write shm://NAME, where NAME is a letter or digit and up to 199 more of them, . _ or -"
            )
        return cls(name, _read_size(query)) if mark else cls(name)

    @property
    def path(self) -> Path:
        """The prefix keeps a name from replacing another program's memory."""
        return FOLDER / f"warptape.{self.name}"

    def __str__(self) -> str:
        return SCHEME + self.name


def is_shared_memory(target: str) -> bool:
    """Also for near misses such as `shm:/name`, which are better refused than taken for files."""
    return target.lower().startswith("shm:")


def of_output(target: str, output: str) -> str:
    """The address of one of several outputs."""
    name, mark, query = target.partition("?")
    return f"{name}.{output}{mark}{query}"


def _read_size(query: str) -> int:
    key, _, value = query.partition("=")
    try:
        size_bytes = int(TypeAdapter(ByteSize).validate_python(value))
    except ValueError:
        size_bytes = 0
    # Pydantic passes over whatever follows a size.
    if key != "size" or not re.fullmatch(r"[\w. ]+", value) or not 0 < size_bytes <= _SIZE_BYTES_MAX:
        raise WarptapeError("only a size of up to 1TB may follow the name, as in shm://NAME?size=256MB")
    return size_bytes

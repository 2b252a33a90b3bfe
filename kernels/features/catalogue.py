"""The library's entries, which the parser, `warptape features` and the manual all read."""

import tomllib
from dataclasses import dataclass
from functools import cache
from importlib.resources import files


@dataclass(frozen=True)
class Entry:
    """An input, such as `mid`, or a function, such as `ema(x, n)`."""

    signature: str
    group: str = ""
    formula: str = ""
    timed: str = ""
    means: str = ""
    about: str = ""
    ready: str = "none"
    example: str = ""
    also: str = ""
    """Its other names, with spaces between them."""

    @property
    def name(self) -> str:
        return self.signature.partition("(")[0].strip()

    @property
    def names(self) -> list[str]:
        return [self.name, *self.also.split()]

    @property
    def is_function(self) -> bool:
        return "(" in self.signature


@cache
def catalogue() -> tuple[Entry, ...]:
    groups = tomllib.loads((files(__package__) / "library.toml").read_text(encoding="utf-8"))
    return tuple(
        Entry(signature, group, **fields)
        for group, entries in groups.items()
        for signature, fields in entries.items()
    )

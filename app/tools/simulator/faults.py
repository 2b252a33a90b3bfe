"""The ways in which the real feed fails, as options, and their seeded timing."""

import math
import random
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from warptape.kernels.errors import WarptapeError
from warptape.tools.simulator.damage import DAMAGES

ENDINGS = ("drop", "close", "half_open", "max_connections", "force_disconnect")
"""Faults that end a connection."""
STRIKES = (*ENDINGS, *DAMAGES)
STRIKE_FRAMES = 10_000


@dataclass(frozen=True)
class Faults:
    strikes: Mapping[str, int] = field(default_factory=dict)
    """Each of these `STRIKES` comes once in every so many frames, at a seeded place."""
    seed: int = 0
    no_pongs: bool = False
    evict_older: bool = False
    refuse_newer: bool = False
    drop_at_auth: int = 0
    """Drop every so-manyth connection before its key is answered."""
    not_authorized: tuple[str, ...] = ()
    """Channels outside the plan."""
    slow_consumer: int = 0
    """Drop a client that is this many bytes behind."""
    lag: float = 0.0
    """Seconds that the simulated market falls further behind the clock in each second."""
    delay: float = 0.0
    """Seconds that the simulated market is behind the clock."""
    rest_limit: int = 0
    """REST requests allowed in each window."""
    rest_window: float = 60.0
    page_size: int = 50_000
    split: tuple[str, ...] = ()
    """Symbols that have split four for one on the day that the market starts."""

    def __post_init__(self) -> None:
        if not 0 <= self.lag < 1:
            raise WarptapeError("the fault lag is the share of each second that is lost: from 0 to below 1")


_USUAL_VALUES: dict[str, Any] = dict.fromkeys(STRIKES, STRIKE_FRAMES)
_USUAL_VALUES |= {
    "drop_at_auth": 2,
    "not_authorized": "Q",
    "slow_consumer": 8 << 20,
    "lag": 0.5,
    "delay": 900,
}
_USUAL_VALUES |= {"rest_limit": 5, "rest_window": 60, "page_size": 100, "split": "AAPL"}
_KINDS: dict[str, type] = dict.fromkeys(STRIKES, int)
_KINDS |= {
    option.name: type(option.default) for option in fields(Faults) if option.name not in ("strikes", "seed")
}
NAMES = tuple(name.replace("_", "-") for name in _KINDS)


def read_faults(texts: Iterable[str], seed: int = 0) -> Faults:
    """Faults from options such as 'drop=5000', 'no-pongs' and 'not-authorized=Q,NOI'."""
    values = dict(map(_read_fault, texts))
    return Faults({name: values.pop(name) for name in STRIKES if name in values}, seed, **values)


def _read_fault(text: str) -> tuple[str, Any]:
    spelling, _, value = text.partition("=")
    name = spelling.replace("-", "_")
    if (kind := _KINDS.get(name)) is None:
        raise WarptapeError(f"there is no fault {spelling!r}; the faults are {', '.join(NAMES)}")
    if kind is bool:
        if value:
            raise WarptapeError(f"the fault {spelling} takes no value")
        return name, True
    if kind is tuple:
        return name, tuple((value or _USUAL_VALUES[name]).split(","))
    try:
        if 0 < (number := kind(value or _USUAL_VALUES[name])) < 1e9:
            return name, number
    except ValueError:
        pass
    raise WarptapeError(f"the fault {text!r} needs a {'whole ' * (kind is int)}number above 0 and below 1e9")


class Strikes:
    """Counts the frames that are sent, and says which faults come before the next one."""

    def __init__(self, faults: Faults) -> None:
        self._lengths = faults.strikes
        self._random = random.Random(faults.seed)
        self._frames = 0
        self._next = {name: self._random.randint(1, length) for name, length in faults.strikes.items()}

    @property
    def frames_until_next(self) -> float:
        return min(self._next.values(), default=math.inf) - self._frames

    def after(self, frames: int) -> list[str]:
        """The faults that follow so many more frames, which must not be over `frames_until_next`."""
        self._frames += frames
        due = [name for name, place in self._next.items() if place == self._frames]
        for name in due:
            length = self._lengths[name]
            self._next[name] = -(-self._frames // length) * length + self._random.randint(1, length)
        return due

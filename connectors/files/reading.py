"""What the readers of all formats share."""

import threading
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from warptape.connectors.files.zones import Zones
from warptape.kernels.errors import WarptapeError
from warptape.kernels.records import EVENT, Records
from warptape.stream.instruments import Instruments
from warptape.stream.protocols import Source
from warptape.stream.rejects import Rejects

BLOCK_EVENTS = 1 << 16

Blocks = Generator[Records, None, None]


class UnusableFile(WarptapeError):
    """A file that holds nothing to replay. One that was merely found in a folder is passed over."""


class Closed(Exception):
    """Another thread has closed the replay."""


@dataclass(frozen=True)
class Reading:
    """The user's choices for one replay, and where its readers put names and rejects."""

    instruments: Instruments
    rejects: Rejects
    symbols: tuple[str, ...]
    timezone: str | None
    columns: Mapping[str, str]
    bar_ns: int | None
    needs_ordered_bars: bool = False
    zones: Zones = field(default_factory=Zones)
    closed: threading.Event = field(default_factory=threading.Event)

    def stop_if_closed(self) -> None:
        """Long steps, such as a sort, call this often."""
        if self.closed.is_set():
            raise Closed


class ClosingSource(Source, Protocol):
    def close(self) -> None: ...


class Reader(ClosingSource, Protocol):
    """One file's events. It holds the file open only from its first read until it is spent or closed."""

    @property
    def progress(self) -> float: ...


class BlockSource:
    """A source that copies from a generator of EVENT arrays."""

    def __init__(self, blocks: Blocks) -> None:
        self._blocks = blocks
        self._block = np.empty(0, EVENT)

    def read_into(self, events: Records) -> int:
        while not len(self._block):
            if (block := next(self._blocks, None)) is None:
                self._block = np.empty(0, EVENT)  # an empty slice would keep the last block alive
                return 0
            self._block = block
        count = min(len(events), len(self._block))
        opaque(events)[:count] = opaque(self._block)[:count]
        self._block = self._block[count:]
        return count

    def close(self) -> None:
        self._blocks.close()


def blocks_of(source: Source) -> Iterator[Records]:
    """The source's events, in arrays that last until the next is asked for."""
    block = np.empty(BLOCK_EVENTS, EVENT)
    while count := source.read_into(block):
        yield block[:count]


def opaque(events: Records) -> Records:
    """A view without fields, which NumPy copies several times as fast."""
    return events.view(f"V{EVENT.itemsize}")


def pick(events: Records, which: Records) -> Records:
    """`events[which]`, for a mask or for indices."""
    return opaque(events)[which].view(EVENT)


def join(blocks: list[Records]) -> Records:
    return np.concatenate([opaque(block) for block in blocks]).view(EVENT)

"""What the readers of all formats share."""

import threading
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

import numpy as np

from warptape.connectors.files.event_columns import EventColumns
from warptape.connectors.files.extra_columns import ExtraColumns
from warptape.connectors.files.file_symbols import FileSymbols
from warptape.connectors.files.layouts import Layout, all_layouts, is_zone
from warptape.connectors.files.zones import Zones
from warptape.connectors.venues import VENUES
from warptape.kernels.errors import WarptapeError
from warptape.kernels.records import EVENT, NO_TIME, Records
from warptape.stream.instruments import Instruments
from warptape.stream.protocols import Source
from warptape.stream.rejects import Rejects

BLOCK_EVENTS = 1 << 16
KNOWN_FRAMES = " or ".join(dict.fromkeys(venue.vendor.title() for venue in VENUES.values())) + " frames"

Blocks = Generator[Records, None, None]
LooseBlocks = Generator[Records | EventColumns, None, None]
"""Blocks that are packed into records only where some step needs them so."""
Step = TypeVar("Step")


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
    layout: str | None
    own_layouts: Mapping[str, Layout]
    layouts: Mapping[str, Layout]
    """The user's own and the known ones, in the order in which they are tried."""
    bar_ns: int | None
    zones: Zones
    extra_columns: ExtraColumns
    threads: int
    file_symbols: FileSymbols = field(default_factory=FileSymbols)
    closed: threading.Event = field(default_factory=threading.Event)

    def until_closed(self, steps: Iterable[Step]) -> Iterator[Step]:
        """Long loops, such as a sort's, go through this."""
        for step in steps:
            self.check_open()
            yield step

    def check_open(self) -> None:
        if self.closed.is_set():
            raise Closed


def start_reading(
    instruments_max: int,
    rejects: Rejects,
    *,
    symbol: str | None = None,
    timezone: str | None = None,
    columns: Mapping[str, str] | None = None,
    layout: str | None = None,
    layouts: Mapping[str, Layout] | None = None,
    bar_ns: int | None = None,
    zones: Zones | None = None,
    extra_columns: Sequence[str] = (),
    threads: int = 1,
) -> Reading:
    """`symbol` names data that has no symbol column, and otherwise is a comma list of the symbols to keep.

    `columns` maps our names to the tables' own, as in `{"price": "px"}`. `layouts` are tried before the known
    ones, unless `layout` names the one for all tables. `bar_ns` is the length of bars whose table does not
    show it. `zones` says what depends on the zone of times that state none. `extra_columns` are those that
    formulas read by name. With several `threads`, files are parsed and converted ahead of their use, which
    changes no event.
    """
    if timezone and not is_zone(timezone):
        raise WarptapeError(f"unknown time zone {timezone!r}: use a name like America/New_York")
    return Reading(
        Instruments(instruments_max),
        rejects,
        tuple(name.strip() for name in (symbol or "").split(",") if name.strip()),
        timezone,
        columns or {},
        layout,
        layouts or {},
        all_layouts(layouts or {}, layout),
        bar_ns,
        zones or Zones(),
        ExtraColumns(extra_columns),
        threads,
    )


class Reader(Protocol):
    """One file's events. It holds the file open only while its blocks are being read."""

    @property
    def progress(self) -> float: ...

    def blocks(self) -> LooseBlocks: ...

    def facts(self) -> dict[str, str]:
        """How it is read, in words, by subject."""


def blocks_of(source: Source) -> Blocks:
    while count := source.read_into(block := np.empty(BLOCK_EVENTS // 4, EVENT)):
        yield block[:count]


def arrival(events: Records) -> Records:
    """What orders levels: a book is only right if its changes are applied as they came."""
    return np.where(events["received_ts"] == NO_TIME, events["ts"], events["received_ts"])


def opaque(events: Records) -> Records:
    """A view without fields, which NumPy copies several times as fast."""
    return events.view(f"V{EVENT.itemsize}")


def pick(events: Records, which: Records) -> Records:
    """`events[which]`, for a mask or for indices."""
    return opaque(events)[which].view(EVENT)


def join(blocks: list[Records]) -> Records:
    return np.concatenate([opaque(block) for block in blocks]).view(EVENT)

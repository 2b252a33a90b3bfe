"""What each input is recognised as and why, with the events that it gives."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from warptape.connectors.files.book_files import without_book_files
from warptape.connectors.files.event_columns import packed
from warptape.connectors.files.finding import Input, Opened, open_input
from warptape.connectors.files.reading import Reading, join
from warptape.connectors.files.zones import Zones
from warptape.kernels.errors import WarptapeError
from warptape.kernels.records import ALL_INSTRUMENTS, EVENT, KINDS, Records


class Inspection(NamedTuple):
    name: str
    facts: dict[str, str]
    counts: Counter[int]
    """Of its records, by kind."""
    instruments: dict[int, tuple[str, str | None]]
    span: tuple[int, int]
    first_events: Records
    rejected: Counter[str]


class _AnyZones(Zones):
    """Files that are only looked at are not merged, so their zones need not agree."""

    def _check_merge(self) -> None:
        pass


def inspect_inputs(
    inputs: Iterable[Input], reading: Reading, count: int
) -> Iterator[Inspection | WarptapeError]:
    """Each file is read to its end, and its first `count` events are kept. A refused one gives its fault."""
    reading = replace(reading, zones=_AnyZones())
    files: list[Opened] = []
    for given in without_book_files(list(inputs)):
        try:
            files += open_input(given, reading)
        except WarptapeError as fault:
            yield fault
    for file in files:
        try:
            yield _inspect(file, reading, count)
        except WarptapeError as fault:
            yield fault


def _inspect(file: Opened, reading: Reading, count: int) -> Inspection:
    rejected_before = Counter(reading.rejects.counts())
    counts: Counter[int] = Counter()
    slots: set[int] = set()
    bounds: list[int] = []
    first = np.empty(0, EVENT)
    for block in map(packed, file.reader.blocks()):
        if len(block := block[KINDS[block["kind"]]["is_market"] & (block["instrument"] != ALL_INSTRUMENTS)]):
            counts.update(dict(enumerate(np.bincount(block["kind"]).tolist())))
            slots.update(np.unique(block["instrument"]).tolist())
            bounds += [int(block["ts"].min()), int(block["ts"].max())]
            first = join([first, block[: count - len(first)]])
    instruments = {slot: reading.instruments.names[slot] for slot in sorted(slots)}
    span = min(bounds, default=0), max(bounds, default=0)
    rejected = Counter(reading.rejects.counts()) - rejected_before
    return Inspection(file.name, file.reader.facts(), +counts, instruments, span, first, rejected)

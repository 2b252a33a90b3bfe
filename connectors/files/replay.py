"""The files of one replay: found, recognised, merged, and ended with an END record."""

import logging
import threading
from collections.abc import Iterable, Sized
from contextlib import ExitStack, closing, nullcontext
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np

from warptape.connectors.files.ahead import ahead, on_own_thread, reading_thread
from warptape.connectors.files.book_files import without_book_files
from warptape.connectors.files.event_columns import packed
from warptape.connectors.files.finding import Input, Opened, is_table, open_input, passing_over
from warptape.connectors.files.merging import OF_FILES, Merger
from warptape.connectors.files.reading import (
    BLOCK_EVENTS,
    Blocks,
    Closed,
    LooseBlocks,
    Reading,
    start_reading,
)
from warptape.connectors.symbols import canonical_symbol
from warptape.kernels.errors import WarptapeError
from warptape.kernels.native.jit import kernel
from warptape.kernels.records import ALL_INSTRUMENTS, END, EVENT, NO_TIME, TIME_MAX_NS, Records
from warptape.stream.clock import count_strays, is_believed
from warptape.stream.instruments import NO_SLOT, Instruments
from warptape.stream.rejects import Rejects

log = logging.getLogger(__name__)

_UNSEEN = -2
_SMALL_FILE_BYTES = 1 << 18
_PIECE_EVENTS = 1 << 14  # they are still in the cache when they are renumbered


def open_files(
    paths: Input | Iterable[Input],
    instruments: Instruments,
    rejects: Rejects,
    until_ts: int = TIME_MAX_NS,
    **options: Any,
) -> "FileReplay":
    """Open files, folders and Arrow tables as one source, in time order, with the options of `start_reading`.

    It ends with the first event after `until_ts`. This call and the source's `read_into` raise
    WarptapeError for a bad file.
    """
    inputs = as_list(paths)
    if all(map(_is_one_block, inputs)):  # threads would take longer to start than it takes to read
        options["threads"] = 1
    reading = start_reading(instruments.limit, rejects, **options)
    # Once glibc has freed a block this large, it reuses the readers' smaller ones without page faults.
    # That saves a tenth of the time of reading a large CSV file.
    np.empty(31 << 20, np.uint8)
    files = [file for given in without_book_files(inputs) for file in open_input(given, reading)]
    if not files:
        raise WarptapeError("there are no files to replay")
    reading.extra_columns.check_all_were_found()
    return FileReplay(files, reading, instruments, until_ts)


def _is_one_block(given: Input) -> bool:
    if isinstance(given, str | Path):
        return Path(given).is_file() and Path(given).stat().st_size <= _SMALL_FILE_BYTES
    return is_table(given) and isinstance(given, Sized) and len(given) <= BLOCK_EVENTS


class FileReplay:
    """A source whose last record is END.

    Readers run ahead and number instruments as they meet them. Here instruments get their real slots in
    order of first event, so the same events give the same slots in any format.
    """

    def __init__(
        self, files: list[Opened], reading: Reading, instruments: Instruments, until_ts: int
    ) -> None:
        self._files = files
        self._reading = reading
        self._instruments = instruments
        self._wanted = {canonical_symbol(symbol) for symbol in reading.symbols}
        self._slots = np.full(instruments.limit, _UNSEEN, np.int32)
        self._until_ts = until_ts
        self._open = ExitStack()
        # One thread converts all files, as their readers number instruments and count rejects together.
        thread = self._open.enter_context(reading_thread(reading.threads))
        streams = (ahead(_events_of(file, reading.rejects), thread, reading) for file in files)
        self._merger = Merger([self._open.enter_context(closing(stream)) for stream in streams], OF_FILES)
        self._sampled = np.empty(0, EVENT)
        self._has_events = self._is_spent = self._has_ended = False
        self._last_ts = NO_TIME
        self._lock = threading.Lock()

    @property
    def progress(self) -> float:
        """The share of the input that has been read, from 0 to 1. Any thread may ask."""
        if self._has_ended:
            return 1.0
        read_bytes = sum(file.reader.progress * file.size_bytes for file in self._files)
        return read_bytes / max(sum(file.size_bytes for file in self._files), 1)

    def read_into(self, events: Records) -> int:
        with self._lock:
            try:
                return 0 if self._has_ended else self._read_into(events)
            except Closed:
                return 0
            except BaseException:
                self._open.close()
                raise

    def sample(self, count: int) -> Records:
        """Its first events, which are still to be read. Call it before anything is."""
        events = np.empty(count, EVENT)
        self._sampled = events[: self.read_into(events)]
        return self._sampled

    def blocks(self, size: int) -> Blocks:
        """Each lasts until the next is asked for. The source is closed with them."""

        def in_turn() -> Blocks:
            for space in cycle(np.empty((2, size), EVENT)):
                if not (count := self.read_into(space)):
                    return
                yield space[:count]

        # The source is closed first, which ends any read that is under way.
        with closing(on_own_thread(in_turn(), self._reading)) as blocks, closing(self):
            for block in blocks:  # noqa: UP028 (`yield from` would close the blocks first)
                yield block

    def close(self) -> None:
        """Any thread may call. A read that is under way, even in a long sort, soon returns 0."""
        self._reading.closed.set()
        with self._lock:
            self._open.close()

    def _read_into(self, events: Records) -> int:
        if kept := min(len(self._sampled), len(events)):
            events[:kept], self._sampled = np.split(self._sampled, [kept])
        while kept < len(events) and not self._is_spent:
            kept += self._read_piece(events[kept : kept + _PIECE_EVENTS])
        if kept:
            self._has_events = True
            self._last_ts = int(events["ts"][kept - 1])
            return kept
        self._open.close()
        self._check_all_were_found()
        events[0] = (self._last_ts, NO_TIME, ALL_INSTRUMENTS, END, 0, 0, 0, np.nan)
        self._has_ended = True
        return 1

    def _read_piece(self, space: Records) -> int:
        self._reading.check_open()
        piece = space[: self._merger.read_into(space)]
        self._reading.check_open()
        last = _first_after(piece, self._until_ts) if self._until_ts < TIME_MAX_NS else len(piece)
        self._is_spent = last < len(piece) or not len(piece)
        piece = piece[: last + 1]
        done, kept = _renumber(piece, 0, 0, self._slots)
        while done < len(piece):
            self._give_slot(piece["instrument"][done])
            done, kept = _renumber(piece, done, kept, self._slots)
        return int(kept)

    def _give_slot(self, number: int) -> None:
        symbol, venue = self._reading.instruments.names[number]
        is_wanted = not self._wanted or symbol in self._wanted
        self._slots[number] = self._instruments.slot(symbol, venue) if is_wanted else NO_SLOT

    def _check_all_were_found(self) -> None:
        absent = ", ".join(sorted(self._wanted - {symbol for symbol, _ in self._instruments.names}))
        if not self._has_events:
            raise WarptapeError(f"the input has no usable event{f' for {absent}' if absent else ''}")
        if absent:
            log.warning("the input has no usable event for %s", absent)


@kernel
def _renumber(events: Records, done: int, kept: int, slots: Records) -> tuple[int, int]:
    """Give events their slots, and close up over the unwanted, as far as the first unseen instrument."""
    for at in range(done, len(events)):
        number = events[at]["instrument"]
        slot = number if number == ALL_INSTRUMENTS else slots[number]
        if slot == _UNSEEN:
            return at, kept
        if slot != NO_SLOT or number == ALL_INSTRUMENTS:
            if kept != at:
                events[kept] = events[at]
            events[kept]["instrument"] = slot
            kept += 1
    return len(events), kept


@kernel
def _first_after(block: Records, until_ts: int) -> int:
    for at in range(len(block)):
        if block[at]["ts"] > until_ts and is_believed(block[at]):
            return at
    return len(block)


def _events_of(file: Opened, rejects: Rejects) -> LooseBlocks:
    blocks = file.reader.blocks()
    with passing_over(rejects) if file.was_found else nullcontext():
        if (first := next(map(packed, filter(len, blocks)), None)) is not None:
            day = first["ts"][0].astype("M8[ns]").astype("M8[D]")
            strays = count_strays(first)
            rejects.add("bad_time", strays, f"{file.name} ({day} is over ten years before the rest)")
            yield first[strays:]
            del first  # many files may be open
            yield from blocks


def as_list(data: Any) -> list[Any]:
    is_many = isinstance(data, Iterable) and not (isinstance(data, str) or is_table(data))
    return list(data) if is_many else [data]

"""Owns the sequencer's memory, and handles the rare records in Python."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warptape.kernels.addresses import address_of
from warptape.kernels.errors import WarptapeError
from warptape.kernels.features import triggers
from warptape.kernels.features.calendar import session_start_s, zone_offsets
from warptape.kernels.features.exchanges import ModelScores
from warptape.kernels.features.program import Program
from warptape.kernels.features.spec import FeatureSet
from warptape.kernels.records import ALL_INSTRUMENTS, ROW, SECOND_NS, STALE_BOOK, Records
from warptape.stream.rejects import Rejects
from warptape.stream.sequencer import layout
from warptape.stream.sequencer.planning import BOOKS_MAX, NO_SUCH_INSTRUMENT, flag_book_faults, plan_batch

GAP_FLAG_NS = 60 * SECOND_NS
"""Rows are flagged for this long after a gap, and in any case once for each instrument."""
OPEN_BARS_MAX = 64


class Plan(NamedTuple):
    """One batch, ready for a back end."""

    records: int
    events: int
    step_count: int
    row_counts: list[int]
    new_books: list[int]
    clock_ts: int
    last_kind: int
    """END, GAP or RESET if such a record ended the batch, else 0."""


def steps_needed(program: Program, batch_max: int, instruments_max: int) -> int:
    """Bars that features compare across symbols must all close in one batch, whatever its cap."""
    return batch_max + len(program.bar_lengths_ns) + (instruments_max if _shared_triggers(program) else 0)


class Sequencer:
    def __init__(
        self,
        features: FeatureSet,
        program: Program,
        steps: Records,
        row_indexes: NDArray[np.int32],
        batch_max: int,
        instruments_max: int,
        rejects: Rejects,
    ) -> None:
        self._rejects = rejects
        self._desk = np.zeros(1, layout.DESK)
        self._address = address_of(self._desk)
        self._words = self._desk.view(np.int64)
        self._batch_words = self._words[: _WORD["zone"]]
        self._row_count_words = slice(_WORD["row_counts"], _WORD["row_counts"] + len(program.outputs))
        self._counted = self._desk["counted"][0]
        self._headers = np.zeros((len(program.outputs), len(steps)), ROW)
        self._header_bytes = self._headers.view(np.uint8)
        self.boundaries = np.zeros(len(steps), np.int32)
        """For the step of each closing bar, a number that it shares with those that close with it."""

        lengths = _lengths(program)
        open_bars = _open_bars_needed(lengths, features.grace_ns)
        self._lasting = {
            "instruments": np.zeros(instruments_max, layout.INSTRUMENT),
            "series": np.zeros((instruments_max, len(lengths)), layout.SERIES),
            "bars": np.zeros((instruments_max, len(lengths) * open_bars), layout.OPEN_BAR),
        }
        zone_starts_s, zone_offsets_s = zone_offsets(features.calendar)
        self._arrays: dict[str, NDArray[Any]] = self._lasting | {
            "steps": steps,
            "row_indexes": row_indexes,
            "headers": self._headers,
            "boundaries": self.boundaries,
            "new_books": np.zeros(BOOKS_MAX, np.int32),
            "zone_starts_s": zone_starts_s,
            "zone_offsets_s": zone_offsets_s,
            "lengths": lengths,
            "due": np.array(
                [(layout.NEVER, layout.NOBODY, layout.NOBODY)] * len(lengths) * open_bars, layout.DUE
            ),
        }
        settings = {name: address_of(array) for name, array in self._arrays.items()} | {
            "next_due_ts": layout.NEVER,
            "grace_ns": features.grace_ns,
            "session_start_s": session_start_s(features.calendar),
            "batch_max": batch_max,
            "steps_max": len(steps),
            "output_count": len(program.outputs),
            "length_count": len(lengths),
            "open_bars_max": open_bars,
        }
        for name, value in settings.items():
            self._desk[name] = value
        self._desk["output_triggers"][0, : len(program.outputs)] = [
            output.triggers for output in program.outputs
        ]

    def __getitem__(self, name: str) -> int:
        """One of the desk's lasting values, such as `clock_ts`."""
        return int(self._words[_WORD[name]])

    def admit(self, instrument_count: int) -> None:
        if self["gap_until_ts"]:  # as if known at the gap: when a slot is admitted depends on timing
            newcomers = self._lasting["instruments"][self["instrument_count"] : instrument_count]
            newcomers["gap_outputs"] = (1 << len(self._headers)) - 1
        self._desk["instrument_count"] = instrument_count

    def plan(self, events: Records) -> Plan:
        records, market_events, last_kind = plan_batch(self._address, address_of(events), len(events))
        if last_kind == NO_SUCH_INSTRUMENT:
            raise ValueError(f"an event names the unknown instrument {events['instrument'][records]}")
        words = self._batch_words.tolist()
        if any(counted := words[_WORD["counted"] :]):
            for reason, count in zip(layout.COUNTED, counted, strict=True):
                self._rejects.add(reason, count)
            self._counted[:] = 0
        row_counts, book_count = words[self._row_count_words], words[_WORD["new_book_count"]]
        new_books = self._arrays["new_books"][:book_count].tolist() if book_count else []
        step_count, clock_ts = words[_WORD["step_count"]], words[_WORD["clock_ts"]]
        return Plan(records, market_events, step_count, row_counts, new_books, clock_ts, last_kind)

    def headers(self, output: int, count: int) -> NDArray[np.uint8]:
        """As bytes, which NumPy copies all at once, and not field by field."""
        return self._header_bytes[output, : count * ROW.itemsize]

    def flag_book_faults(self, faults: NDArray[np.uint8]) -> None:
        flag_book_faults(self._address, faults)

    def mark_gap(self, slot: int, ts: int, is_book_stale: bool) -> None:
        until_ts = max(ts, self["greatest_ts"]) + GAP_FLAG_NS
        affected = self._lasting["instruments"][: self["instrument_count"]]
        if slot == ALL_INSTRUMENTS:
            self._desk["gap_until_ts"] = until_ts
        else:
            affected = affected[slot : slot + 1]
            affected["gap_until_ts"] = until_ts
        affected["gap_outputs"] = (1 << len(self._headers)) - 1
        if is_book_stale:
            affected["flags"] |= affected["has_book"] * np.uint16(STALE_BOOK)

    def snapshot(self) -> dict[str, NDArray[Any]]:
        arrays = {name: array[: self["instrument_count"]].copy() for name, array in self._lasting.items()}
        return arrays | {
            "due": self._arrays["due"].copy(),
            "desk": np.array([self[name] for name in layout.LASTING]),
        }

    def restore(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        for name in (*self._lasting, "due"):
            self._arrays[name][: len(arrays[name])] = arrays[name]
        for name, value in zip(layout.LASTING, arrays["desk"], strict=True):
            self._desk[name] = value


_WORD = {name: field[1] // 8 for name, field in (layout.DESK.fields or {}).items()}


def _shared_triggers(program: Program) -> list[int]:
    exchanges = [exchange for phase in program.phases for exchange in phase.exchanges]
    return [exchange.triggers for exchange in exchanges if not isinstance(exchange.operation, ModelScores)]


def _lengths(program: Program) -> Records:
    used, shared = program.triggers_used(), _shared_triggers(program)
    lengths = np.zeros(len(program.bar_lengths_ns), layout.LENGTH)
    for index, length in enumerate(lengths):
        length["length_ns"] = program.bar_lengths_ns[index]
        length["is_used"] = used & triggers.BUILT_BAR << triggers.BAR_CLASSES * index != 0
        length["is_shared"] = triggers.bar_close(index) in shared
    return lengths


def _open_bars_needed(lengths: Records, grace_ns: int) -> int:
    """A power of two."""
    if lengths["length_ns"].min() <= 0:
        raise WarptapeError("bar: the length must be above zero")
    needed = max(
        (grace_ns // int(length_ns) + 2 for length_ns in lengths["length_ns"][lengths["is_used"] != 0]),
        default=1,
    )
    if needed > OPEN_BARS_MAX:
        raise WarptapeError(
            f"the grace is more than {OPEN_BARS_MAX - 2} bars long: shorten it, or lengthen the bars"
        )
    return 1 << (needed - 1).bit_length()

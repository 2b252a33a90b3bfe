"""Owns the sequencer's memory, and handles the rare records in Python."""

from collections.abc import Mapping
from dataclasses import astuple
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from warptape.kernels.backend import Backend, plain_memory
from warptape.kernels.errors import WarptapeError
from warptape.kernels.features import calendar
from warptape.kernels.features.intervals import FROM_OPEN
from warptape.kernels.features.program import Program
from warptape.kernels.features.spec import FeatureSet
from warptape.kernels.native.addresses import address_of
from warptape.kernels.native.spare_memory import copy_of
from warptape.kernels.native.stages import Stage, stage_of
from warptape.kernels.records import HIGH, LOW, NO_TIME, ROW, TIME_MIN_NS, VOLUME, Records
from warptape.kernels.triggers import ANY_BAR, ANY_TICK
from warptape.stream.rejects import Rejects
from warptape.stream.sequencer import layout
from warptape.stream.sequencer.book_faults import flag_book_faults
from warptape.stream.sequencer.layout import BOOKS_MAX, NO_SUCH_INSTRUMENT, NO_SUCH_KIND
from warptape.stream.sequencer.order_tables import OrderTables
from warptape.stream.sequencer.planning import plan_batch

_MANY_STEPS = 8192


class Plan(NamedTuple):
    """One batch, ready for a back end."""

    records: int
    events: int
    step_count: int
    row_counts: list[int]
    new_books: list[int]
    clock_ts: int
    """Every bar that ends before it has closed."""
    last_kind: int
    """That of the last record, if it `ends_batch`; or, below zero, why the next record ended the batch."""
    side: int


def steps_needed(program: Program, batch_max: int, instruments_max: int) -> int:
    """Bars that features compare across symbols must all close in one batch, whatever its cap."""
    lengths = program.bar_lengths
    one_event = sum(
        1 + bool(length.rule) + length.reads_ticks * (2 * program.open_bars_max + 2) for length in lengths
    )
    return batch_max + one_event + instruments_max * any(length.is_shared for length in lengths)


class Sequencer:
    def __init__(
        self,
        features: FeatureSet,
        program: Program,
        backend: Backend,
        batch_max: int,
        instruments_max: int,
        rejects: Rejects,
    ) -> None:
        self._rejects, steps = rejects, backend.steps
        self._state = np.zeros(1, layout.SEQUENCER)
        self.address = address_of(self._state)
        self._words = self._state.view(np.int64)
        self._integers = self._words.data
        self._batch_words = self._words[: _WORD["counted"]]
        self._row_count_words = slice(_WORD["row_counts"], _WORD["row_counts"] + len(program.outputs))
        self.row_counts = self._integers[self._row_count_words]
        self.row_counts_address = self.address + 8 * _WORD["row_counts"]
        self._counted = self._state["counted"][0]
        self._sides, self._book_faults = backend.sides, backend.book_faults
        self._headers = np.zeros((len(self._sides), len(program.outputs), len(steps)), ROW)
        self.all_headers = self._headers[0]
        self._header_bytes = self._headers.view(np.uint8)
        self.side = 0
        """Of the back end: where it plans, and whose rows it flags."""
        self.boundaries = np.zeros(len(steps), np.int32)
        """For the step of each closing bar, a number that it shares with those that close with it."""

        lengths = len(program.bar_lengths)
        open_bars = program.open_bars_max
        place_count = layout.GRIDS * lengths * open_bars
        self.instruments = _aligned_zeros((instruments_max + 1,), layout.INSTRUMENT)
        """The last is what each new instrument begins as."""
        self._lasting = {
            "instruments": self.instruments,
            "series": _aligned_zeros((instruments_max, lengths), layout.SERIES),
            "bars": _aligned_zeros((place_count, instruments_max), layout.OPEN_BAR).T,
            "kept_ends": _aligned_zeros((instruments_max, lengths * open_bars), layout.KEPT_END),
            "traders": _aligned_zeros((instruments_max,), layout.TRADER),
        }
        self.orders = OrderTables(instruments_max)
        zone_starts_s, zone_offsets_s = calendar.zone_offsets(features.calendar)
        counts_from_open = any(length.counting == FROM_OPEN for length in program.bar_lengths)
        self._arrays: dict[str, NDArray[Any]] = self._lasting | {
            "kept_trades": _aligned_zeros((layout.TRADES_KEPT,), layout.KEPT_TRADE),
            "order_tables": self.orders.tables,
            "steps": steps,
            "step_slots": backend.step_slots,
            "row_indexes": backend.row_indexes,
            "headers": self.all_headers,
            "boundaries": self.boundaries,
            "book_faults": backend.book_faults,
            "new_books": np.zeros(BOOKS_MAX, np.int32),
            "zone_starts_s": zone_starts_s,
            "zone_offsets_s": zone_offsets_s,
            "month_starts": calendar.month_starts(),
            "opens_s": calendar.hours_on_any_day(features.calendar)[0] if counts_from_open else np.zeros(0),
            "lengths": np.array(
                [astuple(each)[: layout.LENGTH.itemsize // 8] for each in program.bar_lengths], layout.LENGTH
            ),
            "intervals": np.zeros(lengths * layout.GRIDS, layout.INTERVAL),
            "due": np.array([(layout.NEVER, layout.NOBODY, layout.NOBODY)] * place_count, layout.DUE),
        }
        settings = {name: address_of(array) for name, array in self._arrays.items()} | {
            "next_due_ts": layout.NEVER,
            "first_session": layout.NEVER,
            "last_session": -layout.NEVER,
            "grace_ns": features.grace_ns,
            "session_start_s": calendar.session_start_s(features.calendar),
            "batch_max": batch_max,
            "steps_max": len(steps),
            "instruments_max": instruments_max,
            "output_count": len(program.outputs),
            "conflated_outputs": sum(
                1 << at for at, output in enumerate(program.outputs) if output.conflate_ns
            ),
            "mixes_clocks": any(reach.triggers & ANY_TICK and reach.reads_bars for reach in program.reaches),
            "length_count": lengths,
            "open_bars_max": open_bars,
            "place_count": place_count,
        }
        for name, value in settings.items():
            self._state[name] = value
        for index, output in enumerate(program.outputs):
            self._state["output_triggers"][0, index] = output.triggers
            self._state["doubt_flags"][0, index] = output.doubt_flags

    def __getitem__(self, name: str) -> int:
        """One of the sequencer's lasting values, such as `clock_ts`."""
        return self._integers[_WORD[name]]

    def call_around_events(self, clocks: int, before_event: int, after_event: int) -> None:
        """The address of the other clocks' record, and those of their kernels."""
        self._state[["clocks", "before_event", "after_event"]] = clocks, before_event, after_event

    def settled_ts(self) -> int:
        """A week of a vendor's days is due a little after its end."""
        firsts = self._arrays["due"]["first"]
        places = np.flatnonzero(firsts != layout.NOBODY)
        return int(self._lasting["bars"]["end_ts"][firsts[places], places].min(initial=self["clock_ts"])) - 1

    def admit(self, instrument_count: int) -> None:
        """As if known all along: when a slot is admitted depends on timing."""
        self.instruments[self["instrument_count"] : instrument_count] = self.instruments[-1]
        self._state["instrument_count"] = instrument_count

    def set_back(self) -> None:
        """Before the first event: a time that stands for none yet is no longer 0, but the earliest of all."""
        for name in ("greatest_ts", "clock_ts", "idle_from_ts", "idle_until_ts", "lengths_begun_ts"):
            self._state[name] = TIME_MIN_NS
        self._set_back_instruments(0)

    def _set_back_instruments(self, first: int) -> None:
        for array in (self._lasting[name] for name in ("instruments", "series", "kept_ends", "traders")):
            for name in array.dtype.names or ():
                if name == "ts" or name.endswith("_ts"):
                    array[name][first:] = TIME_MIN_NS

    def turn_to(self, side: int) -> None:
        if side != self.side:
            self.side = side
            for name, array in (self._sides[side]._asdict() | {"headers": self._headers[side]}).items():
                self._integers[_WORD[name]] = address_of(array)

    def plan(self, events: Records) -> Plan:
        plan_batch(self.address, address_of(events), len(events))
        return self.planned()

    def planned(self) -> Plan:
        """Finish what `plan_batch` has begun."""
        words = self._batch_words.tolist()
        step_count, records, market_events, last_kind = words[_WORD["step_count"] : _WORD["row_counts"]]
        if last_kind == NO_SUCH_INSTRUMENT:
            raise ValueError(f"the event at {records} names an unknown instrument")
        if last_kind == NO_SUCH_KIND:
            raise WarptapeError(f"the event at {records} is of a kind that this release does not know")
        self.count_rejects()
        row_counts, book_count = words[self._row_count_words], words[_WORD["new_book_count"]]
        new_books = self._arrays["new_books"][:book_count].tolist() if book_count else []
        return Plan(
            records, market_events, step_count, row_counts, new_books, self.closed_ts(), last_kind, self.side
        )

    def closed_ts(self) -> int:
        return min(self["clock_ts"], self["next_due_ts"])

    def count_rejects(self) -> None:
        if any(counted := self._counted.tolist()):
            for reason, count in zip(layout.COUNTED, counted, strict=True):
                self._rejects.add(reason, count)
            self._counted[:] = 0

    def flagging_stages(self, has_books: bool) -> list[Stage]:
        """Those that add flags to a batch's rows, once the back end has run."""
        books = stage_of(flag_book_faults, self.address)  # loads now, and not at the first book
        return [books] * has_books

    def headers(self, output: int, count: int) -> NDArray[np.uint8]:
        """As bytes, which NumPy copies all at once, and not field by field."""
        return self._header_bytes[self.side, output, : count * ROW.itemsize]

    def flag_book_faults(self, step_count: int) -> None:
        if step_count < _MANY_STEPS or self._has_book_faults(step_count):
            flag_book_faults(self.address, step_count)

    def _has_book_faults(self, step_count: int) -> bool:
        """In this batch, or from before it. That is quicker to find than its steps are to read."""
        earlier = (self._lasting[name][: self["instrument_count"]] for name in ("instruments", "kept_ends"))
        return bool(self._book_faults[:step_count].any()) or any(
            each["book_faults"].any() for each in earlier
        )

    def open_gap(self, slots: NDArray[np.int64], triggers: int, *, has_stand_ins: bool) -> None:
        """Steps of these classes are missing until the next live event, which then ends a batch."""
        self.prolong_gap(1)
        self.instruments["gap_outputs"][slots] = (1 << len(self.all_headers)) - 1
        if has_stand_ins:
            self.instruments["takes_stand_ins"][slots] = True
        elif triggers & ANY_BAR:
            self.instruments["gap_until_ts"][slots] = layout.NEVER

    def prolong_gap(self, until_ts: int) -> None:
        self._state["gap_open_until_ts"] = max(self["gap_open_until_ts"], until_ts)

    def end_gap(self, slots: NDArray[np.int64], end_ts: int) -> None:
        self._state["gap_open_until_ts"] = 0
        self.instruments["takes_stand_ins"][slots] = False
        until_ts = self.instruments["gap_until_ts"]
        until_ts[slots[until_ts[slots] == layout.NEVER]] = end_ts

    def raise_seq(self, slots: slice, floor: int) -> None:
        self.instruments["seq"][slots] = np.maximum(self.instruments["seq"][slots], floor)

    def forget_bars(self, slot: int) -> None:
        """Its history may come again. Open bars stay in their lists, empty."""
        self._lasting["kept_ends"][slot] = 0
        series, bars = self._lasting["series"][slot], self._lasting["bars"][slot]
        series["grade"] = series["source_end_ts"] = series["closed_ts"] = 0
        bars["first_ts"], bars["last_ts"] = layout.NEVER, NO_TIME
        bars["values"][:, [HIGH, LOW, VOLUME]] = -np.inf, np.inf, 0

    def snapshot_bytes(self) -> int:
        return sum(each.nbytes for each in self._kept().values()) + self.orders.held_bytes()

    def snapshot(self) -> dict[str, NDArray[Any]]:
        return {name: copy_of(each) for name, each in self._kept().items()} | self.orders.snapshot()

    def _kept(self) -> dict[str, NDArray[Any]]:
        return {name: array[: self["instrument_count"]] for name, array in self._lasting.items()} | {
            "kept_trades": self._arrays["kept_trades"][: self["trade_count"]],
            "newcomer": self.instruments[-1:],
            "due": self._arrays["due"],
            "desk": self._words[: _WORD["step_count"]],
        }

    def restore(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        for array in self._lasting.values():
            array[len(arrays["instruments"]) : self["instrument_count"]] = 0
        self.instruments[: self["instrument_count"]] = self.instruments[-1] = arrays["newcomer"][0]
        for name in (*self._lasting, "kept_trades", "due"):
            self._arrays[name][: len(arrays[name])] = arrays[name]
        self._words[: _WORD["step_count"]] = arrays["desk"]
        self.orders.restore(arrays)
        if self.instruments["reached_ts"][-1] == TIME_MIN_NS:
            self._set_back_instruments(len(arrays["instruments"]))


_WORD = {name: field[1] // 8 for name, field in (layout.SEQUENCER.fields or {}).items()}


def _aligned_zeros(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """So that a record's busiest fields share a line of the cache."""
    return plain_memory(int(np.prod(shape)) * dtype.itemsize).view(dtype).reshape(shape)

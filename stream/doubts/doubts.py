"""Each instrument's doubts. They begin at a gap, or with an operator that starts in mid-stream."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warptape.kernels.backend import Backend, Block
from warptape.kernels.features import calendar
from warptape.kernels.features import reach as kinds
from warptape.kernels.features.expression import Expr
from warptape.kernels.features.spec import DAY_NS
from warptape.kernels.native.addresses import Fields, address_of
from warptape.kernels.native.stages import Stage, stage_of
from warptape.kernels.records import ALL_INSTRUMENTS, SECOND_NS, UNSEEN_INSTRUMENTS, WATCHED
from warptape.kernels.triggers import ANY_BAR, ANY_TRADE
from warptape.stream.doubts import layout
from warptape.stream.doubts.following import follow_doubts
from warptape.stream.doubts.layout import GROUNDS, LOST, STOOD_IN
from warptape.stream.doubts.repairs import addend_of
from warptape.stream.doubts.tables import tables_of
from warptape.stream.instruments import Instruments, names_for
from warptape.stream.sequencer.layout import NEVER
from warptape.stream.sequencer.sequencer import Sequencer

ABSENT_AFTER_NS = 60 * SECOND_NS
"""A feed that has had no quote, or no trade, for this long after its first gap is taken to have none."""

LAG_MAX_NS = 60 * SECOND_NS
"""By which the first event after a gap may be older on arrival than those that were lost would have been."""

Slots = NDArray[np.int64]
_NO_ROWS = np.zeros((0, GROUNDS), np.int64)


class Doubts:
    """Its arrays, like the sequencer's, have a last place for the instruments that are yet to come."""

    def __init__(
        self, backend: Backend, sequencer: Sequencer, instruments: Instruments, calendar_name: str
    ) -> None:
        self._sequencer, self._instruments = sequencer, instruments
        self._calendar = calendar_name
        self._reaches = reaches = backend.program.reaches
        self._is_repairable = np.array([addend_of(reach.operator) is not None for reach in reaches], bool)
        self._names = [reach.operator.detail.name for reach in reaches if reach.kind == kinds.NAMED_SYMBOL]
        self._newcomer = instruments.limit
        self._count = 0
        lengths = backend.program.bar_lengths
        self._bar_ns_max = max((length.length_ns for length in lengths if length.is_used), default=0)
        self._awaits_bars = False  # that span a gap: they bring doubts when they close
        shape = instruments.limit + 1, GROUNDS, len(reaches)
        self._numbers = np.zeros(shape, np.int64)
        self._doubted = np.zeros(instruments.limit + 1, layout.DOUBTED)
        self._shared = np.zeros(shape[1:], np.int64)
        self._sources = np.zeros((instruments.limit + 1, max(len(self._names), 1)), bool)
        self._sources[self._newcomer] = True
        self._state = Fields(layout.DOUBTS)
        self._record = self._state.record[0]
        self._results = self._state.record["results"][0].data
        self._tables = tables_of(backend.program, self._record)
        self._table = self._tables["reaches"]
        self._all_awake = np.bitwise_or.reduce(self._table["wakes"])
        self._state["grace_ns"] = sequencer["grace_ns"]
        arrays = self._tables | {
            "instruments": self._doubted,
            "numbers": self._numbers,
            "shared": self._shared,
            "sources": self._sources,
            "skips": backend.skips,
        }
        self._state.update(**{name: address_of(array) for name, array in arrays.items()})
        self._state.update(sequencer=sequencer.address, named_count=self._sources.shape[1], session=-1)

    @property
    def is_watching(self) -> bool:
        """If not, batches need not be followed. It becomes so only between them."""
        return self._awaits_bars or self._state["watched_count"] > 0

    def note_closed_bars(self) -> None:
        """Call between batches. Once those that span a gap have closed, their doubts are watched."""
        if not self._awaits_bars or self._state["watched_count"]:
            return
        if self._sequencer.settled_ts() >= int(self._record["bars_lost_until_ts"].max()) + self._bar_ns_max:
            self._awaits_bars = False
            self._watch(np.flatnonzero(self._doubted["awake"][: self._count].any(axis=1)))

    def aim(self, results: Sequence[Block]) -> None:
        """Say where each output's values are written."""
        for output, (address, _) in enumerate(results):
            self._results[output] = address

    def follow(self, step_count: int) -> None:
        follow_doubts(self._state.address, step_count)

    def stages(self) -> list[Stage]:
        stage = stage_of(follow_doubts, self._state.address)  # loads now, and not at the first gap
        return [stage] * self.is_watching

    def admit(self, instrument_count: int) -> None:
        """As if known all along: when a slot is admitted depends on timing."""
        slots = slice(self._count, instrument_count)
        for slot in range(self._count, instrument_count) if self._names else ():
            symbol, venue = self._instruments.names[slot]
            self._sources[slot] = [name in names_for(symbol, venue) for name in self._names]
        if self._sequencer.instruments["marks"][self._newcomer]:
            self._numbers[slots] = self._numbers[self._newcomer]
            self._doubted[slots] = self._doubted[self._newcomer]
            self._state["watched_count"] += instrument_count - self._count
        self._count = instrument_count

    def slots_of(self, instrument: int) -> Slots:
        """Those that a record names."""
        if instrument >= 0:
            self._doubted["has_own_gap"][instrument] = True
            return np.array([instrument])
        slots = np.append(np.arange(self._count), self._newcomer)
        if instrument == UNSEEN_INSTRUMENTS:
            is_seen = self._sequencer.instruments["reached_ts"][slots] | self._doubted["has_own_gap"][slots]
            return slots[is_seen == 0]
        return slots

    def open_gap(self, slots: Slots, triggers: int, grounds: int, received_ts: int) -> None:
        """Steps of these classes have been lost, or stood in for, and are until the next live event."""
        now_ts = self._sequencer["greatest_ts"]
        self._doubted["open_triggers"][slots, grounds] |= triggers
        if triggers & ANY_TRADE:
            self._doubted["last_loss_ts"][slots] = now_ts
            self._doubted["is_repaired"][slots] = False
        if triggers & ANY_BAR:
            self._record["bars_lost_until_ts"][grounds] = NEVER
            self._awaits_bars = self._bar_ns_max > 0
        self._state.update(gap_received_ts=received_ts, absent_from_ts=self._state["absent_from_ts"] or NEVER)
        self._sequencer.open_gap(slots, triggers, has_stand_ins=grounds == STOOD_IN)
        known_until_ts = max(now_ts, self._sequencer["gap_open_until_ts"])  # rows may come before that
        self._doubt(slots, grounds, self._table["triggers"] & triggers != 0, known_until_ts)
        self._watch(slots)

    def end_gap(self, event: Any) -> None:
        """What was lost came before this live event, give or take the grace, and before the silence since."""
        silence_ns = int(event["received_ts"]) - (self._state["gap_received_ts"] or int(event["received_ts"]))
        end_ts = int(event["ts"]) + self._sequencer["grace_ns"] - max(silence_ns - LAG_MAX_NS, 0)
        known = self.slots_of(ALL_INSTRUMENTS)
        for grounds in range(GROUNDS):
            open_triggers = self._doubted["open_triggers"][known, grounds]
            for triggers in set(open_triggers.tolist()) - {0}:
                slots = known[open_triggers == triggers]
                chosen = self._table["triggers"] & triggers != 0
                unrepaired = slots[self._doubted["is_repaired"][slots] == 0]
                self._doubt(slots, grounds, chosen & ~self._is_repairable, end_ts)
                self._doubt(unrepaired, grounds, chosen & self._is_repairable, end_ts)
                if triggers & ANY_TRADE:
                    self._note_lost_trades(unrepaired, end_ts)
        self._doubted["open_triggers"][known] = 0
        bars_lost = self._record["bars_lost_until_ts"]
        bars_lost[bars_lost == NEVER] = end_ts
        if self._state["absent_from_ts"] == NEVER:
            self._state["absent_from_ts"] = end_ts + ABSENT_AFTER_NS
        self._sequencer.end_gap(known, end_ts)

    def note_loss(self, slots: Slots, triggers: int, until_ts: int) -> None:
        """A gap that is known to have ended then."""
        self._doubt(slots, LOST, self._table["triggers"] & triggers != 0, until_ts)
        if triggers & ANY_BAR:
            gap_until_ts, bars_lost = (
                self._sequencer.instruments["gap_until_ts"],
                self._record["bars_lost_until_ts"],
            )
            gap_until_ts[slots] = np.maximum(gap_until_ts[slots], until_ts)
            bars_lost[LOST] = max(bars_lost[LOST], until_ts)
            self._awaits_bars = self._bar_ns_max > 0

    def open_verdicts(self, steps_max: int) -> NDArray[np.uint8]:
        """By step, named symbol and grounds, for features that span feeds. The caller clears them."""
        verdicts = np.zeros((steps_max, self._sources.shape[1], GROUNDS), np.uint8)
        self._state["verdicts"] = address_of(verdicts)
        return verdicts

    def watch_all(self) -> None:
        """For doubts that may come from another feed at any close."""
        self._watch(self.slots_of(ALL_INSTRUMENTS))

    def of_named_symbols(self) -> NDArray[np.bool_]:
        """By named symbol and grounds, whether its latest value is in doubt."""
        return np.asarray(self._shared[:, self._table["kind"] == kinds.NAMED_SYMBOL].T != 0)

    def is_read_by_others(self, slot: int) -> bool:
        return bool(
            (self._table["kind"] == kinds.ALL_SYMBOLS).any() or (self._names and self._sources[slot].any())
        )

    def begin_anew(self, operators: Iterable[Expr], slots: Slots | None = None, until_ts: int = 0) -> None:
        """These have missed all up to that time, or up to now. Without slots, so have those yet to come."""
        wanted = set(operators)
        chosen = np.array([reach.operator in wanted for reach in self._reaches], bool)
        slots = self.slots_of(ALL_INSTRUMENTS) if slots is None else slots
        self._begin_anew(slots, chosen, until_ts or self._sequencer["greatest_ts"])

    @property
    def is_all_open(self) -> bool:
        """Whether every instrument is in a gap that has not ended."""
        return bool(self._doubted["open_triggers"][self.slots_of(ALL_INSTRUMENTS), LOST].all())

    def note_warm_up(self, reaches: Collection[kinds.Reach], slots: Slots) -> None:
        """These have had a vendor's bars in place of all that they missed."""
        chosen = np.array([reach in reaches for reach in self._reaches], bool)
        self._numbers[slots[:, None], LOST, np.flatnonzero(chosen)] = 0
        self._doubt(slots, STOOD_IN, chosen, self._sequencer["greatest_ts"])

    def note_early_expiry(self, windows: Iterable[kinds.Reach]) -> None:
        """These have dropped values that they need at the bars which have ended and are yet to close."""
        for window in windows:
            chosen = np.array([reach is window for reach in self._reaches], bool)
            self._doubt(np.arange(self._count), LOST, chosen, self._sequencer["greatest_ts"] - window.amount)

    def note_repair(self, slot: int, from_ts: int, until_ts: int) -> None:
        """Its session's sums and extremes have been given what a vendor's bars say it lost in this span."""
        doubted = self._doubted[slot]
        is_first = not doubted["unrepaired_ts"] or from_ts < doubted["unrepaired_ts"]
        if is_first and until_ts >= doubted["last_loss_ts"]:
            self._numbers[slot, LOST, self._is_repairable] = doubted["unrepaired_ts"] = 0
            doubted["is_repaired"] = True
        self._doubt(np.array([slot]), STOOD_IN, self._is_repairable, until_ts - 1)

    def snapshot(self) -> dict[str, NDArray[Any]]:
        """Each reach has a row for each slot, then the newcomers', then what it shares; none if all are 0."""
        known = self.slots_of(ALL_INSTRUMENTS)
        numbers = np.zeros((0, *self._shared.shape), np.int64)
        if self._sequencer.instruments["marks"][known].any() or self._doubted["awake"][known].any():
            numbers = np.concatenate([self._numbers[known], self._shared[None]])
        return {reach.key: numbers[..., index] for index, reach in enumerate(self._reaches)} | {
            "lasting": self._state.record.view(np.int64)[: layout.LASTING.itemsize // 8].copy(),
            "instruments": self._doubted[known],
        }

    def restore(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        """After the sequencer. The state may be of other features: operators that it lacks begin anew."""
        known = self.slots_of(ALL_INSTRUMENTS)
        self._state.record.view(np.int64)[: len(arrays["lasting"])] = arrays["lasting"]
        self._awaits_bars = bool(self._bar_ns_max and self._record["bars_lost_until_ts"].any())
        self._doubted[known] = _spread(arrays["instruments"], len(known))
        numbers = np.zeros((len(known), *self._shared.shape), np.int64)
        self._shared[:] = 0
        for index, reach in enumerate(self._reaches):
            if len(saved := arrays.get(reach.key, _NO_ROWS)):
                numbers[..., index] = _spread(saved[:-1], len(known))
                self._shared[:, index] = saved[-1]
        self._numbers[known] = numbers
        self._doubted["awake"][known] = numbers.any(axis=2) * self._all_awake
        marks = self._sequencer.instruments["marks"]
        self._state["watched_count"] = int(np.count_nonzero(marks[: self._count]))
        self._watch(known[numbers.any(axis=(1, 2))])
        is_absent = np.array([reach.key not in arrays for reach in self._reaches], bool)
        has_begun = (self._sequencer.instruments["reached_ts"] | marks)[known] != 0
        self._begin_anew(known[has_begun], is_absent, self._sequencer["greatest_ts"])

    def _begin_anew(self, slots: Slots, chosen: NDArray[np.bool_], until_ts: int) -> None:
        self._doubt(slots, LOST, chosen, until_ts)
        if (chosen & self._is_repairable).any():
            self._note_lost_trades(slots, until_ts)

    def _doubt(self, slots: Slots, grounds: int, chosen: NDArray[np.bool_], until_ts: int) -> None:
        """The chosen reaches are spoilt up to that time."""
        if not (len(slots) and len(reaches := self._table[chosen])):
            return
        numbers = np.where(reaches["kind"] == kinds.ALL_SYMBOLS, 1, reaches["amount"])
        numbers += (reaches["kind"] >= kinds.DURATION) * (until_ts + 1)
        places = slots[:, None], grounds, np.flatnonzero(chosen)
        self._numbers[places] = np.maximum(self._numbers[places], numbers)
        is_source = np.take(self._sources[slots].any(axis=0), self._table["named"])
        is_shared = chosen & is_source & (self._table["kind"] == kinds.NAMED_SYMBOL)
        self._shared[grounds, is_shared] = np.where(self._table["follows_named_ticks"][is_shared], NEVER, 1)
        self._doubted["awake"][slots, grounds] |= np.bitwise_or.reduce(reaches["wakes"])
        self._watch(slots)

    def _watch(self, slots: Slots) -> None:
        """Where symbols are compared, any may inherit a doubt."""
        if len(slots) and self._state["shared_triggers"] | self._state["named_tick_bits"]:
            slots = self.slots_of(ALL_INSTRUMENTS)
        marks = self._sequencer.instruments["marks"]
        self._state["watched_count"] += int(np.count_nonzero(marks[slots[slots != self._newcomer]] == 0))
        marks[slots] = WATCHED
        self._state["triggers_seen"] |= self._sequencer["triggers_seen"]

    def _note_lost_trades(self, slots: Slots, end_ts: int) -> None:
        unrepaired_ts = self._doubted["unrepaired_ts"]
        session_start_ts = min(end_ts - end_ts % DAY_NS, calendar.session_at(self._calendar, end_ts)[1])
        is_first = unrepaired_ts[slots] < session_start_ts
        unrepaired_ts[slots[is_first]] = end_ts


def _spread(saved: NDArray[Any], count: int) -> NDArray[Any]:
    """Instruments that came later take the last row, which is the newcomers'."""
    return saved[np.minimum(np.arange(count), len(saved) - 1)]

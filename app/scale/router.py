"""Splits the events by symbol, so that an engine on each part gives the rows of one engine on all.

Other symbols' events reach a row only through the clock and through features that name them. So a
partition gets its own symbols, the named ones, and a CLOCK record wherever others have moved the time.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warptape.connectors.kafka.messages import partition_of
from warptape.kernels import records
from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.compiler import compile_features
from warptape.kernels.features.extra_columns import refuse_columns
from warptape.kernels.features.intervals import FROM_1970
from warptape.kernels.features.ports import CrossSection, LatestOfSymbol, OtherSymbol
from warptape.kernels.features.spec import FeatureSet
from warptape.kernels.native.addresses import address_of
from warptape.kernels.native.jit import kernel, subroutine
from warptape.kernels.records import ALL_INSTRUMENTS, CLOCK, EVENT, NO_TIME, SECOND_NS, Records
from warptape.stream.instruments import Instruments, names_for
from warptape.stream.migration.meaning import BARS
from warptape.stream.models import score_counts
from warptape.stream.rejects import Rejects
from warptape.stream.sequencer.interruptions import ends_gap
from warptape.stream.sequencer.layout import NEVER, SEQUENCER, sequencer_at
from warptape.stream.sequencer.planning import advance_clock
from warptape.stream.whole_events import is_whole_event

_CALENDAR_STEP_NS = 60 * SECOND_NS
"""Sessions start and open on whole minutes."""
EVERY = -1
"""The target of a record for all partitions. Arrays by target keep its entry last."""


class Router:
    """The ingest role's `Processor`, which is checkpointed as an engine is."""

    device = "cpu"

    def __init__(
        self, features: FeatureSet, instruments: Instruments, rejects: Rejects, partitions: int
    ) -> None:
        self.instruments, self.rejects, self.partitions = instruments, rejects, partitions
        self.event_count = 0
        program = compile_features(features, score_counts(features))
        refuse_columns(program)
        operations = [host_op.operation for phase in program.phases for host_op in phase.host_ops]
        if any(isinstance(operation, CrossSection) for operation in operations):
            raise WarptapeError(
                "rank and the cross_ functions compare all symbols, and a worker sees only some: "
                "drop the features that use them, or run as one process"
            )
        self.fingerprint = f"{program.fingerprint}/{partitions}"
        self.seq_floor = 0
        self._named = {each.name for each in operations if isinstance(each, OtherSymbol | LatestOfSymbol)}
        periods_ns = {output.conflate_ns for output in program.outputs} | {
            length.length_ns
            if length.counting == FROM_1970
            else math.gcd(length.length_ns, _CALENDAR_STEP_NS)
            for length in program.bar_lengths
        }
        self._periods_ns = np.array(sorted(periods_ns - {0}), np.int64)
        self._clock = np.zeros(1, SEQUENCER)
        self._clock["grace_ns"] = features.grace_ns
        self._counts = np.zeros(partitions + 1, np.int64)
        self._known = np.zeros(partitions + 1, np.int64)
        """By target: the time as its last record left it."""
        self._homes = np.zeros(instruments.limit, np.int32)
        self._home_count = 0
        self.route(np.zeros(0, EVENT))

    def positions(self) -> NDArray[np.int64]:
        """How many records each partition has had."""
        return self._counts[:EVERY] + self._counts[EVERY]

    def count_swap(self) -> None:
        self._counts[EVERY] += 1

    def raise_seq(self, floor: int) -> None:
        """Positions jump as `seq` does, so that workers take no new event for a resend."""
        self.seq_floor = max(self.seq_floor, floor)
        self._counts[:EVERY] = np.maximum(self._counts[:EVERY], floor - self._counts[EVERY])

    def route(self, events: Records) -> tuple[Records, NDArray[np.int32]]:
        """The records to publish, and the target of each. They do not depend on how events are grouped."""
        for symbol, venue in self.instruments.names[self._home_count :]:
            is_named = any(name in self._named for name in names_for(symbol, venue))
            self._homes[self._home_count] = EVERY if is_named else partition_of(symbol, self.partitions)
            self._home_count += 1
        routed = np.zeros(2 * len(events), EVENT)
        targets = np.empty(2 * len(events), np.int32)
        state = (address_of(self._clock), self._periods_ns, self._homes, self._known, self._counts)
        count, market_events = _route(events, routed, targets, *state)
        self.event_count += market_events
        return routed[:count], targets[:count]

    @staticmethod
    def positions_in(snapshot: Mapping[str, NDArray[Any]]) -> tuple[int, ...]:
        return tuple((snapshot["counts"][:EVERY] + snapshot["counts"][EVERY]).tolist())

    def snapshot(self) -> dict[str, NDArray[Any]]:
        clock = np.array([self._clock[name][0] for name in _CLOCK_FIELDS])
        counts = {"counts": self._counts.copy(), "known": self._known.copy()}
        return {"clock": clock, "seq_floor": np.array(self.seq_floor), **counts}

    def restore(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        for name, value in zip(_CLOCK_FIELDS, arrays["clock"], strict=False):  # version 1 has the first three
            self._clock[name] = value
        self._counts[:], self._known[:] = arrays["counts"], arrays["known"]
        self.seq_floor = int(arrays.get("seq_floor", 0))

    def take_over(self, saved: Mapping[str, NDArray[Any]]) -> None:
        if "clock" in saved:
            self._clock["greatest_ts"], self._clock["clock_ts"] = saved["clock"][:2]

    def lacks(self, saved: Mapping[str, NDArray[Any]]) -> set[str]:
        """Only the workers know, so it may be anything."""
        return {BARS}

    def reach_ns(self, saved: Mapping[str, NDArray[Any]]) -> float:
        return 0

    def close(self) -> None:
        pass


_CLOCK_FIELDS = (
    "greatest_ts",
    "clock_ts",
    "next_due_ts",
    "gap_open_until_ts",
    "idle_from_ts",
    "idle_until_ts",
)


@kernel
def _route(
    events: Records,
    routed: Records,
    targets: NDArray[np.int32],
    sequencer_address: int,
    periods_ns: NDArray[np.int64],
    homes: NDArray[np.int32],
    known: NDArray[np.int64],
    counts: NDArray[np.int64],
) -> tuple[int, int]:
    sequencer = sequencer_at(sequencer_address, 0)
    count = 0
    market_events = 0
    for event in events:
        kind = event.kind
        target = EVERY if event.instrument < 0 else homes[event.instrument]
        is_end_of_gap = records.KINDS[kind].is_market and ends_gap(sequencer, event)
        if is_end_of_gap:
            sequencer.gap_open_until_ts = 0
        elif kind == records.GAP or kind == records.RESET:
            sequencer.gap_open_until_ts = max(sequencer.gap_open_until_ts, event[records.LOST_UNTIL_TS], 1)
        idle_from_ts = sequencer.idle_from_ts
        is_believed = records.KINDS[kind].tells_time and advance_clock(sequencer, event)
        tells_time = is_believed and event.ts == sequencer.greatest_ts and kind != records.BAR
        now = sequencer.greatest_ts + sequencer.clock_ts  # neither goes back, so it moves when either does
        if (
            sequencer.clock_ts >= sequencer.next_due_ts
            or is_end_of_gap
            or sequencer.idle_from_ts != idle_from_ts
        ):
            # Bars close everywhere, with this event's arrival time. Gaps and silences are everyone's too.
            sequencer.next_due_ts = NEVER
            for period_ns in periods_ns:
                sequencer.next_due_ts = min(
                    sequencer.next_due_ts, (sequencer.clock_ts // period_ns + 1) * period_ns
                )
            _write_clock(routed[count], sequencer, event.received_ts)
            routed[count].flags |= is_end_of_gap * records.ENDS_GAP
            if event.flags & (records.UNCONFIRMED | records.WARM_UP):
                routed[count].flags |= records.UNCONFIRMED
            targets[count] = EVERY
            known[EVERY] = now
            count = count + 1
        if kind == CLOCK:
            continue
        if not tells_time and max(known[target], known[EVERY]) < now:
            # Whether this event is late depends on times that its partition has not seen.
            _write_clock(routed[count], sequencer, NO_TIME)
            targets[count] = target
            count = count + 1
        routed[count] = event
        targets[count] = target
        known[target] = now
        count = count + 1
        market_events += is_whole_event(event) and not event.flags & records.WARM_UP
    for target in targets[:count]:
        counts[target] += 1
    return count, market_events


@subroutine
def _write_clock(record: Any, sequencer: Any, received_ts: int) -> None:
    record.kind, record.instrument, record.received_ts = CLOCK, ALL_INSTRUMENTS, received_ts
    record.ts = sequencer.greatest_ts
    record.flags = records.RELAYED
    record.values[records.IDLE_FROM] = record.ts - sequencer.idle_from_ts
    record.values[records.IDLE_UNTIL] = record.ts - sequencer.idle_until_ts
    record[records.IS_BAR_END] = sequencer.greatest_ts - sequencer.clock_ts > sequencer.grace_ns

"""What each record that interrupts a batch says was lost, or made good."""

from collections.abc import Mapping
from typing import Any

from warptape.kernels import records
from warptape.kernels.backend import Backend
from warptape.kernels.records import ALL_INSTRUMENTS, STALE_BOOK
from warptape.kernels.triggers import ANY_BAR, ANY_STATUS, ANY_TICK, ANY_TRADE, TOP_OF_BOOK
from warptape.stream.conflation import Conflater
from warptape.stream.doubts.doubts import Doubts
from warptape.stream.doubts.layout import LOST, STOOD_IN
from warptape.stream.doubts.repairs import SessionRepairs
from warptape.stream.sequencer.layout import (
    BARS_LOST,
    BOOK_UNKNOWN,
    GAP_ENDS,
    OLD_TIMES_BEGIN,
    ORDERS_UNFIT,
    STAND_INS_BEGIN,
)
from warptape.stream.sequencer.sequencer import Sequencer


class Losses:
    def __init__(
        self,
        doubts: Doubts,
        sequencer: Sequencer,
        backend: Backend,
        conflaters: Mapping[int, Conflater],
        calendar: str,
    ) -> None:
        self._doubts, self._sequencer, self._conflaters = doubts, sequencer, conflaters
        self._program = backend.program
        self._repairs = SessionRepairs(backend, calendar)

    def heed(self, cause: int, event: Any) -> None:
        """The cause is the event's kind, or the sequencer's reason to stop before it."""
        slot, received_ts = int(event["instrument"]), int(event["received_ts"])
        doubts = self._doubts
        if cause in (records.GAP, records.RESET):
            self._heed_gap(event)
        elif cause == records.STATUS_GAP:
            doubts.note_loss(doubts.slots_of(slot), ANY_STATUS, int(event["ts"]))
        elif cause == GAP_ENDS:
            doubts.end_gap(event)
        elif cause == records.REPAIR:
            self._repairs.apply(event)
            doubts.note_repair(slot, int(event[records.REPAIRED_FROM_TS]), int(event["ts"]))
        elif cause == BARS_LOST and event["flags"] & (records.STAND_IN | records.WARM_UP):
            doubts.open_gap(doubts.slots_of(slot), ANY_BAR, LOST, received_ts)
        elif cause == BARS_LOST:  # what was compared with its bars was wrong too
            slots = doubts.slots_of(ALL_INSTRUMENTS if doubts.is_read_by_others(slot) else slot)
            doubts.note_loss(slots, ANY_BAR, self._sequencer["idle_until_ts"])
        elif cause == BOOK_UNKNOWN:
            self._sequencer.instruments["flags"][slot] |= STALE_BOOK
            doubts.note_loss(doubts.slots_of(slot), TOP_OF_BOOK, self._sequencer["greatest_ts"])
        elif cause == OLD_TIMES_BEGIN:
            self._sequencer.set_back()
        elif cause == ORDERS_UNFIT:
            self._sequencer.orders.refit(slot)
        elif cause == STAND_INS_BEGIN:
            doubts.open_gap(doubts.slots_of(slot), ANY_BAR, STOOD_IN, received_ts)

    def _heed_gap(self, gap: Any) -> None:
        slots, received_ts = self._doubts.slots_of(int(gap["instrument"])), int(gap["received_ts"])
        ticks = ANY_TRADE if gap["flags"] & records.ONLY_TRADES else ANY_TICK
        self._sequencer.prolong_gap(int(gap[records.LOST_UNTIL_TS]))
        self._doubts.open_gap(slots, ticks, LOST, received_ts)
        self._doubts.open_gap(
            slots, ANY_BAR, STOOD_IN if gap["flags"] & records.STAND_IN else LOST, received_ts
        )
        if gap["kind"] == records.GAP and ticks & TOP_OF_BOOK:
            instruments = self._sequencer.instruments
            instruments["flags"][slots[instruments["has_book"][slots] != 0]] |= STALE_BOOK
        for index, conflater in self._conflaters.items():
            conflater.flag_waiting(slots, self._program.outputs[index].doubt_flags)

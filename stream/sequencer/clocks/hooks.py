"""What the sequencer calls before and after each event."""

from warptape.kernels import records
from warptape.kernels.native.addresses import event_at, longs_at
from warptape.kernels.native.jit import kernel
from warptape.stream.sequencer.clocks import empty_bars, trade_bars
from warptape.stream.sequencer.clocks.layout import clock_at, clocks_at, series_of
from warptape.stream.sequencer.layout import (
    BARS_LOST,
    BATCH_FULL,
    BOOKS_MAX,
    CONDITION_UNREADY,
    NEVER,
    instrument_at,
    sequencer_at,
)

OF_BOOKS = (records.LEVEL, records.ORDER)
STEPS_PER_EVENT_MAX = 4
"""Of those that a condition takes in."""


@kernel
def before_event(clocks_address: int, event_address: int) -> int:
    """Call once the clock has moved. Returns why the batch must end before the event, or 0."""
    clocks, event = clocks_at(clocks_address, 0), event_at(event_address, 0)
    sequencer = sequencer_at(clocks.sequencer, 0)
    fills = False
    for length in range(sequencer.length_count):
        clock = clock_at(clocks.clocks, length)
        fills |= clock.is_filled != 0
        if clock.closes_by and event.flags & records.STAND_IN and event.kind == records.BAR:
            instrument = instrument_at(sequencer.instruments, event.instrument)
            if instrument.gap_until_ts != NEVER:  # a vendor's bar cannot say where lost trades closed ours
                return BARS_LOST
        if clock.stage_count and clock.pool_steps_left < STEPS_PER_EVENT_MAX:
            return CONDITION_UNREADY
        if clock.books and event.kind in OF_BOOKS:
            has_room = instrument_at(sequencer.instruments, event.instrument).has_book
            if (has_room or sequencer.book_count < BOOKS_MAX) and not longs_at(clock.books)[event.instrument]:
                return CONDITION_UNREADY
    return BATCH_FULL if fills and not empty_bars.fill_and_close(clocks, sequencer, event) else 0


@kernel
def after_event(clocks_address: int, event_address: int, first_step: int, is_timely: int) -> int:
    clocks, event = clocks_at(clocks_address, 0), event_at(event_address, 0)
    sequencer = sequencer_at(clocks.sequencer, 0)
    stop = sequencer.step_count
    for length in range(sequencer.length_count):
        clock = clock_at(clocks.clocks, length)
        if clock.is_filled and is_timely and not event.flags & records.WARM_UP:
            empty_bars.note_event(clocks, sequencer, length, event)
        for index in range(first_step, stop if clock.closes_by else first_step):
            trade_bars.follow_step(sequencer, clock, length, index, event, is_timely)
    if event.kind == records.BAR:
        empty_bars.note_closes(clocks, sequencer, first_step)
    return 0


@kernel
def resume_filling(clocks_address: int, length: int) -> None:
    """After a restore. All intervals up to the clock had been filled."""
    clocks = clocks_at(clocks_address, 0)
    sequencer = sequencer_at(clocks.sequencer, 0)
    for slot in range(sequencer.instrument_count):
        series = series_of(clock_at(clocks.clocks, length), slot)
        if series.start_ts:
            empty_bars.begin_filling(clocks, sequencer, length, series.flags)

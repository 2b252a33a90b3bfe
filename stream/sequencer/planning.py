"""The pass over a batch's events."""

from math import nan
from typing import Any

from warptape.kernels import records
from warptape.kernels.features.calendar import DAY_S
from warptape.kernels.native.addresses import call, event_at, ints_at, prefetch, prefetch_to_write
from warptape.kernels.native.jit import kernel, rare_subroutine, subroutine
from warptape.kernels.records import ADDS_VOLUME, CROSSED, HALTED, LATE, NO_TIME, SETS_HIGH_LOW, SETS_LAST
from warptape.kernels.triggers import (
    AUCTION_IMBALANCE,
    BARS_LAST_CELL,
    BOOK_MESSAGE,
    HALT_CHANGE,
    PRICE_BANDS,
    QUOTE_EVENT,
    ROW_CELL,
    TOP_OF_BOOK,
)
from warptape.stream.clock import is_believed
from warptape.stream.sequencer.bar_ends import pass_bar_ends
from warptape.stream.sequencer.bars import add_source_bar, add_stand_in, add_trade, close_due_bars
from warptape.stream.sequencer.duplicates import is_duplicate
from warptape.stream.sequencer.halts import follow_halt
from warptape.stream.sequencer.interruptions import early_end, ends_gap, interruption_by
from warptape.stream.sequencer.layout import (
    BOOKS_MAX,
    DUPLICATE_TRADE,
    GAP_ENDS,
    INSTRUMENT,
    KEPT_TRADE,
    LATE_TRADE,
    LEVEL_BESIDE_ORDERS,
    NEVER,
    NO_FAULT,
    NO_SUCH_INSTRUMENT,
    NO_SUCH_KIND,
    OPEN_BAR,
    SERIES,
    TIME_AHEAD,
    TOO_MANY_BOOKS,
    TRADER,
    TRADES_KEPT,
    due_at,
    instrument_at,
    interval_at,
    length_at,
    sequencer_at,
)
from warptape.stream.sequencer.orders import NO_LEVEL, fetch_order_ahead, order_table_at, take_order
from warptape.stream.sequencer.steps import add_rows, add_step, doubt_rows
from warptape.stream.sequencer.wall_clock import local_seconds
from warptape.stream.whole_events import is_whole_event

REGULAR_HOURS_S = (9 * 3600 + 1800, 16 * 3600)
PREFETCH_EVENTS = 12
EVENT_BYTES, STEP_BYTES, TRADER_BYTES = records.EVENT.itemsize, records.STEP.itemsize, TRADER.itemsize
KEPT_TRADE_BYTES = KEPT_TRADE.itemsize
INSTRUMENT_BYTES, SERIES_BYTES, OPEN_BAR_BYTES = INSTRUMENT.itemsize, SERIES.itemsize, OPEN_BAR.itemsize


@kernel
def plan_batch(sequencer_address: int, events: int, count: int) -> None:
    """Turn events into steps until the batch is full, or a record needs the engine's attention."""
    sequencer = sequencer_at(sequencer_address, 0)
    sequencer.record_count, sequencer.event_count, sequencer.last_kind = _plan(sequencer, events, count)


@subroutine
def _plan(sequencer: Any, events: int, count: int) -> tuple[int, int, int]:
    sequencer.step_count = sequencer.new_book_count = sequencer.boundary = 0
    for output in range(sequencer.output_count):
        sequencer.row_counts[output] = 0
    market_events = 0
    for index in range(count):
        prefetch(events + (index + 4 * PREFETCH_EVENTS) * EVENT_BYTES)
        _fetch_ahead(sequencer, event_at(events, min(index + PREFETCH_EVENTS, count - 1)))
        event = event_at(events, index)
        kind = event.kind
        if _is_ordinary(sequencer, event):
            # The general path below would do the same, but take a third longer.
            _move_clock(sequencer, event.ts, sequencer.grace_ns)
            _add_tick(sequencer, event, kind, event.flags & records.IN_UTC_DAYS, True)
            market_events += 1
            continue
        traits = records.KINDS[kind]
        if not traits.is_known:
            return index, market_events, NO_SUCH_KIND
        if traits.is_market:
            if not 0 <= event.instrument < sequencer.instrument_count:
                return index, market_events, NO_SUCH_INSTRUMENT
            interruption = interruption_by(sequencer, event)
            if interruption:
                return index, market_events, interruption
        elif event.flags & records.ENDS_GAP and ends_gap(sequencer, event):
            return index, market_events, GAP_ENDS
        is_timely = traits.tells_time and advance_clock(sequencer, event)
        if sequencer.clocks and traits.tells_time:
            cause = call(sequencer.before_event, (sequencer.clocks, events + index * EVENT_BYTES))
            if cause:
                return index, market_events, min(cause, 0)
        has_due_bars = traits.tells_time and sequencer.next_due_ts <= sequencer.clock_ts
        if has_due_bars and not close_due_bars(sequencer, event):
            return index, market_events, 0
        if traits.ends_batch:
            return index + 1, market_events, kind
        if kind == records.CLOCK:
            continue
        if sequencer.step_count >= sequencer.batch_max:
            return index, market_events, 0
        is_whole = is_whole_event(event)
        market_events += is_whole and not event.flags & records.WARM_UP
        sequencer.counted[TIME_AHEAD] += is_whole and not is_timely and not _is_timeless(event)
        first_step = sequencer.step_count
        if kind == records.BAR:
            _add_bar(sequencer, event, is_timely)
        elif kind == records.TRADE or kind == records.QUOTE:
            _add_tick(sequencer, event, kind, event.flags, is_timely)
        elif kind == records.LEVEL:
            _add_level(sequencer, event, is_timely, is_whole)
        elif kind == records.ORDER:
            fetch_order_ahead(sequencer, event_at(events, min(index + PREFETCH_EVENTS, count - 1)))
            _add_order(sequencer, event, is_timely)
        elif kind == records.BANDS or kind == records.IMBALANCE:
            _add_status(sequencer, event, is_timely)
        elif kind == records.CELL:
            _add_cell(sequencer, event, is_timely)
        else:
            return index, market_events, NO_SUCH_KIND
        if sequencer.clocks:
            call(
                sequencer.after_event, (sequencer.clocks, events + index * EVENT_BYTES, first_step, is_timely)
            )
        if event.ts - sequencer.grace_ns < sequencer.idle_until_ts and early_end(sequencer, event):
            for step_index in range(first_step, sequencer.step_count):
                doubt_rows(sequencer, step_index)
    return count, market_events, 0


@subroutine
def _is_ordinary(sequencer: Any, event: Any) -> bool:
    """A timely trade or quote that closes no bar, and that the batch has room for."""
    return bool(
        (event.kind == records.TRADE or event.kind == records.QUOTE)
        and not event.flags & records.WARM_UP
        and is_believed(event)
        and not sequencer.gap_open_until_ts | sequencer.clocks
        and event.ts - sequencer.grace_ns >= sequencer.idle_until_ts
        and max(sequencer.clock_ts, event.ts - sequencer.grace_ns) < sequencer.next_due_ts
        and sequencer.step_count < sequencer.batch_max
        and 0 <= event.instrument < sequencer.instrument_count
    )


@subroutine
def _fetch_ahead(sequencer: Any, event: Any) -> None:
    """A whole market's records do not fit the nearest caches."""
    prefetch_to_write(sequencer.steps + (sequencer.step_count + PREFETCH_EVENTS) * STEP_BYTES)
    prefetch(
        sequencer.kept_trades + (sequencer.trade_count + PREFETCH_EVENTS & TRADES_KEPT - 1) * KEPT_TRADE_BYTES
    )
    prefetch(sequencer.instruments + event.instrument * INSTRUMENT_BYTES)
    trader = event.instrument * (event.kind == records.TRADE)
    prefetch(sequencer.series + trader * sequencer.length_count * SERIES_BYTES)
    prefetch(sequencer.traders + trader * TRADER_BYTES)
    bar = (
        sequencer.bars
        + (interval_at(sequencer.intervals, 0).place * sequencer.instruments_max + trader) * OPEN_BAR_BYTES
    )
    prefetch(bar)
    prefetch(bar + OPEN_BAR_BYTES - 1)


@subroutine
def advance_clock(sequencer: Any, event: Any) -> bool:
    """Returns whether the event's time is believed."""
    if event.kind == records.END:
        for index in range(sequencer.place_count):
            if due_at(sequencer.due, index).due_ts != NEVER:
                sequencer.clock_ts = max(sequencer.clock_ts, due_at(sequencer.due, index).due_ts)
        return True
    if not is_believed(event):
        return False
    # Even without a grace, a bar must not close the interval that it ends: other symbols' bars are to come.
    is_bar_end = event.kind == records.BAR or (event.kind == records.CLOCK and event[records.IS_BAR_END] != 0)
    clock_ts = sequencer.clock_ts
    _move_clock(sequencer, event.ts, max(sequencer.grace_ns, int(is_bar_end)))
    # A vendor's history can get ahead of a stalled stream, as the idle clock can.
    is_off_stream = event.kind == records.CLOCK or event.flags & (records.WARM_UP | records.STAND_IN)
    if event.flags & records.RELAYED:
        sequencer.idle_from_ts = event.ts - int(event.values[records.IDLE_FROM])
        sequencer.idle_until_ts = event.ts - int(event.values[records.IDLE_UNTIL])
    elif is_off_stream and sequencer.clock_ts > clock_ts:
        if clock_ts != sequencer.idle_until_ts:
            sequencer.idle_from_ts = clock_ts
        sequencer.idle_until_ts = sequencer.clock_ts
    return True


@subroutine
def _move_clock(sequencer: Any, ts: int, grace_ns: int) -> None:
    sequencer.greatest_ts = max(sequencer.greatest_ts, ts)
    sequencer.clock_ts = max(sequencer.clock_ts, ts - grace_ns)


@subroutine
def _is_timeless(event: Any) -> bool:
    return bool(event.kind == records.LEVEL and event[records.IS_TIME_BORROWED])


@subroutine
def _add_bar(sequencer: Any, event: Any, is_timely: bool) -> None:
    fault = NO_FAULT
    slot = event.instrument
    ts = _believed_ts(sequencer, event, is_timely)
    pass_bar_ends(sequencer, slot, ts - 1, event.flags)
    for length in range(sequencer.length_count):
        if not event.flags & records.STAND_IN:
            fault = max(fault, add_source_bar(sequencer, length, event, is_timely))
        elif is_timely:
            add_stand_in(sequencer, length, event)
    pass_bar_ends(sequencer, slot, ts, event.flags)
    instrument = instrument_at(sequencer.instruments, slot)
    instrument.reached_ts = max(instrument.reached_ts, ts)
    if fault != NO_FAULT and not event.flags & records.WARM_UP:
        sequencer.counted[fault] += 1


@subroutine
def _add_tick(sequencer: Any, event: Any, kind: int, event_flags: int, is_timely: bool) -> None:
    """A trade or a quote."""
    price, size = event.values[records.PRICE], event.values[records.SIZE]  # of a quote, the bid's
    ask_or_side, ask_size_or_codes = event.values[records.ASK], event.values[records.ASK_SIZE]
    instrument = instrument_at(sequencer.instruments, event.instrument)
    if kind == records.QUOTE:
        pass_bar_ends(sequencer, event.instrument, _believed_ts(sequencer, event, is_timely), event_flags)
        trigger_bit = QUOTE_EVENT
        if instrument.flags & HALTED | event.flags & (records.UNFIT | records.HALTS):
            _heed_halt(sequencer, event, event.flags, is_timely)
            if instrument.flags & HALTED | event.flags & records.UNFIT:  # the last firm one is gone too
                price = size = ask_or_side = ask_size_or_codes = nan
        instrument.flags = instrument.flags & ~CROSSED | (price > ask_or_side) * CROSSED
    elif event[records.TRADE_IDENTITY] and is_timely and is_duplicate(sequencer, event):
        sequencer.counted[DUPLICATE_TRADE] += 1
        return
    else:
        flags = _trade_flags(sequencer, event)
        trigger_bit = 1 << (flags & (ADDS_VOLUME | SETS_LAST))  # one of the four classes of trade
        ask_or_side = float(event.side)
        missed_a_bar = False
        for length in range(sequencer.length_count):
            if is_timely and length_at(sequencer.lengths, length).is_used:
                missed_a_bar |= not add_trade(sequencer, length, event, flags)
        sequencer.counted[LATE_TRADE] += missed_a_bar
        pass_bar_ends(sequencer, event.instrument, _believed_ts(sequencer, event, is_timely), event_flags)
        if instrument.flags & HALTED:
            _heed_halt(sequencer, event, flags, is_timely)
    is_late = not is_timely or event.ts < sequencer.clock_ts
    values = price, size, ask_or_side, ask_size_or_codes
    _add_event_step(sequencer, event, trigger_bit, values, event_flags, is_timely, is_late)


@rare_subroutine
def _heed_halt(sequencer: Any, tick: Any, flags: int, is_timely: bool) -> None:
    if follow_halt(sequencer, tick, flags, _believed_ts(sequencer, tick, is_timely)):
        _add_status_step(sequencer, tick, HALT_CHANGE, is_timely)


@rare_subroutine
def _add_status(sequencer: Any, event: Any, is_timely: bool) -> None:
    """Bands or an imbalance."""
    ts = _believed_ts(sequencer, event, is_timely)
    pass_bar_ends(sequencer, event.instrument, ts, event.flags)
    is_bands = event.kind == records.BANDS
    if is_bands:
        follow_halt(sequencer, event, event.flags, ts)
    _add_status_step(sequencer, event, PRICE_BANDS if is_bands else AUCTION_IMBALANCE, is_timely)


@rare_subroutine
def _add_cell(sequencer: Any, event: Any, is_timely: bool) -> None:
    pass_bar_ends(sequencer, event.instrument, _believed_ts(sequencer, event, is_timely), event.flags)
    trigger_bit = BARS_LAST_CELL if event.flags & records.ENDS_BARS_ROW else ROW_CELL
    _add_status_step(sequencer, event, trigger_bit, is_timely)


@rare_subroutine
def _add_status_step(sequencer: Any, event: Any, trigger_bit: int, is_timely: bool) -> None:
    values = event.values[0], event.values[1], event.values[2], event.values[3]
    is_late = not is_timely or event.ts < sequencer.clock_ts
    _add_event_step(sequencer, event, trigger_bit, values, event.flags, is_timely, is_late)


@subroutine
def _add_level(sequencer: Any, event: Any, is_timely: bool, ends_message: bool) -> None:
    instrument = instrument_at(sequencer.instruments, event.instrument)
    if not _has_book(sequencer, instrument, event):
        sequencer.counted[TOO_MANY_BOOKS] += ends_message
        return
    if order_table_at(sequencer.order_tables, event.instrument).is_begun:
        sequencer.counted[LEVEL_BESIDE_ORDERS] += ends_message
        return
    pass_bar_ends(sequencer, event.instrument, _believed_ts(sequencer, event, is_timely), event.flags)
    starts_snapshot = event.flags & records.STARTS_SNAPSHOT != 0
    instrument.flags &= ~(CROSSED | starts_snapshot * records.STALE_BOOK)
    is_late = (not is_timely or event.ts < sequencer.clock_ts) and not _is_timeless(event)
    values = event.values[records.PRICE], event.values[records.SIZE], float(event.side), 1.0 * starts_snapshot
    step = _add_event_step(
        sequencer, event, ends_message * BOOK_MESSAGE, values, event.flags, is_timely, is_late
    )
    step.marks |= records.OF_LEVEL
    step.place = records.SET


@subroutine
def _add_order(sequencer: Any, event: Any, is_timely: bool) -> None:
    instrument = instrument_at(sequencer.instruments, event.instrument)
    if not _has_book(sequencer, instrument, event):
        sequencer.counted[TOO_MANY_BOOKS] += 1
        return
    pass_bar_ends(sequencer, event.instrument, _believed_ts(sequencer, event, is_timely), event.flags)
    is_late = not is_timely or event.ts < sequencer.clock_ts
    instrument.flags &= ~CROSSED
    first, last = take_order(sequencer, instrument, event)
    for index in range(first[0] == NO_LEVEL, 2 - (last[0] == NO_LEVEL)):
        change, values = last if index else first
        trigger_bit = BOOK_MESSAGE if index and event.flags & records.ENDS_MESSAGE else 0
        step = _add_event_step(sequencer, event, trigger_bit, values, event.flags, is_timely, is_late)
        step.marks |= records.OF_LEVEL
        step.place = change


@subroutine
def _add_event_step(
    sequencer: Any,
    event: Any,
    trigger_bit: int,
    values: tuple[float, float, float, float],
    flags: int,
    is_timely: bool,
    is_late: bool,
) -> Any:
    ts = _believed_ts(sequencer, event, is_timely)
    instrument = instrument_at(sequencer.instruments, event.instrument)
    reached_ts = instrument.reached_ts = max(instrument.reached_ts, ts)
    step = add_step(sequencer, event.instrument, trigger_bit, ts, ts, flags)
    step.values[0], step.values[1], step.values[2], step.values[3] = values
    step.values[records.LATENESS_NS] = reached_ts - ts
    if instrument.flags & (records.STALE_BOOK | HALTED):
        if instrument.flags & records.STALE_BOOK and trigger_bit & TOP_OF_BOOK:
            step.marks |= records.INCOMPLETE
        if instrument.flags & HALTED:
            step.marks |= records.IN_HALT
    row_flags = is_late * LATE | instrument.flags
    add_rows(sequencer, step, event.ts, reached_ts, event.received_ts, NO_TIME, flags, row_flags)
    return step


@subroutine
def _believed_ts(sequencer: Any, event: Any, is_timely: bool) -> int:
    return int(event.ts if is_timely else sequencer.greatest_ts)


@subroutine
def _trade_flags(sequencer: Any, event: Any) -> int:
    flags = int(event.flags)
    if flags & records.EXTENDED_HOURS:
        opens_s, closes_s = REGULAR_HOURS_S
        if opens_s <= local_seconds(sequencer, event.ts) % DAY_S < closes_s:
            flags &= ~(SETS_LAST | SETS_HIGH_LOW)
    return flags


@subroutine
def _has_book(sequencer: Any, instrument: Any, event: Any) -> bool:
    if not instrument.has_book and sequencer.book_count < BOOKS_MAX:
        instrument.has_book = True
        ints_at(sequencer.new_books)[sequencer.new_book_count] = event.instrument
        sequencer.book_count += 1
        sequencer.new_book_count += 1
    return bool(instrument.has_book)

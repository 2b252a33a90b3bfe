"""Writing a step, and the headers of the rows that it causes."""

from typing import Any

from warptape.kernels.features.calendar import DAY_S
from warptape.kernels.native.addresses import ints_at, prefetch_to_write, row_at, step_at
from warptape.kernels.native.arrays import trailing_zeros
from warptape.kernels.native.jit import subroutine
from warptape.kernels.records import (
    AFTER_GAP,
    DATED,
    IN_UTC_DAYS,
    OF_BAR,
    ROUND_THE_CLOCK,
    ROW,
    SECOND_NS,
    UTC_SESSION,
    WARM_UP,
)
from warptape.kernels.triggers import NO_TRIGGER
from warptape.stream.sequencer.layout import instrument_at
from warptape.stream.sequencer.wall_clock import SHORTEST_DAY_NS, date_of_bar, local_seconds, session_start

PREFETCH_ROWS, ROW_BYTES = 16, ROW.itemsize


@subroutine
def add_step(sequencer: Any, slot: int, trigger_bit: int, ts: int, calendar_ts: int, event_flags: int) -> Any:
    """The bit may be 0. Returns the step, for the caller to fill its values."""
    step = step_at(sequencer.steps, sequencer.step_count)
    ints_at(sequencer.step_slots)[sequencer.step_count] = slot
    sequencer.step_count += 1
    sequencer.triggers_seen |= trigger_bit
    step.ts, step.instrument, step.marks = ts, slot, 0
    step.trigger = min(trailing_zeros(trigger_bit), NO_TRIGGER)
    if event_flags & IN_UTC_DAYS:
        step.session, step.day_s = divmod(calendar_ts // SECOND_NS, DAY_S)
        step.marks = UTC_SESSION if event_flags & ROUND_THE_CLOCK else 0
    else:
        local_s = local_seconds(sequencer, calendar_ts)
        step.session, step.day_s = sequencer.session, local_s - sequencer.session * DAY_S
    return step


@subroutine
def add_bar_step(
    sequencer: Any, slot: int, trigger_bit: int, start_ts: int, end_ts: int, event_flags: int
) -> Any:
    """On the calendar a bar stands at its start, and one of a day or longer on its own date."""
    is_of_days = end_ts - start_ts >= SHORTEST_DAY_NS
    step = add_step(sequencer, slot, trigger_bit, end_ts, start_ts, event_flags & ~(DATED * is_of_days))
    step.marks |= OF_BAR
    if is_of_days:
        date = date_of_bar(sequencer, start_ts, event_flags)
        is_of_session = step.session == date and start_ts >= session_start(sequencer, date)
        step.session, step.day_s = date, max(step.day_s, 0) if is_of_session else 0
    return step


@subroutine
def add_rows(
    sequencer: Any,
    step: Any,
    ts: int,
    seen_ts: int,
    received_ts: int,
    bar_start: int,
    event_flags: int,
    flags: int,
) -> None:
    """Give the latest step its row in each output that it triggers."""
    instrument = instrument_at(sequencer.instruments, step.instrument)
    step.marks |= instrument.marks
    for output in range(sequencer.output_count):
        row_index = -1
        if sequencer.output_triggers[output] >> step.trigger & 1 and not event_flags & WARM_UP:
            row_index = sequencer.row_counts[output]
            sequencer.row_counts[output] += 1
            place = output * sequencer.steps_max + row_index
            prefetch_to_write(sequencer.headers + (place + PREFETCH_ROWS) * ROW_BYTES)
            row = row_at(sequencer.headers, place)
            row.ts, row.received_ts, row.bar_start = ts, received_ts, bar_start
            row.known_ts = sequencer.greatest_ts
            row.seen_ts = max(seen_ts, instrument.compared_ts)
            row.instrument = step.instrument
            row.seq = instrument.seq[output]
            row.flags = flags | (instrument.gap_outputs >> output & 1) * AFTER_GAP
            instrument.seq[output] += 1
            instrument.gap_outputs &= ~(1 << output)
        ints_at(sequencer.row_indexes)[output * sequencer.steps_max + sequencer.step_count - 1] = row_index


@subroutine
def row_of(sequencer: Any, output: int, step_index: int) -> int:
    """Its index among all the outputs' headers, or -1."""
    row_index = ints_at(sequencer.row_indexes)[output * sequencer.steps_max + step_index]
    return int(output * sequencer.steps_max + row_index if row_index >= 0 else -1)


@subroutine
def flag_rows(sequencer: Any, step_index: int, flags: int) -> None:
    for output in range(sequencer.output_count):
        row = row_of(sequencer, output, step_index)
        if row >= 0:
            row_at(sequencer.headers, row).flags |= flags


@subroutine
def doubt_rows(sequencer: Any, step_index: int) -> None:
    """Give the step's rows the flags of all their columns."""
    for output in range(sequencer.output_count):
        row = row_of(sequencer, output, step_index)
        if row >= 0:
            row_at(sequencer.headers, row).flags |= sequencer.doubt_flags[output]

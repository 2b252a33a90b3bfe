"""Writing a step, and the headers of the rows that it causes."""

from typing import Any

from warptape.kernels.addresses import ints_at, longs_at, row_at, step_at
from warptape.kernels.features.calendar import DAY_S
from warptape.kernels.features.triggers import UTC_SESSION
from warptape.kernels.jit import rare_subroutine, subroutine
from warptape.kernels.records import AFTER_GAP, NO_TIME, ROUND_THE_CLOCK, SECOND_NS, WARM_UP
from warptape.stream.sequencer.layout import instrument_at


@subroutine
def local_seconds(desk: Any, ts: int) -> int:
    """The time on the exchange's wall clock."""
    if not desk.second_start_ts <= ts < desk.second_end_ts:
        _look_up_second(desk, ts // SECOND_NS)
    return int(desk.local_s)


@rare_subroutine
def _look_up_second(desk: Any, time_s: int) -> None:
    starts_s = longs_at(desk.zone_starts_s)
    while time_s >= starts_s[desk.zone + 1]:
        desk.zone += 1
    while time_s < starts_s[desk.zone] and desk.zone > 0:
        desk.zone -= 1
    desk.second_start_ts, desk.second_end_ts = time_s * SECOND_NS, (time_s + 1) * SECOND_NS
    desk.local_s = time_s + longs_at(desk.zone_offsets_s)[desk.zone]
    desk.session = (max(desk.local_s, 0) - desk.session_start_s) // DAY_S


@subroutine
def add_step(desk: Any, slot: int, moves: int, ts: int, calendar_ts: int, event_flags: int) -> Any:
    """Returns the step, for the caller to fill its values."""
    step = step_at(desk.steps, desk.step_count)
    desk.step_count += 1
    step.ts, step.instrument = ts, slot
    if event_flags & ROUND_THE_CLOCK:
        local_s = calendar_ts // SECOND_NS
        step.moves, step.local_s, step.session = moves | UTC_SESSION, local_s, local_s // DAY_S
    else:
        local_s = max(local_seconds(desk, calendar_ts), 0)
        step.moves, step.local_s, step.session = moves, local_s, desk.session
    return step


@subroutine
def add_rows(
    desk: Any, step: Any, ts: int, received_ts: int, bar_start: int, event_flags: int, flags: int
) -> None:
    """Give the latest step its row in each output that it triggers."""
    instrument = instrument_at(desk.instruments, step.instrument)
    since_ts = step.ts if bar_start == NO_TIME else bar_start
    if since_ts < max(desk.gap_until_ts, instrument.gap_until_ts):
        flags |= AFTER_GAP
    for output in range(desk.output_count):
        row_index = -1
        if step.moves & desk.output_triggers[output] and not event_flags & WARM_UP:
            row_index = desk.row_counts[output]
            desk.row_counts[output] += 1
            row = row_at(desk.headers, output * desk.steps_max + row_index)
            row.ts, row.received_ts, row.bar_start, row.known_ts = (
                ts,
                received_ts,
                bar_start,
                desk.greatest_ts,
            )
            row.instrument, row.seq = step.instrument, instrument.seq[output]
            row.flags = flags | instrument.flags | (instrument.gap_outputs >> output & 1) * AFTER_GAP
            instrument.seq[output] += 1
            instrument.gap_outputs &= ~(1 << output)
        ints_at(desk.row_indexes)[output * desk.steps_max + desk.step_count - 1] = row_index

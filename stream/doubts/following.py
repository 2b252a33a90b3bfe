"""Follows doubts through a batch's steps, once the back end has run them, and flags their rows."""

import math
from typing import Any

from warptape.kernels import records
from warptape.kernels.features import reach as kinds
from warptape.kernels.features.spec import DAY_NS
from warptape.kernels.native.addresses import (
    bytes_at,
    floats_at,
    ints_at,
    longs_at,
    prefetch,
    row_at,
    singles_at,
    step_at,
)
from warptape.kernels.native.arrays import trailing_zeros
from warptape.kernels.native.jit import kernel, rare_subroutine, subroutine
from warptape.kernels.native.stages import FINISHED
from warptape.kernels.triggers import ANY_BAR, ANY_TICK, ANY_TRADE, EVERY_STEP
from warptape.stream.doubts.layout import (
    DOUBTED,
    GROUNDS,
    IN_DOUBT,
    LOST,
    NO_GATE,
    NO_VERDICT,
    SOUND,
    STOOD_IN,
    doubted_at,
    doubts_at,
    feature_at,
    input_at,
    reach_at,
)
from warptape.stream.sequencer.layout import NEVER, instrument_at, sequencer_at
from warptape.stream.sequencer.wall_clock import session_start

EVERY_LEVEL = -1
PREFETCH_STEPS = 8
DOUBTED_BYTES = DOUBTED.itemsize


@kernel
def follow_doubts(doubts_address: int, step_count: int) -> int:
    doubts = doubts_at(doubts_address, 0)
    sequencer = sequencer_at(doubts.sequencer, 0)
    first = 0
    while first < step_count:
        _fetch_ahead(doubts, step_at(sequencer.steps, min(first + PREFETCH_STEPS, step_count - 1)))
        step = step_at(sequencer.steps, first)
        doubts.triggers_seen |= 1 << step.trigger & EVERY_STEP
        # Bars that close together pass their doubts to each other, a level at a time.
        is_shared = doubts.shared_triggers >> step.trigger & 1
        stop = _after_boundary(doubts, sequencer, first, step_count) if is_shared else first + 1
        for level in range(doubts.level_count if is_shared else 1):
            for reach in range(doubts.reach_count if is_shared else 0):
                if reach_at(doubts.reaches, reach).level == level:
                    _share(doubts, sequencer, reach, first, stop)
            for index in range(first, stop):
                _follow(doubts, sequencer, index, level if is_shared else EVERY_LEVEL)
        first = stop
    skips = bytes_at(doubts.skips)
    for index in range(step_count * doubts.gate_count):
        skips[index] = 0
    return FINISHED


@subroutine
def _fetch_ahead(doubts: Any, step: Any) -> None:
    """A whole market's numbers do not fit the nearest caches."""
    prefetch(doubts.instruments + step.instrument * DOUBTED_BYTES)
    numbers = doubts.numbers + 8 * step.instrument * GROUNDS * doubts.reach_count
    moved = doubts.moved[step.trigger]
    for first in range(0, 64, 8):  # a line of the cache at a time, and without a branch
        prefetch(numbers + 8 * first * (moved >> first & 0xFF != 0))


@rare_subroutine
def _after_boundary(doubts: Any, sequencer: Any, first: int, step_count: int) -> int:
    """The step after the last bar that closes with this one."""
    boundaries = ints_at(sequencer.boundaries)
    stop = first + 1
    while (
        stop < step_count
        and doubts.shared_triggers >> step_at(sequencer.steps, stop).trigger & 1
        and boundaries[stop] == boundaries[first]
    ):
        stop += 1
    return stop


@rare_subroutine
def _share(doubts: Any, sequencer: Any, index: int, first: int, stop: int) -> None:
    reach = reach_at(doubts.reaches, index)
    is_named = reach.kind == kinds.NAMED_SYMBOL
    for grounds in range(GROUNDS if is_named or reach.kind == kinds.ALL_SYMBOLS else 0):
        has_source = is_in_doubt = False
        for at in range(first, stop):
            step = step_at(sequencer.steps, at)
            is_source = bytes_at(doubts.sources)[step.instrument * doubts.named_count + reach.named]
            if reach.triggers >> step.trigger & 1 and (is_source or not is_named):
                _set_thresholds(doubts, sequencer, step)
                has_source = True
                is_in_doubt |= _has_doubt(doubts, _numbers(doubts, step, grounds), reach)
                is_in_doubt |= not is_named and step.ts - reach.amount < doubts.bars_lost_until_ts[grounds]
        for at in range(first, stop if is_named and doubts.verdicts else first):
            verdicts, cell = (
                bytes_at(doubts.verdicts),
                (at * doubts.named_count + reach.named) * GROUNDS + grounds,
            )
            if has_source:
                verdicts[cell] = IN_DOUBT if is_in_doubt else SOUND
            elif verdicts[cell] != NO_VERDICT:
                longs_at(doubts.shared)[grounds * doubts.reach_count + index] = verdicts[cell] == IN_DOUBT
        if has_source:
            longs_at(doubts.shared)[grounds * doubts.reach_count + index] = is_in_doubt


@subroutine
def _follow(doubts: Any, sequencer: Any, index: int, level: int) -> None:
    step = step_at(sequencer.steps, index)
    doubted = doubted_at(doubts.instruments, step.instrument)
    moved = doubts.moved[step.trigger]
    for grounds in range(GROUNDS):
        is_marked = step.marks & (records.INCOMPLETE if grounds == LOST else records.WITH_STAND_IN) != 0
        awake = doubted.awake[grounds] | (moved if is_marked or level != EVERY_LEVEL else 0)
        awake |= doubts.named_tick_bits
        if not awake:
            continue
        _set_thresholds(doubts, sequencer, step)
        numbers = _numbers(doubts, step, grounds)
        due = awake & moved
        while due:
            bit = trailing_zeros(due)
            awake &= ~(1 << bit)
            for place in range(
                bit * doubts.reaches_per_bit, min((bit + 1) * doubts.reaches_per_bit, doubts.reach_count)
            ):
                reach = reach_at(doubts.reaches, place)
                is_due = level == EVERY_LEVEL or reach.level == level
                if is_due and reach.follows_named_ticks:
                    numbers[place] = _follow_named_ticks(doubts, step, numbers, grounds, place)
                elif is_due and reach.triggers >> step.trigger & 1:
                    is_spoilt = is_marked or _is_spoilt(doubts, numbers, reach, grounds, place)
                    numbers[place] = _next_number(doubts, reach, numbers[place], is_spoilt, index)
                awake |= reach.wakes if numbers[place] else _reads_a_number(doubts, numbers, reach) << bit
            due = awake & moved & -2 << bit
        doubted.awake[grounds] = awake
        if level == EVERY_LEVEL or level == doubts.level_count - 1:
            _flag_rows(doubts, sequencer, index, numbers, grounds, awake)
        if not awake:
            _stop_watching(doubts, sequencer, step.instrument)


@rare_subroutine
def _follow_named_ticks(doubts: Any, step: Any, numbers: Any, grounds: int, place: int) -> int:
    """Whether the value that this step reads is in doubt. A bar reads the one that stood before its end."""
    reach = reach_at(doubts.reaches, place)
    until_ts = longs_at(doubts.shared + 8 * (grounds * doubts.reach_count + place))
    is_source = bytes_at(doubts.sources)[step.instrument * doubts.named_count + reach.named]
    if is_source and ANY_TICK >> step.trigger & 1:
        if _has_doubt(doubts, numbers, reach):
            until_ts[0] = NEVER
        elif until_ts[0] == NEVER:
            until_ts[0] = step.ts + int(step.values[records.LATENESS_NS])
    return int(until_ts[0] >= (step.ts if step.marks & records.OF_BAR else NEVER))


@subroutine
def _is_spoilt(doubts: Any, numbers: Any, reach: Any, grounds: int, place: int) -> bool:
    if reach.kind == kinds.NAMED_SYMBOL or reach.kind == kinds.ALL_SYMBOLS:
        return bool(longs_at(doubts.shared)[grounds * doubts.reach_count + place])
    return bool(_has_doubt(doubts, numbers, reach))


@subroutine
def _next_number(doubts: Any, reach: Any, number: int, is_spoilt: bool, step_index: int) -> int:
    if reach.kind >= kinds.DURATION:
        if is_spoilt:
            return int(max(number, doubts.thresholds[kinds.DURATION] + 1 + reach.amount))
        # A late event or a bar that is yet to close may still stand before the end of the doubt.
        threshold = doubts.thresholds[reach.kind]
        end_ts = number if reach.kind == kinds.DURATION else threshold
        return (
            0
            if number <= threshold and end_ts + doubts.grace_ns <= doubts.thresholds[kinds.DURATION]
            else number
        )
    if reach.kind != kinds.STEPS:
        return int(is_spoilt or (reach.kind == kinds.NOTHING and number > 0))
    is_skipped = reach.gate != NO_GATE and bytes_at(doubts.skips)[step_index * doubts.gate_count + reach.gate]
    return int(reach.amount if is_spoilt else number - (number > 0 and not is_skipped))


@subroutine
def _numbers(doubts: Any, step: Any, grounds: int) -> Any:
    return longs_at(doubts.numbers + 8 * (step.instrument * GROUNDS + grounds) * doubts.reach_count)


@subroutine
def _set_thresholds(doubts: Any, sequencer: Any, step: Any) -> None:
    if step.session != doubts.session:
        doubts.session = step.session
        doubts.session_start_ts = session_start(sequencer, doubts.session)
    instant = step.ts - (step.marks & records.OF_BAR != 0)
    start_ts = step.session * DAY_NS if step.marks & records.UTC_SESSION else doubts.session_start_ts
    doubts.thresholds[kinds.DURATION] = instant
    doubts.thresholds[kinds.SESSION] = start_ts if instant >= start_ts else 0
    seen = doubts.triggers_seen
    doubts.present = (
        seen | (ANY_BAR if seen & (ANY_TRADE | ANY_BAR) else 0) | EVERY_STEP & ~ANY_TICK & ~ANY_BAR
    )
    if step.ts < doubts.absent_from_ts:
        doubts.present = EVERY_STEP


@subroutine
def _has_doubt(doubts: Any, numbers: Any, reader: Any) -> bool:
    """The reader is a reach or a feature."""
    for place in range(reader.first_input, reader.input_stop):
        read = input_at(doubts.inputs, place)
        if numbers[read.reach] > doubts.thresholds[read.kind] and read.triggers & doubts.present:
            return True
    return False


@subroutine
def _reads_a_number(doubts: Any, numbers: Any, reach: Any) -> int:
    found = 0
    for place in range(reach.first_input, reach.input_stop):
        found |= numbers[input_at(doubts.inputs, place).reach]
    return int(found != 0)


@subroutine
def _flag_rows(doubts: Any, sequencer: Any, index: int, numbers: Any, grounds: int, awake: int) -> None:
    """A null needs no flag. Otherwise a column that never gets a value would flag its rows for ever."""
    for output in range(sequencer.output_count):
        row_index = ints_at(sequencer.row_indexes)[output * sequencer.steps_max + index]
        if row_index < 0:
            continue
        row = row_at(sequencer.headers, output * sequencer.steps_max + row_index)
        values = doubts.results[output] + row_index * doubts.row_bytes[output]
        place = doubts.first_feature[output]
        while place < doubts.first_feature[output + 1]:
            feature = feature_at(doubts.features, place)
            place += 1
            is_in_doubt = feature.bits & awake and _has_doubt(doubts, numbers, feature)
            if is_in_doubt and _has_value(feature, values, doubts.is_float32[output]):
                row.flags |= feature.flag if grounds == LOST else records.REPAIRED
                place = feature.next_flag


@subroutine
def _has_value(feature: Any, values: int, is_float32: int) -> bool:
    for column in range(feature.first_column, feature.first_column + feature.column_count):
        if not math.isnan(singles_at(values)[column] if is_float32 else floats_at(values)[column]):
            return True
    return False


@rare_subroutine
def _stop_watching(doubts: Any, sequencer: Any, slot: int) -> None:
    """An instrument with no doubt left costs nothing more, unless it may inherit one."""
    doubted, instrument = doubted_at(doubts.instruments, slot), instrument_at(sequencer.instruments, slot)
    is_in_gap = doubted.open_triggers[LOST] or doubted.open_triggers[STOOD_IN]
    may_inherit = doubts.shared_triggers or doubts.named_tick_bits
    if not (may_inherit or is_in_gap or doubted.awake[LOST] or doubted.awake[STOOD_IN]):
        doubts.watched_count -= instrument.marks != 0
        instrument.marks = 0

"""Flags the rows of features that began anew in the middle of a stream, until their windows have filled."""

from typing import NamedTuple

from warptape.kernels.addresses import longs_at, step_at
from warptape.kernels.jit import kernel
from warptape.kernels.records import AFTER_GAP
from warptape.kernels.stages import FINISHED
from warptape.stream.sequencer.layout import CLOCKS_MAX, desk_at, instrument_at
from warptape.stream.sequencer.steps import flag_rows


class Filling(NamedTuple):
    """What each instrument must pass through: some time, and then some steps of each of a few clocks."""

    duration_ns: int
    steps: dict[int, int]
    """By the triggers of a clock."""


@kernel
def flag_unfilled(desk_address: int, step_count: int) -> int:
    desk = desk_at(desk_address, 0)
    steps_filled = longs_at(desk.steps_filled)
    for index in range(step_count):
        step = step_at(desk.steps, index)
        instrument = instrument_at(desk.instruments, step.instrument)
        if not instrument.is_unfilled:
            continue
        is_early = step.ts <= desk.unfilled_until_ts
        is_wrong = is_unfilled = is_early
        for clock in range(CLOCKS_MAX):
            filled = steps_filled[step.instrument * CLOCKS_MAX + clock]
            if filled < desk.filling_steps[clock]:
                filled += step.moves & desk.filling_triggers[clock] != 0
                steps_filled[step.instrument * CLOCKS_MAX + clock] = min(filled, 1) if is_early else filled
                is_unfilled = True
                is_wrong |= filled > 0  # until its first step, which may never come, a feature is null
        if is_wrong:
            flag_rows(desk, index, AFTER_GAP)
        if not is_unfilled:
            instrument.is_unfilled = False
            desk.unfilled_count -= 1
    return FINISHED

"""Runs a table of instructions over a batch's steps, a chunk at a time."""

from typing import Any

import numpy as np

from warptape.kernels.cpu.grouping import STATE_BYTES_MIN, STEPS_MIN, group_steps
from warptape.kernels.cpu.instructions import INSTRUCTION, domain_at, instruction_at, member_at
from warptape.kernels.features.program import HISTORY_SLACK
from warptape.kernels.native.addresses import (
    bytes_at,
    call,
    integers,
    ints_at,
    longs_at,
    prefetch,
    record_of,
    step_at,
)
from warptape.kernels.native.jit import kernel, subroutine
from warptape.kernels.native.stages import FINISHED
from warptape.kernels.records import STEP
from warptape.kernels.triggers import NO_TRIGGER

STEP_BYTES, INSTRUCTION_BYTES = STEP.itemsize, INSTRUCTION.itemsize
TABLE = integers(
    *("steps", "step_slots", "edges", "state", "state_bytes", "steps_in_chunk", "group_starts", "order"),
    *("instructions", "instruction_count", "domains", "domain_count", "chunk_steps", "history_triggers"),
)
table_at = record_of(TABLE)


@kernel
def run_table(table_address: int, step_count: int) -> int:
    """Only the steps whose slots are between its two `edges`."""
    table = table_at(table_address, 0)
    steps, state, state_bytes = table.steps, table.state, table.state_bytes
    domains, domain_count = table.domains, table.domain_count
    chunk_steps, history_triggers = table.chunk_steps, table.history_triggers
    steps_in_chunk = bytes_at(table.steps_in_chunk)
    slots, first_slot, stop_slot = (
        ints_at(table.step_slots),
        longs_at(table.edges)[0],
        longs_at(table.edges)[1],
    )
    everything = domain_at(domains, 0)
    is_grouped = (
        step_count >= STEPS_MIN
        and state_bytes >= STATE_BYTES_MIN
        and group_steps(table.step_slots, step_count, state_bytes, table.group_starts, table.order)
    )
    order = ints_at(table.order)
    done = 0
    while done < step_count:
        members, count, present = everything.room, 0, 0
        while done < step_count and count < chunk_steps:
            index = order[done] if is_grouped else done
            step = step_at(steps, index)
            trigger = step.trigger if first_slot <= slots[index] < stop_slot else NO_TRIGGER
            if trigger != NO_TRIGGER:
                # A history is written for the whole chunk before it is read, so its slack bounds the chunk.
                if steps_in_chunk[np.uint32(step.instrument)] == HISTORY_SLACK:
                    break
                steps_in_chunk[np.uint32(step.instrument)] += history_triggers >> trigger & 1
                member = member_at(members, count)
                member.step, member.state = steps + index * STEP_BYTES, state + step.instrument * state_bytes
                member.index, member.trigger = index, trigger
                prefetch(member.state)
                present |= 1 << trigger
                count += 1
            done += 1
        for position in range(count):
            steps_in_chunk[np.uint32(step_at(member_at(members, position).step, 0).instrument)] = 0

        everything.members, everything.count, everything.present = members, count, present
        for narrower in range(1, domain_count):
            _list_members(domains, narrower, domain_at(domains, narrower))
        for line in range(table.instruction_count):
            address = table.instructions + line * INSTRUCTION_BYTES
            instruction = instruction_at(address, 0)
            domain = domain_at(domains, instruction.domain)
            if domain.count:
                call(instruction.loop, (address, domain.members, domain.count))
    return FINISHED


@subroutine
def _list_members(domains: int, index: int, domain: Any) -> None:
    """Pick a domain's steps out of the shortest list that has them all, or share that list."""
    wider = domain_at(domains, 0)
    present = domain.present = domain.mask & wider.present
    for earlier in range(1, index):
        other = domain_at(domains, earlier)
        if not present & ~other.present and other.count < wider.count:
            wider = other
    if present == wider.present:
        domain.members, domain.count = wider.members, wider.count
        return
    candidates, members, count = wider.members, domain.room, 0
    for position in range(wider.count if present else 0):
        given, kept = member_at(candidates, position), member_at(members, count)
        kept.step, kept.state, kept.index, kept.trigger = given.step, given.state, given.index, given.trigger
        count += present >> given.trigger & 1
    domain.members, domain.count = members, count

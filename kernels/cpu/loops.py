"""The loops that instructions run. Each is compiled when a program first needs it, and cached."""

from collections.abc import Callable
from functools import cache
from math import isnan, nan
from typing import Any

from warptape.kernels.codegen.binder import bind
from warptape.kernels.cpu.instructions import LOOP_SIGNATURE, MEMBER, column_at, instruction_at, member_at
from warptape.kernels.native.addresses import (
    bytes_at,
    call,
    floats_at,
    ints_at,
    longs_at,
    singles_at,
    step_at,
)
from warptape.kernels.native.jit import callback, subroutine
from warptape.kernels.native.pointers import at
from warptape.kernels.primitives import (  # noqa: F401 (cache key)
    families,
    periods,
    readings,
    recurrences,
    row_readings,
    timed,
    windows,
)
from warptape.kernels.primitives.portable import History, Primitive
from warptape.kernels.records import WATCHED

Loop = Callable[[int, int, int], None]
FLOAT32_MAX = 3.4028234663852886e38
MEMBER_BYTES = MEMBER.itemsize
ARITHMETIC_OPERANDS_MAX = 3

_PRIMITIVE_LOOP = """
def loop_of_{name}(address, members, count):
    own = instruction_at(address, 0)
    lanes, size, table = own.lanes, own.size, floats_at(own.address)
    state_offset, buffer_offset = own.state, own.buffer
    {registers}
    for member in range({members}):
        step, state = step_at(member_at(members, member).step, 0), floats_at(member_at(members, member).state)
        for lane in range({lanes}):
            index = member * lanes + lane
            {results} = {call}
            {afterwards}
"""
_REPORT_OVERFLOW = "if {}: overflows[0] = overflows[1 + member_at(members, member).index] = 1"


@cache
def compiled_loop(work: Primitive | Loop) -> Any:
    """The cache keeps it alive, for the instructions that hold its address."""
    return callback(_loop_of(work) if isinstance(work, Primitive) else work, LOOP_SIGNATURE)


def _loop_of(primitive: Primitive) -> Any:
    """Wrap a primitive, which does one step of one lane, in a loop over both."""
    registers = [f"result_{index} = floats_at(own.results[{index}])" for index in range(primitive.results)]
    if "pool" in primitive.parameters:
        registers += ["pool = floats_at(longs_at(own.address)[0])", "overflows = ints_at(own.overflows)"]
    operands = []
    for index, name in enumerate(primitive.operands):
        registers.append(f"operand_{index} = floats_at(own.operands[{index}])")
        operand = f"operand_{index}[index]"
        if primitive.parameters[name] is History:
            registers += [
                f"{field}_{index} = own.{field}[{index}]" for field in ("rings", "ring_words", "ring_shifts")
            ]
            ring = f"at(state, rings_{index} + (lane >> ring_shifts_{index}) * ring_words_{index})"
            operand = f"History({ring}, ring_words_{index} - 1, int({operand}))"
        operands.append(operand)
    bound = bind(
        primitive,
        "primitive",
        operands,
        state=lambda: f"at(state, state_offset + lane * {len(primitive.initial_state)})",
        buffer=lambda: ("at(state, buffer_offset + lane * size)", "size"),
        table=lambda: ("table", "size"),
        size=lambda: "size",
        pool="pool",
    )
    # With no need for the step, members and lanes make one long loop, which vectorises.
    is_flat = not (
        {"state", "step"} & primitive.parameters.keys() or History in primitive.parameters.values()
    )
    source = _PRIMITIVE_LOOP.format(
        name=primitive.name,
        registers="; ".join(registers),
        members=1 if is_flat else "count",
        lanes="count * lanes" if is_flat else "lanes",
        results=", ".join(f"result_{index}[index]" for index in range(primitive.results)),
        call=bound.value,
        afterwards=_REPORT_OVERFLOW.format(bound.has_overflowed) if bound.has_overflowed else "",
    )
    callees = {"primitive": primitive.function, "step_at": step_at, "has_overflowed": timed.has_overflowed}
    namespace = globals() | callees
    exec(compile(source, __file__, "exec"), namespace)
    return namespace[f"loop_of_{primitive.name}"]


def broadcast(address: int, members: int, count: int) -> None:
    own = instruction_at(address, 0)
    source = floats_at(own.operands[0])
    target = floats_at(own.results[0])
    lanes = own.lanes
    for member in range(count):
        value = source[member * own.size]
        for lane in range(lanes):
            target[member * lanes + lane] = value


def extend_history(address: int, members: int, count: int) -> None:
    own = instruction_at(address, 0)
    source = floats_at(own.operands[0])
    target = floats_at(own.results[0])
    lanes = own.lanes
    state_offset = own.state
    rings = own.rings[0]
    ring_words = own.ring_words[0]
    for member in range(count):
        state = floats_at(member_at(members, member).state)
        for lane in range(lanes):
            ring = at(state, rings + lane * ring_words)
            index = member * lanes + lane
            pushed = windows.push(ring, ring_words - 1, state[state_offset + lane], source[index])
            state[state_offset + lane] = target[index] = pushed


def hold(address: int, members: int, count: int) -> None:
    """Runs on the steps of the source and the target together, as `select` does."""
    own = instruction_at(address, 0)
    source = floats_at(own.operands[0])
    target = floats_at(own.results[0])
    lanes = own.lanes
    state_offset, source_mask, target_mask = own.state, own.source_mask, own.target_mask
    for index in range(count):
        member = member_at(members, index)
        held = at(floats_at(member.state), state_offset)
        # Trades and quotes come in no order that a processor could predict, so there is no branch on them.
        is_source, is_target = source_mask >> member.trigger & 1, target_mask >> member.trigger & 1
        latest = source if is_source else held
        if lanes == 1:
            held[0] = target[0] = latest[0]
        else:
            for lane in range(lanes * is_source):
                held[lane] = source[lane]
            for lane in range(lanes * is_target):
                target[lane] = held[lane]
        source, target = at(source, lanes * is_source), at(target, lanes * is_target)


def select(address: int, members: int, count: int) -> None:
    own = instruction_at(address, 0)
    source = floats_at(own.operands[0])
    target = floats_at(own.results[0])
    lanes = own.lanes
    source_mask, target_mask = own.source_mask, own.target_mask
    for index in range(count):
        trigger = member_at(members, index).trigger
        is_source, is_target = source_mask >> trigger & 1, target_mask >> trigger & 1
        for lane in range(lanes):
            value = source[lane]
            target[lane] = value if is_source else nan
        source, target = at(source, lanes * is_source), at(target, lanes * is_target)


def copy_ports(address: int, members: int, count: int) -> None:
    """To the ports from the operand, if there is one; and otherwise from them."""
    own = instruction_at(address, 0)
    ports = floats_at(own.address)
    is_export = own.operands[0] != 0
    register = floats_at(own.operands[0] or own.results[0])
    lanes = own.lanes
    width = own.size
    for member in range(count):
        port, held = at(ports, member_at(members, member).index * width), at(register, member * lanes)
        source, target = (held, port) if is_export else (port, held)
        for lane in range(lanes):
            target[lane] = source[lane]


def copy_state(address: int, members: int, count: int) -> None:
    """To one word of each lane's `size` from the operand, if there is one; and otherwise from that word."""
    own = instruction_at(address, 0)
    is_store = own.operands[0] != 0
    register = floats_at(own.operands[0] or own.results[0])
    lanes, state_offset, size = own.lanes, own.state, own.size
    for member in range(count):
        state = at(floats_at(member_at(members, member).state), state_offset)
        for lane in range(lanes):
            if is_store:
                state[lane * size] = register[member * lanes + lane]
            else:
                register[member * lanes + lane] = state[lane * size]


def run_feedback(address: int, members: int, count: int) -> None:
    """Runs the next `buffer` instructions, through its own record, on a run of steps at a time.

    A step reads what its instrument's last one left, so no run has an instrument twice.
    """
    own = instruction_at(address, 0)
    first = 0
    while first < count:
        stop = first + 1
        while stop < count and member_at(members, stop).state > member_at(members, stop - 1).state:
            stop += 1
        shift = 8 * first * own.lanes
        for index in range(1, own.buffer + 1):
            line = instruction_at(address, index)
            for operand in range(ARITHMETIC_OPERANDS_MAX):
                own.operands[operand] = line.operands[operand] + shift if line.operands[operand] else 0
            own.results[0], own.state, own.size = line.results[0] + shift, line.state, line.size
            call(line.loop, (address, members + first * MEMBER_BYTES, stop - first))
        first = stop


def report_skips(address: int, members: int, count: int) -> None:
    own = instruction_at(address, 0)
    skips = bytes_at(own.address)
    source = floats_at(own.operands[0])
    lanes = own.lanes
    for position in range(count):
        member = member_at(members, position)
        if step_at(member.step, 0).marks & WATCHED:
            is_null = False
            for lane in range(lanes):
                is_null |= isnan(source[position * lanes + lane])
            skips[member.index * own.size] = is_null


def write_grid(address: int, members: int, count: int) -> None:
    """`buffer` is the grid's first column, and `size` the width of a row."""
    own = instruction_at(address, 0)
    source = floats_at(own.operands[0])
    lanes = own.lanes
    width = own.size
    first_column = own.buffer
    rows = longs_at(own.rows)[0]
    row_indexes = ints_at(longs_at(own.row_indexes)[0])
    is_float32 = own.is_float32
    for member in range(count):
        row = row_indexes[member_at(members, member).index]
        for lane in range(lanes if row >= 0 else 0):
            _put(rows, is_float32, row * width + first_column + lane, source[member * lanes + lane])


def write_columns(address: int, members: int, count: int) -> None:
    """Single columns are written together, so that each row is visited once. `lanes` counts them."""
    own = instruction_at(address, 0)
    columns, column_count, width = own.address, own.lanes, own.size
    rows = longs_at(own.rows)[0]
    row_indexes = ints_at(longs_at(own.row_indexes)[0])
    is_float32 = own.is_float32
    for member in range(count):
        row = row_indexes[member_at(members, member).index]
        for index in range(column_count if row >= 0 else 0):
            column = column_at(columns, index)
            _put(rows, is_float32, row * width + column.place, floats_at(column.register)[member])


def hold_and_write_columns(address: int, members: int, count: int) -> None:
    """As `hold` and then `write_columns`, for columns that move on other steps than their rows."""
    own = instruction_at(address, 0)
    columns, column_count, width, source_mask = own.address, own.lanes, own.size, own.source_mask
    rows = longs_at(own.rows)[0]
    row_indexes = ints_at(longs_at(own.row_indexes)[0])
    is_float32 = own.is_float32
    taken = 0
    for position in range(count):
        member = member_at(members, position)
        state = floats_at(member.state)
        row = row_indexes[member.index]
        if source_mask >> member.trigger & 1:
            for index in range(column_count):
                column = column_at(columns, index)
                state[column.held] = floats_at(column.register)[taken]
            taken += 1
        for index in range(column_count if row >= 0 else 0):
            column = column_at(columns, index)
            _put(rows, is_float32, row * width + column.place, state[column.held])


@subroutine
def _put(rows: int, is_float32: int, index: int, value: float) -> None:
    if is_float32:
        singles_at(rows)[index] = value if abs(value) <= FLOAT32_MAX else nan
    else:
        floats_at(rows)[index] = value

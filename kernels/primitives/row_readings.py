"""What a feature can read of the input besides prices and sizes: trades' codes, and tables' other columns."""

from math import isnan, nan

from warptape.kernels.primitives.portable import Pointer, Step, primitive
from warptape.kernels.records import CELL_VALUE, CODES
from warptape.kernels.trade_codes import (
    CONDITION_BITS,
    CONDITION_MASK,
    CONDITIONS_MAX,
    EXCHANGE_BITS,
    EXCHANGE_MASK,
)
from warptape.kernels.triggers import ANY_CELL, ROW_CELL


@primitive()
def trade_exchange(step: Step) -> float:
    codes = 0 if isnan(step.values[CODES]) else int(step.values[CODES])
    return float((codes & EXCHANGE_MASK) - 1) if codes & EXCHANGE_MASK else nan


@primitive()
def trade_has(step: Step, condition: float) -> float:
    codes = 0 if isnan(step.values[CODES]) else int(step.values[CODES])
    found = 0.0
    for place in range(CONDITIONS_MAX):
        if codes >> EXCHANGE_BITS + place * CONDITION_BITS & CONDITION_MASK == int(condition):
            found = 1.0
    return found


@primitive(nan, 0.0)
def cell(state: Pointer, step: Step, key_found: float, key: float) -> tuple[float, float]:
    """The latest cell of the column with that key; and the same, but only at the end of its own row."""
    if ANY_CELL >> step.trigger & 1 and key_found == key:
        state[0], state[1] = step.values[CELL_VALUE], 1.0
    own = nan
    if state[1] == 1.0 and not ROW_CELL >> step.trigger & 1:
        own = state[0]
        state[1] = 0.0
    return state[0], own

"""The instruction record, and how its loop is called."""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from warptape.kernels.addresses import record_of

OPERANDS_MAX, RESULTS_MAX = 7, 3

INSTRUCTION = np.dtype(
    [
        ("loop", "i8"),  # the address of its compiled loop
        ("domain", "i8"),  # the index of the list of steps that it runs on
        ("members", "i8"),  # the address of that list
        ("lanes", "i8"),
        ("operands", "i8", (OPERANDS_MAX,)),  # addresses of registers: a float for each member and lane
        ("results", "i8", (RESULTS_MAX,)),
        ("state", "i8"),  # offsets in an instrument's state, in words
        ("buffer", "i8"),
        ("size", "i8"),
        ("address", "i8"),  # of a table, of the ports, or of the word that holds the address of the rows
        ("source_mask", "i8"),
        ("target_mask", "i8"),
        ("rings", "i8", (2,)),  # for each history that it reads or writes: its offset, ...
        ("ring_words", "i8", (2,)),  # ... its length,
        ("ring_shifts", "i8", (2,)),  # ... and the log2 of the lanes that share it
    ]
)

MEMBER = np.dtype([("step", "i8"), ("state", "i8"), ("index", "i4"), ("moves", "u4")])
"""A step in a domain's list: the addresses of its record and its instrument's state, and its index."""


instruction_at, member_at = record_of(INSTRUCTION), record_of(MEMBER)

LOOP_SIGNATURE = "void(int64, int64)"
"""The address of an instruction, and how many members its domain has."""


@intrinsic
def call_loop(_context: Any, loop: Any, instruction: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * 2)
        builder.call(builder.inttoptr(args[0], kind.as_pointer()), args[1:])

    return numba.void(numba.int64, numba.int64, numba.int64), generate

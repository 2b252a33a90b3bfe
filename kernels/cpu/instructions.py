"""The records that the interpreter and its loops share."""

import numpy as np

from warptape.kernels.native.addresses import record_of

OPERANDS_MAX, RESULTS_MAX = 7, 3

INSTRUCTION = np.dtype(
    [
        ("loop", "i8"),  # the address of its compiled loop
        ("domain", "i8"),  # the index of the list of steps that it runs on
        ("lanes", "i8"),
        ("operands", "i8", (OPERANDS_MAX,)),  # addresses of registers: a float for each member and lane
        ("results", "i8", (RESULTS_MAX,)),
        ("state", "i8"),  # offsets in an instrument's state, in words
        ("buffer", "i8"),
        ("size", "i8"),
        ("address", "i8"),  # of a table, the ports, some columns, or the word that holds the pool's address
        ("overflows", "i8"),  # of ints: whether a window overflowed at any step, then at each
        ("source_mask", "i8"),
        ("target_mask", "i8"),
        ("rows", "i8"),  # the address of the word that holds the address of an output's rows
        ("row_indexes", "i8"),  # the same for each step's index among them
        ("is_float32", "i8"),
        ("rings", "i8", (2,)),  # for each history that it reads or writes: its offset, ...
        ("ring_words", "i8", (2,)),  # ... its length,
        ("ring_shifts", "i8", (2,)),  # ... and the log2 of the lanes that share it
    ]
)

MEMBER = np.dtype([("step", "i8"), ("state", "i8"), ("index", "i4"), ("trigger", "u4")])
"""A step in a domain's list: the addresses of its record and its instrument's state, and its index."""

DOMAIN = np.dtype([("mask", "i8"), ("room", "i8"), ("present", "i8"), ("members", "i8"), ("count", "i8")])
"""A set of triggers, and the address of room for its list. Then, for the chunk in hand: those of its
triggers that fire, and its list, which another domain may share."""

COLUMN = np.dtype([("register", "i8"), ("held", "i8"), ("place", "i8")])
"""Where a column's values come from, the word of state that holds the latest, and its index in a row."""

instruction_at, member_at = record_of(INSTRUCTION), record_of(MEMBER)
domain_at, column_at = record_of(DOMAIN), record_of(COLUMN)

LOOP_SIGNATURE = "void(int64, int64, int64)"
"""The address of an instruction, the address of its domain's members, and how many there are."""

"""`column('name')`: a column of the input that is no part of its trades, quotes or bars.

A row's cells come as records of their own, just before its event, so no other event grows.
"""

import hashlib
from collections.abc import Iterable

from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.expression import Expr, Form, constant, derive, pick, source
from warptape.kernels.features.program import Program, nodes_of
from warptape.kernels.primitives import readings, row_readings
from warptape.kernels.records import COLUMN_KEY
from warptape.kernels.triggers import ANY_CELL, ANY_TRADE, BARS_LAST_CELL, TOP_OF_BOOK

_ROW_ENDS = ANY_TRADE | TOP_OF_BOOK | BARS_LAST_CELL


class ColumnKey(int):
    """Stands for a column's name in kernels and in records, where it must be exact as a float."""

    name: str


def key_of(name: str) -> ColumnKey:
    key = ColumnKey.from_bytes(hashlib.sha256(name.encode(errors="replace")).digest()[:6])
    key.name = name
    return key


def column(name: str) -> Expr:
    """It moves with the row's own event, so that `ema(column('fair') - mid, 20)` steps once a row."""
    steps, key = ANY_CELL | _ROW_ENDS, key_of(name)
    found = source(readings.field, steps, detail=COLUMN_KEY, is_never_null=True)
    results = source(row_readings.cell, steps, found, constant(key), detail=key)
    guards = frozenset({(_ROW_ENDS, pick(results, 1))})
    return derive(Form.SAMPLE, pick(results, 0), moves=_ROW_ENDS, changes=_ROW_ENDS, guards=guards)


def columns_read(program: Program) -> list[str]:
    details: Iterable[object] = (node.detail for node in nodes_of(program.phases))
    return sorted({key.name for key in details if isinstance(key, ColumnKey)})


def refuse_columns(program: Program) -> None:
    """For a run on a feed, or on its journal."""
    for name in columns_read(program):
        raise WarptapeError(
            f"column({name!r}) reads a table, and a feed has none: use it on files or frames, "
            "or serve the model that makes it under [models]"
        )

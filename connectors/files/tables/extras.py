"""A row's extra columns as CELL records, which go just before its events."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from warptape.connectors.files.reading import Blocks, pick
from warptape.connectors.files.tables import cells
from warptape.connectors.files.tables.spelling import SAMPLE_ROWS
from warptape.kernels import records
from warptape.kernels.features.extra_columns import key_of
from warptape.kernels.records import CELL, Records


def numbers(column: pa.Array, decimal_mark: str | None) -> Records:
    """As `cells.numbers`, but true and false are 1 and 0, and it may have a decimal mark of its own."""
    if not cells.is_text(column):
        is_number = pa.types.is_primitive(column.type) and not pa.types.is_temporal(column.type)
        return cells.numbers(column if is_number else cells.to_text(column), ".")
    found = cells.numbers(column, decimal_mark or cells.find_decimal_mark([column[:SAMPLE_ROWS]]))
    for value, word in enumerate(("false", "true") if np.isinf(found).any() else ()):
        found = np.where(cells.matches(cells.tidy(column), f"(?i)^{word}$"), value, found)
    return found


def with_cells(events: Records, rows: Records, given: Mapping[str, Records], is_reversed: bool) -> Records:
    """`rows` has each event's place in the columns. A table that `is_reversed` has its cells after them."""
    step = -1 if is_reversed else 1
    events, rows = events[::step], rows[::step]
    firsts = np.flatnonzero(np.diff(rows, prepend=-1))
    copies = np.ones(len(events), np.int64)
    copies[firsts] += len(given)
    joined = pick(events, np.repeat(np.arange(len(events)), copies))
    starts = firsts + len(given) * np.arange(len(firsts))
    kinds, flags = events["kind"][firsts], events["flags"][firsts] & records.IN_UTC_DAYS
    for index, (name, column) in enumerate(given.items()):
        at = starts + index
        ends_bars_row = (kinds == records.BAR) & (index == len(given) - 1)
        joined["kind"][at], joined[records.ROW_KIND][at] = CELL, kinds
        joined["flags"][at] = flags | ends_bars_row * np.uint16(records.ENDS_BARS_ROW)
        joined["values"][at, records.CELL_VALUE] = column[rows[firsts]]
        joined["values"][at, records.COLUMN_KEY] = key_of(name)
    return np.ascontiguousarray(joined[::step])


def within_their_bars(blocks: Blocks) -> Blocks:
    """Cells move to their bar's last nanosecond, as it sees only earlier ticks, even other symbols'.

    No block may end among the bars of one time.
    """
    for block in blocks:
        is_cell = block["kind"] == CELL
        instants = (np.diff(block["ts"], prepend=0) != 0).cumsum()
        block["ts"] -= is_cell
        yield pick(block, np.argsort(2 * instants - is_cell, kind="stable"))

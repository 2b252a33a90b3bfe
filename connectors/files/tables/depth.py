"""Rows that each hold the top levels of a book, or only the side of a quote that has changed."""

import numpy as np

from warptape.connectors.files.event_columns import packed
from warptape.connectors.files.reading import Blocks, pick
from warptape.connectors.files.tables.columns import of_level
from warptape.connectors.files.tables.rows import TableRows
from warptape.connectors.files.tables.values import quoted_side
from warptape.kernels import records
from warptape.kernels.native.jit import lean_kernel
from warptape.kernels.records import ASK, BID, QUOTE, Records


def snapshots(rows: TableRows, markets: Records, depth: int) -> tuple[Records, Records]:
    """Each kept row as a message that replaces the book, and the row of each of those levels."""
    sides = [quoted_side(rows, markets, *names) for names in _levels(depth)]
    prices, sizes = (np.column_stack(part) for part in zip(*sides, strict=True))
    for place, (_, size_name) in enumerate(_levels(depth)):
        rows.reject("bad_size", ~np.isnan(prices[:, place]) & np.isnan(sizes[:, place]), size_name)
    is_level = (sizes > 0) & rows.kept[:, None]
    is_given = is_level.copy()
    is_given[:, 0] |= rows.kept & ~is_level.any(axis=1)  # an empty book is one level with no side
    places, columns = np.nonzero(is_given)
    rows.fields["kind"] = records.LEVEL
    events = pick(packed(rows.events()), places)
    events["side"] = np.where(columns < depth, 1, -1) * is_level[is_given]
    events["values"][:, records.PRICE] = np.nan_to_num(prices[is_given])
    events["values"][:, records.SIZE] = np.nan_to_num(sizes[is_given])
    events["flags"][np.diff(places, prepend=-1) > 0] |= records.STARTS_SNAPSHOT
    events["flags"][np.diff(places, append=len(rows)) > 0] |= records.ENDS_MESSAGE
    return events, places


def _levels(depth: int) -> list[tuple[str, str]]:
    return [(of_level(side, n), of_level(f"{side}_size", n)) for side in ("bid", "ask") for n in range(depth)]


def with_sides_kept(blocks: Blocks, instruments_max: int) -> Blocks:
    """A quote's empty side becomes what it last was."""
    latest = np.full((instruments_max, 4), np.nan)
    for block in blocks:
        _keep_sides(block, latest)
        yield block


@lean_kernel
def _keep_sides(events: Records, latest: Records) -> None:
    for at in range(len(events)):
        if events[at]["kind"] == QUOTE:
            values, slot = events[at]["values"], events[at]["instrument"]
            for side in (BID, ASK):
                if np.isnan(values[side]):
                    values[side], values[side + 1] = latest[slot, side], latest[slot, side + 1]
                latest[slot, side], latest[slot, side + 1] = values[side], values[side + 1]

"""Lays a saved snapshot over an engine's own. Whatever the saved one does not compute stays as it is."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from warptape.kernels.features.program import Program
from warptape.kernels.records import ROW
from warptape.stream.checkpoint import Arrays, part_of
from warptape.stream.migration.bars import carry_bars, copy_fields
from warptape.stream.migration.carrying import carry_operators, packed_pool
from warptape.stream.migration.layout import Layout, layout_of
from warptape.stream.migration.meaning import Meanings
from warptape.stream.sequencer.layout import LASTING

Own = dict[str, NDArray[Any]]
_BOOKS = (
    *(f"backend/{part}/" for part in ("book", "bids", "asks", "bid_orders", "ask_orders")),
    *("sequencer/orders/", "sequencer/order_table/"),
)


def overlay(
    own: Own, saved: Arrays, program: Program, meanings: Meanings, sequencer: int, is_anew: bool
) -> None:
    """Both have their instruments in the same slots. If `is_anew`, the own state has missed all so far."""
    layout, origin = layout_of(own), layout_of(saved)
    count = min(len(own["backend/features"]), len(saved["backend/features"]))
    _carry_sequencer(own, layout, saved, origin, count, is_anew)
    align = carry_bars(
        part_of(own, "sequencer"), layout, part_of(saved, "sequencer"), origin, count, sequencer
    )
    state, pool = own["backend/features"], own["backend/pool"]
    carry_operators(
        program, meanings, state[:count], saved["backend/features"][:count], origin, len(pool), align
    )
    own["backend/pool"] = packed_pool(program, state, np.concatenate([pool, saved.get("backend/pool", [])]))
    own |= {
        name: saved[name] for name in saved if name.startswith(_BOOKS) and int(name.split("/")[2]) < count
    }
    _carry_parts(own, layout, saved, origin)
    _carry_doubts(own, layout, saved, origin, is_anew)
    for name in layout.conflaters:
        _carry_waiting_rows(own, name, layout, saved, origin, count)


def _carry_sequencer(
    own: Own, layout: Layout, saved: Arrays, origin: Layout, count: int, is_anew: bool
) -> None:
    """What is the same for any features. `seq` is not: it belongs to an epoch."""
    instruments = own["sequencer/instruments"]
    seqs = instruments["seq"].copy()
    own["sequencer/newcomer"] = instruments[count:] = saved["sequencer/newcomer"]
    copy_fields(saved["sequencer/instruments"][:count], instruments[:count])
    instruments["seq"] = seqs
    lasting, saved_lasting = (arrays["sequencer/desk"].view(LASTING) for arrays in (own, saved))
    begun_ts = saved_lasting["greatest_ts"] if is_anew else lasting["lengths_begun_ts"].copy()
    trade_count = lasting["trade_count"].copy()
    lasting[:] = saved_lasting
    lasting["lengths_begun_ts"] = begun_ts
    for name in layout.lengths.keys() & origin.lengths.keys():
        place, source = layout.lengths[name].place, origin.lengths[name].place
        lasting["lengths_begun_ts"][0, place] = saved_lasting["lengths_begun_ts"][0, source]
    if "sequencer/traders" in saved:
        own["sequencer/traders"][:count] = saved["sequencer/traders"][:count]
        own["sequencer/kept_trades"] = saved["sequencer/kept_trades"]
    else:  # version 1 kept neither trades nor each instrument's own time
        lasting["trade_count"] = trade_count
        reached_ts = instruments["reached_ts"][:count]
        reached_ts[is_anew | (reached_ts == 0)] = lasting["greatest_ts"]


def _carry_parts(own: Own, layout: Layout, saved: Arrays, origin: Layout) -> None:
    sources = {meaning: name for name, meaning in origin.parts.items()}
    for name, meaning in layout.parts.items():
        if source := sources.get(meaning):
            arrays = (each for each in saved if each == source or each.startswith(f"{source}/"))
            own |= {name + each.removeprefix(source): saved[each] for each in arrays}


def _carry_doubts(own: Own, layout: Layout, saved: Arrays, origin: Layout, is_anew: bool) -> None:
    """An operator that is left out begins in doubt."""
    own |= {name: saved[name] for name in ("doubts/lasting", "doubts/instruments")}
    for key, meaning in layout.doubts.items():
        if source := origin.doubt_of(meaning):
            own[f"doubts/{key}"] = saved.get(f"doubts/{source}", own[f"doubts/{key}"][:0])
        elif is_anew:
            del own[f"doubts/{key}"]


def _carry_waiting_rows(
    own: Own, name: str, layout: Layout, saved: Arrays, origin: Layout, count: int
) -> None:
    """Rows that wait to be conflated. Own ones are kept if the saved ones lack a column."""
    rows, columns = layout.conflaters[name]
    sources = {source: known for source, (same, known) in origin.conflaters.items() if same == rows}
    source = max(sources, key=lambda source: len(set(sources[source]) & set(columns)), default=None)
    if not source or (set(columns) - set(sources[source]) and len(own[f"{name}/header"])):
        return
    kept = saved[f"{source}/header"]["instrument"] < count
    own[f"{name}/header"] = header = np.zeros(np.count_nonzero(kept), ROW)
    header["seen_ts"] = saved[f"{source}/header"]["ts"][kept]  # for version 1
    copy_fields(saved[f"{source}/header"][kept], header)
    places = {column: place for place, column in enumerate(sources[source])}
    values = np.pad(saved[f"{source}/values"][kept], ((0, 0), (0, 1)), constant_values=np.nan)
    picked = values[:, [places.get(column, -1) for column in columns]]
    own[f"{name}/values"] = np.ascontiguousarray(picked, own[f"{name}/values"].dtype)

"""Rows as a pandas or Polars frame."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from warptape.api import replay
from warptape.api.arguments import Config, Data, read_arguments
from warptape.api.research import dataset
from warptape.kernels.array_types import Floats
from warptape.kernels.errors import WarptapeError
from warptape.research.labels.labeller import LABEL_END_TS

_TIMES = ("ts", "received_ts", "bar_start", "known_ts", LABEL_END_TS)


def frame(
    paths: Data,
    features: Mapping[str, str] | None = None,
    labels: Mapping[str, str] | None = None,
    *,
    to: Literal["pandas", "polars"] = "pandas",
    config: Config | None = None,
    output: str | None = None,
    **settings: Any,
) -> Any:
    """The rows of `replay`, or with labels those of `dataset`, as a frame. It takes their options.

    Times are timestamps, in `timezone` or else in UTC. Only features and labels are ever null, so `dropna()`
    drops just the rows that lack one.
    """
    if to not in ("pandas", "polars"):
        raise WarptapeError(f"to is {to!r}: write pandas or polars")
    try:
        library = import_module(to)
    except ImportError:
        raise WarptapeError(f"{to} is not installed: pip install {to}") from None
    given = read_arguments(config, features=features, labels=labels, **settings)
    if not given.labels:
        rows = replay(paths, features, config=config, output=output, **settings)
    elif output:
        raise WarptapeError("labels go with a configuration's first output: leave out `output`")
    else:
        rows = dataset(paths, features, labels, config=config, **{"label_end": True} | settings).read_all()
    rows = _tidied(rows, given.timezone or "UTC")
    if to == "polars":
        return library.from_arrow(rows)
    places = [place for place, kind in enumerate(rows.schema.types) if kind == pa.float64()]
    others = rows.select(sorted(set(range(rows.num_columns)) - set(places))).to_pandas()
    names, batches = rows.column_names, rows.select(places).to_batches()
    del rows
    values = _emptied_into_block(batches, len(places), len(others))
    whole = library.DataFrame(values.T, columns=[names[place] for place in places], copy=False)
    for name in others:
        whole.insert(names.index(name), name, others[name])
    return whole


def _emptied_into_block(batches: list[pa.RecordBatch], column_count: int, row_count: int) -> Floats:
    """Columns by rows. Each batch is freed once it is copied, so the rows are never in memory twice."""
    block, start = np.empty((column_count, row_count)), 0
    while batches:
        batch = batches.pop(0)
        for target, column in zip(block, batch.columns, strict=True):
            target[start : start + len(batch)] = column.to_numpy(zero_copy_only=False)
        start += len(batch)
    return block


def _tidied(rows: pa.Table, zone: str) -> pa.Table:
    columns = dict(zip(rows.column_names, rows.columns, strict=True))
    if (venues := columns["venue"]).null_count == len(rows):
        del columns["venue"]
    else:
        columns["venue"] = venues.fill_null("")
    if columns["received_ts"].null_count or not len(rows):
        del columns["received_ts"]
    for name in _TIMES:
        if name in columns and columns[name].type == pa.int64():  # a replay's feature may have such a name
            columns[name] = columns[name].cast(pa.timestamp("ns", zone))
    return pa.table(columns)

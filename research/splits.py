"""Folds of a training set in which no training label overlaps a test row's."""

from datetime import timedelta
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from warptape.kernels.array_types import Ints
from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.spec import as_written, duration_ns
from warptape.research.labels.labeller import LABEL_END_TS


def purged_splits(
    rows: Any,
    folds: int = 5,
    *,
    train: Literal["before", "around"] = "before",
    embargo: str | timedelta = "0s",
) -> list[tuple[Ints, Ints]]:
    """The positions of each fold's training and test rows, as scikit-learn's `cv` takes them.

    `rows` is a table or frame with `ts` and `label_end_ts`. Training rows come `before` the test rows, or
    from both sides of them. None has a label that comes within `embargo` of the test rows and their labels.
    """
    if train not in ("before", "around"):
        raise WarptapeError(f"train is {train!r}: write before or around")
    embargo_ns = duration_ns(as_written(embargo))
    starts_ts, ends_ts = (_times(rows, name) for name in ("ts", LABEL_END_TS))
    times = np.unique(starts_ts)
    untested = int(train == "before")
    if not isinstance(folds, int | np.integer) or not 2 <= folds + untested <= len(times):
        limits = f"from {2 - untested} to {len(times) - untested:,}"
        raise WarptapeError(f"folds is {folds!r}, but rows of {len(times):,} distinct times allow {limits}")
    splits = []
    for fold, part in enumerate(np.array_split(times, folds + untested)[untested:], 1):
        is_test = (part[0] <= starts_ts) & (starts_ts <= part[-1])
        is_clear = ends_ts < part[0] - embargo_ns
        if train == "around":
            is_clear |= starts_ts > ends_ts[is_test].max() + embargo_ns
        if not is_clear.any():
            raise WarptapeError(
                f"no row is left to train fold {fold} on: use fewer folds, or a shorter horizon or embargo"
            )
        splits.append((np.flatnonzero(is_clear), np.flatnonzero(is_test)))
    return splits


def _times(rows: Any, name: str) -> Ints:
    if name not in getattr(rows, "column_names", getattr(rows, "columns", ())):
        raise WarptapeError(
            f"the rows have no column {name}: take them from `frame`, or from `dataset` with label_end=True"
        )
    column = pa.chunked_array(rows[name])
    if column.null_count or not (pa.types.is_timestamp(column.type) or column.type == pa.int64()):
        raise WarptapeError(f"{name} must hold a timestamp, or nanoseconds since 1970, in every row")
    return np.asarray(column.cast(pa.timestamp("ns")).cast(pa.int64()))

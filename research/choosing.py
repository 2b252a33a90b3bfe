"""The best sets in a sweep's results."""

from collections.abc import Sequence
from typing import Any, Literal

import pyarrow as pa
import pyarrow.compute as pc

from warptape.kernels.errors import WarptapeError
from warptape.research.grid import METRICS

Measure = Literal["sharpe", "pnl"]


def ranked(results: pa.Table, parameters: Sequence[str], by: Measure, fold: int | None = None) -> pa.Table:
    """A row for each set, best first, with its means over the symbols. By default it is of the last fold."""
    if by not in ("sharpe", "pnl"):
        raise WarptapeError(f"by is {by!r}: write sharpe or pnl")
    if missing := [name for name in (*parameters, by) if name not in results.column_names]:
        raise WarptapeError(f"the results have no column {missing[0]}: are they from this strategy's sweep?")
    if not len(results):
        raise WarptapeError("the results have no rows")
    if "fold" in results.column_names:
        results = results.filter(pc.field("fold") == (fold or pc.max(results["fold"])))
    metrics = [name for name in results.column_names if name.removeprefix("oos_") in METRICS]
    if "symbol" in results.column_names:
        means = results.group_by(parameters, use_threads=False).aggregate(
            [(name, "mean") for name in metrics]
        )
        results = means.rename_columns({f"{name}_mean": name for name in metrics})
    return results.select([*parameters, *metrics]).sort_by([(by, "descending")])


def best_of_folds(results: pa.Table, parameters: Sequence[str], by: Measure) -> list[dict[str, Any]]:
    """For each fold, the set that was best in sample, with what it then did out of sample."""
    folds = sorted(results["fold"].unique().to_pylist()) if "fold" in results.column_names else []
    return [{"fold": fold} | ranked(results, parameters, by, fold)[:1].to_pylist()[0] for fold in folds]

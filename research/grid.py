"""A strategy's parameter sets, and the best of them in a sweep's results."""

import keyword
import math
import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from numbers import Real
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from warptape.kernels.array_types import Ints
from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.expression import Expr, constant
from warptape.kernels.features.spec import duration_ns

SETS_MAX = 50_000_000
VALUES_MAX = 1_000_000
METRICS = ("pnl", "sharpe", "max_drawdown", "trades")
_TAKEN_NAMES = (*METRICS, *(f"oos_{name}" for name in METRICS), "symbol", "fold")

Value = int | float | str
"""A number, or a duration."""

Measure = Literal["sharpe", "pnl"]


class Grid:
    """Sets are numbered as in nested loops, the last parameter innermost."""

    def __init__(self, table: Mapping[str, Any]) -> None:
        self.values = {name: _read_values(name, given) for name, given in table.items()}
        self.shape = tuple(map(len, self.values.values()))
        self.size = math.prod(self.shape)
        if self.size > SETS_MAX:
            raise WarptapeError(f"strategy.grid has {self.size:,} sets; the limit is {SETS_MAX:,}")

    def constants(self) -> dict[str, Expr]:
        """Each parameter on an axis of its own, so that equal lists still multiply."""
        found = {}
        for name, values in self.values.items():
            numbers = [duration_ns(value) if isinstance(value, str) else value for value in values]
            axis = tuple(f"{name}={value}" for value in values)
            found[name] = constant(numbers, (axis,), isinstance(values[0], str))
        return found

    def columns(self, sets: Ints) -> dict[str, pa.Array]:
        places = np.unravel_index(sets, self.shape) if self.shape else ()
        pairs = zip(self.values.items(), places, strict=True)
        return {name: pa.array(values).take(place) for (name, values), place in pairs}

    def check_set(self, chosen: Mapping[str, Any]) -> dict[str, Value]:
        """One value for each parameter, which need not be in the grid."""
        for name in chosen.keys() - self.values.keys():
            raise WarptapeError(f"{name} is not a parameter; strategy.grid has {', '.join(self.values)}")
        only = {name: values[0] for name, values in self.values.items() if len(values) == 1}
        if missing := [name for name in self.values if name not in chosen and name not in only]:
            raise WarptapeError(f"choose a value for {', '.join(missing)}, or give a sweep's results")
        found = {name: _read_values(name, [{**only, **chosen}[name]]) for name in self.values}
        if several := [name for name, values in found.items() if len(values) > 1]:
            raise WarptapeError(f"choose one value for {several[0]}, not a list")
        return {name: values[0] for name, values in found.items()}


def _read_values(name: str, given: Any) -> list[Any]:
    try:
        if not re.fullmatch(r"[A-Za-z_]\w{0,63}", name, re.ASCII) or keyword.iskeyword(name):
            raise WarptapeError("a parameter needs a name that a formula can use")
        if name in _TAKEN_NAMES:
            raise WarptapeError("the results have a column of this name; choose another")
        if isinstance(given, Mapping):
            given = _range(given)
        values = np.ravel(np.array(given, object)).tolist()
        if not values:
            raise WarptapeError("it has no values, so the grid is empty")
        if len(values) > VALUES_MAX:
            raise WarptapeError(f"it has more than {VALUES_MAX:,} values")
        if all(isinstance(value, str) for value in values):
            distinct = {duration_ns(value) for value in values}
        elif all(map(_is_number, values)):
            distinct = set(values := np.array(values).tolist())
        else:
            raise WarptapeError("write a list of numbers, a list of durations, or { start, stop, step }")
        if len(distinct) < len(values):
            raise WarptapeError("it repeats a value")
    except WarptapeError as error:
        raise WarptapeError(f"strategy.grid.{name}: {error}") from None
    return values


def _range(bounds: Mapping[str, Any]) -> list[Any]:
    """Python's range, in decimals, so that steps of 0.1 neither drift nor overshoot."""
    bounds = {"start": 0, "step": 1, **bounds}
    has_numbers = bounds.keys() == {"start", "stop", "step"} and all(map(_is_number, bounds.values()))
    if not (has_numbers and bounds["step"]):
        raise WarptapeError(
            "write a range as { start = 30, stop = 200, step = 10 }, with a step that is not 0"
        )
    start, stop, step = (Decimal(str(bounds[key])) for key in ("start", "stop", "step"))
    kind = int if isinstance(bounds["start"] + bounds["step"], int) else float
    count = min(math.ceil((stop - start) / step), VALUES_MAX + 1)
    return [kind(start + index * step) for index in range(count)]


def _is_number(value: Any) -> bool:
    is_real = isinstance(value, Real) and not isinstance(value, bool)
    return is_real and abs(value) < 2**63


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
        by_set = results.group_by(parameters, use_threads=False)
        means = by_set.aggregate([(name, "mean") for name in metrics])
        results = means.rename_columns({f"{name}_mean": name for name in metrics})
    return results.select([*parameters, *metrics]).sort_by([(by, "descending")])


def best_of_folds(results: pa.Table, parameters: Sequence[str], by: Measure) -> list[dict[str, Any]]:
    """For each fold, the set that was best in sample, with what it then did out of sample."""
    folds = sorted(results["fold"].unique().to_pylist()) if "fold" in results.column_names else []
    return [{"fold": fold} | ranked(results, parameters, by, fold)[:1].to_pylist()[0] for fold in folds]

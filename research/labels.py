"""Labels: the only values that look ahead. Rows wait here until their horizons have passed."""

import ast
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.expression import Expr
from warptape.kernels.features.parser import FormulaError, parse
from warptape.kernels.features.scope import FeatureScope
from warptape.kernels.features.spec import duration_ns
from warptape.kernels.primitives.arithmetic import TIE_TOLERANCE
from warptape.research.history import read_formula
from warptape.research.markets import Floats

Ints = NDArray[np.int64]


@dataclass(frozen=True)
class Label:
    name: str
    is_direction: bool
    series: Expr
    horizon_ns: int

    def values(self, start: Floats, end: Floats) -> Floats:
        with np.errstate(all="ignore"):
            change = end - start
            if self.is_direction:
                return np.where(
                    abs(change) <= TIE_TOLERANCE * np.maximum(abs(start), abs(end)), 0, np.sign(change)
                )
            return np.where(np.isfinite(change / start), change / start, np.nan)


def read_label(scope: FeatureScope, name: str, formula: str) -> Label:
    if not re.fullmatch(r"[A-Za-z_]\w{0,63}", name, re.ASCII):
        raise WarptapeError(
            f"label {name!r}: a name has at most 64 letters, digits and _, and no digit first"
        )
    try:
        statements = parse(formula)
    except FormulaError as error:
        raise WarptapeError(f"label {name}: {error.pointing_into(formula)}") from None
    match statements:
        case [
            ast.Expr(
                ast.Call(
                    ast.Name("forward_return" | "forward_direction" as kind),
                    [x, ast.Constant(str(horizon))],
                    [],
                )
            )
        ]:
            series = read_formula(scope, ast.unparse(x), f"label {name}")
            if series.axes or not series.moves or not duration_ns(horizon):
                raise WarptapeError(f"label {name}: it needs one series that moves, and a horizon above zero")
            return Label(name, kind == "forward_direction", series, duration_ns(horizon))
    raise WarptapeError(
        f"label {name}: write forward_return or forward_direction, as in forward_return(mid, '5m')"
    )


class Recent:
    """The values that one series has had, by instrument, from the earliest time that may still be asked."""

    def __init__(self) -> None:
        self._parts: list[tuple[NDArray[Any], ...]] = [(np.array([-1]), np.array([0]), np.array([np.nan]))]

    def add(self, slots: Ints, ts: Ints, values: Floats) -> None:
        self._parts.append((slots.astype(np.int64), ts.copy(), values.copy()))

    def tidy(self, from_ts: int) -> None:
        """Call it before `at`. Of the values up to `from_ts`, only each instrument's last is kept."""
        slots, ts, values = map(np.concatenate, zip(*self._parts, strict=True))
        order = np.lexsort((ts, slots))
        is_replaced = np.append((np.diff(slots[order]) == 0) & (ts[order][1:] <= from_ts), False)
        self._parts = [tuple(array[order[~is_replaced]] for array in (slots, ts, values))]

    def at(self, slots: Ints, ts: Ints) -> Floats:
        """The latest value of each instrument at each time."""
        ((own_slots, own_ts, values),) = self._parts
        times = np.unique(own_ts)
        own_keys, keys = (
            a * (len(times) + 1) + np.searchsorted(times, b, "right")
            for a, b in ((own_slots, own_ts), (slots, ts))
        )
        found = np.searchsorted(own_keys, keys, "right") - 1
        return np.where(own_slots[found] == slots, values[found], np.nan)


class Labeller:
    def __init__(self, labels: Sequence[Label]) -> None:
        self.series = {label.series: Recent() for label in labels}
        self.waiting_bytes = 0
        self._labels, self._horizon_ns = labels, max((label.horizon_ns for label in labels), default=0)
        self._waiting: list[tuple[pa.RecordBatch, Ints, Ints]] = []

    def add(self, rows: pa.RecordBatch, slots: Ints, known_ts: Ints) -> None:
        self._waiting.append((rows, slots.astype(np.int64), known_ts))
        self.waiting_bytes += rows.nbytes

    def release(self, settled_ts: int, is_end: bool) -> Iterator[pa.RecordBatch]:
        """The rows, in order, whose horizons end by a time up to which every series is complete."""
        for series in self.series.values():
            series.tidy(min([settled_ts, *(known_ts.min() for *_, known_ts in self._waiting)]))
        count = 0
        while count < len(self._waiting) and (
            is_end or not self._labels or self._waiting[count][2].max() + self._horizon_ns <= settled_ts
        ):
            count += 1
        if not count:
            return
        batches, *arrays = zip(*self._waiting[:count], strict=True)
        del self._waiting[:count]
        self.waiting_bytes -= sum(batch.nbytes for batch in batches)
        rows, (slots, known_ts) = pa.concat_batches(batches), map(np.concatenate, arrays)
        if self._labels:
            rows = rows.append_column("known_ts", pa.array(known_ts))
        for label in self._labels:
            series, end_ts = self.series[label.series], known_ts + label.horizon_ns
            values = label.values(series.at(slots, known_ts), series.at(slots, end_ts))
            rows = rows.append_column(
                label.name, pa.array(values, mask=np.isnan(values) | (end_ts > settled_ts))
            )
        yield rows

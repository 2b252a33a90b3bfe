"""Labels' values, for some rows whose horizons may have passed."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import numba
import numpy as np

from warptape.kernels.array_types import Floats
from warptape.kernels.features.expression import Expr
from warptape.kernels.primitives.portable import Primitive
from warptape.research.labels.formulas import Labels, Look, barriers_of
from warptape.research.labels.horizons import Stretch
from warptape.research.labels.measures import MEASURES, Touch, first_touch


def call_values(labels: Labels, operands: Floats, stretches: Mapping[Look, Stretch]) -> list[Floats]:
    """Of each call that looks ahead. `operands` are by rows, in the order of the labels' own."""
    touches: dict[tuple[Expr, ...], Touch] = {}

    def measured(call: Expr, stretch: Stretch) -> Floats:
        if not (barriers := barriers_of(call)):
            return MEASURES[call.detail.measure](stretch)
        if call.inputs not in touches:
            widths = (operands[:, labels.operands.index(x)] if x.value is None else x.value for x in barriers)
            touches[call.inputs] = first_touch(stretch, *widths)
        return getattr(touches[call.inputs], call.detail.measure)

    with np.errstate(all="ignore"):
        found = ((measured(call, stretches[look]), stretches[look]) for call, look in labels.looks.items())
        return [np.where(stretch.is_known & np.isfinite(values), values, np.nan) for values, stretch in found]


def label_values(labels: Labels, operands: Floats, calls: Floats) -> dict[str, Floats]:
    """The arithmetic around the calls, whose values are by call and row."""
    known = dict(zip([*labels.operands, *labels.looks], [*operands.T, *calls], strict=True))

    def value_of(x: Expr) -> Floats:
        if x.value is not None:
            return np.broadcast_to(x.value, len(operands))
        if x not in known:
            known[x] = _over_rows(x.op)(*map(value_of, x.inputs))
        return known[x]

    with np.errstate(all="ignore"):
        return {name: value_of(x) for name, x in labels.columns.items()}


@cache
def _over_rows(op: Primitive) -> Any:
    """The features' own arithmetic, so that ties and nulls mean the same in a label."""
    return numba.vectorize(op.function.py_func)

"""Names what an expression computes. Equal names may share state, in any program of any release."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warptape.kernels.features.compiler import digest
from warptape.kernels.features.expression import Axis, Expr, Form, lane_values
from warptape.kernels.features.intervals import FROM_1970
from warptape.kernels.features.ports import KeptRowScores, ModelScores
from warptape.kernels.features.spec import FeatureSet
from warptape.kernels.primitives import readings, recurrences
from warptape.kernels.primitives.families import BUFFERED, ITEM_WORDS
from warptape.kernels.triggers import ANY_BAR, BAR_CLASSES, BUILT_BAR, EVERY_STEP, PASSED_BAR, TAKEN_BAR

BARS = "bars "
"""Begins the name of whatever steps on bars."""
LENGTH = f"{BARS}of "
"""Begins the name of a length of bar."""
ModelVersions = Mapping[tuple[str, str], int]
"""Of each model's weights, by the names of its output and itself."""

_ONE_LENGTH = BUILT_BAR | TAKEN_BAR | PASSED_BAR


class Meanings:
    """Unlike `Expr.digest`, it is blind to names, to limits, to the order of lengths of bar and to grids."""

    def __init__(
        self, features: FeatureSet, lengths: Sequence[tuple[int, int | str]], versions: ModelVersions
    ) -> None:
        """Each of the `lengths` is a bar's, in ns, and how its intervals are counted."""
        self._calendar = features.calendar
        # The grace decides which late trades a bar has.
        self.lengths = [
            LENGTH
            + digest(length_ns, counting, features.grace_ns, counting != FROM_1970 and features.calendar)
            for length_ns, counting in lengths
        ]
        self._models = {
            (output.name, model.name): (
                versions[output.name, model.name],
                (model.mode, model.window, model.symbols, model.precision, *model.runtime_choices),
            )
            for output in features.outputs
            for model in output.models
        }
        self._grid = cache(self._find_grid)

    def of(self, x: Expr) -> str:
        lanes = self.lanes(x, x.axes)
        return lanes[0] + digest(lanes) * (len(lanes) > 1)

    def lanes(self, x: Expr, axes: Sequence[Axis]) -> list[str]:
        """For each lane of a grid that includes the expression's own."""
        return list(lane_values(replace(x, value=self._grid(x)), axes))

    def clock(self, triggers: int) -> object:
        if triggers == EVERY_STEP:
            return "every step"
        bars = []
        for index, name in enumerate(self.lengths):
            if classes := triggers >> BAR_CLASSES * index & _ONE_LENGTH:
                bars.append((name, classes))
                triggers ^= classes << BAR_CLASSES * index
        return triggers, sorted(bars)

    def _find_grid(self, x: Expr) -> NDArray[Any]:
        if x.value is not None:
            names = [digest(value, x.detail) for value in x.value.ravel().tolist()]
        else:
            inputs, detail = self._parts(x)
            own = digest(x.op.name.removesuffix("_exactly"), detail, self.clock(x.moves))
            lanes = zip(*(self.lanes(operand, x.axes) for operand in inputs), strict=True)
            names = [digest(own, lane) for lane in lanes] or [own]
            names = [BARS + name for name in names] if x.moves & ANY_BAR else names
        return np.array(names, object).reshape([len(axis) for axis in x.axes])

    def _parts(self, x: Expr) -> tuple[tuple[Expr, ...], object]:
        """The inputs and the detail that shape its state."""
        inputs = x.inputs
        if x.op in (recurrences.accumulate, recurrences.running_max) and inputs[0].op is Form.PULSE:
            return (*inputs[0].inputs, *inputs[1:]), None
        if x.op in ITEM_WORDS:
            return inputs[:-1], x.detail  # the last is the limit of its memory
        if x.op in (recurrences.accumulate, recurrences.running_max, recurrences.vpin, *BUFFERED):
            return inputs, None  # a buffer is as long as the grid's longest lane needs
        if x.op in (Form.PULSE, readings.fires):
            return inputs, self.clock(x.detail)
        if x.op in (readings.session, readings.local_seconds):
            return inputs, self._calendar
        if x.op is readings.as_of_end:
            return inputs[:1], self.lengths[length_kept_by(x)]
        if isinstance(x.detail, KeptRowScores):
            return inputs, ("of kept rows", self._models[x.detail.output, x.detail.model])
        if isinstance(x.detail, ModelScores):
            return inputs, self._models[x.detail.output, x.detail.model]
        return inputs, x.detail


def length_kept_by(as_of_end: Expr) -> int:
    """The index of the length of bar at whose ends it keeps a value."""
    assert as_of_end.inputs[1].value is not None
    return int(as_of_end.inputs[1].value)

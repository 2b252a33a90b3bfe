"""Keeps a bar's row, and all that steps at its close, clear of the ticks that come after its end.

Seen from a bar, ticks move once: each tick feature is read as it stood at the bar's end. So an operator
that reads both ticks and bars steps there on bars alone.
"""

from functools import cache

import numpy as np

from warptape.kernels import triggers
from warptape.kernels.features.expression import Expr, Form, ambient, constant, derive, rebuilt
from warptape.kernels.primitives import arithmetic, readings


class AsOf:
    """Rewrites whole expressions, once they have been read. Doing so twice changes nothing."""

    def __init__(self, length_index: int, closes_at_once: bool) -> None:
        """A bar that a trade closes has no later ticks to keep clear of."""
        self._length_index, self._closes_at_once = length_index, closes_at_once
        self._closes = triggers.bar_close(length_index)
        self.in_tick_rows = cache(self._in_tick_rows)
        self._at_close = cache(self._seen_from_bar)

    def in_bar_rows(self, x: Expr) -> Expr:
        return self._at_close(self.in_tick_rows(x))

    def in_any_rows(self, x: Expr) -> Expr:
        """For an output that has rows of ticks and of the vendor's bars."""
        x = self.in_tick_rows(x)
        if not x.moves or x.changes == self._closes:
            return x
        if self._is_of_ticks(x):
            return self._as_of_end(x)
        at_close = derive(Form.SAMPLE, self._at_close(x), moves=self._closes, changes=self._closes)
        return derive(arithmetic.where, ambient(readings.fires, detail=self._closes), at_close, x)

    def _in_tick_rows(self, x: Expr) -> Expr:
        """Only a sample or a host operation can read ticks and yet step on bars alone."""
        is_at_close = x.op in (Form.SAMPLE, Form.HOST_OP) and x.moves == self._closes
        inputs = tuple(map(self.in_bar_rows if is_at_close else self.in_tick_rows, x.inputs))
        return x if inputs == x.inputs else rebuilt(x, inputs)

    def _seen_from_bar(self, x: Expr) -> Expr:
        if not x.moves & triggers.ANY_TICK:
            return x
        if x.op is Form.PULSE and not x.moves & self._closes:
            return constant(np.nan)
        # Arithmetic on a grid comes afterwards, so that one value is kept and not one for each lane.
        if self._is_of_ticks(x) and not (x.axes and x.is_arithmetic):
            return derive(Form.SAMPLE, self._as_of_end(x), moves=0, changes=self._closes)
        return rebuilt(
            x,
            tuple(map(self._at_close, x.inputs)),
            detail=x.detail & self._closes if x.op is Form.PULSE else x.detail,
            moves=x.moves & self._closes,
            changes=x.changes if x.changes == triggers.EVERY_STEP else self._closes,
        )

    def _is_of_ticks(self, x: Expr) -> bool:
        """A model that steps on every event counts as one, though a vendor's bar moves it too."""
        return not x.moves & triggers.built_bar(self._length_index)

    def _as_of_end(self, x: Expr) -> Expr:
        if self._closes_at_once:
            return x
        length = constant(self._length_index)
        return derive(readings.as_of_end, x, length, moves=triggers.BAR_END, changes=triggers.EVERY_STEP)

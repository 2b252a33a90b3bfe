"""What the two sides of a feature that spans feeds have in common."""

from functools import partial

from warptape.kernels.array_types import Floats, Ints
from warptape.kernels.features.reach import NAMED_SYMBOL
from warptape.kernels.records import Records
from warptape.stream.engine import Engine
from warptape.stream.results import Claim
from warptape.stream.rows import Rows
from warptape.stream.sequencer.sequencer import Plan


class SpanningEngine(Engine):
    """Each `x['NAME']` of the program has an index, which is the same in every feed's engine."""

    def _span_feeds(self) -> None:
        self._values = list(self._host_ops.others.values())
        named = [reach.operator for reach in self.program.reaches if reach.kind == NAMED_SYMBOL]
        self._doubt_places = [
            [place for place, operator in enumerate(named) if operator == host_op.meaning[0]]
            for host_op in self._host_ops.others
        ]
        self._verdicts = self.doubts.open_verdicts(len(self._backend.steps))
        self._has_closed = False
        for index, host_op in enumerate(self._host_ops.others):
            self._host_ops.amendments[host_op] = partial(self._amend, index)

    def _at_close(self, index: int, steps: Ints, is_named: Ints, values: Floats) -> Floats:
        """Of these steps, those at the places `is_named` are the symbol's own. Returns the values to use."""
        raise NotImplementedError

    def _after_doubts(self) -> None:
        """The verdicts on a batch with such steps are in."""

    def _amend(self, index: int, steps: Ints, values: Floats) -> Floats:
        self._has_closed = True
        (is_named,) = self._values[index].is_named[self._backend.steps["instrument"][steps]].nonzero()
        return self._at_close(index, steps, is_named, values)

    def _run(self, plan: Plan, claim: Claim, rest: Records) -> tuple[Rows, ...]:
        rows = super()._run(plan, claim, rest)
        if self._host_ops.amendments and self._has_closed:
            self._after_doubts()
            self._verdicts[: plan.step_count] = self._has_closed = False
        return rows

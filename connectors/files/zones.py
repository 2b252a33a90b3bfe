"""Times without a zone are read as UTC only while no result depends on their zone."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.expression import Expr
from warptape.kernels.features.intervals import FROM_OPEN
from warptape.kernels.features.needs import first_on_wall_clock
from warptape.kernels.features.program import Program
from warptape.kernels.features.spec import HOUR_NS, length_text

log = logging.getLogger(__name__)


@dataclass
class Zones:
    """What one run has learnt of its inputs' zones. It may last through several batches of them."""

    feature: str | None = None
    """One that reads sessions or local time."""
    longest_bar_ns: int = 0
    """Of those that features or rows need."""
    is_from_open: bool = False
    unzoned: str | None = None
    """The first input whose times of day state no zone."""
    zoned: str | None = None

    def depend_on(self, program: Program, features: Mapping[str, Expr] | None = None) -> Self:
        """Take in what the program's bars and features need, or its bars and the features given."""
        named = features or {name: x for output in program.outputs for name, x in output.features.items()}
        used = [length for length in program.bar_lengths if length.is_used]
        self.feature = first_on_wall_clock(named) or next(
            ("empty_bars" for each in used if each.is_filled), None
        )
        self.longest_bar_ns = max((length.length_ns for length in used), default=0)
        self.is_from_open = any(length.counting == FROM_OPEN for length in used)
        return self

    def add_zoned(self, name: str) -> None:
        self.zoned = self.zoned or name
        self._check_merge()

    def add_unzoned(self, name: str, own_bar_ns: int) -> None:
        """`own_bar_ns` is the length of the input's bars, or 0 for ticks."""
        is_first = not self.unzoned
        self.unzoned = self.unzoned or name
        if self.feature:
            raise self.refusal(f"{self.feature} depends on sessions or the time of day")
        if self.longest_bar_ns > own_bar_ns and (self.longest_bar_ns > HOUR_NS or self.is_from_open):
            raise self.refusal(f"where bars of {length_text(self.longest_bar_ns)} begin depends on it")
        self._check_merge()
        if is_first:
            log.warning("%s: times have no zone and are read as UTC; --timezone gives another", name)

    def refusal(self, reason: str) -> WarptapeError:
        return WarptapeError(
            f"{self.unzoned}: its times have no zone, and {reason}: "
            "give --timezone (timezone= in Python), such as America/New_York or UTC"
        )

    def _check_merge(self) -> None:
        if self.unzoned and self.zoned:
            others = "others in it" if self.zoned == self.unzoned else f"those of {self.zoned}"
            raise self.refusal(f"they must be put in order with {others}, which have one")

"""The lengths of bar in a program: how their intervals are laid out, and how many are open at once."""

from collections.abc import Iterable
from dataclasses import dataclass

from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.bar_rules import BarRule
from warptape.kernels.features.spec import DAY_NS, MONTH_NS, FeatureSet

# Intervals are counted ...
FROM_1970 = 0
FROM_OPEN = 1  # within each session
IN_DAYS = 2  # in sessions; whole weeks begin on Monday
IN_MONTHS = 3

GRACE_BARS_MAX = 62


@dataclass(frozen=True)
class BarLength:
    length_ns: int
    counting: int
    is_used: bool
    """Its bars are of time, and some feature or output needs them."""
    is_shared: bool
    """Features look across symbols, so all bars of an interval close together."""
    reads_ticks: bool
    """Something at its close reads tick features, which must be kept as they stood at its end."""
    is_filled: bool
    """Its intervals without a trade have bars too."""
    rule: BarRule | None
    """If trades close its bars, and they are needed."""
    clock: str
    """Names what closes them, unless they are plain bars of time."""

    @property
    def meaning(self) -> tuple[int, int | str]:
        return self.length_ns, f"{self.counting} {self.clock}" if self.clock else self.counting


def counting_of(length_ns: int, features: FeatureSet) -> int:
    if length_ns <= 0:
        raise WarptapeError("bar: the length must be above zero")
    if length_ns % MONTH_NS == 0:
        return IN_MONTHS
    if length_ns % DAY_NS == 0:
        return IN_DAYS
    return FROM_OPEN if features.bar_origin == "open" and length_ns < DAY_NS else FROM_1970


def open_bars_max(lengths: Iterable[BarLength], grace_ns: int) -> int:
    """The intervals of one length that the grace keeps open, as a power of two."""
    needed = 1
    for length in (length for length in lengths if length.is_used):
        if (bars := grace_ns // length.length_ns) > GRACE_BARS_MAX:
            raise WarptapeError(
                f"the grace is more than {GRACE_BARS_MAX} bars long: shorten it, or lengthen the bars"
            )
        # A session's start takes up to three numbers from the open; other days and months vary in length.
        spare = {FROM_1970: 0, FROM_OPEN: 3 * (grace_ns // DAY_NS + 1)}.get(length.counting, 2 + bars // 8)
        needed = max(needed, bars + 2 + spare)
    if needed > 2 * (GRACE_BARS_MAX + 2):
        raise WarptapeError("the grace is too many sessions long for bars from the open: shorten it")
    return 1 << (needed - 1).bit_length()

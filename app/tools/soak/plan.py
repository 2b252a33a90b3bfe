"""What a soak sends, and what the service must achieve."""

import math
from dataclasses import dataclass
from pathlib import Path

from warptape.connectors.simulated_market.market import SimulatedMarket
from warptape.kernels.errors import WarptapeError
from warptape.tools.simulator.faults import ENDINGS, Faults

EXTRA_TRADES = ("wild_time", "late_print")
"""Faults that each add one trade."""
EXTRA_REJECTS = ("damaged_event", "damaged_frame")
"""Faults that each add one thing to reject."""

_STRIKES = (*ENDINGS, *EXTRA_TRADES, *EXTRA_REJECTS, "oversized")
_POINTS_MAX = 1800


@dataclass(frozen=True)
class Recordings:
    paths: tuple[Path, ...]
    speed: float


@dataclass(frozen=True)
class SoakPlan:
    source: SimulatedMarket | Recordings
    market: str
    seconds: float
    faults: Faults
    stall_s: float
    """How long the service is frozen for, a quarter of the way in."""
    p99_ms_max: float | None
    clear_s_max: float

    def __post_init__(self) -> None:
        if not 0 < self.seconds < math.inf:
            raise WarptapeError("a soak's length must be above 0 seconds")
        if isinstance(self.source, Recordings) and not self.source.speed < math.inf:
            raise WarptapeError("a soak needs intended send times: give --speed a factor")
        untimeable = [name for name in self.faults.strikes if name not in _STRIKES]
        untimeable += [name for name in ("lag", "delay", "not_authorized") if getattr(self.faults, name)]
        if untimeable:
            name = untimeable[0].replace("_", "-")
            raise WarptapeError(f"a soak cannot time or count events under the fault {name}: use `simulate`")

    @property
    def interval_s(self) -> int:
        """The step of the time plots, which grows so that they keep to a bounded number of points."""
        return math.ceil(self.seconds / _POINTS_MAX)

    @property
    def has_outages(self) -> bool:
        return any(name in ENDINGS for name in self.faults.strikes)

    def burst_ends_s(self) -> list[float]:
        """When each whole burst ends, from the start."""
        if isinstance(self.source, Recordings) or not (burst_ms := self.source.schedule.burst_ms):
            return []
        ends_ms = range(burst_ms.stop, round(self.seconds * 1000) + 1, self.source.schedule.period_ms)
        return [end_ms / 1000 for end_ms in ends_ms]

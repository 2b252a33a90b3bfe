"""The length of a table's bars, which only their starts can show."""

from datetime import UTC, datetime, time
from zoneinfo import ZoneInfo

import numpy as np

from warptape.connectors.files.tables.times import DAY_NS
from warptape.kernels.records import SECOND_NS, Records

_HOUR_NS = 3600 * SECOND_NS
_COMMON_SHARE = 0.02


def infer_bar_ns(starts: Records, instruments: Records, timezone: str | None) -> int | None:
    """The step that the shortest common gaps between an instrument's bars are multiples of."""
    order = np.lexsort((starts, instruments))
    gaps = np.diff(starts[order])[np.diff(instruments[order]) == 0]
    gaps, counts = np.unique(gaps[gaps > 0], return_counts=True)
    if not len(gaps):
        return DAY_NS if len(starts) and _is_midnight(int(starts[0]), timezone) else None
    common = gaps[counts >= min(_COMMON_SHARE * counts.sum(), counts.max())]
    if common[0] >= DAY_NS - _HOUR_NS:  # daylight saving makes some days an hour short
        days = (int(common[0]) + _HOUR_NS) // DAY_NS
        return DAY_NS * (days if days > 4 else 1)  # up to four days is a long weekend
    return int(np.gcd.reduce(common[common <= 4 * common[0]]))


def _is_midnight(ts: int, timezone: str | None) -> bool:
    zones = (UTC, ZoneInfo("America/New_York"), ZoneInfo(timezone or "UTC"))
    return any(datetime.fromtimestamp(ts / SECOND_NS, zone).time() == time() for zone in zones)

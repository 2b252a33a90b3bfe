"""The length of a table's bars, which only their starts can show."""

import logging
from datetime import UTC, datetime, time
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa

from warptape.connectors.files.reading import Reading
from warptape.connectors.files.tables.cells import labels
from warptape.connectors.files.tables.table import Table
from warptape.connectors.files.tables.times import DAY_NS
from warptape.kernels.errors import WarptapeError
from warptape.kernels.records import SECOND_NS, Records

log = logging.getLogger(__name__)

_MINUTE_NS, _HOUR_NS = 60 * SECOND_NS, 3600 * SECOND_NS
_COMMON_SHARE = 0.02


def bar_length_ns(table: Table, reading: Reading, starts: Records, symbols: pa.Array | None) -> int:
    """From the table's first rows, or else as the user says."""
    instruments = np.zeros(len(starts), np.int64) if symbols is None else labels(symbols)[1]
    starts, instruments = starts[starts > 0], instruments[starts > 0]
    bar_ns = table.bar_ns or _step_ns(starts, instruments)
    if not bar_ns and table.file_name and len(starts) and _is_midnight(int(starts[0]), reading.timezone):
        bar_ns = DAY_NS
    if "window_start" in table.column_names and bar_ns < DAY_NS:
        bar_ns = min(bar_ns or _MINUTE_NS, _MINUTE_NS)  # Polygon's flat files hold minutes or days
    if not (bar_ns := bar_ns or reading.bar_ns or 0):
        raise WarptapeError(f"{table.name}: one bar for each symbol does not show their length: give --bar")
    log.info("%s: bars of %g s, timed by their starts", table.name, bar_ns / SECOND_NS)
    return bar_ns


def _step_ns(starts: Records, instruments: Records) -> int:
    """What the shortest common gaps between an instrument's bars are multiples of; 0 if there are none."""
    order = np.lexsort((starts, instruments))
    gaps = np.diff(starts[order])[np.diff(instruments[order]) == 0]
    gaps, counts = np.unique(gaps[gaps > 0], return_counts=True)
    if not len(gaps):
        return 0
    common = gaps[counts >= min(_COMMON_SHARE * counts.sum(), counts.max())]
    if common[0] >= DAY_NS - _HOUR_NS:  # daylight saving makes some days an hour short
        days = (int(common[0]) + _HOUR_NS) // DAY_NS
        return DAY_NS * (days if days > 4 else 1)  # up to four days is a long weekend
    return int(np.gcd.reduce(common[common <= 4 * common[0]]))


def _is_midnight(ts: int, timezone: str | None) -> bool:
    zones = (UTC, ZoneInfo("America/New_York"), ZoneInfo(timezone or "UTC"))
    return any(datetime.fromtimestamp(ts / SECOND_NS, zone).time() == time() for zone in zones)

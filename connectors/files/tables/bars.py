"""What only the starts of a table's bars can show: their length and their order."""

import logging
from datetime import UTC, datetime, time
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa

from warptape.connectors.files.reading import Blocks, Reading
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


def refusing_disorder(blocks: Blocks, table: Table, reading: Reading) -> Blocks:
    """Each instrument's bars must rise. Instruments may be mixed, or follow one another."""
    latest = np.zeros(reading.instruments.limit, np.int64)
    for block in blocks:
        order = np.argsort(block["instrument"], kind="stable")
        slots, starts = block["instrument"][order], block["detail"][order]
        before = np.where(np.diff(slots, prepend=-1), latest[slots], np.roll(starts, 1))
        for at in np.flatnonzero(starts <= before)[:1]:
            this, earlier = (np.datetime64(int(ts[at]), "ns").astype("M8[s]") for ts in (starts, before))
            fault = "is repeated" if starts[at] == before[at] else f"comes after that of {earlier}Z"
            raise WarptapeError(
                f"{table.name}: the bar of {reading.instruments.names[slots[at]][0]} at {this}Z {fault}; "
                "bars must be sorted by time, oldest first, with none repeated"
            )
        latest[slots] = starts
        yield block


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

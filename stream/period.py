"""The span of time that a replay gives rows for."""

from dataclasses import dataclass, replace

import numpy as np

from warptape.kernels.array_types import Mask
from warptape.kernels.features.schema import RowSchema
from warptape.kernels.features.spec import DAY_NS, HOUR_NS
from warptape.kernels.records import EASTMOST_NS, NO_TIME, TIME_MIN_NS, Records
from warptape.stream.rows import Rows

_NO_END = 1 << 62


@dataclass(frozen=True)
class Period:
    """From its start until just before its end. Earlier events move the features all the same."""

    start_ts: int = TIME_MIN_NS - 400 * DAY_NS
    end_ts: int = _NO_END
    start_day: int | None = None
    end_day: int | None = None
    """Since 1970, where a date was given. A daily bar belongs to its date, whatever its midnights' zone."""

    @property
    def read_until_ts(self) -> int:
        """With an hour for events that come late."""
        return self.end_ts + HOUR_NS + (0 if self.end_day is None else DAY_NS)

    def has_begun(self, header: Records) -> Mask:
        starts_ts = np.where(header["bar_start"] == NO_TIME, header["ts"], header["bar_start"])
        by_time = starts_ts >= self.start_ts
        if self.start_day is None:
            return by_time
        return np.where(is_of_days(header), (starts_ts + EASTMOST_NS) // DAY_NS >= self.start_day, by_time)

    def has_not_ended(self, header: Records) -> Mask:
        by_time = header["ts"] + (header["bar_start"] == NO_TIME) <= self.end_ts
        if self.end_day is None:
            return by_time
        return np.where(is_of_days(header), (header["ts"] + EASTMOST_NS) // DAY_NS <= self.end_day, by_time)

    def select(self, rows: Rows) -> Rows:
        return kept(rows, self.holds(rows))

    def for_rows(self, schema: RowSchema) -> "Period":
        """A bar that a trade closes holds its `ts`, and has no date however long it is."""
        return Period(self.start_ts, self.end_ts - 1) if schema.closes_with_trade else self

    def holds(self, rows: Rows) -> Mask:
        """A bar must lie wholly within it."""
        if self == ALL_TIME:
            return np.ones(len(rows), bool)
        period = self.for_rows(rows.schema)
        return period.has_begun(rows.header) & period.has_not_ended(rows.header)


ALL_TIME = Period()


def is_of_days(header: Records) -> Mask:
    return (header["bar_start"] != NO_TIME) & (header["ts"] - header["bar_start"] >= DAY_NS - HOUR_NS)


def kept(rows: Rows, is_kept: Mask) -> Rows:
    return rows if is_kept.all() else replace(rows, header=rows.header[is_kept], values=rows.values[is_kept])

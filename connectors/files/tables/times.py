"""Times in any usual spelling, as nanoseconds since 1970 UTC."""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import time, timedelta
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from warptape.connectors.files.tables import cells
from warptape.connectors.files.tables.cells import from_numpy, matches, tidy, to_numpy
from warptape.kernels.features.spec import DAY_NS
from warptape.kernels.records import SECOND_NS, TIME_MAX_NS, TIME_MIN_NS, Records

# What stands for a time that cannot be used.
BAD_TIME, AMBIGUOUS_TIME, SKIPPED_TIME = (TIME_MIN_NS - days * DAY_NS for days in (1, 2, 3))
TIME_FAULTS = {
    BAD_TIME: "bad_time",
    AMBIGUOUS_TIME: "ambiguous_local_time",
    SKIPPED_TIME: "skipped_local_time",
}

_EPOCH_MIN_NS = 3652 * DAY_NS  # 1980: below it, a number such as 202603101400 would pass for milliseconds
_NEAR_ZERO_NS = 370 * DAY_NS
UNITS_NS = {"s": SECOND_NS, "ms": 1_000_000, "us": 1_000, "ns": 1}
_EPOCH_BOUNDS = [ns // unit for unit in UNITS_NS.values() for ns in (_EPOCH_MIN_NS, TIME_MAX_NS)]
_EPOCH = r"^(?P<whole>\d{1,18}|[1-8]\d{18})(?:[.,](?P<fraction>\d*))?$"
_UNITS_BETWEEN_BOUNDS = np.array([0, SECOND_NS, 0, 1_000_000, 0, 1_000, 0, 1, 0])

# Libraries read each part alone. Given a whole time, they guess the order of its date and lose its offset.
_PARTS = (
    r"^(?P<date>\d{8}|\w+\W+\w+\W+\d+)"
    r"(?:[T, ]+(?P<clock>\d\d?(?::?\d\d){1,2}(?:[.,](?P<fraction>\d+))?(?: ?[AP]M)?))? ?"
    r"(?P<zone>Z|(?:UTC|GMT)?(?:[-+]\d\d(?::?\d\d){0,2})?)$"
)
# After a dash, a clock with seconds is no offset.
_JOINED_CLOCK = r"^(\d{8})(?:-|(\d{4}$|\d{6}\b))|^(\w+\W\w+\W\d+)-(\d\d:?\d\d:?\d\d)"
_BARE_FRACTION = r"^(\d{8} \d{6}) ?(\d{3}|\d{6,9})$"
_DATE_FORMATS = ["%Y %m %d", "%Y%m%d", "%Y.%m.%d", "%d.%m.%Y", "%d %b %Y", "%b %d %Y", "%Y %b %d"]
_DATE_FILLER = re.compile(r"(?<=[A-Z]{3})[A-Z]*\W+|[-/, ]+")  # a space, in those formats
_WITHIN_DIGITS = re.compile(r"(?<=\d)(?=(?:\d\d)+(?!\d))")  # where 93000 has its colons
_HALF_DAY_FORMATS = [f"%Y-%m-%d %{hour}:%M{rest}%p" for hour in "IH" for rest in (":%S", ":%S.0", "")]
_YEAR_LAST = r"^(?P<first>\d\d?)[-/](?P<second>\d\d?)[-/]\d{4}"


class TimeParser:
    """Reads one table's times. `is_day_first` is asked only about dates like 01/02/2026."""

    def __init__(self, timezone: str | None, is_day_first: Callable[[], bool | None]) -> None:
        self.saw_zone = self.saw_no_zone = False
        self.are_midnights = True
        """Whether all times so far are dates or midnights: as written, or for a count, in `timezone`."""
        self._timezone = timezone
        self._is_day_first = is_day_first

    def parse(self, column: pa.Array, dates: pa.Array | None = None) -> Records:
        """Each cell's time, or one of TIME_FAULTS. `dates` completes cells that hold only a time of day."""
        if dates is not None and (cells.is_text(column) or pa.types.is_time(column.type)):
            column = _with_dates(tidy(column), dates)
        if cells.is_text(column) or pa.types.is_decimal(column.type):
            column = self._cast(cells.to_text(column))
        return _without_stray_zeros(self._from_any_type(column))

    def _cast(self, text: pa.Array) -> pa.Array:
        """As counts or timestamps if all of it is plain counts or ISO 8601, or else unchanged."""
        kinds = [pa.int64(), pa.timestamp("ns"), pa.timestamp("ns", "UTC")]
        if self.are_midnights and matches(text[:1], "[ T]00:00").all():
            kinds.pop()  # it would lose the offsets, which say whether all are midnights
        for kind in kinds:
            with suppress(pa.ArrowInvalid):
                text[:1].cast(kind)  # a cast that fails is slow to say so
                return text.cast(kind)
        return text

    def _from_any_type(self, column: pa.Array) -> Records:
        if pa.types.is_date(column.type):
            column = column.cast(pa.timestamp("ms"))
        if pa.types.is_timestamp(column.type):
            return self._from_timestamps(column)
        if pa.types.is_floating(column.type):
            return self._zoned(_from_floats(to_numpy(column.cast(pa.float64()), np.nan)))
        if pa.types.is_integer(column.type):
            counts = to_numpy(column.cast(pa.int64(), safe=False), BAD_TIME)
            if (units := _unit_ns(counts)).all():
                return self._zoned(counts * units)
        return self._from_any_text(tidy(column))

    def _from_timestamps(self, column: pa.Array) -> Records:
        unit_ns = UNITS_NS[column.type.unit]
        counts = to_numpy(column.view(pa.int64()), BAD_TIME)
        is_in_range = (counts >= TIME_MIN_NS // unit_ns) & (counts < TIME_MAX_NS // unit_ns)
        ts = np.where(is_in_range, counts * unit_ns, BAD_TIME)
        return self._zoned(ts, column.type.tz) if column.type.tz else self._from_wall_clock(ts)

    def _zoned(self, ts: Records, zone: str | None = None) -> Records:
        self.saw_zone = self.saw_zone or bool(is_time(ts).any())
        if self.are_midnights:
            stamps = from_numpy(ts[is_time(ts) & (ts != 0)]).view(
                pa.timestamp("ns", zone or self._timezone or "UTC")
            )
            self._note_wall_clock(to_numpy(pc.local_timestamp(stamps).view(pa.int64())))
        return ts

    def _note_wall_clock(self, wall_ts: Records) -> None:
        self.are_midnights = self.are_midnights and not (wall_ts % DAY_NS).any()

    def _from_wall_clock(self, wall_ts: Records) -> Records:
        wall_ts = _without_stray_zeros(wall_ts)
        self.saw_no_zone |= bool(is_time(wall_ts).any())
        self._note_wall_clock(wall_ts)
        if not self._timezone:
            return wall_ts
        wall = from_numpy(wall_ts).view(pa.timestamp("ns"))
        assume = partial(pc.assume_timezone, wall, self._timezone)
        instants = (assume(ambiguous=end, nonexistent=end) for end in ("earliest", "latest"))
        earliest, latest = (to_numpy(each.view(pa.int64())) for each in instants)
        # For a time that the clocks skipped, Arrow gives the instants on either side of the change.
        faults = [wall_ts == BAD_TIME, latest - earliest == 1, latest != earliest]
        return np.select(faults, [BAD_TIME, SKIPPED_TIME, AMBIGUOUS_TIME], _in_range(earliest))

    def _from_any_text(self, text: pa.Array) -> Records:
        epochs = self._zoned(_from_written_epochs(text))
        if (is_count := is_time(epochs)).all():
            return epochs
        formats = _DATE_FORMATS
        if (year_last := matches(text, _YEAR_LAST)).any():
            if (is_day_first := self._is_day_first()) is None:
                advice = "may have its day or its month first: write YYYY-MM-DD, or set day_first"
                raise cells.AmbiguousCell(text, year_last, advice)
            formats = ["%d %m %Y" if is_day_first else "%m %d %Y", *formats]
        text = pc.replace_substring_regex(pc.ascii_upper(text), _JOINED_CLOCK, r"\1\3 \2\4")
        text = pc.replace_substring_regex(text, _BARE_FRACTION, r"\1.\2")
        dates, clocks, fractions, zones = pc.extract_regex(text, _PARTS).flatten()
        wall = _wall_clock(dates, clocks, formats) + _billionths(fractions).view("m8[ns]")
        wall_ts = _in_range(wall.view(np.int64))
        zoned = _in_range((wall - cells.translate(zones, _offset, "m8[ns]")).view(np.int64))
        has_zone = matches(zones, ".")
        self.saw_zone |= bool((is_time(zoned) & ~is_count).any())
        self._note_wall_clock(wall_ts[is_time(zoned)])
        written = np.where(has_zone, zoned, self._from_wall_clock(np.where(has_zone, BAD_TIME, wall_ts)))
        return np.where(is_count, epochs, written)


def day_comes_first(column: pa.Array) -> bool | None:
    """What dates like 31/01/2026 and 1/31/2026 show, if there are any."""
    parts = pc.extract_regex(tidy(column), _YEAR_LAST).flatten()
    day_first, month_first = (int((_whole(part) > 12).sum()) for part in parts)
    return None if day_first == month_first else day_first > month_first


def is_time(ts: Records) -> Records:
    """And not one of TIME_FAULTS."""
    return ts >= TIME_MIN_NS


def _in_range(ts: Records) -> Records:
    return np.where(is_time(ts) & (ts < TIME_MAX_NS), ts, BAD_TIME)


def _without_stray_zeros(ts: Records) -> Records:
    """The first instant of 1970 is what many programs write for no time, unless others are near it."""
    if ts.all() or ((ts != 0) & (abs(ts) < _NEAR_ZERO_NS)).any():
        return ts
    return np.where(ts == 0, BAD_TIME, ts)


def _with_dates(text: pa.Array, dates: pa.Array) -> pa.Array:
    days = pc.replace_substring_regex(tidy(dates), r"[ T]00:00:00\S*$", "")
    is_time_of_day = pc.match_substring_regex(text, r"^(\d\d?:\d\d|\d{4}$|\d{6}$)")
    return pc.if_else(is_time_of_day, pc.binary_join_element_wise(days, text, " "), text)


def _unit_ns(counts: Records) -> Records:
    """The unit that puts each count between 1980 and 2100, or 0. A history may begin before."""
    latest = counts.max(initial=0)
    least, most = np.digitize([counts.min(initial=TIME_MAX_NS), latest], _EPOCH_BOUNDS)
    if least == most and not np.isnan(latest):
        return _UNITS_BETWEEN_BOUNDS[most]
    gaps, unit_ns = np.diff(counts.astype(np.float64)), _UNITS_BETWEEN_BOUNDS[most]
    is_history = (
        unit_ns and ((gaps > 0).all() or (gaps < 0).all()) and abs(gaps).max() * unit_ns < _NEAR_ZERO_NS
    )
    if is_history and counts.min() >= TIME_MIN_NS // unit_ns:
        return unit_ns
    return _UNITS_BETWEEN_BOUNDS[np.digitize(counts, _EPOCH_BOUNDS)]


def _from_floats(counts: Records) -> Records:
    """A float holds today's time to a quarter of a microsecond, so a fraction is rounded to a whole one."""
    units = _unit_ns(counts)
    fraction, whole = np.modf(np.where(units, counts, 0))
    ts = whole.astype(np.int64) * units + np.rint(fraction * units / 1000).astype(np.int64) * 1000
    return np.where(units, ts, BAD_TIME)


def _from_written_epochs(text: pa.Array) -> Records:
    if matches(text, ":").all():  # the usual case, which is quick to rule out
        return np.full(len(text), BAD_TIME)
    is_grouped = pc.match_substring_regex(text, rf"^\d{{1,3}}([.,{cells.SPACES}]\d{{3}}){{3,6}}$")
    text = pc.if_else(is_grouped, pc.replace_substring_regex(text, r"\D", ""), text)
    digits, fraction = pc.extract_regex(text, _EPOCH).flatten()
    units = _unit_ns(whole := _whole(digits))
    # A spreadsheet shortens a long number to six digits and an exponent, which loses the time.
    exact_enough = pc.match_substring_regex(text, r"^\d\.\d{6,}[eE]\+?\d\d?$")
    shortened = _from_floats(to_numpy(pc.if_else(exact_enough, text, "0").cast(pa.float64())))
    return np.where(units, whole * units + _billionths(fraction) * units // SECOND_NS, shortened)


def _wall_clock(dates: pa.Array, clocks: pa.Array, date_formats: list[str]) -> Records:
    """To the second, so that few are distinct."""
    written, rows = cells.labels(dates)
    days = _datetimes([_DATE_FILLER.sub(" ", date) for date in written], date_formats).take(rows)
    clocks = pc.replace_substring_regex(clocks, r"^00?(:.*PM)", r"12\1")  # `%I` has no hour 0
    written, rows = cells.labels(pc.replace_substring_regex(clocks, r"[.,]\d+", ".0"))
    written = [clock if ":" in clock else _WITHIN_DIGITS.sub(":", clock) for clock in written]
    texts = [f"1970-01-01 {clock.replace(' ', '') or '00:00'}" for clock in written]
    return days + _datetimes(texts, ["ISO8601", *_HALF_DAY_FORMATS]).view("m8[ns]").take(rows)


def _datetimes(texts: list[str], formats: list[str]) -> Records:
    """Each by the first format that fits it, or NaT."""
    import pandas as pd  # slow to import, and not needed for clean tables

    found, written = np.full(len(texts), "NaT", "M8[ns]"), np.array(texts, object)
    for form in formats:
        unread = np.isnat(found)
        times = pd.to_datetime(written[unread], format=form, errors="coerce", cache=False)
        found[unread] = times.where((times.year > 1700) & (times.year < 2200))  # or nanoseconds overflow
    return found


def _offset(zone: str) -> timedelta | None:
    """Not by pandas, which drops the seconds of a local mean time."""
    try:
        return time.fromisoformat(f"00:00{zone.lstrip('UTCGM') or 'Z'}").utcoffset() if zone else None
    except ValueError:
        return None


def _billionths(fraction: pa.Array) -> Records:
    return _whole(pc.utf8_slice_codeunits(pc.utf8_rpad(fraction, 9, "0"), 0, 9))


def _whole(digits: pa.Array) -> Records:
    return to_numpy(pc.utf8_lpad(digits, 1, "0").cast(pa.int64()))

"""What only the times of a table's bars can show: their length, their order and their revisions."""

import logging
from dataclasses import dataclass
from datetime import UTC, datetime, time
from typing import Literal
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa

from warptape.connectors.files.reading import Blocks, Reading, join, pick
from warptape.connectors.files.tables.cells import is_text, labels, matches, tidy
from warptape.connectors.files.tables.columns import names_an_end
from warptape.connectors.files.tables.spelling import SAMPLE_ROWS, Columns
from warptape.connectors.files.tables.table import Match, Table
from warptape.connectors.files.tables.times import TimeParser, is_time
from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.spec import DAY_NS, HOUR_NS, MONTH_NS, WEEK_NS, bar_length_ns, length_text
from warptape.kernels.native.jit import lean_kernel
from warptape.kernels.records import BAR, BAR_START_TS, CELL, EASTMOST_NS, EVENT, SECOND_NS, Records

log = logging.getLogger(__name__)

_MINUTE_NS = 60 * SECOND_NS
_COMMON_SHARE = 0.02
_CLASH_SHARE_MAX = 0.2
_CHANCE_MAX = 0.01
_MONDAY, _TUESDAY = 4, 5  # days since 1970, modulo 7


@dataclass(frozen=True)
class TableBars:
    length_ns: int
    is_dated: bool
    """They last a day or longer, and their starts are written as dates or midnights."""
    follows_calendar: bool = False
    """Weeks begin on Monday and months on the first, whichever day a holiday leaves as their stamp."""
    stamp: Literal["start", "end", "last day", "close"] = "start"
    """What their times are. The last two are for bars of a day or longer: a date, and a time on that date."""

    def bounds(self, stamps: Records) -> tuple[Records, Records]:
        """The bars' starts and ends. A week or month is known only when it is over."""
        if self.stamp != "start":
            return self._bounds_from_ends(stamps)
        if self.length_ns % MONTH_NS and not self.follows_calendar:
            return stamps, stamps + self.length_ns
        dates = self.dates(stamps)
        if self.length_ns == WEEK_NS:
            return stamps, stamps + WEEK_NS - (dates % 7 == _TUESDAY) * DAY_NS
        days = _days_into_month(dates)
        months = dates.astype("M8[D]").astype("M8[M]")
        stop = (months + self.length_ns // MONTH_NS).astype("M8[D]").astype(np.int64)
        if not self.follows_calendar:
            return stamps, stamps + (stop - dates + days) * DAY_NS
        return stamps - (days >= 7) * days * DAY_NS, stamps + (stop - dates) * DAY_NS

    def dates(self, starts: Records) -> Records:
        return (starts + self.is_dated * EASTMOST_NS) // DAY_NS

    def _last_dates(self, stamps: Records) -> Records:
        return self.dates(stamps) if self.stamp == "last day" else stamps // DAY_NS

    def _bounds_from_ends(self, stamps: Records) -> tuple[Records, Records]:
        ends = (
            _rounded_up(stamps, self.length_ns)
            if self.stamp == "end"
            else (self._last_dates(stamps) + 1) * DAY_NS
        )
        if self.length_ns % MONTH_NS:
            return ends - self.length_ns, ends
        dates = self.dates(ends)
        months = (dates - 1).astype("M8[D]").astype("M8[M]") + 1 - self.length_ns // MONTH_NS
        return ends - (dates - months.astype("M8[D]").astype(np.int64)) * DAY_NS, ends


def find_bars(
    table: Table,
    reading: Reading,
    match: Match,
    time_name: str,
    first: Columns,
    starts: Records,
    clock: TimeParser,
) -> TableBars:
    """From the layout, from the table's first rows, or else as the user says."""
    instruments = np.zeros(len(starts), np.int64)
    for name in first.keys() & {"symbol", "venue", "exchange"}:
        words, rows = labels(first[name])
        instruments = instruments * len(words) + rows
    opens = labels(first["open"][:SAMPLE_ROWS])[1]
    _refuse_clashes(table, instruments[:SAMPLE_ROWS], starts[:SAMPLE_ROWS], opens)
    starts, instruments = starts[is_time(starts)], instruments[is_time(starts)]
    gaps = _gaps_ns(starts, instruments)
    step_ns = _step_ns(gaps, starts)
    is_vouched = match.name in reading.own_layouts and match.layout.bar and "{" not in match.layout.bar
    bar_ns = _length_ns(table, match, match.layout.bar) if is_vouched else 0
    bar_ns = bar_ns or table.bar_ns or _stated_length_ns(table, match, first) or step_ns
    is_sparse = table.bar_ns and step_ns > bar_ns  # a thin symbol may trade once a day
    if not (is_vouched or is_sparse) and step_ns not in (0, bar_ns) and _belie(gaps, starts, step_ns, bar_ns):
        if step_ns < bar_ns or (reading.bar_ns or 1) % step_ns:
            raise WarptapeError(
                f"{table.name}: its name or its columns say that its bars are of {length_text(bar_ns)}, "
                f"but they are {length_text(step_ns)} apart, as if resampled: give their length as `bar` in "
                f"a layout under [layouts]{f', or give --bar {length_text(step_ns)}' * (step_ns > bar_ns)}"
            )
        bar_ns = step_ns  # ours are made of whole steps, so nothing depends on which it is
    if not bar_ns and table.path and len(starts) and _is_midnight(int(starts[0]), reading.timezone):
        bar_ns = DAY_NS
    if "window_start" in table.column_names and bar_ns < DAY_NS:
        bar_ns = min(bar_ns or _MINUTE_NS, _MINUTE_NS)  # flat files with this column hold minutes or days
    if not (bar_ns := bar_ns or reading.bar_ns or 0):
        raise WarptapeError(f"{table.name}: one bar for each symbol does not show their length: give --bar")
    stamp = match.layout.stamp or ("end" if names_an_end(time_name) else "start")
    log.info("%s: bars of %s, timed by their %ss", table.name, length_text(bar_ns), stamp)
    if stamp == "end":
        if bar_ns < DAY_NS or not len(starts):
            return TableBars(bar_ns, False, stamp="end")
        end = int(_rounded_up(starts[:1], bar_ns)[0])
        is_midnight = clock.are_midnights or end != starts[0] or _is_midnight(end, reading.timezone)
        is_date = clock.are_midnights and _are_dates(time_name, first["time"], clock)
        # A midnight is where a day ends, but a date or a closing time is within the bar's last day.
        return TableBars(bar_ns, True, stamp="last day" if is_date else "end" if is_midnight else "close")
    are_midnights = clock.are_midnights
    bars = TableBars(bar_ns, bar_ns >= DAY_NS and (are_midnights or _are_eastern_midnights(starts, bar_ns)))
    dates = bars.dates(starts)
    if bar_ns == WEEK_NS:
        on_calendar = dates % 7 == _MONDAY
    else:
        days = _days_into_month(dates)
        on_calendar = ((days < 7) | (days > 23)) & (bar_ns % MONTH_NS == 0)
    return TableBars(bar_ns, bars.is_dated, 2 * int(on_calendar.sum()) >= max(len(dates), 1))


def last_versions(blocks: Blocks, where: str, reading: Reading) -> Blocks:
    """Of an instrument's bars in a run of those with one end, only the last."""
    held = np.empty(0, EVENT)
    seen_in_run = np.zeros(reading.instruments.limit, np.int64)
    for block in filter(len, blocks):
        bars = join([held, block])
        is_last = np.empty(len(bars), bool)
        _mark_last_versions(bars, seen_in_run, is_last)
        if not is_last.all():
            first = bars[int(is_last.argmin())]
            bar = f"{reading.instruments.names[first['instrument']][0]} at {_text(first[BAR_START_TS])}"
            count = int((bars["kind"][~is_last] == BAR).sum())
            reading.rejects.add("revised_bar", count, f"{where} (a later bar of {bar} stands)")
            bars = pick(bars, is_last)
        others = np.flatnonzero(bars["ts"] != bars["ts"][-1])
        cut = others[-1] + 1 if len(others) else 0
        held = bars[cut:]  # the next block may revise them
        yield bars[:cut]
    yield held


@lean_kernel
def _mark_last_versions(bars: Records, seen_in_run: Records, is_last: Records) -> None:
    run = 1
    for at in range(len(bars) - 1, -1, -1):
        run += at + 1 < len(bars) and bars[at]["ts"] != bars[at + 1]["ts"]
        if bars[at]["kind"] == CELL:  # it goes with its bar
            is_last[at] = at + 1 == len(bars) or is_last[at + 1]
            continue
        is_last[at] = seen_in_run[bars[at]["instrument"]] != run
        seen_in_run[bars[at]["instrument"]] = run
    for at in range(len(bars)):
        seen_in_run[bars[at]["instrument"]] = 0


def _text(ts: int) -> str:
    return f"{np.datetime64(int(ts), 'ns').astype('M8[s]')}Z"


def _refuse_clashes(table: Table, instruments: Records, stamps: Records, opens: Records) -> None:
    """A bar's versions share its open. Many bars with one time and other opens are not versions."""
    bars = {
        (slot, ts, price)
        for slot, ts, price in zip(instruments.tolist(), stamps.tolist(), opens.tolist(), strict=True)
        if is_time(ts)
    }
    clashes = len(bars) - len({bar[:2] for bar in bars})
    if clashes > max(_CLASH_SHARE_MAX * len(bars), 1):
        raise WarptapeError(
            f"{table.name}: {clashes} of its first {len(bars)} bars share a time, but not an open: "
            "name the column that tells them apart as symbol or time under [columns]"
        )


def _stated_length_ns(table: Table, match: Match, first: Columns) -> int:
    if "bar" not in first:
        return _length_ns(table, match, match.filled(match.layout.bar))
    words, rows = labels(first["bar"])
    if len(texts := {words[row] for row in np.unique(rows)} - {""}) > 1:
        found = " and ".join(sorted(texts)[:2])
        raise WarptapeError(f"{table.name}: it has bars of several lengths, such as {found!r:.60}: split it")
    return _length_ns(table, match, "".join(texts))


def _length_ns(table: Table, match: Match, text: str) -> int:
    try:
        return bar_length_ns(match.layout.words.get("bar", {}).get(text, text)) if text else 0
    except WarptapeError as error:
        raise WarptapeError(f"{table.name}: the length of its bars: {error}") from None


def _rounded_up(ends: Records, length_ns: int) -> Records:
    """Some sources write a bar's last instant, such as 09:30:59.999."""
    unit_ns = _MINUTE_NS if length_ns % _MINUTE_NS == 0 else SECOND_NS
    short_ns = -ends % unit_ns
    return ends + short_ns * (short_ns <= unit_ns // 60)


def _are_dates(name: str, column: pa.Array, clock: TimeParser) -> bool:
    is_named_so = "date" in name.lower() and "time" not in name.lower()
    has_no_time = is_text(column) and clock.saw_no_zone and not matches(tidy(column), ":").any()
    return is_named_so or has_no_time or pa.types.is_date(column.type)


def _gaps_ns(starts: Records, instruments: Records) -> Records:
    order = np.lexsort((starts, instruments))
    gaps = np.diff(starts[order])[np.diff(instruments[order]) == 0]
    return gaps[gaps > 0]


def _belie(gaps: Records, starts: Records, step_ns: int, stated_ns: int) -> bool:
    """Whether bars of the stated length would overlap, or are too regular to be merely sparse."""
    if step_ns < stated_ns:
        return bool(np.mean(2 * gaps <= stated_ns) > 0.5)
    if step_ns < DAY_NS:
        is_regular = not (gaps % step_ns).any()
    else:
        is_regular = gaps.min() > 0.55 * step_ns and ((gaps + HOUR_NS) % DAY_NS <= 2 * HOUR_NS).all()
    coincidences = len(gaps) - 1 + (step_ns <= DAY_NS and not (starts % step_ns).any())
    return bool(is_regular and coincidences * np.log(step_ns / stated_ns) > -np.log(_CHANCE_MAX))


def _step_ns(gaps: Records, starts: Records) -> int:
    """What the shortest common gaps between an instrument's bars are multiples of; 0 if there are none."""
    if not len(gaps):
        return 0
    distinct, counts = np.unique(gaps, return_counts=True)
    common = distinct[counts >= min(_COMMON_SHARE * counts.sum(), counts.max())]
    if common[0] >= DAY_NS - HOUR_NS:  # daylight saving makes some days an hour short
        is_many = len(np.unique(starts)) > 3
        return _long_step_ns((gaps + HOUR_NS) // DAY_NS, (int(common[0]) + HOUR_NS) // DAY_NS, is_many)
    return int(np.gcd.reduce(common[common <= 4 * common[0]]))


def _long_step_ns(gaps_days: Records, shortest_days: int, has_many_dates: bool) -> int:
    """Holidays, missing rows and a short first or last bar all change the gaps between weeks and months."""

    def are_mostly_whole(unit_days: float, error_days: int) -> bool:
        units = np.maximum(np.rint(gaps_days / unit_days), 1)
        return bool(2 * np.count_nonzero(abs(gaps_days - units * unit_days) <= error_days) >= len(gaps_days))

    month_days = MONTH_NS / DAY_NS
    is_four_weeks = has_many_dates and not (gaps_days % 28).any()
    if are_mostly_whole(month_days, 5) and np.median(gaps_days) > 25 and not is_four_weeks:
        return max(round(shortest_days / month_days), 1) * MONTH_NS
    if are_mostly_whole(7, 1):
        return max(round(shortest_days / 7), 1) * WEEK_NS
    return DAY_NS * (shortest_days if shortest_days > 4 else 1)  # up to four days is a long weekend


def _are_eastern_midnights(starts: Records, bar_ns: int) -> bool:
    """Written in UTC, they fall on the eve of their dates: on Sundays, or on the last days of months."""

    def misfit_share(dates: Records) -> float:
        if not bar_ns % MONTH_NS:
            return float(np.mean(_days_into_month(dates) >= 7))
        return float(np.mean((dates - _MONDAY) % 7 >= (5 if bar_ns % WEEK_NS else 2)))

    return len(starts) > 0 and (
        misfit_share((starts + EASTMOST_NS) // DAY_NS) <= _COMMON_SHARE < misfit_share(starts // DAY_NS)
    )


def _days_into_month(dates: Records) -> Records:
    return dates - dates.astype("M8[D]").astype("M8[M]").astype("M8[D]").astype(np.int64)


def _is_midnight(ts: int, timezone: str | None) -> bool:
    zones = (UTC, ZoneInfo("America/New_York"), ZoneInfo(timezone or "UTC"))
    return any(datetime.fromtimestamp(ts / SECOND_NS, zone).time() == time() for zone in zones)

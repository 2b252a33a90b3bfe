"""From where a row stands to where its label starts, and on to where it ends."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from warptape.connectors.files.zones import Zones
from warptape.kernels.array_types import Floats, Ints, Mask
from warptape.kernels.features.spec import DAY_NS, HOUR_NS
from warptape.kernels.records import TIME_MIN_NS, Records
from warptape.research.labels.formulas import LabelSpan, Look
from warptape.research.labels.hours import CRYPTO, Hours
from warptape.research.labels.paths import Paths
from warptape.research.labels.series import WatchedSeries
from warptape.research.labels.timeline import Timeline

_MIDNIGHTS_APART_NS = 12 * HOUR_NS
"""A vendor's daily bars end at midnights that need not keep step with the exchange's."""
_NEVER = np.iinfo(np.int64).max


@dataclass(frozen=True)
class Points:
    """A point on the series for each row."""

    ts: Ints
    sessions: Ints
    values: Floats
    step_indices: Ints | None
    """Where the time alone does not say which step it is."""
    needed_ts: Ints
    """The input must reach this, or there is no value."""
    final_ts: Ints
    """Once the series is complete up to this, the value will not change."""
    is_void: Mask | bool = False
    """The market is closed then, or the series lacks that session."""

    def last_steps(self, steps: Timeline, slots: Ints) -> Ints:
        return steps.index_at(slots, self.ts) if self.step_indices is None else self.step_indices


@dataclass(frozen=True)
class Stretch:
    """The part of a series that each row's label reads."""

    start: Points
    end: Points
    is_known: Mask
    steps: Timeline
    slots: Ints
    is_of_times: bool

    @property
    def final_ts(self) -> Ints:
        return np.maximum(self.start.final_ts, self.end.final_ts)

    @cached_property
    def paths(self) -> Paths:
        """The steps after the start, and up to the end."""
        firsts, stops = (each.last_steps(self.steps, self.slots) + 1 for each in (self.start, self.end))
        return Paths(self.steps.store, self.slots, firsts, np.where(self.is_known, stops, firsts))

    @property
    def last_ts(self) -> Ints:
        """Nothing after this is read. A vendor's daily bar may end later than the horizon does."""
        last_ts = self.end.ts
        if self.end.step_indices is not None:
            step_ts = self.steps.take(self.slots, self.end.step_indices)[0]["ts"]
            last_ts = np.where(self.paths.firsts < self.paths.stops, np.maximum(last_ts, step_ts), last_ts)
        return np.where(self.is_known, last_ts, TIME_MIN_NS)


class Horizon:
    def __init__(
        self, look: Look, series: WatchedSeries, stands: Records, hours: Hours, zones: Zones
    ) -> None:
        self._look, self._series, self._hours, self._zones = look, series, hours, zones
        self._stands = stands
        self._slots = np.zeros(len(stands), np.int64) if look.symbols else stands["slot"].copy()
        self._markets = stands["market"]

    def stretch(self, step_counts: Floats, settled_ts: int, end_ts: int) -> Stretch:
        """`step_counts` are the rows' own. No label may read what happens from `end_ts` on."""
        look, steps = self._look, self._series.steps
        start = self._at(self._stands["ts"].copy(), self._stands["session"])
        if (look.delay if any(look.delay) else look.horizon).steps:
            start = self._on_own_step(start, np.nan_to_num(step_counts).astype(np.int64))
        start = self._advance(start, look.delay)
        end = self._advance(start, look.horizon)
        if look.horizon.duration_ns or look.horizon.days:
            end = self._if_open(end, settled_ts)
        reached_ts = min(settled_ts, end_ts if self._series.is_of_intervals else end_ts - 1)
        is_known = (end.needed_ts <= reached_ts) & np.logical_not(end.is_void)
        return Stretch(start, end, is_known, steps, self._slots, bool(look.series.timelike))

    def _at(self, ts: Ints, sessions: Ints) -> Points:
        return Points(ts, sessions, self._series.latest.value_at(self._slots, ts), None, ts, ts)

    def _on_own_step(self, points: Points, step_counts: Ints) -> Points:
        """Of several steps with one time, a tick's row stands on the last that it has seen."""
        steps = self._series.steps
        last = steps.index_at(self._slots, points.ts)
        earliest = steps.index_at(self._slots, points.ts - 1)
        own = (last - (steps.take(self._slots, last)[0]["count"] - step_counts)).clip(earliest, last)
        is_before_last = (
            (self._stands["is_on_its_event"] > 0) & (own < last) & (not self._series.is_of_intervals)
        )
        values = np.where(is_before_last, steps.take(self._slots, own)[0]["value"], points.values)
        return replace(points, values=values, step_indices=np.where(is_before_last, own, last))

    def _advance(self, points: Points, span: LabelSpan) -> Points:
        if span.steps:
            later = self._steps_later(points, span.steps)
        elif span.sessions or span.days:
            later = self._days_later(points, span)
        elif span.duration_ns:
            later = self._at(points.ts + span.duration_ns, points.sessions)
        else:
            return points
        needed_ts = np.maximum(later.needed_ts, points.needed_ts)
        return replace(later, needed_ts=needed_ts, is_void=later.is_void | points.is_void)

    def _steps_later(self, points: Points, count: int) -> Points:
        indices = points.last_steps(self._series.steps, self._slots)
        found, has_come = self._series.steps.take(self._slots, indices + count)
        ts = np.where(has_come, found["ts"], points.ts)
        known_ts = np.where(has_come, ts, _NEVER)
        sessions = np.where(has_come, found["session"], points.sessions)
        return Points(ts, sessions, found["value"], indices + count, known_ts, known_ts)

    def _days_later(self, points: Points, span: LabelSpan) -> Points:
        hours = self._hours
        steps = self._series.steps
        bar_ns = self._stands["bar_ns"]
        self._need_zone(self._markets != CRYPTO, "counts sessions")
        sessions = points.sessions + span.days
        if span.sessions:
            sessions = hours.sessions_later(self._markets, self._slots, points.sessions, span.sessions, steps)
        ts = hours.days_later(self._markets, points.ts, points.sessions, sessions - points.sessions)
        is_on_daily_bars = (bar_ns >= DAY_NS - HOUR_NS) & self._series.is_of_bars
        slack_ns = is_on_daily_bars * _MIDNIGHTS_APART_NS
        later = self._at(ts + slack_ns, sessions)
        # Where the series lacks that session, the last value before it would pass for a flat return.
        latest = steps.index_at(self._slots, later.ts)
        has_moved = latest > steps.index_at(self._slots, points.ts)
        is_covered = np.select(
            [bar_ns >= 2 * DAY_NS - HOUR_NS, is_on_daily_bars],
            [has_moved, has_moved & (steps.take(self._slots, latest)[0]["session"] == sessions)],
            hours.trades_in_session(self._slots, ts, sessions, steps),
        )
        final_ts = np.where(is_covered, later.final_ts, ts + DAY_NS)
        return Points(ts, sessions, later.values, latest, ts - slack_ns, final_ts, ~is_covered)

    def _if_open(self, points: Points, settled_ts: int) -> Points:
        hours, steps = self._hours, self._series.steps
        is_open = hours.trades_in_hour(self._slots, points.ts, steps)
        if not is_open.all():
            is_daily = (self._stands["bar_ns"] >= DAY_NS - HOUR_NS) & (self._look.horizon.days > 0)
            is_open |= is_daily | (self._markets == CRYPTO)
        if is_open.all():
            return points
        doubtful = np.flatnonzero(~is_open)
        ts, final_ts = points.ts[doubtful], points.final_ts.copy()
        if self._zones.unzoned:  # the series' own trades are all that is known
            self._need_zone(ts + HOUR_NS <= settled_ts, "may end while the market is closed")
            final_ts[doubtful] = ts + HOUR_NS
        else:
            is_open[doubtful], sure_ts = hours.openness(
                self._markets[doubtful], self._slots[doubtful], ts, steps
            )
            final_ts[doubtful] = np.where(is_open[doubtful], final_ts[doubtful], sure_ts)
        return replace(points, final_ts=final_ts, is_void=points.is_void | ~is_open)

    def _need_zone(self, depends: Mask, reason: str) -> None:
        if self._zones.unzoned and depends.any():
            raise self._zones.refusal(f"the label {self._look.label} {reason}")

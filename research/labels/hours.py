"""When a market is open, and which days are its sessions: as its calendar says, and whenever it trades."""

import threading
from functools import cached_property

import numpy as np

from warptape.kernels.array_types import Ints, Mask
from warptape.kernels.features import calendar
from warptape.kernels.features.calendar import DAY_S
from warptape.kernels.features.spec import DAY_NS, HOUR_NS
from warptape.kernels.native.jit import kernel
from warptape.kernels.primitives.arithmetic import DAYS_BEFORE_1970
from warptape.kernels.records import SECOND_NS
from warptape.research.labels.timeline import Store, Timeline, indices_at

_MARKETS = EXCHANGE, CRYPTO, FOREX = range(3)
_FOREX_WEEK_NS = 4 * DAY_NS + 21 * HOUR_NS
"""From Monday 00:00 UTC. The hours around it are open if they have trades."""
_FIRST_MONDAY = 4
_DAYS_MAX = 1 << 18


class Hours:
    """Each method takes arrays, with a market from the three above for each time. Any thread may call."""

    def __init__(self, calendar_name: str) -> None:
        self._calendar = calendar_name
        self._has_warned = False
        self._lock = threading.Lock()

    def days_later(self, markets: Ints, ts: Ints, sessions: Ints, days: Ints | int) -> Ints:
        """The same time on the market's wall clock."""
        later_ts = ts + days * DAY_NS
        is_local = (markets == EXCHANGE) & (ts != sessions * DAY_NS)  # a date alone is its midnight in UTC
        return later_ts + is_local * (self._offset_s(ts) - self._offset_s(later_ts)) * SECOND_NS

    def sessions_later(self, markets: Ints, slots: Ints, sessions: Ints, count: int, steps: Timeline) -> Ints:
        """The date of that session, by bisection. If none is known yet, a date beyond any holiday."""
        self._check_known(markets, sessions)
        traded_slots, traded_days = _days_with_steps(steps.store, np.unique(slots))
        of_markets, extras = np.nonzero(~self._is_session(np.array(_MARKETS)[:, None], traded_days))
        extra_days = np.unique(_day_keys(traded_slots[extras], of_markets, traded_days[extras]))

        def sessions_until(days: Ints) -> Ints:
            extra_counts = np.searchsorted(extra_days, _day_keys(slots, markets, days), "right")
            return self._sessions_until(markets, days) + extra_counts

        wanted = sessions_until(sessions) + count
        before = sessions
        after = sessions + 2 * count + 30
        while (after - before > 1).any():
            middle = (before + after) // 2
            is_reached = sessions_until(middle) >= wanted
            before, after = np.where(is_reached, before, middle), np.where(is_reached, middle, after)
        return after

    def trades_in_session(self, slots: Ints, ts: Ints, sessions: Ints, steps: Timeline) -> Mask:
        """The time lies in the session, or at its end."""
        return _has_neighbour(steps.store, slots, ts, np.ascontiguousarray(sessions))

    def trades_in_hour(self, slots: Ints, ts: Ints, steps: Timeline) -> Mask:
        """An hour runs up to its end, as a bar does."""
        return _has_neighbour(steps.store, slots, ts, None)

    def openness(self, markets: Ints, slots: Ints, ts: Ints, steps: Timeline) -> tuple[Mask, Ints]:
        """Whether the market is open, by its calendar or by trades that day; and until when those come."""
        local_s = (ts - 1) // SECOND_NS + self._offset_s(ts)
        sessions = (local_s - calendar.session_start_s(self._calendar)) // DAY_S
        with self._lock:
            hours_s = calendar.extended_hours(self._calendar).take(sessions, axis=1, mode="clip")
        opens_s, closes_s = hours_s + np.minimum(sessions, 0) * DAY_S
        is_in_hours = (markets == EXCHANGE) & (opens_s <= local_s) & (local_s < closes_s)
        self._check_known(markets, sessions)
        trades_that_day = self.trades_in_session(slots, ts, sessions, steps)
        is_open = is_in_hours & (self._is_session(markets, sessions) | trades_that_day)
        is_open |= (markets == FOREX) & ((ts - 1 - _FIRST_MONDAY * DAY_NS) % (7 * DAY_NS) < _FOREX_WEEK_NS)
        return is_open, ts + np.where(is_in_hours, DAY_NS, HOUR_NS)

    def _check_known(self, markets: Ints, sessions: Ints) -> None:
        with self._lock:
            if not self._has_warned and len(days := sessions[markets == EXCHANGE]):
                self._has_warned = calendar.warn_if_unknown(self._calendar, days.min(), days.max())

    def _offset_s(self, ts: Ints) -> Ints:
        with self._lock:  # or each thread would work them out
            starts_s, offsets_s = calendar.zone_offsets(self._calendar)
        return offsets_s[np.searchsorted(starts_s, ts // SECOND_NS, "right") - 1]

    def _is_session(self, markets: Ints, days: Ints) -> Mask:
        return self._sessions_until(markets, days) > self._sessions_until(markets, days - 1)

    def _sessions_until(self, markets: Ints, days: Ints) -> Ints:
        return self._session_counts[markets, days + DAYS_BEFORE_1970]

    @cached_property
    def _session_counts(self) -> Ints:
        """By market and date. Beyond the calendar's span, only days with trades are sessions."""
        opens, closes = (table.values for table in calendar.regular_hours(self._calendar))
        is_session = np.zeros((3, _DAYS_MAX), bool)
        is_session[EXCHANGE, : len(opens)] = closes > opens
        is_session[CRYPTO] = True
        is_session[FOREX] = (np.arange(_DAYS_MAX) - DAYS_BEFORE_1970 - _FIRST_MONDAY) % 7 < 5
        return is_session.cumsum(axis=1)


def _day_keys(slots: Ints, markets: Ints, days: Ints) -> Ints:
    return (slots * len(_MARKETS) + markets) * _DAYS_MAX + days


@kernel
def _days_with_steps(steps: Store, slots: Ints) -> tuple[Ints, Ints]:
    """Slots and sessions, in pairs, some of which may repeat."""
    found_slots, sessions = [], []
    for slot in slots:
        run = steps.runs[slot]
        for at in range(run.first, run.stop):
            if at == run.first or steps.values[at].session != steps.values[at - 1].session:
                found_slots.append(slot)
                sessions.append(steps.values[at].session)
    return np.array(found_slots), np.array(sessions)


@kernel
def _has_neighbour(steps: Store, slots: Ints, ts: Ints, sessions: Ints | None) -> Mask:
    """Whether the series' last step by each time, or its next, is in that session, or else in its hour."""
    found = np.zeros(len(slots), np.bool_)
    for row, before in enumerate(indices_at(steps, slots, ts)):
        run = steps.runs[slots[row]]
        for at in range(max(before, run.first), min(before + 2, run.stop)):
            if sessions is None:
                found[row] |= (steps.values[at].ts - 1) // HOUR_NS == (ts[row] - 1) // HOUR_NS
            else:
                found[row] |= steps.values[at].session == sessions[row]
    return found

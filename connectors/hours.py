"""When a venue can send events, so that time away from it is known to have lost nothing."""

from datetime import date, datetime, time, timedelta
from typing import NamedTuple
from zoneinfo import ZoneInfo

from warptape.kernels.features.calendar import regular_hours
from warptape.kernels.records import SECOND_NS

_SATURDAY = 5
_FIRST_DAY = date(1970, 1, 1)


class TradingHours(NamedTuple):
    """Hours of the day in `zone`, from Monday to Friday. Only `is_shut_between` knows the holidays."""

    calendar: str
    zone: str
    opens_hour: int
    closes_hour: int

    def is_open(self, ts: int) -> bool:
        day = self._session_day(ts)
        return day.weekday() < _SATURDAY and ts < self._time_on(day, self.closes_hour)

    def session_start(self, ts: int) -> int:
        """A session lasts until the next day's begins."""
        return self._time_on(self._session_day(ts), self.opens_hour)

    def is_shut_between(self, start_ts: int, end_ts: int) -> bool:
        day = self._session_day(start_ts)
        while self._time_on(day, self.opens_hour) < end_ts:
            is_within = day.weekday() < _SATURDAY and start_ts < self._time_on(day, self.closes_hour)
            if is_within and not self._is_holiday(day):
                return False
            day += timedelta(1)
        return True

    def load_holidays(self) -> None:
        """It takes a second or two. Otherwise `is_shut_between` does so, if it comes to a weekday."""
        regular_hours(self.calendar)

    def _is_holiday(self, day: date) -> bool:
        opens, closes = (table.since_1970 for table in regular_hours(self.calendar))
        number = (day - _FIRST_DAY).days
        return bool(number < len(opens) and opens[number] == closes[number])

    def _session_day(self, ts: int) -> date:
        local = datetime.fromtimestamp(ts // SECOND_NS, ZoneInfo(self.zone))
        return local.date() - timedelta(local.hour < self.opens_hour)

    def _time_on(self, day: date, hour: int) -> int:
        return int(datetime.combine(day, time(hour), ZoneInfo(self.zone)).timestamp()) * SECOND_NS


US_STOCKS = TradingHours("XNYS", "America/New_York", 4, 20)

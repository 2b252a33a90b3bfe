"""Markets that are filled at the bid and the ask, a delay after each decision.

They are marked as each order arrives, just before its fill. So however many decisions fall within one
delay, each row's fill comes after the last row's mark and before its own, as an open does.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from warptape.kernels.array_types import Floats, Ints
from warptape.kernels.errors import WarptapeError
from warptape.kernels.features import calendar
from warptape.kernels.features.builtins import raw_inputs, sample
from warptape.kernels.features.expression import Expr, ambient
from warptape.kernels.primitives import readings
from warptape.kernels.records import ASK, ASK_SIZE, BID, BID_SIZE, NO_TIME, SECOND_NS
from warptape.research.costs import Costs
from warptape.research.markets import Market, check_named_symbols, legs_of, started
from warptape.research.recorded_data import BAR_CLOSE, RecordedData
from warptape.research.recorded_rows import RecordedRows, record_rows
from warptape.research.strategy import Strategy

_NEVER = np.iinfo(np.int64).max
_SESSION, _LOCAL_S, _IS_UTC, _QUOTED_IN = range(4, 8)
"""The columns that follow a quote's own."""


def read_quoted_markets(
    data: RecordedData, strategy: Strategy, features: Mapping[str, Expr], columns: Sequence[Expr]
) -> list[Market]:
    costs, inputs, on = Costs(strategy, features), raw_inputs(BAR_CLOSE), strategy.decides_on(data.output)
    of_rows = [*columns, *costs.columns, ambient(readings.in_utc_session)]
    top = [inputs[name] for name in ("bid", "bid_size", "ask", "ask_size")]
    top += map(ambient, (readings.session, readings.local_seconds, readings.in_utc_session))
    top.append(sample(ambient(readings.session), inputs["bid"]))
    rows, ticks = record_rows(
        data, features, [data.output_of(of_rows, on), data.output_of(top, "event", "top")]
    )
    if not np.isfinite(ticks.values[:, :_SESSION]).any():
        raise WarptapeError(
            "strategy.fills is 'quotes', but the input has no quotes or books before any `end`"
        )
    if not rows.by_name:
        advice = (
            "For quotes alone, set `empty_bars`, or decide with on = 'quote'" if on == "bar" else "See `on`"
        )
        raise WarptapeError(f"the input makes no {rows.kind} for the strategy to decide at. {advice}")
    check_named_symbols(rows, columns)
    # A bar of time is as of its end. Any other row may reflect all that had come.
    is_of_time = on == "bar" and not data.output.bar_rule
    decided_ts = rows.heads["seen_ts" if is_of_time else "known_ts"]
    last_ts = min(ticks.heads["known_ts"].max(), data.period.end_ts - 1)
    markets = []
    for legs in legs_of(strategy, rows):
        own = rows.of(next(iter(legs)))
        signals_ts = np.maximum.accumulate(decided_ts[own])
        marks_ts = signals_ts + strategy.delay
        quotes = [_Quotes(ticks, symbol, data.features.calendar) for symbol in legs]
        fills_ts = _fills_ts(quotes, marks_ts, last_ts)
        fields = [leg.fields(signals_ts, marks_ts, fills_ts) for leg in quotes]
        bars = {name: np.array([leg[name] for leg in fields]) for name in fields[0]}
        places = [
            own,
            *(_latest(rows, decided_ts, symbol, signals_ts) for symbol in [*legs][1:] if costs.columns),
        ]
        rates = rows.values[:, len(columns) : -1]
        at_signals = np.array([np.where(each[:, None] < 0, np.nan, rates[each]) for each in places])
        bars |= costs.of_fills(np.broadcast_to(at_signals, (len(legs), *at_signals.shape[1:])))
        ts = rows.heads["ts"][own] if on == "bar" else signals_ts
        given = np.ascontiguousarray(rows.values[own, : len(columns)])
        market = Market(
            legs, ts, marks_ts, fills_ts, bars, given, has_utc_sessions=bool(rows.values[own[0], -1])
        )
        markets.append((market, rows.period.has_begun(rows.heads[own])))
    return started(markets, "a leg has no firm quote there")


class _Quotes:
    """One leg's, with the last of each time. One is firm if it has both sides and is not crossed."""

    def __init__(self, ticks: RecordedRows, symbol: str, calendar_name: str) -> None:
        own = ticks.of(symbol)
        own = own[ticks.heads["bar_start"][own] == NO_TIME]
        own = own[np.diff(ticks.heads["seen_ts"][own], append=_NEVER) > 0]
        self._ts = np.append(NO_TIME, ticks.heads["seen_ts"][own])
        self._values = values = np.vstack([np.full(ticks.values.shape[1], np.nan), ticks.values[own]])
        values[~(values[:, BID] <= values[:, ASK]), :_SESSION] = np.nan
        self._mids = (values[:, BID] + values[:, ASK]) / 2
        # A trade's row repeats a quote that may be of an earlier session.
        is_firm = ~np.isnan(self._mids) & (values[:, _QUOTED_IN] == values[:, _SESSION])
        start_s = np.where(values[:, _IS_UTC], 0, calendar.session_start_s(calendar_name))
        left_s = np.nan_to_num((values[:, _SESSION] + 1) * calendar.DAY_S + start_s - values[:, _LOCAL_S])
        self._firm_until_ts = is_firm * (self._ts // SECOND_NS + left_s.astype(np.int64)) * SECOND_NS
        self._firm_ts = np.append(self._ts[is_firm], _NEVER)
        self._last_whole = np.maximum.accumulate(np.where(np.isnan(self._mids), 0, np.arange(len(values))))

    def firm_from(self, ts: Ints) -> Ints:
        """The first time from then on at which a firm quote stands. None outlasts its session."""
        following_ts = self._firm_ts[self._firm_ts[:-1].searchsorted(ts, "right")]
        return np.where(ts < self._firm_until_ts[self._index_at(ts)], ts, following_ts)

    def fields(self, signals_ts: Ints, marks_ts: Ints, fills_ts: Ints) -> dict[str, Floats]:
        at_fills = self._index_at(fills_ts)
        at_fills[fills_ts >= self._firm_until_ts[at_fills]] = 0
        quotes, carried = self._values[at_fills], np.nan_to_num(self._mids[self._last_whole])
        return {
            "open": self._mids[at_fills],
            "half_spread": (quotes[:, ASK] - quotes[:, BID]) / 2,
            "bid_size": quotes[:, BID_SIZE],
            "ask_size": quotes[:, ASK_SIZE],
            "close": carried[self._index_at(marks_ts)],  # nothing is held before a first quote
            "signal": carried[self._index_at(signals_ts)],
        }

    def _index_at(self, ts: Ints) -> Ints:
        return self._ts.searchsorted(ts, "right") - 1


def _fills_ts(legs: Sequence[_Quotes], marks_ts: Ints, last_ts: int) -> Ints:
    """For each row, when the last row's order fills. It waits for firm quotes until the next replaces it."""
    arrivals_ts = np.roll(marks_ts, 1)
    fills_ts = np.max([leg.firm_from(arrivals_ts) for leg in legs], axis=0)
    return np.where(
        ((fills_ts < marks_ts) | (fills_ts == arrivals_ts)) & (fills_ts <= last_ts), fills_ts, _NEVER
    )


def _latest(rows: RecordedRows, decided_ts: Ints, symbol: str, signals_ts: Ints) -> Ints:
    """The symbol's last row by each of those times, or -1."""
    own = rows.of(symbol)
    return np.append(-1, own)[np.maximum.accumulate(decided_ts[own]).searchsorted(signals_ts, "right")]

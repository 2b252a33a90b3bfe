"""Markets that are filled at the bid and the ask, a delay after each decision.

They are marked at those same moments, just before the fill. So however many decisions fall within one
delay, each row's fill comes after the last row's mark and before its own, as an open does.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from warptape.kernels.array_types import Floats, Ints
from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.builtins import raw_inputs
from warptape.kernels.features.expression import Expr, ambient
from warptape.kernels.primitives import readings
from warptape.kernels.records import ASK, ASK_SIZE, BID, BID_SIZE, NO_TIME
from warptape.research.costs import Costs
from warptape.research.markets import Market, check_named_symbols, legs_of, started
from warptape.research.recorded_data import BAR_CLOSE, RecordedData
from warptape.research.recorded_rows import RecordedRows, record_rows
from warptape.research.strategy import Strategy


def read_quoted_markets(
    data: RecordedData, strategy: Strategy, features: Mapping[str, Expr], columns: Sequence[Expr]
) -> list[Market]:
    costs, inputs, on = Costs(strategy, features), raw_inputs(BAR_CLOSE), strategy.decides_on(data.output)
    of_rows = [*columns, *costs.columns, ambient(readings.in_utc_session)]
    top = [inputs[name] for name in ("bid", "bid_size", "ask", "ask_size")]
    rows, ticks = record_rows(
        data, features, [data.output_of(of_rows, on), data.output_of(top, "event", "top")]
    )
    if not np.isfinite(ticks.values).any():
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
        own = rows.of(first_leg := next(iter(legs)))
        signals_ts = np.maximum.accumulate(decided_ts[own])
        marks_ts = signals_ts + strategy.delay
        fields = [_quoted(ticks, symbol, signals_ts, marks_ts, last_ts) for symbol in legs]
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
        is_crypto = bool(rows.values[own[0], -1]) and "/" not in first_leg
        market = Market(legs, ts, marks_ts, np.roll(marks_ts, 1), bars, given, is_crypto)
        markets.append((market, rows.period.has_begun(rows.heads[own])))
    return started(markets, "a leg has no firm quote there")


def _quoted(
    ticks: RecordedRows, symbol: str, signals_ts: Ints, marks_ts: Ints, last_ts: int
) -> dict[str, Floats]:
    """One leg's fields. Nobody trades at a quote that is crossed or lacks a side, or after the input ends."""
    own = ticks.of(symbol)
    own = own[ticks.heads["bar_start"][own] == NO_TIME]
    quotes = np.vstack([np.full(4, np.nan), ticks.values[own]])
    quotes[~(quotes[:, BID] <= quotes[:, ASK])] = np.nan
    mids = (quotes[:, BID] + quotes[:, ASK]) / 2
    last_firm = np.maximum.accumulate(np.where(np.isnan(mids), 0, np.arange(len(mids))))
    carried = np.nan_to_num(mids[last_firm])  # nothing is held before a first quote
    at_signals, at_marks = (
        ticks.heads["seen_ts"][own].searchsorted(ts, "right") for ts in (signals_ts, marks_ts)
    )
    at_fills = np.roll(np.where(marks_ts <= last_ts, at_marks, 0), 1)
    return {
        "open": mids[at_fills],
        "half_spread": (quotes[at_fills, ASK] - quotes[at_fills, BID]) / 2,
        "bid_size": quotes[at_fills, BID_SIZE],
        "ask_size": quotes[at_fills, ASK_SIZE],
        "close": carried[at_marks],
        "signal": carried[at_signals],
    }


def _latest(rows: RecordedRows, decided_ts: Ints, symbol: str, signals_ts: Ints) -> Ints:
    """The symbol's last row by each of those times, or -1."""
    own = rows.of(symbol)
    return np.append(-1, own)[np.maximum.accumulate(decided_ts[own]).searchsorted(signals_ts, "right")]

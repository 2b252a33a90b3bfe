"""Bars to trade, and a backtest of them in plain Python."""

import math
import statistics
from itertools import accumulate

import numpy as np
import pyarrow as pa

FIRST_MINUTE_S = 1_704_205_800


def bars_table(symbol, opens, closes, minutes=None, highs=None, lows=None, volumes=None):
    minutes = np.arange(len(opens)) if minutes is None else np.asarray(minutes)
    return pa.table(
        {
            "symbol": pa.repeat(symbol, len(opens)),
            "timestamp": FIRST_MINUTE_S + 60 * minutes,
            "open": np.asarray(opens, float),
            "high": np.asarray(np.maximum(opens, closes) if highs is None else highs, float),
            "low": np.asarray(np.minimum(opens, closes) if lows is None else lows, float),
            "close": np.asarray(closes, float),
            "volume": np.asarray(np.full(len(opens), 1000) if volumes is None else volumes, float),
        }
    )


def random_bars(symbol="A", count=1500, seed=1, missing=0.0):
    """A walk in cents, so that there are ties, with some minutes left out."""
    random = np.random.default_rng(seed)
    opens, closes = (100 + random.normal(0, 0.05, 2 * count).cumsum()).round(2).reshape(-1, 2).T
    highs = np.maximum(opens, closes) + random.integers(0, 4, count) / 100
    table = bars_table(symbol, opens, closes, highs=highs, volumes=random.integers(1, 900, count))
    return table.filter(random.random(count) >= missing)


def plain_gains(positions, opens, closes, unit_cost=lambda bar: 0.0):
    """Each bar's gain, and whether it had a trade. Nothing is filled at an open that is None."""
    gains, trades, held, last_close = [], [], 0, 0.0
    for bar, (wanted, opening, closing) in enumerate(zip([0, *positions], opens, closes, strict=False)):
        change = 0 if opening is None else (wanted or 0) - held
        gains.append(held * (closing - last_close))
        if change:
            gains[-1] += change * (closing - opening) - abs(change) * unit_cost(bar)
            held = wanted or 0
        trades.append(change != 0)
        last_close = closing
    return gains, trades


def plain_summary(gains, trades, bars_per_year=1):
    equity = [0, *accumulate(gains)]
    deviation = statistics.stdev(gains)
    return {
        "pnl": equity[-1],
        "sharpe": statistics.fmean(gains) / deviation * math.sqrt(bars_per_year) if deviation else None,
        "max_drawdown": max(peak - now for peak, now in zip(accumulate(equity, max), equity, strict=True)),
        "trades": sum(trades),
    }


def plain_crossover(closes, fast, slow):
    def ema(n):
        seed = sum(closes[:n]) / n
        return [None] * (n - 1) + [
            *accumulate(closes[n:], lambda a, x: a + (x - a) * 2 / (n + 1), initial=seed)
        ]

    pairs = zip(ema(fast), ema(slow), strict=True)
    return [None if None in (a, b) else 1 if a > b and not math.isclose(a, b) else -1 for a, b in pairs]

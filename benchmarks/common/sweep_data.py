"""Simulated one-minute bars, and the strategies that the sweep benchmarks run on them."""

import numpy as np
import pyarrow as pa

CROSSOVER = "where(ema(close, fast) > ema(close, slow), 1, -1)"
SPREAD = {
    "features": {
        "gap": "close - close['B']",
        "z": "zscore(gap, window)",
        "calm": "ewma_volatility(close, decay) < 2.2e-4",
    },
    "strategy": {
        "entry": "calm * ((z < -band) - (z > band))",
        "exit_long": "z > 0",
        "exit_short": "z < 0",
        "stop_loss": "3 * atr(span)",
        "legs": {"A": 1, "B": -1},
        "commission": 0.001,
        "slippage_bps": 0.1,
        "grid": {
            "decay": [0.9, 0.94, 0.97, 0.98, 0.99],
            "span": {"start": 7, "stop": 63, "step": 7},
            "window": {"start": 20, "stop": 520, "step": 20},
            "band": {"start": 1, "stop": 3, "step": 0.2},
        },
    },
}


def simulated_bars(count: int, symbols: str = "A") -> list[pa.Table]:
    """Contracts that share a random walk, and each stray from it a little."""
    random = np.random.default_rng(7)
    common, tables = random.normal(0, 1.4e-4, 2 * count).cumsum(), []
    for symbol in symbols:
        walk = random.normal(0, 3e-5, 2 * count + 600).cumsum()
        opens, closes = (100 * np.exp(common + walk[600:] - walk[:-600])).round(3).reshape(-1, 2).T
        reach = random.integers(0, 10, (2, count)) / 1000
        prices = {"open": opens, "high": np.maximum(opens, closes) + reach[0]}
        prices |= {"low": np.minimum(opens, closes) - reach[1], "close": closes}
        starts = {"symbol": pa.repeat(symbol, count), "timestamp": 1_600_000_020 + 60 * np.arange(count)}
        tables.append(pa.table(starts | prices | {"volume": np.full(count, 100.0)}))
    return tables

"""A simulated feed and its features, for state folders that an earlier release wrote."""

import json

import numpy as np

T0_MS = 1_773_151_200_000  # a Tuesday, 10:00 in New York
RUNS_S = ((0, 200), (200, 400), (400, 420))
"""The stretches of the feed that the earlier release was run on, each to a journal file and a checkpoint."""

UNCHANGED = {
    "trend": "ema(last, 500)",
    "ribbon": "sma(last, [5, 300])",
    "session_vwap": "vwap()",
    "open_volume": "accumulate(size * market_open(), session())",
    "balance": "obv()",
    "bar_mean": "sma(close, 60)",
    "bar_return": "log_returns(close)",
    "place": "rank(bar_return)",
    "versus": "close - sma(close, 30)['BBB']",
    "gap": "ema(last - close, 50)",
    "deep": "depth(BID, 5)",
    "quoted": "ema(mid, 400)",
}
CHANGED = {
    "flow": "rolling_sum(side * size, '40s')",
    "lifted": "rolling_sum(size * (price >= ask), 60)",
    "bar_spread": "sma(sample(spread, close), 8)",
}
CONFIGURATION = {
    "on": "trade",
    "bar": "5s",
    "device": "cpu",
    "features": UNCHANGED | CHANGED,
    "models": {"score": {"file": "model.onnx", "inputs": ["bar_return", "place"], "window": 40, "on": "bar"}},
    "outputs": {"snapshots": {"features": {"middle": "mid"}, "on": "event", "conflate": "7s"}},
}


def frames(first_s, stop_s):
    """One for each second: quotes and trades of two stocks, and a book with trades for a pair."""
    for second in range(first_s, stop_s):
        random, events = np.random.default_rng(second), []
        for index, symbol in enumerate(("AAA", "BBB", "BTC-USD")):
            mid = round(100 + 3 * np.sin(second / (40 + 9 * index)) + random.normal(0, 0.05), 2)
            ms, half = T0_MS + 1000 * second + 300 * index, int(random.integers(1, 4)) / 100
            bid, ask, size = round(mid - half, 2), round(mid + half, 2), int(random.integers(1, 900))
            trade = {"p": (bid, ask)[random.integers(2)], "s": size, "t": ms + 100, "i": str(second), "x": 1}
            if "-" in symbol:
                levels = {
                    side: [[best + sign * away, size + away] for away in range(6)]
                    for side, best, sign in (("b", bid, -1), ("a", ask, 1))
                }
                events += [{"ev": "XL2", "pair": symbol, "t": ms, "x": 1, **levels}] * (second % 25 == 0)
                events.append({"ev": "XT", "pair": symbol, **trade})
            else:
                events.append({"ev": "Q", "sym": symbol, "t": ms, "bp": bid, "bs": 5, "ap": ask, "as": 7})
                events.append({"ev": "T", "sym": symbol, **trade})
        yield json.dumps(events).encode()

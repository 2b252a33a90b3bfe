"""Alpha158 on simulated daily bars, from a frame to a frame of factors, beside pandas on the same one core.

    uv run python -m benchmarks.alpha158 [pandas] [cpu] [gpu]

It times those that are named, or all that this machine can run. Both devices are checked against pandas.
"""

import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd

import warptape
from benchmarks.harness import Figure, publish
from benchmarks.peers.alpha158_pandas import alpha158
from warptape.stream.device import gpu_obstacle

SYMBOLS, DAYS, ROUNDS = 3000, 500, 3


def simulated_bars(symbols: int, days: int) -> pd.DataFrame:
    random, shape = np.random.default_rng(0), (days, symbols)
    close = 100 * np.exp(random.normal(0, 0.02, shape).cumsum(axis=0))
    open = close * (1 + random.normal(0, 0.01, shape))
    columns = {"open": open, "close": close, "volume": random.integers(1000, 10**6, shape).astype(float)}
    columns["high"] = np.maximum(open, close) * (1 + random.uniform(0, 0.01, shape))
    columns["low"] = np.minimum(open, close) * (1 - random.uniform(0, 0.01, shape))
    dates = pd.bdate_range("2020-01-06", periods=days)
    index = pd.MultiIndex.from_product(
        [dates, [f"S{n:04}" for n in range(symbols)]], names=["timestamp", "symbol"]
    )
    return pd.DataFrame({name: each.ravel() for name, each in columns.items()}, index).reset_index()


def check(ours: pd.DataFrame, theirs: pd.DataFrame) -> None:
    assert theirs.shape[1] == 158
    for name in theirs:
        np.testing.assert_allclose(ours[name], theirs[name], 1e-6, 1e-6, err_msg=name)


def check_in_parts(results: list[pd.DataFrame], bars: pd.DataFrame) -> None:
    """Some symbols at a time, so that pandas' whole result is never in memory beside ours."""
    for symbols in np.array_split(np.array(bars["symbol"].unique()), 10):
        is_chosen = bars["symbol"].isin(symbols).to_numpy()
        theirs = alpha158(bars[is_chosen])
        for ours in results:
            check(ours[is_chosen], theirs)


def median_seconds(work: Callable[[], object]) -> float:
    timings_s = []
    for _ in range(ROUNDS):
        start_s = time.perf_counter()
        work()
        timings_s.append(time.perf_counter() - start_s)
    return statistics.median(timings_s)


def main() -> None:
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    bars = simulated_bars(SYMBOLS, DAYS)
    devices = ("cpu",) if gpu_obstacle() else ("cpu", "gpu")
    ours = {device: partial(warptape.frame, bars, config="alpha158", device=device) for device in devices}
    check_in_parts([work() for work in ours.values()], bars)
    subjects = {"pandas": partial(alpha158, bars)} | ours
    figures = (
        Figure(
            f"{SYMBOLS:,} symbols by {DAYS} days",
            name if name == "pandas" else f"warptape, {name}",
            median_seconds(subjects[name]),
            "s",
        )
        for name in sys.argv[1:] or subjects
    )
    publish("alpha158_gpu" if "gpu" in devices else "alpha158", figures, gpu="gpu" in devices)


if __name__ == "__main__":
    main()

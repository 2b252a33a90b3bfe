# /// script
# requires-python = ">=3.11"
# dependencies = ["vectorbt~=1.2"]
# ///
"""The crossover grid in vectorbt, which has its own environment. `sweep_cpu` runs this."""

import itertools
import json
import resource
import sys
import time

import numpy as np
import pandas as pd
import vectorbt as vbt


def sweep(opens: np.ndarray, closes: np.ndarray, fasts: list[int], slows: list[int]) -> np.ndarray:
    # Each average is computed once. Starting it from the mean of its first n closes is TA-Lib's seeding.
    emas = {}
    for n in {*fasts, *slows}:
        seeded = np.concatenate([np.full(n - 1, np.nan), [closes[:n].mean()], closes[n:]])
        emas[n] = vbt.nb.ewm_mean_1d_nb(seeded, n, minp=1, adjust=False)
    targets = np.zeros((len(closes), len(fasts) * len(slows)), order="F")
    for column, (fast, slow) in enumerate(itertools.product(fasts, slows)):
        is_above = emas[fast] - emas[slow] > 1e-9 * emas[fast]
        targets[max(fast, slow) :, column] = np.where(is_above, 1, -1)[max(fast, slow) - 1 : -1]
    portfolio = vbt.Portfolio.from_orders(
        pd.Series(closes), targets, size_type="targetamount", price=opens[:, None], init_cash=1e4, freq="1min"
    )
    equity = portfolio.value().to_numpy() - 1e4
    gains = np.diff(equity, axis=0, prepend=0)
    drawdown = (np.maximum.accumulate(equity, axis=0) - equity).max(axis=0)
    return np.array(
        [equity[-1], gains.mean(axis=0) / gains.std(axis=0, ddof=1), drawdown, portfolio.orders.count()]
    )


if __name__ == "__main__":
    given = np.load(sys.argv[1])
    opens, closes, fasts, slows = (
        given["open"],
        given["close"],
        given["fast"].tolist(),
        given["slow"].tolist(),
    )
    sweep(opens[:1000], closes[:1000], fasts, slows)
    start = time.perf_counter()
    results = sweep(opens, closes, fasts, slows)
    seconds, peak_kb = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(
        json.dumps(
            {"name": f"vectorbt {vbt.__version__}", "s": seconds, "kb": peak_kb, "results": results.tolist()}
        )
    )

"""Bars of dollars and of a CUSUM filter from simulated trades, beside a Numba loop and Polars on one core.

python -m benchmarks.clocks
"""

import os

os.environ["POLARS_MAX_THREADS"] = "1"

import numba
import numpy as np
import polars as pl
import pyarrow as pa

import warptape
from benchmarks.harness import Figure, median_seconds, publish

TRADES, SYMBOLS, ROUNDS = 5_000_000, 100, 5
DOLLARS, DRIFT = 5_000_000, 0.1051
FEATURES = {f"bar_{name}": name for name in ("open", "high", "low", "close", "volume")}


def simulated_trades() -> pa.Table:
    draw = np.random.default_rng(0)
    symbols = draw.integers(SYMBOLS, size=TRADES)
    moves = pl.DataFrame({"symbol": symbols, "cents": draw.integers(-1, 2, TRADES)})
    return pa.table(
        {
            "symbol": pa.array([f"S{number:03}" for number in range(SYMBOLS)]).take(symbols),
            "timestamp": 1_773_151_200 * 10**9 + 4_000_000 * np.arange(TRADES),
            "price": (10_000 + moves.select(pl.col("cents").cum_sum().over("symbol"))["cents"].to_numpy())
            / 100,
            "size": draw.integers(1, 300, TRADES).astype(float),
        }
    )


@numba.njit
def closing_trades(symbols: np.ndarray, prices: np.ndarray, sizes: np.ndarray, by_drift: bool) -> np.ndarray:
    """For each trade, the index of the one that closes its bar, or -1."""
    totals, falls, lasts = np.zeros(SYMBOLS), np.zeros(SYMBOLS), np.full(SYMBOLS, np.nan)
    closing = np.full(len(prices), -1)
    for at in range(len(prices)):
        symbol = symbols[at]
        if not by_drift:
            totals[symbol] += prices[at] * sizes[at]
        elif not np.isnan(lasts[symbol]):
            move = prices[at] - lasts[symbol]
            totals[symbol], falls[symbol] = max(totals[symbol] + move, 0), min(falls[symbol] + move, 0)
        lasts[symbol] = prices[at]
        if falls[symbol] < -DRIFT:
            closing[at], falls[symbol] = at, 0
        elif totals[symbol] > (DRIFT if by_drift else DOLLARS - 1e-6):
            closing[at], totals[symbol] = at, 0
    following = np.full(SYMBOLS, -1)
    for at in range(len(prices) - 1, -1, -1):
        closing[at] = following[symbols[at]] = closing[at] if closing[at] >= 0 else following[symbols[at]]
    return closing


def with_polars(trades: pa.Table, by_drift: bool) -> np.ndarray:
    frame, price = pl.DataFrame(trades), pl.col("price")
    symbols = trades["symbol"].combine_chunks().dictionary_encode().indices.to_numpy()
    bars = closing_trades(symbols, frame["price"].to_numpy(), frame["size"].to_numpy(), by_drift)
    fields = {"open": price.first(), "high": price.max(), "low": price.min(), "close": price.last()}
    joined = frame.with_columns(bar=bars).group_by("bar").agg(**fields, volume=pl.col("size").sum())
    return joined.filter(pl.col("bar") >= 0).sort("bar").drop("bar").to_numpy()


def compare(trades: pa.Table, rule: str) -> list[Figure]:
    subjects = {
        "warptape": lambda: warptape.replay(trades, FEATURES, on="bar", bar=rule, device="cpu"),
        "Numba and Polars": lambda: with_polars(trades, rule.startswith("when")),
    }
    ours, theirs = (work() for work in subjects.values())
    np.testing.assert_array_equal(np.column_stack([ours[name] for name in FEATURES]), theirs)
    timings_s = median_seconds(subjects, ROUNDS)
    return [Figure(rule, name, TRADES / seconds / 1e6, "M trades/s") for name, seconds in timings_s.items()]


def main() -> None:
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    trades, rules = simulated_trades(), [f"{DOLLARS} dollars", f"when cusum(diff(last), {DRIFT})"]
    publish("clocks", [figure for rule in rules for figure in compare(trades, rule)])


if __name__ == "__main__":
    main()

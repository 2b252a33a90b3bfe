"""A flat file too large to sort in memory: the replay's peak memory as the file grows, beside pandas.

The rows are simulated trades, grouped by ticker as in Polygon's flat files.
"""

import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import csv

from benchmarks.common.command import run_measured
from benchmarks.harness import Figure, publish

ROW_COUNTS, TICKERS = (6_000_000, 18_000_000), 1000
OPEN_NS, DAY_NS = 1_773_149_400 * 10**9, 23_400 * 10**9


def write_trades(path: Path, row_count: int) -> None:
    random, count = np.random.default_rng(0), row_count // TICKERS
    with path.open("wb") as file:
        for ticker in range(TICKERS):
            trades = {
                "ticker": pa.repeat(f"T{ticker:03}", count),
                "sip_timestamp": OPEN_NS + np.sort(random.integers(DAY_NS, size=count)),
                "price": random.integers(1000, 9999, count) / 100,
                "size": random.integers(1, 500, count),
            }
            csv.write_csv(pa.table(trades), file, csv.WriteOptions(include_header=not ticker))


def main() -> None:
    figures = []
    with tempfile.TemporaryDirectory() as folder:
        path, out = Path(folder, "trades.csv"), Path(folder, "rows.parquet")
        for row_count in ROW_COUNTS:
            write_trades(path, row_count)
            usage = run_measured("replay", path, "-f", "p=price", "--device", "cpu", "--out", out)
            job = f"{row_count // 10**6} M simulated trades, sorted"
            figures.append(Figure(job, "warptape replay", usage.wall_s, "s"))
            figures.append(Figure(job, "warptape's peak memory", usage.peak_bytes / 1e6, "MB"))
            ours = pd.read_parquet(out, columns=["ts", "p"])
            assert len(ours) == row_count and ours.ts.is_monotonic_increasing
            if row_count == ROW_COUNTS[0]:
                start = time.perf_counter()
                theirs = pd.read_csv(path).sort_values("sip_timestamp", kind="stable")
                theirs.to_parquet(out, index=False)
                figures.append(Figure(job, "pandas, in memory", time.perf_counter() - start, "s"))
                assert np.array_equal(ours.ts, theirs.sip_timestamp) and np.array_equal(ours.p, theirs.price)
    publish("flat_files", figures)


if __name__ == "__main__":
    main()

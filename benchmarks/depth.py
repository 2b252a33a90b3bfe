"""`configs/crypto.toml` on 48 M level changes, beside a sorted-dict book with pandas on their first part.

The changes and trades are a real capture in Tardis's layout, repeated with later times: `book.csv` and
`book_trades.csv` in TEST_INPUTS_FOLDER. Both sides read the same files, as CSV and then as Parquet. They take
turns, and speeds are medians by the wall clock, after start-up; warptape uses all cores. The repeats
take 3.6 GB in TMPDIR.
"""

import json
import math
import os
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd
import pyarrow.compute as pc
from pyarrow import csv, parquet
from sortedcontainers import SortedDict

from benchmarks.common.command import run_measured
from benchmarks.harness import Figure, publish

CHANGES, PEER_REPEATS, ROUNDS = 48_000_000, 2, 5
OURS = "warptape replay"
PEERS = {"sorted dict and pandas": False, "the same, tuned": True}
WRITERS = {
    ".csv": partial(csv.CSVWriter, write_options=csv.WriteOptions(quoting_style="none")),
    ".parquet": parquet.ParquetWriter,
}
READERS = {".csv": pd.read_csv, ".parquet": pd.read_parquet}
SECOND_US, GRACE_S = 1_000_000, 2
BOOK_COLUMNS = ["best_bid", "bid_size", "best_ask", "ask_size", "bid_depth_10", "ask_depth_10"]


def write_repeats(inputs: Path, folder: Path, suffix: str, repeats: int) -> list[Path]:
    """Each repeat starts with the capture's snapshot, so the book stays true."""
    paths = [folder / f"book{suffix}", folder / f"book_trades{suffix}"]
    tables = [csv.read_csv(inputs / f"{path.stem}.csv") for path in paths]
    times = np.concatenate([table["timestamp"] for table in tables])
    period_us = (np.ptp(times) // SECOND_US + 2) * SECOND_US
    folder.mkdir(exist_ok=True)
    for path, table in zip(paths, tables, strict=True):
        with WRITERS[suffix](path, table.schema) as file:
            for _ in range(repeats):
                file.write(table)
                for name in ("timestamp", "local_timestamp"):
                    table = table.set_column(
                        table.column_names.index(name), name, pc.add(table[name], period_us)
                    )
    return paths


def peer_snapshots(book_path: Path, trades_path: Path, *, is_tuned: bool = False) -> pd.DataFrame:
    """What a user would write by hand: the last value of each feature in each second."""
    read = READERS[book_path.suffix]
    books, trades = _peer_books(read(book_path), is_tuned), read(trades_path).set_index("timestamp")
    books["mid_price"] = (books.best_bid + books.best_ask) / 2
    books["mid_outlier"] = _outliers(books.mid_price)
    flow = trades.amount.where(trades.side == "buy", -trades.amount)
    in_mean_sizes = (flow / _ema(trades.amount, 200)).fillna(0)
    vpins = {"vpin_1": _vpin(in_mean_sizes, 50, buckets=20), "vpin_1000": _vpin(flow, 1000, buckets=20)}
    traded = pd.DataFrame({"last_price": trades.price, **vpins})
    events = pd.concat([traded, books]).sort_index(kind="stable").ffill()
    rows = events[~(events.index // SECOND_US).duplicated(keep="last")].copy()

    top_size, depth = rows.bid_size + rows.ask_size, rows.bid_depth_10 + rows.ask_depth_10
    rows["micro_price"] = (rows.best_bid * rows.ask_size + rows.best_ask * rows.bid_size) / top_size
    rows["spread_bps"] = 10000 * (rows.best_ask - rows.best_bid) / rows.mid_price
    rows["imbalance_10"] = (rows.bid_depth_10 - rows.ask_depth_10) / depth
    rows["volume_1s"] = _recent_sums(trades.amount, rows.index, 1)
    rows["flow_10s"] = _recent_sums(flow, rows.index, 10)
    rows["trade_outlier"] = np.sign(_recent_sums(_outliers(trades.price).dropna(), rows.index, 1))
    bars = trades.price.groupby(trades.index // SECOND_US + 1).agg(["max", "min"])
    variances = (np.log(bars["max"] / bars["min"]) ** 2).rolling(30).mean() / (4 * math.log(2))
    rows["parkinson"] = np.sqrt(variances.reindex(rows.index // SECOND_US - GRACE_S, method="ffill").values)
    return rows.drop(columns=["bid_size", "ask_size"])


def _peer_books(levels: pd.DataFrame, is_tuned: bool) -> pd.DataFrame:
    """The book after each message. Tuned, it sums depth only after the last message of a second."""
    next_ts = levels.timestamp.shift(-1, fill_value=0)
    starts_snapshot = levels.is_snapshot & ~levels.is_snapshot.shift(fill_value=False)
    columns = (levels.timestamp, next_ts, starts_snapshot, levels.side == "bid", levels.price, levels.amount)
    bids, asks, tops = SortedDict(), SortedDict(), {}
    for ts, next_ts, is_fresh, is_bid, price, amount in zip(
        *(each.tolist() for each in columns), strict=True
    ):
        if is_fresh:
            bids, asks = SortedDict(), SortedDict()
        side = bids if is_bid else asks
        if amount:
            side[price] = amount
        else:
            side.pop(price, None)
        if ts != next_ts:
            needs_depth = not is_tuned or ts // SECOND_US != next_ts // SECOND_US
            depths = (sum(bids.values()[-10:]), sum(asks.values()[:10])) if needs_depth else (np.nan, np.nan)
            tops[ts] = (*bids.peekitem(-1), *asks.peekitem(0), *depths)
    return pd.DataFrame(list(tops.values()), list(tops), BOOK_COLUMNS)


def _ema(values: pd.Series, n: int) -> pd.Series:
    seeded = values.to_numpy(float, copy=True)
    start = int(np.isnan(seeded).sum())
    seeded[start + n - 1], seeded[: start + n - 1] = seeded[start : start + n].mean(), np.nan
    return pd.Series(seeded, values.index).ewm(span=n, adjust=False).mean()


def _outliers(values: pd.Series, n: int = 50, k: float = 4) -> pd.Series:
    errors = values - _ema(values, n).shift()
    limits = k * np.sqrt(_ema(errors**2, n)).shift()
    return (errors.abs() > limits).astype(float).mask(limits.isna())


def _vpin(flow: pd.Series, bucket_volume: float, buckets: int) -> np.ndarray:
    volume, net = (np.append(0, each.cumsum()) for each in (flow.abs(), flow))
    ends = np.arange(volume[-1] // bucket_volume + 1) * bucket_volume
    imbalances = pd.Series(np.interp(ends, volume, net)).diff().abs() / bucket_volume
    return imbalances.rolling(buckets).mean().to_numpy()[(volume[1:] // bucket_volume).astype(int)]


def _recent_sums(values: pd.Series, times_us: pd.Index, seconds: int) -> np.ndarray:
    sums = np.append(0, values.cumsum())
    starts, ends = (
        values.index.searchsorted(times_us - ago_us, "right") for ago_us in (seconds * SECOND_US, 0)
    )
    return np.where(ends > 0, sums[ends] - sums[starts], np.nan)


def check_equal(ours: pd.DataFrame, theirs: pd.DataFrame) -> None:
    np.testing.assert_array_equal(ours.ts // 1000, theirs.index)
    for name in ours.columns[ours.columns.get_loc("flags") + 1 :]:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=1e-9, atol=1e-12, err_msg=name)


def measure(inputs: Path, folder: Path, suffix: str) -> Iterator[Figure]:
    changes = len(csv.read_csv(inputs / "book.csv"))
    repeats, out, report = math.ceil(CHANGES / changes), folder / "rows.parquet", folder / "report.json"
    command = ["replay", "-c", "crypto", "--device", "cpu", "--log-level", "warning", "--out", out]
    part = write_repeats(inputs, folder / "part", suffix, PEER_REPEATS)
    whole = write_repeats(inputs, folder, suffix, repeats)
    run_measured(*command, *part)  # compiles the kernels, if they are not cached
    os.sync()  # or writing the inputs back to the disk would be timed too
    usages, speeds = [], defaultdict(list)
    for _ in range(ROUNDS):
        usages.append(run_measured(*command, "--report", report, *whole))
        speeds[OURS].append(repeats * changes / json.loads(report.read_text())["seconds"])
        for peer, is_tuned in PEERS.items():
            start = time.perf_counter()
            rows = peer_snapshots(*part, is_tuned=is_tuned)
            speeds[peer].append(PEER_REPEATS * changes / (time.perf_counter() - start))
            check_equal(pd.read_parquet(out)[: len(rows)], rows)
    job = f"{repeats * changes / 1e6:.1f} M level changes from {suffix}"
    yield Figure(job, "wall time, with start-up", median(usage.wall_s for usage in usages), "s")
    yield Figure(job, "CPU time, with start-up", median(usage.cpu_s for usage in usages), "s")
    yield Figure(job, "peak memory", max(usage.peak_bytes for usage in usages) / 1e6, "MB")
    for subject, each_round in speeds.items():
        yield Figure(f"speed from {suffix}", subject, median(each_round) / 1e6, "M changes/s")
    for peer in PEERS:
        times = median(speeds[OURS]) / median(speeds[peer])
        yield Figure(f"warptape over the peer, from {suffix}", peer, times, "times")


def main() -> None:
    inputs = Path(os.environ.get("TEST_INPUTS_FOLDER") or sys.exit(__doc__))
    with tempfile.TemporaryDirectory() as folder:
        publish("depth", [figure for suffix in WRITERS for figure in measure(inputs, Path(folder), suffix)])


if __name__ == "__main__":
    main()

"""`configs/crypto.toml` on 48 M level changes, beside a sorted-dict book with pandas on their first part.

The changes and trades are a real capture in Tardis's CSV layout, repeated with later times:
`book.csv` and `book_trades.csv` in TEST_INPUTS_FOLDER. The repeats take 3.6 GB in TMPDIR.
"""

import math
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.compute as pc
from pyarrow import csv
from sortedcontainers import SortedDict

from benchmarks.command import run_measured
from benchmarks.harness import Figure, publish

CHANGES, PEER_REPEATS = 48_000_000, 2
PEERS = {"sorted dict and pandas": False, "the same, tuned": True}
SECOND_US, GRACE_S = 1_000_000, 2
BOOK_COLUMNS = ["best_bid", "bid_size", "best_ask", "ask_size", "bid_depth_10", "ask_depth_10"]


def write_repeats(inputs: Path, folder: Path, repeats: int) -> list[Path]:
    """Each repeat starts with the capture's snapshot, so the book stays true."""
    paths = [folder / "book.csv", folder / "book_trades.csv"]
    tables = [csv.read_csv(inputs / path.name) for path in paths]
    times = np.concatenate([table["timestamp"] for table in tables])
    period_us = (np.ptp(times) // SECOND_US + 2) * SECOND_US
    folder.mkdir(exist_ok=True)
    for path, table in zip(paths, tables, strict=True):
        with csv.CSVWriter(path, table.schema, write_options=csv.WriteOptions(quoting_style="none")) as file:
            for _ in range(repeats):
                file.write(table)
                for name in ("timestamp", "local_timestamp"):
                    table = table.set_column(
                        table.column_names.index(name), name, pc.add(table[name], period_us)
                    )
    return paths


def peer_snapshots(book_path: Path, trades_path: Path, *, is_tuned: bool = False) -> pd.DataFrame:
    """What a user would write by hand: the last value of each feature in each second."""
    books, trades = _peer_books(book_path, is_tuned), pd.read_csv(trades_path, index_col="timestamp")
    books["mid_price"] = (books.best_bid + books.best_ask) / 2
    books["mid_outlier"] = _outliers(books.mid_price)
    flow = trades.amount.where(trades.side == "buy", -trades.amount)
    vpins = {f"vpin_{volume}": _vpin(flow, volume, buckets=20) for volume in (1, 1000)}
    traded = pd.DataFrame({"last_price": trades.price, **vpins})
    events = pd.concat([books, traded]).sort_index(kind="stable").ffill()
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


def _peer_books(path: Path, is_tuned: bool) -> pd.DataFrame:
    """The book after each message. Tuned, it sums depth only after the last message of a second."""
    levels = pd.read_csv(path, usecols=["timestamp", "is_snapshot", "side", "price", "amount"])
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


def _recent_sums(values: pd.Series, at_us: pd.Index, window_s: int) -> np.ndarray:
    """A window is 60 epoch-aligned buckets and the current one. Before any value, the sum is null."""
    sums, window_us = np.append(0, values.cumsum()), window_s * SECOND_US
    starts = np.searchsorted(values.index * 60 // window_us, at_us * 60 // window_us - 60)
    ends = np.searchsorted(values.index, at_us, "right")
    return np.where(ends, sums[ends] - sums[starts], np.nan)


def check_equal(ours: pd.DataFrame, theirs: pd.DataFrame) -> None:
    np.testing.assert_array_equal(ours.ts // 1000, theirs.index)
    for name in ours.columns[ours.columns.get_loc("flags") + 1 :]:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=1e-9, atol=1e-12, err_msg=name)


def main() -> None:
    inputs = Path(os.environ.get("TEST_INPUTS_FOLDER") or sys.exit(__doc__))
    changes = len(csv.read_csv(inputs / "book.csv"))
    repeats = math.ceil(CHANGES / changes)
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "rows.parquet")
        command = ["replay", "-c", "crypto", "--device", "cpu", "--log-level", "warning", "--out", out]
        part = write_repeats(inputs, Path(folder, "part"), PEER_REPEATS)
        run_measured(*command, *part)  # compiles the kernels, if they are not cached
        usage = run_measured(*command, *write_repeats(inputs, Path(folder), repeats))
        job, ours = f"{repeats * changes / 1e6:.1f} M level changes", repeats * changes / usage.wall_s
        figures = [
            Figure(job, "wall time, with start-up", usage.wall_s, "s"),
            Figure(job, "CPU time, with start-up", usage.cpu_s, "s"),
            Figure(job, "peak memory", usage.peak_bytes / 1e6, "MB"),
            Figure("level changes a second", "warptape replay", ours / 1e6, "M"),
        ]
        for peer, is_tuned in PEERS.items():
            start = time.perf_counter()
            rows = peer_snapshots(*part, is_tuned=is_tuned)
            theirs = PEER_REPEATS * changes / (time.perf_counter() - start)
            check_equal(pd.read_parquet(out)[: len(rows)], rows)
            figures.append(Figure("level changes a second", peer, theirs / 1e6, "M"))
            figures.append(Figure("warptape's speed over the peer's", peer, ours / theirs, "times"))
    publish("depth", figures)


if __name__ == "__main__":
    main()

"""A sweep from start to table: prepared once, run here or on a cluster, and checked."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from warptape.kernels.array_types import Floats, Ints
from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.as_of import AsOf
from warptape.research.annualising import bars_per_year
from warptape.research.cluster import Cluster
from warptape.research.grid import METRICS, SETS_MAX, Grid
from warptape.research.markets import Market, read_markets
from warptape.research.quoted_markets import read_quoted_markets
from warptape.research.recorded_data import RecordedData
from warptape.research.signals import swept_position
from warptape.research.strategy import POSITION, Strategy, WalkForward
from warptape.research.sweep.running import Cpu, Gpu, Job, run_sets
from warptape.research.sweep.stages import SweepProgram, cut
from warptape.stream.device import Device, require_gpu

log = logging.getLogger(__name__)

CHECKED_SETS = 8
_CHECKED_BARS_MAX = 1 << 17
"""So few sets take long chunks, or handing those to threads would take longer than the GPU does."""
_LINE_EVERY_S = 10
_FLOAT32_COUNT_MAX = 1 << 24


class Sweep:
    """Making it reads the data, and computes all that the sets have in common."""

    def __init__(self, data: RecordedData, strategy: Strategy, device: Device) -> None:
        self.grid = Grid(strategy.grid)
        self.device, self._threads = device, data.threads
        self._folds = strategy.walk_forward.folds
        if (on := strategy.decides_on(data.output)) != "bar":
            raise WarptapeError(
                f"a sweep decides at bars, not on = {on!r}: use `backtest` for one set, or bar = '1 trades'"
            )
        features, axes = swept_position(data, strategy, self.grid)
        position = AsOf(0, bool(data.output.bar_rule)).in_bar_rows(features[POSITION])
        cutting = partial(cut, position, axes, strategy.dtype)
        is_quoted = strategy.fills == "quotes"
        read = read_quoted_markets if is_quoted else partial(read_markets, fields=("open", "close"))
        markets = read(data, strategy, features, cutting([])[1])
        program, _ = cutting([market.ts for market in markets])
        if (rows := self.grid.size * len(markets) * max(self._folds, 1)) > SETS_MAX:
            raise WarptapeError(
                f"sets, symbols and folds multiply to {rows:,} rows; the limit is {SETS_MAX:,}"
            )
        cuts_ts = _cuts_ts(markets, strategy.walk_forward)
        self.jobs = {market.name: _job(program, market, strategy, cuts_ts) for market in markets}

    def run(self, cluster: Cluster | None = None) -> pa.Table:
        sets = np.arange(self.grid.size)
        if cluster:
            # Small tasks even out, and lose little with their worker; a GPU needs large ones to be full.
            wanted = -(-cluster.slots * (1 if self.device == "gpu" else 4) // len(self.jobs))
            shares = np.array_split(sets, min(wanted, len(sets)))
            jobs = map(cluster.share, self.jobs.values())
            tasks = [(job, share, self.device, 1) for job in jobs for share in shares]
            results = np.split(np.concatenate(cluster.map(run_checked, tasks), axis=2), len(self.jobs), 2)
        else:
            advance = _progress(len(sets) * sum(len(job.times) for job in self.jobs.values()))
            results = [
                run_checked(job, sets, self.device, self._threads, advance) for job in self.jobs.values()
            ]
        return self._table(sets, results)

    def _table(self, sets: Ints, results: list[Floats]) -> pa.Table:
        parameters = self.grid.columns(sets)
        tables = []
        for name, windows in zip(self.jobs, results, strict=True):
            for fold in range(max(self._folds, 1)):
                labels: dict[str, Any] = {"symbol": name} if len(self.jobs) > 1 else {}
                labels |= {"fold": fold + 1} if self._folds else {}
                columns = {key: pa.repeat(value, len(sets)) for key, value in labels.items()} | parameters
                for prefix, metrics in zip(("", "oos_"), windows[2 * fold :], strict=False):
                    for key, row in zip(METRICS, metrics, strict=True):
                        columns[prefix + key] = pa.array(row, mask=np.isnan(row))
                    columns[f"{prefix}trades"] = columns[f"{prefix}trades"].cast(pa.int64())
                tables.append(pa.table(columns))
        return pa.concat_tables(tables)


def run_checked(
    job: Job, sets: Ints, device: Device, threads: int, advance: Callable[[int], object] = int
) -> Floats:
    """While a GPU works, the CPU runs a seeded sample of its sets, to compare."""
    if device == "cpu":
        return run_sets(job, sets, Cpu(job.program, threads), advance)
    sample = np.random.default_rng(0).choice(len(sets), min(CHECKED_SETS, len(sets)), replace=False)
    with ThreadPoolExecutor(1, "check") as thread:
        # Both devices are set up on this thread: Python 3.11 cannot parse source on two threads at once.
        expected = thread.submit(run_sets, job, sets[sample], Cpu(job.program, threads, _CHECKED_BARS_MAX))
        results = run_sets(job, sets, Gpu(job.program, open_cuda()), advance)
    if not np.allclose(results[:, :, sample], expected.result(), rtol=1e-9, atol=0, equal_nan=True):
        raise WarptapeError("the GPU's results differ from the CPU's on a sample of sets; use --device cpu")
    return results


def open_cuda() -> Any:
    require_gpu()
    from warptape.kernels.gpu.cuda import Cuda

    return Cuda(1.0)


def _cuts_ts(markets: list[Market], walk: WalkForward) -> list[int]:
    """The first bar of each part but the first. Symbols share them, or one would train on another's test."""
    if not walk.folds:
        return []
    ts = np.unique(np.concatenate([market.ts[market.first :] for market in markets]))
    parts = walk.train + walk.folds
    if len(ts) < parts:
        raise WarptapeError(f"strategy.walk_forward needs {parts} parts, but there are {len(ts)} bars")
    cuts_ts = [int(ts[len(ts) * part // parts]) for part in range(1, parts)]
    for fold, cut_ts in enumerate(cuts_ts[walk.train - 1 :], 1):
        log.info(
            "fold %d is out of sample from the bar that ends %sZ", fold, np.datetime64(cut_ts // 10**9, "s")
        )
    return cuts_ts


def _job(program: SweepProgram, market: Market, strategy: Strategy, cuts_ts: list[int]) -> Job:
    walk = strategy.walk_forward
    count = len(market.ts)
    windows: list[range] = []  # part 0 is the warm-up
    for test in range(walk.train + 1, walk.train + walk.folds + 1):
        windows += [range(1 if walk.anchored else test - walk.train, test), range(test, test + 1)]
    if strategy.dtype == "float32" and (count > _FLOAT32_COUNT_MAX or (abs(market.columns) > 1e9).any()):
        raise WarptapeError(
            "strategy.dtype: float32 cannot count over 16 million bars, "
            "nor hold times or other values over 1e9; use float64"
        )
    prices = np.column_stack([market.price("open"), market.price("close"), market.unit_costs()])
    edges = [0, market.first, *np.searchsorted(market.ts, cuts_ts).clip(market.first).tolist(), count]
    given = market.columns.astype(strategy.dtype, copy=False)
    yearly = strategy.bars_per_year or bars_per_year(market.ts[market.first :], market.is_crypto)
    windows = windows or [range(1, 2)]
    return Job(program, market.ts, prices, given, edges, windows, yearly, strategy.memory_budget)


def _progress(total: int) -> Callable[[int], None]:
    done = 0
    shown_at = time.monotonic()

    def advance(count: int) -> None:
        nonlocal done, shown_at
        done += count
        if time.monotonic() - shown_at > _LINE_EVERY_S:
            shown_at = time.monotonic()
            log.info("%.0f %% of the sweep is done", 100 * done / total)

    return advance

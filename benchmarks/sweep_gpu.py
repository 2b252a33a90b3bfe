"""Sweeps of 1.39 million simulated bars on a GPU, beside all the CPU's cores on a sample of the same sets.

Both GPU times include every copy, the CPU's check and the table of results. A whole call also reads the bars
from Arrow tables, and computes the features that have no parameter, on the CPU.
"""

import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np

import warptape
from benchmarks.common.sweep_data import CROSSOVER, SPREAD, simulated_bars
from benchmarks.harness import Figure, best_seconds, publish
from warptape.research.sweep.sweeping import Sweep, run_checked
from warptape.settings import load_settings

BARS, WARMING_BARS, CPU_SETS = 1_390_000, 1000, 1000
MILLION = {"position": CROSSOVER, "grid": {"fast": range(2, 1002), "slow": range(10, 10_010, 10)}}


def measure(name: str, bars: list[Any], config: dict[str, Any], rounds: int) -> Iterator[Figure]:
    runs, run = [], Sweep.run

    def timed_run(sweep: Sweep, *arguments: Any) -> Any:
        start = time.perf_counter()
        results = run(sweep, *arguments)
        runs.append((time.perf_counter() - start, sweep, results))
        return results

    warptape.sweep([table[:WARMING_BARS] for table in bars], **config, device="gpu")
    with mock.patch.object(Sweep, "run", timed_run):
        whole_s = best_seconds(
            lambda: warptape.sweep(bars, **config, device="gpu"), rounds, time.perf_counter
        )
    sweep_s, sweep, results = min(runs, key=lambda each: each[0])
    yield Figure(name, "GPU, whole call", whole_s, "s")
    yield Figure(name, "GPU, from bars in host memory", sweep_s, "s")

    (job,), threads = sweep.jobs.values(), load_settings().recording_threads
    sets = np.arange(CPU_SETS) + len(results) // 2
    start = time.perf_counter()
    (on_cpu,) = run_checked(job, sets, "cpu", threads)
    cpu_s = (time.perf_counter() - start) * len(results) / CPU_SETS
    yield Figure(name, f"CPU, scaled up from {CPU_SETS:,} sets", cpu_s, "s")
    on_gpu = results.select(["pnl", "sharpe", "max_drawdown", "trades"]).take(sets)
    np.testing.assert_array_equal([column.to_numpy() for column in on_gpu.columns], on_cpu)
    assert np.median(on_cpu[3]) > 100, "the sets hardly trade"


def main() -> None:
    bars = simulated_bars(BARS, "AB")
    figures = [
        *measure("spread, 10,000 sets", bars, SPREAD, 3),
        *measure("crossover, 1,000,000 sets", bars[:1], {"strategy": MILLION}, 1),
        *measure(
            "crossover, 1,000,000 sets, float32", bars[:1], {"strategy": MILLION | {"dtype": "float32"}}, 1
        ),
    ]
    publish("sweep_gpu", figures, gpu=True)


if __name__ == "__main__":
    main()

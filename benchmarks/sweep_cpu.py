"""An EMA crossover grid on simulated bars, beside vectorbt. Each runs in a process of its own.

Times are of a second call, so nothing compiles. Memory is the peak of the whole process.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import warptape
from benchmarks.common.sweep_data import CROSSOVER, simulated_bars
from benchmarks.harness import Figure, publish

BARS = 100_000
THREADS = ("WARPTAPE_THREADS", "NUMBA_NUM_THREADS")  # ours, and the peer's
GRID = {"fast": range(5, 105, 5), "slow": range(110, 410, 10)}


def run_own() -> None:
    (bars,), strategy = simulated_bars(BARS), {"position": CROSSOVER, "grid": GRID, "bars_per_year": 1}
    warptape.sweep(bars[:1000], strategy, device="cpu")
    start = time.perf_counter()
    table = warptape.sweep(bars, strategy, device="cpu")
    seconds, peak_kb = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    results = [column.to_pylist() for column in table.columns[2:]]
    name = f"warptape, {os.environ['WARPTAPE_THREADS']} of the cores"
    print(json.dumps({"name": name, "s": seconds, "kb": peak_kb, "results": results}))


def main() -> None:
    (bars,) = simulated_bars(BARS)
    with tempfile.TemporaryDirectory() as folder:
        np.savez(given := Path(folder, "given.npz"), open=bars["open"], close=bars["close"], **GRID)
        own = [sys.executable, "-m", "benchmarks.sweep_cpu", "own"]
        peer = ["uv", "run", "-q", Path(__file__).parent / "peers/sweep_vectorbt.py", given]
        runs = [
            json.loads(
                subprocess.check_output(command, env=os.environ | dict.fromkeys(THREADS, str(threads)))
            )
            for command, threads in [(own, 1), (own, os.cpu_count()), (peer, os.cpu_count())]
        ]
    case, figures = f"{len(GRID['fast']) * len(GRID['slow'])} sets over {BARS:,} bars", []
    for run in runs:
        np.testing.assert_allclose(run["results"], runs[-1]["results"], rtol=1e-6, atol=1e-7)
        figures += [
            Figure(case, run["name"], run["s"], "s"),
            Figure("peak memory", run["name"], run["kb"] / 1024, "MB"),
        ]
    publish("sweep_cpu", figures)


if __name__ == "__main__":
    run_own() if sys.argv[1:] == ["own"] else main()

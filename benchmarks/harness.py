"""Timing, and the result files that every case writes."""

import csv
import os
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from warptape.stream.device import gpu_name

RESULTS = Path(os.environ.get("BENCHMARK_RESULTS_FOLDER", Path(__file__).parent / "results"))


class Figure(NamedTuple):
    measure: str
    subject: str
    value: float
    unit: str


def best_seconds(
    work: Callable[[], object], rounds: int = 3, clock: Callable[[], float] = time.process_time
) -> float:
    """The quickest of a few runs, in CPU seconds unless another clock is given."""
    timings = []
    for _ in range(rounds):
        start = clock()
        work()
        timings.append(clock() - start)
    return min(timings)


def median_seconds(subjects: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """In CPU seconds. They take turns, so that a busy spell slows all alike."""
    timings = [[best_seconds(work, rounds=1) for work in subjects.values()] for _ in range(rounds)]
    return dict(zip(subjects, map(statistics.median, zip(*timings, strict=True)), strict=True))


def hardware(gpu: bool = False) -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((line.split(": ")[1] for line in lines if line.startswith("model name")), platform.machine())
    description = f"{os.cpu_count()} cores of {model}"
    if gpu:
        description += f"; {gpu_name()}"
    return description


def publish(case: str, figures: Iterable[Figure], gpu: bool = False) -> None:
    """Print the figures, and keep them in `results/CASE.csv` with the hardware's name."""
    machine = hardware(gpu)
    RESULTS.mkdir(exist_ok=True)
    print(f"{case}, on {machine}")
    with (RESULTS / f"{case}.csv").open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow([*Figure._fields, "hardware"])
        for measure, subject, value, unit in figures:
            writer.writerow([measure, subject, f"{value:.4g}", unit, machine])
            print(f"  {measure:<44} {subject:<36} {value:>12.4g} {unit}", flush=True)

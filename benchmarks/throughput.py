"""The engine alone, from the event ring to the result ring, on a simulated market of 8,000 symbols."""

import argparse
import time
from collections.abc import Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.common.engines import (
    BATCH_MAX,
    DEVICES,
    check_agree,
    full_market,
    grids,
    history,
    in_ring,
    seconds_for,
    warm_engine,
    warm_engines,
)
from benchmarks.harness import Figure, best_seconds, publish
from warptape.connectors.feed.cores import usable_cores
from warptape.connectors.files.replay import open_files
from warptape.kernels.records import EVENT, Records
from warptape.settings import load_settings
from warptape.stream.engine import Engine
from warptape.stream.instruments import Instruments
from warptape.stream.rejects import Rejects
from warptape.tools.profiling import Stopwatch

STANDARD = load_settings("stocks").feature_set()
CORES = int(usable_cores())
SUBJECTS = {"one core": {"device": "cpu"}, "all cores": {"device": "cpu", "threads": CORES}}
SUBJECTS |= {"GPU": {"device": "gpu", "threads": CORES}} if "gpu" in DEVICES else {}
ROUNDS = 3
WIDE = 1024


def rate(engine: Engine, events: Records) -> float:
    """In millions of events a second: the median of a few consecutive stretches."""
    stretches = np.array_split(in_ring(engine, events), ROUNDS)
    return median(len(stretch) / seconds_for(engine, stretch) for stretch in stretches) / 1e6


def standard_set() -> Iterator[Figure]:
    market, stopwatches = full_market(), {name: Stopwatch() for name in SUBJECTS}
    engines = {
        name: warm_engine(STANDARD, earlier=history(100), watch=stopwatches[name].watch, **options)
        for name, options in SUBJECTS.items()
    }
    check_agree(engines, market.events(500_000))
    events = market.events(ROUNDS * 32 * BATCH_MAX)
    for name, engine in engines.items():
        stopwatches[name].stage_s.clear()
        yield Figure("standard set", name, rate(engine, events), "M events/s")
        for stage, stage_s in stopwatches[name].stage_s.items():
            yield Figure(f"standard set, stage {stage}", name, stage_s / len(events) * 1e9, "ns/event")


def wide_set() -> Iterator[Figure]:
    market, measure = full_market(trade_share=1), f"{WIDE:,} features"
    engines = warm_engines(grids(WIDE), history(WIDE // 4), SUBJECTS)
    check_agree(engines, market.events(BATCH_MAX))
    events = market.events(ROUNDS * 10 * BATCH_MAX)
    for name, engine in engines.items():
        yield Figure(
            measure, name, rate(engine, events[: BATCH_MAX if name == "one core" else None]), "M events/s"
        )
    if "GPU" in engines:
        yield Figure(measure, "the link's limit", link_bytes_per_s() / (4 * WIDE) / 1e6, "M events/s")


def link_bytes_per_s() -> float:
    import cupy
    import cupyx

    on_device, on_host = cupy.ones(1 << 28, np.uint8), cupyx.empty_pinned(1 << 28, np.uint8)
    return on_host.nbytes / best_seconds(lambda: on_device.get(out=on_host), 5, time.perf_counter)


def real_day(path: Path) -> Iterator[Figure]:
    instruments, events = Instruments(), np.empty(1 << 22, EVENT)
    with closing(open_files([path], instruments, Rejects())) as files:
        count = 0
        while count < len(events) and (more := files.read_into(events[count:])):
            count += more
    engines = {
        name: Engine(STANDARD, instruments, Rejects(), **options) for name, options in SUBJECTS.items()
    }
    check_agree(engines, events[: count // 4])
    for name, engine in engines.items():
        yield Figure("standard set, real day", name, rate(engine, events[count // 4 : count]), "M events/s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--real-day", type=Path, help="a recording to time as well")
    path = parser.parse_args().real_day
    figures = chain(standard_set(), wide_set(), real_day(path) if path else ())
    publish("throughput", figures, gpu="gpu" in DEVICES)

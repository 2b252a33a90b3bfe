"""The time for one batch on each device, by its size and the number of features, on a simulated market."""

from collections.abc import Iterator

import numpy as np

from benchmarks.common.engines import (
    DEVICES,
    batch_seconds,
    check_agree,
    full_market,
    grids,
    history,
    warm_engines,
)
from benchmarks.harness import Figure, publish

FEATURE_COUNTS = (8, 32, 128, 1024)
BATCH_SIZES = (1, 4, 16, 64, 256, 1024, 4096, 16_384, 65_536)


def measure() -> Iterator[Figure]:
    for count in FEATURE_COUNTS:
        market = full_market(trade_share=1)
        engines = warm_engines(grids(count), history(count // 4 + 2))
        check_agree(engines, market.events(10_000))
        for size in BATCH_SIZES:
            events = market.events(min(200 * size, 3 * BATCH_SIZES[-1]))
            for device, engine in engines.items():
                median_us = np.median(batch_seconds(engine, events, size)) * 1e6
                yield Figure(f"{count} features, batch of {size}", device.upper(), median_us, "µs")


if __name__ == "__main__":
    publish("crossover", measure(), gpu="gpu" in DEVICES)

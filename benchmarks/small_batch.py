"""One trade for each of 200 simulated symbols, to 20 features in the result ring, beside an empty launch."""

import gc
import time
from collections.abc import Iterator

import numpy as np

from benchmarks.common.engines import DEVICES, batch_seconds, check_agree, history, in_ring, warm_engines
from benchmarks.harness import Figure, publish
from warptape.kernels.features.spec import FeatureSet, OutputSpec
from warptape.kernels.records import WARM_UP, Records

SYMBOLS, BATCHES = 200, 10_000
INDICATORS = ("ema", "sma", "std", "zscore", "rsi")
FEATURES = {f"{name}_{n}": f"{name}(price, {n})" for name in INDICATORS for n in (10, 20, 50, 100)}


def rounds_of_trades(count: int) -> Records:
    """Every symbol's first trade, then every symbol's second, and so on."""
    events = history(count, SYMBOLS)
    each = [np.flatnonzero(events["instrument"] == symbol)[:count] for symbol in range(SYMBOLS)]
    rounds = events[np.column_stack(each).ravel()]
    rounds["ts"], rounds["flags"] = np.sort(rounds["ts"]), rounds["flags"] & ~np.uint16(WARM_UP)
    return rounds


def empty_launch_seconds() -> Iterator[float]:
    import cupy

    kernel = cupy.RawKernel('extern "C" __global__ void nothing() {}', "nothing").kernel
    stream = cupy.cuda.Stream(non_blocking=True)
    for _ in range(BATCHES):
        start = time.perf_counter()
        kernel((1,), (1,), (), stream=stream)
        stream.synchronize()
        yield time.perf_counter() - start


def measure() -> Iterator[Figure]:
    earlier, checked, timed = np.split(rounds_of_trades(BATCHES + 300), [200 * SYMBOLS, 300 * SYMBOLS])
    features = FeatureSet((OutputSpec(FEATURES, on="trade"),))
    engines = warm_engines(features, earlier, batch_max=SYMBOLS)
    check_agree(engines, checked)
    gc.freeze()  # as the service does
    seconds = {
        device.upper(): batch_seconds(engine, in_ring(engine, timed), SYMBOLS)
        for device, engine in engines.items()
    }
    if "gpu" in engines:
        seconds["an empty launch"] = list(empty_launch_seconds())
    for percent in (50, 99):
        for subject, timings in seconds.items():
            yield Figure(
                f"200 symbols by 20 features, p{percent}",
                subject,
                np.percentile(timings, percent) * 1e6,
                "µs",
            )


if __name__ == "__main__":
    publish("small_batch", measure(), gpu="gpu" in DEVICES)

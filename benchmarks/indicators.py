"""Each indicator, and then all at once, beside array code in NumPy and CuPy.

A batch has one simulated event for each of 8,000 symbols, which suits array code best. Every subject
starts and ends in host memory.
"""

import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks.common.engines import DEVICES, SYMBOLS, full_market
from benchmarks.harness import Figure, publish
from warptape.kernels import records
from warptape.kernels.features.spec import FeatureSet, OutputSpec
from warptape.stream.engine import Engine
from warptape.stream.rejects import Rejects

SETTLING_BATCHES, TIMED_BATCHES = 300, 30
WINDOW, TICKS = 20, 32
FEATURES = {
    "EMA": "ema(price, 20)",
    "RSI": "rsi(price, 14)",
    "MACD": "macd(price, 12, 26, 9).hist",
    "Bollinger": "bollinger(price, 20, 2).upper",
    "normalisation": "zscore(price, 20)",
    "book": "spread",
}


class Arrays:
    """The same features as a user would write them, with an array of symbols for each piece of state."""

    def __init__(self, xp: Any) -> None:
        self._xp, self._kept, self._count = xp, {}, 0
        self._window, self._sizes = xp.zeros((WINDOW, SYMBOLS)), xp.zeros((SYMBOLS, 2, TICKS))

    def run(self, names: list[str], prices: np.ndarray, levels: np.ndarray) -> np.ndarray:
        xp = self._xp
        if names != ["book"]:
            price = self._window[self._count % WINDOW] = xp.asarray(prices)
            self._count += 1
        values = xp.stack(
            [self.book(levels) if name == "book" else getattr(self, name.lower())(price) for name in names]
        )
        return values if xp is np else values.get()

    def ema(self, x: Any, weight: float = 2 / 21, name: str = "ema") -> Any:
        mean = self._kept.get(name, x)
        self._kept[name] = mean + weight * (x - mean)
        return self._kept[name]

    def rsi(self, price: Any) -> Any:
        change, self._kept["price"] = price - self._kept.get("price", price - 0.01), price
        gain, move = (
            self.ema(self._xp.maximum(change, 0), 1 / 14, "gain"),
            self.ema(abs(change), 1 / 14, "move"),
        )
        return 100 * gain / move

    def macd(self, price: Any) -> Any:
        line = self.ema(price, 2 / 13, "fast") - self.ema(price, 2 / 27, "slow")
        return line - self.ema(line, 2 / 10, "signal")

    def bollinger(self, _: Any) -> Any:
        return self._window.mean(0) + 2 * self._window.std(0)

    def normalisation(self, price: Any) -> Any:
        return (price - self._window.mean(0)) / self._window.std(0)

    def book(self, levels: np.ndarray) -> Any:
        side, tick, size = self._xp.asarray(levels)
        self._sizes[self._xp.arange(SYMBOLS), side, tick] = size
        return (self._sizes > 0).argmax(2).sum(1) + 2.0


def batches() -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Prices, and level changes as rows of side, ticks from the middle, and size."""
    random, prices = np.random.default_rng(0), np.full(SYMBOLS, 100.0)
    for _ in range(SETTLING_BATCHES + TIMED_BATCHES):
        prices = prices + random.normal(0, 0.05, SYMBOLS)
        yield prices, random.integers(0, [[2], [TICKS], [4]], (3, SYMBOLS))


def as_events(prices: np.ndarray, levels: np.ndarray) -> records.Records:
    events = trades, changes = np.zeros((2, SYMBOLS), records.EVENT)
    events["ts"], events["instrument"] = records.SECOND_NS, np.arange(SYMBOLS)
    trades["kind"], trades["flags"], trades["values"][:, 0] = records.TRADE, records.REGULAR_TRADE, prices
    changes["kind"], changes["flags"], changes["side"] = (
        records.LEVEL,
        records.ENDS_MESSAGE,
        1 - 2 * levels[0],
    )
    changes["values"][:, 0], changes["values"][:, 1] = 100 - changes["side"] * (1 + levels[1]), levels[2]
    return events


def our_subject(names: list[str], device: str, memory: str) -> Callable[..., np.ndarray]:
    on = "book" if "book" in names else "trade"
    features = FeatureSet(
        (OutputSpec({name: FEATURES[name] for name in names}, on=on),), book_levels_max=TICKS
    )
    engine = Engine(features, full_market().instruments(), Rejects(), device=device, memory=memory)
    kinds = slice(names == ["book"], 1 + ("book" in names))

    def run(events: records.Records, *_: Any) -> np.ndarray:
        (batch,) = engine.process(events[kinds].ravel())
        return batch.rows[0].values.T.copy()

    return run


def array_subject(names: list[str], module: str) -> Callable[..., np.ndarray]:
    arrays = Arrays(__import__(module))
    return lambda _, prices, levels: arrays.run(names, prices, levels)


def measure() -> Iterator[Figure]:
    inputs = [(as_events(*batch), *batch) for batch in batches()]
    for names in (*([name] for name in FEATURES), list(FEATURES)):
        subjects = {"NumPy": array_subject(names, "numpy"), "CPU": our_subject(names, "cpu", "plain")}
        if "gpu" in DEVICES:
            subjects["CuPy"] = array_subject(names, "cupy")
            subjects |= {
                f"GPU, {kind}": our_subject(names, "gpu", kind) for kind in ("plain", "pinned", "unified")
            }
        expected = None
        for subject, run in subjects.items():
            seconds = []
            for batch in inputs:
                start = time.perf_counter()
                values = run(*batch)
                seconds.append(time.perf_counter() - start)
            expected = values if expected is None else expected
            np.testing.assert_allclose(values, expected, rtol=0, atol=1e-6, equal_nan=False, err_msg=subject)
            median_us = np.median(seconds[SETTLING_BATCHES:]) * 1e6
            yield Figure(names[0] if len(names) == 1 else "all fused", subject, median_us, "µs")


if __name__ == "__main__":
    publish("indicators", measure(), gpu="gpu" in DEVICES)

"""What the engine's benchmarks share: simulated markets, warmed engines, and timing from ring to ring."""

import time
from collections.abc import Mapping
from functools import cache

import numpy as np

from warptape.connectors.simulated_market.market import START_MS, SimulatedMarket
from warptape.connectors.simulated_market.schedule import Schedule
from warptape.kernels.features.spec import FeatureSet, OutputSpec
from warptape.kernels.records import EVENT, WARM_UP, Records
from warptape.stream.device import gpu_obstacle
from warptape.stream.engine import Engine
from warptape.stream.rejects import Rejects

SYMBOLS = 8000
BATCH_MAX = 65_536
DEVICES = ("cpu",) if gpu_obstacle() else ("cpu", "gpu")


def full_market(trade_share: float = 0.2, symbols: int = SYMBOLS) -> SimulatedMarket:
    """The busiest symbol has 4 % of the events."""
    return SimulatedMarket(symbols, trade_share=trade_share, schedule=Schedule(350_000))


def grids(count: int) -> FeatureSet:
    """That many features in float32, for each trade: four indicators, at every length from 2 up."""
    lengths = f"range(2, {2 + count // 4})"
    features = {name: f"{name}(price, {lengths})" for name in ("ema", "sma", "zscore", "rsi")}
    return FeatureSet((OutputSpec(features, on="trade", dtype="float32"),))


@cache
def history(trades_each: int, symbols: int = SYMBOLS) -> Records:
    """Earlier trades, spread evenly: a window that is not yet full would be too cheap."""
    market = SimulatedMarket(
        symbols, trade_share=1, busiest_share=0, schedule=Schedule(350_000), start_ms=START_MS - 600_000
    )
    events = market.events(trades_each * symbols * 11 // 10)
    events["flags"] |= WARM_UP
    return events


def warm_engine(features: FeatureSet, device: str, earlier: Records, **options: object) -> Engine:
    options = {"batch_max": BATCH_MAX} | options
    engine = Engine(features, full_market().instruments(), Rejects(), device=device, **options)
    seconds_for(engine, earlier)
    return engine


def warm_engines(
    features: FeatureSet, earlier: Records, subjects: Mapping[str, dict] | None = None, **options: object
) -> dict[str, Engine]:
    """By default, one on each device. The last warms up soonest, so the others start from its state."""
    subjects = subjects or {device: {"device": device} for device in DEVICES}
    engines = {
        name: warm_engine(features, earlier=earlier[:0], **own, **options) for name, own in subjects.items()
    }
    *others, last = engines.values()
    seconds_for(last, earlier)
    for engine in others:
        engine.restore(last.snapshot())
    return engines


def in_ring(engine: Engine, events: Records) -> Records:
    ring = engine.allocate(events.nbytes)
    ring[:] = events.view(np.uint8)
    return ring.view(EVENT)


def seconds_for(engine: Engine, events: Records) -> float:
    start = time.perf_counter()
    for _ in engine.process(events):
        pass
    return time.perf_counter() - start


def batch_seconds(engine: Engine, events: Records, size: int) -> list[float]:
    return [
        seconds_for(engine, events[start : start + size]) for start in range(0, len(events) - size + 1, size)
    ]


def values_of(engine: Engine, events: Records) -> np.ndarray:
    return np.concatenate([batch.rows[0].values.copy() for batch in engine.process(events)])


def check_agree(engines: dict[str, Engine], events: Records) -> None:
    first, *others = (values_of(engine, events) for engine in engines.values())
    assert np.isfinite(first).mean() > 0.6
    for values in others:
        np.testing.assert_allclose(values, first, rtol=1e-9)

"""What an event costs the ingest process and a worker, beside one process that does it all.

A simulated market goes over a socket to real processes, which compute the standard set and publish Arrow
to Apache Kafka. The broker's own time is not counted. It fails unless the worker's rows are exactly those
of a replay of the journal.
"""

import json
import tempfile
import time
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.harness import Figure, publish
from support.broker import Broker, RunningBroker
from support.crew import Crew, assert_same_tables
from support.scripted import frame
from support.service import Service
from warptape.connectors.simulated_market.market import START_MS, SimulatedMarket

EVENTS_PER_FRAME, WARM_FRAMES, BURST_FRAMES = 7, 20_000, 80_000
PACED_RATE, PACED_FRAMES = 10_000, 6000
PARTITIONS = 8


class Load(NamedTuple):
    name: str
    symbols: int
    trade_share: float
    on: str
    is_paced_too: bool = False


LOADS = (
    Load("stocks, a row a trade", 11_400, 0.2, "trade", is_paced_too=True),
    Load("options, a row a trade", 100_000, 0.001, "trade"),
    Load("stocks, a row an event", 11_400, 0.2, "event"),
)


def cpu_s(service: Service) -> float:
    return sum(psutil.Process(service.process.pid).cpu_times()[:2])


def wait_for_events(service: Service, count: int) -> None:
    def is_done() -> bool:
        time.sleep(0.25)  # asking costs the service time too
        counts = json.loads(service.get("/status"))
        return counts["events"] >= count and not counts["rows_unacknowledged"]

    service.wait_for(is_done)


def warm_up_frames(market: SimulatedMarket) -> list[bytes]:
    """Quotes for every symbol in turn, so that what is measured has no first sight of one."""
    quote = {"ev": "Q", "bp": 50, "bs": 1, "ap": 51, "as": 1, "t": START_MS}
    quotes = (quote | {"sym": symbol} for symbol in cycle(market.symbols))
    return [frame(*islice(quotes, EVENTS_PER_FRAME)) for _ in range(WARM_FRAMES)]


def measure(load: Load, crew: Crew, services: dict[str, Service], frames: list[bytes]) -> Iterator[Figure]:
    """The last of the services is the one that makes rows."""
    last, sent = list(services.values())[-1], 0

    def spend(frame_count: int, rate: float = 0) -> dict[str, float]:
        nonlocal sent
        before, start_s = {name: cpu_s(each) for name, each in services.items()}, time.monotonic()
        step = 1 if rate else frame_count
        for number in range(0, frame_count, step):
            if rate:
                time.sleep(max(start_s + number * EVENTS_PER_FRAME / rate - time.monotonic(), 0))
            crew.send(frames[sent + number : sent + number + step])
        sent += frame_count
        wait_for_events(last, sent * EVENTS_PER_FRAME)
        events = frame_count * EVENTS_PER_FRAME
        return {name: 1e6 * (cpu_s(each) - before[name]) / events for name, each in services.items()}

    spend(WARM_FRAMES)
    for name, cost_us in spend(BURST_FRAMES).items():
        yield Figure(f"{load.name}: flat out", name, cost_us, "CPU us an event")
    for name, cost_us in spend(PACED_FRAMES, PACED_RATE).items() if load.is_paced_too else ():
        yield Figure(f"{load.name}: {PACED_RATE:,} a second", name, cost_us * PACED_RATE / 1e6, "cores")


def compare(load: Load, broker: RunningBroker, folder: Path) -> Iterator[Figure]:
    market = SimulatedMarket(load.symbols, trade_share=load.trade_share)
    frames = warm_up_frames(market) + market.frames(BURST_FRAMES + PACED_FRAMES * load.is_paced_too)
    options = ("--on", load.on, "--format", "arrow")
    never = {"WARPTAPE_STATE__CHECKPOINT_EVERY": "1h", "WARPTAPE_SCALE__GROUP_TIMEOUT": "60s"}
    with Crew(broker, f"{folder.name}-one", folder / "one", *options, partitions=PARTITIONS, **never) as crew:
        alone = crew.start("all")
        yield from measure(load, crew, {"one process": alone}, frames)
        row_count = alone.metric("rows_total")
    with Crew(broker, folder.name, folder, *options, partitions=PARTITIONS, **never) as crew:
        worker, ingest = crew.start("worker"), crew.start("ingest")
        yield from measure(load, crew, {"ingest": ingest, "one worker": worker}, frames)
        ingest.stop()
        worker.stop()
    rows, _ = crew.rows()
    assert len(rows) == row_count
    assert_same_tables(rows, crew.rows_of_one_process())
    topic_bytes = sum(len(message.value) for message in broker.messages(crew.events_topic))
    state_bytes = sum(crew.checkpoints(number)[-1].stat().st_size for number in range(PARTITIONS))
    yield Figure(load.name, "events topic", topic_bytes / len(frames) / EVENTS_PER_FRAME, "bytes an event")
    yield Figure(load.name, "checkpoints", state_bytes / load.symbols, "bytes a symbol")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, Broker(folder) as broker:
        runs = (compare(load, broker, Path(folder, f"load{index}")) for index, load in enumerate(LOADS))
        publish("scale_out", [figure for run in runs for figure in run])


if __name__ == "__main__":
    main()

"""From a websocket to Apache Kafka: `warptape run` beside a hand-written loop, on a simulated market.

    uv run python -m benchmarks.kafka [--events N] [--ticks N]

Each subject is its own process, and only its CPU time counts. The broker is the tests' own.
"""

import argparse
import asyncio
import gc
import math
import os
import sys
import tempfile
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import orjson
import psutil
import uvloop
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from websockets.asyncio.server import ServerConnection, serve

from benchmarks.harness import Figure, publish
from benchmarks.peers.kafka_loop import FEATURES
from support.broker import Broker
from warptape.connectors.kafka import KafkaSettings
from warptape.connectors.kafka.cluster import find_topic
from warptape.connectors.simulator.market import SimulatedMarket
from warptape.connectors.simulator.schedule import Schedule

SYMBOLS = 500
WARM_UP_EVENTS = 14_000
WARM_UP_TICKS = 300
TICK_GAP_S = 0.002
LOOP, WARPTAPE, WITH_JOURNAL = "hand-written loop", "warptape", "warptape with --state"
BARE = "bare aiokafka round trip"


class Subject(NamedTuple):
    """A process that has subscribed to our feed, and a reader of its topic."""

    feed: ServerConnection
    process: psutil.Process
    consumer: AIOKafkaConsumer

    def cpu_s(self) -> float:
        return sum(self.process.cpu_times()[:2])

    async def flood(self, frames: list[bytes], until_rows: int) -> None:
        for frame in frames:
            await self.feed.send(frame, text=True)
        while sum((await self.consumer.end_offsets(self.consumer.assignment())).values()) < until_rows:
            await asyncio.sleep(0.05)


def command_for(name: str, url: str, broker: str, topic: str, state: str) -> list[str]:
    if name == LOOP:
        return [sys.executable, "-m", "benchmarks.peers.kafka_loop", url, broker, topic]
    command = [sys.executable, "-m", "warptape", "run", "--url", url, "--subscribe", "T.*,Q.*"]
    command += ["--kafka", broker, "--topic", topic, "--device", "cpu", "--http", "off", "--on", "event"]
    command += ["--log-level", "error", *(f"-f{name}={text}" for name, text in FEATURES.items())]
    return [*command, "--state", state] if name == WITH_JOURNAL else command


@asynccontextmanager
async def new_topic(broker: str, partitions: int) -> AsyncIterator[tuple[str, AIOKafkaConsumer]]:
    topic = uuid.uuid4().hex
    await find_topic(KafkaSettings(broker, partitions=partitions), topic, create=True)
    async with AIOKafkaConsumer(bootstrap_servers=broker, auto_offset_reset="earliest") as consumer:
        consumer.assign([TopicPartition(topic, number) for number in range(partitions)])
        yield topic, consumer


@asynccontextmanager
async def started(name: str, broker: str, partitions: int) -> AsyncIterator[Subject]:
    """A feed that sends only when told, unlike the simulator's, so that start-up is not measured."""
    subscribed: asyncio.Future[ServerConnection] = asyncio.Future()

    async def greet(feed: ServerConnection) -> None:
        await feed.send('[{"ev":"status","status":"connected"}]')
        await feed.recv()
        await feed.send('[{"ev":"status","status":"auth_success"}]')
        await feed.recv()
        await feed.send('[{"ev":"status","status":"success","message":"subscribed to: T.*,Q.*"}]')
        subscribed.set_result(feed)
        await feed.wait_closed()

    async with AsyncExitStack() as stack:
        topic, consumer = await stack.enter_async_context(new_topic(broker, partitions))
        server = await stack.enter_async_context(
            serve(greet, "127.0.0.1", 0, compression=None, ping_interval=None)
        )
        url = f"ws://127.0.0.1:{server.sockets[0].getsockname()[1]}/stocks"
        command = command_for(name, url, broker, topic, stack.enter_context(tempfile.TemporaryDirectory()))
        child = await asyncio.create_subprocess_exec(
            *command, env=os.environ | {"POLYGON_API_KEY": "benchmark"}
        )
        stack.push_async_callback(child.wait)
        stack.callback(child.kill)
        yield Subject(await asyncio.wait_for(subscribed, 300), psutil.Process(child.pid), consumer)


async def rows_by_symbol(consumer: AIOKafkaConsumer, count: int) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    while len(rows) < count:
        for messages in (await consumer.getmany(timeout_ms=1000)).values():
            rows += [orjson.loads(message.value) for message in messages]
    return sorted(rows, key=lambda row: row["symbol"])


def check_agreement(theirs: list[dict[str, Any]], ours: list[dict[str, Any]]) -> None:
    """To 1e-6, which is what the loop's running sums of squares keep."""
    for their_row, our_row in zip(theirs, ours, strict=True):
        for name, value in their_row.items():
            is_close = isinstance(value, float) and math.isclose(value, our_row[name], abs_tol=1e-6)
            assert is_close or value == our_row[name], (name, their_row, our_row)


async def throughput(broker: str, events: int, per_frame: int) -> list[Figure]:
    market = SimulatedMarket(SYMBOLS, schedule=Schedule(events_per_frame=per_frame))
    warm_up, frames = market.frames(WARM_UP_EVENTS // per_frame), market.frames(events // per_frame)
    total = (len(warm_up) + len(frames)) * per_frame
    rates, expected = {}, []
    for name in (LOOP, WARPTAPE, WITH_JOURNAL):
        async with started(name, broker, KafkaSettings.partitions) as subject:
            await subject.flood(warm_up, len(warm_up) * per_frame)
            start_s = subject.cpu_s()
            await subject.flood(frames, total)
            rates[name] = len(frames) * per_frame / (subject.cpu_s() - start_s)
            rows = await rows_by_symbol(subject.consumer, total)
        check_agreement(expected := expected or rows, rows)
    measure = f"websocket to Kafka, {per_frame} events a frame"
    figures = [Figure(measure, name, rate, "events per CPU second") for name, rate in rates.items()]
    for name in (WARPTAPE, WITH_JOURNAL):
        figures.append(Figure(measure, name, rates[name] / rates[LOOP], "times the loop"))
    return figures


async def trip_us(send: Callable[[], Awaitable[object]], consumer: AIOKafkaConsumer) -> tuple[float, bytes]:
    await asyncio.sleep(TICK_GAP_S)
    start_s = time.perf_counter()
    await send()
    message = await consumer.getone()
    return (time.perf_counter() - start_s) * 1e6, message.value


async def latency(broker: str, ticks: int) -> list[Figure]:
    """Subjects take turns, so that they meet the same noise. The bare trip carries warptape's message.

    Topics have one partition: with more, a message can wait for the consumer's 500 ms fetch of the others.
    """
    frames = SimulatedMarket(SYMBOLS, schedule=Schedule(events_per_frame=1)).frames(WARM_UP_TICKS + ticks)
    trips: dict[str, list[float]] = {name: [] for name in (LOOP, WARPTAPE, WITH_JOURNAL, BARE)}
    async with AsyncExitStack() as stack:
        subjects = {
            name: await stack.enter_async_context(started(name, broker, 1)) for name in list(trips)[:-1]
        }
        topic, consumer = await stack.enter_async_context(new_topic(broker, 1))
        producer = AIOKafkaProducer(bootstrap_servers=broker, enable_idempotence=True)
        await stack.enter_async_context(producer)
        for frame in frames:
            for name, subject in subjects.items():
                took_us, row = await trip_us(partial(subject.feed.send, frame, text=True), subject.consumer)
                trips[name].append(took_us)
            key = orjson.loads(row)["symbol"].encode()
            trips[BARE].append((await trip_us(partial(producer.send, topic, row, key), consumer))[0])
    figures = []
    for rank in (50, 99):
        measure = f"tick to consumer at a low rate, p{rank}"
        found = {name: float(np.percentile(times[WARM_UP_TICKS:], rank)) for name, times in trips.items()}
        figures += [Figure(measure, name, value, "us") for name, value in found.items()]
        for name in (WARPTAPE, WITH_JOURNAL):
            figures.append(Figure(measure, name, found[name] / found[BARE], "times the bare trip"))
    return figures


async def measure_all(broker: str, events: int, ticks: int) -> list[Figure]:
    figures = []
    for per_frame in (50, 7) if events else ():
        figures += await throughput(broker, events, per_frame)
    gc.collect()
    gc.freeze()  # this process's own collections would be charged to the subjects
    return figures + (await latency(broker, ticks) if ticks else [])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=300_000)
    parser.add_argument("--ticks", type=int, default=2000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Broker(folder) as broker:
        publish("kafka", uvloop.run(measure_all(broker.address, arguments.events, arguments.ticks)))


if __name__ == "__main__":
    main()

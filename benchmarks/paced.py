"""Frame received to rows ready, in the real service, with a simulated market sent at an even pace.

Another process sends each frame at its own time, over loopback. Frames are journalled on disk, and
every event is timed. The sender spins, so the machine needs at least three free cores.
On the CPU, small batches are computed on the socket's thread; `--direct 0` hands every one to the other.
"""

import argparse
import asyncio
import itertools
import multiprocessing
import tempfile
import time
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection

import uvloop
from websockets.frames import Frame, Opcode

from benchmarks.harness import Figure, publish
from support.scripted import KEY
from support.service import Feed, wait_until
from warptape.connectors.simulator.market import SimulatedMarket
from warptape.connectors.simulator.schedule import Schedule
from warptape.kernels.features.schema import RowSchema
from warptape.monitor import Monitor
from warptape.service import live
from warptape.service.process import serve
from warptape.settings import load_settings
from warptape.stream.edges import Sink

EVENTS_PER_FRAME = 7
WARM_UP_S = 2
"""Left out: most symbols are first seen here."""


def send(options: argparse.Namespace, parent: Connection) -> None:
    """Tell the parent the URL; then, after the warm-up and at the end, the frames sent and worst lateness."""
    frames_per_s = options.rate / EVENTS_PER_FRAME
    market = SimulatedMarket(options.symbols, schedule=Schedule(options.rate))
    frames = market.frames(int(frames_per_s * (WARM_UP_S + options.seconds)))
    frames = [Frame(Opcode.TEXT, frame).serialize(mask=False) for frame in frames]
    with Feed() as feed:
        parent.send(feed.url)
        wait_until(feed.has_new_subscriber)
        start_s, sent = time.perf_counter(), 0
        for last in (int(frames_per_s * WARM_UP_S), len(frames)):
            late_s = 0.0
            while sent < last:
                elapsed_s = time.perf_counter() - start_s
                if (due := min(int(elapsed_s * frames_per_s) + 1, last)) > sent:
                    feed.send_raw(b"".join(frames[sent:due]))
                    late_s, sent = max(late_s, elapsed_s - sent / frames_per_s), due
            parent.send((sent, late_s))
        parent.poll(None)  # until the parent has gone


class UntappedMonitor(Monitor):
    """With no sink at all, the stage `total` ends when rows are ready."""

    def tap(self, schemas: Sequence[RowSchema], sinks: Mapping[str, Sequence[Sink]]) -> dict[str, list[Sink]]:
        return {}


async def measure(monitor: Monitor, sender: Connection) -> list[Figure]:
    stop = asyncio.Event()
    serving = asyncio.create_task(serve(monitor, stop))
    await _hear(sender, serving)
    before, start_s, start_cpu_s = monitor.snapshot(), time.perf_counter(), time.process_time()
    frames, late_s = await _hear(sender, serving)
    sent_s = time.perf_counter()
    while monitor.pipeline.status().events < frames * EVENTS_PER_FRAME and not serving.done():
        await asyncio.sleep(0.001)
    end_s, cpu_s, after = time.perf_counter(), time.process_time() - start_cpu_s, monitor.snapshot()
    stop.set()
    await serving

    events = after.pipeline.events - before.pipeline.events
    facts = [
        ("rate achieved", events / (end_s - start_s), "events/s"),
        ("mean batch", events / (after.pipeline.batches - before.pipeline.batches), "events"),
        ("processor time", cpu_s / (end_s - start_s), "cores"),
        ("processor time for each event", 1e6 * cpu_s / events, "µs"),
        ("backlog at the end", (end_s - sent_s) * 1000, "ms"),
        ("the sender's worst lateness", late_s * 1000, "ms"),
    ]
    for stage, name in itertools.product(("total", "decode", "queue", "compute"), ("p50", "p99", "max")):
        label = "received to rows ready" if stage == "total" else stage
        summary = (after.latency[stage] - before.latency[stage]).summary_us()
        facts.append((f"{label}, {name}", summary[name], "µs"))
    return [Figure(measure, f"warptape, {after.device}", value, unit) for measure, value, unit in facts]


async def _hear(sender: Connection, serving: asyncio.Task[None]) -> tuple[int, float]:
    """The sender's next message, or the error that ended the service."""
    while not await asyncio.to_thread(sender.poll, 1):
        if serving.done():
            raise serving.exception() or SystemExit("stopped")
    return sender.recv()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    parser.add_argument("--rate", type=int, default=350_000, help="events a second")
    parser.add_argument("--seconds", type=float, default=6)
    parser.add_argument("--symbols", type=int, default=8000)
    parser.add_argument("--config", default="stocks")
    parser.add_argument("--direct", type=int, default=live.DIRECT_EVENTS_MAX, help="events, at most")
    options = parser.parse_args()
    live.DIRECT_EVENTS_MAX = options.direct
    sender, child = multiprocessing.Pipe()
    multiprocessing.get_context("spawn").Process(target=send, args=(options, child), daemon=True).start()
    child.close()
    with tempfile.TemporaryDirectory() as state:
        feed = {"url": sender.recv(), "api_key": KEY, "subscribe": "T.*,Q.*"}
        settings = load_settings(options.config, feed=feed, state=state, device=options.device, http="off")
        figures = uvloop.run(measure(UntappedMonitor(settings), sender))
    publish(f"paced_{options.device}", figures, gpu=options.device == "gpu")


if __name__ == "__main__":
    main()

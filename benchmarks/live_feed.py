"""What a frame costs on the socket's loop, beside clients that only receive it and keep nothing on disk.

Another process sends simulated frames of seven events: all at once, and then one at a time.
"""

import asyncio
import multiprocessing
import socket
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

import uvloop
from websockets.asyncio.client import connect
from websockets.frames import Frame, Opcode
from websockets.server import ServerProtocol

from benchmarks.harness import Figure, publish
from warptape.connectors.live.entries import Frames
from warptape.connectors.live.feed import FeedSettings
from warptape.connectors.live.journal import Journal
from warptape.connectors.live.reader import JournalReader
from warptape.connectors.live.recorder import Recorder
from warptape.connectors.simulator.market import SimulatedMarket
from warptape.stream.instruments import Instruments
from warptape.stream.rejects import Rejects

BURST_FRAMES, PACED_FRAMES, PAUSE_S = 100_000, 10_000, 0.0001
_STATUSES = [
    b'[{"ev":"status","status":"%b","message":""}]' % name for name in (b"connected", b"auth_success")
]

Received = tuple[float, list[bytes]]  # CPU seconds, and the data frames


def serve(listener: socket.socket, frames: list[bytes], pause_s: float) -> None:
    wire = [Frame(Opcode.TEXT, frame).serialize(mask=False) for frame in (*_STATUSES, *frames)]
    connection, protocol = listener.accept()[0], ServerProtocol()
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    protocol.receive_data(connection.recv(65536))
    protocol.send_response(protocol.accept(protocol.events_received()[0]))  # type: ignore[arg-type]
    connection.sendall(b"".join(protocol.data_to_send()))
    for part in wire if pause_s else [b"".join(wire)]:
        connection.sendall(part)
        time.sleep(pause_s)
    while connection.recv(65536):
        pass


async def with_recorder(url: str, count: int) -> Received:
    with tempfile.TemporaryDirectory() as folder:
        journal = Journal(Path(folder))
        recorder = Recorder(FeedSettings(url, ("T.*",), "key"), journal, Instruments(), Rejects())
        start_s, task = time.process_time(), asyncio.create_task(recorder.run())
        while recorder.status.frames < count:
            await asyncio.sleep(0.02)
        spent_s = time.process_time() - start_s
        task.cancel()
        await asyncio.wait([task])
        journal.close()
        reader = JournalReader(Path(folder))
        entries = list(iter(reader.read, None))
        reader.close()
    return spent_s, [frame for entry in entries if isinstance(entry, Frames) for frame in entry.frames]


async def with_websockets(url: str, count: int) -> Received:
    start_s = time.process_time()
    async with connect(url, compression=None, close_timeout=0) as client:
        frames = [await client.recv(decode=False) for _ in range(len(_STATUSES) + count)]
        return time.process_time() - start_s, frames[len(_STATUSES) :]


async def with_official_client(url: str, count: int) -> Received:
    from polygon import WebSocketClient

    frames, has_all = [], asyncio.Event()

    async def keep(frame: str) -> None:
        frames.append(frame.encode())
        if len(frames) == count:
            has_all.set()

    client = WebSocketClient("key", url.removeprefix("ws://"), raw=True, subscriptions=["T.*"], secure=False)
    start_s, task = time.process_time(), asyncio.create_task(client.connect(keep, close_timeout=0))
    await has_all.wait()
    spent_s = time.process_time() - start_s
    task.cancel()
    await asyncio.wait([task])
    return spent_s, frames


def cost_us(client: Callable[[str, int], Awaitable[Received]], frames: list[bytes], pause_s: float) -> float:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = multiprocessing.get_context("fork").Process(target=serve, args=(listener, frames, pause_s))
        server.start()
        try:
            spent_s, received = uvloop.run(client(f"ws://127.0.0.1:{listener.getsockname()[1]}", len(frames)))
        finally:
            server.terminate()
            server.join()
    assert received == frames
    return 1e6 * spent_s / len(frames)


def main() -> None:
    frames = SimulatedMarket().frames(BURST_FRAMES)
    paces = {"in a burst": (frames, 0.0), "one at a time": (frames[:PACED_FRAMES], PAUSE_S)}
    clients = {
        "warptape, to the journal": with_recorder,
        "websockets, to a list": with_websockets,
        "polygon-api-client, raw, to a list": with_official_client,
    }
    figures = [
        Figure(f"CPU time for each frame, {pace}", name, cost_us(client, *sent), "us")
        for pace, sent in paces.items()
        for name, client in clients.items()
    ]
    publish("live_feed", figures)


if __name__ == "__main__":
    main()

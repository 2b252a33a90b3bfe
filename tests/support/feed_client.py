"""A plain client of Polygon's protocol, for tests of the simulator."""

import asyncio
import json
from contextlib import asynccontextmanager

from websockets.asyncio.client import connect
from websockets.exceptions import ConnectionClosed

PATIENCE_S = 60


class FeedClient:
    def __init__(self, socket):
        self.socket = socket

    async def ask(self, action, params):
        await self.socket.send(json.dumps({"action": action, "params": params}))

    async def frame(self):
        return await asyncio.wait_for(self.socket.recv(decode=False), PATIENCE_S)

    async def statuses(self):
        return [event["status"] for event in json.loads(await self.frame())]

    async def frames_so_far(self):
        """All data that the server has sent: it answers a bad request in turn."""
        await self.ask("mark", "")
        frames = []
        while b"invalid request" not in (frame := await self.frame()):
            frames.append(frame)
        return [frame for frame in frames if b'"status":"success"' not in frame]

    async def frames_until_finished(self, simulator):
        frames = []
        finished = asyncio.ensure_future(simulator.finished())
        while not finished.done():
            frames += await self.frames_so_far()
            await asyncio.wait([finished], timeout=0.05)
        await finished
        return frames + await self.frames_so_far()

    async def frames_until_closed(self):
        frames = []
        try:
            while True:
                frames.append(await self.frame())
        except ConnectionClosed:
            return [frame for frame in frames if b'"status":"success"' not in frame]


@asynccontextmanager
async def subscribed(url, *topics, key="any", **options):
    """A client that has sent its key, and then one subscribe message for each of `topics`."""
    async with connect(url, **{"max_size": None, "max_queue": None, "close_timeout": 1, **options}) as socket:
        client = FeedClient(socket)
        assert await client.statuses() == ["connected"]
        await client.ask("auth", key)
        if topics:
            assert await client.statuses() == ["auth_success"]
        for params in topics:
            await client.ask("subscribe", params)
        yield client


def events_in(frames):
    return [event for frame in frames for event in json.loads(frame)]

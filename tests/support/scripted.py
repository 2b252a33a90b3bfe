"""Scripted stand-ins for a vendor's socket and REST service on loopback, and a live run against them."""

import asyncio
import json
import threading
from contextlib import asynccontextmanager, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, urlsplit

import numpy as np
from websockets.asyncio.server import serve
from websockets.exceptions import ConnectionClosed

from warptape.connectors.feed.recorder import Recorder
from warptape.connectors.feed.settings import FeedSettings
from warptape.connectors.journal.entry_decoder import EntryDecoder
from warptape.connectors.journal.writer import Journal
from warptape.kernels.records import EVENT
from warptape.stream.instruments import Instruments
from warptape.stream.rejects import Rejects

KEY = "secret-key-0123456789"
T0_MS = 1_773_151_200_000  # 2026-03-10 10:00 in New York
MS = 1_000_000


def status(name, message=""):
    return {"ev": "status", "status": name, "message": message}


def trade(number, symbol="AAA", **changes):
    """The trade that comes `number` seconds after T0."""
    event = {"ev": "T", "sym": symbol, "i": str(number), "x": 4, "p": 50.0 + number, "s": 100}
    return event | {"t": T0_MS + 1000 * number} | changes


def rest_trade(number):
    ts = (T0_MS + 1000 * number) * MS + 123_456
    return {"id": str(number), "exchange": 4, "price": 50.0 + number, "size": 100, "sip_timestamp": ts}


def frame(*events):
    return json.dumps(events, separators=(",", ":")).encode()


async def send(socket, *events):
    await socket.send(frame(*events), text=True)


async def authenticate(socket):
    await send(socket, status("connected"))
    assert json.loads(await socket.recv()) == {"action": "auth", "params": KEY}
    await send(socket, status("auth_success"))


async def welcome(socket):
    """Authenticate the client, grant its first request, and return the topics."""
    await authenticate(socket)
    topics = json.loads(await socket.recv())["params"].split(",")
    await send(socket, *(status("success", f"subscribed to: {topic}") for topic in topics))
    return topics


@asynccontextmanager
async def scripted_feed(script, path="/stocks", tls=None):
    """Give the URL of a server that runs `script(socket, number)` for connection 1, 2..., then idles."""
    count, errors = 0, []

    async def handle(socket):
        nonlocal count
        count += 1
        try:
            with suppress(ConnectionClosed):
                await script(socket, count)
        except Exception as error:
            errors.append(error)
        await socket.wait_closed()

    async with serve(handle, "127.0.0.1", 0, ping_interval=None, close_timeout=0.1, ssl=tls) as server:
        yield f"{'wss' if tls else 'ws'}://127.0.0.1:{server.sockets[0].getsockname()[1]}{path}"
    assert not errors


class Request(NamedTuple):
    path: str
    query: dict
    authorization: str | None


@contextmanager
def scripted_rest(answer, protocol="HTTP/1.0"):
    """Give a URL and the requests made to it. `answer(request)` gives a body, or (status, body, headers)."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        protocol_version = protocol

        def do_GET(self):
            parts = urlsplit(self.path)
            request = Request(parts.path, dict(parse_qsl(parts.query)), self.headers["Authorization"])
            requests.append(request)
            reply = answer(request)
            code, body, headers = reply if isinstance(reply, tuple) else (200, reply, {})
            data = body if isinstance(body, bytes) else json.dumps(body).encode()
            with suppress(ConnectionError):
                self.send_response(code)
                for name, value in ({"Content-Length": len(data)} | headers).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(data)

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 64

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()


def play(entry_decoder, entries, room=1024):
    """All the events that the entries give."""
    parts, space = [np.empty(0, EVENT)], np.zeros(room, EVENT)
    for entry in entries:
        entry_decoder.play(entry)
        while count := entry_decoder.read_into(space):
            parts.append(space[:count].copy())
    return np.concatenate(parts)


class LiveRun:
    """A recorder, its journal and a entry decoder, which is only played when a test looks."""

    def __init__(self, url, folder=None, journal=None, **settings):
        usual = {"subscribe": ("T.AAA",), "api_key": KEY, "retry_s": (0.01, 0.2), "warm_up_bars": 0}
        self.instruments, self.rejects = Instruments(), Rejects()
        self.journal = journal or Journal(folder)
        self.recorder = Recorder(
            FeedSettings(url, **usual | settings), self.journal, self.instruments, self.rejects
        )
        self.status = self.recorder.status
        self._entry_decoder = EntryDecoder(self.instruments, self.rejects, self.recorder.vendor)
        self._follower = self.journal.follow()
        self._events = np.empty(0, EVENT)

    async def __aenter__(self):
        self.task = asyncio.create_task(self.recorder.run())
        return self

    async def __aexit__(self, *_):
        self.task.cancel()
        await asyncio.gather(self.task, return_exceptions=True)
        self.events()
        self._follower.close()
        self.journal.close()

    def events(self, *kinds):
        self._events = np.concatenate(
            [self._events, play(self._entry_decoder, iter(self._follower.read, None))]
        )
        return self._events[np.isin(self._events["kind"], kinds)] if kinds else self._events

    async def until(self, condition):
        async with asyncio.timeout(60):
            while not condition():
                if self.task.done():
                    self.task.result()
                await asyncio.sleep(0.01)

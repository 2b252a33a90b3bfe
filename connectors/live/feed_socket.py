"""A websocket whose socket and TLS session are our own, so that compiled code can read it.

The library's protocol object still does the handshake and all control frames, and a transport does the
writing.
"""

import asyncio
import logging
import os
import socket
import ssl
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Protocol

from websockets.asyncio.client import connect_http_proxy, connect_socks_proxy
from websockets.client import ClientProtocol
from websockets.frames import DATA_OPCODES, CloseCode, Frame
from websockets.http11 import USER_AGENT
from websockets.protocol import State
from websockets.proxy import get_proxy, parse_proxy
from websockets.uri import WebSocketURI, parse_uri

from warptape.connectors.live.wire import (
    CLOSED,
    ENCRYPTED,
    FOR_LIBRARY,
    FRAMES,
    NO_SOCKET,
    QUIET,
    READ_BYTES_MAX,
    SO_TIMESTAMPNS,
    Wire,
)
from warptape.connectors.scanning.syntax import FRAME_BYTES_MAX

# At debug level the library logs every frame that it sends, and one of them holds the key.
_LIBRARY_LOG = logging.Logger("websockets.feed", logging.CRITICAL)
_CLOSE_TIMEOUT_S = 1


class Turns(Protocol):
    """Takes ordinary frames from the wire all the way to rows, while nothing else is under way."""

    def should_wait(self) -> bool:
        """Whether to leave the socket alone for a moment, after which turns are likely to be possible."""

    def may_spin(self) -> bool:
        """Whether the event loop has nothing to do that a long run of turns would hold up."""

    def begin(self) -> bool:
        """False if frames must go the long way for now. Otherwise call `run`, and then `end`."""

    def run(self) -> int:
        """As `Wire.next`, but FRAMES are only those that it has left alone."""

    def end(self) -> None: ...


class FeedSocket(asyncio.Protocol):
    """Gives `on_read` the messages of each read that `turns` has not taken. It follows no redirect."""

    def __init__(
        self, url: str, wire: Wire, on_read: Callable[[list[bytes], int], None], turns: Turns | None = None
    ) -> None:
        self._uri, self._wire, self._on_read, self._turns = parse_uri(url), wire, on_read, turns
        self._protocol = ClientProtocol(self._uri, max_size=FRAME_BYTES_MAX, logger=_LIBRARY_LOG)
        self._loop = asyncio.get_running_loop()
        self._opened: asyncio.Future[Exception | None] = self._loop.create_future()
        self.closed: asyncio.Future[str] = self._loop.create_future()
        """Gives the reason, or raises what a callback raised."""
        self._transport: asyncio.Transport | None = None
        self._socket: socket.socket | None = None
        self._tls: ssl.SSLObject | None = None
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._is_greeted = self._is_spinning = False
        self._fragments: list[bytes] = []

    async def open(self) -> None:
        """Call `abort` afterwards, whatever this raises."""
        if self._uri.secure:
            context = ssl.create_default_context()
            self._tls = context.wrap_bio(self._incoming, self._outgoing, server_hostname=self._uri.host)
        transport = self._transport = await _connect(self._uri)
        transport.set_protocol(self)
        if not transport.get_extra_info("ssl_object"):  # an https:// proxy's session is the transport's
            transport.pause_reading()
            self._socket = socket.socket(fileno=os.dup(transport.get_extra_info("socket").fileno()))
            self._socket.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
            self._loop.add_reader(self._socket.fileno(), self._on_readable)
        self._wire.reset(self._socket.fileno() if self._socket else NO_SOCKET, self._tls is not None)
        self._wire["owed_bytes"] = sys.maxsize
        self._greet()
        if error := await self._opened:
            raise error

    def send_now(self, messages: Iterable[bytes], *, ping: bool = False) -> None:
        """Send without waiting, as a dead peer would make us wait for ever."""
        if self._protocol.state is State.OPEN:
            for message in messages:
                self._protocol.send_text(message)
            if ping:
                self._protocol.send_ping(b"")
            self._flush()

    async def close(self) -> None:
        if self._protocol.state is State.OPEN:
            self._protocol.send_close(CloseCode.NORMAL_CLOSURE)
            self._flush()
            await asyncio.wait([self.closed], timeout=_CLOSE_TIMEOUT_S)

    def abort(self) -> None:
        self._finish(None)
        if self._transport:
            self._transport.abort()

    def data_received(self, data: bytes) -> None:
        """Bytes that the transport has read, and not the wire."""
        self._wire["received_ts"] = time.time_ns()
        for start in range(0, len(data), READ_BYTES_MAX):
            self._serve(data[start : start + READ_BYTES_MAX])

    def connection_lost(self, error: Exception | None) -> None:
        while self._socket and not self.closed.done():  # a write has failed, but the last words may be unread
            received_ts = self._wire["received_ts"]
            self._wire["must_read"] = True
            self._serve()
            if self._wire["received_ts"] == received_ts:
                break
        self._finish(error)

    def _on_readable(self) -> None:
        if not (self._turns and self._turns.should_wait()):
            self._wire["must_read"] = True
            self._serve()

    def _spin(self) -> None:
        """Keeps the event loop from sleeping, as waking takes longer than a turn does."""
        self._is_spinning = not self.closed.done() and time.monotonic_ns() < self._wire["spin_until_ns"]
        if self._is_spinning:
            self._loop.call_soon(self._spin)
            if self._turns and self._turns.may_spin():
                self._serve()

    def _serve(self, data: bytes = b"") -> None:
        try:
            if data:
                self._take(data)
            reason = self._take_turns(self._turns) if self._turns and self._turns.begin() else None
            self._wire["read_until_ns"] = 0
            while reason != QUIET and not self.closed.done():
                self._act_on(reason)
                reason = self._wire.next()
        except ssl.SSLError as error:
            self._finish(error)
        except Exception as error:  # the event loop would only log it
            if not self.closed.done():
                self.closed.set_exception(error)
            self._finish(error)

    def _take_turns(self, turns: Turns) -> int:
        try:
            while (reason := turns.run()) == ENCRYPTED:
                self._decrypt(self._wire.encrypted())
        finally:
            turns.end()
        if self._wire["spin_ns"] and not self._is_spinning:
            self._is_spinning = True
            self._loop.call_soon(self._spin)
        return reason

    def _act_on(self, reason: int | None) -> None:
        wire = self._wire
        if reason == FRAMES:
            self._on_read(wire.frames(), wire["received_ts"])
        elif reason == FOR_LIBRARY:
            self._give_to_library()
        elif reason == ENCRYPTED:
            self._decrypt(wire.encrypted())
        elif reason == CLOSED:
            self._finish(OSError(wire["error"], os.strerror(wire["error"])) if wire["error"] else None)

    def _take(self, data: bytes) -> None:
        if self._tls:
            return self._decrypt(data)
        self._wire.room()[: len(data)] = data
        self._wire["end"] += len(data)

    def _decrypt(self, data: bytes | memoryview) -> None:
        assert self._tls
        self._incoming.write(data)
        if not self._is_greeted:
            self._greet()
        try:
            while self._incoming.pending and (size := self._tls.read(READ_BYTES_MAX, self._wire.room())):  # type: ignore[arg-type]
                self._wire["end"] += size
        except (ssl.SSLWantReadError, ssl.SSLZeroReturnError):
            pass
        if self._outgoing.pending:
            self._flush()

    def _greet(self) -> None:
        """Go on with the TLS handshake, and once it is over begin the websocket's."""
        with suppress(ssl.SSLWantReadError):
            if self._tls:
                self._tls.do_handshake()
            request, self._is_greeted = self._protocol.connect(), True
            request.headers["User-Agent"] = USER_AGENT
            self._protocol.send_request(request)
        self._flush()

    def _give_to_library(self) -> None:
        wire, protocol = self._wire, self._protocol
        data = bytes(wire.unread()[: wire["owed_bytes"]])
        if is_opening := not self._opened.done():  # frames may follow the handshake in the same read
            data = data[: data.find(b"\n") + 1 or len(data)]
        wire["start"] += len(data)
        wire["owed_bytes"] -= len(data)
        protocol.receive_data(data)
        self._flush()
        messages = []
        for event in protocol.events_received():
            if type(event) is Frame and event.opcode in DATA_OPCODES:
                self._fragments.append(bytes(event.data))
                if event.fin:
                    messages.append(b"".join(self._fragments))
                    self._fragments.clear()
        if not is_opening:
            self._on_read(messages, wire["received_ts"])
        elif protocol.state is State.OPEN:
            wire["owed_bytes"] = 0
            self._opened.set_result(None)
        if protocol.handshake_exc or protocol.parser_exc or protocol.close_rcvd:
            self._finish(None)

    def _flush(self) -> None:
        data = b"".join(self._protocol.data_to_send())
        if self._tls:
            with suppress(ssl.SSLError):  # the session has ended, which reading will show
                if data:
                    self._tls.write(data)
            data = self._outgoing.read()
        if data and self._transport and not self._transport.is_closing():
            self._transport.write(data)

    def _finish(self, error: Exception | None) -> None:
        if self._socket:
            self._loop.remove_reader(self._socket.fileno())
            self._socket.close()
            self._socket, self._wire["socket"] = None, NO_SOCKET
        if self._protocol.state is not State.CLOSED:
            self._protocol.receive_eof()
        if not self._opened.done():
            self._opened.set_result(error or self._protocol.handshake_exc)
        if not self.closed.done():
            self.closed.set_result(str(error or self._protocol.close_exc))


async def _connect(uri: WebSocketURI) -> asyncio.Transport:
    """To the server, or through the proxy that the environment names."""
    loop = asyncio.get_running_loop()
    if not (address := get_proxy(uri)):
        return (await loop.create_connection(asyncio.Protocol, uri.host, uri.port))[0]
    proxy = parse_proxy(address)
    if proxy.scheme.startswith("socks"):
        return (await loop.create_connection(asyncio.Protocol, sock=await connect_socks_proxy(proxy, uri)))[0]
    return await connect_http_proxy(proxy, uri, user_agent_header=USER_AGENT, ssl=proxy.scheme == "https")

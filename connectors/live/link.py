"""The socket layer: it keeps a conversation connected for ever, and hands over its data frames."""

import asyncio
import logging
import random
import time
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import InvalidStatus, InvalidURI, WebSocketException
from websockets.frames import DATA_OPCODES, Frame
from websockets.protocol import State

from warptape.connectors.live.conversation import Conversation, Fault
from warptape.connectors.live.feed import FRAME_BYTES_MAX, FeedSettings, FeedStatus
from warptape.kernels.errors import WarptapeError

log = logging.getLogger(__name__)
# At debug level the library logs every frame that it sends, and one of them holds the key.
_LIBRARY_LOG = logging.Logger("websockets.feed", logging.CRITICAL)

PING_SECONDS = 1.0
CROWDED_FACTOR = 20
"""How much longer to wait when another process has our connection, so that two do not evict each other."""


class Listener(Protocol):
    def on_streaming(self) -> None:
        """Data may now come: at first, and after each `on_lost`."""

    def on_frames(self, frames: list[bytes], received_ts: int) -> None: ...

    def on_skipped(self) -> None:
        """The server has left messages out of a connection that goes on."""

    def on_lost(self, reason: str) -> None: ...


class _Socket(ClientConnection):
    """Gives all the messages of one read to a callback, with no queue, task or decoding for each."""

    def __init__(self, *args: Any, on_read: Callable[[list[bytes], int], None], **options: Any) -> None:
        super().__init__(*args, **options)
        self._on_read = on_read
        self._messages: list[bytes] = []
        self._fragments: list[bytes] = []

    def data_received(self, data: bytes) -> None:
        received_ts = time.time_ns()
        super().data_received(data)
        messages, self._messages = self._messages, []
        self._on_read(messages, received_ts)

    def process_event(self, event: Any) -> None:
        if type(event) is not Frame or event.opcode not in DATA_OPCODES:
            super().process_event(event)
        elif event.fin and not self._fragments:
            self._messages.append(bytes(event.data))
        else:
            self._fragments.append(bytes(event.data))
            if event.fin:
                self._messages.append(b"".join(self._fragments))
                self._fragments.clear()


class Link:
    def __init__(
        self, settings: FeedSettings, conversation: Conversation, listener: Listener, status: FeedStatus
    ) -> None:
        self._settings, self._conversation = settings, conversation
        self._listener, self._status = listener, status
        self._needs_attention = asyncio.Event()
        self.has_streamed = False
        self._bug: Exception | None = None
        self._shown: tuple[int, int, list[str]] | None = None
        self.heard_at = 0.0
        """When anything at all, even a pong, last came, by `time.monotonic`."""

    async def run(self) -> None:
        """Run until cancelled, or raise WarptapeError if trying again cannot help."""
        first_s, longest_s = self._settings.retry_s
        wait_s = first_s
        while True:
            began, frames = time.monotonic(), self._status.frames
            fault = await self._connect_once()
            if fault.remedy == "stop":
                raise WarptapeError(f"{self._settings.address}: {fault.reason}")
            lasted = time.monotonic() - began > longest_s
            if lasted or (self._status.frames > frames and fault.remedy == "reconnect"):
                wait_s = first_s
            pause_s = wait_s * random.uniform(0.8, 1) * (CROWDED_FACTOR if fault.remedy == "wait" else 1)
            log.warning("%s: %s; reconnecting in %.1f s", self._settings.address, fault.reason, pause_s)
            self._status.last_fault = fault.reason
            if self._status.connected:
                self._status.connected, self._status.subscriptions = False, ()
                self._listener.on_lost(fault.reason)
            await asyncio.sleep(pause_s)
            wait_s = min(2 * wait_s, longest_s)
            self._status.reconnects += 1

    def wake(self) -> None:
        """The conversation has something to send."""
        self._needs_attention.set()

    async def _connect_once(self) -> Fault:
        self._conversation.open()
        self._shown = None
        try:
            socket = await connect(
                self._settings.url,
                create_connection=partial(_Socket, on_read=self._on_read),  # type: ignore[arg-type]
                compression=None,
                open_timeout=self._settings.handshake_s,
                ping_interval=None,
                close_timeout=1,
                max_size=FRAME_BYTES_MAX,
                logger=_LIBRARY_LOG,
            )
        except InvalidURI:
            return Fault("this is not a ws:// or wss:// address", "stop")
        except InvalidStatus as error:
            code = error.response.status_code
            is_final = code in (401, 403, 404) and not self.has_streamed
            return Fault(f"the server answered HTTP {code}", "stop" if is_final else "reconnect")
        except (OSError, EOFError, WebSocketException) as error:
            return self._conversation.fault or Fault(f"cannot connect: {str(error) or 'timed out'}")
        closed = asyncio.ensure_future(socket.wait_closed())
        closed.add_done_callback(lambda _: self.wake())
        try:
            return await self._attend(socket, closed)
        except asyncio.CancelledError:
            await socket.close()
            raise
        finally:
            socket.transport.abort()
            closed.cancel()

    async def _attend(self, socket: ClientConnection, closed: asyncio.Future[None]) -> Fault:
        """Send what there is to send, and watch the deadlines, until the connection is over."""
        conversation, settings = self._conversation, self._settings
        look_s = min(PING_SECONDS, settings.idle_s / 4, settings.handshake_s / 4)
        # Deadlines count looks, not seconds, so that a pause of this process is not blamed on the server.
        silent_looks = unanswered_looks = 0
        while True:
            if self._bug:
                raise self._bug
            if conversation.fault or closed.done():
                return conversation.fault or Fault(f"the connection closed: {socket.protocol.close_exc}")
            if conversation.outbox:
                unanswered_looks = 0
                _write(socket, conversation.outbox)
                conversation.outbox = []
            self._show_subscriptions()
            heard_at, frames = self.heard_at, self._status.frames
            if await self._is_woken_within(look_s):
                continue
            silent_looks = silent_looks + 1 if self.heard_at == heard_at else 0
            if silent_looks * look_s >= settings.idle_s:
                return Fault(f"neither data nor pongs came for {settings.idle_s:g} s")
            if self._status.frames == frames:
                _write(socket, [], ping=True)
            unanswered_looks = unanswered_looks + 1 if conversation.is_waiting else 0
            if unanswered_looks * look_s >= settings.handshake_s:
                conversation.time_out()

    async def _is_woken_within(self, seconds: float) -> bool:
        try:
            async with asyncio.timeout(seconds):
                await self._needs_attention.wait()
        except TimeoutError:
            return False
        self._needs_attention.clear()
        return True

    def _on_read(self, messages: list[bytes], received_ts: int) -> None:
        self.heard_at = time.monotonic()
        conversation = self._conversation
        try:
            frames = conversation.receive(messages)
            if not self._status.connected and conversation.is_streaming:
                self._status.connected = self.has_streamed = True
                log.info("streaming from %s", self._settings.address)
                self._listener.on_streaming()
            if conversation.has_skipped:
                conversation.has_skipped = False
                self._listener.on_skipped()
            if frames:
                self._listener.on_frames(frames, received_ts)
        except Exception as error:  # the event loop would only log it
            self._bug = error
        is_news = len(conversation.granted) != len(self._status.subscriptions)
        if is_news or conversation.outbox or conversation.fault or self._bug:
            self.wake()

    def _show_subscriptions(self) -> None:
        conversation, status = self._conversation, self._status
        if (
            shown := (len(conversation.granted), len(conversation.pending), conversation.wanted)
        ) == self._shown:
            return
        self._shown = shown
        status.subscriptions = tuple(topic for topic in conversation.wanted if topic in conversation.granted)
        refused = tuple(conversation.refused)
        if refused and refused != status.refused:
            log.warning("%d subscriptions were not granted: %.200s", len(refused), ", ".join(refused))
        status.refused = refused


def _write(socket: ClientConnection, messages: list[bytes], *, ping: bool = False) -> None:
    """Send without waiting, as a dead peer would make us wait for ever."""
    if socket.state is State.OPEN:
        for message in messages:
            socket.protocol.send_text(message)
        if ping:
            socket.protocol.send_ping(b"")
        socket.send_data()

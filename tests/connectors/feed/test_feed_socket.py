import _ssl
import asyncio
import ctypes
import random
import socket
import ssl
import struct
from contextlib import suppress
from typing import NamedTuple

import pytest
import uvloop
from websockets.frames import Close, Frame, Opcode
from websockets.server import ServerProtocol

from warptape.connectors.feed.feed_socket import FeedSocket
from warptape.connectors.feed.tls import TlsSession
from warptape.connectors.feed.wire import PLAIN_FRAME_BYTES_MAX, Wire

pytestmark = pytest.mark.usefixtures("no_proxies")
PATIENCE_S = 60


def on_wire(opcode, data, fin=True, mask=False):
    return Frame(opcode, data, fin).serialize(mask=mask)


GOODBYE = on_wire(Opcode.CLOSE, b"\x03\xe8")


class Peer:
    """The server's end. It does its own TLS, so that a test can cut or spoil the records."""

    def __init__(self, reader, writer, context):
        self.reader, self.writer, self.protocol = reader, writer, ServerProtocol()
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context and context.wrap_bio(self._incoming, self._outgoing, server_side=True)

    async def accept(self):
        """The answer to the client's handshake, which is left for the test to send."""
        while not (events := self.protocol.events_received()):
            self.protocol.receive_data(self._plain(await self.reader.read(1 << 16)))
            if self._tls:
                self.writer.write(self._outgoing.read())
        self.protocol.send_response(self.protocol.accept(events[0]))
        return b"".join(self.protocol.data_to_send())

    def encrypted(self, data, record_bytes=lambda: 1 << 14):
        if not self._tls:
            return data
        for record in pieces(data, record_bytes):
            self._tls.write(record)
        return self._outgoing.read()

    def close_notify(self):
        with suppress(ssl.SSLWantReadError):
            self._tls.unwrap()
        return self._outgoing.read()

    async def hear_out(self):
        with suppress(OSError):
            while data := await self.reader.read(1 << 16):
                self.protocol.receive_data(self._plain(data))
        return self.protocol.events_received()

    def _plain(self, data):
        if not self._tls:
            return data
        self._incoming.write(data)
        text = b""
        with suppress(ssl.SSLError):
            while more := self._tls.read():
                text += more
        return text


def pieces(data, size):
    start = 0
    while start < len(data):
        yield data[start : (start := start + size())]


class Outcome(NamedTuple):
    messages: list
    reason: str
    replies: list

    @property
    def close_code(self):
        return Close.parse(self.replies[-1].data).code


def converse(script, tls=None, on_read=None):
    """Run `script(peer, handshake)` against a socket. The server never hangs up unless the script does."""
    messages = []

    async def main():
        replies = asyncio.get_running_loop().create_future()

        async def serve(reader, writer):
            peer = Peer(reader, writer, tls)
            with suppress(OSError):
                await script(peer, await peer.accept())
            replies.set_result(await peer.hear_out())
            writer.close()

        async with asyncio.timeout(PATIENCE_S), await asyncio.start_server(serve, "127.0.0.1", 0) as server:
            url = f"{'wss' if tls else 'ws'}://127.0.0.1:{server.sockets[0].getsockname()[1]}"
            feed = FeedSocket(url, Wire(0), on_read or (lambda read, _: messages.extend(read)))
            try:
                await feed.open()
                reason = await feed.closed
            finally:
                feed.abort()
            return Outcome(messages, reason, await replies)

    return uvloop.run(main())


def exchange(wire, tls=None, cuts=lambda: 1 << 30, record_bytes=lambda: 1 << 14, **options):
    """The handshake and `wire` are one stream, which is sent in pieces of `cuts()`."""

    async def script(peer, handshake):
        for piece in pieces(peer.encrypted(handshake + wire, record_bytes), cuts):
            peer.writer.write(piece)
            await asyncio.sleep(0)  # in which the client reads

    return converse(script, tls, **options)


@pytest.fixture(params=["plain", "TLS 1.2", "TLS 1.3", "TLS by Python alone"])
def either(request, tls, monkeypatch):
    if request.param == "TLS by Python alone":
        monkeypatch.setattr("warptape.connectors.feed.tls.open_session", lambda _: None)
    if request.param == "TLS 1.2":
        tls.maximum_version = ssl.TLSVersion.TLSv1_2
    return None if request.param == "plain" else tls


@pytest.mark.parametrize("seed", range(10))
def test_messages_come_whole_and_in_order_however_they_are_framed_and_cut(seed, either):
    chance, wire, pings = random.Random(seed), b"", 0
    sent = [chance.randbytes(size) for size in chance.choices([0, 1, 125, 126, 900, 65_535, 65_536], k=40)]
    for message in sent:
        ping, opcode = on_wire(Opcode.PING, b"\x81\x01"), chance.choice([Opcode.TEXT, Opcode.BINARY])
        if chance.random() < 0.2:
            wire += on_wire(opcode, message[:5], fin=False) + ping + on_wire(Opcode.CONT, message[5:])
            pings += 1
        else:
            wire += on_wire(opcode, message) + ping * (count := chance.randrange(2))
            pings += count
    cuts, records = (
        [1, 2, 3, 7, 130, 1000, 100_000][: 6 + seed % 2 if either else 5 + seed % 3],
        [1, 100, 3000, 1 << 14][: 3 + seed % 2],
    )
    outcome = exchange(wire + GOODBYE, either, lambda: chance.choice(cuts), lambda: chance.choice(records))
    assert (outcome.messages, outcome.close_code) == (sent, 1000)
    assert [(reply.opcode, reply.data) for reply in outcome.replies[:-1]] == [
        (Opcode.PONG, b"\x81\x01")
    ] * pings


def test_frames_in_the_same_read_as_the_handshake_are_kept(either):
    sent = [b"a\r\n\r\nb", b"\n", b"c"]
    assert exchange(b"".join(on_wire(Opcode.TEXT, each) for each in sent) + GOODBYE, either).messages == sent


@pytest.mark.parametrize("cut_bytes", [100_001, 1 << 30])
def test_frames_about_and_over_the_size_of_a_read_come_whole(either, cut_bytes):
    chance, limit = random.Random(0), PLAIN_FRAME_BYTES_MAX
    sent = [chance.randbytes(size) for size in (limit, 1, limit - 1, limit, limit + 1, 0, 3 << 20, limit, 9)]
    wire = b"".join(on_wire(Opcode.BINARY, each) for each in sent) + GOODBYE
    assert exchange(wire, either, lambda: cut_bytes).messages == sent


def test_text_that_is_not_utf_8_is_left_for_the_decoder_to_count():
    wire = (
        on_wire(Opcode.TEXT, b"\xff\xfe") + on_wire(Opcode.TEXT, b"\xc3", False) + on_wire(Opcode.CONT, b"(")
    )
    assert exchange(wire + GOODBYE).messages == [b"\xff\xfe", b"\xc3("]


BREACHES = {
    "masked": (on_wire(Opcode.TEXT, b"masked", mask=True), 1002),
    "reserved bit": (b"\xc1\x01x", 1002),
    "opcode": (b"\x83\x00", 1002),
    "a continuation of nothing": (on_wire(Opcode.CONT, b"x"), 1002),
    "a whole frame among fragments": (on_wire(Opcode.TEXT, b"begun", fin=False), 1002),
    "a ping in fragments": (b"\x09\x00", 1002),
    "a long ping": (b"\x89\x7e\x00\x7e" + bytes(126), 1002),
    "a reason that is not UTF-8": (b"\x88\x03\x03\xe8\xff", 1007),
    "the greatest length": (b"\x81\x7f" + b"\xff" * 8, 1009),
}


@pytest.mark.parametrize("name", BREACHES)
def test_a_frame_that_breaks_the_protocol_ends_the_connection(name, either):
    bad, code = BREACHES[name]
    outcome = exchange(on_wire(Opcode.TEXT, b"good") + bad + on_wire(Opcode.TEXT, b"after"), either)
    assert (outcome.messages, outcome.close_code) == ([b"good"], code) and str(code) in outcome.reason


def test_close_notify_ends_the_connection_though_the_socket_stays_open(tls):
    async def script(peer, handshake):
        peer.writer.write(peer.encrypted(handshake + on_wire(Opcode.TEXT, b"last")) + peer.close_notify())

    assert converse(script, tls)[:2] == ([b"last"], "no close frame received or sent")


def test_a_spoilt_record_ends_the_connection_after_the_frames_before_it(tls):
    async def script(peer, handshake):
        good, bad = peer.encrypted(handshake + on_wire(Opcode.TEXT, b"good")), peer.encrypted(GOODBYE)
        peer.writer.write(good + bad[:-1] + bytes([bad[-1] ^ 1]))

    messages, reason, _ = converse(script, tls)
    assert messages == [b"good"] and "bad record mac" in reason


@pytest.mark.parametrize("is_reset", [False, True])
def test_a_socket_that_ends_inside_a_frame_gives_the_frames_before_it(either, is_reset):
    async def script(peer, handshake):
        # The pongs are written to a socket that has gone.
        frames = (on_wire(Opcode.PING, b"") + on_wire(Opcode.TEXT, b"whole")) * 3
        peer.writer.write(peer.encrypted(handshake + frames + on_wire(Opcode.TEXT, b"cut")[:-1]))
        linger = struct.pack("ii", is_reset, 0)
        peer.writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
        peer.writer.close()

    assert converse(script, either).messages == [b"whole"] * 3


def test_an_error_in_the_callback_is_raised_and_not_only_logged():
    def on_read(messages, _):
        raise KeyError(messages[0])

    with pytest.raises(KeyError, match="first"):
        exchange(on_wire(Opcode.TEXT, b"first"), on_read=on_read)


def test_a_kernel_decrypts_where_python_shares_its_openssl(tls, monkeypatch):
    if not hasattr(ctypes.CDLL(getattr(_ssl, "__file__", None)), "SSL_read"):
        pytest.skip("this Python links OpenSSL statically")
    given, decrypt = [], TlsSession.decrypt
    monkeypatch.setattr(TlsSession, "decrypt", lambda *all: given.append(len(all[1])) or decrypt(*all))
    wire = Frame(Opcode.TEXT, b"x" * 50_000).serialize(mask=False) + Frame(Opcode.CLOSE, b"").serialize(
        mask=False
    )
    assert exchange(wire, tls).messages == [b"x" * 50_000]
    assert sum(given) < 10_000, "ssl.SSLObject has changed: see connectors/feed/openssl.py"

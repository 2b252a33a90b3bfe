"""The frame cutter works by address, where no index is checked. So its buffers lie between guard pages."""

import ctypes
import mmap
import random
import select
import socket
import ssl
import time
from contextlib import suppress

import numpy as np
import pytest
from websockets.frames import DATA_OPCODES, Frame, Opcode
from websockets.protocol import CLIENT, Protocol

from warptape.connectors.feed.tls import TlsSession
from warptape.connectors.feed.wire import (
    CLOSED,
    FOR_LIBRARY,
    FRAMES,
    NO_SOCKET,
    PLAIN_FRAME_BYTES_MAX,
    QUIET,
    READ_BYTES_MAX,
    SO_TIMESTAMPNS,
    Wire,
)
from warptape.kernels.native.addresses import address_of

NO_ACCESS = 0


@pytest.fixture(params=["ends", "starts"])
def wire(request, monkeypatch):
    """Its buffers' ends, or their starts, touch a page that ends the process if it is read or written."""

    def allocate(size_bytes):
        page = mmap.PAGESIZE
        memory = np.frombuffer(mmap.mmap(-1, (size_bytes // page + 3) * page), np.uint8)
        for guard in (memory, memory[-page:]):
            assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(address_of(guard)), page, NO_ACCESS)
        return memory[page:-page][-size_bytes:] if request.param == "ends" else memory[page:][:size_bytes]

    monkeypatch.setattr("warptape.connectors.feed.wire._allocate", allocate)
    return Wire(0)


class Library:
    """The messages of websockets' own parser, as far as a close or a breach."""

    def __init__(self):
        self._protocol, self.messages, self.begun = Protocol(CLIENT, max_size=1 << 20), [], None

    @property
    def end(self):
        return self._protocol.close_sent and self._protocol.close_sent.code

    def take(self, data):
        self._protocol.receive_data(data)
        for frame in self._protocol.events_received():
            if frame.opcode in DATA_OPCODES:
                self.begun = (self.begun or b"") + frame.data
                if frame.fin:
                    self.messages.append(self.begun)
                    self.begun = None


def cut(wire, reads):
    """Drive the wire as a socket does, with reads of exactly these bytes."""
    library = Library()
    wire.reset(NO_SOCKET, is_encrypted=False)
    for data in reads:
        wire.room()[: len(data)] = data
        wire["end"] += len(data)
        while (reason := wire.next()) != QUIET:
            if reason == FRAMES:
                library.messages += wire.frames()
                assert wire.last_frame() == library.messages[-1]
                continue
            assert reason == FOR_LIBRARY
            library.take(owed := bytes(wire.unread()[: wire["owed_bytes"]]))
            wire.update(start=wire["start"] + len(owed), owed_bytes=wire["owed_bytes"] - len(owed))
            wire["is_in_fragments"] = library.begun is not None
            if library.end:
                return library.messages, library.end
    return library.messages, library.end


def random_stream(chance):
    sizes = [0, 1, 2, 124, 125, 126, 127, 300] * 12 + [65_535, 65_536]
    sizes += [PLAIN_FRAME_BYTES_MAX, PLAIN_FRAME_BYTES_MAX + 1]
    stream, starts = bytearray(), []
    for _ in range(chance.randrange(1, 30)):
        data, roll = chance.randbytes(chance.choice(sizes)), chance.random()
        frames = [Frame(chance.choice([Opcode.TEXT, Opcode.BINARY]), data)]
        if roll < 0.15:
            frames = [Frame(Opcode.TEXT, data, False), Frame(Opcode.PING, b"\x81"), Frame(Opcode.CONT, data)]
        elif roll < 0.25:
            frames = [Frame(Opcode.PONG, data[:125])]
        for frame in frames:
            starts.append(len(stream))
            stream += frame.serialize(mask=False)
    for start in chance.choices(starts, k=chance.choice([0, 1, 1, 3])):  # damage matters most in headers
        at = min(start + chance.choice([0, 0, 1, 1, 2, 3, 9]), len(stream) - 1)
        stream[at] = chance.choice([stream[at] ^ 1 << chance.randrange(8), 0x81, 0x7E, 0x7F, 0xFF, 0])
    return bytes(stream)


def test_any_stream_gives_what_the_librarys_parser_gives(wire):
    ends = set()
    for seed in range(1500):
        chance, library = random.Random(seed), Library()
        library.take(stream := random_stream(chance))
        edges = {*chance.choices(range(len(stream)), k=chance.choice([0, 5, 200])), len(stream)}
        edges = sorted(edges.union(range(0, len(stream), READ_BYTES_MAX)))
        reads = map(stream.__getitem__, map(slice, edges, edges[1:]))
        messages, end = cut(wire, reads)
        assert (messages, end) == (library.messages, library.end), seed
        ends.add(end)
    assert {None, 1002, 1009} <= ends


@pytest.mark.parametrize("small", [b"", b"x" * 125])
def test_the_fullest_read_fits_after_the_longest_unfinished_frame(wire, tls, small):
    """Under TLS it also completes a record that an earlier read began."""
    large = Frame(Opcode.BINARY, bytes(PLAIN_FRAME_BYTES_MAX)).serialize(mask=False)
    count = 2 * READ_BYTES_MAX // (len(small) + 2)
    rest = large[-1:] + Frame(Opcode.TEXT, small).serialize(mask=False) * count
    client, incoming, outgoing = TlsSession("127.0.0.1"), ssl.MemoryBIO(), ssl.MemoryBIO()
    server = tls.wrap_bio(incoming, outgoing, server_side=True)
    for _ in range(3):
        incoming.write(client.encrypt(b""))
        with suppress(ssl.SSLWantReadError):
            server.do_handshake()
        assert not client.decrypt(outgoing.read(), wire.room())

    def reads():
        server.write(large[:-1])
        sizes = [READ_BYTES_MAX, outgoing.pending - READ_BYTES_MAX, 1 << 14, *[READ_BYTES_MAX] * 2]
        server.write(rest)
        for size in sizes:
            added = client.decrypt(outgoing.read(size), wire.room())
            wire["end"] += added
            yield b""

    assert cut(wire, reads()) == ([bytes(PLAIN_FRAME_BYTES_MAX)] + [small] * count, None)
    assert not client.has_ended


def test_a_read_has_the_time_at_which_the_kernel_received_it(wire):
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as ours,
        listener.accept()[0] as theirs,
    ):
        ours.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
        wire.reset(ours.fileno(), is_encrypted=False)

        def read():
            select.select([ours], [], [], 60)
            wire["must_read"], readable_ts = True, time.time_ns()
            return wire.next(), readable_ts

        for _ in range(1000):  # the kernel takes a moment to begin stamping
            sent_ts = time.time_ns()
            theirs.sendall(b"\x81\x01x")
            reason, readable_ts = read()
            assert (reason, wire.frames(), wire.next()) == (FRAMES, [b"x"], QUIET)
            if wire["control_bytes"]:
                break
            time.sleep(0.001)
        else:
            pytest.skip("this kernel gives no receive times")
        assert sent_ts <= wire["received_ts"] <= readable_ts
        theirs.close()
        assert read()[0] == CLOSED and not wire["error"]

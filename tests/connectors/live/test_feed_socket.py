import asyncio
import random
from functools import partial

import pytest
import uvloop
from websockets.asyncio.client import connect
from websockets.frames import Frame, Opcode
from websockets.server import ServerProtocol

from warptape.connectors.live.feed_socket import FeedSocket


def exchange(wire, cuts):
    """The messages and close code of a socket that reads its handshake and `wire` in pieces of `cuts()`."""
    messages = []

    class InPieces(FeedSocket):
        def data_received(self, data):
            while data:
                size = cuts()
                super().data_received(data[:size])
                data = data[size:]

    async def serve(reader, writer):
        protocol = ServerProtocol()
        protocol.receive_data(await reader.readuntil(b"\r\n\r\n"))
        protocol.send_response(protocol.accept(protocol.events_received()[0]))
        writer.write(b"".join(protocol.data_to_send()) + wire)
        writer.write_eof()
        await reader.read()
        writer.close()

    async def main():
        async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
            create = partial(InPieces, on_read=lambda read, _: messages.extend(read))
            url = f"ws://127.0.0.1:{server.sockets[0].getsockname()[1]}"
            socket = await connect(url, create_connection=create, compression=None)
            await socket.wait_closed()
            return socket.protocol.close_sent.code

    code = uvloop.run(main())
    return messages, code


def on_wire(opcode, data, fin=True, mask=False):
    return Frame(opcode, data, fin).serialize(mask=mask)


@pytest.mark.parametrize("seed", range(10))
def test_messages_come_whole_and_in_order_however_they_are_framed_and_cut(seed):
    chance, wire = random.Random(seed), b""
    sent = [chance.randbytes(size) for size in chance.choices([0, 1, 125, 126, 900, 65_535, 65_536], k=40)]
    for message in sent:
        ping, opcode = on_wire(Opcode.PING, b"\x81\x01"), chance.choice([Opcode.TEXT, Opcode.BINARY])
        if chance.random() < 0.2:
            wire += on_wire(opcode, message[:5], fin=False) + ping + on_wire(Opcode.CONT, message[5:])
        else:
            wire += on_wire(opcode, message) + ping * chance.randrange(2)
    wire += on_wire(Opcode.CLOSE, b"\x03\xe8")
    cuts = [1, 2, 3, 7, 130, 1000, 100_000][: 5 + seed % 3]
    assert exchange(wire, lambda: chance.choice(cuts)) == (sent, 1000)


@pytest.mark.parametrize(
    "bad",
    [on_wire(Opcode.TEXT, b"masked", mask=True), b"\xc1\x01x", b"\x83\x00"],
    ids=["masked", "reserved bit", "opcode"],
)
def test_a_frame_that_breaks_the_protocol_ends_the_connection(bad):
    wire = on_wire(Opcode.TEXT, b"good") + bad + on_wire(Opcode.TEXT, b"after")
    assert exchange(wire, lambda: 1000) == ([b"good"], 1002)

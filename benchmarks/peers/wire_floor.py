"""The least that any subject must do: receive frames into a mapped file, and write a line for each event.

python -m benchmarks.peers.wire_floor URL EVENTS_PER_FRAME SPINS

It is compiled, looks only at the frames' lengths, and its lines are empty.
"""

import socket
import sys
import tempfile

import numba
import numpy as np
from websockets.client import ClientProtocol
from websockets.frames import Frame
from websockets.uri import parse_uri

from warptape.kernels.native.jit import kernel
from warptape.kernels.native.system import write

JOURNAL_BYTES, READ_BYTES = 64 << 20, 1 << 16
_TWO_BYTE_LENGTH = 126
recv = numba.types.ExternalFunction("recv", numba.int64(*[numba.int64] * 4))


@kernel
def relay(descriptor, flags, journal, line_ends, events_per_frame):
    start = end = 0  # of what has been received and not yet answered
    while True:
        if end + READ_BYTES > len(journal):
            journal[: end - start] = journal[start:end]
            start, end = 0, end - start
        size = recv(descriptor, journal.ctypes.data + end, READ_BYTES, flags)
        if size == 0:
            return
        end, lines = end + max(size, 0), 0
        while end - start >= 4:
            length = 2 + np.int64(journal[start + 1])
            if journal[start + 1] == _TWO_BYTE_LENGTH:
                length = 4 + 256 * np.int64(journal[start + 2]) + np.int64(journal[start + 3])
            if start + length > end:
                break
            start, lines = start + length, lines + events_per_frame
        if lines:
            write(1, line_ends.ctypes.data, lines)


def subscribe(url: str) -> socket.socket:
    protocol = ClientProtocol(uri := parse_uri(url))
    connection = socket.create_connection((uri.host, uri.port))

    def exchange() -> None:
        connection.sendall(b"".join(protocol.data_to_send()))
        while not any(isinstance(event, Frame) for event in protocol.events_received()):
            protocol.receive_data(connection.recv(READ_BYTES) or sys.exit("the feed hung up"))

    protocol.send_request(protocol.connect())
    exchange()
    for request in (b'{"action":"auth","params":"key"}', b'{"action":"subscribe","params":"T.*,Q.*"}'):
        protocol.send_text(request)
        exchange()
    return connection


def main(url: str, events_per_frame: str, spins: str) -> None:
    with tempfile.TemporaryFile() as file:
        journal = np.asarray(np.memmap(file, np.uint8, "w+", shape=JOURNAL_BYTES))
    journal[:] = 0
    line_ends = np.full(READ_BYTES, ord("\n"), np.uint8)
    arguments = (int(socket.MSG_DONTWAIT) * int(spins), journal, line_ends, int(events_per_frame))
    relay.compile(tuple(map(numba.typeof, (0, *arguments))))
    with subscribe(url) as connection:
        relay(connection.fileno(), *arguments)


if __name__ == "__main__":
    main(*sys.argv[1:])

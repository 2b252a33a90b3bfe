"""A websocket that gives all the messages of one read to a callback, with no queue or task between.

The library's parser takes several times as long over a small frame as all the rest of our work on it.
So whole, plain frames of under 64 kB are cut out here, and the library gets everything else: the
handshake, pings, closes, fragments, large frames and whatever breaks the protocol.
"""

import time
from collections.abc import Callable, Iterable
from typing import Any

from websockets.asyncio.client import ClientConnection
from websockets.frames import DATA_OPCODES, Frame
from websockets.protocol import State

# The first bytes of a frame (RFC 6455, section 5.2).
_WHOLE_TEXT, _WHOLE_BINARY = 0x81, 0x82
_LENGTH_IN_2_BYTES, _LENGTH_IN_8_BYTES = 126, 127


class FeedSocket(ClientConnection):
    def __init__(self, *args: Any, on_read: Callable[[list[bytes], int], None], **options: Any) -> None:
        super().__init__(*args, **options)
        self._on_read = on_read
        self._messages: list[bytes] = []
        self._fragments: list[bytes] = []
        self._unfinished = b""
        self._owed_bytes = 0  # what is still to come of a frame that the library has begun

    def send_now(self, messages: Iterable[bytes], *, ping: bool = False) -> None:
        """Send without waiting, as a dead peer would make us wait for ever."""
        if self.state is State.OPEN:
            for message in messages:
                self.protocol.send_text(message)
            if ping:
                self.protocol.send_ping(b"")
            self.send_data()

    def data_received(self, data: bytes) -> None:
        received_ts = time.time_ns()
        while data and self.protocol.state is State.CONNECTING:  # frames may follow in the same read
            line, newline, data = data.partition(b"\n")
            super().data_received(line + newline)
        data, at = b"" if self.protocol.parser_exc else self._unfinished + data, 0
        while at < len(data):
            if not self._owed_bytes:
                at = self._take_plain_frames(data, at)
                if not self._owed_bytes:
                    break
            part = data[at : at + self._owed_bytes]
            at, self._owed_bytes = at + len(part), self._owed_bytes - len(part)
            super().data_received(part)
            if self.protocol.parser_exc:  # the library is hanging up, and what follows means nothing
                at = len(data)
        self._unfinished = data[at:]
        messages, self._messages = self._messages, []
        self._on_read(messages, received_ts)

    def process_event(self, event: Any) -> None:
        if type(event) is not Frame or event.opcode not in DATA_OPCODES:
            super().process_event(event)
            return
        self._fragments.append(bytes(event.data))
        if event.fin:
            self._messages.append(b"".join(self._fragments))
            self._fragments.clear()

    def _take_plain_frames(self, data: bytes, at: int) -> int:
        """Go as far as an unfinished frame, or one for the library, whose size is then owed to it."""
        size, keep = len(data), self._messages.append
        while at + 2 <= size:
            length = code = data[at + 1]
            start = at + 2
            if _LENGTH_IN_2_BYTES <= code <= _LENGTH_IN_8_BYTES:
                start += 2 if code == _LENGTH_IN_2_BYTES else 8
                if start > size:
                    break
                length = int.from_bytes(data[at + 2 : start])
            if code > _LENGTH_IN_2_BYTES or not _WHOLE_TEXT <= data[at] <= _WHOLE_BINARY:
                self._owed_bytes = start + length - at
                break
            if start + length > size:
                break
            at = start + length
            keep(data[start:at])
        return at

"""What the stream asks of connectors."""

from collections.abc import Awaitable, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

from warptape.kernels.records import Records
from warptape.stream.instruments import Instruments
from warptape.stream.rows import Rows


class Source(Protocol):
    """Something that writes events straight into a ring."""

    def read_into(self, events: Records) -> int:
        """Fill the start of `events` (EVENT records, at least one) and return the count; 0 when spent.

        Bad input is counted in `Rejects` and passed over. What is written does not depend on the
        sizes of the arrays given.
        """
        ...


class FrameDecoder(Source, Protocol):
    """A source that is fed a vendor's websocket frames."""

    where: str
    """What the log calls this source, such as a file's name."""

    def feed(self, frames: Sequence[bytes], received_ts: Sequence[int]) -> None:
        """Queue whole frames with their arrival times. Call `read_into` until 0 before feeding again."""
        ...

    def feed_lines(self, block: bytes) -> None:
        """Queue whole lines, one frame each, with no arrival times."""
        ...

    def snapshot(self) -> dict[str, Any]:
        """What later frames depend on, ready for JSON."""
        ...

    def restore(self, state: Mapping[str, Any]) -> None: ...


class Scanner(FrameDecoder, Protocol):
    """A decoder whose work on ordinary frames compiled code can ask for."""

    def scanning(self) -> tuple[Any, Any, int]:
        """Two kernels, and the address that is the first argument of each.

        `scan(record, text, text_bytes, received_ts, events, room)` reads lines, and gives the count of events
        or -1. It changes nothing that lasts, until `keep(record)`. That is None if there is nothing to keep.
        """
        ...

    def tidy(self) -> None:
        """Call after a scan has given -1."""
        ...


class Sink(Protocol):
    """Where one output's rows go. All calls come from one event loop."""

    async def start(self) -> None:
        """Open or connect, or raise WarptapeError."""
        ...

    async def send(self, rows: Rows) -> Awaitable[None]:
        """Encode the rows, whose memory is then free, waiting only for room in a bounded outbox.

        The result completes when these rows, and all before them, have been acknowledged.
        """
        ...

    async def close(self, timeout_s: float) -> int:
        """Flush and close within the time, and return how many rows were left unacknowledged."""
        ...


@runtime_checkable
class PromptSink(Sink, Protocol):
    """One that can take rows without a turn of the event loop."""

    @property
    def is_ready(self) -> bool:
        """Whether to call `send_now`. It stays so for as long as that gives None."""
        ...

    def send_now(self, rows: Rows) -> Awaitable[None] | None:
        """As `send`. None means that the rows have been delivered already."""
        ...


@runtime_checkable
class CompiledSink(PromptSink, Protocol):
    """One that is always ready, and that compiled code can give rows to."""

    def outlet(self, instruments: Instruments) -> tuple[Any, int]:
        """For `kernel(record, header, values, count)`, until instruments are added."""
        ...

"""A sink that writes on its own thread, so that a slow disk or reader never stalls the event loop.

A few JSON lines that fit in the pipe of standard output are written at once, as waking the thread is slower.
"""

import asyncio
import logging
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from queue import SimpleQueue

from warptape.connectors.sinks.destination import Destination
from warptape.connectors.sinks.formats import JsonLinesWriter, Writer
from warptape.kernels.features.schema import RowSchema
from warptape.stream.outbox import Outbox
from warptape.stream.rows import Rows

log = logging.getLogger(__name__)

_OUTBOX_BYTES_MAX = 16 << 20
_AT_ONCE_ROWS_MAX = 2048


class FileSink:
    """Acknowledges rows once the operating system has them or, for Parquet, once their row group does.

    An existing file is kept until `send` is first called, even if with no rows.
    """

    def __init__(
        self,
        destination: Destination,
        make_writer: Callable[[Destination, RowSchema], Writer],
        schema: RowSchema,
    ) -> None:
        self._destination = destination
        self._make_writer = make_writer
        self._schema = schema
        self._outbox: Outbox[None] = Outbox(_OUTBOX_BYTES_MAX)
        self._work: SimpleQueue[Rows | bytes | None] = SimpleQueue()  # bounded by the outbox; None ends it
        self._lines: JsonLinesWriter | None = None  # if they may be written without the thread
        self._is_open = False
        self._was_sent_to = False

    def compile_kernels(self) -> None:
        self._make_writer(self._destination, self._schema)

    async def start(self) -> None:
        try:
            self._destination.check()
        except OSError as error:
            raise self._destination.explain(error) from error
        writer = self._make_writer(self._destination, self._schema)
        if isinstance(writer, JsonLinesWriter) and self._destination.open_standard_pipe():
            self._lines = writer
        self._delivered = asyncio.get_running_loop().create_future()
        self._delivered.set_result(None)
        # A daemon, as a write to a stalled pipe cannot be interrupted.
        arguments = (writer, asyncio.get_running_loop())
        threading.Thread(target=self._run, args=arguments, name="file sink", daemon=True).start()
        self._is_open = True

    async def send(self, rows: Rows) -> Awaitable[None]:
        await self._outbox.wait_for_room()
        return self.send_now(rows) or self._delivered

    @property
    def is_ready(self) -> bool:
        """A pipe's thread must finish first, or a busy feed would never let it."""
        return self._outbox.has_room and not (self._lines and self._outbox.pending)

    def send_now(self, rows: Rows) -> Awaitable[None] | None:
        self._was_sent_to = True
        if self._lines and not self._outbox.pending and len(rows.header) <= _AT_ONCE_ROWS_MAX:
            rest = self._destination.write_what_fits(self._lines.encode(rows))
            if not rest:
                return None
            self._work.put(bytes(rest))  # a copy, as the encoder uses its memory again
        else:
            self._work.put(replace(rows, header=rows.header.copy(), values=rows.values.copy()))
        return self._outbox.put(None, len(rows), rows.header.nbytes + rows.values.nbytes)

    async def close(self, timeout_s: float) -> int:
        if not self._is_open:
            return self._outbox.rows
        self._is_open = False
        self._outbox.put(None, 0, 0)
        self._work.put(None)
        await self._outbox.wait_until_empty(timeout_s)
        return self._outbox.close(self._destination.name)

    def _run(self, writer: Writer, loop: asyncio.AbstractEventLoop) -> None:
        def tell(callback: Callable[..., None], argument: object) -> None:
            with suppress(RuntimeError):  # the loop has ended, after giving up on this thread
                loop.call_soon_threadsafe(callback, argument)

        try:
            with self._destination:
                while (work := self._work.get()) is not None:
                    if isinstance(work, Rows):
                        writer.write(work)
                    else:
                        self._destination.write(work)
                    tell(self._outbox.acknowledge, 1)
                if self._was_sent_to or not self._destination.exists():
                    writer.finish()
                else:
                    log.warning("%s was left as it was: there were no rows", self._destination.name)
            tell(self._outbox.acknowledge, 1)
        except OSError as error:
            tell(self._outbox.fail, self._destination.explain(error))
        except Exception as error:
            tell(self._outbox.fail, error)

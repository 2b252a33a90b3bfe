"""A sink that writes on its own thread, so that a slow disk or reader never stalls the event loop."""

import asyncio
import logging
import threading
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from queue import SimpleQueue

from warptape.connectors.sinks.destination import Destination
from warptape.connectors.sinks.formats import Writer
from warptape.kernels.features.schema import RowSchema
from warptape.stream.outbox import Outbox
from warptape.stream.rows import Rows

log = logging.getLogger(__name__)

_OUTBOX_BYTES_MAX = 16 << 20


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
        self._work: SimpleQueue[Rows | None] = SimpleQueue()  # bounded by the outbox; None ends it
        self._is_open = False
        self._was_sent_to = False

    async def start(self) -> None:
        try:
            self._destination.check()
        except OSError as error:
            raise self._destination.explain(error) from error
        writer = self._make_writer(self._destination, self._schema)
        # A daemon, as a write to a stalled pipe cannot be interrupted.
        arguments = (writer, asyncio.get_running_loop())
        threading.Thread(target=self._run, args=arguments, name="file sink", daemon=True).start()
        self._is_open = True

    async def send(self, rows: Rows) -> Awaitable[None]:
        await self._outbox.wait_for_room()
        self._was_sent_to = True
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
                while (rows := self._work.get()) is not None:
                    writer.write(rows)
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

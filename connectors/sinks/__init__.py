"""Rows to files and to standard output."""

import asyncio
from collections.abc import Awaitable
from functools import partial
from pathlib import Path

from warptape.connectors.sinks.destination import STANDARD_OUTPUT, Destination, EarlierFiles
from warptape.connectors.sinks.formats import WRITERS, ParquetWriter
from warptape.connectors.sinks.sink import FileSink
from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.schema import RowSchema
from warptape.stream.protocols import Sink
from warptape.stream.rows import Rows


def open_file_sink(
    target: str,
    schema: RowSchema,
    *,
    append: bool = False,
    earlier: EarlierFiles | None = None,
    threads: int = 1,
) -> Sink:
    """A sink for a `.parquet`, `.csv` or `.jsonl` path, `-` (JSON lines on standard output) or `none`.

    Only CSV and JSON lines can be appended to. A file that is replaced goes into `earlier`.
    """
    if target == "none":
        return NullSink()
    suffix = ".jsonl" if target == STANDARD_OUTPUT else Path(target).suffix.lower()
    if suffix not in WRITERS:
        raise WarptapeError(
            f"cannot tell how to write {target!r}: give a path that ends in {', '.join(WRITERS)}, "
            "or - for standard output, or none"
        )
    make_writer = partial(ParquetWriter, threads=threads) if suffix == ".parquet" else WRITERS[suffix]
    return FileSink(Destination(target, append, earlier), make_writer, schema)


class NullSink:
    """Discards rows. A sink whose `send_now` delivers them at once needs no more than this."""

    is_ready = True

    async def start(self) -> None:
        self._delivered = asyncio.get_running_loop().create_future()
        self._delivered.set_result(None)

    def send_now(self, rows: Rows) -> None:
        pass

    async def send(self, rows: Rows) -> Awaitable[None]:
        self.send_now(rows)
        return self._delivered

    async def close(self, timeout_s: float) -> int:
        return 0

"""Output files that outlive a process: a restart adds to them or sets them aside, and never empties them."""

import asyncio
import logging
import mmap
import os
import re
from collections.abc import Awaitable, Collection
from pathlib import Path
from typing import Any

from warptape.connectors.sinks import EarlierFiles, open_file_sink
from warptape.kernels.features.schema import RowSchema
from warptape.settings import Settings
from warptape.settings.outputs import is_path
from warptape.stream.checkpoint import put_on_disk
from warptape.stream.protocols import Sink
from warptape.stream.rows import Rows

log = logging.getLogger(__name__)

_PARQUET_END = b"PAR1"
_FINISH_TIMEOUT_S = 24 * 3600


class OutputFiles:
    """The files of one run. Text files are appended to; a Parquet file is finished at each checkpoint."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        targets = (output.out for output in settings.all_outputs().values())
        paths = (Path(target) for target in targets if is_path(target))
        self.paths = [path.resolve() for path in paths if path.is_file() or not path.exists()]  # not pipes
        self._parts: list[_ParquetParts] = []

    @property
    def has_parquet(self) -> bool:
        return any(map(_is_parquet, self.paths))

    def as_recorded(self) -> dict[str, Any]:
        """The fields of an epoch that say where its rows go."""
        outputs = self.settings.all_outputs()
        return {
            "files": tuple(map(str, self.paths)),
            "destinations": {
                name: {"out": each.out, "topic": each.topic, "format": each.format}
                for name, each in outputs.items()
            },
        }

    def open_sink(self, target: str, schema: RowSchema) -> Sink:
        if (path := Path(target).resolve()) in self.paths and _is_parquet(path):
            self._parts.append(_ParquetParts(path, schema))
            return self._parts[-1]
        return open_file_sink(target, schema, append=True)

    def prepare(self, continued: Collection[str], written_last: Collection[str]) -> None:
        """Before the first row. The `continued` files are this epoch's; `written_last` are the last run's."""
        for path in self.paths:
            if not (path.exists() and path.stat().st_size):
                continue
            if str(path) in written_last:
                _drop_unfinished(path)
            if path.stat().st_size and (_is_parquet(path) or str(path) not in continued):
                log.info("the rows that were in %s are now in %s", path, set_aside(path).name)

    async def make_durable(self, *, is_last: bool = False) -> None:
        """Put every row that has been acknowledged beyond the reach of a crash."""
        for parts in () if is_last else self._parts:
            await parts.finish_part()
        for path in self.paths:
            if path.exists():
                await asyncio.to_thread(put_on_disk, path)


class ReplayFiles:
    """Opens a replay's files. When the features change, only JSON lines can go on in the same file."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._opened: set[str] = set()
        self.earlier = EarlierFiles()

    def open_sink(self, target: str, schema: RowSchema) -> Sink:
        path = Path(target)
        is_reopened = target in self._opened and path.is_file()
        self._opened.add(target)
        if is_reopened and path.suffix.lower() != ".jsonl":
            log.info("the features change here: the rows so far are in %s", set_aside(path))
        return open_file_sink(target, schema, append=is_reopened, earlier=self.earlier, threads=self._threads)


class _ParquetParts:
    """A Parquet file cannot be read until it is finished, so a long run writes one after another."""

    def __init__(self, path: Path, schema: RowSchema) -> None:
        self._path, self._schema = path, schema
        self._sink = open_file_sink(str(path), schema)
        self._has_rows = False
        self._lock = asyncio.Lock()

    async def start(self) -> None:
        await self._sink.start()

    async def send(self, rows: Rows) -> Awaitable[None]:
        async with self._lock:
            self._has_rows = True
            return await self._sink.send(rows)

    async def finish_part(self) -> None:
        async with self._lock:
            if not self._has_rows:
                return
            await self._sink.close(_FINISH_TIMEOUT_S)
            part = set_aside(self._path)
            self._sink = open_file_sink(str(self._path), self._schema)
            self._has_rows = False
            await self._sink.start()
        await asyncio.to_thread(put_on_disk, part)

    async def close(self, timeout_s: float) -> int:
        async with self._lock:
            return await self._sink.close(timeout_s)


def set_aside(path: Path) -> Path:
    """Rename rows.csv to rows.0001.csv, or to the next number."""
    pattern = re.compile(rf"{re.escape(path.stem)}\.([0-9]{{4,}}){re.escape(path.suffix)}")
    numbers = [int(match[1]) for other in path.parent.iterdir() if (match := pattern.fullmatch(other.name))]
    return path.rename(path.with_name(f"{path.stem}.{max(numbers, default=0) + 1:04d}{path.suffix}"))


def _is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet"


def _drop_unfinished(path: Path) -> None:
    """Cut off what a killed process was writing. Those rows follow the checkpoint, so they are sent again."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        size = len(content)
        if _is_parquet(path):
            whole = size if size > len(_PARQUET_END) and content[-len(_PARQUET_END) :] == _PARQUET_END else 0
        else:
            whole = content.rfind(b"\n") + 1
    if whole < size:
        os.truncate(path, whole)

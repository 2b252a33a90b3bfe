"""The inputs that a path stands for: a file, a pipe, or all that is in a folder or a zip."""

import logging
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path, PurePath
from typing import NamedTuple, TypeAlias
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile, ZipInfo

import pyarrow as pa

from warptape.connectors.files.book_files import without_book_files
from warptape.connectors.files.file_symbols import without_extensions
from warptape.connectors.files.formats import ZIP_MARK, open_reader
from warptape.connectors.files.reading import Reader, Reading, UnusableFile
from warptape.connectors.files.text import CHUNK_BYTES, TextFile, printable
from warptape.kernels.errors import WarptapeError
from warptape.stream.rejects import Rejects

log = logging.getLogger(__name__)

Input: TypeAlias = str | os.PathLike[str] | pa.Table

MEMBERS_MAX = 1000  # each one that is read has the zip's directory read again

_TABLES = re.compile(r"(?i)\.(csv|tsv|parquet|pq)(\.gz|\.zstd?)?$")
_DOWNLOADS = re.compile(r"(?i)\.(zip|xz|bz2|xlsx|feather|arrow|dbn(\.zstd?)?)$")


class Opened(NamedTuple):
    name: str
    reader: Reader
    size_bytes: int
    was_found: bool = False  # among others in a folder or a zip, so that it may be passed over


def is_table(data: object) -> bool:
    return hasattr(data, "__arrow_c_stream__")


def open_input(given: Input, reading: Reading) -> list[Opened]:
    if is_table(given):
        from warptape.connectors.files.tables.reader import TableReader
        from warptape.connectors.files.tables.table import MemoryTable

        table = pa.RecordBatchReader.from_stream(given).read_all()
        return [Opened("the table", TableReader(MemoryTable(table, "the table"), reading), table.nbytes)]
    if not isinstance(given, str | os.PathLike):
        raise WarptapeError(f"cannot replay a {type(given).__name__}: give paths or Arrow tables")
    if (path := Path(given)).is_dir():
        paths = (each for each in sorted(path.rglob("*")) if not _is_hidden(each.relative_to(path)))
        files = map(TextFile, _without_copies(list(filter(Path.is_file, paths))))
        return _open_each(path, "folder", files, reading)
    if path.is_file():
        return _open_file(TextFile(path), reading)
    if path.is_fifo():  # a table is read more than once
        with path.open("rb") as pipe:
            return _open_file(TextFile.saved(iter(partial(pipe.read, CHUNK_BYTES), b""), path), reading)
    raise WarptapeError(
        f"{path}: {'a device cannot be replayed' if path.exists() else 'no such file or folder'}"
    )


@contextmanager
def passing_over(rejects: Rejects) -> Iterator[None]:
    try:
        yield
    except UnusableFile as fault:
        log.warning("passing over %s", fault)
        rejects.add("unusable_file")


def _without_copies(paths: list[Path]) -> Iterator[Path]:
    """A download is often kept beside what was made from it, and reading both would double each trade."""
    tables = {without_extensions(str(path)): path for path in paths if _TABLES.search(path.name)}
    for path in paths:
        twin = _DOWNLOADS.search(path.name) and (tables.get(without_extensions(str(path))) or _unzipped(path))
        if twin:
            log.warning("passing over %s", printable(f"{path}: {twin} seems to be made from it"))
        else:
            yield path


def _unzipped(path: Path) -> Path | None:
    """The first of a zip's files, if all of them lie unpacked beside it, or in a folder of its name."""
    with suppress(WarptapeError, OSError):  # its faults are told when it is opened
        members = _members(TextFile(path)) if path.suffix.lower() == ".zip" else None
        for folder in path.parent, path.with_suffix(""):
            sizes = {folder / member.filename.lstrip("/"): member.file_size for member in members or ()}
            if sizes and all(copy.is_file() and copy.stat().st_size == size for copy, size in sizes.items()):
                return next(iter(sizes))
    return None


def _open_each(path: Path, kind: str, files: Iterable[TextFile], reading: Reading) -> list[Opened]:
    opened = []
    for file in without_book_files(list(files), lambda file: file.path):
        with passing_over(reading.rejects):
            opened += [each._replace(was_found=True) for each in _open_file(file, reading)]
    if not opened:
        raise UnusableFile(f"{path}: the {kind} holds no file that can be replayed")
    return opened


def _open_file(file: TextFile, reading: Reading) -> list[Opened]:
    head = file.head()
    if not head.startswith(ZIP_MARK) or file.packing or (members := _members(file)) is None:
        return [Opened(file.name, open_reader(file, head, reading), file.size_bytes)]
    files = [file.member(member, len(members)) for member in members]
    return _open_file(files[0], reading) if len(files) == 1 else _open_each(file.path, "zip", files, reading)


def _members(file: TextFile) -> list[ZipInfo] | None:
    """None for a workbook."""
    try:
        with ZipFile(file.stored_at) as archive:
            entries = archive.infolist()
        if sum(entry.compress_size for entry in entries) > file.size_bytes:
            raise BadZipFile("its members overlap")
    except (BadZipFile, NotImplementedError, ValueError) as error:
        raise WarptapeError(f"{file.name}: the zip archive is truncated or damaged ({error})") from None
    # The library unpacks other methods with no bound on memory.
    if any(entry.flag_bits & 1 or entry.compress_type not in (ZIP_STORED, ZIP_DEFLATED) for entry in entries):
        raise UnusableFile(f"{file.name}: the zip archive is encrypted, or is not deflated: unpack it")
    if any(entry.filename == "xl/workbook.xml" for entry in entries):
        return None
    members = [entry for entry in entries if not entry.is_dir() and not _is_hidden(PurePath(entry.filename))]
    if len(members) > MEMBERS_MAX:
        raise UnusableFile(f"{file.name}: the zip archive has over {MEMBERS_MAX:,} files: unpack it")
    return sorted(members, key=lambda member: member.filename)


def _is_hidden(path: PurePath) -> bool:
    return any(part.startswith((".", "_")) for part in path.parts)

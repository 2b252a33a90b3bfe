"""A file's bytes: unpacked, as UTF-8, and cut at line ends."""

import codecs
import copy
import lzma
import tempfile
import weakref
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, Self
from zipfile import BadZipFile, ZipFile, ZipInfo

import numpy as np
import pyarrow as pa

from warptape.kernels.errors import WarptapeError

CHUNK_BYTES = 1 << 20
LINE_BYTES_MAX = 64 << 20
# Every line costs time, and a real one takes some room in an archive. Only a spreadsheet has many empty ones.
LINE_ENDS_PER_BYTE_MAX = 16
SHEET_LINE_ENDS = 1 << 21
FLOOD = "it unpacks to a flood of blank or repeated lines"

_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"\x28\xb5\x2f\xfd": "zstd", b"BZh": "bz2", b"\xfd7zXZ": "xz"}
_GROWTH_MAX = 1 << 15  # all that zstd can do; bzip2, or an archive in a zip, can do far more
_DAMAGE = OSError, EOFError, BadZipFile, lzma.LZMAError, zlib.error, NotImplementedError


class TextFile:
    """A file, or a member of a zip, that can be read any number of times."""

    def __init__(self, path: Path) -> None:
        self.path = self.stored_at = path
        self.size_bytes = path.stat().st_size
        self.packing = ""  # known once it has been read from
        self.progress = 0.0
        self._member: ZipInfo | None = None
        self._member_count = 1
        self._zip: Self | None = None  # a scratch copy must outlast its members

    @property
    def name(self) -> str:
        return printable(str(self.path))

    def member(self, entry: ZipInfo, count: int) -> Self:
        """One of this zip's `count` files, which share its limits."""
        file = copy.copy(self)
        file.path, file.size_bytes = self.path / entry.filename.lstrip("/"), entry.compress_size
        file.packing, file._member, file._member_count, file._zip = "zip", entry, count, self
        return file

    def neighbours(self, is_wanted: Callable[[Path], bool]) -> Iterator["TextFile"]:
        """Files in its zip, or else in its folder."""
        if self._zip:
            with ZipFile(self.stored_at) as archive:
                members = [self._zip.member(entry, self._member_count) for entry in archive.infolist()]
            return (member for member in members if is_wanted(member.path))
        return map(TextFile, filter(Path.is_file, filter(is_wanted, sorted(self.path.parent.glob("*")))))

    @classmethod
    def saved(cls, chunks: Iterable[bytes], path: Path) -> Self:
        """A scratch copy that goes by `path`, and lasts as long as the object."""
        with tempfile.NamedTemporaryFile(delete=False) as scratch:
            file = cls(Path(scratch.name))
            weakref.finalize(file, file.stored_at.unlink, missing_ok=True)
            try:
                file.size_bytes = sum(map(scratch.write, chunks))
            except OSError as error:
                raise WarptapeError(f"{path}: cannot copy it to {tempfile.gettempdir()} ({error})") from None
        file.path = path
        return file

    def head(self) -> bytes:
        with closing(self.chunks(free_line_ends=CHUNK_BYTES * self._member_count)) as chunks:
            head = next(chunks, b"")
        self.progress = 0.0
        return head

    def chunks(
        self, chunk_bytes: int = CHUNK_BYTES, free_line_ends: int = 1 << 16
    ) -> Generator[bytes, None, None]:
        line_ends_left = free_line_ends // self._member_count + LINE_ENDS_PER_BYTE_MAX * self.size_bytes
        bytes_left = 2 * LINE_BYTES_MAX // self._member_count + _GROWTH_MAX * self.size_bytes
        has_returns = None
        for chunk in self.unpacked(chunk_bytes):
            if has_returns is None:
                chunk = chunk.removeprefix(codecs.BOM_UTF8)
                has_returns = chunk.count(b"\r", 0, 1 << 16) > 2 * chunk.count(b"\n", 0, 1 << 16)
            if self.packing:
                line_ends_left -= count_lines(chunk) + count_lines(chunk, b"\r")
                bytes_left -= len(chunk)
            if line_ends_left < 0 or bytes_left < 0:
                raise WarptapeError(f"{self.name}: {FLOOD}")
            yield chunk.replace(b"\r", b"\n") if has_returns else chunk

    def unpacked(self, chunk_bytes: int) -> Iterator[bytes]:
        """With no limits, and with the file's own line ends."""
        stored_bytes = self._member.file_size if self._member else self.size_bytes
        try:
            with self._open() as file, self._decompressed(file) as stream:
                chunk = stream.read(chunk_bytes)
                is_utf16 = chunk.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
                decode = codecs.getincrementaldecoder("utf-16")("replace").decode
                while chunk:
                    self.progress = min(file.tell() / max(stored_bytes, 1), 1.0)
                    yield decode(chunk).encode() if is_utf16 else chunk
                    chunk = stream.read(chunk_bytes)
        except _DAMAGE as error:
            fault = f"the {self.packing} archive is truncated or damaged" if self.packing else "unreadable"
            raise WarptapeError(f"{self.name}: {fault} ({error})") from None

    def _open(self) -> Any:
        if not self._member:
            return self.stored_at.open("rb")
        with ZipFile(self.stored_at) as archive:  # its open member outlasts it
            return archive.open(self._member)

    def _decompressed(self, file: Any) -> Any:
        for mark, compression in _COMPRESSIONS.items():
            if file.peek(8).startswith(mark):
                self.packing = compression
                return lzma.open(file) if compression == "xz" else pa.CompressedInputStream(file, compression)
        return file


def printable(text: str) -> str:
    """With control codes spelled out, so that a file cannot steer a terminal."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def count_lines(text: bytes, line_end: bytes = b"\n") -> int:
    """`bytes.count` is far slower."""
    return int(np.count_nonzero(np.frombuffer(text, np.uint8) == ord(line_end)))


def whole_lines(chunks: Iterable[bytes], where: str) -> Generator[bytes, None, None]:
    """The same bytes in blocks that each end with a line."""
    parts: list[bytes | memoryview] = []
    for chunk in chunks:
        if cut := chunk.rfind(b"\n") + 1:
            yield b"".join([*parts, memoryview(chunk)[:cut]])
            parts = []
        parts.append(chunk[cut:])
        if sum(map(len, parts)) > LINE_BYTES_MAX:
            raise WarptapeError(f"{where}: a line is longer than the limit of {LINE_BYTES_MAX >> 20} MB")
    if last := b"".join(parts):
        yield last + b"\n"

"""One file of a journal: a version line, then a checksummed block for each entry.

The blocks of a file continue one zstd stream, so that even a single small frame compresses well.
A position counts the uncompressed bytes of all earlier entries, and a file is named by its first.
"""

import re
import struct
import time
from pathlib import Path
from zlib import crc32

import zstandard

from warptape.kernels.errors import WarptapeError

_MAGIC = b"warptape journal "
_VERSION_LINE = _MAGIC + b"1\n"
_SUFFIX = ".journal"
# The length has its own checksum, which tells a damaged block from one that was cut short.
_HEADER = struct.Struct("<III")  # length, checksum of the length, checksum of the data


class DamagedJournal(WarptapeError):
    """Entries are missing from the middle of a journal, or fail their checksums."""


def segment_path(folder: Path, start: int) -> Path:
    return folder / f"{start:020d}{_SUFFIX}"


def segment_starts(folder: Path) -> list[int]:
    """The first position of each file in the folder, in order."""
    return sorted(int(path.stem) for path in folder.glob("[0-9]" * 20 + _SUFFIX))


def _length_checksum(length: int) -> int:
    return crc32(length.to_bytes(4, "little"))


class SegmentWriter:
    def __init__(self, folder: Path, start: int) -> None:
        self.file = segment_path(folder, start).open("wb", buffering=0)
        self.end, self.size_bytes, self.opened_at = start, 0, time.monotonic()
        self._zstd = zstandard.ZstdCompressor(level=1).compressobj()

    def append(self, body: bytes) -> None:
        """Hand one entry to the operating system. After an OSError, write no more to this file."""
        data = self._zstd.compress(body) + self._zstd.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)
        block = _HEADER.pack(len(data), _length_checksum(len(data)), crc32(data)) + data
        if not self.size_bytes:
            block = _VERSION_LINE + block
        self.end += len(body)
        self.size_bytes += len(block)
        while block:
            block = block[self.file.write(block) :]


class SegmentReader:
    def __init__(self, folder: Path, start: int) -> None:
        self.start = start
        self.path = segment_path(folder, start)
        self._file = self.path.open("rb")
        self._offset = 0
        self._zstd = zstandard.ZstdDecompressor().decompressobj()

    def read(self) -> bytes | None:
        """The next entry, or None if no whole one is there yet."""
        if not self._offset and not self._read_version():
            return None
        header = self._file.read(_HEADER.size)
        if len(header) == _HEADER.size:
            length, length_checksum, checksum = _HEADER.unpack(header)
            if length_checksum != _length_checksum(length):
                self._check_is_last()
            elif len(data := self._file.read(length)) == length:
                if crc32(data) == checksum:
                    self._offset += _HEADER.size + length
                    return self._zstd.decompress(data)
                self._check_is_last()
        self._file.seek(self._offset)
        return None

    @property
    def unread_bytes(self) -> int:
        return self._file.seek(0, 2) - self._file.seek(self._offset)

    def close(self) -> None:
        self._file.close()

    def _read_version(self) -> bool:
        self._file.seek(0)
        line = self._file.read(len(_VERSION_LINE))
        if line == _VERSION_LINE:
            self._offset = len(line)
        elif re.fullmatch(_MAGIC + rb"(\d\n|\d\d)", line):
            raise WarptapeError(f"{self.path}: this journal is from a newer version of warptape")
        else:
            self._check_is_last()
        return line == _VERSION_LINE

    def _check_is_last(self) -> None:
        """A bad block is a torn tail if nothing follows it but the zeros that a power cut leaves."""
        if self._file.read().strip(b"\0"):
            self._file.seek(self._offset)
            raise DamagedJournal(f"{self.path}: the entry at byte {self._offset} fails its checksum")

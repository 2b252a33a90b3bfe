"""Kafka's record batches (message format 2), written by a kernel.

aiokafka's own builder costs a Python call a message, which is more than all the rest of a row's path.
"""

import struct
import time
from collections.abc import Mapping

import google_crc32c
import numpy as np
from aiokafka.record.util import encode_varint
from numpy.typing import NDArray

from warptape.connectors.kafka.messages import Messages
from warptape.kernels.jit import lean_kernel, subroutine
from warptape.stream.encoding.memory import copy_bytes

# Base offset, length of the rest, leader epoch, magic, checksum of the rest.
_PREFIX = struct.Struct(">qiibI")
# Attributes, last offset delta, first and greatest time, producer id and epoch, base sequence, count.
_SUMMARY = struct.Struct(">hiqqqhii")
_HEAD_BYTES = _PREFIX.size + _SUMMARY.size
_LENGTH_ENDS_AT = 12
_MAGIC = 2
_RECORD_FRAMING_BYTES_MAX = 22  # four varints, the attributes and the time


class RecordBatch:
    """One partition's records, after room for the batch's head."""

    __slots__ = ("count", "memory")

    def __init__(self, memory: memoryview, count: int) -> None:
        self.memory, self.count = memory, count

    def sealed(self, producer_id: int, producer_epoch: int, base_sequence: int) -> memoryview:
        """The whole batch. It may be sealed again, for a resend."""
        memory, count, time_ms = self.memory, self.count, time.time_ns() // 1_000_000
        summary = (0, count - 1, time_ms, time_ms, producer_id, producer_epoch, base_sequence, count)
        _SUMMARY.pack_into(memory, _PREFIX.size, *summary)
        checksum = google_crc32c.value(memory[_PREFIX.size :])  # with the CPU instruction, unlike aiokafka
        _PREFIX.pack_into(memory, 0, 0, len(memory) - _LENGTH_ENDS_AT, -1, _MAGIC, checksum)
        return memory


class BatchPacker:
    """Packs messages into one batch for each partition, in memory that is used again and again."""

    def __init__(self, partitions: int, batch_bytes_max: int, headers: Mapping[str, str]) -> None:
        self._headers = np.frombuffer(_encode_headers(headers), np.uint8)
        self._memory = np.empty((partitions, batch_bytes_max), np.uint8)
        self._views = [memory.data for memory in self._memory]
        self._empty = np.tile(np.array([_HEAD_BYTES, 0], np.int64), (partitions, 1))
        self._filled = self._empty.copy()  # each batch's bytes and records
        overhead_bytes = _HEAD_BYTES + _RECORD_FRAMING_BYTES_MAX + len(self._headers)
        self.payload_bytes_max = max(1, batch_bytes_max - overhead_bytes)
        """The most that a message's key and value may come to."""

    def pack(self, messages: Messages, first: int) -> int:
        """Add messages from `first` on, and return the place of the first that its batch has no room for."""
        partitions, keys, values, places = messages
        return _pack(partitions, *keys, *values, places, first, self._headers, self._memory, self._filled)

    def take(self) -> dict[int, RecordBatch]:
        """The batches by partition, which last until the next `pack`."""
        batches = {
            partition: RecordBatch(self._views[partition][:size], count)
            for partition, (size, count) in enumerate(self._filled.tolist())
            if count
        }
        self._filled[...] = self._empty
        return batches


def _encode_headers(headers: Mapping[str, str]) -> bytearray:
    encoded = bytearray()
    encode_varint(len(headers), encoded.append)
    for text in (text.encode() for header in headers.items() for text in header):
        encode_varint(len(text), encoded.append)
        encoded += text
    return encoded


@lean_kernel
def _pack(
    partitions: NDArray,
    keys: NDArray,
    key_starts: NDArray,
    values: NDArray,
    value_starts: NDArray,
    places: NDArray | None,
    first: int,
    headers: NDArray,
    memory: NDArray,
    filled: NDArray,
) -> int:
    capacity, sizes, counts, total = memory.shape[1], filled[:, 0], filled[:, 1], len(value_starts) - 1
    for message in range(first, total):
        place = message if places is None else places[message]
        partition = partitions[place]
        key_bytes = key_starts[place + 1] - key_starts[place]
        value_bytes = value_starts[message + 1] - value_starts[message]
        content_bytes = key_bytes + value_bytes + len(headers)
        if sizes[partition] + content_bytes + _RECORD_FRAMING_BYTES_MAX > capacity:
            return message

        batch, offset, key_length = memory[partition], counts[partition], key_bytes if key_bytes else -1
        framing_bytes = 2 + _varint_bytes(offset) + _varint_bytes(key_length) + _varint_bytes(value_bytes)
        at = _write_varint(batch, sizes[partition], framing_bytes + content_bytes)
        batch[at] = batch[at + 1] = 0  # no attributes, and the batch's own time
        at = _write_varint(batch, at + 2, offset)
        at = _write_varint(batch, at, key_length)
        at = copy_bytes(batch, at, keys, key_starts[place], key_bytes)
        at = _write_varint(batch, at, value_bytes)
        at = copy_bytes(batch, at, values, value_starts[message], value_bytes)
        sizes[partition] = copy_bytes(batch, at, headers, 0, len(headers))
        counts[partition] += 1
    return total


@subroutine
def _varint_bytes(value: int) -> int:
    rest, length = (value << 1) ^ (value >> 63), 1
    while rest > 0x7F:
        rest >>= 7
        length += 1
    return length


@subroutine
def _write_varint(batch: NDArray, at: int, value: int) -> int:
    """Zigzag, then seven bits a byte, lowest first."""
    rest = (value << 1) ^ (value >> 63)
    while rest > 0x7F:
        batch[at] = rest & 0x7F | 0x80
        rest >>= 7
        at += 1
    batch[at] = rest
    return at + 1

"""Rows as Kafka messages: their values, keys and partitions."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
from aiokafka.partitioner import murmur2
from numpy.typing import NDArray

from warptape.kernels.features.schema import RowSchema
from warptape.stream.encoding.arrow import to_arrow
from warptape.stream.encoding.json import JsonEncoder
from warptape.stream.encoding.texts import InstrumentTexts, Texts
from warptape.stream.instruments import Instruments
from warptape.stream.rows import Rows

Format = Literal["json", "arrow"]


class Messages(NamedTuple):
    partitions: NDArray[np.int32]
    keys: Texts
    """An empty key is sent as none."""
    values: Texts
    places: NDArray[np.int32] | None = None
    """Where each message's partition and key are, if those are tables that many batches share."""

    @property
    def total(self) -> int:
        return len(self.values.starts) - 1

    @property
    def size_bytes(self) -> int:
        data, starts = self.values
        return len(data) + 2 * starts.nbytes  # a message's place or partition is counted as a second start

    def copy(self) -> "Messages":
        """One that outlasts the encoder's next call."""
        partitions, keys, (data, starts), places = self
        return Messages(partitions, keys, Texts(data.copy(), starts.copy()), places)


def partition_of(symbol: str, partitions: int) -> int:
    """Where Java's producer puts this key."""
    return (murmur2(symbol.encode()) & 0x7FFFFFFF) % partitions


class Partitioner:
    """Hashes each instrument's symbol once."""

    def __init__(self, partitions: int) -> None:
        self._table = InstrumentTexts(lambda symbol, _: np.int32(partition_of(symbol, partitions)).tobytes())

    def by_slot(self, instruments: Instruments) -> NDArray[np.int32]:
        return self._table.by_slot(instruments).data.view(np.int32)

    def by_row(self, rows: Rows) -> NDArray[np.int32]:
        return self._table.by_row(rows.instruments, rows.header).data.view(np.int32)


class JsonMessages:
    """One message a row, keyed by symbol."""

    def __init__(self, schema: RowSchema, partitions: int) -> None:
        self._partitioner = Partitioner(partitions)
        self._keys = InstrumentTexts(lambda symbol, _: symbol.encode())
        self._encoder = JsonEncoder(schema)
        self._instrument_count = -1

    def encode(self, rows: Rows) -> Messages:
        """The values last until the next call."""
        instruments = rows.instruments
        if (count := len(instruments.names)) != self._instrument_count:
            self._instrument_count = count
            self._tables = self._partitioner.by_slot(instruments), self._keys.by_slot(instruments)
        return Messages(*self._tables, self._encoder.encode(rows), rows.header["instrument"].copy())


class ArrowMessages:
    """One IPC stream for each partition's rows, or several where it would pass `value_bytes_max`."""

    def __init__(self, partitions: int, value_bytes_max: int) -> None:
        self._partitioner = Partitioner(partitions)
        self._value_bytes_max = value_bytes_max

    def encode(self, rows: Rows) -> Messages:
        by_row = self._partitioner.by_row(rows)
        order = np.argsort(by_row, kind="stable")
        header, values = rows.header.take(order), rows.values.take(order, axis=0)
        batch = to_arrow(replace(rows, header=header, values=values))
        partitions, streams, start = [], [], 0
        for partition, count in enumerate(np.bincount(by_row).tolist()):
            for stream in self._streams(batch.slice(start, count)) if count else ():
                partitions.append(partition)
                streams.append(stream)
            start += count
        return Messages(np.array(partitions, np.int32), Texts.of([b""] * len(streams)), Texts.of(streams))

    def _streams(self, batch: pa.RecordBatch) -> Iterator[pa.Buffer]:
        memory = pa.BufferOutputStream()
        with pa.ipc.new_stream(memory, batch.schema) as writer:
            writer.write_batch(batch)
        stream = memory.getvalue()
        if len(stream) <= self._value_bytes_max or len(batch) == 1:
            yield stream
            return
        pieces = len(stream) // self._value_bytes_max + 1
        rows_each = -(-len(batch) // pieces)
        for start in range(0, len(batch), rows_each):
            yield from self._streams(batch.slice(start, rows_each))

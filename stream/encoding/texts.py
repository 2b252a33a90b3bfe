"""Many byte strings in two arrays, which is how kernels see names, keys and messages."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warptape.kernels.native.arrays import copy_bytes
from warptape.kernels.native.jit import kernel
from warptape.kernels.records import Records
from warptape.stream.instruments import Instruments


class Texts(NamedTuple):
    """Text `i` is `data[starts[i] : starts[i + 1]]`."""

    data: NDArray[np.uint8]
    starts: NDArray[np.int64]

    @classmethod
    def of(cls, texts: Sequence[bytes], padding_bytes: int = 0) -> "Texts":
        data = bytearray().join([*texts, bytes(padding_bytes)])
        starts = list(accumulate(map(len, texts), initial=0))
        return cls(np.frombuffer(data, np.uint8), np.array(starts, np.int64))


class InstrumentTexts:
    """A text for each instrument, rendered once from its symbol and venue. For one thread at a time."""

    def __init__(self, render: Callable[[str, str | None], bytes]) -> None:
        self._render = render
        self._table = Texts.of([])
        self._count = 0
        self.longest_bytes = 0

    def by_slot(self, instruments: Instruments) -> Texts:
        """The table, brought up to date. Every call must be given the same `instruments`."""
        if names := instruments.names[self._count :]:
            self._extend([self._render(*name) for name in names])
        return self._table

    def by_row(self, instruments: Instruments, header: Records) -> Texts:
        """The text of each row's instrument."""
        table = self.by_slot(instruments)
        data = np.empty(len(header) * self.longest_bytes, np.uint8)
        starts = np.empty(len(header) + 1, np.int64)
        size = _gather(*table, header, data, starts)
        return Texts(data[:size], starts)

    def _extend(self, texts: list[bytes]) -> None:
        new = Texts.of(texts)
        size = int(self._table.starts[self._count])
        self._table = Texts(
            _written(self._table.data, size, new.data),
            _written(self._table.starts, self._count, new.starts + size),
        )
        self._count += len(texts)
        self.longest_bytes = max(self.longest_bytes, *map(len, texts))


def _written(array: NDArray, at: int, tail: NDArray) -> NDArray:
    """Write `tail` at a place, doubling the array if need be, as instruments come one by one."""
    end = at + len(tail)
    if end > len(array):
        array = np.resize(array, 2 * end)
    array[at:end] = tail
    return array


@kernel
def _gather(table: NDArray, table_starts: NDArray, header: Records, data: NDArray, starts: NDArray) -> int:
    size = starts[0] = 0
    for row in range(len(header)):
        slot = header[row].instrument
        start = table_starts[slot]
        size = starts[row + 1] = copy_bytes(data, size, table, start, table_starts[slot + 1] - start)
    return size

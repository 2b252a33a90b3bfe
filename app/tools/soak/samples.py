"""Timings go to disk as they are taken, and are studied afterwards.

That keeps the soak's memory bounded, and its arithmetic out of the latencies that it measures.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

_BLOCK_SAMPLES = 1 << 18

Seconds = NDArray[np.float64]


class SampleWriter:
    """Appends pairs of times: when something happened, and when it was meant to be sent."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("wb")

    def add(self, at_s: float, due_s: ArrayLike) -> None:
        due_s = np.asarray(due_s)
        pairs = np.empty((len(due_s), 2))
        pairs[:, 0], pairs[:, 1] = at_s, due_s
        self._file.write(pairs.data)

    def close(self) -> None:
        self._file.close()


def read_slices(path: Path, start_s: float, length_s: float) -> Iterator[tuple[int, Seconds, Seconds]]:
    """The number of each slice of time in which something happened, with its two times from the start.

    A slice may come in several parts.
    """
    with path.open("rb") as file:
        while len(pairs := np.fromfile(file, count=2 * _BLOCK_SAMPLES).reshape(-1, 2) - start_s):
            numbers = (pairs[:, 0] // length_s).clip(0).astype(int)
            cuts = np.flatnonzero(np.diff(numbers)) + 1
            for first, part in zip([0, *cuts], np.split(pairs, cuts), strict=True):
                yield int(numbers[first]), part[:, 0], part[:, 1]

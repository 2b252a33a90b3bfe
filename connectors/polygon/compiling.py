"""On a first start, compiles the decoder on another core. Numba's threads would only take turns."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from subprocess import DEVNULL, Popen

from warptape.connectors.polygon.decoder import PolygonDecoder
from warptape.connectors.polygon.scanning.frames import scan_frames
from warptape.kernels.native.jit import is_cached
from warptape.stream.instruments import Instruments
from warptape.stream.rejects import Rejects


@contextmanager
def compiling_decoder() -> Iterator[Popen[bytes] | None]:
    """Nothing waits for it: a decoder that is needed before it has filled the cache compiles as usual."""
    if len(os.sched_getaffinity(0)) == 1 or is_cached(scan_frames):
        yield None
        return
    command = [sys.executable, "-P", "-m", __name__]
    with Popen(command, stdin=DEVNULL, stdout=DEVNULL, stderr=DEVNULL) as process:
        try:
            yield process
        finally:
            process.kill()


if __name__ == "__main__":
    PolygonDecoder(Instruments(1), Rejects())

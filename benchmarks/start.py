"""From starting `warptape run` to its first row, with empty caches and then with warm ones."""

import argparse
import subprocess
import tempfile
import time
from collections.abc import Iterator

from benchmarks.harness import Figure, publish
from support.scripted import frame, trade
from support.service import Feed, Service

WIDE = [f"-f{name}={name}(price, range(2, 258))" for name in ("ema", "sma", "zscore", "rsi")]
CONFIGURATIONS = {
    "32 features": ["-c", "stocks"],
    "1,024 features": [*WIDE, "--on", "trade", "--subscribe", "T.*"],
}
CACHE_VARIABLES = ("XDG_CACHE_HOME", "PYTHONPYCACHEPREFIX", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH")


def first_row_s(options: list[str], cache: str) -> float:
    caches = dict.fromkeys(CACHE_VARIABLES, cache) | {"PYTHONDONTWRITEBYTECODE": ""}
    with Feed() as feed, tempfile.TemporaryDirectory() as state:
        start = time.perf_counter()
        with Service(
            feed.url, *options, "--state", state, "--out", "-", stdout=subprocess.PIPE, **caches
        ) as service:
            service.wait_for(feed.has_new_subscriber)
            feed.send([frame(trade(1))])
            assert service.process.stdout.readline().startswith(b'{"symbol"'), service.log
            return time.perf_counter() - start


def measure(device: str) -> Iterator[Figure]:
    for name, options in CONFIGURATIONS.items():
        with tempfile.TemporaryDirectory() as cache:
            for state in ("cold", "warm"):
                yield Figure(name, state, first_row_s([*options, "--device", device], cache), "s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "gpu"], default="cpu")
    device = parser.parse_args().device
    publish(f"start_{device}", measure(device), gpu=device == "gpu")

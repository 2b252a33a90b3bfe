"""Peak memory in a replay of 12,000 simulated symbols with the standard set, then of ten times as much."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.common.command import run_measured
from benchmarks.common.engines import full_market
from benchmarks.harness import Figure, publish

BLOCK_FRAMES = 10_000


def measure(folder: Path) -> Iterator[Figure]:
    market, frames, written = full_market(symbols=12_000), folder / "frames.jsonl", 0
    for blocks in (1, 15, 150):  # the first only fills the kernel cache
        with frames.open("ab") as file:
            file.writelines(b"\n".join(market.frames(BLOCK_FRAMES)) + b"\n" for _ in range(written, blocks))
        written = blocks
        usage = run_measured(
            "replay", frames, "-c", "stocks", "--device", "cpu", "--out", folder / "rows.parquet"
        )
        if blocks > 1:
            events = blocks * BLOCK_FRAMES * market.schedule.events_per_frame
            yield Figure("peak memory", f"{events:,} events", usage.peak_bytes / 1e6, "MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        publish("memory", measure(Path(folder)))

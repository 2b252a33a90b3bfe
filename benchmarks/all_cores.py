"""Whole commands and calls on all the machine's cores, and on its GPU if it has one.

    uv run --group bench python -m benchmarks.all_cores [replay] [dataset] [wide] [polars] [depth]

Markets are simulated. `depth` gives each of 200 instruments a real capture, in Tardis's layout: `book.csv` in
TEST_INPUTS_FOLDER. A command's time is by the wall clock, less its start, which is its time on a few events.
The full market takes 9 GB in TMPDIR.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.resources import files
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv, parquet

import warptape
from benchmarks.common.command import run_measured
from benchmarks.common.engines import DEVICES, full_market, grids
from benchmarks.harness import Figure, publish
from warptape.connectors.feed.cores import usable_cores
from warptape.connectors.simulated_market.market import SimulatedMarket
from warptape.connectors.simulated_market.schedule import Schedule
from warptape.connectors.sinks.parquet import ParquetGroups
from warptape.kernels.records import QUOTE, TRADE

CORES = int(usable_cores())
NAMES = {"cpu": f"{CORES} cores", "gpu": "GPU"}
MARKET_EVENTS, WIDE_EVENTS, POLARS_EVENTS, DEPTH_CHANGES = 200e6, 10e6, 40e6, 48e6
DEPTH_INSTRUMENTS = 200
_STRETCH_EVENTS, _GROUP_ROWS = 2_000_000, 1 << 20
_VALUES = {TRADE: ("price", "size"), QUOTE: ("bid", "bid_size", "ask", "ask_size")}


def write_repeats(path: Path, table: pa.Table, times: list[str], period: int, repeats: int) -> Path:
    def later(start: int, repeat: int) -> pa.RecordBatch:
        (rows,) = table.slice(start, _GROUP_ROWS).combine_chunks().to_batches()
        for name in times:
            rows = rows.set_column(
                rows.schema.get_field_index(name), name, pc.add(rows[name], repeat * period)
            )
        return rows

    with path.open("wb") as file:
        groups = ParquetGroups(file.write, table.schema, CORES)
        for repeat in range(repeats):
            for start in range(0, len(table), _GROUP_ROWS):
                groups.add(partial(later, start, repeat))
        groups.finish()
    return path


def write_market(folder: Path, market: SimulatedMarket, count: float) -> tuple[list[Path], int]:
    """A stretch of trades and quotes, repeated with later times, and the number of events."""
    events = market.events(int(min(count, _STRETCH_EVENTS)))
    symbols, repeats = pa.array([name for name, _ in market.instruments().names]), int(count // len(events))
    paths, period_ms = [], int(np.ptp(events["ts"])) // 10**6 + 1
    for kind, names in _VALUES.items():
        own = events[events["kind"] == kind]
        columns = {"symbol": symbols.take(own["instrument"]), "ts": own["ts"] // 10**6}
        table = pa.table(columns | dict(zip(names, own["values"].T, strict=False)))
        path = folder / f"{'trades' if kind == TRADE else 'quotes'}-{len(events) * repeats}.parquet"
        paths.append(write_repeats(path, table, ["ts"], period_ms, repeats))
    return paths, repeats * len(events)


def command(
    measure: str, subject: str, count: int, few: list[Path], paths: list[Path], *words: object
) -> Iterator[Figure]:
    """The last of the words is the output."""
    quiet = *words, "--log-level", "error"
    start_s = min(run_measured(*quiet, *few).wall_s for _ in range(2))  # the first compiles
    usages = []
    for _ in range(OPTIONS.rounds):
        Path(str(words[-1])).unlink()  # or deleting the last rows would be timed
        usages.append(run_measured(*quiet, *paths))
    yield Figure(measure, subject, count / (median(each.wall_s for each in usages) - start_s) / 1e6, "M/s")
    yield Figure(f"{measure}, start", subject, start_s, "s")
    yield Figure(f"{measure}, peak memory", subject, max(each.peak_bytes for each in usages) / 1e9, "GB")


def check_alike(tables: list[pa.Table], tolerance: float = 1e-9) -> None:
    for table in tables[1:]:
        assert table.select(["symbol", "ts", "seq", "flags"]) == tables[0].select(
            ["symbol", "ts", "seq", "flags"]
        )
        for ours, theirs in zip(table.columns[2:], tables[0].columns[2:], strict=True):
            np.testing.assert_allclose(ours.to_numpy(), theirs.to_numpy(), rtol=tolerance)


def last_group(path: Path) -> pa.Table:
    file = parquet.ParquetFile(path)
    return file.read_row_group(file.num_row_groups - 1)


def market(name: str, config: object, folder: Path) -> Iterator[Figure]:
    few, _ = write_market(folder, full_market(), 1000)
    paths, count = write_market(folder, full_market(), MARKET_EVENTS * OPTIONS.scale)
    out, endings = folder / "rows.parquet", []
    for device in DEVICES:
        options = name, "-c", config, "--device", device, "--out", out
        yield from command(f"{name}, {count / 1e6:.0f} M events", NAMES[device], count, few, paths, *options)
        endings.append(last_group(out))
    check_alike(endings)


def replay(folder: Path) -> Iterator[Figure]:
    return market("replay", "stocks", folder)


def dataset(folder: Path) -> Iterator[Figure]:
    standard, config = files("warptape.configs").joinpath("stocks.toml").read_text(), folder / "labelled.toml"
    config.write_text(f"""{standard}\n[labels]\nnext = "forward_return(mid, '1s')"\n""")
    return market("dataset", config, folder)


def wall_s(work: Callable[[], object]) -> float:
    start_s = time.perf_counter()
    result = work()  # noqa: F841 (it is freed off the clock)
    return time.perf_counter() - start_s


def wide(folder: Path) -> Iterator[Figure]:
    paths, count = write_market(folder, full_market(), WIDE_EVENTS * OPTIONS.scale)
    (output,), endings = grids(1024).outputs, []
    for device in DEVICES:
        call = partial(
            warptape.replay, paths, dict(output.features), on="trade", dtype="float32", device=device
        )
        endings.append(pa.concat_tables([call()[-1000:]]).take(np.arange(1000)))
        seconds = median(wall_s(call) for _ in range(OPTIONS.rounds))
        yield Figure("1,024 features, to rows in memory", NAMES[device], count / seconds / 1e6, "M/s")
    check_alike(endings, 1e-6)


def polars(folder: Path) -> Iterator[Figure]:
    os.environ["POLARS_MAX_THREADS"] = str(CORES)
    from benchmarks import job_f

    source = SimulatedMarket(500, busiest_share=0.15, schedule=Schedule(50_000, events_per_frame=50))
    paths, count = write_market(folder, source, POLARS_EVENTS * OPTIONS.scale)
    subjects = {
        "warptape": lambda: job_f.run_warptape(job_f.new_engine(CORES), paths, CORES),
        "Polars and TA-Lib": partial(job_f.batch.run, *paths),
    }
    seconds = np.median([list(map(wall_s, subjects.values())) for _ in range(OPTIONS.rounds + 1)][1:], axis=0)
    for subject, own_s in zip(subjects, seconds, strict=True):
        yield Figure(f"job F, to rows in memory on {CORES} cores", subject, count / own_s / 1e6, "M/s")
    paths, _ = write_market(folder, source, 500_000)
    ours = zip(*job_f.run_warptape(job_f.new_engine(CORES), paths, CORES), strict=True)
    job_f.check_equal(
        list(map(job_f.from_batches, ours)), list(map(job_f.from_polars, job_f.batch.run(*paths))), 1
    )


def depth(folder: Path) -> Iterator[Figure]:
    book = csv.read_csv(Path(os.environ["TEST_INPUTS_FOLDER"], "book.csv"))
    book = book[: int(DEPTH_CHANGES * min(OPTIONS.scale, 1) / DEPTH_INSTRUMENTS)]
    times_us = book["local_timestamp"].to_numpy()
    starts = np.flatnonzero(np.diff(times_us, prepend=0))
    symbols = pa.array([f"COIN{number}-USD" for number in range(DEPTH_INSTRUMENTS)])

    def for_all(first: int, stop: int) -> pa.RecordBatch:
        """Each message comes for every instrument in turn, a microsecond apart."""
        rows, owners = (each.ravel() for each in np.meshgrid(np.arange(first, stop), np.arange(len(symbols))))
        order = np.argsort(times_us[rows] + owners, kind="stable")
        columns = book.take(rows[order]).combine_chunks().to_batches()[0]
        columns = columns.set_column(1, "symbol", symbols.take(owners[order]))
        return columns.set_column(3, "local_timestamp", pc.add(columns[3], owners[order]))

    edges = np.unique(
        starts[starts.searchsorted(np.arange(0, starts[-1], _GROUP_ROWS // len(symbols)))]
    ).tolist()
    few, whole = folder / "few.parquet", folder / "book.parquet"
    parquet.write_table(book[:1000], few)
    with whole.open("wb") as file:
        groups = ParquetGroups(file.write, book.schema, CORES, labels=["exchange", "symbol", "side"])
        for first, stop in zip(edges, [*edges[1:], len(book)], strict=True):
            groups.add(partial(for_all, first, stop))
        groups.finish()
    count, out, endings = len(book) * len(symbols), folder / "rows.parquet", []
    for device in DEVICES:
        options = "replay", "-c", "crypto", "--device", device, "--out", out
        yield from command(
            f"{count / 1e6:.0f} M changes of {len(symbols)} books",
            NAMES[device],
            count,
            [few],
            [whole],
            *options,
        )
        endings.append(last_group(out))
    check_alike(endings)


PARTS = {part.__name__: part for part in (replay, dataset, wide, polars, depth)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument("--scale", type=float, default=1, help="of each input's size")
    parser.add_argument("--rounds", type=int, default=3)
    OPTIONS = parser.parse_args()
    for part in OPTIONS.parts:
        with tempfile.TemporaryDirectory() as scratch:
            publish(f"all_cores_{part}", PARTS[part](Path(scratch)), gpu="gpu" in DEVICES)

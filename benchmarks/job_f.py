"""Job F: EMA, RSI, MACD, Bollinger bands and VWAP on each trade, and four features on each quote.

Every subject reads a file and keeps all its rows in memory, on one core. Its rows must equal warptape's.
The whole command, `warptape replay`, is timed too, less its start. Figures are medians of the turns.

    uv run --group bench python -m benchmarks.job_f [--real-day FRAMES.jsonl]
"""

import argparse
import gc
import pickle
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.common.command import run_measured
from benchmarks.harness import Figure, publish
from benchmarks.peers.job_f import batch, loop, official
from warptape.connectors.files.replay import open_files
from warptape.connectors.polygon.decoder import PolygonDecoder
from warptape.connectors.simulated_market.market import SimulatedMarket
from warptape.connectors.simulated_market.schedule import Schedule
from warptape.kernels.features.spec import FeatureSet, OutputSpec
from warptape.kernels.records import EVENT
from warptape.stream.engine import Engine
from warptape.stream.instruments import Instruments
from warptape.stream.rejects import Rejects
from warptape.stream.results import ALIGNMENT_BYTES
from warptape.stream.rows import Rows

TRADE_FEATURES = {
    "mean": "ema(price, 20)",
    "strength": "rsi(price, 14)",
    "trend": "macd(price, 12, 26, 9)",
    "bands": "bollinger(price, 20, 2)",
    "average": "vwap()",
}
QUOTE_FEATURES = {name: name for name in ("mid", "spread", "microprice", "imbalance")}
JOB = FeatureSet(
    (OutputSpec(TRADE_FEATURES, "trades", "trade"), OutputSpec(QUOTE_FEATURES, "quotes", "quote"))
)

ROUNDS = 9
COMMAND_ROUNDS = 5
SLOW_PEER_EVENTS = 200_000
READY_TRADES = 34
SETTLED_TRADES = 500
"""By when talipp's other seeding of MACD has faded."""
ARENA_BYTES = 64 << 20


class Table(NamedTuple):
    symbols: Any
    times_ms: Any
    values: Any


class Arena:
    """Memory for rows that are kept, taken in large pieces."""

    def __init__(self) -> None:
        self._free = np.empty(0, np.uint8)

    def claim(self, size_bytes: int) -> Any:
        if size_bytes > len(self._free):
            piece = np.empty(ARENA_BYTES, np.uint8)
            self._free = piece[-piece.ctypes.data % ALIGNMENT_BYTES :]
        claimed, self._free = self._free[:size_bytes], self._free[size_bytes:]
        return claimed


def new_engine(threads: int = 1) -> Engine:
    return Engine(JOB, Instruments(), Rejects(), threads=threads, batch_max=65_536 if threads > 1 else 16_384)


def run_warptape(engine: Engine, paths: list[Path], threads: int = 1) -> list[tuple[Rows, ...]]:
    source, arena = open_files(paths, engine.instruments, engine.rejects, threads=threads), Arena()
    blocks = source.blocks(engine.records_at_once)
    return [batch.rows for events in blocks for batch in engine.process(events, arena.claim)]


def timed(work: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    start = time.process_time()
    result = work(*arguments)
    return time.process_time() - start, result


def race(paths: list[Path], peer: Callable[..., Any]) -> tuple[list[float], list[float], list[Table], Any]:
    """Each turn's CPU seconds for warptape and a peer, and their rows. They take turns, as speeds drift."""
    our_seconds, their_seconds = [], []
    for _ in range(ROUNDS):
        ours = theirs = None  # free the last round's rows off the clock
        gc.collect()
        seconds, ours = timed(run_warptape, new_engine(), paths)
        our_seconds.append(seconds)
        seconds, theirs = timed(peer, *paths)
        their_seconds.append(seconds)
    return our_seconds, their_seconds, list(map(from_batches, zip(*ours, strict=True))), theirs


def lead(
    measure: str, peer: str, our_s: list[float], their_s: list[float], subject: str = "warptape"
) -> Iterator[Figure]:
    ratios = [theirs / ours for ours, theirs in zip(our_s, their_s, strict=True)]
    for turn, pick in {"median": median, "lowest": min, "highest": max}.items():
        yield Figure(f"{measure}, {turn} turn", f"{subject} over {peer}", pick(ratios), "times")


def from_batches(batches: tuple[Rows, ...]) -> Table:
    header = np.concatenate([rows.header for rows in batches])
    symbols = np.array([symbol for symbol, _ in batches[0].instruments.names])[header["instrument"]]
    return Table(symbols, header["ts"] // 10**6, np.concatenate([rows.values for rows in batches]))


def from_tuples(rows: list[tuple[Any, ...]]) -> Table:
    symbols, times_ms, *columns = zip(*rows, strict=True)
    return Table(np.array(symbols), np.array(times_ms), np.array(columns, float).T)


def from_parquet(path: Path) -> Table:
    table = pq.read_table(path)
    values = np.column_stack([column.to_numpy() for column in table.columns[6:]])  # those after `flags`
    return Table(table["symbol"].to_numpy().astype(str), table["ts"].to_numpy() // 10**6, values)


def from_polars(frame: Any) -> Table:
    symbols = frame["symbol"].to_numpy().astype(str)
    return Table(symbols, frame["ts"].to_numpy(), frame.drop("symbol", "ts").to_numpy())


def check_equal(
    ours: list[Table], theirs: list[Table], from_trade: int, columns: slice = slice(None)
) -> None:
    """Compare each symbol's rows in order, trades from that number on, and two-sided quotes."""
    for our, their, first in zip(ours, theirs, (from_trade, 1), strict=True):
        our, their = (
            Table(*(part[np.argsort(table.symbols, kind="stable")] for part in table))
            for table in (our, their)
        )
        assert np.array_equal(our.symbols, their.symbols) and np.array_equal(our.times_ms, their.times_ms)
        numbers = np.arange(len(our.symbols)) - np.searchsorted(our.symbols, our.symbols) + 1
        compared = (numbers >= first) & ~(np.isnan(our.values[:, 0]) & np.isnan(their.values[:, 0]))
        assert compared.any(), "too few events to compare"
        # The peers' running sums leave a trace of deviation in a flat window.
        np.testing.assert_allclose(
            our.values[compared, columns], their.values[compared, columns], rtol=1e-6, atol=1e-6
        )


def decoding_seconds(path: Path) -> float:
    decoder, events, seconds = PolygonDecoder(Instruments(), Rejects()), np.empty(16_384, EVENT), 0.0
    with path.open("rb") as file:
        while block := b"".join(file.readlines(1 << 20)):
            start = time.process_time()
            decoder.feed_lines(block)
            while decoder.read_into(events):
                pass
            seconds += time.process_time() - start
    return seconds


def write_parquet(frames: Path, folder: Path) -> list[Path]:
    trades, quotes = [], []
    with frames.open("rb") as file:
        for event in (event for frame in file for event in loop.decode(frame)):
            if isinstance(event, loop.Trade):
                trades.append((event.sym, event.t, event.p, float(event.ds or event.s)))
            else:
                quotes.append((event.sym, event.t, event.bp, event.bs, event.ap, event.ask_size))
    paths = [folder / "trades.parquet", folder / "quotes.parquet"]
    names = [("price", "size"), ("bid", "bid_size", "ask", "ask_size")]
    for path, rows, values in zip(paths, (trades, quotes), names, strict=True):
        pq.write_table(pa.table(list(map(list, zip(*rows, strict=True))), ["symbol", "ts", *values]), path)
    return paths


def against_loop(name: str, frames: Path) -> Iterator[Figure]:
    our_s, loop_s, ours, theirs = race([frames], loop.run)
    check_equal(ours, list(map(from_tuples, theirs)), READY_TRADES)
    events, measure = sum(map(len, theirs)), f"frames to rows, {name}"
    yield Figure(measure, "warptape", events / median(our_s), "events/CPU s")
    yield Figure(measure, "hand-written msgspec loop", events / median(loop_s), "events/CPU s")
    yield from lead(measure, "the loop", our_s, loop_s)
    decoder_s = median(decoding_seconds(frames) for _ in range(ROUNDS))
    yield Figure(f"frames to records, {name}", "warptape's decoder alone", events / decoder_s, "events/CPU s")


def write_settings(path: Path) -> Path:
    trades, quotes = (
        [f'{name} = "{text}"' for name, text in features.items()]
        for features in (TRADE_FEATURES, QUOTE_FEATURES)
    )
    lines = ['on = "trade"', "[features]", *trades, "[outputs.quotes]", 'on = "quote"']
    path.write_text("\n".join([*lines, "[outputs.quotes.features]", *quotes]))
    return path


def command_against_loop(name: str, frames: Path, folder: Path) -> Iterator[Figure]:
    """All its threads count. Its start is what it takes on the file's first frame alone."""
    first, rows = folder / "first.jsonl", folder / "rows.parquet"
    with frames.open("rb") as file:
        first.write_bytes(file.readline())
    options = ["-c", write_settings(folder / "job.toml"), "--device", "cpu", "--threads", 1, "--http", "off"]

    def cpu_s(path: Path, out: object) -> float:
        return run_measured("replay", path, *options, "--log-level", "error", "--out", out).cpu_s

    outs = {"warptape replay --out none": "none", "warptape replay to Parquet": rows}
    our_s, start_s, loop_s = defaultdict(list), [], []
    cpu_s(first, rows)  # compiles
    for _ in range(COMMAND_ROUNDS):
        for subject, out in outs.items():
            start_s.append(cpu_s(first, out))
            our_s[subject].append(cpu_s(frames, out) - start_s[-1])
        theirs = None  # free the last round's rows off the clock
        seconds, theirs = timed(loop.run, frames)
        loop_s.append(seconds)
    ours = [from_parquet(rows), from_parquet(folder / "rows.quotes.parquet")]
    check_equal(ours, list(map(from_tuples, theirs)), READY_TRADES)

    events, measure = sum(map(len, theirs)), f"whole command, {name}"
    for subject, seconds in (our_s | {"hand-written msgspec loop": loop_s}).items():
        yield Figure(measure, subject, events / median(seconds), "events/CPU s")
    for subject, seconds in our_s.items():
        yield from lead(measure, "the loop", seconds, loop_s, subject)
    yield Figure(f"start of the command, {name}", "warptape replay", median(start_s), "CPU s")


def against_slow_peers(name: str, frames: Path, folder: Path) -> Iterator[Figure]:
    start, result = folder / "start.jsonl", folder / "csp.pickle"
    with frames.open("rb") as file:
        first = file.readline()
        start.write_bytes(b"".join([first, *islice(file, SLOW_PEER_EVENTS // len(loop.decode(first)))]))
    _, official_s, ours, theirs = race([start], official.run)
    # The client drops fractional sizes, so its VWAP, the last column, differs.
    check_equal(ours, list(map(from_tuples, theirs)), SETTLED_TRADES, slice(8))
    events, measure = sum(map(len, theirs)), f"frames to rows, {name}"
    yield Figure(measure, "official client and talipp", events / median(official_s), "events/CPU s")

    subprocess.run(["uv", "run", "-q", Path(loop.__file__).with_name("graph.py"), start, result], check=True)
    csp_s, theirs = pickle.loads(result.read_bytes())
    check_equal(ours, list(map(from_tuples, theirs)), READY_TRADES)
    yield Figure(measure, "csp with msgspec", events / csp_s, "events/CPU s")


def against_polars(name: str, frames: Path, folder: Path) -> Iterator[Figure]:
    our_s, polars_s, ours, theirs = race(write_parquet(frames, folder), batch.run)
    check_equal(ours, list(map(from_polars, theirs)), 1)
    events, measure = sum(map(len, theirs)), f"Parquet to rows, {name}"
    yield Figure(measure, "warptape", events / median(our_s), "events/CPU s")
    yield Figure(measure, "Polars and TA-Lib", events / median(polars_s), "events/CPU s")
    yield from lead(measure, "Polars", our_s, polars_s)


def write_simulated(path: Path, events: int) -> Path:
    market = SimulatedMarket(500, busiest_share=0.15, schedule=Schedule(50_000, events_per_frame=50))
    path.write_bytes(b"\n".join([*market.frames(events // 50), b""]))
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--events", type=int, default=2_000_000, help="of the simulated market")
    parser.add_argument(
        "--real-day", type=Path, help="one session of stock trade and quote frames, one a line"
    )
    options = parser.parse_args()
    pa.set_cpu_count(1)
    gc.disable()  # a favour to the peers, whose rows are objects
    figures: list[Figure] = []
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        inputs = {"500 simulated symbols": write_simulated(folder / "simulated.jsonl", options.events)}
        for name, frames in (inputs | ({"real day": options.real_day} if options.real_day else {})).items():
            figures += against_loop(name, frames)
            figures += command_against_loop(name, frames, folder)
            figures += against_slow_peers(name, frames, folder)
            figures += against_polars(name, frames, folder)
    publish("job_f", figures)


if __name__ == "__main__":
    main()

"""One subject's figures, and the checks that they are for the right rows."""

import math
import time
from collections.abc import Iterator
from functools import partial

import numpy as np
import orjson

from benchmarks.peers.wire_loop import FEATURES, QUOTE_COLUMNS, TRADE_COLUMNS
from benchmarks.wire import Failure
from benchmarks.wire.readers import Readings, reading
from benchmarks.wire.subjects import Subject
from benchmarks.wire.tape import Tape

_SETTLE_S = 0.1
Fact = tuple[str, float, str]
"""What was measured, its value and its unit."""


def measure(subject: Subject, tape: Tape, rows: np.ndarray, is_paced: bool) -> tuple[list[Fact], Readings]:
    """`rows` has each frame's number of them. Timing begins once those of the warm-up have been read."""
    if not subject.wait_until_started():
        raise Failure("it did not start")
    first, counts, feed = tape.warm_up_frames, rows.cumsum(), subject.feed
    send, total = feed.pace if is_paced else feed.blast, int(counts[-1])
    with reading(partial(subject.open_rows, total), int(counts[first - 1]), total) as hear:
        feed.greet()
        time.sleep(_SETTLE_S)
        send(tape, 0, first)
        hear()
        sent = send(tape, first, len(rows))
        readings = hear()
    facts = [("rows lost by the reader", readings.lost, "rows")] if readings.lost else []
    if not is_paced:
        rate = tape.events[first:].sum() * 1e9 / (readings.times_ns[-1] - sent)
        return [("taken in", rate, "events/s"), *facts], readings
    due_ns, sent_ns = sent
    late_us = (readings.time_of(counts[first:]) - due_ns)[rows[first:] > 0] / 1000
    return [
        *(
            (name, np.percentile(late_us, rank), "µs")
            for name, rank in (("p50", 50), ("p99", 99), ("max", 100))
        ),
        ("sender's lateness p99", np.percentile(sent_ns - due_ns, 99) / 1000, "µs"),
        *facts,
    ], readings


def own_account(report: dict, row_count: int) -> Iterator[Fact]:
    """The service's histogram, which unlike ours includes the warm-up."""
    if report["rejected"] or report["rows"] != row_count:
        raise Failure(f"it made {report['rows']:,} rows of {row_count:,}, and rejected {report['rejected']}")
    for name in ("p50", "p99"):
        yield f"own total with warm-up {name}", report["latency_us"]["total"][name], "µs"
    for stage in ("decode", "queue", "compute", "publish"):
        yield f"own {stage} p50", report["latency_us"][stage]["p50"], "µs"


def check_values(last_row: dict[str, float]) -> None:
    if math.isnan(last_row.get("score", 0)) or all(map(math.isnan, last_row.values())):
        raise Failure("its last row is null")


def check_equal(our_lines: list[bytes], loop_lines: list[bytes]) -> None:
    """The loop gives only the columns that an event moved, and leaves some null for longer."""
    ours, theirs = [], []
    for our_line, loop_line in zip(our_lines, loop_lines, strict=True):
        row, (symbol, time_ms, *values) = orjson.loads(our_line), orjson.loads(loop_line)
        if (row["symbol"], row["ts"]) != (symbol, time_ms * 10**6):
            raise Failure(f"its row {our_line!r} stands where the loop has {loop_line!r}")
        columns = TRADE_COLUMNS if len(values) == len(TRADE_COLUMNS) else QUOTE_COLUMNS
        ours += (row[column] for column, value in zip(columns, values, strict=True) if value is not None)
        theirs += (value for value in values if value is not None)
    # The loop's running sums leave a trace of deviation in a flat window.
    differences = ~np.isclose(np.array(ours, float), theirs, rtol=1e-6, atol=1e-6)
    if differences.any() or len(ours) < len(FEATURES):
        raise Failure(f"{differences.sum():,} of {len(ours):,} values differ from the loop's")

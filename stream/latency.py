"""How long events take, by stage, in histograms that count every one of them.

The buckets are HdrHistogram's, in nanoseconds at three significant digits.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warptape.kernels.native.addresses import Fields, address_of, integers, longs_at, record_of
from warptape.kernels.native.jit import brief_kernel, kernel, subroutine
from warptape.kernels.records import EVENT, NO_TIME, Records
from warptape.stream.whole_events import is_whole_event

Times = NDArray[np.int64]

STAGES = ("decode", "queue", "compute", "publish", "total")
_DECODE, _QUEUE, _COMPUTE, _PUBLISH, _TOTAL = range(len(STAGES))

TIMING = integers("earlier_ns", "arrived_ns", "parts", "decoded_ns", "ready_ns")
"""Of one read. The kernel dates only its last bytes, so its frames are spread evenly since `earlier_ns`."""
timing_at = record_of(TIMING)

LATENCY_MAX_NS = (1 << 46) - 1
"""About 19 hours. Anything longer is counted as this."""
SIGNIFICANT_DIGITS = 3
_HALF_BITS = 10  # each doubling of the value has 1,024 buckets
_BUCKETS = (LATENCY_MAX_NS.bit_length() - _HALF_BITS + 1) << _HALF_BITS
_SHIFTS = np.maximum((np.arange(_BUCKETS) >> _HALF_BITS) - 1, 0)
_LOWEST_NS = (np.arange(_BUCKETS) - (_SHIFTS << _HALF_BITS)) << _SHIFTS
_HIGHEST_NS = _LOWEST_NS + (1 << _SHIFTS) - 1


@dataclass(frozen=True, eq=False)
class Histogram:
    """Counts of latencies. Each figure is the top of its bucket, so at most 0.1 % too high."""

    counts: NDArray[np.int64] = field(default_factory=lambda: np.zeros(_BUCKETS, np.int64))

    def record(self, latencies_ns: Times) -> None:
        _record_each(self.counts, latencies_ns)

    def __add__(self, other: "Histogram") -> "Histogram":
        return Histogram(self.counts + other.counts)

    def __sub__(self, earlier: "Histogram") -> "Histogram":
        return Histogram(self.counts - earlier.counts)

    @property
    def count(self) -> int:
        return int(self.counts.sum())

    @property
    def sum_ns(self) -> float:
        return float((self.counts * ((_LOWEST_NS + _HIGHEST_NS) / 2)).sum())

    def percentiles_ns(self, percents: Sequence[float]) -> list[int]:
        """100 gives the maximum. An empty histogram gives zeros."""
        running = self.counts.cumsum()
        if not running[-1]:
            return [0] * len(percents)
        ranks = [max(int(percent * running[-1] / 100 + 0.5), 1) for percent in percents]
        return _HIGHEST_NS[running.searchsorted(ranks)].tolist()

    def counts_up_to(self, bounds_ns: Sequence[float]) -> list[int]:
        """Cumulative counts, as Prometheus wants its buckets. Bounds are not negative."""
        return self.counts.cumsum()[_LOWEST_NS.searchsorted(bounds_ns, "right") - 1].tolist()

    def summary_us(self) -> dict[str, float]:
        """`count`, `p50`, `p99`, `p999` and `max`, as in a report."""
        figures = zip(("p50", "p99", "p999", "max"), self.percentiles_ns((50, 99, 99.9, 100)), strict=True)
        return {"count": self.count} | {name: value_ns / 1000 for name, value_ns in figures}


class Latency:
    """The histograms of one pipeline.

    decode: from arrival until the event is in the ring. queue: until its batch starts. compute: until
    the batch's rows are ready. publish: until the sinks acknowledge them. total: all four.
    Each stage counts every event, except publish, which counts every row.
    """

    def __init__(self) -> None:
        # One set for each thread that records, so that neither takes a lock.
        self._of_compute = np.zeros((len(STAGES), _BUCKETS), np.int64)
        self._of_loop = np.zeros((len(STAGES), _BUCKETS), np.int64)
        self.loop_address = address_of(self._of_loop)
        no_times = np.zeros(0, np.int64)
        self.acknowledged(self.computed(np.zeros(0, EVENT), no_times, no_times, 0, 0, False, 0), 0, 0, 0)
        self.computed_at_once(Fields(TIMING), 0, 0, 0)

    def computed(
        self,
        events: Records,
        read_ns: Times,
        decoded_ns: Times,
        start_ns: int,
        ready_ns: int,
        is_done: bool,
        event_count: int,
    ) -> Times:
        """Compute thread: count a batch, and return what `acknowledged` needs, unless it `is_done`.

        An event arrived at its `read_ns`, or at its own `received_ts` where that is NO_TIME. A file's
        records are not read again: its reads share out the `event_count` by their lengths.
        """
        arrivals = np.empty((len(events), 2), np.int64)
        count = _record_computed(
            self._of_compute, events, read_ns, decoded_ns, start_ns, ready_ns, is_done, event_count, arrivals
        )
        return arrivals[:count].copy()

    def computed_at_once(self, timing: Fields, events: int, rows: int, now_ns: int) -> None:
        """Event loop: count the events of one read. `now_ns` is when their rows were acknowledged, or 0."""
        count_at_once(self.loop_address, timing.address, events, rows, now_ns)

    def acknowledged(self, arrivals: Times, rows: int, ready_ns: int, now_ns: int) -> None:
        """Event loop: count a batch whose rows the sinks have acknowledged."""
        _record_acknowledged(self._of_loop, arrivals, rows, ready_ns, now_ns)

    def add(self, other: "Latency") -> None:
        """Event loop: count another pipeline's events too."""
        self._of_loop += other._of_compute + other._of_loop

    def histograms(self) -> dict[str, Histogram]:
        """A copy of each stage's counts so far. Any thread may ask."""
        return dict(zip(STAGES, map(Histogram, self._of_compute + self._of_loop), strict=True))


@subroutine
def _bucket(latency_ns: int) -> int:
    value = min(max(latency_ns, 0), LATENCY_MAX_NS)  # the wall clock can be set back
    shift = 0
    while value >> shift >= 2 << _HALF_BITS:
        shift += 1
    return (shift << _HALF_BITS) + (value >> shift)


@kernel
def _record_each(counts: Times, latencies_ns: Times) -> None:
    for latency_ns in latencies_ns:
        counts[_bucket(latency_ns)] += 1


@kernel
def _record_computed(
    counts: Times,
    events: Records,
    read_ns: Times,
    decoded_ns: Times,
    start_ns: int,
    ready_ns: int,
    is_done: bool,
    event_count: int,
    arrivals: Times,
) -> int:
    """Fill `arrivals` with (time, events that arrived then), and return how many there are."""
    runs = stop = 0
    is_of_files = len(events) > 0 and read_ns[0] != NO_TIME and read_ns[-1] != NO_TIME
    while stop < len(events):
        first, count = stop, 0
        arrived_ns, queued_ns = (
            _arrival_ns(events[first], read_ns[first], decoded_ns[first]),
            decoded_ns[first],
        )
        if is_of_files:
            stop = _end_of_read(read_ns, decoded_ns, first)
            count = event_count * stop // len(events) - event_count * first // len(events)
        else:
            while stop < len(events) and decoded_ns[stop] == queued_ns:
                if _arrival_ns(events[stop], read_ns[stop], queued_ns) != arrived_ns:
                    break
                count += is_whole_event(events[stop])
                stop += 1
        counts[_DECODE, _bucket(queued_ns - arrived_ns)] += count
        counts[_QUEUE, _bucket(start_ns - queued_ns)] += count
        counts[_COMPUTE, _bucket(ready_ns - start_ns)] += count
        counts[_TOTAL, _bucket(ready_ns - arrived_ns)] += count * is_done
        arrivals[runs, 0], arrivals[runs, 1] = arrived_ns, count
        runs += count > 0
    return runs


@subroutine
def _end_of_read(read_ns: Times, decoded_ns: Times, first: int) -> int:
    """By bisection, as a file's events are read by the ten thousand."""
    last, stop = first, len(read_ns)
    while stop - last > 1:
        middle = (last + stop) // 2
        if read_ns[middle] == read_ns[first] and decoded_ns[middle] == decoded_ns[first]:
            last = middle
        else:
            stop = middle
    return stop


@subroutine
def _arrival_ns(event: Any, read_ns: int, decoded_ns: int) -> int:
    if read_ns != NO_TIME:
        return read_ns
    return int(event.received_ts) if event.received_ts != NO_TIME else decoded_ns


@brief_kernel
def count_at_once(counts_address: int, timing_address: int, events: int, rows: int, now_ns: int) -> None:
    counts = longs_at(counts_address)
    timing = timing_at(timing_address, 0)
    counts[_QUEUE * _BUCKETS] += events
    counts[_COMPUTE * _BUCKETS + _bucket(timing.ready_ns - timing.decoded_ns)] += events
    counts[_PUBLISH * _BUCKETS + _bucket(now_ns - timing.ready_ns)] += rows if now_ns else 0
    for part in range(timing.parts):
        share = events * (part + 1) // timing.parts - events * part // timing.parts
        arrived_ns = timing.earlier_ns + (timing.arrived_ns - timing.earlier_ns) * (part + 1) // timing.parts
        counts[_DECODE * _BUCKETS + _bucket(timing.decoded_ns - arrived_ns)] += share
        counts[_TOTAL * _BUCKETS + _bucket(now_ns - arrived_ns)] += share if now_ns else 0


@kernel
def _record_acknowledged(counts: Times, arrivals: Times, rows: int, ready_ns: int, now_ns: int) -> None:
    counts[_PUBLISH, _bucket(now_ns - ready_ns)] += rows
    for run in range(len(arrivals)):
        counts[_TOTAL, _bucket(now_ns - arrivals[run, 0])] += arrivals[run, 1]

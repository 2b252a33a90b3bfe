"""The compute thread: it takes whatever events have arrived, and runs the engine on them."""

import threading
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warptape.kernels.native.addresses import Fields
from warptape.kernels.records import EVENT
from warptape.stream.device import explained
from warptape.stream.engine import Batch, Engine
from warptape.stream.latency import Latency
from warptape.stream.protocols import Sink
from warptape.stream.publisher import Delivery, Publisher
from warptape.stream.ring import Ring

_UNSENT_BATCHES_MAX = 1024


class Span(NamedTuple):
    """Records in the event ring, and the position that releases them."""

    start: int
    stop: int
    position: int


Work = Span | Callable[[], None]


class EventRing(Ring):
    """A ring of EVENT records, with the times at which each was read and decoded."""

    def __init__(self, memory: NDArray[np.uint8], on_room: Callable[[], object]) -> None:
        super().__init__(memory, on_room)
        self.records = memory.view(EVENT)
        self.read_ns = np.full(len(self.records), 0, np.int64)
        self.decoded_ns = np.full(len(self.records), 0, np.int64)


class _Stopped(Exception):
    pass


class Compute(threading.Thread):
    """Does what it is given in order: spans of events, and functions to call between them."""

    def __init__(
        self,
        engine: Engine,
        events: EventRing,
        sinks: Sequence[Sequence[Sink]],
        result_ring_bytes: int,
        latency: Latency,
        clock: Callable[[], int],
        on_error: Callable[[BaseException], object],
    ) -> None:
        super().__init__(name="compute", daemon=True)
        self._inbox: SimpleQueue[Work] = SimpleQueue()
        self._given = self._finished = 0  # each has one writer; they are equal while the thread is idle
        self._room: SimpleQueue[None] = SimpleQueue()
        self.results = Ring(engine.allocate(result_ring_bytes), lambda: self._room.put(None))
        self.publisher = Publisher(sinks, self.results, latency, clock)
        self.event_count = self.direct_event_count = 0
        self.batch_count = 0
        self.row_counts = [0] * len(sinks)
        self.rows_handed_over = 0
        self.is_muted = False
        self._engine, self._events, self._latency, self._clock = engine, events, latency, clock
        self._on_error = on_error
        # Given several batches at once, a GPU runs one while the next is planned.
        self._records_at_once = max(engine.batch_max, len(events.records) // 4)
        self._is_stopping = False
        self._batch_start_ns = 0
        self._claimed_bytes = 0

    @property
    def is_idle(self) -> bool:
        return self._given == self._finished and not self._is_stopping

    def publish_now(self, batch: Batch, timing: Fields) -> bool:
        """Event loop, while this thread is idle. Returns whether the rows are acknowledged already."""
        row_count, acknowledgements = self.publisher.send_now(batch.rows)
        events = batch.events
        self._latency.computed_at_once(timing, events, row_count, 0 if acknowledgements else self._clock())
        self.count(events, 1, [len(rows.header) for rows in batch.rows])
        if acknowledgements:
            self.rows_handed_over += row_count
            arrivals = np.array([[timing["arrived_ns"], events]])
            self.publisher.expect(acknowledgements, arrivals, row_count, timing["ready_ns"])
        return not acknowledgements

    def count(self, events: int, batches: int, row_counts: Sequence[int]) -> None:
        """Event loop, while this thread is idle: add work that was done there to the totals."""
        for output, row_count in enumerate(row_counts):
            self.row_counts[output] += row_count
        self.event_count += events
        self.direct_event_count += events
        self.batch_count += batches

    def give(self, work: Work) -> None:
        """Event loop: queue the work."""
        self._given += 1
        self._inbox.put(work)

    def stop(self) -> None:
        """End after the current batch, whatever is still queued. Any thread may call."""
        self._is_stopping = True
        self._room.put(None)
        self._inbox.put(lambda: None)

    def run(self) -> None:
        try:
            work = self._inbox.get()
            while not self._is_stopping:
                following = self._process(work) if isinstance(work, Span) else work()
                self._finished += 1
                work = following or self._inbox.get()
        except _Stopped:
            pass
        except BaseException as error:
            if not self._is_stopping:
                self._on_error(explained(error))

    def _process(self, span: Span) -> Work | None:
        """Run the span with all that adjoin it, and return any other work that was taken to find them."""
        start, stop, position = span
        following = None
        while following is None and stop - start < self._records_at_once and not self._inbox.empty():
            following = self._inbox.get()
            if isinstance(following, Span) and following.start == stop:
                _, stop, position = following
                following = None
                self._finished += 1
        self._run_batches(start, stop)
        self._events.release(position)
        return following

    def _run_batches(self, start: int, stop: int) -> None:
        self._batch_start_ns = self._clock()
        for batch in self._engine.process(self._events.records[start:stop], self._claim):
            ready_ns = self._clock()
            if self._is_stopping:
                raise _Stopped
            if not self.is_muted:
                self._publish(batch, slice(start, start + batch.records), ready_ns)
            self.batch_count += 1
            start += batch.records
            self._batch_start_ns = ready_ns

    def _publish(self, batch: Batch, done: slice, ready_ns: int) -> None:
        ring = self._events
        to_send = 0
        for output, rows in enumerate(batch.rows):
            self.row_counts[output] += len(rows)
            to_send += len(rows) if self.publisher.sinks[output] else 0
        times = ring.read_ns[done], ring.decoded_ns[done], self._batch_start_ns, ready_ns
        arrivals = self._latency.computed(ring.records[done], *times, not to_send, batch.events)
        self.event_count += batch.events
        if to_send:
            position = self.results.commit(self._claimed_bytes)
            self.rows_handed_over += to_send
            delivery = Delivery(tuple(batch.rows), to_send, self._claimed_bytes, position, ready_ns, arrivals)
            self.publisher.hand_over(delivery)

    def _claim(self, size_bytes: int) -> NDArray[np.uint8]:
        """Wait for room in the result ring. The wait counts as queueing, not as compute."""
        # Asking for the whole ring waits until it is empty, which bounds the count of tiny batches too.
        is_crowded = len(self.publisher.waiting) >= _UNSENT_BATCHES_MAX
        size_min = self.results.size_bytes if is_crowded else size_bytes
        while (span := self.results.claim(size_min, size_bytes)) is None:
            wait_start_ns = self._clock()
            self._room.get()
            if self._is_stopping:
                raise _Stopped
            self._batch_start_ns += self._clock() - wait_start_ns
        self._claimed_bytes = size_bytes
        return self.results.memory[span[0] : span[0] + size_bytes]

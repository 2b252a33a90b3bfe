"""Source -> event ring -> engine, on its own thread -> result ring -> sinks.

Every queue on the way is bounded, and a full one makes its producer wait: nothing is dropped.

    async with running(Pipeline(engine, {"features": [sink]}), close_timeout_s=10) as pipeline:
        await pipeline.consume(source)
        await pipeline.acknowledged()
"""

import asyncio
import gc
import sys
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, cast

from warptape.kernels.records import EVENT, NO_TIME, SECOND_NS, Records
from warptape.stream.compute import Compute, EventRing, Span
from warptape.stream.latency import Latency
from warptape.stream.outlets import Outlets
from warptape.stream.pace import Pace
from warptape.stream.protocols import CompiledSink, Dataflow, EpochSink, RemoteSink, Sink, Source, Status
from warptape.stream.publisher import Barrier
from warptape.stream.rows import Rows

if TYPE_CHECKING:
    from warptape.stream.engine import Engine
    from warptape.stream.feeds.engines import MultiFeedEngine

T = TypeVar("T")
D = TypeVar("D", bound=Dataflow)

EVENT_RING_BYTES = 8 << 20
RESULT_RING_BYTES = 32 << 20
_EVENT_RING_BATCHES_MIN = 4  # with fewer, the source and the engine would take turns
_READ_RECORDS_MIN = 4096
_LIVE_RECORDS_MAX = 16_384
_JOIN_TIMEOUT_S = 2
_FLUSH_SHARE = 0.75  # of the time to close: one stalled sink must leave the others time to finish their files


def tune_interpreter() -> None:
    """Call once a service has started. This affects the whole process, so a library call must not."""
    gc.freeze()  # a full collection of the imported modules would pause both threads for 100 ms
    sys.setswitchinterval(100e-6)  # by default, a thread waits up to 5 ms for the GIL


def ring_bytes_for(records_at_once: int) -> int:
    return max(EVENT_RING_BYTES, _EVENT_RING_BATCHES_MIN * records_at_once * EVENT.itemsize)


@asynccontextmanager
async def running(dataflow: D, close_timeout_s: float) -> AsyncIterator[D]:
    """Start it, and close it however the block ends, unless the block has closed it already."""
    await dataflow.start()
    try:
        yield dataflow
    finally:
        await dataflow.close(close_timeout_s)


class Pipeline:
    """Make it and call it on one event loop. The first error in the engine or a sink stops it.

    That error is then raised by `consume`, `failure`, `close` and every future that was handed out.
    The caller closes the engine, after the pipeline.
    """

    def __init__(
        self,
        engine: "Engine",
        sinks: Mapping[str, Sequence[Sink]],
        *,
        event_ring_bytes: int | None = None,
        result_ring_bytes: int = RESULT_RING_BYTES,
        clock: Callable[[], int] = time.time_ns,
    ) -> None:
        """`sinks` are by output name. The result ring is enlarged to hold the largest batch."""
        self.engine = engine
        self.latency = Latency()
        self._clock = clock
        self._loop = asyncio.get_running_loop()
        self._has_room = asyncio.Event()
        self._peeking = asyncio.Lock()
        if event_ring_bytes is None:
            event_ring_bytes = ring_bytes_for(engine.batch_max)
        self._events = EventRing(
            engine.allocate(max(event_ring_bytes // EVENT.itemsize, 1) * EVENT.itemsize),
            partial(self._loop.call_soon_threadsafe, self._has_room.set),
        )
        self._compute = Compute(
            engine,
            self._events,
            [sinks.get(schema.name, ()) for schema in engine.schemas],
            max(result_ring_bytes // 64 * 64, engine.result_bytes_max),
            self.latency,
            clock,
            lambda error: self._loop.call_soon_threadsafe(self.fail, error),
        )
        self._publisher = self._compute.publisher
        self.can_publish_now, self.publish_now = self._publisher.can_send_now, self._compute.publish_now
        self.count = self._compute.count
        self._unmapped = [self._events, self._compute.results]
        self._room_start = 0
        self._open_sinks: list[Sink] = []
        self._remote_sinks = [sink for own in sinks.values() for sink in own if isinstance(sink, RemoteSink)]
        self._tasks: list[asyncio.Task[None]] = []
        self._promises: set[asyncio.Future[Any]] = set()
        self._error: BaseException | None = None
        self._is_closing = False
        self._earlier = Status(0, 0, {}, 0, 0, 0, 0)

    async def open_sinks(self, waits: Callable[[str, Sink], bool] = lambda *_: False) -> None:
        """But for any that `waits`, given its output's name. If one will not open, all are closed again."""
        while self._unmapped:  # on another thread, as this loop may be serving an earlier pipeline
            await asyncio.to_thread(self._unmapped.pop().map_pages)
        try:
            for schema, sinks in zip(self.engine.schemas, self._publisher.sinks, strict=True):
                for sink in sinks:
                    if sink not in self._open_sinks and not waits(schema.name, sink):
                        await sink.start()
                        self._open_sinks.append(sink)
        except BaseException:
            await self._close_sinks(0)
            raise

    async def start(self) -> None:
        """Open the sinks that are not open yet, and start the thread."""
        await self.open_sinks()
        for work in (self._publisher.send_for_ever, self._publisher.acknowledge_for_ever):
            self._tasks.append(asyncio.create_task(work()))
            self._tasks[-1].add_done_callback(self._fail_with_task)
        self._compute.start()

    async def consume(
        self, source: Source, *, live: bool = False, pace: Pace | None = None, in_thread: bool = False
    ) -> None:
        """Let the source write into the event ring until it is spent. Only one may be consumed at a time.

        Latency runs from each event's `received_ts` if it is `live`, and otherwise from when it is read.
        A source that blocks, as a file does, is best read `in_thread`.
        """
        ring, record_bytes = self._events, EVENT.itemsize
        read_bytes_max = max(self.engine.batch_max, _READ_RECORDS_MIN) * record_bytes
        is_first_read = True
        while True:
            if self._error:
                raise self._error
            if (span := ring.claim(record_bytes, read_bytes_max)) is None:
                self._has_room.clear()
                await self._has_room.wait()
                continue
            start = span[0] // record_bytes
            space = ring.records[start : start + span[1] // record_bytes]
            read_ns = NO_TIME if live else self._clock()
            count = await asyncio.to_thread(source.read_into, space) if in_thread else source.read_into(space)
            if not count:
                return
            if pace is None:
                self._commit(start, count, read_ns)
            else:
                async for due in pace.due(space[:count]):
                    if self._error:
                        raise self._error
                    self._commit(start, due, self._clock())
                    start += due
            if count == len(space) or not is_first_read:
                await asyncio.sleep(0)  # a long source must not keep the loop from the socket and the sinks
            is_first_read = False

    @property
    def is_idle(self) -> bool:
        """Whether the caller may use the engine itself, and give the rows to `publish_now`."""
        return self._compute.is_idle and self._publisher.is_ready

    @property
    def is_acknowledged(self) -> bool:
        return self._publisher.oldest_ready_ns is None

    def open_outlets(self, room: Sequence[Rows]) -> Outlets | None:
        """For rows that will be in that room. None unless every sink is compiled."""
        sinks = self._publisher.sinks
        compiled = [[sink for sink in own if isinstance(sink, CompiledSink)] for own in sinks]
        return Outlets(compiled, room, self.latency) if compiled == list(map(list, sinks)) else None

    def room_for_events(self) -> Records | None:
        """Where live events may be written for `take_events`, while nothing is being consumed."""
        span = self._events.claim(_READ_RECORDS_MIN * EVENT.itemsize, _LIVE_RECORDS_MAX * EVENT.itemsize)
        if span is None or self._error:
            return None
        self._room_start = span[0] // EVENT.itemsize
        return self._events.records[self._room_start : self._room_start + span[1] // EVENT.itemsize]

    def take_events(self, count: int) -> None:
        self._commit(self._room_start, count, NO_TIME)

    def call(self, function: Callable[[], T]) -> asyncio.Future[T]:
        """Run the function on the compute thread, after all events consumed so far and before any others.

        Its error goes to the future, and does not stop the pipeline.
        """
        promise = self._promise()

        def run() -> None:
            try:
                outcome = partial(promise.set_result, function())
            except Exception as error:
                outcome = partial(promise.set_exception, error)
            self._loop.call_soon_threadsafe(lambda: promise.done() or outcome())

        self._compute.give(run)
        return promise

    def swap_model(self, name: str, onnx: bytes) -> asyncio.Future[None]:
        return self.call(partial(self.engine.swap_model, name, onnx))

    async def begin_epoch(self, name: str) -> None:
        """For the rows of events consumed from now on. Consume none until it returns."""
        await self.acknowledged()
        for sink in self._open_sinks:
            if isinstance(sink, EpochSink):
                await sink.begin_epoch(name)

    async def peek(self, function: Callable[[], T]) -> T:
        """Like `call`, for readers such as the page: those that give up leave no queue behind them."""
        await self._peeking.acquire()
        promise = self.call(function)
        promise.add_done_callback(lambda _: self._peeking.release())
        return await asyncio.shield(promise)

    def mute(self, is_muted: bool) -> None:
        """Events consumed while muted move the engine's state, but give no rows and are not counted."""
        self._compute.give(partial(setattr, self._compute, "is_muted", is_muted))

    def use_feed(self, feed: str) -> None:
        """For the events that are consumed from now on."""
        self._compute.give(partial(cast("MultiFeedEngine", self.engine).use_feed, feed))

    def raise_seq(self, floor: int) -> None:
        """For the events that are consumed from now on."""
        self._compute.give(partial(self.engine.raise_seq, floor))

    def flush(self) -> asyncio.Future[None]:
        """Completes when the rows of all events consumed so far have been given to the sinks."""
        return self._barrier(needs_acknowledgement=False)

    def acknowledged(self) -> asyncio.Future[None]:
        """Completes when the sinks have acknowledged the rows of all events consumed so far."""
        return self._barrier(needs_acknowledgement=True)

    def failure(self) -> asyncio.Future[None]:
        """Raises the error that stops the pipeline, when there is one."""
        return self._promise()

    def fail(self, error: BaseException) -> None:
        if self._error:
            return
        self._error = error
        self._compute.stop()
        self._has_room.set()
        for task in self._tasks:
            task.cancel()
        for promise in self._promises:
            if not promise.done():
                promise.set_exception(error)

    def count_on_from(self, earlier: Dataflow) -> None:
        """Add a closed pipeline's totals to this one's, as when a journal's features change."""
        self._earlier = earlier.status()
        self.latency.add(earlier.latency)

    def status(self) -> Status:
        compute, oldest_ns = self._compute, self._publisher.oldest_ready_ns
        rows = dict(self._earlier.rows_by_output)
        for schema, count in zip(self.engine.schemas, compute.row_counts, strict=True):
            rows[schema.name] = rows.get(schema.name, 0) + count
        return Status(
            events=self._earlier.events + compute.event_count,
            batches=self._earlier.batches + compute.batch_count,
            rows_by_output=rows,
            rows_unacknowledged=compute.rows_handed_over - self._publisher.rows_acknowledged,
            oldest_unacknowledged_s=0.0 if oldest_ns is None else (self._clock() - oldest_ns) / SECOND_NS,
            event_ring_fill=self._events.fill,
            result_ring_fill=compute.results.fill,
            direct_events=self._earlier.direct_events + compute.direct_event_count,
            start_fault=next(filter(None, (sink.start_fault for sink in self._remote_sinks)), None),
        )

    async def close(self, timeout_s: float) -> int:
        """Drain and close the sinks within the time. Return how many rows were made but not acknowledged."""
        if not self._tasks:
            await self._close_sinks(timeout_s)
            return 0
        deadline_s = self._loop.time() + timeout_s
        try:
            with suppress(Exception):  # too slow, or the error that is raised below
                await asyncio.wait_for(self.flush(), timeout_s * _FLUSH_SHARE)
        finally:
            self._compute.stop()
            self._tasks[0].cancel()
            self._is_closing = True
            await self._close_sinks(max(deadline_s - self._loop.time(), 0))
            await asyncio.to_thread(self._compute.join, _JOIN_TIMEOUT_S)
            for pending in (*self._tasks, *self._promises):
                pending.cancel()
            await asyncio.wait(self._tasks)
            self._tasks.clear()
        if self._error:
            raise self._error
        return self.status().rows_unacknowledged

    def _commit(self, start: int, count: int, read_ns: int) -> None:
        ring = self._events
        stop = start + count
        ring.read_ns[start:stop] = read_ns
        ring.decoded_ns[start:stop] = self._clock()
        self._compute.give(Span(start, stop, ring.commit(count * EVENT.itemsize)))

    def _barrier(self, needs_acknowledgement: bool) -> asyncio.Future[None]:
        promise = self._promise()
        barrier = Barrier(promise, needs_acknowledgement)
        self._compute.give(partial(self._publisher.hand_over, barrier))
        return promise

    def _promise(self) -> asyncio.Future[Any]:
        promise = self._loop.create_future()
        self._promises.add(promise)
        promise.add_done_callback(self._forget)
        if self._error:
            promise.set_exception(self._error)
        return promise

    def _forget(self, promise: asyncio.Future[Any]) -> None:
        self._promises.discard(promise)
        if self._error and not promise.cancelled():
            promise.exception()  # the error is reported once, and not again for each future left unawaited

    def _fail_with_task(self, task: asyncio.Task[None]) -> None:
        # A closing sink fails the rows that it gives up on. They are counted, and are not an error.
        if not task.cancelled() and (error := task.exception()) and not self._is_closing:
            self.fail(error)

    async def _close_sinks(self, timeout_s: float) -> None:
        closing = [sink.close(timeout_s) for sink in self._open_sinks]
        self._open_sinks.clear()
        for outcome in await asyncio.gather(*closing, return_exceptions=True):
            if isinstance(outcome, BaseException):
                self.fail(outcome)

"""The event loop's half of the pipeline: rows to sinks, and acknowledgements back, both in order."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from warptape.kernels.records import ROW
from warptape.stream.latency import Latency, Times
from warptape.stream.protocols import PromptSink, Sink
from warptape.stream.ring import Ring
from warptape.stream.rows import Rows

_MERGED_BYTES_MAX = 1 << 20
_UNACKNOWLEDGED_SENDS_MAX = 4096


class Delivery(NamedTuple):
    """One batch's rows, in the result ring."""

    rows: Sequence[Rows]
    row_count: int
    size_bytes: int
    position: int
    ready_ns: int
    arrivals: Times


class Barrier(NamedTuple):
    """Reached when all rows before it have been sent or, if it says so, acknowledged."""

    reached: asyncio.Future[None]
    needs_acknowledgement: bool

    def reach(self) -> None:
        if not self.reached.done():
            self.reached.set_result(None)


class _Receipt(NamedTuple):
    acknowledgements: list[Awaitable[None]]
    batches: list[tuple[Times, int, int]]
    """Of each: its arrivals, its number of rows, and when they were ready."""


class Publisher:
    """Sends whatever rows are ready as one batch, so a slow sink gets fewer and larger ones."""

    def __init__(
        self, sinks: Sequence[Sequence[Sink]], ring: Ring, latency: Latency, clock: Callable[[], int]
    ) -> None:
        self.sinks = sinks
        self._prompt_sinks = [[sink for sink in own if isinstance(sink, PromptSink)] for own in sinks]
        self._all_prompt_sinks = [sink for own in self._prompt_sinks for sink in own]
        self.can_send_now = len(self._all_prompt_sinks) == sum(map(len, sinks))
        self.waiting: deque[Delivery | Barrier] = deque()
        self.rows_acknowledged = 0
        self._ring, self._latency, self._clock = ring, latency, clock
        self._loop = asyncio.get_running_loop()
        self._has_work = asyncio.Event()
        self._is_idle = False
        self._receipts: asyncio.Queue[_Receipt | Barrier] = asyncio.Queue(_UNACKNOWLEDGED_SENDS_MAX)
        self._unacknowledged_ready_ns: deque[int] = deque()

    def hand_over(self, item: Delivery | Barrier) -> None:
        """Compute thread: queue the item, and wake the loop only if it has to be woken."""
        self.waiting.append(item)
        if self._is_idle:
            self._is_idle = False
            self._loop.call_soon_threadsafe(self._has_work.set)

    @property
    def oldest_ready_ns(self) -> int | None:
        """When the oldest unacknowledged row was made."""
        return self._unacknowledged_ready_ns[0] if self._unacknowledged_ready_ns else None

    @property
    def is_ready(self) -> bool:
        """Whether `send_now` would overtake nothing, and wait for nothing."""
        is_empty = self._is_idle and not self.waiting and not self._receipts.full()
        return is_empty and all(sink.is_ready for sink in self._all_prompt_sinks)

    def send_now(self, batch: Sequence[Rows]) -> tuple[int, list[Awaitable[None]]]:
        """Gives the number of rows sent, and what must be awaited for them."""
        row_count, acknowledgements = 0, []
        for rows, sinks in zip(batch, self._prompt_sinks, strict=True):
            if sinks and len(rows.header):
                row_count += len(rows.header)
                for sink in sinks:
                    if acknowledgement := sink.send_now(rows):
                        acknowledgements.append(acknowledgement)
        return row_count, acknowledgements

    def expect(
        self, acknowledgements: list[Awaitable[None]], arrivals: Times, row_count: int, ready_ns: int
    ) -> None:
        self._unacknowledged_ready_ns.append(ready_ns)
        self._receipts.put_nowait(_Receipt(acknowledgements, [(arrivals, row_count, ready_ns)]))

    async def send_for_ever(self) -> None:
        while True:
            self._has_work.clear()
            self._is_idle = True
            if not self.waiting:
                await self._has_work.wait()
                continue
            self._is_idle = False
            if not isinstance(barrier := self.waiting[0], Barrier):
                await self._send(self._take_deliveries())
                if self.waiting:
                    await asyncio.sleep(0)  # a sink need never wait, and the socket must be read
                continue
            self.waiting.popleft()
            if barrier.needs_acknowledgement:
                await self._receipts.put(barrier)
            else:
                barrier.reach()

    async def acknowledge_for_ever(self) -> None:
        while True:
            receipt = await self._receipts.get()
            if isinstance(receipt, Barrier):
                receipt.reach()
            else:
                for acknowledgement in receipt.acknowledgements:
                    await acknowledgement
                now_ns = self._clock()
                for arrivals, row_count, ready_ns in receipt.batches:
                    self._latency.acknowledged(arrivals, row_count, ready_ns, now_ns)
                    self.rows_acknowledged += row_count
                self._unacknowledged_ready_ns.popleft()

    def _take_deliveries(self) -> list[Delivery]:
        taken: list[Delivery] = []
        size_bytes = 0
        while self.waiting and isinstance(delivery := self.waiting[0], Delivery):
            size_bytes += delivery.size_bytes
            if taken and size_bytes > _MERGED_BYTES_MAX:
                break
            taken.append(delivery)
            self.waiting.popleft()
        return taken

    async def _send(self, deliveries: list[Delivery]) -> None:
        self._unacknowledged_ready_ns.append(deliveries[0].ready_ns)
        acknowledgements = []
        for output, sinks in enumerate(self.sinks):
            if sinks and (parts := [each.rows[output] for each in deliveries if len(each.rows[output])]):
                rows = _merged(parts)
                for sink in sinks:
                    acknowledgements.append(await sink.send(rows))
        self._ring.release(deliveries[-1].position)
        batches = [(delivery.arrivals, delivery.row_count, delivery.ready_ns) for delivery in deliveries]
        await self._receipts.put(_Receipt(acknowledgements, batches))


def _merged(parts: list[Rows]) -> Rows:
    if len(parts) == 1:
        return parts[0]
    header = np.concatenate([part.header for part in parts], dtype=ROW)
    return replace(parts[0], header=header, values=np.concatenate([part.values for part in parts]))

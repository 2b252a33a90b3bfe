"""A ring in shared memory, for one consumer."""

import asyncio
import logging
from collections.abc import Collection
from typing import Any

import numpy as np

from warptape.connectors.consumer.cursor import Cursor, place_at
from warptape.connectors.consumer.positions import Position
from warptape.connectors.consumer.source import Start
from warptape.connectors.heartbeats import NO_HEARTBEAT, Heartbeat
from warptape.connectors.kafka.fetching import offset_of
from warptape.connectors.parts import Part
from warptape.connectors.shared_memory.ordering import load
from warptape.connectors.shared_memory.reader import RingReader
from warptape.connectors.shared_memory.ring import MappedRing
from warptape.kernels.errors import WarptapeError
from warptape.kernels.records import FROM_EPOCH, NO_TIME, Records
from warptape.stream.encoding.description import describe, header_fields
from warptape.stream.rejects import Rejects

log = logging.getLogger(__name__)

_POLL_EVERY_S = 1e-3


class Ring:
    def __init__(
        self,
        address: str,
        start: Start,
        follow: bool,
        symbols: Collection[str],
        cursor: Cursor,
        rejects: Rejects,
    ) -> None:
        if start == "snapshot":
            raise WarptapeError("a ring has no snapshot: ask the service for GET /features, or read Kafka")
        self._address, self._symbols, self._cursor, self._rejects = address, symbols, cursor, rejects
        self._reader = RingReader(address, start="oldest", follow=follow)
        ring = self._reader.ring
        self._made_ts = ring.made_ts if ring else 0
        place = place_at(0)
        if isinstance(start, Position):
            place = start.places.get(0, place)
            if start.made_ts != self._made_ts:
                log.warning("%s is a new ring, so any rows that the last had left are not read", address)
                place = place | {"offset": 0}
        elif ring:
            oldest = max(load(ring.claimed_at) - ring.capacity, 0)
            place = place_at(offset_of(start, range(oldest, load(ring.written_at))))
        cursor.begin({0: place})
        self._reader.seek(place["offset"] or 0)

    @property
    def is_over(self) -> bool:
        return self._reader.is_over

    def attend(self) -> None:
        pass

    def fill(self, timeout_s: float) -> None:
        if (batch := self._reader.read(timeout_s)) is None:
            return
        ring = self._reader.ring
        assert ring
        if ring.made_ts != self._made_ts:
            self._made_ts, self._cursor.offsets[0] = ring.made_ts, 0
        header, values = batch.header.copy(), batch.values.copy()
        part = Part(0, ring.epoch, ring.schema.name, (), batch.position + len(batch))
        part.is_simulated = batch.is_simulated
        if is_intact := batch.is_intact():
            part.content = self._rows(ring, header, values)
        self._rejects.add("overwritten_unread", batch.lost + (0 if is_intact else len(batch)), self._address)
        self._cursor.parts.append(part)

    async def wait(self, timeout_s: float) -> None:
        await asyncio.sleep(min(timeout_s, _POLL_EVERY_S))

    def position(self) -> Position:
        return Position(self._address, self._cursor.places(), self._made_ts)

    def commit(self) -> None:
        raise WarptapeError("a ring has no groups to commit to: keep what `position()` gives")

    def heartbeat(self) -> Heartbeat:
        return ring.heartbeat if (ring := self._reader.ring) else NO_HEARTBEAT

    def schemas(self) -> dict[str, dict[str, Any]]:
        return {ring.schema.name: describe(ring.schema)} if (ring := self._reader.ring) else {}

    def close(self, *, commits: bool) -> None:
        self._reader.close()

    def _rows(self, ring: MappedRing, header: Records, values: Any) -> list[dict[str, Any]]:
        names = ring.names
        if self._symbols:
            is_wanted = [names[slot][0] in self._symbols for slot in header["instrument"].tolist()]
            header, values = header[is_wanted], values[is_wanted]
        fields = header_fields(ring.schema)
        integers = [_nullable(header[field["name"]], field["nullable"]) for field in fields[2:]]
        cells = values.astype(object)
        cells[np.isnan(values)] = None
        keys = (*(field["name"] for field in fields), *ring.columns)
        return [
            dict(zip(keys, (*names[slot], *numbers, *own), strict=True))
            for slot, own, *numbers in zip(
                header["instrument"].tolist(), cells.tolist(), *integers, strict=True
            )
        ]


def _nullable(column: Any, may_be_null: bool) -> list[int | None]:
    meanings = {NO_TIME: None, FROM_EPOCH: 0} if may_be_null else {}
    return [meanings.get(each, each) for each in column.tolist()]

"""Rows to a Kafka topic: at least once, and in order for each symbol."""

import asyncio
from collections.abc import Awaitable
from typing import get_args

from warptape.connectors.kafka.headers import SCHEMA_VERSION, Headers
from warptape.connectors.kafka.messages import ArrowMessages, Format, JsonMessages, Messages
from warptape.connectors.kafka.producer import Producer
from warptape.connectors.kafka.record_batches import BatchPacker
from warptape.connectors.kafka.settings import KafkaSettings, check_topic_name
from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.schema import RowSchema
from warptape.stream.encoding.blank import blank_rows
from warptape.stream.outbox import Outbox
from warptape.stream.rows import Rows


class KafkaSink:
    """Sends in rounds: all that waits, up to one batch a partition, then nothing until it is acknowledged.

    So a lone row leaves at once, a backlog leaves in large batches, and no retry can overtake another.
    """

    def __init__(
        self, settings: KafkaSettings, topic: str, format: Format, schema: RowSchema, epoch: str
    ) -> None:
        check_topic_name(topic)
        if format not in get_args(Format):
            raise WarptapeError(f"the Kafka format must be json or arrow, not {format!r}")
        self.topic = topic
        self._settings = settings
        self._schema = schema
        self._headers = Headers(epoch, schema.name, SCHEMA_VERSION, schema.feature_set, format)
        self._producer = Producer(settings, topic)
        self._outbox: Outbox[Messages] = Outbox(settings.outbox_bytes_max)
        self._shipping: asyncio.Task[None] | None = None
        self._first_unsent = 0  # among the messages of the oldest parcel

    @property
    def oldest_unacknowledged_s(self) -> float:
        """How long the oldest row has waited for the broker; 0 when none waits."""
        return self._outbox.oldest_s

    @property
    def unacknowledged_rows(self) -> int:
        return self._outbox.rows

    @property
    def fault(self) -> str | None:
        """Why rows are not getting through; None once they are."""
        return self._producer.fault

    async def start(self) -> None:
        try:
            await self._producer.connect()
        except BaseException:
            await self._producer.close()
            raise
        partitions = self._producer.partitions
        self._packer = BatchPacker(partitions, self._settings.message_bytes_max, self._headers._asdict())
        self._encoder = (
            JsonMessages(self._schema, partitions)
            if self._headers.format == "json"
            else ArrowMessages(partitions, self._packer.payload_bytes_max)
        )
        self._packer.pack(self._encoder.encode(blank_rows(self._schema)), 0)  # compiles the kernels
        self._shipping = asyncio.create_task(self._ship())

    async def send(self, rows: Rows) -> Awaitable[None]:
        await self._outbox.wait_for_room()
        return self.send_now(rows)

    @property
    def is_ready(self) -> bool:
        return self._outbox.has_room

    def send_now(self, rows: Rows) -> Awaitable[None]:
        messages = self._encoder.encode(rows)
        return self._outbox.put(messages, len(rows), messages.size_bytes)

    async def close(self, timeout_s: float) -> int:
        if self._shipping is None:
            return self._outbox.rows
        shipping, self._shipping = self._shipping, None
        try:
            await self._outbox.wait_until_empty(timeout_s)
        finally:
            shipping.cancel()
            await asyncio.wait([shipping])
            await self._producer.close()
        return self._outbox.close(f"Kafka at {self._settings.address}")

    async def _ship(self) -> None:
        try:
            while True:
                await self._outbox.wait_for_parcel()
                parcels = self._pack_round()
                if batches := self._packer.take():
                    await self._producer.deliver(batches)
                elif not parcels:
                    limit = self._settings.message_bytes_max
                    raise WarptapeError(f"one row is larger than Kafka's message_bytes_max of {limit:,}")
                self._outbox.acknowledge(parcels)
        except Exception as error:
            self._outbox.fail(error)

    def _pack_round(self) -> int:
        """Pack until some partition's batch is full, and count the parcels that were finished."""
        for finished, parcel in enumerate(self._outbox.parcels):
            self._first_unsent = self._packer.pack(parcel.content, self._first_unsent)
            if self._first_unsent < len(parcel.content.partitions):
                return finished
            self._first_unsent = 0
        return len(self._outbox.parcels)

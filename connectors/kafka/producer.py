"""An idempotent producer that is replaced whenever it fails.

One failed batch breaks aiokafka's producer for good, as it uses up sequence numbers that the broker
never sees.
"""

import asyncio
import logging
from contextlib import suppress

from aiokafka import AIOKafkaProducer, errors

from warptape.connectors.kafka.cluster import explained, find_topic
from warptape.connectors.kafka.record_batches import RecordBatch
from warptape.connectors.kafka.settings import KafkaSettings
from warptape.kernels.errors import WarptapeError

log = logging.getLogger(__name__)


class InvalidRecordError(errors.BrokerResponseError):
    """Since Kafka 2.4. aiokafka would call it an unknown error, and it would be retried for ever."""

    errno = 87
    message = "INVALID_RECORD"


errors.kafka_errors.setdefault(InvalidRecordError.errno, InvalidRecordError)

_SLOW_S = 5
_RETRY_FIRST_S, _RETRY_MAX_S = 0.1, 2.0
_CLOSE_TIMEOUT_S = 0.5
_TOO_LARGE = "set message_bytes_max below the topic's max.message.bytes"
_INVALID = "is it compacted? Arrow messages have no key"
_REFUSALS: dict[type[Exception], str] = {  # that sending again cannot mend
    errors.MessageSizeTooLargeError: _TOO_LARGE,
    errors.RecordListTooLargeError: _TOO_LARGE,
    errors.TopicAuthorizationFailedError: "this user may not write to it",
    errors.CorruptRecordException: _INVALID,
    errors.for_code(InvalidRecordError.errno): _INVALID,
    errors.UnsupportedForMessageFormatError: "its message format is older than Kafka 0.11",
}


class Producer:
    """Delivers record batches to one topic, however long that takes."""

    def __init__(self, settings: KafkaSettings, topic: str) -> None:
        self._settings = settings
        self._topic = topic
        self._current: AIOKafkaProducer | None = None
        self.partitions = 0
        """As first seen. More are not taken up, as that would move symbols and break their order."""
        self.fault: str | None = None
        self.rebuilds = 0

    async def connect(self) -> None:
        settings = self._settings
        server, partitions = await find_topic(settings, self._topic, create=True)
        if partitions < self.partitions:
            raise WarptapeError(f"Kafka's topic {self._topic!r} has lost partitions: restart warptape")
        self.partitions = self.partitions or partitions
        self._current = AIOKafkaProducer(
            bootstrap_servers=server, acks="all", enable_idempotence=True, **settings.client_options()
        )
        async with explained(settings):
            await self._current.start()
            await self._current.partitions_for(self._topic)

    async def deliver(self, batches: dict[int, RecordBatch]) -> None:
        """Return when the broker has every batch, or raise WarptapeError if it never can."""
        pause_s = _RETRY_FIRST_S
        alarm = asyncio.get_running_loop().call_later(_SLOW_S, self._note_silence)
        try:
            while fault := await self._attempt(batches):
                alarm.cancel()
                self._note(fault)
                await self.close()
                await asyncio.sleep(pause_s)
                pause_s = min(2 * pause_s, _RETRY_MAX_S)
        finally:
            alarm.cancel()
        if self.fault:
            log.warning("Kafka at %s takes rows again", self._settings.address)
            self.fault = None

    async def close(self) -> None:
        """Drop the producer with all that it holds: its own `stop` waits for ever on a dead broker."""
        if (producer := self._current) is None:
            return
        producer._closed = True
        sender = producer._sender.sender_task
        while sender and not sender.done():  # the first cancellation only makes it wait for its requests
            sender.cancel()
            await asyncio.wait([sender], timeout=0.01)
        for connection in producer.client._conns.values():
            if connection.connected():
                connection._writer.transport.abort()  # a polite close waits to flush
        with suppress(TimeoutError):
            await asyncio.wait_for(producer.client.close(), _CLOSE_TIMEOUT_S)
        self._current = None

    def _note(self, fault: str) -> None:
        if fault != self.fault:
            log.warning("%s (rows are kept, and sending is retried)", fault)
        self.fault = fault

    def _note_silence(self) -> None:
        self._note(f"Kafka at {self._settings.address} is not answering")

    async def _attempt(self, batches: dict[int, RecordBatch]) -> str | None:
        """Send the batches, removing those that are acknowledged, and say what went wrong."""
        address, timeout_s = self._settings.address, self._settings.request_timeout_s
        try:
            if self._current is None:
                await self.connect()
                self.rebuilds += 1
            async with asyncio.timeout(timeout_s):
                await self._send(batches)
        except WarptapeError as error:
            return str(error)
        except TimeoutError:
            return f"Kafka at {address} has acknowledged nothing for {timeout_s:g} s"
        except errors.KafkaError as error:
            fault = f"Kafka at {address} refused rows for topic {self._topic!r} ({type(error).__name__})"
            if hint := _REFUSALS.get(type(error)):
                raise WarptapeError(f"{fault}: {hint}") from error
            return fault
        return None

    async def _send(self, batches: dict[int, RecordBatch]) -> None:
        assert self._current
        receipts: dict[int, asyncio.Future] = {}
        try:
            for partition, batch in batches.items():
                receipts[partition] = await self._current.send_batch(batch, self._topic, partition=partition)
            for receipt in receipts.values():
                await receipt
        finally:
            for partition, receipt in receipts.items():
                if not receipt.done():
                    receipt.cancel()
                elif not receipt.cancelled() and not receipt.exception():
                    del batches[partition]

"""An idempotent producer on aiokafka's connections.

aiokafka's own producer is broken for good by one failed batch, waits for ever to stop on a dead broker,
and passes each batch through three tasks. With one round in flight, little of it is needed.
"""

import asyncio
import logging
from collections import Counter, defaultdict
from contextlib import suppress

from aiokafka import TopicPartition, errors
from aiokafka.client import AIOKafkaClient
from aiokafka.protocol.produce import ProduceRequest
from aiokafka.protocol.transaction import InitProducerIdRequest

from warptape.connectors.kafka.cluster import Servers, brokers_of, explained, find_topic
from warptape.connectors.kafka.record_batches import RecordBatch
from warptape.connectors.kafka.settings import KafkaSettings
from warptape.connectors.outage import Outage
from warptape.kernels.errors import WarptapeError

log = logging.getLogger(__name__)

_SLOW_S = 5
_RETRY_FIRST_S, _RETRY_MAX_S = 0.1, 2.0
_CLOSE_TIMEOUT_S = 0.5
_ALL_REPLICAS = -1
_SEQUENCES = 1 << 31

# Kafka's error codes.
_STORED = (errors.NoError.errno, errors.DuplicateSequenceNumber.errno)
_FORGOTTEN = (
    errors.UnknownProducerId.errno,
    errors.OutOfOrderSequenceNumber.errno,
    errors.InvalidProducerEpoch.errno,
)
_INVALID_RECORD = 87  # since Kafka 2.4, and unknown to aiokafka
_TOO_LARGE = "set message_bytes_max below the topic's max.message.bytes"
_INVALID = "is it compacted? Arrow messages have no key"
_REFUSALS = {  # that sending again cannot mend
    errors.MessageSizeTooLargeError.errno: _TOO_LARGE,
    errors.RecordListTooLargeError.errno: _TOO_LARGE,
    errors.TopicAuthorizationFailedError.errno: "this user may not write to it",
    errors.CorruptRecordException.errno: _INVALID,
    _INVALID_RECORD: _INVALID,
    errors.UnsupportedForMessageFormatError.errno: "its message format is older than Kafka 0.11",
}


class Producer:
    """Delivers record batches to one topic, however long that takes.

    Its id and sequence numbers outlive its connections, so the broker knows a resend when it sees one.
    """

    def __init__(self, settings: KafkaSettings, topic: str) -> None:
        self._settings = settings
        self._topic = topic
        self._client: AIOKafkaClient | None = None
        self._brokers: Servers = ()  # as last seen: the configured one may be the one that fails
        self._id_and_epoch: tuple[int, int] | None = None
        self._sent: Counter[int] = Counter()  # records under that id, by partition
        self._outage = Outage(log, f"Kafka at {settings.address} takes rows again")
        self.partitions = 0
        """As first seen. More are not taken up, as that would move symbols and break their order."""

    @property
    def fault(self) -> str | None:
        return self._outage.fault

    async def connect(self) -> None:
        settings = self._settings
        server, partitions = await find_topic(settings, self._topic, create=True, known=self._brokers)
        if partitions < self.partitions:
            raise WarptapeError(f"Kafka's topic {self._topic!r} has lost partitions: restart warptape")
        self.partitions = self.partitions or partitions
        self._client = client = AIOKafkaClient(bootstrap_servers=server, **settings.client_options())
        async with explained(settings):
            await client.bootstrap()
            await client.add_topic(self._topic)
            self._brokers = brokers_of(client)
            while self._id_and_epoch is None:
                reply = await client.send(client.get_random_node(), InitProducerIdRequest(None, 0))
                if not reply.error_code:
                    self._id_and_epoch, self._sent = (reply.producer_id, reply.producer_epoch), Counter()
                elif (error := errors.for_code(reply.error_code)).retriable:  # a new cluster has no ids yet
                    await asyncio.sleep(_RETRY_FIRST_S)
                else:
                    raise error()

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
        self._outage.end()

    async def close(self) -> None:
        if (client := self._client) is None:
            return
        for connection in client._conns.values():
            if connection.connected():
                connection._writer.transport.abort()  # a polite close waits to flush
        with suppress(TimeoutError):
            await asyncio.wait_for(client.close(), _CLOSE_TIMEOUT_S)
        self._client = None

    def _note(self, fault: str) -> None:
        self._outage.note(fault, " (rows are kept, and sending is retried)")

    def _note_silence(self) -> None:
        self._note(f"Kafka at {self._settings.address} is not answering")

    async def _attempt(self, batches: dict[int, RecordBatch]) -> str | None:
        """Send the batches, removing those that are stored, and say what went wrong."""
        address = self._settings.address
        try:
            if self._client is None:
                await self.connect()
            codes = await self._produce(batches)
        except WarptapeError as error:
            return str(error)
        except (errors.KafkaError, OSError) as error:
            return f"Kafka at {address} has not acknowledged rows ({type(error).__name__})"
        fault = None
        for partition, code in codes:
            if code in _STORED:
                self._sent[partition] += batches.pop(partition).count
                continue
            name = "InvalidRecord" if code == _INVALID_RECORD else errors.for_code(code).__name__
            fault = f"Kafka at {address} refused rows for topic {self._topic!r} ({name})"
            if code in _REFUSALS:
                raise WarptapeError(f"{fault}: {_REFUSALS[code]}")
            if code in _FORGOTTEN:
                self._id_and_epoch = None
        return fault

    async def _produce(self, batches: dict[int, RecordBatch]) -> list[tuple[int, int]]:
        """One request to each leader. Gives each partition's error code."""
        assert self._client and self._id_and_epoch
        by_leader = defaultdict(list)
        for partition, batch in batches.items():
            leader = self._client.cluster.leader_for_partition(TopicPartition(self._topic, partition))
            sealed = batch.sealed(*self._id_and_epoch, self._sent[partition] % _SEQUENCES)
            by_leader[leader].append((partition, sealed))
        timeout_ms = round(self._settings.request_timeout_s * 1000)
        sends = [
            self._client.send(leader, ProduceRequest(None, _ALL_REPLICAS, timeout_ms, [(self._topic, led)]))
            for leader, led in by_leader.items()
        ]
        # A lone request is written at once, and not by a task on the loop's next turn.
        replies = [await sends[0]] if len(sends) == 1 else await asyncio.gather(*sends)
        return [result[:2] for reply in replies for _, results in reply.topics for result in results]

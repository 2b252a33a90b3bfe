"""An idempotent producer on aiokafka's connections.

aiokafka's own producer is broken for good by one failed batch, waits for ever to stop on a dead broker,
and passes each batch through three tasks. With one round in flight, little of it is needed: a round is
written by its caller and ended by the reply, and a task runs only when something has to be mended.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress

from aiokafka import TopicPartition, errors
from aiokafka.client import AIOKafkaClient
from aiokafka.conn import create_conn
from aiokafka.protocol.transaction import InitProducerIdRequest

from warptape.connectors.kafka.cluster import Servers, brokers_of, explained, find_topic
from warptape.connectors.kafka.internals import abort_connections
from warptape.connectors.kafka.line import Answer, Line
from warptape.connectors.kafka.record_batches import RecordBatch
from warptape.connectors.kafka.settings import KafkaSettings
from warptape.connectors.outage import Outage
from warptape.kernels.errors import WarptapeError

log = logging.getLogger(__name__)

_SLOW_S = 5
_RETRY_FIRST_S, _RETRY_MAX_S = 0.1, 2.0
_CLOSE_TIMEOUT_S = 0.5
_CHECKS_IN_A_TIMEOUT = 10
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


class _Round:
    """Batches that are on their way, by partition. Each is removed once it is stored."""

    began_s = 0.0
    pause_s = _RETRY_FIRST_S
    answers_awaited = 0
    fault: str | None = None
    """Of the present attempt."""
    has_warned = False

    def __init__(self, batches: dict[int, RecordBatch], on_end: Callable[[Exception | None], None]) -> None:
        self.batches, self.on_end = batches, on_end


class Producer:
    """Delivers record batches to one topic, however long that takes.

    Its id and sequence numbers outlive its connections, so the broker knows a resend when it sees one.
    """

    def __init__(self, settings: KafkaSettings, topic: str) -> None:
        self._settings = settings
        self._topic = topic
        self._client: AIOKafkaClient | None = None
        self._lines: dict[int, Line] = {}  # by broker
        self._routes: dict[int, Line] = {}  # by partition
        self._brokers: Servers = ()  # as last seen: the configured one may be the one that fails
        self._id_and_epoch: tuple[int, int] | None = None
        self._sent: Counter[int] = Counter()  # records under that id, by partition
        self._round: _Round | None = None
        self._mending: asyncio.Task[None] | None = None
        self._watch: asyncio.TimerHandle | None = None
        self._outage = Outage(log, f"Kafka at {settings.address} takes rows again")
        self.partitions = 0
        """As first seen. More are not taken up, as that would move symbols and break their order."""

    @property
    def fault(self) -> str | None:
        return self._outage.fault

    async def connect(self) -> None:
        await self._join_cluster()
        with suppress(errors.KafkaError, OSError):  # the first round that needs that leader will say so
            async with asyncio.timeout(self._settings.connect_timeout_s):
                await self._open_lines(range(self.partitions))

    def send(self, batches: dict[int, RecordBatch], on_end: Callable[[Exception | None], None]) -> None:
        """Begin a round, of at least one batch. The last must have ended.

        `on_end` is called later: with None when the broker has every batch, or with why it never can.
        """
        self._round = round = _Round(batches, on_end)
        if not self._write(round):
            self._mending = asyncio.create_task(self._mend(round))
        round.began_s = time.monotonic()
        if not self._watch:
            self._check_later()

    async def deliver(self, batches: dict[int, RecordBatch]) -> None:
        """Return when the broker has every batch, or raise WarptapeError if it never can."""
        ended: asyncio.Queue[Exception | None] = asyncio.Queue()
        self.send(batches, ended.put_nowait)
        if error := await ended.get():
            raise error

    async def close(self) -> None:
        """Gives up on a round that has not ended."""
        self._round = None
        if self._watch:
            self._watch.cancel()
            self._watch = None
        if self._mending:
            self._mending.cancel()
            await asyncio.wait([self._mending])
        await self._disconnect()

    def _write(self, round: _Round) -> bool:
        """One request to each leader, or none at all if a line has first to be opened."""
        if not self._id_and_epoch:
            return False
        producer_id, epoch = self._id_and_epoch
        requests: dict[Line, list[tuple[int, memoryview]]] = {}
        for partition, batch in round.batches.items():
            line = self._routes.get(partition)
            if line not in requests:
                if not (line and line.is_usable):
                    return False
                requests[line] = []
            sealed = batch.sealed(producer_id, epoch, self._sent[partition] % _SEQUENCES)
            requests[line].append((partition, sealed))
        for line, batches in requests.items():
            line.produce(batches)
        round.answers_awaited, round.fault = len(requests), None
        return True

    def _hear(self, answer: Answer) -> None:
        if not (round := self._round):
            return
        if isinstance(answer, Exception):
            round.fault = self._unacknowledged(answer)
        else:
            for partition, code in answer:
                if code in _STORED:
                    self._sent[partition] += round.batches.pop(partition).count
                    continue
                name = "InvalidRecord" if code == _INVALID_RECORD else errors.for_code(code).__name__
                round.fault = (
                    f"Kafka at {self._settings.address} refused rows for topic {self._topic!r} ({name})"
                )
                if code in _REFUSALS:
                    self._end(round, WarptapeError(f"{round.fault}: {_REFUSALS[code]}"))
                    return
                if code in _FORGOTTEN:
                    self._id_and_epoch = None
        round.answers_awaited -= 1
        if round.answers_awaited:
            return
        if round.batches:
            self._mending = asyncio.create_task(self._mend(round))
        else:
            self._outage.end()
            self._end(round, None)

    def _end(self, round: _Round, error: Exception | None) -> None:
        self._round = None
        round.on_end(error)

    async def _mend(self, round: _Round) -> None:
        """Connect until what is left of the round has been written."""
        try:
            while True:
                if round.fault:
                    self._note(round, round.fault)
                    await self._disconnect()
                    await asyncio.sleep(round.pause_s)
                    round.pause_s = min(2 * round.pause_s, _RETRY_MAX_S)
                try:
                    if self._client is None:
                        await self._join_cluster()
                    await self._open_lines(round.batches)
                    if self._write(round):
                        return
                    raise errors.KafkaConnectionError  # one line was lost while another was opened
                except WarptapeError as error:
                    round.fault = str(error)
                except (errors.KafkaError, OSError) as error:
                    round.fault = self._unacknowledged(error)
        except Exception as error:
            self._end(round, error)

    def _check_later(self) -> None:
        """One timer serves many rounds, as setting and cancelling one for each is slow."""
        delay_s = min(_SLOW_S, self._settings.request_timeout_s) / _CHECKS_IN_A_TIMEOUT
        self._watch = asyncio.get_running_loop().call_later(delay_s, self._check)

    def _check(self) -> None:
        self._watch = None
        if not (round := self._round):
            return
        self._check_later()
        now_s = time.monotonic()
        if now_s - round.began_s > _SLOW_S and not round.has_warned:
            self._note(round, f"Kafka at {self._settings.address} is not answering")
        for line in self._lines.values():
            if line.is_waiting and now_s - line.sent_s > self._settings.request_timeout_s:
                line.fail(errors.RequestTimedOutError())

    def _note(self, round: _Round, fault: str) -> None:
        round.has_warned = True
        self._outage.note(fault, " (rows are kept, and sending is retried)")

    def _unacknowledged(self, error: Exception) -> str:
        return f"Kafka at {self._settings.address} has not acknowledged rows ({type(error).__name__})"

    async def _join_cluster(self) -> None:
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

    async def _open_lines(self, partitions: Iterable[int]) -> None:
        """Route these partitions to their leaders, as last heard of."""
        assert self._client
        cluster = self._client.cluster
        for partition in partitions:
            leader = cluster.leader_for_partition(TopicPartition(self._topic, partition))
            line = self._lines.get(leader)
            if not (line and line.is_usable):
                if line:
                    line.close()
                if not (broker := cluster.broker_metadata(leader)):
                    raise errors.LeaderNotAvailableError
                line = self._lines[leader] = await self._open_line(broker.host, broker.port)
            self._routes[partition] = line

    async def _open_line(self, host: str, port: int) -> Line:
        options = self._settings.client_options()
        connection = await create_conn(host, port, **options)
        if not connection.connected():
            connection.close()
            raise errors.KafkaConnectionError
        return Line(connection, self._topic, options["client_id"], options["request_timeout_ms"], self._hear)

    async def _disconnect(self) -> None:
        for line in self._lines.values():
            line.close()
        self._lines, self._routes = {}, {}
        if (client := self._client) is None:
            return
        abort_connections(client)
        with suppress(TimeoutError):
            await asyncio.wait_for(client.close(), _CLOSE_TIMEOUT_S)
        self._client = None

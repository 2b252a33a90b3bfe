"""An ingest process and its workers as real processes, fed by a feed that sends what it is told to."""

import re
from contextlib import ExitStack

import pyarrow as pa
import pyarrow.parquet as pq
from websockets.frames import Frame, Opcode

import warptape
from support.command import warptape as command
from support.service import Feed, Service
from warptape.scale.checkpoints import PartitionCheckpoints


class Crew(ExitStack):
    """A context manager, which leaves no process behind. `arguments` and `variables` are every role's."""

    def __init__(self, broker, topic, folder, *arguments, partitions=7, **variables):
        super().__init__()
        self.broker, self.topic, self.folder, self.partitions = broker, topic, folder, partitions
        self.events_topic = f"{topic}-events"
        self.feed = self.enter_context(Feed())
        self._arguments = ["--kafka", broker.address, "--topic", topic, "--device", "cpu", *arguments]
        self._variables = {
            "WARPTAPE_SCALE__TOPIC": self.events_topic,
            "WARPTAPE_SCALE__GROUP_TIMEOUT": "6s",
            "WARPTAPE_KAFKA__PARTITIONS": str(partitions),
        } | variables

    def start(self, role, *arguments, **variables):
        folder = self.folder / ("shared" if role == "worker" else "state")
        arguments = (*self._arguments, "--role", role, "--state", folder, *arguments)
        service = self.enter_context(Service(self.feed.url, *arguments, **self._variables | variables))
        if role != "worker":
            service.wait_for(self.feed.has_new_subscriber)
        return service

    def send(self, frames):
        self.feed.send_raw(b"".join(Frame(Opcode.TEXT, frame).serialize(mask=False) for frame in frames))

    def deliver(self, service, frames):
        """Return once the service has journalled the frames."""
        count = service.metric("feed_frames_total") + len(frames)
        self.send(frames)
        service.wait_for(lambda: service.metric("feed_frames_total") >= count)

    def wait_for_rebalance(self, workers):
        """Until these workers, and no others, share the partitions."""

        def are_settled():
            generations, shares = zip(*map(share_of, workers), strict=True)
            return len(set(generations)) == 1 and all(shares) and sum(map(len, shares)) == self.partitions

        workers[0].wait_for(are_settled)

    def checkpoints(self, partition):
        store = PartitionCheckpoints(self.folder / "shared", self.events_topic, partition)
        return list(map(store.path, store.places()))

    def finish(self, ingest, workers):
        """Stop the ingest process, and then the workers once they have saved all of its events."""
        ingest.wait_for(lambda: not ingest.metric("journal_backlog_bytes"))
        assert "unsent" not in ingest.stop()
        ends = {each.partition: each.offset + 1 for each in self.broker.messages(self.events_topic)}

        def is_saved(partition):
            return any(int(path.stem) == ends[partition] for path in self.checkpoints(partition))

        workers[0].wait_for(lambda: all(map(is_saved, ends)))
        for worker in workers:
            worker.stop()

    def rows(self):
        """The topic's rows as a consumer gets them, and how many repeats it dropped."""
        with warptape.Consumer(self.broker.address, self.topic, follow=False) as consumer:
            return pa.concat_tables(consumer.tables()), consumer.repeats

    def rows_of_one_process(self):
        command("replay", self.folder / "state", "--device", "cpu", "--out", self.folder / "one.parquet")
        return pq.read_table(self.folder / "one.parquet")


def share_of(worker):
    """The generation and the partitions that it last announced."""
    generation, text = ([(0, ""), *re.findall(r"generation (\d+): (.*)", worker.log)])[-1]
    return int(generation), {int(number) for number in re.findall(r"(\d+) from", text)}


def assert_same_tables(actual, expected):
    """Each symbol's rows are equal to the last bit, and in the same order."""
    actual, expected = (
        table.set_column(0, "symbol", table["symbol"].cast(pa.string()))
        .drop_columns("venue")
        .sort_by("symbol")
        for table in (actual, expected)
    )
    assert len(actual) == len(expected) > 0 and actual.column_names == expected.column_names
    assert not [name for name in expected.column_names if not actual[name].equals(expected[name])]

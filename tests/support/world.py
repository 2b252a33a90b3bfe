"""The real service, with crashes, stalls and damage drawn from a seed, under a fake clock.

Only the socket and the broker are stand-ins. A crash is a copy of the folder and the broker at one instant.
"""

import asyncio
import gc
import shutil
from functools import partial

from websockets.frames import Frame, Opcode

from support.lockstep import Lockstep
from support.rows import as_dicts
from support.scripted import KEY, MS, T0_MS, frame, trade
from support.service import distinct
from warptape.connectors.feed import recorders
from warptape.connectors.feed.settings import FeedStatus
from warptape.connectors.feed.wire import FRAMES, QUIET, Wire
from warptape.connectors.journal.entries import Frames, Started
from warptape.connectors.journal.writer import Journal
from warptape.monitor import Monitor
from warptape.replaying.journal import open_epoch_replays
from warptape.service import live, role
from warptape.settings import load_settings
from warptape.stream.instruments import FIRST_FEED
from warptape.stream.pipeline import Pipeline

SUMS = {"number": "size", "total": "rolling_sum(size, 5)", "closed": "close"}
MEANS = {"number": "size", "mean": "sma(size, 4)"}
FEED = {"api_key": KEY, "subscribe": "T.*"}
SYMBOLS = ("AAA", "BBB", "CCC")


class World:
    """A feed of numbered trades, a state folder and a broker, which outlive the runs."""

    def __init__(self, seed, folder, monkeypatch):
        gc.collect()  # each earlier run has left its rings in a cycle
        self.loop = Lockstep(seed, monkeypatch)
        self.draw = self.loop.random
        self.folder = folder / "state"
        self.trades = 0
        self.trades_before = {}  # by position in the journal
        self.broker = []  # (epoch, row)
        self.is_broker_up = True
        monkeypatch.setattr(live, "Recorder", partial(FakeRecorder, self))
        monkeypatch.setattr(recorders, "Recorder", partial(FakeRecorder, self))
        monkeypatch.setattr(live, "Journal", partial(Journal, segment_bytes=1500, tail_bytes=3000))
        monkeypatch.setattr(
            "warptape.connectors.journal.writer.SYNC_SECONDS", 1e6
        )  # the seed says when to seal
        monkeypatch.setattr(live, "tune_interpreter", lambda: None)
        monkeypatch.setattr(
            role, "open_sinks", lambda _, s, epoch, *__, **___: {"features": [FakeSink(self, epoch)]}
        )

    def settings(self, features=None, state=None, **flags):
        state = {"folder": self.folder, "checkpoint_every": "10s"} | (state or {})
        flags |= {"max_batch": self.draw.choice([1, 7, 1000]), "device": "cpu"}
        flags |= {"on": flags.get("on", "trade"), "feed": FEED | flags.get("feed", {})} if features else {}
        return load_settings(features=features, state=state, **flags)

    async def run(self, seconds, features=SUMS, *, crash=False, during=None, **options):
        settings = self.settings(features, **options)
        settings._load = lambda: settings
        stop, reread = asyncio.Event(), asyncio.Event()
        monitor = Monitor(settings)
        running = asyncio.create_task(live.LiveRun(monitor, role.AllInOne(monitor)).run(stop, reread))
        if during:
            await asyncio.sleep(seconds)
            during(reread)
        await asyncio.wait([running], timeout=seconds)
        if crash:
            image, published = shutil.copytree(self.folder, self.folder.with_name("image")), list(self.broker)
            trades = self.trades
        stop.set()
        await running
        if crash:
            self.roll_back(image)
            shutil.rmtree(image)
            self.broker, self.trades = published, trades

    def roll_back(self, image):
        """In place: the folders stay, and only their files change."""
        for path in list(self.folder.rglob("*")):
            if path.is_file():
                path.unlink()
        shutil.copytree(image, self.folder, dirs_exist_ok=True)

    async def replay(self, features=None, **options):
        """The rows of each replay."""
        epoch_replays = []
        for epoch_replay in open_epoch_replays(self.folder, self.settings(features, **options)):
            sink = FakeSink(None, None)
            pipeline = Pipeline(epoch_replay.engine, {"features": [sink]})
            await pipeline.start()
            await epoch_replay.consume(pipeline)
            await pipeline.close(3600)
            epoch_replays.append(sink.rows)
        return epoch_replays

    def published(self):
        """Each epoch's rows by identity, in order of first sight."""
        epochs = dict.fromkeys(epoch for epoch, _ in self.broker)
        return [distinct(row for epoch, row in self.broker if epoch == each) for each in epochs]

    def damage(self, count):
        for path in sorted((self.folder / "checkpoints").glob("*.npz"))[-count:]:
            path.write_bytes(path.read_bytes()[:-100])


class FakeRecorder:
    """Offers most frames to the compiled turn, as a socket does."""

    vendor, words_to_heed, is_steady = "polygon", (b"status",), True
    feed, is_shared = FIRST_FEED, False

    def __init__(self, world, settings, journal, *_):
        self.world, self.record, self.status = world, journal.append, FeedStatus()
        self.wire, self.seal = Wire(0), journal._seal
        self.journal = journal

    def count_frames(self, *_):
        pass

    async def run(self, turns, is_alone):
        world = self.world
        self.record(Started(T0_MS * MS, False))
        while True:
            await asyncio.sleep(world.draw.random())
            first, world.trades = world.trades + 1, world.trades + world.draw.randint(1, 4)
            trades = [trade(n, SYMBOLS[n % 3], s=n) for n in range(first, world.trades + 1)]
            self.receive(frame(*trades), trades[-1]["t"] * MS, turns if world.draw.random() < 0.8 else None)
            world.trades_before[self.journal.end] = world.trades
            if world.draw.random() < 0.5:
                self.seal()

    def receive(self, text, received_ts, turns):
        wire, data = self.wire, Frame(Opcode.TEXT, text).serialize(mask=False)
        wire.room()[: len(data)] = data
        wire.update(end=len(data), received_ts=received_ts)
        if turns and turns.begin():
            reason = turns.run()
            turns.end()
        else:
            reason = wire.next()
        if reason != QUIET:
            assert reason == FRAMES
            self.record(Frames("polygon", [received_ts], wire.frames()))


class FakeSink:
    """Rows reach the broker some time after they are sent, and are acknowledged some time after that."""

    def __init__(self, world, epoch):
        self.world, self.epoch, self.rows = world, epoch, []
        self.outbox = asyncio.Queue(5)

    async def start(self):
        self.delivering = asyncio.create_task(self.deliver())

    async def begin_epoch(self, epoch):
        self.epoch = epoch

    async def send(self, rows):
        self.rows += (dicts := as_dicts(rows))
        await self.outbox.put((dicts, acknowledged := asyncio.Future()))
        return acknowledged

    async def deliver(self):
        while True:
            rows, acknowledged = await self.outbox.get()
            if world := self.world:
                await asyncio.sleep(world.draw.choice([0, 0, 0.01, 4 * world.draw.random() ** 4]))
                while not world.is_broker_up:
                    await asyncio.sleep(1)
                world.broker += [(self.epoch, row) for row in rows]
                await asyncio.sleep(world.draw.choice([0, 0.01]))
            if not acknowledged.done():
                acknowledged.set_result(None)
            self.outbox.task_done()

    async def close(self, timeout_s):
        flushing = asyncio.create_task(self.outbox.join())
        await asyncio.wait([flushing], timeout=timeout_s)
        flushing.cancel()
        self.delivering.cancel()
        return 0

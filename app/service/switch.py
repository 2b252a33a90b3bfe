"""Other features for a live run: built beside the running ones, which give rows until these are ready."""

import asyncio
import sys
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace

from warptape.connectors.feed.recorders import Recorders
from warptape.connectors.feed.settings import FeedSettings
from warptape.connectors.journal.writer import Journal
from warptape.connectors.shared_memory.address import Address, is_shared_memory
from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.spec import FeatureSet
from warptape.kernels.records import SECOND_NS
from warptape.monitor import Monitor
from warptape.service.builder import Order, build_apart
from warptape.service.checkpointer import Checkpointer
from warptape.service.checkpoints import Checkpoint, Checkpoints
from warptape.service.epochs import Epoch, booted_us
from warptape.service.files import OutputFiles
from warptape.service.journal_runner import JournalRunner
from warptape.service.outputs import compile_ahead, open_live_engine
from warptape.service.prepared import Prepared
from warptape.service.role import AllInOne
from warptape.service.shadow import Shadow, Uncounted, aside
from warptape.service.tasks import uninterrupted
from warptape.settings import Settings
from warptape.stream.engine import Engine
from warptape.stream.pipeline import Pipeline
from warptape.stream.protocols import CompiledSink

_CAUGHT_UP_S = 0.005
"""Once a round of following takes less than this, so will the last, for which rows wait."""
_CLOSE_TIMEOUT_S = 1


class Switch:
    """Make it on another thread, as it compiles. Then call its methods in their order.

    Until the commit, the running epoch is untouched, and `close` leaves no trace.
    """

    def __init__(
        self,
        settings: Settings,
        features: FeatureSet,
        running: JournalRunner[Engine],
        journal: Journal,
        recorders: Recorders,
    ) -> None:
        self.settings, self.files = settings, OutputFiles(settings)
        self.pipeline: Pipeline | None = None
        self._running, self._journal, self._folder = running, journal, journal.folder.parent
        self._prepared = Prepared(self._folder)
        self._rejects = Uncounted()
        self._has_saved = self._is_committed = False
        self._built_until = 0
        self._feeds = _feeds_for(settings, recorders)
        # It stays behind the running engine, so it can share that one's slots.
        self.engine = engine = open_live_engine(settings, features, running.engine.instruments, self._rejects)
        try:
            compile_ahead(settings, engine)
        except BaseException:
            engine.close()
            raise
        epoch = Epoch(
            features=features,
            fingerprint=engine.fingerprint,
            instruments_max=engine.instruments.limit,
            begun_at=sys.maxsize,
            state_from=0,
            rows_from=0,
            home=journal.home,
        )
        runner = JournalRunner(engine, epoch, 0, recorders.first.vendor)
        self._shadow = Shadow(runner, self._folder)

    @property
    def bytes_left(self) -> int:
        return self._running.position - max(self._built_until, self._shadow.runner.position)

    async def build(
        self, checkpointer: Checkpointer, save_checkpoint: Callable[[], Awaitable[Checkpoint]]
    ) -> None:
        """From a checkpoint of the running features. This process plays only the last second or so."""
        runner, journal = self._shadow.runner, self._journal
        try:
            newest = (await save_checkpoint()).place
            if checkpointer.fault:
                raise WarptapeError(checkpointer.fault)
            await checkpointer.pin(Checkpoints(self._folder).places())
            reach_s = self.settings.state.rebuild_max / SECOND_NS
            wanted = await asyncio.to_thread(journal.retention_start, sys.maxsize, reach_s)
            order = Order(
                self.settings, self._feeds, runner.epoch, self._folder, newest, journal.start, wanted
            )
            await uninterrupted(asyncio.to_thread(runner.restore, await build_apart(order, self._report)))
            await self.catch_up()
        finally:
            checkpointer.unpin()
        await aside(self._save_state())
        await runner.prepare_capture()

    async def open_sinks(self, running: Settings) -> None:
        """So that connecting adds no silence, and a refusal harms nothing. Rings in use must wait."""
        rings_in_use = set(_rings(running).values())
        waiting = {name for name, ring in _rings(self.settings).items() if ring in rings_in_use}
        runner = self._shadow.runner
        self.pipeline = AllInOne(Monitor(self.settings)).open_dataflow(runner, runner.epoch, self.files)
        await self.pipeline.open_sinks(lambda name, sink: name in waiting and isinstance(sink, CompiledSink))

    async def catch_up(self) -> None:
        while await self.arrive() > _CAUGHT_UP_S:
            pass

    async def arrive(self) -> float:
        """At where the running features are now. Gives the processor time that this took."""
        position = self._running.position
        spent_s = await aside(self._shadow.follow(position))
        if self._journal.fault or self._shadow.runner.position < position:
            raise WarptapeError(
                self._journal.fault or "the journal lost entries while the features were built"
            )
        return spent_s

    def commit(self) -> JournalRunner[Engine]:
        """Call once the running features have stopped there, and all their rows are out."""
        runner, now_ns = self._shadow.release(), time.time_ns()
        place = {"begun_at": self._journal.end, "rows_from": runner.position, "seq_floor": now_ns // 1000}
        place["booted_us"] = booted_us()
        runner.epoch = runner.epoch.model_copy(update=place | self.files.as_recorded())
        self.engine.raise_seq(runner.epoch.seq_floor)
        self._journal.append(runner.epoch.entry(now_ns))
        self._rejects.into = self._running.engine.rejects
        self._is_committed = True
        return runner

    async def close(self) -> None:
        if self._is_committed:
            return
        if self.pipeline:
            await self.pipeline.close(_CLOSE_TIMEOUT_S)
        self._shadow.close()
        if self._has_saved:
            self._prepared.clear()

    def _report(self, position: int) -> int:
        self._built_until = position
        return self._running.position

    async def _save_state(self) -> None:
        self._has_saved = True
        try:
            self._prepared.clear()
            self._prepared.save(self._shadow.checkpoint())
        except OSError as error:
            raise WarptapeError(f"cannot write in {self._prepared.folder}: {error.strerror}") from None


def _feeds_for(settings: Settings, recorders: Recorders) -> dict[str, FeedSettings]:
    """The running feeds, by id, as the new features' warm-up needs them."""
    feeds = {}
    for name, feed in settings.connections().items():
        running = recorders.settings[name]
        if feed.warm_up_bar_ns % running.warm_up_bar_ns and feed.chosen_rest_url():
            raise WarptapeError(
                "these bars cannot be joined from those that back-fills bring: restart for them"
            )
        feeds[name] = replace(feed, subscribe=running.subscribe)
    return recorders.with_ids(feeds)


def _rings(settings: Settings) -> dict[str, object]:
    outputs = settings.all_outputs().items()
    return {name: Address.parse(each.out).path for name, each in outputs if is_shared_memory(each.out)}

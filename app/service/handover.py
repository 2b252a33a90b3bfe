"""Takes a live run from its features to those of a `Switch`, between two entries of the journal."""

import asyncio
import logging
from pathlib import Path

from warptape.kernels.features.spec import FeatureSet
from warptape.monitor import Monitor
from warptape.service.checkpointer import Checkpointer
from warptape.service.epochs import Epoch
from warptape.service.player import Player
from warptape.service.prepared import Prepared
from warptape.service.switch import Switch
from warptape.service.tasks import uninterrupted
from warptape.settings import Settings
from warptape.stream.checkpoint import put_on_disk
from warptape.stream.engine import Engine

log = logging.getLogger(__name__)

_CLOSE_TIMEOUT_S = 3600


class Handover:
    def __init__(self, player: Player[Engine], checkpointer: Checkpointer, monitor: Monitor) -> None:
        self._player, self._checkpointer, self._monitor = player, checkpointer, monitor

    @property
    def engine(self) -> Engine:
        """The one that is running."""
        return self._player.runner.engine

    def open_switch(self, settings: Settings, features: FeatureSet) -> Switch:
        player = self._player
        return Switch(settings, features, player.runner, player.journal, player.recorders)

    async def run(self, switch: Switch, deciding: asyncio.Lock) -> Epoch:
        """It commits only while it has the lock, and awaits nothing once it has let go of that.

        Rows wait only for the old ones to be acknowledged, and for the new state to be copied.
        """
        player, checkpointer = self._player, self._checkpointer
        while player.rebuild:  # that of the start
            await asyncio.sleep(1)
        await switch.build(checkpointer, player.save_checkpoint)
        await switch.open_sinks(self._monitor.settings)
        async with deciding, player.saving:
            await player.files.make_durable(is_last=True)
            await switch.catch_up()
            async with player.between_entries:
                acknowledged = player.pipeline.acknowledged()
                await switch.arrive()
                await acknowledged
                await uninterrupted(self._hand_over(switch))
                capture = player.runner.capture(player.pipeline)
            await checkpointer.save(first := await capture)
            if not checkpointer.fault:
                await asyncio.to_thread(Prepared(player.journal.folder.parent).clear)
        return first.epoch

    async def _hand_over(self, switch: Switch) -> None:
        """There is no way back, so a fault here ends the run, as one in any output does."""
        assert switch.pipeline
        player, monitor = self._player, self._monitor
        last = player.pipeline
        try:
            await last.close(_CLOSE_TIMEOUT_S)
            for path in filter(Path.exists, player.files.paths):
                await asyncio.to_thread(put_on_disk, path)
            switch.files.prepare(continued=(), written_last=())
            runner = switch.commit()
            runner.restore_latest(player.runner.latest_rows())  # of the outputs that are unchanged
            monitor.settings, monitor.latest = switch.settings, runner.latest
            switch.pipeline.count_on_from(last)
            await player.use(runner, switch.pipeline, switch.files)
            player.open_turns()
        except Exception as error:
            player.fail(error)
            raise
        player.go_live()
        last.engine.close()
        log.info("the features have changed, so epoch %s begins", runner.epoch.name)

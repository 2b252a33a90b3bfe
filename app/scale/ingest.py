"""The ingest role: the live service up to its engine. It journals, back-fills, keeps time and routes."""

from contextlib import AsyncExitStack
from typing import cast

from warptape.connectors.journal.writer import Journal
from warptape.connectors.kafka.cluster import find_topic
from warptape.kernels.features.spec import FeatureSet
from warptape.scale.relay import Relay
from warptape.scale.router import Router
from warptape.service.epochs import Epoch
from warptape.service.journal_runner import JournalRunner
from warptape.service.live import LiveRun
from warptape.service.recovery import Recovery
from warptape.settings import Settings
from warptape.stream.engine import Engine
from warptape.stream.instruments import Instruments
from warptape.stream.pipeline import Pipeline
from warptape.stream.rejects import Rejects


class Ingest(LiveRun):
    async def _open(self, stack: AsyncExitStack) -> None:
        self._kafka, self._topic = self._settings.kafka.connection(), self._settings.scale.topic
        self._partitions = (await find_topic(self._kafka, self._topic, create=True)).partitions
        await super()._open(stack)

    def _open_recovery(self, journal: Journal) -> Recovery:
        return _RouterRecovery(self._settings, journal, self._partitions)

    def _open_pipeline(self, engine: Engine, epoch: Epoch) -> Pipeline:
        at_start = self._runner.epoch.model_copy(update={"name": epoch.name})
        return cast(Pipeline, Relay(cast(Router, engine), self._kafka, self._topic, at_start))


class _RouterRecovery(Recovery):
    def __init__(self, settings: Settings, journal: Journal, partitions: int) -> None:
        super().__init__(settings, journal)
        self._partitions = partitions

    def _open_engine(self, features: FeatureSet, instruments: Instruments, rejects: Rejects) -> Engine:
        return cast(Engine, Router(features, instruments, rejects, self._partitions))

    def _upgrade(self, engine: Engine, last: Epoch, vendor: str) -> tuple[JournalRunner, Epoch] | None:
        """The state is the workers', and they keep it only within an epoch. They rename its rows."""
        runner = self._resume(engine, last, vendor) if last.version < Epoch.VERSION else None
        return (runner, last) if runner else None

    def _resume(self, engine: Engine, last: Epoch, vendor: str) -> JournalRunner | None:
        """Workers begin each name from nothing, so an epoch that had to be renamed is rebuilt instead."""
        saved = self._checkpoint.epoch if self._checkpoint else last
        is_renamed = saved.begun_at == last.begun_at and saved.name != last.name
        return None if is_renamed else super()._resume(engine, last, vendor)

"""Where a run begins: in the last epoch, or in a new one that takes over its state."""

import logging
import sys
import time
from typing import Generic

from warptape.connectors.journal.writer import Journal
from warptape.kernels.features.compiler import compile_features
from warptape.kernels.features.spec import FeatureSet
from warptape.kernels.records import SECOND_NS
from warptape.service.backlog import Backlog, read_backlog
from warptape.service.checkpoints import Checkpoint, Checkpoints
from warptape.service.epochs import Epoch, booted_us, have_equal_weights, models_of, with_weights
from warptape.service.journal_runner import JournalRunner, P, time_at
from warptape.service.prepared import Prepared
from warptape.service.rebuild import Rebuild, plan_rebuild
from warptape.service.role import Role
from warptape.settings import Settings
from warptape.stream.instruments import Instruments
from warptape.stream.models import score_counts
from warptape.stream.rejects import Rejects

log = logging.getLogger(__name__)

ENDINGS_MAX = 3
"""Starts that try to finish an epoch. Its features may be what stops them, and be changed for that reason."""


class Recovery(Generic[P]):
    """Reads what earlier runs left. Call `open`, finish any `unfinished` epoch, and then call `begin`.

    With a `standby`, there is nothing to open.
    """

    def __init__(
        self, settings: Settings, journal: Journal, role: Role[P], standby: JournalRunner[P] | None = None
    ) -> None:
        """A standby's runner stands for the checkpoint if its epoch can go on, and is closed if not."""
        self._settings, self._journal, self._role = settings, journal, role
        self._folder = journal.folder.parent
        self._checkpoints = Checkpoints(self._folder)
        self._checkpoint: Checkpoint | None = None
        self._backlog = Backlog()
        self._last: Epoch | None = None
        self._finished_at = self._seq_floor = 0
        self._goes_on = self._finishes = self._keeps_swaps = self._keeps_files = False
        self.standby = standby if standby and self._goes_on_from(standby) else None
        if standby and not self.standby:
            standby.engine.close()
        if settings.state.folder and not self.standby:
            Prepared(self._folder).settle(role.open_processor)
            self._read()
        self.files_written_last = self._last.files if self._last else ()

    def record(self, epoch: Epoch) -> None:
        """Journal the epoch. It must be on the disk before a row bears its name."""
        times = {"seq_floor": max(epoch.seq_floor, self._seq_floor), "booted_us": booted_us()}
        self._journal.append(epoch.model_copy(update=times).entry(time.time_ns()))
        self._journal.sync()

    def open(self, instruments: Instruments, rejects: Rejects) -> P:
        """Compile the features, and decide whether the last epoch goes on."""
        features, last = self._settings.feature_set(), self._last
        has_same_weights = last and have_equal_weights(last.current_features, features)
        self._features = with_weights(features, last.replaced) if last and has_same_weights else features
        self._engine = self._role.open_processor(self._features, instruments, rejects)
        if last and (cause := self._cause_to_end(last, features)):
            log.warning("%s, so a new epoch begins", cause)
            self._finishes = self._can_finish(last)
            self._keeps_files = last.computes(self._engine, features) and not last.is_over
            self._keeps_swaps = bool(has_same_weights) and self._backlog.has_events and not self._finishes
            if (features := self._before_kept_swaps(features, last)) != self._features:
                self._engine.close()
                self._features = features
                self._engine = self._role.open_processor(features, instruments, rejects)
        else:
            self._goes_on = last is not None
        self._admit_saved_instruments()
        return self._engine

    def unfinished(self, vendor: str) -> tuple[JournalRunner[P], Epoch, int] | None:
        """An epoch that ends with entries whose rows are not known to be out, and where those entries end."""
        if not (self._last and self._finishes):
            return None
        last = self._last.model_copy(update={"is_over": True, "endings": self._last.endings + 1})
        self.record(last)
        self._finished_at = self._backlog.end or self._journal.end
        log.info(
            "finishing epoch %s with its own features, in try %d of %d", last.name, last.endings, ENDINGS_MAX
        )
        engine = self._role.open_processor(
            last.features, Instruments(last.instruments_max), self._engine.rejects
        )
        return self._resumed(engine, last, vendor), last, self._finished_at

    def begin(self, vendor: str) -> tuple[JournalRunner[P], Epoch, Rebuild | None]:
        """The runner at its starting point, the epoch for new rows, and what must come before them."""
        if self.standby and self._last:
            return self.standby, self._last, None
        engine, last, journal = self._engine, self._last, self._journal
        if last and self._goes_on:
            return self._resumed(engine, last, vendor), last, None
        if self._finished_at:
            self._read_checkpoint()
            self._admit_saved_instruments()
        newest = self._checkpoint
        rows_from = max(journal.start, self._finished_at, last.rows_from if last else 0)
        rows_from = max(rows_from, newest.position) if newest else rows_from
        wanted = rows_from if newest and newest.epoch.computes(engine, self._features) else self._reach()
        rebuild = plan_rebuild(self._folder, engine, newest, journal.start, min(wanted, rows_from))
        if rebuild.start < rows_from:
            log.info(
                "rebuilding state from the journal, which reaches back to %s",
                time_at(self._folder, rebuild.start),
            )
        epoch = Epoch(
            features=self._features,
            fingerprint=engine.fingerprint,
            instruments_max=engine.instruments.limit,
            begun_at=journal.end,
            state_from=rebuild.start,
            rows_from=rows_from,
            holes=self._backlog.holes,
            keeps_swaps=self._keeps_swaps,
            swapped=last.swapped if last and self._keeps_swaps else {},
            seq_floor=self._seq_floor,
            home=journal.home,
            files=self.files_written_last if self._keeps_files else (),
        )
        return JournalRunner(engine, epoch, rows_from, vendor), epoch, rebuild if epoch.begun_at else None

    def _goes_on_from(self, runner: JournalRunner[P]) -> bool:
        journal, seq_floor = self._journal, time.time_ns() // 1000
        backlog = read_backlog(self._folder, runner, journal.end)
        last = backlog.epoch
        is_whole = backlog.end is None and not (backlog.holes or journal.may_have_lost_entries)
        is_same = last and (last.begun_at, last.home) == (runner.epoch.begun_at, journal.home)
        if not (last and is_whole and is_same) or last.has_clock_gone_back(seq_floor):
            return False
        self._last, self._seq_floor = last, seq_floor
        log.info("going on with %.1f MB of the journal to play again", (journal.end - runner.position) / 1e6)
        return True

    def _read(self) -> None:
        journal = self._journal
        ahead = [
            at
            for at in self._checkpoints.places()
            if at.position > journal.end or at.generation >= journal.end
        ]
        self._read_checkpoint()
        if journal.end > journal.start:
            self._backlog = read_backlog(self._folder, self._checkpoint, journal.end)
            self._last = self._backlog.epoch
            self._seq_floor = time.time_ns() // 1000
        if self._last and (journal.may_have_lost_entries or ahead or self._backlog.has_hole):
            # At once: if this start fails, the next could no longer tell that anything was lost.
            log.warning("the host stopped uncleanly or the journal has lost entries")
            self._last = self._last.model_copy(update={"is_over": True})
            self.record(self._last)
        self._checkpoints.delete(ahead)

    def _read_checkpoint(self) -> None:
        start, end = self._journal.start, self._journal.end
        usable = [
            at for at in self._checkpoints.places() if start <= at.position <= end and at.generation < end
        ]
        self._checkpoint = self._checkpoints.first_readable(reversed(usable), delete_damaged=True)

    def _admit_saved_instruments(self) -> None:
        """Slots outlast epochs, so that any checkpoint's state fits."""
        for symbol, venue in self._checkpoint.names if self._checkpoint else ():
            self._engine.instruments.slot(symbol, venue)

    def _before_kept_swaps(self, features: FeatureSet, last: Epoch) -> FeatureSet:
        """If the new epoch takes up the backlog, its models begin with the weights that they had then."""
        if not (self._keeps_swaps and self._checkpoint):
            return features
        models = models_of(self._checkpoint.epoch.current_features)
        return with_weights(
            features, {model.name: model.onnx for model in models if model.name in last.swapped}
        )

    def _cause_to_end(self, last: Epoch, features: FeatureSet) -> str | None:
        is_unchanged = (
            last.computes(self._engine, features) and last.instruments_max == self._engine.instruments.limit
        )
        causes = {
            "the last epoch cannot go on": last.is_over,
            "the state is from an earlier release": last.version < Epoch.VERSION,
            "the features have changed": not is_unchanged,
            "the state folder is a copy, or the host has restarted": last.home != self._journal.home,
            "the host's clock has gone back": last.has_clock_gone_back(self._seq_floor),
            "the last epoch has no checkpoint": not self._has_state_of(last),
        }
        return next((cause for cause, holds in causes.items() if holds), None)

    def _has_state_of(self, epoch: Epoch) -> bool:
        """Only a journal's first epoch follows from the journal alone."""
        if self._checkpoint:
            return self._checkpoint.epoch.begun_at == epoch.begun_at
        return epoch.begun_at == self._journal.start == 0

    def _can_finish(self, last: Epoch) -> bool:
        """An earlier release computed by other rules, but routed events as this one does."""
        has_same_role = last.fingerprint.partition("/")[2] == self._engine.fingerprint.partition("/")[2]
        if not (self._backlog.has_events and self._has_state_of(last) and has_same_role):
            return False
        if self._role.computes and not _compiles_as_it_did(last):
            return False
        if last.endings >= ENDINGS_MAX:
            log.warning(
                "epoch %s is left unfinished: a replay lacks its rows after its last checkpoint", last.name
            )
        return last.endings < ENDINGS_MAX

    def _resumed(self, engine: P, last: Epoch, vendor: str) -> JournalRunner[P]:
        runner = JournalRunner(engine, last.model_copy(update={"swapped": {}}), 0, vendor)
        if self._checkpoint:
            runner.restore(self._checkpoint)
        log.info(
            "going on from %s, with %.1f MB of the journal to play again",
            "the checkpoint" if self._checkpoint else time_at(self._folder, 0),
            (self._journal.end - runner.position) / 1e6,
        )
        return runner

    def _reach(self) -> int:
        """Where a rebuild of new features should begin. The time since the last run does not count."""
        reach_ns: float = self._settings.state.rebuild_max
        if newest := self._checkpoint:
            if newest.epoch.version < Epoch.VERSION:
                reach_ns = max(reach_ns, self._engine.reach_ns(newest.engine_state))
            reach_ns += max(time.time_ns() - self._checkpoints.path(newest.place).stat().st_mtime_ns, 0)
        return self._journal.retention_start(sys.maxsize, reach_ns / SECOND_NS)


def _compiles_as_it_did(epoch: Epoch) -> bool:
    """If not, its state can be taken over, but not restored."""
    if epoch.version < Epoch.VERSION:
        return False
    return compile_features(epoch.features, score_counts(epoch.features)).fingerprint == epoch.fingerprint

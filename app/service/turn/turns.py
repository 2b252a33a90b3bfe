"""Runs turns on the event loop's thread while the rest of the service is at rest, so nothing is locked."""

import time
from collections.abc import Callable
from typing import cast

import numpy as np

from warptape.connectors.feed.feed_socket import TurnTaker
from warptape.connectors.feed.recorder import Recorder
from warptape.connectors.feed.wire import FOR_LIBRARY, FRAMES, QUIET, next_frames
from warptape.connectors.journal.entries import lines_opening
from warptape.connectors.journal.writer import Follower, Journal
from warptape.kernels.native.addresses import Fields, address_of
from warptape.kernels.native.jit import entry_of
from warptape.service.journal_runner import JournalRunner
from warptape.service.turn.kernel import (
    COMPUTED,
    DECODED,
    NOT_JOURNALLED,
    NOT_SCANNED,
    PLANNED,
    TURN,
    take_turns,
)
from warptape.stream.device import explained
from warptape.stream.feeds.engines import MultiFeedEngine
from warptape.stream.latency import TIMING
from warptape.stream.outlets import Outlets
from warptape.stream.pipeline import Pipeline

HOLD_MAX_NS = 200_000_000
"""How late the event loop's timers may be, which is less than the recorder would take for a pause."""
WAIT_MAX_NS = 2_000_000
"""After something rare, frames wait this long for the service to come to rest. A busy feed never lets it."""
WAIT_AGAIN_AFTER_NS = 50_000_000
BEHIND_MAX_NS = 100_000_000
"""With a backlog in the socket for longer, another thread computes, and this one only reads."""
_NAP_S = 1e-5


class TurnsToCome:
    """For a socket that is read before there is a pipeline. It declines every turn until `become`."""

    def should_wait(self) -> bool:
        return False

    may_hold = should_wait

    def begin(self, holds: bool = False) -> bool:
        return False

    def become(self, turns: TurnTaker) -> None:
        for name in ("should_wait", "may_hold", "begin", "run", "end", "fail"):
            setattr(self, name, getattr(turns, name))


class Turns:
    """`is_between_entries` says whether the runner may be moved on, and `on_played` that it has been.

    Each feed has its own. Only one that `is_alone` may wait in a turn, as the other sockets would wait too.
    """

    def __init__(
        self,
        recorder: Recorder,
        journal: Journal,
        follower: Follower,
        runner: JournalRunner,
        pipeline: Pipeline,
        is_between_entries: Callable[[], bool],
        on_played: Callable[[], None],
        is_alone: bool = True,
    ) -> None:
        self._is_alone = is_alone
        self._recorder, self._journal, self._follower = recorder, journal, follower
        self._runner, self._pipeline = runner, pipeline
        self._entry_decoder = runner.entry_decoder.of_feed(recorder.feed)
        self._is_between_entries, self._on_played = is_between_entries, on_played
        self._decoder = self._entry_decoder.decoder(recorder.vendor)
        self._wire, self._engine = recorder.wire, pipeline.engine
        engines = cast(MultiFeedEngine, pipeline.engine)
        spans_feeds = recorder.is_shared and engines.names_symbols
        if recorder.is_shared and not spans_feeds:
            self._engine = engines.of_feed(recorder.feed)
        self._direct = self._engine.direct if pipeline.can_publish_now and not spans_feeds else None
        self._outlets: Outlets | None = None
        if self._direct and not self._engine.thins_rows:
            self._outlets = pipeline.open_outlets(self._direct.room)
        if not self._direct:
            self._wire["spin_ns"] = 0  # it would take the interpreter from the thread that computes
        self._last_reason = QUIET
        self._wait_until_ns = self._wait_again_ns = 0

        opening = lines_opening(recorder.vendor, recorder.feed)
        self._texts = [np.frombuffer(text, np.uint8) for text in (opening, *recorder.words_to_heed)]
        self._words = np.array([(address_of(word), len(word)) for word in self._texts[1:]], np.int64)
        self._earlier_time_state = self._entry_decoder.time.state.copy()
        self._timing = Fields(TIMING)
        scan, keep_scan, scanner = self._decoder.scanning()
        self._turn = Fields(TURN)
        self._turn.update(
            next_frames=entry_of(next_frames),
            wire=self._wire.address,
            scan=entry_of(scan),
            keep_scan=entry_of(keep_scan) if keep_scan else 0,
            scanner=scanner,
            timing=self._timing.address,
            outlets=self._outlets.address if self._outlets else 0,
            words=address_of(self._words),
            word_count=len(self._words),
            time_state=address_of(self._entry_decoder.time.state),
            earlier_time_state=address_of(self._earlier_time_state),
            opening=address_of(self._texts[0]),
            opening_bytes=len(opening),
        )
        entry_of(take_turns)  # compiles now, and not on the first tick
        if self._outlets:
            self._outlets.begin()

    def should_wait(self) -> bool:
        now_ns = time.monotonic_ns()
        if self._is_at_rest() or now_ns < self._wait_again_ns or self._is_behind():
            self._wait_until_ns = 0
            return False
        self._wait_until_ns = self._wait_until_ns or now_ns + WAIT_MAX_NS
        if now_ns > self._wait_until_ns or not self._recorder.is_steady:
            self._wait_until_ns = 0
            self._wait_again_ns = now_ns + WAIT_AGAIN_AFTER_NS
            return False
        if self._is_caught_up():
            time.sleep(_NAP_S)  # another thread is at work, and needs the interpreter
        return True

    def may_hold(self) -> bool:
        if not self._is_alone:
            return False
        is_ready = (
            self._direct and self._pipeline.is_acknowledged and self._is_at_rest() and self._may_begin()
        )
        return bool(is_ready) and not self._is_behind()

    def begin(self, holds: bool = False) -> bool:
        if not self._may_begin() or (events := self._pipeline.room_for_events()) is None:
            return False
        try:
            self._turn["journal"] = self._journal.lend()
        except OSError:
            return False
        turn, merger = self._turn, self._entry_decoder.merger
        turn["events"] = address_of(events)
        turn["events_max"] = len(events)
        turn["recent_events"], turn["recent_count"] = merger.addresses if merger else (0, 0)
        turn["direct"] = turn["entry_bytes"] = turn["frame_count"] = 0
        if self._direct and self._pipeline.is_idle and not self._is_behind():
            self._engine.begin_direct()
            if self._outlets:
                self._outlets.begin()
            turn["direct"] = self._direct.address
            self._wire["read_until_ns"] = time.monotonic_ns() + HOLD_MAX_NS if holds else 0
        self._last_reason = QUIET
        return True

    def run(self) -> int:
        turn, batch, publish = self._turn, self._engine.direct_batch, self._pipeline.publish_now
        while (reason := take_turns(turn.address)) == COMPUTED:
            if not publish(batch(), self._timing):
                return self._stop_after(reason)
        if reason == NOT_SCANNED:
            self._decoder.tidy()
        if reason in (PLANNED, DECODED):
            return self._stop_after(reason)
        self._last_reason = reason
        return FRAMES if reason in (NOT_SCANNED, NOT_JOURNALLED) else int(reason)

    def end(self) -> None:
        turn, reason = self._turn, self._last_reason
        self._journal.take_back(turn["entry_bytes"], has_failed=reason == NOT_JOURNALLED)
        if turn["direct"]:
            self._engine.end_direct(is_planned=reason == PLANNED)
        if self._outlets and self._outlets["batches"]:
            self._pipeline.count(*self._outlets.take_counts())
        if turn["frame_count"]:
            self._follower.skip_to_end()
            self._runner.position = self._journal.end
            self._recorder.count_frames(
                turn["frame_count"], self._wire.last_frame(), self._wire["received_ts"]
            )
            self._on_played()
        if reason in (PLANNED, DECODED) and turn["event_count"]:
            self._runner.use_feed(self._recorder.feed, self._pipeline)
            self._pipeline.take_events(turn["event_count"])

    def fail(self, error: Exception) -> None:
        """Rows may have been computed and not sent, so no checkpoint must follow."""
        self._pipeline.fail(explained(error))

    def _stop_after(self, reason: int) -> int:
        """The frames have been dealt with, and the event loop must now have its turn."""
        self._last_reason = reason
        return FOR_LIBRARY if self._wire["owed_bytes"] and self._wire.unread() else QUIET

    def _may_begin(self) -> bool:
        return self._recorder.is_steady and self._is_caught_up() and self._entry_decoder.is_plain

    def _is_caught_up(self) -> bool:
        return self._runner.position == self._journal.end and self._is_between_entries()

    def _is_at_rest(self) -> bool:
        return self._is_caught_up() and (not self._direct or self._pipeline.is_idle)

    def _is_behind(self) -> bool:
        return self._wire["backlog_ns"] > BEHIND_MAX_NS

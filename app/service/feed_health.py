"""How a live run's feeds are doing: each one, and all together."""

import time
from dataclasses import replace

from warptape.connectors.feed.settings import FeedStatus
from warptape.kernels.records import SECOND_NS
from warptape.monitor import Monitor
from warptape.monitor.status import FeedHealth
from warptape.monitor.subscriptions import rows_come_from, unfed_outputs
from warptape.service.player import Player


def feed_health(monitor: Monitor, player: Player) -> FeedHealth:
    recorders, runner, journal, now_ns = player.recorders, player.runner, player.journal, time.time_ns()
    statuses = {name: recorder.status for name, recorder in recorders.by_name.items()}
    topics = tuple((recorders.settings[name].venue, each.subscriptions) for name, each in statuses.items())
    outputs = tuple((name, rows_come_from(each)) for name, each in monitor.settings.all_outputs().items())
    faults = (journal.fault, *(each.journal_fault for each in statuses.values()), player.checkpoint_fault)
    shared = FeedHealth(
        unfed_outputs=unfed_outputs(topics, outputs),
        backlog_bytes=journal.end - runner.position,
        backlog_s=(now_ns - (runner.played_ts or now_ns)) / SECOND_NS,
        journal_fault=next(filter(None, faults), None),
    )
    feeds = {name: _of_one(status, shared) for name, status in statuses.items()}
    return _of_all(feeds, shared) if len(feeds) > 1 else feeds.popitem()[1]


def _of_one(feed: FeedStatus, shared: FeedHealth) -> FeedHealth:
    return replace(
        shared,
        fault=None if feed.connected else feed.last_fault or "connecting",
        lag_s=feed.lag_s,
        clock_offset_s=feed.clock_offset_s,
        silent_s=(time.time_ns() - feed.last_frame_ts) / SECOND_NS,
        frames=feed.frames,
        reconnects=feed.reconnects,
        gaps=feed.gaps,
        gaps_filled=feed.gaps_filled,
        waiting_for=feed.waiting_for,
        refused=feed.refused,
        remedy=feed.remedy,
    )


def _of_all(by_name: dict[str, FeedHealth], shared: FeedHealth) -> FeedHealth:
    """Counts are added up, and the rest is the worst feed's."""
    feeds = by_name.values()
    offsets_s = [each.clock_offset_s for each in feeds if each.clock_offset_s is not None]
    return replace(
        shared,
        fault="; ".join(f"{name}: {each.fault}" for name, each in by_name.items() if each.fault) or None,
        lag_s=max((each.lag_s for each in feeds if each.lag_s is not None), default=None),
        clock_offset_s=max(offsets_s, key=abs, default=None),
        silent_s=max(each.silent_s for each in feeds),
        frames=sum(each.frames for each in feeds),
        reconnects=sum(each.reconnects for each in feeds),
        gaps=sum(each.gaps for each in feeds),
        gaps_filled=sum(each.gaps_filled for each in feeds),
        waiting_for=next((each.waiting_for for each in feeds if each.waiting_for), None),
        refused=tuple(topic for each in feeds for topic in each.refused),
        by_name=by_name,
    )

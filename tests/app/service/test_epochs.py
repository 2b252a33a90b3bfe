"""Identities and history, through copies and rollbacks of the folder and changes of features."""

import logging
import shutil
import time
from functools import partial

import pytest

from support.scripted import MS, T0_MS, frame
from support.service import distinct
from support.world import MEANS, SUMS, World
from warptape.connectors.feed.backfill import fetching
from warptape.connectors.repeats import Repeats
from warptape.kernels.features.compiler import stateful_nodes
from warptape.kernels.records import PARTIAL_TOTAL, REPAIRED
from warptape.service.epochs import booted_us
from warptape.service.recovery import ENDINGS_MAX

LONG = {"number": "size", "all": "accumulate(size)", "long": "sma(size, 100)"}
BRIEF = {"journal_size_max": 20_000, "rebuild_max": "0s"}
"""A journal that reaches back about a minute."""


@pytest.fixture
def world(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "warptape")
    return World(0, tmp_path, monkeypatch)


def consumed(world):
    """The numbers of the rows that a consumer gets."""
    repeats = Repeats()
    return [
        row["number"]
        for epoch, row in world.broker
        if repeats.are_new(0, (epoch, ""), [(row["symbol"], None, row["seq"])])[0]
    ]


def sum_up_to(number):
    """Each symbol has every third number."""
    return sum(range(int(number), 0, -3))


def assert_replay_is_live(world, replays):
    assert [distinct(rows) for rows in replays] == world.published()


def an_hour_earlier(clock, *arguments):
    return clock(*arguments) - 3600 * 10**9


def test_the_hosts_sleep_hides_no_setting_back_of_its_clock(monkeypatch):
    before_us = booted_us()
    monkeypatch.setattr(time, "monotonic_ns", partial(an_hour_earlier, time.monotonic_ns))  # it slept
    monkeypatch.setattr(time, "time_ns", partial(an_hour_earlier, time.time_ns))
    assert (before_us - booted_us()) / 1e6 == pytest.approx(3600, abs=10)


@pytest.mark.parametrize("clocks_set_back", [(), ("time_ns",), ("time_ns", "clock_gettime_ns")])
@pytest.mark.parametrize("is_copy", [False, True])
def test_a_restored_folder_gives_no_identity_twice(world, tmp_path, monkeypatch, is_copy, clocks_set_back):
    """A whole machine that is restored takes its time since booting back too, so no epoch begins."""

    async def scenario():
        await world.run(27, crash=True)
        backup = shutil.copytree(world.folder, tmp_path / "backup")
        await world.run(30)
        if is_copy:
            world.folder = backup
        else:
            world.roll_back(backup)
        for clock in clocks_set_back:
            monkeypatch.setattr(time, clock, partial(an_hour_earlier, getattr(time, clock)))
        await world.run(20)
        return await world.replay()

    replays = world.loop.play(scenario())
    assert len(replays) == 1
    begins_epoch = is_copy or clocks_set_back == ("time_ns",)
    assert len(world.published()) == 1 + begins_epoch and len(world.broker) > world.trades
    assert sorted(consumed(world)) == list(range(1, world.trades + 1))
    assert all(row["seq"] < 2**53 for _, row in world.broker)
    live = [row for _, row in world.broker]
    assert all(row in live for rows in replays for row in rows) and replays[-1][-1] == live[-1]


def test_copies_that_start_at_one_instant_have_epochs_of_their_own(world, tmp_path, monkeypatch):
    async def scenario():
        await world.run(15)
        monkeypatch.setattr(time, "time_ns", lambda now=time.time_ns(): now)  # noqa: B008
        for world.folder in [shutil.copytree(world.folder, tmp_path / name) for name in "ab"]:
            await world.run(15)

    world.loop.play(scenario())
    assert len(world.published()) == 3 and consumed(world) == list(range(1, world.trades + 1))


def test_a_clock_that_was_far_ahead_does_not_disarm_the_jump(world, tmp_path, monkeypatch, caplog):
    async def scenario():
        await world.run(5)
        with monkeypatch.context() as ahead:
            ahead.setattr(time, "time_ns", lambda now=time.time_ns: now() + 10**16)
            await world.run(5)
        await world.run(5)
        backup = shutil.copytree(world.folder, tmp_path / "backup")
        await world.run(15)
        world.roll_back(backup)
        await world.run(15)

    world.loop.play(scenario())
    assert "the host's clock has gone back" in caplog.text and len(world.published()) == 2
    assert consumed(world) == list(range(1, world.trades + 1))


def test_after_a_kill_with_a_backlog_and_a_change_replay_has_exactly_the_live_rows(world):
    async def scenario():
        world.loop.call_later(25, setattr, world, "is_broker_up", False)
        await world.run(60, SUMS, crash=True)
        before = world.trades
        world.loop.call_later(20, setattr, world, "is_broker_up", True)
        await world.run(60, MEANS)
        return before, await world.replay()

    before, replays = world.loop.play(scenario())
    assert_replay_is_live(world, replays)
    assert sorted(consumed(world)) == list(range(1, world.trades + 1))
    assert len(replays[0]) == before and len(replays[1]) > 200  # the feed was recorded while Kafka was down


def test_an_epoch_that_cannot_be_finished_is_given_up(world, caplog):
    async def scenario():
        world.loop.call_later(25, setattr, world, "is_broker_up", False)
        await world.run(60, SUMS, crash=True)
        for _ in range(ENDINGS_MAX):
            await world.run(5, MEANS, crash=True)
        world.is_broker_up = True
        await world.run(30, MEANS)
        return await world.replay()

    old, new = world.loop.play(scenario())
    assert "is left unfinished" in caplog.text and set(consumed(world)) == set(range(1, world.trades + 1))
    assert distinct(new) == world.published()[1] and old == [row for _, row in world.broker[: len(old)]]


def test_a_backlog_goes_to_a_new_epoch_if_the_same_features_are_now_laid_out_otherwise(world, monkeypatch):
    def nodes_reversed(phases):
        return stateful_nodes(phases)[::-1]

    async def scenario():
        world.loop.call_later(25, setattr, world, "is_broker_up", False)
        await world.run(60, LONG, crash=True)
        world.is_broker_up = True
        monkeypatch.setattr("warptape.kernels.features.compiler.stateful_nodes", nodes_reversed)
        await world.run(30, LONG)

    world.loop.play(scenario())
    assert set(consumed(world)) == set(range(1, world.trades + 1))
    assert all(row["all"] == sum_up_to(row["number"]) for _, row in world.broker)


def test_features_keep_a_history_that_the_journal_has_lost(world):
    async def scenario():
        await world.run(200, LONG, state=BRIEF)
        await world.run(20, {"count": "accumulate(size > 0)", "mean": "sma(size, 4)"} | LONG, state=BRIEF)
        return await world.replay()

    *_, replayed = world.loop.play(scenario())
    _, new = world.published()
    assert distinct(replayed) == new
    for row in new.values():
        assert (row["all"], row["long"]) == (sum_up_to(row["number"]), pytest.approx(row["number"] - 148.5))
        assert row["mean"] == row["number"] - 4.5
        assert row["flags"] == PARTIAL_TOTAL and row["count"] < row["number"] // 3


def test_a_rollback_of_features_gives_them_their_history(world):
    async def scenario():
        await world.run(200, LONG, state=BRIEF)
        for features in (MEANS, SUMS, LONG):
            await world.run(30, features, state={"rebuild_max": "0s"})
        return await world.replay()

    replays = world.loop.play(scenario())
    assert [distinct(rows) for rows in replays[-3:]] == world.published()[1:]
    for row in world.published()[3].values():
        assert (row["all"], row["long"]) == (sum_up_to(row["number"]), pytest.approx(row["number"] - 148.5))
        assert row["flags"] == 0


def test_damage_in_the_journals_past_spoils_only_new_features_and_part_of_a_replay(world):
    async def scenario():
        await world.run(150, LONG)
        sorted((world.folder / "journal").glob("*.journal"))[5].unlink()
        await world.run(20, LONG | {"count": "accumulate(size > 0)"})
        return await world.replay()

    old_again, new_again = world.loop.play(scenario())
    old, new = world.published()
    assert all(
        (row["all"], row["flags"]) == (sum_up_to(row["number"]), PARTIAL_TOTAL) for row in new.values()
    )
    assert distinct(new_again) == new and old_again[-100:] == list(old.values())[-100:]
    assert all(row["flags"] or row["all"] == sum_up_to(row["number"]) for row in old_again)


def test_a_replay_starts_at_the_oldest_checkpoint_if_the_journal_begins_with_its_epoch(world):
    async def scenario():
        await world.run(20, LONG)
        older_files = list((world.folder / "journal").glob("*.journal"))
        (world.folder / "journal/lock").write_text("an earlier boot")
        await world.run(35, LONG)
        for path in (*older_files, *sorted((world.folder / "checkpoints").glob("*.npz"))[:-2]):
            path.unlink()
        return await world.replay()

    (replayed,) = world.loop.play(scenario())
    assert replayed and replayed == [row for _, row in world.broker[-len(replayed) :]]


def test_new_features_of_bars_are_warmed_up_from_before_the_rebuild(world, monkeypatch):
    async def past_bars(history, symbols, bar_s, count, end_ns, over):
        starts_ms = range(end_ns // MS // 3000 * 3000 - 3000 * count, end_ns // MS - 3000, 3000)
        prices = ((start, 50 + (start - T0_MS) / 1000) for start in starts_ms)
        bars = [
            {"ev": "A", "sym": "AAA", "s": s, "e": s + 3000, "v": 1} | dict.fromkeys("ohlc", p)
            for s, p in prices
            if p > 0
        ]
        assert (symbols, bar_s) == (["AAA"], 3)
        return [frame(*bars)]

    monkeypatch.setattr(fetching, "warm_up", past_bars)
    old = {"number": "size", "closed": "close", "bars": "accumulate(close > 0)"}
    options = {"bar": "3s", "state": BRIEF, "feed": {"subscribe": "T.AAA"}}

    async def scenario():
        await world.run(200, old, **options)
        await world.run(5, old | {"long": "sma(close, 300)"}, **options)

    world.loop.play(scenario())
    for row in (row for row in world.published()[1].values() if row["symbol"] == "AAA"):
        assert row["long"] == pytest.approx(row["closed"] - 448.5) and row["flags"] == REPAIRED
        assert row["bars"] == (row["closed"] - 50) / 3

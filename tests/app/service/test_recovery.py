"""The real service through crashes, stalls and damage."""

import logging

import pytest

from support.models import lstm_model
from support.service import distinct
from support.world import MEANS, SUMS, World
from warptape.kernels.records import AFTER_GAP
from warptape.service.checkpoints import NEWEST_KEPT, OLDER_KEPT, Checkpoints


@pytest.fixture
def world(request, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "warptape")
    return World(getattr(request, "param", 0), tmp_path, monkeypatch)


def numbers_of(rows):
    return sorted(int(row["number"]) for row in rows.values())


def assert_is_unbroken(rows):
    """Each symbol has every third number, so its last five have a sum that is known."""
    for row in rows.values():
        assert row["total"] == (5 * row["number"] - 30 if row["number"] > 12 else None)


@pytest.mark.parametrize("world", range(8), indirect=True)
@pytest.mark.slow
def test_no_row_is_lost_or_changed_by_crashes_outages_and_damaged_checkpoints(world):
    async def scenario():
        for _ in range(6):
            world.is_broker_up = True
            outage = world.loop.call_later(world.draw.uniform(0, 80), setattr, world, "is_broker_up", False)
            await world.run(world.draw.uniform(0.1, 45), crash=world.draw.random() < 0.7)
            outage.cancel()
            if world.draw.random() < 0.3:
                world.damage(world.draw.choice([1, 1, 2, 100]))
        world.is_broker_up = True
        await world.run(120)
        return await world.replay()

    (replayed,) = world.loop.play(scenario())
    (rows,) = world.published()
    assert numbers_of(rows) == list(range(1, world.trades + 1))
    assert_is_unbroken(rows)
    assert distinct(replayed) == rows and len(replayed) == len(rows)


@pytest.mark.parametrize(
    ("clock", "rows_per_trade"),
    [
        ({"bar": "4 trades"}, 1 / 4),
        ({"bar": "when sum_reaches(when(size, 1), 5)"}, 1 / 5),
        ({"bar": "1s", "empty_bars": True, "when": "time_of_day() % 2"}, None),
    ],
)
@pytest.mark.slow
def test_other_clocks_go_through_crashes_and_equal_a_replay(world, clock, rows_per_trade):
    async def scenario():
        for _ in range(4):
            await world.run(world.draw.uniform(5, 35), features, crash=True, on="bar", **clock)
        await world.run(60, features, on="bar", **clock)
        return await world.replay()

    features = {"total": "sma(volume, 3)", "hourly": "today().volume"}
    (replayed,) = world.loop.play(scenario())
    (rows,) = world.published()
    assert len(rows) > 20 and distinct(replayed) == rows and len(replayed) == len(rows)
    assert not rows_per_trade or 0 <= world.trades * rows_per_trade - len(rows) < 3


def test_a_clean_stop_sends_nothing_twice(world):
    async def scenario():
        for _ in range(3):
            await world.run(25)

    world.loop.play(scenario())
    assert [row["number"] for _, row in world.broker] == list(range(1, world.trades + 1))


def test_a_damaged_newest_checkpoint_falls_back_to_the_one_before(world, caplog):
    async def scenario():
        await world.run(55)
        world.damage(1)
        earlier = sorted((world.folder / "checkpoints").glob("*.npz"))[-2]
        repeats = world.trades - world.trades_before[int(earlier.stem.partition("-")[2])]
        await world.run(5)
        return repeats

    repeats = world.loop.play(scenario())
    assert "is damaged" in caplog.text and "going on from the checkpoint" in caplog.text
    assert len(world.broker) == world.trades + repeats and 0 < repeats < world.trades / 2


@pytest.mark.parametrize("crash", [False, True])
def test_new_features_are_rebuilt_in_silence_and_begin_an_epoch(world, caplog, crash):
    async def scenario():
        await world.run(27, SUMS, crash=crash)
        await world.run(20, MEANS, crash=crash)
        await world.run(20, MEANS)
        return await world.replay(), await world.replay(MEANS)

    (old_again, new_again), (whole,) = world.loop.play(scenario())
    old, new = world.published()
    assert "rebuilding state from the journal, which reaches back to 20" in caplog.text
    assert sorted({*numbers_of(old), *numbers_of(new)}) == list(range(1, world.trades + 1))
    assert numbers_of(new)[0] > 20 and numbers_of(new)[0] == len(old) + 1
    assert all(row["mean"] == row["number"] - 4.5 for row in new.values())
    assert distinct(new_again) == new and all(distinct(whole)[key] == row for key, row in new.items())
    assert distinct(old_again) == old
    assert len(whole) == world.trades


@pytest.mark.parametrize("harm", ["reboot", "lost end"])
def test_an_epoch_begins_when_published_rows_may_not_be_made_again(world, caplog, harm):
    async def scenario():
        await world.run(35)
        if harm == "reboot":
            (world.folder / "journal/lock").write_text("an earlier boot")
        else:
            newest = max((world.folder / "journal").glob("*.journal"))
            newest.write_bytes(newest.read_bytes()[:-5])
        with pytest.raises(Exception, match="nonsense"):
            await world.run(1, {"x": "nonsense"})
        await world.run(20)

    world.loop.play(scenario())
    before, after = world.published()
    assert "a new epoch begins" in caplog.text and "rebuilding" not in caplog.text
    assert numbers_of(after)[0] > 40 and numbers_of(after)[-1] == world.trades > len(before)


def test_the_journal_is_cut_behind_a_checkpoint_where_replay_then_starts(world, caplog):
    async def scenario():
        for features in (MEANS, SUMS):
            await world.run(200, features, state={"journal_size_max": 40_000})
        await world.run(300, SUMS, state={"journal_size_max": 20_000})
        return await world.replay(), await world.replay(SUMS), await world.replay(MEANS)

    (as_recorded,), (as_asked,), (other,) = world.loop.play(scenario())
    assert sum(path.stat().st_size for path in (world.folder / "journal").iterdir()) < 23_000
    assert len(Checkpoints(world.folder).places()) <= 1 + OLDER_KEPT + NEWEST_KEPT
    assert 100 < len(as_recorded) < world.trades / 2 and as_asked == as_recorded
    assert as_recorded == [row for _, row in world.broker[-len(as_recorded) :]]
    assert other[0]["flags"] == AFTER_GAP and other[-1]["number"] == world.trades
    assert "starting at the checkpoint" in caplog.text and "starting with empty state" in caplog.text


def test_a_feature_change_replays_exactly_after_what_it_was_rebuilt_from_is_gone(world):
    async def scenario():
        await world.run(400, MEANS, state={"journal_size_max": 30_000})
        await world.run(120, SUMS, state={"journal_size_max": 30_000})
        return await world.replay()

    old, new = world.loop.play(scenario())
    assert old + new == [row for _, row in world.broker[-len(old + new) :]]
    assert distinct(new) == world.published()[1]


def test_a_stalled_broker_holds_back_checkpoints_and_the_stop_keeps_its_deadline(world, caplog):
    async def scenario():
        world.is_broker_up = False
        await world.run(100)

    world.loop.play(scenario())
    assert world.loop.time() < 120.1 and not Checkpoints(world.folder).places()
    assert "rows unsent" in caplog.text and "the next start sends them" in caplog.text


def test_a_checkpoint_that_cannot_be_written_is_reported_and_stops_nothing(world, caplog):
    world.folder.mkdir()
    (world.folder / "checkpoints").write_text("not a folder")
    world.loop.play(world.run(30))
    assert "cannot write a checkpoint" in caplog.text and len(world.broker) == world.trades


@pytest.mark.parametrize("crash", [False, True])
def test_swapped_weights_survive_a_restart_and_a_replay(world, tmp_path, caplog, crash):
    features, path = {"number": "size", "x": "size / 100"}, tmp_path / "model.onnx"
    model = {"model": path, "model_inputs": "x", "model_window": 3, "state": {"checkpoint_every": "1h"}}

    def swap_to(onnx):
        return lambda reread: (path.write_bytes(onnx), reread.set())

    async def scenario():
        path.write_bytes(lstm_model(1, seed=1))
        await world.run(5, features, during=swap_to(lstm_model(1, outputs=2)), **model)
        path.write_bytes(lstm_model(1, seed=1))
        await world.run(10, features, during=swap_to(lstm_model(1, seed=2)), crash=crash, **model)
        await world.run(20, features, **model)
        with_new = await world.replay(features, **model)
        path.write_bytes(lstm_model(1, seed=1))
        return await world.replay(), await world.replay(features, **model), with_new

    (as_recorded,), (as_begun,), (with_new,) = world.loop.play(scenario())
    (rows,) = world.published()
    assert "nothing has changed: the new model 'score' gives 2 scores" in caplog.text
    assert distinct(as_recorded) == distinct(as_begun) == rows
    agreement = [
        live["score"] == new["score"] for live, new in zip(as_recorded[6:], with_new[6:], strict=True)
    ]
    assert agreement == sorted(agreement) and 30 < agreement.count(False) < len(agreement) - 30

"""`warptape run` as a real process: signals, kills, files and a real broker."""

import csv
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pyarrow.parquet as pq
import pytest

from support.command import warptape
from support.scripted import KEY, frame, trade
from support.service import Feed, Service, distinct, read_lines
from warptape.connectors.journal.segments import is_compressed
from warptape.connectors.simulated_market.market import SimulatedMarket

TRADES = ("--on", "trade", "--subscribe", "T.*")
SUMS = ("-f", "number=size", "-f", "total=rolling_sum(size, 3)", *TRADES)
IMPATIENT = {"WARPTAPE_HEALTH__UNACKNOWLEDGED_MAX": "200ms"}


@pytest.fixture
def feed():
    with Feed() as feed:
        yield feed


@pytest.fixture
def start(feed, tmp_path):
    """Starts a service on the test's state folder, and returns it once it has subscribed."""
    with ExitStack() as stack:

        def start(*arguments, **options):
            usual = ("--state", tmp_path / "state", "--device", "cpu")
            service = stack.enter_context(Service(feed.url, *usual, *arguments, **options))
            service.wait_for(feed.has_new_subscriber)
            return service

        yield start


def trades(first, last):
    return [frame(trade(number, s=number)) for number in range(first, last + 1)]


def deliver(feed, service, frames):
    before = service.metric("feed_frames_total")
    feed.send(frames)
    service.wait_for(lambda: service.metric("feed_frames_total") >= before + len(frames))


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_stop_during_the_first_compile_does_not_wait_for_it(feed, tmp_path, number):
    with Service(feed.url, *SUMS, "--device", "cpu", XDG_CACHE_HOME=str(tmp_path)) as service:
        service.wait_for_log("using the CPU")
        service.stop(number)
        assert "stopped while compiling" in service.log


def replayed(tmp_path, *arguments):
    result = warptape("replay", tmp_path / "state", "--device", "cpu", "--out", "-", *arguments)
    return [json.loads(line) for line in result.stdout.splitlines()]


@pytest.mark.slow
def test_after_kills_the_distinct_rows_equal_a_replay_of_the_journal(feed, start, tmp_path):
    market, out = SimulatedMarket(50, seed=1), tmp_path / "rows.jsonl"
    for _ in range(2):
        service = start("--out", out, "--bar", "1s", WARPTAPE_STATE__CHECKPOINT_EVERY="100ms")
        saved = set(tmp_path.glob("state/checkpoints/*.npz"))
        deliver(feed, service, market.frames(500))
        service.wait_for(lambda: set(tmp_path.glob("state/checkpoints/*.npz")) - saved)  # noqa: B023
        deliver(feed, service, market.frames(100))
        feed.send(market.frames(500))
        service.kill()
    with out.open("a") as file:
        file.write('{"symbol":"a line that the kill cut sh')
    assert "going on from the checkpoint" in start("--out", out, "--bar", "1s").stop()
    rows = replayed(tmp_path)
    assert len(rows) > 1500 and distinct(read_lines(out)) == distinct(rows)


def test_sigterm_drains_and_keeps_a_bar_open_for_the_next_run(feed, start, tmp_path):
    bars = ("-f", "volume_=volume", *TRADES, "--on", "bar", "--bar", "1h", "--out", tmp_path / "bars.csv")
    service = start(*bars, "--report", tmp_path / "report.json")
    deliver(feed, service, [*trades(1, 2), frame(trade(3601, s=10), trade(3610, s=10))])
    service.stop()
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["events"], report["rows"], report["latency_us"]["total"]["count"]) == (4, 1, 4)
    assert [row["volume_"] for row in replayed(tmp_path)] == [3]

    service = start(*bars)
    deliver(feed, service, [frame(trade(3620, s=5), trade(7210), trade(7211))])
    service.stop(signal.SIGINT)
    with (tmp_path / "bars.csv").open() as file:
        assert [float(row["volume_"]) for row in csv.DictReader(file)] == [3, 25]


@pytest.mark.slow
def test_nothing_is_compiled_or_loaded_after_the_feed_is_joined(feed, start, broker, topic, tmp_path):
    spy = """if True:
        import logging, numba.core.event, warptape.cli
        class Spy(numba.core.event.Listener):
            on_start = on_end = lambda *_: logging.getLogger("warptape").info("numba is at work")
        numba.core.event.register("numba:compiler_lock", Spy())
        warptape.cli.main()
    """
    arguments = ("-c", "demo", "--subscribe", "T.*,Q.*", "--kafka", broker.address, "--topic", topic)
    service = start(*arguments, "--out", tmp_path / "rows.csv", command=[sys.executable, "-c", spy])
    deliver(feed, service, [*SimulatedMarket(5).frames(2000), b"[{", frame(trade(99_999), trade(1))])
    before, _, after = service.stop().partition("streaming from")
    assert "numba is at work" in before and "numba is at work" not in after


def test_a_refused_key_ends_the_run_with_the_servers_message(feed):
    with Service(feed.url, *SUMS, POLYGON_API_KEY=f"not-{KEY}") as service:
        assert "no such key" in service.wait(status=1)


@pytest.mark.slow
def test_parquet_rows_outlive_a_kill_and_a_restart(feed, start, tmp_path):
    arguments = (*SUMS, "--out", tmp_path / "rows.parquet")
    service = start(*arguments, WARPTAPE_STATE__PARQUET_EVERY="100ms")
    deliver(feed, service, trades(1, 10))
    service.wait_for(lambda: list(tmp_path.glob("state/checkpoints/*.npz")))
    service.kill()
    for first, end in ((11, Service.kill), (21, Service.stop)):
        deliver(feed, service := start(*arguments), trades(first, first + 9))
        end(service)
    rows = [row for path in tmp_path.glob("rows*.parquet") for row in pq.read_table(path).to_pylist()]
    assert sorted(row["number"] for row in distinct(rows).values()) == list(range(1, 31))


@pytest.mark.slow
def test_new_features_wait_for_the_folder_set_the_old_file_aside_and_replay_with_it(feed, start, tmp_path):
    out, means = tmp_path / "rows.jsonl", ("-f", "mean=sma(size, 5)", *TRADES)
    deliver(feed, service := start(*SUMS, "--out", out), trades(1, 2))
    with Service(feed.url, *means, "--state", tmp_path / "state", "--out", out) as second:
        assert "is in use by another warptape process" in second.wait(status=1)
    deliver(feed, service, trades(3, 5))
    service.stop()
    assert [row["total"] for row in read_lines(out)] == [None, None, 6, 9, 12]
    deliver(feed, service := start(*means, "--out", out), trades(6, 10))
    assert "rebuilding state from the journal" in service.stop()
    assert [row["mean"] for row in read_lines(out)] == [4, 5, 6, 7, 8]
    live_rows = read_lines(tmp_path / "rows.0001.jsonl") + read_lines(out)
    assert replayed(tmp_path, "--report", tmp_path / "report.json") == live_rows
    assert json.loads((tmp_path / "report.json").read_text())["rows"] == 10
    warptape("replay", tmp_path / "state/journal", "--out", tmp_path / "again.parquet")
    assert [pq.read_table(path).num_rows for path in tmp_path.glob("again*.parquet")] == [5, 5]


def test_sighup_changes_the_subscriptions_and_survives_a_bad_file(feed, start, tmp_path):
    config = tmp_path / "live.toml"
    config.write_text("subscribe = 'T.AAA,T.BBB'\n[features]\nx = 'price'")
    service = start("-c", config)
    config.write_text("subscribe = ")
    service.process.send_signal(signal.SIGHUP)
    service.wait_for_log("nothing has changed")
    config.write_text("subscribe = 'T.AAA,Q.CCC'\ngrace = '1s'\n[features]\nx = 'price'")
    service.process.send_signal(signal.SIGHUP)
    service.wait_for(lambda: len(feed.requests) == 3)
    assert sorted(feed.requests[1:]) == [("subscribe", ["Q.CCC"]), ("unsubscribe", ["T.BBB"])]
    assert "the change to grace needs a restart" in service.stop()


@pytest.mark.slow
def test_a_stalled_reader_costs_no_memory_and_no_row(feed, start, tmp_path):
    market = SimulatedMarket(50, seed=2)
    arguments = ("-f", "x=ema(mid, range(2, 18))", "--subscribe", "T.*,Q.*", "--on", "event", "--out", "-")
    service = start(*arguments, stdout=subprocess.PIPE, WARPTAPE_STATE__DRAIN_MAX="2s", **IMPATIENT)

    def memory_after(frames):
        """The frames are sent 100 as one, which is quicker."""
        small = market.frames(frames)
        joined = (b",".join(each[1:-1] for each in small[at : at + 100]) for at in range(0, frames, 100))
        deliver(feed, service, [b"[%b]" % each for each in joined])
        return psutil.Process(service.process.pid).memory_info().rss

    full = memory_after(80_000)
    service.wait_for(lambda: "not taking rows" in service.get("/readyz"))
    assert memory_after(80_000) - full < 25e6, "80,000 frames are 70 MB"
    assert "the next start sends them" in service.stop()
    service.process.stdout.close()

    service = start(*arguments[:-1], "none", "--report", tmp_path / "report.json")
    service.wait_for(lambda: not service.metric("journal_backlog_bytes"))
    service.stop()
    assert json.loads((tmp_path / "report.json").read_text())["rows"] == 160_000 * 7


def test_rows_wait_in_the_journal_through_broker_outages(feed, start, own_broker, topic, tmp_path):
    arguments = (*SUMS, "--kafka", own_broker.address, "--topic", topic)
    service = start(*arguments, WARPTAPE_STATE__DRAIN_MAX="3s", **IMPATIENT)
    deliver(feed, service, trades(1, 100))
    own_broker.kill()
    deliver(feed, service, trades(101, 200))
    service.wait_for(lambda: "not taking rows" in service.get("/readyz"))
    own_broker.start()
    service.wait_for(lambda: not service.metric("unacknowledged_rows"))
    own_broker.pause()
    deliver(feed, service, trades(201, 300))
    assert "100 rows unsent" in service.stop()
    own_broker.resume()
    start(*arguments).stop()
    messages = own_broker.messages(topic)
    rows = distinct(json.loads(message.value) for message in messages)
    assert [row["number"] for row in rows.values()] == list(range(1, 301))
    assert len({dict(message.headers)["epoch"] for message in messages}) == 1


@pytest.mark.slow
def test_a_service_that_spins_for_ever_on_one_core_still_answers_and_stops(feed, start, tmp_path):
    usual = os.sched_getaffinity(0)
    waiting = {"WARPTAPE_FEED__SPIN": "always", "WARPTAPE_FEED__CORES": str(max(usual))}
    service = start(*SUMS, "--out", tmp_path / "rows.jsonl", **waiting)
    deliver(feed, service, trades(1, 5))
    process = psutil.Process(service.process.pid)
    others = [thread.id for thread in process.threads() if thread.id != process.pid]
    assert os.sched_getaffinity(process.pid) == {max(usual)}
    service.wait_for(lambda: all(os.sched_getaffinity(thread) == usual for thread in others))
    service.stop()
    assert [row["number"] for row in read_lines(tmp_path / "rows.jsonl")] == [1, 2, 3, 4, 5]


def test_a_core_that_is_not_there_ends_the_run_before_it_joins_the_feed(feed):
    with Service(feed.url, *SUMS, WARPTAPE_FEED__CORES="60000") as service:
        assert "core 60000 is not available" in service.wait(status=1) and not feed.requests


@pytest.mark.slow
def test_a_live_folder_replays_whole_while_its_files_are_sealed(feed, start, tmp_path):
    small_files = """if True:
        import functools, warptape.cli, warptape.service.live as live
        live.Journal = functools.partial(live.Journal, segment_bytes=2000)
        warptape.cli.main()
    """
    service = start(*SUMS, "--out", "none", command=[sys.executable, "-c", small_files])
    deliver(feed, service, trades(1, 1))
    with ThreadPoolExecutor(1) as pool:
        replaying, count = pool.submit(replayed, tmp_path), 1
        while not replaying.done():
            deliver(feed, service, trades(count + 1, count + 20))
            count += 20
    service.stop()
    rows = replayed(tmp_path)
    assert [row["number"] for row in rows] == list(range(1, count + 1))
    assert (early := replaying.result()) and early == rows[: len(early)]
    *finished, _ = sorted(tmp_path.glob("state/journal/*.journal"))
    assert is_compressed(finished[0])

"""`--out shm://NAME`, through the commands."""

import json

import pyarrow.parquet as pq
import pytest

from support.command import warptape
from support.rings import dicts_of, ring_name
from support.scripted import frame, trade
from support.service import Feed, Service, distinct
from warptape import RingReader, WarptapeError
from warptape.build import check_destinations
from warptape.settings import load_settings

TWO_OUTPUTS = """
on = "trade"
features = { trend = "ema(price, 5)" }
[outputs.minutes]
on = "bar"
dtype = "float32"
features = { mean = "sma(close, 3)" }
"""


@pytest.fixture
def name():
    with ring_name() as name:
        yield name


@pytest.fixture
def config(tmp_path):
    (tmp_path / "two.toml").write_text(TWO_OUTPUTS)
    return tmp_path / "two.toml"


def everything_in(name, on_bars=False):
    return dicts_of(RingReader(name, start="oldest", follow=False), on_bars)


def test_a_replay_gives_each_outputs_ring_the_rows_of_its_file(tmp_path, name, config):
    lines = (f"{'ABC'[n % 3]},{1773151200 + 7 * n},{100 + n % 11},{1 + n % 4}\n" for n in range(900))
    (tmp_path / "trades.csv").write_text("symbol,timestamp,price,size\n" + "".join(lines))
    for out in ("rows.parquet", f"shm://{name}?size=1MB"):
        warptape("replay", "trades.csv", "-c", config, "--device", "cpu", "--out", out, cwd=tmp_path)
    for part in ("", ".minutes"):
        rows = pq.read_table(tmp_path / f"rows{part}.parquet").to_pylist()
        assert rows and everything_in(name + part, on_bars=bool(part)) == rows


@pytest.mark.slow
def test_a_reader_follows_a_live_run_through_a_kill(tmp_path, name):
    state, reader, rows = tmp_path / "state", RingReader(name), []
    options = ("-f", "total=rolling_sum(size, 3)", "--on", "trade", "--subscribe", "T.*", "--device", "cpu")
    with Feed() as feed:
        for run, ending in enumerate(("died", "stopped")):
            with Service(feed.url, *options, "--state", state, "--out", f"shm://{name}") as service:
                service.wait_for(feed.has_new_subscriber)
                feed.send([frame(trade(n, s=n)) for n in range(50 * run + 1, 50 * run + 51)])
                batches = []
                while len({row["seq"] for row in rows}) < 50 * (run + 1):
                    batches.append(reader.read(120))
                    rows += dicts_of(batches[-1:])
                assert batches[0].restarted == bool(run) and reader.state == "running"
                service.kill() if ending == "died" else service.stop()
            assert reader.state == ending
    replayed = warptape("replay", state, "--out", "-").stdout
    assert list(distinct(rows).values()) == [json.loads(line) for line in replayed.splitlines()]


def test_the_demo_writes_a_ring(name):
    options = ("--seconds", 1, "--rate", 500, "--http", "off", "--on", "trade", "-f", "last=price")
    warptape("demo", *options, "--out", f"shm://{name}")
    assert everything_in(name)[-1]["last"] > 0


@pytest.mark.parametrize(
    "out",
    [
        *("shm://", "shm://a/b", "shm://../a", "shm://.a", "shm://é", "shm://a\n", "shm:/a", "SHM://a"),
        *("shm://" + "a" * 201, "shm://a?", "shm://a?rows=5", "shm://a?size=big", "shm://a?size=0"),
        *("shm://a?size=-1MB", "shm://a?size=9PB", "shm://a?size=1MB&x=1", "shm://a?size=" + "9" * 400),
    ],
)
def test_a_bad_address_is_refused(out):
    with pytest.raises(WarptapeError, match=r"--out.*shm://NAME"):
        load_settings("stocks", out=out)


def test_a_ring_is_not_relative_to_the_file_and_is_not_shared(config):
    config.write_text(f'out = "shm://a?size=1MB"\n{TWO_OUTPUTS}')
    outs = [output.out for output in load_settings(config).all_outputs().values()]
    assert outs == ["shm://a?size=1MB", "shm://a.minutes?size=1MB"]
    config.write_text(config.read_text() + 'out = "shm://a"\n')
    with pytest.raises(WarptapeError, match="shm://a is both the output 'features' and the output 'minutes'"):
        check_destinations(load_settings(config))

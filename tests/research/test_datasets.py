import threading
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import warptape
from support.backtests import FIRST_MINUTE_S, random_bars
from support.command import warptape as command
from support.scripted import frame, trade
from warptape import WarptapeError
from warptape.research import datasets, recorded_data
from warptape.research.datasets import Dataset
from warptape.research.labels import labeller
from warptape.research.labels.labeller import Labeller
from warptape.researching import open_dataset
from warptape.settings import load_settings

SECOND = 10**9


def trades(count=3000):
    random = np.random.default_rng(5)
    ts = FIRST_MINUTE_S * SECOND + random.integers(0, 8, count).cumsum() * SECOND // 2
    return pa.table(
        {
            "symbol": random.choice(["A", "B", "C"], count, p=[0.7, 0.29, 0.01]),
            "timestamp": ts,
            "price": (100 + random.normal(0, 0.01, count).cumsum()).round(2),
            "size": np.ones(count),
        }
    )


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(recorded_data, "BLOCK_EVENTS", 100)
    monkeypatch.setattr(datasets, "GROUP_BYTES", 1)


@pytest.mark.parametrize("options", [{"on": "trade"}, {"on": "bar"}, {"on": "trade", "conflate": "10s"}])
def test_a_dataset_has_the_rows_of_a_replay_and_says_when_each_became_known(small_blocks, options):
    data, features = trades(), {"trend": "ema(price, 5)"}
    rows = warptape.dataset(data, features, {"soon": "forward_return(price, '45s')"}, **options).read_all()
    assert rows.drop_columns(["known_ts", "soon"]) == warptape.replay(data, features, **options)
    assert warptape.dataset(data, features, **options).read_all() == rows.drop_columns(["known_ts", "soon"])

    times = data["timestamp"].to_pylist()
    for ts, known_ts in zip(rows["ts"].to_pylist(), rows["known_ts"].to_pylist(), strict=True):
        if options["on"] == "bar":  # it closes on the first trade that is past its end and the grace
            assert known_ts == next(
                (later for later in times if later >= ts + 2 * SECOND), max(times[-1], ts)
            )
        else:
            assert known_ts == ((ts // SECOND // 10 * 10 + 12) * SECOND if "conflate" in options else ts)


def test_only_a_horizon_of_rows_is_held(small_blocks, monkeypatch):
    held, release = [], Labeller.release

    def watched(self, *arguments, **keywords):
        held.append(self.waiting_bytes + sum(each.nbytes for each in self.series.values()))
        return release(self, *arguments, **keywords)

    monkeypatch.setattr(Labeller, "release", watched)
    rows = warptape.dataset(trades(20_000), {"p": "price"}, {"next": "forward_return(p, '1m')"}).read_all()
    assert max(held) < rows.nbytes / 25


EVERY_KIND = {
    "soon": "side * forward_return(price, '45s')",
    "total": "forward_sum(price, 7)",
    "swing": "forward_volatility(price, '2m', delay=1)",
    "top": "forward_max(close, '5m')",
    "exit": "triple_barrier(price, '1m', 2e-4)",
    "other": "forward_diff(price['B'], '10s')",
}


def dataset_of(table, wanted, threads, **options):
    features = {"trend": "ema(price, 5)"}
    settings = load_settings(features=features, labels=wanted, threads=threads, device="cpu", **options)
    return open_dataset([table], settings)


@pytest.mark.parametrize("wanted", [EVERY_KIND, {}])
def test_the_file_is_the_same_for_any_number_of_threads(small_blocks, monkeypatch, tmp_path, wanted):
    monkeypatch.setattr(labeller, "SHARE_ROWS_MIN", 20)
    table = trades()
    delays_ns = np.random.default_rng(1).choice([0, SECOND, 300 * SECOND], len(table), p=[0.8, 0.18, 0.02])
    table = table.append_column("received_ts", pa.array(table["timestamp"].to_numpy() + delays_ns))
    for threads in (1, 2, 7):
        assert dataset_of(table, wanted, threads).write(tmp_path / f"{threads}.parquet") == len(table)
    assert len({path.read_bytes() for path in tmp_path.iterdir()}) == 1


def test_labels_are_the_same_to_the_bit_in_any_batches(monkeypatch):
    whole = pa.Table.from_batches(dataset_of(trades(), EVERY_KIND, 1).batches())
    monkeypatch.setattr(recorded_data, "BLOCK_EVENTS", 37)
    monkeypatch.setattr(datasets, "GROUP_BYTES", 1)
    monkeypatch.setattr(labeller, "SHARE_ROWS_MIN", 20)
    assert pa.Table.from_batches(dataset_of(trades(), EVERY_KIND, 4).batches()) == whole


def with_a_lagging_symbol(lags_ns):
    """In order of arrival."""
    table = trades()
    is_lagging = np.array(table["symbol"].to_pylist()) == "B"
    arrivals = table["timestamp"].to_numpy() + is_lagging * lags_ns
    return table.append_column("received_ts", pa.array(arrivals)).sort_by("received_ts")


def test_labels_wait_for_a_symbol_that_lags_by_more_than_the_grace(small_blocks, caplog):
    wanted, order = {"y": "forward_return(price, '10s')"}, [("symbol", "ascending"), ("seq", "ascending")]
    lagging, prompt = (
        pa.Table.from_batches(dataset_of(table, wanted, 2).batches()).sort_by(order)
        for table in (with_a_lagging_symbol(25 * SECOND), trades())
    )
    assert lagging["y"] == prompt["y"] and lagging["flags"] != prompt["flags"]
    assert "late_for_labels" not in caplog.text


def test_events_too_late_for_labels_are_counted_and_batches_change_nothing(monkeypatch, caplog):
    monkeypatch.setattr(datasets, "_BLOCK_BYTES_MAX", 30_000)
    monkeypatch.setattr(datasets, "GROUP_BYTES", 1)
    table, wanted = with_a_lagging_symbol(500 * SECOND), {"y": "forward_return(price, '10s')"}
    large = pa.Table.from_batches(dataset_of(table, wanted, 2).batches())
    monkeypatch.setattr("warptape.stream.engine._RECORDING_BATCH", (7, 7))
    assert pa.Table.from_batches(dataset_of(table, wanted, 2).batches()) == large
    assert "came after labels that may need it" in caplog.text


def test_rows_that_are_released_at_once_are_written_in_groups_of_bounded_size(monkeypatch, tmp_path):
    monkeypatch.setattr(datasets, "ROW_GROUP_BYTES", 1 << 15)
    dataset = dataset_of(trades(), {"y": "forward_return(price, '1h')"}, 2)
    dataset.write(path := tmp_path / "rows.parquet")
    file = pq.ParquetFile(path)
    assert file.read() == pa.Table.from_batches(dataset.batches())
    assert all(file.read_row_group(at).nbytes <= 1 << 15 for at in range(file.num_row_groups))


def stages_running():
    stages = ("arrow", "labels", "horizons")
    return [thread.name for thread in threading.enumerate() if thread.name.startswith(stages)]


@pytest.mark.parametrize(
    ("owner", "name", "failure"),
    [
        (Dataset, "_own_events", KeyboardInterrupt),
        (datasets, "to_arrow", MemoryError),
        (Labeller, "add", WarptapeError),
        (labeller, "call_values", WarptapeError),
        (datasets.ParquetGroups, "add", OSError),
    ],
)
def test_a_failure_in_any_stage_stops_them_all(small_blocks, monkeypatch, tmp_path, owner, name, failure):
    calls, work = [], getattr(owner, name)

    def failing(*arguments):
        calls.append(name)
        if len(calls) > 5:
            raise failure("on purpose")
        return work(*arguments)

    monkeypatch.setattr(labeller, "SHARE_ROWS_MIN", 20)
    monkeypatch.setattr(owner, name, failing)
    with pytest.raises(failure, match="on purpose"):
        dataset_of(trades(20_000), {"y": "forward_return(price, '5s')"}, 4).write(tmp_path / "rows.parquet")
    assert len(calls) < 40 and not stages_running() and not [*tmp_path.iterdir()]


def test_a_reader_that_stops_early_leaves_no_stage_running(small_blocks):
    batches = dataset_of(trades(), {"y": "forward_return(price, '5s')"}, 4).batches()
    next(batches), next(batches)
    assert stages_running()
    batches.close()
    assert not stages_running()


@pytest.mark.slow
def test_the_command_writes_labels_and_a_live_run_refuses_them(tmp_path):
    pq.write_table(bars := random_bars(), tmp_path / "bars.parquet")
    (tmp_path / "c.toml").write_text(
        "[features]\nx = 'close'\n[labels]\nnext = \"forward_return(close, '1m')\""
    )
    command("dataset", "bars.parquet", "-c", "c.toml", "--out", "rows.parquet", cwd=tmp_path)
    closes = bars["close"].to_numpy()
    assert pq.read_table(tmp_path / "rows.parquet")["next"].to_pylist() == [
        *np.diff(closes) / closes[:-1],
        None,
    ]
    live = ["--subscribe", "T.A", "--url", "ws://127.0.0.1:1/stocks", "--http", "off", "--state", "state"]
    refusal = command("run", "-c", "c.toml", *live, cwd=tmp_path, status=1, POLYGON_API_KEY="key")
    assert "[labels] look ahead" in refusal.stderr


@pytest.mark.parametrize(
    ("features", "wanted", "message"),
    [
        ({"x": "forward_return(price, '1m')"}, {}, "cannot look ahead"),
        ({"x": "price + y"}, {"y": "forward_return(price, '1m')"}, "'y' is not an input"),
        ({"x": "price"}, {"y": "forward_return(price)"}, "label y: missing .*'horizon'; call it as"),
        ({"x": "price"}, {"y": "forward_return(price, '1m', lag=2)"}, "label y: .*'lag'; call it as"),
        ({"x": "price"}, {"y": "forward_return(price, -1)"}, "label y: a horizon or a delay is a duration"),
        ({"x": "price"}, {"y": "forward_return(price, '1 day')"}, "label y: '1 day' is not a duration"),
        ({"x": "price"}, {"y": "forward_return(price, 0)"}, "a horizon above zero"),
        ({"x": "price"}, {"y": "forward_return(2, '1m')"}, "a series that moves"),
        ({"x": "price"}, {"y": "forward_retrun(price, 1)"}, "did you mean 'forward_return'"),
        ({"x": "price"}, {"y": "price + 1"}, "label y: it does not look ahead"),
        ({"x": "price"}, {"y": "ema(forward_return(price, 1), 3)"}, "label y: only arithmetic"),
        ({"x": "price"}, {"y": "forward_max(forward_return(price, 1), 3)"}, "looks ahead already"),
        ({"x": "price"}, {"y": "triple_barrier(price, 9, -0.1)"}, "a barrier is a return above zero"),
        ({"x": "price"}, {"y": "z + forward_sum(size, 1)", "z": "y"}, "depends on itself"),
        (
            {"x": "triple_barrier(price, 9, 0.1)"},
            {"y": "forward_sum(size, 1)"},
            "feature x: .*not a function",
        ),
        ({"x": "y_1"}, {"y": "forward_sum(size, [1, 2])"}, "'y_1' is not an input"),
        ({"y_1": "price"}, {"y": "forward_sum(size, [1, 2])"}, "y_1: rows already have a column"),
        ({"x": "price"}, {"x": "forward_return(price, '1m')"}, "already have a column"),
    ],
)
def test_mistakes_are_named(features, wanted, message):
    with pytest.raises(WarptapeError, match=message):
        warptape.dataset(trades(10), features, wanted)


def test_another_shards_trade_closes_a_bar_as_it_does_in_one_process(tmp_path):
    frames = [
        frame(trade(second, symbol)) for second, symbol in ((1, "AAA"), (60, "BBB"), (59, "AAA"), (61, "AAA"))
    ]
    (tmp_path / "frames.jsonl").write_bytes(b"\n".join(frames))
    settings = load_settings(features={"traded": "volume"}, on="bar", grace="0s", device="cpu")
    whole = open_dataset([tmp_path / "frames.jsonl"], settings)
    for dataset in (whole, replace(whole, shards=2)):
        rows = [row for batch in dataset.batches() for row in batch.to_pylist() if row["symbol"] == "AAA"]
        assert [row["traded"] for row in rows] == [100, 100]

"""Threads change no row, and `--device auto` judges a recording by its own events."""

import itertools
import logging
import multiprocessing
import random
import resource
import signal
import threading
import time
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import csv, parquet

import warptape
from support.command import wait_until
from support.events import GPU, assert_same_rows, collect, feature_set, new_engine, random_market
from support.formulas import random_formula
from support.models import lstm_model
from warptape.connectors.files.replay import open_files
from warptape.connectors.files.tables.events import TableEvents
from warptape.kernels.cpu import backend
from warptape.kernels.cpu.share import deal
from warptape.kernels.errors import WarptapeError
from warptape.kernels.records import ALL_INSTRUMENTS, CROSSED, GAP, LEVEL, TRADE
from warptape.researching import open_dataset
from warptape.settings import load_settings
from warptape.stream import trial
from warptape.stream.instruments import Instruments
from warptape.stream.rejects import Rejects

FEATURES = {"trend": "ema(price, 20)", "recent": "rolling_sum(size, '2s')", "gap": "mid - mid['S0']"}


@pytest.fixture(autouse=True)
def small_shares(monkeypatch):
    monkeypatch.setattr(backend, "SHARE_OPERATIONS_MIN", 1)
    monkeypatch.setattr(backend, "SHARE_STEPS_MIN", 4)
    monkeypatch.setattr("warptape.stream.results.BESIDE_BYTES_MIN", 1)


def market(count, symbols=40):
    random = np.random.default_rng(0)
    heads = {
        "symbol": np.char.add("S", (symbols * random.random(count) ** 3).astype(int).astype(str)),
        "ts": 1_773_151_200_000 + random.integers(0, 3, count).cumsum(),
    }
    prices = random.normal(50, 1, count).round(2)
    trades = pa.table(
        heads | {"price": np.where(np.arange(count) % 999, prices, np.nan), "size": prices // 1}
    )
    quotes = pa.table(
        heads | {"bid": prices - 1, "bid_size": prices // 2, "ask": prices, "ask_size": prices // 3}
    )
    return trades, quotes


@pytest.mark.parametrize("seed", range(4))
def test_random_features_have_the_same_bits_on_any_number_of_threads(seed):
    rng = random.Random(seed)
    formulas = {f"f{number}": random_formula(rng, 3, smooth_only=False) for number in range(12)}
    features = feature_set(formulas | {"deep": "depth(BID, 3)"}, bar="5s")
    events = random_market(seed, 3000)
    alone = collect(new_engine(features), events)
    for threads in (2, 7):
        engine = new_engine(features, threads=threads, batch_max=500)
        assert_same_rows(collect(engine, events), alone)
        assert len(engine._backend._shares) > 1


@pytest.mark.parametrize("device", ["cpu", "emulated", GPU])
@pytest.mark.parametrize("options", [{}, {"conflate": "3s"}, {"on": "bar"}], ids=str)
def test_a_batch_that_is_planned_while_the_last_is_run_gives_the_same_rows(device, options, monkeypatch):
    """A gap, which stops that for a while, and books, some of them crossed, come in mid-stream."""
    monkeypatch.setattr("warptape.kernels.gpu.backend.FEW_STEPS", 10)
    formulas = {"trend": "ema(price, 20)", "recent": "rolling_sum(size, '2s')", "calm": "std(mid, 5) / close"}
    features, events = feature_set(formulas, bar="5s", **options), random_market(1, 6000)
    events = events[(events["kind"] != LEVEL) | (np.arange(len(events)) > 0.3 * len(events))]
    gap = events[(place := len(events) * 4 // 5) :][:1].copy()
    gap[["kind", "instrument", "flags", "detail"]] = GAP, ALL_INSTRUMENTS, 0, 0
    events = np.insert(events, place, gap)
    engine = new_engine(features, device=device, threads=3, batch_max=100)
    sides, run = set(), engine._run_features
    engine._run_features = lambda *arguments: sides.add(arguments[-1]) or run(*arguments)
    expected = collect(new_engine(features), events)
    monkeypatch.setattr("warptape.stream.sequencer.sequencer._MANY_STEPS", 0)
    assert_same_rows(collect(engine, events), expected)
    assert sides == {0, 1} and (expected["flags"] & CROSSED).any()


def test_threads_share_the_pool_of_windows_without_losing_its_blocks():
    names = [f"S{number}" for number in range(60)]
    features = feature_set({f"w{n}": f"rolling_median(price, '{n}s')" for n in (1, 2, 3)}, on="trade")
    events = random_market(0, 400)
    trades = np.resize(events[events["kind"] == TRADE][:1], 200_000)
    draws = np.random.default_rng(0)
    trades["instrument"], trades["values"][:, 0] = (
        draws.integers(60, size=len(trades)),
        draws.random(len(trades)),
    )
    trades["ts"] += np.where(
        np.arange(len(trades)) % 4000, 1000, 5 * 10**9
    ).cumsum()  # windows fill and empty
    engines = [new_engine(features, names, threads=threads) for threads in (1, 6)]
    assert_same_rows(*(collect(engine, trades) for engine in engines))
    alone, shared = (engine.snapshot_bytes() for engine in engines)
    assert shared < 2 * alone


@pytest.mark.parametrize(
    ("counts", "expected"),
    [([5, 5, 5, 5], [0, 1, 2, 3, 4]), ([90, 1, 1, 0], [0, 1, 2, 4]), ([0, 7, 0], [0, 3])],
)
def test_instruments_are_dealt_evenly_and_no_share_is_empty(counts, expected):
    edges = np.zeros(5, np.int64)
    shares = deal(np.repeat(np.arange(len(counts), dtype=np.int32), counts), len(counts), edges)
    assert edges[: shares + 1].tolist() == expected


@pytest.mark.parametrize("limits", [{}, {"instruments": 30}])
def test_files_give_the_same_rows_and_rejects_and_leave_no_thread(tmp_path, limits):
    trades, quotes = market(150_000)
    csv.write_csv(trades, tmp_path / "trades.csv")
    parquet.write_table(quotes, tmp_path / "quotes.parquet", row_group_size=40_000)
    before = set(threading.enumerate())
    alone, shared = (warptape.replay(tmp_path, FEATURES, threads=count, limits=limits) for count in (1, 4))
    assert alone.equals(shared, check_metadata=True) and b"bad_price" in alone.schema.metadata[b"warptape"]
    wait_until(lambda: set(threading.enumerate()) <= before, 10)


def test_a_stream_works_in_a_fork_and_its_threads_end_when_it_is_closed():
    first, second = (trades := market(20_000)[0])[:10_000], trades[10_000:]
    before = set(threading.enumerate())
    with warptape.FeatureStream(FEATURES, threads=3, device="cpu") as stream:
        stream.feed(first)
        assert set(threading.enumerate()) - before
        child = multiprocessing.get_context("fork").Process(target=stream.feed, args=(second,), daemon=True)
        child.start()
        child.join(30)
        child.kill()
        assert child.exitcode == 0
    wait_until(lambda: set(threading.enumerate()) <= before, 10)


def test_a_stream_that_is_interrupted_between_batches_does_not_go_on_with_a_stale_plan(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    trades = market(2000)[0]
    stream = warptape.FeatureStream({"trend": "ema(price, 20)"}, threads=3, max_batch=100, device="cpu")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("warptape.api.row_tables.RowTables.add", interrupt)
        stream.feed(trades[:1000])
    with pytest.raises(WarptapeError, match="make a new FeatureStream"):
        stream.feed(trades[1000:])


def test_ctrl_c_does_not_wait_for_a_sort(monkeypatch):
    monkeypatch.setattr("warptape.connectors.files.tables.table.BLOCK_EVENTS", 1000)
    read, blocks = [], TableEvents.blocks

    def slowly(*arguments):
        for block in blocks(*arguments):
            read.append(block)
            if len(read) == 2:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.05)
            yield block

    monkeypatch.setattr(TableEvents, "blocks", slowly)
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        warptape.replay(market(100_000)[0].sort_by("price"), FEATURES, threads=2, device="cpu")
    signal.signal(signal.SIGINT, earlier)
    assert len(read) < 50


def test_a_small_batch_is_read_without_a_thread(tmp_path, monkeypatch):
    trades, quotes = market(200)
    csv.write_csv(trades[100:], tmp_path / "later.csv")
    monkeypatch.setattr("warptape.connectors.files.ahead.ThreadPoolExecutor", None)
    with warptape.FeatureStream(FEATURES, on="trade", threads=4) as stream:
        assert (
            len(stream.feed([trades[:100], quotes[:100]])) + len(stream.feed(tmp_path / "later.csv")) == 199
        )


def test_a_training_set_that_does_not_fit_is_named_and_the_earlier_one_is_kept(tmp_path):
    parquet.write_table(market(50_000)[0], trades := tmp_path / "trades.parquet")
    training_set = open_dataset([trades], load_settings(features=FEATURES, on="trade", threads=3))
    training_set.write(out := tmp_path / "set.parquet")
    earlier, limits = out.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(earlier) // 2, limits[1]))
    try:
        with pytest.raises(WarptapeError, match=r"cannot write .*set\.parquet: file too large"):
            training_set.write(out)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert out.read_bytes() == earlier and set(tmp_path.iterdir()) == {trades, out}


def test_a_recording_takes_the_cores_of_its_quota(monkeypatch):
    for cores, expected in ((0.5, 1), (3.5, 3), (200, 32)):
        monkeypatch.setattr("warptape.settings.root.usable_cores", lambda cores=cores: cores)
        assert load_settings().recording_threads == expected
    assert load_settings(threads=64).recording_threads == 64


@pytest.mark.parametrize(
    ("places", "is_declared", "is_surveyed"),
    [
        (np.arange(1000), True, False),
        (np.arange(1000), False, False),
        (np.roll(np.arange(1000), 500), True, True),  # each row group is sorted, but the groups are not
        (np.r_[:700, 701, 700, 702:1000], False, True),
    ],
)
def test_a_parquet_file_in_order_needs_no_survey(tmp_path, monkeypatch, places, is_declared, is_surveyed):
    trades = market(1000)[0].set_column(1, "ts", [1_773_151_200_000 + np.arange(1000)])
    order = [parquet.SortingColumn(1)] if is_declared else None
    parquet.write_table(trades.take(places), tmp_path / "t.parquet", 250, sorting_columns=order)
    expected, surveys, times = warptape.replay(trades, {"p": "price"}), [], TableEvents.times
    monkeypatch.setattr(TableEvents, "times", lambda self: surveys.append(self) or times(self))
    assert warptape.replay(tmp_path, {"p": "price"}, threads=3) == expected and bool(surveys) == is_surveyed


def test_large_batches_become_columns_on_another_thread_in_order(monkeypatch):
    monkeypatch.setattr("warptape.api.row_tables._LARGE_BYTES", 4000)
    monkeypatch.setattr("warptape.stream.encoding.arrow._PART_BYTES_MIN", 1000)
    tables = list(market(20_000))
    alone, shared = (warptape.replay(tables, FEATURES, threads=count, max_batch=333) for count in (1, 4))
    assert alone == shared


@pytest.fixture
def pretend_gpu(monkeypatch, caplog):
    """Call it with each device's seconds for a batch. The GPU is a second CPU."""
    caplog.set_level(logging.INFO)
    monkeypatch.setattr("warptape.devices.gpu_obstacle", lambda: None)
    monkeypatch.setattr(trial, "SAMPLE_EVENTS", 2000)
    monkeypatch.setattr(trial, "GPU_START_S", -1000)

    readings = itertools.count()
    clock = SimpleNamespace(now_s=0.0, perf_counter=lambda: clock.now_s + next(readings) / 1e6)
    monkeypatch.setattr(trial, "time", clock)

    def pretend(**delays_s):
        def open_backend(device, *_):
            class Delayed(backend.CpuBackend):
                def run(self, *arguments):
                    clock.now_s += delays_s[device]
                    super().run(*arguments)

            return Delayed

        monkeypatch.setattr("warptape.stream.engine.open_backend", open_backend)

    return pretend


@pytest.mark.parametrize("quicker", ["cpu", "gpu"])
def test_a_long_recording_goes_to_the_quicker_device_and_loses_nothing_to_the_trial(
    pretend_gpu, caplog, quicker
):
    tables, labels = list(market(5000)), {"next": "forward_return(mid, '1s')"}
    rows = warptape.replay(tables, FEATURES, device="cpu")
    labelled = warptape.dataset(tables, FEATURES, labels, device="cpu").read_all()
    pretend_gpu(**{"cpu": 0.2, "gpu": 0.2} | {quicker: 0.1})
    caplog.clear()
    chosen = warptape.replay(tables, FEATURES)
    assert chosen == rows and chosen.schema.metadata[b"warptape"] == rows.schema.metadata[
        b"warptape"
    ].replace(b"cpu", quicker.encode())
    assert warptape.dataset(tables, FEATURES, labels).read_all() == labelled
    assert caplog.text.count(f"using the {quicker.upper()}: the first events go at") == 2


@pytest.mark.parametrize("count", [300, 1500, 9000])
def test_a_trial_moves_no_block_of_events(count):
    """Labels are released between blocks, so those that lack a very late event would differ."""
    plain, tried = (open_files(list(market(2000)), Instruments(64), Rejects()) for _ in range(2))
    tried.sample(count)
    assert list(map(bytes, tried.blocks(1000))) == list(map(bytes, plain.blocks(1000)))


def test_a_gpu_that_fails_its_trial_leaves_the_recording_to_the_cpu(pretend_gpu, caplog, monkeypatch):
    def open_backend(device, *_):
        if device == "gpu":
            raise WarptapeError("the GPU failed: it is busy")
        return backend.CpuBackend

    monkeypatch.setattr("warptape.stream.engine.open_backend", open_backend)
    tables = list(market(5000))
    assert warptape.replay(tables, FEATURES) == warptape.replay(tables, FEATURES, device="cpu")
    assert "using the CPU: the trial of the GPU failed" in caplog.text


def test_a_short_recording_never_starts_the_gpu(pretend_gpu, caplog, monkeypatch):
    pretend_gpu(cpu=0.1)
    warptape.replay(list(market(500)), FEATURES)
    monkeypatch.setattr(trial, "GPU_START_S", 1000)
    warptape.replay(list(market(5000)), FEATURES)
    assert "the input is short" in caplog.text and "before the GPU could gain" in caplog.text


@pytest.mark.gpu
def test_a_model_of_windows_takes_the_gpu_and_wide_features_are_tried_there(tmp_path, caplog, monkeypatch):
    caplog.set_level(logging.INFO)
    (tmp_path / "model.onnx").write_bytes(lstm_model(1))
    trades = market(600_000, symbols=4000)[0]
    warptape.replay(
        trades[:20_000], {"p": "price"}, model=tmp_path / "model.onnx", model_inputs="p", model_window=4
    )
    monkeypatch.setattr(trial, "GPU_START_S", -1000)
    wide = {"z": "zscore(price, range(2, 130))"}
    rows = [warptape.replay(trades, wide, threads=1, device=device) for device in ("auto", "cpu")]
    assert rows[0] == rows[1]
    assert "using the GPU: a model reads windows" in caplog.text and "the first events go at" in caplog.text

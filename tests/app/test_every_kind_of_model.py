"""Dense models, GRUs and both other runtimes through the whole product. Trees and LSTMs have their own files.

PyTorch's kind takes part where PyTorch is installed.
"""

import io
import json
import runpy
import signal
from importlib.util import find_spec
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import warptape as api
from support.command import warptape
from support.crew import Crew, assert_same_tables
from support.events import DEVICES, collect, control, feature_set, new_engine, run
from support.events import trade as trade_event
from support.models import EXPORT_WINDOW, EXPORTS, gru_model, mlp_model, runtime_session
from support.scripted import frame, trade
from support.service import Feed, Service, read_lines
from warptape.kernels.features.compiler import compile_features
from warptape.kernels.features.spec import ModelSpec
from warptape.kernels.records import AFTER_GAP, EVENT, GAP
from warptape.service.epochs import Epoch
from warptape.settings import load_settings
from warptape.stream.models import completed

FEATURES = {"move": "price - lag(price, 1)", "lots": "size / 100", "level": "price - 50"}
NAMES = list(FEATURES)


def with_other_weights(archive):
    with ZipFile(io.BytesIO(archive)) as source, ZipFile(copy := io.BytesIO(), "w") as target:
        for name in source.namelist():
            data = source.read(name)
            is_first = name.endswith("/weight_0")
            target.writestr(name, (-np.frombuffer(data, np.float32)).tobytes() if is_first else data)
    return copy.getvalue()


ARCHIVE = (EXPORTS / "torch_cnn.pt2").read_bytes()
FILES = {
    "dense": (mlp_model(3), mlp_model(3, (5, 4), seed=1)),
    "gru": (gru_model(3), gru_model(3, (5, 4), seed=1)),
    "runtime": [
        (EXPORTS / f"{name}.onnx").read_bytes() for name in ("torch_dynamo_transformer", "keras_gru")
    ],
} | ({"torch": (ARCHIVE, with_other_weights(ARCHIVE))} if find_spec("torch") else {})
"""For each kind, a file and one to swap it for."""
COLUMNS = {kind: "torch_0" if kind == "torch" else kind for kind in FILES}
MODELS = "".join(
    f'[models.{kind}]\nfile = "{kind}.model"\ninputs = {json.dumps(NAMES)}\n'
    + f"window = {EXPORT_WINDOW}\n" * (kind == "gru")
    for kind in FILES
)


def features_table(features):
    return "[features]\n" + "".join(f'{name} = "{formula}"\n' for name, formula in features.items())


def reference(kind, file, windows):
    """From [batch, time, inputs], by a direct call of a runtime."""
    if kind == "torch":
        import torch

        module = torch.export.load(io.BytesIO(file)).module()
        return module(torch.tensor(windows).transpose(1, 2)).detach().numpy()[:, 0]
    given = {"dense": windows[:, -1], "gru": windows.swapaxes(0, 1), "runtime": windows}[kind]
    session = runtime_session(file)
    return session.run(None, {session.get_inputs()[0].name: given})[0][:, 0]


def expected(kind, rows, version=0):
    scores, steps = np.full(len(rows), np.nan), 1 if kind == "dense" else EXPORT_WINDOW
    for _, own in rows.dropna(subset=NAMES).groupby("symbol"):
        windows = np.lib.stride_tricks.sliding_window_view(own[NAMES].to_numpy(np.float32), (steps, 3))[:, 0]
        scores[own.index[steps - 1 :]] = reference(kind, FILES[kind][version], windows.copy())
    return scores


def assert_scored(rows, swapped_from=None):
    for kind, column in COLUMNS.items():
        scores = expected(kind, rows)
        if swapped_from:
            scores[swapped_from:] = expected(kind, rows, 1)[swapped_from:]
        assert np.isfinite(scores).sum() > len(rows) / 2
        assert_allclose(rows[column].to_numpy(float), scores, atol=1e-5, rtol=0, err_msg=kind)


def write_models(version):
    for kind, files in FILES.items():
        Path(f"{kind}.model").write_bytes(files[version])


@pytest.fixture
def frames(tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    draws = (
        random.choice(["AAA", "BBB"], 150),
        random.normal(50, 1, 150).round(2),
        random.integers(1, 300, 150),
    )
    trades = enumerate(zip(*(values.tolist() for values in draws), strict=True))
    frames = [frame(trade(number, symbol, p=price, s=size)) for number, (symbol, price, size) in trades]
    monkeypatch.chdir(tmp_path)
    Path("frames.jsonl").write_bytes(b"\n".join(frames))
    total = {"total": " + ".join(COLUMNS.values())}
    Path("live.toml").write_text(
        'on = "trade"\nsubscribe = "T.*"\n' + features_table(FEATURES | total) + MODELS
    )
    write_models(0)
    return frames


def test_the_command_scores_a_transformer_by_two_flags_and_says_what_serves_it(frames):
    options = [f"--feature={name}={formula}" for name, formula in FEATURES.items()]
    options += ["--model", "runtime.model", "--model-inputs", ",".join(NAMES), "--on", "trade", "--out", "-"]
    result = warptape("replay", "frames.jsonl", *options)
    rows = pd.DataFrame(map(json.loads, result.stdout.splitlines()))
    assert_allclose(rows["score"], expected("runtime", rows), atol=1e-5, rtol=0)
    assert (
        "the model 'score' is served by ONNX Runtime's CPUExecutionProvider on [batch, time, inputs], "
        "since warptape's own kernels refuse it (it reads a window, and has no LSTM or GRU node)"
    ) in result.stderr


def test_features_and_training_sets_read_the_scores_and_batches_change_no_bit(frames):
    rows, singly = (api.replay("frames.jsonl", config="live.toml", max_batch=size) for size in (4096, 1))
    assert rows == singly
    assert_scored(rows := rows.to_pandas())
    assert_allclose(rows["total"], rows[list(COLUMNS.values())].sum(axis=1, skipna=False))
    labelled = api.dataset("frames.jsonl", config="live.toml", labels={"next": "forward_return(last, 1)"})
    assert_array_equal(labelled.read_all()["total"], rows["total"])


@pytest.mark.parametrize("kind", FILES)
@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"inputs": NAMES[:2]}, "it (takes 3 inputs, not 2|does not take rows of 2 inputs)"),
        ({"inputs": []}, "its file does not name its inputs"),
    ],
)
def test_a_mistake_gets_one_message(frames, kind, keys, message):
    model = {"file": f"{kind}.model", "inputs": NAMES, "window": EXPORT_WINDOW * (kind == "gru")} | keys
    with pytest.raises(api.WarptapeError, match=f"^model 'score': {message}"):
        api.replay("frames.jsonl", FEATURES, models={"score": model})


@pytest.mark.parametrize("kind", FILES)
def test_a_score_is_flagged_until_its_window_has_passed_its_inputs_doubt(kind):
    window = EXPORT_WINDOW * (kind == "gru")
    spec = completed(ModelSpec("score", FILES[kind][0], ("sma(price, 3)", "price", "1 / size"), window))
    trades = [trade_event(step, 1 + step % 5) for step in range(40)]
    unbroken, rows = (
        run({}, events, models=(spec,)) for events in (trades, [*trades[:15], control(GAP), *trades[20:]])
    )
    doubted = 2 + max(spec.window - 1, 0)
    assert rows["flags"].tolist() == [0] * 15 + [AFTER_GAP] * doubted + [0] * (20 - doubted)
    column = COLUMNS[kind].replace(kind, "score")
    assert_array_equal(rows[column][15 + doubted :], unbroken[column][20 + doubted :])


@pytest.mark.parametrize("device", DEVICES[1:])
@pytest.mark.parametrize("placed", [dict.fromkeys(FILES, "cpu"), pytest.param({}, marks=pytest.mark.gpu)])
def test_they_follow_features_to_the_gpu_or_stay_on_the_cpu(device, placed):
    inputs = ("sma(price, 3)", "price", "1 / size")
    specs = (ModelSpec(kind, FILES[kind][0], inputs, EXPORT_WINDOW * (kind == "gru")) for kind in FILES)
    features = feature_set({"total": " + ".join(COLUMNS.values())}, models=tuple(map(completed, specs)))
    trades = np.array([trade_event(step, 1 + step % 5, slot=step % 2) for step in range(40)], EVENT)
    engines = new_engine(features, device=device, model_devices=placed), new_engine(features)
    rows, on_cpu = (collect(engine, trades) for engine in engines)
    assert_allclose(rows["total"], on_cpu["total"], atol=0 if placed else 3e-5, rtol=0)
    assert np.isfinite(rows["total"]).sum() > 20


def test_a_sweep_and_a_backtest_trade_on_the_scores_and_promote_them(frames):
    close = 50 + np.random.default_rng(0).normal(size=100)
    bars = pd.DataFrame({"symbol": "AAA", "timestamp": 1773151200 + 60 * np.arange(100), "volume": 150})
    bars = bars.assign(open=close + 0.25, high=close + 1, low=close - 1, close=close)
    features = features_table({"move": "diff(close)", "lots": "volume / 100", "level": "close - 50"})
    position = f"where(diff({' + '.join(COLUMNS.values())}) > limit, 1, -1)"
    strategy = f'[strategy]\nposition = "{position}"\n[strategy.grid]\nlimit = [0.0]\n'
    Path("strategy.toml").write_text(features + MODELS + strategy)
    Path("promoted.toml").write_text(api.promote("strategy.toml", parameters={"limit": 0.0}))
    assert_scored(rows := api.replay(bars, config="promoted.toml").to_pandas())
    positions = np.nan_to_num(np.sign(np.diff(sum(expected(kind, rows) for kind in FILES), prepend=np.nan)))
    pnl = positions[:-1] @ np.diff([*bars["open"][1:], close[-1]])
    (swept,) = api.sweep(bars, config="strategy.toml", device="cpu").to_pylist()
    assert swept["pnl"] == pytest.approx(pnl) and swept["trades"] > 20
    backtest = api.backtest(bars, config="strategy.toml", parameters={"limit": 0.0})
    assert backtest.summary["pnl"] == pytest.approx(pnl)


def test_a_conflated_output_serves_them_its_own_rows(frames):
    rows = api.replay("frames.jsonl", config="live.toml", conflate="3s").to_pandas()
    assert len(rows) < len(frames)
    assert_scored(rows)


def test_providers_are_kept_with_an_epoch_and_take_up_no_state_of_our_own_kernels(frames):
    model = {"file": "gru.model", "inputs": NAMES, "window": 4}
    keys = {"providers": ["CPUExecutionProvider"], "provider_options": {"use_arena": 1}, "batch": 4}
    ours, theirs = (
        load_settings(features=FEATURES, models={"score": each}).feature_set()
        for each in (model, model | keys)
    )
    fingerprints = [compile_features(each, {("features", "score"): 1}).fingerprint for each in (ours, theirs)]
    assert fingerprints[0] != fingerprints[1]
    epoch = Epoch(features=theirs, fingerprint="", instruments_max=1, begun_at=0, state_from=0, rows_from=0)
    (kept,) = Epoch.parse(epoch.model_dump_json()).features.outputs[0].models
    assert (kept.providers, kept.provider_options) == (("CPUExecutionProvider",), (("use_arena", "1"),))


@pytest.mark.slow
def test_the_service_swaps_them_refuses_another_kind_and_goes_on_after_a_restart(frames):
    out = Path("rows.jsonl")
    options = "-c", "live.toml", "--state", "state", "--device", "cpu", "--out", out

    def send(start, stop):
        feed.send(frames[start:stop])
        service.wait_for(lambda: len(read_lines(out)) == stop)

    with Feed() as feed:
        with Service(feed.url, "-c", "live.toml", "--device", "cpu") as service:  # no state, so no new epoch
            service.wait_for(feed.has_new_subscriber)
            Path("dense.model").write_bytes(FILES["runtime"][0])
            service.process.send_signal(signal.SIGHUP)
            service.wait_for_log("nothing has changed: the new model 'dense' is served by ONNX Runtime")
        write_models(0)
        with Service(feed.url, *options) as service:
            service.wait_for(feed.has_new_subscriber)
            send(0, 50)
            write_models(1)
            service.process.send_signal(signal.SIGHUP)
            service.wait_for_log(f"the model {list(FILES)[-1]!r} has new weights")
            send(50, 100)
            service.stop()
        with Service(feed.url, *options) as service:
            service.wait_for(feed.has_new_subscriber)
            send(100, 150)
            service.stop()

    rows = read_lines(out)
    assert_scored(pd.DataFrame(rows), swapped_from=50)
    assert api.replay("state").to_pylist() == rows


@pytest.mark.slow
def test_a_worker_scores_as_one_process_does_through_a_swap_and_a_hand_over(frames, broker, topic, tmp_path):
    with Crew(broker, topic, tmp_path, "-c", tmp_path / "live.toml", partitions=2) as crew:
        first, ingest = crew.start("worker"), crew.start("ingest")
        crew.deliver(ingest, frames[:50])
        write_models(1)
        ingest.process.send_signal(signal.SIGHUP)
        ingest.wait_for_log("changed: the model")
        crew.deliver(ingest, frames[50:100])
        first.wait_for(lambda: first.metric("rows_total") == 100)
        first.stop()
        second = crew.start("worker")
        crew.deliver(ingest, frames[100:])
        crew.finish(ingest, [second])
    rows = crew.rows_of_one_process()
    assert_same_tables(crew.rows()[0], rows)
    assert_scored(rows.to_pandas().sort_values("ts", ignore_index=True), swapped_from=50)


@pytest.mark.slow
def test_the_deeplob_example_serves_pytorchs_scores_on_a_real_book(request, tmp_path):
    for name in ("torch", "onnxscript"):
        pytest.importorskip(name)
    example = Path(__file__).parents[2] / "examples/train_deeplob.py"
    runpy.run_path(str(example))["main"](tmp_path, [request.getfixturevalue("real_inputs") / "book.csv"])

"""Models through the real command, engine and service, against ONNX Runtime."""

import json
import signal

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import warptape as api
from support.command import warptape
from support.models import lstm_model, runtime_scores
from support.scripted import frame, trade
from support.service import Feed, Service, read_lines

GPU = pytest.mark.gpu
SYMBOLS = ["AAA", "BBB", "CCC"]
MODEL, OTHER, PAIR = lstm_model(2, gain=3), lstm_model(2, (5, 4), seed=1, gain=3), lstm_model(2, outputs=2)
FEATURES = {"move": "price - lag(price, 1)", "lots": "size / 100"}
HEAD = 'on = "trade"\nsubscribe = "T.*"\n[features]\n' + "".join(
    f'{n} = "{x}"\n' for n, x in FEATURES.items()
)


def model_section(name, file="model.onnx", **keys):
    keys = {"file": file, "inputs": list(FEATURES), "window": 5} | keys
    return f"\n[models.{name}]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())


def column(rows, name):
    return np.array([row[name] for row in rows], float)


def wanted(rows, model, window=5):
    inputs = np.column_stack([column(rows, name) for name in FEATURES])
    return runtime_scores(model, [row["symbol"] for row in rows], inputs, window).squeeze()


@pytest.fixture
def frames(tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    draws = random.choice(SYMBOLS, 300), random.integers(4900, 5100, 300) / 100, random.integers(1, 300, 300)
    trades = enumerate(zip(*(values.tolist() for values in draws), strict=True))
    frames = [frame(trade(number, symbol, p=price, s=size)) for number, (symbol, price, size) in trades]
    monkeypatch.chdir(tmp_path)
    (tmp_path / "frames.jsonl").write_bytes(b"\n".join(frames))
    (tmp_path / "model.onnx").write_bytes(MODEL)
    return frames


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=GPU)])
def test_the_flags_score_each_symbols_last_rows(frames, device):
    options = [f"--feature={name}={formula}" for name, formula in FEATURES.items()]
    options += ["--model", "model.onnx", "--model-inputs", "move,lots", "--model-window", 5]
    result = warptape("replay", "frames.jsonl", *options, "--on", "trade", "--device", device, "--out", "-")
    rows = [json.loads(line) for line in result.stdout.splitlines()]
    assert np.isfinite(column(rows, "score")).sum() == len(frames) - 5 * len(SYMBOLS)
    assert_allclose(column(rows, "score"), wanted(rows, MODEL), atol=1e-5, rtol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=GPU)])
def test_several_models_run_together_and_their_scores_feed_features(frames, tmp_path, device):
    (tmp_path / "pair.onnx").write_bytes(PAIR)
    (tmp_path / "models.toml").write_text(
        HEAD
        + 'blend = "rolling_sum(fresh, 2) - pair_1"'
        + "".join(model_section(mode, mode=mode) for mode in ("fresh", "sliding", "carried"))
        + model_section("pair", "pair.onnx")
        + model_section("quick", symbols=["BBB"], resident=True)
        + model_section("quick_state", symbols=["CCC", "BBB"], resident=True, mode="carried")
    )
    rows, singly = (
        api.replay("frames.jsonl", config="models.toml", device=device, max_batch=size).to_pylist()
        for size in (4096, 1)
    )
    assert rows == singly
    assert_array_equal(column(rows, "sliding"), column(rows, "fresh"))
    symbols, windows, states = (
        np.array([row["symbol"] for row in rows]),
        wanted(rows, MODEL),
        wanted(rows, MODEL, None),
    )
    expected = {"fresh": windows, "carried": states, "pair_1": wanted(rows, PAIR)[:, 1]}
    expected["quick"] = np.where(symbols == "BBB", windows, np.nan)
    expected["quick_state"] = np.where(symbols != "AAA", states, np.nan)
    for name, scores in expected.items():
        assert_allclose(column(rows, name), scores, atol=1e-5, rtol=0, err_msg=name)
    own = symbols == "AAA"
    blend = windows[own][1:] + windows[own][:-1] - expected["pair_1"][own][1:]
    assert_allclose(column(rows, "blend")[own][1:], blend, atol=1e-5, rtol=0)


def test_a_models_symbol_that_never_came_is_named(frames, tmp_path, caplog):
    (tmp_path / "typo.toml").write_text(HEAD + model_section("quick", symbols=["AAA", "bbb"]))
    log = warptape("replay", "frames.jsonl", "-c", "typo.toml", "--device", "cpu").stderr
    api.replay("frames.jsonl", config="typo.toml")
    api.dataset("frames.jsonl", config="typo.toml", labels={"next": "forward_return(last, '1s')"}).read_all()
    warning = "the model 'quick' names symbols that had no events: bbb\n"
    assert warning in log and caplog.text.count(warning) == 2


def test_weights_in_a_second_file_are_read_and_a_missing_one_is_named(frames, tmp_path):
    external = {"save_as_external_data": True, "location": "split.onnx.data", "size_threshold": 100}
    onnx.save(onnx.load("model.onnx"), "split.onnx", **external)
    options = {"on": "trade", "model": "split.onnx", "model_inputs": list(FEATURES), "model_window": 5}
    rows = api.replay("frames.jsonl", FEATURES, **options).to_pylist()
    assert_allclose(column(rows, "score"), wanted(rows, MODEL), atol=1e-5, rtol=0)
    (tmp_path / "split.onnx.data").unlink()
    with pytest.raises(api.WarptapeError, match=r"cannot read the model .*split\.onnx\.data"):
        api.replay("frames.jsonl", FEATURES, **options)


@pytest.mark.parametrize(
    ("device", "keys", "message", "tolerance"),
    [
        ("cpu", {"precision": "fp16"}, "stepping up to fp32", 1e-5),
        pytest.param("gpu", {"precision": "fp8", "tolerance": 0.015}, "stepping up to bf16", 0.03, marks=GPU),
        pytest.param("gpu", {"resident": True, "symbols": SYMBOLS}, "using the GPU", 1e-5, marks=GPU),
    ],
)
@pytest.mark.slow
def test_the_service_swaps_weights_says_which_scored_and_goes_on_after_a_restart(
    frames, tmp_path, device, keys, message, tolerance
):
    (tmp_path / "live.toml").write_text(HEAD + model_section("score", mode="sliding", **keys))
    options, out = ("-c", "live.toml", "--state", "state", "--device", device), tmp_path / "rows.jsonl"

    def send(start, stop):
        feed.send(frames[start:stop])
        service.wait_for(lambda: len(read_lines(out)) == stop)

    with Feed() as feed:
        with Service(feed.url, *options, "--out", out) as service:
            service.wait_for(feed.has_new_subscriber)
            send(0, 100)
            (tmp_path / "model.onnx").write_bytes(OTHER)
            service.process.send_signal(signal.SIGHUP)
            service.wait_for_log("has new weights")
            send(100, 200)
            assert message in service.stop()
        with Service(feed.url, *options, "--out", out) as service:
            service.wait_for(feed.has_new_subscriber)
            send(200, 300)
            service.stop()

    rows = read_lines(out)
    versions = column(rows, "score_version")
    assert np.flatnonzero(np.diff(versions)).tolist() == [99]
    expected = np.concatenate([wanted(rows, MODEL)[:100], wanted(rows, OTHER)[100:]])
    assert_allclose(column(rows, "score"), expected, atol=tolerance, rtol=0)
    assert api.replay("state", device=device).to_pylist() == rows


def test_a_models_symbols_may_be_spelt_as_the_vendor_does(frames, tmp_path):
    (tmp_path / "pairs.csv").write_text(
        "symbol,timestamp,price,size\n" + "".join(f"X:BTCUSD,{1704205800 + n},{50 + n},1\n" for n in range(9))
    )
    model = {"file": "model.onnx", "inputs": list(FEATURES), "window": 5, "symbols": ["X:BTCUSD"]}
    rows = api.replay("pairs.csv", FEATURES, models={"score": model}).to_pylist()
    assert_allclose(column(rows, "score"), wanted(rows, MODEL), atol=1e-5, rtol=0)
    with pytest.raises(api.WarptapeError, match="list of symbols is empty"):
        api.replay("pairs.csv", FEATURES, models={"score": model | {"symbols": []}})

import itertools
import tomllib
from importlib.resources import files

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import tomli_w

import warptape
from support.backtests import FIRST_MINUTE_S, plain_crossover, plain_gains, plain_summary, random_bars
from support.command import warptape as command
from support.nvrtc import compile_cuda
from warptape import WarptapeError
from warptape.kernels.features.as_of import AsOf
from warptape.kernels.gpu.source import COMPILER_OPTIONS
from warptape.research.grid import METRICS, Grid
from warptape.research.signals import swept_position
from warptape.research.sweep import running
from warptape.research.sweep.stages import cut
from warptape.researching import open_recorded_data
from warptape.settings import load_settings

CROSSOVER = {
    "position": "where(ema(close, fast) > ema(close, slow), 1, -1)",
    "grid": {"fast": [5, 10, 20, 30], "slow": {"start": 30, "stop": 70, "step": 10}},
    "bars_per_year": 1,
}
SPREAD = {
    "functions": {"stretch(x)": "zscore(x - time_of_day_mean(x, '12h'), n)"},
    "features": {"z": "stretch(close - 0.5 * close['B'])", "calm": "ewma_volatility(close, decay) < 8e-4"},
    "strategy": {
        "entry": "calm * ((z < -k) - (z > k))",
        "exit_long": "z > 0",
        "exit_short": "z < 0",
        "stop_loss": "k * atr(n)",
        "legs": {"A": 1, "B": -0.5},
        "commission": 0.002,
        "slippage_bps": 0.5,
        "bars_per_year": 1,
        "grid": {"n": [10, 25], "k": {"start": 1, "stop": 1.6, "step": 0.3}, "decay": [0.9, 0.97]},
    },
}
EVERY_KIND = {
    "features": {
        "windows": "zscore(ema(close, n), n) + corr(close, volume, n) + cci(n) / 100 + lag(diff(close), m)",
        "extremes": "williams_r(m) / 50 + log(m + atr(n)) ** 1.5 + macd(close, m, n, 3).hist",
        "fed": "y = previous(y, close) + atan(close - previous(y, close, 2)) / n; y - ema(y, m)",
        "timed": "close - sma(close, span) + ema(diff(close), span)",
        "outside": "rank(returns(close, m)) + ema(close, n)['B'] / 99 + sma(sample(rsi(price, m), close), n)",
    },
    "strategy": {
        "position": "windows + extremes + fed + timed + outside",
        "symbols": ["A"],
        "bars_per_year": 1,
        "grid": {"n": [8, 16], "m": [1, 3], "span": ["5m", "1h"]},
    },
}


def sweep(data, strategy=CROSSOVER, device="cpu", **changes):
    return warptape.sweep(data, strategy | changes, device=device)


def metrics(row, prefix=""):
    return pytest.approx({name: row[prefix + name] for name in METRICS}, rel=1e-8, abs=1e-9)


def two_legs():
    return [random_bars("A"), random_bars("B", seed=2, missing=0.2)]


def ticks():
    random = np.random.default_rng(3)
    return pa.table(
        {
            "symbol": random.choice(["A", "B"], 4000),
            "timestamp": FIRST_MINUTE_S + random.integers(1, 20, 4000).cumsum(),
            "price": (100 + random.normal(0, 0.03, 4000).cumsum()).round(2),
            "size": random.integers(1, 300, 4000),
        }
    )


def live_rows(data, config, row, folder):
    """A replay of the live configuration for one row of results."""
    (folder / "strategy.toml").write_text(tomli_w.dumps(config))
    live = tomllib.loads(warptape.promote(folder / "strategy.toml", results=pa.Table.from_pylist([row])))
    live["features"] |= {"opening": "open", "closing": "close"}
    (folder / "live.toml").write_text(tomli_w.dumps(live))
    rows = warptape.replay(data, config=folder / "live.toml", device="cpu")
    return {symbol: rows.filter(pc.field("symbol") == symbol).to_pydict() for symbol in "AB"}


@pytest.mark.parametrize("pattern", ["AMD*", "DBB*", "FXY*", "SPY*", "btc*"])
def test_real_bars_give_what_a_plain_backtest_does(real_data, pattern):
    (path,) = (real_data / "bars").glob(pattern)
    bars = (pd.read_parquet if path.suffix == ".parquet" else pd.read_csv)(path).rename(columns=str.lower)
    opens, closes = bars["open"].tolist(), bars["close"].tolist()
    for row in sweep(path, commission=0.01, slippage_bps=1).to_pylist()[1::11]:
        positions = plain_crossover(closes, row["fast"], row["slow"])
        gains = plain_gains(positions, opens, closes, lambda bar: 0.01 + 1e-4 * opens[bar])
        assert plain_summary(*gains) == metrics(row)


def test_the_command_gives_a_row_for_each_set_and_symbol(tmp_path):
    pq.write_table(pa.concat_tables(two_legs()), tmp_path / "bars.parquet")
    (tmp_path / "s.toml").write_text(tomli_w.dumps({"strategy": CROSSOVER}))
    result = command("sweep", "bars.parquet", "-c", "s.toml", "--out", "r.parquet", cwd=tmp_path)
    rows = pq.read_table(tmp_path / "r.parquet")
    assert rows.column_names == ["symbol", "fast", "slow", *METRICS]
    assert [*zip(*rows.select([0, 1, 2]).to_pydict().values(), strict=True)] == [
        *itertools.product("AB", [5, 10, 20, 30], range(30, 70, 10))
    ]
    assert rows[16:].drop_columns("symbol") == sweep(two_legs()[1])
    assert "best by sharpe, as means over the symbols: fast=" in result.stderr


def test_a_spread_trades_as_its_live_configuration_signals(tmp_path):
    results = warptape.sweep(two_legs(), **SPREAD, device="cpu")
    assert results["k"].unique().to_pylist() == [1.0, 1.3]
    for row in results.to_pylist()[::3]:
        a, b = live_rows(two_legs(), SPREAD, row, tmp_path).values()
        b_opens = dict(zip(b["ts"], b["opening"], strict=True))
        b_closes = pd.Series(b["closing"], b["ts"]).reindex(a["ts"]).ffill().fillna(0).to_numpy()
        legs = [(opening, b_opens.get(ts)) for ts, opening in zip(a["ts"], a["opening"], strict=True)]
        opens = [y and x - 0.5 * y for x, y in legs]
        costs = [y and 0.003 + 0.5e-4 * (x + 0.5 * y) for x, y in legs]
        gains = plain_gains(a["position"], opens, a["closing"] - 0.5 * b_closes, costs.__getitem__)
        assert plain_summary(*gains) == metrics(row)
        assert row["trades"] > 20


def test_any_feature_takes_a_swept_parameter(tmp_path):
    for row in warptape.sweep(ticks(), **EVERY_KIND, device="cpu").to_pylist()[::3]:
        live = live_rows(ticks(), EVERY_KIND, row, tmp_path)["A"]
        assert plain_summary(*plain_gains(live["position"], live["opening"], live["closing"])) == metrics(row)
        assert row["trades"] > 300


@pytest.mark.parametrize(
    ("rules", "closes", "expected"),
    [
        ({"entry": "close == 1", "exit": "close >= 4"}, [2, 1, 2, 3, 4, 2, 1], [0, 1, 1, 1, 0, 0, 1]),
        (
            {"entry": "sign(close - 5)", "exit_short": "close < 2"},
            [6, 5, 4, 5, 1, 5, 4],
            [1, 1, -1, -1, 0, 0, -1],
        ),
        ({"position": "close > 5", "stop_loss": 2}, [9, 8, 7, 9, 5, 6, 4.5], [1, 1, 0, 0, 0, 1, 0]),
        ({"position": "-2", "take_profit": "close / 10"}, [1.1, 1, 0.99, 2], [-2, -2, 0, 0]),
        ({"position": "1", "trailing_stop": 1.5}, [5, 4, 7, 6, 5.5, 9], [1, 1, 1, 1, 0, 0]),
    ],
)
def test_rules_and_stops(tmp_path, rules, closes, expected):
    bars = random_bars(count=len(closes)).drop_columns(["open", "high", "low", "close"])
    for name in ("open", "high", "low", "close"):
        bars = bars.append_column(name, pa.array(closes, pa.float64()))
    assert live_rows(bars, {"strategy": rules}, {"sharpe": 0}, tmp_path)["A"]["position"] == expected


@pytest.mark.parametrize(("config", "data"), [(SPREAD, two_legs), (EVERY_KIND, ticks)])
def test_results_do_not_depend_on_the_chunks(config, data, monkeypatch):
    whole, chunks = warptape.sweep(data(), **config, device="cpu"), []
    run = running.Cpu.run
    monkeypatch.setattr(running.Cpu, "run", lambda *both: chunks.append(both[1][-1].copy()) or run(*both))
    monkeypatch.setattr(running.Cpu, "bars_max", 37)
    budget = 4000 if config is SPREAD else 20_000
    small = config | {"strategy": config["strategy"] | {"memory_budget": budget}}
    assert warptape.sweep(data(), **small, device="cpu") == whole
    assert max(chunk["lanes"] for chunk in chunks) < len(whole)


@pytest.mark.parametrize("anchored", [False, True])
def test_walk_forward_reports_each_window(anchored):
    bars = random_bars(count=1000)
    opens, closes = bars["open"].to_pylist(), bars["close"].to_pylist()
    results = sweep(bars, walk_forward={"folds": 3, "train": 2, "anchored": anchored})
    assert results["fold"].to_pylist() == sorted([1, 2, 3] * 16)
    for row in results.to_pylist():
        both = plain_gains(plain_crossover(closes, row["fast"], row["slow"]), opens, closes)
        test = 200 * (row["fold"] + 1)
        assert plain_summary(*(x[0 if anchored else test - 400 : test] for x in both)) == metrics(row)
        assert plain_summary(*(x[test : test + 200] for x in both)) == metrics(row, "oos_")


def test_symbols_share_the_times_of_their_folds():
    """B's bars all fall in the first test part, so a choice made in sample must not see them."""
    bars = [random_bars("A", 900), random_bars("B", 900, seed=2)[300:600]]
    results = sweep(bars, walk_forward={"folds": 2, "train": 1}).to_pandas().groupby(["symbol", "fold"])
    alone = sweep(bars[1]).to_pandas()
    first, second = results.get_group(("B", 1)), results.get_group(("B", 2))
    assert first["trades"].sum() == second["oos_trades"].sum() == 0
    assert first["sharpe"].isna().all()
    assert first["oos_pnl"].tolist() == second["pnl"].tolist() == alone["pnl"].tolist()


def test_a_grid_may_be_wider_than_a_live_row():
    bars = random_bars(count=400)
    results = sweep(bars, grid={"fast": range(2, 72), "slow": range(30, 100)})
    assert len(results) == 4900
    assert results[8 * 70 + 10 :][:1] == sweep(bars)[5:6]


def test_float32_rounds_indicators_but_not_money():
    bars = random_bars()
    strategy = {"position": "ema(close, fast)", "grid": {"fast": [1, 9]}, "bars_per_year": 1}
    exact, rounded = sweep(bars, strategy).to_pylist(), sweep(bars, strategy, dtype="float32").to_pylist()
    opens, closes = bars["open"].to_pylist(), bars["close"].to_pylist()
    assert plain_summary(*plain_gains(np.float32(closes).tolist(), opens, closes)) == metrics(rounded[0])
    assert 0 < abs(rounded[1]["pnl"] / exact[1]["pnl"] - 1) < 1e-4


@pytest.mark.parametrize(
    ("config", "data", "changes"),
    [
        (SPREAD, two_legs, {"walk_forward": {"folds": 2}, "memory_budget": 8000}),
        (SPREAD, two_legs, {"dtype": "float32"}),
        (EVERY_KIND, ticks, {}),
    ],
)
def test_the_gpu_agrees_with_the_cpu(gpu, config, data, changes):
    config = config | {"strategy": config["strategy"] | changes}
    on_gpu, on_cpu = (
        warptape.sweep(data(), **config, device=device).to_pylist() for device in ("gpu", "cpu")
    )
    pd.testing.assert_frame_equal(pd.DataFrame(on_gpu), pd.DataFrame(on_cpu), rtol=1e-11, atol=0)


@pytest.mark.parametrize("bars_max", [1, 7, 300])
def test_stages_that_run_turns_apart_give_the_cpus_bits(gpu, monkeypatch, bars_max):
    monkeypatch.setattr(running.Gpu, "bars_max", bars_max)
    bars, grid = random_bars(count=90), {"fast": range(2, 7), "slow": range(8, 48), "k": [1, 2, 3, 4]}
    changes = {"position": "k * sign(ema(ema(close, fast), slow) - sma(close, slow))", "grid": grid}
    changes |= {"walk_forward": {"folds": 2}}
    assert sweep(bars, device="gpu", **changes) == sweep(bars, **changes)


def test_a_gpu_that_errs_is_caught(gpu, monkeypatch):
    source = running.cuda_source
    monkeypatch.setattr(
        running, "cuda_source", lambda program: source(program).replace("real(-1.0)", "real(-2.0)")
    )
    with pytest.raises(WarptapeError, match="differ from the CPU's"):
        sweep(random_bars(), device="gpu")


@pytest.mark.parametrize(("config", "dtype"), [(SPREAD, "float32"), (EVERY_KIND, "float64")])
def test_nvidias_compiler_takes_the_source(config, dtype):
    settings = load_settings(**config)
    features, axes = swept_position(
        open_recorded_data([], settings), settings.strategy, Grid(settings.strategy.grid)
    )
    program, _ = cut(AsOf(0, False).in_bar_rows(features["position"]), axes, dtype, [])
    assert compile_cuda(running.cuda_source(program), COMPILER_OPTIONS)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"grid": {"fast": [], "slow": [9]}}, "grid.fast: it has no values"),
        ({"grid": {"fast": [2], "slow": {"start": 9, "stop": 3}}}, "grid.slow: it has no values"),
        ({"grid": {"fast": [2], "slow": {"stop": 3, "step": 0}}}, "grid.slow: write a range"),
        ({"grid": {"fast": [2, 2], "slow": [9]}}, "repeats a value"),
        ({"grid": {"fast": [2, True], "slow": [9]}}, "a list of numbers"),
        ({"grid": {"fast": [2.5], "slow": [9]}}, "whole number"),
        ({"grid": {"fast": [2]}}, "'slow' is not .* a parameter"),
        ({"grid": {"fast": [2], "slow": [9], "n": [1]}}, "grid.n: unknown parameter"),
        ({"grid": {"fast": {"stop": 10**5}, "slow": {"stop": 10**5}}}, "10,000,000,000 sets"),
        ({"position": "ema(close, [2, 3]) + fast + slow"}, "reads a list"),
        ({"position": "close['C'] + fast + slow"}, "no bars of C, only of A"),
        ({"position": "microseconds() + fast + slow", "dtype": "float32"}, "float32 cannot"),
        ({"entry": "1"}, "either position, or entry"),
        ({"legs": {"A": 1, "C": -1}}, "no bars of C"),
        ({"stop_loss": -0.02}, "stop_loss is a distance in price"),
        ({"take_profit": "fast - 5"}, "take_profit is a distance in price"),
        ({"comission": 1}, "did you mean commission"),
        ({"memory_budget": 100}, "memory_budget is too small"),
    ],
)
def test_a_mistake_in_the_strategy_is_named(changes, message):
    with pytest.raises(WarptapeError, match=message):
        sweep(random_bars(count=50), **changes)


def test_a_table_is_sorted_and_its_bars_last_versions_stand_but_files_may_not_overlap():
    bars, rows = random_bars(count=200), [*range(199, -1, -1)]
    early = bars.take([70, 90])
    early = early.set_column(early.schema.get_field_index("close"), "close", early["open"])
    expected = sweep(bars)
    assert sweep(bars.take(rows)).equals(expected)
    assert sweep(pa.concat_tables([early, bars])).equals(expected)
    with pytest.raises(WarptapeError, match="2 bars are repeated"):
        sweep([bars[:4], bars[2:]])


def test_a_strategy_that_never_trades_has_no_best_set(caplog):
    bars, strategy = (
        random_bars(count=50),
        {"position": "units * (close > vwap())", "grid": {"units": [1, 2]}},
    )
    results = sweep(bars, strategy)
    assert "no set ever traded" in caplog.text
    with pytest.raises(WarptapeError, match="none is the best"):
        warptape.backtest(bars, strategy, results=results)


def test_a_position_may_be_a_parameter_alone():
    bars = random_bars(count=3)
    move = bars["close"][2].as_py() - bars["open"][1].as_py()
    strategy = {"position": "units", "grid": {"units": [0, -2]}}
    assert sweep(bars, strategy)["pnl"].to_pylist() == pytest.approx([0, -2 * move])
    assert sweep(bars[:1], strategy)["sharpe"].to_pylist() == [None, None]


@pytest.mark.parametrize(("trigger", "steps_on"), [({}, "bar"), ({"on": "trade"}, "trade")])
def test_a_models_score_steps_alike_in_a_sweep_and_live(tmp_path, trigger, steps_on):
    model = {"file": str(files("warptape.configs") / "demo.onnx"), "inputs": ["move"] * 4, "window": 16}
    strategy = {"position": "sign(score - ema(score, n))", "grid": {"n": [3, 9]}, "bars_per_year": 1}
    config = {"features": {"move": "10 * diff(price)"}, "models": {"score": model}, "strategy": strategy}
    config, bars = config | trigger, ticks()
    for row in warptape.sweep(bars, **config, device="cpu").filter(pc.field("symbol") == "A").to_pylist():
        live = live_rows(bars, config, row, tmp_path)["A"]
        assert tomllib.loads((tmp_path / "live.toml").read_text())["models"]["score"]["on"] == steps_on
        assert plain_summary(*plain_gains(live["position"], live["opening"], live["closing"])) == metrics(row)
        assert row["trades"] > 20

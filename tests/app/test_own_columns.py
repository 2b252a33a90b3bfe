"""`column`, `exchange` and `has_condition`, against pandas."""

import socket

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import warptape
from support import command
from support.events import DEVICES, GPU, T0, feature_set, new_engine, run, trade
from warptape.connectors.files.tables.extras import with_cells
from warptape.kernels.errors import WarptapeError
from warptape.kernels.records import CODES, EVENT, SECOND_NS
from warptape.kernels.trade_codes import trade_codes
from warptape.scale.router import Router


def bars_with_predictions(step="1min", count=80):
    """The prediction is the next bar's return, from its open to the open after."""
    random = np.random.default_rng(0)
    times = pd.date_range("2026-01-05", periods=count, freq=step, tz=None if step == "B" else "UTC")
    bars = pd.MultiIndex.from_product([times, [*"ABC"]], names=["timestamp", "symbol"]).to_frame(index=False)
    bars["open"] = bars["close"] = 100 + random.normal(0, 1, (count, 3)).cumsum(axis=0).ravel()
    bars = bars.assign(high=bars["open"] + 1, low=bars["open"] - 1, volume=10.0)
    opens = bars.groupby("symbol")["open"]
    return bars.assign(pred=opens.shift(-2) - opens.shift(-1), Other=random.integers(0, 9, len(bars)))


@pytest.fixture
def trades():
    random, count = np.random.default_rng(1), 400
    columns = {"symbol": random.choice([*"AB"], count), "price": random.integers(90, 110, count), "size": 1}
    columns["timestamp"] = T0 + np.cumsum(random.integers(0, 3, count)) * SECOND_NS
    columns["pred"] = np.where(random.random(count) < 0.1, np.nan, random.normal(size=count))
    return pd.DataFrame(columns)


def by_symbol(table, values, function):
    """As an operator does, it passes over nulls and keeps its last result."""
    results = values.dropna().groupby(table["symbol"]).transform(function).reindex(table.index)
    return results.groupby(table["symbol"]).ffill()


def mean_of_3(values):
    return values.rolling(3).mean()


BAR_FEATURES = {
    "p": "column('pred')",
    "mean": "sma(column('pred') * close + column('Other'), 3)",
    "own_mean": "sma(column('pred'), 3)",
    "of_c": "column('pred')['C']",
    "place": "rank(column('pred'))",
}


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize(
    ("step", "bar", "grace"), [("1min", "1m", "2s"), ("1s", "1s", "0s"), ("B", "1d", "2s")]
)
@pytest.mark.parametrize("stored", ["frame", "reversed", "shuffled", "by symbol"])
def test_each_bar_has_the_cells_of_its_own_row(tmp_path, device, step, bar, grace, stored):
    bars = bars_with_predictions(step)
    given = {"frame": bars, "reversed": bars[::-1], "shuffled": bars.sample(frac=1, random_state=0)}.get(
        stored
    )
    if given is None:
        for symbol, own in bars.groupby("symbol"):
            own.to_csv(tmp_path / f"{symbol}.csv", index=False)
    options = {"on": "bar", "bar": bar, "grace": grace, "max_batch": 7, "device": device}
    given = tmp_path if given is None else given.reset_index(drop=True)
    rows = warptape.frame(given, BAR_FEATURES, **options).sort_values(["ts", "symbol"])
    assert_allclose(rows["p"], bars["pred"])
    assert_allclose(rows["mean"], by_symbol(bars, bars["pred"] * bars["close"] + bars["Other"], mean_of_3))
    assert_allclose(rows["own_mean"], by_symbol(bars, bars["pred"], mean_of_3))
    assert_allclose(rows["of_c"], bars["pred"][2::3].repeat(3))
    assert_allclose(rows["place"], bars.groupby("timestamp")["pred"].rank())
    assert not rows["flags"].any()


def test_rows_of_events_and_of_longer_bars_have_the_latest_cell():
    bars = bars_with_predictions()
    table = warptape.replay(bars, {"p": "column('pred')"})
    assert_array_equal(table["p"], bars["pred"])
    assert b'"events": 240' in table.schema.metadata[b"warptape"]
    longer = warptape.frame(bars, {"p": "column('pred')"}, on="bar", bar="5m")
    assert_array_equal(longer["p"], bars["pred"][bars["timestamp"].dt.minute % 5 == 4])


@pytest.mark.parametrize("max_batch", [1, 16_384])
def test_a_column_of_trades_steps_once_a_trade_among_quotes(trades, max_batch):
    quotes = trades[["symbol", "timestamp"]].assign(bid=99, ask=101, bid_size=1, ask_size=1)
    features = {"p": "column('pred')", "mean": "sma(column('pred'), 3)", "both": "sma(price * p, 3)"}
    rows = warptape.frame([quotes, trades], features, on="trade", max_batch=max_batch)
    assert_array_equal(rows["p"], trades["pred"])
    assert_allclose(rows["mean"], by_symbol(trades, trades["pred"], mean_of_3))
    assert_allclose(rows["both"], by_symbol(trades, trades["pred"] * trades["price"], mean_of_3))


def test_a_bar_of_trades_has_the_cell_of_its_last_trade_and_no_later_one(trades):
    rows = warptape.frame(trades, {"p": "column('pred')"}, on="bar", bar="10s", grace="30s")
    trades["end"] = trades["timestamp"] // (10 * SECOND_NS)
    lasts = trades.drop_duplicates(["end", "symbol"], keep="last").sort_values(["end", "symbol"])
    assert_array_equal(rows.sort_values(["ts", "symbol"])["p"], lasts["pred"])


@pytest.mark.parametrize("device", DEVICES)
def test_each_device_reads_cells_and_codes(device):
    events = np.array([trade(second, 10) for second in range(4)], EVENT)
    codes = [(4, [37]), (11, [12, 14, 37, 41, 255]), (None, []), (0, [14])]
    events["values"][:, CODES] = [trade_codes(*each) for each in codes]
    cells = {"a": np.array([1, np.nan, 3, 5]), "b": np.arange(4.0)}
    features = {"sum": "cumsum(column('a'))", "b": "column('b')", "where": "exchange"}
    features |= {"has": "has_condition([14, 255])", "odd_lots": "cumsum(size * has_condition(37))"}
    rows = run(features, with_cells(events, np.arange(4), cells, is_reversed=False), device)
    expected = {"sum": [1, 1, 4, 9], "b": [0, 1, 2, 3], "where": [4, 11, np.nan, 0]}
    expected |= {"has_14": [0, 1, 0, 1], "has_255": [0, 1, 0, 0], "odd_lots": [100, 200, 200, 200]}
    for name, values in expected.items():
        assert_array_equal(rows[name], values, name)


def test_a_files_exchanges_and_conditions_can_be_tested(tmp_path):
    (tmp_path / "trades.csv").write_text(
        "ticker,sip_timestamp,price,size,exchange,conditions\n"
        f'A,{T0},10,5,4,"12,37"\nA,{T0 + 1},10,100,11,\nA,{T0 + 2},10,7,4,37\n'
    )
    features = {"dark": "cumsum(size * (exchange == 4))", "form_t": "has_condition(12)"}
    rows = warptape.replay(tmp_path / "trades.csv", features)
    assert (rows["dark"].to_pylist(), rows["form_t"].to_pylist()) == ([5, 5, 12], [1, 0, 0])


def test_a_dataset_can_label_a_column(trades):
    labels = {"next": "forward_value(column('pred'), 1)"}
    rows = warptape.frame(trades := trades.dropna(), {"p": "column('pred')"}, labels, on="trade")
    assert_array_equal(rows["next"], trades.groupby("symbol")["pred"].shift(-1))


@pytest.mark.parametrize(("step", "horizon"), [("1min", "'2m'"), ("B", "'2d'")])
@pytest.mark.parametrize("more", [{}, {"place": "rank(close)"}])
def test_a_dataset_can_label_a_column_of_bars(step, horizon, more):
    bars = bars_with_predictions(step, 9)
    labels = {"next": "forward_value(column('Other'), 1)", "sum": f"forward_sum(column('Other'), {horizon})"}
    rows = warptape.frame(bars, {"x": "close"} | more, labels, on="bar", bar="1d" if step == "B" else step)
    later = [bars.groupby("symbol")["Other"].shift(-steps) for steps in (1, 2)]
    assert_array_equal(rows["next"], later[0])
    assert_array_equal(rows["sum"], later[0] + later[1])
    assert_array_equal(rows["label_end_ts"][:-6], rows["ts"][6:])


def test_outside_predictions_are_swept_and_backtested():
    bars = bars_with_predictions().query("symbol == 'A'").reset_index(drop=True)
    strategy = {"position": "way * sign(sma(column('pred'), n))", "bars_per_year": 1}
    strategy["grid"] = {"way": [1, -1], "n": [1, 4]}
    results = warptape.sweep(bars, strategy, device="cpu").to_pandas().set_index(["way", "n"])
    held = np.sign(bars["pred"].rolling(4).mean()).ffill()
    moves = bars["open"].shift(-2) - bars["open"].shift(-1)
    assert_allclose(results["pnl"][1, 1], bars["pred"].abs().sum())
    assert_allclose(results["pnl"][-1, 4], -(held * moves).sum())
    backtest = warptape.backtest(bars, strategy, parameters={"way": 1, "n": 1})
    assert_allclose(backtest.summary["pnl"], bars["pred"].abs().sum())


def test_text_is_counted_and_a_file_without_the_column_gives_nulls(tmp_path):
    (tmp_path / "1.csv").write_text(
        f"timestamp,price,size,pred\n{T0},1,1,0.5\n{T0 + 1},1,1,x\n{T0 + 2},1,1,true\n"
    )
    (tmp_path / "2.csv").write_text(f"timestamp,price,size\n{T0 + 3},1,1\n")
    rows = warptape.replay(tmp_path, {"p": "column('pred')"}, symbol="A")
    assert rows["p"].to_pylist() == [0.5, None, 1, None]
    assert b'"bad_cell": 1' in rows.schema.metadata[b"warptape"]


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("column('Pred')", "the input has no such column; did you mean 'pred'"),
        ("column('zzz')", "the input has no such column; it has symbol, price"),
        ("column('symbol')", "in this column, and no numbers"),
        ("column(price)", "takes a name in quotes"),
        ("has_condition(0)", "from 1 to 255"),
        ("has_condition(size)", "from 1 to 255"),
    ],
)
def test_mistakes_are_refused(trades, formula, message):
    with pytest.raises(WarptapeError, match=message):
        warptape.replay(trades, {"x": formula})


def test_a_feed_has_no_columns(tmp_path):
    features = feature_set({"x": "column('pred')"})
    engine = new_engine(features)
    with pytest.raises(WarptapeError, match="reads a table, and a feed has none"):
        Router(features, engine.instruments, engine.rejects, 2)
    with socket.create_server(("127.0.0.1", 0)) as feed:
        url = f"ws://127.0.0.1:{feed.getsockname()[1]}/stocks"
        options = "--url", url, "--subscribe", "T.A", "--state", tmp_path, "--http", "off"
        result = command.warptape("run", "-f", "x=column('pred')", *options, status=1, POLYGON_API_KEY="key")
    assert "reads a table, and a feed has none" in result.stderr

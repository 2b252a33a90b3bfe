from bisect import bisect_right

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import warptape
from support.backtests import FIRST_MINUTE_S, random_bars
from support.command import warptape as command
from warptape import WarptapeError
from warptape.research import datasets, history, labels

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


def as_of(times, values, ts):
    return values[bisect_right(times, ts) - 1] if times[0] <= ts else None


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(history, "BLOCK_EVENTS", 100)
    monkeypatch.setattr(datasets, "GROUP_BYTES", 1)


@pytest.mark.parametrize("options", [{"on": "trade"}, {"on": "bar"}, {"on": "trade", "conflate": "10s"}])
def test_labels_start_when_their_row_became_known(small_blocks, options):
    data, features = trades(), {"trend": "ema(price, 5)"}
    wanted = {"soon": "forward_return(price, '45s')", "up": "forward_direction(close, '3m')"}
    rows = warptape.dataset(data, features, wanted, **options).read_all()
    assert rows.drop_columns(["known_ts", *wanted]) == warptape.replay(data, features, **options)

    ticks = data.to_pandas().groupby("symbol").agg(list)
    bars = warptape.replay(data, {"x": "close"}, on="bar").to_pandas().groupby("symbol").agg(list)
    times = data["timestamp"].to_pylist()
    for row in rows.to_pylist():
        symbol, known = row["symbol"], row["known_ts"]
        if options["on"] == "bar":  # it closes on the first trade that is past its end and the grace
            assert known == next(
                (ts for ts in times if ts >= row["ts"] + 2 * SECOND), max(times[-1], row["ts"])
            )
        else:
            assert known == (
                (row["ts"] // SECOND // 10 * 10 + 12) * SECOND if "conflate" in options else row["ts"]
            )
        start, end = (
            as_of(ticks.timestamp[symbol], ticks.price[symbol], known + s * SECOND) for s in (0, 45)
        )
        assert row["soon"] == (pytest.approx(end / start - 1) if known + 45 * SECOND <= times[-1] else None)
        start, end = (as_of(bars.ts[symbol], bars.x[symbol], known + s * SECOND) for s in (0, 180))
        assert row["up"] == (np.sign(end - start) if start and known + 180 * SECOND <= times[-1] else None)


def test_a_row_that_arrives_late_cannot_see_the_move_that_it_missed():
    ts = FIRST_MINUTE_S * SECOND + np.arange(5) * SECOND
    data = pa.table(
        {"timestamp": ts, "received_ts": ts + SECOND, "price": [1.0, 2, 8, 8, 8], "size": [1] * 5}
    )
    rows = warptape.dataset(data, {"p": "price"}, {"next": "forward_return(p, '1s')"}, symbol="A").read_all()
    assert rows["next"].to_pylist() == [3, 0, 0, None, None]


def test_only_a_horizon_of_rows_is_held(small_blocks, monkeypatch):
    held, release = [], labels.Labeller.release

    def watched(self, *arguments, **keywords):
        held.append(
            self.waiting_bytes + sum(part[1].nbytes for x in self.series.values() for part in x._parts)
        )
        return release(self, *arguments, **keywords)

    monkeypatch.setattr(labels.Labeller, "release", watched)
    rows = warptape.dataset(trades(20_000), {"p": "price"}, {"next": "forward_return(p, '1m')"}).read_all()
    assert max(held) < rows.nbytes / 25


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
        ({"x": "price"}, {"y": "forward_return(price, 5)"}, "label y: write forward_return"),
        ({"x": "price"}, {"y": "forward_return(ema(price, [2, 3]), '1m')"}, "one series"),
        ({"x": "price"}, {"x": "forward_return(price, '1m')"}, "already have a column"),
    ],
)
def test_mistakes_are_named(features, wanted, message):
    with pytest.raises(WarptapeError, match=message):
        warptape.dataset(trades(10), features, wanted)

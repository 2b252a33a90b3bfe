"""Faults of parsing and meaning that others have hit on this feed, from frames to rows."""

import gzip
import json

import warptape
from support.files import SECOND, T0, T0_MS, trade, write, write_frames
from warptape.kernels.records import CROSSED

BAR = {name: name for name in ("open", "high", "low", "close", "volume")}


def replay(paths, features, on, *columns):
    """The rows as tuples of `columns` and the features, and the rejects."""
    table = warptape.replay(paths, features, on=on, device="cpu")
    rows = [tuple(row.values()) for row in table.select([*columns, *features]).to_pylist()]
    return rows, json.loads(table.schema.metadata[b"warptape"])["rejected"]


def minute_bar(start_s, volume, symbol="AAA", **more):
    times = {"s": T0_MS + start_s * 1000, "e": T0_MS + start_s * 1000 + 60_000}
    return {"ev": "AM", "sym": symbol, "v": volume, "o": 10, "h": 12, "l": 9, "c": 11} | times | more


def test_one_bad_event_takes_down_nothing_else(tmp_path):
    frame = [trade(0, 10), minute_bar(-60, 500, "BBB", z=12.5), trade(1, "oops"), {"ev": "ZZ"}, trade(2, 11)]
    path = write(tmp_path / "frames", json.dumps(frame), '[{"ev":"T","sym":"AA', json.dumps([trade(3, 12)]))
    rows, rejected = replay(path, {"p": "price", "v": "volume"}, "event", "symbol")
    assert rows == [("AAA", 10, None), ("BBB", None, 500), ("AAA", 11, None), ("AAA", 12, None)]
    assert list(rejected.values()) == [1, 1, 1]


def test_symbols_that_differ_by_a_dot_or_case_have_their_own_state(tmp_path):
    prices = {"BRK.B": 1, "BRK.A": 2, "ABCpD": 3, "ABCPD": 4}
    path = write_frames(tmp_path / "frames", [trade(0, price, symbol) for symbol, price in prices.items()])
    assert replay(path, {"total": "accumulate(price)"}, "trade", "symbol") == (list(prices.items()), {})


def test_sequence_numbers_mark_neither_repeats_nor_gaps(tmp_path):
    trades = [trade(0, i=name, q=number) for name, number in zip("abcd", (50, 50, 90, 70), strict=True)]
    path = write_frames(tmp_path / "frames", trades, [trade(86_400, i="a", q=3)])
    assert replay(path, {"v": "volume"}, "bar", "flags") == ([(0, 400), (0, 100)], {})


def test_late_prints_put_no_spike_in_a_bar_and_count_at_the_time_of_their_report(tmp_path):
    prints = [trade(0, 20.5), trade(1, 20.25, c=[32]), trade(2, 19, c=[37]), trade(3, 500, c=[16])]
    path = write_frames(tmp_path / "frames", prints, [trade(61, 20.25, trfi=202, pt=T0_MS - 539_000)])
    bars = [(T0, 20.5, 20.5, 20.25, 20.5, 300), (T0 + 60 * SECOND, 20.25, 20.25, 20.25, 20.25, 100)]
    assert replay(path, BAR, "bar", "bar_start") == (bars, {})


def test_an_id_on_two_exchanges_is_two_trades_and_a_revised_bar_adds_no_volume(tmp_path):
    trades = write_frames(tmp_path / "trades", [trade(0, i="1", x=4), trade(0, i="1", x=11)])
    assert replay(trades, {"v": "volume"}, "bar") == ([(200,)], {})
    bars = write_frames(tmp_path / "bars", [minute_bar(0, 500)], [minute_bar(60, 70)], [minute_bar(0, 650)])
    assert replay(bars, {"v": "volume"}, "bar") == ([(500,), (70,)], {"revised_bar": 1})


def test_a_quiet_symbols_bar_closes_and_its_window_empties(tmp_path):
    busy = [[trade(second, symbol="BBB")] for second in range(1, 301)]
    last = {"ev": "Q", "sym": "AAA", "bp": 9, "bs": 1, "ap": 11, "as": 1, "t": T0_MS + 300_000}
    early = write_frames(tmp_path / "early", [trade(1)], *busy[:61])
    grace_over = write_frames(tmp_path / "grace_over", busy[61])
    rest = write_frames(tmp_path / "rest", *busy[62:], [last])
    with warptape.FeatureStream({"v": "volume"}, on="bar", device="cpu") as stream:
        closed = [stream.feed(path)["symbol"].to_pylist() for path in (early, grace_over, rest)]
        assert closed == [[], ["AAA", "BBB"], ["BBB"] * 3]
        assert stream.finish()["v"].to_pylist() == [6000, 100]
    assert replay([early, grace_over, rest], {"v": "rolling_sum(size, '60s')"}, "quote") == ([(0,)], {})


def test_each_venue_has_its_own_book_and_stale_levels_go(tmp_path):
    books = [
        (1, [[101, 1], [100, 2]], [[102, 1]]),
        (1, [[101, 0], [99, 3]], [[100.5, 1]]),
        (2, [[100.7, 1]], [[100.9, 1]]),
        (3, [[100.7, 1]], [[100.5, 1]]),  # the vendor's own merged book can cross
    ]
    frames = [[{"ev": "XL2", "pair": "BTC-USD", "x": x, "b": b, "a": a, "t": T0_MS}] for x, b, a in books]
    frames.append([{"ev": "XT", "pair": "BTC-USD", "x": 1, "p": 100, "s": 1, "t": T0_MS}])
    features = {"b": "bid", "a": "ask", "levels": "book_levels(BID)"}
    assert replay(write_frames(tmp_path / "frames", *frames), features, "event", "venue", "flags")[0] == [
        ("1", 0, 101, 102, 2),
        ("1", 0, 99, 100.5, 1),
        ("2", 0, 100.7, 100.9, 1),
        ("3", CROSSED, 100.7, 100.5, 1),
        ("1", 0, 99, 100.5, 1),
    ]


def test_three_spellings_of_a_pair_feed_one_feature_in_time_order(tmp_path):
    lines = ["ticker,conditions,exchange,price,sip_timestamp,size", f'NA,"12,37",4,20,{T0 + 2 * SECOND},7']
    lines += [f"X:BTC-USD,2,1,60000,{T0 + SECOND},2", f"X:BTC-USD,2,1,60000,{-T0},99"]
    (flat := tmp_path / "day.csv.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
    history = {
        "ticker": "X:BTCUSD",
        "results": [{"participant_timestamp": T0, "exchange": 1, "price": 5, "size": 1}],
    }
    streamed = {"ev": "XT", "pair": "BTC-USD", "x": 1, "p": 60002, "s": 4, "t": T0_MS + 3000}
    paths = [flat, write_frames(tmp_path / "rest", history), write_frames(tmp_path / "live", [streamed])]
    rows = [("BTC-USD", 1), ("BTC-USD", 3), ("NA", 7), ("BTC-USD", 7)]
    assert replay(paths, {"total": "accumulate(size)"}, "trade", "symbol") == (rows, {"bad_time": 1})


def test_a_snapshot_without_a_time_is_neither_late_nor_rejected(tmp_path):
    snapshot = {"type": "snapshot", "product_id": "A-B", "bids": [["9", "1"]], "asks": [["11", "1"]]}
    change = {"type": "l2update", "product_id": "A-B", "changes": [["buy", "10", "1"]]}
    frames = [snapshot, change | {"time": "2026-03-10T14:00:00Z"}, snapshot]
    rows = [(T0, 0, 9), (T0, 0, 10), (T0, 0, 9)]
    assert replay(write_frames(tmp_path / "a", *frames), {"b": "bid"}, "book", "ts", "flags") == (rows, {})
    assert len(warptape.replay(tmp_path / "a", {"b": "bid"}, on="book", conflate="1s", device="cpu")) == 1


def test_a_trade_delivered_twice_counts_once_from_either_vendor(tmp_path):
    match = {"type": "match", "product_id": "A-B", "trade_id": 1, "price": "9", "size": "100"}
    cases = [(match | {"time": "2026-03-10T14:00:00Z"}, {}), ([trade(0, i="1", x=4)], {"duplicate_trade": 1})]
    for frame, rejected in cases:
        assert replay(write_frames(tmp_path / "a", frame, frame), {"v": "volume"}, "bar") == (
            [(100,)],
            rejected,
        )

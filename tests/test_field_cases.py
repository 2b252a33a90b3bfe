"""Faults that people have met in feeds and files, from the recording to its rows."""

import json

import pytest

import warptape
from support.files import SECOND, T0, T0_MS, trade, write, write_frames

BAR = {name[0]: name for name in ("open", "high", "low", "close", "volume")}
CROSSED = 4


@pytest.fixture
def replay(tmp_path):
    def run(frames, features, **options):
        return warptape.replay(write_frames(tmp_path / "frames", *frames), features, **options)

    return run


def cells(rows, *names):
    return [tuple(row.values()) for row in rows.select(names).to_pylist()]


def rejected(rows):
    return json.loads(rows.schema.metadata[b"warptape"])["rejected"]


def minute(start_s, volume, **more):
    start_ms = T0_MS + 1000 * start_s
    prices = dict.fromkeys("ohlc", 10)
    return {"ev": "AM", "sym": "BBB", "v": volume, "s": start_ms, "e": start_ms + 60_000, **prices, **more}


def test_one_bad_event_leaves_its_neighbours(tmp_path):
    frame = [trade(1, 11), minute(-60, 500, z=12.5), trade(2, "oops"), {"ev": "??"}, trade(3, 12)]
    path = write(tmp_path / "frames", json.dumps(frame), '[{"ev":"T","sym":"AAA","p":1')
    rows = warptape.replay(path, {"p": "price", "v": "volume"}, on="event")
    assert cells(rows, "symbol", "p", "v") == [("AAA", 11, None), ("BBB", None, 500), ("AAA", 12, None)]
    assert rejected(rows) == {"bad_price": 1, "unknown_event": 1, "invalid_json": 1}


def test_symbols_that_differ_by_dot_or_case_keep_their_own_state(replay):
    prices = {"BRK.B": 1, "BRK.A": 2, "ABCpD": 3, "ABCPD": 4}
    rows = replay([trade(0, price, symbol) for symbol, price in prices.items()], {"mean": "vwap()"})
    assert dict(cells(rows, "symbol", "mean")) == prices


def test_sequence_numbers_neither_drop_trades_nor_raise_alarms(replay):
    trades = [trade(at, i="abcd"[at], q=number) for at, number in enumerate([50, 50, 90, 70])]
    rows = replay([*trades, trade(86_400, i="a", q=3)], BAR, on="bar")
    assert cells(rows, "v", "flags") == [(400, 0), (100, 0)]


def test_late_prints_make_no_spikes_and_count_when_they_were_reported(replay):
    prints = [trade(1, 20.5), trade(2, 20.25, c=[32]), trade(3, 19, c=[37]), trade(4, 500, c=[16])]
    rows = replay([*prints, trade(61, 20.25, trfi=202, pt=T0_MS - 539_000)], BAR, on="bar")
    assert cells(rows, "bar_start", *BAR) == [
        (T0, 20.5, 20.5, 20.25, 20.5, 300),
        (T0 + 60 * SECOND, 20.25, 20.25, 20.25, 20.25, 100),
    ]


def test_one_id_on_two_exchanges_is_two_trades_and_a_revised_bar_is_not_added(replay):
    assert cells(replay([trade(1, i="a", x=1), trade(1, i="a", x=2)], BAR, on="bar"), "v") == [(200,)]
    rows = replay([minute(0, 500), minute(60, 70), minute(0, 650)], BAR, on="bar")
    assert (cells(rows, "v"), rejected(rows)) == ([(500,), (70,)], {"revised_bar": 1})


def test_a_quiet_symbols_bar_closes_by_the_clock_and_its_windows_expire(replay):
    trades = [trade(1), *(trade(second, symbol="BBB") for second in range(1, 300))]
    rows = replay(trades, {"recent": "rolling_sum(size, '60s')"}, on="bar")
    assert cells(rows, "symbol", "ts")[:2] == [("AAA", T0 + 60 * SECOND), ("BBB", T0 + 60 * SECOND)]
    assert cells(rows, "symbol", "ts")[2:] == [("BBB", T0 + end * 60 * SECOND) for end in range(2, 6)]
    quote = {"ev": "Q", "sym": "AAA", "bp": 9, "bs": 1, "ap": 11, "as": 1, "t": T0_MS + 300_000}
    rows = replay([*trades, quote], {"recent": "rolling_sum(size, '60s')"}, on="quote")
    assert cells(rows, "symbol", "recent") == [("AAA", 0)]


def test_a_snapshot_leaves_no_stale_level_and_venues_keep_their_own_books(replay):
    def book(venue, bids, asks):
        return {"ev": "XL2", "pair": "BTC-USD", "x": venue, "b": bids, "a": asks, "t": T0_MS, "r": T0_MS}

    books = [
        book(1, [[101, 1], [100, 2]], [[102, 1]]),
        book(1, [[101, 0], [99, 3]], [[100.5, 1]]),
        book(2, [[100.7, 1]], [[100.9, 1]]),
        book(3, [[100.7, 1]], [[100.5, 1]]),
    ]
    rows = replay(books, {"b": "bid", "a": "ask", "bids": "depth(BID, 10)"}, on="book")
    assert cells(rows, "venue", "b", "a", "bids", "flags")[1:] == [
        ("1", 99, 100.5, 3, 0),
        ("2", 100.7, 100.9, 1, 0),
        ("3", 100.7, 100.5, 1, CROSSED),
    ]

import gzip
import json
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from support.files import SECOND, T0, T0_MS, read, trade, write, write_frames
from warptape.connectors.files.layouts import Layout
from warptape.kernels.errors import WarptapeError
from warptape.kernels.records import (
    ADDS_VOLUME,
    BAR,
    ENDS_MESSAGE,
    EXTENDED_HOURS,
    LEVEL,
    QUOTE,
    ROUND_THE_CLOCK,
    STARTS_SNAPSHOT,
    TRADE,
)

FLAT_TRADES = (
    "ticker,conditions,correction,exchange,id,participant_timestamp,price,sequence_number,"
    "sip_timestamp,size,tape,trf_id,trf_timestamp"
)
DEPTH = "exchange,symbol,timestamp,local_timestamp,is_snapshot,side,price,amount"
US = T0 // 1000
DAY = 86_400


def test_a_flat_files_quirks_give_one_instrument_in_time_order(tmp_path, caplog):
    rows = [
        f'NA,"12,37",0,4,1,0,20.5,1,{T0 + 2 * SECOND},0.250000,3,202,0',
        f"NA,,0,4,2,0,20.5,2,{-T0},100,3,0,0",
        f"X:BTC-USD,2,0,1,3,0,60000,1,{T0 + SECOND},0.5,3,0,0",
        f"X:BTC-USD,1,0,1,4,0,60001,2,{T0 + 3 * SECOND},0.5,3,0,0",
    ]
    (flat := tmp_path / "day.csv.gz").write_bytes(gzip.compress("\n".join([FLAT_TRADES, *rows]).encode()))
    rest = {
        "ticker": "X:BTCUSD",
        "results": [{"participant_timestamp": T0, "exchange": 1, "price": 5, "size": 1}],
    }
    streamed = {"ev": "XT", "pair": "BTC-USD", "x": 1, "p": 60002, "s": 1, "t": T0_MS + 4000}
    result = read([flat, write_frames(tmp_path / "rest", rest), write_frames(tmp_path / "live", [streamed])])
    assert result.names == [("BTC-USD", "1"), ("NA", None)]
    assert result.seconds == [0, 1, 2, 3, 4]
    assert result.events["side"].tolist() == [0, 1, 0, -1, 0]
    assert result.events["flags"][2] == ADDS_VOLUME | EXTENDED_HOURS
    assert result.rejected == {"bad_time": 1}
    assert "day.csv.gz line 3" in caplog.text


@pytest.mark.parametrize(
    ("lines", "event"),
    [
        (
            [FLAT_TRADES, f'AAA,"14,37",0,4,007,1,10.0,1,{T0},100.000000,3,202,0'],
            trade(0, c=[14, 37], x=4, i="007", trfi=202),
        ),
        (
            [
                "ticker,conditions,correction,exchange,price,sip_timestamp,size",
                f"O:A261218C1,248,0,302,10,{T0},100",
            ],
            trade(0, symbol="O:A261218C1", c=[248], x=302),
        ),
        (
            ["ticker,conditions,exchange,id,participant_timestamp,price,size", f"X:A-USD,1,23,a-1,{T0},2,3"],
            {"ev": "XT", "pair": "A-USD", "c": [1], "x": 23, "i": "a-1", "t": T0_MS, "p": 2, "s": 3},
        ),
        (
            ["Ticker,ask_exchange,ask_price,ask_size,bid_price,bid_size,sip_timestamp", f"A,1,2,3,0,0,{T0}"],
            {"ev": "Q", "sym": "A", "ap": 2, "as": 3, "bp": 0, "bs": 0, "t": T0_MS},
        ),
        (
            ["ticker,ask_exchange,ask_price,bid_price,participant_timestamp", f"C:EUR-USD,48,1.2,1.1,{T0}"],
            {"ev": "C", "p": "EUR/USD", "a": 1.2, "b": 1.1, "t": T0_MS},
        ),
        (
            ["ticker,value,timestamp", f"I:SPX,5000.5,{T0}"],
            {"ev": "V", "T": "I:SPX", "val": 5000.5, "t": T0_MS},
        ),
        (["ticker,timestamp,price,size", f"CLF7-CLG7,{T0},-0.5,100"], trade(0, -0.5, "CLF7-CLG7")),
        (
            ["ticker,volume,open,close,high,low,window_start,transactions", f"A,9,2,3,4,1,{T0},5"],
            {"ev": "AM", "sym": "A", "v": 9, "o": 2, "c": 3, "h": 4, "l": 1, "s": T0_MS, "e": T0_MS + 60_000},
        ),
    ],
    ids=["stock", "option", "crypto", "quote", "forex", "index", "spread", "bar"],
)
def test_a_flat_files_row_gives_the_same_record_as_its_frame(tmp_path, lines, event):
    assert read(write(tmp_path / "a", *lines)).same_as(read(write_frames(tmp_path / "b", [event])))


def test_correction_records_are_not_new_trades(tmp_path):
    rows = [f"AAA,,{code},4,{code},0,20,1,{T0},{code},3,0,0" for code in (0, 1, 7, 8, 10, 11, 12)]
    result = read(write(tmp_path / "a", FLAT_TRADES, *rows))
    assert result.values(1) == [0, 1, 7, 8]
    assert result.rejected == {"correction_record": 3}


def test_depth_rows_form_messages_and_each_snapshot_starts_afresh(tmp_path):
    both = STARTS_SNAPSHOT | ENDS_MESSAGE
    rows = [  # symbol, time, snapshot, price, expected flags
        ("A", 0, "true", 1, STARTS_SNAPSHOT),
        ("A", 0, "true", 2, ENDS_MESSAGE),
        ("A", 0, "false", 3, ENDS_MESSAGE),
        ("B", 0, "true", 4, both),
        ("A", 1, "false", 5, ENDS_MESSAGE),
        ("A", 1, "false", "oops", None),
        ("A", 2, "true", 6, both),
        ("A", 3, "true", 7, both),
    ]
    lines = [
        f"venue,{name},{US + at},{US + at + 9},{mark},ask,{price},0" for name, at, mark, price, _ in rows
    ]
    result = read(write(tmp_path / "a", DEPTH, *lines))
    assert result.events["flags"].tolist() == [ROUND_THE_CLOCK | row[4] for row in rows if row[4]]
    assert result.events[["received_ts", "kind", "side"]][0].tolist() == (T0 + 9000, LEVEL, -1)
    assert result.names == [("A", "venue"), ("B", "venue")]


def test_depth_keeps_its_order_of_arrival_when_event_times_step_back(tmp_path):
    lines = [f"v,A,{US + at},{US + 9 + n},false,bid,1,{n}" for n, at in enumerate([5, 3, 4])]
    assert read(write(tmp_path / "a", DEPTH, *lines)).values(1) == [0, 1, 2]


def test_interleaved_levels_of_one_instant_are_one_message_for_each_book(tmp_path):
    lines = [f"{name},{T0},{side},1,1" for side in ("bid", "ask") for name in "BA"]
    result = read(write(tmp_path / "a", "symbol,time,side,price,size", *lines))
    assert result.symbols == ["B", "B", "A", "A"]
    assert result.events["flags"].tolist() == [0, ENDS_MESSAGE] * 2


def test_tardis_trades_and_quotes_are_by_venue(tmp_path):
    start = "exchange,symbol,timestamp,local_timestamp"
    trades = write(tmp_path / "t", f"{start},id,side,price,amount", f"v,A,{US},{US},1,sell,2,3")
    quotes = write(
        tmp_path / "q", f"{start},ask_amount,ask_price,bid_price,bid_amount", f"v,A,{US},{US},4,3,1,2"
    )
    result = read([trades, quotes])
    assert result.names == [("A", "v")]
    assert result.events[["kind", "side"]].tolist() == [(TRADE, -1), (QUOTE, 0)]
    assert result.events["values"][1, :4].tolist() == [1, 2, 3, 4]


def test_one_table_may_hold_quotes_and_trades():
    columns = {"sym": ["A"] * 4, "t": [T0_MS] * 4, "p": [None, 5, 6, -1], "s": [None, 1, 1, 1]}
    result = read(pa.table(columns | {"bp": [1, None, 3, None], "ap": [2, None, 4, None]}))
    assert result.events["kind"].tolist() == [QUOTE, TRADE, QUOTE, TRADE]
    assert result.values() == [1, 5, 3, 6]
    assert result.rejected == {"bad_price": 1}


def test_parquet_columns_of_any_fitting_type_equal_the_csv(tmp_path):
    columns = {
        "symbol": pa.array(["A", None, "B"], pa.large_string()).dictionary_encode(),
        "timestamp": pa.array([T0_MS] * 3, pa.timestamp("ms", "America/New_York")),
        "price": pa.array([10.1] * 3, pa.float32()),
        "size": [Decimal("0.3")] * 3,
        "conditions": [[12, 37], [], None],
        "id": [1, 2, None],
    }
    pq.write_table(pa.table(columns), tmp_path / "a", row_group_size=2)
    same = write(tmp_path / "b", ",".join(columns), f'A,{T0},10.1,0.3,"12,37",1', f"B,{T0},10.1,0.3,,")
    assert read(tmp_path / "a").same_as(read(same))
    assert read(pa.table(columns)).same_as(read(same))
    assert read(tmp_path / "a").rejected == {"bad_symbol": 1}


def test_other_names_are_mapped_and_win_over_known_ones(tmp_path):
    path = write(tmp_path / "a", "Zeit,Kurs,price,Menge", f"{T0},2,3,4")
    assert read(path, columns={"time": "zeit", "price": "Kurs", "size": "Menge"}).values() == [2]
    with pytest.raises(WarptapeError, match="'Zeit' is not one of time, date"):
        read(path, columns={"Zeit": "time"})


@pytest.mark.parametrize(
    ("name", "option", "symbol"),
    [
        ("BRK.B.csv", None, "BRK.B"),
        ("trades_SPY_2026.csv", None, "SPY"),
        ("eth-perp-20260310_1m.csv", None, "eth-perp"),
        ("SPY.csv", "QQQ", "QQQ"),
    ],
)
def test_without_a_symbol_column_the_option_or_the_files_name_gives_it(tmp_path, name, option, symbol):
    assert read(write(tmp_path / name, "time,price,size", f"{T0},1,1"), symbol=option).symbols == [symbol]


@pytest.mark.parametrize(
    ("starts_s", "length_s"),
    [
        ([0, 300, 600, 3000], 300),
        ([0, 300, 420], 60),
        ([*range(0, 6000, 60), 6007], 60),
        ([0, 3 * DAY - 3600, 4 * DAY - 3600], DAY),
        ([0, 7 * DAY, 14 * DAY - 3600], 7 * DAY),
        ([0], 15),
        ([-10 * 3600], DAY),
    ],
)
def test_bars_show_their_length_or_take_the_given_one(tmp_path, starts_s, length_s):
    rows = [f"{T0 + start * SECOND},2,3,1,2,9" for start in starts_s]
    events = read(write(tmp_path / "a", "time,open,high,low,close,volume", *rows), bar_ns=15 * SECOND).events
    assert events["detail"].tolist() == [T0 + start * SECOND for start in starts_s]
    assert set(events["ts"] - events["detail"]) == {length_s * SECOND}
    assert set(events["kind"]) == {BAR}


def test_a_reply_that_runs_newest_first_is_turned_round_and_keeps_exact_sizes(tmp_path):
    results = [{"sip_timestamp": T0 + 1, "price": 3, "size": 0, "decimal_size": "0.25"}]
    results += [{"sip_timestamp": T0, "price": price, "size": 7} for price in (2, "oops", 1)]
    result = read(write(tmp_path / "AAA.json", json.dumps({"results": results, "status": "OK"}, indent=1)))
    assert result.events["values"][:, :2].tolist() == [[1, 7], [2, 7], [3, 0.25]]
    assert result.events["ts"][-1] == T0 + 1
    assert result.rejected == {"bad_price": 1}


def test_clean_tables_are_read_without_pandas(tmp_path):
    write(tmp_path / "a.csv", FLAT_TRADES, f'A,"12,37",0,4,1,0,2.5,1,{T0},1,3,0,0')
    write(
        tmp_path / "b.csv",
        "time,open,high,low,close",
        "2026-03-10 14:00Z,1,1,1,1",
        "2026-03-10 14:01Z,1,1,1,1",
    )
    pq.write_table(pa.table({"sym": ["A"], "t": [T0], "bp": [None], "ap": [2.0]}), tmp_path / "c.parquet")
    program = (
        "import sys; sys.path[:0] = sys.argv[2:]; from support.files import read;"
        "print(len(read(sys.argv[1]).events), {'pandas'} & set(sys.modules))"
    )
    output = subprocess.run(
        [sys.executable, "-c", program, tmp_path, *sys.path], capture_output=True, text=True
    )
    assert output.stdout == "4 set()\n", output.stderr


@pytest.mark.parametrize(
    ("pattern", "symbol", "count", "bar_s"),
    [
        ("polygon/ws_crypto_XQ*", "CHZ-USD", 10_795, None),
        ("polygon/ws_stocks*", "MSFT", 9, None),
        ("polygon/flatfile/stock_quotes*", "MSFT", 99, None),
        ("polygon/rest_2020/stocks_historic_trades*", "AAPL", 500, None),
        ("polygon/rest_2020/stocks_historic_quotes*", "AAPL", 500, None),
        ("polygon/rest_2020/crypto_historic*", "BTC-USD", 100, None),
        ("polygon/rest_2020/crypto_snapshot*", "BTC-USD", 1000, None),
        ("polygon/rest_2020/stocks_aggregates*", "AAPL", 21, DAY),
        ("polygon/rest_2020/stocks_grouped*", "PEB", 8374, DAY),
        ("polygon/rest_client/v3_quotes*", "AAPL", 20, None),
        ("polygon/rest_client/v3_trades*", "AAPL", 2, None),
        ("polygon/rest_client/v2_aggs*", "AAPL", 2, DAY),
        ("alpaca/*", "SPOT", 23_991, None),
        ("lobster/*message*", "AMZN", 11_419 + 55_070 + 2 * 51_450, None),
        ("bars/SPY*", "SPY", 102_236, 60),
        ("bars/FXY*", "FXY", 78_974, 60),
        ("bars/DBB*", "DBB", 38_964, 60),
        ("bars/AMD*", "AMD", 5000, 60),
        ("bars/btc*", "btc-perp", 45_031, 60),
    ],
)
def test_real_files_load_whole(real_data, pattern, symbol, count, bar_s):
    result = read(sorted(real_data.glob(pattern)))
    assert (result.names[0][0], len(result.events), result.rejected) == (symbol, count, {})
    if bar_s:
        assert np.all(result.events["ts"] - result.events["detail"] == bar_s * SECOND)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        (
            "polygon/flatfile/stocks_minute_candlesticks_example.csv",
            r"line 2: window_start '\d{17}' is not a",
        ),
        ("polygon/conditions_stocks_2026.json", "or Polygon's reply with trades, quotes or bars"),
        ("lobster/AMZN_2012-06-21_34200000_57600000_orderbook_1.csv.gz", "have no times"),
        ("lean/minute/ibm/20131007_quote.zip", "bars of bids and asks"),
    ],
)
def test_real_files_that_cannot_be_used_are_refused_with_the_cause(real_data, name, cause):
    with pytest.raises(WarptapeError, match=cause):
        read(real_data / name)


@pytest.mark.parametrize(
    "lines",
    [
        ("DATE,TIME_M,SYM_ROOT,SIZE,PRICE", "20260310,10:00:00.000000000,AAA,1,10"),
        ("price,quantity,transact_time", f"10,1,{T0_MS}"),
        ("Gmt time,best_bid_price,best_ask_price", "10.03.2026 14:00:00.000,10,11"),
        (",price,size", "2026-03-10 10:00:00-04:00,10,1"),
        ("Unnamed: 0,date,price,size,timezone,sentiment", "0,2026-03-10 14:00,10,1,UTC,1"),
        ("Price,Close,High,Low,Open", "Ticker,AAA,AAA,AAA,AAA", "Date,,,,", "2026-03-10 13:59,9,11,9,10"),
        ("Date,Close/Last,Open,High,Low,close_time", "2026-03-10 13:59,$9,$10,$11,$9,0"),
    ],
)
def test_times_are_found_under_the_names_that_other_tools_save(tmp_path, lines):
    result = read(write(tmp_path / "AAA.csv", *lines), bar_ns=60 * SECOND)
    assert (result.symbols, result.seconds, result.values()) == (["AAA"], [0], [10])


def test_the_index_of_a_data_frame_gives_its_times():
    frame = pd.DataFrame({"price": [10.0], "size": [1]}, pd.to_datetime([T0], utc=True))
    assert read(frame, symbol="AAA").seconds == [0]


def test_a_choice_of_unusual_time_columns_is_left_to_the_user(tmp_path):
    path = write(tmp_path / "a.csv", "date,exch_time,my_time,price,size", "2026-03-10,14:00,14:01,10,1")
    with pytest.raises(WarptapeError, match="may be in 'exch_time' or 'my_time'"):
        read(path)
    assert read(path, columns={"time": "my_time"}).seconds == [60]


def test_a_trade_whose_buyer_was_the_maker_is_a_sellers(tmp_path):
    path = write(tmp_path / "a.csv", "time,price,qty,isBuyerMaker", f"{T0},1,1,True", f"{T0},1,1,False")
    assert read(path).events["side"].tolist() == [-1, 1]


def test_levels_that_may_be_trades_are_left_to_the_user(tmp_path):
    path = write(tmp_path / "a.csv", "time,side,price,size", f"{T0},buy,9,1", f"{T0},buy,8,0")
    with pytest.raises(WarptapeError, match=r'many sizes are 0.*set kind = "trades" or "levels"'):
        read(path)
    for name, kind in ("trades", TRADE), ("levels", LEVEL):
        assert read(path, layouts={"mine": Layout(kind=name)}).events["kind"].tolist() == [kind] * 2

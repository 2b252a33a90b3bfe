"""What a table means beyond the names of its columns: its source, its instruments and its bars."""

import json

import pandas as pd
import pytest

import warptape
from support.files import SECOND, T0, T0_MS, read, write
from warptape.connectors.files.layouts import Layout
from warptape.connectors.files.tables import table
from warptape.kernels.errors import WarptapeError
from warptape.kernels.records import ADDS_VOLUME, REGULAR_TRADE, SETS_HIGH_LOW, TRADE

BARS = "time,open,high,low,close"
NAN = float("nan")
DATABENTO = "ts_recv,ts_event,rtype,publisher_id,instrument_id"

# A file's name, its lines, and the symbol, seconds after T0, side and first values of its last event.
SOURCES = {
    "AAUSDT-trades-2026-03-10.csv": ([f"1,2.5,3,7.5,{T0_MS},True,True"], ("AAUSDT", 0, -1, 2.5, 3)),
    "AAUSD_PERP-trades-2026-03.csv": (
        ["id,price,qty,base_qty,time,is_buyer_maker", f"1,2.5,3,7.5,{T0_MS},false"],
        ("AAUSD_PERP", 0, 1, 2.5, 3),
    ),
    "AAUSDT-aggTrades-2026-03.csv": ([f"1,2.5,3,4,5,{T0_MS},true"], ("AAUSDT", 0, -1, 2.5, 3)),
    "AAUSDT-4h-2026-03.csv": (
        [f"{T0_MS},2,3,1,2,9,{T0_MS + 14_399_999},1,1,1,1,0"],
        ("AAUSDT", 14_400, 0, 2, 3),
    ),
    "AAUSD_60.CSV": ([f"{T0 // SECOND},2,3,1,2,9,1,"], ("AAUSD", 3600, 0, 2, 3)),
    "DAT_ASCII_AABB_M1_2026.csv": (["20260310 090000;2;3;1;2;0"], ("AABB", 60, 0, 2, 3)),
    "DAT_MT_AABB_M1_2026.csv": (["2026.03.10,09:00,2,3,1,2,0"], ("AABB", 60, 0, 2, 3)),
    "ZZ 06-26.Last.txt": (["20260310 140000 5000000;2.5;2;3;7"], ("ZZ 06-26", 0.5, 0, 2.5, 7)),
    "ZZ.Last.txt": (["20260309;2;3;1;2;9", "20260310;2;3;1;2;9"], ("ZZ", 36_000, 0, 2, 3)),
    "US301.csv": (["2026.03.10,13:58,2,3,1,2,9", "2026.03.10,13:59,2,3,1,2,9"], ("US30", 0, 0, 2, 3)),
    "ZZ Historical Data.csv": (
        ['"Date","Price","Open","High","Low","Vol.","Change %"', '"03/13/2026","2","2","3","1","1.25M","1%"'],
        ("ZZ", 3 * 86_400 + 36_000, 0, 2, 3, 1, 2, 1_250_000),
    ),
    "ZZ_ib.csv": (
        [
            "date,open,high,low,close,volume,barCount",
            *(f"20260310 09:{n}:00 US/Eastern,2,3,1,2,-1,1" for n in (58, 59)),
        ],
        ("ZZ", 0, 0, 2, 3, 1, 2, NAN),
    ),
    "EQY_US_ALL_TRADE_20260310": (
        [
            "Time|Exchange|Symbol|Sale Condition|Trade Volume|Trade Price|Trade Correction Indicator",
            "093000500000000|N|ZZ A|@  I|7|2.5|00",
        ],
        ("ZZ A", -1799.5, 0, 2.5, 7),
    ),
    "crypto/gdax/minute/aausd/20260310_trade.zip/20260310_aausd_minute_trade.csv": (
        ["50400000,2,3,1,2,9"],
        ("AAUSD", 60, 0, 2, 3),
    ),
    "sampled.csv": (
        [
            f"{DATABENTO},side,price,size,bid_px_00,ask_px_00",
            f"{T0},{T0 - 99},195,1,7,B,9,1,2500000000,{2**63 - 1}",
        ],
        ("7", 0, 0, 2.5, NAN, NAN),
    ),
    "resaved.csv": (
        [f"{DATABENTO},action,depth,price,size", f"{T0},{T0},0,1,7,T,0,5528,1"],
        ("7", 0, 0, 5528, 1),
    ),
    "alpaca.json": (
        [
            json.dumps(
                {"quotes": {"ZZ": [{"t": "2026-03-10T14:00:00Z", "bp": 2, "bs": 1, "ap": 3, "c": ["R"]}]}}
            )
        ],
        ("ZZ", 0, 0, 2, 1, 3),
    ),
}


@pytest.mark.parametrize("name", SOURCES)
def test_a_sources_file_is_known_by_its_name_and_shape(tmp_path, name):
    lines, (symbol, seconds, side, *values) = SOURCES[name]
    result = read(write(tmp_path / name, *lines))
    assert (result.symbols[-1], result.seconds[-1], result.events["side"][-1]) == (symbol, seconds, side)
    assert result.events["values"][-1, : len(values)].tolist() == pytest.approx(values, nan_ok=True)
    assert not result.rejected


def test_a_file_with_no_header_that_may_be_of_several_layouts_says_what_to_set(tmp_path):
    path = write(tmp_path / "ZZ.csv", "20260310 140000;2;3;1;2;0", "20260310 140100;2;3;1;2;0")
    with pytest.raises(
        WarptapeError, match=r"no header.*choose --layout from .*histdata-bars.*ninjatrader-bars"
    ):
        read(path)
    assert read(path, layout="ninjatrader-bars").seconds == [0, 60]
    with pytest.raises(WarptapeError, match="layout is 'ninja', which is not one of"):
        read(path, layout="ninja")
    with pytest.raises(WarptapeError, match="takes their date from the file's name"):
        read(path, layout="lean-bars")


def test_a_layout_of_ones_own_names_and_scales_columns(tmp_path):
    (config := tmp_path / "my.toml").write_text(
        """
        [layouts.broker]
        file_name = 'fills_(?P<symbol>\\w+)'
        names = ["time", "side", "price", "size"]
        words.side = { K = "buy", V = "sell" }
        price_scale = 100
        day_first = true
        timezone = "Europe/Berlin"
        [layouts.german]
        columns = { time = "Zeit", price = "Kurs", size = "Menge" }
        """
    )
    paths = [
        write(tmp_path / "fills_zz.txt", "10/03/2026 15:00;V;250;1"),
        write(tmp_path / "YY.csv", "Umsätze", "Zeit;Kurs;Menge", f"{T0 + 1};3,5;1"),
    ]
    rows = warptape.replay(paths, {"p": "price"}, config=config).select(["symbol", "ts", "p"]).to_pydict()
    assert rows == {"symbol": ["ZZ", "YY"], "ts": [T0, T0 + 1], "p": [2.5, 3.5]}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"file_name": "("}, "file_name.*not a regular expression"),
        ({"like": "nobody"}, "like is 'nobody'"),
        ({"symbol": "{ticker}"}, "only the named groups of file_name"),
        ({"timezone": "Mars"}, "timezone is 'Mars'"),
        ({"levels": {"bid": "b{n}"}}, "levels needs bid, bid_size"),
        ({"price_scal": 1}, "did you mean price_scale"),
        ({"columns": {"cost": "x"}}, "columns.cost"),
    ],
)
def test_a_mistake_in_a_layout_is_named(keys, message):
    with pytest.raises(WarptapeError, match=f"layouts.mine.*{message}"):
        warptape.replay("any.csv", {"p": "price"}, layouts={"mine": keys})


def test_a_layout_that_fits_any_table_leaves_known_sources_alone(tmp_path):
    path = write(tmp_path / "a", f"{DATABENTO},action,depth,price,size", f"{T0},{T0},0,1,7,T,0,2500000000,1")
    assert read(path, layouts={"mine": Layout(day_first=True)}).values() == [2.5]


@pytest.mark.parametrize(
    ("names", "option", "symbols"),
    [
        (["SPY_2025_Q4.csv", "trades_SPY_20260310.csv", "old/SPY.csv"], None, ["SPY"] * 3),
        (["spy_2025.csv", "spy_2026_page2.csv"], None, ["spy"] * 2),
        (["SPY_trades.csv", "SPY_NBBO.csv", "SPY_L2.csv"], None, ["SPY"] * 3),
        (["spy_january.csv", "spy_2026Q2.csv", "spy_orderbook_snapshots.csv"], None, ["spy"] * 3),
        (["AA-USD.csv", "AA-USD_PERP.csv"], None, ["AA-USD", "AA_USD_PERP"]),
        (["AA-USD.csv", "AA-USD_COINBASE.csv"], "AA-USD", ["AA-USD"] * 2),
        (["spy.csv", "quotes.csv"], "spy", ["spy"] * 2),
        (["SPY.csv", "MAR.csv"], "SPY", ["SPY"]),
        (["BRK_A.csv", "BRK_B.csv"], None, ["BRK_A", "BRK_B"]),
        (["data_aapl.csv", "data_msft.csv"], None, ["aapl", "msft"]),
        (["stock_7203.csv", "stock_6758.csv"], None, ["stock_7203", "stock_6758"]),
        (["AAA/trades.csv", "BBB/trades.csv"], None, ["AAA", "BBB"]),
        (["symbol=AAA/part-0.csv", "symbol=AAA/part-1.csv"], None, ["AAA"] * 2),
        (["AAA.csv", "BBB.csv"], "BBB", ["BBB"]),
        (["aaa.csv", "bbb.csv"], "bbb", ["bbb"]),
        (["ZZH6.csv", "ZZM6.csv"], "ZZ", ["ZZ"] * 2),
        (["SPY_TAQ.csv", "TAQ_SPY.csv", "SPY.csv", "more.csv"], "SPY", ["SPY"] * 4),
    ],
)
def test_files_are_one_instrument_only_if_their_names_agree(tmp_path, names, option, symbols):
    paths = [write(tmp_path / name, "time,price,size", f"{T0},1,1") for name in names]
    assert read(paths, symbol=option).symbols == symbols


def test_a_file_that_the_symbol_leaves_out_is_named_with_the_way_to_keep_it(tmp_path, caplog):
    paths = [write(tmp_path / name, "time,price,size", f"{T0},1,1") for name in ("NOW.csv", "WAS.csv")]
    assert read(paths, symbol="NOW").symbols == ["NOW"]
    assert "WAS.csv is left out" in caplog.text
    assert read(paths, symbol="NOW", layouts={"one": Layout(symbol="NOW")}).symbols == ["NOW"] * 2


def test_an_id_or_a_publisher_tells_instruments_apart_where_it_varies(monkeypatch):
    quotes = pd.DataFrame({"time": T0, "instrument_id": [7, 7, 8], "bid": 1.0, "ask": 2.0})
    assert read(quotes).symbols == ["7", "7", "8"]
    assert read(quotes[:2], symbol="ZZ").symbols == ["ZZ", "ZZ"]
    by_venue = read(quotes.assign(symbol="ZZ", ex=["N", "P", "N"]), columns={"publisher": "ex"})
    assert by_venue.names == [("ZZ", "N"), ("ZZ", "P")]
    monkeypatch.setattr(table, "BLOCK_EVENTS", 2)
    with pytest.raises(WarptapeError, match="'instrument_id' begins with one value, but has others later"):
        read(quotes, symbol="ZZ")


def test_a_row_with_no_time_and_integers_saved_as_floats_change_no_instrument(tmp_path):
    lines = ["ts_event,rtype,publisher_id,instrument_id,open,high,low,close", "ns,-,-,-,$,$,$,$"]
    result = read(write(tmp_path / "a", *lines, f"{T0},34.0,1.0,7.0,2.5,2.5,2.5,2.5"))
    assert (result.names, result.seconds, result.rejected) == ([("7", None)], [3600], {"bad_time": 1})


def test_the_tapes_letters_have_the_effects_that_polygon_lists(real_data):
    listed = json.loads((real_data / "polygon/conditions_stocks_2026.json").read_text())["results"]
    letters = [
        (condition["id"], f"{'@' if tape == 'UTP' else ' '}{letter}")
        for condition in listed
        for tape, letter in condition.get("sip_mapping", {}).items()
        if condition["type"] == "sale_condition" and condition["id"] not in (6, 35, 55)  # retired meanings
    ]
    trades = pd.DataFrame({"symbol": "ZZ", "time": T0, "price": 1.0, "size": 1}, range(len(letters)))
    by_number, by_letter = (read(trades.assign(conditions=each)) for each in zip(*letters, strict=True))
    assert by_letter.events["flags"].tolist() == by_number.events["flags"].tolist()
    numbers = [23 if number == 24 else number for number, _ in letters]  # the tape has one letter for both
    assert by_letter.same_as(read(trades.assign(conditions=numbers)))


def test_taq_has_letters_and_corrections(tmp_path):
    rows = [("@", "00"), ("4", "00"), ("F I", "01"), ("@", "08"), ("@", "10")]
    lines = (f"20260310,10:00:00,ZZ,{condition},1,2,{code}" for condition, code in rows)
    path = write(tmp_path / "a", "DATE,TIME_M,SYM_ROOT,TR_SCOND,SIZE,PRICE,TR_CORR", *lines)
    result = read(path, columns={"correction": "of another table"})
    assert result.events["flags"].tolist() == [REGULAR_TRADE, ADDS_VOLUME | SETS_HIGH_LOW, ADDS_VOLUME]
    assert result.rejected == {"void_trade": 1, "correction_record": 1}


def test_an_options_letters_are_not_those_of_stocks(tmp_path):
    path = write(tmp_path / "a", "symbol,time,price,size,c", f"ZZ260320C00100000,{T0},1,1,I")
    assert read(path).events["flags"].tolist() == [REGULAR_TRADE]


@pytest.mark.parametrize(
    ("name", "stamps", "start", "end"),
    [
        ("closeTime", [T0_MS - 1, T0_MS + 59_999], "2026-03-10 13:59", "2026-03-10 14:00"),
        ("bar_end", ["2026-03-11 00:00Z", "2026-03-12 00:00Z"], "2026-03-10", "2026-03-11"),
        ("end_date", ["2026-03-10", "2026-03-11"], "2026-03-10", "2026-03-11"),
        ("close_time", ["2026-03-10 16:00-04:00", "2026-03-11 16:00-04:00"], "2026-03-10", "2026-03-11"),
        ("period_end", ["2026-02-28", "2026-03-31", "2026-04-30"], "2026-02-01", "2026-03-01"),
        ("send_time", [T0_MS, T0_MS + 60_000], "2026-03-10 14:00", "2026-03-10 14:01"),
    ],
)
def test_a_column_named_as_an_end_stays_one_when_it_is_mapped(tmp_path, name, stamps, start, end):
    path = write(tmp_path / "a", BARS.replace("time", name), *(f"{stamp},2,3,1,2" for stamp in stamps))
    first = read(path, columns={"time": name}).events[0]
    assert (first["detail"], first["ts"]) == (pd.Timestamp(start).value, pd.Timestamp(end).value)


@pytest.mark.parametrize("block_events", [1, 2, 3, 100])
def test_a_bars_last_version_stands_however_its_table_is_cut(monkeypatch, block_events):
    monkeypatch.setattr(table, "BLOCK_EVENTS", block_events)
    bars = pd.DataFrame({"symbol": [*"ABABABA"], "time": [T0_MS + n * 60_000 for n in (0, 0, 0, 1, 1, 1, 0)]})
    result = read(bars.assign(open=1, high=9, low=1, close=range(1, 8)), bar_ns=60 * SECOND)
    assert (result.values(3), result.rejected) == ([2, 7, 5, 6], {"revised_bar": 3})


def test_bars_that_share_times_but_not_opens_are_not_taken_for_versions(tmp_path):
    rows = (f"2026-03-10,{n},9,1,2,09:3{n}" for n in range(1, 6))
    with pytest.raises(WarptapeError, match="4 of its first 5 bars share a time"):
        read(path := write(tmp_path / "a", "date,open,high,low,close,end", *rows))
    assert len(read(path, columns={"time": "end"}).events) == 5


def test_a_close_far_outside_its_bar_is_a_fault_and_a_settlement_near_it_is_not(tmp_path, caplog):
    rows = (f"{T0_MS + n * 60_000},100,101,99,{close}" for n, close in enumerate([100, 102, 1.02, 150]))
    result = read(write(tmp_path / "a", BARS, *rows))
    assert (result.values(3), result.rejected) == ([100, 102], {"outside_range": 2})
    assert "line 4 (close '1.02')" in caplog.text


def test_an_adjusted_close_that_the_user_maps_may_lie_outside_its_bar(tmp_path):
    path = write(tmp_path / "a", f"{BARS},Adj Close", "2026-03-10,100,101,99,100,80")
    assert read(path, columns={"close": "Adj Close"}).values(3) == [80]


@pytest.mark.parametrize(
    ("prices", "kept"), [([1, 0, -0.5, -2], 4), ([1, 0, -1, -5, -999, -9999], 1), ([1, -5], 1)]
)
def test_prices_below_zero_are_real_unless_they_are_a_lone_mark(tmp_path, prices, kept):
    path = write(tmp_path / "a", "time,price,size", *(f"{T0},{price},1" for price in prices))
    assert read(path).values() == prices[:kept]
    assert read(path, layouts={"power": Layout(negative_prices=True)}).values() == prices


@pytest.mark.parametrize("block_events", [1, 100])
def test_negative_prices_vouch_only_for_their_own_instrument_in_any_block(monkeypatch, caplog, block_events):
    monkeypatch.setattr(table, "BLOCK_EVENTS", block_events)
    trades = pd.DataFrame({"symbol": [*"AAABBB"], "time": T0, "price": [0, -2, -3, 0, -4, 5], "size": 1})
    assert read(trades).values() == [0, -2, -3, 5]
    assert "are taken as real" in caplog.text
    assert read(trades, layouts={"stocks": Layout(negative_prices=False)}).values() == [5]


@pytest.mark.parametrize(
    "spell", [lambda days: days.strftime("%m/%d/%Y"), lambda days: days.as_unit("s").asi8]
)
def test_a_long_history_has_its_old_dates(spell):
    days = pd.date_range("1895-01-01", "1985-01-01", freq="13D").union(pd.to_datetime(["1970-01-01"]))
    result = read(pd.DataFrame({"time": spell(days), "price": 1.0, "size": 1}), symbol="A")
    assert (result.events["ts"].tolist(), result.rejected) == (days.as_unit("ns").asi8.tolist(), {})


@pytest.mark.parametrize("zone", [None, "America/New_York"])
def test_the_first_instant_of_1970_among_later_times_is_no_time(tmp_path, zone):
    rows = (f"{time},1,1" for time in ["1970-01-01 00:00:00", "2026-03-10 14:00:00", "1700-01-01"] * 20)
    assert read(write(tmp_path / "a", "time,price,size", *rows), timezone=zone).rejected == {"bad_time": 40}


def databento_bars(step_s, rtype=33, count=20):
    times = [T0 + n * step_s * SECOND for n in range(count)]
    prices = dict.fromkeys(["open", "high", "low", "close"], 2.5)
    return pd.DataFrame({"ts_event": times, "rtype": rtype, "publisher_id": 1, "symbol": "ZZ", **prices})


def lengths_s(result):
    return set((result.events["ts"] - result.events["detail"]) // SECOND)


@pytest.mark.parametrize(
    ("step_s", "rtype", "text"), [(300, 33, "300s"), (86_400, 34, "1d"), (60, 34, "60s")]
)
def test_resampled_bars_are_not_taken_for_the_length_that_they_state(step_s, rtype, text):
    bars = databento_bars(step_s, rtype)
    with pytest.raises(WarptapeError, match=f"but they are {text} apart.*`bar` in a layout"):
        read(bars)
    assert lengths_s(read(bars, layouts={"own": Layout(like="databento-bars", bar=text)})) == {step_s}


def test_a_stated_length_stands_for_sparse_bars_and_gives_way_to_that_of_the_run(tmp_path):
    assert lengths_s(read(databento_bars(60, count=99).iloc[[0, 10, 20, 30, 47, 60, 90]])) == {60}
    assert lengths_s(read(databento_bars(300), bar_ns=3600 * SECOND)) == {300}
    with pytest.raises(WarptapeError, match="several lengths"):
        read(pd.concat([databento_bars(60), databento_bars(3600, 34).assign(symbol="YY")]))
    lines = (f"{T0 // SECOND + 300 * n},2,3,1,2,5,1" for n in range(20))
    with pytest.raises(WarptapeError, match="--bar 300s"):
        read(write(tmp_path / "AAUSD_1.csv", *lines))


@pytest.mark.parametrize("dropped", [[], ["rtype"], ["ts_recv", "rtype"], ["ts_in_delta", "rtype"]])
@pytest.mark.parametrize("depth", [1, 2])
def test_databentos_book_gives_no_trades_without_its_actions(dropped, depth):
    cells = {"ts_recv": T0, "ts_event": T0, "rtype": 1, "ts_in_delta": 5, "price": 10**9, "size": 7}
    for level in range(depth):
        cells |= {f"bid_px_0{level}": (2 - level) * 10**9, f"ask_px_0{level}": (3 + level) * 10**9}
        cells |= {f"bid_sz_0{level}": 1, f"ask_sz_0{level}": 1}
    result = read(pd.DataFrame([cells]).drop(columns=dropped), symbol="ZZ")
    assert TRADE not in result.events["kind"] and result.values() == ([2], [2, 1, 3, 4])[depth - 1]


def test_databentos_trades_without_their_actions_are_scaled_or_refused():
    trades = pd.DataFrame({"ts_event": T0, "rtype": [0, 1], "price": 25 * 10**8, "size": 7, "symbol": "ZZ"})
    assert read(trades).values() == [2.5]
    with pytest.raises(WarptapeError, match="set price_scale"):
        read(trades.drop(columns="rtype"))


@pytest.mark.parametrize("header", [[], ["date,time,open,high,low,close,volume"]])
@pytest.mark.parametrize(
    ("name", "symbol"),
    [(f"EURUSD{length}", "EURUSD") for length in ("M1", "M15", "H4", "D1", "15", "1440", "-M5", "_M1")]
    + [("ZZM6", "ZZM6"), ("US30-H1", "US30")],
)
def test_a_length_of_bar_is_no_part_of_a_symbol(tmp_path, header, name, symbol):
    path = write(tmp_path / f"{name}.csv", *header, *(f"2026.03.10,14:0{n},2,3,1,2,5" for n in range(2)))
    assert read(path).symbols == [symbol] * 2


def test_a_number_in_a_name_is_a_date_if_the_rows_agree_and_is_otherwise_not_guessed_at(tmp_path):
    def files(root, *numbers):
        lines = (("time,price,size", f"2024-0{month}-02T15:00Z,1,1") for month in (1, 2))
        return [write(tmp_path / f"{root}_{n}.csv", *own) for n, own in zip(numbers, lines, strict=True)]

    for numbers in ("2401", "2402"), ("0102", "0202"), ("0124", "0224"):
        assert read(files("SPY", *numbers)).symbols == ["SPY", "SPY"]
    assert read(files("HK", "0102", "0700")).symbols == ["HK_0102", "HK_0700"]
    with pytest.raises(WarptapeError, match="give --symbol ES; if not, give a layout"):
        read(contracts := files("ES", "2403", "2406"))
    assert read(contracts, symbol="ES").symbols == ["ES", "ES"]
    own = {"own": Layout(file_name=r"(?P<symbol>ES_\d+)")}
    assert read(contracts, layouts=own).symbols == ["ES_2403", "ES_2406"]


@pytest.mark.parametrize(
    "lines",
    [
        ("time,side,price,size", f"{T0},buy,1,0"),
        (BARS, *(f"2026-03-10,{n},9,1,2" for n in range(1, 6))),
    ],
)
def test_a_table_whose_meaning_is_uncertain_is_not_passed_over_in_a_folder(tmp_path, lines):
    write(tmp_path / "ZZ_1.csv", "time,price,size", f"{T0},1,1")
    write(tmp_path / "ZZ_2.csv", *lines)
    with pytest.raises(WarptapeError, match=r"ZZ_2\.csv"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("name", "lines", "symbol"),
    [
        ("ZZ.csv", ["time,taker_side,price,size", f"{T0},bid,2,1"], "ZZ"),
        ("a.csv", ["time,symbol,price,size", f"{T0},ZZ_C_450.0,2,1"], "ZZ_C_450.0"),
        ("a.csv", ["time,symbol,share_class,price,size", f"{T0},ZZ.B,B,2,1"], "ZZ.B"),
        ("ZZ.csv", [",price,size,end_date", f"{T0},2,1,2026-06-19"], "ZZ"),
        ("ZZ.csv", ["Index,2026-03-10,1", "time,value", f"{T0},2"], "ZZ"),
    ],
)
def test_an_ordinary_table_is_not_taken_for_a_vendors(tmp_path, name, lines, symbol):
    result = read(write(tmp_path / name, *lines))
    assert (result.symbols, result.events[["ts", "kind"]].tolist()) == ([symbol], [(T0, TRADE)])


def test_a_vendors_zone_gives_way_only_to_a_layout(tmp_path, caplog):
    path = write(tmp_path / "a", "DATE,TIME_M,SYM_ROOT,SIZE,PRICE", "20260310,14:00:00,ZZ,1,2")
    assert read(path, timezone="UTC").seconds == [4 * 3600]
    assert "as the layout taq-trades says" in caplog.text
    assert read(path, layouts={"mine": Layout(like="taq-trades", timezone="UTC")}).seconds == [0]
    assert read(path, layout="general", timezone="UTC").seconds == [0]


def test_londons_kinds_of_trade_are_not_the_tapes_letters(tmp_path):
    path = write(tmp_path / "a", "symbol,time,price,size,conditions", f"ZZ,{T0},1,1,AT", f"ZZ,{T0},1,1,UT")
    assert read(path).events["flags"].tolist() == [REGULAR_TRADE] * 2


def test_a_stocks_regular_hours_are_not_a_currency(tmp_path):
    dates = pd.to_datetime([T0, T0 + 60 * SECOND], utc=True)
    bars = pd.DataFrame({"date": dates, "open": 1.0, "high": 1.0, "low": 1.0, "close": 1.0, "volume": 1})
    bars.to_parquet(tmp_path / "ZZ_RTH-1m.parquet")
    assert read(tmp_path / "ZZ_RTH-1m.parquet").names == [("ZZ", None)]

"""Real files of each source equal a reading of them by pandas or by the vendor's library."""

import databento_dbn
import numpy as np
import pandas as pd
import pytest
import zstandard

from support.files import read
from warptape.kernels.errors import WarptapeError
from warptape.kernels.records import BAR, ENDS_MESSAGE, LEVEL, QUOTE, STARTS_SNAPSHOT, TRADE

OHLC = ["open", "high", "low", "close"]
OHLCV = [*OHLC, "volume"]
NEW_YORK = "America/New_York"


def csv(path, **options):
    return pd.read_csv(path, engine="python", **options)


def bare(path, *names, **options):
    return csv(path, header=None, names=names, usecols=range(len(names)), **options)


def ns(times, **options):
    return pd.DatetimeIndex(pd.to_datetime(times, utc=True, **options)).as_unit("ns").asi8


def by_first(table, **options):
    """A table whose first column is its time."""
    return table.rename(columns=str.lower).assign(at=ns(table.iloc[:, 0], **options))


def dated(table, date, time):
    return by_first(table.assign(**{table.columns[0]: table[date].astype(str) + " " + table[time]}))


def ends_earlier(table):
    return table.assign(at=table["at"] - 60 * 10**9)


def months(path):
    table = by_first(csv(path))
    return table.assign(at=ns(table["date"].str[:7]))


BARS = {
    "2006-min-005.txt": ("2006-min-005", lambda path: dated(csv(path), "Date", "Time")),
    "2006-month-001.txt": ("2006-month-001", months),
    "4063-T-*": ("4063-T-1d-bad-div-fixed", lambda path: by_first(csv(path))),
    "6EH4*": ("6EH4.XCME", lambda path: by_first(csv(path))),
    "AAPL.xlsx": ("AAPL", lambda path: by_first(pd.read_excel(path))),
    "ADABTC*": ("ADABTC", lambda path: by_first(bare(path, "t", *OHLCV), unit="ms")),
    "AV-L*": ("AV-L-1wk-bad-stock-split-fixed", lambda path: by_first(csv(path))),
    "BATS_XLB*": ("XLB", lambda path: by_first(csv(path), unit="s")),
    "BATS_XLE*": ("XLE", lambda path: by_first(csv(path), unit="s")),
    "BTCUSDT-1d-2024*": ("BTCUSDT", lambda path: by_first(bare(path, "t", *OHLCV), unit="ms")),
    "BTCUSDT-1d-2025*": ("BTCUSDT", lambda path: by_first(bare(path, "t", *OHLCV), unit="us")),
    "CME_MINI*": ("M2K1!", lambda path: by_first(csv(path), unit="s")),
    "EURUSD1440.csv": ("EURUSD", lambda path: dated(bare(path, "d", "t", *OHLCV), "d", "t")),
    "EURUSDDaily.csv": ("EURUSD", lambda path: by_first(bare(path, "d", *OHLCV, encoding="utf-16"))),
    "EURUSD_Candle*": ("EURUSD", lambda path: by_first(csv(path), format="%d.%m.%Y %H:%M:%S.%f")),
    "EURUSD_Daily_mt5.csv": (
        "EURUSD",
        lambda path: by_first(bare(path, "d", *OHLCV, sep="\t", skiprows=1)),
    ),
    "EURUSD_H1*": ("EURUSD", lambda path: by_first(csv(path), format="%d.%m.%Y %H:%M:%S.%f GMT%z")),
    "EURUSD_investing.csv": ("EURUSD", lambda path: by_first(csv(path).rename(columns={"Price": "close"}))),
    "NQ 03-25*": ("NQ 03-25", lambda path: ends_earlier(by_first(bare(path, "t", *OHLCV, sep=";")))),
    "REL-L*": ("REL-L-1d-bad-div-fixed", lambda path: by_first(csv(path))),
    "XBTUSD_1440.csv": ("XBTUSD", lambda path: by_first(bare(path, "t", *OHLCV), unit="s")),
    "XRP_ETH-5m*": ("XRP-ETH", lambda path: by_first(pd.read_feather(path))),
    "aapl.us.txt": (
        "AAPL.US",
        lambda path: by_first(
            bare(path, "s", "p", "d", "t", *OHLCV, skiprows=1, dtype={"d": str}).iloc[:, 2:], format="%Y%m%d"
        ),
    ),
    "ib_bars*": ("ib", lambda path: by_first(pd.read_json(path, lines=True, precise_float=True))),
    "yf_AAPL.csv": ("AAPL", lambda path: by_first(csv(path))),
    "yf_SPY.csv": ("SPY", lambda path: by_first(csv(path, skiprows=[1, 2]))),
}


@pytest.fixture
def vendors(real_data):
    return real_data / "vendors"


def assert_equal(events, times, values):
    values = np.asarray(values, float)
    np.testing.assert_array_equal(events["detail" if events["kind"][0] == BAR else "ts"], times)
    np.testing.assert_array_equal(events["values"][:, : values.shape[1]], values)


@pytest.mark.parametrize("pattern", BARS)
def test_bars(vendors, pattern):
    (path,), (symbol, reading) = vendors.glob(pattern), BARS[pattern]
    result, expected = read(path), reading(path).dropna(subset="close").sort_values("at")
    assert result.names == [(symbol, None)]
    assert_equal(result.events, expected["at"], expected.reindex(columns=OHLCV))


def test_trades(vendors):
    table = bare(path := vendors / "BCHEUR.csv", "t", "price", "size")
    assert_equal(read(path).events, ns(table.t, unit="s"), table[["price", "size"]])
    table = pd.read_parquet(path := vendors / "btcusdt-trades.parquet")
    assert_equal(events := read(path).events, ns(table.timestamp), table[["price", "quantity"]])
    assert events["side"].tolist() == table.buyer_maker.map({"True": -1, "False": 1}).tolist()
    table = pd.read_parquet(path := vendors / "XRP_ETH-trades.parquet")
    assert_equal(events := read(path).events, ns(table.timestamp, unit="ms"), table[["price", "amount"]])
    assert events["side"].tolist() == table.side.map({"sell": -1, "buy": 1}).tolist()


def test_quotes(vendors):
    table = csv(path := vendors / "usdjpy-ticks.csv")
    values = table.reindex(columns=["bid", "", "ask"])
    assert_equal(read(path).events, ns(table.timestamp, format="ISO8601"), values)
    table = bare(path := vendors / "DAT_ASCII_EURUSD_T_201202.csv", "t", "bid", "ask")
    times = ns(table.t + "-0500", format="%Y%m%d %H%M%S%f%z")
    assert_equal(read(path).events, times, table.reindex(columns=["bid", "", "ask"]))


@pytest.mark.parametrize("kind", ["snap", "update"])
def test_binance_levels(vendors, kind):
    table = csv(path := vendors / f"btcusdt-depth-{kind}.csv")
    assert_equal(events := read(path).events, ns(table.timestamp, unit="ms"), table[["price", "qty"]])
    assert set(events["kind"]) == {LEVEL}
    assert events["side"].tolist() == table.side.map({"b": 1, "a": -1}).tolist()
    assert np.count_nonzero(events["flags"] & STARTS_SNAPSHOT) == (kind == "snap")


def books_of(events):
    levels = events[events["kind"] == LEVEL]
    messages = np.split(levels, np.flatnonzero(levels["flags"] & ENDS_MESSAGE)[:-1] + 1)
    assert all(message["flags"][0] & STARTS_SNAPSHOT for message in messages)
    return [
        (message["ts"][0], {(each["side"], *each["values"][:2]) for each in message if each["side"]})
        for message in messages
    ]


def books_in(table, times, depth, price, size):
    places = [(sign, side, n) for sign, side in ((1, "bid"), (-1, "ask")) for n in range(depth)]
    rows = (
        {(sign, row[price.format(*at)], row[size.format(*at)]) for sign, *at in places}
        for row in table.to_dict("records")
    )
    return [(ts, {level for level in row if level[2]}) for ts, row in zip(times, rows, strict=True)]


def test_books_in_rows(vendors, real_data):
    table = csv(path := vendors / "binance-futures_book_snapshot_5_BTCUSDT.csv")
    expected = books_in(table, ns(table.timestamp, unit="us"), 5, "{}s[{}].price", "{}s[{}].amount")
    assert books_of(read(path).events) == expected
    table = csv(path := real_data / "databento/ARL_mbp.csv.gz")
    events, trades = read(path).events, table[table.action == "T"]
    assert books_of(events) == books_in(table, ns(table.ts_event), 10, "{}_px_{:02}", "{}_sz_{:02}")
    assert_equal(events[events["kind"] == TRADE], ns(trades.ts_event), trades[["price", "size"]])


@pytest.mark.parametrize("form", [".dbn.zst", "_pretty.csv", "_raw.csv"])
@pytest.mark.parametrize("schema", ["trades", "mbp-1", "ohlcv-1m"])
def test_databento(vendors, schema, form):
    decoder = databento_dbn.DBNDecoder()
    with zstandard.open(vendors / f"es_{schema}.dbn.zst") as file:
        decoder.write(file.read())
    metadata, *records = decoder.decode()
    symbols = {int(spans[0]["symbol"]): symbol for symbol, spans in metadata.mappings.items()}
    expected = []
    for record in records:
        symbol = str(record.instrument_id) if form == "_raw.csv" else symbols[record.instrument_id]
        if schema == "ohlcv-1m":
            prices = [getattr(record, f"pretty_{name}") for name in OHLC]
            expected.append((symbol, BAR, record.ts_event + 60 * 10**9, 0, 0, *prices, record.volume))
            continue
        times = record.ts_event, record.ts_recv
        for top in getattr(record, "levels", []):
            expected.append(
                (symbol, QUOTE, *times, 0, top.pretty_bid_px, top.bid_sz, top.pretty_ask_px, top.ask_sz)
            )
        if str(record.action) == "T":
            side = {"B": 1, "A": -1, "N": 0}[str(record.side)]
            expected.append((symbol, TRADE, *times, side, record.pretty_price, record.size))
    result = read(vendors / f"es_{schema}{form}")
    heads = result.events[["kind", "ts", "received_ts", "side"]].tolist()
    rows = zip(result.symbols, heads, result.events["values"], strict=True)
    assert [(symbol, *head, *values[~np.isnan(values)]) for symbol, head, values in rows] == expected


def in_new_york(day, since_midnight, unit):
    return ns(pd.Timestamp(day, tz=NEW_YORK) + pd.to_timedelta(since_midnight, unit))


def test_lean(real_data):
    table = bare(path := real_data / "lean/minute/ibm/20131007_trade.zip", "t", *OHLCV)
    scales = [1e4] * 4 + [1]
    assert_equal(read(path).events, in_new_york("20131007", table.t, "ms"), table[OHLCV] / scales)
    table = bare(path := real_data / "lean/daily/spy.zip", "t", *OHLCV)
    assert_equal(
        read(path).events, ns(pd.to_datetime(table.t).dt.tz_localize(NEW_YORK)), table[OHLCV] / scales
    )
    table = bare(path := real_data / "lean/tick/ibm/20131007_trade.zip", "t", "p", "s", "x", "c", "doubt")
    table, result = table[table.doubt == 0], read(path)
    assert result.names == [("IBM", None)]
    assert_equal(result.events, in_new_york("20131007", table.t, "ms"), table[["p", "s"]] / [1e4, 1])
    table = bare(path := real_data / "lean/tick/ibm/20131007_quote.zip", "t", "b", "bs", "a", "as")
    quotes = table.iloc[:, 1:].replace(0, np.nan).ffill() / [1e4, 1, 1e4, 1]
    assert_equal(read(path).events, in_new_york("20131007", table.t, "ms"), quotes)


def test_lobster(real_data):
    table = csv(path := next(real_data.glob("lobster/*message*"))).query("Type in (4, 5)")
    times = in_new_york("20120621", (table.Time * 1e6).round().astype(int), "us")
    assert_equal(
        events := read(path, layout="lobster-trades").events, times, table[["Price", "Size"]] / [1e4, 1]
    )
    assert events["side"].tolist() == (-table.Direction).tolist()


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("nautilus64_quotes.parquet", "are raw bytes"),
        ("nautilus64_bars.parquet", "are raw bytes"),
        ("nautilus128_trades.parquet", "are raw bytes"),
        ("xrpusdt-ob500.data.zip", "Bybit's order-book frames"),
    ],
)
def test_the_others_are_refused_with_the_cause(vendors, name, cause):
    with pytest.raises(WarptapeError, match=cause):
        read(vendors / name)

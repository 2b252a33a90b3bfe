"""Polars, by default on one thread, with TA-Lib, from Parquet. Trades come out grouped by symbol."""

import os

import numpy as np
import talib

os.environ.setdefault("POLARS_MAX_THREADS", "1")  # read once, on import
import polars as pl


def run(trades_path, quotes_path):
    trades = pl.read_parquet(trades_path).sort("symbol", maintain_order=True)
    prices, sizes = trades["price"].to_numpy(), trades["size"].to_numpy()
    values, start = np.empty((9, len(trades))), 0
    for count in trades["symbol"].rle().struct.field("len"):
        price, size = prices[start : start + count], sizes[start : start + count]
        values[:, start : start + count] = (
            talib.EMA(price, 20),
            talib.RSI(price, 14),
            *talib.MACD(price, 12, 26, 9),
            *talib.BBANDS(price, 20, 2, 2),
            np.cumsum(price * size) / np.cumsum(size),
        )
        start += count
    features = [pl.Series(f"feature_{number}", column) for number, column in enumerate(values)]

    bid, ask = (pl.when(pl.col(side) > 0).then(pl.col(side)) for side in ("bid", "ask"))
    bid_size, ask_size = pl.col("bid_size"), pl.col("ask_size")
    quotes = pl.scan_parquet(quotes_path).select(
        "symbol",
        "ts",
        mid=(bid + ask) / 2,
        spread=ask - bid,
        microprice=(bid * ask_size + ask * bid_size) / (bid_size + ask_size),
        imbalance=(bid_size - ask_size) / (bid_size + ask_size),
    )
    return trades.select("symbol", "ts", *features), quotes.collect()

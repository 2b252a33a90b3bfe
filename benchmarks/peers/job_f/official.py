"""The official client's message parser, with talipp's indicators."""

import json
import logging
from collections import defaultdict

from polygon.websocket.models import EquityTrade, Market, parse
from talipp.indicators import BB, EMA, MACD, RSI, VWAP
from talipp.ohlcv import OHLCV

log = logging.getLogger(__name__)


def run(path):
    trades, quotes = [], []
    indicators = defaultdict(lambda: (EMA(20), RSI(14), MACD(12, 26, 9), BB(20, 2), VWAP()))
    with path.open("rb") as file:
        for frame in file:
            for event in parse(json.loads(frame), log, Market.Stocks):
                if type(event) is EquityTrade:
                    trades.append(_trade_row(event, *indicators[event.symbol]))
                else:
                    quotes.append(_quote_row(event))
    return trades, quotes


def _trade_row(trade, ema, rsi, macd, bands, vwap):
    price = trade.price
    for indicator in (ema, rsi, macd, bands):
        indicator.add(price)
    vwap.add(OHLCV(price, price, price, price, trade.size))
    lines = (macd[-1].macd, macd[-1].signal, macd[-1].histogram) if macd[-1] else (None,) * 3
    edges = (bands[-1].ub, bands[-1].cb, bands[-1].lb) if bands[-1] else (None,) * 3
    return trade.symbol, trade.timestamp, ema[-1], rsi[-1], *lines, *edges, vwap[-1]


def _quote_row(quote):
    bid, ask, bid_size, ask_size = quote.bid_price, quote.ask_price, quote.bid_size, quote.ask_size
    if not (bid and ask):
        return quote.symbol, quote.timestamp, None, None, None, None
    size = bid_size + ask_size
    micro = (bid * ask_size + ask * bid_size) / size
    return quote.symbol, quote.timestamp, (bid + ask) / 2, ask - bid, micro, (bid_size - ask_size) / size

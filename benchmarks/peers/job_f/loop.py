"""A hand-written loop over msgspec's typed decoding: the fastest streaming peer."""

from collections import deque
from math import sqrt

import msgspec


class Trade(msgspec.Struct, tag_field="ev", tag="T", gc=False):
    sym: str
    p: float
    s: float
    t: int
    ds: str | None = None


class Quote(msgspec.Struct, tag_field="ev", tag="Q", gc=False):
    sym: str
    bp: float
    bs: float
    ap: float
    ask_size: float = msgspec.field(name="as")
    t: int


decode = msgspec.json.Decoder(list[Trade | Quote]).decode


def indicators(symbol):
    """Is sent one symbol's trades and yields their rows. A generator's locals are Python's quickest state.

    Each mean starts as a plain one, as in TA-Lib, by using a weight of 1 / n until it has enough values.
    """
    ema = fast = slow = signal = gain = loss = total = squares = value = volume = 0.0
    window, n = deque(), 0
    trade = yield
    origin = before = trade.p
    while True:
        price, size, n = trade.p, float(trade.ds) if trade.ds else trade.s, n + 1
        value += price * size
        volume += size
        change, before, offset = price - before, price, price - origin
        window.append(offset)
        total += offset
        squares += offset * offset
        if n > 34:
            ema += (price - ema) * (2 / 21)
            fast += (price - fast) * (2 / 13)
            slow += (price - slow) * (2 / 27)
            signal += (fast - slow - signal) * 0.2
            weight = 1 / 14
        else:
            ema += (price - ema) * (2 / 21 if n > 20 else 1 / n)
            fast += (price - fast) * (2 / 13 if n > 26 else 1 / max(n - 14, 1))
            slow += (price - slow) * (2 / 27 if n > 26 else 1 / n)
            signal += (fast - slow - signal) / max(n - 25, 1)
            weight = 1 / min(max(n - 1, 1), 14)
        gain += ((change if change > 0.0 else 0.0) - gain) * weight
        loss += ((-change if change < 0.0 else 0.0) - loss) * weight
        if n > 20:
            oldest = window.popleft()
            total -= oldest
            squares -= oldest * oldest
        if n < 34:
            trade = yield symbol, trade.t, None, None, None, None, None, None, None, None, value / volume
            continue
        mean = total / 20
        variance = squares / 20 - mean * mean
        band = 2 * sqrt(variance) if variance > 0.0 else 0.0
        middle, line = origin + mean, fast - slow
        rsi = 100 * gain / (gain + loss) if gain + loss else 50.0
        upper, lower, vwap = middle + band, middle - band, value / volume
        trade = yield symbol, trade.t, ema, rsi, line, signal, line - signal, upper, middle, lower, vwap


class Steps(dict):
    """Each symbol's function from a trade to its row."""

    def __missing__(self, symbol):
        generator = indicators(symbol)
        next(generator)
        self[symbol] = generator.send
        return generator.send


def add_rows(events, steps, add_trade, add_quote):
    for event in events:
        if type(event) is Trade:
            add_trade(steps[event.sym](event))
            continue
        bid, ask, bid_size, ask_size = event.bp, event.ap, event.bs, event.ask_size
        if bid and ask:
            size = bid_size + ask_size
            micro = (bid * ask_size + ask * bid_size) / size
            add_quote((event.sym, event.t, (bid + ask) / 2, ask - bid, micro, (bid_size - ask_size) / size))
        else:
            add_quote((event.sym, event.t, None, None, None, None))


def run(path):
    trades, quotes, steps = [], [], Steps()
    add_trade, add_quote = trades.append, quotes.append
    with path.open("rb") as file:
        for frame in file:
            add_rows(decode(frame), steps, add_trade, add_quote)
    return trades, quotes

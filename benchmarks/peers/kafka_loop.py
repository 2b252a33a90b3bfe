"""Websocket to Kafka as one would write it by hand: websockets, orjson, a loop and aiokafka's `send`.

python -m benchmarks.peers.kafka_loop URL BROKER TOPIC

It does less than warptape: a message has only the columns that its event moved and no headers, and
nothing is checked, journalled or timed.
"""

import sys
from collections import defaultdict, deque
from math import sqrt
from typing import Any

import orjson
import uvloop
from aiokafka import AIOKafkaProducer
from websockets.asyncio.client import connect

FEATURES = {
    "ema": "ema(price, 20)",
    "rsi": "rsi(price, 14)",
    "macd": "macd(price, 12, 26, 9).line",
    "signal": "macd(price, 12, 26, 9).signal",
    "hist": "macd(price, 12, 26, 9).hist",
    "lower": "bollinger(price, 20, 2).lower",
    "middle": "bollinger(price, 20, 2).middle",
    "upper": "bollinger(price, 20, 2).upper",
    "average": "vwap()",
    "centre": "mid",
    "width": "spread",
    "micro": "microprice",
    "tilt": "imbalance",
}
"""What the loop computes, in warptape's language."""


class Trades:
    """One symbol's indicators, seeded as in TA-Lib."""

    def __init__(self) -> None:
        self.count = 0
        self.window: deque[float] = deque()
        self.first = self.last = self.total = self.squares = self.turnover = self.volume = 0.0
        self.ema = self.fast = self.slow = self.signal = self.gain = self.loss = 0.0

    def message(self, event: dict[str, Any]) -> dict[str, Any]:
        price, size = event["p"], float(event.get("ds") or event["s"])
        count = self.count = self.count + 1
        self.turnover += price * size
        self.volume += size
        self.ema += (price - self.ema) * (2 / 21 if count > 20 else 1 / count)
        self.slow += (price - self.slow) * (2 / 27 if count > 26 else 1 / count)
        if count > 14:
            self.fast += (price - self.fast) * (2 / 13 if count > 26 else 1 / (count - 14))
        macd = self.fast - self.slow
        if count > 25:
            self.signal += (macd - self.signal) * (0.2 if count > 34 else 1 / (count - 25))
        if count > 1:
            move, weight = price - self.last, 1 / 14 if count > 14 else 1 / (count - 1)
            self.gain += (max(move, 0.0) - self.gain) * weight
            self.loss += (max(-move, 0.0) - self.loss) * weight
        else:
            self.first = price
        self.last = price
        self.window.append(new := price - self.first)
        old = self.window.popleft() if count > 20 else 0.0
        self.total += new - old
        self.squares += new * new - old * old
        if count < 34:
            return {"symbol": event["sym"], "ts": event["t"] * 10**6, "average": self.turnover / self.volume}
        mean = self.total / 20
        band, middle = 2 * sqrt(max(self.squares / 20 - mean * mean, 0.0)), self.first + mean
        return {
            "symbol": event["sym"],
            "ts": event["t"] * 10**6,
            "ema": self.ema,
            "rsi": 100 * self.gain / (self.gain + self.loss) if self.gain or self.loss else 50.0,
            "macd": macd,
            "signal": self.signal,
            "hist": macd - self.signal,
            "lower": middle - band,
            "middle": middle,
            "upper": middle + band,
            "average": self.turnover / self.volume,
        }


def quote_message(event: dict[str, Any]) -> dict[str, Any]:
    bid, ask, bid_size, ask_size = event["bp"], event["ap"], event["bs"], event["as"]
    if not (bid and ask):
        return {"symbol": event["sym"], "ts": event["t"] * 10**6, "centre": None}
    return {
        "symbol": event["sym"],
        "ts": event["t"] * 10**6,
        "centre": (bid + ask) / 2,
        "width": ask - bid,
        "micro": (bid * ask_size + ask * bid_size) / (bid_size + ask_size),
        "tilt": (bid_size - ask_size) / (bid_size + ask_size),
    }


async def relay(url: str, broker: str, topic: str) -> None:
    trades: defaultdict[str, Trades] = defaultdict(Trades)
    producer = AIOKafkaProducer(bootstrap_servers=broker, enable_idempotence=True, max_batch_size=1 << 18)
    async with producer, connect(url, compression=None, ping_interval=None, proxy=None) as socket:
        await socket.send('{"action":"auth","params":"benchmark"}')
        await socket.send('{"action":"subscribe","params":"T.*,Q.*"}')
        while True:
            for event in orjson.loads(await socket.recv(decode=False)):
                if event["ev"] == "Q":
                    message = quote_message(event)
                elif event["ev"] == "T":
                    message = trades[event["sym"]].message(event)
                else:
                    continue
                await producer.send(topic, orjson.dumps(message), key=event["sym"].encode())


if __name__ == "__main__":
    uvloop.run(relay(*sys.argv[1:]))

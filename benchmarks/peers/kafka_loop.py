"""Websocket to Kafka as one would write it by hand: websockets, job F's msgspec loop and confluent-kafka.

python -m benchmarks.peers.kafka_loop URL BROKER TOPIC throughput|latency

It does less than warptape: a message has only the columns that its event moved and no headers, and
nothing is checked, journalled or timed.
"""

import sys

import confluent_kafka
import msgspec
import uvloop
from websockets.asyncio.client import connect

from benchmarks.peers.job_f import loop

FEATURES = {
    "ema": "ema(price, 20)",
    "rsi": "rsi(price, 14)",
    "macd": "macd(price, 12, 26, 9).line",
    "signal": "macd(price, 12, 26, 9).signal",
    "hist": "macd(price, 12, 26, 9).hist",
    "upper": "bollinger(price, 20, 2).upper",
    "middle": "bollinger(price, 20, 2).middle",
    "lower": "bollinger(price, 20, 2).lower",
    "average": "vwap()",
    "centre": "mid",
    "width": "spread",
    "micro": "microprice",
    "tilt": "imbalance",
}
"""What the loop computes, in warptape's language."""
TRADE_COLUMNS = 9

TUNINGS = {
    "throughput": {"linger.ms": 50, "batch.size": 900_000, "queue.buffering.max.messages": 1_000_000},
    "latency": {"linger.ms": 0},
}

_NAMES = list(FEATURES)
# A trade's indicators are left out until all are ready.
TradeRow = msgspec.defstruct(
    "TradeRow",
    ["symbol", "ts_ms", *((name, object, None) for name in _NAMES[:TRADE_COLUMNS])],
    omit_defaults=True,
    gc=False,
)
QuoteRow = msgspec.defstruct("QuoteRow", ["symbol", "ts_ms", *_NAMES[TRADE_COLUMNS:]], gc=False)


def open_producer(broker: str, tuning: str) -> confluent_kafka.Producer:
    """With warptape's guarantees, and Java's partitions."""
    options = {"enable.idempotence": True, "acks": "all", "partitioner": "murmur2_random"}
    options |= {
        "delivery.report.only.error": True,
        "socket.nagle.disable": True,
        "enable.metrics.push": False,
    }
    return confluent_kafka.Producer({"bootstrap.servers": broker} | options | TUNINGS[tuning])


async def relay(url: str, broker: str, topic: str, tuning: str) -> None:
    producer, steps = open_producer(broker, tuning), loop.Steps()
    produce, encode = producer.produce, msgspec.json.Encoder().encode

    def add_trade(row: tuple) -> None:
        produce(topic, encode(TradeRow(*row)), row[0])

    def add_quote(row: tuple) -> None:
        produce(topic, encode(QuoteRow(*row)), row[0])

    async with connect(url, compression=None, max_queue=1024, ping_interval=None, proxy=None) as feed:
        for request in (
            '{"action":"auth","params":"benchmark"}',
            '{"action":"subscribe","params":"T.*,Q.*"}',
        ):
            await feed.recv()
            await feed.send(request)
        await feed.recv()
        while True:
            loop.add_rows(loop.decode(await feed.recv(decode=False)), steps, add_trade, add_quote)
            producer.poll(0)


if __name__ == "__main__":
    uvloop.run(relay(*sys.argv[1:]))

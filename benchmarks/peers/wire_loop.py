"""Job F from a websocket to JSON lines, as one would write it by hand: websockets, msgspec and orjson.

python -m benchmarks.peers.wire_loop URL

It does less than warptape: a line is an array of only the columns that its event moved, and nothing is
checked, journalled or timed.
"""

import sys

import orjson
import uvloop
from websockets.asyncio.client import connect

from benchmarks.peers.job_f.loop import Steps, add_rows, decode

TRADE_COLUMNS = {
    "mean": "ema(price, 20)",
    "strength": "rsi(price, 14)",
    **{part: f"macd(price, 12, 26, 9).{part}" for part in ("line", "signal", "hist")},
    **{part: f"bollinger(price, 20, 2).{part}" for part in ("upper", "middle", "lower")},
    "average": "vwap()",
}
QUOTE_COLUMNS = {name: name for name in ("mid", "spread", "microprice", "imbalance")}
FEATURES = TRADE_COLUMNS | QUOTE_COLUMNS
"""What the loop computes, in warptape's language."""


async def relay(url: str) -> None:
    steps, rows, out = Steps(), [], sys.stdout.buffer
    options = {"compression": None, "ping_interval": None, "proxy": None, "open_timeout": None}
    async with connect(url, max_queue=None, **options) as socket:
        await socket.recv()
        for request in ('{"action":"auth","params":"key"}', '{"action":"subscribe","params":"T.*,Q.*"}'):
            await socket.send(request)
            await socket.recv()
        while True:
            add_rows(decode(await socket.recv(decode=False)), steps, rows.append, rows.append)
            out.write(b"\n".join(map(orjson.dumps, rows)) + b"\n")
            out.flush()
            rows.clear()


if __name__ == "__main__":
    uvloop.run(relay(sys.argv[1]))

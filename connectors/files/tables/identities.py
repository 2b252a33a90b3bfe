"""Trades that share an id, as those of one message do."""

import numpy as np

from warptape.connectors.files.reading import Blocks
from warptape.kernels.native.jit import lean_kernel
from warptape.kernels.records import TIME_MIN_NS, TRADE, TRADE_IDENTITY, Records

_LATEST = np.dtype([("ts", "i8"), ("count", "i8")])
_MIXER = 0x5851F42D4C957F2D


def with_trades_told_apart(blocks: Blocks, instruments_max: int) -> Blocks:
    """By their places among those of one time. So only those of another file can repeat them."""
    latest = np.zeros(instruments_max, _LATEST)
    latest["ts"] = TIME_MIN_NS
    for block in blocks:
        _add_places(block, latest)
        yield block


@lean_kernel
def _add_places(events: Records, latest: Records) -> None:
    for at in range(len(events)):
        trade = events[at]
        if trade.kind == TRADE and trade[TRADE_IDENTITY]:
            own = latest[trade.instrument]
            own["count"] = 0 if trade.ts > own.ts else own["count"] + 1
            own.ts = max(own.ts, trade.ts)
            trade[TRADE_IDENTITY] += (own.ts - trade.ts) * _MIXER + own["count"]

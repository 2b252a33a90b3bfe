"""A load's frames, made before anything is timed, and once for all who are sent them."""

from functools import cache
from typing import NamedTuple

import numpy as np

from benchmarks.wire import WARM_UP_S
from benchmarks.wire.cases import SCORED_SYMBOL, Load
from warptape.connectors.simulated_market.market import SimulatedMarket
from warptape.connectors.simulated_market.schedule import Schedule

_BLOCK_FRAMES = 8192
_WARM_UP_FRAMES_A_SYMBOL = 4  # so that nearly all have been seen
_TEXT, _TWO_BYTE_LENGTH = 0x81, 126


class Tape(NamedTuple):
    wire: bytes
    """Websocket frames, end to end."""
    starts: np.ndarray
    """Of each frame, and then the end."""
    events: np.ndarray
    """In each frame."""
    trades: np.ndarray
    frames_per_s: float
    warm_up_frames: int


def events_per_frame(load: Load) -> int:
    return 1 if load.is_one_symbol else 7


@cache
def tape_of(load: Load, seconds: float, symbols: int) -> Tape:
    schedule = Schedule(load.rate, events_per_frame=events_per_frame(load))
    if load.is_one_symbol:
        market = SimulatedMarket(1, trade_share=1, schedule=schedule)
        market.symbols = [SCORED_SYMBOL]
    else:
        market = SimulatedMarket(symbols, schedule=schedule)
    frames_per_s = load.rate / schedule.events_per_frame
    warm_up_frames = max(round(frames_per_s * WARM_UP_S), _WARM_UP_FRAMES_A_SYMBOL * len(market.symbols))
    count = warm_up_frames + max(1, round(frames_per_s * seconds))
    blocks, sizes, trades = [], [0], []
    for first in range(0, count, _BLOCK_FRAMES):
        frames = [_header(len(text)) + text for text in market.frames(min(_BLOCK_FRAMES, count - first))]
        blocks.append(b"".join(frames))
        sizes += map(len, frames)
        trades += (frame.count(b'"ev":"T"') for frame in frames)
    events = np.full(count, schedule.events_per_frame)
    return Tape(b"".join(blocks), np.cumsum(sizes), events, np.array(trades), frames_per_s, warm_up_frames)


@cache
def _header(size: int) -> bytes:
    return bytes([_TEXT, size] if size < _TWO_BYTE_LENGTH else [_TEXT, _TWO_BYTE_LENGTH, *divmod(size, 256)])

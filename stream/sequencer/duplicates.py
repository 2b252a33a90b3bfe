"""Recognises a trade that has come before: the same id, exchange, time, price and size."""

from typing import Any

from warptape.kernels.addresses import floats_at, prefetch
from warptape.kernels.jit import subroutine
from warptape.kernels.primitives.portable import Queue, at, instant_of, time_of
from warptape.kernels.primitives.queues import (
    BLOCK,
    BLOCK_WORDS,
    BUFFER_ITEMS,
    COUNT,
    HEAD,
    NEWEST,
    QUEUE_WORDS,
    count_until,
    drop_oldest,
    is_full,
    item,
    shrink,
    splice,
)
from warptape.kernels.records import SECOND_NS

REACH_NS = 60 * SECOND_NS
TRADES_MIN, TRADES_MAX = 100, 65_536
"""An instrument's trades of the last minute are remembered, but never fewer or more than these.

At the most, the oldest eighth is forgotten."""
SIMULTANEOUS_MAX = 4096
"""Of those with one time, only this many are compared."""

IDENTITY, ITEM_WORDS = 1, 2
RECENT_WORDS = 8 + BUFFER_ITEMS * ITEM_WORDS
"""For each instrument: its queue's state, then its buffer."""
assert QUEUE_WORDS <= 8
_MIXER = 0x5851F42D4C957F2D


@subroutine
def fetch_ahead(desk: Any, soon: int, later: int) -> None:
    """Two instruments that are about to trade: the state of the later, which says where its queue will end."""
    prefetch(desk.recent_trades + later * 8 * RECENT_WORDS)
    state = at(floats_at(desk.recent_trades), soon * RECENT_WORDS)
    end = (int(state[HEAD]) + int(state[COUNT]) * ITEM_WORDS) & (int(state[BLOCK_WORDS]) - 1)
    prefetch(desk.pool + 8 * (int(state[BLOCK]) + end))


@subroutine
def is_duplicate(desk: Any, trade: Any) -> bool:
    """Remembers the trade if it is new. Few trades share a time, so most are compared with none."""
    state = at(floats_at(desk.recent_trades), trade.instrument * RECENT_WORDS)
    recent = Queue(state, at(state, 8), BUFFER_ITEMS * ITEM_WORDS, floats_at(desk.pool), ITEM_WORDS)
    desk.has_trade_ids = True
    instant, identity = instant_of(trade.ts), _identity(trade)
    if is_full(recent):
        _forget_old(recent)
    place = count_until(recent, instant)
    for index in range(place - 1, max(place - SIMULTANEOUS_MAX, 0) - 1, -1):
        if instant > state[NEWEST] or item(recent, index)[0] != instant:
            break
        if item(recent, index)[IDENTITY] == identity:
            return True
    splice(recent, place, place, instant)[IDENTITY] = identity
    return False


@subroutine
def _identity(trade: Any) -> float:
    """A hash that a float holds exactly."""
    mixed = trade.detail
    for value in (trade.values[0], trade.values[1]):
        mixed = (mixed ^ mixed >> 29) * _MIXER + time_of(value)
    return float((mixed ^ mixed >> 29) * _MIXER >> 11)


@subroutine
def _forget_old(recent: Queue) -> None:
    """Only when the ring is full, so that other trades need not read its far end."""
    count = int(recent.state[COUNT])
    if count > TRADES_MIN:
        old = count_until(recent, instant_of(max(time_of(recent.state[NEWEST]) - REACH_NS - 1, 0)))
        drop_oldest(recent, max(min(old, count - TRADES_MIN), TRADES_MAX // 8 * (count == TRADES_MAX)))
        shrink(recent)

"""Recognises a trade that has come before: the same id, exchange, time, price and size.

Trades are written one after another to a ring, each linked to its instrument's last. A duplicate is never
later than its instrument's latest trade, so most trades are compared with none.
"""

from typing import Any

from warptape.kernels.jit import rare_subroutine, subroutine
from warptape.kernels.primitives.portable import time_of
from warptape.stream.sequencer.layout import TRADES_KEPT, kept_trade_at, trader_at

COMPARED_MAX = 4096
"""Of an instrument's trades of one time, and of those that came out of order."""
BLOCK_TRADES = 1024
_MIXER = 0x5851F42D4C957F2D


@subroutine
def is_duplicate(desk: Any, trade: Any) -> bool:
    """Remembers the trade if it is new."""
    trader, identity = trader_at(desk.traders, trade.instrument), _identity(trade)
    bit = 1 << (identity >> 58 & 63)
    if trade.ts < trader.latest_ts:
        return bool(_is_late_duplicate(desk, trader, trade.ts, identity))
    bits = trader.identity_bits if trade.ts == trader.latest_ts else 0
    if bits & bit and _is_in_order(desk, trader.last, trade.ts, identity):
        return True
    kept = _keep(desk, trade.ts, identity, trader.last)
    is_same_block = trader.last // BLOCK_TRADES == desk.trade_count // BLOCK_TRADES
    kept.link = trader.last_of_earlier_block = trader.last_of_earlier_block if is_same_block else trader.last
    trader.last, trader.latest_ts, trader.identity_bits = desk.trade_count, trade.ts, bits | bit
    return False


@rare_subroutine
def _is_late_duplicate(desk: Any, trader: Any, ts: int, identity: int) -> bool:
    """Trades that came out of order have a chain of their own, in which `link` is the time reached then."""
    number = trader.last
    while _is_kept(desk, number) and _kept(desk, number).ts > ts:
        kept = _kept(desk, number)
        can_skip = _is_kept(desk, kept.link) and _kept(desk, kept.link).ts > ts
        number = kept.link if can_skip else kept.earlier
    if _is_in_order(desk, number, ts, identity):
        return True
    number = trader.last_late
    for _ in range(COMPARED_MAX):
        if not _is_kept(desk, number) or _kept(desk, number).link <= ts:
            break
        if _kept(desk, number).identity == identity:
            return True
        number = _kept(desk, number).earlier
    _keep(desk, ts, identity, trader.last_late).link = trader.latest_ts
    trader.last_late = desk.trade_count
    return False


@rare_subroutine
def _is_in_order(desk: Any, number: int, ts: int, identity: int) -> bool:
    """Whether it is among the trades of that time, from the one with this number back."""
    for _ in range(COMPARED_MAX):
        if not _is_kept(desk, number) or _kept(desk, number).ts != ts:
            break
        if _kept(desk, number).identity == identity:
            return True
        number = _kept(desk, number).earlier
    return False


@subroutine
def _identity(trade: Any) -> int:
    mixed = trade.detail + trade.ts * _MIXER
    for value in (trade.values[0], trade.values[1]):
        mixed = (mixed ^ mixed >> 29) * _MIXER + time_of(value)
    return int((mixed ^ mixed >> 29) * _MIXER)


@subroutine
def _keep(desk: Any, ts: int, identity: int, earlier: int) -> Any:
    """Trades are numbered from 1."""
    desk.trade_count += 1
    kept = _kept(desk, desk.trade_count)
    kept.ts, kept.identity, kept.earlier = ts, identity, earlier
    return kept


@subroutine
def _kept(desk: Any, number: int) -> Any:
    return kept_trade_at(desk.kept_trades, (number - 1) & (TRADES_KEPT - 1))


@subroutine
def _is_kept(desk: Any, number: int) -> bool:
    return bool(number > max(desk.trade_count - TRADES_KEPT, 0))

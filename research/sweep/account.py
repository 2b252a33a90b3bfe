"""One set's money: kept bar by bar on either device, and summed up for any run of parts of the history."""

import math

import numpy as np

from warptape.kernels.array_types import Floats
from warptape.kernels.primitives.portable import Pointer, primitive

WANTED, HELD, CASH, EQUITY, PEAK, TROUGH, DRAWDOWN, SQUARES, TRADES = range(9)


@primitive(*[0.0] * 9)
def account(state: Pointer, position: float, opening: float, closing: float, unit_cost: float) -> float:
    """Fill the last bar's position at this bar's open, and mark it at the close."""
    equity = state[CASH] + state[HELD] * closing
    fall = state[PEAK] - equity
    # Most bars have no trade and set no record, and one branch skips both. A new trough is a deepest fall.
    if (state[WANTED] != state[HELD]) | (fall < 0.0) | (fall >= state[DRAWDOWN]):
        change = state[WANTED] - state[HELD]
        if change != 0.0 and not math.isnan(opening):
            state[CASH] -= change * opening + abs(change) * unit_cost
            state[HELD] = state[WANTED]
            state[TRADES] += 1.0
            equity = state[CASH] + state[HELD] * closing
        state[PEAK] = equity if equity > state[PEAK] else state[PEAK]
        state[TROUGH] = equity if equity < state[TROUGH] else state[TROUGH]
        fall = state[PEAK] - equity
        state[DRAWDOWN] = fall if fall > state[DRAWDOWN] else state[DRAWDOWN]
    gain = equity - state[EQUITY]
    state[EQUITY] = equity
    state[SQUARES] += gain * gain
    state[WANTED] = 0.0 if math.isnan(position) else position
    return equity


def next_part(accounts: Floats) -> Floats:
    """Accounts, as words by sets, that keep their positions and money but count afresh."""
    fresh = accounts.copy()
    fresh[[PEAK, TROUGH]] = accounts[EQUITY]
    fresh[[DRAWDOWN, SQUARES, TRADES]] = 0.0
    return fresh


def summary(before: Floats, parts: list[Floats], bars: int, bars_per_year: float) -> Floats:
    """METRICS by sets, from the accounts before some consecutive parts and at the end of each."""
    peak = before[EQUITY]
    drawdown = np.zeros_like(before[EQUITY])
    for part in parts:
        drawdown = np.maximum(drawdown, np.maximum(part[DRAWDOWN], peak - part[TROUGH]))
        peak = np.maximum(peak, part[PEAK])
    pnl = parts[-1][EQUITY] - before[EQUITY]
    squares, trades = (sum(part[word] for part in parts) for word in (SQUARES, TRADES))
    return np.array([pnl, sharpe(pnl, squares, bars, bars_per_year), drawdown, trades])


def sharpe(pnl: Floats, squares: Floats | float, bars: int, bars_per_year: float) -> Floats:
    """The mean gain of a bar over the gains' sample deviation, annualised. Null where they are all equal."""
    with np.errstate(all="ignore"):
        scatter = squares - pnl * pnl / bars
        ratio = pnl / bars * np.sqrt(bars_per_year * (bars - 1) / scatter)
    return np.where(scatter > 1e-12 * squares, ratio, np.nan)

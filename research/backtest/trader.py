"""Orders and fills in one market."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from warptape.kernels.array_types import Floats
from warptape.kernels.errors import WarptapeError
from warptape.research.costs import BASIS_POINT
from warptape.research.markets import Market
from warptape.research.strategy import Strategy

FIELDS = ("open", "high", "low", "close", "volume")


class Fill(NamedTuple):
    """Of one leg."""

    ts: int
    """Its time, on quotes; otherwise the end of the bar that it fell in."""
    symbol: str
    reason: str
    units: float
    price: float
    cost: float
    realised: float
    """The gain on the units that it closed, before costs."""
    position: float


@dataclass
class _Order:
    target: float
    reason: str = "signal"
    limit: float | None = None
    bars_left: float = math.inf


class Trader:
    """For each bar: `trade`, then `mark`, then `decide`."""

    def __init__(self, market: Market, signals: Floats, strategy: Strategy, fills: list[Fill]) -> None:
        self.pnl = self.exposure = 0.0
        self.trades = 0
        self._market, self._fills = market, fills
        self._rules = strategy.backtest
        self._signals = signals
        self._weights = list(market.legs.values())
        self._opens = market.price("open")
        self._closes = market.price("close")
        self._gross = market.gross("close")
        self._is_quoted = is_quoted = strategy.fills == "quotes"
        self._signal_gross = market.gross("signal") if is_quoted else self._gross
        # The legs' highs and lows do not say where their spread went, so it trades only at opens.
        has_range = len(market.legs) == 1 and not is_quoted
        ends = [market.price("low"), market.price("high")] if has_range else [self._opens] * 2
        self._lows, self._highs = ends if self._weights[0] > 0 else ends[::-1]
        self._bar = -1
        self._order = _Order(0.0)
        self._held = self._cash = self._signal = self._volume_left = 0.0
        self._entries = [0.0] * len(market.legs)
        # What can be sold, and what can be bought. An unknown volume fills nothing.
        fields = ("bid_size", "ask_size") if is_quoted else ("volume", "volume")
        self._volumes = [np.nan_to_num(market.bars[field]) for field in fields]
        for symbol, volumes in zip(market.legs, self._volumes[0], strict=True):
            if self._rules.volume_share and not volumes.any():
                lack = f"quotes of {symbol} have no size" if is_quoted else f"bars of {symbol} have no volume"
                raise WarptapeError(f"strategy.backtest.volume_share: the {lack}")

    def trade(self, exposure_allowed: float) -> None:
        """Work the order, and then the stop and the target, through the next bar."""
        self._bar += 1
        if self._bar == len(self._opens) or math.isnan(opening := self._opens[self._bar]):
            return
        if (share := self._rules.volume_share) is None:
            self._volume_left = math.inf
        else:
            wanted = self._order.target - self._held
            units = (
                share * self._volumes[int(wanted * weight > 0)][leg, self._bar] / abs(weight)
                for leg, weight in enumerate(self._weights)
            )
            self._volume_left = self._in_lots(min(units))
        price = self._work_order(opening, exposure_allowed) if self._order.target != self._held else opening
        if self._held and (self._rules.stop_bps or self._rules.target_bps):
            self._protect(price, may_take_profit=price == opening)

    def mark(self) -> None:
        self.pnl = self._cash + self._held * self._closes[self._bar]
        self.exposure = abs(self._held) * self._gross[self._bar]

    def decide(self, equity: float) -> None:
        """A new signal replaces the order. So a stopped or expired one is not tried again until then."""
        if (signal := self._signals[self._bar]) == self._signal:
            return
        rules = self._rules
        gross = self._signal_gross[self._bar]
        self._signal = target = signal
        if rules.equity_share:
            target = signal * rules.equity_share * max(equity, 0.0) / gross if gross else 0.0
        order = self._order = _Order(self._in_lots(target))
        # An order that only reduces must not be left unfilled.
        if order.target * (order.target - self._held) > 0:
            order.bars_left = rules.order_bars or math.inf
            if rules.limit_bps is not None:
                offset = math.copysign(rules.limit_bps * BASIS_POINT * gross, target)
                order.limit = self._closes[self._bar] - offset

    def _work_order(self, opening: float, exposure_allowed: float) -> float:
        """Returns the price from which the rest of the bar is faced."""
        order, price = self._order, opening
        side = math.copysign(1.0, order.target - self._held)
        if order.limit is not None and side * opening > side * order.limit:
            price = order.limit
        if price == opening or self._lows[self._bar] < price < self._highs[self._bar]:
            gross = self._gross_of(self._leg_prices(price))
            room = self._in_lots(max(exposure_allowed, 0.0) / gross) if gross else math.inf
            kept = abs(self._held) if self._held * order.target > 0 else 0.0
            order.target = math.copysign(min(abs(order.target), max(room, kept)), order.target)
            self._fill(price)
        else:
            price = opening
        order.bars_left -= 1
        if not order.bars_left:
            self._order = _Order(self._held if self._held * order.target > 0 else 0.0)
        return price

    def _protect(self, start: float, may_take_profit: bool) -> None:
        """A bar that reaches both levels is taken to reach the stop first. A gap is filled at the open."""
        side = math.copysign(1.0, self._held)
        entry = side * sum(weight * price for weight, price in zip(self._weights, self._entries, strict=True))
        point = BASIS_POINT * self._gross_of(self._entries)
        stop = entry - point * (self._rules.stop_bps or math.inf)
        target = entry + point * (self._rules.target_bps or math.inf)
        worst, best = sorted((side * self._lows[self._bar], side * self._highs[self._bar]))
        if worst <= stop and side * start < target:
            reason = "stop"
            price = min(stop, side * start)
        elif best >= target and may_take_profit:
            reason = "target"
            price = max(target, side * start)
        else:
            return
        self._order = _Order(0.0, reason)
        self._fill(side * price)

    def _fill(self, price: float) -> None:
        before = self._held
        wanted = self._order.target - self._held
        if not (change := math.copysign(min(abs(wanted), self._volume_left), wanted)):
            return
        self._held = self._order.target if change == wanted else before + change
        self._volume_left -= abs(change)
        self.exposure = abs(self._held) * self._gross_of(self._leg_prices(price))
        self.trades += 1
        closed = math.copysign(min(abs(change), abs(before)), before) if change * before < 0 else 0.0
        bars = self._market.bars
        legs = zip(self._market.legs.items(), self._leg_prices(price), strict=True)
        for leg, ((symbol, weight), leg_price) in enumerate(legs):
            per_unit, share = (bars[field][leg, self._bar] for field in ("cost_per_unit", "cost_share"))
            cost = abs(change * weight) * (per_unit + share * abs(leg_price))
            if self._is_quoted:
                leg_price += math.copysign(bars["half_spread"][leg, self._bar], change * weight)
            self._cash -= change * weight * leg_price + cost
            realised = closed * weight * (leg_price - self._entries[leg])
            if self._held:
                self._entries[leg] += (leg_price - self._entries[leg]) * (change + closed) / self._held
            ts = int(self._market.fills_ts[self._bar])
            amounts = change * weight, leg_price, cost, realised + 0.0, self._held * weight + 0.0
            self._fills.append(Fill(ts, symbol, self._order.reason, *amounts))

    def _leg_prices(self, price: float) -> list[float]:
        if len(self._weights) > 1:
            return self._market.bars["open"][:, self._bar].tolist()
        return [price / self._weights[0]]

    def _gross_of(self, prices: list[float]) -> float:
        return sum(abs(weight * price) for weight, price in zip(self._weights, prices, strict=True))

    def _in_lots(self, units: float) -> float:
        lot = self._rules.lot
        # The tolerance makes 0.3 three lots of 0.1.
        return math.trunc(units / lot * (1 + 1e-12)) * lot if lot and math.isfinite(units) else units

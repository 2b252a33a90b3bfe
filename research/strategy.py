"""`[strategy]`: the rules, their grid, what they trade and what that costs."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ByteSize, ConfigDict, Field

from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.spec import OutputSpec, as_written, duration_ns
from warptape.kernels.triggers import Trigger

POSITION = "position"
"""The feature that a strategy becomes."""
STOPS = ("stop_loss", "take_profit", "trailing_stop")
RULES = (POSITION, "entry", "exit", "exit_long", "exit_short", *STOPS)
COSTS = ("commission", "commission_bps", "slippage", "slippage_bps")
_WITHIN_BARS = ("limit_bps", "order_bars", "stop_bps", "target_bps")
_AT_ROWS = {"trade": "sample({}, price)", "event": "sample({}, fill_null(last, mid))"}


def _read_cost(given: Any) -> float | str:
    try:
        cost = float(given)
    except (TypeError, ValueError):
        if isinstance(given, str):
            return given
        raise ValueError("write a number or a formula") from None
    if not 0 <= cost < math.inf:
        raise ValueError("a number must be finite, and greater than or equal to 0")
    return cost


def _read_delay(given: Any) -> int:
    try:
        return duration_ns(as_written(given))
    except WarptapeError as error:
        raise ValueError(str(error)) from None


Formula = Annotated[str, BeforeValidator(lambda x: str(x) if type(x) in (int, float) else x)]
Cost = Annotated[float | str, BeforeValidator(_read_cost)]


class _Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, allow_inf_nan=False)


class WalkForward(_Table):
    """The bars are cut into `train + folds` equal parts. Each of the last `folds` is tested once."""

    folds: int = Field(default=0, ge=0, le=100)
    train: int = Field(default=3, ge=1, le=100)
    anchored: bool = False


class Execution(_Table):
    """What only the detailed backtest knows about. The defaults leave it equal to the sweep."""

    capital: float = Field(default=100_000, gt=0)
    equity_share: float | None = Field(default=None, gt=0)
    lot: float | None = Field(default=None, gt=0)
    exposure_max: float | None = Field(default=None, gt=0)
    volume_share: float | None = Field(default=None, gt=0, le=1)
    limit_bps: float | None = Field(default=None, ge=0)
    order_bars: int | None = Field(default=None, ge=1)
    stop_bps: float | None = Field(default=None, gt=0)
    target_bps: float | None = Field(default=None, gt=0)


class Strategy(_Table):
    position: Formula | None = None
    entry: Formula | None = None
    exit: Formula | None = None
    exit_long: Formula | None = None
    exit_short: Formula | None = None
    stop_loss: Formula | None = None
    take_profit: Formula | None = None
    trailing_stop: Formula | None = None
    grid: dict[str, Any] = Field(default_factory=dict)

    symbols: tuple[str, ...] = ()
    legs: dict[str, float] = Field(default_factory=dict)
    fills: Literal["open", "quotes"] = "open"
    delay: Annotated[int, BeforeValidator(_read_delay)] = 0
    """In ns, from a decision to its fill."""
    commission: Cost = 0.0
    commission_bps: Cost = 0.0
    slippage: Cost = 0.0
    slippage_bps: Cost = 0.0
    bars_per_year: float | None = Field(default=None, gt=0)

    dtype: Literal["float64", "float32"] = "float64"
    memory_budget: ByteSize = Field(default=ByteSize(1 << 30), gt=0)
    walk_forward: WalkForward = Field(default_factory=WalkForward)
    backtest: Execution = Field(default_factory=Execution)

    def decides_on(self, output: OutputSpec) -> Trigger:
        return output.on if self.fills == "quotes" else "bar"

    def features(self, output: OutputSpec) -> dict[str, str]:
        """The user's features, then the rules as features, then `position`."""
        self._check()
        own = output.features
        given = {key: getattr(self, key) for key in RULES}
        rules = {f"strategy_{key}": text for key, text in given.items() if text is not None}
        rules = {POSITION: rules["strategy_position"]} if [*rules] == ["strategy_position"] else rules
        rules.setdefault(POSITION, self._held(rules, self.decides_on(output)))
        for name in rules.keys() & own.keys():
            raise WarptapeError(f"features.{name}: the strategy needs this name; rename the feature")
        return {**own, **rules}

    def _held(self, rules: Mapping[str, str], on: Trigger) -> str:
        if self.position is not None:
            entry = "strategy_position"
            exits = [f"fill_null({entry}, 0) <= 0", f"fill_null({entry}, 0) >= 0"]
        else:
            entry = "strategy_entry"
            names = [("strategy_exit", f"strategy_exit_{side}") for side in ("long", "short")]
            exits = [" | ".join(f"fill_null({x}, 0)" for x in pair if x in rules) or "0" for pair in names]
        own = "close" if self.fills == "open" else "sample(mid, close)" if on == "bar" else "mid"
        price = " + ".join(f"{weight!r} * {own}[{symbol!r}]" for symbol, weight in self.legs.items()) or own
        price = _AT_ROWS.get(on, "{}").format(price)
        stops = [f"{key}=strategy_{key}" for key in STOPS if f"strategy_{key}" in rules]
        return f"hold({', '.join([price, entry, *exits, *stops])})"

    def _check(self) -> None:
        if (self.position is None) == (self.entry is None):
            raise WarptapeError("[strategy] needs either position, or entry with its exits")
        if self.position is not None and (self.exit, self.exit_long, self.exit_short) != (None,) * 3:
            raise WarptapeError("strategy.exit goes with entry; a position says itself when it is flat")
        if self.legs and self.symbols:
            raise WarptapeError("[strategy] trades either symbols, each by itself, or legs, as one spread")
        if 0 in self.legs.values():
            raise WarptapeError("strategy.legs: a leg's weight cannot be 0")
        if self.fills == "quotes" and "delay" not in self.model_fields_set:
            raise WarptapeError(
                "strategy.fills = 'quotes' needs a delay: the time that you take to act, as '50ms'"
            )
        if self.fills == "open" and self.delay:
            raise WarptapeError("strategy.delay goes with fills = 'quotes'; other fills are at the next open")
        for key in _WITHIN_BARS:
            if self.fills == "quotes" and getattr(self.backtest, key) is not None:
                raise WarptapeError(
                    f"strategy.backtest.{key} is for orders that rest within bars, and fills on quotes never "
                    "rest: use stop_loss, take_profit or a rule"
                )

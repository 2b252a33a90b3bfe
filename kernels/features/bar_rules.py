"""Bars that a trade closes, and not the clock: '500 trades', '5000000 dollars' or 'when FORMULA'."""

import re
from typing import NamedTuple

from warptape.kernels.errors import WarptapeError

UNITS = ("trades", "shares", "dollars")
BY_TIME, BY_TRADES, BY_SHARES, BY_DOLLARS, BY_CONDITION = range(5)
AMOUNT_MAX = 1e18


class BarRule(NamedTuple):
    closes_by: int
    amount: float = 0.0
    condition: str = ""

    def __str__(self) -> str:
        if self.closes_by == BY_CONDITION:
            return f"when {self.condition}"
        return f"{self.amount!r}".removesuffix(".0") + f" {UNITS[self.closes_by - BY_TRADES]}"


def read_bar_rule(text: str) -> BarRule | None:
    """None for text that is no such rule, and so may be a length of time."""
    if match := re.fullmatch(r"when\b(.*)", text.strip(), re.DOTALL):
        if not match[1].strip():
            raise WarptapeError("write a formula after 'when', as in 'when sum_reaches(side, 50)'")
        return BarRule(BY_CONDITION, condition=match[1].strip())
    if not (match := re.fullmatch(r"(\S+?) ?(trade|share|dollar)s?", text.strip())):
        return None
    closes_by = BY_TRADES + UNITS.index(f"{match[2]}s")
    try:
        amount = float(match[1])
    except ValueError:
        raise WarptapeError(
            f"{text!r} needs a plain number, as in '5000000 dollars' or '5e6 dollars'"
        ) from None
    if not 0 < amount <= AMOUNT_MAX or (closes_by == BY_TRADES and amount % 1):
        kind = "a whole number" if closes_by == BY_TRADES else "a number"
        raise WarptapeError(f"{text!r}: the amount must be {kind} above zero, and at most {AMOUNT_MAX:g}")
    return BarRule(closes_by, amount)

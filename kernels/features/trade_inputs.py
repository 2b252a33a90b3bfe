"""The exchange and the conditions of the latest trade."""

from warptape.kernels.features.expression import ArgumentError, Expr, source
from warptape.kernels.primitives import row_readings
from warptape.kernels.trade_codes import CONDITION_MASK
from warptape.kernels.triggers import ANY_TRADE

EXCHANGE = source(row_readings.trade_exchange, ANY_TRADE, detail=0)


def has_condition(number: Expr) -> Expr:
    if number.value is None or not set(number.value.flat) <= set(range(1, CONDITION_MASK + 1)):
        raise ArgumentError(f"a condition is Polygon's number for it, from 1 to {CONDITION_MASK}")
    return source(row_readings.trade_has, ANY_TRADE, number, detail=0, is_never_null=True)

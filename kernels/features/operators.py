"""What Python's operators mean between expressions. Truth is 1 or 0, and anything but 0 is true."""

import ast
from collections.abc import Callable
from functools import partial

from warptape.kernels.features.expression import Expr, apply, constant
from warptape.kernels.primitives import arithmetic

ZERO, ONE, TWO = constant(0), constant(1), constant(2)

add = partial(apply, arithmetic.add)
subtract = partial(apply, arithmetic.subtract)
multiply = partial(apply, arithmetic.multiply)
divide = partial(apply, arithmetic.divide)


def less(x: Expr, y: Expr) -> Expr:
    return apply(arithmetic.less_exactly if x.timelike or y.timelike else arithmetic.less, x, y)


def equal(x: Expr, y: Expr) -> Expr:
    return apply(arithmetic.equal_exactly if x.timelike or y.timelike else arithmetic.equal, x, y)


def floor_divide(x: Expr, y: Expr) -> Expr:
    return apply(arithmetic.round_down, divide(x, y))


def power(x: Expr, y: Expr) -> Expr:
    return multiply(x, x) if y is TWO else apply(arithmetic.power, x, y)


def is_true(x: Expr) -> Expr:
    return apply(arithmetic.where, x, ONE, ZERO)


def is_false(x: Expr) -> Expr:
    return apply(arithmetic.where, x, ZERO, ONE)


def both(x: Expr, y: Expr) -> Expr:
    return multiply(is_true(x), is_true(y))


def either(x: Expr, y: Expr) -> Expr:
    return apply(arithmetic.greatest, is_true(x), is_true(y))


OPERATORS: dict[type[ast.AST], Callable[..., Expr]] = {
    ast.Add: add,
    ast.Sub: subtract,
    ast.Mult: multiply,
    ast.Div: divide,
    ast.FloorDiv: floor_divide,
    ast.Mod: lambda x, y: subtract(x, multiply(floor_divide(x, y), y)),
    ast.Pow: power,
    ast.UAdd: lambda x: add(ZERO, x),
    ast.USub: lambda x: subtract(ZERO, x),
    ast.Lt: less,
    ast.Gt: lambda x, y: less(y, x),
    ast.LtE: lambda x, y: is_false(less(y, x)),
    ast.GtE: lambda x, y: is_false(less(x, y)),
    ast.Eq: equal,
    ast.NotEq: lambda x, y: is_false(equal(x, y)),
    ast.BitAnd: both,
    ast.And: both,
    ast.BitOr: either,
    ast.Or: either,
    ast.Invert: is_false,
    ast.Not: is_false,
}

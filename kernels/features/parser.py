"""Reads a formula in Python's syntax into an expression. Nothing in it is ever run as Python."""

import ast
import difflib
import inspect
import math
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache, reduce
from typing import Protocol

from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.expression import LANES_MAX, ArgumentError, Expr, constant
from warptape.kernels.features.feedback import Loop, unfinished_loop_of
from warptape.kernels.features.long_sums import bracket_long_sums
from warptape.kernels.features.operators import OPERATORS, both
from warptape.kernels.features.spec import duration_ns
from warptape.kernels.features.weighting import TAKING_WEIGHTS, along_window

FORMULA_LENGTH_MAX = 30_000
TAKING_NAMES = ("column", "group")
"""The functions whose one argument is text."""
_SLIPS = {
    r"(?<![\w'\".])\d+(ms|s|m|min|h|d)\b": "a duration takes quotes, as in '30s'",
    r"&&|\|\||!(?!=)": "write and, or and not",
    r"\?": "write where(condition, x, y)",
}
_PREVIOUS = inspect.signature(lambda x, initial, n=1: None)

Value = Expr | dict[str, Expr]
"""A series, or a record of them such as `macd` gives."""


class Scope(Protocol):
    """What names mean. Each method raises ArgumentError for one that it does not know."""

    def look_up(self, name: str) -> Value: ...
    def call(self, name: str, arguments: list[Expr], keywords: dict[str, Expr]) -> Value: ...
    def of_symbol(self, x: Expr, symbol: str) -> Expr: ...
    def call_with_name(self, function: str, name: str) -> Expr: ...
    def is_users_function(self, name: str) -> bool: ...


class FormulaError(Exception):
    """A mistake, and the part of the formula that it is in."""

    def __init__(self, message: str, line: int, start: int, end: int) -> None:
        super().__init__(message)
        self.line, self.start, self.end = line, start, end

    def pointing_into(self, formula: str) -> str:
        text = _lines(formula)[self.line - 1 :] or [""]
        first = max(self.start - 60, 0)
        marks = "^" * min(max(self.end - self.start, 1), 60)
        return f"{self}\n    {text[0][first : first + 120]}\n    {' ' * (self.start - first)}{marks}"


def suggestion(name: str, known: Iterable[str]) -> str:
    in_own_case_last = sorted(known, key=lambda candidate: candidate.isupper() == name.isupper())
    by_case = {candidate.lower(): candidate for candidate in in_own_case_last}
    matches = difflib.get_close_matches(name.lower(), by_case, n=1)
    return f"; did you mean {by_case[matches[0]]!r}?" if matches else ""


def _lines(formula: str) -> list[str]:
    """Indentation means nothing here, and a long formula in a TOML file often has some."""
    return [line.strip() for line in formula.strip().splitlines()]


@lru_cache(maxsize=4096)
def parse(formula: str) -> list[ast.stmt]:
    if len(formula) > FORMULA_LENGTH_MAX:
        raise FormulaError(f"a formula may have at most {FORMULA_LENGTH_MAX:,} characters", 1, 0, 0)
    try:
        with warnings.catch_warnings(action="ignore"):
            statements = ast.parse("\n".join(_lines(formula))).body
    except SyntaxError as error:
        start = max((error.offset or 1) - 1, 0)
        hint = next((f"; {hint}" for slip, hint in _SLIPS.items() if re.search(slip, error.text or "")), "")
        raise FormulaError(error.msg + hint, error.lineno or 1, start, start + 1) from None
    except (ValueError, MemoryError):
        raise FormulaError("this cannot be read as a formula", 1, 0, 0) from None
    if not statements:
        raise FormulaError("the formula is empty", 1, 0, 0)
    for statement in statements:
        bracket_long_sums(statement)
    return statements


class Formula:
    """One reading of a formula: assignments to local names, then the value."""

    def __init__(self, scope: Scope, local_names: dict[str, Value]) -> None:
        self.scope, self.local_names = scope, local_names
        self._unassigned: list[str] = []
        """The names that this line and later ones assign."""
        self._loops: list[Loop] = []
        self._earlier_values: dict[ast.Call, Expr] = {}

    def read(self, formula: str) -> Value:
        *assignments, last = parse(formula)
        targets = (each.targets[0] for each in assignments if isinstance(each, ast.Assign))
        self._unassigned = [
            name.id for each in targets for name in ast.walk(each) if isinstance(name, ast.Name)
        ]
        for statement in assignments:
            match statement:
                case ast.Assign([ast.Name(name)], value):
                    self._assign(name, self.value(value), value)
                case ast.Assign([ast.Tuple(names)], value) if all(type(name) is ast.Name for name in names):
                    record = self.value(value)
                    if not isinstance(record, dict) or len(record) != len(names):
                        raise _mistake(value, f"this does not have {len(names)} values")
                    for name, x in zip(map(ast.unparse, names), record.values(), strict=True):
                        self._assign(name, x, value)
                case ast.Assert(condition, ast.Constant(str(message))):
                    if (holds := self.series(condition).value) is None:
                        raise _mistake(condition, "only constants can be asserted")
                    if not (abs(holds) > 0).all():
                        raise _mistake(condition, message)
                case _:
                    raise _mistake(statement, "only the last line may be a value; the others are NAME = ...")
        if not isinstance(last, ast.Expr):
            raise _mistake(last, "a formula must end with a value; to compare, use ==")
        result = self.value(last.value)
        if loop := self._open_loop():
            with _blaming(next(reversed(self._earlier_values))):
                loop.close()
        return self._settled(result)

    def series(self, node: ast.expr) -> Expr:
        value = self.value(node)
        if isinstance(value, dict):
            raise _mistake(node, f"this has several values; choose one with .{', .'.join(value)}")
        return value

    def value(self, node: ast.expr) -> Value:
        """A loop stays open until the formula ends, or until more than arithmetic is asked of its values."""
        with _blaming(node):
            try:
                value = self._settled(self._value(node))
            except (ArgumentError, WarptapeError):
                if not (loop := self._open_loop()) or loop.awaited:
                    raise
            else:
                parts = value.values() if isinstance(value, dict) else [value]
                if not (loop := self._open_loop()) or all(map(loop.is_arithmetic, parts)):
                    return value
            if loop.awaited:
                raise ArgumentError(
                    "only arithmetic and previous can read a value that depends on previous, "
                    f"until the last line that assigns {loop.awaited[0]}"
                )
            loop.close()
            return self._settled(self._value(node))

    def _assign(self, name: str, value: Value, node: ast.expr) -> None:
        self.local_names[name] = value
        self._unassigned.remove(name)
        if (loop := self._open_loop()) and name in loop.awaited and name not in self._unassigned:
            if isinstance(value, dict) or value.is_duration:
                raise _mistake(node, f"previous reads {name}, so it must be a single number or series")
            loop.assign(name, value)

    def _open_loop(self) -> Loop | None:
        return self._loops[-1] if self._loops and self._loops[-1].is_open else None

    def _settled(self, value: Value) -> Value:
        if isinstance(value, dict):
            return {key: self._settled_series(x) for key, x in value.items()}
        return self._settled_series(value)

    def _settled_series(self, x: Expr) -> Expr:
        for loop in self._loops:
            x = x if loop.is_open else loop.settled(x)
        return x

    def _previous(self, call: ast.Call) -> Expr:
        try:
            named = {str(keyword.arg): keyword.value for keyword in call.keywords}
            subject, *others = _PREVIOUS.bind(*call.args, **named).args
        except TypeError as error:
            raise ArgumentError(f"{error}; call it as previous(x, initial, n=1)") from None
        settings = [self.series(node) for node in others]
        is_awaited = isinstance(subject, ast.Name) and subject.id in self._unassigned
        x: str | Expr = subject.id if is_awaited else self.series(subject)
        begun = (isinstance(x, Expr) and unfinished_loop_of(x)) or self._open_loop()
        loop = begun or Loop()
        earlier = loop.previous(x, *map(self._settled_series, settings))
        self._loops += [] if begun else [loop]
        return earlier

    def _value(self, node: ast.expr) -> Value:
        match node:
            case ast.Constant(value):
                return _literal(value)
            case ast.Name(name):
                return self.local_names[name] if name in self.local_names else self.scope.look_up(name)
            case ast.List(items) | ast.Tuple(items):
                return self._grid(items)
            case ast.Call(ast.Name("range"), bounds, []):
                return self._range(bounds)
            case ast.Call(ast.Name("previous")) if not self.scope.is_users_function("previous"):
                if node not in self._earlier_values:  # it is read again if a loop closes around it
                    self._earlier_values[node] = self._previous(node)
                return self._earlier_values[node]
            case ast.Call(ast.Name(name), [ast.Constant(str(text))], []) if (
                name in TAKING_NAMES and not self.scope.is_users_function(name)
            ):
                return self.scope.call_with_name(name, text)
            case ast.Call(ast.Name(name), arguments, keywords):
                takes_weights = name in TAKING_WEIGHTS and not self.scope.is_users_function(name)
                read = self._weights if takes_weights else self.series
                named = {str(keyword.arg): read(keyword.value) for keyword in keywords}
                if len(named) < len(keywords):
                    raise ArgumentError("an argument is given twice")
                return self.scope.call(name, [read(argument) for argument in arguments], named)
            case ast.Call(ast.Attribute(ast.Call(ast.Attribute(_, "rolling" | "ewm" as window)), name)):
                call = "ema" if window == "ewm" else f"rolling_{name}"
                raise ArgumentError(f"there are no methods; write a plain call, as in {call}(x, 20)")
            case ast.Call(ast.Attribute(_, name)):
                raise ArgumentError(f"there are no methods or modules; write a plain call, as in {name}(x)")
            case ast.Attribute(x, name):
                return _field(self.value(x), name)
            case ast.Dict(keys, values) if keys and all(isinstance(key, ast.Name) for key in keys):
                pairs = zip(keys, values, strict=True)
                return {ast.unparse(key): self.series(value) for key, value in pairs if key}
            case ast.Subscript(x, ast.Constant(str(symbol))):
                return self.scope.of_symbol(self.series(x), symbol)
            case ast.Subscript(ast.List(choices), index):  # the others are not even read
                return self.value(choices[self._place(index, len(choices))])
            case ast.Subscript(x, index):
                if isinstance(record := self.value(x), dict):
                    return list(record.values())[self._place(index, len(record))]
                raise ArgumentError(
                    "brackets take a symbol, as in close['SPY']; for an earlier value, use lag"
                )
            case ast.UnaryOp(op, x):
                return OPERATORS[type(op)](self.series(x))
            case ast.BinOp(x, op, y) if type(op) in OPERATORS:
                return OPERATORS[type(op)](self.series(x), self.series(y))
            case ast.BinOp(_, ast.BitXor(), _):
                raise ArgumentError("for a power, write ** and not ^")
            case ast.BoolOp(op, terms):
                return reduce(OPERATORS[type(op)], map(self.series, terms))
            case ast.Compare(first, ops, others) if all(type(op) in OPERATORS for op in ops):
                return self._compare([first, *others], ops)
            case ast.IfExp(condition, x, y):
                return self.scope.call("where", [self.series(part) for part in (condition, x, y)], {})
        raise ArgumentError("this is not part of the feature language; `warptape features` lists what is")

    def _compare(self, terms: list[ast.expr], ops: list[ast.cmpop]) -> Expr:
        has_bitwise = any(isinstance(getattr(term, "op", None), ast.BitAnd | ast.BitOr) for term in terms)
        if len(ops) > 1 and has_bitwise:
            raise ArgumentError("& and | bind before comparisons do; write (a > b) & (c < d)")
        series = [self.series(term) for term in terms]
        return reduce(both, (OPERATORS[type(op)](*series[index : index + 2]) for index, op in enumerate(ops)))

    def _place(self, node: ast.expr, count: int) -> int:
        place = self.series(node)
        if place.value is None or place.axes or float(place.value) not in range(count):
            raise _mistake(node, f"{ast.unparse(node)} must be a single whole number from 0 to {count - 1}")
        return int(place.value)

    def _number(self, node: ast.expr) -> float:
        item = self.series(node)
        if item.value is None or item.axes or math.isnan(item.value):
            raise _mistake(node, "a grid holds only numbers or durations")
        return float(item.value)

    def _grid(self, items: list[ast.expr]) -> Expr:
        kinds = {self.series(item).is_duration for item in items}
        if len(kinds) > 1:
            raise ArgumentError("a grid cannot mix counts and durations")
        values = [self._number(item) for item in items]
        if kinds == {True}:
            return _axis(values, [ast.unparse(item).strip("'").replace(" ", "") for item in items], True)
        return _axis(values, [f"{value:.15g}" for value in values])

    def _weights(self, node: ast.expr) -> Expr:
        """Unlike a grid's values, they may repeat."""
        if not isinstance(node, ast.List | ast.Tuple):
            return self.series(node)
        weights = [self.series(item) for item in node.elts]
        if any(weight.value is None or weight.axes or weight.is_duration for weight in weights):
            raise _mistake(node, "a list of weights holds only single numbers")
        return along_window([weight.value for weight in weights])

    def _range(self, nodes: list[ast.expr]) -> Expr:
        bounds = [self._number(node) for node in nodes]
        if not 1 <= len(bounds) <= 3 or bounds[2:] == [0] or any(bound != int(bound) for bound in bounds):
            raise ArgumentError(
                "range takes whole numbers, as in Python; list any others, as in [1.5, 2, 2.5]"
            )
        values = range(*map(int, bounds))[: LANES_MAX + 1]
        return _axis(list(map(float, values)), list(map(str, values)))


@contextmanager
def _blaming(node: ast.expr) -> Iterator[None]:
    try:
        yield
    except ArgumentError as error:
        raise _mistake(node, str(error)) from None


def _mistake(node: ast.expr | ast.stmt, message: str) -> FormulaError:
    return FormulaError(message, node.lineno, node.col_offset, node.end_col_offset or 0)


def _literal(value: object) -> Expr:
    if value in ("bid", "ask"):
        return constant(1 if value == "bid" else -1)
    if isinstance(value, str):
        try:
            return constant(duration_ns(value), is_duration=True)
        except WarptapeError as error:
            raise ArgumentError(str(error)) from None
    if isinstance(value, int | float) and abs(value) <= 1e308:
        return constant(value)
    raise ArgumentError("this is not a finite number or a duration; for no value, write null")


def _field(record: Value, name: str) -> Expr:
    if not isinstance(record, dict):
        raise ArgumentError(f"this is a single value, so it has no .{name}")
    if name not in record:
        raise ArgumentError(f"there is no .{name}, only .{', .'.join(record)}{suggestion(name, record)}")
    return record[name]


def _axis(values: list[float], labels: list[str], is_duration: bool = False) -> Expr:
    if not 1 <= len(values) <= LANES_MAX:
        raise ArgumentError(f"a grid must have from 1 to {LANES_MAX:,} values")
    if len(set(labels)) < len(labels):
        raise ArgumentError("this grid repeats a value")
    return constant(values, (tuple(labels),), is_duration)

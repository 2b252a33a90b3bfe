"""What the names in a formula mean: inputs, the library, users' functions and other features."""

import ast
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache

from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.builtins import Setting, across_symbols, builtins, raw_inputs
from warptape.kernels.features.catalogue import Entry, catalogue
from warptape.kernels.features.exchanges import OtherSymbol
from warptape.kernels.features.expression import ArgumentError, Expr, lane_labels, one_lane
from warptape.kernels.features.parser import Formula, FormulaError, Value, suggestion

CALLS_MAX = 100_000
"""Functions that call functions can multiply without end."""


class LibraryScope:
    """The built-in inputs and functions. Their formulas see nothing that a user has defined."""

    def __init__(self, setting: Setting) -> None:
        self.setting = setting
        self.inputs = {entry.name: entry for entry in catalogue() if not entry.is_function}
        self.functions = {entry.name: entry for entry in catalogue() if entry.is_function}
        self._values: dict[str, Value] = dict(raw_inputs(setting))
        self._builtins = builtins(setting)

    def look_up(self, name: str) -> Value:
        if name not in self._values:
            self._values[name] = Formula(self, {}).read(self.inputs[name].formula)
        return self._values[name]

    def call(self, name: str, arguments: list[Expr], keywords: dict[str, Expr]) -> Value:
        entry = self.functions[name]
        bound = _bind(self, entry, arguments, keywords)
        if not entry.formula:
            return self._builtins[name](*bound.args)
        is_timed = entry.timed and any(argument.is_duration for argument in bound.args)
        try:
            return Formula(self, dict(bound.arguments)).read(entry.timed if is_timed else entry.formula)
        except FormulaError as error:  # point at the user's call, not into the library
            raise ArgumentError(str(error)) from None

    def of_symbol(self, x: Expr, symbol: str) -> Expr:
        return across_symbols(self.setting, OtherSymbol(symbol), x)


class FeatureScope:
    """One output's features and models, and the user's functions, in front of the library.

    A feature may have an input's name. Within its own formula, that name still means the input.
    """

    def __init__(self, setting: Setting, features: Mapping[str, str], functions: Mapping[str, str]) -> None:
        self.library = LibraryScope(setting)
        self.features = features
        self.functions = {
            Entry(signature).name: Entry(signature, formula=text) for signature, text in functions.items()
        }
        self.others: dict[str, Callable[[], Value]] = {}
        """Names that are not formulas, such as a model's score."""
        self._values: dict[object, Value] = {}
        self._in_progress: list[str] = []
        for name, entry in self.functions.items():
            _signature(entry.signature)
            if name in self.library.functions or name == "range":
                raise WarptapeError(
                    f"function {name}: there is a built-in function of that name; choose another"
                )

    def look_up(self, name: str) -> Value:
        is_own_name = name in self._in_progress and name in self.library.inputs
        if (name in self.features or name in self.others) and not is_own_name:
            return self._feature(name)
        if name in self.library.inputs:
            return self.library.look_up(name)
        if entry := self.functions.get(name) or self.library.functions.get(name):
            raise ArgumentError(f"{name} is a function; call it as {entry.signature}")
        for owner in (*self.features, *self.others):
            may_own = name.startswith(f"{owner}_") and owner not in self._in_progress
            if may_own and (column := self._column(owner, name)):
                return column
        known = [*self.library.inputs, *self.features, *self.others]
        raise ArgumentError(f"{name!r} is not an input or a feature{suggestion(name, known)}")

    def call(self, name: str, arguments: list[Expr], keywords: dict[str, Expr]) -> Value:
        if name in self.library.functions:
            return self.library.call(name, arguments, keywords)
        if name not in self.functions:
            hint = suggestion(name, [*self.library.functions, *self.functions])
            is_input = name in self.library.inputs
            raise ArgumentError(f"{name!r} is not a function{'; it is an input' if is_input else hint}")
        entry = self.functions[name]
        bound = _bind(self, entry, arguments, keywords)
        key = (name, *bound.args)
        if key not in self._values:
            if len(self._values) > CALLS_MAX:
                raise ArgumentError(f"functions are called more than {CALLS_MAX:,} times")
            with self._reading(f"{name}()", f"function {name}", entry.formula):
                self._values[key] = Formula(self, dict(bound.arguments)).read(entry.formula)
        return self._values[key]

    def of_symbol(self, x: Expr, symbol: str) -> Expr:
        return self.library.of_symbol(x, symbol)

    def read(self, formula: str, subject: str) -> Expr:
        """A single series; `subject` names it in errors."""
        with self._reading(subject, subject, formula):
            value = Formula(self, {}).read(formula)
        if isinstance(value, dict):
            raise WarptapeError(
                f"{subject}: {formula} has several values; choose one with .{', .'.join(value)}"
            )
        return value

    def columns(self, name: str) -> dict[str, Expr]:
        """A feature by the name of its column, or the stem of its grid's; a record gives several."""
        value = self._feature(name)
        parts = (
            {f"{name}_{field}": x for field, x in value.items()} if isinstance(value, dict) else {name: value}
        )
        if any(x.is_duration for x in parts.values()):
            raise WarptapeError(f"feature {name}: a duration is not a value")
        return parts

    def _feature(self, name: str) -> Value:
        if name not in self._values:
            formula = self.features.get(name, "")
            with self._reading(name, f"feature {name}", formula):
                self._values[name] = (
                    self.others[name]() if name in self.others else Formula(self, {}).read(formula)
                )
        return self._values[name]

    def _column(self, owner: str, name: str) -> Expr | None:
        for stem, x in self.columns(owner).items():
            for labels in lane_labels(x.axes):
                if "_".join((stem, *labels)) == name:
                    return one_lane(x, dict(zip(x.axes, labels, strict=True)))
        return None

    @contextmanager
    def _reading(self, name: str, subject: str, formula: str) -> Iterator[None]:
        if name in self._in_progress:
            circle = [*self._in_progress[self._in_progress.index(name) :], name]
            raise ArgumentError(f"{name} depends on itself: {' -> '.join(circle)}")
        self._in_progress.append(name)
        try:
            yield
        except FormulaError as error:
            raise WarptapeError(f"{subject}: {error.pointing_into(formula)}") from None
        finally:
            self._in_progress.pop()


def _bind(
    scope: LibraryScope | FeatureScope, entry: Entry, arguments: list[Expr], keywords: dict[str, Expr]
) -> inspect.BoundArguments:
    signature = _signature(entry.signature)
    try:
        bound = signature.bind(*arguments, **keywords)
    except TypeError as error:
        raise ArgumentError(f"{error}; call it as {entry.signature}") from None
    if "*" in entry.signature.partition("(")[2][:1] and len(arguments) < 2:
        raise ArgumentError(f"{entry.name} takes two or more values; over a window, use rolling_{entry.name}")
    for name, parameter in signature.parameters.items():
        if name not in bound.arguments:
            bound.arguments[name] = Formula(scope, {}).series(parameter.default)
    return bound


@cache
def _signature(text: str) -> inspect.Signature:
    """Parameters, with the syntax trees of their defaults."""
    mistake = WarptapeError(f"function {text!r}: write its name and parameters, as in 'momentum(x, n=10)'")
    parameter = inspect.Parameter
    try:
        match ast.parse(f"def {text.strip()}: pass").body:
            case [ast.FunctionDef(args=ast.arguments([], [], ast.arg("series"), [], [], None, []))]:
                return inspect.Signature([parameter("series", parameter.VAR_POSITIONAL)])
            case [ast.FunctionDef(args=ast.arguments([], names, None, [], [], None, trees))]:
                defaults = [parameter.empty] * (len(names) - len(trees)) + trees
                pairs = zip(names, defaults, strict=True)
                return inspect.Signature(
                    [
                        parameter(name.arg, parameter.POSITIONAL_OR_KEYWORD, default=tree)
                        for name, tree in pairs
                    ]
                )
    except (SyntaxError, ValueError):
        raise mistake from None
    raise mistake

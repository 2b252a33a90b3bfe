"""What the names in a formula mean: inputs, the library, users' functions and other features."""

import ast
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from inspect import Parameter

from warptape.kernels.errors import WarptapeError
from warptape.kernels.features import across_symbols, builtins, extra_columns, trade_inputs
from warptape.kernels.features.catalogue import Entry, catalogue
from warptape.kernels.features.expression import ArgumentError, Expr, lane_labels, one_lane
from warptape.kernels.features.parser import TAKING_NAMES, Formula, FormulaError, Value, parse, suggestion
from warptape.kernels.features.resampling import resampling_functions
from warptape.kernels.features.spec import Groupings
from warptape.kernels.features.weighting import weighting_functions
from warptape.kernels.features.windowing import window_functions

CALLS_MAX = 10_000
"""Functions that call functions can multiply without end."""
WINDOW_KEYWORDS = ("n", "timeperiod", "window", "period", "periods", "length", "span")
"""What libraries call a window. The first two are the names of parameters here."""
LOOKING_AHEAD = ("lead", "future", "forward")


class LibraryScope:
    """The built-in inputs and functions. Their formulas see nothing that a user has defined."""

    def __init__(self, setting: builtins.Setting, groups: Groupings) -> None:
        self.setting, self._groups = setting, groups
        # A function that takes no arguments of its own, such as vwap, needs no brackets.
        self.inputs = {entry.name: entry for entry in catalogue() if _stands_alone(entry)}
        self.functions: dict[str, list[Entry]] = {}
        for entry in catalogue():
            for name in entry.names if entry.is_function else ():
                self.functions.setdefault(name, []).append(entry)
        self._values: dict[str, Value] = dict(builtins.raw_inputs(setting.bar_triggers, setting.is_filled))
        self._builtins = builtins.builtins(setting) | window_functions(setting) | weighting_functions()
        self._of_records = resampling_functions(setting)
        self._builtins |= across_symbols.cross_sections(setting.bar_triggers)
        self._builtins["has_condition"] = trade_inputs.has_condition
        self._values["exchange"] = trade_inputs.EXCHANGE

    def look_up(self, name: str) -> Value:
        if name not in self._values:
            entry = self.inputs[name]
            self._values[name] = (
                self.call(name, [], {}) if entry.is_function else Formula(self, {}).read(entry.formula)
            )
        return self._values[name]

    def call(self, name: str, arguments: list[Expr], keywords: dict[str, Expr]) -> Value:
        entry, *others = self.functions[name]
        for other in others:
            with suppress(ArgumentError):
                _bind(self, other, arguments, keywords)
                entry = other
        bound = _bind(self, entry, arguments, keywords)
        if name == "previous":  # the parser reads it, since its argument may have no value yet
            raise ArgumentError("previous is written in lower case")
        if name in TAKING_NAMES:
            raise ArgumentError(f"{name} is written in lower case, and takes a name in quotes")
        if entry.name in self._of_records:
            return self._of_records[entry.name](*bound.args)
        if not entry.formula:
            return self._builtins[entry.name](*bound.args)
        is_timed = entry.timed and any(argument.is_duration for argument in bound.args)
        try:
            return Formula(self, dict(bound.arguments)).read(entry.timed if is_timed else entry.formula)
        except FormulaError as error:  # point at the user's call, not into the library
            raise ArgumentError(str(error)) from None

    def of_symbol(self, x: Expr, symbol: str) -> Expr:
        return across_symbols.of_symbol(self.setting.bar_triggers, x, symbol)

    def call_with_name(self, function: str, name: str) -> Expr:
        if function == "column":
            return extra_columns.column(name)
        return across_symbols.group_number(self.setting.bar_triggers, self._groups, name)

    def is_users_function(self, name: str) -> bool:
        return False


class FeatureScope:
    """One output's features and models, and the user's functions, in front of the library.

    They may take the library's names, so that a new built-in never breaks a configuration. Within its own
    formula such a name still means the built-in, and within a function so does the name of any input.
    """

    def __init__(
        self, library: LibraryScope, features: Mapping[str, str], functions: Mapping[str, str]
    ) -> None:
        self.library = library
        self.features = features
        self.functions: dict[str, Entry] = {}
        self.others: dict[str, Callable[[], Value]] = {}
        """Names that are not formulas, such as a model's score."""
        self._values: dict[object, Value] = {}
        self._in_progress: list[str] = []
        for signature, formula in functions.items():
            entry = Entry(signature, formula=formula)
            if "*series" in str(_signature(signature)) or entry.name == "range":
                raise WarptapeError(f"function {signature!r}: {_SIGNATURE_HINT}")
            if self.functions.setdefault(entry.name, entry) is not entry:
                raise WarptapeError(f"function {entry.name}: it is defined twice")
            with self._reading(entry.name, f"function {entry.name}", formula):
                parse(formula)

    def look_up(self, name: str) -> Value:
        reader = self._in_progress[-1]
        means_input = name in self.library.inputs and (reader == name or reader.endswith("()"))
        if (name in self.features or name in self.others) and not means_input:
            return self._feature(name)
        if name in self.library.inputs:
            return self.library.look_up(name)
        for owner in sorted((*self.features, *self.others), key=len, reverse=True):
            may_own = name.startswith(f"{owner}_") and owner not in self._in_progress
            if may_own and (column := self._column(owner, name)):
                return column
        if name in self.functions or name in self.library.functions:
            entry = self.functions.get(name) or self.library.functions[name][0]
            raise ArgumentError(f"{name} is a function; call it as {entry.signature}")
        known = [*self.library.inputs, *self.features, *self.others]
        raise ArgumentError(f"{name!r} is not an input or a feature{suggestion(name, known)}")

    def call(self, name: str, arguments: list[Expr], keywords: dict[str, Expr]) -> Value:
        spelling = name if name in self.library.functions else name.lower()  # TA-Lib's are in upper case
        is_built_in = spelling in self.library.functions
        if is_built_in and (name not in self.functions or self._in_progress[-1] == f"{name}()"):
            return self._call_library(spelling, arguments, keywords)
        if name not in self.functions:
            if name.startswith(LOOKING_AHEAD):
                raise ArgumentError(builtins.NO_LOOKING_AHEAD)
            hint = suggestion(name, [*self.library.functions, *self.functions])
            is_input = name in self.library.inputs
            raise ArgumentError(f"{name!r} is not a function{'; it is an input' if is_input else hint}")
        entry = self.functions[name]
        try:
            bound = _bind(self, entry, arguments, keywords)
        except ArgumentError as error:
            raise ArgumentError(f"{error}; call it as {entry.signature}") from None
        key = (name, *bound.args, *bound.kwargs.values())
        if key not in self._values:
            if len(self._values) > CALLS_MAX + len(self.features):
                raise ArgumentError(f"functions are called in more than {CALLS_MAX:,} ways")
            with self._reading(f"{name}()", f"function {name}", entry.formula):
                self._values[key] = Formula(self, dict(bound.arguments)).read(entry.formula)
        return self._values[key]

    def _call_library(self, name: str, arguments: list[Expr], keywords: dict[str, Expr]) -> Value:
        try:
            return self.library.call(name, arguments, keywords)
        except ArgumentError as error:
            forms = " or ".join(entry.signature for entry in self.library.functions[name])
            raise ArgumentError(f"{error}; call it as {forms}") from None

    def of_symbol(self, x: Expr, symbol: str) -> Expr:
        return self.library.of_symbol(x, symbol)

    def call_with_name(self, function: str, name: str) -> Expr:
        return self.library.call_with_name(function, name)

    def is_users_function(self, name: str) -> bool:
        return name in self.functions and self._in_progress[-1] != f"{name}()"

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
        parts = {f"{name}_{key}": x for key, x in value.items()} if isinstance(value, dict) else {name: value}
        if any(x.is_duration for x in parts.values()):
            raise WarptapeError(f"feature {name}: a duration is not a value")
        return parts

    def names_read(self) -> list[str]:
        """The features that formulas have asked for so far."""
        return [name for name in self.features if name in self._values]

    def all_columns(self) -> list[tuple[str, Expr]]:
        return [column for name in (*self.features, *self.others) for column in self.columns(name).items()]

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


def _stands_alone(entry: Entry) -> bool:
    parameters = _signature(entry.signature).parameters.values() if entry.is_function else ()
    return all(parameter.kind is Parameter.KEYWORD_ONLY for parameter in parameters)


def _bind(
    scope: LibraryScope | FeatureScope, entry: Entry, arguments: list[Expr], keywords: dict[str, Expr]
) -> inspect.BoundArguments:
    """The series after a signature's * may also come first, all of them, as in atr(high, low, close, 14)."""
    signature = _signature(entry.signature)
    parameters = signature.parameters
    if "series" in parameters and parameters["series"].kind is Parameter.VAR_POSITIONAL:
        if len(arguments) < 2 or keywords or any(x.is_duration for x in arguments):
            raise ArgumentError(f"this takes two or more values; over a window, use rolling_{entry.name}")
        return signature.bind(*arguments)
    if "step" in keywords and "step" not in parameters:
        arguments, keywords = _hopping(arguments, keywords)
    named = [name for name, parameter in parameters.items() if parameter.kind is Parameter.KEYWORD_ONLY]
    leading = {name: x for name, x in zip(named, arguments, strict=False) if x.value is None}
    if leading and list(leading) != named:
        raise ArgumentError(f"give all of the series {', '.join(named)}, or none")
    window = next((name for name in WINDOW_KEYWORDS[:2] if name in parameters), None)
    renamed = {
        window if window and name in WINDOW_KEYWORDS and name not in parameters else name: x
        for name, x in keywords.items()
    }
    if len(renamed | leading) < len(keywords) + len(leading):
        raise ArgumentError("an argument is given twice")
    try:
        bound = signature.bind(*arguments[len(leading) :], **renamed, **leading)
        for name, parameter in parameters.items():
            if name not in bound.arguments:
                bound.arguments[name] = Formula(scope, {}).series(parameter.default)
    except (TypeError, FormulaError) as error:
        raise ArgumentError(str(error)) from None
    return bound


def _hopping(arguments: list[Expr], keywords: dict[str, Expr]) -> tuple[list[Expr], dict[str, Expr]]:
    """Any function takes `step`, which goes with its durations into whatever windows they make."""
    others = {name: x for name, x in keywords.items() if name != "step"}
    if not any(x.is_duration for x in (*arguments, *others.values())):
        raise ArgumentError("step goes with a window of a duration, as in rolling_sum(size, '1d', step='1m')")

    def hopping(x: Expr) -> Expr:
        return builtins.with_step(x, keywords["step"]) if x.is_duration else x

    return list(map(hopping, arguments)), {name: hopping(x) for name, x in others.items()}


_SIGNATURE_HINT = "write a new name and its parameters, as in 'momentum(x, n=10)'"


@cache
def _signature(text: str) -> inspect.Signature:
    """Parameters, with the syntax trees of their defaults."""
    with suppress(SyntaxError, ValueError):
        match ast.parse(f"def {text.strip()}: pass").body:
            case [ast.FunctionDef(args=ast.arguments([], [], ast.arg("series"), [], [], None, []))]:
                return inspect.Signature([Parameter("series", Parameter.VAR_POSITIONAL)])
            case [ast.FunctionDef(args=ast.arguments([], names, None, named, named_trees, None, trees))]:
                kinds = [Parameter.POSITIONAL_OR_KEYWORD] * len(names) + [Parameter.KEYWORD_ONLY] * len(named)
                defaults = [None] * (len(names) - len(trees)) + trees + named_trees
                parameters = [
                    Parameter(name.arg, kind, default=tree or Parameter.empty)
                    for name, kind, tree in zip(names + named, kinds, defaults, strict=True)
                ]
                return inspect.Signature(parameters)
    raise WarptapeError(f"function {text!r}: {_SIGNATURE_HINT}")

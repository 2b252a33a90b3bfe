"""The subset of Python that runs on both devices, and how a primitive declares itself.

The subset has floats, integers, booleans and pointers; `if`, `while` and `for` over a range; and
calls to `math`, to `native.pointers` and to other portable functions. A variable keeps the type of its
first assignment, which must enclose its uses. `//` and `%` take only integers that are not negative.
"""

import ast
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from types import FunctionType
from typing import Any, Literal, NamedTuple, Protocol, TypeVar, get_args

from warptape.kernels.native.jit import subroutine
from warptape.kernels.native.threads import exchange, fetch_and_add

Function = TypeVar("Function", bound=Callable[..., Any])
Real = Literal["float64", "float32"]
"""The type that a portable function's `float` stands for."""
Step = Any
"""One STEP record."""
_FILLED = ("state", "buffer", "pool", "table", "step", "size")


class Pointer(Protocol):
    """The address of some float64s."""

    def __getitem__(self, index: int, /) -> float: ...
    def __setitem__(self, index: int, value: float, /) -> None: ...


class History(NamedTuple):
    """The latest values of a series, in a ring whose length is a power of two."""

    ring: Pointer
    mask: int
    pushed: int


class Queue(NamedTuple):
    """The parts of a queue from `queues.py`. Its sizes are powers of two."""

    state: Pointer
    buffer: Pointer
    buffer_words: int
    pool: Pointer
    item_words: int


def portable(function: Function) -> Function:
    compiled: Function = subroutine(function)
    return compiled


def syntax_of(function: Any) -> ast.FunctionDef:
    definition = ast.parse(inspect.getsource(function.py_func)).body[0]
    assert isinstance(definition, ast.FunctionDef)
    return definition


def callees(function: Any) -> dict[str, Any]:
    """The portable functions that a portable function calls, by name."""
    plain = function.py_func
    used = {name: plain.__globals__.get(name) for name in plain.__code__.co_names}
    return {
        name: value for name, value in used.items() if hasattr(value, "py_func") and value not in PER_DEVICE
    }


@cache
def interpreted(function: Any) -> Callable[..., Any]:
    """A portable function as plain Python, for working out constants without compiling anything."""
    plain_callees = {name: interpreted(callee) for name, callee in callees(function).items()}
    return FunctionType(function.py_func.__code__, function.py_func.__globals__ | plain_callees)


@dataclass(frozen=True, eq=False)
class Primitive:
    """One step of one lane of an operation. Parameters with these names are filled by `codegen.binder`:

    `state`   a few floats that last from step to step, and live in registers on the GPU
    `buffer`  `size` floats that last too, and start as zeros
    `pool`    memory that all instruments share, for a window whose length is not fixed
    `table`   `size` constants
    `step`    the STEP record
    `size`    an integer fixed at compile time

    The others are operands: floats, where NaN is null, or the History of a series.
    """

    function: Any
    parameters: dict[str, Any]
    results: int
    initial_state: tuple[float, ...]

    @property
    def name(self) -> str:
        return str(self.function.__name__)

    @property
    def operands(self) -> list[str]:
        return [name for name in self.parameters if name not in _FILLED]

    @property
    def remembers(self) -> bool:
        return "state" in self.parameters or "buffer" in self.parameters


def primitive(*initial_state: float) -> Callable[[Callable[..., Any]], Primitive]:
    def declare(function: Callable[..., Any]) -> Primitive:
        parameters = inspect.get_annotations(function)
        results = len(get_args(parameters.pop("return"))) or 1
        return Primitive(portable(function), parameters, results, initial_state)

    return declare


# prelude.cu has the GPU's versions of these.

IN_USE = -1.0
"""A word that a thread has claimed, until it swaps another value in."""


@subroutine
def thread_id() -> int:
    return 0


@subroutine
def claim(words: Pointer, index: int) -> float:
    """What the word held. If it is in use, the CPU waits; a GPU's thread cannot, and gets IN_USE."""
    earlier = IN_USE
    while earlier == IN_USE:
        earlier = exchange(words, index, IN_USE)
    return earlier


@subroutine
def swap_atomically(words: Pointer, index: int, value: float) -> float:
    return float(exchange(words, index, value))


@subroutine
def add_atomically(words: Pointer, index: int, value: float) -> float:
    return float(fetch_and_add(words, index, value))


PER_DEVICE = (thread_id, claim, swap_atomically, add_atomically)

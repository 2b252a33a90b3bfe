"""Binds a primitive's parameters, by the names that `Primitive` lists, and writes the call."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from warptape.kernels.primitives.portable import Primitive


class BoundCall(NamedTuple):
    """Expressions that are valid both in Python and in C++."""

    value: str
    has_overflowed: str | None
    """For a window in the pool: whether it has had to drop items early."""


def bind(
    primitive: Primitive,
    function: str,
    operands: Sequence[str],
    *,
    state: Callable[[], str],
    buffer: Callable[[], tuple[str, str]],
    table: Callable[[], tuple[str, str]] | None = None,
    size: Callable[[], str],
    pool: str,
) -> BoundCall:
    """The generator says where it keeps each thing. It is asked only if need be, and may reserve it then.

    A buffer or a table comes with its length, which is then the size. The step must be named `step`.
    """
    parameters = primitive.parameters
    arguments = dict(zip(primitive.operands, operands, strict=True), step="step", pool=pool)
    if "state" in parameters:
        arguments["state"] = state()
    if "buffer" in parameters:
        arguments["buffer"], arguments["size"] = buffer()
    elif "table" in parameters:
        assert table, f"{primitive.name} needs a table of constants"
        arguments["table"], arguments["size"] = table()
    elif "size" in parameters:
        arguments["size"] = size()
    return BoundCall(
        f"{function}({', '.join(arguments[name] for name in parameters)})",
        f"has_overflowed({arguments['state']})" if "pool" in parameters else None,
    )

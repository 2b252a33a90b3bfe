"""How every CPU kernel is compiled: without fast-math, as a rule without the GIL, and cached per user."""

import hashlib
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from numba.core.types import CompileResultWAP

from warptape.kernels.errors import WarptapeError
from warptape.kernels.native.linking import CalledCompiler, InlinedCompiler

_PART_OPTIONS = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_IMPORT = re.compile(r"^from (warptape[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)


def cache_folder() -> Path:
    """Where compiled kernels and measurements are kept."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "warptape"


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls."""
    with _cache_for(function):
        return numba.njit(nogil=True, error_model="numpy", cache=True)(function)


def lean_kernel(function: Callable[..., Any]) -> Any:
    """A kernel that allocates nothing, and so need not count references."""
    compiled = kernel(function)
    compiled.targetoptions["_nrt"] = False
    return compiled


def brief_kernel(function: Callable[..., Any]) -> Any:
    """A kernel that keeps the GIL, which would take longer to get back than the kernel takes to run."""
    compiled = kernel(function)
    compiled.targetoptions["nogil"] = False
    return compiled


def subroutine(function: Callable[..., Any]) -> Any:
    """A function that only kernels call, and that allocates nothing. It becomes part of its caller."""
    return numba.njit(pipeline_class=InlinedCompiler, _nrt=False, **_PART_OPTIONS)(function)


def rare_subroutine(function: Callable[..., Any]) -> Any:
    """A subroutine that is seldom run or long, of which one copy is kept."""
    return numba.njit(pipeline_class=CalledCompiler, _nrt=False, **_PART_OPTIONS)(function)


def inlined(function: Callable[..., Any]) -> Any:
    """A subroutine that is optimised by itself before it becomes part of its caller."""
    return numba.njit(forceinline=True, **_PART_OPTIONS)(function)


def callback(function: Callable[..., Any], signature: str) -> Any:
    """Compile a function that kernels call by its `address`."""
    with _cache_for(function):
        return numba.cfunc(signature, error_model="numpy", cache=True)(function)


@cache
def entry_of(compiled: Any, first: Any = numba.int64) -> int:
    """The address by which other kernels can `call` a kernel. It takes integers, after its `first` type."""
    signature = (first, *[numba.int64] * (compiled.py_func.__code__.co_argcount - 1))
    compiled.compile(signature)
    return int(CompileResultWAP(compiled.overloads[signature]).address)


def is_cached(compiled: Any) -> bool:
    return any(Path(compiled.stats.cache_path).glob(f"*.{compiled.__name__}-*.nbi"))


@contextmanager
def _cache_for(function: Callable[..., Any]) -> Iterator[None]:
    """Numba does not notice when a callee changes, so key its cache by every source in reach."""
    usual_folder = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = str(_keyed_folder(function))
    try:
        yield
    finally:
        numba.config.CACHE_DIR = usual_folder


def _keyed_folder(function: Callable[..., Any]) -> Path:
    """Numba would fall back to `__pycache__` by itself, but without the key, and so run stale kernels."""
    for root in (cache_folder() / "numba", Path(function.__code__.co_filename).with_name("__pycache__")):
        folder = root / _digest(function.__module__)
        with suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            return folder
    raise WarptapeError(
        f"cannot keep compiled kernels in {cache_folder()}: set XDG_CACHE_HOME to a writable folder"
    )


@cache
def _digest(module: str) -> str:
    sources: dict[str, str] = {}
    pending = [module]
    while pending:
        name = pending.pop()
        if name in sources or name not in sys.modules:
            continue
        sources[name] = Path(sys.modules[name].__file__ or "").read_text(encoding="utf-8")
        for package, members in _IMPORT.findall(sources[name]):
            pending += [package, *(f"{package}.{member}" for member in re.findall(r"\w+", members))]
    return hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()[:16]

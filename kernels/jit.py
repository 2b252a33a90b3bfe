"""How every CPU kernel is compiled: without the GIL or fast-math, and cached per user."""

import hashlib
import os
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba

_KERNELS_FOLDER = Path(__file__).parent


def cache_folder() -> Path:
    """Where compiled kernels and measurements are kept."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "warptape"


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls.

    Numba does not notice when a callee changes, so the cache is keyed by all that a kernel may
    use: the sources in its own folder and at the top of `kernels`.
    """
    folder = Path(sys.modules[function.__module__].__file__ or "").parent
    usual_folder = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = str(cache_folder() / "numba" / _digest(folder))
    try:
        return numba.njit(nogil=True, error_model="numpy", cache=True)(function)
    finally:
        numba.config.CACHE_DIR = usual_folder


def subroutine(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels call. With no Python wrapper, it compiles much sooner."""
    return numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)(function)


@cache
def _digest(folder: Path) -> str:
    paths = sorted({*folder.glob("*.py"), *_KERNELS_FOLDER.glob("*.py")})
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:16]

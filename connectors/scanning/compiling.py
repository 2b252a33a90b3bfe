"""How scanners are compiled: with no reference counts, and with LLVM's slow work done once.

Numba optimises and emits each function, and does so again inside every caller. For a scanner made
of many small functions that more than doubles the time to start.
"""

from collections.abc import Callable
from typing import Any

import numba
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler

from warptape.kernels.jit import kernel


def scanner(function: Callable[..., Any]) -> Any:
    """A kernel that allocates nothing, and so need not count references."""
    compiled = kernel(function)
    compiled.targetoptions["_nrt"] = False
    return compiled


def inlined(function: Callable[..., Any]) -> Any:
    """A step of the hot path, which becomes part of its caller."""
    return _part(function, _InlinedCompiler)


def called(function: Callable[..., Any]) -> Any:
    """A rare or long step, of which one copy is kept."""
    return _part(function, _CalledCompiler)


def _part(function: Callable[..., Any], compiler: type) -> Any:
    options = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return numba.njit(pipeline_class=compiler, **options)(function)


class _Part(JITCodeLibrary):
    """Code that is only ever linked into a scanner."""

    inlining = ""

    def _optimize_final_module(self) -> None:
        self._shared_module = self._final_module.clone()
        for own, shared in zip(self._final_module.functions, self._shared_module.functions, strict=True):
            if not own.is_declaration:
                if own.linkage.name == "external":
                    shared.add_function_attribute(self.inlining)
                own.linkage, shared.linkage = "available_externally", "linkonce_odr"


class _InlinedCompiler(Compiler):
    inlining = "alwaysinline"

    def define_pipelines(self) -> Any:
        self.state.library = _Part(self.state.targetctx.codegen(), self.state.func_id.func_qualname)
        self.state.library.inlining = self.inlining
        return super().define_pipelines()


class _CalledCompiler(_InlinedCompiler):
    inlining = "noinline"

"""Has LLVM's slow work done once for a kernel, and not again for each function in it.

Numba optimises and emits each function, and does so again inside every caller. For a kernel made of
many small functions that more than doubles the time to start.
"""

from typing import Any

from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class _Part(JITCodeLibrary):
    """Code that is only ever linked into a kernel."""

    inlining = ""

    def _optimize_final_module(self) -> None:
        self._shared_module = self._final_module.clone()
        for own, shared in zip(self._final_module.functions, self._shared_module.functions, strict=True):
            if not own.is_declaration:
                if own.linkage.name == "external":
                    shared.add_function_attribute(self.inlining)
                own.linkage, shared.linkage = "available_externally", "linkonce_odr"


class InlinedCompiler(Compiler):
    inlining = "alwaysinline"

    def define_pipelines(self) -> Any:
        self.state.library = _Part(self.state.targetctx.codegen(), self.state.func_id.func_qualname)
        self.state.library.inlining = self.inlining
        return super().define_pipelines()


class CalledCompiler(InlinedCompiler):
    inlining = "noinline"

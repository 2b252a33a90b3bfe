"""Gives Numba a portable function whose floats are of a chosen type, as `gpu.translate` does for CUDA."""

import ast
from functools import cache
from typing import Any

import numpy as np

from warptape.kernels.native.jit import inlined
from warptape.kernels.primitives.portable import Real, callees, syntax_of


@cache
def retyped(function: Any, real: Real) -> Any:
    """It is inlined with all that it calls, which leaves its caller's state in registers."""
    plain = function.py_func
    typed = np.dtype(real).type
    names = dict(plain.__globals__)
    names |= {name: typed(value) for name, value in names.items() if type(value) is float}
    names |= {name: retyped(callee, real) for name, callee in callees(function).items()}
    names |= {"float": typed, "__name__": __name__}

    class TypedLiterals(ast.NodeTransformer):
        def visit_Constant(self, node: ast.Constant) -> ast.expr:
            if type(node.value) is not float:
                return node
            name = f"literal_{len(names)}"
            names[name] = typed(node.value)
            return ast.Name(name)

    definition = TypedLiterals().visit(syntax_of(function))
    definition.decorator_list = []
    exec(ast.unparse(definition), names)
    return inlined(names[plain.__name__])

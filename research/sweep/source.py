"""A stage's loop over bars, for one lane, written out for Numba or for CUDA."""

import hashlib
import math
from collections.abc import Callable, Iterable
from functools import cache
from importlib import import_module
from textwrap import indent
from typing import Any

import numpy as np

from warptape.kernels.codegen.retype import retyped
from warptape.kernels.gpu.source import fixed_source
from warptape.kernels.gpu.translate import CUDA_REALS, translate
from warptape.kernels.native.addresses import floats_at, longs_at, record_of, singles_at
from warptape.kernels.native.jit import kernel
from warptape.kernels.native.pointers import at, local_array
from warptape.kernels.primitives import arithmetic, families, readings, recurrences  # noqa: F401 (cache key)
from warptape.kernels.primitives.portable import History, Real
from warptape.research.sweep.account import account
from warptape.research.sweep.stages import ALWAYS_FLOAT64, SweepProgram, SweepStage

_UNROLLED_LINES_MAX = 16
"""A short loop spends a third of its time on addresses, unless it is unrolled."""
_NUMBERS = ("lanes", "start", "stop", "width", "stride", "ring_words")
_ARRAYS = {
    **{"offsets": "const long long"},
    **dict.fromkeys(("given", "earlier", "constants"), "const real"),
    **dict.fromkeys(("rings", "tiles", "states", "buffers"), "real"),
    **{"prices": "const double", "accounts": "double"},
}
LAUNCH = np.dtype([(name, "i8") for name in (*_NUMBERS, *_ARRAYS)])
"""Sizes and addresses. `constants`, `offsets`, `states` and `accounts` are words by lanes."""


def cuda_source(program: SweepProgram) -> str:
    wide, narrow = _functions({pair for stage in program.stages for pair in stage.functions})
    parts = [
        fixed_source(wide),
        *(f"#define wide_{function.__name__} warptape::{function.__name__}" for function in wide),
        f"namespace sweep {{\nusing real = {CUDA_REALS[program.dtype]};",
        f"struct Launch {{ long long {', '.join(LAUNCH.names or ())}; }};",
        translate(narrow, program.dtype),
    ]
    for number, stage in enumerate(program.stages):
        statements = _statements(stage, "{kind} {name}[{words}]", stage is program.stages[-1])
        before, each_bar, after = _in_cpp(statements)
        parts += [
            f'extern "C" __global__ void stage_{number}(const Launch launch) {{',
            *(f"const long long {name} = launch.{name};" for name in _NUMBERS),
            *(f"{kind}* __restrict__ {name} = ({kind}*)launch.{name};" for name, kind in _ARRAYS.items()),
            "const long long lane = (long long)blockIdx.x * blockDim.x + threadIdx.x;",
            f"if (lane >= lanes) return;\n{before}",
            "#pragma unroll 4" if len(stage.lines) <= _UNROLLED_LINES_MAX else "",
            f"for (int bar = start; bar < int(stop); ++bar) {{\n{each_bar}\n}}\n{after}\n}}",
        ]
    return "\n".join([*parts, "}}"])


def cpu_kernels(program: SweepProgram) -> list[Callable[[int, int, int], None]]:
    """Each takes the address of a LAUNCH record, and a range of lanes."""
    kernels = []
    for stage in program.stages:
        has_accounts = stage is program.stages[-1]
        statements = _statements(stage, "{name} = local_array({kind}(0), {words})", has_accounts)
        before, each_bar, after = ("\n".join(lines) for lines in statements)
        body = "\n".join(
            [
                "launch = launch_at(address, 0)",
                *(f"{name} = launch.{name}" for name in _NUMBERS),
                *(f"{name} = {kind.split()[-1]}s_at(launch.{name})" for name, kind in _ARRAYS.items()),
                "for lane in range(first, last):",
                indent(f"{before}\nfor bar in range(start, stop):\n{indent(each_bar, ' ')}\n{after}", " "),
            ]
        )
        kernels.append(_compile(body, frozenset(stage.functions), program.dtype))
    return kernels


def _statements(
    stage: SweepStage, declaration: str, has_accounts: bool
) -> tuple[list[str], list[str], list[str]]:
    """What comes before the bars, for each bar, and after them."""
    before = [f"buffer = at(buffers, lane * {stage.buffer_words})"]
    before += [f"constant_{row} = constants[{row} * lanes + lane]" for row in range(len(stage.constants))]
    before += [f"offset_{row} = offsets[{row} * lanes + lane]" for row in range(len(stage.offsets))]
    for name, state in stage.states.items():
        before.append(declaration.format(kind="real", name=name, words=len(state)))
    own = [f"{name}[{word}]" for name, state in stage.states.items() for word in range(len(state))]
    homes = {word: f"states[{row} * lanes + lane]" for row, word in enumerate(own)}
    if has_accounts:
        before.append(declaration.format(kind="double", name="money", words=len(account.initial_state)))
        for row in range(len(account.initial_state)):
            homes[f"money[{row}]"] = f"accounts[{row} * lanes + lane]"
    before += [f"{word} = {home}" for word, home in homes.items()]
    # Each bar's values are asked for a bar early. A GPU thread would otherwise wait for memory at every step.
    # So arrays have a spare bar at their end.
    before += [f"next_{name} = {place.format(bar='start')}" for name, place in stage.loads.items()]
    each_bar = ["ahead = bar + 1"]
    for name, place in stage.loads.items():
        each_bar += [f"{name} = next_{name}", f"next_{name} = {place.format(bar='ahead')}"]
    return before, each_bar + stage.lines, [f"{home} = {word}" for word, home in homes.items()]


def _in_cpp(blocks: Iterable[list[str]]) -> list[str]:
    declared: set[str] = set()

    def statement(line: str) -> str:
        name = line.partition(" = ")[0]
        is_new = name.isidentifier() and name not in declared
        declared.add(name)
        return f"auto {line};" if is_new else f"{line};"

    return ["\n".join(map(statement, lines)) for lines in blocks]


def _functions(names: Iterable[tuple[str, str]]) -> tuple[list[Any], list[Any]]:
    """Those that stay in float64, and the others."""
    found = [getattr(import_module(module), name) for module, name in sorted(names)]
    wide = [op.function for op in found if op in ALWAYS_FLOAT64]
    return wide, [getattr(op, "function", op) for op in found if op not in ALWAYS_FLOAT64]


@cache
def _compile(body: str, functions: frozenset[tuple[str, str]], dtype: Real) -> Any:
    wide, narrow = _functions(functions)
    namespace = {
        **{f"wide_{function.__name__}": retyped(function, "float64") for function in wide},
        **{function.__name__: retyped(function, dtype) for function in narrow},
        **{"real": np.dtype(dtype).type, "double": np.float64, "NULL_VALUE": math.nan, "History": History},
        **{"reals_at": singles_at if dtype == "float32" else floats_at, "doubles_at": floats_at},
        **{"longs_at": longs_at, "launch_at": _launch_at, "at": at, "local_array": local_array},
        "__name__": __name__,
    }
    # Numba keeps compiled code under the function's name.
    name = f"stage_{hashlib.sha256((dtype + body).encode()).hexdigest()[:24]}"
    exec(compile(f"def {name}(address, first, last):\n{indent(body, ' ')}", __file__, "exec"), namespace)
    return kernel(namespace[name])


_launch_at = record_of(LAUNCH)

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
TURN = np.dtype([(name, "i8") for name in ("launches", "number", "bars_max", "slot_words")])
"""The GPU's argument. It has the address of every stage's LAUNCH, whose bars are taken `bars_max` a turn."""
BLOCK_THREADS = 64
_LIGHT_WORDS_MAX, _LIGHT_BLOCKS = 8, 16
"""A set that holds so few values mostly waits for memory, so registers are rationed to fit more sets."""

_CUDA_STAGE = """
__device__ __forceinline__ void stage_{number}(const Launch& launch, const Turn& turn, long long lane) {{
{fields}
const long long chunk = turn.number - {depth};
start += chunk * turn.bars_max;
stop = min(int(stop), int(start + turn.bars_max));
if (lane >= lanes || chunk < 0 || start >= stop) return;
tiles += chunk % {slots} * turn.slot_words, earlier += chunk % {slots} * turn.slot_words;
{before}
#pragma unroll {unrolled}
for (int bar = start; bar < int(stop); ++bar) {{
{each_bar}
}}
{after}
}}"""
_CUDA_TURN = """
extern "C" __global__ void __launch_bounds__(BLOCK, {blocks}) take_turn(const Turn turn) {{
const Launch* launches = (const Launch*)turn.launches;
long long lane = (long long)blockIdx.x * BLOCK + threadIdx.x, threads;
{calls}
}}"""
_CUDA_CALL = """threads = (launches[{0}].lanes + BLOCK - 1) / BLOCK * BLOCK;
if (lane < threads) return stage_{0}(launches[{0}], turn, lane);
lane -= threads;"""


def tile_slots(program: SweepProgram) -> int:
    """On a GPU all stages run at once, each a turn behind those that it reads, so tiles last some turns."""
    return program.stages[-1].depth + 1


def cuda_source(program: SweepProgram) -> str:
    wide, narrow = _functions({pair for stage in program.stages for pair in stage.functions})
    parts = [
        # The compiler can see through this form, and so skips the test of a comparison's result.
        "template <class Real> __device__ __forceinline__ bool is_null(Real x) { return x != x; }",
        "#define isnan is_null",
        fixed_source(wide),
        *(f"#define wide_{function.__name__} warptape::{function.__name__}" for function in wide),
        f"namespace sweep {{\nusing real = {CUDA_REALS[program.dtype]};",
        f"constexpr int BLOCK = {BLOCK_THREADS};",
        f"struct Launch {{ long long {', '.join(LAUNCH.names or ())}; }};",
        f"struct Turn {{ long long {', '.join(TURN.names or ())}; }};",
        translate(narrow, program.dtype),
    ]
    fields = [f"long long {name} = launch.{name};" for name in _NUMBERS]
    fields += [f"{kind}* __restrict__ {name} = ({kind}*)launch.{name};" for name, kind in _ARRAYS.items()]
    for number, stage in enumerate(program.stages):
        is_short = len(stage.lines) <= _UNROLLED_LINES_MAX
        statements = _statements(stage, "{kind} {name}[{words}]", stage is program.stages[-1])
        loop = dict(zip(("before", "each_bar", "after"), _in_cpp(statements), strict=True))
        sizes = {"depth": stage.depth, "slots": tile_slots(program), "unrolled": 4 if is_short else 1}
        parts.append(_CUDA_STAGE.format(number=number, fields="\n".join(fields), **sizes, **loop))
    calls = "\n".join(map(_CUDA_CALL.format, range(len(program.stages))))
    last = program.stages[-1]
    words = sum(map(len, (last.loads, last.constants, last.offsets, *last.states.values())))
    blocks = _LIGHT_BLOCKS if words <= _LIGHT_WORDS_MAX else 1
    return "\n".join([*parts, _CUDA_TURN.format(calls=calls, blocks=blocks), "}}"])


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

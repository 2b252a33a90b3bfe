"""Generates a program's CUDA source: one fused kernel for each phase.

A thread takes one task, for one instrument, through all of that instrument's steps, with the
task's state in registers. Each task has its own row of blocks, so tasks run side by side. In a task
on a grid, a block takes an instrument and its threads take the lanes. Only numbers, never a user's
text, are written into the source.
"""

from importlib.resources import files
from itertools import groupby
from textwrap import indent
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warptape.kernels.features import triggers
from warptape.kernels.features.compiler import OUTPUTS_MAX
from warptape.kernels.features.program import HISTORY_SLACK, LANES_PER_HISTORY, Node, Op, Phase, Program, Task
from warptape.kernels.gpu.translate import literal, translate
from warptape.kernels.primitives import book, windows
from warptape.kernels.primitives.portable import Primitive

BLOCK_THREADS = LANES_PER_HISTORY
PREFETCH_STEPS = 4
COMPILER_OPTIONS = ("--std=c++17", "--fmad=false")
"""A fused multiply-add rounds once where the CPU rounds twice."""

_DEFINITIONS = {
    "OUTPUTS_MAX": OUTPUTS_MAX,
    "PREFETCH_STEPS": PREFETCH_STEPS,
    "QUOTE_BOOK_WORDS": book.QUOTE_BOOK_WORDS,
    "BOOK_LEVEL": triggers.BOOK_LEVEL,
    "BOOK_MESSAGE": triggers.BOOK_MESSAGE,
}

_SINGLE_TASK = """
__device__ __noinline__ void task_{number}(const Batch& batch, int) {{
  constexpr long long lane = 0;
  for (int group = first_group(); group < batch.group_count; group += gridDim.x * blockDim.x) {{
    const int first = batch.starts[group], stop = batch.starts[group + 1];
    double* own = batch.state + batch.steps[first].instrument * {state_words}LL;
{load}
    for (int place = first; place < stop; ++place) {{
      Step step = read_step(batch, place);
{body}
    }}
{store}
  }}
}}"""

_GRID_TASK = """
__device__ __noinline__ void task_{number}(const Batch& batch, int lane_block) {{
  const long long lane = lane_block * blockDim.x + threadIdx.x;
  if (lane >= {lanes}) return;
  for (int group = blockIdx.x; group < batch.group_count; group += gridDim.x) {{
    const int first = batch.starts[group], stop = batch.starts[group + 1];
    double* own = batch.state + batch.steps[first].instrument * {state_words}LL;
{load}
    for (int place = first; place < stop; ++place) {{
      if ((place - first) % {slack} == 0) __syncthreads();  // no lane gets further ahead than a history's slack
      Step step = read_step(batch, place);
{body}
    }}
{store}
  }}
}}"""

_PHASE = """
extern "C" __global__ __launch_bounds__({threads}) void run_phase_{number}(const __grid_constant__ Batch batch) {{
  switch (blockIdx.y) {{
{cases}
  }}
}}"""


def block_rows(phase: Phase) -> list[tuple[Task, int]]:
    """For each row of a phase's blocks, its task and which block of lanes it takes."""
    return [(task, block) for task in phase.tasks for block in range(-(-task.lanes // BLOCK_THREADS))]


def fixed_source(functions: list[Any], *file_names: str) -> str:
    """The prelude, some portable functions, and kernels that call them."""
    prelude, *kernels = (
        (files(__package__) / name).read_text(encoding="utf-8") for name in ("prelude.cu", *file_names)
    )
    definitions = [f"#define {name} {value}" for name, value in _DEFINITIONS.items()]
    return "\n".join([*definitions, prelude, "namespace warptape {", translate(functions), *kernels])


class ProgramSource:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._constants: dict[bytes, int] = {}
        self._constant_words = 0
        tasks = {
            task: number
            for number, task in enumerate(task for phase in program.phases for task in phase.tasks)
        }
        primitives = [
            node.op.function for task in tasks for node in task.nodes if isinstance(node.op, Primitive)
        ]
        shared = [book.apply_level, book.answer_queries, windows.push, *primitives]
        parts = [
            fixed_source(shared, "grouping.cu", "books.cu"),
            *(self._task(*pair) for pair in tasks.items()),
        ]
        for number, phase in enumerate(program.phases):
            cases = [
                f"    case {row}: return task_{tasks[task]}(batch, {block});"
                for row, (task, block) in enumerate(block_rows(phase))
            ]
            parts.append(_PHASE.format(number=number, threads=BLOCK_THREADS, cases="\n".join(cases)))
        self.text = "\n".join([*parts, "}"])
        self.constants = np.frombuffer(b"".join(self._constants) or bytes(8), np.float64)
        """The grids and tables that the source reads from `batch.constants`."""

    def _task(self, task: Task, number: int) -> str:
        names = {node: f"v{index}" for index, node in enumerate(task.nodes)}
        load, store = [], []
        for node, name in names.items():
            if node.op is Op.CONSTANT:
                load.append(f"const double {name} = {self._constant(node)};")
            elif node.state_words:
                first = f"{node.state_offset} + lane / {node.lanes_per_copy} * {node.state_words}"
                words = [f"own[{first} + {word}]" for word in range(node.state_words)]
                load.append(f"double {name}_state[] = {{{', '.join(words)}}};")
                store += [f"{word} = {name}_state[{index}];" for index, word in enumerate(words)]
        working = [node for node in task.nodes if node.op is not Op.CONSTANT]
        body = [f"{_type(node)} {names[node]};" for node in working if node.op not in (Op.WRITE, Op.EXPORT)]
        for domain, nodes in groupby(working, lambda node: node.domain | node.source_domain):
            statements = "\n".join(self._statement(node, names) for node in nodes)
            body.append(f"if (step.moves & {domain:#x}) {{\n{indent(statements, '  ')}\n}}")
        return (_SINGLE_TASK if task.lanes == 1 else _GRID_TASK).format(
            number=number,
            lanes=task.lanes,
            slack=HISTORY_SLACK,
            state_words=len(self._program.initial_state),
            load=indent("\n".join(load), " " * 4),
            body=indent("\n".join(body), " " * 6),
            store=indent("\n".join(store), " " * 4),
        )

    def _statement(self, node: Node, names: dict[Node, str]) -> str:
        name, inputs = names[node], [names[source] for source in node.inputs]
        buffer = f"own + {node.buffer_offset} + lane / {node.lanes_per_copy} * {node.buffer_words}"
        port = f"batch.ports[batch.origins[place] * batch.port_count + {node.detail} + {'lane' if node.lanes > 1 else 0}]"
        is_there = f"step.moves & {node.source_domain:#x}"
        match node.op:
            case Op.PICK:
                return f"{name} = {inputs[0]}.item[{node.detail}];"
            case Op.HISTORY:
                mask = node.buffer_words - 1
                pushing = f"{name}_state[0] = push({buffer}, {mask}, {name}_state[0], {inputs[0]});"
                return f"{pushing}\n{name} = {{{buffer}, {mask}, (long long){name}_state[0]}};"
            case Op.HOLD:
                return f"if ({is_there}) {name}_state[0] = {inputs[0]};\n{name} = {name}_state[0];"
            case Op.SELECT:
                return f"{name} = {is_there} ? {inputs[0]} : NULL_VALUE;"
            case Op.IMPORT:
                return f"{name} = {port};"
            case Op.EXPORT:
                return f"{port} = {inputs[0]};"
            case Op.WRITE:
                return self._write(inputs[0], *node.detail)
        assert isinstance(node.op, Primitive)
        arguments = dict(
            zip(node.op.operands, inputs, strict=True), state=f"{name}_state", buffer=buffer, step="step"
        )
        if "table" in node.op.parameters:
            arguments |= {"table": f"batch.constants + {self._pooled(node.detail.values)}"}
        arguments["size"] = literal(len(node.detail.values) if "table" in arguments else node.detail)
        return (
            f"{name} = warptape::{node.op.name}({', '.join(arguments[key] for key in node.op.parameters)});"
        )

    def _write(self, value: str, output: int, column: int) -> str:
        schema = self._program.outputs[output].schema
        kind, value = ("float", f"to_float32({value})") if schema.dtype == "float32" else ("double", value)
        row = f"const long long row = batch.rows[{output} * batch.steps_max + place]"
        return f"if ({row}; row >= 0) (({kind}*)batch.results[{output}])[row * {len(schema.columns)} + {column} + lane] = {value};"

    def _constant(self, node: Node) -> str:
        return (
            literal(node.detail[0])
            if node.lanes == 1
            else f"batch.constants[{self._pooled(node.detail)} + lane]"
        )

    def _pooled(self, values: NDArray[np.float64]) -> int:
        if values.tobytes() not in self._constants:
            self._constants[values.tobytes()] = self._constant_words
            self._constant_words += len(values)
        return self._constants[values.tobytes()]


def _type(node: Node) -> str:
    if isinstance(node.op, Primitive) and node.op.results > 1:
        return f"Floats<{node.op.results}>"
    return "History" if node.op is Op.HISTORY else "double"

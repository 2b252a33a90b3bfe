"""Assembles one phase of a program into a table of instructions."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warptape.kernels.cpu import loops
from warptape.kernels.cpu.machine import INSTRUCTION, MEMBER
from warptape.kernels.features.program import Node, Op, Phase, Program
from warptape.kernels.primitives.portable import Primitive

REGISTER_WORDS = 8192
CHUNK_STEPS_MAX = 256
"""Steps go through the whole table a chunk at a time, so that registers stay in the nearest caches."""


@dataclass(frozen=True)
class Buffers:
    """The arrays, besides state and steps, that instructions point into."""

    ports: NDArray[np.float64]
    row_indexes: NDArray[np.int32]
    result_addresses: NDArray[np.int64]


@dataclass(eq=False)
class _Register:
    lanes: int
    is_constant: bool = False
    memory: NDArray[np.float64] | None = None


class Table:
    def __init__(self, program: Program, phase: Phase, buffers: Buffers) -> None:
        nodes = list(dict.fromkeys(node for task in phase.tasks for node in task.nodes))
        self._program, self._buffers = program, buffers
        self.chunk_steps = max(min(REGISTER_WORDS // max(node.lanes for node in nodes), CHUNK_STEPS_MAX), 1)
        self.history_triggers = 0
        self._domains: dict[int, int] = {}
        self._lines: list[tuple[dict[str, Any], list[_Register], list[_Register]]] = []
        self._results: dict[Node, list[_Register]] = {}
        self._broadcasts: dict[tuple[Node, int], _Register] = {}
        for node in nodes:
            self._assemble(node)
        self.domains = np.array(list(self._domains), np.int64)
        self.members = np.zeros((len(self._domains), self.chunk_steps + 1), MEMBER)
        self.member_counts = np.zeros(len(self._domains), np.int64)
        self.instructions = self._link()

    def _assemble(self, node: Node) -> None:
        ports = self._buffers.ports
        match node.op:
            case Op.CONSTANT:
                pass
            case Op.PICK:
                self._results[node] = [self._results[node.inputs[0]][node.detail]]
            case Op.HISTORY:
                self.history_triggers |= node.domain
                self._emit(node, loops.extend_history, node.copies, **_rings([node]))
            case Op.HOLD | Op.SELECT:
                loop = loops.hold if node.op is Op.HOLD else loops.select
                self._emit(node, loop, node.lanes, source_mask=node.source_domain, target_mask=node.domain)
            case Op.IMPORT | Op.EXPORT:
                loop = loops.import_ports if node.op is Op.IMPORT else loops.export_ports
                self._emit(
                    node, loop, node.lanes, address=ports[:, node.detail :].ctypes.data, size=ports.shape[1]
                )
            case Op.WRITE:
                self._write(node, *node.detail)
            case Primitive(parameters=parameters) if "table" in parameters:
                table = node.detail.values
                self._emit(node, node.op, node.lanes, address=table.ctypes.data, size=len(table))
            case _:
                histories = [source for source in node.inputs if source.op is Op.HISTORY]
                self._emit(node, node.op, node.lanes, size=node.detail, **_rings(histories))

    def _write(self, node: Node, output: int, column: int) -> None:
        schema = self._program.outputs[output].schema
        loop = loops.write_float32 if schema.dtype == "float32" else loops.write_float64
        address = self._buffers.result_addresses[output:].ctypes.data
        self._emit(node, loop, node.lanes, address=address, buffer=column, size=len(schema.columns))
        self._lines[-1][0]["operands"] = [0, self._buffers.row_indexes[output].ctypes.data]

    def _emit(
        self, node: Node, loop: Primitive | Callable[[int, int], None], lanes: int, **fields: Any
    ) -> None:
        operands = [self._operand(source, lanes) for source in node.inputs]
        self._results[node] = [
            _Register(lanes) for _ in range(loop.results if isinstance(loop, Primitive) else 1)
        ]
        fields = {"state": node.state_offset, "buffer": node.buffer_offset} | fields
        self._line(loop, node.domain | node.source_domain, lanes, operands, self._results[node], fields)

    def _operand(self, node: Node, lanes: int) -> _Register:
        if node.op is not Op.CONSTANT and self._results[node][0].lanes == lanes:
            return self._results[node][0]
        if (node, lanes) not in self._broadcasts:
            register = self._broadcasts[node, lanes] = _Register(lanes, node.op is Op.CONSTANT)
            if register.is_constant:
                register.memory = np.tile(np.broadcast_to(node.detail, lanes), self.chunk_steps + 1)
            else:  # the copies of a shared history all have the same count, so the first serves
                source = self._results[node][0]
                self._line(loops.broadcast, node.domain, lanes, [source], [register], {"size": source.lanes})
        return self._broadcasts[node, lanes]

    def _line(
        self,
        loop: Any,
        domain: int,
        lanes: int,
        operands: list[_Register],
        results: list[_Register],
        fields: dict[str, Any],
    ) -> None:
        index = self._domains.setdefault(domain, len(self._domains))
        self._lines.append(
            (fields | {"loop": loops.loop_address(loop), "domain": index, "lanes": lanes}, operands, results)
        )

    def _link(self) -> NDArray[Any]:
        """Give registers memory, each reusing that of one whose last reader has run."""
        last_use = {
            register: index
            for index, (_, *groups) in enumerate(self._lines)
            for group in groups
            for register in group
        }
        spare: defaultdict[int, list[NDArray[np.float64]]] = defaultdict(list)
        instructions = np.zeros(len(self._lines), INSTRUCTION)
        for index, (fields, operands, results) in enumerate(self._lines):
            for register in results:
                free = spare[register.lanes]
                register.memory = free.pop() if free else np.zeros((self.chunk_steps + 1) * register.lanes)
            fields["members"] = self.members[fields["domain"]].ctypes.data
            for name, value in (
                *fields.items(),
                ("operands", _addresses(operands)),
                ("results", _addresses(results)),
            ):
                instructions[name][index : index + 1].reshape(-1)[: np.size(value)] = value
            for register in dict.fromkeys((*operands, *results)):
                if last_use[register] == index and register.memory is not None and not register.is_constant:
                    spare[register.lanes].append(register.memory)
        return instructions


def _addresses(registers: list[_Register]) -> list[int]:
    return [register.memory.ctypes.data for register in registers if register.memory is not None]


def _rings(histories: list[Node]) -> dict[str, list[int]]:
    return {
        "rings": [node.buffer_offset for node in histories],
        "ring_words": [node.buffer_words for node in histories],
        "ring_shifts": [node.lanes_per_copy.bit_length() - 1 for node in histories],
    }

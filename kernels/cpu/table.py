"""Assembles one phase of a program into a table of instructions."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warptape.kernels.cpu import loops
from warptape.kernels.cpu.grouping import GROUPS
from warptape.kernels.cpu.instructions import COLUMN, DOMAIN, INSTRUCTION, MEMBER
from warptape.kernels.cpu.interpreter import TABLE
from warptape.kernels.features.program import Node, Op, Phase, Program
from warptape.kernels.native.addresses import Fields, address_of
from warptape.kernels.primitives.feedback import Feedback
from warptape.kernels.primitives.portable import Primitive
from warptape.kernels.triggers import EVERY_STEP

REGISTER_WORDS = 8192
COLUMNS_PER_WRITE = 32
CHUNK_STEPS_MAX = 256
"""Steps go through the whole table a chunk at a time, so that registers stay in the nearest caches."""


@dataclass(frozen=True)
class Buffers:
    """The arrays, besides state and steps, that instructions point into."""

    ports: NDArray[np.float64]
    row_index_addresses: NDArray[np.int64]
    result_addresses: NDArray[np.int64]
    pool_address: NDArray[np.int64]
    overflowed_steps: NDArray[np.int32]
    skips: NDArray[np.uint8]


@dataclass(eq=False)
class _Register:
    lanes: int
    is_constant: bool = False
    memory: NDArray[np.float64] | None = None


class InstructionTable:
    def __init__(self, program: Program, phase: Phase, buffers: Buffers) -> None:
        nodes = list(dict.fromkeys(node for task in phase.tasks for node in task.nodes))
        self._program, self._buffers = program, buffers
        self._chunk_steps = max(min(REGISTER_WORDS // max(node.lanes for node in nodes), CHUNK_STEPS_MAX), 1)
        self._history_triggers = 0
        self._lines: list[tuple[dict[str, Any], list[_Register], list[_Register]]] = []
        self._results: dict[Node, list[_Register]] = {}
        self._broadcasts: dict[tuple[Node, int], _Register] = {}
        self._unwritten: defaultdict[tuple[int, int], list[Node]] = defaultdict(list)
        readers = Counter(source for node in nodes for source in node.inputs)
        written = [node.inputs[0] for node in nodes if node.op is Op.WRITE and node.lanes == 1]
        self._held_for_rows = {node for node in written if node.op is Op.HOLD and readers[node] == 1}
        for node in nodes:
            self._assemble(node)
        for key in list(self._unwritten):
            self._write_columns(*key)

        # Wider domains come first, so that narrower ones can be picked out of their lists.
        masks = sorted({EVERY_STEP, *(line[0]["domain"] for line in self._lines)}, key=int.bit_count)[::-1]
        self._members = np.zeros((len(masks), self._chunk_steps + 1), MEMBER)
        self._domains = np.zeros(len(masks), DOMAIN)
        self._domains["mask"] = masks
        self._domains["room"] = [address_of(room) for room in self._members]
        self._instructions = self._link(masks)
        self._group_starts = np.zeros(GROUPS, np.int32)
        self._order = np.zeros(len(buffers.ports), np.int32)
        self.fields = Fields(
            TABLE,
            group_starts=address_of(self._group_starts),
            order=address_of(self._order),
            instructions=address_of(self._instructions),
            instruction_count=len(self._instructions),
            domains=address_of(self._domains),
            domain_count=len(self._domains),
            chunk_steps=self._chunk_steps,
            history_triggers=self._history_triggers,
        )
        """For `run_table`. The back end adds the steps and the state."""

    def _assemble(self, node: Node) -> None:
        ports = self._buffers.ports
        rings = _rings([source for source in node.inputs if source.op is Op.HISTORY])
        match node.op:
            case Op.CONSTANT:
                pass
            case Op.HOLD if node in self._held_for_rows:
                pass
            case Op.PICK:
                self._results[node] = [self._results[node.inputs[0]][node.detail]]
            case Op.HISTORY:
                self._history_triggers |= node.domain
                self._emit(node, loops.extend_history, node.copies, **_rings([node]))
            case Op.HOLD | Op.SELECT:
                loop = loops.hold if node.op is Op.HOLD else loops.select
                self._emit(node, loop, node.lanes, source_mask=node.source_domain, target_mask=node.domain)
            case Op.IMPORT | Op.EXPORT:
                first_port = address_of(ports[:, node.detail :])
                self._emit(node, loops.copy_ports, node.lanes, address=first_port, size=ports.shape[1])
            case Op.WRITE:
                self._write(node, *node.detail)
            case Op.GATE:
                series = node.inputs[0]
                fields = {
                    "address": address_of(self._buffers.skips[node.detail :]),
                    "size": len(self._program.gates),
                }
                operands = [self._operand(series, series.lanes)]
                self._line(loops.report_skips, node.domain, series.lanes, operands, [], fields)
            case Feedback():
                self._feedback(node, node.op)
            case Primitive(parameters=parameters) if "table" in parameters:
                table = node.detail.values
                self._emit(node, node.op, node.lanes, address=table.ctypes.data, size=len(table), **rings)
            case Primitive(parameters=parameters) if "pool" in parameters:
                pool = address_of(self._buffers.pool_address)
                overflows = address_of(self._buffers.overflowed_steps)
                self._emit(node, node.op, node.lanes, size=node.detail, address=pool, overflows=overflows)
            case _:
                self._emit(node, node.op, node.lanes, size=node.detail, **rings)

    def _feedback(self, node: Node, op: Feedback) -> None:
        """Its lines have no steps of their own, since `run_feedback` gives them theirs."""
        lanes, size = node.lanes, len(op.stored)
        registers = {
            "operand": [self._operand(source, lanes) for source in node.inputs],
            "state": [_Register(lanes) for _ in op.stored],
            "result": [_Register(lanes) for _ in op.lines],
        }
        self._results[node] = results = registers["result"]
        words = [{"state": node.state_offset + word, "size": size} for word in range(size)]
        self._line(loops.run_feedback, node.domain, lanes, [], [], {"buffer": 2 * size + op.results})
        for word, register in zip(words, registers["state"], strict=True):
            self._line(loops.copy_state, 0, lanes, [], [register], word)
        for line, result in zip(op.lines, results, strict=True):
            operands = [registers[kind][number] for kind, number in line.operands]
            self._line(line.op, 0, lanes, operands, [result], {})
        for word, number in zip(words, op.stored, strict=True):
            self._line(loops.copy_state, 0, lanes, [results[number]], [], word)

    def _write(self, node: Node, output: int, column: int) -> None:
        if node.lanes > 1:
            self._emit(node, loops.write_grid, node.lanes, buffer=column, **self._rows_of(output))
            return
        key = output, node.inputs[0].source_domain if node.inputs[0] in self._held_for_rows else 0
        self._unwritten[key].append(node)
        if len(self._unwritten[key]) == COLUMNS_PER_WRITE:
            self._write_columns(*key)

    def _write_columns(self, output: int, source_domain: int) -> None:
        writes = self._unwritten.pop((output, source_domain))
        sources = [write.inputs[0] for write in writes]
        columns = np.zeros(len(writes), COLUMN)
        columns["held"] = [source.state_offset for source in sources]
        columns["place"] = [write.detail[1] for write in writes]
        self._line(
            loops.hold_and_write_columns if source_domain else loops.write_columns,
            writes[0].domain | source_domain,
            len(writes),
            [self._operand(source.inputs[0] if source_domain else source, 1) for source in sources],
            [],
            self._rows_of(output) | {"columns": columns, "source_mask": source_domain},
        )

    def _rows_of(self, output: int) -> dict[str, Any]:
        schema = self._program.outputs[output].schema
        return {
            "rows": address_of(self._buffers.result_addresses[output:]),
            "row_indexes": address_of(self._buffers.row_index_addresses[output:]),
            "is_float32": schema.dtype == "float32",
            "size": len(schema.columns),
        }

    def _emit(self, node: Node, loop: Primitive | loops.Loop, lanes: int, **fields: Any) -> None:
        operands = [self._operand(source, lanes) for source in node.inputs]
        result_count = loop.results if isinstance(loop, Primitive) else 1
        self._results[node] = [_Register(lanes) for _ in range(result_count)]
        fields = {"state": node.state_offset, "buffer": node.buffer_offset} | fields
        self._line(loop, node.domain | node.source_domain, lanes, operands, self._results[node], fields)

    def _operand(self, node: Node, lanes: int) -> _Register:
        if node.op is not Op.CONSTANT and self._results[node][0].lanes == lanes:
            return self._results[node][0]
        if (node, lanes) not in self._broadcasts:
            register = self._broadcasts[node, lanes] = _Register(lanes, node.op is Op.CONSTANT)
            if register.is_constant:
                register.memory = np.tile(np.broadcast_to(node.detail, lanes), self._chunk_steps + 1)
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
        fields = fields | {"loop": loops.compiled_loop(loop).address, "domain": domain, "lanes": lanes}
        self._lines.append((fields, operands, results))

    def _link(self, masks: list[int]) -> NDArray[Any]:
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
                register.memory = free.pop() if free else np.zeros((self._chunk_steps + 1) * register.lanes)
            linked: dict[str, Any] = fields | {
                "domain": masks.index(fields["domain"]),
                "results": _addresses(results),
            }
            if (columns := linked.pop("columns", None)) is None:
                linked["operands"] = _addresses(operands)
            else:
                columns["register"], linked["address"] = _addresses(operands), address_of(columns)
            for name, value in linked.items():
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

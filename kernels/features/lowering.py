"""Turns expressions into nodes: decides on which steps each is evaluated, and in which task and phase."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warptape.kernels.features.expression import (
    Axis,
    Expr,
    Form,
    evaluate,
    lane_count,
    lane_labels,
    lane_values,
    one_lane,
    series_of,
)
from warptape.kernels.features.ports import BookQuery, LatestOfSymbol, ModelScores
from warptape.kernels.features.program import HISTORY_SLACK, HostOp, Node, Op, Phase, Task
from warptape.kernels.primitives.portable import Primitive
from warptape.kernels.triggers import ANY_TICK, EVERY_STEP

TASK_STATE_WORDS_MAX = 48
"""Later columns stop sharing a task's nodes past this, so that its state fits a GPU thread's registers."""
GRID_SHARE_MIN = 1 / 4
"""A model that reads over this much of a published grid gets all its lanes, and computes none again."""

Axes = tuple[Axis, ...]


class Lowering:
    """Call `write` for each column, then `phases`."""

    def __init__(self, *, shares_grids: bool = True) -> None:
        """Unless it `shares_grids`, each input of a model is computed by itself."""
        self._shares_grids = shares_grids
        self.port_count = 0
        self.book_queries: list[tuple[float, float, float, float]] = []
        self._sinks: list[Node] = []
        self._host_ops: defaultdict[int, list[HostOp]] = defaultdict(list)
        self._placed: dict[Hashable, Node] = {}
        self._ports: dict[Hashable, tuple[int, int]] = {}
        self._exports: dict[tuple[Node, int], Node] = {}
        self._first_readers: dict[tuple[Expr, int], Node] = {}  # by series and triggers
        self._written_grids: list[Expr] = []

    def write(self, x: Expr, triggers: int, output: int, column: int) -> None:
        self._sink(Op.WRITE, self.place(x, triggers, x.axes), triggers, (output, column))
        if x.axes and self._shares_grids:
            self._written_grids.append(x)

    def watch(self, gate: Expr, triggers: int, index: int) -> None:
        """Call after the last `write`. The task of an operator that reads the series has it at no cost."""
        if reader := self._first_readers.get((gate, triggers)):
            first = reader.inputs[0]
            series = first.inputs[0] if first.op is Op.HISTORY else first
            self._sinks.append(self._node(Op.GATE, [series, reader], reader.domain, reader.lanes, index))
        else:
            self._sink(Op.GATE, self.place(gate, triggers, gate.axes), triggers, index)

    def phases(self) -> tuple[Phase, ...]:
        groups: dict[Task | Node, list[Node]] = defaultdict(list)
        for sink in self._sinks:
            groups[sink.task or sink].append(sink)
        tasks = [Task(_in_order(sinks)) for sinks in groups.values()]
        return tuple(
            Phase([task for task in tasks if task.nodes[-1].phase == phase], self._host_ops[phase])
            for phase in range(max(sink.phase for sink in self._sinks) + 1)
        )

    def place(self, x: Expr, domain: int, axes: Axes) -> Node:
        """The node that gives the latest value of `x` on each step of `domain`."""
        axes = axes if x.axes else ()
        key = (x, 0 if x.op is Form.CONSTANT else domain, axes)
        if key not in self._placed:
            own_domain = _own_domain(x, domain)
            if own_domain == domain:
                self._placed[key] = self._evaluate(x, domain, axes)
            elif domain & ~own_domain:
                self._placed[key] = self._resample(Op.HOLD, x, own_domain, domain, axes)
                self._placed[key].meaning = x, axes
            else:
                self._placed[key] = self._resample(Op.SELECT, x, own_domain, domain, axes)
        return self._placed[key]

    def _evaluate(self, x: Expr, domain: int, axes: Axes) -> Node:
        lanes = lane_count(axes)
        match x.op:
            case Form.CONSTANT:
                return Node(Op.CONSTANT, (), 0, lanes, lane_values(x, axes))
            case Form.SAMPLE:
                return self.place(x.inputs[0], domain, axes)
            case Form.PULSE if domain & ~x.detail:
                return self._resample(Op.SELECT, x.inputs[0], x.detail, domain, axes)
            case Form.PULSE:
                return self.place(x.inputs[0], domain, axes)
            case Form.HOST_OP:
                return self._import(*self._host_op(x, axes), domain, lanes)
            case Form.PICK if x.inputs[0].op is Form.HOST_OP:
                port, phase = self._host_op(x.inputs[0], axes)
                return self._import(port + x.detail, phase, domain, lanes)
            case Form.PICK:
                return self._node(Op.PICK, [self.place(x.inputs[0], domain, axes)], domain, lanes, x.detail)
        assert isinstance(x.op, Primitive)
        operands = [
            self._history(operand, x, axes)
            if operand.op is Form.HISTORY
            else self.place(operand, domain, axes)
            for operand in x.inputs
        ]
        node = self._node(x.op, operands, domain, lanes, x.detail)
        node.meaning = x, axes
        if x.remembers:
            self._first_readers.setdefault((series_of(x), x.moves), node)
        return node

    def _resample(self, op: Op, x: Expr, source_domain: int, domain: int, axes: Axes) -> Node:
        source = self.place(x, source_domain, axes)
        node = self._node(op, [source], domain, source.lanes, _at_rest(x, axes) if op is Op.HOLD else None)
        node.source_domain = source_domain
        return node

    def _history(self, history: Expr, reader: Expr, axes: Axes) -> Node:
        if (history, axes) not in self._placed:
            series = self.place(history.inputs[0], history.moves, axes)
            self._placed[history, axes] = self._node(Op.HISTORY, [series], history.moves, lane_count(axes), 0)
        node = self._placed[history, axes]
        node.meaning = history, axes
        window = next(operand.value for operand in reader.inputs if operand.value is not None)
        node.detail = max(node.detail, 1 << (int(window.max()) + HISTORY_SLACK).bit_length())
        return node

    def _host_op(self, x: Expr, axes: Axes) -> tuple[int, int]:
        """The first port of a host operation's results, and the first phase that can read them."""
        if (x, axes) in self._ports:
            return self._ports[x, axes]
        results = self._new_ports(x.detail.results if isinstance(x.detail, ModelScores) else lane_count(axes))
        if isinstance(x.detail, BookQuery):
            parameters = zip(lane_values(x.inputs[0], axes), results, strict=True)
            self.book_queries += [
                (x.detail.question, x.detail.side, value, port) for value, port in parameters
            ]
            phase = 0
        else:
            domain = ANY_TICK if isinstance(x.detail, LatestOfSymbol) else x.moves
            of_grids = self._export_grids(x.inputs, domain) if isinstance(x.detail, ModelScores) else {}
            lanes = []
            for operand in x.inputs:
                if operand in of_grids:
                    lanes.append(of_grids[operand])
                else:
                    export = self._export(self.place(operand, domain, axes), domain)
                    lanes += [(export, lane) for lane in range(export.lanes)]
            ports = tuple(export.detail + lane for export, lane in lanes)
            phase = max((export.phase for export, _ in lanes), default=0) + 1
            self._host_ops[phase - 1].append(HostOp(x.detail, x.changes, ports, tuple(results), (x, axes)))
        self._ports[x, axes] = results[0], phase
        return results[0], phase

    def _export_grids(self, operands: Iterable[Expr], domain: int) -> dict[Expr, tuple[Node, int]]:
        """An export and its lane, for the operands that are columns of a published grid."""
        wanted = set(operands)
        found: dict[Expr, tuple[Node, int]] = {}
        for grid in self._written_grids:
            columns = (
                one_lane(grid, dict(zip(grid.axes, each, strict=True))) for each in lane_labels(grid.axes)
            )
            lanes = {column: lane for lane, column in enumerate(columns) if column in wanted}
            if len(lanes) > max(1, GRID_SHARE_MIN * lane_count(grid.axes)):
                export = self._export(self.place(grid, domain, grid.axes), domain)
                found |= {column: (export, lane) for column, lane in lanes.items()}
        return found

    def _new_ports(self, count: int) -> range:
        self.port_count += count
        return range(self.port_count - count, self.port_count)

    def _export(self, node: Node, domain: int) -> Node:
        if (node, domain) not in self._exports:
            self._exports[node, domain] = self._sink(Op.EXPORT, node, domain, self._new_ports(node.lanes)[0])
        return self._exports[node, domain]

    def _import(self, port: int, phase: int, domain: int, lanes: int) -> Node:
        return Node(Op.IMPORT, (), domain, lanes, port, phase)

    def _through_port(self, node: Node) -> Node:
        if node not in self._ports:
            self._ports[node] = self._export(node, node.domain).detail, node.phase + 1
        return self._import(*self._ports[node], node.domain, node.lanes)

    def _sink(self, op: Op, source: Node, domain: int, detail: Any) -> Node:
        sink = self._node(op, [source], domain, source.lanes, detail)
        self._sinks.append(sink)
        if (
            op is Op.WRITE
            and sink.task
            and sum(node.state_words for node in sink.task.nodes) > TASK_STATE_WORDS_MAX
        ):
            self._placed = {key: node for key, node in self._placed.items() if node.task is not sink.task}
        return sink

    def _node(self, op: Primitive | Op, inputs: list[Node], domain: int, lanes: int, detail: Any) -> Node:
        """State belongs to one task, whose nodes have one phase and one width. The rest comes by port."""
        inputs = [self._through_port(node) if node.task and node.lanes < lanes else node for node in inputs]
        phase = max((node.phase for node in inputs), default=0)
        inputs = [self._through_port(node) if node.task and node.phase < phase else node for node in inputs]
        node = Node(op, tuple(inputs), domain, lanes, detail, phase)
        tasks = list(dict.fromkeys(source.task for source in inputs if source.task))
        if tasks or node.has_memory:
            task = max(tasks, key=lambda task: len(task.nodes), default=Task([]))
            for member in (node, *(member for other in tasks if other is not task for member in other.nodes)):
                member.task = task
                task.nodes.append(member)
        return node


def _own_domain(x: Expr, wanted: int) -> int:
    """The steps on which to evaluate `x`, for a reader that wants it on `wanted`."""
    if x.op is Form.PICK:
        return _own_domain(x.inputs[0], wanted)
    if x.op is Form.CONSTANT:
        return wanted
    if x.remembers:
        return x.moves | wanted if x.changes == EVERY_STEP else x.moves
    if not wanted & ~x.changes:
        return wanted
    # Plain arithmetic can follow its reader, which spares it the steps that nobody looks at.
    return wanted if x.is_arithmetic and wanted & x.changes and x.changes & ~wanted else x.changes


def _at_rest(x: Expr, axes: Axes) -> NDArray[np.float64]:
    """The value of `x` before any event: null, unless something like `fill_null` says otherwise."""

    @cache
    def value(x: Expr) -> NDArray[np.float64]:
        if x.op is Form.CONSTANT:
            return lane_values(x, axes if x.axes else ())
        if isinstance(x.op, Primitive) and x.can_be_evaluated:
            return evaluate(x.op, [value(operand) for operand in x.inputs])
        return np.array([np.nan])

    return value(x)


def _in_order(sinks: Iterable[Node]) -> list[Node]:
    ordered: dict[Node, None] = {}

    def visit(node: Node) -> None:
        if node not in ordered:
            for source in node.inputs:
                visit(source)
            ordered[node] = None

    for sink in sinks:
        visit(sink)
    return list(ordered)

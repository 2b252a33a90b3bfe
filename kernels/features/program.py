"""A compiled feature set, as both back ends run it.

Each node is evaluated on the steps of its domain. Nodes that share state form a task, and tasks
are independent, so the GPU runs them side by side. Tasks run in phases, and pass values to later
ones through ports. Between phases come the host operations: models, and operations across symbols.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import reduce
from operator import or_
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warptape.kernels.features.expression import Axis, Expr, walk
from warptape.kernels.features.intervals import BarLength
from warptape.kernels.features.kept_rows import KeptRows
from warptape.kernels.features.ports import (
    CrossSection,
    GroupNumber,
    LatestOfSymbol,
    ModelScores,
    OtherSymbol,
)
from warptape.kernels.features.reach import Reach, Reaches, flag_of
from warptape.kernels.features.schema import RowSchema
from warptape.kernels.primitives.families import ITEM_WORDS
from warptape.kernels.primitives.portable import Primitive
from warptape.kernels.records import AFTER_GAP

LANES_PER_HISTORY = 128
"""A grid's lanes share a series' history in groups of this many: one block of GPU threads."""
HISTORY_SLACK = 32
"""A history is this much longer than its windows, so it may be written that far ahead of a reader."""


class Op(Enum):
    """What a node can be, besides a primitive, and what its `detail` then is."""

    CONSTANT = auto()  # the lanes' values
    PICK = auto()  # the index of the result
    HISTORY = auto()  # the length of its ring
    HOLD = auto()  # keeps the latest value of its input; the lanes' values before there is one
    SELECT = auto()  # its input where that is there, and null elsewhere
    IMPORT = auto()  # its first port
    EXPORT = auto()  # its first port
    WRITE = auto()  # the index of the output, and its first column
    GATE = auto()  # reports the watched steps at which its input is null; its index among the gates


@dataclass(eq=False)
class Node:
    op: Primitive | Op
    inputs: tuple["Node", ...]
    domain: int
    lanes: int
    detail: Any
    phase: int = 0
    source_domain: int = 0
    """For HOLD and SELECT, the steps on which the input is there."""
    task: "Task | None" = field(default=None, repr=False)
    """The owner of the state that it depends on. Without one, any task may recompute it."""
    state_offset: int = 0
    buffer_offset: int = 0
    meaning: tuple[Expr, tuple[Axis, ...]] | None = field(default=None, repr=False)
    """If it has memory: the expression that it computes or holds, and the grid that its lanes are."""

    @property
    def has_memory(self) -> bool:
        return self.op.remembers if isinstance(self.op, Primitive) else self.op in (Op.HISTORY, Op.HOLD)

    @property
    def lanes_per_copy(self) -> int:
        """How many lanes use each copy of the node's state."""
        return LANES_PER_HISTORY if self.op is Op.HISTORY and self.inputs[0].lanes == 1 else 1

    @property
    def copies(self) -> int:
        return -(-self.lanes // self.lanes_per_copy)

    @property
    def state_words(self) -> int:
        if isinstance(self.op, Primitive):
            return len(self.op.initial_state)
        return int(self.op in (Op.HISTORY, Op.HOLD))

    @property
    def buffer_words(self) -> int:
        has_buffer = (
            "buffer" in self.op.parameters if isinstance(self.op, Primitive) else self.op is Op.HISTORY
        )
        return int(self.detail) if has_buffer else 0


@dataclass(eq=False)
class Task:
    nodes: list[Node]
    """Inputs come before the nodes that read them."""

    @property
    def lanes(self) -> int:
        return self.nodes[-1].lanes


@dataclass(frozen=True)
class HostOp:
    operation: OtherSymbol | LatestOfSymbol | GroupNumber | CrossSection | ModelScores
    triggers: int
    input_ports: tuple[int, ...]
    result_ports: tuple[int, ...]
    meaning: tuple[Expr, tuple[Axis, ...]] = field(compare=False, repr=False)


@dataclass(frozen=True)
class Phase:
    tasks: list[Task]
    host_ops: list[HostOp]
    """Run after the tasks."""


@dataclass(frozen=True)
class Output:
    schema: RowSchema
    triggers: int
    conflate_ns: int
    features: Mapping[str, Expr]
    """By the names that the user gave them."""
    reaches: tuple[tuple[range, Reaches], ...]
    """Each feature's columns, with what they remember."""
    kept_rows: KeptRows | None = None
    """If there is one, `schema` and `reaches` include its operands."""
    is_filtered: bool = False
    """If so, their last column is the output's `when`."""

    @property
    def filtered_schema(self) -> RowSchema:
        return replace(self.schema, columns=self.schema.columns[:-1]) if self.is_filtered else self.schema

    @property
    def published_schema(self) -> RowSchema:
        return self.kept_rows.schema if self.kept_rows else self.filtered_schema

    def flags(self) -> dict[str, int]:
        """The one that covers each feature."""
        flags = [flag_of(reaches) for _, reaches in self.reaches]
        if not (plan := self.kept_rows):
            return dict(zip(self.features, flags, strict=False))
        of_parts = dict(zip(plan.operands, flags[len(self.features) :], strict=False)) | plan.model_flags
        return {
            name: max([flag, *(of_parts.get(part, 0) for part in walk([x]) if span in plan.unfilled)])
            for (name, x), (span, _), flag in zip(self.features.items(), self.reaches, flags, strict=False)
        }

    @property
    def doubt_flags(self) -> int:
        """All that a gap can give its rows."""
        return reduce(or_, (flag_of(reaches) for _, reaches in self.reaches), AFTER_GAP)


@dataclass(frozen=True)
class Program:
    outputs: tuple[Output, ...]
    phases: tuple[Phase, ...]
    port_count: int
    book_queries: NDArray[np.float64]
    initial_state: NDArray[np.float64]
    """All that the features remember about one instrument, before its first event."""
    bar_lengths: tuple[BarLength, ...]
    open_bars_max: int
    fingerprint: str
    """Programs with the same fingerprint can use each other's state."""
    reaches: tuple[Reach, ...]
    """Each comes after its inputs."""
    gates: tuple[Expr, ...]

    @property
    def pool_words_per_step(self) -> int:
        return sum(
            node.lanes * ITEM_WORDS[node.op] for node in nodes_of(self.phases) if node.op in ITEM_WORDS
        )


def nodes_of(phases: Iterable[Phase]) -> list[Node]:
    """One without state is listed for each task that computes it."""
    return [node for phase in phases for task in phase.tasks for node in task.nodes]

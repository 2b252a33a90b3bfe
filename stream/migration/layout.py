"""Where a snapshot keeps its state, by meaning. It is saved with the snapshot."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import orjson
from numpy.typing import NDArray

from warptape.kernels.features.compiler import digest, stateful_nodes
from warptape.kernels.features.expression import Expr
from warptape.kernels.features.ports import ModelScores, OtherSymbol
from warptape.kernels.features.program import Node, Op, Phase, Program
from warptape.kernels.features.spec import FeatureSet
from warptape.kernels.primitives.families import ITEM_WORDS
from warptape.kernels.triggers import ANY_TICK, trigger_mask
from warptape.stream.checkpoint import Arrays
from warptape.stream.latest_values import latest_of_symbols
from warptape.stream.migration.meaning import Meanings


class Offsets(NamedTuple):
    """Of one copy of an operator's state, in words."""

    state: int
    buffer: int
    buffer_words: int


class Length(NamedTuple):
    """Of bar. Only those that are in use have any state."""

    place: int
    reads_ticks: bool


@dataclass(frozen=True)
class Layout:
    operators: dict[str, Offsets]
    lengths: dict[str, Length]
    length_count: int
    open_bars_max: int
    parts: dict[str, str]
    """By their names in the snapshot: models' memories, and other symbols' last values."""
    conflaters: dict[str, tuple[str, list[str]]]
    """By the name of its part: what gives it rows, and their columns."""
    doubts: dict[str, str]
    """By their keys in the snapshot."""
    expired_by_ticks: list[str] = field(default_factory=list)
    """The windows of bars among the `operators` that ticks have moved on, past bars that are yet to close."""

    @cached_property
    def array(self) -> NDArray[Any]:
        return np.frombuffer(orjson.dumps(asdict(self), default=list), np.uint8)

    def doubt_of(self, meaning: str) -> str | None:
        """The key of an operator's doubt. Version 1 had none, and lists its expressions instead."""
        return self._doubt_keys.get(meaning) or self._doubt_keys.get(meaning.partition("/")[0])

    def lacked_by(self, other: "Layout") -> set[str]:
        """What the state with that layout does not have in full."""
        sizes = other._sizes()
        lacking = {name for name, size in self._sizes().items() if sizes.get(name, -1) < size}
        return lacking | {meaning for meaning in self.doubts.values() if not other.doubt_of(meaning)}

    @cached_property
    def _doubt_keys(self) -> dict[str, str]:
        return {meaning: key for key, meaning in self.doubts.items()}

    def _sizes(self) -> dict[str, int]:
        columns = (digest(rows, column) for rows, columns in self.conflaters.values() for column in columns)
        whole = dict.fromkeys([*self.lengths, *self.parts.values(), *columns], 0)
        return whole | {name: offsets.buffer_words for name, offsets in self.operators.items()}


def describe_program(meanings: Meanings, features: FeatureSet, program: Program) -> Layout:
    layout = describe(
        meanings,
        features,
        program.phases,
        [
            [*output.features.values(), *(output.kept_rows.operands if output.kept_rows else ())]
            for output in program.outputs
        ],
        {place: length.reads_ticks for place, length in enumerate(program.bar_lengths) if length.is_used},
        program.open_bars_max,
        {
            reach.key: f"{meanings.of(reach.operator)}/{reach.key.partition('/')[2]}"
            for reach in program.reaches
        },
    )
    for place, length in enumerate(program.bar_lengths):
        if length.rule or length.is_filled:
            layout.parts[f"clocks/{place}"] = digest(meanings.lengths[place])
    for spec, output in zip(features.outputs, program.outputs, strict=True):
        for x in output.kept_rows.model_flags if output.kept_rows else ():
            meaning = digest(
                meanings.of(x), output.conflate_ns, features.grace_ns, *filter(None, [spec.when])
            )
            layout.parts[_part_of_model(features, x.detail)] = meaning
    return layout


def describe(
    meanings: Meanings,
    features: FeatureSet,
    phases: Sequence[Phase],
    columns: Sequence[Iterable[Expr]],
    lengths: Mapping[int, bool],
    open_bars_max: int,
    doubts: dict[str, str],
) -> Layout:
    """`columns` are by output. `lengths` says, by the index of each in use, whether it reads ticks."""
    # Of equal operators the last counts: the longest, and the one that has had the fewest steps to expire at.
    nodes = sorted(stateful_nodes(phases), key=lambda node: (node.buffer_words, -node.domain.bit_count()))
    host_ops = [host_op for phase in phases for host_op in phase.host_ops]
    others = (each for each in host_ops if isinstance(each.operation, OtherSymbol))
    parts = {f"exchanges/{at}": each for at, each in enumerate(others)} | {
        _part_of_model(features, scores): each
        for each in host_ops
        if isinstance(scores := each.operation, ModelScores)
    }
    parts |= {f"exchanges/{name}": each for _, own in latest_of_symbols(phases) for name, each in own.items()}
    windows = {
        name: node for node in nodes if is_window_of_bars(node) for name, _ in copies_of(node, meanings)
    }
    return Layout(
        dict(copy for node in nodes for copy in copies_of(node, meanings)),
        {meanings.lengths[place]: Length(place, reads_ticks) for place, reads_ticks in lengths.items()},
        len(meanings.lengths),
        open_bars_max,
        {name: ",".join(meanings.lanes(*each.meaning)) for name, each in parts.items()},
        {
            f"conflater{at}": (
                digest(
                    meanings.clock(trigger_mask(spec.on, features.length_index(spec))),
                    spec.conflate_ns,
                    *filter(None, [spec.when]),
                ),
                [name for x in columns[at] for name in meanings.lanes(x, x.axes)],
            )
            for at, spec in enumerate(features.outputs)
            if spec.conflate_ns
        },
        doubts,
        [name for name, node in windows.items() if node.domain & ANY_TICK],
    )


def is_window_of_bars(node: Node) -> bool:
    """Of a duration. It expires at the steps of its readers too."""
    return bool(node.op in ITEM_WORDS and node.meaning and not node.meaning[0].moves & ANY_TICK)


def _part_of_model(features: FeatureSet, scores: ModelScores) -> str:
    models = [(output.name, model.name) for output in features.outputs for model in output.models]
    return f"model{models.index((scores.output, scores.model))}"


def copies_of(node: Node, meanings: Meanings) -> list[tuple[str, Offsets]]:
    assert node.meaning
    x, axes = node.meaning
    return [
        (
            f"{lane} held" if node.op is Op.HOLD else lane,
            Offsets(
                node.state_offset + copy * node.state_words,
                node.buffer_offset + copy * node.buffer_words,
                node.buffer_words,
            ),
        )
        for copy, lane in enumerate(meanings.lanes(x, axes)[:: node.lanes_per_copy])
    ]


def layout_of(arrays: Arrays) -> Layout:
    """It is empty if the state is not an engine's."""
    if "layout" not in arrays:
        return Layout({}, {}, 0, 0, {}, {}, {})
    saved = orjson.loads(arrays["layout"].tobytes())
    saved["operators"] = {name: Offsets(*each) for name, each in saved["operators"].items()}
    saved["lengths"] = {name: Length(*each) for name, each in saved["lengths"].items()}
    return Layout(**saved)

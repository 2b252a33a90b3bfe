"""From a feature set to a program."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from warptape.kernels.errors import WarptapeError
from warptape.kernels.features import triggers
from warptape.kernels.features.builtins import Setting
from warptape.kernels.features.exchanges import ModelScores
from warptape.kernels.features.expression import Expr, Form, lane_labels, pick, source
from warptape.kernels.features.lowering import Lowering
from warptape.kernels.features.parser import Value
from warptape.kernels.features.program import Node, Op, Output, Phase, Program
from warptape.kernels.features.schema import RowSchema
from warptape.kernels.features.scope import FeatureScope
from warptape.kernels.features.spec import FeatureSet, ModelSpec, OutputSpec
from warptape.kernels.primitives.book import QUERY_WORDS
from warptape.kernels.primitives.portable import Primitive

OUTPUTS_MAX = triggers.BAR_LENGTHS_MAX
COLUMNS_MAX = 16_384
STATE_BYTES_MAX = 1 << 28
"""For one instrument."""
HEADER_COLUMNS = ("symbol", "venue", "ts", "received_ts", "seq", "flags", "bar_start")


@dataclass(frozen=True)
class ReadOutput(OutputSpec):
    """An output of expressions that were read from its `output_scope`, as research needs."""

    expressions: tuple[Expr, ...] = ()


def compile_features(features: FeatureSet, score_counts: Mapping[tuple[str, str], int]) -> Program:
    """`score_counts` says how many outputs each model has, by the names of its output and itself."""
    if not 1 <= len(features.outputs) <= OUTPUTS_MAX:
        raise WarptapeError(f"there must be from 1 to {OUTPUTS_MAX} outputs, not {len(features.outputs)}")
    lengths_ns = tuple(dict.fromkeys(spec.bar_ns for spec in features.outputs))
    lowering, outputs = Lowering(), []
    for index, spec in enumerate(features.outputs):
        where = f"output {spec.name}: " if len(features.outputs) > 1 else ""
        try:
            length_index = lengths_ns.index(spec.bar_ns)
            columns = _read_columns(features, spec, length_index, score_counts)
            outputs.append(_lower_output(lowering, features, spec, index, length_index, columns))
        except RecursionError:
            raise WarptapeError(f"{where}a feature is nested too deeply") from None
        except WarptapeError as error:
            raise WarptapeError(f"{where}{error}") from None
    phases = lowering.phases()
    nodes = stateful_nodes(phases)
    state = lay_out_state(nodes)
    layout = [
        (node.op.name, node.domain, node.lanes, node.state_offset, node.buffer_offset) for node in nodes
    ]
    fingerprint = _digest([output.schema for output in outputs], layout)
    queries = np.array(lowering.book_queries, np.float64).reshape(-1, QUERY_WORDS)
    return Program(tuple(outputs), phases, lowering.port_count, queries, state, lengths_ns, fingerprint)


def stateful_nodes(phases: Iterable[Phase]) -> list[Node]:
    return [node for phase in phases for task in phase.tasks for node in task.nodes if node.state_words]


def lay_out_state(nodes: list[Node]) -> NDArray[np.float64]:
    """Give each node its offsets, and return the initial state. The busy words come first, together."""
    words = 0
    for node in nodes:
        node.state_offset, words = words, words + node.copies * node.state_words
    for node in nodes:
        node.buffer_offset, words = words, words + node.copies * node.buffer_words
    if 8 * words > STATE_BYTES_MAX:
        raise WarptapeError(
            f"these features need {8 * words >> 20:,} MB for each instrument, and the limit is "
            f"{STATE_BYTES_MAX >> 20} MB: use shorter windows or smaller grids"
        )
    state = np.zeros(max(words, 1))
    for node in nodes:
        own = state[node.state_offset :][: node.copies * node.state_words].reshape(node.copies, -1)
        if isinstance(node.op, Primitive):
            own[:] = node.op.initial_state
        elif node.op is Op.HOLD:
            own[:, 0] = node.detail
    return state


def _read_columns(
    features: FeatureSet, spec: OutputSpec, length_index: int, score_counts: Mapping[tuple[str, str], int]
) -> list[tuple[str, Expr]]:
    if isinstance(spec, ReadOutput):
        return [(f"x{index}", x) for index, x in enumerate(spec.expressions)]
    scope = output_scope(features, spec, length_index, score_counts)
    return [column for name in (*spec.features, *scope.others) for column in scope.columns(name).items()]


def output_scope(
    features: FeatureSet, spec: OutputSpec, length_index: int, score_counts: Mapping[tuple[str, str], int]
) -> FeatureScope:
    """What names mean in an output's formulas."""
    scope = FeatureScope(
        Setting(triggers.bar_close(length_index), features.calendar), spec.features, features.functions
    )
    names = [*spec.features, *(model.name for model in spec.models)]
    if not names:
        raise WarptapeError("there are no features")
    for name in names:
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]{0,63}", name):
            raise WarptapeError(
                f"feature {name!r}: a name has at most 64 letters, digits and _, and no digit first"
            )
    for model in spec.models:
        mask = triggers.trigger_mask(model.on or spec.on, length_index)
        scores = ModelScores(spec.name, model.name, score_counts[spec.name, model.name] + 1)
        scope.others[model.name] = partial(
            _model_result, scope, model, mask, scores, range(scores.results - 1)
        )
        scope.others[f"{model.name}_version"] = partial(
            _model_result, scope, model, mask, scores, [scores.results - 1]
        )
    return scope


def _model_result(
    scope: FeatureScope, model: ModelSpec, mask: int, scores: ModelScores, wanted: Iterable[int]
) -> Value:
    inputs = [scope.read(formula, f"input {formula} of model {model.name}") for formula in model.inputs]
    for formula, x in zip(model.inputs, inputs, strict=True):
        if x.axes or x.is_duration or _reads_score(x, set()):
            reason = (
                "it is a grid; name its columns one by one"
                if x.axes
                else "it must be a series that reads no score"
            )
            raise WarptapeError(f"input {formula} of model {model.name}: {reason}")
    results = source(Form.EXCHANGE, mask, *inputs, detail=scores)
    picks = {str(index): pick(results, index) for index in wanted}
    return picks if len(picks) > 1 else picks.popitem()[1]


def _reads_score(x: Expr, seen: set[Expr]) -> bool:
    seen.add(x)
    return isinstance(x.detail, ModelScores) or any(_reads_score(y, seen) for y in x.inputs if y not in seen)


def _lower_output(
    lowering: Lowering,
    features: FeatureSet,
    spec: OutputSpec,
    index: int,
    length_index: int,
    columns: list[tuple[str, Expr]],
) -> Output:
    if spec.conflate_ns and spec.on == "bar":
        raise WarptapeError("bars cannot be conflated; choose a longer bar")
    mask = triggers.trigger_mask(spec.on, length_index)
    names = dict.fromkeys(HEADER_COLUMNS)
    for stem, x in columns:
        lowering.write(x, mask, index, len(names) - len(HEADER_COLUMNS))
        for labels in lane_labels(x.axes):
            if (name := "_".join((stem, *labels))) in names:
                raise WarptapeError(f"feature {stem}: rows already have a column called {name}")
            names[name] = None
        if len(names) - len(HEADER_COLUMNS) > COLUMNS_MAX:
            raise WarptapeError(f"there are more than {COLUMNS_MAX:,} columns")
    meaning = _digest(
        [(stem, x.digest) for stem, x in columns],
        [(model.window, model.mode, model.symbols) for model in spec.models],
        (spec.on, spec.bar_ns, spec.conflate_ns, spec.dtype),
        (features.grace_ns, features.calendar, features.book_levels_max),
    )
    schema = RowSchema(spec.name, tuple(names)[len(HEADER_COLUMNS) :], spec.on == "bar", spec.dtype, meaning)
    return Output(schema, mask, spec.conflate_ns)


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]

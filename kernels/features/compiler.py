"""From a feature set to a program."""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from warptape.kernels import triggers
from warptape.kernels.errors import WarptapeError
from warptape.kernels.features import kept_rows
from warptape.kernels.features.as_of import AsOf
from warptape.kernels.features.builtins import Setting
from warptape.kernels.features.expression import Expr, Form, lane_count, lane_labels, pick, source, walk
from warptape.kernels.features.intervals import BarLength, counting_of, open_bars_max
from warptape.kernels.features.lowering import Lowering
from warptape.kernels.features.parser import Value
from warptape.kernels.features.ports import KeptRowScores, ModelScores
from warptape.kernels.features.program import Node, Op, Output, Phase, Program, nodes_of
from warptape.kernels.features.reach import ReachFinder, flag_of
from warptape.kernels.features.schema import RowSchema
from warptape.kernels.features.scope import FeatureScope, LibraryScope
from warptape.kernels.features.spec import DAY_NS, FeatureSet, ModelSpec, OutputSpec
from warptape.kernels.primitives import readings
from warptape.kernels.primitives.book import QUERY_WORDS
from warptape.kernels.primitives.portable import Primitive
from warptape.kernels.records import PARTIAL_TOTAL

OUTPUTS_MAX = triggers.BAR_LENGTHS_MAX
COLUMNS_MAX = 16_384
STATE_BYTES_MAX = 1 << 28
"""For one instrument."""
HEADER_COLUMNS = ("symbol", "venue", "ts", "received_ts", "seq", "flags", "bar_start")
RULES_VERSION = 2
"""Rises when the same features give other values for the same events, so that their hash changes."""

ScoreCounts = Mapping[tuple[str, str], int]
"""How many outputs each model has, by the names of its output and itself."""
Columns = list[tuple[str, Expr]]


@dataclass(frozen=True)
class ReadOutput(OutputSpec):
    """An output of expressions that were read from its `output_scope`, as research needs."""

    expressions: tuple[Expr, ...] = ()


def compile_features(features: FeatureSet, score_counts: ScoreCounts) -> Program:
    if not 1 <= len(features.outputs) <= OUTPUTS_MAX:
        raise WarptapeError(f"there must be from 1 to {OUTPUTS_MAX} outputs, not {len(features.outputs)}")
    columns = []
    for spec in features.outputs:
        with _naming_output(features, spec):
            columns.append(_read_columns(features, spec, score_counts))
    lowering = Lowering()
    models = {(spec.name, model.name): model for spec in features.outputs for model in spec.models}
    finder = ReachFinder(models, partial(_bar_span_ns, features))
    outputs = []
    for index, (spec, own) in enumerate(zip(features.outputs, columns, strict=True)):
        with _naming_output(features, spec):
            in_rows = _as_of_rows(features, spec, columns)
            outputs.append(_compile_output(lowering, finder, features, index, own, in_rows))
    gates: dict[Expr, int] = {}
    for reach in finder.found:
        if reach.gate:
            gates[reach.gate] = gates.get(reach.gate, 0) | reach.triggers
    for index, (gate, mask) in enumerate(gates.items()):
        lowering.watch(gate, mask, index)
    phases = lowering.phases()
    lengths = _bar_lengths(features, phases)
    open_bars = open_bars_max(lengths, features.grace_ns)
    nodes = stateful_nodes(phases)
    for node in nodes:
        if node.op is readings.as_of_end:
            node.detail = open_bars
    state = lay_out_state(nodes)
    queries = np.array(lowering.book_queries, np.float64).reshape(-1, QUERY_WORDS)
    name = fingerprint([output.schema for output in outputs], nodes)
    return Program(
        tuple(outputs),
        phases,
        lowering.port_count,
        queries,
        state,
        lengths,
        open_bars,
        name,
        tuple(finder.found),
        tuple(gates),
    )


def _compile_output(
    lowering: Lowering,
    finder: ReachFinder,
    features: FeatureSet,
    index: int,
    own: Columns,
    in_rows: Callable[[Expr], Expr],
) -> Output:
    spec = features.outputs[index]
    is_split = kept_rows.reads_kept_scores(*(x for _, x in own))
    is_unfilled = [is_split and kept_rows.reads_kept_scores(x) for _, x in own]
    if is_split and isinstance(spec, ReadOutput):
        raise kept_rows.refusal(own[is_unfilled.index(True)][1], "a label or a strategy")
    operands = kept_rows.operands_of(own) if is_split else []
    written = [
        (stem, kept_rows.placeholder(x) if is_later else in_rows(x))
        for (stem, x), is_later in zip(own, is_unfilled, strict=True)
    ] + [(f"operand {place}", in_rows(x)) for place, x in enumerate(operands)]
    schema = lower_output(lowering, features, index, written)
    spans = [
        range(*edge) for edge in pairwise(accumulate((lane_count(x.axes) for _, x in written), initial=0))
    ]
    reaches = tuple((span, finder.of(x)) for span, (_, x) in zip(spans, written, strict=True))
    named = {} if isinstance(spec, ReadOutput) else dict(own)
    output = Output(schema, _row_triggers(features, spec), spec.conflate_ns, named, reaches)
    if not is_split:
        return output

    def flag_of_model(scores: Expr) -> int:
        model = next(model for model in spec.models if model.name == scores.detail.model)
        of_inputs = max(flag_of(finder.of(in_rows(x))) for x in scores.inputs)
        return PARTIAL_TOTAL if model.mode == "carried" else of_inputs

    unfilled = {spans[at]: own[at][1] for at in np.flatnonzero(is_unfilled)}
    schema = replace(schema, feature_set=digest(schema.feature_set, [x.digest for x in unfilled.values()]))
    plan = kept_rows.KeptRows(
        replace(schema, columns=schema.columns[: spans[len(own) - 1].stop]),
        unfilled,
        dict(zip(operands, spans[len(own) :], strict=True)),
        {x: flag_of_model(x) for x in walk(unfilled.values()) if isinstance(x.detail, KeptRowScores)},
    )
    # Operands are not published values, so rounding waits until the scores are filled in.
    return replace(output, schema=replace(schema, dtype="float64"), kept_rows=plan)


def stateful_nodes(phases: Iterable[Phase]) -> list[Node]:
    return [node for node in nodes_of(phases) if node.has_memory]


def fingerprint(schemas: list[RowSchema], nodes: list[Node]) -> str:
    layout = [
        (node.op.name, node.domain, node.lanes, node.state_offset, node.buffer_offset) for node in nodes
    ]
    return digest(schemas, layout)


def lay_out_state(nodes: list[Node]) -> NDArray[np.float64]:
    """Give each node its offsets, and return the initial state. The busy words come first, together."""
    words = 0
    for node in nodes:
        node.state_offset = words
        words = words + node.copies * node.state_words
    for node in nodes:
        node.buffer_offset = words
        words = words + node.copies * node.buffer_words
    if 8 * words > STATE_BYTES_MAX:
        raise WarptapeError(
            f"these features need {8 * words >> 20:,} MB for each instrument, and the limit is "
            f"{STATE_BYTES_MAX >> 20} MB: use shorter windows or smaller grids"
        )
    state = np.zeros(max(words, 1))
    for node in nodes:
        own = state[node.state_offset :][: node.copies * node.state_words].reshape(
            node.copies, node.state_words
        )
        if isinstance(node.op, Primitive):
            own[:] = node.op.initial_state
        elif node.op is Op.HOLD:
            own[:, 0] = node.detail
    return state


@contextmanager
def _naming_output(features: FeatureSet, spec: OutputSpec) -> Iterator[None]:
    where = f"output {spec.name}: " if len(features.outputs) > 1 else ""
    try:
        yield
    except RecursionError:
        raise WarptapeError(f"{where}a feature is nested too deeply") from None
    except WarptapeError as error:
        raise WarptapeError(f"{where}{error}") from None


def _lengths_ns(features: FeatureSet) -> list[int]:
    return list(dict.fromkeys(spec.bar_ns for spec in features.outputs))


def _bar_span_ns(features: FeatureSet, mask: int) -> int:
    """The longest that a bar among these triggers can be. Days and months vary by under a tenth."""
    lengths_ns = enumerate(_lengths_ns(features))
    longest_ns = max((each for index, each in lengths_ns if mask & triggers.bar_close(index)), default=0)
    return longest_ns + longest_ns // 10 * (longest_ns >= DAY_NS)


def _row_triggers(features: FeatureSet, spec: OutputSpec) -> int:
    return triggers.trigger_mask(spec.on, _lengths_ns(features).index(spec.bar_ns))


def _bar_lengths(features: FeatureSet, phases: Sequence[Phase]) -> tuple[BarLength, ...]:
    nodes = nodes_of(phases)
    host_ops = [host_op for phase in phases for host_op in phase.host_ops]
    shared = [each.triggers for each in host_ops if not isinstance(each.operation, ModelScores)]
    return tuple(
        BarLength(
            length_ns,
            counting_of(length_ns, features),
            is_used=any(node.domain & triggers.built_bar(index) for node in nodes),
            is_shared=triggers.bar_close(index) in shared,
            reads_ticks=any(
                node.op is readings.as_of_end and node.inputs[1].detail[0] == index for node in nodes
            ),
        )
        for index, length_ns in enumerate(_lengths_ns(features))
    )


def _as_of_rows(features: FeatureSet, spec: OutputSpec, columns: list[Columns]) -> Callable[[Expr], Expr]:
    """An event's row is also a bar's where the vendor's bars close, which they do if anything reads them."""
    length_index = _lengths_ns(features).index(spec.bar_ns)
    as_of = AsOf(length_index)
    if spec.on != "event":
        return as_of.in_bar_rows if spec.on == "bar" else as_of.in_tick_rows
    moving = [x.moves for x in walk(x for own in columns for _, x in own)]
    moving += [_row_triggers(features, other) for other in features.outputs]
    has_closes = any(mask & triggers.built_bar(length_index) for mask in moving)
    return as_of.in_any_rows if has_closes else as_of.in_tick_rows


def _read_columns(features: FeatureSet, spec: OutputSpec, score_counts: ScoreCounts) -> Columns:
    if isinstance(spec, ReadOutput):
        return [(f"x{index}", x) for index, x in enumerate(spec.expressions)]
    return output_scope(features, spec, score_counts).all_columns()


def output_scope(
    features: FeatureSet,
    spec: OutputSpec,
    score_counts: ScoreCounts,
    library: type[LibraryScope] = LibraryScope,
) -> FeatureScope:
    """What names mean in an output's formulas."""
    length_index = _lengths_ns(features).index(spec.bar_ns)
    setting = Setting(triggers.bar_close(length_index), features.calendar, features.window_bytes_max)
    scope = FeatureScope(library(setting, features.groups), spec.features, features.functions)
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
        kind = KeptRowScores if spec.steps_on_kept_rows(model) else ModelScores
        scores = kind(spec.name, model.name, score_counts[spec.name, model.name] + 1)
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
        if x.axes or x.is_duration or any(isinstance(y.detail, ModelScores) for y in walk([x])):
            reason = (
                "it is a grid; name its columns one by one"
                if x.axes
                else "it must be a series that reads no score"
            )
            raise WarptapeError(f"input {formula} of model {model.name}: {reason}")
    results = source(Form.HOST_OP, mask, *inputs, detail=scores)
    picks = {str(index): pick(results, index) for index in wanted}
    return picks if len(picks) > 1 else picks.popitem()[1]


def lower_output(lowering: Lowering, features: FeatureSet, index: int, columns: Columns) -> RowSchema:
    spec = features.outputs[index]
    if spec.conflate_ns and spec.on == "bar":
        raise WarptapeError("bars cannot be conflated; choose a longer bar")
    mask = _row_triggers(features, spec)
    names = dict.fromkeys(HEADER_COLUMNS)
    for stem, x in columns:
        lowering.write(x, mask, index, len(names) - len(HEADER_COLUMNS))
        for labels in lane_labels(x.axes):
            if (name := "_".join((stem, *labels))) in names:
                raise WarptapeError(f"feature {stem}: rows already have a column called {name}")
            names[name] = None
        if len(names) - len(HEADER_COLUMNS) > COLUMNS_MAX:
            raise WarptapeError(f"there are more than {COLUMNS_MAX:,} columns")
    settings = (RULES_VERSION, features.bar_origin, features.window_bytes_max)
    meaning = digest(*meaning_of(features, spec, columns), settings)
    return RowSchema(spec.name, tuple(names)[len(HEADER_COLUMNS) :], spec.on == "bar", spec.dtype, meaning)


def meaning_of(features: FeatureSet, spec: OutputSpec, columns: Columns) -> tuple[object, ...]:
    return (
        [(stem, x.digest) for stem, x in columns],
        [(model.window, model.mode, model.symbols, *model.runtime_choices) for model in spec.models],
        (spec.on, spec.bar_ns, spec.conflate_ns, spec.dtype),
        (features.grace_ns, features.calendar, features.book_levels_max),
    )


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]

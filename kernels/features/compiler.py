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
from warptape.kernels.features import kept_rows, operators
from warptape.kernels.features.as_of import AsOf
from warptape.kernels.features.bar_rules import read_bar_rule
from warptape.kernels.features.builtins import Setting
from warptape.kernels.features.expression import (
    Expr,
    Form,
    lane_count,
    lane_labels,
    pick,
    pulse,
    source,
    walk,
)
from warptape.kernels.features.extra_columns import columns_read
from warptape.kernels.features.intervals import FROM_1970, BarLength, counting_of, open_bars_max
from warptape.kernels.features.lowering import Lowering
from warptape.kernels.features.parser import Value
from warptape.kernels.features.ports import CrossSection, KeptRowScores, ModelScores
from warptape.kernels.features.program import Node, Op, Output, Phase, Program, nodes_of
from warptape.kernels.features.reach import ReachFinder, flag_of
from warptape.kernels.features.schema import RowSchema
from warptape.kernels.features.scope import FeatureScope, LibraryScope
from warptape.kernels.features.spec import DAY_NS, Bars, FeatureSet, ModelSpec, OutputSpec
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
_CONDITION = "the condition of a row"


@dataclass(frozen=True)
class ReadOutput(OutputSpec):
    """An output of expressions that were read from its `output_scope`, as research needs."""

    expressions: tuple[Expr, ...] = ()
    condition: Expr | None = None
    """Stands for `when`."""
    also_on: int = 0
    """Triggers that make rows besides those of `on`."""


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
    spec, mask = features.outputs[index], _row_triggers(features, features.outputs[index])
    conditions = [(stem, _when_it_moves(in_rows(x), mask)) for stem, x in own if stem == _CONDITION]
    own = own[: len(own) - len(conditions)]
    is_split = kept_rows.reads_kept_scores(*(x for _, x in own))
    is_unfilled = [is_split and kept_rows.reads_kept_scores(x) for _, x in own]
    if is_split and isinstance(spec, ReadOutput):
        raise kept_rows.refusal(own[is_unfilled.index(True)][1], "a label or a strategy")
    operands = kept_rows.operands_of(own) if is_split else []
    written = [
        (stem, kept_rows.placeholder(x) if is_later else in_rows(x))
        for (stem, x), is_later in zip(own, is_unfilled, strict=True)
    ] + [(f"operand {place}", in_rows(x)) for place, x in enumerate(operands)]
    written += conditions
    schema = lower_output(lowering, features, index, written)
    spans = [
        range(*edge) for edge in pairwise(accumulate((lane_count(x.axes) for _, x in written), initial=0))
    ]
    reaches = tuple((span, finder.of(x)) for span, (_, x) in zip(spans, written, strict=True))
    named = {} if isinstance(spec, ReadOutput) else dict(own)
    output = Output(schema, mask, spec.conflate_ns, named, reaches, is_filtered=bool(conditions))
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
        dict(zip(operands, spans[len(own) :], strict=False)),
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


def _bar_span_ns(features: FeatureSet, mask: int) -> int:
    """The longest that a bar among these triggers can be. Days and months vary by under a tenth."""
    lengths_ns = ((index, bars.length_ns) for index, bars in enumerate(features.all_bars) if not bars.rule)
    longest_ns = max((each for index, each in lengths_ns if mask & triggers.bar_close(index)), default=0)
    return longest_ns + longest_ns // 10 * (longest_ns >= DAY_NS)


def _row_triggers(features: FeatureSet, spec: OutputSpec) -> int:
    also_on = spec.also_on if isinstance(spec, ReadOutput) else 0
    return triggers.trigger_mask(spec.on, features.length_index(spec)) | also_on


def _bar_lengths(features: FeatureSet, phases: Sequence[Phase]) -> tuple[BarLength, ...]:
    nodes = nodes_of(phases)
    host_ops = [host_op for phase in phases for host_op in phase.host_ops]
    shared = [each.triggers for each in host_ops if not isinstance(each.operation, ModelScores)]
    of_cross_sections = [each for each in host_ops if isinstance(each.operation, CrossSection)]
    lengths = []
    for index, bars in enumerate(features.all_bars):
        is_read = any(node.domain & triggers.built_bar(index) for node in nodes)
        rule = read_bar_rule(bars.rule)
        if rule and bars.are_filled:
            raise WarptapeError(f"empty_bars is for bars of time, and not for bar = {bars.rule!r}")
        is_compared = (each.triggers == triggers.bar_close(index) for each in of_cross_sections)
        if rule and any(is_compared):
            raise WarptapeError(
                f"with bar = {bars.rule!r} each symbol's bars close at times of their own, so rank and the "
                "cross_ and group_ functions would find nothing to compare: use bars of time"
            )
        is_filled = bars.are_filled and is_read
        lengths.append(
            BarLength(
                bars.length_ns,
                FROM_1970 if rule else counting_of(bars.length_ns, features),
                is_used=is_read and not rule,
                is_shared=triggers.bar_close(index) in shared or is_filled,
                reads_ticks=any(
                    node.op is readings.as_of_end and node.inputs[1].detail[0] == index for node in nodes
                ),
                is_filled=is_filled,
                rule=rule if is_read else None,
                clock=_clock_of(features, bars),
            )
        )
    return tuple(lengths)


def compile_condition(features: FeatureSet, formula: str) -> Program:
    """Of bar = 'when FORMULA'. Its bar inputs are those of the bars that it has closed."""
    output = OutputSpec({"bar": formula}, on="trade", bar_rule="1 trades")
    try:
        program = compile_features(replace(features, outputs=(output,)), {})
    except WarptapeError as error:
        raise WarptapeError(f"bar: {str(error).removeprefix('feature bar: ')}") from None
    reads_more = columns_read(program) or any(phase.host_ops for phase in program.phases)
    if reads_more or len(program.outputs[0].schema.columns) > 1:
        raise WarptapeError("bar: a condition is one series, and cannot read other symbols or a `column`")
    return program


def _clock_of(features: FeatureSet, bars: Bars) -> str:
    """Names what closes these bars. It is empty for plain bars of time."""
    if (rule := read_bar_rule(bars.rule)) and rule.condition:
        return compile_condition(features, rule.condition).outputs[0].schema.feature_set
    return str(rule or f"filled in {features.calendar}" * bars.are_filled)


def _as_of_rows(features: FeatureSet, spec: OutputSpec, columns: list[Columns]) -> Callable[[Expr], Expr]:
    """An event's row is also a bar's where the vendor's bars close, which they do if anything reads them."""
    length_index = features.length_index(spec)
    as_of = AsOf(length_index, bool(spec.bar_rule))
    if spec.on != "event" or spec.bar_rule:
        return as_of.in_bar_rows if spec.on == "bar" else as_of.in_tick_rows
    moving = [x.moves for x in walk(x for own in columns for _, x in own)]
    moving += [_row_triggers(features, other) for other in features.outputs]
    has_closes = any(mask & triggers.built_bar(length_index) for mask in moving)
    return as_of.in_any_rows if has_closes else as_of.in_tick_rows


def _read_columns(features: FeatureSet, spec: OutputSpec, score_counts: ScoreCounts) -> Columns:
    if isinstance(spec, ReadOutput):
        columns, condition = [(f"x{index}", x) for index, x in enumerate(spec.expressions)], spec.condition
    else:
        scope = output_scope(features, spec, score_counts)
        columns, condition = scope.all_columns(), row_condition(scope, spec)
    return [*columns, (_CONDITION, condition)] if condition else columns


def row_condition(scope: FeatureScope, spec: OutputSpec) -> Expr | None:
    if not spec.when:
        return None
    x = scope.read(spec.when, "when")
    if x.axes or x.is_duration:
        raise WarptapeError("when: it must be one series, and not a grid or a duration")
    if kept_rows.reads_kept_scores(x):
        raise WarptapeError(
            "when: it cannot read a model that steps on the rows that it keeps; give that its own `on`"
        )
    return operators.is_true(x)


def _when_it_moves(condition: Expr, row_triggers: int) -> Expr:
    """Or a crossing would be true again in each row until the next value."""
    return pulse(condition, condition.moves) if condition.moves & row_triggers else condition


def output_scope(
    features: FeatureSet,
    spec: OutputSpec,
    score_counts: ScoreCounts,
    library: type[LibraryScope] = LibraryScope,
) -> FeatureScope:
    """What names mean in an output's formulas."""
    length_index = features.length_index(spec)
    setting = Setting(
        triggers.bar_close(length_index),
        features.calendar,
        features.window_bytes_max,
        0 if spec.bar_rule else spec.bar_ns,
        features.bar_origin == "open",
        spec.empty_bars,
    )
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
    clocks = [clock] if (clock := _clock_of(features, spec.bars)) else []
    meaning = digest(*meaning_of(features, spec, columns), settings, *clocks)
    own, on_bars = tuple(names)[len(HEADER_COLUMNS) :], spec.on == "bar"
    return RowSchema(spec.name, own, on_bars, spec.dtype, meaning, on_bars and bool(spec.bar_rule))


def meaning_of(features: FeatureSet, spec: OutputSpec, columns: Columns) -> tuple[object, ...]:
    return (
        [(stem, x.digest) for stem, x in columns],
        [(model.window, model.mode, model.symbols, *model.runtime_choices) for model in spec.models],
        (spec.on, spec.bar_ns, spec.conflate_ns, spec.dtype),
        (features.grace_ns, features.calendar, features.book_levels_max),
    )


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]

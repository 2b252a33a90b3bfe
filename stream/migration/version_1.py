"""Version 1 saved its features' state without saying what was where, so its program is compiled again.

That program is never run. Its fingerprint, which was saved, proves that the layout is the same.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from operator import or_
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from warptape.kernels.features import builtins, compiler
from warptape.kernels.features.builtins import Setting, recurrence
from warptape.kernels.features.expression import (
    Expr,
    Timelike,
    apply,
    derive,
    gated,
    pick,
    pulse,
    rebuilt,
    stateful,
    walk,
)
from warptape.kernels.features.intervals import FROM_1970, IN_DAYS
from warptape.kernels.features.lowering import Lowering
from warptape.kernels.features.program import Phase, nodes_of
from warptape.kernels.features.scope import LibraryScope
from warptape.kernels.features.spec import DAY_NS, WEEK_NS, FeatureSet, Groupings
from warptape.kernels.primitives import arithmetic, recurrences
from warptape.kernels.primitives.portable import Primitive
from warptape.kernels.records import NO_TIME, ROUND_THE_CLOCK
from warptape.kernels.triggers import EVERY_STEP, built_bar
from warptape.stream.checkpoint import Arrays
from warptape.stream.doubts import layout as doubts
from warptape.stream.migration.layout import describe
from warptape.stream.migration.meaning import Meanings
from warptape.stream.models import score_counts
from warptape.stream.sequencer.layout import INSTRUMENT, LASTING

_BUCKETS, _MOMENT_WORDS = 61, 5


class OldProgram(NamedTuple):
    fingerprint: str
    phases: tuple[Phase, ...]
    columns: list[list[Expr]]


def with_layout(arrays: Arrays, features: FeatureSet, fingerprint: str) -> Arrays:
    """Saved state as `take_over` reads it. The features and the fingerprint are those that it had."""
    if "layout" in arrays or "sequencer/desk" not in arrays:
        return arrays
    old = compile_as_it_was(features, models := score_counts(features))
    if old.fingerprint != fingerprint:
        return arrays
    versions = {key: int(arrays[f"model{index}/header"][1]) for index, key in enumerate(models)}
    lengths_ns = list(dict.fromkeys(output.bar_ns for output in features.outputs))
    domains = reduce(or_, (node.domain for node in nodes_of(old.phases)))
    used = {index: False for index in range(len(lengths_ns)) if domains & built_bar(index)}
    bars = arrays["sequencer/bars"]
    # All bars were counted from 1970. For crypto and forex, that gave today's days, but not today's weeks.
    is_utc = (bars["flags"][bars["start_ts"] != NO_TIME] & ROUND_THE_CLOCK).all()
    lengths = [
        (each, IN_DAYS if is_utc and not each % DAY_NS and each % WEEK_NS else FROM_1970)
        for each in lengths_ns
    ]
    meanings = Meanings(features, lengths, versions)
    sound = {name: name for name in map(meanings.of, walk(x for columns in old.columns for x in columns))}
    layout = describe(meanings, features, old.phases, old.columns, used, bars.shape[1] // len(lengths), sound)
    desk = np.zeros(1, LASTING)
    desk["greatest_ts"], desk["clock_ts"], desk["next_due_ts"], gap_ts, desk["book_count"] = arrays[
        "sequencer/desk"
    ]
    desk["triggers_seen"] = EVERY_STEP
    return {
        **arrays,
        "layout": layout.array,
        "gaps_until_ts": np.maximum(arrays["sequencer/instruments"]["gap_until_ts"], gap_ts),
        "sequencer/desk": desk.view(np.int64),
        "sequencer/newcomer": np.zeros(1, INSTRUMENT),
        "doubts/lasting": np.zeros(1, doubts.LASTING).view(np.int64),
        "doubts/instruments": np.zeros(1, doubts.DOUBTED),
    }


def compile_as_it_was(features: FeatureSet, counts: compiler.ScoreCounts) -> OldProgram:
    lowering = Lowering(shares_grids=False)
    schemas = []
    expressions = []
    for index, spec in enumerate(features.outputs):
        columns = compiler.output_scope(features, spec, counts, _Library).all_columns()
        schema = compiler.lower_output(lowering, features, index, columns)
        schemas.append(
            replace(schema, feature_set=compiler.digest(*compiler.meaning_of(features, spec, columns)))
        )
        expressions.append([x for _, x in columns])
    phases = lowering.phases()
    compiler.lay_out_state(nodes := compiler.stateful_nodes(phases))
    return OldProgram(compiler.fingerprint(schemas, nodes), phases, expressions)


class _Library(LibraryScope):
    """Operators stepped on all of their inputs, times were plain numbers, and a duration was 61 buckets."""

    def __init__(self, setting: Setting, groups: Groupings) -> None:
        super().__init__(setting, groups)
        self._values = {name: _plain(x) for name, x in builtins.raw_inputs(setting.bar_triggers).items()}
        self._builtins |= {
            "accumulate": lambda x, period: recurrence(recurrences.accumulate, x, period),
            "running_max": lambda x, period: recurrence(recurrences.running_max, x, period),
        }
        for name, function in self._builtins.items():
            self._builtins[name] = _as_it_was(function, _OVER_BUCKETS.get(name))


def _as_it_was(
    function: Callable[..., Expr], over_buckets: Callable[..., Expr] | None
) -> Callable[..., Expr]:
    def call(*arguments: Expr) -> Expr:
        return (
            over_buckets(*arguments)
            if over_buckets and any(x.is_duration for x in arguments)
            else _plain(function(*arguments))
        )

    return call


def _plain(x: Expr) -> Expr:
    return rebuilt(x, x.inputs, counts_once=0, timelike=Timelike.NO) if x.counts_once or x.timelike else x


def _retired(name: str, parameters: str, state_words: int = 0) -> Primitive:
    return Primitive(
        SimpleNamespace(__name__=name), dict.fromkeys(parameters.split()), 1, (0.0,) * state_words
    )


_BUCKET = _retired("bucket", "step duration_ns")
_SUM, _MAX, _LAG = (_retired(f"timed_{name}", "state buffer x bucket", 2) for name in ("sum", "max", "lag"))
_MOMENTS = _retired("timed_moments", "state buffer x y bucket", 1 + 2 * _MOMENT_WORDS)


def _buckets(op: Primitive, window: Expr, *series: Expr) -> Expr:
    series = tuple(map(gated, series))
    operands = *(pulse(x, x.moves) for x in series), derive(_BUCKET, window, changes=EVERY_STEP)
    words = _BUCKETS * (_MOMENT_WORDS if op is _MOMENTS else 1)
    return stateful(op, series[0], *operands, detail=words, expires=True)


def _when(ready: Expr, x: Expr) -> Expr:
    return apply(arithmetic.when, ready, x)


_OVER_BUCKETS: dict[str, Callable[..., Expr]] = {
    "lag": lambda x, n: _buckets(_LAG, n, x),
    "rolling_sum": lambda x, n, _: _when(pick(recurrence(recurrences.recent, x), 0), _buckets(_SUM, n, x)),
    "rolling_max": lambda x, n, _: _buckets(_MAX, n, x),
    "sma": lambda x, n, _: pick(_buckets(_MOMENTS, n, x, x), 0),
    "variance": lambda x, n, *_: pick(_buckets(_MOMENTS, n, x, x), 1),
    "cov": lambda x, y, n, *_: pick(_buckets(_MOMENTS, n, _when(y, x), _when(x, y)), 2),
}

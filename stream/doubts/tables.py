"""A program's reaches and features, laid out for `follow_doubts`."""

from collections.abc import Iterable
from functools import reduce
from operator import or_
from typing import Any

import numpy as np
from numpy.typing import NDArray

from warptape.kernels.features.expression import Expr
from warptape.kernels.features.program import Program
from warptape.kernels.features.reach import NAMED_SYMBOL, Reach, Reaches, flag_of
from warptape.kernels.records import AFTER_GAP, PARTIAL_SESSION, PARTIAL_TOTAL
from warptape.kernels.triggers import NO_TRIGGER
from warptape.stream.doubts.layout import AWAKE_BITS, FEATURE, INPUT, NO_GATE, REACH, TRIGGER_COUNT


def tables_of(program: Program, doubts: Any) -> dict[str, NDArray[Any]]:
    """By the fields of the DOUBTS record that hold their addresses. It gets their sizes too."""
    reaches, outputs = program.reaches, program.outputs
    places = {reach: place for place, reach in enumerate(reaches)}
    gates: dict[Expr | None, int] = {gate: index for index, gate in enumerate(program.gates)}
    named = {reach: index for index, reach in enumerate(r for r in reaches if r.kind == NAMED_SYMBOL)}
    per_bit = doubts["reaches_per_bit"] = -(-len(reaches) // AWAKE_BITS)
    inputs: list[tuple[int, int, int]] = []

    def span_of(read: Reaches) -> tuple[int, int]:
        inputs.extend(sorted((places[reach], reach.kind, reach.triggers) for reach in read))
        return len(inputs) - len(read), len(inputs)

    def bits_of(chosen: Iterable[Reach]) -> int:
        return reduce(or_, (1 << places[reach] // per_bit for reach in chosen), 0)

    readers = {reach: [reach] for reach in reaches}
    for reach in reaches:
        for read in reach.inputs:
            readers[read].append(reach)
    table = [
        (
            *(reach.kind, reach.triggers, reach.amount, gates.get(reach.gate, NO_GATE), reach.level),
            *(
                named.get(reach, 0),
                reach.follows_named_ticks,
                bits_of(readers[reach]),
                *span_of(reach.inputs),
            ),
        )
        for reach in reaches
    ]
    features: list[tuple[int, ...]] = []
    for output in outputs:
        for flag in (AFTER_GAP, PARTIAL_SESSION, PARTIAL_TOTAL):
            group = [(columns, read) for columns, read in output.reaches if flag_of(read) == flag]
            stop = len(features) + len(group)
            features += [
                (flag, stop, own.start, len(own), bits_of(read), *span_of(read)) for own, read in group
            ]
    doubts["moved"] = [
        bits_of(r for r in reaches if r.triggers >> index & 1) for index in range(TRIGGER_COUNT)
    ]
    doubts["named_tick_bits"] = bits_of(reach for reach in reaches if reach.follows_named_ticks)
    doubts["moved"][:NO_TRIGGER] |= doubts["named_tick_bits"]
    doubts["reach_count"], doubts["gate_count"] = len(reaches), len(gates)
    doubts["level_count"] = 1 + max((reach.level for reach in reaches), default=0)
    shared = (reach.triggers for reach in reaches if reach.compares_bars)
    doubts["shared_triggers"] = reduce(or_, shared, 0)
    for index, output in enumerate(outputs):
        doubts["first_feature"][index + 1] = doubts["first_feature"][index] + len(output.reaches)
        doubts["row_bytes"][index] = output.schema.values_bytes
        doubts["is_float32"][index] = output.schema.dtype == "float32"
    return {
        "reaches": np.array(table, REACH),
        "inputs": np.array(inputs, INPUT),
        "features": np.array(features, FEATURE),
    }

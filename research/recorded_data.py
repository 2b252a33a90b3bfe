"""Recorded data and the features to compute on it, by the readers and the engine of a replay."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from warptape.connectors.files.reading import BLOCK_EVENTS
from warptape.connectors.files.replay import open_files
from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.compiler import ReadOutput, output_scope
from warptape.kernels.features.expression import Expr
from warptape.kernels.features.scope import FeatureScope
from warptape.kernels.features.spec import FeatureSet, OutputSpec
from warptape.kernels.records import EVENT, Records
from warptape.kernels.triggers import Trigger, bar_close
from warptape.stream.device import Device
from warptape.stream.engine import Engine
from warptape.stream.instruments import INSTRUMENTS_MAX, Instruments
from warptape.stream.models import count_scores
from warptape.stream.period import ALL_TIME, Period
from warptape.stream.rejects import Rejects

BAR_CLOSE = bar_close(0)
"""Research has one length of bar."""


@dataclass(frozen=True)
class RecordedData:
    inputs: Sequence[Any]
    """Files, folders or tables."""
    features: FeatureSet
    """With one output."""
    reading: Mapping[str, Any] = field(default_factory=dict)
    """Options of `open_files`."""
    instruments_max: int = INSTRUMENTS_MAX
    period: Period = ALL_TIME
    model_devices: Mapping[str, Device] = field(default_factory=dict)

    @property
    def output(self) -> OutputSpec:
        return self.features.outputs[0]

    def scope(self, formulas: Mapping[str, str]) -> FeatureScope:
        """What names mean among these features, beside the output's models."""
        counts = {(self.output.name, spec.name): count_scores(spec) for spec in self.output.models}
        return output_scope(self.features, replace(self.output, features=formulas), counts)

    def output_of(self, expressions: Sequence[Expr], on: Trigger, name: str | None = None) -> ReadOutput:
        """Without a name, it takes the place of the user's output, and runs its models."""
        own = self.output
        models = () if name else self.output.models
        bars: dict[str, Any] = {"bar_ns": own.bar_ns, "bar_rule": own.bar_rule, "empty_bars": own.empty_bars}
        return ReadOutput({}, name or own.name, on, models=models, expressions=tuple(expressions), **bars)

    def engine(self, outputs: Sequence[OutputSpec], device: Device = "cpu") -> Engine:
        features = replace(self.features, outputs=tuple(outputs))
        instruments = Instruments(self.instruments_max)
        return Engine(features, instruments, Rejects(), device=device, model_devices=self.model_devices)

    def events(self, engine: Engine, **options: Any) -> Iterator[Records]:
        """Blocks that last until the next is asked for, which is read meanwhile."""
        options = {"bar_ns": self.output.bar_ns, **self.reading, **options}
        source = open_files(
            self.inputs, engine.instruments, engine.rejects, self.period.read_until_ts, **options
        )
        block, spare = np.empty((2, BLOCK_EVENTS), EVENT)
        with ThreadPoolExecutor(1, "read") as thread, closing(source):
            reading = thread.submit(source.read_into, block)
            while count := reading.result():
                reading = thread.submit(source.read_into, spare)
                yield block[:count]
                block, spare = spare, block


def read_formula(scope: FeatureScope, formula: str, subject: str) -> Expr:
    try:
        x = scope.read(formula, subject)
    except RecursionError:
        raise WarptapeError(f"{subject}: a formula is nested too deeply") from None
    if x.is_duration:
        raise WarptapeError(f"{subject}: a duration is not a value")
    return x

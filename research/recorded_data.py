"""Recorded data and the features to compute on it, by the readers and the engine of a replay."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from warptape.connectors.files.reading import Blocks
from warptape.connectors.files.replay import FileReplay, open_files
from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.compiler import ReadOutput, output_scope
from warptape.kernels.features.expression import Expr
from warptape.kernels.features.extra_columns import columns_read
from warptape.kernels.features.scope import FeatureScope
from warptape.kernels.features.spec import FeatureSet, OutputSpec
from warptape.kernels.triggers import Trigger, bar_close
from warptape.stream.device import Device
from warptape.stream.engine import Engine
from warptape.stream.instruments import INSTRUMENTS_MAX, Instruments
from warptape.stream.models import count_scores
from warptape.stream.period import ALL_TIME, Period
from warptape.stream.rejects import Rejects
from warptape.stream.trial import on_quicker_device

BAR_CLOSE = bar_close(0)
"""Research has one length of bar."""
BLOCK_EVENTS = 1 << 19
"""The most that are read at once."""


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
    threads: int = 1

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
        return self._open(features, Instruments(self.instruments_max), device, Rejects())

    def source(self, engine: Engine, rejects: Rejects | None = None, **options: Any) -> FileReplay:
        options = {"bar_ns": self.output.bar_ns, "threads": self.threads, **self.reading, **options}
        options["extra_columns"] = columns_read(engine.program)
        return open_files(
            self.inputs, engine.instruments, rejects or engine.rejects, self.period.read_until_ts, **options
        )

    def events(self, source: FileReplay, size: int) -> Blocks:
        """Blocks that last until the next is asked for."""
        return source.blocks(min(size, BLOCK_EVENTS))

    def on_quicker_device(self, on_cpu: Engine, source: FileReplay) -> Engine:
        return on_quicker_device(on_cpu, partial(self._open, on_cpu.features, on_cpu.instruments), source)

    def _open(
        self, features: FeatureSet, instruments: Instruments, device: Device, rejects: Rejects
    ) -> Engine:
        options: dict[str, Any] = {
            "model_devices": self.model_devices,
            "threads": self.threads,
            "batch_max": None,
        }
        return Engine(features, instruments, rejects, device=device, **options)


def read_formula(scope: FeatureScope, formula: str, subject: str) -> Expr:
    try:
        x = scope.read(formula, subject)
    except RecursionError:
        raise WarptapeError(f"{subject}: a formula is nested too deeply") from None
    if x.is_duration:
        raise WarptapeError(f"{subject}: a duration is not a value")
    return x

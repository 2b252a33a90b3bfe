"""What a state folder's rows are computed with, as its journal and its checkpoints record it."""

import secrets
import time
from dataclasses import replace
from typing import ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from warptape.connectors.journal.entries import Configuration, Entry, ModelSwap
from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.spec import FeatureSet, ModelSpec
from warptape.stream.protocols import Processor

Weights = dict[str, bytes]
"""Models' files, by name."""
_CLOCK_SLACK_US = 1_000_000


def booted_us() -> int:
    """The monotonic clock would not do, as it stands still while the host sleeps."""
    return (time.time_ns() - time.clock_gettime_ns(time.CLOCK_BOOTTIME)) // 1000


def _new_name() -> str:
    return secrets.token_hex(8)


class Epoch(BaseModel):
    """One feature set over one stretch of the journal. It is the payload of a `Configuration` entry.

    Its state is rebuilt from `state_from`, in silence up to `rows_from`. Its first checkpoint stands there.
    """

    model_config = ConfigDict(frozen=True, defer_build=True, ser_json_bytes="base64", val_json_bytes="base64")

    VERSION: ClassVar[int] = 2
    version: Literal[1, 2] = 2
    name: str = Field(default_factory=_new_name)
    """Part of every row's identity."""
    features: FeatureSet
    fingerprint: str
    instruments_max: int
    begun_at: int
    """The position of the first entry to give these features. Epochs that share it share their state."""
    state_from: int
    rows_from: int
    holes: tuple[tuple[int, int], ...] = ()
    """The spans after `rows_from` that the journal lacked when it began, so that its rows rest on none."""
    seq_floor: int = 0
    """The time of the latest start, in µs. Every `seq` jumps to it, past any that a rollback has hidden."""
    booted_us: int = 0
    """When the host booted, as its clock said at the latest start. It falls only if that is set back."""
    home: str = ""
    """Tells the state folder from its copies."""
    is_over: bool = False
    """No entry after this one gives it rows."""
    endings: int = 0
    """How many starts have set out to finish it."""
    keeps_swaps: bool = False
    """The weights that the journal gives between `rows_from` and `begun_at` are for its models too."""
    follows: tuple[str, tuple[int, ...]] | None = None
    """For workers: the epoch whose state they take over, and each partition's position at its end."""
    continues: str | None = None
    """The epoch that this one took over from in mid-run, with all its state."""
    swapped: Weights = Field(default_factory=dict)
    """Weights that have replaced those in `features`."""
    files: tuple[str, ...] = ()
    """Output files that hold this epoch's rows."""
    destinations: dict[str, dict[str, str]] = Field(default_factory=dict)
    """Each output's file, topic and format."""

    @classmethod
    def parse(cls, text: str | bytes) -> "Epoch":
        try:
            epoch = cls.model_validate_json(text)
        except ValidationError:
            raise WarptapeError("the state folder is from a newer version of warptape: upgrade it") from None
        return (
            epoch.model_copy(update={"features": _as_in_version_1(epoch.features)})
            if epoch.version == 1
            else epoch
        )

    def entry(self, now_ns: int) -> Configuration:
        return Configuration(now_ns, self.model_dump_json().encode())

    def renamed(self) -> "Epoch":
        """The same state under a new name, for when a `seq` that was published may be used again."""
        return self.model_copy(update={"name": _new_name(), "files": ()})

    def after(self, entry: Entry, position: int) -> "Epoch":
        """The epoch once the journal has been read to the position, which is where the entry ends."""
        if position <= self.begun_at:
            return self
        if isinstance(entry, Configuration):
            return Epoch.parse(entry.payload)
        if isinstance(entry, ModelSwap):
            return self.model_copy(update={"swapped": self.swapped | {entry.name: entry.payload}})
        return self

    def computes(self, engine: Processor, features: FeatureSet) -> bool:
        """Whether, as it stands, it has the features that the engine was opened with."""
        return engine.fingerprint == self.fingerprint and have_equal_weights(self.current_features, features)

    def has_clock_gone_back(self, now_us: int) -> bool:
        """It may still be past the last start that the folder shows, but before one that is rolled back."""
        return now_us <= self.seq_floor or booted_us() < self.booted_us - _CLOCK_SLACK_US

    @property
    def swaps_from(self) -> int:
        """Weights that the journal gives up to this position were for other features."""
        return self.rows_from if self.keeps_swaps else self.begun_at

    @property
    def current_features(self) -> FeatureSet:
        return with_weights(self.features, self.swapped)

    @property
    def replaced(self) -> Weights:
        """The weights that `swapped` has taken the place of."""
        return {model.name: model.onnx for model in models_of(self.features) if model.name in self.swapped}


def models_of(features: FeatureSet) -> list[ModelSpec]:
    """Models of different outputs may share a name, and a swap then applies to them all."""
    return [model for output in features.outputs for model in output.models]


def have_equal_weights(one: FeatureSet, other: FeatureSet) -> bool:
    return [model.onnx for model in models_of(one)] == [model.onnx for model in models_of(other)]


def is_defined_alike(one: FeatureSet, other: FeatureSet) -> bool:
    """But for their weights. The order of columns counts, which it does not for equal mappings."""
    no_weights = dict.fromkeys((model.name for model in models_of(one) + models_of(other)), b"")
    columns = [[list(output.features) for output in each.outputs] for each in (one, other)]
    return with_weights(one, no_weights) == with_weights(other, no_weights) and columns[0] == columns[1]


def with_weights(features: FeatureSet, weights: Weights) -> FeatureSet:
    """The features, with those of their models that are named given other weights."""
    outputs = (
        replace(output, models=tuple(replace(m, onnx=weights.get(m.name, m.onnx)) for m in output.models))
        for output in features.outputs
    )
    return replace(features, outputs=tuple(outputs))


def _as_in_version_1(features: FeatureSet) -> FeatureSet:
    """Its models stepped on every event of their output, even a conflated one."""
    outputs = (
        replace(
            each,
            models=tuple(replace(m, on=each.on) if each.steps_on_kept_rows(m) else m for m in each.models),
        )
        for each in features.outputs
    )
    return replace(features, outputs=tuple(outputs))

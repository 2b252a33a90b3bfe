"""`[features]`, `[models.NAME]` and `[outputs.NAME]`: what rows hold, and where they go."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, StringConstraints

from warptape.connectors.shared_memory.address import Address, is_shared_memory, of_output
from warptape.connectors.symbols import canonical_symbol
from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.spec import ModelSpec, OutputSpec
from warptape.kernels.triggers import Trigger
from warptape.settings.values import BarSetting, DurationNs, FilePath, Names, Section, locate

MAIN_OUTPUT = "features"
"""The name of the output that the top of a file describes."""
STDOUT, NO_FILE = "-", "none"

OutputName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_-]{1,64}$")]
Topic = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9._-]{1,249}$")]


def is_path(target: str) -> bool:
    return target not in (STDOUT, NO_FILE) and not is_shared_memory(target)


def with_output_name(target: str, name: str) -> str:
    """Where one of several outputs goes, if it takes its `out` from the top."""
    if is_path(target):
        return str(Path(target).with_suffix(f".{name}{Path(target).suffix}"))
    return of_output(target, name) if is_shared_memory(target) else target


def _locate_file(target: Any) -> str:
    if not isinstance(target, str) or is_path(target):
        return str(locate(target))
    if is_shared_memory(target):
        try:
            Address.parse(target)
        except WarptapeError as error:
            raise ValueError(str(error)) from None
    return str(target)


class ModelSection(Section):
    file: FilePath
    inputs: Names = ()
    mode: Literal["fresh", "sliding", "carried"] = "fresh"
    window: int = Field(default=0, ge=0)
    on: Trigger | None = None
    symbols: Names | None = None
    precision: Literal["fp32", "fp16", "bf16", "fp8"] = "fp32"
    tolerance: float = Field(default=ModelSpec.tolerance, gt=0)
    resident: bool = False
    device: Literal["cpu", "gpu"] | None = None
    providers: Names = ()
    provider_options: dict[str, str | int | float | bool] = Field(default_factory=dict)
    batch: int = Field(default=ModelSpec.batch, ge=1, le=4096)
    time_axis: Literal["first", "last"] | None = None

    def spec(self, name: str) -> ModelSpec:
        from warptape.stream.models import completed, read_model

        if self.provider_options and not self.providers:
            raise WarptapeError(f"model {name!r}: it has provider_options, but no providers")
        keys = self.model_dump(exclude={"file", "device"})
        keys["symbols"] = self.symbols and tuple(map(canonical_symbol, self.symbols))
        keys["provider_options"] = tuple((key, str(value)) for key, value in self.provider_options.items())
        return completed(ModelSpec(name, read_model(self.file), **keys))


class OutputSection(Section):
    features: dict[str, str] = Field(default_factory=dict)
    models: dict[str, ModelSection] = Field(default_factory=dict)
    on: Trigger = OutputSpec.on
    when: str = OutputSpec.when
    bar: BarSetting = OutputSpec.bar_ns
    empty_bars: bool = OutputSpec.empty_bars
    conflate: DurationNs = OutputSpec.conflate_ns
    dtype: Literal["float64", "float32"] = OutputSpec.dtype
    out: Annotated[str, BeforeValidator(_locate_file)] = NO_FILE
    topic: Topic = f"warptape.{MAIN_OUTPUT}"
    format: Literal["json", "arrow", "avro"] = "json"

    @property
    def bar_ns(self) -> int:
        """Where trades close the bars, it is the default, for vendors' bars that state no length."""
        return OutputSpec.bar_ns if isinstance(self.bar, str) else self.bar

    @property
    def bar_rule(self) -> str:
        return self.bar if isinstance(self.bar, str) else ""

    def spec(self, name: str) -> OutputSpec:
        models = tuple(model.spec(model_name) for model_name, model in self.models.items())
        clocks = self.bar_rule, self.empty_bars, self.when.strip()
        return OutputSpec(
            self.features, name, self.on, self.bar_ns, self.conflate, models, self.dtype, *clocks
        )


SHARED_KEYS = OutputSection.model_fields.keys() - {"features", "models"}
"""Keys at the top of a file that are also the defaults of every `[outputs.NAME]`."""

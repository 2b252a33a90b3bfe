"""What a kind of model learns from a file, and its checks of the settings against that."""

from collections.abc import Sequence
from typing import NamedTuple

from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.spec import ModelSpec

WINDOW_MAX = 4096
RECURRENT_KEYS = ("window", "mode", "precision", "resident")
NEEDS_INPUTS = "its file does not name its inputs: give --model-inputs, or the key inputs"
NEEDS_WINDOW = "give the number of rows that it reads, as --model-window or the key window"


class UnsupportedError(WarptapeError):
    """The model may be sound, but this kind cannot serve it. A later kind may."""


class Description(NamedTuple):
    inputs: tuple[str, ...]
    window: int
    """Both as in the settings, or else from the file."""
    outputs: int
    runtime: str
    """What computes the scores, for the log."""
    gpu_obstacle: str = ""
    """Why the GPU cannot serve it, if it cannot."""


def inputs_of(spec: ModelSpec, names: Sequence[str] = ()) -> tuple[str, ...]:
    """Those of the settings, or else the `names` that the file gives them."""
    if not (spec.inputs or names):
        raise WarptapeError(NEEDS_INPUTS)
    if spec.inputs and names and len(spec.inputs) != len(names):
        raise WarptapeError(f"it takes {len(names)} inputs, not {len(spec.inputs)}: {', '.join(names):.500}")
    for place, (given, name) in enumerate(zip(spec.inputs, names, strict=False), 1):
        if given != name and given in names:
            raise WarptapeError(
                f"its input {place} is {name}, not {given}: leave out its inputs to take the file's order"
            )
    return spec.inputs or tuple(names)


def check_window(spec: ModelSpec) -> None:
    if spec.window > WINDOW_MAX and spec.mode != "carried":
        raise WarptapeError(f"its window must be from 1 to {WINDOW_MAX} steps, not {spec.window}")


def refuse_keys(
    spec: ModelSpec, keys: Sequence[str], reason: str, error: type[WarptapeError] = WarptapeError
) -> None:
    for key in keys:
        if getattr(spec, key) != getattr(ModelSpec, key):
            raise error(f"{reason}: leave out its {key}")


def refuse_runtime_keys(spec: ModelSpec) -> None:
    """For warptape's own kernels. A model that names providers is left to ONNX Runtime."""
    if spec.providers:
        raise UnsupportedError("it names providers, which are for ONNX Runtime")
    refuse_keys(spec, ["batch"], "warptape's own kernels serve it, and take any batch")
    refuse_keys(spec, ["time_axis"], "warptape's own kernels serve it, and find its axes in its graph")

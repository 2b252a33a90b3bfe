"""The table of kinds of model, and what connects a scorer to the instruments that it serves."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from warptape.kernels.array_types import Floats, Ints32
from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.program import HostOp
from warptape.kernels.features.spec import FeatureSet, ModelSpec
from warptape.kernels.models.description import Description, UnsupportedError
from warptape.kernels.models.scoring import COUNT, DONE, NOT_SCORED, DevicePorts, PromptSteps, naming_model
from warptape.kernels.native.jit import lean_kernel
from warptape.kernels.native.stages import FINISHED, Stage, stage_over
from warptape.kernels.records import Records
from warptape.stream.device import Device, require_gpu
from warptape.stream.instruments import Instruments
from warptape.stream.protocols import Scorer

log = logging.getLogger(__name__)

PROMPT_STEPS_MAX = 512
"""The largest batch whose scores a compiled caller may ask for."""


class ModelKind(Protocol):
    """A module under `kernels/models`."""

    def recognises(self, file: bytes) -> bool: ...

    def describe(self, spec: ModelSpec) -> Description:
        """Check the file against the settings. UnsupportedError leaves the model to a later kind."""

    def open_scorer(self, spec: ModelSpec, device: Device) -> Scorer: ...


class Serving(NamedTuple):
    kind: ModelKind
    description: Description
    reason: str
    """Why the first kind does not serve the model, if it does not."""


def model_kinds() -> list[ModelKind]:
    """In the order in which they are asked."""
    from warptape.kernels.models.dense import scorer as dense  # ONNX is slow to import
    from warptape.kernels.models.recurrent import scorer as recurrent
    from warptape.kernels.models.runtimes import onnx_runtime, torch_export
    from warptape.kernels.models.trees import scorer as trees

    return [torch_export, trees, recurrent, dense, onnx_runtime]


def serving_of(spec: ModelSpec) -> Serving:
    """By the first kind that recognises its file, or else the last, which is the most general."""
    first, *later = _kinds_of_file(spec.onnx, repr(spec.name))
    with naming_model(spec.name):
        try:
            return Serving(first, first.describe(spec), "")
        except UnsupportedError as error:
            if not later:
                raise
            reason = f"warptape's own kernels refuse it ({error})"
        try:
            return Serving(later[-1], later[-1].describe(spec), reason)
        except UnsupportedError as error:
            raise WarptapeError(f"{reason}, and {error}") from None


def _kinds_of_file(file: bytes, name: str) -> list[ModelKind]:
    if kinds := [kind for kind in model_kinds() if kind.recognises(file)]:
        return kinds
    raise WarptapeError(
        f"cannot read the model {name}: it is not ONNX, LightGBM's text, XGBoost's JSON or from torch.export"
    )


def count_scores(spec: ModelSpec) -> int:
    return serving_of(spec).description.outputs


def score_counts(features: FeatureSet) -> dict[tuple[str, str], int]:
    """By output and model, as the compiler takes them."""
    return {(out.name, model.name): count_scores(model) for out in features.outputs for model in out.models}


def completed(spec: ModelSpec) -> ModelSpec:
    """With the inputs and the window that its file gives, where it has none."""
    description = serving_of(spec).description
    return replace(spec, inputs=description.inputs, window=description.window)


def check_swap(old: ModelSpec, new: ModelSpec, is_on_gpu: bool = False) -> None:
    """Raise unless the old model's scorer can take the new one's file, on whichever device it is."""
    from warptape.kernels.models.runtimes import torch_export

    (old_kind, was, _), (new_kind, now, _) = serving_of(old), serving_of(new)
    obstacles = {
        f"is served by {now.runtime} and not by {was.runtime}": new_kind is not old_kind,
        f"cannot run on the GPU, since {now.gpu_obstacle}": now.gpu_obstacle and not was.gpu_obstacle,
        "has other inputs": now.inputs != was.inputs,
        "has another window": now.window != was.window,
        f"gives {now.outputs} scores and not {was.outputs}": now.outputs != was.outputs,
    }
    if obstacle := next((text for text, holds in obstacles.items() if holds), None):
        raise WarptapeError(f"the new model {new.name!r} {obstacle}, which needs a restart")
    if is_on_gpu and new_kind is torch_export:  # only a try shows whether it can be recorded as a CUDA graph
        new_kind.open_scorer(new, "gpu").close()


def device_for(spec: ModelSpec, asked: Device | None, usual: Device) -> Device:
    """The one that was asked for, or else the usual one if it can serve the model."""
    device = asked or usual
    if device == "cpu" or not (obstacle := serving_of(spec).description.gpu_obstacle):
        return device
    if asked:
        raise WarptapeError(
            f"model {spec.name!r} cannot run on the GPU, since {obstacle}: leave out its device"
        )
    return "cpu"


def read_model(path: Path) -> bytes:
    """A model in one piece, even if its weights lie in a second file, as PyTorch now leaves them."""
    import onnx

    from warptape.kernels.models.onnx_file import has_external_data, operators_of

    try:
        data = path.read_bytes()
        if operators_of(data) and has_external_data(model := onnx.load_model_from_string(data)):
            onnx.load_external_data_for_model(model, str(path.parent))  # which refuses paths that leave it
            return bytes(model.SerializeToString())
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise WarptapeError(f"cannot read the model {path}: {getattr(error, 'strerror', error)}") from None
    _kinds_of_file(data, str(path))
    return data


class Model:
    def __init__(self, spec: ModelSpec, instruments: Instruments, device: Device) -> None:
        self.is_on_gpu = device == "gpu"
        if self.is_on_gpu:
            require_gpu(f"model {spec.name!r}: ")
        kind, description, reason = serving_of(spec)
        self.scorer = kind.open_scorer(spec, device)
        log.info(
            "the model %r is served by %s%s", spec.name, description.runtime, reason and f", since {reason}"
        )
        self._prompt_steps = PromptSteps(
            np.zeros(2, np.int64),
            np.zeros(PROMPT_STEPS_MAX, np.int32),
            np.zeros((PROMPT_STEPS_MAX, len(spec.inputs))),
            np.zeros((PROMPT_STEPS_MAX, self.scorer.outputs)),
        )
        self._symbols = None if spec.symbols is None else set(spec.symbols)
        self._instruments = instruments
        self._places = np.zeros(0, np.int32)
        """The scorer's number for each slot, which counts only the instruments that it scores."""

    def __call__(self, slots: Ints32, boundaries: Ints32, inputs: Floats) -> Floats:
        """The scores of each step, then the version of the weights that gave them."""
        places = self._all_places()[slots]
        scored = slice(None) if self._symbols is None else np.flatnonzero(places != NOT_SCORED)
        results = np.full((len(slots), self.scorer.outputs + 1), np.nan)
        if len(places := places[scored]):
            results[scored, :-1] = self.scorer.score(places, inputs[scored])
            results[scored, -1] = self.scorer.version
        return results

    def score_ports(self, slots: Ints32, ports: DevicePorts) -> None:
        """The same, on the GPU that has the features."""
        self.scorer.score_ports(ports, self._all_places()[slots])

    def stages(self, host_op: HostOp, steps: Records, ports: Floats) -> list[Stage] | None:
        """The same for a compiled caller, until instruments or weights change. None if it needs Python."""
        places = self._all_places()
        own = self._prompt_steps
        if not (scoring := self.scorer.stage(own, int(places.max(initial=NOT_SCORED)) + 1)):
            return None
        batch = steps, host_op.triggers, places, ports
        return [
            stage_over(_take_inputs, (own, batch, np.array(host_op.input_ports))),
            scoring._replace(finish=self._score_rest),
            stage_over(_give_scores, (own, batch, np.array(host_op.result_ports), self.scorer.version)),
        ]

    def absent_symbols(self) -> list[str]:
        return sorted((self._symbols or set()) - {symbol for symbol, _ in self._instruments.names})

    def forget(self, slot: int) -> None:
        place = int(self._all_places()[slot])
        if place != NOT_SCORED:
            self.scorer.forget(place)

    def snapshot(self) -> dict[str, NDArray[Any]]:
        return dict(self.scorer.snapshot())

    def restore(self, arrays: Mapping[str, NDArray[Any]]) -> None:
        self.scorer.restore(arrays)

    def _score_rest(self) -> None:
        progress, instruments, inputs, scores = self._prompt_steps
        rest = slice(progress[DONE], progress[COUNT])
        scores[rest] = self.scorer.score(instruments[rest], inputs[rest])

    def _all_places(self) -> Ints32:
        if new_names := self._instruments.names[len(self._places) :]:
            is_scored = [self._symbols is None or symbol in self._symbols for symbol, _ in new_names]
            numbers = self._places.max(initial=NOT_SCORED) + np.cumsum(is_scored)
            self._places = np.append(self._places, np.where(is_scored, numbers, NOT_SCORED)).astype(np.int32)
        return self._places


@lean_kernel
def _take_inputs(parts: Any, step_count: int) -> int:
    own, (steps, triggers, places, ports), input_ports = parts[0]
    count = 0
    for index in range(step_count):
        step = steps[index]
        if triggers >> step.trigger & 1 and places[step.instrument] != NOT_SCORED:
            own.instruments[count] = places[step.instrument]
            for column in range(len(input_ports)):
                own.inputs[count, column] = ports[index, input_ports[column]]
            count += 1
    own.progress[COUNT], own.progress[DONE] = count, 0
    return FINISHED


@lean_kernel
def _give_scores(parts: Any, step_count: int) -> int:
    own, (steps, triggers, places, ports), result_ports, version = parts[0]
    count = 0
    for index in range(step_count):
        step = steps[index]
        if triggers >> step.trigger & 1:
            is_scored = places[step.instrument] != NOT_SCORED
            for column in range(len(result_ports) - 1):
                ports[index, result_ports[column]] = own.scores[count, column] if is_scored else np.nan
            ports[index, result_ports[-1]] = version if is_scored else np.nan
            count += is_scored
    return FINISHED

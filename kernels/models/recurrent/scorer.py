"""LSTMs and GRUs as a kind of model: steps in, scores out."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from warptape.kernels.array_types import Floats, Floats32, Ints32
from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.spec import ModelSpec
from warptape.kernels.models.description import Description, check_window, inputs_of, refuse_runtime_keys
from warptape.kernels.models.onnx_file import operators_of
from warptape.kernels.models.recurrent.backend import ModelBackend, ModelMemory
from warptape.kernels.models.recurrent.cpu import CpuModelBackend
from warptape.kernels.models.recurrent.importer.model import Imported, import_model
from warptape.kernels.models.recurrent.runs import MODES
from warptape.kernels.models.scoring import DevicePorts, PromptSteps, naming_model, version_of
from warptape.kernels.native.stages import Stage

logger = logging.getLogger(__name__)

_RESIDENT_SYMBOLS_MAX = 64
_SNAPSHOT_FORMAT = 1
_PRECISIONS = ("fp32", "fp16", "bf16", "fp8")


def recognises(file: bytes) -> bool:
    return not operators_of(file).isdisjoint(("LSTM", "GRU"))


def describe(spec: ModelSpec) -> Description:
    network, example, *_ = _import(spec, spec.onnx)
    window = spec.window if spec.mode == "carried" else len(example)
    return Description(spec.inputs, window, network.outputs, "warptape's kernels for LSTMs and GRUs")


class RecurrentScorer:
    """A `Scorer`, which is imported, checked and compiled at once."""

    def __init__(self, spec: ModelSpec, device: Literal["cpu", "gpu"]) -> None:
        with naming_model(spec.name):
            _check_symbols(spec)
            self._spec, self._device = replace(spec, window=describe(spec).window), device
            self._window = 1 if spec.mode == "carried" else self._spec.window
            imported = _import(spec, spec.onnx)
            self.outputs = imported.network.outputs
            self._backend, self.precision = self._open(imported, spec.precision, spec.tolerance)
        self._onnx = spec.onnx
        self.version = version_of(spec.onnx)

    def score(self, instruments: Ints32, inputs: Floats) -> Floats32:
        if inputs.shape != (len(instruments), len(self._spec.inputs)):
            raise ValueError(f"{len(instruments)} steps cannot have inputs of shape {inputs.shape}")
        instruments = np.ascontiguousarray(instruments, np.int32)
        return self._backend.score(instruments, np.ascontiguousarray(inputs, float))

    def score_ports(self, ports: DevicePorts, instruments: Ints32) -> None:
        self._backend.score_ports(ports, instruments, self.version)

    def stage(self, steps: PromptSteps, instrument_count: int) -> Stage | None:
        return self._backend.stage(steps, instrument_count)

    def keep_awake(self) -> None:
        self._backend.keep_awake()

    def forget(self, instrument: int) -> None:
        self._backend.forget(instrument)

    def swap(self, onnx: bytes) -> None:
        """Score with new weights from now on. Windows are kept, and carried states start again."""
        memory = self._backend.save()
        if self._spec.mode == "carried":
            memory = ModelMemory(memory.steps[:0], memory.history[:0], memory.carried[:0])
        self._replace(onnx, self.precision, self._spec.tolerance, memory)

    def snapshot(self) -> dict[str, NDArray]:
        swapped = b"" if self._onnx == self._spec.onnx else self._onnx
        return {
            "header": np.array([_SNAPSHOT_FORMAT, self.version, _PRECISIONS.index(self.precision)]),
            "swapped_onnx": np.frombuffer(swapped, np.uint8),
            **self._backend.save()._asdict(),
        }

    def restore(self, arrays: Mapping[str, NDArray]) -> None:
        """Go on from a snapshot, with its weights and, if this device has it, its precision."""
        onnx = arrays["swapped_onnx"].tobytes() or self._spec.onnx
        snapshot_format, version, precision = arrays["header"]
        memory = ModelMemory(*(arrays[name] for name in ModelMemory._fields))
        history_shape = (self._spec.window if self._spec.mode != "carried" else 0, len(self._spec.inputs))
        expected = _SNAPSHOT_FORMAT, version_of(onnx), history_shape
        if (snapshot_format, version, memory.history.shape[1:]) != expected:
            raise WarptapeError(f"model {self._spec.name!r}: the checkpoint is of another model or release")
        if (onnx, _PRECISIONS[precision]) == (self._onnx, self.precision):
            self._backend.load(memory)
        else:
            self._replace(onnx, _PRECISIONS[precision], np.inf, memory)

    def close(self) -> None:
        self._backend.close()

    def _replace(self, onnx: bytes, precision: str, tolerance: float, memory: ModelMemory) -> None:
        self._backend.rest()  # a resident kernel's multiprocessors are needed for the new one
        with naming_model(self._spec.name):
            imported = _import(self._spec, onnx)
            if (outputs := imported.network.outputs) != self.outputs:
                raise WarptapeError(f"the new weights give {outputs} scores, not {self.outputs}")
            backend, precision = self._open(imported, precision, tolerance)
        backend.load(memory)
        self._backend.close()
        self._backend = backend
        self.precision = precision
        self._onnx = onnx
        self.version = version_of(onnx)

    def _open(self, imported: Imported, precision: str, tolerance: float) -> tuple[ModelBackend, str]:
        spec = self._spec
        network = imported.network
        error = 0.0
        backend: ModelBackend
        if self._device == "gpu":
            from warptape.kernels.models.recurrent.gpu.precision import choose_precision, open_backend

            precision, error = choose_precision(spec, network, self._window, precision, tolerance)
            backend = open_backend(spec, network, self._window, precision)
        else:
            if precision != "fp32":
                logger.warning("Model %r: the CPU has no %s; stepping up to fp32", spec.name, precision)
            if spec.resident:
                logger.warning("Model %r: only a GPU has a resident kernel; scoring in batches", spec.name)
            backend = CpuModelBackend(network, MODES[spec.mode], self._window)
            precision = "fp32"
        _verify(backend, imported, error)
        return backend, precision


open_scorer = RecurrentScorer


def _import(spec: ModelSpec, onnx: bytes) -> Imported:
    check_window(spec)
    imported = import_model(onnx, len(inputs_of(spec)), None if spec.mode == "carried" else spec.window)
    refuse_runtime_keys(spec)
    return imported


def _check_symbols(spec: ModelSpec) -> None:
    if spec.symbols is not None and not spec.symbols:
        raise WarptapeError("its list of symbols is empty: leave it out to score them all")
    if spec.resident and not 0 < len(spec.symbols or ()) <= _RESIDENT_SYMBOLS_MAX:
        raise WarptapeError(f"a resident model must name its symbols, at most {_RESIDENT_SYMBOLS_MAX}")


def _verify(backend: ModelBackend, imported: Imported, precision_error: float) -> None:
    """Score the example with the very kernels that will serve, which also warms them up."""
    scores = backend.score(np.zeros(len(imported.example), np.int32), imported.example)[-1]
    backend.forget(0)
    if disagreement := imported.disagreement(scores, 4 * precision_error):
        backend.close()
        raise WarptapeError(disagreement)

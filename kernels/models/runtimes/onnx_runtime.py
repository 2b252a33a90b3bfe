"""Any ONNX graph as a kind of model, through ONNX Runtime."""

import logging
import os
from functools import lru_cache
from typing import Any, Literal

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto

from warptape.kernels.array_types import Floats
from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.spec import ModelSpec
from warptape.kernels.models import onnx_file
from warptape.kernels.models.description import Description, UnsupportedError, refuse_keys
from warptape.kernels.models.runtimes.graph import Graph, in_one_line
from warptape.kernels.models.runtimes.scorer import RuntimeScorer, describe_graph
from warptape.kernels.models.trees.onnx_ensemble import check_can_be_run_as_written

logger = logging.getLogger(__name__)

_CPU = "CPUExecutionProvider"
_FATAL = 4
"""The severity from which it writes to stderr. Its errors come as exceptions too."""
_TYPES = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.INT64, TensorProto.INT32)


def recognises(file: bytes) -> bool:
    return bool(onnx_file.operators_of(file))


def describe(spec: ModelSpec) -> Description:
    return describe_graph(spec, _graph_for(spec))


def open_scorer(spec: ModelSpec, device: Literal["cpu", "gpu"]) -> RuntimeScorer:
    return RuntimeScorer(spec, _graph_for)


def _graph_for(spec: ModelSpec) -> Graph:
    refuse_keys(spec, ["precision"], "ONNX Runtime runs it as its file stands", UnsupportedError)
    return _load(spec.onnx, spec.providers, spec.provider_options)


@lru_cache(maxsize=4)
def _load(file: bytes, providers: tuple[str, ...], options: tuple[tuple[str, str], ...]) -> Graph:
    model = onnx_file.parse(file)
    check_can_be_run_as_written(model)
    given = onnx_file.inputs_given(model)
    types = {entry.name: _type_of(entry) for entry in given}
    sizes = onnx_file.declared_sizes(given[0])
    is_table = len(given) > 1
    if is_table and any(onnx_file.declared_sizes(entry)[1:] != (1,) for entry in given):
        raise UnsupportedError(
            f"ONNX Runtime is given one input, or one for each column, but it has {', '.join(types):.500}"
        )
    session = _open_session(model, providers, dict(options))

    def run(values: Floats) -> list[NDArray[Any]]:
        parts = np.hsplit(values, len(types)) if is_table else [values]
        feeds = {name: part.astype(types[name], "C") for name, part in zip(types, parts, strict=True)}
        return list(session.run(None, feeds))

    runtime = f"ONNX Runtime's {session.get_providers()[0]}"
    graph = Graph(
        runtime, sizes, run, gpu_obstacle="ONNX Runtime serves it, and takes a device by its providers"
    )
    return graph._replace(sizes=(sizes[0], len(types)), input_names=tuple(types)) if is_table else graph


def _type_of(entry: onnx.ValueInfoProto) -> np.dtype:
    if (number := entry.type.tensor_type.elem_type) not in _TYPES:
        raise WarptapeError(f"its input {entry.name!r} must be a tensor of floats or integers")
    return onnx.helper.tensor_dtype_to_np_dtype(number)


def _open_session(model: onnx.ModelProto, providers: tuple[str, ...], options: dict[str, str]) -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # which it reads as it starts
    try:
        import onnxruntime
    except ImportError:
        raise UnsupportedError(
            "ONNX Runtime is not installed: add the extra `onnxruntime`, or `pip install onnxruntime`"
        ) from None
    onnxruntime.disable_telemetry_events()  # for a program that had started it already
    chosen = []
    for place, name in enumerate(providers):
        if name in (available := onnxruntime.get_available_providers()):
            chosen.append((name, {} if place else options))
        elif name in onnxruntime.get_all_providers():
            logger.warning("this build of ONNX Runtime has no %s, so the next provider is used", name)
        else:
            raise WarptapeError(f"ONNX Runtime knows no provider {name!r}; it has {', '.join(available)}")
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1  # or sums would be split by the machine's count of cores
    settings.log_severity_level = _FATAL
    try:
        # Its own fallback prints to stdout, where rows may be going, and changes providers in mid-run.
        return onnxruntime.InferenceSession(
            model.SerializeToString(), settings, chosen or [(_CPU, {})], enable_fallback=False
        )
    except Exception as error:  # its own errors share no class
        raise UnsupportedError(f"ONNX Runtime cannot load it: {in_one_line(error)}") from None

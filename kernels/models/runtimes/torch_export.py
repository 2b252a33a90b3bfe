"""A `torch.export` file as a kind of model, through PyTorch."""

from functools import lru_cache
from typing import Any, Literal

from numpy.typing import NDArray

from warptape.kernels.array_types import Floats
from warptape.kernels.features.spec import ModelSpec
from warptape.kernels.models.description import Description, refuse_keys
from warptape.kernels.models.file_scorer import FileScorer
from warptape.kernels.models.runtimes.graph import Graph
from warptape.kernels.models.runtimes.scorer import RuntimeScorer, describe_graph
from warptape.kernels.models.runtimes.torch_archive import is_archive
from warptape.kernels.models.runtimes.torch_program import gpu_obstacle, input_of, load_program

recognises = is_archive


def describe(spec: ModelSpec) -> Description:
    return describe_graph(spec, _graph_for(spec))


def open_scorer(spec: ModelSpec, device: Literal["cpu", "gpu"]) -> FileScorer:
    if device == "cpu":
        return RuntimeScorer(spec, _graph_for)
    from warptape.kernels.models.runtimes.gpu_scorer import GpuRuntimeScorer
    from warptape.kernels.models.runtimes.torch_capture import capture

    return GpuRuntimeScorer(spec, _graph_for, capture)


def _graph_for(spec: ModelSpec) -> Graph:
    refuse_keys(spec, ["providers"], "PyTorch serves a file from torch.export")
    return _load(spec.onnx)


@lru_cache(maxsize=4)
def _load(file: bytes) -> Graph:
    module = load_program(file).module(check_guards=False)
    import torch

    example = input_of(module)
    sizes, dtype = tuple(size if isinstance(size, int) else 0 for size in example.shape), example.dtype

    def run(values: Floats) -> list[NDArray[Any]]:
        if torch.get_num_threads() != 1:  # or sums would be split by the machine's count of cores
            torch.set_num_threads(1)
        with torch.inference_mode():
            # The copy is aligned alike each time, which the last bits depend on too.
            outputs = module(torch.empty(values.shape, dtype=dtype).copy_(torch.from_numpy(values)))
            tensors = (output for output in outputs if isinstance(output, torch.Tensor))
            return [(each.double() if each.is_floating_point() else each).numpy() for each in tensors]

    return Graph("PyTorch", sizes, run, gpu_obstacle=gpu_obstacle(module))

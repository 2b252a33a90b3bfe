"""Linear models and MLPs as a kind of model."""

from typing import Literal

from warptape.kernels.features.spec import ModelSpec
from warptape.kernels.models.dense.cpu import CpuDenseScorer, checked_network
from warptape.kernels.models.dense.gpu import GpuDenseScorer
from warptape.kernels.models.description import Description
from warptape.kernels.models.file_scorer import FileScorer
from warptape.kernels.models.onnx_file import operators_of
from warptape.kernels.models.scoring import naming_model


def recognises(file: bytes) -> bool:
    """It is asked after trees and recurrent networks, and its importer can say what else a graph has."""
    return bool(operators_of(file))


def describe(spec: ModelSpec) -> Description:
    return Description(spec.inputs, 0, checked_network(spec).outputs, "warptape's kernels for dense layers")


def open_scorer(spec: ModelSpec, device: Literal["cpu", "gpu"]) -> FileScorer:
    with naming_model(spec.name):
        outputs = describe(spec).outputs
    if device == "cpu":
        return CpuDenseScorer(spec, outputs)
    from warptape.kernels.gpu.cuda import Cuda

    return GpuDenseScorer(spec, outputs, Cuda(memory_share=1))

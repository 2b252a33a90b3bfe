"""Tree ensembles as a kind of model."""

from typing import Literal

from warptape.kernels.features.spec import ModelSpec
from warptape.kernels.models.description import Description, inputs_of
from warptape.kernels.models.file_scorer import FileScorer
from warptape.kernels.models.scoring import naming_model
from warptape.kernels.models.trees.cpu import CpuTreeScorer
from warptape.kernels.models.trees.gpu import GpuTreeScorer
from warptape.kernels.models.trees.reading import READERS, forest_for


def recognises(file: bytes) -> bool:
    return any(reader.recognises(file) for reader in READERS)


def describe(spec: ModelSpec) -> Description:
    forest = forest_for(spec)
    inputs = inputs_of(spec, forest.input_names)
    return Description(inputs, 0, forest.outputs, "warptape's kernels for trees")


def open_scorer(spec: ModelSpec, device: Literal["cpu", "gpu"]) -> FileScorer:
    with naming_model(spec.name):
        outputs = describe(spec).outputs
    if device == "cpu":
        return CpuTreeScorer(spec, outputs)
    from warptape.kernels.gpu.cuda import Cuda

    return GpuTreeScorer(spec, outputs, Cuda(memory_share=1))

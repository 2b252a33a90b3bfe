"""Walks a forest on the GPU."""

from importlib.resources import files

from warptape.kernels.features.spec import ModelSpec
from warptape.kernels.models.gpu.rows import STEPS, GpuRowScorer
from warptape.kernels.models.trees.reading import forest_for
from warptape.kernels.native.addresses import integers


class GpuTreeScorer(GpuRowScorer):
    SOURCE = files(__package__) / "walk.cu"
    BATCH = integers(*STEPS, "nodes", "first_trees", "link")

    def _load(self, spec: ModelSpec) -> None:
        forest = forest_for(spec)
        self._check_outputs(forest.outputs)
        self._upload_model(nodes=forest.nodes, first_trees=forest.first_trees)
        self._batch["link"] = int(forest.link)

"""Runs dense layers on the GPU."""

from importlib.resources import files

import numpy as np

from warptape.kernels.features.spec import ModelSpec
from warptape.kernels.models.dense.cpu import checked_network
from warptape.kernels.models.gpu import constants, struct
from warptape.kernels.models.gpu.rows import STEPS, GpuRowScorer
from warptape.kernels.models.recurrent.network import STAGE, Activation
from warptape.kernels.native.addresses import integers


class GpuDenseScorer(GpuRowScorer):
    SOURCE = files(__package__) / "layers.cu"
    DEFINITIONS = constants(Activation.__members__) + struct("Stage", STAGE)
    BATCH = integers(
        *STEPS, "stages", "weights", "bounds", "vectors", "stage_count", "vector_length", "takes_float32"
    )
    BLOCKS_MAX = 2048

    def _load(self, spec: ModelSpec) -> None:
        head, bounds, takes_float32, outputs = checked_network(spec)
        self._check_outputs(outputs)
        self._upload_model(stages=head.stages, weights=head.weights, bounds=bounds)
        self._vectors = self._cuda.device_array(self.BLOCKS_MAX * len(head.vector), np.float64)
        self._batch.update(vectors=self._cuda.address(self._vectors), vector_length=len(head.vector))
        self._batch.update(stage_count=len(head.stages), takes_float32=takes_float32)

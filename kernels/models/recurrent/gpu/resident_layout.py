"""How the resident kernel's blocks share a network. Needs no GPU."""

import numpy as np

from warptape.kernels.array_types import Floats32
from warptape.kernels.errors import WarptapeError
from warptape.kernels.models.recurrent.gpu.mailbox import NUDGE, REFERENCE, REFERENCES, STOP
from warptape.kernels.models.recurrent.gpu.source import NetworkLayout
from warptape.kernels.models.recurrent.network import GATES, padded
from warptape.kernels.models.recurrent.runs import RUN

_QUAD_BYTES = 16
"""One input's weights for a unit's four gates."""
_REGISTER_QUADS = {384: 32, 256: 48}
"""How many a thread can keep in registers, by the threads in its block."""
_SHAPES = [(4, 384), (8, 384), (16, 384), (32, 384), (32, 256)]
"""Threads to a unit and to a block. The first that holds all weights on chip needs the fewest blocks."""


class ResidentLayout:
    def __init__(self, layout: NetworkLayout, carried: bool) -> None:
        self._layout, self._carried = layout, carried
        tiling = layout.narrow_tiling()._replace(rows=16)
        helper_bytes = max(
            tiling.rows * layout.operand_row_bytes, 4 * len(layout.network.layers) * layout.units
        )
        vectors = 5 * layout.input_width + 2 * max(layout.input_width, layout.units) + layout.head_values
        room_bytes = layout.card.shared_bytes - 4 * vectors - tiling.rows * RUN.itemsize - 256
        if helper_bytes > room_bytes:
            raise WarptapeError("its layers are too wide to be resident on this GPU")
        depth = layout.input_width + (len(layout.network.layers) - 1) * layout.units
        for self.lanes, self.threads in _SHAPES:
            self.quads = depth // self.lanes
            self._register_quads = min(self.quads, _REGISTER_QUADS[self.threads])
            self._shared_quads = min(
                self.quads - self._register_quads, room_bytes // (_QUAD_BYTES * self.threads)
            )
            if self._register_quads + self._shared_quads == self.quads:
                break
        self._tiling = tiling._replace(warps=self.threads // 32, ahead=layout.chunks_ahead)
        self.scorers = -(-layout.units * self.lanes // self.threads)
        self.helpers = min(-(-layout.window // tiling.rows), max(4, self.scorers))
        self.count = self.scorers + self.helpers
        self.shared_bytes = max(helper_bytes, self._shared_quads * _QUAD_BYTES * self.threads)

    def source(self) -> str:
        return self._layout.tiled_source(
            "resident.cu",
            self._tiling,
            SCORERS=self.scorers,
            HELPERS=self.helpers,
            LANES=self.lanes,
            QUADS=self.quads,
            REGISTER_QUADS=self._register_quads,
            SHARED_QUADS=self._shared_quads,
            CARRIED=self._carried,
            STOP=STOP,
            NUDGE=NUDGE,
            REFERENCE=REFERENCE,
            REFERENCES=REFERENCES,
        )

    def input_weights(self) -> Floats32:
        """As [scorers, quads, units of a block, lanes, gates]."""
        weights = np.concatenate([layer.input_weights for layer in self._layout.layers()])
        weights = padded(weights, len(weights), GATES, self.scorers * self.threads // self.lanes)
        split = weights.reshape(self.quads, self.lanes, GATES, self.scorers, -1)
        return split.transpose(3, 0, 4, 1, 2).copy()

    def recurrent_weights(self) -> Floats32:
        return np.stack([layer.recurrent_weights for layer in self._layout.layers()])

"""How the resident kernel's blocks share a network. Needs no GPU."""

import numpy as np

from warptape.kernels.array_types import Bytes, Floats32
from warptape.kernels.errors import WarptapeError
from warptape.kernels.models.recurrent.gpu.mailbox import NUDGE, REFERENCE, REFERENCES, STOP
from warptape.kernels.models.recurrent.gpu.source import Card, NetworkLayout, Tiling
from warptape.kernels.models.recurrent.network import GATES, padded
from warptape.kernels.models.recurrent.runs import RUN

_QUAD_BYTES = 16
"""One input's weights for a unit's four gates."""
_REGISTER_QUADS = {384: 32, 256: 48}
"""How many a thread can keep in registers, by the threads in its block."""
_SHAPES = [(4, 384), (8, 384), (16, 384), (32, 384), (32, 256)]
"""Threads to a unit and to a block. The first that holds all weights on chip needs the fewest blocks."""
_HELPERS_ALLOWED = 4
"""Or as many as there are scorers. More would be quicker, but fewer models would fit the card."""
_SHORT_TILE, _TALL_TILE = 16, 32
_CACHED_WEIGHTS_BYTES_MAX = 20 << 20
_SPARE_MULTIPROCESSORS = 4


def room_of(card: Card) -> int:
    """In blocks, of all resident kernels together."""
    return card.multiprocessors - _SPARE_MULTIPROCESSORS


class ResidentLayout:
    def __init__(self, layout: NetworkLayout, carried: bool) -> None:
        self._layout, self._carried = layout, carried
        self._all_units = len(layout.network.layers) * layout.units
        vectors = 5 * layout.input_width + 2 * max(layout.input_width, layout.units) + layout.head_values
        room_bytes = layout.card.shared_bytes - 4 * (vectors + NUDGE) - _TALL_TILE * RUN.itemsize - 256
        sums_bytes = 4 * GATES * layout.units
        if self._operand_bytes(_SHORT_TILE) + sums_bytes > room_bytes:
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
        self.scorers = -(-layout.units * self.lanes // self.threads)
        helpers_max = max(_HELPERS_ALLOWED, self.scorers)
        # One tall tile takes less time than two short ones in turn.
        is_tall = layout.window > helpers_max * _SHORT_TILE
        rows = (
            _TALL_TILE
            if is_tall and self._operand_bytes(_TALL_TILE) + sums_bytes <= room_bytes
            else _SHORT_TILE
        )
        weights_bytes = GATES * layout.units * layout.element.itemsize * (depth + self._all_units)
        streams = weights_bytes > _CACHED_WEIGHTS_BYTES_MAX
        tiles = -(-layout.window // rows)
        # So many weights keep one block busy for milliseconds, so two share a tile if the card has room.
        team = 2 if streams and 2 * tiles <= min(helpers_max, room_of(layout.card) - self.scorers) else 1
        self._tiling = Tiling(rows, self.threads // 32, 1, layout.chunks_ahead, streams, team)
        self.helpers = team * min(tiles, helpers_max)
        self.count = self.scorers + self.helpers
        scorer_bytes = self._shared_quads * _QUAD_BYTES * self.threads
        self.shared_bytes = max(self._operand_bytes(rows) + sums_bytes, scorer_bytes)

    def source(self) -> str:
        return self._layout.tiled_source(
            "resident.cu",
            self._tiling,
            SCORERS=self.scorers,
            HELPERS=self.helpers,
            OPERAND_BYTES=self._operand_bytes(self._tiling.rows),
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

    def helpers_weights(self) -> Bytes:
        """The first layer's are only the recurrent ones."""
        first, *others = self._layout.matrices()
        return self._layout.weights([first[self._layout.input_width :], *others])

    def recurrent_weights(self) -> Floats32:
        return np.stack([layer.recurrent_weights for layer in self._layout.layers()])

    def _operand_bytes(self, rows: int) -> int:
        """Of a helper's shared memory: for a tile, and then for one window's outputs."""
        return max(rows * (2 * self._layout.units * self._layout.element.itemsize + 16), 4 * self._all_units)

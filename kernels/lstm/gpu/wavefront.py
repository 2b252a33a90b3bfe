"""How `wavefront.cu` divides a network, and its weights in the order that it reads them. Needs no GPU."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from warptape.kernels.lstm.gpu.source import Layout
from warptape.kernels.lstm.network import GATES, padded

_UNITS_MIN = 256
_HOPPER = 90


class Shape(NamedTuple):
    warps: int = 8
    block_units: int = 64
    blocks_per_sm: int = 1
    stages: int = 8
    chunk_bytes: int = 64


SHAPE = Shape()


def suits_wavefront(layout: Layout) -> bool:
    """A model always takes the same kernel, so that its scores cannot depend on the size of a batch."""
    return layout.card.capability == _HOPPER and layout.precision != "fp32" and layout.units >= _UNITS_MIN


class Wavefront:
    def __init__(self, layout: Layout) -> None:
        self._layout, self.shape, layers = layout, SHAPE, len(layout.network.layers)
        self.rows, self.unit_blocks = 16 * SHAPE.warps, -(-layout.units // SHAPE.block_units)
        self.shared_bytes = SHAPE.stages * SHAPE.chunk_bytes * (self.rows + GATES * SHAPE.block_units)
        self.tile_bytes = self.rows * (
            2 * (layers + 1) * layout.sequence_row_bytes + 4 * layers * layout.units
        )

    def source(self) -> str:
        """The instruction names each of its registers, which only generated text can do for any width."""
        groups, count = range(self.shape.block_units // 8), 2 * self.shape.block_units
        sums = [
            f'"+f"(sums[{group}][{half}][{gate}].{unit})'
            for group in groups
            for gate in range(GATES)
            for half in range(2)
            for unit in "xy"
        ]
        registers = ", ".join(f"%{index}" for index in range(count))
        transposes = "" if self._layout.precision == "fp8" else ", 0, 0"
        macros = (
            f"#define SUMS {', '.join(sums)}\n"
            "#define ADD_PRODUCT(left, right)"
            f' asm volatile("wgmma.mma_async.sync.aligned.m64n{2 * count}" DEPTH'
            f' ".f32." ELEMENT "." ELEMENT " {{{registers}}}, %{count}, %{count + 1}, 1, 1, 1{transposes};"'
            ' : SUMS : "l"(left), "l"(right))'
        )
        return self._layout.source(["wavefront.cu"], self.shape, macros, ROWS=self.rows)

    def weights(self) -> NDArray[np.uint8]:
        parts, element = [], self._layout.element
        for matrix in self._layout.matrices():
            matrix = padded(matrix, len(matrix), GATES, self.unit_blocks * self.shape.block_units)
            # piece, element, gate, block, group, unit -> block, piece, group, gate, unit, element
            split = matrix.reshape(
                -1, 16 // element.itemsize, GATES, self.unit_blocks, self.shape.block_units // 8, 8
            )
            parts.append(split.transpose(3, 0, 4, 2, 5, 1).ravel().astype(element).view(np.uint8))
        return np.concatenate(parts)

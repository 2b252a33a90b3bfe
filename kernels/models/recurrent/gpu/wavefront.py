"""How `wavefront.cu` divides a network, and its weights in the order that it reads them. Needs no GPU."""

import itertools

import numpy as np

from warptape.kernels.array_types import Bytes, Floats32
from warptape.kernels.models.recurrent.gpu.source import GROUP_UNITS, NetworkLayout
from warptape.kernels.models.recurrent.network import GATES, padded

WARPS, ROWS, BLOCK_UNITS = 8, 128, 64
_STAGES, _CHUNK_BYTES = 8, 64
SHARED_BYTES = _STAGES * _CHUNK_BYTES * (ROWS + GATES * BLOCK_UNITS)
_GROUPS = BLOCK_UNITS // GROUP_UNITS
_UNITS_MIN, _FP32_UNITS_MIN = 256, 128
_HOPPER = 90


def suits(layout: NetworkLayout) -> bool:
    """A model always takes the same kernel, so that its scores cannot depend on the size of a batch."""
    units_min = _FP32_UNITS_MIN if layout.precision == "fp32" else _UNITS_MIN
    return layout.card.capability == _HOPPER and layout.units >= units_min


def unit_blocks(layout: NetworkLayout) -> int:
    return -(-layout.units // BLOCK_UNITS)


def _parts(layout: NetworkLayout) -> int:
    """FP32 is kept as heads and tails in TF32."""
    return 2 if layout.precision == "fp32" else 1


def tile_bytes(layout: NetworkLayout) -> int:
    layers = len(layout.network.layers)
    return ROWS * (2 * (layers + 1) * _parts(layout) * layout.sequence_row_bytes + 4 * layers * layout.units)


def source(layout: NetworkLayout) -> str:
    """The product's instruction names each of its registers, so it is written here."""
    parts = _parts(layout)
    groups = _GROUPS // parts
    places = itertools.product(range(groups), range(GATES), range(2), "xy")
    sums = [f'"+f"(sums[{group}][{half}][{gate}].{unit})' for group, gate, half, unit in places]
    registers = ", ".join(f"%{index}" for index in range(len(sums)))
    left, right, keeps = (f"%{len(sums) + index}" for index in range(3))
    transposes = ", 0, 0" if layout.element.itemsize == 2 else ""
    macros = (
        f"#define SUMS {', '.join(sums)}\n"
        "#define ADD_PRODUCT(left, right, keeps_sums)"
        f' asm volatile("{{ .reg .pred keeps; setp.ne.b32 keeps, {keeps}, 0;'
        f' wgmma.mma_async.sync.aligned.m64n{GATES * GROUP_UNITS * groups}" DEPTH ".f32." ELEMENT "."'
        f' ELEMENT " {{{registers}}}, {left}, {right}, keeps, 1, 1{transposes}; }}"'
        ' : SUMS : "l"(left), "l"(right), "r"(int(keeps_sums)))'
    )
    sizes = {"WARPS": WARPS, "ROWS": ROWS, "BLOCK_UNITS": BLOCK_UNITS, "PRODUCT_GROUPS": groups}
    sizes |= {"PARTS": parts, "STAGES": _STAGES // parts, "CHUNK_BYTES": _CHUNK_BYTES}
    return layout.source(["wavefront.cu"], sizes, macros)


def weights(layout: NetworkLayout) -> Bytes:
    layers = []
    blocks, parts = unit_blocks(layout), _parts(layout)
    for matrix in layout.matrices():
        matrix = padded(matrix, len(matrix), GATES, blocks * BLOCK_UNITS)
        matrix = _heads_and_tails(matrix) if parts > 1 else matrix
        # part, piece, element, gate, block, group, unit -> block, piece, part, group, gate, unit, element
        split = matrix.reshape(parts, -1, 16 // layout.element.itemsize, GATES, blocks, _GROUPS, GROUP_UNITS)
        layers.append(split.transpose(4, 1, 0, 5, 3, 6, 2))
    return layout.encoded(layers)


def _heads_and_tails(values: Floats32) -> Floats32:
    """As `head_of` in runs.cu."""
    heads = ((values.astype(np.float32).view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)
    return np.stack([heads, values - heads])

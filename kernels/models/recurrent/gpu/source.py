"""CUDA source for one network, and its weights in the order that the kernels read them. Needs no GPU."""

from collections.abc import Mapping, Sequence
from importlib.resources import files
from typing import NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from warptape.kernels.array_types import Bytes
from warptape.kernels.errors import WarptapeError
from warptape.kernels.models.gpu import constants, struct
from warptape.kernels.models.recurrent.network import GATES, STAGE, Activation, Layer, Network, round_up
from warptape.kernels.models.recurrent.runs import ARRIVAL, NOWHERE, RUN

GROUP_UNITS = 8
_WARPS_PER_SM = 12
"""Leaves each thread 168 registers."""
_QUICK_AT_TF32 = (80, 90, 100)
"""The capabilities on which three products in TF32 take less time than one in FP32."""


class Element(NamedTuple):
    dtype: np.dtype
    name_in_ptx: str
    capability_min: int


ELEMENTS = {
    "fp32": Element(np.dtype(np.float32), "tf32", 0),
    "fp16": Element(np.dtype(np.float16), "f16", 80),
    "bf16": Element(np.dtype(ml_dtypes.bfloat16), "bf16", 80),
    "fp8": Element(np.dtype(ml_dtypes.float8_e4m3fn), "e4m3", 89),
}


class Card(NamedTuple):
    capability: int
    multiprocessors: int
    shared_bytes: int  # the most that one block may have


class Tiling(NamedTuple):
    rows: int
    warps: int
    blocks_per_sm: int
    ahead: int
    streams_weights: bool = False
    team: int = 1
    """How many blocks share a tile's units."""


class NetworkLayout:
    """A network padded for the GPU, in one precision."""

    def __init__(self, network: Network, window: int, precision: str, card: Card) -> None:
        self.network, self.window, self.precision, self.card = network, window, precision, card
        self.element = ELEMENTS[precision].dtype
        self.uses_tensor_cores = precision != "fp32" or card.capability in _QUICK_AT_TF32
        self.chunks_ahead = 4 if self.uses_tensor_cores else 2
        multiple = max(32, 64 // self.element.itemsize)
        self.input_width, self.units = round_up(network.inputs, multiple), round_up(network.units, multiple)
        self.sequence_row_bytes = max(self.input_width, self.units) * self.element.itemsize
        self.operand_row_bytes = self.sequence_row_bytes + self.units * self.element.itemsize + 16
        self.stages, self.head_weights = network.packed_head()
        self.head_values = int(self.stages[-1]["target"]) + network.outputs

    def layers(self) -> list[Layer]:
        return self.network.padded_layers(self.input_width, self.units)

    def matrices(self) -> list[NDArray]:
        """Each layer's input weights above its recurrent ones, as [depth, GATES, units]."""
        return [np.concatenate([layer.input_weights, layer.recurrent_weights]) for layer in self.layers()]

    def narrow_tiling(self) -> Tiling:
        """For few runs: small tiles, which finish soonest."""
        rows = 16 if self.uses_tensor_cores else 8
        if rows * (self.operand_row_bytes + RUN.itemsize) > self.card.shared_bytes:
            raise WarptapeError("its layers are too wide for this GPU's shared memory")
        return Tiling(rows, min(self.units // GROUP_UNITS, _WARPS_PER_SM), 1, ahead=4)

    def wide_tiling(self) -> Tiling:
        """For many runs: tall tiles, which read the weights least often, in blocks that overlap."""
        for rows in (64, 32, 16):
            if blocks := min(self.card.shared_bytes // (rows * (self.operand_row_bytes + RUN.itemsize)), 3):
                return Tiling(rows, _WARPS_PER_SM // blocks, blocks, self.chunks_ahead)
        return self.narrow_tiling()

    def weights(self, matrices: Sequence[NDArray] = ()) -> Bytes:
        """Each layer's weights by group of units, then as `multiply_chunk` takes its fragments."""
        parts = []
        for matrix in matrices or self.matrices():
            groups = self.units // GROUP_UNITS
            if not self.uses_tensor_cores:
                # depth, gate pair, gate, group, lane, unit -> group, depth, gate pair, lane, gate, unit
                ordered = matrix.reshape(-1, 2, GATES // 2, groups, 4, 2).transpose(3, 0, 1, 4, 2, 5)
            else:
                # A chunk's depth is half, lane % 4, element. The unit is lane / 4.
                split = matrix.reshape(
                    -1, 2, 4, 4 // self.element.itemsize, 2, GATES // 2, groups, GROUP_UNITS
                )
                ordered = split.transpose(6, 0, 4, 7, 2, 5, 1, 3)
            parts.append(ordered)
        return self.encoded(parts)

    def encoded(self, parts: Sequence[NDArray]) -> Bytes:
        with np.errstate(over="ignore"):  # the trial of a precision finds out weights that overflow it
            return np.concatenate([part.ravel().astype(self.element).view(np.uint8) for part in parts])

    def tiled_source(self, name: str, tiling: Tiling, **sizes: int) -> str:
        sizes |= {field.upper(): value for field, value in tiling._asdict().items()}
        return self.source(["product.cu", "tile.cu", name], sizes)

    def source(self, names: Sequence[str], sizes: Mapping[str, int], macros: str = "") -> str:
        """The whole program that ends in these files."""
        network = self.network
        numbers = {**sizes, **Activation.__members__}
        numbers |= {"INPUTS": network.inputs, "INPUT_WIDTH": self.input_width, "UNITS": self.units}
        numbers |= {"LAYERS": len(network.layers), "WINDOW": self.window, "NOWHERE": NOWHERE}
        numbers |= {"TOP_UNITS": self.stages[0]["target"], "OUTPUTS": network.outputs}
        numbers |= {"STAGE_COUNT": len(self.stages), "HEAD_VALUES": self.head_values}
        no_run = ", ".join("NOWHERE" if name in ("load", "store") else "0" for name in RUN.names or ())
        gru_layers = [f"layer == {layer}" for layer in np.flatnonzero(network.is_gru)]
        lines = [
            f"#define {self.precision.upper()}",
            f"#define TENSOR_CORES {int(self.uses_tensor_cores)}",
            f'#define ELEMENT "{ELEMENTS[self.precision].name_in_ptx}"',
            f'#define DEPTH "k{32 // self.element.itemsize}"',
            f"constexpr float INPUT_MAX = {min(float(ml_dtypes.finfo(self.element).max), 1e30)};",
            macros,
            constants(numbers),
            f"__device__ constexpr bool is_gru(int layer) {{ return {' || '.join(gru_layers) or 'false'}; }}",
            *(struct(*named) for named in (("Run", RUN), ("Arrival", ARRIVAL), ("Stage", STAGE))),
            f"#define NO_RUN Run{{{no_run}}}",
            "__device__ Stage head_stage(int number) {",
            *(
                f"  if (number == {number}) return {_literal(stage)};"
                for number, stage in enumerate(self.stages)
            ),
            "  return {};\n}",
        ]
        names = ("runs.cu", "head.cu", *names)
        return "\n".join(lines + [files(__package__).joinpath(name).read_text() for name in names])


def _literal(record: np.void) -> str:
    """Floats are written by their bits, since a limit may be infinite."""
    parts = zip(record.item(), np.frombuffer(record.tobytes(), np.int32), strict=True)
    values = (f"__int_as_float({bits})" if isinstance(x, float) else str(x) for x, bits in parts)
    return "{" + ", ".join(values) + "}"

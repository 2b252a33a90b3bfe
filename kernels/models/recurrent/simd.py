"""The CPU's arithmetic: a matrix product held in vector registers, and gates that vectorise.

Each sum is one chain of multiply-adds in the order of its inputs, whichever tile computes it.
So a row's result does not depend on how many rows there are, as it would with BLAS.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic
from numpy.typing import NDArray

from warptape.kernels.native.jit import subroutine

PANEL = 16
"""Columns of weights that lie together: two AVX2 registers, and one cache line."""
_ROW_PANELS = 4
_TILE_ROWS, _TILE_PANELS = (4, 4) if "+avx512f" in get_host_cpu_features() else (6, 1)
"""Enough sums to keep the multipliers busy, and few enough to stay in registers."""
_VECTOR = ir.VectorType(ir.FloatType(), PANEL)


def to_panels(matrix: NDArray) -> NDArray[np.float32]:
    """Lay [depth, columns] out as [panels, depth, PANEL], aligned to cache lines."""
    spare = np.empty(matrix.size + PANEL, np.float32)
    start = -spare.ctypes.data // spare.itemsize % PANEL
    panels = spare[start : start + matrix.size].reshape(-1, len(matrix), PANEL)
    panels[:] = matrix.reshape(len(matrix), -1, PANEL).swapaxes(0, 1)
    return panels


def element_at(context: Any, builder: Any, kind: Any, array: Any, *indices: Any) -> Any:
    return cgutils.get_item_pointer(
        context, builder, kind, context.make_array(kind)(context, builder, array), indices
    )


def _tile(rows: int, panels: int) -> Any:
    """Make `add(sums, left, weights, row, panel)`, for a tile of this size from that row and panel."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def address(argument: int, *indices: Any) -> Any:
            return element_at(context, builder, signature.args[argument], arguments[argument], *indices)

        def vector_at(argument: int, *indices: Any) -> Any:
            return builder.bitcast(address(argument, *indices), _VECTOR.as_pointer())

        index = cgutils.intp_t
        row_at = [builder.add(arguments[3], index(row)) for row in range(rows)]
        panel_at = [builder.add(arguments[4], index(panel)) for panel in range(panels)]
        homes = {
            (row, panel): vector_at(0, row_at[row], builder.mul(panel_at[panel], index(PANEL)))
            for row in range(rows)
            for panel in range(panels)
        }
        sums = {at: cgutils.alloca_once_value(builder, builder.load(homes[at], align=4)) for at in homes}
        weights = context.make_array(signature.args[2])(context, builder, arguments[2])
        with cgutils.for_range(builder, builder.extract_value(weights.shape, 1)) as loop:
            for (row, panel), total in sums.items():
                left = _broadcast(builder, builder.load(address(1, row_at[row], loop.index)))
                right = builder.load(vector_at(2, panel_at[panel], loop.index, index(0)), align=4)
                builder.store(_multiply_add(builder, f"v{PANEL}f32", left, right, builder.load(total)), total)
        for at, total in sums.items():
            builder.store(builder.load(total), homes[at], align=4)

    @intrinsic
    def add(_: Any, sums: Any, left: Any, weights: Any, row: Any, panel: Any) -> Any:
        return types.void(sums, left, weights, types.intp, types.intp), generate

    return add


def _broadcast(builder: Any, value: Any) -> Any:
    first = builder.insert_element(_VECTOR(None), value, cgutils.int32_t(0))
    return builder.shuffle_vector(first, first, ir.VectorType(cgutils.int32_t, PANEL)(None))


def _multiply_add(builder: Any, suffix: str, *operands: Any) -> Any:
    kind = ir.FunctionType(operands[0].type, [operands[0].type] * 3)
    function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.fmuladd.{suffix}")
    return builder.call(function, operands)


@intrinsic
def _fma(_: Any, left: Any, right: Any, addend: Any) -> Any:
    single = types.float32
    return single(single, single, single), lambda _, builder, __, args: _multiply_add(builder, "f32", *args)


@intrinsic
def copy_row(_: Any, target: Any, target_row: Any, source: Any, source_row: Any, count: Any) -> Any:
    """Copy a row's first `count` values. A loop would be vectorised at each use, which is slow to compile."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        rows = (
            element_at(
                context, builder, signature.args[at], arguments[at], arguments[at + 1], cgutils.intp_t(0)
            )
            for at in (0, 2)
        )
        cgutils.raw_memcpy(builder, *rows, arguments[4], target.dtype.bitwidth // 8)

    return types.void(target, types.intp, source, types.intp, types.intp), generate


_add_tile = _tile(_TILE_ROWS, _TILE_PANELS)
_add_row = _tile(1, _ROW_PANELS)


@subroutine
def add_product(sums: NDArray, left: NDArray, weights: NDArray, rows: int) -> None:
    """sums[:rows] += left[:rows] @ weights, for weights from `to_panels`."""
    tiled = rows - rows % _TILE_ROWS
    for panels in range(0, len(weights), _ROW_PANELS):
        for panel in range(panels, panels + _ROW_PANELS, _TILE_PANELS):
            for row in range(0, tiled, _TILE_ROWS):
                _add_tile(sums, left, weights, row, panel)
        for row in range(tiled, rows):
            _add_row(sums, left, weights, row, panels)


_ONE, _TWO, _LIMIT = np.float32(1), np.float32(2), np.float32(28)
_ROUNDER = np.float32(1.5 * 2**23 + 127)
"""Adding it rounds to an integer, and leaves that integer's biased exponent in the lowest bits."""


@subroutine
def _exp(x: np.float32) -> np.float32:
    """As 2**n * e**rest, since libm's does not vectorise. Gates are saturated well within the limit."""
    x = x if x < _LIMIT else _LIMIT
    x = x if x > -_LIMIT else -_LIMIT
    rounded = _fma(x, 1.4426950408889634, _ROUNDER)
    rest = _fma(rounded - _ROUNDER, -0.6931471805599453, x)
    series = _fma(_fma(_fma(rest, 1 / 720, 1 / 120), rest, 1 / 24), rest, 1 / 6)
    series = _fma(_fma(_fma(series, rest, 1 / 2), rest, 1), rest, 1)
    return series * np.int32(np.float32(rounded).view(np.int32) << 23).view(np.float32)


@subroutine
def step_cells(gates: NDArray, cells: NDArray, outputs: NDArray, rows: int) -> None:
    """Apply the gates. A sigmoid times a tanh is one fraction, which saves two divisions."""
    units = cells.shape[1]
    for row in range(rows):
        for column in range(3 * units):
            gates[row, column] = _ONE + _exp(-gates[row, column])
        opening, showing = gates[row, :units], gates[row, units:]
        keeping, candidate = gates[row, 2 * units :], gates[row, 3 * units :]
        for unit in range(units):
            power = _exp(_TWO * candidate[unit])
            added = (power - _ONE) / ((power + _ONE) * opening[unit])
            cells[row, unit] = cells[row, unit] / keeping[unit] + added
        for unit in range(units):
            power = _exp(_TWO * cells[row, unit])
            outputs[row, unit] = (power - _ONE) / ((power + _ONE) * showing[unit])

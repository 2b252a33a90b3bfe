"""Multiply-adds of float32s, alone and as a tile of a matrix product that is held in vector registers."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic

from warptape.kernels.native.arrays import element_at

HAS_AVX512 = "+avx512f" in get_host_cpu_features()
PANEL = 16
"""Columns of weights that lie together: two AVX2 registers, and one cache line."""
_VECTOR = ir.VectorType(ir.FloatType(), PANEL)


def tile_adder(rows: int, panels: int) -> Any:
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
def fma(_: Any, left: Any, right: Any, addend: Any) -> Any:
    single = types.float32
    return single(single, single, single), lambda _, builder, __, args: _multiply_add(builder, "f32", *args)

import re

import numba
import numpy as np
import pytest

from warptape.kernels.codegen.binder import bind
from warptape.kernels.codegen.retype import retyped
from warptape.kernels.gpu.translate import translate
from warptape.kernels.primitives import arithmetic, readings, recurrences, timed, windows


@pytest.mark.parametrize(
    ("primitive", "arguments", "has_overflowed"),
    [
        (arithmetic.add, "a, b", None),
        (readings.field, "step, FIXED", None),
        (arithmetic.look_up, "TABLE, TABLE_WORDS, a", None),
        (windows.rolling_max, "STATE, BUFFER, a, b", None),
        (timed.timed_sum, "STATE, BUFFER, BUFFER_WORDS, POOL, a, b, c, d", "has_overflowed(STATE)"),
    ],
)
def test_a_generator_is_asked_once_for_each_thing_that_a_primitive_takes(
    primitive, arguments, has_overflowed
):
    asked = []
    call = bind(
        primitive,
        "f",
        "abcd"[: len(primitive.operands)],
        state=lambda: asked.append("STATE") or "STATE",
        buffer=lambda: asked.append("BUFFER") or ("BUFFER", "BUFFER_WORDS"),
        table=lambda: asked.append("TABLE") or ("TABLE", "TABLE_WORDS"),
        size=lambda: asked.append("FIXED") or "FIXED",
        pool="POOL",
    )
    assert call == (f"f({arguments})", has_overflowed)
    assert asked == re.findall(r"\b(?:STATE|BUFFER|TABLE|FIXED)\b", arguments)


def test_no_float64_is_left_in_cuda_for_float32():
    source = translate([op.function for op in (recurrences.vpin, windows.moments)], "float32")
    assert "float* state" in source
    assert not re.search(r"double|\d\.\d+\b|e-\d+\b|(?<!float\()(NULL_VALUE|INFINITE)", source)


@pytest.mark.parametrize("real", ["float32", "float64"])
def test_literals_and_named_constants_take_the_type_on_the_cpu(real):
    multiply, where = (retyped(op.function, real) for op in (arithmetic.multiply, arithmetic.where))
    both = numba.njit(lambda x: where(x, multiply(x, x), x))
    x = np.dtype(real).type(0.1)
    assert both(x) == x * x
    assert both.nopython_signatures[0].return_type == getattr(numba, real)

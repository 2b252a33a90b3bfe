"""What the kinds of model share on the GPU."""

from collections.abc import Mapping

import numpy as np

OPTIONS = ("--std=c++17", "--fmad=false")
"""Multiply-adds are fused only where the source says so, so that every tiling gives the same bits."""
STEP_UP = {"fp8": "bf16", "bf16": "fp16", "fp16": "fp32"}
"""The precision to try after one that is not exact enough."""


def constants(values: Mapping[str, int]) -> str:
    return "".join(f"constexpr int {name} = {int(value)};\n" for name, value in values.items())


def struct(name: str, dtype: np.dtype) -> str:
    """For a record of four-byte fields."""
    fields = (f"{'int' if dtype[field].kind == 'i' else 'float'} {field};" for field in dtype.names or ())
    return f"struct {name} {{ {' '.join(fields)} }};\n"

"""An instant is a time as a float, with nothing rounded and the order kept. 0 stands for none yet."""

from warptape.kernels.native.pointers import instant_of, time_of
from warptape.kernels.primitives.portable import portable


@portable
def instant_at(ts: int) -> float:
    return instant_of(ts) if ts > 0 else -instant_of(1 - ts)


@portable
def time_at(instant: float) -> int:
    return time_of(instant) if time_of(instant) >= 0 else 1 - time_of(-instant)


@portable
def later_of(known: float, instant: float) -> float:
    return instant if instant > known or known == 0.0 else known


@portable
def floor_divide(ts: int, unit_ns: int) -> int:
    """CUDA's division rounds towards zero."""
    return ts // unit_ns if ts >= 0 else -1 - (-1 - ts) // unit_ns

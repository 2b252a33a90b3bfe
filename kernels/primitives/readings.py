"""What a feature can read from the step itself."""

from warptape.kernels.primitives.portable import Step, primitive
from warptape.kernels.primitives.timed import BUCKETS_IN_DURATION


@primitive()
def field(step: Step, size: int) -> float:
    return step.values[size]


@primitive()
def fires(step: Step, size: int) -> float:
    """Whether the step is one of the triggers in the mask `size`."""
    return 1.0 if step.moves & size else 0.0


@primitive()
def local_seconds(step: Step) -> float:
    return float(step.local_s)


@primitive()
def session(step: Step) -> float:
    return float(step.session)


@primitive()
def microseconds(step: Step) -> float:
    return float(step.ts // 1000)  # nanoseconds would not fit a float


@primitive()
def bucket(step: Step, duration_ns: float) -> float:
    """The number of the sixtieth of a duration that the step is in."""
    length_ns = int(duration_ns)
    whole = step.ts // length_ns
    return float(
        whole * BUCKETS_IN_DURATION + (step.ts - whole * length_ns) * BUCKETS_IN_DURATION // length_ns
    )

"""What a feature can read from the step itself."""

from math import nan

from warptape.kernels.primitives.instants import floor_divide, instant_at, time_at
from warptape.kernels.primitives.portable import Pointer, Step, primitive
from warptape.kernels.records import (
    IN_HALT,
    LATENESS_NS,
    LENGTH_INDEX,
    NO_PLACE,
    OF_BAR,
    OVERTAKEN,
    UTC_SESSION,
)
from warptape.kernels.triggers import BAR_END


@primitive()
def field(step: Step, size: int) -> float:
    return step.values[size]


@primitive()
def fires(step: Step, size: int) -> float:
    """Whether the step is one of the triggers in the mask `size`."""
    return 1.0 if size >> step.trigger & 1 else 0.0


@primitive()
def in_utc_session(step: Step) -> float:
    return 1.0 if step.marks & UTC_SESSION else 0.0


@primitive()
def in_halt(step: Step) -> float:
    return 1.0 if step.marks & IN_HALT else 0.0


@primitive()
def local_seconds(step: Step) -> float:
    return float(step.session) * 86_400.0 + float(step.day_s)


@primitive()
def session(step: Step) -> float:
    return float(step.session)


@primitive()
def microseconds(step: Step) -> float:
    return float(floor_divide(step.ts, 1000))  # nanoseconds would not fit a float


@primitive()
def event_instant(step: Step) -> float:
    """A bar stands at its last nanosecond, so that its windows of ticks are [end - d, end)."""
    return instant_at(step.ts - 1 if step.marks & OF_BAR else step.ts)


@primitive()
def latest_instant(step: Step) -> float:
    """The instrument's greatest time so far."""
    return instant_at(step.ts - 1 if step.marks & OF_BAR else step.ts + int(step.values[LATENESS_NS]))


@primitive()
def window_start(instant: float, duration_ns: float) -> float:
    return instant_at(time_at(instant) - int(duration_ns))


@primitive()
def hop_end(instant: float, hop_ns: float) -> float:
    return instant_at((floor_divide(time_at(instant), int(hop_ns)) + 1) * int(hop_ns))


@primitive()
def hop_number(instant: float, hop_ns: float) -> float:
    return float(floor_divide(time_at(instant), int(hop_ns)))


@primitive()
def as_of_end(buffer: Pointer, step: Step, x: float, length_index: float) -> float:
    """x; but when a bar closes after later events, x as it stood at the bar's end."""
    if BAR_END >> step.trigger & 1 and step.values[LENGTH_INDEX] == length_index:
        buffer[step.place] = x
    if step.marks & OVERTAKEN:
        return nan if step.place == NO_PLACE else buffer[step.place]
    return x

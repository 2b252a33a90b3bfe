"""What a user asks the engine for, before it is compiled."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Literal, NamedTuple

from warptape.kernels.errors import WarptapeError
from warptape.kernels.records import SECOND_NS
from warptape.kernels.triggers import Trigger

HOUR_NS = 3600 * SECOND_NS
DAY_NS = 24 * HOUR_NS
WEEK_NS = 7 * DAY_NS
MONTH_NS = 2_629_746 * SECOND_NS
"""The mean month. A bar whose length is a multiple of it is that many months of the calendar."""

Groupings = Mapping[str, Mapping[str, tuple[str, ...]]]
"""Ways to divide symbols, as {'sector': {'energy': ('XOM', 'CVX')}}."""

_SPELLINGS = {
    "us": 1000,
    "ms": 1_000_000,
    "s S sec": SECOND_NS,
    "m min Min T": 60 * SECOND_NS,  # not M, which is a month to some and a minute to others
    "h H": HOUR_NS,
    "d D": DAY_NS,
    "w W": WEEK_NS,
}
_UNIT_NS = {unit: unit_ns for units, unit_ns in _SPELLINGS.items() for unit in units.split()}
_DURATION_MAX_NS = 3660 * DAY_NS


def as_written(length: object) -> str:
    """A length of time that was given from Python, as a configuration would have it."""
    return f"{length.total_seconds():f}s" if isinstance(length, timedelta) else str(length)


def duration_ns(text: str) -> int:
    """Read a duration such as '500ms', '30s', '5m', '1.5h' or '1d', or pandas' '5min' or '1D'."""
    match = re.fullmatch(r"(\d{1,12}(?:\.\d+)?) ?([A-Za-z]+)", text.strip())
    if not match or match[2] not in _UNIT_NS:
        raise WarptapeError(
            f"{text!r} is not a duration: write a number and ms, s, m, h, d or w, as in '30s'"
        )
    length_ns = round(float(match[1]) * _UNIT_NS[match[2]])
    if length_ns > _DURATION_MAX_NS:
        raise WarptapeError(f"the duration {text!r} is over the limit of 3660d")
    return length_ns


def bar_length_ns(text: str) -> int:
    """Read a duration, or a number of months such as '1mo'."""
    months = re.fullmatch(r"(\d\d?) ?mo", text.strip())
    return int(months[1]) * MONTH_NS if months else duration_ns(text)


def length_text(length_ns: int) -> str:
    """As `bar_length_ns` reads it."""
    units = {"mo": MONTH_NS, "w": WEEK_NS, "d": DAY_NS, "s": SECOND_NS}
    whole = (f"{length_ns // unit_ns}{unit}" for unit, unit_ns in units.items() if not length_ns % unit_ns)
    return next(whole, f"{length_ns / 1e6:f}ms")


@dataclass(frozen=True)
class ModelSpec:
    """A model whose score is a column, and an input to features."""

    name: str
    onnx: bytes = field(repr=False)
    """The model's file, in whatever format. State folders store it under this name."""
    inputs: tuple[str, ...]
    window: int = 0
    """Rows in a window; 0 for a model that reads one row, and unused where the state is carried."""
    mode: Literal["fresh", "sliding", "carried"] = "fresh"
    on: Trigger | None = None
    """When the model steps; by default, at each row of its output."""
    symbols: tuple[str, ...] | None = None
    """The symbols to score; by default, all."""
    precision: Literal["fp32", "fp16", "bf16", "fp8"] = "fp32"
    tolerance: float = 1e-2
    """The largest error that a lower precision, or a batch in another runtime, may bring."""
    resident: bool = False
    """Serve `symbols` from a kernel that stays on the GPU."""
    providers: tuple[str, ...] = ()
    """ONNX Runtime's, in order of preference."""
    provider_options: tuple[tuple[str, str], ...] = ()
    """For the first of them."""
    batch: int = 1
    """The most windows in one call of ONNX Runtime or PyTorch."""
    time_axis: Literal["first", "last"] | None = None
    """Whether time comes before or after the inputs in such a runtime's window, where sizes cannot tell."""

    @property
    def runtime_choices(self) -> tuple[str, ...]:
        """Those that shape its scores. There are none by default."""
        return tuple(filter(None, (*self.providers[:1], self.time_axis)))

    @property
    def is_stateless(self) -> bool:
        """Whether a score depends on one step's inputs alone."""
        return not self.window and self.mode != "carried"


class Bars(NamedTuple):
    """Outputs with equal ones share their bars."""

    length_ns: int
    rule: str
    are_filled: bool


@dataclass(frozen=True)
class OutputSpec:
    """One stream of rows."""

    features: Mapping[str, str]
    name: str = "features"
    on: Trigger = "event"
    bar_ns: int = 60 * SECOND_NS
    conflate_ns: int = 0
    """Keep only each instrument's last row in each interval of this length; 0 keeps all."""
    models: tuple[ModelSpec, ...] = ()
    dtype: Literal["float64", "float32"] = "float64"
    bar_rule: str = ""
    """What closes a bar in place of `bar_ns`, such as '500 trades'."""
    empty_bars: bool = False
    when: str = ""
    """Keep only the rows in which this formula is true."""

    @property
    def bars(self) -> Bars:
        return Bars(self.bar_ns, self.bar_rule, self.empty_bars)

    @property
    def bar_text(self) -> str:
        return self.bar_rule or length_text(self.bar_ns)

    def steps_on_kept_rows(self, model: ModelSpec) -> bool:
        """A model with no memory gives a kept row the same score by stepping on every event."""
        return bool((self.conflate_ns or self.when) and not model.on and not model.is_stateless)


@dataclass(frozen=True)
class FeatureSet:
    """Everything, besides the events, that decides the values in rows."""

    outputs: tuple[OutputSpec, ...]
    functions: Mapping[str, str] = field(default_factory=dict)
    """Users' own functions, as {'momentum(x, n=10)': 'x / lag(x, n) - 1'}."""
    grace_ns: int = 2 * SECOND_NS
    calendar: str = "XNYS"
    """The exchange whose time zone, hours and holidays apply, except to crypto and forex."""
    book_levels_max: int = 131_072
    """Levels kept on each side of a book."""
    bar_origin: Literal["epoch", "open"] = "epoch"
    """Where bars shorter than a day are counted from: 1970 UTC, or each session's regular open."""
    window_bytes_max: int = 64 << 20
    """For one window of a duration, of one instrument."""
    groups: Groupings = field(default_factory=dict)

    @property
    def all_bars(self) -> list[Bars]:
        return list(dict.fromkeys(output.bars for output in self.outputs))

    def length_index(self, output: OutputSpec) -> int:
        return self.all_bars.index(output.bars)

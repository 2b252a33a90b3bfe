"""Values that the feature kernels get from outside, through ports: a float for each step."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class BookQuery:
    question: int
    side: int


@dataclass(frozen=True)
class OtherSymbol:
    name: str
    """A symbol, or SYMBOL@VENUE."""


@dataclass(frozen=True)
class LatestOfSymbol:
    """The same for a series of ticks: its value after that symbol's latest event."""

    name: str


@dataclass(frozen=True)
class GroupNumber:
    """The place, from 1, of the group that has the instrument's symbol."""

    groups: tuple[tuple[str, ...], ...]


@dataclass(frozen=True)
class CrossSection:
    """A second input, if there is one, numbers the groups within which it is taken."""

    statistic: Literal["rank", "exact_rank", "count", "mean", "std"]


@dataclass(frozen=True)
class ModelScores:
    """Its results are the model's outputs, then the version of its weights."""

    output: str
    model: str
    results: int


@dataclass(frozen=True)
class KeptRowScores(ModelScores):
    """Of a model that steps on the rows that a conflated output keeps."""

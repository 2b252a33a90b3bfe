"""The shape of an output's rows."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RowSchema:
    """What sinks need to know about one output."""

    name: str
    columns: tuple[str, ...]
    """Features and scores, with grids spread out; the header's fields come before them."""
    on_bars: bool
    """Whether rows have `bar_start`."""
    dtype: str
    feature_set: str
    """A short hash of all that decides the columns' values."""

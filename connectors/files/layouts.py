"""How a source's tables are recognised and read. The known ones are in `layouts.toml`."""

import re
import tomllib
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from string import Formatter
from typing import Any, Literal, Self, get_args
from zoneinfo import ZoneInfo

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from warptape.kernels.errors import WarptapeError

QuoteColumn = Literal["bid", "bid_size", "ask", "ask_size"]
Column = Literal[
    "time", "date", "received_time", "symbol", "share_class", "instrument_id", "venue", "exchange",
    "publisher", "price", "size", "side", "is_buyer_maker", "conditions", "correction", "id", "facility",
    "is_snapshot", "action", "order_id", "order_flags", QuoteColumn, "open", "high", "low", "close", "volume",
    "bar",
]  # fmt: skip
"""Our names for columns."""
OrderAction = Literal["add", "modify", "cancel", "delete", "execute", "fill", "clear", "none"]

GENERAL = "general"  # the layout of a table that no other fits


class Layout(BaseModel):
    """What the names of a table's columns do not say. docs/replay.md explains each key."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    like: str | None = None

    # Recognition: all that is given must hold.
    file_name: str = ""
    header: tuple[str, ...] = ()
    names: tuple[str, ...] = ()
    first_row: str = ""

    # Columns.
    columns: dict[Column, str] = Field(default_factory=dict)
    fallbacks: dict[Column, str] = Field(default_factory=dict)
    levels: dict[QuoteColumn, str] = Field(default_factory=dict)
    kind: Literal["trades", "levels"] | None = None
    trade_actions: tuple[str, ...] = ()
    sideless_actions: tuple[str, ...] = ()
    order_actions: dict[str, OrderAction] = Field(default_factory=dict)
    sides_are_makers: bool = False
    shares_ids: bool = False
    starts_afresh: bool = False
    has_book_file: bool = False

    # Cells.
    words: dict[Column, dict[str, str]] = Field(default_factory=dict)
    missing: dict[Literal["price", "volume"], tuple[float, ...]] = Field(default_factory=dict)
    price_scale: float = Field(default=1, gt=0, allow_inf_nan=False)
    may_be_unscaled: bool = False
    negative_prices: bool | None = None
    short_volumes: bool = False
    keeps_empty_side: bool = False
    conditions: Literal["numbers", "letters", "lean"] | None = None
    void_corrections: tuple[int, ...] = ()

    # Times and instruments.
    timezone: str | None = None
    time_of_day: Literal["s", "ms", "digits"] | None = None
    day_first: bool | None = None
    stamp: Literal["start", "end"] | None = None
    bar: str = ""
    symbol: str = "{symbol}"
    market: Literal["crypto", "forex"] | None = None

    note: str = ""
    refusal: str = ""

    @model_validator(mode="before")
    @classmethod
    def _inherit(cls, keys: Any) -> Any:
        if not isinstance(keys, Mapping) or (like := keys.get("like")) is None:
            return keys
        if not isinstance(like, str) or like not in _known_keys():
            raise ValueError(f"like is {like!r}, which is not one of {', '.join(_known_keys())}")
        inherited = cls._inherit(_known_keys()[like])  # type: ignore[operator]
        merged = {**inherited, **keys}
        if isinstance(columns := keys.get("columns"), Mapping):
            merged["columns"] = {**inherited.get("columns", {}), **columns}
        return merged

    @field_validator("file_name", "first_row")
    @classmethod
    def _check_pattern(cls, pattern: str) -> str:
        try:
            re.compile(f"(?:{pattern})")
        except re.error as error:
            raise ValueError(f"it is not a regular expression ({error.msg})") from None
        return pattern

    @field_validator("timezone")
    @classmethod
    def _check_zone(cls, name: str | None) -> str | None:
        if name and not is_zone(name):
            raise ValueError("use a name like America/New_York")
        return name

    @model_validator(mode="after")
    def _check_templates(self) -> Self:
        groups = {"symbol", *re.compile(self.file_name).groupindex}
        for template in (self.symbol, self.bar):
            for _, group, form, conversion in Formatter().parse(template):
                if form or conversion or (group is not None and group not in groups):
                    raise ValueError(f"{template!r} may hold in braces only the named groups of file_name")
        is_numbered = [bool(re.fullmatch(r"[^{}]*\{n(:0\d)?\}[^{}]*", name)) for name in self.levels.values()]
        if is_numbered not in ([], [True] * len(get_args(QuoteColumn))):
            raise ValueError("levels needs bid, bid_size, ask and ask_size, each with {n} or {n:02} in it")
        if self.names and len(set(self.names)) < len(self.names):
            raise ValueError("names holds a name twice")
        return self


def is_zone(name: str) -> bool:
    try:
        return bool(ZoneInfo(name))
    except (KeyError, ValueError, OSError):
        return False


def all_layouts(own: Mapping[str, Layout], chosen: str | None = None) -> dict[str, Layout]:
    """In the order in which they are tried. The user's own come first, but for those that fit any table."""
    fit_any = {
        name: each
        for name, each in own.items()
        if not (each.file_name or each.header or each.names or each.columns)
    }
    layouts = {name: each for name, each in own.items() if name not in fit_any}
    layouts |= {name: each for name, each in _known().items() if name not in own} | fit_any
    if chosen == GENERAL:
        layouts.setdefault(GENERAL, Layout())
    if chosen and chosen not in layouts:
        raise WarptapeError(f"layout is {chosen!r}, which is not one of {', '.join([GENERAL, *layouts])}")
    return layouts


@cache
def _known() -> dict[str, Layout]:
    return {name: Layout.model_validate(keys) for name, keys in _known_keys().items()}


@cache
def _known_keys() -> dict[str, Any]:
    return tomllib.loads(files("warptape.connectors.files").joinpath("layouts.toml").read_text("utf-8"))

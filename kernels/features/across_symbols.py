"""What a formula can read of other instruments: one by its name, or statistics of all or of a group."""

from collections.abc import Callable
from functools import partial
from typing import Any

from warptape.kernels.features.expression import ArgumentError, Expr, Form, derive, number, source
from warptape.kernels.features.parser import suggestion
from warptape.kernels.features.ports import CrossSection, GroupNumber, LatestOfSymbol, OtherSymbol
from warptape.kernels.features.resampling import kept_to_bars
from warptape.kernels.features.spec import Groupings
from warptape.kernels.triggers import ANY_BAR, BARS_LAST_CELL, EVERY_STEP


def of_symbol(bar_triggers: int, x: Expr, name: str) -> Expr:
    """A series of ticks is fresh at every step, but operators step on it at the reader's own ticks."""
    x = kept_to_bars(x, bar_triggers)
    if x.moves == bar_triggers:
        return source(Form.HOST_OP, bar_triggers, x, detail=OtherSymbol(name), timelike=x.timelike)
    if x.moves & ANY_BAR or not x.moves:
        raise ArgumentError(
            "brackets take a series of ticks or one of bars; "
            f"index each of its parts, or write sample(x, close)[{name!r}]"
        )
    traits = {"moves": x.moves, "changes": EVERY_STEP, "guards": frozenset({(x.moves, None)})}
    return derive(Form.HOST_OP, x, detail=LatestOfSymbol(name), timelike=x.timelike, **traits)


def group_number(bar_triggers: int, groupings: Groupings, name: str) -> Expr:
    if name not in groupings:
        raise ArgumentError(f"the configuration has no [groups.{name}]{suggestion(name, groupings)}")
    groups = tuple(tuple(sorted(symbols)) for symbols in groupings[name].values())
    return source(Form.HOST_OP, bar_triggers, detail=GroupNumber(groups))


def cross_sections(bar_triggers: int) -> dict[str, Callable[..., Expr]]:
    statistic = partial(_cross_section, bar_triggers)
    return {
        "rank": lambda x, by: statistic("exact_rank" if x.timelike else "rank", x, by),
        "cross_count": partial(statistic, "count"),
        "cross_mean": partial(statistic, "mean"),
        "cross_std": partial(statistic, "std"),
    }


def _cross_section(bar_triggers: int, statistic: Any, x: Expr, by: Expr) -> Expr:
    if x.moves & BARS_LAST_CELL:  # in a table of bars, a column has a value for each
        x = source(Form.SAMPLE, bar_triggers, x, detail=0)
    x = kept_to_bars(x, bar_triggers, needs_a_bar=False)
    if x.moves != bar_triggers:
        raise ArgumentError("features across symbols work on bars; read anything else with sample(x, close)")
    if by.value is not None and not by.axes and by.value != by.value:
        return source(Form.HOST_OP, bar_triggers, x, detail=CrossSection(statistic))
    if by.axes or not number(by).moves:
        raise ArgumentError("by is one series that numbers the groups, as in by=group('sector')")
    return source(Form.HOST_OP, bar_triggers, x, by, detail=CrossSection(statistic))

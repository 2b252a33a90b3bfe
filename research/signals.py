"""A strategy's position as an expression: over the whole grid, or for one set as it goes live."""

import re
from collections.abc import Mapping
from functools import partial

from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.expression import Axis, Expr, lanes_allowed
from warptape.kernels.features.scope import FeatureScope
from warptape.research.costs import read_costs
from warptape.research.grid import SETS_MAX, Grid, Value
from warptape.research.recorded_data import RecordedData, read_formula
from warptape.research.strategy import POSITION, STOPS, Strategy


def swept_position(data: RecordedData, strategy: Strategy, grid: Grid) -> tuple[dict[str, Expr], list[Axis]]:
    """The position and the features that it reads, by name, and the axis of each parameter."""
    scope = data.scope(strategy.features(data.output))
    parameters = grid.constants()
    for name in parameters:
        if name in scope.features or name in scope.others:
            raise WarptapeError(f"strategy.grid.{name}: there is a feature of this name; rename one of them")
        scope.others[name] = partial(parameters.__getitem__, name)
    usual = lanes_allowed.set(SETS_MAX)
    try:
        position = read_formula(scope, POSITION, "strategy")
        for key in STOPS:
            distance = getattr(strategy, key) and read_formula(scope, f"strategy_{key}", f"strategy.{key}")
            if distance and distance.value is not None and (distance.value <= 0).any():
                raise WarptapeError(f"strategy.{key} is a distance in price, so it must be above 0")
    except WarptapeError as error:
        unknown = "is not an input or a feature"
        raise WarptapeError(
            str(error).replace(unknown, f"{unknown}, nor a parameter in strategy.grid")
        ) from None
    finally:
        lanes_allowed.reset(usual)
    axes = [parameter.axes[0] for parameter in parameters.values()]
    for name, axis in zip(parameters, axes, strict=True):
        if axis not in position.axes:
            raise WarptapeError(
                f"strategy.grid.{name}: unknown parameter; the position does not depend on it"
            )
    if len(position.axes) > len(axes):
        raise WarptapeError(
            "strategy: the position reads a list or range; make it a parameter in strategy.grid"
        )
    return position_and_its_features(scope, strategy), axes


def position_and_its_features(scope: FeatureScope, strategy: Strategy) -> dict[str, Expr]:
    """With the costs that are formulas."""
    position, costs = read_formula(scope, POSITION, "strategy"), read_costs(scope, strategy)
    features = {name: x for owner in scope.names_read() for name, x in scope.columns(owner).items()}
    return features | costs | {POSITION: position}


def live_formulas(
    data: RecordedData, strategy: Strategy, chosen: Mapping[str, Value]
) -> tuple[dict[str, str], dict[str, str]]:
    """The features and the functions, each starting with the values of the parameters that it names."""
    swept_position(data, strategy, Grid({name: [value] for name, value in chosen.items()}))

    def fixed(formula: str, signature: str = "") -> str:
        own_arguments = re.findall(r"[(,]\s*(\w+)", signature)
        names = set(re.findall(r"\w+", formula)).difference(own_arguments)
        values = "".join(f"{name} = {value!r}; " for name, value in chosen.items() if name in names)
        return values + formula.strip()

    features = {name: fixed(text) for name, text in strategy.features(data.output).items()}
    functions = {signature: fixed(text, signature) for signature, text in data.features.functions.items()}
    return features, functions

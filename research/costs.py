"""What a fill costs besides its price: numbers, or formulas that are read at the signal."""

from collections.abc import Mapping

import numpy as np

from warptape.kernels.array_types import Floats
from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.expression import Expr
from warptape.kernels.features.scope import FeatureScope
from warptape.research.recorded_data import read_formula
from warptape.research.strategy import COSTS, Strategy

BASIS_POINT = 1e-4


def read_costs(scope: FeatureScope, strategy: Strategy) -> dict[str, Expr]:
    """Those that are formulas, by the names that messages give them."""
    found = {}
    for key in COSTS:
        if isinstance(formula := getattr(strategy, key), str):
            name = f"strategy.{key}"
            found[name] = read_formula(scope, formula, name)
            if found[name].axes:
                raise WarptapeError(f"{name}: a cost cannot depend on a parameter, a list or a range")
    return found


class Costs:
    def __init__(self, strategy: Strategy, features: Mapping[str, Expr]) -> None:
        """The features include those of `read_costs`."""
        self._strategy = strategy
        self._formulas = [key for key in COSTS if f"strategy.{key}" in features]
        self.columns = [features[f"strategy.{key}"] for key in self._formulas]
        """What the engine must compute beside each row."""

    def of_fills(self, at_signals: Floats) -> dict[str, Floats]:
        """From legs by rows by `columns`: the costs of the fill that follows each row, as the next row's."""
        earlier = np.roll(at_signals, 1, axis=1)
        rates = {
            key: earlier[:, :, self._formulas.index(key)]
            if key in self._formulas
            else getattr(self._strategy, key)
            for key in COSTS
        }
        per_unit = rates["commission"] + rates["slippage"]
        share = (rates["commission_bps"] + rates["slippage_bps"]) * BASIS_POINT
        shape = at_signals.shape[:2]
        return {
            "cost_per_unit": np.broadcast_to(per_unit, shape),
            "cost_share": np.broadcast_to(share, shape),
        }

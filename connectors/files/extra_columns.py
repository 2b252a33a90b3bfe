"""The columns that formulas ask for by name, and which tables of a replay have them."""

from collections.abc import Sequence

from warptape.connectors.files.text import printable
from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.parser import suggestion


class ExtraColumns:
    def __init__(self, names: Sequence[str]) -> None:
        self._kinds: dict[str, set[object]] = {name: set() for name in names}
        self._others: dict[str, None] = {}

    def add_table(self, kind: object, column_names: Sequence[str]) -> list[str]:
        """Returns those that it has."""
        self._others |= dict.fromkeys(column_names if self._kinds else ())
        found = [name for name in self._kinds if name in column_names]
        for name in found:
            self._kinds[name].add(kind)
        return found

    def of_kind(self, kind: object) -> list[str]:
        """A table that lacks one of these gives nulls, or yesterday's last value would stand all day."""
        return [name for name, kinds in self._kinds.items() if kind in kinds]

    def check_all_were_found(self) -> None:
        for name in (name for name, kinds in self._kinds.items() if not kinds):
            seen = printable(", ".join(self._others)[:200])
            hint = suggestion(name, self._others) or (f"; it has {seen}" if seen else ", as it is no table")
            raise WarptapeError(f"column({name!r}): the input has no such column{hint}")

"""A table's cells as we spell them: by its layout, and by what its first rows show."""

import re
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from warptape.connectors.files.layouts import GENERAL, is_zone
from warptape.connectors.files.reading import UnusableFile
from warptape.connectors.files.tables import cells
from warptape.connectors.files.tables.columns import is_number, is_price
from warptape.connectors.files.tables.conditions import are_letters
from warptape.connectors.files.tables.table import Match
from warptape.connectors.files.tables.times import UNITS_NS
from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.spec import DAY_NS
from warptape.kernels.records import Records

Columns = dict[str, pa.Array]
"""By our names."""

SAMPLE_ROWS = 2000

_POWERS = {"K": "e3", "M": "e6", "B": "e9"}
_DECIMAL_PRICE_MAX = 1e7
_TICK_MIN = 100  # in billionths


class Spelling:
    def __init__(self, where: str, match: Match, first: Columns, has_databentos_times: bool) -> None:
        self.layout = layout = match.layout
        sample = {name: column[:SAMPLE_ROWS] for name, column in first.items()}
        for name in filter(is_number, sample):
            if pa.types.is_fixed_size_binary(sample[name].type):
                fault = f"the numbers of {name} are raw bytes, as in NautilusTrader's catalogue"
                raise UnusableFile(f"{where}: {fault}; export them as decimals")
        numeric = [sample[name] for name in filter(is_number, sample)]
        self.decimal_mark = cells.find_decimal_mark(numeric)
        if not self.decimal_mark:
            for column in filter(cells.is_text, numeric):
                cells.refuse_thousands_points(column)
        is_unscaled = layout.may_be_unscaled and not self._are_fixed_point(sample)
        if match.name == GENERAL and has_databentos_times and self._are_fixed_point(sample, large_only=True):
            raise WarptapeError(
                f"{where}: its prices may be Databento's billionths, but it lacks that layout's columns: "
                "set price_scale to 1e9 or 1 in a layout under [layouts]"
            )
        self.price_scale = 1 if is_unscaled else layout.price_scale
        has_letters = "conditions" in first and any(map(are_letters, cells.labels(first["conditions"])[0]))
        self.conditions = layout.conditions or ("letters" if has_letters else "numbers")
        self._day = _day_in_name(where, match) if layout.time_of_day and "date" not in first else None
        # Interactive Brokers ends each time with the name of its zone.
        named = cells.is_text(first["time"]) and re.search(r" (\w+/[\w/]+)$", str(first["time"][0]))
        self._zone_in_cells = named[1] if named and is_zone(named[1]) else None
        self.timezone = self._zone_in_cells or layout.timezone

    def respelled(self, columns: Columns) -> Columns:
        columns = dict(columns)
        for name in columns.keys() & {*self.layout.words, "action", "instrument_id"}:
            words = next((words for ours, words in self.layout.words.items() if ours == name), {})
            written, rows = cells.labels(columns[name])
            codes = (word.removesuffix(".0") for word in written)  # as pandas saves integers beside blanks
            meant = pa.array([words.get(code, code) for code in codes])
            columns[name] = pa.DictionaryArray.from_arrays(cells.from_numpy(rows), meant)
        if "share_class" in columns:
            root, share_class = cells.tidy(columns["symbol"]), cells.tidy(columns["share_class"])
            joined = pc.binary_join_element_wise(root, share_class, ".")
            is_bare = cells.matches(root, "^[^./ -]+$")  # BRK.B has its class already
            columns["symbol"] = pc.if_else(pa.array(cells.is_filled(share_class) & is_bare), joined, root)
        if "time" in columns and self._zone_in_cells:
            columns["time"] = pc.replace_substring(cells.tidy(columns["time"]), f" {self._zone_in_cells}", "")
        if "time" in columns and self.layout.time_of_day:
            columns["time"] = self._times_of_day(columns["time"])
            if self._day is not None:
                columns["time"] = pc.binary_join_element_wise(self._day, columns["time"], " ")
        return columns

    def numbers(self, name: str, column: pa.Array) -> Records:
        if name == "volume" and self.layout.short_volumes and cells.is_text(column):
            column = pc.replace_substring_regex(cells.tidy(column), "^-$", "")
            for letter, power in _POWERS.items():
                column = pc.replace_substring_regex(column, f"{letter}$", power)
        numbers = cells.numbers(column, self.decimal_mark)
        if marks := dict[str, tuple[float, ...]](self.layout.missing.items()).get(
            "price" if is_price(name) else name
        ):
            is_missing = np.isin(numbers, marks)
            numbers = np.where(is_missing, np.nan, numbers) if is_missing.any() else numbers
        return numbers / self.price_scale if self.price_scale != 1 and is_price(name) else numbers

    def _are_fixed_point(self, sample: Columns, large_only: bool = False) -> bool:
        """Whole numbers that are too large for prices, or are written as integers that count whole ticks."""
        columns = [sample[name] for name in filter(is_price, sample)]
        prices = np.concatenate([cells.numbers(column, self.decimal_mark) for column in columns])
        prices = prices[np.isfinite(prices) & (prices != 0)]
        if not len(prices) or (prices % 1).any():
            return False
        has_points = any(
            pa.types.is_floating(column.type) or cells.matches(cells.tidy(column), r"\.").any()
            for column in columns
        )
        are_ticks = not (large_only or has_points or (prices % _TICK_MIN).any())
        return bool(abs(prices).max() >= _DECIMAL_PRICE_MAX or are_ticks)

    def _times_of_day(self, column: pa.Array) -> pa.Array:
        """As text, and null where a cell is not one."""
        if self.layout.time_of_day == "digits":
            text = cells.tidy(column)
            text = pc.replace_substring_regex(text, r"^(\d{5}(\d{3})*)$", r"0\1")  # saved as a number
            return pc.replace_substring_regex(text, r"^(\d\d)(\d\d)(\d\d)(\d*)$", r"\1:\2:\3.\40")
        since_midnight_ns = np.rint(self.numbers("time", column) * UNITS_NS[str(self.layout.time_of_day)])
        is_time = (since_midnight_ns >= 0) & (since_midnight_ns < DAY_NS)
        times = pa.array(np.where(is_time, since_midnight_ns, 0).astype(np.int64), mask=~is_time)
        return times.view(pa.time64("ns")).cast(pa.string())


def _day_in_name(where: str, match: Match) -> str:
    try:
        return date.fromisoformat(match.groups["date"]).isoformat()
    except (KeyError, ValueError):
        raise WarptapeError(
            f"{where}: the layout {match.name} has times of day, and takes their date from the file's name, "
            "which shows none: give the file its original name"
        ) from None

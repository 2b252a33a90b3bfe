"""Events that are still columns, so that each is written once: in its place among the other files'."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from warptape.kernels.native.addresses import address_of, bytes_at, floats_at, ints_at, longs_at, shorts_at
from warptape.kernels.native.jit import lean_kernel, subroutine
from warptape.kernels.records import EVENT, Records

_FIELDS = ("ts", "received_ts", "instrument", "kind", "side", "flags", "detail")
_FIRST_VALUE, _VALUE_COUNT = len(_FIELDS), EVENT["values"].shape[0]

PLACES = np.dtype([(name, "i8", (_FIRST_VALUE + _VALUE_COUNT,)) for name in ("addresses", "strides")])
"""Where each field's column starts, and the bytes from one row to the next."""


class EventColumns:
    def __init__(self, count: int, fields: Mapping[str, Any], values: Sequence[Any]) -> None:
        """Each is an array, or one value for all rows. Fields that are left out are 0, and values NaN."""
        self._count = count
        self._columns = [np.asarray(fields.get(name, 0), EVENT[name]) for name in _FIELDS]
        self._columns += [
            np.asarray(each, float) for each in [*values, *[np.nan] * _VALUE_COUNT][:_VALUE_COUNT]
        ]

    @classmethod
    def of(cls, block: "Records | EventColumns") -> "EventColumns":
        """Records are columns too, with long strides."""
        if isinstance(block, EventColumns):
            return block
        return cls(len(block), {name: block[name] for name in _FIELDS}, list(block["values"].T))

    def __len__(self) -> int:
        return self._count

    def places(self) -> tuple[list[int], list[int]]:
        """As PLACES. They last as long as this does."""
        strides = [column.strides[0] if column.size > 1 else 0 for column in self._columns]
        return list(map(address_of, self._columns)), strides

    def write(self, events: Records) -> Records:
        _pack_all(np.array([self.places()], PLACES), events)
        return events


def packed(block: Records | EventColumns) -> Records:
    return block.write(np.empty(len(block), EVENT)) if isinstance(block, EventColumns) else block


@lean_kernel
def _pack_all(places: Records, events: Records) -> None:
    for row in range(len(events)):
        pack(places[0], row, events[row])


@subroutine
def pack(places: Any, row: int, event: Any) -> None:
    event["ts"] = longs_at(_cell(places, 0, row))[0]
    event["received_ts"] = longs_at(_cell(places, 1, row))[0]
    event["instrument"] = ints_at(_cell(places, 2, row))[0]
    event["kind"] = bytes_at(_cell(places, 3, row))[0]
    event["side"] = bytes_at(_cell(places, 4, row))[0]
    event["flags"] = shorts_at(_cell(places, 5, row))[0]
    event["detail"] = longs_at(_cell(places, 6, row))[0]
    for index in range(_VALUE_COUNT):
        event["values"][index] = floats_at(_cell(places, _FIRST_VALUE + index, row))[0]


@subroutine
def _cell(places: Any, column: int, row: int) -> int:
    return int(places["addresses"][column] + row * places["strides"][column])

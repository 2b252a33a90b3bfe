"""Owns the memory of the books' orders, which grows and shrinks with those that are live."""

from collections.abc import Mapping

import numpy as np

from warptape.kernels.native.addresses import address_of
from warptape.kernels.records import Records
from warptape.stream.sequencer.orders import LIVE_ORDER, ORDER_TABLE, ROOM_MIN, fill_table

_LASTING = ["is_begun", "is_mid_event", "snapshot_received_ts"]


class OrderTables:
    def __init__(self, instruments_max: int) -> None:
        self.tables = np.zeros(instruments_max, ORDER_TABLE)
        self._memory: dict[int, Records] = {}

    def refit(self, slot: int) -> None:
        self._hold(slot, self._live(slot))

    def held_bytes(self) -> int:
        return sum(memory.nbytes for memory in self._memory.values())

    def snapshot(self) -> dict[str, Records]:
        arrays = {f"orders/{slot}": self._live(slot) for slot in self._memory}
        return arrays | {
            f"order_table/{slot}": np.array(self.tables[_LASTING][slot].item()) for slot in self._memory
        }

    def restore(self, arrays: Mapping[str, Records]) -> None:
        self.tables[list(self._memory)] = 0
        self._memory.clear()
        for slot in (int(name.removeprefix("orders/")) for name in arrays if name.startswith("orders/")):
            self._hold(slot, np.ascontiguousarray(arrays[f"orders/{slot}"]))
            self.tables[_LASTING][slot] = tuple(arrays[f"order_table/{slot}"])

    def _live(self, slot: int) -> Records:
        memory = self._memory.get(slot, np.zeros(0, LIVE_ORDER))
        return memory[memory["signed_size"] != 0]

    def _hold(self, slot: int, orders: Records) -> None:
        """In a table that they fill by a sixth at most, so that a search seldom takes a second step."""
        room = max(1 << (6 * len(orders)).bit_length(), ROOM_MIN)
        memory = self._memory[slot] = np.zeros(room, LIVE_ORDER)
        self.tables["orders"][slot], self.tables["room"][slot] = address_of(memory), room
        fill_table(address_of(self.tables[slot:]), address_of(orders), len(orders))

"""Where rows stand: the times and markets from which their labels start."""

import numpy as np

from warptape.kernels.array_types import Floats, Mask
from warptape.kernels.features.expression import ambient
from warptape.kernels.features.spec import FeatureSet
from warptape.kernels.native.jit import lean_kernel
from warptape.kernels.primitives import readings
from warptape.kernels.records import NO_TIME, Records
from warptape.research.labels.hours import CRYPTO, EXCHANGE, FOREX
from warptape.stream.rows import Rows

STAND = np.dtype([(name, "i8") for name in ("slot", "ts", "session", "market", "bar_ns", "is_on_its_event")])
"""`bar_ns` is 0 unless the row is a bar's."""
OPAQUE_STAND = np.dtype(f"V{STAND.itemsize}")  # NumPy copies records without fields many times as fast


class Stands:
    def __init__(self, features: FeatureSet, reads_others: bool) -> None:
        """If the rows' values read other symbols' ticks, they may reflect any event that has come."""
        self.columns = [ambient(readings.session), ambient(readings.in_utc_session)]
        """The first that the rows must have."""
        output = features.outputs[0]
        self._rules = bool(output.conflate_ns), features.grace_ns, reads_others, bool(output.bar_rule)
        self._is_forex = np.zeros(0, bool)

    def of(self, rows: Rows) -> Records:
        """Any thread may call."""
        is_forex = self._is_forex
        if new_names := rows.instruments.names[len(is_forex) :]:
            self._is_forex = is_forex = np.append(is_forex, ["/" in symbol for symbol, _ in new_names])
        stands = np.empty(len(rows), STAND)
        _place(stands, rows.header, rows.values, is_forex, rows.schema.closes_with_trade, *self._rules)
        return stands


@lean_kernel
def _place(
    stands: Records,
    header: Records,
    values: Floats,
    is_forex: Mask,
    closes_with_trade: bool,
    is_conflated: bool,
    grace_ns: int,
    reads_others: bool,
    has_bar_rule: bool,
) -> None:
    for at in range(len(header)):
        row, stand = header[at], stands[at]
        is_bar = row.bar_start != NO_TIME
        stand.slot, stand.session = row.instrument, values[at, 0]
        stand.market = (FOREX if is_forex[row.instrument] else CRYPTO) if values[at, 1] else EXCHANGE
        stand.bar_ns = row.ts - row.bar_start if is_bar and not closes_with_trade else 0
        if reads_others and (has_bar_rule or not is_bar):
            stand.ts = row.known_ts
        elif is_conflated:  # it is known by the grace after its interval's end
            stand.ts = max(row.seen_ts, row.known_ts - grace_ns)
        else:
            stand.ts = row.seen_ts
        stand.is_on_its_event = stand.ts == row.ts and stand.bar_ns == 0

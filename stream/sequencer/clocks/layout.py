"""The records of the other clocks."""

from typing import Any

import numpy as np

from warptape.kernels.native.addresses import integers, record_of
from warptape.kernels.native.jit import subroutine

CLOCKS = integers("sequencer", "clocks", "opens_s", "closes_s", "day_count")

# The hours in which an instrument has empty bars.
IN_REGULAR_HOURS, ALWAYS = range(MARKETS := 2)

CLOCK = np.dtype(
    [
        ("closes_by", "i8"),
        ("amount", "f8"),
        ("trade_triggers", "i8"),  # the trades that may close a bar
        ("is_filled", "i8"),
        ("fill_ts", "i8", (MARKETS,)),  # a time in the next interval to fill
        ("fill_end_ts", "i8", (MARKETS,)),  # and its end, or NEVER
        ("series", "i8"),  # the address of a SERIES for each instrument
        # A condition is a program of its own, which runs on one step at a time.
        *integers("triggers", "step", "result", "stages", "stage_count", "pool_steps_left", "books").descr,
    ]
)
"""One length of bar."""

SERIES = np.dtype(
    [
        ("start_ts", "i8"),  # of the open bar, or of the instrument's first event if bars are filled
        ("amount", "f8"),
        ("has_prices", "i4"),  # from a trade that may set them
        ("flags", "u2"),  # the ROUND_THE_CLOCK of its events
        ("is_off_grid", "u1"),
        ("is_forex", "u1"),
        ("values", "f8", (5,)),  # of the open bar, or the last close if bars are filled
    ]
)

clocks_at, clock_at, series_at = record_of(CLOCKS), record_of(CLOCK), record_of(SERIES)


@subroutine
def series_of(clock: Any, slot: int) -> Any:
    return series_at(clock.series, slot)

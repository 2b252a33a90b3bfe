"""The sequencer's records."""

import numpy as np

from warptape.kernels.addresses import record_of
from warptape.kernels.features.compiler import OUTPUTS_MAX

NEVER = np.iinfo(np.int64).max
NOBODY = -1

COUNTED = ("late_trade", "late_bar", "revised_bar", "time_ahead", "too_many_books")
LATE_TRADE, LATE_BAR, REVISED_BAR, TIME_AHEAD, TOO_MANY_BOOKS = range(len(COUNTED))
NO_FAULT = -1

DESK = np.dtype(
    [
        # What lasts from batch to batch.
        ("greatest_ts", "i8"),
        ("clock_ts", "i8"),  # nothing earlier is expected any more
        ("next_due_ts", "i8"),  # the earliest end of an open bar
        ("gap_until_ts", "i8"),
        ("book_count", "i8"),
        # The batch in hand.
        ("step_count", "i8"),
        ("row_counts", "i8", (OUTPUTS_MAX,)),
        ("new_book_count", "i8"),
        ("boundary", "i8"),  # numbers the groups of bars that close together
        ("counted", "i8", (len(COUNTED),)),
        # The second last looked up, which most events share with the one before.
        ("zone", "i8"),  # the index of its UTC offset
        ("second_start_ts", "i8"),
        ("second_end_ts", "i8"),
        ("local_s", "i8"),
        ("session", "i8"),
        # Settings.
        ("grace_ns", "i8"),
        ("session_start_s", "i8"),
        ("batch_max", "i8"),
        ("steps_max", "i8"),
        ("instrument_count", "i8"),
        ("output_count", "i8"),
        ("output_triggers", "i8", (OUTPUTS_MAX,)),
        ("length_count", "i8"),
        ("open_bars_max", "i8"),  # for one instrument and length: those that the grace keeps open
        # Addresses of arrays.
        ("steps", "i8"),
        ("row_indexes", "i8"),
        ("headers", "i8"),
        ("boundaries", "i8"),
        ("new_books", "i8"),
        ("zone_starts_s", "i8"),
        ("zone_offsets_s", "i8"),
        ("lengths", "i8"),
        ("due", "i8"),
        ("instruments", "i8"),
        ("series", "i8"),
        ("bars", "i8"),
    ]
)
LASTING = ("greatest_ts", "clock_ts", "next_due_ts", "gap_until_ts", "book_count")

INSTRUMENT = np.dtype(
    [
        ("gap_until_ts", "i8"),
        ("gap_outputs", "u2"),  # a bit for each output that has had no row since a gap
        ("flags", "u2"),  # CROSSED by its quote, and STALE_BOOK
        ("book_faults", "u2"),
        ("has_book", "u2"),
        ("seq", "i8", (OUTPUTS_MAX,)),
    ]
)

LENGTH = np.dtype(
    [
        ("length_ns", "i8"),
        ("latest_start_ts", "i8"),  # the interval last looked up, ...
        ("latest_due_ts", "i8"),
        ("latest_place", "i8"),  # ... and its place among an instrument's open bars
        ("is_used", "i4"),  # some feature or output needs its bars
        ("is_shared", "i4"),  # features look across symbols, so all bars of an interval close together
    ]
)

# What an instrument's bars are made of. The best that it has sent wins.
FROM_LONGER_BARS, FROM_SHORTER_BARS, FROM_SAME_BARS, FROM_TRADES = 1, 2, 3, 4

SERIES = np.dtype([("grade", "i8"), ("source_end_ts", "i8"), ("closed_ts", "i8")])
"""One instrument's bars of one length."""

OPEN_BAR = np.dtype(
    [
        ("due_ts", "i8"),  # the end of its interval
        ("start_ts", "i8"),
        ("end_ts", "i8"),
        ("first_ts", "i8"),  # of the prices that open and close it; NEVER while it has none
        ("last_ts", "i8"),
        ("next", "i4"),  # the next instrument with a bar in this interval
        ("flags", "u2"),  # the WARM_UP and ROUND_THE_CLOCK of its latest event
        ("is_whole", "u2"),  # the source sent it as it is
        ("values", "f8", (5,)),
    ]
)

DUE = np.dtype([("due_ts", "i8"), ("first", "i4"), ("last", "i4")])
"""The instruments with an open bar in one interval, in order of arrival."""

desk_at, instrument_at, length_at = record_of(DESK), record_of(INSTRUMENT), record_of(LENGTH)
series_at, open_bar_at, due_at = record_of(SERIES), record_of(OPEN_BAR), record_of(DUE)

"""The sequencer's records."""

from typing import Any

import numpy as np

from warptape.kernels.features.compiler import OUTPUTS_MAX
from warptape.kernels.native.addresses import record_of
from warptape.kernels.native.jit import subroutine

NEVER = np.iinfo(np.int64).max
NOBODY = -1
BOOKS_MAX = 8192

COUNTED = (
    *("late_trade", "late_bar", "revised_bar", "time_ahead", "too_many_books", "duplicate_trade"),
    *("unknown_order", "level_beside_orders", "bar_off_grid"),
)
LATE_TRADE, LATE_BAR, REVISED_BAR, TIME_AHEAD, TOO_MANY_BOOKS, DUPLICATE_TRADE = range(6)
UNKNOWN_ORDER, LEVEL_BESIDE_ORDERS, BAR_OFF_GRID = range(6, len(COUNTED))
NO_FAULT = -1

# An instrument's bars lie on one of these grids of intervals.
UTC_GRID, EXCHANGE_GRID, OWN_GRID = range(GRIDS := 3)

# Why a batch ended before its next record, besides the kinds of record that end one.
NO_SUCH_INSTRUMENT, NO_SUCH_KIND = -1, -2
GAP_ENDS = -3  # it is the first live event after a gap
BARS_LOST = -4  # it belongs in a bar that it can no longer enter
BOOK_UNKNOWN = -5  # it changes a book that has had no snapshot, or that does not agree with it
STAND_INS_BEGIN = -6
ORDERS_UNFIT = -7  # its instrument's table of orders must grow or shrink first
OLD_TIMES_BEGIN = -8  # it is the first, and so old that a time of 0 in the state would be ahead of it
CONDITION_UNREADY = -20  # a bar's condition needs memory for it
BATCH_FULL = 1  # as the other clocks say it; the engine sees 0

LASTING = np.dtype(
    [
        ("greatest_ts", "i8"),
        ("clock_ts", "i8"),  # nothing earlier is expected any more
        ("next_due_ts", "i8"),  # when the first open bar closes
        ("gap_open_until_ts", "i8"),  # a live event that is no earlier ends the gap; 0 if none is open
        ("idle_from_ts", "i8"),  # the clock before and after the latest silence that moved it
        ("idle_until_ts", "i8"),
        ("book_count", "i8"),
        ("triggers_seen", "i8"),
        ("trade_count", "i8"),  # of those with ids
        ("lengths_begun_ts", "i8", (OUTPUTS_MAX,)),  # a length that was added then lacks earlier trades
    ]
)
"""The part of the sequencer's state that lasts from batch to batch."""

SEQUENCER = np.dtype(
    [
        *LASTING.descr,
        # The batch in hand.
        ("step_count", "i8"),
        ("record_count", "i8"),  # of the events' records that it has consumed
        ("event_count", "i8"),  # of the market events among them
        ("last_kind", "i8"),  # of the record that ended it, if that needs the engine's attention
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
        ("first_session", "i8"),  # of all that were looked up
        ("last_session", "i8"),
        # Settings.
        ("grace_ns", "i8"),
        ("session_start_s", "i8"),
        ("batch_max", "i8"),
        ("steps_max", "i8"),
        ("instrument_count", "i8"),
        ("instruments_max", "i8"),
        ("output_count", "i8"),
        ("output_triggers", "i8", (OUTPUTS_MAX,)),
        ("doubt_flags", "i8", (OUTPUTS_MAX,)),  # all that an output's columns can have
        ("conflated_outputs", "i8"),  # a bit for each
        ("mixes_clocks", "i8"),  # an operator that steps on ticks reads bars
        ("length_count", "i8"),
        ("open_bars_max", "i8"),  # for one instrument, length and grid: those that the grace keeps open
        ("place_count", "i8"),  # the same for all lengths and grids
        ("clocks", "i8"),  # the address of the other clocks, or 0; then those of their kernels
        ("before_event", "i8"),
        ("after_event", "i8"),
        # Addresses of arrays.
        ("steps", "i8"),
        ("step_slots", "i8"),
        ("row_indexes", "i8"),
        ("headers", "i8"),
        ("boundaries", "i8"),
        ("book_faults", "i8"),
        ("new_books", "i8"),
        ("zone_starts_s", "i8"),
        ("zone_offsets_s", "i8"),
        ("month_starts", "i8"),
        ("opens_s", "i8"),
        ("lengths", "i8"),
        ("intervals", "i8"),
        ("due", "i8"),
        ("instruments", "i8"),
        ("series", "i8"),
        ("bars", "i8"),
        ("kept_ends", "i8"),
        ("traders", "i8"),
        ("kept_trades", "i8"),
        ("order_tables", "i8"),
    ]
)

INSTRUMENT = np.dtype(
    [
        ("reached_ts", "i8"),  # its greatest event time
        ("compared_ts", "i8"),  # the latest end of other symbols' bars that its features may have read
        ("next_end_ts", "i8"),  # the earliest of its series'
        ("gap_until_ts", "i8"),  # a bar that starts before it lacks trades
        ("gap_outputs", "u2"),  # a bit for each output that has had no row since a gap
        ("flags", "u2"),  # CROSSED by its quote, STALE_BOOK and HALTED
        ("book_faults", "u2"),
        ("has_book", "u1"),
        ("marks", "u1"),  # WATCHED, for its steps
        ("seq", "i8", (OUTPUTS_MAX,)),
        ("takes_stand_ins", "i8"),
        ("halt_ts", "i8", (2,)),  # in the places below
    ]
)
LAST_WORD = 0  # when a halt was last announced or ended
QUOTES_RESUME_FROM = 1  # from then on, a firm quote ends it

LENGTH = np.dtype(
    [(name, "i8") for name in ("length_ns", "counting", "is_used", "is_shared", "reads_ticks", "is_filled")]
)
"""The first fields of a `BarLength`."""

INTERVAL = np.dtype([(name, "i8") for name in ("start_ts", "end_ts", "due_ts", "number", "grid", "place")])
"""The one last looked up for a length and grid, with its place among an instrument's open bars."""

# What an instrument's bars are made of. The best that it has sent wins.
FROM_LONGER_BARS, FROM_SHORTER_BARS, FROM_SAME_BARS, FROM_TRADES = 1, 2, 3, 4

SERIES = np.dtype(
    [
        ("grade", "i4"),
        ("is_off_grid", "i4"),  # its vendor's bars end where they will
        ("source_end_ts", "i8"),
        ("closed_ts", "i8"),
        ("next_start_ts", "i8"),  # the interval whose end the instrument will pass next
        ("next_end_ts", "i8"),
        ("next_flags", "i8"),
        ("kept_end_ts", "i8"),  # the last that it passed, and how many it has
        ("end_count", "i8"),
    ]
)
"""One instrument's bars of one length."""

OPEN_BAR = np.dtype(
    [
        ("due_ts", "i8"),  # when the clock closes it, or 1 for 0; NO_TIME if it is not open
        ("start_ts", "i8"),
        ("end_ts", "i8"),
        ("first_ts", "i8"),  # of the prices that open and close it; NEVER while it has none
        ("last_ts", "i8"),
        ("next", "i4"),  # the next instrument with a bar in this interval
        ("flags", "u2"),  # the WARM_UP, ROUND_THE_CLOCK and DATED of its latest event, and any STAND_IN
        ("is_whole", "u2"),  # the source sent it as it is
        ("values", "f8", (5,)),
    ]
)

KEPT_END = np.dtype([("ts", "i8"), ("flags", "u4"), ("book_faults", "u4")])
"""The end of a bar that an instrument has passed, and its own flags then."""

TRADES_KEPT = 1 << 20
KEPT_TRADE = np.dtype(
    [
        ("ts", "i8"),
        ("identity", "i8"),
        ("earlier", "i8"),  # the number of its instrument's trade before it
        ("link", "i8"),  # that of the last in an earlier block, by which a search skips ahead
    ]
)

TRADER = np.dtype(
    [
        ("latest_ts", "i8"),
        ("identity_bits", "i8"),  # each trade of that time sets one
        ("last", "i8"),  # numbers of trades
        ("last_of_earlier_block", "i8"),
        ("last_late", "i8"),
        ("padding", "i8", (3,)),
    ]
)
"""Where an instrument's kept trades are."""

DUE = np.dtype([("due_ts", "i8"), ("first", "i4"), ("last", "i4")])
"""The instruments with an open bar in one interval, in order of arrival."""

sequencer_at, instrument_at, length_at = record_of(SEQUENCER), record_of(INSTRUMENT), record_of(LENGTH)
series_at, open_bar_at, due_at = record_of(SERIES), record_of(OPEN_BAR), record_of(DUE)
interval_at, kept_end_at = record_of(INTERVAL), record_of(KEPT_END)
kept_trade_at, trader_at = record_of(KEPT_TRADE), record_of(TRADER)


@subroutine
def series_of(sequencer: Any, slot: int, length: int) -> Any:
    return series_at(sequencer.series, slot * sequencer.length_count + length)


@subroutine
def open_bar_of(sequencer: Any, slot: int, place: int) -> Any:
    """The bars of one interval lie together, as trades keep to one interval for long."""
    return open_bar_at(sequencer.bars, place * sequencer.instruments_max + slot)


@subroutine
def kept_end_of(sequencer: Any, slot: int, length: int, place: int) -> Any:
    return kept_end_at(
        sequencer.kept_ends, (slot * sequencer.length_count + length) * sequencer.open_bars_max + place
    )

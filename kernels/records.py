"""The three fixed records: what sources write, what kernels run, and what heads a row.

Times are int64 nanoseconds since 1970 UTC. A missing price or size is NaN.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Records = NDArray[Any]
"""A one-dimensional array of one of the layouts below."""

SECOND_NS = 1_000_000_000
NO_TIME = 0
"""The `received_ts` of a source that does not say when its events arrived."""
TIME_MAX_NS = 4_102_444_800 * SECOND_NS
"""The year 2100. Sources reject event times that are not between 1970 and this."""
TIME_MIN_NS = -5_049_129_600 * SECOND_NS
"""The year 1810, from which tables may have times. The span between any two then fits an int64."""

EVENT = np.dtype(
    [
        ("ts", "i8"),  # event time; a bar's end
        ("received_ts", "i8"),
        ("instrument", "i4"),  # slot in `Instruments`
        ("kind", "u1"),
        ("side", "i1"),  # +1 a buyer's trade or a bid level, -1 a seller's or an ask level, 0 unknown
        ("flags", "u2"),
        ("detail", "i8"),  # by kind: use its names, below
        ("values", "f8", (5,)),  # by kind, below; the rest are ignored
    ]
)

# Kinds of event. Checkpoints and the events topic hold these numbers, whose order means nothing.
TRADE = 1
QUOTE = 2  # both values of an empty side are NaN
BAR = 3
LEVEL = 4  # size 0 deletes the level, and side 0 changes nothing (an empty snapshot)
CLOCK = 5  # `ts` is the time that a silent feed has reached; the grace is still taken from it
END = 6  # the input is over: close the open bars
GAP = 7  # events were lost up to here: what they would have moved is in doubt, and books are stale
RESET = 8  # forget an instrument's features and model state, as after a split, and flag its next rows
REPAIR = 9  # the sum of all the trades that an instrument has lost in this session, from the vendor's bars
BANDS = 10  # the prices between which a stock may trade, which are NaN if it has none
IMBALANCE = 11  # of the orders that wait for an auction
STATUS_GAP = 12  # bands, imbalances and word of halts were lost up to `ts`, but nothing else
ORDER = 13  # news of one order. The ENDS_MESSAGE of a book's orders is the end of an event at its venue
CELL = 14  # one extra column of the table's row whose event follows


class Kind(NamedTuple):
    is_known: bool = True
    is_market: bool = False  # it is news of one instrument, and is counted and timed
    is_in_parts: bool = False  # the records up to an ENDS_MESSAGE make one event
    tells_time: bool = False  # it moves the clock, if its time is believed
    ends_batch: bool = False  # the engine must act on it before the next record
    tie_rank: int = 2  # 0 to 3: among sources' events of one time, what ends then or causes others is first


_KINDS = {
    TRADE: Kind(is_market=True, tells_time=True, tie_rank=1),
    QUOTE: Kind(is_market=True, tells_time=True),
    BAR: Kind(is_market=True, tells_time=True, tie_rank=0),
    LEVEL: Kind(is_market=True, tells_time=True, is_in_parts=True),
    CLOCK: Kind(tells_time=True),
    END: Kind(tells_time=True, ends_batch=True),
    GAP: Kind(ends_batch=True),
    RESET: Kind(ends_batch=True),
    REPAIR: Kind(ends_batch=True),
    BANDS: Kind(is_market=True, tells_time=True),
    IMBALANCE: Kind(is_market=True, tells_time=True),
    STATUS_GAP: Kind(ends_batch=True),
    ORDER: Kind(is_market=True, tells_time=True),
    CELL: Kind(is_market=True, tells_time=True, is_in_parts=True),
}
KINDS = np.array(
    [_KINDS.get(kind, Kind(is_known=False)) for kind in range(256)],
    [(name, "?" if held is bool else "u1") for name, held in Kind.__annotations__.items()],
)
"""The same table for kernels and NumPy, with a row for every byte: `KINDS[event.kind].is_market`."""

# Places in `values`.
PRICE, SIZE = range(2)  # of a trade, a level or an order
ACTION = 2  # of an order: one of those below
CODES = 3  # of a trade: its exchange and conditions, as `trade_codes` packs them, or NaN
BID, BID_SIZE, ASK, ASK_SIZE = range(4)
OPEN, HIGH, LOW, CLOSE, VOLUME = range(5)
LIMIT_UP, LIMIT_DOWN = range(2)
UNPAIRED, PAIRED, CLEARING_PRICE, AUCTION_S = range(4)  # the last is in seconds after local midnight
CELL_VALUE, COLUMN_KEY = range(2)
IDLE_FROM, IDLE_UNTIL = range(2)  # of a relayed CLOCK, in ns before its `ts`
MEAN_PRICE = 0  # of a repair, by volume. It also has HIGH, LOW and VOLUME

# Actions. A modification gives the order's new price and size, and the others the size that they concern.
NO_CHANGE = 0  # the record is there for its flags
ADD = 1
RESTORE = 2  # a snapshot's order, which is no flow. The first of a run empties the book
MODIFY = 3
CANCEL = 4
DELETE = 5  # cancel all that is left
EXECUTE = 6
FILL = 7  # the order has traded, and a later cancellation or modification takes that size off the book

# The names of `detail`, as in `event[BAR_START_TS]`.
BAR_START_TS = "detail"
TRADE_IDENTITY = "detail"  # a hash of its exchange, facility and id, or 0
ORDER_ID = "detail"
IS_TIME_BORROWED = "detail"  # of a level that came without a time, and whose WILD_TIME is no fault
IS_BAR_END = "detail"  # of a CLOCK that stands for another symbol's bar
LOST_UNTIL_TS = "detail"  # of a gap: the loss is known to have lasted until then, or 0
REPAIRED_FROM_TS = "detail"  # of a repair: it makes good every loss from then to its `ts`

ROW_KIND = "side"  # of a cell: the kind of its row's event

ALL_INSTRUMENTS = -1
"""The `instrument` of CLOCK and END, and of a GAP in the whole feed."""
UNSEEN_INSTRUMENTS = -2
"""That of a GAP in all the instruments that have had no record of their own yet."""

# Flags of an event.
ADDS_VOLUME = 1 << 0
SETS_LAST = 1 << 1  # also a bar's open and close
SETS_HIGH_LOW = 1 << 2
REGULAR_TRADE = ADDS_VOLUME | SETS_LAST | SETS_HIGH_LOW
EXTENDED_HOURS = 1 << 3  # SETS_LAST and SETS_HIGH_LOW hold only outside regular hours
STARTS_SNAPSHOT = 1 << 4  # empty the book before this level or order
ENDS_MESSAGE = 1 << 5  # the last level of a book message, which counts as one event
ROUND_THE_CLOCK = 1 << 6  # crypto and forex: sessions are UTC days
WARM_UP = 1 << 7  # history: it moves features but emits no row
WILD_TIME = 1 << 8  # the source doubts `ts`, so it must not move the clock
DATED = 1 << 9  # its time was written as a date; or, for a bar of a day or longer, as some zone's midnight
STAND_IN = 1 << 10  # a vendor's bar in place of lost trades; or a GAP that such bars follow and cover
UNCONFIRMED = 1 << 11  # of a CLOCK: the silence may be a stall, so the bars that it closes may be short
RELAYED = (
    1 << 12
)  # of a CLOCK: it passes on a router's clock, with the latest silence as IDLE_FROM and IDLE_UNTIL
ONLY_TRADES = ADDS_VOLUME  # of a GAP: quotes and books are whole
IN_UTC_DAYS = ROUND_THE_CLOCK | DATED
VOUCHED = 1 << 13  # the source believes `ts`, even if the clock that stamped its arrival is far behind
ENDS_GAP = 1 << 14  # of a relayed CLOCK: it stands for the first live event after a gap

# Flags of a quote, of bands or of a cell, in the bits that trades use.
UNFIT = ADDS_VOLUME  # nobody can trade at this quote
HALTS = SETS_LAST
RESUMES = SETS_HIGH_LOW
AFTER_LOSS = (
    ADDS_VOLUME  # of an order: its book has missed some before it, even if STARTS_SNAPSHOT empties it
)
ONLY_FLOW = SETS_LAST  # of an order: the levels that follow it give the book, and end its event
ENDS_BARS_ROW = ADDS_VOLUME  # of a cell: the last of a bar's row

EASTMOST_NS = 13 * 3600 * SECOND_NS
"""Midnight in any market's zone, plus this, falls on its own date in UTC."""

STEP = np.dtype(
    [
        ("ts", "i8"),
        ("instrument", "i4"),
        ("session", "i4"),  # the session's date, in days since 1970
        ("day_s", "i4"),  # `ts`, or a bar's start, as seconds on the wall clock since that date's midnight
        ("trigger", "u2"),  # the index of its class's bit in a mask of triggers
        ("marks", "u1"),
        ("place", "u1"),  # where a bar's end keeps the values of tick features; or how a level changes
        ("values", "f8", (5,)),  # as in the event, and those below
    ]
)
# Further values of a step.
LENGTH_INDEX = 0  # of a bar's end, which has no others
SIDE = 2  # of a trade or a level
SNAPSHOT_STARTS = 3  # of a level that is SET: 1 where a snapshot starts
EXECUTED_SIZE = 3  # of any other level, whose SIZE is what it gains
LATENESS_NS = 4  # of a tick: how far it is behind its instrument's greatest time

# How a level changes. All but the first are of a book of orders.
SET, EMPTIED, JOINED, RESTORED, RESIZED, LEFT = range(6)
UNMOVED = 6  # the book lacks the order, so the step tells only of flow
DROPPED = 7  # the book had the order wrong, so it leaves with no flow

# Marks of a step.
OF_LEVEL = 1  # it changes a book. Features see only a message's last level
OF_BAR = 2  # it stands just before `ts`, which is the bar's end
OVERTAKEN = 4  # the instrument has had an event at or after that end, so tick features are read from `place`
UTC_SESSION = 8  # its session is a UTC day, as for crypto and forex
WATCHED = 16  # its instrument has doubts, so the back end must say which operators it passes by
INCOMPLETE = 32  # its bar or book lacks events
WITH_STAND_IN = 64  # its bar is partly made of a vendor's
IN_HALT = 128  # of a tick
NO_PLACE = 255

ROW = np.dtype(
    [
        ("ts", "i8"),
        ("received_ts", "i8"),
        ("bar_start", "i8"),  # NO_TIME unless a bar caused the row
        ("known_ts", "i8"),  # the greatest event time of any instrument when the row was made
        ("seen_ts", "i8"),  # of the latest event that its values may reflect; `ts`, unless it is late
        ("seq", "i8"),
        ("instrument", "i4"),
        ("flags", "u4"),
    ]
)

FROM_EPOCH = 1
"""The `bar_start` of a bar that starts at 0, which would pass for NO_TIME. It is published as 0."""

# Flags of a row, which docs/flags.md explains. Their values are part of the published format.
AFTER_GAP = 1
LATE = 2
CROSSED = 4
STALE_BOOK = 8
BOOK_OVERFLOW = 16
WINDOW_OVERFLOW = 32
PARTIAL_SESSION = 64
PARTIAL_TOTAL = 128
REPAIRED = 256
HALTED = 512

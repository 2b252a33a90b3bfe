"""The classes of step. Each has a bit, and a set of triggers is a 64-bit mask of them.

A step's `trigger` is the index of its class's bit, so it is in a set if `mask >> step.trigger & 1`.
Masks are hashed into every published `feature_set` and checkpoint, so no class may change its bit.
"""

from typing import Literal

from warptape.kernels.records import ADDS_VOLUME, SETS_LAST

Trigger = Literal["event", "trade", "quote", "book", "bar", "status"]

# A trade's class is 1 << (its ADDS_VOLUME and SETS_LAST flags).
ANY_TRADE = 0b1111
VOLUME_TRADE = 1 << ADDS_VOLUME | 1 << (ADDS_VOLUME | SETS_LAST)
LAST_TRADE = 1 << SETS_LAST | 1 << (ADDS_VOLUME | SETS_LAST)
QUOTE_EVENT = 1 << 4
BOOK_MESSAGE = 1 << 5  # the last level of a message
TOP_OF_BOOK = QUOTE_EVENT | BOOK_MESSAGE
PRICE_BANDS = 1 << 32  # they may also begin or end a halt
HALT_CHANGE = 1 << 33  # a quote or a trade is about to show that a halt has begun or ended
AUCTION_IMBALANCE = 1 << 34
ANY_STATUS = PRICE_BANDS | HALT_CHANGE | AUCTION_IMBALANCE
ROW_CELL = 1 << 36  # of an extra column. Features see it with the step that ends its row
BARS_LAST_CELL = 1 << 37  # it ends a row, as the bar itself may close later or only be part of one
ANY_CELL = ROW_CELL | BARS_LAST_CELL
ANY_TICK = ANY_TRADE | TOP_OF_BOOK | ANY_STATUS | ANY_CELL
BAR_END = 1 << 6  # an instrument's time is about to reach the end of a bar that may close later

# These three repeat, shifted, for each length of bar.
BUILT_BAR = 1 << 7  # a bar closes, made of trades or shorter bars
TAKEN_BAR = 1 << 8  # a bar closes that the source sent whole
PASSED_BAR = 1 << 9  # a source's bar arrives and closes nothing
BAR_CLASSES = 3
BAR_LENGTHS_MAX = 8
ANY_BAR = (BUILT_BAR << BAR_CLASSES * BAR_LENGTHS_MAX) - BUILT_BAR

# Bits 38 to 62 are free for new classes.
NO_TRIGGER = 63
"""The `trigger` of a level that does not end its message. No mask has it, so no feature sees the step."""
EVERY_STEP = (1 << NO_TRIGGER) - 1


def bar_close(length_index: int) -> int:
    return (BUILT_BAR | TAKEN_BAR) << BAR_CLASSES * length_index


def built_bar(length_index: int) -> int:
    return BUILT_BAR << BAR_CLASSES * length_index


def trigger_mask(on: Trigger, length_index: int) -> int:
    source_bars = (TAKEN_BAR | PASSED_BAR) << BAR_CLASSES * length_index
    return {
        "event": ANY_TRADE | TOP_OF_BOOK | source_bars,
        "trade": ANY_TRADE,
        "quote": QUOTE_EVENT,
        "book": BOOK_MESSAGE,
        "bar": bar_close(length_index),
        "status": ANY_STATUS,
    }[on]

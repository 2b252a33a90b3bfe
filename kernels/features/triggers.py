"""The classes of step. A step has the bit of one class, and a set of triggers is a mask of them."""

from warptape.kernels.features.spec import Trigger
from warptape.kernels.records import ADDS_VOLUME, SETS_LAST

# A trade's class is 1 << (its ADDS_VOLUME and SETS_LAST flags).
ANY_TRADE = 0b1111
VOLUME_TRADE = 1 << ADDS_VOLUME | 1 << (ADDS_VOLUME | SETS_LAST)
LAST_TRADE = 1 << SETS_LAST | 1 << (ADDS_VOLUME | SETS_LAST)
QUOTE_EVENT = 1 << 4
BOOK_MESSAGE = 1 << 5  # the last level of a message
BOOK_LEVEL = 1 << 6  # any other level, which no feature sees
TOP_OF_BOOK = QUOTE_EVENT | BOOK_MESSAGE

# These three repeat, shifted, for each length of bar.
BUILT_BAR = 1 << 7  # a bar closes, made of trades or shorter bars
TAKEN_BAR = 1 << 8  # a bar closes that the source sent whole
PASSED_BAR = 1 << 9  # a source's bar arrives and closes nothing
BAR_CLASSES = 3
BAR_LENGTHS_MAX = 8

EVERY_STEP = (1 << 31) - 1 - BOOK_LEVEL
UTC_SESSION = 1 << 31
"""Not a class: set beside it for crypto and forex."""


def bar_close(length_index: int) -> int:
    return (BUILT_BAR | TAKEN_BAR) << BAR_CLASSES * length_index


def trigger_mask(on: Trigger, length_index: int) -> int:
    source_bars = (TAKEN_BAR | PASSED_BAR) << BAR_CLASSES * length_index
    return {
        "event": ANY_TRADE | TOP_OF_BOOK | source_bars,
        "trade": ANY_TRADE,
        "quote": QUOTE_EVENT,
        "book": BOOK_MESSAGE,
        "bar": bar_close(length_index),
    }[on]

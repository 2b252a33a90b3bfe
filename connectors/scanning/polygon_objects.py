"""The hot loop: checking one Polygon event's syntax and noting where its values are.

The vendor writes no spaces, short keys and simple values. A member of that usual form costs one
word's comparison and one vector's. Any other is passed by the whole grammar.
"""

from typing import Any

import numpy as np

from warptape.connectors.scanning.compiling import called, inlined
from warptape.connectors.scanning.machine import address_of, byte_at, digit_run, plain_run, word_at, word_of
from warptape.connectors.scanning.polygon_layouts import (
    KEY_MULTIPLIER,
    KEY_NUMBERS,
    KEY_SHIFT,
    KEY_WORDS,
    OTHER_KEY,
)
from warptape.connectors.scanning.syntax import (
    CLOSE_ARRAY,
    CLOSE_OBJECT,
    COLON,
    COMMA,
    NOT_PLAIN,
    OPEN_ARRAY,
    OPEN_OBJECT,
    POINT,
    QUOTE_MARK,
    ZERO,
    first_bytes,
    key_end,
    skip_spaces,
    string_end,
    value_end,
)

_KEY_CLOSE = np.uint64(word_of(b'":'))
_KEY_BYTES_MAX = len('"trfi"')
_NO_VALUE = 0


@inlined
def find_values(at: int, work: Any, vetted: bool) -> int:
    """Fill `work.starts` for the object at `at`, and give its end or NOT_PLAIN."""
    starts, null = work.starts, address_of(work.null)
    for key in range(len(starts)):
        starts[key] = null
    value, word = (
        _NO_VALUE,
        word_at(at) ^ np.uint64(OPEN_OBJECT ^ COMMA),
    )  # as if after a comma, like the rest
    while True:
        key, length = _usual_key(word)
        if key != OTHER_KEY:
            value = at + length
        elif byte_at(at) == CLOSE_OBJECT:
            return at + 1
        else:
            key, value, at = _any_key(at, value, vetted)
            if value == _NO_VALUE:
                return at
        at = _usual_value_end(value)
        if at == NOT_PLAIN:
            value = skip_spaces(value)
            at = value_end(value, vetted)
            if at == NOT_PLAIN:
                return NOT_PLAIN
        starts[key], word = value, word_at(at)


@inlined
def _usual_key(word: Any) -> tuple[Any, int]:
    """The number and length of a known `,"key":`.

    Branching on the length, which the processor foresees, is quicker than waiting for a count.
    """
    for length in range(5, 9):
        if word >> np.uint64(8 * length - 16) & np.uint64(0xFFFF) == _KEY_CLOSE:
            return _key_number(first_bytes(word, length)), length
    return np.uint8(OTHER_KEY), 0


@inlined
def _usual_value_end(at: int) -> int:
    """Passes a short number, string or list of whole numbers.

    It may stop within a longer number. No usual key follows then, so `_any_key` reads it again.
    """
    first = byte_at(at)
    if ZERO <= first <= ZERO + 9:
        at = _whole_number_end(at)
        digits = digit_run(at + 1) if byte_at(at) == POINT else 0
        return at + 1 + digits if digits else at
    if first == QUOTE_MARK:
        at += 1 + plain_run(at + 1)
        return at + 1 if byte_at(at) == QUOTE_MARK else NOT_PLAIN
    while first == OPEN_ARRAY and ZERO <= byte_at(at + 1) <= ZERO + 9:
        at = _whole_number_end(at + 1)
        if byte_at(at) != COMMA:
            return at + 1 if byte_at(at) == CLOSE_ARRAY else NOT_PLAIN
    return NOT_PLAIN


@inlined
def _whole_number_end(at: int) -> int:
    return at + 1 if byte_at(at) == ZERO else at + digit_run(at)


@called
def _any_key(at: int, last_value: int, vetted: bool) -> tuple[Any, int, int]:
    """The next key's number and the address of its value; or _NO_VALUE, and the object's end or NOT_PLAIN."""
    other = np.uint8(OTHER_KEY)
    at = at + 1 if last_value == _NO_VALUE else value_end(last_value, vetted)
    if at == NOT_PLAIN:
        return other, _NO_VALUE, NOT_PLAIN
    at = skip_spaces(at)
    if byte_at(at) == CLOSE_OBJECT:
        return other, _NO_VALUE, at + 1
    if last_value != _NO_VALUE:
        if byte_at(at) != COMMA:
            return other, _NO_VALUE, NOT_PLAIN
        at = skip_spaces(at + 1)
    value = key_end(at, vetted)
    if value == NOT_PLAIN:
        return other, _NO_VALUE, NOT_PLAIN
    length = string_end(at, vetted) - at
    if length > _KEY_BYTES_MAX:
        return other, value, at
    key = first_bytes(word_at(at), length) << np.uint64(8)
    return _key_number(np.uint64(COMMA) | key | np.uint64(COLON << 8 * (length + 1))), value, at


@inlined
def _key_number(word: Any) -> Any:
    place = word * KEY_MULTIPLIER >> KEY_SHIFT
    return KEY_NUMBERS[place] if KEY_WORDS[place] == word else np.uint8(OTHER_KEY)

"""The kernel that turns lines of Polygon frames into records. A frame is written whole or not at all."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from warptape.connectors.scanning.machine import address_of, byte_at
from warptape.connectors.scanning.names import INDEX
from warptape.connectors.scanning.polygon_events import REASONS, UNKNOWN_EVENT, write_event
from warptape.connectors.scanning.polygon_layouts import KEYS
from warptape.connectors.scanning.polygon_objects import find_values
from warptape.connectors.scanning.syntax import (
    CLOSE_ARRAY,
    COMMA,
    FRAME_BYTES_MAX,
    LINE_END,
    NOT_PLAIN,
    OPEN_ARRAY,
    OPEN_OBJECT,
    skip_spaces,
    value_end,
)
from warptape.kernels.jit import lean_kernel, subroutine
from warptape.kernels.records import NO_TIME, Records

WORK = np.dtype(
    [
        ("starts", "i8", (len(KEYS),)),  # of the values of the event in hand
        ("null", "u1", (32,)),  # the text that absent keys point at
        ("rejected", "i8", (len(REASONS),)),  # in the frame in hand
        ("condition_effects", "u2", (256,)),
        ("index", INDEX),
    ],
    align=True,
)

# Why the kernel stopped. Only DONE and REJECTED have passed the frame in hand.
DONE, REJECTED, NO_ROOM, NEW_NAMES, ASK_ORJSON = range(5)


@lean_kernel
def scan_frames(
    text: bytes,
    offset: int,
    end: int,
    vetted: bool,
    received_ts: NDArray[np.int64],
    line: int,
    works: Records,
    names: Records,
    events: Records,
    written: int,
) -> tuple[int, int, int, int]:
    """Scan the lines of `text[offset:end]`. Gives why it stopped, and the new offset, line and written.

    `received_ts` is by line; lines beyond it have no arrival time.
    """
    base, work, stop = address_of(text), works[0], DONE
    last_name = work.index.last
    while offset < end and stop == DONE:
        arrival = received_ts[line] if line < len(received_ts) else NO_TIME
        stop, at, total = _scan_frame(base + offset, vetted, arrival, work, names, events, written)
        if work.index.last != last_name:
            stop = NEW_NAMES if stop <= REJECTED else stop
        if stop <= REJECTED:
            offset, line, written = at - base + 1, line + 1, total
    return stop, offset, line, written


@subroutine
def _scan_frame(
    start: int, vetted: bool, arrival: int, work: Any, names: Records, events: Records, written: int
) -> tuple[int, int, int]:
    """Scan an array of events, one bare event or a blank line, up to its line end."""
    stop, at = DONE, skip_spaces(start)
    is_array = byte_at(at) == OPEN_ARRAY
    at = skip_spaces(at + is_array)
    has_more = byte_at(at) != (CLOSE_ARRAY if is_array else LINE_END)
    while has_more:
        is_object = byte_at(at) == OPEN_OBJECT
        at = find_values(at, work, vetted) if is_object else value_end(at, vetted)
        if at == NOT_PLAIN or at - start > FRAME_BYTES_MAX:
            return ASK_ORJSON, at, written
        if written == len(events):
            return NO_ROOM, at, written
        count = write_event(work, names, events, written, arrival, vetted) if is_object else UNKNOWN_EVENT
        if count < 0:
            stop = REJECTED
            work.rejected[count] += 1
        elif written + count > len(events):
            return NO_ROOM, at, written
        else:
            written += count
        at = skip_spaces(at)
        has_more = is_array and byte_at(at) == COMMA
        at = skip_spaces(at + has_more)
    if is_array:
        if byte_at(at) != CLOSE_ARRAY:
            return ASK_ORJSON, at, written
        at = skip_spaces(at + 1)
    return stop if byte_at(at) == LINE_END and at - start <= FRAME_BYTES_MAX else ASK_ORJSON, at, written

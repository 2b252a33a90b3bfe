"""Where an event ends. Most are one record, but a book's message has a record for each level."""

from typing import Any

from warptape.kernels.native.jit import kernel, subroutine
from warptape.kernels.records import ENDS_MESSAGE, KINDS, Records


@subroutine
def is_mid_message(event: Any) -> bool:
    return bool(KINDS[event.kind].is_in_parts and not event.flags & ENDS_MESSAGE)


@subroutine
def is_whole_event(event: Any) -> bool:
    """Whether the record is a market event, or the last part of one."""
    return bool(KINDS[event.kind].is_market and not is_mid_message(event))


@kernel
def message_end(events: Records, start: int) -> int:
    """The place after the message that goes on at `start`: beyond the events, if it is unfinished."""
    for at in range(start, len(events)):
        if not is_mid_message(events[at]):
            return at + 1
    return len(events) + 1

"""Groups rows of levels into book messages."""

from collections.abc import Iterable

import numpy as np

from warptape.connectors.files.reading import Blocks, join, pick
from warptape.kernels.records import ENDS_MESSAGE, NO_TIME, STARTS_SNAPSHOT, Records

MESSAGE_LEVELS_MAX = 2_000_000


def arrival(levels: Records) -> Records:
    """What orders levels: a book is only right if its changes are applied as they came."""
    return np.where(levels["received_ts"] == NO_TIME, levels["ts"], levels["received_ts"])


def whole_messages(blocks: Iterable[Records], refusal: Exception) -> Blocks:
    """Rows that share an instrument and a time are one message. Each snapshot message replaces the book."""
    held: list[Records] = []
    for block in blocks:
        if not len(block):
            continue
        times = arrival(block)
        earlier = np.flatnonzero(times != times[-1])
        cut = earlier[-1] + 1 if len(earlier) else 0
        if cut or (held and arrival(held[-1][-1:])[0] != times[0]):
            yield _marked(join([*held, block[:cut]]))
            held = []
        held.append(block[cut:])
        if sum(map(len, held)) > MESSAGE_LEVELS_MAX:
            raise refusal
    if held:
        yield _marked(join(held))


def _marked(levels: Records) -> Records:
    times = arrival(levels)
    is_later = times[1:] != times[:-1]
    if (_changes(levels["instrument"]) & ~is_later).any():
        levels = _side_by_side(levels, is_later)
    flags = levels["flags"].copy()
    in_snapshot = (flags & STARTS_SNAPSHOT) != 0
    # The levels of a snapshot arrive together, but may each bear the time of their last change.
    breaks = is_later | _changes(levels["instrument"]) | _changes(in_snapshot)
    breaks |= _changes(levels["ts"]) & ~in_snapshot[1:]
    flags[:-1] |= breaks * np.uint16(ENDS_MESSAGE)
    flags[-1] |= ENDS_MESSAGE
    flags[1:] &= ~(~breaks * np.uint16(STARTS_SNAPSHOT))
    levels["flags"] = flags
    return levels


def _side_by_side(levels: Records, is_later: Records) -> Records:
    """Bring together each instrument's rows of one instant, at the place of its first."""
    instants = np.concatenate([[0], is_later.cumsum()])
    _, firsts, groups = np.unique(
        instants << 32 | levels["instrument"], return_index=True, return_inverse=True
    )
    return pick(levels, np.argsort(firsts[groups], kind="stable"))


def _changes(values: Records) -> Records:
    return values[1:] != values[:-1]

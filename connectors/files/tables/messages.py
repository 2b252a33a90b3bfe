"""Rows of levels, grouped into the messages of a book."""

from collections.abc import Iterable

import numpy as np

from warptape.connectors.files.reading import Blocks, arrival, join, pick
from warptape.kernels.errors import WarptapeError
from warptape.kernels.native.jit import kernel, subroutine
from warptape.kernels.records import ENDS_MESSAGE, STARTS_SNAPSHOT, Records

MESSAGE_LEVELS_MAX = 2_000_000


def whole_messages(blocks: Iterable[Records], where: str) -> Blocks:
    """Rows that share an instrument and a time are one message. Each snapshot message replaces the book."""
    held: list[Records] = []
    for block in filter(len, blocks):
        first, last = _outer_instants(block)
        if held and arrival(held[-1][-1:]) == arrival(block[:1]):
            held.append(block[:first])
            block = block[first:]
            last = max(last - first, 0)
        if len(block):
            if held:
                yield _marked(join(held))
            if last:
                yield _marked(block[:last])
            held = [block[last:]]
        if sum(map(len, held)) > MESSAGE_LEVELS_MAX:
            raise WarptapeError(f"{where}: more than {MESSAGE_LEVELS_MAX:,} levels share one time")
    if held:
        yield _marked(join(held))


def _marked(levels: Records) -> Records:
    if _are_interleaved(levels):
        # Bring together each instrument's rows of one instant, at the place of its first.
        instants = (np.diff(arrival(levels), prepend=0) != 0).cumsum() << 32 | levels["instrument"]
        _, firsts, groups = np.unique(instants, return_index=True, return_inverse=True)
        levels = pick(levels, np.argsort(firsts[groups], kind="stable"))
    _mark(levels)
    return levels


@subroutine
def _arrive_together(one: Records, other: Records) -> bool:
    return bool((one["received_ts"] or one["ts"]) == (other["received_ts"] or other["ts"]))


@kernel
def _outer_instants(levels: Records) -> tuple[int, int]:
    """Where the rows end that arrived with the first, and where those start that arrived with the last."""
    end = 1
    start = len(levels) - 1
    while end < len(levels) and _arrive_together(levels[0], levels[end]):
        end += 1
    while start and _arrive_together(levels[start - 1], levels[start]):
        start -= 1
    return end, start


@kernel
def _are_interleaved(levels: Records) -> bool:
    for at in range(1, len(levels)):
        before, level = levels[at - 1], levels[at]
        if before["instrument"] != level["instrument"] and _arrive_together(before, level):
            return True
    return False


@kernel
def _mark(levels: Records) -> None:
    """The levels of a snapshot arrive together, but may each bear the time of their last change."""
    levels[-1]["flags"] |= ENDS_MESSAGE
    for at in range(len(levels) - 1, 0, -1):
        before, level = levels[at - 1], levels[at]
        in_snapshot = level["flags"] & STARTS_SNAPSHOT
        if (
            _arrive_together(before, level)
            and before["instrument"] == level["instrument"]
            and before["flags"] & STARTS_SNAPSHOT == in_snapshot
            and (in_snapshot or before["ts"] == level["ts"])
        ):
            level["flags"] ^= in_snapshot
        else:
            before["flags"] |= ENDS_MESSAGE

"""The order in which a batch's steps are run, which is free between instruments.

A large program's state for a whole market fits no cache. With an instrument's steps together, its state is
fetched once for all of them.
"""

from warptape.kernels.native.addresses import ints_at
from warptape.kernels.native.jit import rare_subroutine

GROUPS = 4096
"""Beyond this many instruments, several share a group."""
STEPS_MIN = 2048
STATE_BYTES_MIN = 4096
"""Of one instrument. With less, the sort would cost more than it saves."""
CACHE_BYTES = 8 << 20
BUSIEST_SHARE_MAX = 1 / 64
"""A busy instrument's state is in the cache anyway, and its steps in a row would wait for each other."""


@rare_subroutine
def group_steps(
    slots_address: int, step_count: int, state_bytes: int, starts_address: int, order_address: int
) -> bool:
    """Write the steps' indexes in order of their groups. False if they should be run as they are."""
    slots, starts, order = ints_at(slots_address), ints_at(starts_address), ints_at(order_address)
    for group in range(GROUPS):
        starts[group] = 0
    for index in range(step_count):
        starts[slots[index] & GROUPS - 1] += 1
    start = group_count = busiest = 0
    for group in range(GROUPS):
        count = starts[group]
        starts[group] = start
        start += count
        group_count += count > 0
        busiest = max(busiest, count)
    if group_count * state_bytes < CACHE_BYTES or busiest > BUSIEST_SHARE_MAX * step_count:
        return False
    for index in range(step_count):
        group = slots[index] & GROUPS - 1
        order[starts[group]] = index
        starts[group] += 1
    return True

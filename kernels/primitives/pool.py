"""Memory that kernels take and give back, in blocks whose sizes are powers of two.

A pool is an array of floats: the offset of its unused end, the heads of its free lists, then the blocks.
A free block's first word is the offset of the next. `warptape.kernels.pools` sees to it that there is room.
Results never depend on where a block lies, so threads may come in any order.
"""

from warptape.kernels.primitives.portable import (
    IN_USE,
    Pointer,
    add_atomically,
    claim,
    portable,
    swap_atomically,
    thread_id,
)

UNUSED_FROM = 0
SIZES_MAX = 32
LISTS_PER_SIZE = 64
"""So that threads seldom want the same list at once."""
HEADER_WORDS = 8 + SIZES_MAX * LISTS_PER_SIZE


@portable
def free_list(words: int, thread: int) -> int:
    size_class, size = 0, 1
    while size < words:
        size_class, size = size_class + 1, size * 2
    return 8 + size_class * LISTS_PER_SIZE + thread % LISTS_PER_SIZE


@portable
def take_block(pool: Pointer, words: int) -> float:
    """The offset of a free block, or of a new one if the list is empty or in use."""
    head = free_list(words, thread_id())
    block = claim(pool, head)
    if block != IN_USE:
        swap_atomically(pool, head, swap_atomically(pool, int(block), 0.0) if block > 0.0 else 0.0)
    return block if block > 0.0 else add_atomically(pool, UNUSED_FROM, float(words))


@portable
def give_back_block(pool: Pointer, block: float, words: int) -> None:
    thread, first = thread_id(), IN_USE
    while first == IN_USE:
        head = free_list(words, thread)
        first = claim(pool, head)
        if first != IN_USE:
            swap_atomically(pool, int(block), first)
            swap_atomically(pool, head, block)
        thread += 1

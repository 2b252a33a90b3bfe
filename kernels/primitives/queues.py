"""A queue of items in order of time, whose memory follows its length.

An item is a few floats, of which the first is its instant. The items lie in a ring: at first the owner's
own small buffer, and then a block from the pool, which is changed for another as the queue grows or shrinks.
"""

from warptape.kernels.native.pointers import at
from warptape.kernels.primitives.pool import give_back_block, take_block
from warptape.kernels.primitives.portable import Pointer, Queue, portable

# Words of a queue's state, which start as zeros.
BLOCK = 0  # the ring's offset in the pool, or 0 while it is the buffer
BLOCK_WORDS = 1
HEAD = 2  # the offset of the oldest item in the ring
COUNT = 3
OLDEST, NEWEST = 4, 5  # the instants at both ends, which spare most steps a look at the ring
QUEUE_WORDS = 6

BUFFER_ITEMS = 8
"""Enough for most windows of most symbols."""
SHRINKING_ITEMS_MIN = 128
POOL_WORDS_PER_WORD = 6
"""The most that a queue takes from the pool, over its life, for each word that is put in it."""


@portable
def ring_words(queue: Queue) -> int:
    return int(queue.state[BLOCK_WORDS]) if queue.state[BLOCK] > 0.0 else queue.buffer_words


@portable
def item(queue: Queue, index: int) -> Pointer:
    """The oldest is 0."""
    ring = at(queue.pool, int(queue.state[BLOCK])) if queue.state[BLOCK] > 0.0 else queue.buffer
    return at(ring, (int(queue.state[HEAD]) + index * queue.item_words) & (ring_words(queue) - 1))


@portable
def is_full(queue: Queue) -> bool:
    return int(queue.state[COUNT]) * queue.item_words == ring_words(queue)


@portable
def count_until(queue: Queue, instant: float) -> int:
    """How many items are at or before the instant."""
    count = int(queue.state[COUNT])
    if instant >= queue.state[NEWEST]:
        return count
    before = 0
    while count > 0:
        half = count // 2
        before += count - half if item(queue, before + half)[0] <= instant else 0
        count = half
    return before


@portable
def item_at(queue: Queue, instant: float) -> Pointer:
    """The item of that instant. If there is none, one of zeros is put in its place."""
    count = count_until(queue, instant)
    if count > 0 and instant <= queue.state[NEWEST] and item(queue, count - 1)[0] == instant:
        return item(queue, count - 1)
    return splice(queue, count, count, instant)


@portable
def splice(queue: Queue, first: int, stop: int, instant: float) -> Pointer:
    """Put one item of zeros in place of those from `first` up to `stop`, by moving the nearer end."""
    count, growth = int(queue.state[COUNT]), 1 - (stop - first)
    if growth > 0 and is_full(queue):
        move_ring(queue, 2 * ring_words(queue))
    if first < count - stop:
        queue.state[HEAD] = float(
            (int(queue.state[HEAD]) - growth * queue.item_words) & (ring_words(queue) - 1)
        )
        move_items(queue, 0, growth, first)
    elif stop < count:
        move_items(queue, first + 1, stop, count - stop)
    queue.state[COUNT] += growth
    queue.state[OLDEST] = instant if first == 0 else queue.state[OLDEST]
    queue.state[NEWEST] = instant if stop == count else queue.state[NEWEST]
    added = item(queue, first)
    added[0] = instant
    for word in range(1, queue.item_words):
        added[word] = 0.0
    return added


@portable
def drop_oldest(queue: Queue) -> None:
    queue.state[HEAD] = float((int(queue.state[HEAD]) + queue.item_words) & (ring_words(queue) - 1))
    queue.state[COUNT] -= 1.0
    if queue.state[COUNT] > 0.0:
        queue.state[OLDEST] = item(queue, 0)[0]


@portable
def shrink(queue: Queue) -> None:
    """Give back a block that is at most an eighth full, for one that is at most half full."""
    needed = 8 * int(queue.state[COUNT]) * queue.item_words
    words = int(queue.state[BLOCK_WORDS])
    while words >= needed and words >= SHRINKING_ITEMS_MIN * queue.item_words:
        words = words // 4
    if words < queue.state[BLOCK_WORDS]:
        move_ring(queue, words)


@portable
def move_items(queue: Queue, target: int, source: int, count: int) -> None:
    for done in range(count):
        index = done if target < source else count - 1 - done
        for word in range(queue.item_words):
            item(queue, target + index)[word] = item(queue, source + index)[word]


@portable
def move_ring(queue: Queue, words: int) -> None:
    block = take_block(queue.pool, words)
    for index in range(int(queue.state[COUNT])):
        source, target = item(queue, index), at(queue.pool, int(block) + index * queue.item_words)
        for word in range(queue.item_words):
            target[word] = source[word]
    if queue.state[BLOCK] > 0.0:
        give_back_block(queue.pool, queue.state[BLOCK], ring_words(queue))
    queue.state[BLOCK], queue.state[BLOCK_WORDS], queue.state[HEAD] = block, float(words), 0.0

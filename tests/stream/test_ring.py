import random
from collections import deque

import numpy as np
import pytest

from warptape.stream.ring import Ring


@pytest.mark.parametrize("seed", range(20))
def test_a_claim_never_overlaps_bytes_that_are_still_held(seed):
    draw = random.Random(seed)
    ring = Ring(np.empty(draw.randint(1, 200), np.uint8), lambda: None)
    held = deque()
    for mark in range(2000):
        size_min = draw.randint(0, ring.size_bytes) // draw.choice([1, 4, 10])
        span = ring.claim(size_min, size_min + draw.randint(0, 30))
        assert span or held, "an empty ring grants any claim that can fit"
        if span:
            offset, size = span
            assert size >= size_min and offset + size <= ring.size_bytes
            ring.memory[offset : offset + size] = mark % 256
            if kept := draw.randint(0, size):
                held.append((ring.memory[offset : offset + kept], mark % 256, ring.commit(kept)))
        while held and draw.random() < 0.4:
            view, expected, position = held.popleft()
            assert (view == expected).all()
            ring.release(position)
        assert (ring.fill > 0) == bool(held)


def test_a_refused_producer_is_told_once_when_there_is_room():
    calls = []
    ring = Ring(np.empty(10, np.uint8), lambda: calls.append("room"))
    ring.claim(10, 10)
    first, second = ring.commit(4), ring.commit(6)
    assert ring.claim(1, 1) is None and ring.fill == 1
    ring.release(first)
    ring.release(second)
    assert calls == ["room"]


def test_an_empty_ring_starts_again_at_its_first_byte():
    ring = Ring(np.empty(100, np.uint8), lambda: None)
    ring.claim(30, 30)
    ring.release(ring.commit(30))
    assert ring.claim(1, 1000) == (0, 100)

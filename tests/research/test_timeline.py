"""Timelines against lists, as their values arrive in bursts, come late, move and are dropped."""

from bisect import bisect_left, bisect_right

import numpy as np

from warptape.research.labels.timeline import Arrivals, Timeline

VALUE = np.dtype([("ts", "i8"), ("value", "f8")])
SLOTS, KEPT_NS = 9, 700


def test_a_timeline_finds_the_last_value_by_each_time_in_bounded_memory():
    draw, timeline, lists = np.random.default_rng(2), Timeline(VALUE), [[] for _ in range(SLOTS)]
    timeline.admit(SLOTS)
    for now_ts in range(-5000, 25_000, 100):
        count = draw.choice([0, 3, 40, 600], p=[0.1, 0.4, 0.45, 0.05])
        slots = draw.choice(SLOTS, count, p=draw.dirichlet(np.full(SLOTS, 0.2)))
        values = np.empty(count, VALUE)
        lateness_ns = draw.choice([0, 50, 2 * KEPT_NS], count, p=[0.96, 0.03, 0.01])
        values["ts"] = now_ts + np.sort(draw.integers(0, 100, count)) - lateness_ns
        values["value"] = draw.random(count)
        timeline.extend(Arrivals.of(slots, values))
        for share in range(2):
            timeline.tidy(now_ts - KEPT_NS, share, 2)
        for slot, own in enumerate(lists):
            own += values[slots == slot].tolist()
            own.sort(key=time_of)
            del own[: max(bisect_left(own, now_ts - KEPT_NS, key=time_of) - 1, 0)]

        slots, ts = np.sort(draw.integers(0, SLOTS, 60)), now_ts + draw.integers(-2 * KEPT_NS, 200, 60)
        expected = [value_at(lists[slot], at) for slot, at in zip(slots, ts, strict=True)]
        np.testing.assert_array_equal(timeline.value_at(slots, ts), expected)
        assert timeline.nbytes == sum(map(len, lists)) * VALUE.itemsize
    assert len(timeline.store.values) < 10_000


def time_of(value):
    return value[0]


def value_at(values, ts):
    stop = bisect_right(values, ts, key=time_of)
    return values[stop - 1][1] if stop else np.nan

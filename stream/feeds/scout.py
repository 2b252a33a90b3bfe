"""A feed's named symbols, computed once more for the other feeds to read.

Two feeds close the same interval at about the same moment, in either order, and neither may wait for the
other. So a scout closes its bars after half of the grace, and keeps their values for feeds that are delayed.
"""

import math
from bisect import bisect_right
from collections import deque
from dataclasses import replace
from operator import itemgetter
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from warptape.kernels.array_types import Floats, Ints, Ints32
from warptape.kernels.features.spec import FeatureSet
from warptape.kernels.native.jit import kernel
from warptape.kernels.records import BAR, CLOCK, GAP, KINDS, NO_TIME, SECOND_NS, UNCONFIRMED, Records
from warptape.stream.checkpoint import Arrays
from warptape.stream.clock import is_believed
from warptape.stream.doubts.layout import GROUNDS, IN_DOUBT
from warptape.stream.engine import Engine
from warptape.stream.feeds.spanning import SpanningEngine
from warptape.stream.instruments import Instruments, names_for
from warptape.stream.rejects import UncountedRejects
from warptape.stream.sources import marker

VALUES_KEPT = 16_384
"""Of each named symbol's bars. Those of 100 ms then reach back 27 minutes."""
_VENUES_MAX = 64
_BATCH_MAX = 4096
_THE_REST = 0
"""The slot of all other instruments' events, which only tell the time."""

Post = tuple[int, Floats]
"""A time, and from then on the value's lanes, followed by whether it is in doubt on each of the grounds."""


class Scout(SpanningEngine):
    def __init__(self, features: FeatureSet, whole: Instruments, **options: Any) -> None:
        """`whole` has the slots of the feed's events."""
        named = Instruments(1 + _VENUES_MAX * 64)
        named.slot("")
        features = replace(features, grace_ns=features.grace_ns // 2)
        options["batch_max"] = _BATCH_MAX
        super().__init__(features, named, UncountedRejects(), **options)
        self._span_feeds()
        self._whole = whole
        self._names = {getattr(host_op.operation, "name", "") for host_op in self._host_ops.others}
        self._slots = np.zeros(0, np.int32)
        # Every bar ends at a multiple of this.
        self._tick_ns = math.gcd(SECOND_NS, *(length.length_ns for length in self.program.bar_lengths))
        self._posts: list[deque[Post]] = [deque(maxlen=VALUES_KEPT) for _ in self._values]
        self._closing: list[tuple[int, int, int, Floats]] = []
        for value in self._values:
            value.warns = False

    def begin_after(self, engine: Engine) -> None:
        """If it has had none of the events that its feed's engine has, it begins in a gap."""
        if not self.greatest_ts and (engine.greatest_ts or engine.doubts.is_all_open):
            self.follow(marker(GAP, NO_TIME))

    def follow(self, events: Records) -> None:
        """Give it all of the feed's events."""
        self._map_new_slots()
        picked = np.empty_like(events)
        clock = self._sequencer["clock_ts"], self.features.grace_ns, self._tick_ns
        deque(self.process(picked[: _pick(events, self._slots, *clock, picked)]), maxlen=0)

    def has_symbol(self, index: int) -> bool:
        return bool(self._posts[index])

    def value_at(self, index: int, end_ts: int) -> Floats | None:
        """As in a `Post`, for the bar that ends then. None if the feed has not got that far."""
        posts = self._posts[index]
        place = bisect_right(posts, end_ts, key=itemgetter(0))
        return posts[place - 1][1] if place and end_ts <= self._sequencer.closed_ts() else None

    def snapshot(self) -> dict[str, NDArray[Any]]:
        arrays = super().snapshot()
        for index, posts in enumerate(self._posts):
            arrays[f"exchanges/{index}/times"] = np.array([ts for ts, _ in posts], np.int64)
            arrays[f"exchanges/{index}/values"] = np.array([values for _, values in posts])
        return arrays

    def restore(self, arrays: Arrays) -> None:
        super().restore(arrays)
        for index, posts in enumerate(self._posts):
            posts.clear()
            times, values = (arrays[f"exchanges/{index}/{name}"] for name in ("times", "values"))
            posts.extend(zip(times.tolist(), values, strict=True))

    def take_over(self, saved: Arrays) -> None:
        """If the two have given their symbols different slots, it goes on with what it has."""
        names = orjson.loads(saved["names"].tobytes())
        if all(self.instruments.slot(*name) == slot for slot, name in enumerate(names)):
            super().take_over(saved)

    def _map_new_slots(self) -> None:
        if names := self._whole.names[len(self._slots) :]:
            slots = [
                max(self.instruments.slot(symbol, venue), _THE_REST)
                if self._names.intersection(names_for(symbol, venue))
                else _THE_REST
                for symbol, venue in names
            ]
            self._slots = np.append(self._slots, np.array(slots, np.int32))

    def _at_close(self, index: int, steps: Ints, is_named: Ints, values: Floats) -> Floats:
        times = self._backend.steps["ts"]
        self._closing += [(index, steps[at], int(times[steps[at]]), values[at]) for at in is_named]
        return values

    def _after_doubts(self) -> None:
        for index, step, end_ts, lanes in self._closing:
            doubts = (self._verdicts[step, self._doubt_places[index]] == IN_DOUBT).any(axis=0)
            self._post(index, end_ts, np.append(lanes, doubts))
        self._closing.clear()

    def _interrupt(self, cause: int, event: Any) -> None:
        """After a gap, the value that is carried forward may not be the latest."""
        super()._interrupt(cause, event)
        of_named = self.doubts.of_named_symbols()
        for index, posts in enumerate(self._posts):
            doubts = of_named[self._doubt_places[index]].any(axis=0)
            if posts and (doubts > (last := posts[-1][1])[-GROUNDS:]).any():
                self._post(index, self._sequencer.closed_ts() + 1, np.append(last[:-GROUNDS], doubts))

    def _post(self, index: int, ts: int, values: Floats) -> None:
        posts = self._posts[index]
        posts.append((max(ts, posts[-1][0]) if posts else ts, values))


@kernel
def _pick(events: Records, slots: Ints32, clock_ts: int, grace_ns: int, tick_ns: int, picked: Records) -> int:
    """Copy the named symbols' records, the whole feed's, and those that take the clock past a tick."""
    count = 0
    for event in events:
        if event.kind == CLOCK and event.flags & UNCONFIRMED:  # the feed may have stalled
            continue
        slot = slots[event.instrument] if event.instrument >= 0 else event.instrument
        reached_ts = event.ts - max(grace_ns, int(event.kind == BAR))
        is_later = reached_ts // tick_ns > clock_ts // tick_ns
        passes_tick = is_later and KINDS[event.kind].tells_time and is_believed(event)
        clock_ts = reached_ts if passes_tick else clock_ts
        if passes_tick or slot != _THE_REST:
            picked[count] = event
            picked[count].instrument = slot
            count += 1
    return count

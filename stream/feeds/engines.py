"""The first feed's engine, which passes each other feed's events to an engine of that feed's own."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial, reduce
from operator import or_
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.reach import ALL_SYMBOLS, NAMED_SYMBOL
from warptape.kernels.features.spec import FeatureSet
from warptape.kernels.records import Records
from warptape.stream.checkpoint import Arrays, join_parts, part_of
from warptape.stream.engine import Batch, Engine
from warptape.stream.feeds.feed_engine import FeedEngine
from warptape.stream.feeds.scout import Scout
from warptape.stream.instruments import CALENDAR_MARK, FIRST_FEED, Instruments
from warptape.stream.rejects import Rejects
from warptape.stream.results import Claim


class MultiFeedEngine(FeedEngine):
    """Until a second feed comes it is a plain `Engine`, with the same snapshots."""

    def __init__(
        self, features: FeatureSet, instruments: Instruments, rejects: Rejects, **options: Any
    ) -> None:
        super().__init__(features, instruments, rejects, **options)
        self._options = options
        self._engines: dict[str, FeedEngine] = {}  # of the other feeds
        self._scouts: dict[str, Scout] = {}  # of all feeds, once a feature may span them
        self._feed = FIRST_FEED
        self._weights: dict[str, bytes] = {}  # that have been swapped in

    @property
    def names_symbols(self) -> bool:
        """Whether, with several feeds, their events must all go through `process`."""
        return bool(self._host_ops.others)

    @property
    def triggers_seen(self) -> int:
        return reduce(or_, (each.triggers_seen for each in self._engines.values()), super().triggers_seen)

    def check_for_several_feeds(self, *, splits_a_market: bool = False) -> None:
        for reach in self.program.reaches:
            if reach.kind == ALL_SYMBOLS and splits_a_market:
                raise WarptapeError(
                    "`rank` and the `cross_` functions cover the symbols of one feed, and two feeds "
                    "here share a market: read all of its symbols from one"
                )
            if reach.follows_named_ticks:
                raise WarptapeError(
                    "with several feeds, brackets read another symbol's bars, and not its ticks: "
                    f"write sample(x, close)[{reach.operator.detail.name!r}], or read one feed"
                )
            if reach.kind == NAMED_SYMBOL and reach.level > 1:
                raise WarptapeError(
                    f"with several feeds, what comes before [{reach.operator.detail.name!r}] cannot itself "
                    "look across symbols: index each of its parts, or read one feed"
                )
        if self.names_symbols and any(length.rule or length.is_filled for length in self.program.bar_lengths):
            raise WarptapeError(
                "with several feeds, features that name other symbols need plain bars of time: leave out "
                "`empty_bars` and bars of an amount or a condition, or read one feed"
            )
        for model in (model for output in self.features.outputs for model in output.models):
            if model.resident:
                raise WarptapeError(
                    f"model {model.name!r}: `resident` serves one feed, and this run has several"
                )

    def use_feed(self, feed: str) -> None:
        """The events that `process` gets from now on are this feed's."""
        self.of_feed(feed)
        self._feed = feed

    def of_feed(self, feed: str) -> FeedEngine:
        if feed != FIRST_FEED and feed not in self._engines:
            self._open(feed)
        return self._engines.get(feed, self)

    def process(self, events: Records, claim: Claim | None = None) -> Iterator[Batch]:
        if scout := self._scouts.get(self._feed):
            scout.follow(events)
        engine = self._engines.get(self._feed, self)
        engine.period = self.period
        return Engine.process(engine, events, claim)

    def depth(self, slot: int, levels: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        return Engine.depth(
            self._engines.get(self.instruments.feeds.get(slot, FIRST_FEED), self), slot, levels
        )

    def swap_model(self, name: str, onnx: bytes) -> None:
        super().swap_model(name, onnx)
        self._weights[name] = onnx
        for engine in self._others().values():
            engine.swap_model(name, onnx)

    def raise_seq(self, floor: int) -> None:
        super().raise_seq(floor)
        for engine in self._engines.values():
            engine.raise_seq(floor)

    def snapshot_bytes(self) -> int:
        return super().snapshot_bytes() + sum(each.snapshot_bytes() for each in self._others().values())

    def snapshot(self) -> dict[str, NDArray[Any]]:
        arrays = super().snapshot()
        if self._engines:
            arrays["feeds"] = np.frombuffer(orjson.dumps(list(self._engines)), np.uint8)
        return arrays | join_parts({name: engine.snapshot() for name, engine in self._others().items()})

    def restore(self, arrays: Arrays) -> None:
        for engine, part in self._with_parts(arrays):
            engine.restore(part)
        super().restore(arrays)
        for index, (_, name) in enumerate(self._models):  # each kind of scorer has its own word for its file
            for key, file in part_of(arrays, f"model{index}").items():
                if key.startswith("swapped") and len(file):
                    self._weights[name] = file.tobytes()

    def take_over(self, saved: Arrays) -> None:
        for engine, part in self._with_parts(saved):
            engine.take_over(part)
        super().take_over(saved)
        for feed, scout in self._scouts.items():
            scout.begin_after(self.of_feed(feed))

    def close(self) -> None:
        super().close()
        for engine in self._others().values():
            engine.close()

    def _others(self) -> dict[str, Engine]:
        """By the names of their parts in a snapshot."""
        engines: dict[str, Engine] = {part_of_feed(feed): engine for feed, engine in self._engines.items()}
        return engines | {f"scout {part_of_feed(feed)}": scout for feed, scout in self._scouts.items()}

    def _with_parts(self, arrays: Arrays) -> list[tuple[Engine, Arrays]]:
        for feed in orjson.loads(arrays["feeds"].tobytes()) if "feeds" in arrays else ():
            self.of_feed(feed)
        return [(engine, part) for name, engine in self._others().items() if (part := part_of(arrays, name))]

    def _open(self, feed: str) -> None:
        self.check_for_several_feeds()
        features = replace(self.features, calendar=feed.partition(CALENDAR_MARK)[2] or self.features.calendar)
        engine = self._engines[feed] = FeedEngine(features, self.instruments, self.rejects, **self._options)
        engine.schemas = self.schemas
        engine.raise_seq(self._seq_floor)
        opened: list[Engine] = [engine]
        for each, reader in ((FIRST_FEED, self), (feed, engine)) if self.names_symbols else ():
            if each not in self._scouts:
                self._scouts[each] = Scout(reader.features, self.instruments, **self._options)
                self._scouts[each].begin_after(reader)
                reader.read_from(partial(self._scouts_besides, each))
                opened.append(self._scouts[each])
        for name, onnx in self._weights.items():
            for newcomer in opened:
                newcomer.swap_model(name, onnx)

    def _scouts_besides(self, feed: str) -> list[Scout]:
        return [self._scouts[other] for other in sorted(self._scouts) if other != feed]


def part_of_feed(feed: str) -> str:
    """Where a snapshot has the state of a feed other than the first."""
    return f"feed {feed.partition(CALENDAR_MARK)[0]}"

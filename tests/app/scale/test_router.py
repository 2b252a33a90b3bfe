"""Engines on the router's partitions, against one engine on all the events."""

import struct
from types import SimpleNamespace

import numpy as np
import pytest

from support.clocks import CLOCKS, features_on
from support.events import (
    SYMBOLS,
    assert_same_rows,
    bar,
    collect,
    control,
    feature_set,
    new_engine,
    random_market,
    trade,
)
from warptape.connectors.kafka.event_batches import Assembler, EventBatch, Head, decode_events, encode_events
from warptape.connectors.kafka.messages import partition_of
from warptape.kernels import records
from warptape.kernels.errors import WarptapeError
from warptape.kernels.records import EVENT, SECOND_NS
from warptape.scale.router import EVERY, Router
from warptape.stream.instruments import Instruments
from warptape.stream.rejects import Rejects

PARTITIONS = 3
FEATURES = {
    "flow": "rolling_sum(side * size, '3s')",
    "middle": "ema(mid, 5)",
    "bar_volume": "volume",
    "ratio": "close / close['BBB']",
    "basis": "sma(last - ema(mid, 3)['CCC'], 2) + mid['CCC']",
}


def rough_market(seed):
    """With all that moves the clock or sets a flag: silence, gaps, resets, wild times and vendor bars."""
    random, events = np.random.default_rng(seed), random_market(seed, 3000, symbols=7)
    for kind in (records.CLOCK, records.GAP, records.RESET, records.BAR):
        for place in random.integers(100, len(events), 60 if kind == records.BAR else 6):
            ts, slot = events["ts"][place] + random.integers(-3, 4) * SECOND_NS, random.integers(7)
            if kind == records.BAR:
                extra = np.array([bar(0, 50.0 + place % 7, length_s=1, slot=7)], EVENT)
                ts -= ts % SECOND_NS
                extra["detail"] = ts - SECOND_NS
            else:
                is_for_all = kind == records.CLOCK or (kind == records.GAP and place % 2)
                extra = np.array([control(kind, slot=-1 if is_for_all else slot)], EVENT)
            extra["ts"] = ts
            events = np.insert(events, place, extra)
    events["received_ts"] = np.maximum.accumulate(events["ts"]) + np.arange(len(events))
    ticks = np.flatnonzero(events["kind"] <= records.QUOTE)
    events["ts"][random.choice(ticks, 10, replace=False)] += 3600 * SECOND_NS
    events["flags"][random.choice(ticks, 10)] |= records.WILD_TIME
    return events


def new_router(features):
    return Router(features, named(SYMBOLS), Rejects(), PARTITIONS)


def named(symbols):
    instruments = Instruments(64)
    for symbol in symbols:
        instruments.slot(symbol)
    return instruments


def rows_of(symbol, rows, engine):
    is_own = rows["instrument"] == engine.instruments.slot(symbol)
    return {name: column[is_own] for name, column in rows.items() if name != "instrument"}


@pytest.mark.parametrize(("seed", "grace_ns"), [(0, 2 * SECOND_NS), (1, 2 * SECOND_NS), (2, 0), (3, 0)])
@pytest.mark.parametrize("settings", [{"on": "event"}, {"on": "bar"}, {"on": "trade", "conflate": "700ms"}])
def test_each_symbols_rows_are_those_of_one_engine(seed, grace_ns, settings):
    features, events = feature_set(FEATURES, bar="5s", grace_ns=grace_ns, **settings), rough_market(seed)
    routed = assert_partitions_agree(features, events)
    assert grace_ns or routed["detail"][routed["kind"] == records.CLOCK].any()


@pytest.mark.parametrize("clock", CLOCKS)
@pytest.mark.parametrize("seed", range(2))
def test_so_are_those_on_other_clocks(clock, seed):
    assert_partitions_agree(features_on(clock, FEATURES), rough_market(seed))


def assert_partitions_agree(features, events):
    whole, router = new_engine(features), new_router(features)
    expected = collect(whole, events)
    assert expected["flags"].any() and np.isfinite(expected["ratio"]).any()
    routed, targets = router.route(events)
    for partition in range(PARTITIONS):
        engine = new_engine(features, symbols=())
        body = encode_events(routed[np.isin(targets, [partition, EVERY])], router.instruments)
        rows = collect(engine, decode_events(body, engine.instruments))
        own = [symbol for symbol in SYMBOLS if partition_of(symbol, PARTITIONS) == partition]
        assert own and {symbol for symbol, _ in engine.instruments.names} == {*own, "BBB", "CCC"}
        for symbol in own:
            assert_same_rows(rows_of(symbol, rows, engine), rows_of(symbol, expected, whole))
    return routed


def test_records_and_positions_do_not_depend_on_grouping_or_restarts():
    features, events = feature_set(FEATURES, bar="5s"), rough_market(0)
    once, router, parts = new_router(features), new_router(features), []
    for part in np.array_split(events, 20):
        parts.append(router.route(part))
        saved, router = router.snapshot(), new_router(features)
        router.restore(saved)
    for index, expected in enumerate(once.route(events)):
        assert b"".join(part[index].tobytes() for part in parts) == expected.tobytes()
    assert router.positions().tolist() == once.positions().tolist()


@pytest.mark.parametrize("function", ["rank", "cross_mean"])
def test_a_feature_of_the_whole_universe_is_refused(function):
    with pytest.raises(WarptapeError, match="compare all symbols, and a worker sees only some"):
        new_router(feature_set({"x": f"{function}(close)"}))


def message(value, version=b"1"):
    return SimpleNamespace(value=value, headers=(("events_version", version),), topic="events")


def test_version_1_of_the_messages():
    events = np.array(
        [trade(0, 1.5, 2, slot=2, side=-1, detail=7, received_ts=9), control(records.CLOCK)], EVENT
    )
    events["values"] = np.nan_to_num(events["values"])
    batch = EventBatch(Head("e", 8, 40, 2, "events"), encode_events(events, named(SYMBOLS)))
    layout, ts = struct.Struct("<qqiBbHq5d"), 1_773_151_200 * SECOND_NS
    value = b'["e",8,40,2,"events",0,159]\n[["CCC",null]]\n'
    value += layout.pack(ts, 9, 0, 1, -1, 7, 7, 1.5, 2, 0, 0, 0) + layout.pack(ts, 0, -1, 5, *[0] * 8)
    assert list(batch.messages(1000)) == [value]
    assert Assembler().add(message(value)) == batch
    with pytest.raises(WarptapeError, match="from a newer warptape"):
        Assembler().add(message(value, b"2"))


def test_a_large_batch_outlives_resent_pieces_and_an_abandoned_one():
    abandoned, batch = (EventBatch(Head("e", 1, 0, 9, "events"), bytes(range(size))) for size in (250, 200))
    old, new = list(abandoned.messages(316)), list(batch.messages(316))
    assembler, order = Assembler(), [*old[:2], new[0], new[0], new[1], new[1], *new[2:], new[-1]]
    assert len(new) == 4 and list(filter(None, map(assembler.add, map(message, order)))) == [batch]

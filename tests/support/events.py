"""Made-up events, and running them straight through an engine."""

from math import nan
from unittest import mock

import numpy as np
import pytest

from support.emulator import emulated_backend
from warptape.kernels import records
from warptape.kernels.features.spec import FeatureSet, OutputSpec, duration_ns
from warptape.kernels.records import EVENT, SECOND_NS
from warptape.stream.engine import Engine
from warptape.stream.instruments import Instruments
from warptape.stream.rejects import Rejects

GPU = pytest.param("gpu", marks=pytest.mark.gpu)
DEVICES = ["cpu", "emulated", GPU]

T0 = 1_773_151_200 * SECOND_NS  # a Tuesday, 10:00 in New York
SYMBOLS = ("AAA", "BBB", "CCC", "DDD", "EEE", "FFF", "GGG", "HHH")
GROUPS = {"sector": {"odd": ("AAA", "CCC", "EEE"), "even": ("BBB", "DDD", "FFF", "ZZZ")}}


def event(kind, seconds, *values, slot=0, side=0, flags=0, detail=0, received_ts=0):
    padded = [*values, *[nan] * (5 - len(values))]
    return (T0 + round(seconds * 1000) * 10**6, received_ts, slot, kind, side, flags, detail, padded)


def trade(seconds, price, size=100, flags=records.REGULAR_TRADE, **fields):
    return event(records.TRADE, seconds, price, size, flags=flags, **fields)


def quote(seconds, bid, ask, bid_size=100, ask_size=100, **fields):
    return event(records.QUOTE, seconds, bid, bid_size, ask, ask_size, **fields)


def bar(start_s, close, volume=100, length_s=60, high=None, low=None, open=None, **fields):
    prices = [close if price is None else price for price in (open, high, low, close)]
    return event(records.BAR, start_s + length_s, *prices, volume, detail=T0 + start_s * SECOND_NS, **fields)


def book_message(seconds, bids=(), asks=(), snapshot=False, slot=0):
    levels = [(1, *level) for level in bids] + [(-1, *level) for level in asks]
    return [
        event(
            records.LEVEL,
            seconds,
            price,
            size,
            slot=slot,
            side=side,
            flags=(snapshot and index == 0) * records.STARTS_SNAPSHOT
            | (index == len(levels) - 1) * records.ENDS_MESSAGE,
        )
        for index, (side, price, size) in enumerate(levels)
    ]


def order(seconds, action, order_id=0, side=0, price=nan, size=0, flags=records.ENDS_MESSAGE, slot=0):
    return event(
        records.ORDER, seconds, price, size, action, slot=slot, side=side, flags=flags, detail=order_id
    )


def control(kind, seconds=0, slot=records.ALL_INSTRUMENTS):
    return event(kind, seconds, slot=slot)


def trades_of(prices, sizes=100.0, step_ns=10**6):
    events = np.zeros(len(prices), EVENT)
    events["ts"] = T0 + np.arange(len(prices)) * step_ns
    events["kind"], events["flags"] = records.TRADE, records.REGULAR_TRADE
    events["values"][:, 0], events["values"][:, 1] = prices, sizes
    return events


def bars_of(open, high, low, close, volume):
    events = trades_of(close, step_ns=60 * SECOND_NS)
    events["kind"], events["detail"] = records.BAR, events["ts"] - 60 * SECOND_NS
    events["values"] = np.column_stack([open, high, low, close, volume])
    return events


def random_market(seed, count, symbols=4):
    """Trades of every condition, quotes with empty sides, depth for the last symbol, and some disorder."""
    random = np.random.default_rng(seed)
    events, seconds, mids = [], 0.0, 50.0 + 10 * np.arange(symbols)
    while len(events) < count:
        seconds += random.choice([0, 0.001, 0.05, 0.3, 7], p=[0.3, 0.3, 0.25, 0.14, 0.01])
        time_s = seconds - random.choice([0, 0.5, 4], p=[0.94, 0.05, 0.01])
        slot = min(int(random.exponential(symbols / 3)), symbols - 1)
        mid = mids[slot] = round(mids[slot] + random.choice([-0.01, 0, 0, 0.01]), 2)
        sizes = random.integers(1, 9, 2) * 100.0
        if random.random() < 0.4:
            flags = random.choice([records.REGULAR_TRADE, 1, 6, 0], p=[0.7, 0.24, 0.03, 0.03])
            events.append(
                trade(time_s, round(mid + random.integers(-1, 2) / 100, 2), sizes[0], flags, slot=slot)
            )
        elif slot == symbols - 1:
            bids, asks = (
                [
                    (round(mid + sign * away / 100, 2), random.integers(3) * 50.0)
                    for away in random.integers(1, 9, 2)
                ]
                for sign in (-1, 1)
            )
            events += book_message(time_s, bids, asks, snapshot=random.random() < 0.05, slot=slot)
        elif random.random() < 0.04:
            events.append(quote(time_s, nan, mid + 0.01, nan, sizes[1], slot=slot))
        else:
            events.append(quote(time_s, round(mid - 0.01, 2), round(mid + 0.01, 2), *sizes, slot=slot))
    return with_known_book(np.array(events, EVENT))


def with_known_book(events):
    """The first level starts a snapshot, so that no row is in doubt for lack of one."""
    events["flags"][np.argmax(events["kind"] == records.LEVEL)] |= records.STARTS_SNAPSHOT
    return events


def feature_set(features, on="event", bar="1m", conflate="0s", dtype="float64", models=(), **settings):
    output = OutputSpec(features, "rows", on, duration_ns(bar), duration_ns(conflate), models, dtype)
    return FeatureSet((output,), **{"groups": GROUPS} | settings)


def new_engine(features, symbols=SYMBOLS, **options):
    instruments = Instruments(limit=max(len(symbols), 64))
    for symbol in symbols:
        instruments.slot(symbol)
    if options.get("device") != "emulated":
        return Engine(features, instruments, Rejects(), **options)
    with mock.patch("warptape.stream.engine.open_backend", lambda _, memory, __: emulated_backend(memory)):
        return Engine(features, instruments, Rejects(), **options | {"device": "cpu"})


def collect(engine, events, output=0):
    """The rows' header fields and columns, by name."""
    schema, headers, values = engine.schemas[output], [], []
    for batch in engine.process(np.array(events, EVENT)):
        headers.append(batch.rows[output].header.copy())
        values.append(batch.rows[output].values.copy())
    header, table = np.concatenate(headers), np.concatenate(values)
    return {name: header[name] for name in header.dtype.names} | dict(
        zip(schema.columns, table.T, strict=True)
    )


def ended(events):
    return np.concatenate([np.array(events, EVENT), np.array([control(records.END)], EVENT)])


def run(features, events, device="cpu", batch_max=16_384, **settings):
    """The rows of a whole input."""
    engine = new_engine(feature_set(features, **settings), device=device, batch_max=batch_max)
    return collect(engine, ended(events))


def assert_same_rows(actual, expected, tolerance=0.0):
    assert actual.keys() == expected.keys()
    for name, column in expected.items():
        if tolerance and column.dtype.kind == "f":
            floor = tolerance * 1e-3 * np.abs(np.nan_to_num(column)).max(initial=0)
            np.testing.assert_allclose(actual[name], column, rtol=tolerance, atol=floor, err_msg=name)
        else:
            np.testing.assert_array_equal(actual[name], column, err_msg=name)


def rows_through_a_swap_and_a_restart(features, new_file, event_count=600, **options):
    """Of three parts of a random market. The model `score` is swapped after the first."""
    first, second, third = np.array_split(random_market(0, event_count), 3)
    engine = new_engine(features, **options)
    rows = [collect(engine, first)]
    engine.swap_model("score", new_file)
    rows.append(collect(engine, second))
    restarted = new_engine(features, **options)
    restarted.restore(engine.snapshot())
    return [*rows, collect(restarted, third)]

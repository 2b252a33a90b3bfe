"""Order books, against a sorted dictionary."""

from math import nan

import numpy as np
import pytest
from sortedcontainers import SortedDict

from support.events import DEVICES, book_message, collect, control, feature_set, new_engine, quote, run, trade
from warptape.kernels.records import BOOK_OVERFLOW, CROSSED, GAP, STALE_BOOK

FEATURES = {
    "top": "bid",
    "top_size": "ask_size",
    "third": "book_price(ASK, [3, 40])",
    "third_size": "book_size(BID, 3)",
    "levels": "book_levels(BID)",
    "total": "depth(ASK, 5)",
    "near": "depth_within(BID, 10)",
    "lean": "depth_imbalance(5)",
    "lean_near": "depth_imbalance_within(10)",
    "paid": "fill_price(ASK, 30)",
    "cost": "fill_cost(BID, 30)",
}


def plain_answers(bids, asks):
    """From lists of (cents, size), best first."""

    def at(levels, place, field):
        return levels[place][field] if place < len(levels) else nan

    def total(levels, count=None, within=lambda _: True):
        return sum(size for cents, size in levels[:count] if within(cents)) if levels else nan

    def paid(levels):
        units = [cents for cents, size in levels[:30] for _ in range(size)][:30]
        return np.mean(units) if len(units) == 30 else nan

    def lean(x, y):
        return (x - y) / (x + y) if x + y else nan

    mid = (at(bids, 0, 0) + at(asks, 0, 0)) / 2
    near_bids = total(bids, within=lambda cents: (mid - cents) * 1000 <= mid) + 0 * mid
    near_asks = total(asks, within=lambda cents: (cents - mid) * 1000 <= mid)
    return [
        *(at(bids, 0, 0) / 100, at(asks, 0, 1), at(asks, 2, 0) / 100, at(asks, 39, 0) / 100, at(bids, 2, 1)),
        *(
            len(bids),
            total(asks, 5),
            near_bids,
            lean(total(bids, 5), total(asks, 5)),
            lean(near_bids, near_asks),
        ),
        *(paid(asks) / 100, 1e4 * (mid - paid(bids)) / mid),
    ]


def in_dollars(levels):
    return [[cents / 100, size] for cents, size in levels]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("capacity", [1, 12, 1000])
def test_a_book_equals_a_sorted_dictionary_after_each_message(device, capacity):
    random, events, expected, flags = np.random.default_rng(capacity), [], [], []
    bids, asks, overflowed = SortedDict(lambda cents: -cents), SortedDict(), False
    for index in range(600):
        is_snapshot = index % 200 == 0
        changes = []
        if is_snapshot:
            bids.clear(), asks.clear()
            overflowed = False
        for side, sign in ((bids, -1), (asks, 1)):
            count = 150 if is_snapshot and index else random.integers(1, 4)
            cents = 10_000 + sign * (random.exponential(25, count).astype(int) + (index % 200 < 180))
            cents += index % 200 // 190
            changes.append(
                list(zip(cents.tolist(), random.choice([0, 0, 1, 4, 9], count).tolist(), strict=True))
            )
            for price, size in changes[-1]:
                side.update({price: size}) if size else side.pop(price, None)
                if len(side) > capacity:
                    overflowed = bool(side.popitem())
        events += book_message(index, *map(in_dollars, changes), snapshot=is_snapshot)
        expected.append(plain_answers(list(bids.items()), list(asks.items())))
        is_crossed = bool(bids and asks and bids.keys()[0] > asks.keys()[0])
        flags.append(overflowed * BOOK_OVERFLOW | is_crossed * CROSSED)

    engine = new_engine(
        feature_set(FEATURES, on="book", book_levels_max=capacity), device=device, batch_max=257
    )
    rows = collect(engine, events)
    actual = np.column_stack([rows[name] for name in engine.schemas[0].columns])
    np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-9)
    assert rows["flags"].tolist() == flags
    assert [side.tolist() for side in engine.depth(0, 5000)] == [
        in_dollars(bids.items()),
        in_dollars(asks.items()),
    ]


@pytest.mark.parametrize("device", DEVICES)
def test_a_deep_snapshot_is_kept_whole_in_either_order(device):
    bids, asks = [(1000 - n / 100, 1) for n in range(30_000)], [(1301 - n / 100, 2) for n in range(30_000)]
    rows = run(FEATURES, book_message(0, bids, asks, snapshot=True), device, on="book")
    assert [rows[name].tolist() for name in ("levels", "top", "total", "flags")] == [
        [30_000],
        [1000],
        [10],
        [0],
    ]


def test_an_instrument_without_depth_has_its_quote_as_a_book():
    rows = run(FEATURES, [quote(0, 10, 10.01, 30, 40), quote(1, 10, 10.01, nan, nan), quote(2, 11, 10)])
    np.testing.assert_array_equal([rows[name][:2] for name in ("total", "paid")], [[40, nan], [10.01, nan]])
    assert (rows["levels"].tolist(), rows["flags"].tolist()) == ([1, 1, 1], [0, 0, CROSSED])


def test_a_book_is_stale_from_a_gap_until_its_next_snapshot():
    events = [*book_message(0, [(1, 1)], snapshot=True), control(GAP, 1), *book_message(100, [(2, 1)])]
    events += [trade(101, 2), *book_message(102, [(3, 1)], snapshot=True)]
    assert (run(FEATURES, events)["flags"] & STALE_BOOK != 0).tolist() == [False, True, True, False]

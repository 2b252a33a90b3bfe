"""Books of single orders, against a dictionary of orders that is summed afresh at each event's end."""

from collections import Counter
from math import nan

import numpy as np
import pytest

from support.events import (
    DEVICES,
    assert_same_rows,
    book_message,
    collect,
    control,
    feature_set,
    new_engine,
    order,
    quote,
    run,
)
from warptape.kernels import records
from warptape.kernels.records import (
    ADD,
    AFTER_GAP,
    BOOK_OVERFLOW,
    CANCEL,
    DELETE,
    ENDS_MESSAGE,
    EVENT,
    EXECUTE,
    FILL,
    MODIFY,
    NO_CHANGE,
    RESTORE,
    STALE_BOOK,
    STARTS_SNAPSHOT,
)
from warptape.stream.checkpoint import read_checkpoint, write_checkpoint

SIDES = {"BID": 1, "ASK": -1}
FEATURES = {
    **{
        f"{name}_{side}_{level}": f"book_{name}({side}, {level})"
        for side in SIDES
        for level in (1, 2, 9)
        for name in ("price", "size", "orders")
    },
    **{
        f"{flow}_{side}": f"size_{flow}({side})"
        for side in SIDES
        for flow in ("added", "cancelled", "executed")
    },
}


def cleared(seconds=0, slot=0):
    return order(seconds, NO_CHANGE, flags=STARTS_SNAPSHOT, slot=slot)


def plain_row(orders, flows):
    row = []
    for side in SIDES.values():
        own = [(price, size) for order_side, price, size in orders.values() if order_side == side]
        prices = sorted({price for price, _ in own}, reverse=side > 0)
        for level in (0, 1, 8):
            sizes = [size for price, size in own if [price] == prices[level : level + 1]]
            row += [prices[level], sum(sizes), len(sizes)] if sizes else [nan] * 3
    return row + [flows[flow, side] for side in SIDES.values() for flow in ("added", "cancelled", "executed")]


def random_orders(seed, count):
    """Events of two books that swell and drain, with the row due at each event's end. Their ids overlap."""
    random = np.random.default_rng(seed)
    books, events, rows = [{}, {}], [cleared(0, 0), cleared(0, 1)], []
    for number in range(count):
        slot = int(random.random() < 0.2)
        orders, flows, parts = books[slot], Counter(), []
        for _ in range(random.integers(1, 4)):
            side, size = int(random.choice([1, -1])), int(random.integers(1, 9))
            price = 100 - side * int(random.integers(1, 30)) / 4
            if not orders or random.random() < (0.8 if number < count / 3 else 0.1):
                order_id = int(random.integers(-2000, 2000)) << int(random.choice([0, 44]))
                if order_id not in orders:
                    orders[order_id] = side, price, size
                    flows["added", side] += size
                    parts.append((ADD, order_id, side, price, size))
                continue
            order_id = list(orders)[random.integers(len(orders))]
            own_side, own_price, held = orders.pop(order_id)
            taken, how = min(size, held), random.integers(6)
            left = held - taken
            if how == 0:
                left = 0
                parts.append((DELETE, order_id, own_side, own_price, held))
            elif how in (1, 2):
                parts.append(([CANCEL, EXECUTE][how - 1], order_id, own_side, own_price, taken))
            elif how == 3:
                last = (MODIFY, left) if left else (CANCEL, taken)
                parts += [(each, order_id, own_side, own_price, n) for each, n in ((FILL, taken), last)]
            elif how == 4:
                left = size
                parts.append((MODIFY, order_id, own_side, own_price, size))
            else:
                left, orders[order_id] = 0, (own_side, own_price - own_side * 0.25, size)
                flows["added", own_side] += size
                parts.append((MODIFY, order_id, *orders[order_id]))
            flows["executed" if how in (2, 3) else "added" if left > held else "cancelled", own_side] += abs(
                held - left
            )
            if left:
                orders[order_id] = own_side, own_price, left
        events += [
            order(number, *part, flags=ENDS_MESSAGE * (at == len(parts)), slot=slot)
            for at, part in enumerate(parts, 1)
        ]
        rows += [plain_row(orders, flows)] * bool(parts)
    return np.array(events, EVENT), np.array(rows)


@pytest.fixture(scope="module")
def market():
    return random_orders(1, 1800)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("batch_max", [7, 16_384])
def test_levels_counts_and_flows_equal_a_plain_book(market, device, batch_max):
    events, expected = market
    rows = run(FEATURES, events, device, batch_max, on="book")
    np.testing.assert_array_equal(np.column_stack([rows[name] for name in FEATURES]), expected)
    assert not rows["flags"].any()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("way", ["restore", "take_over"])
def test_a_checkpoint_between_a_fill_and_its_cancellation_loses_nothing(market, device, way, tmp_path):
    events, _ = market
    is_late_fill = (events["values"][:, records.ACTION] == FILL) & (np.arange(len(events)) > 1000)
    cut = np.flatnonzero(is_late_fill & ~np.roll(events["flags"] & ENDS_MESSAGE != 0, 1))[0] + 1
    features = feature_set(FEATURES, on="book")
    unbroken = new_engine(features)
    earlier = new_engine(
        features if way == "restore" else feature_set({"m": "mid"}, on="book"), device=device
    )
    for engine in (unbroken, earlier):
        collect(engine, events[:cut])
    write_checkpoint(tmp_path / "state", {}, earlier.snapshot())
    later = new_engine(features, device=device)
    getattr(later, way)(read_checkpoint(tmp_path / "state")[1])
    actual, expected = collect(later, events[cut:]), collect(unbroken, events[cut:])
    assert_same_rows(*({name: rows[name] for name in FEATURES} for rows in (actual, expected)))


def test_memory_follows_the_live_orders():
    engine = new_engine(feature_set({"n": "book_orders(BID, 1)"}, on="book"))
    idle_bytes = engine.snapshot_bytes()
    adds, cancels = ([order(1, action, n, 1, 10, 1) for n in range(20_000)] for action in (ADD, CANCEL))
    assert collect(engine, [cleared(), *adds])["n"][-1] == 20_000
    assert 32 * 20_000 < engine.snapshot_bytes() - idle_bytes < 300 * 20_000
    collect(engine, [*cancels, *(each for pair in zip(adds, cancels, strict=True) for each in pair)])
    assert engine.snapshot_bytes() - idle_bytes < 20_000


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("news", "size", "cancelled"),
    [
        ((CANCEL, 2, 1, 10, 3), 5, 3),
        ((CANCEL, 1, 1, 10, 6), nan, 6),
        ((DELETE, 1, 1, 10, 4), nan, 4),
        ((MODIFY, 2, 1, 10, 3), 8, 0),
        ((ADD, 1, 1, 10, 3), 3, 2),
    ],
)
def test_an_unknown_order_is_counted_and_flags_its_book_until_a_snapshot(device, news, size, cancelled):
    features = {"size": "book_size(BID, 1)", "gone": "size_cancelled(BID)", "added": "size_added(BID)"}
    engine = new_engine(feature_set(features, on="book"), device=device)
    events = [
        *(cleared(), order(1, ADD, 1, 1, 10, 5), order(2, *news), cleared(2, slot=1)),
        *(order(3, ADD, 1, 1, 10, 5, slot=1), order(4, FILL, 77, 1, 10, 1, slot=1)),
        order(9, RESTORE, 1, 1, 10, 4),
    ]
    rows = collect(engine, events)
    np.testing.assert_array_equal(rows["size"], [5, size, 5, 4])
    assert (rows["gone"][1], rows["added"][-1]) == (cancelled, 0)
    assert (rows["flags"] & STALE_BOOK).tolist() == [0, STALE_BOOK, 0, 0]
    assert engine.rejects.counts() == {"unknown_order": 1}


@pytest.mark.parametrize(
    "start",
    [[], [cleared(), control(records.GAP)], [cleared(), order(0, NO_CHANGE, flags=records.AFTER_LOSS)]],
)
def test_a_book_with_no_snapshot_since_a_loss_is_stale_and_so_is_what_remembers_it(start):
    events = [
        *start,
        order(1, ADD, 1, 1, 10, 5),
        cleared(10),
        *(order(n, ADD, n, 1, 10, 5) for n in (11, 12, 13)),
    ]
    flags = run({"mean": "sma(depth(BID, 1), 3)"}, events, on="book")["flags"]
    assert (flags & STALE_BOOK).tolist() == [STALE_BOOK, 0, 0, 0]
    assert (flags[2:] & AFTER_GAP).tolist() == [AFTER_GAP, 0]


@pytest.mark.parametrize("device", DEVICES)
def test_other_depth_of_the_same_instrument_does_not_spoil_its_orders(device):
    events = [
        *book_message(0, [(9, 7)], snapshot=True),
        *(cleared(1), order(1, ADD, 1, 1, 10, 5), *book_message(2, [(9, 7)], snapshot=True)),
        *(order(3, ADD, 2, 1, 10, 1, flags=0), quote(4, 10, 11), order(5, CANCEL, 1, 1, 10, 5)),
    ]
    engine = new_engine(feature_set({"all": "depth(BID, 5)", "n": "book_orders(BID, 1)"}), device=device)
    rows = collect(engine, events)
    np.testing.assert_array_equal([rows["all"], rows["n"]], [[7, 5, nan, 1], [nan, 1, nan, 1]])
    assert engine.rejects.counts() == {"level_beside_orders": 1}


@pytest.mark.parametrize("device", DEVICES)
def test_a_book_that_has_dropped_a_level_is_flagged_and_has_no_negative_size(device):
    events = [cleared(), *(order(n, ADD, n, 1, n, 5) for n in (1, 2, 3))]
    events += [order(4, CANCEL, 1, 1, 1, 5), order(5, CANCEL, 3, 1, 3, 5)]
    rows = run({"all": "depth(BID, 5)"}, events, device, on="book", book_levels_max=2)
    assert rows["all"].tolist() == [5, 10, 10, 10, 5]
    assert rows["flags"].tolist() == [0, 0, *[BOOK_OVERFLOW] * 3]

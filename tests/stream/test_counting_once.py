"""A trade counts once: not again at each quote, and not again when it is sent twice."""

import numpy as np
import pytest

from support.events import (
    DEVICES,
    T0,
    assert_same_rows,
    collect,
    feature_set,
    new_engine,
    quote,
    run,
    trade,
    trades_of,
)
from warptape.stream.sequencer.layout import TRADES_KEPT


@pytest.mark.parametrize("device", DEVICES)
def test_an_operator_on_a_trades_own_values_steps_on_trades_alone(device):
    events = [
        quote(0, 9, 10),
        trade(1, 10, 5),
        quote(2, 9, 10),
        quote(3, 8, 9),
        trade(4, 8, 7),
        quote(61, 7, 8),
        quote(63, 7, 8),
        quote(64, 7, 8),
    ]
    features = {
        "lifted": "accumulate(size * (price >= ask))",
        "through_diff": "counted(diff(price) * bid)",
        "through_side": "counted(side * spread)",
        "by_bars": "accumulate(volume * mid)",
        "by_choice": "counted(sample(price - mid, mid))",
        "not_own": "counted(ema(price, 1) - mid)",
        "nor_a_sample": "counted(sample(mid, price) - mid)",
    }
    rows = run(features, events, device)
    assert [rows[name][-1] for name in features] == [5, 1, 2, 12 * 8.5, 5, 7, 7]


def test_only_a_trade_that_is_the_same_in_all_is_a_duplicate():
    first = {"seconds": 1, "price": 10, "size": 5, "detail": 77}
    others = [
        {"seconds": 1.001},
        {"price": 11},
        {"size": 6},
        {"detail": 78},
        {"slot": 1},
        {"detail": 0},
        {"detail": 0},
    ]
    events = [trade(**first | changes) for changes in [{}, *others]]
    engine = new_engine(feature_set({"traded": "accumulate(size)", "bar": "volume"}))
    rows = collect(engine, [*events, *events[:6], quote(62, 1, 2)])
    assert (len(rows["ts"]), rows["traded"][-1], rows["bar"][-1]) == (9, 36, 36)
    assert engine.rejects.counts() == {"duplicate_trade": 6}


def numbered_trades(count, seed=0):
    """Three instruments, with ties, and some trades out of order."""
    draw, events = np.random.default_rng(seed), trades_of(np.arange(count) + 1.0)
    late_ms = draw.integers(0, 3000, count) * (draw.random(count) < 0.05)
    events["ts"] = T0 + (draw.choice([0, 1, 50], count).cumsum() - late_ms) * 10**6
    events["instrument"], events["detail"] = (
        draw.choice(3, count, p=[0.9, 0.099, 0.001]),
        np.arange(count) + 1,
    )
    return events


def test_trades_that_are_sent_again_change_no_row_even_after_a_restart():
    events, draw = numbered_trades(20_000), np.random.default_rng(1)
    features = feature_set({"total": "accumulate(price)"})
    places = np.sort(draw.integers(1, len(events), 5000))
    repeated = np.insert(events, places, events[draw.integers(0, places)])
    first, second = new_engine(features), new_engine(features, batch_max=77)
    expected = collect(new_engine(features), events)
    assert_same_rows(collect(first, repeated), expected)
    assert first.rejects.counts() == {"duplicate_trade": 5000}
    second.restore(first.snapshot())
    assert not len(collect(second, events)["total"])


def test_duplicates_are_found_as_far_back_as_is_stated():
    events = numbered_trades(TRADES_KEPT + 10)
    events["ts"].sort()
    engine = new_engine(feature_set({"x": "price"}))
    assert len(collect(engine, events)["x"]) == len(events)
    assert collect(engine, events[[10, 500_000, 9]])["x"].tolist() == [10]

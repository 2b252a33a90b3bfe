"""A trade counts once: not again at each quote, and not again when it is sent twice."""

import numpy as np
import pytest

from support.events import (
    DEVICES,
    assert_same_rows,
    collect,
    feature_set,
    new_engine,
    quote,
    run,
    trade,
    trades_of,
)
from warptape.kernels.records import EVENT
from warptape.stream.sequencer import duplicates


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


@pytest.mark.parametrize(
    ("step_ms", "resent"), [(10, 6000), (10_000, duplicates.TRADES_MIN), (0, duplicates.SIMULTANEOUS_MAX)]
)
def test_trades_that_are_sent_again_after_a_restart_change_no_row(step_ms, resent):
    events = trades_of(np.arange(9000) + 1.0, step_ns=step_ms * 10**6)
    events["detail"] = np.arange(len(events)) + 1
    features = feature_set({"total": "accumulate(price)"})
    first, second = new_engine(features), new_engine(features, batch_max=77)
    collect(first, events[:8000])
    second.restore(first.snapshot())
    expected = collect(first, events[8000:])
    assert_same_rows(collect(second, np.array(events[8000 - resent :], EVENT)), expected)


def test_the_memory_of_trades_is_bounded():
    events = trades_of(np.ones(300_000), step_ns=1000)
    events["detail"] = np.arange(len(events)) + 1
    engine = new_engine(feature_set({"x": "price"}))
    assert len(collect(engine, events)["x"]) == len(events)
    assert engine.snapshot()["sequencer/pool"].nbytes < 40 * duplicates.TRADES_MAX

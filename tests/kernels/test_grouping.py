"""Large batches over many instruments are run by instrument on the CPU."""

import numpy as np
import pytest

from support.events import assert_same_rows, collect, ended, feature_set, new_engine, trades_of
from warptape.kernels.cpu import grouping
from warptape.kernels.records import QUOTE

FEATURES = {
    "long": "zscore(price, [3, 400]) + sma(mid, 4)",
    "recent": "rolling_sum(size, '9s')",
    "fed": "y = (previous(y, last) + last) / 2; y",
    "other": "price - ema(last, 2)['S7']",
    "place": "rank(close)",
}


@pytest.mark.parametrize("threads", [1, 2])
def test_rows_are_those_of_batches_that_are_too_small_to_be_grouped(threads):
    random, count = np.random.default_rng(0), 60_000
    symbols = [f"S{number}" for number in range(grouping.GROUPS + 500)]
    events = trades_of(random.integers(90, 110, count).astype(float))
    events["instrument"] = random.integers(len(symbols), size=count)
    is_quote = random.random(count) < 0.4
    events["kind"][is_quote], events["flags"][is_quote] = QUOTE, 0
    events["values"][is_quote, 2:4] = 111
    engines = [
        new_engine(feature_set(FEATURES, bar="20s"), symbols, batch_max=size, threads=count)
        for size, count in ((grouping.STEPS_MIN // 2, 1), (16_384, threads))
    ]
    small, large = (collect(engine, ended(events)) for engine in engines)
    assert_same_rows(large, small)
    assert np.isfinite(large["long_3"]).any() and np.isfinite(large["other"]).any()
    assert all(table._order.any() for table in engines[1]._backend._alone._tables)

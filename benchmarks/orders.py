"""Single orders from a DBN file to the top of the book at each event's end, beside dictionaries on one core.

python -m benchmarks.orders

The simulated future has about 8,000 live orders, and CME's mix of adds, modifications, cancels and trades.
"""

import os
import random
import tempfile
from collections.abc import Iterator
from datetime import date
from pathlib import Path
from types import SimpleNamespace

import databento_dbn as dbn
import numpy as np

import warptape
from benchmarks.harness import Figure, median_seconds, publish
from benchmarks.peers.orders_dict import tops

MESSAGES, LIVE_ORDERS, ROUNDS = 5_000_000, 8000, 5
START_NS, TICK = 1_773_151_200 * 10**9, 250_000_000
PRICES = {"best_bid": "bid", "best_ask": "ask"}
WITH_SIZES = {
    f"{side}_{name}": f"book_{name}({side}, 1)"
    for side in ("BID", "ASK")
    for name in ("price", "size", "orders")
}


def simulated_messages() -> Iterator[tuple[str, str, int, int, int, int]]:
    """Each has an action, side, price, size, id and flags. Most orders are near the top, and short-lived."""
    draw, live = random.Random(0), []

    def placed(side: str, order_id: int) -> tuple[str, int, int, int]:
        ticks = int(draw.expovariate(0.01 if len(live) < LIVE_ORDERS * 0.9 else 0.2)) + 1
        return side, (20_000 + (ticks if side == "A" else -ticks)) * TICK, draw.randint(1, 20), order_id

    yield "R", "N", dbn.UNDEF_PRICE, 0, 0, 0
    for order_id in range(1, MESSAGES):
        if (chance := draw.random()) < 0.3 + 0.15 * (len(live) < LIVE_ORDERS) or len(
            live
        ) < LIVE_ORDERS * 0.9:
            live.append(placed(draw.choice("AB"), order_id))
            yield "A", *live[-1], dbn.F_LAST
            continue
        side, price, size, old_id = order = live.pop(-1 - min(int(draw.expovariate(0.01)), len(live) - 1))
        if chance > 0.75:
            live.append(placed(side, old_id))
            yield "M", *live[-1], dbn.F_LAST
            continue
        if chance > 0.68:
            yield "T", "AB"[side == "A"], price, size, 0, 0
            yield "F", *order, 0
        yield "C", *order, dbn.F_LAST


def write_orders(path: Path) -> None:
    names = ["action", "side", "price", "size", "order_id", "flags"]
    orders = np.zeros(MESSAGES, dbn.MBOMsg._dtypes)
    orders[names] = np.fromiter(
        simulated_messages(), [(name, orders.dtype[name]) for name in names], MESSAGES
    )
    orders["length"], orders["rtype"], orders["instrument_id"] = orders.itemsize // 4, int(dbn.RType.MBO), 1
    orders["ts_event"] = orders["ts_recv"] = START_NS + 4000 * np.arange(MESSAGES)
    orders["sequence"] = np.arange(1, MESSAGES + 1)
    kinds = dbn.SType.RAW_SYMBOL, dbn.SType.INSTRUMENT_ID, dbn.Schema.MBO
    days = SimpleNamespace(start_date=date(2026, 3, 10), end_date=date(2026, 3, 11), symbol="1")
    mapping = SimpleNamespace(raw_symbol="ESH6", intervals=[days])
    with path.open("wb") as file:
        file.write(dbn.Metadata("GLBX.MDP3", START_NS, *kinds, mappings=[mapping]).encode())
        orders.tofile(file)


def compare(path: Path, measure: str, features: dict[str, str]) -> list[Figure]:
    subjects = {
        "warptape": lambda: warptape.replay(path, features, on="book", device="cpu"),
        "dictionaries": lambda: tops(path, with_sizes=features is WITH_SIZES),
    }
    ours, theirs = (work() for work in subjects.values())
    for place, name in enumerate(features):
        np.testing.assert_array_equal(ours[name], theirs[:, place])
    assert len(ours) > MESSAGES * 0.8 and not ours["flags"].to_numpy().any()
    del ours, theirs
    timings_s = median_seconds(subjects, ROUNDS)
    rates = {name: MESSAGES / seconds / 1e6 for name, seconds in timings_s.items()}
    return [Figure(measure, name, rate, "M messages/s") for name, rate in rates.items()]


def main() -> None:
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    with tempfile.TemporaryDirectory() as folder:
        write_orders(path := Path(folder, "orders.dbn"))
        jobs = {"the best prices": PRICES, "with their sizes and orders": WITH_SIZES}
        publish("orders", [figure for job in jobs.items() for figure in compare(path, *job)])


if __name__ == "__main__":
    main()

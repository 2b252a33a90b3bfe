"""A book of orders in dictionaries, over Databento's own decoder. It keeps track of only the best prices."""

from math import nan
from pathlib import Path

import databento_dbn as dbn
import numpy as np

ADD, MODIFY, CANCEL, CLEAR, BID = (
    dbn.Action.ADD,
    dbn.Action.MODIFY,
    dbn.Action.CANCEL,
    dbn.Action.CLEAR,
    dbn.Side.BID,
)


def tops(path: Path, with_sizes: bool) -> np.ndarray:
    """At the end of each event: the best bid, perhaps with its size and count of orders, and the best ask."""
    decoder, rows = dbn.DBNDecoder(has_metadata=True), []
    orders, bids, asks = {}, {}, {}
    bid = ask = None
    with path.open("rb") as file:
        while data := file.read(1 << 14):
            decoder.write(data)
            for record in decoder.decode():
                if type(record) is not dbn.MBOMsg:
                    continue
                action = record.action
                if action in (MODIFY, CANCEL):
                    levels, price, size = orders.pop(record.order_id)
                    level = levels[price]
                    level[0] -= size
                    level[1] -= 1
                    if not level[1]:
                        del levels[price]
                        if levels is bids and price == bid:
                            bid = max(bids, default=None)
                        elif levels is asks and price == ask:
                            ask = min(asks, default=None)
                if action in (ADD, MODIFY):
                    price, size = record.price, record.size
                    if record.side == BID:
                        levels, bid = bids, price if bid is None or price > bid else bid
                    else:
                        levels, ask = asks, price if ask is None or price < ask else ask
                    orders[record.order_id] = levels, price, size
                    level = levels.get(price) or levels.setdefault(price, [0, 0])
                    level[0] += size
                    level[1] += 1
                elif action == CLEAR:
                    orders, bids, asks, bid, ask = {}, {}, {}, None, None
                if not record.flags & dbn.F_LAST:
                    continue
                if not with_sizes:
                    rows += nan if bid is None else bid / 1e9, nan if ask is None else ask / 1e9
                else:
                    rows += (nan, nan, nan) if bid is None else (bid / 1e9, *bids[bid])
                    rows += (nan, nan, nan) if ask is None else (ask / 1e9, *asks[ask])
    return np.array(rows).reshape(-1, 6 if with_sizes else 2)

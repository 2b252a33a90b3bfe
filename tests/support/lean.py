"""Real trades and quotes of US stocks, as pandas frames that warptape reads too."""

import pandas as pd

ZONE = "America/New_York"
DAYS = ("20131007", "20131008")


def _ticks(data, symbol, kind, names, days):
    parts = []
    for day in days:
        part = pd.read_csv(data / f"lean/tick/{symbol.lower()}/{day}_{kind}.zip", header=None)
        part = part.iloc[:, : len(names) + 1].set_axis(["ms", *names], axis=1)
        times = pd.Timestamp(day, tz=ZONE) + pd.to_timedelta(part.pop("ms"), "ms")
        parts.append(part.assign(symbol=symbol, timestamp=times.dt.as_unit("ns")))
    return pd.concat(parts).sort_values("timestamp", kind="stable", ignore_index=True)


def trades(data, symbol, days=DAYS):
    ticks = _ticks(data, symbol, "trade", ["price", "size"], days)
    return ticks.assign(price=ticks["price"] / 1e4)


def quotes(data, symbol, days=DAYS):
    """Each row of the files has one side."""
    names = ["bid", "bid_size", "ask", "ask_size"]
    ticks = _ticks(data, symbol, "quote", names, days)
    ticks[names] = ticks[names].where(ticks[names] > 0).ffill() / [1e4, 1, 1e4, 1]
    return ticks.dropna(ignore_index=True)


def nanoseconds(times):
    return pd.DatetimeIndex(times).as_unit("ns").asi8

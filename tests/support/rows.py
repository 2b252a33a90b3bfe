"""Seeded rows for the tests of encoders and sinks, and a plain reading of them."""

import math
from dataclasses import replace

import numpy as np

from warptape.kernels.features.schema import RowSchema
from warptape.kernels.records import NO_TIME, ROW
from warptape.stream.instruments import Instruments
from warptape.stream.rows import Rows

NAMES = [("AAPL", None), ("BRK.B", None), ("BTC-USD", "1"), ("BTC-USD", "coinbase"), ('é"\\,\n', None)]


def make_schema(columns=3, *, on_bars=False, dtype="float64", name="features"):
    names = tuple(f"f{index}" for index in range(columns)) if isinstance(columns, int) else columns
    return RowSchema(name, names, on_bars, dtype, "0123abcd")


def make_rows(count, schema=None, *, names=NAMES, seed=0):
    """Random rows, a fifth of whose values are null, with `seq` counting each instrument's rows."""
    schema, random, instruments = schema or make_schema(), np.random.default_rng(seed), Instruments()
    for name in names:
        instruments.slot(*name)
    header = np.zeros(count, ROW)
    header["instrument"] = random.integers(len(names), size=count)
    header["ts"] = header["known_ts"] = 1_700_000_000_123_456_789 + np.arange(count)
    header["received_ts"] = np.where(random.random(count) < 0.3, NO_TIME, header["ts"] + 1000)
    header["bar_start"] = header["ts"] - 60_000_000_000 if schema.on_bars else NO_TIME
    header["flags"] = random.integers(32, size=count)
    for slot in range(len(names)):
        mine = header["instrument"] == slot
        header["seq"][mine] = np.arange(mine.sum())
    values = random.normal(100, 50, (count, len(schema.columns))).astype(schema.dtype)
    values[random.random(values.shape) < 0.2] = np.nan
    return Rows(schema, instruments, header, values)


def batches_of(rows, size):
    for start in range(0, len(rows), size):
        yield replace(
            rows, header=rows.header[start : start + size], values=rows.values[start : start + size]
        )


def as_dicts(rows):
    """What every format must give back."""
    dicts = []
    for head, values in zip(rows.header, rows.values.tolist(), strict=True):
        symbol, venue = rows.instruments.names[head["instrument"]]
        row = {"symbol": symbol, "venue": venue, "ts": int(head["ts"])}
        row |= {"received_ts": int(head["received_ts"]) or None}
        row |= {"seq": int(head["seq"]), "flags": int(head["flags"])}
        if rows.schema.on_bars:
            row["bar_start"] = int(head["bar_start"]) or None
        row |= {
            name: None if math.isnan(x) else x for name, x in zip(rows.schema.columns, values, strict=True)
        }
        dicts.append(row)
    return dicts

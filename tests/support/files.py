"""Made-up files, and reading them to the end."""

import datetime
import json
from types import SimpleNamespace
from typing import NamedTuple

import databento_dbn as dbn
import numpy as np

from warptape.connectors.files.replay import open_files
from warptape.kernels.records import END, EVENT
from warptape.stream.instruments import Instruments
from warptape.stream.rejects import Rejects

T0_MS = 1_773_151_200_000  # 2026-03-10 14:00 UTC
T0 = T0_MS * 10**6
SECOND = 10**9


class Replayed(NamedTuple):
    events: np.ndarray  # without the END
    names: list
    rejected: dict

    @property
    def symbols(self):
        return [self.names[slot][0] for slot in self.events["instrument"]]

    @property
    def seconds(self):
        return ((self.events["ts"] - T0) / SECOND).tolist()

    def values(self, index=0):
        return self.events["values"][:, index].tolist()

    def same_as(self, other):
        return (self.events.tobytes(), self.names) == (other.events.tobytes(), other.names)


def read(paths, size=4096, **options):
    instruments, rejects = Instruments(), Rejects()
    source = open_files(paths, instruments, rejects, **options)
    space, parts = np.empty(size, EVENT), []
    try:
        while count := source.read_into(space):
            parts.append(space[:count].copy())
        assert source.progress == 1
    finally:
        source.close()
    events = np.concatenate(parts)
    assert np.flatnonzero(events["kind"] == END).tolist() == [len(events) - 1]
    return Replayed(events[:-1], instruments.names, rejects.counts())


def write(path, *lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


def trade(seconds, price=10.0, symbol="AAA", **more):
    return {"ev": "T", "sym": symbol, "p": price, "s": 100, "t": T0_MS + round(seconds * 1000), **more}


def write_frames(path, *frames):
    return write(path, *map(json.dumps, frames))


def dbn_file(schema, records, version, **kinds):
    day, one = datetime.date(2026, 3, 10), datetime.timedelta(1)
    spans = {"ZZH6": day, "ZZM6": day + one}  # one id means another contract on the next day
    mappings = [
        SimpleNamespace(
            raw_symbol=symbol, intervals=[SimpleNamespace(start_date=on, end_date=on + one, symbol="7")]
        )
        for symbol, on in spans.items()
    ]
    kinds |= {"stype_in": dbn.SType.RAW_SYMBOL, "stype_out": dbn.SType.INSTRUMENT_ID, "schema": schema}
    metadata = dbn.Metadata(dataset="GLBX.MDP3", start=T0, mappings=mappings, version=version, **kinds)
    return metadata.encode() + b"".join(map(bytes, records))

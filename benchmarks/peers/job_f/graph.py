# /// script
# dependencies = ["csp~=0.19.1", "msgspec~=0.23.0"]
# ///
"""A csp graph around the hand-written loop's decoding and maths, as csp's own statistics nodes are slower.

csp holds pyarrow back, so this is a script with its own environment: `uv run graph.py FRAMES RESULT`.
It pickles its CPU seconds and rows to RESULT.
"""

import gc
import pickle
import sys
import time
from datetime import datetime, timedelta
from pathlib import Path

import csp
from csp.impl.pulladapter import PullInputAdapter
from csp.impl.wiring import py_pull_adapter_def
from loop import Steps, add_rows, decode

EPOCH = datetime(1970, 1, 1)


class FrameFile(PullInputAdapter):
    def __init__(self, path):
        self.events = (event for frame in path.open("rb") for event in decode(frame))
        self.time_ms = self.time = None
        super().__init__()

    def next(self):
        if (event := next(self.events, None)) is None:
            return None
        if event.t != self.time_ms:
            self.time_ms, self.time = event.t, EPOCH + timedelta(milliseconds=event.t)
        return self.time, event


events_in = py_pull_adapter_def("events_in", FrameFile, csp.ts[object], path=Path)


@csp.node
def make_rows(event: csp.ts[object], steps: object, add_trade: object, add_quote: object):
    add_rows((event,), steps, add_trade, add_quote)


def run(path):
    trades, quotes, start = [], [], time.process_time()
    csp.run(
        lambda: make_rows(events_in(path), Steps(), trades.append, quotes.append),
        starttime=EPOCH,
        endtime=datetime(2100, 1, 1),
    )
    return time.process_time() - start, (trades, quotes)


if __name__ == "__main__":
    gc.disable()
    frames, result = map(Path, sys.argv[1:])
    result.write_bytes(pickle.dumps(sorted((run(frames) for _ in range(3)), key=lambda timed: timed[0])[1]))

"""Writes the files beside it, from simulated data. It needs commit a5f185b, and `tests` on the path."""

import json
import shutil
import tempfile
from pathlib import Path

import tomli_w

from support.events import feature_set
from support.models import lstm_model
from support.service import Feed, Service
from support.upgrade import CONFIGURATION, RUNS_S, frames
from warptape.kernels.features.catalogue import catalogue
from warptape.kernels.features.compiler import compile_features

HERE = Path(__file__).parent

with tempfile.TemporaryDirectory() as name, Feed() as feed:
    folder = Path(name)
    (folder / "model.onnx").write_bytes(lstm_model(2, units=(8,)))
    (folder / "live.toml").write_text(tomli_w.dumps(CONFIGURATION))
    for first_s, stop_s in RUNS_S:
        with Service(
            feed.url, "-c", folder / "live.toml", "--subscribe", "T.*", "--state", folder / "state"
        ) as run:
            run.wait_for(feed.has_new_subscriber)
            feed.send(frames(first_s, stop_s))
            run.wait_for(lambda: run.metric("feed_frames_total") >= stop_s - first_s)  # noqa: B023
            run.stop()
    (folder / "state/journal/lock").unlink(missing_ok=True)
    shutil.make_archive(str(HERE / "folder"), "xztar", folder)

# The whole library, over counts and durations, with each kind of row.
examples = [entry.example for entry in catalogue() if entry.example]
examples += [
    f"{name}(price - mid, '5s')" for name in ("lag", "zscore", "minmax", "wma", "ema", "rolling_count")
]
examples += ["corr(close, mid, ['1m', '5m'])", "ema(where(microseconds() > 5, sma(bid, 3), lag(ask, 2)), 4)"]
features = {f"x{index}": formula for index, formula in enumerate(examples)}
prints = {
    on: compile_features(feature_set(features, on=on), {}).fingerprint for on in ("event", "trade", "bar")
}
(HERE / "fingerprints.json").write_text(json.dumps({"features": features, "fingerprints": prints}, indent=0))

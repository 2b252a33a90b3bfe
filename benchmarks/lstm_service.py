"""Tick to score through `warptape run`: from a frame's arrival to its scored row in host memory.

The small model slides over one symbol's simulated trades, which come one at a time. Needs a GPU.
"""

import json
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.common.lstm_models import SHAPES, onnx_of
from benchmarks.harness import Figure, publish
from support.scripted import T0_MS, frame, trade
from support.service import Feed, Service

WIDTH, _, WINDOW = SHAPES["small"]
TRADES, PAUSE_S = 3000, 0.001
FEATURES = f"""
subscribe = "T.*"
on = "trade"
dtype = "float32"
[features]
gap = "price - ema(price, range(2, {2 + WIDTH}))"
"""
MODEL = f"""
[models.score]
file = "small.onnx"
inputs = {[f"gap_{length}" for length in range(2, 2 + WIDTH)]}
window = {WINDOW}
mode = "sliding"
symbols = ["AAA"]
"""
SUBJECTS = {
    "GPU, features alone": ("gpu", FEATURES),
    "GPU, resident": ("gpu", FEATURES + MODEL + "resident = true"),
    "GPU, batches": ("gpu", FEATURES + MODEL),
    "CPU": ("cpu", FEATURES + MODEL),
}


def serve(folder, device, frames):
    """The service's histogram of total latency, and its last score."""
    options = (
        "-c",
        folder / "small.toml",
        "--device",
        device,
        "--out",
        "none",
        "--report",
        folder / "run.json",
    )
    with Feed() as feed, Service(feed.url, *options) as service:
        service.wait_for(feed.has_new_subscriber)
        for each in frames:
            feed.send([each])
            time.sleep(PAUSE_S)
        service.wait_for(
            lambda: json.loads(service.get("/features/AAA")).get("ts") == (T0_MS + TRADES) * 10**6
        )
        score = json.loads(service.get("/features/AAA")).get("score")
        service.stop()
    return json.loads((folder / "run.json").read_text())["latency_us"], score


def measure(folder):
    (folder / "small.onnx").write_bytes(onnx_of("small"))
    prices = np.round(100 + np.random.default_rng(0).normal(size=TRADES), 2).tolist()
    frames = [frame(trade(number, p=price, t=T0_MS + number)) for number, price in enumerate(prices, 1)]
    scores = []
    for subject, (device, configuration) in SUBJECTS.items():
        (folder / "small.toml").write_text(configuration)
        latency_us, score = serve(folder, device, frames)
        scores += [score] if MODEL in configuration else []
        for stage in ("total", "compute"):
            for name in ("p50", "p99", "max"):
                yield Figure(f"{stage}, {name}", subject, latency_us[stage][name], "us")
    assert np.ptp(scores) < 1e-5, scores


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        publish("lstm_service", measure(Path(temporary)), gpu=True)

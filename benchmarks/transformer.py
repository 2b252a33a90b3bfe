"""A small transformer on 1,000 symbols at each bar, through `warptape run`, beside bare PyTorch.

    uv run --extra torch python -m benchmarks.transformer [cpu]

The service reads simulated minute bars from a websocket, journals them, computes the inputs, and publishes
rows to shared memory. Bare PyTorch is handed a bar's windows, already on the GPU, and only scores them.
"""

import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np
import orjson
import tomli_w
import torch
from websockets.frames import Frame, Opcode

from benchmarks.harness import Figure, publish
from benchmarks.wire.feed import Feed
from benchmarks.wire.tape import Tape
from support.command import running
from warptape import RingReader
from warptape.connectors.shared_memory.address import Address

DEVICE = "cpu" if sys.argv[1:] == ["cpu"] else "gpu"
SYMBOLS, ROUND_BARS = (1000, 50) if DEVICE == "gpu" else (10, 5)
INPUTS, WINDOW, WIDTH, HEADS, LAYERS = 32, 64, 128, 4, 4
WARM_UP_BARS, ROUNDS = WINDOW + INPUTS + 10, 5
TOLERANCES = {"fp32": 1e-5, "bf16": 0.03}
_FIRST_BAR_MS = 1_773_133_200_000
_PATIENCE_S = 300


class Transformer(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.head = torch.nn.Linear(INPUTS, WIDTH), torch.nn.Linear(WIDTH, 1)
        self.places = torch.nn.Parameter(torch.randn(WINDOW, WIDTH) / 10)
        layer = torch.nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, batch_first=True)
        self.encoder = torch.nn.TransformerEncoder(layer, LAYERS, enable_nested_tensor=False)

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        return self.head(self.encoder(self.embed(windows) + self.places)[:, -1])


def bar_frames(count: int) -> Tape:
    """A frame for each minute, with every symbol's bar."""
    closes = 100 * np.exp(np.random.default_rng(0).normal(0, 1e-3, (count, SYMBOLS)).cumsum(axis=0))
    frames = []
    for minute, prices in enumerate(closes.round(4).tolist()):
        start_ms = _FIRST_BAR_MS + 60_000 * minute
        bar = {"ev": "AM", "v": 100, "s": start_ms, "e": start_ms + 60_000}
        bars = [
            bar | {"sym": f"S{number}"} | dict.fromkeys("ohlc", each) for number, each in enumerate(prices)
        ]
        frames.append(Frame(Opcode.TEXT, orjson.dumps(bars)).serialize(mask=False))
    events = np.full(count, SYMBOLS)
    return Tape(b"".join(frames), np.cumsum([0, *map(len, frames)]), events, 0 * events, 0, WARM_UP_BARS)


def served(model_file: Path, precision: str) -> tuple[dict[str, float], np.ndarray]:
    """Windows a second in each manner, and the last `WINDOW` bars' rows as [symbol, bar, column]."""
    section = {"file": model_file.name, "precision": precision, "tolerance": TOLERANCES["bf16"]}
    section["batch"] = SYMBOLS
    section["inputs"] = [f"z_{length}" for length in range(3, 3 + INPUTS)]
    features = {"z": f"zscore(close, range(3, {3 + INPUTS}))"}
    config = model_file.with_name(f"{precision}.toml")
    config.write_text(tomli_w.dumps({"on": "bar", "features": features, "models": {"score": section}}))
    ring, tape = Address(f"transformer-{time.time_ns()}"), bar_frames(WARM_UP_BARS + 2 * ROUNDS * ROUND_BARS)
    options = (
        "-c",
        config,
        "--state",
        config.with_suffix(""),
        "--out",
        ring,
        "--device",
        DEVICE,
        "--http",
        "off",
    )
    with (
        closing(Feed(None)) as feed,
        running(
            "run", *options, "--url", feed.url, "--subscribe", "AM.*", POLYGON_API_KEY="made-up"
        ) as service,
    ):
        feed.listener.settimeout(_PATIENCE_S)
        feed.greet()
        reader, sent, batches = RingReader(ring.name, follow=False, spin_s=1), 0, []
        reader.poll()

        def seconds_for(bars: int) -> float:
            nonlocal sent
            start_ns, sent = feed.blast(tape, sent, sent + bars), sent + bars
            while not batches or batches[-1].position + len(batches[-1]) < sent * SYMBOLS:
                batches.append(reader.read(_PATIENCE_S))
            return (time.perf_counter_ns() - start_ns) / 1e9

        seconds_for(WARM_UP_BARS)
        rates = {
            "bars back to back": SYMBOLS
            * ROUND_BARS
            / statistics.median(seconds_for(ROUND_BARS) for _ in range(ROUNDS)),
            "one bar at a time": SYMBOLS
            / statistics.median(seconds_for(1) for _ in range(ROUNDS * ROUND_BARS)),
        }
        last = []
        while sum(map(len, last)) < WINDOW * SYMBOLS:
            last.insert(0, batches.pop())
        columns = [last[0].columns.index(name) for name in (*section["inputs"], "score")]
        rows = np.concatenate([batch.values[:, columns] for batch in last])[-WINDOW * SYMBOLS :]
        assert all(batch.is_intact() for batch in last)
        service.terminate()
        service.wait()
    ring.path.unlink(missing_ok=True)
    return rates, rows.reshape(WINDOW, SYMBOLS, -1).swapaxes(0, 1)


def bare_rate(model: Transformer, windows: torch.Tensor, precision: str) -> float:
    seconds = []
    with torch.autocast(windows.device.type, torch.bfloat16, enabled=precision == "bf16"):
        for _ in range(ROUND_BARS):
            start_s = time.perf_counter()
            model(windows).cpu()
            seconds.append(time.perf_counter() - start_s)
    return SYMBOLS / statistics.median(seconds)


def measure(folder: Path) -> Iterator[Figure]:
    torch.manual_seed(0)
    model, file = Transformer().eval().requires_grad_(False), folder / "model.pt2"
    example, batch = torch.zeros(2, WINDOW, INPUTS), {0: torch.export.Dim.DYNAMIC}
    torch.export.save(torch.export.export(model, (example,), dynamic_shapes=(batch,)), file)
    model.to(place := "cuda" if DEVICE == "gpu" else "cpu")
    for precision, tolerance in TOLERANCES.items():
        rates, rows = served(file, precision)
        windows = torch.tensor(rows[..., :-1], dtype=torch.float32, device=place)
        np.testing.assert_allclose(rows[:, -1, -1], model(windows)[:, 0].cpu(), atol=tolerance, rtol=0)
        yield Figure(f"{precision}: windows", "bare PyTorch", bare_rate(model, windows, precision), "/s")
        for manner, rate in rates.items():
            yield Figure(f"{precision}: windows", f"warptape, {manner}", rate, "/s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        publish("transformer", measure(Path(scratch)), gpu=DEVICE == "gpu")

"""The small model on one core, beside ONNX Runtime on one thread, on the same windows."""

from functools import partial

import numpy as np

from benchmarks.common.lstm_models import SHAPES, onnx_of
from benchmarks.harness import Figure, best_seconds, publish
from support.models import runtime_session
from warptape.kernels.features.spec import ModelSpec
from warptape.kernels.models.recurrent.scorer import open_scorer

WIDTH, _, WINDOW = SHAPES["small"]
WINDOWS = 512


def with_warptape(mode, history):
    symbols = np.arange(history.shape[1], dtype=np.int32)
    scorer = open_scorer(ModelSpec("score", onnx_of("small"), ("x",) * WIDTH, WINDOW, mode), "cpu")

    def score_each(steps):
        return [scorer.score(symbols, step) for step in steps]

    score_each(history[-WINDOW:])
    return partial(score_each, history[WINDOW:].astype(float))


def with_runtime(history):
    session = runtime_session(onnx_of("small"))
    windows = [history[end - WINDOW + 1 : end + 1] for end in range(WINDOW, len(history))]
    return lambda: [session.run(None, {"window": window})[0] for window in windows]


def measure():
    for symbols in (1, 16, 128):
        steps = np.random.default_rng(0).normal(size=(WINDOWS // symbols, symbols, WIDTH)).astype(np.float32)
        history = steps[np.arange(-WINDOW, len(steps)) % len(steps)]  # a cycle, so that every round is alike
        subjects = {f"warptape, {mode}": with_warptape(mode, history) for mode in ("fresh", "sliding")}
        subjects["ONNX Runtime"] = with_runtime(history)
        wanted = subjects["ONNX Runtime"]()
        for subject, work in subjects.items():
            np.testing.assert_allclose(work(), wanted, atol=1e-5, rtol=0)
            microseconds = 1e6 * best_seconds(work, 5) / WINDOWS
            yield Figure(f"CPU time for each window, {symbols} at once", subject, microseconds, "us")


if __name__ == "__main__":
    publish("lstm_cpu", measure())

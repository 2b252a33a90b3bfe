import itertools
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from support.models import gru_model, lstm_model, runtime_scores
from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.spec import ModelSpec
from warptape.kernels.models.recurrent.scorer import open_scorer

WINDOW = 7
MODEL = lstm_model(3, units=(20, 9), outputs=2)
SPEC = ModelSpec("score", MODEL, ("a", "b", "c"), WINDOW)
MODES = ["fresh", "sliding", "carried"]


@pytest.fixture(
    params=[
        "cpu",
        pytest.param("gpu", marks=pytest.mark.gpu),
        pytest.param("resident", marks=pytest.mark.gpu),
    ]
)
def scorer_for(request):
    opened = []

    def scorer_for(mode, **changes):
        if request.param == "resident":
            changes |= {"resident": True, "symbols": ("AAA",)}
        opened.append(
            open_scorer(replace(SPEC, mode=mode, **changes), "cpu" if request.param == "cpu" else "gpu")
        )
        return opened[-1]

    yield scorer_for
    for scorer in opened:
        scorer.close()


def steps(count, instruments=5, seed=0, inputs=3):
    """Steps of a few busy instruments and some quiet ones, a few with a null input."""
    random = np.random.default_rng(seed)
    values = random.normal(size=(count, inputs))
    values[random.random(count) < 0.03, 0] = np.nan
    return (instruments * random.random(count) ** 2).astype(np.int32), values


def expected(mode, instruments, inputs, onnx=MODEL, window=WINDOW):
    return runtime_scores(onnx, instruments, inputs, None if mode == "carried" else window)


def in_batches(scorer, instruments, inputs, sizes):
    scores, start = [], 0
    for size in itertools.cycle(sizes):
        scores.append(scorer.score(instruments[start : start + size], inputs[start : start + size]))
        if (start := start + size) >= len(inputs):
            return np.concatenate(scores)


@pytest.mark.parametrize("mode", MODES)
def test_scores_match_onnx_runtime(scorer_for, mode):
    given = steps(1200, instruments=90)
    assert_allclose(
        in_batches(scorer_for(mode), *given, [300, 700]), expected(mode, *given), atol=1e-5, rtol=0
    )


@pytest.mark.parametrize("mode", ["fresh", "sliding"])
@pytest.mark.parametrize(
    ("inputs", "units", "window"), [(1, (1,), 1), (2, (5,), 2), (40, (33, 70, 17), 100), (128, (96, 96), 64)]
)
def test_any_shape_matches_onnx_runtime(scorer_for, mode, inputs, units, window):
    onnx, given = lstm_model(inputs, units), steps(2 * window + 90, instruments=2, inputs=inputs)
    scorer = scorer_for(mode, onnx=onnx, inputs=("x",) * inputs, window=window)
    scores = in_batches(scorer, *given, [1, 30, 2])
    assert_allclose(scores, expected(mode, *given, onnx, window), atol=1e-5, rtol=0)


@pytest.mark.parametrize("mode", MODES)
def test_a_gru_matches_onnx_runtime_in_any_batches_and_across_a_snapshot(scorer_for, mode):
    spec, (instruments, inputs) = replace(SPEC, onnx=gru_model(3, (20, 9), 2), mode=mode), steps(700)
    whole, scorer, twin = (scorer_for(mode, onnx=spec.onnx) for _ in range(3))
    scores = whole.score(instruments, inputs)
    assert_allclose(scores, expected(mode, instruments, inputs, spec.onnx), atol=1e-5, rtol=0)
    assert_array_equal(in_batches(scorer, instruments[:300], inputs[:300], [1, 2, 50]), scores[:300])
    twin.restore(scorer.snapshot())
    assert_array_equal(twin.score(instruments[300:], inputs[300:]), scores[300:])
    (on_cpu := open_scorer(spec, "cpu")).restore(scorer.snapshot())
    assert_allclose(on_cpu.score(instruments[300:500], inputs[300:500]), scores[300:500], atol=1e-5, rtol=0)
    twin.restore(on_cpu.snapshot())
    assert_allclose(twin.score(instruments[500:], inputs[500:]), scores[500:], atol=1e-5, rtol=0)


@pytest.mark.parametrize("mode", MODES)
def test_batch_boundaries_change_no_bit(scorer_for, mode):
    given = steps(700)
    whole = scorer_for(mode).score(*given)
    for sizes in ([1], [0, 2, 3, 50, 6, 7, 8]):
        assert_array_equal(in_batches(scorer_for(mode), *given, sizes), whole)


def test_a_sliding_window_gives_the_bits_of_a_fresh_one(scorer_for):
    given = steps(400)
    assert_array_equal(in_batches(scorer_for("sliding"), *given, [3, 40]), scorer_for("fresh").score(*given))


@pytest.mark.parametrize("mode", MODES)
def test_wild_neighbours_change_no_bit_and_recover(scorer_for, mode):
    instruments, inputs = steps(4000, instruments=250)
    wild = np.flatnonzero(instruments == 1)[:6]
    inputs[wild] = np.array([np.nan, np.inf, 1e39, 1e38, -3e38, 3e38])[:, None]
    scores = scorer_for(mode).score(instruments, inputs)
    own = instruments == 0
    assert_array_equal(scores[own], scorer_for(mode).score(instruments[own], inputs[own]))
    assert np.isnan(scores[wild[:3]]).all()
    later = (instruments == 1) & ~np.isnan(inputs[:, 0])
    assert np.isfinite(scores[later][2 * WINDOW :]).all()


@pytest.mark.parametrize("mode", MODES)
def test_a_forgotten_instrument_starts_again(scorer_for, mode):
    scorer, before, after = scorer_for(mode), steps(100), steps(100, seed=1)
    scorer.score(*before)
    scorer.forget(0)
    scorer.forget(1000)
    instruments = np.concatenate([np.where(before[0] == 0, 99, before[0]), after[0]])
    wanted = expected(mode, instruments, np.concatenate([before[1], after[1]]))[100:]
    assert_allclose(scorer.score(*after), wanted, atol=1e-5, rtol=0)


@pytest.mark.parametrize("mode", MODES)
def test_a_swap_recomputes_windows_and_resets_carried_states(scorer_for, mode):
    scorer, (instruments, inputs) = scorer_for(mode), steps(300)
    other, version = lstm_model(3, units=(6,), outputs=2, seed=1), scorer.version
    scorer.score(instruments[:100], inputs[:100])
    scorer.swap(other)
    start = 100 if mode == "carried" else 0
    wanted = expected(mode, instruments[start:], inputs[start:], other)[-200:]
    assert_allclose(in_batches(scorer, instruments[100:], inputs[100:], [1, 9]), wanted, atol=1e-5, rtol=0)
    assert version != scorer.version < 2**24


@pytest.mark.parametrize(
    ("onnx", "message"),
    [
        (lstm_model(4, outputs=2), "takes 4 inputs"),
        (lstm_model(3), "give 1 scores, not 2"),
        (b"text", "not an ONNX"),
    ],
    ids=["inputs", "outputs", "text"],
)
def test_weights_that_do_not_fit_leave_the_old_ones_serving(scorer_for, onnx, message):
    scorer, given = scorer_for("sliding"), steps(100)
    version, first = scorer.version, scorer.score(given[0][:50], given[1][:50])
    with pytest.raises(WarptapeError, match=f"model 'score': .*{message}"):
        scorer.swap(onnx)
    scores = np.concatenate([first, scorer.score(given[0][50:], given[1][50:])])
    assert_allclose(scores, expected("sliding", *given), atol=1e-5, rtol=0)
    assert scorer.version == version


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("swapped", [False, True])
def test_a_snapshot_goes_on_with_the_same_bits_and_moves_to_the_cpu(scorer_for, mode, swapped):
    scorer, twin, after = scorer_for(mode), scorer_for(mode), steps(200, instruments=12, seed=1)
    on_cpu = open_scorer(replace(SPEC, mode=mode), "cpu")
    if swapped:
        scorer.swap(lstm_model(3, outputs=2, seed=1))
    scorer.score(*steps(100, instruments=10))
    snapshot = scorer.snapshot()
    wanted = scorer.score(*after)
    twin.restore(snapshot)
    on_cpu.restore(snapshot)
    assert twin.version == scorer.version
    assert_array_equal(in_batches(twin, *after, [1, 20]), wanted)
    assert_allclose(on_cpu.score(*after), wanted, atol=1e-5, rtol=0)


def test_a_snapshot_of_another_model_is_refused():
    snapshot = open_scorer(replace(SPEC, onnx=lstm_model(3)), "cpu").snapshot()
    with pytest.raises(WarptapeError, match="checkpoint is of another model"):
        open_scorer(SPEC, "cpu").restore(snapshot)


@pytest.mark.parametrize("mode", MODES)
def test_a_large_batch_needs_no_memory_beyond_its_scores(mode):
    scorer, given = open_scorer(replace(SPEC, mode=mode), "cpu"), steps(20_000)
    tracemalloc.start()
    scores = scorer.score(*given)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < scores.nbytes + 100_000


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"window": 0}, "give the number of rows that it reads"),
        ({"window": 10**9}, "window must be from 1"),
        ({"inputs": ()}, "does not name its inputs"),
        ({"resident": True}, "must name its symbols"),
    ],
)
def test_bad_settings_are_named(changes, message):
    with pytest.raises(WarptapeError, match=message):
        open_scorer(replace(SPEC, **changes), "cpu")


def test_the_cpu_steps_up_to_fp32_and_says_so(caplog):
    assert open_scorer(replace(SPEC, precision="fp16"), "cpu").precision == "fp32"
    assert "fp16" in caplog.text

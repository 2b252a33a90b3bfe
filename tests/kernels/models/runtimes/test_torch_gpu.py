"""`torch.export` files on the GPU, against PyTorch's own scores on the CPU."""

import logging
from dataclasses import replace
from functools import partial
from importlib.resources import files

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from support.events import feature_set, rows_through_a_swap_and_a_restart
from support.models import exported
from support.nvrtc import compile_cuda
from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.spec import ModelSpec
from warptape.kernels.models.gpu import OPTIONS, constants
from warptape.kernels.models.runtimes import torch_export
from warptape.kernels.models.runtimes.torch_program import gpu_obstacle, load_program
from warptape.kernels.models.runtimes.window_plan import plan_windows
from warptape.stream.models import check_swap, completed, device_for

NAMES, WINDOW = ("a", "b", "c"), 5


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


def network(torch, seed=0, **options):
    def forward(x, convolution, gru, encoder):
        x = convolution((x * torch.tensor([1.0, 2.0, 0.5])).transpose(1, 2)).transpose(1, 2)
        return encoder(gru(x)[0])[:, -1, :2].tanh()

    torch.manual_seed(seed)
    layers = (
        torch.nn.Conv1d(3, 64, 2),
        torch.nn.GRU(64, 64, batch_first=True),
        torch.nn.TransformerEncoderLayer(64, 2, 16, batch_first=True),
    )
    return exported(torch, forward, *layers, **options)


@pytest.fixture(scope="module")
def trained(torch):
    model, file = network(torch)
    return model, completed(ModelSpec("score", file, NAMES))


def steps(count, instruments=7):
    random = np.random.default_rng(0)
    rows = random.normal(size=(count, 3))
    rows[::17, 1], rows[::41, 0] = np.nan, 1e39
    return (instruments * random.random(count) ** 2).astype(np.int32), rows


def expected(torch, model, instruments, rows):
    scores = np.full((len(rows), 2), np.nan)
    for instrument in set(instruments):
        own = np.flatnonzero((instruments == instrument) & (abs(rows) < 1e38).all(axis=1))
        windows = torch.tensor(rows[own], dtype=torch.float32).unfold(0, WINDOW, 1).transpose(1, 2)
        scores[own[WINDOW - 1 :]] = model(windows).detach()
    return scores


@pytest.mark.slow
def test_the_kernel_compiles():
    source = files("warptape.kernels.models.runtimes").joinpath("windows.cu").read_text()
    assert b"lay_out" in compile_cuda(constants({"WINDOW": 5, "INPUTS": 3}) + source, OPTIONS)


def test_a_plan_has_each_full_window_and_each_instruments_last():
    seen = np.array([0, 2, 9])
    plan = plan_windows(np.int32([2, 0, 1, 0, 1, 0, 0]), np.array([0, 1, 2, 3, 5, 6]), seen, 3, call_size=2)
    assert plan.order.tolist() == [1, 3, 5, 6, 2, 0] and plan.due_steps.tolist() == [5, 6, 2, 0]
    assert plan.due.tolist() == [[0, 0, 3, 0], [0, 0, 4, 1], [1, 4, 1, 0], [2, 5, 1, 1]]
    assert plan.kept.tolist() == [[0, 0, 4, 0], [1, 4, 1, 1], [2, 5, 1, 2]] and seen.tolist() == [4, 3, 10]


def with_table(torch, forward):
    return ModelSpec("score", exported(torch, partial(forward, torch), torch.nn.Embedding(6, 1))[1], NAMES)


def cast_without_gradients(torch, x, table):
    with torch.no_grad():
        indices = x[:, -1, 0].long()
    return table(indices)


def looked_up_outside_autocast(torch, x, table):
    with torch.autocast("cpu", enabled=False):
        return table(x[:, -1, 0].long())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (lambda _, x, table: table(x[:, -1, 0].long()), "it makes indices"),
        (lambda _, x, table: table((x[:, :, 0] > 0).sum(1)), "it makes indices"),
        (lambda torch, x, table: table(torch.where(x[:, -1, 0] > 2, 7, 0) + 1), "it makes indices"),
        (cast_without_gradients, "it makes indices"),
        (looked_up_outside_autocast, "it makes indices"),
        (lambda torch, x, _: torch._assert_async((x >= 0).all()) or x[:, -1], "it asserts"),
        (lambda _, x, __: x[:, -1] + 0 * x[x > 0].sum(), "its values decide"),
    ],
)
def test_a_graph_that_could_stop_the_gpu_stays_on_the_cpu(torch, forward, cause):
    spec = with_table(torch, forward)
    assert device_for(spec, None, "gpu") == "cpu"
    with pytest.raises(WarptapeError, match=f"cannot run on the GPU, since {cause}"):
        device_for(spec, "gpu", "gpu")


@pytest.mark.slow
@pytest.mark.parametrize(
    "forward",
    [
        lambda torch, x, table: (x + table(torch.arange(5).expand_as(x[:, :, 0])))[:, -1],
        lambda _, x, __: (x[:, -1].argmax(1), x.max(1).values),
        lambda _, x, __: (x > 0.5).sum(1) / 5,
    ],
)
def test_positions_labels_and_counts_are_no_obstacle(torch, trained, monkeypatch, forward):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    for spec in (with_table(torch, forward), trained[1]):
        assert not gpu_obstacle(load_program(spec.onnx).module(check_guards=False))


@pytest.mark.gpu
def test_a_swap_to_a_graph_that_cannot_be_recorded_is_refused_beforehand(torch, trained):
    """An inverse waits for the GPU, to learn whether there is one."""
    old, given = trained[1], steps(100)
    _, file = exported(torch, lambda x: torch.linalg.inv(x[:, :3] + 5 * torch.eye(3))[:, 0, :2])
    scorer, twin = (torch_export.open_scorer(old, "gpu") for _ in range(2))
    with pytest.raises(WarptapeError, match="PyTorch cannot run it on the GPU"):
        check_swap(old, replace(old, onnx=file), is_on_gpu=True)
    check_swap(old, replace(old, onnx=network(torch, seed=1)[1]), is_on_gpu=True)
    assert_array_equal(scorer.score(*given), twin.score(*given))


@pytest.mark.gpu
def test_tf32_stays_off_though_the_process_has_it_on_and_a_relu_hides_no_nan(torch):
    def forward(x, first, second, last):
        return last(second(first(x.log()).relu()).relu())

    torch.manual_seed(0)
    layers = (torch.nn.Linear(*sizes) for sizes in ((3, 256), (256, 256), (256, 2)))
    spec, given = ModelSpec("score", exported(torch, forward, *layers, shape=(2, 3))[1], NAMES), steps(900)
    torch.set_float32_matmul_precision("high")
    try:
        scorer = torch_export.open_scorer(spec, "gpu")
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")
    ours, on_cpu = scorer.score(*given), torch_export.open_scorer(spec, "cpu").score(*given)
    is_scored = np.isfinite(on_cpu)
    assert_allclose(ours[is_scored], on_cpu[is_scored], atol=1e-5, rtol=0)
    assert 0 < is_scored.mean() < 0.2 and np.isnan(ours[~is_scored]).all()


@pytest.mark.gpu
def test_scores_are_pytorchs_in_any_batches_and_a_checkpoint_opens_on_either_device(torch, trained):
    (model, spec), (instruments, rows) = trained, steps(900)
    whole, first = (torch_export.open_scorer(spec, "gpu") for _ in range(2))
    scores = whole.score(instruments, rows)
    assert_allclose(scores, expected(torch, model, instruments, rows), atol=1e-5, rtol=0)
    parts = np.split(np.arange(400), [1, 2, 2, 30, 33, 330])
    assert_array_equal(
        np.vstack([first.score(instruments[each], rows[each]) for each in parts]), scores[:400]
    )
    on_cpu = torch_export.open_scorer(spec, "cpu")
    on_cpu.restore(first.snapshot())
    assert_allclose(on_cpu.score(instruments[400:450], rows[400:450]), scores[400:450], atol=1e-5, rtol=0)
    whole.restore(on_cpu.snapshot())
    assert_array_equal(whole.score(instruments[450:], rows[450:]), scores[450:])


@pytest.mark.gpu
def test_a_fixed_batch_and_single_rows_are_served(torch):
    instruments, rows = steps(200)
    model, file = network(torch, is_dynamic=False)
    scores = torch_export.open_scorer(ModelSpec("score", file, NAMES), "gpu").score(instruments, rows)
    assert_allclose(scores, expected(torch, model, instruments, rows), atol=1e-5, rtol=0)
    _, file = exported(torch, lambda x, layer: layer(x).log(), torch.nn.Linear(3, 2), shape=(2, 3))
    scorers = (torch_export.open_scorer(ModelSpec("score", file, NAMES), each) for each in ("gpu", "cpu"))
    ours, on_cpu = (scorer.score(instruments, rows) for scorer in scorers)
    assert_allclose(np.exp(ours), np.exp(on_cpu), atol=1e-5, rtol=0)


@pytest.mark.gpu
def test_bf16_is_kept_within_the_tolerance_and_steps_up_beyond_it(torch, trained, caplog):
    caplog.set_level(logging.INFO)
    (model, spec), given = trained, steps(300)
    errors = []
    for tolerance in (0.1, 2e-5):
        scorer = torch_export.open_scorer(replace(spec, precision="bf16", tolerance=tolerance), "gpu")
        errors.append(np.nanmax(abs(scorer.score(*given) - expected(torch, model, *given))))
    assert errors[1] < 1e-5 < 1e-4 < errors[0] < 0.1
    assert "stepping up to fp16" in caplog.text and "stepping up to fp32" in caplog.text


@pytest.mark.gpu
def test_attention_is_one_fused_kernel(torch, trained):
    scorer = torch_export.open_scorer(trained[1], "gpu")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        scorer.score(*steps(100))
    names = " ".join(event.name for event in profile.events())
    assert "cudaGraphLaunch" in names and any(word in names for word in ("fmha", "flash", "sdpa"))


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_an_engine_gives_the_cpus_scores_through_a_swap_and_a_restart(torch, trained, device):
    inputs = {"a": "10 * (price - lag(price, 3))", "b": "size / 1000", "c": "imbalance"}
    features = feature_set(inputs, on="trade", models=(replace(trained[1], symbols=("AAA", "CCC")),))
    other = network(torch, seed=1)[1]

    def scores_on(**options):
        parts = rows_through_a_swap_and_a_restart(features, other, 900, **options)
        return np.concatenate([rows["score_1"] for rows in parts])

    scores = scores_on(device=device, model_devices={"score": "gpu"})
    assert_allclose(scores, scores_on(), atol=1e-5, rtol=0)
    assert 0.1 < np.isfinite(scores).mean() < 1

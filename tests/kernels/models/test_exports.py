"""Real exports of every kind of network, against their trainers' own scores."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from support.models import EXPORT_WINDOW, EXPORTS, trainers_scores
from warptape.kernels.features.spec import ModelSpec
from warptape.stream.models import completed, serving_of

NAMES = ("a", "b", "c")
OWN, RUNTIME = "warptape", "ONNX Runtime"
SERVED_BY = {
    "mlp": OWN,
    "logistic": OWN,
    "gru": OWN,
    "gru_time_first": OWN,
    "clipped_lstm": OWN,
    "two_way_gru": RUNTIME,
    "cnn": RUNTIME,
    "conv_lstm": RUNTIME,
    "transformer": RUNTIME,
}
RUNTIMES = {f"torch_{way}_{name}": SERVED_BY[name] for way in ("script", "dynamo") for name in SERVED_BY}
RUNTIMES |= {"keras_mlp": OWN, "keras_gru": RUNTIME, "keras_cnn": RUNTIME}

ROWS = np.random.default_rng(0).normal([1, -2, 30], [1, 2, 5], (200, 3)).astype(np.float32).astype(float)
TARGET = np.tanh(ROWS[:, 0] - 1) + (ROWS[:, 1] + 2) / 4
TARGETS = {"real": TARGET, "pair": np.column_stack([TARGET, -(TARGET**2) / 4])}
TARGETS |= {"two": np.where(TARGET > 0, "up", "down"), "three": np.digitize(TARGET, [-0.5, 0.5])}


def scores_of(spec, rows, runtime, size=None, device="cpu"):
    kind, description, _ = serving_of(spec)
    assert description.runtime.startswith(runtime)
    scorer = kind.open_scorer(completed(spec), device)
    batches = np.split(rows, range(size, len(rows), size)) if size else [rows]
    return np.concatenate([scorer.score(np.zeros(len(batch), np.int32), batch) for batch in batches])


@pytest.mark.parametrize("name", RUNTIMES)
def test_an_export_needs_only_its_inputs_named_and_scores_as_its_trainer_does(name):
    spec = ModelSpec("score", (EXPORTS / f"{name}.onnx").read_bytes(), NAMES)
    rows, expected = trainers_scores(name)
    scores = scores_of(spec, rows, RUNTIMES[name])
    assert_allclose(scores[EXPORT_WINDOW - 1 :], expected, atol=1e-5, rtol=0)
    is_of_rows = name.endswith(("mlp", "logistic"))
    assert completed(spec).window == (0 if is_of_rows else EXPORT_WINDOW)
    assert np.isnan(scores[: EXPORT_WINDOW - 1]).all() != is_of_rows
    for size in (1, 7):
        assert_array_equal(scores_of(spec, rows, RUNTIMES[name], size), scores)


@pytest.mark.gpu
@pytest.mark.parametrize("keys", [{}, {"resident": True, "symbols": ("AAA",)}], ids=["batch", "resident"])
@pytest.mark.parametrize(
    "name", ["torch_dynamo_gru", "torch_script_gru_time_first", "torch_dynamo_clipped_lstm"]
)
def test_a_recurrent_export_scores_as_its_trainer_does_on_the_gpu(name, keys):
    spec = ModelSpec("score", (EXPORTS / f"{name}.onnx").read_bytes(), NAMES, **keys)
    rows, expected = trainers_scores(name)
    assert_allclose(
        scores_of(spec, rows, OWN, device="gpu")[EXPORT_WINDOW - 1 :], expected, atol=1e-5, rtol=0
    )


def pipeline_of(*steps):
    from sklearn import ensemble, linear_model, neural_network, pipeline, preprocessing, svm

    names = {
        key: value
        for module in (ensemble, linear_model, neural_network, preprocessing, svm)
        for key, value in vars(module).items()
    }
    mlp = {"hidden_layer_sizes": (9, 5), "max_iter": 20, "random_state": 0}
    options = {
        "MLPRegressor": mlp | {"activation": "tanh"},
        "MLPClassifier": mlp,
        "MinMaxScaler": {"clip": True},
    }
    options["RandomForestClassifier"] = {"n_estimators": 5, "random_state": 0}
    return pipeline.make_pipeline(*(names[step](**options.get(step, {})) for step in steps))


@pytest.mark.filterwarnings("ignore:Stochastic Optimizer")
@pytest.mark.parametrize(
    ("steps", "target", "runtime"),
    [
        ("Ridge", "real", OWN),
        ("StandardScaler Ridge", "pair", OWN),
        ("StandardScaler LogisticRegression", "two", OWN),
        ("StandardScaler LogisticRegression", "three", OWN),
        ("RobustScaler RidgeClassifier", "three", OWN),
        ("RobustScaler RidgeClassifier", "two", RUNTIME),
        ("MinMaxScaler MLPRegressor", "real", OWN),
        ("StandardScaler MLPRegressor", "pair", OWN),
        ("StandardScaler MLPClassifier", "two", OWN),
        ("MaxAbsScaler MLPClassifier", "three", OWN),
        ("StandardScaler RandomForestClassifier", "two", RUNTIME),
        ("StandardScaler RandomForestClassifier", "three", RUNTIME),
        ("StandardScaler PolynomialFeatures Ridge", "pair", RUNTIME),
        ("StandardScaler SVR", "real", RUNTIME),
    ],
)
def test_a_pipeline_scores_as_scikit_learn_does(steps, target, runtime):
    skl2onnx = pytest.importorskip("skl2onnx")
    model = pipeline_of(*steps.split()).fit(ROWS[:100], TARGETS[target][:100])
    file = skl2onnx.to_onnx(model, ROWS[:1].astype(np.float32)).SerializeToString()
    methods = ("predict_proba", "decision_function", "predict")
    expected = next(getattr(model, name) for name in methods if hasattr(model, name))(ROWS).reshape(200, -1)
    scores = scores_of(ModelSpec("score", file, NAMES), ROWS, runtime)
    assert_allclose(scores, expected[:, -1:] if target == "two" else expected, atol=1e-5, rtol=0)


def test_a_pipeline_that_was_exported_with_a_data_frame_names_its_inputs():
    skl2onnx = pytest.importorskip("skl2onnx")
    from sklearn.compose import make_column_transformer
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    frame = pd.DataFrame(
        {"move": ROWS[:, 0].astype(np.float32), "side": np.sign(ROWS[:, 1]).astype(np.int64)}
    )
    columns = (StandardScaler(), ["move"]), (OneHotEncoder(handle_unknown="ignore"), ["side"])
    model = pipeline_of("Ridge")
    model.steps.insert(0, ("columns", make_column_transformer(*columns)))
    spec = ModelSpec("score", skl2onnx.to_onnx(model.fit(frame, TARGET), frame[:1]).SerializeToString(), ())
    assert completed(spec).inputs == ("move", "side")
    assert_allclose(
        scores_of(spec, frame.to_numpy(float), RUNTIME)[:, 0], model.predict(frame), atol=1e-5, rtol=0
    )

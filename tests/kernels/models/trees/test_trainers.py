"""Real exports, against each trainer's own predictions, on rows that sit on the thresholds."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from support.events import GPU
from support.forests import awkward_rows, lightgbm_text, onnx_regressor, random_trees
from support.models import runtime_session
from warptape.kernels.errors import WarptapeError
from warptape.kernels.features.spec import ModelSpec
from warptape.kernels.models.trees.scorer import describe, open_scorer
from warptape.stream.models import serving_of

WIDTH = 4
RANDOM = np.random.default_rng(0)
WHOLE = np.column_stack([RANDOM.normal(size=(600, 3)), RANDOM.integers(40, size=600)])
WHOLE[RANDOM.random(600) < 0.2, 1] = 0
SIGNAL = WHOLE[:, 0] + np.sin(3 * WHOLE[:, 1]) + (WHOLE[:, 1] == 0) + WHOLE[:, 2] / 2 + (WHOLE[:, 3] % 3 == 0)
HOLED = np.where(RANDOM.random(WHOLE.shape) < [0.1, 0.1, 0, 0.05], np.nan, WHOLE)
TARGETS = {
    "real": SIGNAL,
    "positive": np.exp(SIGNAL / 3),
    "two": (SIGNAL > 0.5).astype(int),
    "three": np.digitize(SIGNAL, [0, 1]),
    "pair": np.column_stack([SIGNAL, WHOLE[:, 2]]),
}
LEVELS = [-1, 0, 1, 7, 300]


@pytest.fixture(params=["cpu", GPU])
def check(request):
    def check(file, rows, expected, tolerance):
        scorer = open_scorer(ModelSpec("score", file, ("x",) * rows.shape[1]), request.param)
        scores = scorer.score(np.zeros(len(rows), np.int32), rows)
        assert np.nanstd(expected) > 0
        assert_allclose(scores, np.reshape(expected, (len(rows), -1)), atol=tolerance, rtol=tolerance)

    return check


@pytest.fixture
def lightgbm():
    return pytest.importorskip("lightgbm")


@pytest.fixture
def xgboost():
    return pytest.importorskip("xgboost")


def rows_at(thresholds):
    thresholds = np.array(thresholds, float)
    return np.vstack([HOLED, awkward_rows(3000, WIDTH, thresholds[abs(thresholds) < 1e30])])


def frame_with(levels):
    column = pd.Categorical(np.array(levels)[WHOLE[:, 3].astype(int) % 3 * 2 - (WHOLE[:, 3] > 29)], levels)
    column[::17] = np.nan
    return pd.DataFrame({"a": HOLED[:, 0], "kind": column, "b": HOLED[:, 1], "c": HOLED[:, 2]})


def train_lightgbm(lightgbm, rows, target, categories="auto", **parameters):
    parameters = {
        "verbose": -1,
        "num_threads": 1,
        "min_data_per_group": 5,
        "min_data_in_leaf": 5,
    } | parameters
    return lightgbm.train(parameters, lightgbm.Dataset(rows, target, categorical_feature=categories), 12)


@pytest.mark.parametrize(
    ("target", "parameters"),
    [
        ("real", {}),
        ("real", {"zero_as_missing": True}),
        ("real", {"use_missing": False}),
        ("real", {"categories": [3]}),
        ("real", {"categories": [3], "max_cat_to_onehot": 64, "zero_as_missing": True}),
        ("real", {"reg_sqrt": True}),
        ("real", {"boosting": "dart"}),
        ("real", {"objective": lambda guess, data: (guess - data.get_label(), np.ones(len(guess)))}),
        *(("real", {"objective": name}) for name in ("l1", "huber", "fair", "quantile", "mape")),
        *(("positive", {"objective": name}) for name in ("poisson", "gamma", "tweedie")),
        *(("two", {"objective": name}) for name in ("binary", "cross_entropy", "cross_entropy_lambda")),
        ("two", {"objective": "binary", "sigmoid": 0.7}),
        ("two", {"objective": "binary", "boosting": "rf", "bagging_freq": 1, "bagging_fraction": 0.6}),
        ("three", {"objective": "multiclass", "num_class": 3}),
        ("three", {"objective": "multiclassova", "num_class": 3, "sigmoid": 2}),
    ],
)
def test_lightgbm(lightgbm, check, target, parameters):
    booster = train_lightgbm(lightgbm, HOLED, TARGETS[target], **parameters)
    text = booster.model_to_string()
    rows = rows_at(" ".join(re.findall("^threshold=(.*)", text, re.MULTILINE)).split())
    check(text.encode(), rows, booster.predict(rows, num_threads=1), 1e-12)


def test_lightgbm_with_every_kind_of_split_and_infinite_inputs(lightgbm, check):
    trees = random_trees(70, 5, WIDTH)
    file = lightgbm_text(trees, WIDTH, is_varied=True)
    rows = rows_at(trees[0].thresholds)
    rows[::7, 0], rows[::11, 1] = np.inf, -np.inf
    check(file, rows, lightgbm.Booster(model_str=file.decode()).predict(rows, num_threads=1), 0)


def test_lightgbm_with_no_split_and_windows_line_ends(lightgbm):
    booster = train_lightgbm(lightgbm, HOLED, SIGNAL, min_gain_to_split=1e9)
    file = booster.model_to_string().replace("\n", "\r\n").encode()
    scores = open_scorer(ModelSpec("score", file, ("x",) * WIDTH), "cpu").score(
        np.zeros(600, np.int32), HOLED
    )
    assert_array_equal(scores[:, 0], booster.predict(HOLED))


def test_lightgbm_on_a_frame_takes_its_names_and_the_values_of_its_categories(lightgbm, check):
    frame = frame_with(LEVELS)
    booster = train_lightgbm(lightgbm, frame, SIGNAL)
    file = booster.model_to_string().encode()
    assert describe(ModelSpec("score", file, ())).inputs == tuple(frame)
    frame["kind"] = frame["kind"].cat.rename_categories({7: 2})  # one that it has not seen
    check(file, frame.astype(float).to_numpy(), booster.predict(frame), 1e-12)


@pytest.mark.parametrize(
    ("rows", "parameters", "message"),
    [
        (WHOLE, {"linear_tree": True}, "linear trees are not supported"),
        (frame_with(list("vwxyz")), {}, "its categories are text"),
        (frame_with(LEVELS), {"categories": []}, "which inputs were pandas categories"),
    ],
)
def test_what_lightgbm_makes_and_cannot_be_served_is_named(lightgbm, rows, parameters, message):
    file = train_lightgbm(lightgbm, rows, SIGNAL, **parameters).model_to_string().encode()
    with pytest.raises(WarptapeError, match=message):
        describe(ModelSpec("score", file, ()))


def train_xgboost(xgboost, data, **parameters):
    booster = xgboost.train({"nthread": 1, "max_depth": 4} | parameters, data, 8)
    return booster, bytes(booster.save_raw("json"))


@pytest.mark.parametrize(
    ("target", "parameters"),
    [
        ("real", {}),
        ("real", {"types": "qqqc"}),
        ("real", {"types": "qqqc", "max_cat_to_onehot": 64}),
        ("real", {"tree_method": "exact", "gamma": 3}),
        ("real", {"booster": "dart", "rate_drop": 0.5}),
        ("real", {"num_parallel_tree": 3, "subsample": 0.6}),
        ("real", {"objective": "reg:quantileerror", "quantile_alpha": [0.2, 0.8]}),
        ("pair", {}),
        *(("real", {"objective": f"reg:{name}error"}) for name in ("absolute", "pseudohuber")),
        *(("positive", {"objective": name}) for name in ("count:poisson", "reg:gamma", "reg:tweedie")),
        *(("positive", {"objective": name}) for name in ("reg:squaredlogerror", "survival:cox")),
        *(("two", {"objective": f"binary:{name}"}) for name in ("logistic", "logitraw", "hinge")),
        *(
            ("two", {"objective": name})
            for name in ("reg:logistic", "rank:pairwise", "rank:ndcg", "rank:map")
        ),
        ("three", {"objective": "multi:softprob", "num_class": 3}),
    ],
)
def test_xgboost(xgboost, check, target, parameters):
    parameters = dict(parameters)
    options = {"feature_types": list(parameters.pop("types", "qqqq")), "enable_categorical": True}
    booster, file = train_xgboost(xgboost, xgboost.DMatrix(HOLED, TARGETS[target], **options), **parameters)
    lists = re.findall(rb'"split_conditions":(\[.*?\])', file)
    rows = rows_at(np.concatenate([json.loads(each) for each in lists]).astype(np.float32))
    check(file, rows, booster.predict(xgboost.DMatrix(rows, **options)), 1e-6)


def test_xgboost_on_a_frame_takes_its_names_and_the_values_of_its_categories(xgboost, check):
    frame = frame_with(LEVELS)
    data = xgboost.DMatrix(frame, SIGNAL, enable_categorical=True)
    booster, file = train_xgboost(xgboost, data)
    assert describe(ModelSpec("score", file, ())).inputs == tuple(frame)
    check(file, frame.astype(float).to_numpy(), booster.predict(data), 1e-6)


def test_xgboost_after_early_stopping_uses_the_trees_that_its_own_predict_does(xgboost, check, tmp_path):
    model = xgboost.XGBClassifier(n_jobs=1, early_stopping_rounds=3, learning_rate=0.9)
    labels = TARGETS["three"]
    model.fit(HOLED[:300], labels[:300], eval_set=[(HOLED[300:], labels[300:])], verbose=False)
    model.save_model(path := tmp_path / "model.json")
    assert model.best_iteration + 1 < model.get_booster().num_boosted_rounds()
    check(path.read_bytes(), HOLED, model.predict_proba(HOLED), 1e-6)
    booster = model.get_booster()
    check(bytes(booster.save_raw("json")), HOLED, booster.predict(xgboost.DMatrix(HOLED)), 1e-6)


@pytest.mark.parametrize(
    ("rows", "parameters", "message"),
    [
        (WHOLE, {"booster": "gblinear", "max_depth": None}, "booster 'gblinear' is not supported"),
        (WHOLE, {"multi_strategy": "multi_output_tree"}, "leaves with several values"),
        (frame_with(list("vwxyz")), {}, "its categories are text"),
    ],
)
def test_what_xgboost_makes_and_cannot_be_served_is_named(xgboost, rows, parameters, message):
    data = xgboost.DMatrix(rows, TARGETS["pair"], enable_categorical=True)
    with pytest.raises(WarptapeError, match=message):
        describe(ModelSpec("score", train_xgboost(xgboost, data, **parameters)[1], ()))


def onnx_rows(model):
    entries = (entry for node in model.graph.node for entry in node.attribute)
    return rows_at(next(entry.floats for entry in entries if entry.name == "nodes_values"))


@pytest.mark.parametrize(
    ("name", "target"),
    [
        *((f"{name}Regressor", "real") for name in ("RandomForest", "GradientBoosting", "DecisionTree")),
        ("ExtraTreesRegressor", "pair"),
        *(
            (f"{name}Classifier", target)
            for name in ("RandomForest", "GradientBoosting", "DecisionTree")
            for target in ("two", "three")
        ),
    ],
)
def test_scikit_learn(check, name, target):
    skl2onnx = pytest.importorskip("skl2onnx")
    from sklearn import ensemble, tree

    kind = getattr(tree if name.startswith("Decision") else ensemble, name)
    options = {} if name.startswith("Decision") else {"n_estimators": 8}
    model = kind(max_depth=6, random_state=0, **options).fit(WHOLE, TARGETS[target])
    exported = skl2onnx.to_onnx(model, WHOLE[:1].astype(np.float32))
    rows = onnx_rows(exported)
    expected = (model.predict if name.endswith("Regressor") else model.predict_proba)(np.nan_to_num(rows))
    expected[np.isnan(rows).any(axis=1)] = np.nan  # the export does not say where they go
    check(exported.SerializeToString(), rows, expected[:, 1] if target == "two" else expected, 1e-6)


def test_scikit_learns_histogram_boosting_keeps_its_missing_values(check):
    skl2onnx = pytest.importorskip("skl2onnx")
    from sklearn.ensemble import HistGradientBoostingClassifier
    from threadpoolctl import threadpool_limits

    with threadpool_limits(1):
        model = HistGradientBoostingClassifier(max_iter=5).fit(HOLED, TARGETS["two"])
        expected = model.predict_proba(HOLED)[:, 1]
    check(skl2onnx.to_onnx(model, WHOLE[:1].astype(np.float32)).SerializeToString(), HOLED, expected, 1e-6)


@pytest.mark.parametrize("target", ["real", "two", "three"])
@pytest.mark.parametrize("nan_mode", ["Min", "Max"])
def test_catboost(check, tmp_path, target, nan_mode):
    catboost = pytest.importorskip("catboost")
    import onnx

    kind = catboost.CatBoostRegressor if target == "real" else catboost.CatBoostClassifier
    model = kind(iterations=8, depth=4, nan_mode=nan_mode, thread_count=1, allow_writing_files=False)
    model.fit(HOLED, TARGETS[target], verbose=False)
    model.save_model(path := tmp_path / "model.onnx", format="onnx")
    rows = onnx_rows(onnx.load(path))
    expected = model.predict(rows) if target == "real" else model.predict_proba(rows)
    check(path.read_bytes(), rows, expected[:, 1] if target == "two" else expected, 1e-6)


def train_catboost(folder, kind, loss, target):
    model = getattr(pytest.importorskip("catboost"), f"CatBoost{kind}")(
        loss_function=loss, iterations=8, depth=4, thread_count=1, allow_writing_files=False
    )
    model.fit(HOLED, target, verbose=False)
    model.save_model(path := folder / "model.onnx", format="onnx")
    return model, path.read_bytes()


@pytest.mark.parametrize("loss", ["Poisson", "Tweedie:variance_power=1.5"])
def test_catboost_has_the_link_that_its_export_drops(check, tmp_path, loss):
    model, file = train_catboost(tmp_path, "Regressor", loss, TARGETS["positive"])
    check(file, HOLED, model.predict(HOLED), 1e-6)
    with pytest.raises(WarptapeError, match=r"has the wrong link.*leave out its providers"):
        serving_of(ModelSpec("score", file, ("x",) * WIDTH, providers=("CPUExecutionProvider",)))


@pytest.mark.parametrize("target", ["two", "three"])
def test_catboosts_one_against_all_is_no_softmax(check, tmp_path, target):
    model, file = train_catboost(tmp_path, "Classifier", "MultiClassOneVsAll", TARGETS[target])
    expected = model.predict_proba(HOLED)
    check(file, HOLED, expected[:, 1] if target == "two" else expected, 1e-6)


@pytest.mark.parametrize(
    ("kind", "loss", "target"),
    [
        ("Classifier", "MultiLogloss", (TARGETS["pair"] > 0).astype(int)),
        ("Regressor", "MultiRMSE", TARGETS["pair"]),
        ("Regressor", "RMSEWithUncertainty", SIGNAL),
    ],
)
def test_catboost_with_several_targets_is_refused_by_name(tmp_path, kind, loss, target):
    _, file = train_catboost(tmp_path, kind, loss, target)
    with pytest.raises(WarptapeError, match=f"the loss {loss} is wrong"):
        describe(ModelSpec("score", file, ("x",) * WIDTH))


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE"])
def test_every_mode_of_split_matches_onnx_runtime(check, aggregate):
    trees, random = random_trees(20, 3, WIDTH), np.random.default_rng(1)
    modes = random.choice([f"BRANCH_{name}" for name in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")], (20, 15))
    modes[:, 7:] = "LEAF"
    attributes = {
        "nodes_modes": modes.ravel().tolist(),
        "aggregate_function": aggregate,
        "base_values": [0.5],
    }
    attributes["nodes_missing_value_tracks_true"] = random.integers(2, size=modes.size).tolist()
    file = onnx_regressor(trees, WIDTH, ["Identity"], ["Identity"], **attributes)
    rows = rows_at(np.concatenate([tree.thresholds[:3] for tree in trees]))
    check(file, rows, runtime_session(file).run(None, {"rows": rows.astype(np.float32)})[0], 1e-6)

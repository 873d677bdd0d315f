"""A stored model is served without JAX or scikit-learn, and answers as its estimator does."""

import inspect
import pathlib
import subprocess
import sys

import numpy as np
import pytest

import jaxsel
from jaxsel.storage.layouts import OUTPUT_SETTING
from tests.fitted import RECIPES
from tests.storage.answers import OF_ROWS, POINTS, STORED, plain

ROOT = pathlib.Path(__file__).parents[2]
FILES = sorted(STORED.glob("*/*.npz"))


def run(script, *arguments):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.filterwarnings("ignore:No features were selected")  # by a small budget
@pytest.mark.parametrize("file", FILES, ids=lambda f: f"{f.parent.name}-{f.stem}")
def test_every_stored_file_gives_its_estimators_answers(file):
    served, model, X = jaxsel.serving.load(file), jaxsel.load(file), RECIPES[file.stem].X
    model, rows = getattr(model, "best_estimator_", model), X if isinstance(X, list) else X[:6]
    vars(model).pop(OUTPUT_SETTING, None)  # a predictor gives arrays
    offset = RECIPES[file.stem].offsets(slice(6))
    assert not hasattr(served, "fit")
    assert served.support_.tolist() == model.support_.tolist()
    for name in ("feature_order_", "selected_features_", "outliers_"):
        assert plain(getattr(served, name, None)) == plain(getattr(model, name, None)), name
    for name in (*OF_ROWS, "next_decision"):
        assert hasattr(served, name) == hasattr(model, name), name
        if name in OF_ROWS and hasattr(model, name):
            keys = POINTS.keys() & inspect.signature(getattr(model, name)).parameters
            for options in ({}, *({key: POINTS[key]} for key in keys)):
                options |= {} if name in ("transform", "effects") else offset
                found, expected = (getattr(own, name)(rows, **options) for own in (served, model))
                np.testing.assert_equal(plain(found), plain(expected))
    if hasattr(model, "next_decision"):
        assert served.next_decision({}).to_dict() == model.next_decision({}).to_dict()
    if hasattr(model, "coefficient_table"):
        np.testing.assert_equal(plain(served.coefficient_table()), plain(model.coefficient_table()))


def test_a_served_search_refuses_what_the_search_does():
    file, X = STORED / "v3/PathCV.npz", RECIPES["PathCV"].X
    search = jaxsel.load(file)
    unused = np.flatnonzero(~search.support_)[0]
    X = X.assign(**{X.columns[unused]: np.nan})
    for model in (search, jaxsel.serving.load(file)):
        with pytest.raises(ValueError, match="NaN in column"):
            model.predict(X)


def test_a_services_likely_mistakes_are_named():
    model = jaxsel.serving.load(file := STORED / "v3/AnytimeRegressor.npz")
    with pytest.raises(TypeError, match=r"mapping.*next_decision"):
        model.predict({"a": 1.0})
    with pytest.raises(TypeError, match="BytesIO"):
        jaxsel.serving.load(file.read_bytes())


def test_serving_imports_only_numpy():
    script = """
import sys, warnings
barred = ["jax", "jaxlib", "optax", "chex", "sklearn", "scipy", "pandas", "narwhals", "psutil"]

class Barred:
    def find_spec(self, name, *_):
        assert name not in barred, name

sys.meta_path.insert(0, Barred())
import numpy as np
from jaxsel import serving

warnings.filterwarnings("ignore", "X does not have valid feature names")
for file in sys.argv[1:]:
    model = serving.load(file)
    model = model._with_offset(0 if model._has_offset else None)
    X = np.zeros((3, model.n_features_in_), object)
    for column, levels in model.table_.encoding.levels.items():
        X[:, column] = levels[0]
    for name in ("predict", "predict_proba", "decide", "score_samples", "predict_marginals"):
        if hasattr(model, name):
            getattr(model, name)([X] if "CRF" in file else X)
            print(name)
    if model.table_.encoding.names and hasattr(model, "predict") and "CRF" not in file:
        model.predict([dict(zip(model.feature_names_in_, row)) for row in X])
    if hasattr(model, "next_decision"):
        columns, known = model.table_.features.columns_by_key, {}
        while (step := model.next_decision(known)).feature is not None:
            values = X[0, columns[step.feature]].tolist()
            known[step.feature] = values[0] if len(values) == 1 else values
        model.next_decision({}, in_hand=known)
"""
    predicting = [file for file in FILES if not file.stem.startswith(("Stability", "Sample"))]
    called = run(script, *FILES).split()
    assert called.count("predict") + called.count("score_samples") == len(predicting)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="it cannot fork")
@pytest.mark.sweep
@pytest.mark.parametrize("belief", ["naive_bayes", "auto"])
def test_a_forked_process_predicts_and_refuses_to_fit(belief):
    script = """
import os, signal, sys
import numpy as np
import jaxsel

rng = np.random.default_rng(0)
X = rng.normal(size=(100, 4))
y = (X[:, 0] + 0.3 * rng.normal(size=100) > 0).astype(int)
names = "AnytimeRegressor", "FoBaRegressor", "SparseBoostClassifier"
models = [getattr(jaxsel, name)().fit(X, y) for name in names]
models.append(jaxsel.ETANAClassifier(model=sys.argv[1]).fit(X, y))
before = [model.predict(X) for model in models]
if not os.fork():
    signal.alarm(60)
    for model, expected in zip(models, before):
        print(np.array_equal(model.predict(X[:37]).round(9), expected[:37].round(9)))
    for call in (
        lambda: models[0].fit(X, y),
        lambda: jaxsel.PathCV(models[1]).fit(X, y),
        lambda: jaxsel.foba.fit(X, y),
        lambda: jaxsel.foba.minimize(lambda w: w @ w, np.ones(3), max_features=1),
        lambda: jaxsel.linalg.gram_view(X, y),
        lambda: jaxsel.anytime.timeliness([0, 1, 3], [1, 0.5, 0.3]),
        lambda: models[0].path_.coefficients(1),
        lambda: jaxsel.plot.coefficient_path(models[1]),
    ):
        try:
            call()
        except RuntimeError as error:
            print("spawn" in str(error))
    print(np.array_equal(models[0].predict(X), before[0]), flush=True)
    os._exit(0)
assert os.wait()[1] == 0
"""
    assert run(script, belief).split() == ["True"] * 13

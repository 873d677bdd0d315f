"""Messages name the cause and a remedy that exists, once; results are plain where asked."""

import json
import re

import numpy as np
import pandas as pd
import pytest

import jaxsel
from jaxsel import Status
from tests.fitted import BINARY, CLASSES, REAL, TARGETS, X

NAMED = X.set_axis(["age", "weight", "glucose", "pulse", "height"], axis=1)
TWICE = pd.Series([1.0, 2, 3, 4, 5, 6], [*NAMED.columns, "glucose"])


@pytest.mark.parametrize(
    "options",
    [
        {"costs": TWICE},
        {"costs": dict(TWICE[:5]) | {2: 9.0}},
        {"groups": TWICE},
        {"always": TWICE > 5},
        {"setups": {"draw": ["age"]}, "setup_costs": pd.Series([1, 2], ["draw", "draw"])},
        {"class_weight": pd.Series([1, 2, 3], ["ham", "spam", "ham"])},
    ],
    ids=lambda options: [*options][-1],
)
def test_a_name_given_twice_is_refused(options):
    with pytest.raises(ValueError, match=r"several entries for '(glucose|draw|ham)'"):
        jaxsel.AnytimeClassifier(**options).fit(NAMED, BINARY)


@pytest.mark.parametrize(
    "options",
    [
        {"costs": TWICE[:5].rename({"glucose": "Glucos"})},
        {"always": ["glucos"]},
        {"exclude": ["GLUCOSE"]},
        {"groups": TWICE[:5].rename({"glucose": "glucos"})},
        {"always": TWICE[:5].rename({"glucose": "glucos"}) > 4},
        {"groups": {"blood": ["glucse"]}},
    ],
    ids=lambda options: next(iter(options)),
)
@pytest.mark.parametrize("kind", [jaxsel.AnytimeClassifier, jaxsel.ETANAClassifier])
def test_a_misspelt_name_gets_the_nearest(kind, options):
    with pytest.raises(ValueError, match=r"did you mean 'glucose'\?"):
        kind(**options).fit(NAMED, BINARY)


@pytest.mark.exhaustive
@pytest.mark.parametrize("wrap", [lambda model: model, jaxsel.PathCV, jaxsel.StabilitySelection])
def test_a_fit_gives_each_warning_once_at_the_users_line(wrap):
    model = jaxsel.FoBaRegressor(max_features=9, costs=dict.fromkeys(range(5), 1.0))
    with pytest.warns(UserWarning) as said:
        for _ in range(2):
            wrap(model).fit(X.set_axis([4, 3, 2, 1, 0], axis=1), REAL)
    texts = [str(own.message) for own in said]
    assert {texts.count(text) for text in texts} == {2}
    assert {own.filename for own in said} == {__file__}


@pytest.mark.parametrize(
    "model",
    [jaxsel.FoBaRegressor(), jaxsel.FoBaCovariance(), jaxsel.PathCV(jaxsel.SparseBoostRegressor())],
    ids=repr,
)
@pytest.mark.parametrize("status", [Status.STEP_CAP, Status.NOT_CONVERGED, Status.BUFFER_FULL])
def test_a_warning_names_only_parameters_that_the_estimator_has(model, status):
    with pytest.warns(UserWarning) as said:
        model._report(status)
    named = re.findall(r"\b(\w+_\w+|ridge|tol)\b", str(said[0].message))
    assert set(named) <= set(getattr(model, "estimator", model).get_params())
    assert named or status != Status.STEP_CAP


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize(
    ("model", "y"),
    [
        (jaxsel.AnytimeRegressor(dtype="float32"), REAL),
        (jaxsel.AnytimeRegressor(), TARGETS),
        (jaxsel.AnytimeClassifier(), BINARY),
        (jaxsel.ETANAClassifier(), CLASSES),
    ],
)
def test_a_decision_converts_to_json(model, y):
    decision = model.fit(NAMED, y).next_decision({"age": 0.5})
    sent = json.loads(json.dumps(decision.to_dict(), allow_nan=False))
    assert sent == {name: np.asarray(own).tolist() for name, own in vars(decision).items()}

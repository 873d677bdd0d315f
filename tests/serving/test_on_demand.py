import numpy as np
import pandas as pd
import pytest

from jaxsel import AnytimeRegressor
from jaxsel.serving import sequential
from tests.toys import toy

X, y = toy()
GROUPS = {"second": [3, 2], "first": [0], "useless": [1]}


@pytest.fixture
def model():
    return AnytimeRegressor(groups=GROUPS, costs={"first": 1, "second": 2, "useless": 1}).fit(X, y)


def fetch(label, rows):
    return X[np.ix_(rows, GROUPS[label])]


def ask(model, known, **options):
    decision = model.next_decision(known, **options)
    return decision.feature, decision.prediction


def test_one_case_walks_the_order(model):
    assert ask(model, {}) == ("first", 5)
    assert ask(model, {"second": [0, 1]}) == ("first", 5)
    assert ask(model, {"first": 1}) == ("second", pytest.approx(8))
    assert ask(model, {"first": 1}, budget=2) == (None, pytest.approx(8))
    assert ask(model, {"first": 1, "second": [0, 1]}) == (None, pytest.approx(6))


def test_only_rows_that_can_pay_are_fetched(model):
    calls, budgets = [], np.array([0, 1, 3, 9, 0, 2, 0, 0])

    def recording(label, rows):
        calls.append((label, rows.tolist()))
        return fetch(label, rows)

    found = model.predict_on_demand(recording, 8, budget=budgets)
    assert calls == [("first", [1, 2, 3, 5]), ("second", [2, 3])]
    np.testing.assert_allclose(found, model.predict(X, budget=budgets))


def test_no_fetch_begins_after_the_deadline(model, monkeypatch):
    clock = [0]
    monkeypatch.setattr(sequential.time, "monotonic", lambda: clock[0])

    def slow(label, rows):
        clock[0] += 2
        return fetch(label, rows)

    np.testing.assert_allclose(model.predict_on_demand(slow, 8, deadline=1), 5 + 3 * X[:, 0])


def test_an_interrupted_caller_has_the_latest_prediction(model):
    def interrupted(label, rows):
        if label == "second":
            raise KeyboardInterrupt
        return fetch(label, rows)

    np.testing.assert_allclose(model.predict_on_demand(interrupted, 8), 5 + 3 * X[:, 0])
    stages = list(model.staged_predict_on_demand(fetch, 8))
    np.testing.assert_allclose(stages, list(model.staged_predict(X)))


@pytest.mark.slow
def test_the_free_part_of_a_group_is_asked_for_alone():
    model = AnytimeRegressor(groups=list("gagb"), always=[2]).fit(X, y)
    assert ask(model, {}) == (("always", "g"), 5)
    assert ask(model, {("always", "g"): 1}) == ("g", pytest.approx(3))
    assert ask(model, {("always", "g"): 1, "g": [1, 1]}) == (None, pytest.approx(6))


def test_categories_by_column_name():
    frame = pd.DataFrame({"sign": np.where(X[:, 0] > 0, "up", "down"), "c": X[:, 2]})
    model = AnytimeRegressor().fit(frame, y)
    assert ask(model, {"sign": "up"}) == ("c", pytest.approx(8))
    found = model.predict_on_demand(lambda column, rows: frame.iloc[rows, column], 8)
    np.testing.assert_allclose(found, model.predict(frame))


def test_bad_answers_are_named(model):
    with pytest.raises(ValueError, match="'second' have shape"):
        ask(model, {"first": 1, "second": 1})
    with pytest.raises(ValueError, match="NaN in column 0"):
        ask(model, {"first": np.nan})

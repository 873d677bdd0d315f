"""One case at a time, and rows at a budget."""

import importlib
import io

import numpy as np
import pytest
from sklearn.metrics import accuracy_score

import jaxsel
from jaxsel import AnytimeClassifier, AnytimeRegressor, ETANAClassifier
from tests.clinic import LABELS, PRICES, REAL, X, bill

MODELS = {
    "regressor": lambda: AnytimeRegressor(**PRICES).fit(X, REAL),
    "classifier": lambda: AnytimeClassifier(**PRICES).fit(X, LABELS),
    "etana": lambda: ETANAClassifier(**PRICES, misclassification=[[0, 2000], [500, 0]]).fit(
        X, LABELS
    ),
}


@pytest.fixture(scope="module", params=MODELS)
def model(request):
    jaxsel.save(MODELS[request.param](), file := io.BytesIO())
    return jaxsel.load(io.BytesIO(file.getvalue()))


def interview(model, row, known=(), **options):
    known = dict(known)
    while (decision := model.next_decision(known, **options)).feature is not None:
        assert decision.feature not in known
        known[decision.feature] = row[decision.feature]
    return decision, list(known)


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("budget", [None, 0, 30])
def test_an_interview_ends_where_a_batch_does_at_the_true_bill(model, budget):
    def fetch(label, rows):
        return X.iloc[rows, label].to_numpy()

    expected = model.predict_on_demand(fetch, 8, budget=budget)
    for row in range(8):
        decision, asked = interview(model, X.iloc[row], budget=budget)
        assert decision.prediction == pytest.approx(expected[row])
        assert decision.spent == bill(asked) <= (np.inf if budget is None else budget)
        if budget is None and decision.proba is not None:
            np.testing.assert_allclose(decision.proba, model.predict_proba(X[row : row + 1])[0])


@pytest.mark.sweep
@pytest.mark.parametrize("budget", [None, 30])
def test_the_order_of_the_keys_changes_nothing(model, budget):
    """JSON tools sort keys."""
    row = X.iloc[1]
    asked = interview(model, row, budget=budget)[1]
    for count in range(len(asked) + 1):
        names = asked[:count]
        expected = model.next_decision(row[names], budget=budget)
        for order in names[::-1], sorted(names):
            found = model.next_decision(row[order], budget=budget)
            assert (found.feature, found.spent) == (expected.feature, bill(names))
            assert found.prediction == pytest.approx(expected.prediction)


@pytest.mark.sweep
def test_what_was_bought_unasked_counts_against_the_budget(model):
    row = X.iloc[1]
    decision, names = interview(model, row, known=row[["scan"]], budget=30)
    assert decision.spent == bill(names) <= 30
    assert model.next_decision(row, budget=1).spent == bill(X.columns)
    assert model.next_decision(row[["TSH"]], in_hand=row[["TSH"]]).spent == 0


@pytest.mark.sweep
def test_records_are_read_as_a_frame_is(model):
    records = [dict(sorted(row.items()), id=7) for row in X[:5].to_dict("records")]
    np.testing.assert_array_equal(model.predict(records), model.predict(X[:5]))
    np.testing.assert_array_equal(model.transform(records).astype(float), model.transform(X[:5]))
    paid = model._at_budget(2).support_
    few = X.loc[:4, paid].to_dict("records")
    np.testing.assert_array_equal(model.predict(few, budget=2), model.predict(X[:5], budget=2))
    del records[3]["TSH"]
    with pytest.raises(ValueError, match=r"row 3 of X lacks \['TSH'\]"):
        model.predict(records)


def test_a_case_over_its_budget_is_still_asked_for_what_is_free():
    model = AnytimeRegressor(**PRICES, always=["age"]).fit(X, REAL)
    assert model.next_decision({"scan": 1.0}, budget=1).feature == "age"


def test_columns_in_no_group_are_groups_of_their_own():
    costs = {"blood": 9, "bmi": 1, "scan": 12}
    blood = {"blood": ["TSH", "T3", "TT4"]}
    short, whole = (
        AnytimeRegressor(groups=groups, costs=costs, always=["age"]).fit(X, REAL)
        for groups in (blood, blood | {"bmi": ["bmi"], "scan": ["scan"]})
    )
    assert short.order_.tolist() == whole.order_.tolist() and set(short.order_) == set(costs)
    assert short.cumulative_cost_.tolist() == whole.cumulative_cost_.tolist()
    assert interview(short, dict(X.iloc[0], blood=[0, 0, 0]))[0].spent == 22


@pytest.mark.exhaustive
def test_an_unknown_key_suggests_the_nearest_name(model):
    with pytest.raises(ValueError, match=r"'tsh'.*did you mean 'TSH'"):
        model.next_decision({"tsh": 1.0})


@pytest.mark.slow
def test_groups_come_whole_or_by_column_and_free_columns_first():
    groups = {"desk": ["age", "bmi"], "blood": ["TSH", "T3", "TT4"], "scan": ["scan"]}
    model = AnytimeRegressor(groups=groups, costs=[1, 2, 50], always=["age"]).fit(X, REAL)
    row = X.iloc[0]
    assert model.next_decision({}).feature == ("always", "desk")
    assert model.next_decision({"age": row["age"], "TSH": row["TSH"]}).feature == "blood"
    for known in (
        row[["age", "TT4", "T3", "TSH"]],
        {"age": row["age"], "blood": row[["TT4", "T3", "TSH"]]},
    ):
        decision = model.next_decision(known, budget=2)
        assert (decision.feature, decision.spent, decision.proba) == (None, 2, None)
        assert decision.prediction == pytest.approx(model.predict(X[:1], budget=2)[0])


@pytest.mark.exhaustive
def test_a_file_of_format_1_serves_a_case():
    from tests.fitted import X as rows
    from tests.storage.answers import STORED

    model = jaxsel.load(STORED / "v1/AnytimeClassifier.npz")
    decision, _ = interview(model, rows.iloc[0])
    assert decision.spent == model.cumulative_cost_[-1]


@pytest.mark.exhaustive
@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_a_frame_need_hold_only_the_columns_paid_for(library):
    library = importlib.import_module(library)
    model = AnytimeClassifier(costs=PRICES["costs"]).set_output(transform=library.__name__)
    budget = model.fit(X, LABELS).cumulative_cost_[2]
    names = [name for name in X.columns if name in X.columns[model.order_[:2]]]
    few = library.DataFrame({name: X[name].to_numpy() for name in names[::-1]})
    expected = model.predict(X, budget=budget)
    np.testing.assert_array_equal(model.predict(few, budget=budget), expected)
    assert model.score(few, LABELS, budget=budget) == accuracy_score(LABELS, expected)
    assert model.transform(few, budget=budget).equals(few[names])
    assert model.transform(X).shape == (300, 6)
    with pytest.raises(ValueError, match=f"X lacks .*{X.columns[model.order_[2]]}"):
        model.predict(few, budget=model.cumulative_cost_[3])


@pytest.mark.exhaustive
def test_a_budget_that_buys_nothing_says_so():
    with pytest.warns(UserWarning, match="budget of 22 buys nothing: the cheapest .* costs 30"):
        AnytimeClassifier(costs=30, budget=22).fit(X, LABELS)


def test_a_budget_that_is_mostly_unspent_points_to_foba():
    costs = {**PRICES["costs"], "TSH": 3, "T3": 40, "TT4": 40, "scan": 40, "age": 20, "bmi": 5}
    with pytest.warns(UserWarning, match=r"only 3 of the budget of 21.*'T3'.*FoBaRegressor"):
        AnytimeRegressor(costs=costs, budget=21).fit(X, REAL)
    assert AnytimeRegressor(costs=costs, budget=1000).fit(X, REAL).support_.all()


@pytest.mark.exhaustive
def test_what_a_case_came_with_is_free_even_if_it_would_have_been_called_for(model):
    row, first = X.iloc[1], interview(model, X.iloc[1])[1]
    for names in first[:1], first[:2], list(X):
        decision, asked = interview(model, row, in_hand=row[names])
        assert not set(asked) & set(names)
        assert decision.spent == bill(asked, in_hand=names)
    with pytest.raises(ValueError, match=r"in_hand holds 'tsh'.*did you mean 'TSH'"):
        model.next_decision({}, in_hand={"tsh": 1.0})

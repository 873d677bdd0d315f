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


@pytest.mark.exhaustive
def test_a_value_in_hand_is_free_and_so_is_its_set_up(model):
    late = next(name for name in X.columns[model.order_[::-1]] if name in PRICES["setups"]["draw"])
    decision, names = interview(model, X.iloc[1], known={late: X[late][1]})
    assert decision.spent == bill(names[1:], in_hand=[late])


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

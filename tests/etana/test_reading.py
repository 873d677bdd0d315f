"""Reading through the belief-model protocol, inside a program and from the host."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxsel import ETANAClassifier, etana
from jaxsel._core.arrays import namespace
from jaxsel._core.pytree import Record
from jaxsel._models.etana.belief import bayes_risk, bayes_update, normalise
from jaxsel._models.etana.plan import Plan
from jaxsel._models.etana.rules import ThresholdRule

# The class is column 0, unless that holds 2: then it is the exclusive or of the other columns.
X = np.array([[a, b, c] for a in range(3) for b in range(2) for c in range(2)], float)
y = np.where(X[:, 0] < 2, X[:, 0], X[:, 1] != X[:, 2]).astype(int)
READS = np.where(X[:, 0] < 2, 1, 3)


class MatchingRows(Record):
    """A model that is not naive Bayes: its state weighs the training rows that match so far."""

    columns: jax.Array
    classes: jax.Array

    @property
    def prior(self):
        return self.classes.mean(axis=0)

    stages_at_a_time = 2

    def initial_state(self):
        return namespace(self.classes).ones((1, len(self.classes)))

    def outcome(self, stage, values):
        return values

    def update(self, state, stage, values):
        return bayes_update(state, values[:, None] == self.columns[stage][None])

    def at_stages(self, stages):
        return self.replace(columns=self.columns[stages])

    def probabilities(self, state):
        return normalise(state @ self.classes)


def make_policy(cost=1.0):
    stages = np.arange(3, dtype=np.int32)
    plan = Plan(
        model=MatchingRows(columns=X.T, classes=np.eye(2)[y]),
        **dict.fromkeys(("order", "columns", "step", "first_stage"), stages),
        scores=np.zeros(3),
        costs=np.full(3, cost),
        misclassification=1 - np.eye(2),
        cost_scale=np.ones(()),
        opens=np.ones(3, bool),
        n_columns=3,
    )
    theta = np.tile((1 - np.eye(2) - 0.1)[:, None], (1, 3, 1))  # stop at a risk under 0.1
    return etana.Policy(
        plan=plan, rule=ThresholdRule(theta=theta), status=np.int32(1), depth=np.int32(3)
    )


def test_another_belief_model_predicts_and_new_prices_trace_nothing():
    chex.clear_trace_counter()
    predict = jax.jit(chex.assert_max_traces(etana.predict, n=1))
    for cost in (1.0, 2.0):
        decision = predict(make_policy(cost), X)
        np.testing.assert_array_equal(decision.proba, np.eye(2)[y])
        np.testing.assert_array_equal(decision.cost, cost * READS)


@pytest.mark.parametrize(("budget", "most"), [(None, 3), (2, 2)])
def test_the_host_reads_by_the_same_model_and_asks_only_for_what_rows_can_afford(budget, most):
    model, asked = ETANAClassifier(costs=1, misclassification=[[0, 99], [99, 0]]), []
    model.fit(X.repeat(9, axis=0), y.repeat(9)).policy_ = make_policy()

    def fetch(column, rows):
        asked.append((column, rows.tolist()))
        return X[rows, column]

    labels, decision = (
        model.predict_on_demand(fetch, 12, budget=budget),
        model.decide(X, budget=budget),
    )
    assert asked == [(column, np.flatnonzero(column < READS).tolist()) for column in range(most)]
    np.testing.assert_array_equal(decision.n_features, np.minimum(READS, most))
    np.testing.assert_array_equal(decision.label, labels)
    assert np.array_equal(labels, y) == (budget is None)


class TestEquations(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_a_test_that_is_right_nine_times_in_ten_for_a_rare_illness(self):
        def risk(prior, likelihood, costs):
            return bayes_risk(normalise(bayes_update(prior, likelihood)), costs)

        # One positive in twelve is ill, and missing that costs 5; a false alarm would cost 11 / 12.
        arguments = map(jnp.array, ([0.99, 0.01], [0.1, 0.9], [[0.0, 1.0], [5.0, 0.0]]))
        assert self.variant(risk)(*arguments) == pytest.approx(5 / 12)

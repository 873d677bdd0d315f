"""ETANA around a classifier of the user's own: a clone on each prefix, stopped by the sweep."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Self

import jax
import numpy as np
from sklearn.base import BaseEstimator

from jaxsel._core.driver import Progress
from jaxsel._core.pytree import Record
from jaxsel._core.sizes import padded_rows, resize
from jaxsel._core.types import Scalar
from jaxsel._data.folds import N_FOLDS, held_out_weights
from jaxsel._models.etana.cells import Cells
from jaxsel._models.etana.plan import Plan
from jaxsel._models.etana.rules import RiskRule
from jaxsel.etana.policy import Policy
from jaxsel.etana.stopping.sweep import Courses, SweepSolver
from jaxsel.etana.training import solve
from jaxsel.prefixes.models import PrefixModels
from jaxsel.tables.table import Table
from jaxsel.tables.training import Data


class ValuesRead(Record):
    """What m instances have read, and the probabilities after their last whole feature."""

    values: np.ndarray  # (m, K)
    belief: np.ndarray  # (m, N)


@dataclasses.dataclass(frozen=True, kw_only=True)
class CloneBeliefs:
    """A `BeliefModel` on NumPy arrays, whose belief is what the clone of a prefix answers."""

    clones: PrefixModels
    table: Table
    prior: np.ndarray
    factors: np.ndarray  # that move the clones' probabilities to that prior

    stages_at_a_time = 1

    def initial_state(self) -> ValuesRead:
        values = np.zeros((1, len(self.clones.columns[-1])), self.prior.dtype)
        return self._judged(ValuesRead(values=values, belief=self.prior[None]), 0)

    def outcome(self, stage: np.ndarray, values: np.ndarray) -> np.ndarray:
        return values

    def update(self, state: ValuesRead, stage: np.ndarray, outcomes: np.ndarray) -> ValuesRead:
        values = state.values.copy()
        values[:, stage] = outcomes
        return self._judged(state.replace(values=values), int(stage) + 1)

    def probabilities(self, state: ValuesRead) -> np.ndarray:
        return state.belief

    def at_stages(self, stages: np.ndarray) -> Self:
        raise NotImplementedError("the clones are fitted on the prefixes of one order.")

    def _judged(self, state: ValuesRead, n_stages: int) -> ValuesRead:
        """Ask the clone that reads so many stages; within a feature there is none."""
        widths = [len(own) for own in self.clones.columns]
        if n_stages not in widths:
            return state
        step, values = widths.index(n_stages), state.values[:, :n_stages]
        proba = self.clones.answer("predict_proba", step, self.table, values)
        return state.replace(belief=_shifted(proba, self.factors))


def _shifted(proba: np.ndarray, factors: np.ndarray) -> np.ndarray:
    mass = np.maximum(proba, np.finfo(np.float32).tiny) * factors
    return mass / mass.sum(axis=-1, keepdims=True)


def _held_out(data: Data) -> Iterator[np.ndarray]:
    """Yield the weight that each fold holds out. Observations are dealt, whatever they weigh."""
    if data.factors is None:
        return held_out_weights(data.codes, np.asarray(data.y), data.weights)
    counts = data.weights / np.where(data.weights > 0, data.factors, 1).astype(float)
    counts = np.where(np.isclose(counts, counts.round()), counts.round(), counts)
    folds = held_out_weights(data.codes, np.asarray(data.y), counts)
    whole = np.where(counts > 0, counts, 1)
    return (data.weights * (held / whole).astype(data.weights.dtype) for held in folds)


def _prior_factors(policy: Policy, data: Data) -> np.ndarray:
    """Return the factor on each class's weights that gives it its share of the policy's prior."""
    totals = np.bincount(np.asarray(data.y), data.weights, data.table.n_classes)
    factors = policy.plan.prior * totals.sum() / np.where(totals > 0, totals, np.inf)
    return np.asarray(factors, data.table.dtype)


def _with_whole_features(plan: Plan[Cells], table: Table) -> Plan:
    """Give every column of the order's features a stage. The cells took only those that help."""
    features, source, n_steps = table.features, table.source, len(plan.order)
    place = np.full(len(features.labels) + 1, n_steps, np.int32)
    place[plan.order] = np.arange(n_steps)
    place = np.where(features.exclude, n_steps, place[features.of_column])
    place = np.where(features.always, -1, place)[source]
    columns = np.argsort(place, kind="stable")[: np.sum(place < n_steps)].astype(np.int32)
    if len(columns) == np.sum(plan.columns >= 0):
        return plan
    step, is_same = place[columns], columns[:, None] == plan.columns[None]
    opens = (step >= 0) & (np.diff(step, prepend=-1) > 0)
    model = plan.model.at_stages(is_same.argmax(axis=1))
    of_bin = np.where(is_same.any(axis=1)[:, None], model.slots.of_bin, model.missing)
    return plan.replace(
        columns=columns,
        step=step,
        opens=opens,
        costs=plan.costs[plan.first_stage[step]] * opens,
        first_stage=resize(np.flatnonzero(opens).astype(np.int32), n_steps, fill=-1),
        model=model.replace(slots=model.slots.replace(of_bin=of_bin)),
    )


def fit_clone_beliefs(
    model: BaseEstimator,
    data: Data,
    ordered: Policy,
    mean_features: Scalar | None,
    progress: Progress | None,
) -> tuple[Policy, CloneBeliefs]:
    """Learn when to stop along an order from out-of-fold probabilities, and fit the clones."""
    plan = _with_whole_features(ordered.plan, data.table)
    y, factors = np.asarray(data.y), _prior_factors(ordered, data)
    steps = np.arange(int(ordered.n_steps) + 1)
    columns = [np.asarray(plan.columns[(plan.columns >= 0) & (plan.step < k)]) for k in steps]
    fits = itertools.count(1)

    def report(*_: int) -> None:
        if progress is not None:
            progress(next(fits), (N_FOLDS + 1) * len(steps))

    proba, labels, weights = [], [], []
    for held in _held_out(data):
        training = dataclasses.replace(data, weights=data.weights - held)
        clones, rows = PrefixModels.fit(model, training, columns, report), np.flatnonzero(held)
        codes = data.codes[rows]
        proba.append([clones.predict_proba(k, data.table, codes) for k in steps.tolist()])
        labels.append(y[rows])
        weights.append(held[rows] * factors[y[rows]])
    if not proba:
        raise ValueError("a model of your own needs at least two distinct rows, to hold one out.")

    # Rows and steps are padded, so that sweeps of like sizes share a program.
    n_rows, padded_steps = padded_rows(sum(map(len, labels))), np.arange(len(plan.order) + 1)
    staged = _shifted(np.concatenate(proba, axis=1), factors)[padded_steps.clip(max=steps[-1])]
    courses = Courses(
        proba=resize(staged, n_rows, axis=1, fill=1),
        costs=np.where(plan.order >= 0, plan.costs[plan.first_stage], 0)[:, None],
        labels=resize(np.concatenate(labels).astype(np.int32), n_rows),
        weights=resize(np.concatenate(weights), n_rows),
    )
    policy = jax.device_get(solve(SweepSolver(), plan, ordered.status, courses, mean_features)[0])
    # No row reads past the depth, so longer prefixes get no clone.
    thresholds = resize(policy.rule.thresholds[: policy.depth], len(plan.order), fill=np.inf)
    clones = PrefixModels.fit(model, data, columns[: int(policy.depth) + 1], report)
    beliefs = CloneBeliefs(clones=clones, table=data.table, prior=plan.prior, factors=factors)
    return policy.replace(rule=RiskRule(thresholds=thresholds)), beliefs

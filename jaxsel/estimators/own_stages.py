"""ETANA around a classifier of the user's own: a clone on each prefix, stopped by the sweep."""

import dataclasses
import itertools
from collections.abc import Callable, Hashable

import numpy as np
from sklearn.base import BaseEstimator

from jaxsel._core.driver import Progress
from jaxsel._core.sizes import padded_rows, resize
from jaxsel._core.types import PyTree, Scalar, SparseMatrix
from jaxsel._data.folds import N_FOLDS
from jaxsel._models.prices import Prices
from jaxsel.estimators.belief_choice import held_out, prior_factors
from jaxsel.estimators.device import to_host
from jaxsel.etana import Decision, Policy
from jaxsel.etana.acquisition import Batch, Check, HostReader, Recode, Request
from jaxsel.etana.reading import Reading
from jaxsel.etana.stopping.sweep import RiskRule, SweepSolver
from jaxsel.etana.training import swept
from jaxsel.prefixes.models import PrefixModels
from jaxsel.tables.table import Table
from jaxsel.tables.training import Data


@dataclasses.dataclass(frozen=True, kw_only=True)
class OwnStages:
    """The clones, and the factors that move their probabilities to the prior that was asked for."""

    prefixes: PrefixModels
    factors: np.ndarray

    def proba(self, step: int, table: Table, values: np.ndarray) -> np.ndarray:
        """Return the probabilities after some features, given the values of a plan's stages."""
        values = values[:, : len(self.prefixes.columns[step])]
        return _shifted(self.prefixes.answer("predict_proba", step, table, values), self.factors)


def _shifted(proba: np.ndarray, factors: np.ndarray) -> np.ndarray:
    mass = np.maximum(proba, np.finfo(np.float32).tiny) * factors
    return mass / mass.sum(axis=-1, keepdims=True)


def fit_own_stages(
    model: BaseEstimator,
    data: Data,
    ordered: Policy,
    mean_features: Scalar | None,
    progress: Progress | None,
) -> tuple[Policy, OwnStages]:
    """Learn when to stop along an order from out-of-fold probabilities, and fit the clones."""
    plan, y, factors = ordered.plan, np.asarray(data.y), prior_factors(ordered, data)
    steps = np.arange(int(ordered.n_steps) + 1)
    columns = [np.asarray(plan.columns[(plan.columns >= 0) & (plan.step < k)]) for k in steps]
    fits = itertools.count(1)

    def report(*_: int) -> None:
        if progress is not None:
            progress(next(fits), (N_FOLDS + 1) * len(steps))

    proba, labels, weights = [], [], []
    for held in held_out(data):
        training = dataclasses.replace(data, weights=data.weights - held)
        clones, rows = PrefixModels.fit(model, training, columns, report), np.flatnonzero(held)
        codes = data.codes[rows]
        proba.append([clones.predict_proba(k, data.table, codes) for k in steps.tolist()])
        labels.append(y[rows])
        weights.append(held[rows] * factors[y[rows]])
    if not proba:
        raise ValueError("a model of your own needs at least two distinct rows, to hold one out.")

    n, last = padded_rows(sum(map(len, labels))), len(plan.order)
    staged = _shifted(np.concatenate(proba, axis=1), factors)[
        np.arange(last + 1).clip(max=steps[-1])
    ]
    solver = SweepSolver(
        proba=resize(staged, n, axis=1, fill=1),
        costs=np.where(plan.order >= 0, plan.costs[plan.first_stage], 0)[:, None],
        labels=resize(np.concatenate(labels).astype(np.int32), n),
        weights=resize(np.concatenate(weights), n),
    )
    policy = to_host(swept(plan, ordered.status, solver, mean_features))
    clones = PrefixModels.fit(model, data, columns[: int(policy.depth) + 1], report)
    return policy, OwnStages(prefixes=clones, factors=factors)


class OwnReader(HostReader):
    """Asks for values as any reader does, and lets the clones judge them, all on the host."""

    def __init__(self, policy: Policy, stages: OwnStages, table: Table) -> None:
        self.policy, self._stages, self._table = policy, stages, table

    def _begin(self, n_rows: int) -> Batch:
        plan = self.policy.plan
        zeros, dtype = np.zeros((3, n_rows), np.int32), plan.prior.dtype
        parts: PyTree = {  # NumPy arrays, which are changed in place
            "stage": zeros[0],
            "state": np.full((n_rows, len(plan.columns)), np.nan, dtype),
            "n_features": zeros[1],
            "cost": zeros[2].astype(dtype),
            "bought_at": np.zeros((n_rows, 0), np.int32),
        }
        reading = Reading(**parts)
        proba = np.tile(plan.prior, (n_rows, 1))
        label = (proba @ plan.misclassification).argmin(axis=1)
        decision = Decision(
            label=label, proba=proba, n_features=reading.n_features, cost=reading.cost
        )
        self._move_on((reading, decision), np.arange(n_rows), 0)
        return reading, decision

    def _observe(self, batch: Batch, rows: np.ndarray, stage: int, values: np.ndarray) -> None:
        plan, reading = self.policy.plan, batch[0]
        reading.state[rows, stage] = values
        np.asarray(reading.n_features)[rows] += plan.opens[stage]
        np.asarray(reading.cost)[rows] += plan.costs[stage]
        self._move_on(batch, rows, stage + 1)

    def _move_on(self, batch: Batch, rows: np.ndarray, stage: int) -> None:
        """Let rows that have read all before a stage go on to it, or decide."""
        plan, (reading, decision) = self.policy.plan, batch
        exists = stage < len(plan.columns) and plan.columns[stage] >= 0
        goes_on = np.full(len(rows), exists)
        if not exists or plan.opens[stage]:
            step = int(plan.step[stage - 1]) + 1 if stage else 0
            proba = self._stages.proba(step, self._table, reading.state[rows])
            risks = proba @ plan.misclassification
            np.asarray(decision.proba)[rows] = proba
            np.asarray(decision.label)[rows] = risks.argmin(axis=1)
            if exists:
                assert isinstance(self.policy.rule, RiskRule)
                goes_on = risks.min(axis=1) > self.policy.rule.thresholds[step]
                goes_on &= step < self.policy.depth
        np.asarray(reading.stage)[rows] = np.where(goes_on, stage, -1)

    def decide(
        self,
        X: np.ndarray | SparseMatrix,
        *,
        recode: Recode,
        check: Check,
        name: Callable[[int], Hashable] | None = None,
    ) -> Decision:
        return self.decide_within(X, None, recode=recode, check=check, name=name)

    def advise(
        self, values: np.ndarray, known: np.ndarray, prices: Prices, in_hand: np.ndarray
    ) -> Request:
        """Say what one instance wants next. The clones can use only a prefix of the order."""
        requests = self.acquire(1, budget=None, check=self._table.require_finite)
        request = next(requests)
        while request.column is not None and known[request.column]:
            request = requests.send({request.column: values[None, request.column]})
        return request

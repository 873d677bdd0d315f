"""Choosing ETANA's belief model by outer folds.

The leave-one-out figures of a fit will not do: they flatter a model whose order they have chosen.
"""

import dataclasses
from collections.abc import Callable, Iterator

import numpy as np

from jaxsel._data.folds import held_out_weights
from jaxsel.etana.policy import Policy
from jaxsel.etana.problem import MODELS
from jaxsel.serving.policy_reading import HostPolicy
from jaxsel.tables.training import Data

_ENOUGH_ROWS = 2000  # held out, after which no further fold is fitted


def held_out(data: Data) -> Iterator[np.ndarray]:
    """Yield the weight that each fold holds out. Observations are dealt, whatever they weigh."""
    if data.factors is None:
        return held_out_weights(data.codes, np.asarray(data.y), data.weights)
    counts = data.weights / np.where(data.weights > 0, data.factors, 1).astype(float)
    counts = np.where(np.isclose(counts, counts.round()), counts.round(), counts)
    folds = held_out_weights(data.codes, np.asarray(data.y), counts)
    whole = np.where(counts > 0, counts, 1)
    return (data.weights * (held / whole).astype(data.weights.dtype) for held in folds)


def prior_factors(policy: Policy, data: Data) -> np.ndarray:
    """Return the factor on each class's weights that gives it its share of the policy's prior."""
    totals = np.bincount(np.asarray(data.y), data.weights, data.table.n_classes)
    factors = policy.plan.prior * totals.sum() / np.where(totals > 0, totals, np.inf)
    return np.asarray(factors, data.table.dtype)


def row_losses(policy: HostPolicy, data: Data, *, priced: bool) -> np.ndarray:
    """Return what each row's answer costs, with its bill if ``priced``."""
    decision = policy.decide(data.codes)
    return policy.plan.misclassification[data.y, decision.label] + priced * decision.cost


def choose_model(
    fit: Callable[[str, Data], Policy], data: Data, *, priced: bool
) -> tuple[str, dict[str, float]]:
    """Return the model to use, and each one's mean held-out loss.

    It is naive Bayes, which needs fewer rows, unless the kernel model wins by a standard error.
    """
    table, y = data.table, np.asarray(data.y)
    factors = np.ones(len(y)) if data.factors is None else data.factors.astype(float)
    losses, weights, units = [], [], []
    for held in held_out(data):
        training = dataclasses.replace(data, weights=data.weights - held)
        rows = np.flatnonzero(held)
        found = []
        for name in MODELS:
            policy = fit(name, training)
            found.append(row_losses(HostPolicy(policy, table), data.take(rows), priced=priced))
        losses.append(found)
        by_class = prior_factors(policy, training)[y[rows]]
        weights.append(held[rows] * by_class)
        units.append(factors[rows] * by_class)  # the weight of one observation
        if sum(map(len, weights)) >= _ENOUGH_ROWS:
            break
    if not sum(own.sum() for own in weights):
        return MODELS[0], dict.fromkeys(MODELS, np.nan)
    loss, weight = np.hstack(losses).astype(float), np.hstack(weights).astype(float)
    means, lead = np.average(loss, axis=1, weights=weight), loss[0] - loss[1]
    variance = np.average(np.square(lead - (means[0] - means[1])), weights=weight)
    size = weight.sum() / np.average(np.hstack(units), weights=weight)  # Kish's effective size
    wins = means[0] - means[1] > np.sqrt(variance / size)
    return MODELS[int(wins)], dict(zip(MODELS, means.tolist(), strict=True))

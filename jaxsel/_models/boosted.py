"""The models that a run of boosting passes through, and the links that make log-odds of them."""

from __future__ import annotations

import numpy as np

from jaxsel._core.arrays import namespace
from jaxsel._core.pytree import Record, static
from jaxsel._core.types import AnyArray, Array
from jaxsel._models.loops import segment_sum
from jaxsel._models.terms import Lines, Terms

LEAST_PROBABILITY = 1e-6  # that a least-squares fit of a class indicator is read as


class Ensemble(Record):
    """The fit after m steps: ``centred_intercept[m] + always + the first m increments``.

    Step m adds ``increments[m]`` to the coefficients of the features of ``terms[slots[m]]``.
    Terms are in order of arrival. The methods take the run of one target.
    """

    terms: Terms
    slots: AnyArray  # padded with -1
    increments: AnyArray
    centred_intercept: AnyArray
    always: Lines  # the columns that are fitted by least squares at step 0
    always_coef: AnyArray

    def coef_at(self, step: Array) -> AnyArray:
        """Return the (k, f) coefficients of the terms' features."""
        return self.coefs_at(step[None])[0]

    def coefs_at(self, steps: Array) -> AnyArray:
        """Return the (s, k, f) coefficients at steps that do not fall, in one pass over the run."""
        xp, k = namespace(self.slots, steps), len(self.terms.columns)
        # Add each increment to the first of the models that holds it, and carry it to the rest.
        first = (steps[:, None] <= xp.arange(len(self.slots))[None]).sum(axis=0, dtype=np.int32)
        place = xp.where((self.slots >= 0) & (first < len(steps)), first * k + self.slots, -1)
        added = segment_sum(self.increments, place, len(steps) * k)
        return added[None] if len(steps) == 1 else added.reshape(len(steps), k, -1).cumsum(axis=0)

    def columns_at(self, step: Array) -> AnyArray:
        """Return the columns of each term, with -1 for those that have not arrived yet."""
        xp = namespace(self.slots, step)
        newest = xp.where(xp.arange(len(self.slots)) < step, self.slots, -1).max(initial=-1)
        has_arrived = xp.arange(len(self.terms.columns)) <= newest
        return xp.where(has_arrived[:, None], self.terms.columns, -1)

    def line_at(self, step: Array, n_features: int) -> tuple[AnyArray, AnyArray]:
        """Return the coefficient of each column of X and the intercept, if all terms are lines."""
        assert isinstance(self.terms, Lines)
        xp = namespace(self.slots, step)
        columns = xp.concatenate([self.always.columns, self.terms.columns])[:, 0]
        centre = xp.concatenate([self.always.centre, self.terms.centre])
        coef = xp.concatenate([self.always_coef[:, None], self.coef_at(step)])
        dense = segment_sum(coef, columns, n_features)
        return dense[:, 0], self.centred_intercept[0] - centre @ coef[:, 0]


class Links(Record):
    """Affine maps from the t boosted fits of a classifier to its scores; for two classes t is 1."""

    steps: np.ndarray
    matrices: np.ndarray  # (steps + 1, t + 1, t): slopes over intercepts, and last the best model's
    # Whether scores are log-odds. Otherwise they are the least-squares probabilities, less 1/2.
    is_logistic: bool = static(default=True)

    def at(self, steps: np.ndarray | None) -> np.ndarray:
        """Return the matrices at some steps, interpolated; for None, the best model's alone."""
        if steps is None:
            return self.matrices[-1:]
        before, share = np.divmod(np.interp(steps, self.steps, np.arange(len(self.steps))), 1)
        before, share = before.astype(int), share.astype(self.matrices.dtype)[:, None, None]
        return (1 - share) * self.matrices[before] + share * self.matrices[before + 1]


def nearest_probabilities(fit: np.ndarray) -> np.ndarray:
    """Project fits onto the simplex: ``max(fit - t, 0)``, for the t that makes a row sum to 1."""
    fit = np.column_stack([1 - fit, fit]) if fit.ndim == 1 else fit
    fit = fit - fit.max(axis=1, keepdims=True)
    counts = np.arange(1, fit.shape[1] + 1, dtype=fit.dtype)
    t = np.max((np.cumsum(-np.sort(-fit), axis=1) - 1) / counts, axis=1, keepdims=True)
    shares = np.clip(fit - t, LEAST_PROBABILITY, 1 - LEAST_PROBABILITY)
    return shares / shares.sum(axis=1, keepdims=True)

"""When to stop, for any model: a backward sweep over held-out probabilities at every stage."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsel._core.arrays import epsilon, is_traced
from jaxsel._core.branching import first_status
from jaxsel._core.checks import as_array, check_weights
from jaxsel._core.compiling import compiled
from jaxsel._core.meshes import kernel
from jaxsel._core.numerics import coarsen
from jaxsel._core.pytree import Record, static
from jaxsel._core.shapes import all_non_negative, require_shape
from jaxsel._core.status import Status
from jaxsel._core.types import Array, ArrayLike
from jaxsel._data.quantiles import gaps_between
from jaxsel._models.etana.belief import bayes_answer, bayes_risk, normalise
from jaxsel._models.etana.plan import Plan
from jaxsel._models.etana.rules import RiskRule
from jaxsel.etana.problem import check_misclassification
from jaxsel.etana.rows import check_labels
from jaxsel.etana.stopping.solver import Solver

_LARGEST_MATRIX = 1024  # classes for which the 0-1 loss is spelt out


class Sweep(Record):
    """A threshold on the risk for each stage of a model.

    Attributes
    ----------
    thresholds : Array of shape (steps + 1,)
        An instance stops at the first stage whose least expected cost of an answer is at most
        this. The last is infinite.
    loss : Array of shape ()
        The mean cost of the stages and the answers, on the rows that were swept.
    misclassification : Array of shape (N, N)
        None for the 0-1 loss on over 1024 classes, such as a vocabulary.
    status : Array of shape ()
        A `jaxsel.Status` code.
    """

    thresholds: jax.Array
    loss: jax.Array
    misclassification: jax.Array | None
    status: jax.Array
    n_classes: int = static(default=0)  # needed only without the matrix

    @property
    def _width(self) -> int:
        return self.n_classes if self.misclassification is None else len(self.misclassification)

    def stops(self, step: int | Array, proba: ArrayLike) -> jax.Array:
        """Tell which of (..., N) probabilities stop at a stage, which may be traced."""
        proba = as_array(proba, self.loss.dtype)
        n_stages, n_classes = len(self.thresholds), self._width
        require_shape("proba", proba, (..., n_classes), f"a last axis for the {n_classes} classes")
        if isinstance(step, int | np.integer) and not 0 <= step < n_stages:
            raise ValueError(f"step is {step}, but the stages run from 0 to {n_stages - 1}.")
        return _stops(self, step, proba)

    def stage(self, proba: ArrayLike) -> jax.Array:
        """Return the (m,) stages at which rows stop, given (steps + 1, m, N) probabilities."""
        proba = as_array(proba, self.loss.dtype)
        shape = len(self.thresholds), None, self._width
        require_shape("proba", proba, shape, f"the {shape[0]} stages, rows, and {shape[2]} classes")
        return jnp.argmax(_stops(self, jnp.arange(len(proba))[:, None], proba), axis=0)


@compiled()
def _stops(sweep: Sweep, step: int | Array, proba: jax.Array) -> jax.Array:
    return ~(bayes_risk(proba, sweep.misclassification) > sweep.thresholds[step])


@kernel
def backward_sweep(
    proba: ArrayLike,
    y: ArrayLike,
    *,
    costs: ArrayLike = 0.01,
    misclassification: ArrayLike | None = None,
    weights: ArrayLike | None = None,
) -> Sweep:
    """Learn when to stop a model of stages, such as a network with early exits.

    At the last stage a row costs its error. At each earlier one, the threshold on the risk is that
    which minimises the errors of the rows under it, plus the next price and the later cost of the
    others. It runs under ``jit`` and ``vmap``, and no derivative flows through it.

    Parameters
    ----------
    proba : array of shape (steps + 1, n, N)
        Class probabilities (not logits) at every stage, for rows that the model was not trained on.
    y : array of shape (n,)
        Class numbers, from 0.
    costs : float, or array of shape (steps,) or (steps, n)
        The price of going from each stage to the next, in the units of ``misclassification``.
    misclassification : array of shape (N, N), optional
        The cost of answering j (column) when the truth is i (row). By default 1 for every error.
    weights : array of shape (n,), optional

    Returns
    -------
    Sweep

    References
    ----------
    Liyanage, Zois and Chelmis (2020), Theorem 2, with sample means in place of expectations.

    Examples
    --------
    >>> import numpy as np
    >>> first = [[0.9, 0.1], [0.1, 0.9], [0.6, 0.4], [0.6, 0.4]]
    >>> proba, y = np.array([first, np.eye(2)[[0, 1, 0, 1]]]), np.array([0, 1, 0, 1])
    >>> backward_sweep(proba, y, costs=0.1).stage(proba).tolist()
    [0, 0, 1, 1]
    """
    proba = as_array(proba)
    if proba.ndim != 3 or 0 in proba.shape or proba.shape[2] < 2:
        raise ValueError(f"proba must have shape (stages, rows, classes), not {proba.shape}.")
    (n_stages, n, n_classes), dtype = proba.shape, jnp.result_type(proba, jnp.float32)
    costs = as_array(costs, dtype)
    if costs.shape not in ((), (n_stages - 1,), (n_stages - 1, n)):
        raise ValueError(
            f"costs has shape {costs.shape}; give one number, or one for each of the "
            f"{n_stages - 1} steps between the stages, or a table of steps by rows."
        )
    proba, weights = as_array(proba, dtype), check_weights(weights, n, dtype)
    if not (is_traced(proba) or is_traced(weights)):
        for stage, row in np.argwhere(_are_improper(np.asarray(proba), np.asarray(weights)))[:1]:
            raise ValueError(
                f"proba[{stage}, {row}] is {proba[stage, row]}; probabilities must be at least 0 "
                "and sum to 1. Pass logits through a softmax."
            )
    is_implicit = misclassification is None and n_classes > _LARGEST_MATRIX
    return _backward_sweep(
        proba,
        check_labels(y, n, n_classes),
        weights,
        costs[:, None] if costs.ndim == 1 else costs,
        None if is_implicit else check_misclassification(misclassification, n_classes, dtype),
    )


def _are_improper(proba: Array, weights: Array) -> Array:
    """Mark the (stages, n) rows that count and are no probabilities, even in half precision."""
    return ((proba.min(axis=2) < -0.02) | (abs(proba.sum(axis=2) - 1) > 0.02)) & (weights > 0)[None]


@compiled()
def _backward_sweep(
    proba: jax.Array,
    y: jax.Array,
    weights: jax.Array,
    costs: jax.Array,
    penalties: jax.Array | None,
    trust: Array | None = None,
) -> Sweep:
    proba, weights, costs, penalties = lax.stop_gradient((proba, weights, costs, penalties))
    shares, counted = normalise(weights), (weights > 0)[None]
    is_valid = all_non_negative(weights, costs, *jax.tree.leaves(penalties)) & (weights.sum() > 0)
    is_valid &= ~_are_improper(proba, weights).any()
    status = first_status(
        (~(is_valid & jnp.all((y >= 0) & (y < proba.shape[2]))), Status.INVALID_INPUT),
        (jnp.any(counted & ~jnp.isfinite(proba).all(axis=2)), Status.NON_FINITE),
        otherwise=Status.COMPLETE,
    )
    # Rounding must not put a threshold between rows whose risks are equal.
    risks = jnp.where(counted, coarsen(bayes_risk(proba, penalties)), jnp.inf)
    answers = bayes_answer(proba, penalties)
    errors = (
        (answers != y[None]).astype(risks.dtype)
        if penalties is None
        else penalties[y[None], answers]
    )
    if trust is not None:
        errors = trust * errors + (1 - trust) * jnp.where(counted, risks, 0)

    def back_up(later: jax.Array, stage: tuple) -> tuple[jax.Array, jax.Array]:
        risk, error, price = stage
        ranked, change = lax.sort((risk, shares * (error - price - later)), num_keys=1)
        is_gap, middle = gaps_between(ranked)
        totals = jnp.where(is_gap, jnp.cumsum(change), jnp.inf)
        # All may stop, or none. The highest threshold wins a tie.
        totals = jnp.concatenate([change.sum()[None], totals[::-1], jnp.zeros(1, totals.dtype)])
        best = jnp.argmax(totals <= totals.min() + 64 * epsilon(totals) * abs(change).sum())
        threshold = jnp.pad(middle[::-1], 1, constant_values=(jnp.inf, -jnp.inf))[best]
        return jnp.where(risk <= threshold, error, price + later), threshold

    stages = risks[:-1], errors[:-1], jnp.broadcast_to(costs, errors[1:].shape)
    first, thresholds = lax.scan(back_up, errors[-1], stages, reverse=True)
    return Sweep(
        thresholds=jnp.pad(thresholds, (0, 1), constant_values=jnp.inf),
        loss=shares @ first,
        misclassification=penalties,
        status=status,
        n_classes=proba.shape[2],
    )


class Courses(Record):
    """What n held-out rows believed and paid, as they read all the features that they could."""

    proba: Array  # (steps + 1, n, N)
    costs: Array  # (steps, n); 0 past the end of a row's course
    labels: Array
    weights: Array
    # Among few rows, a calibrated risk is a steadier guide than the errors that they made.
    # This is the share that the errors have in the sweep; None for all.
    trust: Array | None = None

    def stops_at(self, plan: Plan, rule: Any) -> jax.Array:
        """Return the number of features that each row reads under a `RiskRule`."""
        goes_on = plan.risk(jnp.asarray(self.proba[:-1])) > rule.thresholds[:, None]
        return jnp.cumprod(goes_on & (self.costs > 0), axis=0).sum(axis=0)

    def losses(self, plan: Plan, rule: Any, *, priced: bool) -> jax.Array:
        """Return the cost of each row's answer under a `RiskRule`, with its bill if ``priced``."""
        counts, rows = self.stops_at(plan, rule), jnp.arange(len(self.labels))
        losses = plan.misclassification[self.labels, plan.answer(self.proba[counts, rows])]
        is_paid = jnp.arange(len(self.costs))[:, None] < counts[None]
        bills = jnp.where(is_paid, self.costs, 0).sum(axis=0)
        return losses + bills if priced else losses


class SweepSolver(Solver):
    """Makes a rule by the `backward_sweep` over some `Courses`."""

    rule: type[RiskRule] = static(default=RiskRule)

    def solve(self, plan: Plan, rows: Any = None) -> RiskRule:
        never = 2 * plan.misclassification.max()
        costs = jnp.where(rows.costs > 0, rows.costs * plan.cost_scale, never)
        is_waived = plan.costs[plan.first_stage[0]] == 0  # as a target for the mean may ask
        costs = costs.at[:1].multiply(~(is_waived & (rows.costs[:1] > 0)))
        penalties = jnp.asarray(plan.misclassification)
        sweep = _backward_sweep(rows.proba, rows.labels, rows.weights, costs, penalties, rows.trust)
        if rows.trust is None:
            return self.rule(thresholds=sweep.thresholds[:-1])
        # No held-out row need have been so sure, but no feature saves more than a calibrated risk.
        return self.rule(thresholds=jnp.maximum(sweep.thresholds[:-1], costs.min(axis=1)))

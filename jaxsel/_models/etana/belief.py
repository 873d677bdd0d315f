"""What reading asks of a model, and the equations that hold for every model.

The paper's posterior over the N classes, pi, is called the belief here.
"""

import functools
from typing import Protocol, Self

import numpy as np

from jaxsel._core.arrays import epsilon, namespace, with_rank
from jaxsel._core.types import AnyArray, State

# NaN is a gap, which may be evidence. This stands for a value of which nothing can be said: one
# that has not been asked for, or a level that training did not see. Every dtype holds it exactly.
UNKNOWN = float(np.finfo(np.float32).min)
# Up to this many bins, comparing a value with every edge is quicker than a search.
FEW_BINS = 64


class BeliefModel(Protocol[State]):
    """A record that follows m instances through K stages, each of which reads one column.

    Its state is an array, or a record of arrays, with a row for each instance. A ``stage`` is one
    number for all instances or, in JAX, a number for each.

    Reading knows a model only by these members. To add one:

    1. Write them on a ``Record``, over the ``namespace`` of their arrays, so that the compiled
       kernel and the estimators' NumPy share them.
    2. Put it in the ``model`` of a ``Plan``, beside a stopping rule that looks only at its
       probabilities, such as ``RiskRule`` or ``ThresholdRule``. The grid and the points need naive
       Bayes, whose belief is all of its state.
    3. To have `jaxsel.etana.fit` learn it, add its name to ``jaxsel.etana.problem.MODELS``, and a
       function under that name to ``jaxsel.etana.training.LEARNERS``. As ``learn_cells`` in
       ``jaxsel.etana.cells.learning`` does, the function returns a ``Learnt``: the plan, its
       status, the beliefs of held-out rows (``courses``), and a mask of half of them (``halves``).
    4. Fit with ``order="greedy"`` or a given order. The backward sweep and ``mean_features`` then
       work as they are. The default order is adaptive, and its ``CellRule`` reads only cells;
       another rule goes in ``jaxsel.etana.stopping.recursion.check_solver``.
    5. To let `jaxsel.save` store it, list its fields in ``jaxsel.storage.schema``.
    """

    @property
    def prior(self) -> AnyArray:
        """The (N,) class probabilities before anything is read."""

    @property
    def stages_at_a_time(self) -> int:
        """How many updates are cheaper than a look at which instances have decided."""

    def initial_state(self) -> State:
        """Return the state of one instance that has read nothing."""

    def outcome(self, stage: AnyArray, values: AnyArray) -> AnyArray:
        """Return all that the model sees of (m,) values, such as their bins. NaN is a gap.

        Outcomes are whole numbers from 0, so that rows which have seen the same can share a state.
        """

    def update(self, state: State, stage: AnyArray, outcomes: AnyArray) -> State:
        """Condition on the (m,) outcomes of a stage."""

    def probabilities(self, state: State) -> AnyArray:
        """Return the (m, N) class probabilities."""

    def at_stages(self, stages: AnyArray) -> Self:
        """Return the model of some of its stages, in the order given."""


def bayes_update(belief: AnyArray, likelihood: AnyArray, *, log: bool = False) -> AnyArray:
    """Return ``pi(i) P(v | i)``: the belief after seeing the value v, times the chance of v.

    With ``log``, arguments and result are logarithms, which a long product cannot underflow.

    References
    ----------
    Liyanage, Zois and Chelmis (2020), Lemma 1.
    """
    return belief + likelihood if log else belief * likelihood


def _expected_costs(belief: AnyArray, misclassification: AnyArray | None) -> AnyArray:
    """Return the cost of each answer. None stands for the 0-1 loss, which needs no matrix."""
    if misclassification is not None:
        # Transposed, so that NumPy keeps each answer's costs together and compares them quickly.
        by_answer = misclassification.T @ belief.reshape(-1, belief.shape[-1]).T
        return by_answer.T.reshape(belief.shape)
    # The likeliest class's cost is a sum over the others: a difference would lose its digits.
    xp = namespace(belief)
    classes = with_rank(xp.arange(belief.shape[-1]), belief.ndim)
    is_top = classes == belief.argmax(axis=-1, keepdims=True)
    others = xp.where(is_top, 0, belief).sum(axis=-1, keepdims=True)
    return others + (belief.max(axis=-1, keepdims=True) - belief)


def bayes_risk(belief: AnyArray, misclassification: AnyArray | None) -> AnyArray:
    """Return the cost of stopping, ``g(pi) = min_j sum_i M[i, j] pi(i)``, of (..., N) beliefs.

    References
    ----------
    Liyanage, Zois and Chelmis (2020), the optimum classification strategy.
    """
    return _expected_costs(belief, misclassification).min(axis=-1)


def bayes_answer(belief: AnyArray, misclassification: AnyArray | None) -> AnyArray:
    """Return the label whose expected cost is the `bayes_risk`; the lowest, if several tie."""
    risks = _expected_costs(belief, misclassification)
    least = risks.min(axis=-1, keepdims=True) * (1 + 8 * epsilon(risks))
    return (risks <= least).argmax(axis=-1).astype(np.int32)


def normalise(mass: AnyArray) -> AnyArray:
    """Scale the last axis to sum to 1, unless it sums to 0."""
    total = mass.sum(axis=-1, keepdims=True)
    return mass / namespace(mass).where(total == 0, 1, total)


def entropy_terms(chances: AnyArray) -> AnyArray:
    """Return ``-p log p`` for each probability, which is 0 at 0."""
    xp = namespace(chances)
    return -chances * xp.log(xp.maximum(chances, xp.finfo(chances.dtype).tiny))


def bin_of(values: AnyArray, edges: AnyArray) -> AnyArray:
    """Return the number of edges at or below each value, or W for NaN, given W - 1 edges.

    The edges lie along the last axis; the other axes broadcast against those of the values.
    """
    xp, n_edges = namespace(values, edges), edges.shape[-1]
    if n_edges >= FEW_BINS and edges.size == n_edges:
        code = xp.searchsorted(edges.ravel(), values, side="right").astype(np.int32)
    elif xp is np:  # which is slow to sum along a short last axis
        code = (edges.T <= values.T[None]).sum(axis=0, dtype=np.int32).T
    elif n_edges < FEW_BINS:
        code = xp.sum(edges <= values[..., None], axis=-1, dtype=np.int32)
    else:
        search = functools.partial(xp.searchsorted, side="right")
        code = xp.vectorize(search, signature="(w),()->()")(edges, values).astype(np.int32)
    return xp.where(xp.isnan(values), n_edges + 1, code)

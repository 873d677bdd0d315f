"""The result of a fit, and prediction from it."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxsel._core.batching import over_batch
from jaxsel._core.checks import check_flag
from jaxsel._core.compiling import compiled
from jaxsel._core.meshes import kernel
from jaxsel._core.numerics import take_padded
from jaxsel._core.pytree import Record
from jaxsel._core.status import Status
from jaxsel._core.types import Array, ArrayLike
from jaxsel._data.matrix import Matrix, MatrixLike, as_matrix, check_width
from jaxsel.etana.devices import map_rows
from jaxsel.etana.plan import Plan
from jaxsel.etana.reading import Reader, Reading
from jaxsel.etana.stopping.rule import StoppingRule


class Decision(Record):
    """What a policy answers for m rows.

    Attributes
    ----------
    label : Array of shape (m,)
        The answer of least expected cost.
    proba : Array of shape (m, N)
        The belief at which each row stopped.
    n_features : Array of shape (m,)
        The features paid for; a group counts once.
    cost : Array of shape (m,)
        Their bill, with each set-up counted once.
    read : Array of shape (m, steps), or None
        On request, their group numbers in the order of reading, padded with -1.
    """

    label: Array
    proba: Array
    n_features: Array
    cost: Array
    read: Array | None = None


class Policy(Reader):
    """A model, an order of features, and a rule for when to stop reading them.

    Attributes
    ----------
    order : Array of shape (steps,)
        Group numbers (the ranks of their labels), padded with -1. Under the adaptive order, the
        features among which each row chooses.
    n_steps : Array of shape ()
    cumulative_cost : Array of shape (steps + 1,)
    depth : Array of shape ()
        No row reads past this many features of the order.
    plan : Plan
        The prior, and for naive Bayes the bins and likelihoods.
    status : Array of shape ()
        A `jaxsel.Status` code: why the order ends.
    """

    status: jax.Array
    depth: jax.Array

    @classmethod
    def of(cls, plan: Plan, rule: StoppingRule, status: jax.Array) -> "Policy":
        """Put a plan and its rule together."""
        n_steps = jnp.sum(plan.order >= 0, dtype=jnp.int32)
        depth = jnp.min(jnp.where(plan.opens & rule.stops_everywhere(plan), plan.step, n_steps))
        stops_at_once = plan.opens[0] & rule.stops(plan, jnp.int32(0), plan.prior[None])[0]
        return cls(plan=plan, rule=rule, status=status, depth=jnp.where(stops_at_once, 0, depth))

    @property
    def order(self) -> jax.Array:
        return self.plan.order

    @property
    def n_steps(self) -> jax.Array:
        return (self.order >= 0).sum(axis=-1, dtype=jnp.int32)

    @property
    def cumulative_cost(self) -> jax.Array:
        return jnp.pad(jnp.cumsum(take_padded(self.plan.costs, self.plan.first_stage)), (1, 0))

    def stops(self, step: int | Array, beliefs: ArrayLike) -> jax.Array:
        """Tell which beliefs stop after the first ``step`` features of the order.

        Parameters
        ----------
        step : int, which may be traced
        beliefs : array of shape (..., N)

        Returns
        -------
        boolean Array of shape (...)
        """
        beliefs = jnp.asarray(beliefs, self.plan.prior.dtype)
        if beliefs.shape[-1:] != (self.plan.n_classes,):
            raise ValueError(
                f"beliefs has shape {beliefs.shape}, but there are {self.plan.n_classes} classes."
            )
        return _stops(self, step, beliefs)

    def decision(self, reading: Reading, trace: bool = False) -> Decision:
        """Return the answers that rows would give now."""
        belief = self.plan.model.probabilities(reading.state)
        belief = jnp.where(self.status >= Status.NON_FINITE, jnp.nan, belief)
        return Decision(
            label=self.plan.answer(belief),
            proba=belief,
            n_features=reading.n_features,
            cost=reading.cost,
            read=self.features_read(reading) if trace else None,
        )

    def step_at(self, max_features: ArrayLike) -> jax.Array:
        """Return the step that each cap on the number of features allows."""
        return jnp.minimum(jnp.asarray(max_features), self.n_steps).astype(jnp.int32)

    def first_selected(self, count: int) -> jax.Array:
        """Return the mask of columns in the first few features of the order."""
        plan = self.plan
        columns = jnp.where((plan.columns >= 0) & (plan.step < count), plan.columns, plan.n_columns)
        return jnp.zeros(plan.n_columns, bool).at[columns].set(True, mode="drop")

    def mean_losses(self, X: MatrixLike, y: ArrayLike, weights: jax.Array) -> jax.Array:
        """Return the mean cost of features and errors on other rows, cut off at every step."""
        matrix = check_width(as_matrix(X), self.plan.n_columns)
        return _mean_losses(self, matrix, jnp.asarray(y, jnp.int32), weights)


@compiled()
def _stops(policy: Policy, step: int | Array, beliefs: jax.Array) -> jax.Array:
    plan = policy.plan
    stage = plan.stage_of(step)
    stops = policy.rule.stops(plan, stage, beliefs.reshape(-1, plan.n_classes))
    return (stops | ~plan.offers(stage)).reshape(beliefs.shape[:-1])


@compiled()
def _mean_losses(policy: Policy, matrix: Matrix, y: jax.Array, weights: jax.Array) -> jax.Array:
    plan, n_rows = policy.plan, len(y)
    values = matrix.take(plan.columns).astype(plan.prior.dtype)
    shares = (weights / weights.sum()).astype(values.dtype)

    def losses(reading: Reading) -> jax.Array:
        label = plan.answer(plan.model.probabilities(reading.state))
        return reading.cost + plan.misclassification[y, label]

    def read(state: tuple[Reading, jax.Array], _: None) -> tuple[tuple, None]:
        before, changes = state
        after = policy.observe_wanted(before, values)
        change = shares * (losses(after) - losses(before))
        return (after, changes.at[after.n_features].add(change)), None

    start = policy.start(n_rows)
    changes = jnp.zeros(len(plan.order) + 1, values.dtype).at[0].set(shares @ losses(start))
    return jnp.cumsum(lax.scan(read, (start, changes), length=len(plan.columns))[0][1])


@over_batch
@kernel
def predict(policy: Policy, X: MatrixLike, *, trace: bool = False) -> Decision:
    """Classify each row from as few features as the policy asks for.

    Work ends when the last row has decided. What a row does not read has no effect, whatever it
    holds. NaN is a gap: it is paid for, and is evidence only if the column's gaps told the classes
    apart in training. No derivative flows through.

    Parameters
    ----------
    policy : Policy
    X : array or sparse matrix of shape (m, p)
    trace : bool, static
        Whether to fill in ``Decision.read``.

    Returns
    -------
    Decision
        Its probabilities are NaN if the policy's status is an error.
    """
    matrix = check_width(as_matrix(X), policy.plan.n_columns)
    return _predict(policy, matrix, trace=check_flag("trace", trace))


@compiled("trace")
def _predict(policy: Policy, matrix: Matrix, trace: bool) -> Decision:
    def decide(matrix: Matrix, policy: Policy) -> Decision:
        def take(stages: jax.Array) -> jax.Array:
            columns = take_padded(policy.plan.columns, stages, fill=-1)
            return matrix.take(columns).astype(policy.plan.prior.dtype)

        return policy.decision(policy.read_all(take, matrix.shape[0]), trace)

    return map_rows(decide, *lax.stop_gradient((matrix, policy)))

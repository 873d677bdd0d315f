"""The result of a fit, and prediction from it."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsel._core.batching import over_batch
from jaxsel._core.branching import any_in_batch, repeat_while
from jaxsel._core.checks import check_flag
from jaxsel._core.compiling import compiled
from jaxsel._core.meshes import kernel
from jaxsel._core.numerics import take_padded
from jaxsel._core.shapes import require_shape
from jaxsel._core.sizes import resize
from jaxsel._core.status import Status
from jaxsel._core.tuning import block_sizes
from jaxsel._core.types import Array, ArrayLike
from jaxsel._data.matrix import Matrix, MatrixLike, as_matrix, check_width
from jaxsel._models.etana.adaptive import AdaptiveRule
from jaxsel._models.etana.cells import Cells
from jaxsel._models.etana.plan import Plan
from jaxsel._models.etana.reading import Decision, Reader, Reading
from jaxsel._models.etana.rules import RiskRule, StoppingRule
from jaxsel.etana.devices import map_rows
from jaxsel.etana.stopping.recursion import settled

Take = Callable[[jax.Array], jax.Array]  # from stages, padded with -1, to their (m, stages) values

# Where one update costs more than a look at the rows, so many fill any device. In a larger block a
# few stragglers would pay for all the rest.
_COSTLY_ROWS = 4096


class Policy(Reader):
    """A model, an order of features, and a rule for when to stop reading them.

    Attributes
    ----------
    order : Array of shape (steps,)
    n_steps : Array of shape ()
    cumulative_cost : Array of shape (steps + 1,)
    depth : Array of shape ()
        No row reads past this many features of the order.
    plan : Plan
        The prior, the prices, and the ``model``: for naive Bayes, its bins and likelihoods.
    status : Array of shape ()
        A `jaxsel.Status` code: why the order ends.
    """

    status: jax.Array
    depth: jax.Array
    # Under cells, the mean held-out cost of this model, and then of any that it was chosen over.
    losses: jax.Array | None = None

    @classmethod
    def of(cls, plan: Plan, rule: StoppingRule, status: jax.Array) -> Policy:
        """Put a plan and its rule together."""
        n_steps = jnp.sum(plan.order >= 0, dtype=jnp.int32)
        depth = jnp.min(jnp.where(plan.opens & rule.stops_everywhere(plan), plan.step, n_steps))
        stops_at_once = plan.opens[0] & rule.stops(plan, jnp.int32(0), plan.prior[None])[0]
        return cls(plan=plan, rule=rule, status=status, depth=jnp.where(stops_at_once, 0, depth))

    @property
    def order(self) -> jax.Array:
        """The features' group numbers (the ranks of their labels), padded with -1.

        Under the adaptive order, they are the features among which each row chooses.
        """
        return self.plan.order

    @property
    def n_steps(self) -> jax.Array:
        """The number of features in the order, without its padding."""
        return (self.order >= 0).sum(axis=-1, dtype=np.int32)

    @property
    def cumulative_cost(self) -> jax.Array:
        """The bill for each prefix of the order, from the empty one, with set-ups included."""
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
        count = self.plan.n_classes
        require_shape("beliefs", beliefs, (..., count), f"a last axis for the {count} classes")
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

    def read_all(self, take: Take, n_rows: int) -> Reading:
        """Read, within a compiled program, until the last row has decided."""
        return _read(self, self.start(n_rows), take)

    @property
    def _skips_needless_choices(self) -> bool:
        # On an accelerator a branch waits for the host, which only a costly model is worth.
        is_worth_it = block_sizes().branches or self.plan.model.stages_at_a_time == 1
        return super()._skips_needless_choices and is_worth_it


@compiled()
def _stops(policy: Policy, step: int | Array, beliefs: jax.Array) -> jax.Array:
    plan = policy.plan
    stage = take_padded(plan.first_stage, jnp.where(step < len(plan.order), step, -1), fill=-1)
    stops = policy.rule.stops(plan, stage, beliefs.reshape(-1, plan.n_classes))
    return (stops | (stage < 0)).reshape(beliefs.shape[:-1])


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


def _read(policy: Policy, reading: Reading, take: Take) -> Reading:
    """Let the undecided rows read a few stages at a time, until there are none.

    They are gathered into blocks, and an accelerator waits for the host only between blocks.
    """
    n_stages = len(policy.plan.columns)
    # The undecided rows that read together: 256 on a CPU, and 262144 on an accelerator.
    size = min(max(block_sizes().batch_elements // 2048, 64), 2**18)
    count = min(policy.plan.model.stages_at_a_time, n_stages)
    size = min(size, _COSTLY_ROWS) if policy.plan.model.stages_at_a_time == 1 else size
    offsets = jnp.arange(count, dtype=jnp.int32)
    # Rows that choose their own order may want any stage next.
    pool = None if policy.rule.follows_order else take(jnp.arange(n_stages, dtype=jnp.int32))

    def read_chunk(state: tuple[jax.Array, Reading]) -> tuple[jax.Array, Reading]:
        first, reading = state
        stages = jnp.where(first + offsets < n_stages, first + offsets, -1)

        def read_rows(reading: Reading, values: jax.Array) -> Reading:
            def read(reading: Reading, offset: jax.Array) -> tuple[Reading, None]:
                if pool is None:
                    return policy.observe(reading, stages[offset], values[:, offset]), None
                return policy.observe_wanted(reading, values), None

            return lax.scan(read, reading, offsets)[0]

        values = take(stages) if pool is None else pool
        return first + count, _on_undecided(read_rows, reading, values, size)

    def is_wanted(state: tuple[jax.Array, Reading]) -> jax.Array:
        return (state[0] < n_stages) & state[1].undecided.any()

    return repeat_while(is_wanted, read_chunk, (jnp.int32(0), reading))[1]


def _on_undecided(
    function: Callable[[Reading, jax.Array], Reading],
    reading: Reading,
    values: jax.Array,
    size: int,
) -> Reading:
    """Apply a function to blocks of undecided rows, so that the others cost almost nothing."""
    n_rows = len(values)
    if n_rows <= 2 * size:
        return function(reading, values)
    undecided = any_in_batch(reading.undecided)
    place = jnp.cumsum(undecided, dtype=jnp.int32) - 1
    queue = jnp.full(n_rows + size, n_rows, jnp.int32)
    queue = queue.at[jnp.where(undecided, place, len(queue))].set(
        jnp.arange(n_rows, dtype=jnp.int32), mode="drop"
    )

    def one_block(block: jax.Array, reading: Reading) -> Reading:
        rows = lax.dynamic_slice_in_dim(queue, block * size, size)
        new = function(*jax.tree.map(lambda part: part[rows], (reading, values)))
        return jax.tree.map(lambda old, part: old.at[rows].set(part, mode="drop"), reading, new)

    return lax.fori_loop(jnp.int32(0), place[-1] // size + 1, one_block, reading)


def cut(policy: Policy, count: int, *, keeps_choice: bool) -> Policy:
    """Return a NumPy policy that stops after some features at the latest. Its shapes stay.

    They are the first of the order, unless instances choose their own and ``keeps_choice``.
    """
    plan, rule = policy.plan, policy.rule
    if isinstance(rule, AdaptiveRule):
        cap = np.array(min(count, int(rule.max_features)), np.int32)
        return policy.replace(rule=rule.replace(max_features=cap))
    if isinstance(rule, RiskRule) and not rule.follows_order and keeps_choice:
        thresholds = resize(rule.thresholds[:count], len(plan.order), fill=np.inf)
        return policy.replace(rule=rule.replace(thresholds=thresholds))
    has_step, has_stage = np.arange(len(plan.order)) < count, plan.step < count
    plan = plan.replace(
        order=np.where(has_step, plan.order, -1),
        scores=plan.scores * has_step,
        first_stage=np.where(has_step, plan.first_stage, -1),
        columns=np.where(has_stage, plan.columns, -1),
        step=np.where(has_stage, plan.step, -1),
        costs=plan.costs * has_stage,
        opens=plan.opens & has_stage,
    )
    return policy.replace(plan=plan, depth=np.array(min(int(policy.depth), count), np.int32))


def for_table(policy: Policy, n_columns: int) -> Policy:
    """Return a NumPy policy for a table without its added columns, and with no spare cell."""
    plan = policy.plan.replace(n_columns=n_columns)
    if isinstance(model := plan.model, Cells):
        if np.isinf(model.bandwidth):  # a class's cells are then all alike
            model = model.replace(mass=model.prior[:, None])
        cells = slice(np.count_nonzero(model.mass, axis=1).max(initial=1))
        parts = {name: getattr(model, name)[..., cells].copy() for name in ("mass", "likelihood")}
        plan = plan.replace(model=model.replace(**parts))
    return policy.replace(plan=plan, rule=settled(policy.rule))

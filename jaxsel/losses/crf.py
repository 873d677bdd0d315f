"""The loss of a linear-chain conditional random field."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsel._core.arrays import epsilon, is_traced
from jaxsel._core.branching import first_status
from jaxsel._core.checks import as_array, check_count, check_option, check_scalar, check_weights
from jaxsel._core.compiling import compiled
from jaxsel._core.numerics import safe_divide, set_padded, take_padded
from jaxsel._core.pytree import static
from jaxsel._core.shapes import all_non_negative, as_floats, require_shape
from jaxsel._core.status import Status
from jaxsel._core.types import Array, ArrayLike, Scalar, State
from jaxsel._data.dense import Dense
from jaxsel._data.scaling import Scaling
from jaxsel._data.views import rows_view
from jaxsel._data.weighting import Sample
from jaxsel._models.linear import Model
from jaxsel.linalg.whitening import whiten
from jaxsel.losses.batches import Batch, are_batches
from jaxsel.losses.chain import Pair, log_partition
from jaxsel.losses.idle import Shortening, find_shortening
from jaxsel.losses.objective import (
    Limits,
    Loss,
    Objective,
    Restriction,
    SolverTuning,
    join,
)
from jaxsel.losses.stretches import transfer_memory
from jaxsel.selection.evidence import Evidence, likelihood_evidence
from jaxsel.solvers.descent import Solution


class ChainCRF(Loss):
    """The negative log-likelihood of label sequences, divided by the number of time steps.

    X has shape (n, T, m), and y holds labels from 0 in shape (n, T), each sequence followed by -1
    as padding. Row weights are one a sequence. Feature ``s * n_labels + l`` is the weight of input
    s for label l. The (L, L) transitions are always in, and share the ridge. Inputs are scaled to
    unit root mean square and not centred, whatever ``fit_intercept`` says: this is the paper's
    form. For a bias, centre the inputs and put a column of ones in ``always``, as `FoBaCRF` does.

    To spare padding, X and y may be tuples of such arrays, each with its own n and T. The weights
    are then those of all their sequences, in order.

    In long sequences most of whose steps have one and the same input, as when no sensor fires, a
    fit sums over the runs of such steps at once. That changes results by rounding alone. The runs
    are found on the host, so none is skipped if X or y is traced.

    Parameters
    ----------
    n_labels : int, static
        The number of labels, L.
    select : {"weight", "input"}, static
        Whether a step adds one weight, or all the weights of an input.
    """

    n_labels: int = static()
    select: str = static(default="weight")

    def __post_init__(self) -> None:
        check_count("n_labels", self.n_labels, minimum=2)
        check_option("select", self.select, ("weight", "input"))

    def bind(
        self, X: Any, y: Any, weights: ArrayLike | None, ridge: Scalar, fit_intercept: bool
    ) -> Objective:
        pairs = zip(X, y, strict=True) if are_batches(X) else [(X, y)]
        Xs, ys = zip(*(self._checked(*pair) for pair in pairs), strict=True)
        if not is_traced(ys) and not (
            all(_valid_labels(own, self.n_labels) for own in ys)
            and any((own >= 0).any() for own in ys)
        ):
            raise ValueError(
                f"y must hold labels from 0 to {self.n_labels - 1}, with -1 only after the end "
                "of a sequence, and not all sequences may be empty."
            )
        ridge = check_scalar("ridge", ridge, Xs[0].dtype)
        weights = check_weights(weights, sum(map(len, Xs)), Xs[0].dtype)
        shortenings = [
            None if is_traced(pair) else find_shortening(*pair, self.n_labels)
            for pair in zip(Xs, ys, strict=True)
        ]
        return _bind(self, Xs, ys, weights, ridge, shortenings)

    @staticmethod
    def _checked(X: Any, y: Any) -> tuple[Array, Array]:
        X, y = as_floats(X, "X"), as_array(y)
        require_shape("X", X, (None, None, None), "shape (sequences, steps, inputs) for a CRF")
        require_shape("y", y, X.shape[:2], f"a label for each sequence and step, {X.shape[:2]}")
        if not X.size or y.dtype.kind not in "iu":
            raise ValueError(f"a CRF needs inputs and integer labels, not {X.shape} and {y.dtype}.")
        return X, y.astype(np.int32)

    def arrange(self, weights: jax.Array, free: jax.Array) -> jax.Array:
        return weights.reshape(-1, self.n_labels)

    def count_rows(self, X: Any) -> int:
        return sum(map(len, X)) if are_batches(X) else len(X)

    def row_losses(self, model: Model, X: Any, y: Any) -> jax.Array:
        emissions = emission_scores(model, X)
        labels = jax.nn.one_hot(y, self.n_labels, dtype=X.dtype)
        pairs = jnp.einsum("nth,hl,ntl->n", labels[:, :-1], model.free, labels[:, 1:])
        scores = jnp.sum(emissions * labels, axis=(1, 2)) + pairs
        return log_partition(emissions, model.free, jnp.sum(y >= 0, axis=1)) - scores


def emission_scores(model: Model, X: Array) -> jax.Array:
    """Return the (n, T, L) scores ``(X - centre) @ weights + bias``, for X of shape (n, T, m).

    A model's bias, if it has one, is the weights of one more input, which is always 1.
    """
    m, n_labels = X.shape[2], len(model.free)
    weights = model.dense((m + 1) * n_labels).reshape(m + 1, n_labels)
    centre = set_padded(jnp.zeros(m, weights.dtype), model.columns // n_labels, model.centre)
    return (X - centre[None, None]) @ weights[:m] + weights[m][None, None]


def _total(terms: Sequence[State]) -> State:
    return jax.tree.map(lambda first, *others: sum(others, first), *terms)


def _valid_labels(y: Array, n_labels: int) -> Any:
    return ((y >= -1) & (y < n_labels)).all() & ~((y[:, :-1] < 0) & (y[:, 1:] >= 0)).any()


@compiled()
def _bind(
    loss: ChainCRF,
    Xs: Sequence[jax.Array],
    ys: Sequence[jax.Array],
    weights: jax.Array,
    ridge: jax.Array,
    shortenings: list[Shortening | None],
) -> CRFObjective:
    parts = jnp.split(weights, np.cumsum([len(y) for y in ys])[:-1])
    step_weights = [
        jnp.where(y >= 0, w[:, None], 0).ravel() for y, w in zip(ys, parts, strict=True)
    ]
    Xs = [jnp.where(y[:, :, None] >= 0, X, 0) for X, y in zip(Xs, ys, strict=True)]
    steps = Dense(values=jnp.concatenate([jax.lax.collapse(X, 0, 2) for X in Xs]))
    rows = rows_view(steps, weights=jnp.concatenate(step_weights), fit_intercept=False)

    def of_batch(
        X: jax.Array, y: jax.Array, weights: jax.Array, shortening: Shortening | None
    ) -> tuple[Batch, Pair]:
        inputs = X * rows.scaling.inverse_scale[None, None]
        shares = weights / rows.scaling.total_weight
        labels = jax.nn.one_hot(y, loss.n_labels, dtype=X.dtype)
        weighted = labels * shares[:, None, None]
        short = None if shortening is None else shortening.of(inputs, shares)
        batch = Batch(inputs=inputs.transpose(1, 0, 2), inside=y.T >= 0, short=short, shares=shares)
        return batch, (
            jnp.einsum("ntm,ntl->ml", inputs, weighted),
            jnp.einsum("nth,ntl->hl", labels[:, :-1], weighted[:, 1:]),
        )

    batches, counts = zip(*map(of_batch, Xs, ys, parts, shortenings), strict=True)
    input_counts, transition_counts = _total(counts)
    valid = jnp.stack([_valid_labels(y, loss.n_labels) for y in ys]).all()
    valid &= all_non_negative(ridge, weights)
    status = first_status((~valid, Status.INVALID_INPUT), otherwise=rows.scaling.status)
    return CRFObjective(
        loss=loss,
        batches=batches,
        input_counts=input_counts,
        transition_counts=transition_counts,
        gram=rows.gram(),
        scaling=rows.scaling.replace(status=status),
        ridge=ridge,
    )


class CRFObjective(Objective):
    """The mean log-partition, less the score of the observed counts."""

    loss: ChainCRF
    batches: tuple[Batch, ...]
    input_counts: jax.Array
    transition_counts: jax.Array
    gram: jax.Array
    scaling: Scaling
    ridge: jax.Array

    @property
    def shape(self) -> tuple[int, int]:
        return self.input_counts.size, 1

    def start(self) -> jax.Array:
        shares = jnp.concatenate([batch.shares for batch in self.batches])
        counts = self.transition_counts + 0.1 * shares.max() + epsilon(shares)
        logs = jnp.log(counts / counts.sum(axis=1, keepdims=True))
        return (logs - logs.mean()).ravel()

    def penalty(self, weights: jax.Array, free: jax.Array) -> jax.Array:
        return self.ridge / 2 * (jnp.square(weights).sum() + jnp.square(free).sum())

    def scores(self, weights: jax.Array, free: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the emission weights, and the transitions less their largest.

        The likelihood ignores that shift, which keeps its terms small.
        """
        V = free.reshape(self.transition_counts.shape)
        return weights.reshape(self.input_counts.shape), V - jax.lax.stop_gradient(V.max())

    def _observed(self, U: jax.Array, V: jax.Array) -> jax.Array:
        """Return the mean score of the true labels."""
        return jnp.vdot(U, self.input_counts) + jnp.vdot(V, self.transition_counts)

    def value(self, weights: jax.Array, free: jax.Array) -> jax.Array:
        return self.values(weights[None], free)[0]

    def values(self, weights: jax.Array, free: jax.Array) -> jax.Array:
        """Return the value for each of several sets of weights; they share one pass over time."""
        U, V = jax.vmap(self.scores, (0, None), (0, None))(weights, free)
        rest = jax.vmap(lambda U: self.penalty(U, free) - self._observed(U, V))(U)
        return _total([batch.log_partitions(U, V) for batch in self.batches]) + rest

    def expansion(self, weights: jax.Array, free: jax.Array) -> tuple[jax.Array, Pair, Pair]:
        """Return the value, and pairs for weights and transitions: gradients, rough curvatures."""
        U, V = self.scores(weights, free)
        log_z, (counts, pairs), variance = _total([own.moments(U, V) for own in self.batches])
        gradient = (
            (counts - self.input_counts).reshape(-1, 1) + self.ridge * weights,
            (pairs - self.transition_counts).ravel() + self.ridge * free,
        )
        # Curvature is the variance of a count. Rare events vary like their mean; but stays in a
        # label come in runs, which multiplies their variance by about a run's length.
        stays, longest = jnp.diag(pairs), max(len(batch.inputs) for batch in self.batches)
        run = jnp.minimum(1 + safe_divide(stays, 2 * (pairs.sum(axis=1) - stays)), longest)
        stays *= run.clip(1) * (1 - 0.9 * safe_divide(stays, pairs.sum()))
        curvature = (
            variance.reshape(-1, 1),
            jnp.where(np.eye(len(V), dtype=bool), stays[None], pairs).ravel(),
        )
        return log_z - self._observed(U, V) + self.penalty(weights, free), gradient, curvature

    def on(self, columns: jax.Array, kept: None = None, tile: int = 1) -> CRFRestriction:
        return CRFRestriction(self, columns)

    def model(self, columns: jax.Array, weights: jax.Array, free: jax.Array) -> Model:
        coef = weights[:, 0] * take_padded(self._by_weight(self.scaling.inverse_scale), columns)
        transitions = free.reshape(self.transition_counts.shape)
        return Model(columns=columns, coef=coef, centre=jnp.zeros_like(coef), free=transitions)

    def _by_weight(self, values: jax.Array) -> jax.Array:
        return jnp.repeat(values, self.loss.n_labels)

    def default_groups(self) -> Array | None:
        inputs = np.arange(self.shape[0]) // self.loss.n_labels
        return inputs if self.loss.select == "input" else None

    @property
    def limits(self) -> Limits:
        usable = self._by_weight(self.scaling.varies)
        return Limits(usable, len(usable), self.scaling.status, magnitude=1.0)

    @property
    def tuning(self) -> SolverTuning:
        shapes = [(batch.short or batch).inside.shape for batch in self.batches]
        transfers = sum(transfer_memory(T, n * self.transition_counts.size) for T, n in shapes)
        size = max(super().tuning.evaluation_size, transfers)
        return SolverTuning(
            evaluation_size=size, line_size=size, newton_limit=32, removal_batches=6
        )


class CRFRestriction(Restriction):
    """The CRF on a few of its weights."""

    objective: CRFObjective

    def expansion(self, theta: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        value, *parts = self.objective.expansion(*self.expand(theta))
        gradient, curvature = (join(take_padded(U, self.columns), V) for U, V in parts)
        # Where a count has all but vanished, its variance would call for a boundless step.
        floor = self.objective.ridge + jnp.abs(gradient) / 8 + epsilon(theta)
        return value, gradient, jnp.maximum(curvature, 0) + floor

    def gradient(self, theta: jax.Array) -> jax.Array:
        return self.objective.expansion(*self.expand(theta))[1][0].T

    def values_without(self, theta: jax.Array, zeroed: jax.Array) -> jax.Array:
        weights, free = self.split(theta)
        thetas = jax.vmap(lambda row: join(jnp.where(row[:, None], 0, weights), free))(zeroed)
        return self.objective.values(jax.vmap(self.expand)(thetas)[0], free)

    def status_of(self, solution: Solution) -> jax.Array:
        # A loss of zero gives the true labels probability 1, which no finite weights do.
        certain = (self.objective.ridge == 0) & (solution.value < epsilon(solution.value) ** 0.5)
        return first_status((certain, Status.SEPARABLE), otherwise=super().status_of(solution))

    def evidence(
        self, theta: jax.Array, value: jax.Array, columns: jax.Array, sample: Sample
    ) -> Evidence:
        objective, n_steps = self.objective, self.objective.scaling.total_weight
        loss, usable = value - objective.penalty(*self.split(theta)), objective.limits.usable
        return likelihood_evidence(sample, loss, n_steps, n_steps / 2, columns, usable)

    def independent(self) -> jax.Array:
        source, label = jnp.divmod(self.columns, self.objective.loss.n_labels)
        gram = jnp.where(label[:, None] == label[None], self.objective.gram[source][:, source], 0)
        return whiten(gram, gram[:, :0], keep=self.columns >= 0)[1] > 0

"""F-ETANA: two ways to train linear thresholds on the belief, which take the place of a table."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxsel._core.checks import check_count, check_option, check_scalar
from jaxsel._core.memory import require_memory
from jaxsel._core.numerics import safe_divide
from jaxsel._core.pytree import static
from jaxsel._core.types import Array
from jaxsel._models.etana.belief import normalise
from jaxsel._models.etana.naive_bayes import NaiveBayes
from jaxsel._models.etana.plan import Plan
from jaxsel._models.etana.rules import ThresholdRule
from jaxsel.etana.problem import Problem
from jaxsel.etana.rows import Sample
from jaxsel.etana.stopping.simulate import simulate_beliefs
from jaxsel.etana.stopping.solver import Solver
from jaxsel.etana.stopping.spsa import spsa

TRAININGS = ("joint", "published")
_LEVELS = 32  # of risk, tried at each stage
_BATCH_SHARE = 16  # an iteration looks at one path in this many


def _spent_before(plan: Plan) -> jax.Array:
    """Return the (K + 1,) price of reaching each stage."""
    return jnp.pad(jnp.cumsum(jnp.where(plan.columns >= 0, plan.prices, 0)), (1, 0))


def _first(fires: jax.Array) -> jax.Array:
    """Return the first stage that fires, along the last axis, or K."""
    stage = lax.broadcasted_iota(jnp.int32, fires.shape, fires.ndim - 1)
    return jnp.where(fires, stage, fires.shape[-1]).min(axis=-1)


def _as_if_unpadded(signs: jax.Array, n_stages: Array | None) -> jax.Array:
    """Turn (..., K, N) random signs into those drawn for fewer stages, followed by zeros.

    A draw depends on the key and on its place in the flattened array, not on the array's length.
    """
    if n_stages is None:
        return signs
    by_run = signs.reshape(-1, *signs.shape[-2:])
    stage = jnp.arange(signs.shape[-2], dtype=jnp.int32)
    if len(by_run) > 1:
        run = jnp.arange(len(by_run), dtype=jnp.int32)
        by_run = signs.reshape(-1, signs.shape[-1])[run[:, None] * n_stages + stage[None]]
    return jnp.where((stage < n_stages)[None, :, None], by_run, 0).reshape(signs.shape)


class JointTraining(Solver):
    """Trains all classes' thresholds on the cost that they incur together.

    A backward sweep over paths simulated from the model first finds, for each stage and class, the
    risk below which to answer that class. SPSA then scales the coefficients of those thresholds.
    Its result is kept only if it lowers the simulated cost; the sweep does nearly all the work.
    """

    key: jax.Array
    n_stages: Array | None = None  # of the real problem, if the plan is padded
    n_paths: int = static()
    n_iterations: int = static()

    def operations(self, plan: Plan) -> int:
        passes = _LEVELS + 4 * self.n_iterations * plan.n_classes**2 // _BATCH_SHARE
        return passes * self.n_paths * len(plan.columns)

    def solve(self, plan: Plan[NaiveBayes], rows: Any = None) -> ThresholdRule:
        import optax

        path_key, search_key = jax.random.split(self.key)
        offset = jax.random.randint(path_key, (), 0, 2**30, jnp.int32)
        beliefs = simulate_beliefs(plan, self.n_paths, offset)
        shares = normalise(plan.prior[jnp.arange(self.n_paths) % plan.n_classes])
        levels = _sweep(plan, beliefs, shares)
        start = plan.misclassification.T[:, None] - levels.T[:, :, None]
        if not self.n_iterations:
            return ThresholdRule(theta=start)

        risk = plan.risk(beliefs).T
        total = (risk + _spent_before(plan)[None]) / plan.misclassification.max()
        settled = risk[:, :-1] <= plan.least_price  # the simulation restarts these paths
        paths = jnp.transpose(beliefs[:-1], (1, 2, 0)), settled, total, shares

        def cost(tilt: jax.Array, paths: tuple[jax.Array, ...]) -> jax.Array:
            beliefs, settled, total, shares = paths
            theta = jnp.moveaxis(start * jnp.exp(tilt), 1, 2)
            margin = sum(theta[None, :, i] * beliefs[:, i, None] for i in range(plan.n_classes))
            fires = plan.opens[None] & (settled | jnp.any(margin < 0, axis=1))
            return normalise(shares) @ jnp.take_along_axis(total, _first(fires)[:, None], 1)[:, 0]

        def batch_cost(tilt: jax.Array, key: jax.Array) -> jax.Array:
            size = max(self.n_paths // _BATCH_SHARE, plan.n_classes)
            first = jax.random.randint(key, (), 0, self.n_paths - size + 1, jnp.int32)
            return cost(tilt, tuple(lax.dynamic_slice_in_dim(part, first, size) for part in paths))

        tilt = spsa(
            batch_cost,
            jnp.zeros_like(start),
            key=search_key,
            n_iterations=self.n_iterations,
            optimizer=optax.adam(optax.linear_schedule(0.03, 0.0, self.n_iterations)),
            perturbation=optax.constant_schedule(0.2),
            n_perturbations=2,
            arrange=lambda signs: _as_if_unpadded(signs, self.n_stages),
        )
        before, after = lax.map(lambda tilt: cost(tilt, paths), jnp.stack([0 * tilt, tilt]))
        return ThresholdRule(theta=jnp.where(after < before, start * jnp.exp(tilt), start))


def _sweep(plan: Plan, beliefs: jax.Array, shares: jax.Array) -> jax.Array:
    """Return the (K, N) risks below which to answer each class, each best given the later ones."""
    low, high = plan.least_price, plan.misclassification.max()
    levels = low * (2 * high / low) ** jnp.linspace(0, 1, _LEVELS, dtype=low.dtype)

    def back_up(later: jax.Array, stage: tuple) -> tuple[jax.Array, jax.Array]:
        belief, price, opens = stage
        risk, answer = plan.risk(belief), plan.answer(belief)
        # Beliefs at or below `low` always stop; the simulation restarts their paths.
        saving = jnp.where(risk > low, shares * (price + later - risk), 0)
        by_answer = jax.nn.one_hot(answer, plan.n_classes, dtype=risk.dtype) * saving[:, None]
        saved = (risk[None] < levels[:, None]).astype(risk.dtype) @ by_answer
        level = levels[jnp.argmax(saved, axis=0)]
        level = jnp.where(jnp.all(saving >= 0), levels[-1], level)  # no path gains by going on
        stops = opens & ((risk < level[answer]) | (risk <= low))
        return jnp.where(stops, risk, price + later), level

    stages = beliefs[:-1], jnp.diff(_spent_before(plan)), plan.opens
    return lax.scan(back_up, plan.risk(beliefs[-1]), stages, reverse=True)[1]


class PublishedTraining(Solver):
    """Trains each class's thresholds apart, from all ones, on one of its rows at a time."""

    key: jax.Array
    n_stages: Array | None = None  # as in `JointTraining`
    n_iterations: int = static()
    tol: float | None = static()

    needs_rows = True

    def operations(self, plan: Plan) -> int:
        return 64 * self.n_iterations * len(plan.columns) * plan.n_classes**2  # mostly random bits

    def solve(self, plan: Plan[NaiveBayes], rows: Any = None) -> ThresholdRule:
        import optax

        sample: Sample = rows
        model, unit = plan.model, plan.misclassification.max()
        stages = jnp.arange(len(plan.columns), dtype=jnp.int32)
        states = model.states_along(model.initial_state(), stages, sample.values.T)
        before = jnp.broadcast_to(plan.prior[None, None], states[:1].shape)
        beliefs = jnp.concatenate([before, model.probabilities(states)]).swapaxes(0, 1)
        spent = _spent_before(plan)

        def train(label: jax.Array, key: jax.Array) -> jax.Array:
            below = jnp.cumsum(jnp.where(sample.labels == label, sample.weights, 0))

            def cost(theta: jax.Array, key: jax.Array) -> jax.Array:
                draw = jax.random.uniform(key, dtype=jnp.float32)
                path = beliefs[jnp.sum(below <= draw * below[-1])]
                stop = _first(plan.opens & (jnp.sum(theta * path[:-1], axis=1) < 0))
                return safe_divide(
                    spent[stop] + path[stop] @ plan.misclassification[:, label], unit
                )

            never_fires = jnp.ones_like(beliefs[0, :-1])
            theta = spsa(
                cost,
                never_fires,
                key=key,
                n_iterations=self.n_iterations,
                optimizer=optax.sgd(lambda t: 0.1667 / (t + 1.5) ** 0.602),
                perturbation=lambda t: 2 / (t + 1.0) ** 0.2,
                tol=self.tol,
                arrange=lambda signs: _as_if_unpadded(signs, self.n_stages),
            )
            return jnp.where(below[-1] > 0, theta, never_fires)

        labels = jnp.arange(plan.n_classes, dtype=jnp.int32)
        return ThresholdRule(theta=jax.vmap(train)(labels, jax.random.split(self.key, len(labels))))


def check_training(
    problem: Problem,
    key: jax.Array,
    training: str | Solver,
    n_iterations: int | None,
    tol: float | None,
) -> Solver:
    """Check the options of F-ETANA. An estimator that pads has done so for the real sizes."""
    if isinstance(training, Solver):
        return training.replace(key=key)
    check_option("training", training, TRAININGS)
    if problem.order == "adaptive":
        raise ValueError("thresholds need one order for all rows; order='adaptive' is ETANA's.")
    if n_iterations is None:
        n_iterations = 100 if training == "joint" else 100_000
    n_iterations = check_count("n_iterations", n_iterations)
    if training == "published":
        tol = None if tol is None else float(check_scalar("tol", tol, float))
        return PublishedTraining(key=key, n_iterations=n_iterations, tol=tol)
    if tol is not None:
        raise ValueError("tol applies only to training='published'.")
    path_size = problem.n_stages * problem.n_classes
    n_paths = max(min(2**22 // path_size, 4096), 256, 16 * problem.n_classes)
    require_memory(
        (3.0 + problem.n_classes) * n_paths * path_size,
        problem.dtype,
        f"Training thresholds for {problem.n_stages} columns",
        "set max_features",
    )
    return JointTraining(key=key, n_paths=n_paths, n_iterations=n_iterations)

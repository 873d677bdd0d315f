"""Train a feature extractor through the relaxed path, or train first and select afterwards.

Twelve small networks each make one feature, at prices from 1 to 4, and the budget is 6. The target
is a sum of eight smooth ridge functions, more than the budget can buy one feature each for.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.report import table
from jaxsel import anytime

N_INPUTS, N_FEATURES, N_HIDDEN, N_ROWS, N_UPDATES = 10, 12, 4, 600, 600
COSTS = np.tile(np.float32([1, 2, 3, 4]), 3)
BUDGET, RIDGE = 6.0, 1e-3


def draw(key):
    keys = jax.random.split(key, 3)
    X = jax.random.normal(keys[0], (5 * N_ROWS, N_INPUTS))
    directions = jax.random.normal(keys[1], (N_INPUTS, 8)) / np.sqrt(N_INPUTS)
    y = jnp.tanh(2 * X @ directions + 1).sum(axis=1) + 0.1 * jax.random.normal(keys[2], (len(X),))
    y = y / y.std()
    return X[:N_ROWS], y[:N_ROWS], X[N_ROWS:], y[N_ROWS:]


def extract(params, X):
    hidden = jnp.tanh(jnp.einsum("ni,ifh->nfh", X, params["in"]) + params["bias"][None])
    return jnp.einsum("nfh,fh->nf", hidden, params["out"])


def error(path, features, y, budget):
    return jnp.mean((anytime.predict(path, features, budget=budget) - y) ** 2)


def ignoring_the_budget(features, y, _):
    return error(anytime.fit(features, y, ridge=RIDGE), features, y, None)


def through_the_hard_path(features, y, _):
    return error(anytime.fit(features, y, costs=COSTS, ridge=RIDGE), features, y, BUDGET)


def through_the_relaxed_path(features, y, progress):
    temperature = 0.05**progress  # from 1 down to 0.05
    path = anytime.fit_relaxed(
        features, y, costs=COSTS, ridge=RIDGE, temperature=temperature, max_steps=6
    )
    return error(path, features, y, BUDGET)


def held_out_error(objective, key):
    """Train on an objective; then select with the hard path, as a deployment would."""
    keys = jax.random.split(key, 4)
    X, y, X_test, y_test = draw(keys[0])
    params = {
        "in": jax.random.normal(keys[1], (N_INPUTS, N_FEATURES, N_HIDDEN)) / np.sqrt(N_INPUTS),
        "bias": jax.random.normal(keys[2], (N_FEATURES, N_HIDDEN)) / 2,
        "out": jax.random.normal(keys[3], (N_FEATURES, N_HIDDEN)),
    }
    optimiser = optax.adam(0.02)

    def update(carry, progress):
        params, state = carry
        gradient = jax.grad(lambda params: objective(extract(params, X), y, progress))(params)
        change, state = optimiser.update(gradient, state)
        return (optax.apply_updates(params, change), state), None

    schedule = jnp.linspace(0, 1, N_UPDATES)
    params = jax.lax.scan(update, (params, optimiser.init(params)), schedule)[0][0]
    path = anytime.fit(extract(params, X), y, costs=COSTS, ridge=RIDGE)
    return error(path, extract(params, X_test), y_test, BUDGET)


def main():
    run, rows = jax.jit(held_out_error, static_argnums=0), []
    for objective in (ignoring_the_budget, through_the_hard_path, through_the_relaxed_path):
        errors = [float(run(objective, jax.random.key(seed))) for seed in range(5)]
        rows.append([objective.__name__.replace("_", " "), *errors, float(np.mean(errors))])
    print(table(["Trained", *(f"Key {seed}" for seed in range(5)), "Mean"], rows))


if __name__ == "__main__":
    main()

"""The simulation table of Buhlmann and Yu (2006), each row one vmap over its 50 runs.

Pass ``linear`` or ``friedman`` to run only those rows.
"""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import scipy.signal

from benchmarks.report import table
from jaxsel import boosting

N_ROWS, N_RUNS, N_TEST_ROWS = 50, 50, 500

# The mean squared error of sparse and of L2 boosting, then their terms; with standard errors.
PUBLISHED = {
    ("independent", 50): [(0.16, 0.018), (0.46, 0.041), (5.00, 0.125), (13.68, 0.438)],
    ("independent", 100): [(0.14, 0.015), (0.52, 0.043), (5.78, 0.211), (21.20, 0.811)],
    ("independent", 1000): [(0.77, 0.070), (1.39, 0.102), (23.70, 0.704), (78.80, 0.628)],
    ("correlated", 50): [(0.21, 0.024), (0.31, 0.027), (4.98, 0.129), (9.12, 0.356)],
    ("correlated", 100): [(0.22, 0.024), (0.39, 0.028), (5.50, 0.170), (12.44, 0.398)],
    ("correlated", 1000): [(0.45, 0.035), (0.97, 0.052), (13.08, 0.517), (71.68, 1.018)],
    ("dense", 50): [(3.64, 0.188), (2.19, 0.083), (11.78, 0.524), (29.16, 0.676)],
    ("Friedman", 10): [(3.71, 0.241), (4.10, 0.239), None, None],
    ("Friedman", 20): [(4.36, 0.238), (4.81, 0.197), None, None],
    ("noisy Friedman", 10): [(11.70, None), None, None, None],
}


def draw(model, p, rng):
    """Return every run's training rows and targets, and shared test rows with their means."""
    n = N_RUNS * N_ROWS + N_TEST_ROWS
    if "Friedman" in model:
        X = rng.random((n, p))
        a, b, c, d, e = X.T[:5]
        mean = 10 * np.sin(np.pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e
    elif model == "dense":
        X = rng.standard_normal((n, p))
        mean = X @ rng.laplace(size=p) / 5
    else:
        rho, X = 0.8 * (model == "correlated"), rng.standard_normal((n, p - 1))
        X[:, 1:] *= np.sqrt(1 - rho**2)
        X = np.column_stack([np.ones(n), scipy.signal.lfilter([1], [1, -rho], X)])
        mean = 1 + 5 * X[:, 1] + 2 * X[:, 2] + X[:, 9]
    y = (mean + (4 if model == "noisy Friedman" else 1) * rng.standard_normal(n))[N_TEST_ROWS:]
    runs = X[N_TEST_ROWS:].reshape(N_RUNS, N_ROWS, p), y.reshape(N_RUNS, N_ROWS)
    return *runs, X[:N_TEST_ROWS], mean[:N_TEST_ROWS]


@functools.partial(jax.jit, static_argnums=(4, 5))
def simulate(Xs, ys, X_test, mean, learner, n_steps):
    """Return the error, terms, criterion and best error in hindsight of both methods."""

    def run(X, y, method):
        path = boosting.fit(
            X, y, method=method, learner=learner, n_steps=n_steps, fit_intercept=False
        )
        errors = 2 * path.mean_losses(X_test, mean, jnp.ones(len(mean)))
        step = path.best_step
        return jnp.stack([errors[step], path.support().sum(), path.criterion[step], errors.min()])

    return [jax.vmap(functools.partial(run, method=m))(Xs, ys) for m in ("sparse", "l2")]


def _cell(runs, published=None):
    """Return ours / published, starred if over three standard errors of the difference apart."""
    mean, error = runs.mean(), runs.std(ddof=1) / np.sqrt(len(runs))
    cell = f"{mean:.2f} ({error:.2f})"
    if published is None:
        return cell
    # Where no standard error was published, ours stands in for it.
    far = abs(mean - published[0]) > 3 * np.hypot(error, published[1] or error)
    return f"{cell} / {published[0]:.2f}" + " \\*" * int(far)


def main(wanted):
    jax.config.update("jax_enable_x64", True)
    rows = []
    for seed, ((model, p), published) in enumerate(PUBLISHED.items()):
        is_linear = "Friedman" not in model
        if wanted and ("linear" if is_linear else "friedman") not in wanted:
            continue
        settings = ("linear", 1000) if is_linear else ("thin_plate", 500)
        sparse, l2 = jax.device_get(
            simulate(*draw(model, p, np.random.default_rng(seed)), *settings)
        )
        best = np.where(sparse[:, 2] <= l2[:, 2], sparse[:, 0], l2[:, 0])  # as method="best" does
        errors = _cell(sparse[:, 0], published[0]), _cell(l2[:, 0], published[1]), _cell(best)
        terms = _cell(sparse[:, 1], published[2]), _cell(l2[:, 1], published[3])
        hindsight = f"{sparse[:, 3].mean():.2f}, {l2[:, 3].mean():.2f}"
        rows.append([model, p, *errors, hindsight, *(terms if is_linear else [None] * 2)])
    header = ["model", "p", "error, sparse", "error, L2", "error, best", "in hindsight"]
    print(table([*header, "terms, sparse", "terms, L2"], rows))


if __name__ == "__main__":
    main(sys.argv[1:])

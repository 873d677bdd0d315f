"""The synthetic logistic study of Liu, Fujimaki and Ye (2014), for all four variants of FoBa."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import expit

from benchmarks.report import table
from jaxsel import foba, losses

N, D, RIDGE = 100, 500, 0.01
VARIANTS = {
    "FoBa, objective": {"rule": "objective", "backward": True},
    "FoBa, gradient": {"rule": "gradient", "backward": True},
    "forward, objective": {"rule": "objective", "backward": False},
    "forward, gradient": {"rule": "gradient", "backward": False},
}


class Unscaled(losses.Logistic):
    """The logistic loss on the columns as they are, since the study's ridge is on raw weights."""

    def bind(self, *data):
        objective = super().bind(*data)
        scaling = objective.rows.scaling
        scaling = scaling.replace(inverse_scale=jnp.ones_like(scaling.inverse_scale))
        return objective.replace(rows=objective.rows.replace(scaling=scaling))


def draw(sparsity, rng):
    """Return each row times its label of -1 or 1, and the true weights."""
    true = np.zeros(D)
    true[rng.choice(D, sparsity, replace=False)] = rng.random(sparsity)
    true *= 5 / np.linalg.norm(true)
    X = rng.normal(size=(N, D)) + np.outer(np.repeat([1, -1], N // 2), true)
    return X * np.where(rng.random(N) < expit(X @ true), 1, -1)[:, None], true


def threshold(rows, true, rule):
    """Return the best score that the fit on the true support leaves: the level of the noise."""
    support = np.flatnonzero(true)
    Z, params = rows[:, support], np.zeros(D)
    for _ in range(30):
        chance = expit(-rows @ params)
        gradient = RIDGE * params - chance @ rows / N
        hessian = (Z.T * chance * (1 - chance)) @ Z / N + RIDGE * np.eye(len(support))
        params[support] -= np.linalg.solve(hessian, gradient[support])
    if rule == "gradient":
        return np.abs(gradient).max()
    margin, step = (rows @ params)[:, None], np.zeros(D)
    for _ in range(30):
        chance = expit(-margin - rows * step)
        slope = RIDGE * step - np.mean(chance * rows, axis=0)
        step -= slope / (RIDGE + np.mean(chance * (1 - chance) * rows**2, axis=0))
    after = np.logaddexp(0, -margin - rows * step).mean(axis=0) + RIDGE / 2 * step**2
    return np.logaddexp(0, -margin).mean() - after[true == 0].min()


def measures(rows, true, options):
    tol = 1.001 * threshold(rows, true, options["rule"])
    settings = {"loss": Unscaled(), "ridge": RIDGE, "fit_intercept": False, "buffer_size": 20}
    path = foba.fit(rows, np.ones(N), tol=tol, **settings, **options)
    found, size = np.asarray(path.support), int(path.size)
    return (
        2 * np.sum(found & (true != 0)) / (size + np.count_nonzero(true)),
        np.linalg.norm(path.params - true) / np.linalg.norm(true),
        float(path.value),
        size,
        int(np.sum(np.asarray(path.actions) < 0)),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=50, help="draws for each true size")
    repeats = parser.parse_args().repeats
    rng, rows = np.random.default_rng(0), []
    for sparsity in (5, 8, 11, 14):
        problems = [draw(sparsity, rng) for _ in range(repeats)]
        for name, options in VARIANTS.items():
            means = np.mean([measures(*problem, options) for problem in problems], axis=0)
            rows.append([sparsity, name, *means.tolist()])
    print(table(["true size", "method", "F", "relative error", "loss", "size", "removals"], rows))


if __name__ == "__main__":
    with jax.enable_x64(True):
        main()

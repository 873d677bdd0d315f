"""How often the 95% intervals of `SampleSplitting` hold their coefficients, for each loss.

Of 40 independent columns 3 matter, and FoBa must pick 6, so every fit has null effects too. A real
effect's target is its coefficient in the best model of the chosen columns, from 400,000 rows. The
naive intervals are the same ones, taken on the rows that selected.
"""

import copy
import functools

import numpy as np
from scipy.special import expit

from benchmarks.report import table
from jaxsel import FoBaClassifier, FoBaRegressor, SampleSplitting

N, P, EFFECTS, REPEATS = 400, 40, [0.6, -0.4, 0.25], 500


def _times(rng, z, X):
    event, censored = rng.exponential(np.exp(-z)), rng.exponential(1, len(z))
    return np.column_stack([event < censored, np.ceil(20 * np.minimum(event, censored))])


TARGETS = {
    "squared": lambda rng, z, X: z + rng.normal(size=len(z)) * (0.3 + np.abs(X[:, 0])),
    "huber": lambda rng, z, X: z + rng.standard_t(1.5, len(z)),
    "logistic": lambda rng, z, X: rng.random(len(z)) < expit(z),
    "poisson": lambda rng, z, X: rng.poisson(np.exp(z) * rng.gamma(2, 0.5, len(z))),
    "gamma": lambda rng, z, X: rng.gamma(1, np.exp(z)),
    "tweedie": lambda rng, z, X: rng.gamma(rng.poisson(np.exp(z / 2)), np.exp(z / 2)),
    "cox": _times,
}


def draw(loss, seed, n, p):
    rng = np.random.default_rng(seed)
    X, offset = rng.normal(size=(n, p)), rng.normal(size=n) / 2
    return X, TARGETS[loss](rng, X[:, : len(EFFECTS)] @ EFFECTS + offset, X), offset


def model(loss, **options):
    return FoBaClassifier(**options) if loss == "logistic" else FoBaRegressor(loss=loss, **options)


@functools.cache
def best_model(loss, real):
    X, y, offset = draw(loss, REPEATS, 400_000, len(EFFECTS))
    fitted = model(loss, always=list(real), max_features=0, ridge=0).fit(X, y, offset=offset)
    return np.pad(fitted.coef_.ravel(), (0, P - len(EFFECTS)))


def coverage(loss):
    found = {(rows, is_real): [] for rows in ("split", "naive") for is_real in (False, True)}
    for seed in range(REPEATS):
        X, y, offset = draw(loss, seed, N, P)
        inner = model(loss, max_features=6)
        split = SampleSplitting(inner, random_state=seed).fit(X, y, offset=offset)
        naive = copy.copy(split)
        naive._estimate(inner, inner.read_sized(X, y, None, offset), split.selection_rows_)
        chosen = split.get_support(indices=True)
        truth = best_model(loss, tuple(chosen[chosen < len(EFFECTS)].tolist()))[chosen]
        for rows, own in {"split": split, "naive": naive}.items():
            lower, upper = (
                own.coefficient_table()[end][-len(chosen) :] for end in ("lower", "upper")
            )
            for column, holds in zip(chosen, (lower < truth) & (truth < upper), strict=True):
                found[rows, bool(column < len(EFFECTS))].append(holds)
    return [f"`{loss}`", *(f"{np.mean(own):.3f}" for own in found.values())]


def main():
    header = ["Loss", "Null effects", "Real effects", "Null, naive", "Real, naive"]
    print(table(header, [*map(coverage, TARGETS)]))


if __name__ == "__main__":
    main()

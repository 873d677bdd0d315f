"""Held-out timeliness of every ordering rule, beside the cost-weighted group lasso."""

import warnings

import jax
import numpy as np
from skglm import GroupLasso
from sklearn.model_selection import StratifiedShuffleSplit

from benchmarks.datasets import load
from benchmarks.report import table
from jaxsel import AnytimeRegressor, anytime

RULES = {
    "fr": {"rule": "fr"},
    "omp": {"rule": "omp"},
    "doubling": {"rule": "doubling"},
    "no_whiten": {"rule": "no_whiten"},
    "single": {"rule": "single"},
    "omp, cost-blind": {"rule": "omp", "cost_exponent": 0},
}
N_SPLITS = {"heart": 20, "thyroid": 20, "mfeat": 5}


def group_lasso_curve(X, y, X_test, y_test, groups, costs, limit):
    """Return the cost and held-out loss of each support on a grid of penalties, without a refit.

    A support is scored at the least penalty that gives it, where it is shrunk least. The grid
    ends at the first support that costs more than the limit.
    """
    varies = X.any(axis=0)  # skglm divides by each group's norm
    present, groups = np.unique(groups[varies], return_inverse=True)
    X, X_test, costs = np.asfortranarray(X[:, varies]), X_test[:, varies], costs[present]
    members = [np.flatnonzero(groups == g).tolist() for g in range(len(costs))]
    top = np.max(np.sqrt(np.bincount(groups, (X.T @ y / len(y)) ** 2)) / costs)
    lasso = GroupLasso(members, weights=costs, fit_intercept=False, warm_start=True, tol=1e-4)
    points = {0.0: np.mean(y_test**2)}
    for alpha in top * np.geomspace(0.99, 1e-4, 40):
        coef = lasso.set_params(alpha=alpha).fit(X, y).coef_
        points[costs[np.unique(groups[coef != 0])].sum()] = np.mean((y_test - X_test @ coef) ** 2)
        if max(points) > limit:
            break
    return tuple(np.array(sorted(points.items())).T)


def split_scores(X, y, groups, costs, train, test):
    centre = np.nanmean(X[train], axis=0)
    X = np.where(np.isnan(X), centre, X) - centre
    X /= np.where(X[train].std(axis=0) > 0, X[train].std(axis=0), 1)
    y = y - y[train].mean()
    curves = {}
    for name, options in RULES.items():
        # The group lasso clips no tail, so the rules must not either.
        model = AnytimeRegressor(groups=groups, costs=costs, outliers="keep", **options)
        model.fit(X[train], y[train])
        losses = [np.mean((y[test] - p) ** 2) for p in model.staged_predict(X[test])]
        curves[name] = model.cumulative_cost_, np.array(losses)
        if name == "omp":
            limit = anytime.stopping_cost(model.path_)
    rows = X[train], y[train], X[test], y[test]
    curves["group lasso"] = group_lasso_curve(*rows, groups, costs, limit)
    return {
        (name, shape): float(anytime.timeliness(*curve, stop_cost=limit, curve=shape))
        for name, curve in curves.items()
        for shape in ("linear", "step")
    }


def study(name):
    data = load(name)
    groups = data["groups"].astype(int)
    costs = data.get("group_costs", np.bincount(groups)).astype(float)
    splitter = StratifiedShuffleSplit(N_SPLITS[name], test_size=0.3, random_state=0)
    splits = splitter.split(data["X"], data["y"])
    return [split_scores(data["X"], data["y"].astype(float), groups, costs, *s) for s in splits]


def main():
    jax.config.update("jax_enable_x64", True)
    warnings.simplefilter("ignore", UserWarning)
    scores = {name: study(name) for name in N_SPLITS}

    def cell(splits, key):
        values = [split[key] for split in splits]
        return f"{np.mean(values):.3f} ± {np.std(values, ddof=1) / np.sqrt(len(values)):.3f}"

    columns = [(name, shape) for name in scores for shape in ("linear", "step")]
    rows = [
        [rule, *(cell(scores[name], (rule, shape)) for name, shape in columns)]
        for rule in [*RULES, "group lasso"]
    ]
    print(table(["Rule", *(f"{name}, {shape}" for name, shape in columns)], rows))


if __name__ == "__main__":
    main()

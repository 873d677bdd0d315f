"""Anytime ordering that refits everything from scratch at each step."""

import itertools

import numpy as np


class Problem:
    def __init__(self, X, y, *, weights=None, ridge=0.0, fit_intercept=True):
        w = np.ones(len(X)) if weights is None else weights
        w, y = w / w.sum(), y.reshape(len(y), -1)
        self.mean, self.level = fit_intercept * (w @ X), fit_intercept * (w @ y)
        self.scale = np.sqrt(w @ (X - self.mean) ** 2)
        self.Z = np.sqrt(w)[:, None] * (X - self.mean) / self.scale
        self.y, self.ridge = np.sqrt(w)[:, None] * (y - self.level), ridge

    def solve(self, columns):
        Z = self.Z[:, columns]
        return np.linalg.solve(Z.T @ Z + self.ridge * np.eye(len(columns)), Z.T @ self.y)

    def residual(self, columns):
        return self.y - self.Z[:, columns] @ self.solve(columns)

    def loss(self, columns):
        return (
            np.sum(self.residual(columns) ** 2) + self.ridge * np.sum(self.solve(columns) ** 2)
        ) / 2

    def explained(self, columns):
        return self.loss([]) - self.loss(columns)

    def predict(self, columns, X):
        return self.level + ((X - self.mean) / self.scale)[:, columns] @ self.solve(columns)

    def gain(self, rule, chosen, new):
        if rule in ("fr", "doubling"):
            return self.loss(chosen) - self.loss(chosen + new)
        Z = self.Z[:, new]
        r = Z.T @ self.residual(chosen)
        if rule == "omp":
            return np.trace(r.T @ np.linalg.pinv(Z.T @ Z) @ r)
        return np.sum(r**2) if rule == "no_whiten" else np.max(np.sum(r**2, axis=1))


def order(problem, groups, costs, rule, *, always=(), exclude=(), cost_exponent=1):
    """Return the groups in order, and the columns of every prefix."""
    columns = {
        g: [j for j in np.flatnonzero(groups == g) if j not in (*always, *exclude)]
        for g in range(len(costs))
    }
    left, picks, prefixes = [g for g in columns if columns[g]], [], [list(always)]
    while left:
        offered = left
        if rule == "doubling":
            limit = max(costs[picks].sum(), costs[left].min())
            offered = [g for g in left if costs[g] <= limit * (1 + 1e-12)]
        scores = [
            problem.gain(rule, prefixes[-1], columns[g]) / costs[g] ** cost_exponent
            for g in offered
        ]
        picks.append(offered[int(np.argmax(scores))])
        left.remove(picks[-1])
        prefixes.append(prefixes[-1] + columns[picks[-1]])
    return picks, prefixes


def all_subsets(problem, groups, costs):
    """Return the cost and the explained variance of every set of groups."""
    sets = [np.flatnonzero(bits) for bits in itertools.product([0, 1], repeat=len(costs))]
    explained = [problem.explained(list(np.flatnonzero(np.isin(groups, s)))) for s in sets]
    return np.array([costs[s].sum() for s in sets]), np.array(explained)

"""Boosting with explicit n x n hat matrices."""

import itertools
import types

import numpy as np
import scipy.linalg
import scipy.optimize
import scipy.spatial


def smoother(points, df):
    """Return the hat matrix of the exact spline, its penalty, and a predictor for new points."""
    n, d = points.shape

    def kernel(new):
        r = scipy.spatial.distance.cdist(new, points)
        return r**3 if d == 1 else r**2 * np.log(np.where(r > 0, r, 1))

    T = np.column_stack([np.ones(n), points])
    if len(np.unique(points, axis=0)) <= df:
        return T @ np.linalg.pinv(T), np.inf, None
    N, E = scipy.linalg.null_space(T.T), kernel(points)
    e = np.linalg.eigvalsh(N.T @ E @ N).clip(0)
    a = np.exp(
        scipy.optimize.brentq(
            lambda t: d + 1 + np.sum(e / (e + np.exp(t))) - df, -20, 20, xtol=1e-14
        )
    )
    G = N @ np.linalg.solve(N.T @ E @ N + a * np.eye(N.shape[1]), N.T)
    H = np.eye(n) - a * G

    def predict(u, new):
        plane = np.linalg.lstsq(T, H @ u - E @ G @ u)[0]
        return kernel(new) @ G @ u + plane[0] + new @ plane[1:]

    return H, a, predict


def hats(X, learner):
    """Return the columns of every candidate, and their hat matrices."""
    p = X.shape[1]
    if learner == "linear":
        return [(j,) for j in range(p)], np.array([np.outer(x, x) / (x @ x) for x in X.T])
    if learner == "stump":
        sides = [(j, X[:, j] <= v) for j in range(p) for v in np.unique(X[:, j])[:-1]]
        matrices = [sum(np.outer(s, s) / s.sum() for s in (left, ~left)) for _, left in sides]
        return [(j,) for j, _ in sides], np.array(matrices)
    Z = (X - X.mean(axis=0)) / X.std(axis=0)
    arity, df = (1, 4) if learner == "spline" else (2, 5)
    columns = list(itertools.combinations(range(p), arity))
    return columns, np.array([smoother(Z[:, list(own)], df)[0] for own in columns])


def score(name, y, residual, k, gamma=None, labels=None):
    """Return a criterion; with labels it is Bernoulli, and the fit is labels - residual."""
    n, rss, total = len(y), residual @ residual, y @ y
    price = 2 if name == "aic" else np.log(n)
    if labels is not None:
        prob = np.clip(labels - residual, 1e-6, 1 - 1e-6)
        return -2 * np.sum(labels * np.log(prob) + (1 - labels) * np.log(1 - prob)) + price * k
    if name in ("aic", "bic"):
        return n * np.log(rss / n) + price * k
    if name == "aicc":
        return np.log(rss / n) + (1 + k / n) / (1 - (k + 2) / n) if k + 2 < n else np.inf
    if name == "fpe" and gamma is not None:
        return rss + gamma * k
    if k >= n:
        return np.inf
    S = rss / (n - k)
    if name == "fpe":
        return rss + 2 * S * k
    F = (total - rss) / (k * S) if k > 0 else 0
    return np.log(S) + k / n * np.log(F) if F > 1 else np.log(total / n)


def boost(
    X,
    y,
    *,
    n_steps,
    learner="linear",
    method="sparse",
    criterion="gmdl",
    learning_rate=0.1,
    full_step=True,
    fit_intercept=True,
    gamma=None,
    binary=False,
):
    level = y.mean() if fit_intercept else 0.5 * binary
    columns, H = hats(X - X.mean(axis=0) * fit_intercept, learner)
    target, A = y - level, np.eye(len(y))

    def value(residual, k):
        return score(criterion, target, residual, k, gamma, y if binary else None)

    picks, operators = [], [A]
    for _ in range(n_steps):
        u, size = A @ target, 1 if full_step or method == "l2" else learning_rate
        after = u - size * H @ u
        keys = [np.sum(after**2, axis=1).round(11)]
        if method == "sparse":
            ks = len(y) - np.trace(A) + size * np.einsum("cab,ba->c", H, A)
            keys.append(np.round([value(*both) for both in zip(after, ks, strict=True)], 12))
        pick = np.lexsort(keys)[0]
        A = A - learning_rate * H[pick] @ A
        picks.append(columns[pick])
        operators.append(A)
    residuals = np.array(operators) @ target
    df = len(y) - np.trace(operators, axis1=1, axis2=2)
    return types.SimpleNamespace(
        columns=np.array(picks),
        fits=y - residuals,
        df=df,
        rss=np.sum(residuals**2, axis=1),
        criterion=np.array([value(*both) for both in zip(residuals, df, strict=True)]),
    )

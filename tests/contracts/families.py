"""One problem, and a function for each family that fits it and returns numbers to compare."""

import jax
import numpy as np

from jaxsel import anytime, boosting, etana, foba
from jaxsel.linalg import moments


def problem(n=4502, p=22):
    """Return rows that no mesh divides evenly, sorted so that the shards differ."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, p)) * (rng.random((n, p)) < np.linspace(1, 0.1, p))
    y = X[:, [1, 9, 20]] @ [1, -2, 3] + rng.normal(size=n)
    order = np.argsort(y)
    X[:, 0], X[:, 1] = 5, X[:, 1] + 1000
    X[:3, 5] = [1e4, -1e4, 2e4]  # wild values, which a logistic fit must measure across the shards
    return X[order], y[order], rng.integers(0, 3, n).astype(float)


def _anytime(X, y, weights):
    return anytime.predict(anytime.fit(X, y, weights=weights, max_steps=4, route="blocks"), X)


def _foba(X, y, weights):
    return foba.fit(X, y > 0, weights=weights, loss="logistic", max_features=3).params


def _boosting(X, y, weights):
    return boosting.predict(boosting.fit(X, y, weights=weights, n_steps=20), X)


def _etana(X, y, weights):
    labels = (y > 0).astype(np.int32)
    policy = etana.fit(X, labels, weights=weights, n_classes=2, n_candidates=4, resolution=32)
    return etana.predict(policy, X).proba


def _moments(X, y, weights):
    return moments(X, y, weights=weights).covariance


def _gradient(X, y, weights):
    return jax.grad(lambda y: anytime.fit(X, y, weights=weights, max_steps=2).loss[-1])(y)


def _layer(X, y, weights):
    Y = jax.numpy.stack([y, abs(y), y * y], axis=1)
    forward = anytime.fit(X, Y, weights=weights, max_steps=4).coefficients()
    return forward + foba.fit(X, Y, weights=weights, start="full", max_features=4).params


def _relaxed(X, y, weights):
    options = {"loss": "logistic", "rule": "omp", "temperature": 0.5, "max_steps": 2}
    return anytime.fit_relaxed(X[:, 1:9], y > 0, weights=weights, **options).gates


def _cox(X, y, weights):
    times = jax.numpy.stack([y % 1 < 0.7, (y - y.min()).round()], axis=1)
    return foba.fit(X, times, weights=weights, loss="cox", offset=y / 9, max_features=2).params


def _huber(X, y, weights):
    return foba.fit(X, y, weights=weights, loss="huber", signs=np.ones(22), max_features=2).params


FAMILIES = {"anytime": _anytime, "foba": _foba, "boosting": _boosting, "etana": _etana}
JOBS = {
    **FAMILIES,
    "moments": _moments,
    "gradient": _gradient,
    "layer": _layer,
    "cox": _cox,
    "huber": _huber,
    "relaxed": _relaxed,
}

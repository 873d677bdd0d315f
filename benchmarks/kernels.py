"""Every kernel, as a function from (X, y, weights) to a result and on to predictions."""

import dataclasses
import functools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import random

import jaxsel

GROUPS = np.array([2, 0, 1, 0, 3, 2, 2])
COSTS = np.array([1.0, 2.0, 1.5, 1.0], np.float32)


@dataclasses.dataclass(frozen=True)
class Kernel:
    name: str
    fit: Callable
    predict: Callable
    targets: str = "real"
    differentiable: bool = True
    ridge: bool = True  # whether `fit` takes one
    random: bool = False
    checks_weights: bool = True  # not where they are only an argument of the user's function

    def __call__(self, X, y, weights, **more):
        result = self.fit(X, y, weights=weights, **more)
        return self.predict(result, X), result.status.max()


@functools.cache
def problem(targets, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(48, 7)) * np.arange(1, 8) + np.arange(7)
    signal = X[:, 0] - X[:, 3] / 5 + X[:, 4] / 10 + 0.5 * rng.normal(size=48)
    X[:, 1] += X[:, 0]
    noisy = signal + rng.normal(size=48)
    y = {
        "real": signal,
        "binary": (noisy > np.median(noisy)).astype(np.int32),
        "classes": np.digitize(noisy, np.quantile(noisy, [0.33, 0.66])).astype(np.int32),
        "counts": rng.poisson(np.exp(signal / 2)).astype(float),
    }[targets]
    return X, y, rng.integers(1, 4, 48).astype(float)


def _row(name, family, entry="fit", targets="real", traits=None, predict=None, **options):
    def fit(X, y, **more):
        fixed = {key: value() if callable(value) else value for key, value in options.items()}
        return getattr(getattr(jaxsel, family), entry)(X, y, **fixed | more)

    def plain(result, X):
        return getattr(jaxsel, family).predict(result, X)

    return Kernel(f"{family}-{name}", fit, predict or plain, targets, **(traits or {}))


def _soft_ridge(params, X, y, weights, ridge):
    return weights @ jnp.hypot(X @ params - y, 1) / weights.sum() + ridge * params @ params


def _minimize(X, y, weights, ridge=0.01):
    return jaxsel.foba.minimize(_soft_ridge, 7, args=(X, y, weights, ridge), max_features=3)


def _crf(X, y, weights, **more):
    loss = jaxsel.losses.ChainCRF(n_labels=3)
    sequences, labels = X.reshape(6, 8, 7), y.reshape(6, 8)
    return jaxsel.foba.fit(
        sequences, labels, loss=loss, max_features=3, weights=weights[:6], **more
    )


def _cox(X, y, weights, **more):
    """Fit tied times with an offset, under signs of which one bars a true effect."""
    times = jnp.stack([jnp.arange(48) % 4 > 0, jnp.exp(-y.round())], axis=1) + 0 * y[:, None]
    signs = np.float32([1, 0, 0, 1, 1, 0, 0])
    options = {"loss": "cox", "max_features": 2, "signs": signs, "offset": X[:, 6] / 16}
    return jaxsel.foba.fit(X, times, weights=weights, **options, **more)


def _covariance(X, y, weights):
    return jaxsel.foba.fit(X, loss="log_det", max_features=2, weights=weights)


def _codes(X, y, weights, **options):
    D, Y = X * weights[:, None], np.float32([[[1], [-1]]]) * y[None, None]
    exclude = np.arange(7) == np.array([[[6], [0]]])
    return jaxsel.anytime.sparse_code(D, Y, max_atoms=3, exclude=exclude, **options)


def _layer(family, X, y, **options):
    return getattr(jaxsel, family).fit(X, jnp.stack([y, jnp.abs(y), jnp.sin(y)], axis=1), **options)


def _at_budgets(path, X):
    return jaxsel.anytime.predict(path, X, budget=np.arange(len(X), dtype=np.float32) % 5)


def _dense(codes, X):
    return codes.dense()


def _params(result, X):
    return result.params


def _beliefs(policy, X):
    return jaxsel.etana.predict(policy, X).proba


def _three_classes():
    return jaxsel.losses.Multinomial(n_classes=3)


_GROUPED = {"groups": GROUPS, "costs": COSTS, "max_steps": 3}
_BOOST = {"traits": {"ridge": False}, "n_steps": 30, "learning_rate": 0.3}
_ETANA = {"targets": "classes", "predict": _beliefs, "n_classes": 3}
_CODES = {"ridge": False, "checks_weights": False}
_DISCRETE = {"differentiable": False, "ridge": False}

KERNELS = [
    _row("gram", "anytime", rule="fr", route="gram", **_GROUPED),
    _row("blocks", "anytime", rule="omp", route="blocks", **_GROUPED),
    _row(
        "setups",
        "anytime",
        setups=np.array([[1, 0], [1, 1], [0, 0], [1, 0]], bool),
        setup_costs=np.array([3.0, 0.5], np.float32),
        **_GROUPED,
    ),
    _row("logistic", "anytime", targets="binary", loss="logistic", rule="omp", **_GROUPED),
    _row(
        "relaxed",
        "anytime",
        "fit_relaxed",
        predict=lambda path, X: jaxsel.anytime.predict(path, X, budget=3.0),
        temperature=0.5,
        **_GROUPED,
    ),
    _row(
        "relaxed-logistic",
        "anytime",
        "fit_relaxed",
        "binary",
        predict=lambda path, X: jaxsel.anytime.predict(path, X, budget=3.0),
        loss="logistic",
        temperature=0.5,
        **_GROUPED,
    ),
    Kernel("anytime-layer", functools.partial(_layer, "anytime", max_steps=4), _at_budgets),
    Kernel(
        "foba-elimination",
        functools.partial(_layer, "foba", start="full", groups=GROUPS, max_features=3),
        lambda path, X: jaxsel.foba.predict(path, X) + jaxsel.foba.predict(path, X, size=1),
    ),
    Kernel("anytime-codes", _codes, _dense, **_CODES),
    Kernel(
        "anytime-positive-codes",
        functools.partial(_codes, positive=True, tol=1.0, route="gram"),
        _dense,
        **_CODES,
    ),
    _row("gram", "foba", max_features=3, route="gram"),
    _row("blocks", "foba", max_features=3, route="blocks", rule="objective"),
    _row("budget", "foba", costs=np.arange(1.0, 8), budget=10.0),
    _row("multinomial", "foba", targets="classes", loss=_three_classes, max_features=2),
    Kernel("foba-cox", _cox, lambda path, X: jaxsel.foba.predict(path, X, offset=X[:, 6] / 16)),
    Kernel("foba-minimize", _minimize, _params, checks_weights=False),
    Kernel("foba-crf", _crf, _params, "classes"),
    Kernel("foba-log-det", _covariance, _params, ridge=False),
    _row("linear", "boosting", **_BOOST),
    _row("spline", "boosting", learner="spline", **_BOOST),
    _row("stump", "boosting", learner="stump", method="l2", **_BOOST),
    _row("grid", "etana", traits=_DISCRETE, model="naive_bayes", **_ETANA),
    _row("kernel", "etana", traits=_DISCRETE, **_ETANA),
    _row(
        "setups",
        "etana",
        traits=_DISCRETE,
        model="naive_bayes",
        order="adaptive",
        setups=np.arange(7)[:, None] < 3,
        setup_costs=np.array([0.02]),
        **_ETANA,
    ),
    _row(
        "thresholds",
        "etana",
        "fit_thresholds",
        traits=_DISCRETE | {"random": True},
        key=lambda: random.key(0),
        **_ETANA,
    ),
]

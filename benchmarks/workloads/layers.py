"""Jobs on a network's activations: pruning a layer beside plain NumPy, and a batch of probes."""

import functools

import jax
import numpy as np
import scipy.linalg

from benchmarks.workload import Answer, Case, Contender, Workload, shapes
from jaxsel import anytime, foba
from jaxsel._core.compiling import compiled


def _layer(n, p, t, dtype):
    """Return the activations of p rectified neurons, and the t outputs that they feed."""
    rng = np.random.default_rng(0)
    normal = functools.partial(rng.standard_normal, dtype=dtype)
    H = np.maximum(normal((n, t)) @ normal((t, p)) / t**0.5 + 0.5 * normal(p) - 0.3, 0)
    return H, H @ (normal((p, t)) * np.exp(0.5 * normal((p, 1))) / p**0.5)


def _products(H, Y):
    centred = H - H.mean(axis=0)
    return centred.T @ centred, centred.T @ Y


def _forward_in_numpy(H, Y, k):
    """Forward regression by a partial Cholesky factor of the Gram matrix."""
    gram, correlation = _products(H, Y)
    rows, solved = np.zeros((k, len(gram)), H.dtype), np.zeros((k, Y.shape[1]), H.dtype)
    remaining, kept = gram.diagonal().copy(), []
    for step in range(k):
        kept.append(j := np.argmax(np.einsum("pt,pt->p", correlation, correlation) / remaining))
        rows[step] = (gram[j] - rows[:step, j] @ rows[:step]) / np.sqrt(remaining[j])
        solved[step] = correlation[j] / np.sqrt(remaining[j])
        correlation -= np.outer(rows[step], solved[step])
        remaining -= rows[step] ** 2
        remaining[j] = np.inf
    return kept, scipy.linalg.solve_triangular(rows[:, kept], solved)


def _surgeon_in_numpy(H, Y, k):
    """Optimal Brain Surgeon, which stops at that size and undoes nothing."""
    gram, correlation = _products(H, Y)
    inverse = np.linalg.inv(gram)
    weights, kept = inverse @ correlation, np.ones(len(gram), bool)
    for _ in range(len(gram) - k):
        rises = np.einsum("pt,pt->p", weights, weights) / np.where(kept, inverse.diagonal(), 1)
        kept[j := np.argmin(np.where(kept, rises, np.inf))] = False
        column = inverse[j] / inverse[j, j]
        weights -= np.outer(column, weights[j])
        inverse -= np.outer(column, inverse[j])
    return np.flatnonzero(kept), weights[kept]


def _forward(H, Y, k):
    model = anytime.fit(H, Y, max_steps=k).model(-1)
    return model.columns, model.coef


def _backward(H, Y, k):
    model = foba.fit(H, Y, start="full", max_features=k).model()
    return model.columns, model.coef


def _pruning(ours, theirs, dtype, *, n, p, t, k):
    H, Y = _layer(n, p, t, dtype)

    def answer(found):
        columns, coef = map(np.asarray, found)
        return Answer(loss=float(np.var(Y - H[:, columns] @ coef, axis=0, dtype=float).sum()))

    def pruner(function, *data):
        return Contender(run=lambda: function(*data, k), answer=answer)

    return Case(
        input_bytes=H.nbytes + Y.nbytes,
        fit=pruner(ours, H, Y),
        kernel=lambda: pruner(ours, *jax.device_put((H, Y))),
        peers={"NumPy": pruner(theirs, H, Y)},
        floor_bytes=H.nbytes + Y.nbytes,
        floor_flops=n * p * (p + 2 * t),
    )


def _probes(dtype, *, n, p, probes, k):
    """Fit a sparse logistic model for each of many labels, on columns whose mean is 7."""
    rng = np.random.default_rng(0)
    X = rng.standard_normal((n, p), dtype)
    signals = [X[:, rng.choice(p, k, replace=False)] @ rng.normal(size=k) for _ in range(probes)]
    X, Y = X + 7, (signals + rng.logistic(size=(probes, n)) > 0).astype(dtype)

    def probe(X, y):
        path = foba.fit(X, y, loss="logistic", max_features=k)
        return path.params, path.intercept

    def answer(found):
        coef, intercept = (np.asarray(own, float) for own in found)
        z = coef @ X.T + intercept[:, None]
        return Answer(loss=float(np.mean(np.logaddexp(0, z) - Y * z)))

    def by_abess():
        from abess import LogisticRegression

        fits = [LogisticRegression(support_size=[k], thread=0).fit(X, y) for y in Y]
        return [own.coef_ for own in fits], [own.intercept_ for own in fits]

    every = compiled()(lambda X, Y: jax.vmap(probe, (None, 0))(X, Y))

    def prober(*data):
        return Contender(run=lambda: every(*data), answer=answer)

    return Case(
        input_bytes=X.nbytes + Y.nbytes,
        fit=prober(X, Y),
        kernel=lambda: prober(*jax.device_put((X, Y))),
        peers={"abess": Contender(run=by_abess, answer=answer)},
        floor_bytes=k * X.nbytes,
        floor_flops=2 * k * n * p * probes,
    )


_LAYERS = shapes("n p t k", (400, 96, 24, 48), (8192, 3072, 768, 1536), (16384, 4096, 1024, 2048))
WORKLOADS = [
    Workload(name=name, shapes=sizes, build=build, dtype="float32", grows=False)
    for name, sizes, build in [
        ("layer-forward", _LAYERS, functools.partial(_pruning, _forward, _forward_in_numpy)),
        ("layer-backward", _LAYERS, functools.partial(_pruning, _backward, _surgeon_in_numpy)),
        (
            "probes",
            shapes("n p probes k", (300, 40, 4, 3), (4000, 768, 64, 8), (20000, 4096, 256, 16)),
            _probes,
        ),
    ]
]

"""Anytime orderings and sparse codes, beside scikit-learn, fastcan, abess, SPAMS and others."""

import functools

import jax
import numpy as np

from benchmarks.datasets import synthetic
from benchmarks.workload import Answer, Case, Contender, Workload, shapes
from jaxsel import AnytimeClassifier, AnytimeRegressor, anytime


def least_squares_answer(X, y, support):
    """Return the mean squared error after an exact refit on a peer's columns."""
    support = sorted(int(j) for j in support)
    design = np.column_stack([np.ones(len(X)), X[:, support]])
    residual = y - design @ np.linalg.lstsq(design, y)[0]
    return Answer(loss=float(np.mean(residual**2)), support=support)


def fitted_answer(y, predictions, support):
    """Return the mean squared error of a model's own coefficients."""
    residual = y - np.asarray(predictions, float)
    return Answer(loss=float(np.mean(residual**2)), support=sorted(int(j) for j in support))


def _ordering(dtype, rule, peers, *, n, p, s, steps, width=1):
    X, y = synthetic(n, p, s, dtype=dtype)
    groups = None if width == 1 else np.arange(p) // width
    options = {"groups": groups, "rule": rule, "max_steps": steps}
    answer = functools.partial(least_squares_answer, X, y)

    def kernel():
        data = jax.device_put((X, y))
        return Contender(
            run=lambda: anytime.fit(*data, **options),
            answer=lambda path: fitted_answer(
                y, anytime.predict(path, data[0]), path.columns[path.columns >= 0]
            ),
        )

    k = steps * width
    return Case(
        input_bytes=X.nbytes,
        fit=Contender(
            run=lambda: AnytimeRegressor(**options).fit(X, y),
            answer=lambda model: fitted_answer(y, model.predict(X), model.get_support(True)),
        ),
        kernel=kernel,
        peers={name: peer(X, y, steps, groups, answer) for name, peer in peers.items()},
        floor_bytes=X.nbytes,
        # The Gram columns of the picks, less what symmetry spares, and their Cholesky factor.
        floor_flops=2 * n * k * (p - k / 2) + k * k * (p - 2 * k / 3),
    )


def _scikit_learn(X, y, steps, groups, answer):
    from sklearn.linear_model import OrthogonalMatchingPursuit

    return Contender(
        run=lambda: OrthogonalMatchingPursuit(n_nonzero_coefs=steps).fit(X, y),
        answer=lambda model: answer(np.flatnonzero(model.coef_)),
        same_algorithm=True,
    )


def _fastcan(X, y, steps, groups, answer):
    def run():
        from fastcan import FastCan

        return FastCan(n_features_to_select=steps, verbose=0).fit(X, y)

    return Contender(run=run, answer=lambda model: answer(model.indices_), same_algorithm=True)


def _abess(X, y, steps, groups, answer):
    def run():
        from abess import LinearRegression

        return LinearRegression(support_size=range(1, steps + 1), group=groups, thread=0).fit(X, y)

    return Contender(run=run, answer=lambda model: answer(np.flatnonzero(model.coef_)))


def _gram_and_cholesky(X, y, steps, groups, answer):
    return Contender(
        run=lambda: np.linalg.cholesky(X.T @ X), answer=lambda _: answer(range(X.shape[1]))
    )


def _many_targets(names, dtype, *, n, p, targets, steps):
    X = synthetic(n, p, 1, dtype=dtype)[0] / np.sqrt(n).astype(dtype)
    Y = np.random.default_rng(1).standard_normal((targets, n)).astype(dtype)

    def answer(coef):
        return Answer(loss=float(np.mean((Y - np.asarray(coef) @ X.T) ** 2)))

    def coder(*data):
        return Contender(
            run=lambda: anytime.sparse_code(*data, max_atoms=steps),
            answer=lambda codes: answer(codes.dense()),
        )

    def batched_omp():
        import torch
        from orthogonal_matching_pursuit_gpu import run_omp

        data = torch.from_numpy(X), torch.from_numpy(Y)
        return run_omp(*data, n_nonzero_coefs=steps, fit_intercept=False, normalize=False)

    def scikit_learn():
        from sklearn.linear_model import orthogonal_mp

        return orthogonal_mp(X, Y.T, n_nonzero_coefs=steps, precompute=True).T

    def by_spams(atoms):
        import spams

        return spams.omp(Y.T, atoms, L=steps, eps=1e-8, lambda1=0, numThreads=-1)

    peers = {
        "batched OMP": Contender(run=batched_omp, answer=answer),
        "scikit-learn": Contender(run=scikit_learn, answer=answer),
        "SPAMS": Contender(
            run=functools.partial(by_spams, np.asfortranarray(X)),
            answer=lambda codes: answer(codes.T.toarray()),
        ),
    }
    return Case(
        input_bytes=X.nbytes + Y.nbytes,
        fit=coder(X, Y),
        kernel=lambda: coder(*jax.device_put((X, Y))),
        peers={name: peers[name] for name in names},
        floor_bytes=targets * steps * p * X.itemsize,
        floor_flops=n * p * p + 2 * n * p * targets + targets * steps * steps * p,
    )


def _logistic_path(dtype, *, n, p, s):
    X, y = synthetic(n, p, s, dtype=dtype, logistic=True)

    def answer(scores):
        # Every order ends at the same model, so earlier ones are judged too.
        z = np.array([scores(X, budget=budget) for budget in (s // 2, s, p)], float)
        return Answer(loss=float(np.mean(np.logaddexp(0, z) - y[None] * z)))

    def kernel():
        data = jax.device_put((X, y))
        return Contender(
            run=lambda: anytime.fit(*data, loss="logistic", rule="auto", criterion="fdr"),
            answer=lambda path: answer(functools.partial(anytime.predict, path)),
        )

    return Case(
        input_bytes=X.nbytes,
        fit=Contender(
            run=lambda: AnytimeClassifier().fit(X, y),
            answer=lambda model: answer(model.decision_function),
        ),
        kernel=kernel,
        peers={},
        # Each step needs the whole gradient and one Hessian.
        floor_bytes=p * X.nbytes,
        floor_flops=n * p**3 / 3,
    )


def _ordering_workload(name, rule, peers, *sizes):
    return Workload(
        name=name,
        shapes=shapes("n p s steps width", *sizes),
        build=lambda dtype, **shape: _ordering(dtype, rule, peers, **shape),
    )


def _coding_workload(name, peers, *sizes):
    return Workload(
        name=name,
        shapes=shapes("n p targets steps", *sizes),
        build=functools.partial(_many_targets, peers),
        dtype="float32",
    )


WORKLOADS = [
    _ordering_workload(
        "omp-wide",
        "omp",
        {"scikit-learn": _scikit_learn},
        *[(200, 2000, 5, 10), (2000, 20000, 50, 100), (5000, 50000, 100, 200)],
    ),
    _ordering_workload(
        "omp-tall",
        "omp",
        {"scikit-learn": _scikit_learn},
        *[(2000, 100, 5, 10), (20000, 1000, 50, 100), (100000, 2000, 100, 200)],
    ),
    _ordering_workload(
        "forward",
        "fr",
        {"fastcan": _fastcan},
        *[(200, 500, 5, 10), (2000, 5000, 50, 100), (5000, 20000, 100, 200)],
    ),
    _ordering_workload(
        "groups",
        "fr",
        {"abess": _abess},
        *[(500, 200, 6, 4, 10), (5000, 2000, 60, 20, 10), (20000, 5000, 150, 50, 10)],
    ),
    _ordering_workload(
        "groups-full",
        "fr",
        {"NumPy Gram and Cholesky": _gram_and_cholesky},
        *[(500, 200, 6, 20, 10), (5000, 2000, 60, 200, 10), (20000, 5000, 150, 500, 10)],
    ),
    _coding_workload(
        "many-targets",
        ["batched OMP", "scikit-learn", "SPAMS"],
        *[(64, 128, 50, 8), (256, 1024, 2000, 32), (512, 2048, 10000, 32)],
    ),
    _coding_workload(
        "small-dictionary",
        ["SPAMS"],
        *[(16, 40, 50, 4), (64, 200, 20000, 10), (64, 200, 10**6, 10)],
    ),
    _coding_workload(
        "large-dictionary",
        ["SPAMS"],
        *[(32, 256, 20, 4), (768, 8192, 500, 32), (768, 8192, 10000, 32)],
    ),
    Workload(
        name="anytime-logistic",
        shapes=shapes("n p s", (300, 20, 4), (5000, 200, 10), (20000, 300, 20)),
        build=_logistic_path,
        grows=False,
    ),
]

"""The time of a value with its gradient, over that of the fit alone."""

import functools

import jax
import jax.numpy as jnp

from benchmarks.datasets import synthetic
from benchmarks.report import table
from benchmarks.timing import timed, warm_time
from jaxsel import anytime, boosting, foba, matmul_precision


def _robust_loss(params, X, y, weights):
    return weights @ jnp.hypot(X @ params - y, 1) / weights.sum()


def _minimize(X, y, *, weights, max_features):
    return foba.minimize(_robust_loss, X.shape[1], args=(X, y, weights), max_features=max_features)


def _params(result, X):
    return result.params


# The shape, whether the targets are labels, the kernel, its options, and its prediction.
CASES = {
    "`anytime.fit`, wide": ((2000, 5000), False, anytime.fit, {"max_steps": 100}, anytime.predict),
    "`anytime.fit`, tall": ((20000, 300), False, anytime.fit, {"max_steps": 50}, anytime.predict),
    "`foba.fit`, least squares": (
        (2000, 2000),
        False,
        foba.fit,
        {"max_features": 20},
        foba.predict,
    ),
    "`foba.fit`, logistic": (
        (2000, 2000),
        True,
        foba.fit,
        {"max_features": 20, "loss": "logistic", "rule": "gradient"},
        foba.predict,
    ),
    "`foba.minimize`": ((2000, 200), False, _minimize, {"max_features": 20}, _params),
    "`boosting.fit`": ((2000, 2000), False, boosting.fit, {}, boosting.predict),
}


def score(fit, options, predict, X, y, weights):
    return jnp.sum(jnp.sin(predict(fit(X, y, weights=weights, **options), X[:100])))


def seconds(function, data):
    call = functools.partial(jax.jit(function), *data)
    with matmul_precision("default"):  # as the manual advises for a CPU
        timed(call)
        return warm_time(call)


def main():
    jax.config.update("jax_enable_x64", True)
    rows = []
    for name, (shape, logistic, *kernel) in CASES.items():
        X, y = synthetic(*shape, 20, logistic=logistic)
        data, plain = jax.device_put((X, y, jnp.ones(len(y)))), functools.partial(score, *kernel)
        fit = seconds(plain, data)
        ratios = [seconds(jax.value_and_grad(plain, moving), data) / fit for moving in (2, 0)]
        rows.append([name, "{} x {}".format(*shape), fit, *ratios])
    print(table(["Kernel", "Shape", "Fit (s)", "In the weights", "In X"], rows))


if __name__ == "__main__":
    main()

"""Every public kernel on a small problem, against itself in float64 on the CPU.

To the kernels that the contract tests use, this adds the other losses, learners and solvers.
"""

import functools

import jax
import numpy as np

from benchmarks import kernels as contracts
from jaxsel import Status, anytime, boosting, etana, foba, losses


def _kernel(name, family, targets="real", **options):
    predict = (lambda *given: etana.predict(*given).proba) if family is etana else family.predict
    return contracts.Kernel(name, functools.partial(family.fit, **options), predict, targets)


_MORE = [
    _kernel(
        "anytime-multinomial",
        anytime,
        "classes",
        loss=losses.Multinomial(n_classes=3),
        rule="auto",
        max_steps=3,
    ),
    _kernel("anytime-poisson", anytime, "counts", loss="poisson", max_steps=3),
    _kernel("foba-logistic", foba, "binary", loss="logistic", max_features=3),
    _kernel("foba-poisson", foba, "counts", loss="poisson", max_features=3),
    _kernel("boosting-thin-plate", boosting, learner="thin_plate", n_steps=30),
    _kernel("etana-points", etana, "classes", n_classes=3, solver="points"),
]
KERNELS = {kernel.name: kernel for kernel in [*contracts.KERNELS, *_MORE]}
# As a share of the largest prediction. The first is the contract tests'.
_TOLERANCE = {"float32": 5e-3, "float64": 1e-5}


def check(name, dtype):
    """Return the largest error of a kernel's predictions, and why it fails if it does."""
    kernel = KERNELS[name]
    data = contracts.problem(kernel.targets)
    # The two dtypes draw different numbers from one key, so a random kernel's reference keeps its.
    is_wide = dtype == "float64" or not kernel.random
    try:
        with jax.enable_x64(dtype == "float64"):
            found, status = jax.device_get(kernel(*data))
        with jax.default_device(jax.devices("cpu")[0]), jax.enable_x64(is_wide):
            expected = np.asarray(kernel(*data)[0])
    except Exception as error:  # the other kernels are still worth checking
        return {"failed": f"{type(error).__name__}: {error}"[:2000]}
    error = float(np.abs(found - expected).max() / np.abs(expected).max())
    record = {"dtype": dtype, "error": error}
    if Status(int(status)).is_error:
        return record | {"failed": f"its status is {Status(int(status)).name}"}
    if not error <= _TOLERANCE[dtype]:
        return record | {"failed": f"its predictions are off by {error:.2g} of the largest"}
    return record

"""A rough multinomial logistic fit on the host, where a kernel would cost a compilation."""

import numpy as np
import scipy.optimize
import scipy.sparse.linalg
from scipy.special import log_softmax, softmax

_RIDGE = 0.01  # on the sum of the losses; it keeps separable classes finite


def fitted_chances(Z: np.ndarray, truth: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return (n, K) probabilities, fitted to (n, K) indicators. Z's last column is the constant."""
    shape, shares = (Z.shape[1], truth.shape[1]), weights[:, None] / weights.sum()
    # Two classes share one vector of log-odds, and each takes half of it.
    ridge = np.append(np.ones(shape[0] - 1), 0)[:, None] * _RIDGE / weights.sum()
    ridge *= 2 if shape[1] == 2 else 1

    def loss_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        logs = log_softmax(Z @ (coef := flat.reshape(shape)), axis=1)
        loss = np.sum(ridge * coef**2) / 2 - np.sum(shares * truth * logs)
        return loss, (Z.T @ (shares * (np.exp(logs) - truth)) + ridge * coef).ravel()

    def hessian_at(flat: np.ndarray) -> scipy.sparse.linalg.LinearOperator:
        chances = softmax(Z @ flat.reshape(shape), axis=1)

        def times(direction: np.ndarray) -> np.ndarray:
            moved = chances * (Z @ (change := direction.reshape(shape)))
            moved -= chances * moved.sum(axis=1, keepdims=True)
            return (Z.T @ (shares * moved) + ridge * change).ravel()

        return scipy.sparse.linalg.LinearOperator((flat.size, flat.size), times, dtype=float)

    best = scipy.optimize.minimize(
        loss_and_gradient,
        np.zeros(np.prod(shape)),
        method="trust-ncg",
        jac=True,
        hess=hessian_at,
        options={"gtol": 1e-6, "maxiter": 50},
    )
    return softmax(Z @ best.x.reshape(shape), axis=1)

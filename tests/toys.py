"""Small problems whose answers are known exactly."""

import scipy.linalg

H = scipy.linalg.hadamard(8).astype(float)


def toy():
    """Return T: least squares picks (0, 2), with coefficients (3, 0, -2, 0) and intercept 5."""
    X = H[:, 1:5].copy()
    return X, 5 + 3 * X[:, 0] - 2 * X[:, 2] + 0.5 * H[:, 7]

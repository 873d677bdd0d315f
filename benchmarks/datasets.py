"""Real and synthetic data."""

import os
import pathlib

import numpy as np
import scipy.signal
import scipy.sparse

_BESIDE_CHECKOUT = pathlib.Path(__file__).resolve().parents[2] / "shared" / "data"
FOLDER = pathlib.Path(os.environ.get("JAXSEL_DATA", _BESIDE_CHECKOUT))


def load(name):
    """Return a real data set's arrays, with X and X_test as floats (CSR for a sparse set)."""
    with np.load(FOLDER / f"{name}.npz", allow_pickle=False) as file:
        data = dict(file)
    for part in ("", "_test"):
        if f"indptr{part}" in data:
            *arrays, shape = (
                data.pop(key + part) for key in ("data", "indices", "indptr", "shape")
            )
            data[f"X{part}"] = scipy.sparse.csr_array(tuple(arrays), shape=tuple(shape))
        if f"X{part}" in data:
            data[f"X{part}"] = data[f"X{part}"].astype(float)
    return data


def synthetic(n, p, s, *, dtype=np.float64, logistic=False, seed=0):
    """Return standardised AR(1) columns, and targets that depend on s of them."""
    rng = np.random.default_rng(seed)
    X = np.empty((n, p), dtype)
    for rows in np.array_split(np.arange(n), max(n * p // 2**20, 1)):  # in parts, to spare memory
        noise = rng.standard_normal((len(rows), p))
        noise[:, 1:] *= np.sqrt(1 - 0.5**2)
        X[rows] = scipy.signal.lfilter([1], [1, -0.5], noise, axis=1)
    X -= X.mean(axis=0, dtype=float).astype(dtype)
    X /= np.sqrt(np.einsum("ij,ij->j", X, X, dtype=float) / n).astype(dtype)
    true = rng.choice(p, s, replace=False)
    signal = X[:, true] @ (rng.choice([-1, 1], s) * rng.uniform(0.5, 1.5, s))
    if logistic:
        return X, (rng.random(n) < 1 / (1 + np.exp(-signal))).astype(int)
    return X, (signal + rng.normal(0, np.sqrt(signal.var() / 5), n)).astype(dtype)

"""Least squares on more rows than memory holds: float32 moments beside float64 ones."""

import argparse
import time

import jax
import numpy as np

from benchmarks.report import table
from benchmarks.timing import peak_host_bytes
from jaxsel import anytime, boosting, foba
from jaxsel.linalg import gram_view, moments

N_COLUMNS, N_TRUE, CHUNK_ROWS = 200, 20, 2**14


def chunks(n_rows, seed=0):
    """Yield float32 rows of correlated columns, with means of up to 10000 and spreads of 0.4."""
    rng = np.random.default_rng(seed)
    mean = (10 ** rng.uniform(0, 4, N_COLUMNS)).astype(np.float32)
    true = rng.choice(N_COLUMNS, N_TRUE, replace=False)
    coef = (rng.choice([-1, 1], N_TRUE) * rng.uniform(0.5, 1.5, N_TRUE)).astype(np.float32)
    for first in range(0, n_rows, CHUNK_ROWS):
        noise = rng.random((min(CHUNK_ROWS, n_rows - first), N_COLUMNS + 2), np.float32)
        X = noise[:, :-2] + noise[:, 1:-1]
        y = X[:, true] @ coef + 3 * noise[:, -1]
        X += mean
        yield X, y


def selections(summary):
    """Return each family's features, and its coefficients."""
    ordering, subset = (
        anytime.fit(summary, max_steps=N_TRUE),
        foba.fit(summary, max_features=N_TRUE),
    )
    boosted = np.asarray(boosting.fit(summary).coefficients())
    return {
        "anytime (the order)": (ordering.order.tolist(), np.asarray(ordering.coefficients())),
        "FoBa": (np.flatnonzero(subset.support).tolist(), np.asarray(subset.params)),
        "boosting": (np.flatnonzero(boosted).tolist(), boosted),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000_000)
    n_rows = parser.parse_args().rows

    summaries, seconds, chosen, gram = {}, {np.float32: 0.0, np.float64: 0.0}, {}, {}
    for X, y in chunks(n_rows):
        for dtype in seconds:
            start = time.perf_counter()
            with jax.enable_x64(dtype is np.float64):
                so_far = summaries.get(dtype)
                summaries[dtype] = (
                    moments(X.astype(dtype), y) if so_far is None else so_far.add(X, y)
                )
            seconds[dtype] += time.perf_counter() - start
    for dtype, summary in summaries.items():
        with jax.enable_x64(dtype is np.float64):
            chosen[dtype], gram[dtype] = selections(summary), np.asarray(gram_view(summary).gram)

    print(
        f"{n_rows} x {N_COLUMNS}: {seconds[np.float32]:.0f} s in float32 and "
        f"{seconds[np.float64]:.0f} s in float64, without generating the rows. "
        f"Peak memory for both: {peak_host_bytes() / 1e9:.2f} GB. The correlations differ by at "
        f"most {np.abs(gram[np.float32] - gram[np.float64]).max():.1e}.\n"
    )
    rows = []
    for name, (features, coef) in chosen[np.float64].items():
        own_features, own_coef = chosen[np.float32][name]
        rows.append([name, len(features), own_features == features, np.abs(own_coef - coef).max()])
    print(table(["Family", "Features", "Same in float32", "Largest change in a coefficient"], rows))


if __name__ == "__main__":
    main()

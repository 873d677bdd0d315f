"""The bytes that four devices exchange, read from programs compiled for sharded rows."""

import argparse
import collections

import jax
import numpy as np

from benchmarks.hlo import exchanges
from benchmarks.report import table
from jaxsel import anytime, boosting, etana, foba
from jaxsel.linalg import moments

KERNELS = {
    "moments": moments,
    "anytime, Gram route": lambda X, y: anytime.fit(X, y, max_steps=20, route="gram"),
    "anytime, blocks route": lambda X, y: anytime.fit(X, y, max_steps=20, route="blocks"),
    "FoBa, least squares": lambda X, y: foba.fit(X, y, max_features=20, route="blocks"),
    "FoBa, logistic": lambda X, y: foba.fit(
        X, y > 0, max_features=20, loss="logistic", rule="gradient"
    ),
    "boosting": lambda X, y: boosting.fit(X, y, route="blocks"),
    "ETANA": lambda X, y: etana.fit(X, (y > 0).astype(np.int32), n_classes=2, model="naive_bayes"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--columns", type=int, default=1000)
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    by_rows = jax.NamedSharding(jax.make_mesh((4,), ("rows",)), jax.P("rows"))
    X = jax.ShapeDtypeStruct((options.rows, options.columns), np.float32, sharding=by_rows)
    y = jax.ShapeDtypeStruct((options.rows,), np.float32, sharding=by_rows)

    rows = []
    for name, kernel in KERNELS.items():
        by_depth = collections.Counter()
        for each in exchanges(jax.jit(kernel).lower(X, y).compile().as_text()):
            by_depth[each.depth] += each.n_bytes
        once = by_depth.pop(0, 0)
        loops = "; ".join(f"{size} (depth {depth})" for depth, size in sorted(by_depth.items()))
        rows.append([name, once, loops or None])
    print(f"X is {options.rows} x {options.columns} in float32: {4 * X.size} bytes.\n")
    print(table(["Kernel", "Bytes outside loops", "Bytes for each turn of a loop"], rows))


if __name__ == "__main__":
    main()

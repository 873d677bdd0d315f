"""Compile every workload's kernel for an H100, from shapes alone and without a GPU.

This shows the memory that a kernel needs and where it would wait for the host. It runs nothing.
It needs Python 3.12 and the GPU compiler; docs/scale.md gives the commands.
"""

import argparse
import collections
import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import topologies

from benchmarks.hlo import host_waits, source_of
from benchmarks.measure import all_workloads
from benchmarks.report import table
from benchmarks.workloads.etana import PUBLISHED
from jaxsel import anytime, boosting, etana, foba, losses
from jaxsel._core import memory, tuning
from jaxsel.linalg import moments

DEVICE_BYTES = 84942979072
CARD = f"""
gpu_device_info {{
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 registers_per_core_limit: 65536 registers_per_block_limit: 65536
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 device_memory_size: {DEVICE_BYTES}
  cuda_compute_capability {{ major: 9 feature_extension: ACCELERATED_FEATURES }}
  driver_version: "13.0.0" runtime_version: "12.8.0" dnn_version: "9.10.0" cub_version: "3.1.2"
}}
platform_name: "CUDA"
dnn_version_info {{ major: 9 minor: 10 }}
device_description_str: "NVIDIA H100 80GB HBM3"
"""

# Each function below turns a workload's shape into its kernel and the kernel's arguments, given as
# (shape, float) or (shape, int).


def _ordering(rule):
    def kernel(*, n, p, steps, width=1, **_):
        options = {"groups": np.arange(p) // width, "rule": rule, "max_steps": steps}
        return lambda X, y: anytime.fit(X, y, **options), ((n, p), float), ((n,), float)

    return kernel


def _many_targets(*, n, p, targets, steps):
    def code(X, y):
        options = {"rule": "omp", "max_steps": steps, "fit_intercept": False, "route": "gram"}
        return anytime.fit(X, y, **options).coefficients()

    return jax.vmap(code, (None, 0)), ((n, p), float), ((targets, n), float)


def _logistic(*, n, p, s):
    return (
        lambda X, y: foba.fit(X, y, loss="logistic", max_features=s),
        ((n, p), float),
        ((n,), int),
    )


def _crf(*, days, size):
    minutes, sensors, loss = 1440, 14, losses.ChainCRF(n_labels=9)
    return (
        lambda X, y: foba.fit(X, y, loss=loss, max_features=size),
        ((days, minutes, sensors), float),
        ((days, minutes), int),
    )


def _boost(method):
    def kernel(*, n, p, steps, **_):
        options = {"method": method, "n_steps": steps}
        return lambda X, y: boosting.fit(X, y, **options), ((n, p), float), ((n,), float)

    return kernel


def _etana(*, n, p):
    return lambda X, y: etana.fit(X, y, n_classes=3, **PUBLISHED), ((n, p), float), ((n,), int)


def _folds(*, n, p, folds, steps, **_):
    def fit_without_each(X, y):
        parts = jax.vmap(moments)(X, y)

        def fit_without(fold):
            others = jnp.delete(jnp.arange(folds), fold, assume_unique_indices=True)
            first, *rest = (jax.tree.map(lambda leaf, i=i: leaf[i], parts) for i in others)
            for part in rest:
                first = first.merge(part)
            return anytime.fit(first, rule="omp", max_steps=steps)

        return jax.vmap(fit_without)(jnp.arange(folds))

    return fit_without_each, ((folds, n // folds, p), float), ((folds, n // folds), float)


KERNELS = {
    "omp-wide": _ordering("omp"),
    "omp-tall": _ordering("omp"),
    "forward": _ordering("fr"),
    "groups": _ordering("fr"),
    "groups-full": _ordering("fr"),
    "many-targets": _many_targets,
    "foba-logistic": _logistic,
    "foba-crf": _crf,
    "boost": _boost("l2"),
    "boost-sparse": _boost("sparse"),
    "etana": _etana,
    "cv": _folds,
}


@contextlib.contextmanager
def as_on_the_card():
    """Trace with an accelerator's block sizes and memory, although the default device is a CPU."""
    with (
        mock.patch.object(tuning, "_CPU", tuning._ACCELERATOR),
        mock.patch.object(memory, "_host_bytes", lambda: DEVICE_BYTES),
    ):
        yield


def compile_kernel(name, shape, dtype, device):
    kernel, *arguments = KERNELS[name](**shape)
    sharding = jax.sharding.NamedSharding(jax.sharding.Mesh([device], ("card",)), jax.P())
    arguments = [
        jax.ShapeDtypeStruct(size, dtype if kind is float else np.int32, sharding=sharding)
        for size, kind in arguments
    ]
    with jax.enable_x64(dtype == "float64"), as_on_the_card():
        lowered = jax.jit(kernel).lower(*arguments)
    # Sizing the scratch space of CUB's sort needs the CUDA runtime, so XLA's own sort stands in.
    return lowered.compile({"xla_gpu_enable_cub_radix_sort": False})


def main():
    shapes = {name: each.shapes["accelerator"] for name, each in all_workloads().items()}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=list(KERNELS), default=list(shapes))
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float32")
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    try:
        card = topologies.get_topology_desc(platform="cuda", target_config=CARD, topology="1x1x1")
    except (RuntimeError, NotImplementedError) as error:
        raise SystemExit(f"The GPU compiler is not installed; see docs/scale.md. {error}") from None

    rows, sources = [], []
    for name in options.workloads:
        if name not in KERNELS:
            print(f"{name} has no entry in KERNELS, and is skipped.")
            continue
        program = compile_kernel(name, shapes[name], options.dtype, card.devices[0])
        text, used = program.as_text(), program.memory_analysis()
        waits = host_waits(text)
        n_loops = sum(wait.kind == "while" for wait in waits)
        rows.append(
            [
                name,
                ", ".join(f"{key}={value}" for key, value in shapes[name].items()),
                used.argument_size_in_bytes / 1e6,
                (used.temp_size_in_bytes + used.output_size_in_bytes) / 1e6,
                n_loops,
                len(waits) - n_loops,
            ]
        )
        found = collections.Counter((w.depth, w.kind, source_of(w, text)) for w in waits)
        sources += [[name, *where, count] for where, count in sorted(found.items())]
    print(f"Compiled for an H100 by jax {jax.__version__}, in {options.dtype}; nothing was run.\n")
    print(table(["Workload", "Shape", "Input, MB", "Other, MB", "Open loops", "Branches"], rows))
    print("\nWhere the host is asked:\n")
    print(table(["Workload", "Loops around it", "Kind", "Source", "Count"], sources))


if __name__ == "__main__":
    main()

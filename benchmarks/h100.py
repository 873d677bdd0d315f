"""Compile whole runs for an H100 without a GPU, and count their operations and their waits.

Each job first runs on the CPU with the card's block sizes, which shows how often its loops turn.
Nothing here is a time. It needs the GPU compiler; results/scale.md gives the commands.
"""

import argparse
import collections
import functools
import pathlib
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies

from benchmarks import hlo
from benchmarks.datasets import synthetic
from benchmarks.measure import all_workloads
from benchmarks.report import table
from benchmarks.turns import named_sites, observe
from jaxsel import anytime, device_settings, etana, foba
from jaxsel._core import compiling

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

# Each function below makes a job's data, and returns the job.


def _workload(workload):
    case = workload.build(np.float32, **workload.shapes["accelerator"])
    return (case.kernel() if case.kernel else case.fit).run


def _signals(n, p, count):
    rng = np.random.default_rng(0)
    return jax.device_put((rng.standard_normal((n, p), "f"), rng.standard_normal((count, n), "f")))


def _vmap_over_targets():
    def code(X, y):
        return anytime.fit(X, y, rule="omp", max_steps=32, fit_intercept=False).coefficients()

    code_all = compiling.compiled()(lambda X, Y: jax.vmap(code, (None, 0))(X, Y))
    return functools.partial(code_all, *_signals(512, 2048, 10000))


def _wide_dictionary():
    return functools.partial(anytime.sparse_code, *_signals(768, 16384, 4096), max_atoms=16)


def _vocabulary():
    return functools.partial(anytime.sparse_code, *_signals(1024, 32000, 64), max_atoms=32)


def _relaxed_gradient():
    def loss(costs, X, y):
        options = {"loss": "logistic", "temperature": 0.5, "max_steps": 10}
        return anytime.fit_relaxed(X, y, costs=costs, **options).loss.sum()

    gradient = compiling.compiled()(lambda costs, X, y: jax.grad(loss)(costs, X, y))
    return functools.partial(gradient, np.ones(64, np.float32), *_classes(2000, 64))


def _classes(n, p):
    return jax.device_put(synthetic(n, p, 10, dtype=np.float32, logistic=True))


def _priced():
    X, y = jax.device_put(synthetic(20000, 200, 20, dtype=np.float32))
    costs = np.random.default_rng(0).uniform(1, 10, 200)
    return lambda: foba.fit(X, y, costs=costs, budget=50.0)


def _etana_fit(**options):
    return functools.partial(etana.fit, *_classes(5000, 50), n_classes=2, **options)


def _etana_predict(n_rows, **options):
    X, y = _classes(n_rows, 50)
    policy = etana.fit(X[:5000], y[:5000], n_classes=2, **options)
    return lambda: etana.predict(policy, X)


def _anytime_predict():
    X, y = _classes(10**6, 50)
    path, budget = anytime.fit(X[:5000], y[:5000]), np.linspace(0, 50, len(X), dtype=np.float32)
    return lambda: anytime.predict(path, X, budget=budget)


def all_jobs():
    fits = {name: functools.partial(_workload, each) for name, each in all_workloads().items()}
    return fits | {
        "vmap-targets": _vmap_over_targets,
        "wide-dictionary": _wide_dictionary,
        "vocabulary": _vocabulary,
        "relaxed-gradient": _relaxed_gradient,
        "foba-budget": _priced,
        "etana-greedy": functools.partial(_etana_fit, model="naive_bayes"),
        "etana-kernel": functools.partial(_etana_fit, model="kernel"),
        "predict-anytime": _anytime_predict,
        "predict-etana": functools.partial(_etana_predict, 10**6, model="naive_bayes"),
        "predict-etana-adaptive": functools.partial(
            _etana_predict, 10**6, model="naive_bayes", order="adaptive"
        ),
        "predict-etana-kernel": functools.partial(_etana_predict, 20000, model="kernel"),
    }


def compile_for(card, run):
    """Yield each program of a run, compiled for the card, with the number of its calls."""
    sharding = jax.sharding.NamedSharding(jax.sharding.Mesh([card], ("card",)), jax.P())

    def placed(leaf):
        is_array = isinstance(leaf, jax.ShapeDtypeStruct)
        return leaf.update(sharding=sharding) if is_array else leaf

    not_for_a_cpu = {"cpu_options": lambda effort: None, "_unpinned": lambda function: function}
    with named_sites(), mock.patch.multiple(compiling, **not_for_a_cpu):
        for program in run.programs.values():
            args, kwargs = jax.tree.map(placed, (program.args, program.kwargs))
            lowered = program.make().lower(*args, **kwargs)
            # Sizing CUB's sort needs the CUDA runtime, so XLA's own sort stands in.
            yield lowered.compile({"xla_gpu_enable_cub_radix_sort": False}), program.calls


def loops_of(text, share):
    """Yield each loop and its turns, with the operations of a turn outside its inner loops."""
    found = list(hlo.instructions(text, share))
    own = collections.Counter()
    for each in found:
        own[each.loops[-1:]] += each.launches * each.times
    for loop in (each for each in found if each.kind == "while"):
        if turns := loop.times * loop.turns(share):
            yield loop, turns, own[loop,] / turns


def report(name, job, card, folder):
    """Return a job's row of the first table, and its rows of the second."""
    run, totals, peak, loops = observe(job), np.zeros(3), 0, []
    for number, (program, calls) in enumerate(compile_for(card, run)):
        text, used = program.as_text(), program.memory_analysis()
        if folder:
            (folder / f"{name}-{number}.hlo").write_text(text)
        totals += calls * np.array(
            [1, hlo.launches(text, run.share), hlo.host_waits(text, run.share)]
        )
        sizes = used.argument_size_in_bytes, used.temp_size_in_bytes, used.output_size_in_bytes
        peak = max(peak, sum(sizes))
        for loop, turns, size in loops_of(text, run.share):
            kind = "open" if loop.known_turns is None else "known"
            place = hlo.source_of(loop, text)
            loops.append([name, loop.depth, kind, place, round(calls * turns), round(size)])
    return [f"`{name}`", *map(round, totals), round(peak / 1e6)], loops


def main():
    jobs = all_jobs()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=list(jobs), default=list(jobs))
    parser.add_argument("--hlo", type=pathlib.Path, help="a folder for the compiled programs")
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)  # no card could load its entries
    try:
        card = topologies.get_topology_desc(platform="cuda", target_config=CARD, topology="1x1x1")
    except (RuntimeError, NotImplementedError) as error:
        raise SystemExit(f"No GPU compiler; see benchmarks/results/scale.md. {error}") from None

    with device_settings(like="accelerator", memory_bytes=0.75 * DEVICE_BYTES):  # JAX's share
        found = [
            report(name, jobs[name](), card.devices[0], options.hlo) for name in options.workloads
        ]
    print(f"Compiled for an H100 by jax {jax.__version__}, in float32; no GPU ran it.\n")
    header = ["Job", "Programs", "Operations", "Waits for the host", "Memory, MB"]
    print(table(header, [row for row, _ in found]), end="\n\n")
    header = ["Job", "Loops around it", "Length", "Source", "Turns in all", "Operations a turn"]
    print(table(header, [loop for _, loops in found for loop in loops]))


if __name__ == "__main__":
    main()

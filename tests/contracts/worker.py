"""Fit on sharded rows in a fresh process, since devices are set up before JAX first runs."""

import pathlib
import sys

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxsel.linalg import shard_rows
from tests.contracts.families import FAMILIES, JOBS, problem


def on_four_devices(folder):
    jax.config.update("jax_num_cpu_devices", 4)
    X, y, weights = problem()
    explicit = jax.make_mesh((2, 2), ("hosts", "cards"))
    auto = jax.sharding.Mesh(np.array(jax.devices()), ("rows",))

    def compile_and_run(label, job, data):
        program = jax.jit(job).lower(*data).compile()
        (folder / f"{label}.txt").write_text(program.as_text())
        np.save(folder / label, program(*data))

    data = shard_rows(X, y, mesh=auto, weights=weights)
    for name, job in JOBS.items():
        compile_and_run(f"{name}-auto-jit", job, data)
    data = shard_rows(X, y, mesh=explicit, weights=weights)
    for name, job in FAMILIES.items():
        np.save(folder / f"{name}-explicit", job(*data))
    with jax.set_mesh(explicit):
        compile_and_run("anytime-explicit-jit", JOBS["anytime"], data)


def on_one_of_two_hosts(folder, port, number):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        coordinator_address=f"127.0.0.1:{port}",
        coordinator_bind_address=f"127.0.0.1:{port}",
        num_processes=2,
        process_id=number,
        cluster_detection_method="deactivate",
        initialization_timeout=120,
    )
    X, y, weights = (np.split(array, [2001])[number] for array in problem())
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("rows",))
    data = shard_rows(X, y, mesh=mesh, weights=weights)
    for name, job in FAMILIES.items():
        result = multihost_utils.process_allgather(job(*data), tiled=True)
        np.save(folder / f"{name}-host{number}", result)
    jax.distributed.shutdown()


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_numpy_rank_promotion", "raise")
    folder, *host = sys.argv[1:]
    (on_one_of_two_hosts if host else on_four_devices)(pathlib.Path(folder), *map(int, host))

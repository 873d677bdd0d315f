"""Fit on sharded rows in a fresh process, since devices are set up before JAX first runs."""

import pathlib
import sys

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxsel.linalg import shard_rows
from tests.contracts.families import FAMILIES, JOBS, problem


def on_four_devices(folder, kind):
    jax.config.update("jax_num_cpu_devices", 4)
    X, y, weights = problem()

    def compile_and_run(name, data):
        program = jax.jit(JOBS[name]).lower(*data).compile()
        (folder / f"{name}-jit.txt").write_text(program.as_text())
        np.save(folder / f"{name}-jit", program(*data))

    if kind == "auto":
        mesh = jax.sharding.Mesh(np.array(jax.devices()), ("rows",))
        data = shard_rows(X, y, mesh=mesh, weights=weights)
        for name in JOBS:
            compile_and_run(name, data)
        return
    mesh = jax.make_mesh((2, 2), ("hosts", "cards"))
    data = shard_rows(X, y, mesh=mesh, weights=weights)
    for name, job in FAMILIES.items():
        np.save(folder / name, job(*data))
    with jax.set_mesh(mesh):
        compile_and_run("anytime", data)


def on_one_of_two_hosts(folder, name, port, number):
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
    result = multihost_utils.process_allgather(FAMILIES[name](*data), tiled=True)
    np.save(folder / f"host{number}", result)
    jax.distributed.shutdown()


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_numpy_rank_promotion", "raise")
    folder, job, *host = sys.argv[1:]
    (on_one_of_two_hosts if host else on_four_devices)(pathlib.Path(folder), job, *map(int, host))

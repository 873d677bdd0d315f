"""The parts of the H100 report that need no GPU compiler."""

import jax
import numpy as np
from jax import lax

from benchmarks.h100 import KERNELS
from benchmarks.hlo import host_waits
from benchmarks.measure import all_workloads


def test_every_workload_has_a_kernel_that_takes_its_shape():
    for name, workload in all_workloads().items():
        assert callable(KERNELS[name](**workload.shapes["accelerator"])[0])


def test_open_loops_and_branches_count_as_waits_but_scans_do_not():
    def program(x):
        def step(x, _):
            return lax.while_loop(lambda x: x.sum() < 100, lambda x: x @ x, x / 2), None

        x = lax.scan(step, x, length=5)[0]
        return lax.cond(x[0, 0] > 0, lambda: x @ x, lambda: lax.sort(x))

    waits = host_waits(jax.jit(program).lower(np.ones((40, 40))).compile().as_text())
    assert sorted((wait.kind, wait.depth) for wait in waits) == [("conditional", 0), ("while", 1)]

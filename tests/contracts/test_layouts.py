"""Every family gives the dense, single-device answer on sparse and on sharded rows."""

import functools
import os
import pathlib
import socket
import subprocess
import sys

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

from benchmarks.hlo import exchanges
from tests.contracts.families import FAMILIES, JOBS, problem

# What each kind of mesh runs.
LABELS = {"auto": [f"{name}-jit" for name in JOBS], "explicit": [*FAMILIES, "anytime-jit"]}


@functools.cache
def expected(name):
    return np.asarray(JOBS[name](*problem()))


def run_workers(*argument_lists):
    # A proxy would take the workers' connections off this machine.
    direct = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    workers = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.contracts.worker", *map(str, arguments)],
            cwd=pathlib.Path(__file__).parents[2],
            env={**direct, "JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"},
        )
        for arguments in argument_lists
    ]
    try:
        assert [worker.wait(timeout=500) for worker in workers] == [0] * len(workers)
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("name", FAMILIES)
def test_sparse_rows(name):
    X, y, weights = problem()
    assert_allclose(
        FAMILIES[name](scipy.sparse.csr_array(X), y, weights), expected(name), atol=1e-8
    )


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("kind", LABELS)
def test_four_devices_with_either_kind_of_mesh(tmp_path, kind):
    run_workers([tmp_path, kind])
    for label in LABELS[kind]:
        answer = expected(label.partition("-")[0])
        got = np.load(tmp_path / f"{label}.npy")[: len(answer)]
        assert_allclose(got, answer, atol=1e-8, err_msg=label)

    X = problem()[0]
    for label in (own for own in LABELS[kind] if own.endswith("-jit")):
        text = (tmp_path / f"{label}.txt").read_text()
        assert "[1126,22]" in text, "each device should hold a quarter of the padded rows"
        assert "[4504,22]" not in text, label
        assert "[22,4504]" not in text, label
        sent = exchanges(text)
        if label.startswith(("cox", "huber")):
            # A loss that sorts the rows sends vectors, which XLA bundles as it sees fit.
            assert 0 < max(max(each.sizes) for each in sent) <= 4 * 8 * 4504, label
        else:  # ETANA trades columns, to bin them whole; the others send at most one vector
            most = X.nbytes / 3 if label.startswith("etana") else 8 * 4504
            assert 0 < max(each.n_bytes for each in sent) <= most, label


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("name", FAMILIES)
def test_two_processes_with_unequal_shares_of_the_rows(tmp_path, name):
    if {found[4][0] for found in socket.getaddrinfo(socket.gethostname(), None)} != {"127.0.0.1"}:
        pytest.skip("Gloo listens on the host name's address, which here is not 127.0.0.1")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    run_workers([tmp_path, name, port, 0], [tmp_path, name, port, 1])
    # Each host fills its two devices up to the 1251 rows that the fuller host needs.
    real_rows = np.r_[0:2001, 2502 : 2502 + 2501]
    for host in (0, 1):
        got = np.load(tmp_path / f"host{host}.npy")
        assert_allclose(got[real_rows] if len(got) == 5004 else got, expected(name), atol=1e-8)

"""Overriding the block sizes and the memory, finding the memory, and sending rows."""

import subprocess
import sys
import tracemalloc
import warnings

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from jaxsel import AnytimeRegressor, anytime, device_settings
from jaxsel._core.compiling import compiled
from jaxsel._core.memory import cgroup_limits
from jaxsel._core.transfer import to_device
from jaxsel._core.tuning import block_sizes
from jaxsel.estimators import device


@pytest.mark.parametrize("wrap", [jax.jit, compiled()], ids=["jit", "compiled"])
def test_settings_nest_and_reach_programs_that_were_compiled_before(wrap):
    read = wrap(lambda: (block_sizes().longest_scan, block_sizes().fetch_columns))
    with device_settings(longest_scan=3, fetch_columns=5):
        assert read() == (3, 5)
        with device_settings(fetch_columns=7):
            assert read() == (3, 7)
        assert read() == (3, 5)


@pytest.mark.parametrize(
    "bad",
    [
        {"like": "gpu"},
        {"memory_bytes": 0},
        {"memory_bytes": np.nan},
        {"memory_bytes": "8GB"},
        {"fetch_columns": 0},
        {"fetch_columns": 2.5},
        {"branches": "no"},
        {"signal": 4},
    ],
    ids=str,
)
def test_a_bad_setting_is_named(bad):
    with pytest.raises((ValueError, TypeError), match=next(iter(bad))), device_settings(**bad):
        pass


def test_the_memory_limit_refuses_a_job():
    with device_settings(memory_bytes=1e5), pytest.raises(MemoryError, match=r"0\.0001 GB"):
        anytime.fit(np.eye(200), np.ones(200), max_steps=1, route="gram")


@pytest.mark.parametrize(
    ("memory_bytes", "x64", "expected"), [(64e9, False, 31), (64e9, True, 30), (6e9, False, 27)]
)
def test_batches_follow_the_memory(memory_bytes, x64, expected):
    with device_settings(like="accelerator", memory_bytes=memory_bytes), jax.enable_x64(x64):
        assert block_sizes().batch_elements == 2**expected


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": 7, "c/memory.max": 1}, [7]),
        ("0::/hidden/from/the/container", {"memory.max": 5}, [5]),
        (
            "5:cpu:/c\n4:memory:/a\n0::/",
            {f"memory/{group}/memory.limit_in_bytes": n for n, group in enumerate("c.a")},
            [2, 1],
        ),
        (None, {}, []),
    ],
)
def test_the_limits_are_those_of_the_own_cgroup_and_its_ancestors(
    tmp_path, groups, files, expected
):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | ({"proc/self/cgroup": groups} if groups else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert list(cgroup_limits(tmp_path)) == expected


@pytest.mark.parametrize("n_rows", [23, 24, 40])
@pytest.mark.parametrize("block", [1, 50, 10**6])
def test_rows_arrive_padded_and_apart_from_the_users_buffer(n_rows, block):
    X = np.asfortranarray(np.random.default_rng(0).normal(size=(23, 5)))
    expected = np.pad(np.vstack([X, *[X[:1]] * (n_rows - 23)]), ((0, 0), (0, 1)))
    with device_settings(like="accelerator", tile_elements=4 * block):
        found = to_device(X, np.float32, n_rows, 6)
    X[:] = np.nan
    assert_array_equal(found, expected.astype(np.float32), strict=True)


def test_the_host_holds_only_a_few_blocks_of_the_rows():
    X = np.ones((4001, 500))
    with device_settings(like="accelerator", tile_elements=2**18):
        to_device(X, X.dtype, 4096, 512)  # compiles
        tracemalloc.start()
        try:
            to_device(X, X.dtype, 4096, 512)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < X.nbytes / 4


@pytest.mark.slow
def test_a_device_without_float64_warns_once(monkeypatch):
    monkeypatch.setattr(device, "has_float64", lambda: False)
    device._warn_of_no_float64.cache_clear()
    X = np.random.default_rng(0).normal(size=(30, 3))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            AnytimeRegressor(max_steps=1).fit(X, X[:, 0] + X[:, 1]).predict(X)
    assert ["no float64" in str(each.message) for each in caught] == [True]


ON_THE_SECOND_DEVICE = """
import jax, numpy as np, pytest
jax.config.update("jax_num_cpu_devices", 2)
import jaxsel
from jaxsel._core import tuning

X = np.random.default_rng(0).normal(size=(300, 30)).astype(np.float32)
y = 3 * X[:, 4] + X[:, 7] + 0.1 * X[:, 9]
first, second = (jax.device_put(X, device) for device in jax.devices())
model = jaxsel.AnytimeRegressor(max_steps=2)
assert model.fit(second, y).order_.tolist() == [4, 7]
assert model.fit_chunks([(second, y), (first, y), (X, y)]).order_.tolist() == [4, 7]
assert jaxsel.PathCV(model, cv=2).fit(second, y).support_[[4, 7]].all()

mesh = jax.make_mesh((2,), ("rows",))
with jaxsel.device_settings(like="accelerator", longest_chain=16):
    rows, targets, weights = jaxsel.linalg.shard_rows(X, y, mesh=mesh)
    path = jaxsel.anytime.fit(rows, targets, weights=weights, max_steps=2)
    assert path.order.tolist() == [4, 7]
    orders = jax.jit(jax.vmap(lambda y: jaxsel.anytime.fit(X, y, max_steps=2).order))
    assert orders(jax.device_put(np.stack([y, -y]), rows.sharding)).tolist() == [[4, 7]] * 2

tuning.device_bytes = lambda device: [10**10, 10**3][device.id]
fit = lambda X: jaxsel.anytime.fit(X, y, max_steps=3).coef.sum()
for run in fit, jax.grad(fit), lambda X: model.fit(X, y):
    with pytest.raises(MemoryError):
        run(second)
fit(first)
"""


@pytest.mark.exhaustive
def test_a_fit_follows_the_device_that_holds_x():
    subprocess.run([sys.executable, "-c", ON_THE_SECOND_DEVICE], check=True, timeout=300)

import gc
import importlib.util
import os
import pathlib

import jax
import pytest

from benchmarks import datasets
from jaxsel._core.jax_internals import use_disk_cache
from tests import optional

# Compiling takes most of the suite's time. Estimators and kernels called directly keep their own
# options; this is for the programs that tests wrap in jit. A flag that XLA lacks would be fatal.
_QUICK = ["--xla_backend_optimization_level=0"]
_QUICK += ["--xla_cpu_use_fusion_emitters=false"] if jax.__version_info__ < (0, 11) else []
os.environ["XLA_FLAGS"] = " ".join([*_QUICK, os.environ.get("XLA_FLAGS", "")])
# Otherwise each worker, and each process that a test starts, reserves 75% of a card.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax.config.update("jax_enable_x64", True)
jax.config.update("jax_numpy_rank_promotion", "raise")

if importlib.util.find_spec("hypothesis"):
    import hypothesis

    hypothesis.settings.register_profile(
        "seeded",
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=15,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    hypothesis.settings.load_profile("seeded")


def pytest_configure(config):
    """Let the workers, and later runs, share what they compile."""
    # Not enable_cache, whose programs are not traced, and so would miss what a test has patched.
    use_disk_cache(str(config.rootpath / ".pytest_cache" / "programs"))
    config.pluginmanager.register(optional)  # this file's own hooks would not reach the doctests


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Apply `sweep`, and give a file's tests to one worker, which traces what they share once."""
    swept = set()
    for item in items:
        if item.get_closest_marker("sweep"):
            if (name := (item.path, item.originalname)) in swept:
                item.add_marker(pytest.mark.exhaustive)
            swept.add(name)
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(f"{item.path.parent.name}-{item.path.stem}"))


@pytest.fixture(scope="session")
def shared_data():
    """Give the loader of real data sets; skip if they are absent, except in CI."""
    if not datasets.FOLDER.is_dir():
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"the real data sets are not in {datasets.FOLDER}")
    return datasets.load


@pytest.fixture
def compilations():
    """Give a list that gains the name of each program compiled, or read from the disk cache."""
    names = []

    def record(event, seconds, fun_name=None, **details):
        if event == "/jax/core/compile/backend_compile_duration":
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(record)
    yield names
    jax.monitoring.unregister_event_duration_listener(record)


@pytest.fixture(autouse=True)
def _room_for_more_programs():
    """Drop the tests' own jitted programs before they use up Linux's 65530 memory maps."""
    yield
    maps = pathlib.Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 30_000:
        jax.clear_caches()
        gc.collect()

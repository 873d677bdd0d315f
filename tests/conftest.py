import os

import hypothesis
import jax
import pytest

from benchmarks import datasets

jax.config.update("jax_enable_x64", True)
jax.config.update("jax_numpy_rank_promotion", "raise")

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=15,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared_data():
    """Give the loader of real data sets; skip if they are absent, except in CI."""
    if not datasets.FOLDER.is_dir():
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"the real data sets are not in {datasets.FOLDER}")
    return datasets.load

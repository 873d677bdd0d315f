"""After enable_cache a new process makes no program again, and never gets the wrong one."""

import json
import pathlib
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest

from jaxsel._core.jax_internals import compiled_afresh, executable_from, executable_to_bytes

ROOT = pathlib.Path(__file__).parents[2]
SCRIPT = """
import json, sys
import jax, numpy as np, jaxsel
from jaxsel import foba, losses

jaxsel.enable_cache(sys.argv[1])
made = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, _, **__: made.append(event.startswith("/jax/core/compile"))
)
X = np.random.default_rng(0).normal(size=(50, 4))
y = X[:, 0] - X[:, 2]
{job}
print(json.dumps([sum(made), np.asarray(answer).tolist()]))
"""
LINE = "answer = jaxsel.FoBaRegressor(max_features=2).fit(X, y).coef_"


def run(job, folder, root=ROOT):
    command = [sys.executable, "-W", "error", "-c", SCRIPT.format(job=job), folder]
    return json.loads(subprocess.check_output(command, cwd=root))


@pytest.mark.slow
def test_a_second_process_neither_traces_nor_compiles_and_damage_is_a_miss(tmp_path):
    folder = tmp_path / "new" / "folder"
    (made, first), second = run(LINE, folder), run(LINE, folder)
    assert made and second == [0, first]
    np.testing.assert_allclose(first, [1, 0, -1, 0], atol=1e-12)
    damages = [lambda own: own[:-9], lambda own: b"", lambda own: own[:99] + own[99:][::-1]]
    for number, entry in enumerate(sorted(folder.glob("*.program"))):
        entry.write_bytes(damages[number % 3](entry.read_bytes()))
    made, again = run(LINE, folder)
    assert made and again == first and run(LINE, folder) == [0, first]


def test_a_loaded_program_gives_arrays_of_the_usual_type():
    """In a partly warm cache, they go on to programs that are traced afresh."""
    X = np.ones((2, 3), np.float32)
    program = compiled_afresh(jax.jit(lambda X: X @ X.T).lower(X))
    loaded = executable_from(executable_to_bytes(program))(X)
    assert jax.typeof(loaded) == jax.typeof(program(X))
    assert jax.lax.fori_loop(0, 2, lambda _, own: own + 1, loaded).tolist() == [[5, 5], [5, 5]]


@pytest.mark.exhaustive
def test_one_family_goes_on_from_what_another_has_stored(tmp_path):
    job = """
X = np.random.default_rng(0).normal(size=(200, 3000))
answer = np.sort(jaxsel.{}().fit(X, X[:, :3].sum(axis=1)).order_)
"""
    for name in ("FoBaRegressor", "AnytimeRegressor", "SparseBoostRegressor"):
        assert run(job.format(name), tmp_path)[1] == [0, 1, 2]


@pytest.mark.exhaustive
def test_other_source_gets_its_own_programs(tmp_path):
    shutil.copytree(ROOT / "jaxsel", tmp_path / "jaxsel")
    first = run(LINE, tmp_path / "cache", tmp_path)[1]
    source = tmp_path / "jaxsel" / "fitters" / "solutions.py"
    source.write_text(
        source.read_text().replace("= snapshot.weights *", "= 2 * snapshot.weights *")
    )
    np.testing.assert_allclose(run(LINE, tmp_path / "cache", tmp_path)[1], 2 * np.array(first))


@pytest.mark.exhaustive
def test_a_loss_of_the_user_may_change_between_processes(tmp_path):
    job = """
class Own(losses.GLM):
    def row_loss(self, z, y):
        return ((z - {} * y) ** 2).sum()
answer = foba.fit(X, y, loss=Own(), max_features=2, ridge=0.0).params
"""
    for factor in (1, 3):
        answer = run(job.format(factor), tmp_path)[1]
        np.testing.assert_allclose(answer, [factor, 0, -factor, 0], atol=1e-4)


@pytest.mark.exhaustive
def test_settings_and_dtypes_keep_their_programs_apart(tmp_path):
    job = """
answer = []
for x64, dtype, like in [(False, "f", "cpu"), (True, "f", "cpu"), (True, "d", "accelerator")]:
    with jax.enable_x64(x64), jaxsel.device_settings(like=like):
        for given in (np.asarray, jax.device_put):
            path = foba.fit(given(X.astype(dtype)), y.astype(dtype), max_features=2)
            answer.append([path.params.dtype.itemsize, *np.asarray(path.params).tolist()])
"""
    first, second = run(job, tmp_path)[1], run(job, tmp_path)[1]
    assert first == second
    np.testing.assert_allclose(
        first, [[size, 1, 0, -1, 0] for size in [4] * 4 + [8] * 2], atol=1e-5
    )

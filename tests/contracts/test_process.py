"""jaxsel leaves the process, and the user's objects, as it found them."""

import concurrent.futures
import io
import os
import pathlib
import subprocess
import sys
import warnings

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import jaxsel
from jaxsel import AnytimeRegressor
from jaxsel._core.threads import one_blas_thread
from tests.fitted import ARRAY, BINARY, REAL, SEQUENCES, X


def output_of(script, **settings):
    command = [sys.executable, "-W", "error::UserWarning", "-c", script]
    root = pathlib.Path(__file__).parents[2]
    return subprocess.check_output(command, cwd=root, env=os.environ | settings, text=True)


def blas_threads():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def test_the_limit_outlasts_an_inner_fit_and_is_lifted_after_an_error():
    with threadpool_limits(2, "blas"):
        before = blas_threads()
        with one_blas_thread():
            AnytimeRegressor().fit(np.eye(4), np.arange(4.0))
            assert blas_threads() <= {1}
        assert blas_threads() == before
        with pytest.raises(KeyboardInterrupt), one_blas_thread():
            raise KeyboardInterrupt
        assert blas_threads() == before


@pytest.mark.parametrize("ending", [(0, 1), (1, 0)])
def test_overlapping_fits_restore_blas_whichever_ends_first(ending):
    script = f"""
import concurrent.futures, numpy, threadpoolctl
from jaxsel._core.threads import one_blas_thread

def show():
    print([own["num_threads"] for own in threadpoolctl.threadpool_info()])

threads = [concurrent.futures.ThreadPoolExecutor(1) for _ in range(2)]
fits = [one_blas_thread(), one_blas_thread()]
show()
for i in (0, 1):
    threads[i].submit(fits[i].__enter__).result()
for i in {ending}:
    threads[i].submit(fits[i].__exit__, None, None, None).result()
show()
"""
    before, after = output_of(script, OPENBLAS_NUM_THREADS="2").splitlines()
    assert after == before


@pytest.mark.exhaustive
def test_threads_leave_the_warning_filters_as_they_were():
    def work(number):
        model = jaxsel.FoBaClassifier(max_features=1).fit(X, BINARY)
        for _ in range(20):
            model.transform(X), model.score(X, BINARY), model.read_training(ARRAY, BINARY)
        return jaxsel.PathCV(model, cv=2).fit(X, BINARY).support_.tolist()

    expected, before, interval = work(0), list(warnings.filters), sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            assert list(pool.map(work, range(8))) == [expected] * 8
    finally:
        sys.setswitchinterval(interval)
    assert warnings.filters == before


@pytest.mark.exhaustive
def test_the_users_folds_may_wait_for_a_thread_that_predicts():
    other = AnytimeRegressor().fit(X, REAL)

    class Splitter:
        def split(self, *data):
            pool.submit(other.predict, X).result(timeout=30)
            yield np.arange(40), np.arange(40, 60)

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        for cv in (Splitter(), Splitter().split()):
            assert len(jaxsel.PathCV(other, cv=cv).fit(X, REAL).losses_) == 1


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("model", "data"),
    [
        (AnytimeRegressor(), (X, REAL)),
        (jaxsel.ETANAClassifier(), (X, BINARY)),
        (jaxsel.FoBaCRF(max_features=1), SEQUENCES),
        (jaxsel.PathCV(AnytimeRegressor()), (X, REAL)),
    ],
    ids=lambda own: type(own).__name__,
)
def test_a_fit_keeps_what_the_user_set(model, data):
    own = {"note": "first try", "version_": 3, "_owner": ["lab"]}
    vars(model).update(own)
    assert own.items() <= vars(model.fit(*data).fit(*data)).items()


def test_a_fit_drops_all_of_the_last_one_even_from_a_file():
    model = jaxsel.PathCV(AnytimeRegressor(), scoring="r2").fit(X, REAL)
    model.note = "kept"
    jaxsel.save(model, file := io.BytesIO())
    fresh = jaxsel.PathCV(AnytimeRegressor()).fit(ARRAY, REAL)
    for own in (model, jaxsel.load(io.BytesIO(file.getvalue()))):
        own.set_params(scoring=None).fit(ARRAY, REAL)
        assert vars(own).keys() == vars(fresh).keys() | {"note"}


def test_a_copy_at_a_budget_is_fitted_like_any_other():
    fresh = jaxsel.ETANAClassifier().fit(X, BINARY)
    assert vars(fresh._at_budget(0.01).fit(X, BINARY)).keys() == vars(fresh).keys()


@pytest.mark.slow
def test_importing_gives_jax_no_rule():
    script = """
import jax, jax.extend, optax
from jax._src.interpreters import ad, mlir
before = set(mlir._lowerings) | set(ad.primitive_jvps)
from jaxsel import *
print([own for own in {*mlir._lowerings, *ad.primitive_jvps} - before if "relabel" in own.name])
"""
    assert output_of(script).strip() == "[]"


@pytest.mark.skipif(not hasattr(os, "getuid"), reason="needs POSIX permissions")
def test_the_cache_refuses_a_folder_that_others_control(tmp_path, monkeypatch):
    for mode in (0o777, 0o1777):
        tmp_path.chmod(mode)
        with pytest.raises(PermissionError, match="anyone can write"):
            jaxsel.enable_cache(tmp_path)
    tmp_path.chmod(0o755)
    if os.getuid():
        monkeypatch.setattr(os, "getuid", lambda: 54321)
    else:
        os.chown(tmp_path, 54321, -1)
    with pytest.raises(PermissionError, match="another user"):
        jaxsel.enable_cache(tmp_path)


def test_a_damaged_entry_of_the_cache_is_replaced(tmp_path):
    script = f"""
import jax, numpy as np, jaxsel
folder, events = jaxsel.enable_cache({str(tmp_path)!r}), []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event.split("/")[-1]))

def is_hit():
    jax.clear_caches(), events.clear()
    assert jax.jit(lambda x: 3 * x)(np.float32(2)) == 6
    return "cache_hits" in events

assert not is_hit() and is_hit()
for damage in (lambda own: own[: len(own) // 2], lambda own: b"", lambda own: own[::-1]):
    for entry in folder.glob("*-cache"):
        entry.write_bytes(damage(entry.read_bytes()))
    print(is_hit(), is_hit())
"""
    assert output_of(script).split() == ["False", "True"] * 3

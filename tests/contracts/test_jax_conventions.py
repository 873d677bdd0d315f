"""What JAX code expects of a library: half precision, device arrays, export, product precision."""

import contextlib
import re
import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxsel
from benchmarks.kernels import KERNELS, problem
from jaxsel import anytime, linalg
from jaxsel._core.compiling import compiled
from jaxsel._core.pytree import Record, static
from tests.contracts.estimators import ESTIMATORS, UnitFree, over
from tests.contracts.test_kernels import every_kernel
from tests.contracts.test_kernels import over as over_kernels

HALVES = [jnp.bfloat16, np.float16]


# `minimize` hands X to the user's function as it is.
@pytest.mark.slow
@pytest.mark.sweep
@over_kernels([k for k in KERNELS if k.name != "foba-minimize"])
def test_half_precision_gives_the_answer_of_float32(kernel):
    X, y, weights = problem(kernel.targets)
    X, weights = X.astype(jnp.bfloat16), weights.astype(np.float32)  # some rows multiply the two
    (found, status), (expected, expected_status) = (
        kernel(given, y, weights) for given in (X, X.astype(np.float32))
    )
    assert found.dtype == np.float32 and status == expected_status
    np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("dtype", "shape"), [(jnp.bfloat16, (3001, 40)), (np.float16, (70, 9001))], ids=["tall", "wide"]
)
def test_half_precision_over_several_tiles_has_the_value_and_gradient_of_float32(dtype, shape):
    rng = np.random.default_rng(0)
    X = jnp.asarray(rng.normal(size=shape) + 5, dtype)
    y = 300 * (np.asarray(X, float)[:, [3, 7]] @ [2, -1] + rng.normal(size=len(X)))

    @jax.jit
    @jax.value_and_grad
    def loss(X):  # in float16, its squares would overflow
        return anytime.fit(X, y, max_steps=2, route="blocks").loss[-1]

    (value, slope), (expected, expected_slope) = loss(X), loss(X.astype(np.float32))
    assert value.dtype == np.float32 and slope.dtype == dtype
    np.testing.assert_allclose(value, expected, rtol=1e-4)
    room = 0.02 * np.abs(expected_slope).max()
    np.testing.assert_allclose(slope.astype(np.float32), expected_slope, atol=room)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", HALVES)
def test_half_precision_is_kept_on_the_way_to_the_device(dtype):
    X, y, _ = problem("real")
    X = X.astype(dtype)
    for given in (X, jnp.asarray(X)):
        matrix = linalg.as_matrix(given)
        assert (matrix.values.dtype, matrix.dtype) == (dtype, np.float32)
    assert linalg.as_matrix(matrix, dtype=np.float64).values.dtype == np.float64
    found, expected = (linalg.moments(A, y).add(A, y) for A in (X, X.astype(np.float32)))
    np.testing.assert_allclose(found.covariance, expected.covariance, rtol=1e-5, atol=1e-5)
    assert linalg.moments(X.astype(float), y).add(X, y).mean.dtype == np.float64


# What the rest build from X is larger than X, or they fix its width.
_READ_IN_TILES = {
    "anytime-gram": {"groups": None, "costs": None},
    "anytime-blocks": {"groups": np.arange(1024) // 2, "costs": None},
    "anytime-logistic": {"groups": None, "costs": None},
    "foba-gram": {},
    "foba-blocks": {},
    "foba-multinomial": {},
    "boosting-linear": {},
    "boosting-stump": {},
    "etana-grid": {"n_candidates": 16},
    "etana-kernel": {"n_candidates": 16},
}


@pytest.mark.slow
@pytest.mark.sweep
@over_kernels([k for k in KERNELS if k.name in _READ_IN_TILES])
def test_no_program_holds_a_float32_copy_of_half_precision(kernel):
    n, p = 50_000, 1024
    X = jax.ShapeDtypeStruct((n, p), jnp.bfloat16)  # which, unlike float16, XLA likes to widen
    y = jax.ShapeDtypeStruct((n,), np.float32 if kernel.targets == "real" else np.int32)
    run = jax.jit(lambda X, y: kernel(X, y, None, **_READ_IN_TILES[kernel.name]))
    with jax.enable_x64(False):
        temporaries = run.lower(X, y).compile().memory_analysis().temp_size_in_bytes
    bins = 4 * n * p if kernel.name == "boosting-stump" else 0
    assert temporaries - bins < 2 * n * p  # so that there is no copy in bfloat16 either


@pytest.mark.slow
def test_a_model_of_all_columns_predicts_by_tiles():
    rng = np.random.default_rng(0)
    X = jnp.asarray(rng.normal(size=(100_000, 32)), jnp.bfloat16)
    path, budget = anytime.fit(X[:200], rng.normal(size=200)), 32 * rng.random(100_000)
    many = jax.ShapeDtypeStruct((10**6, 32), X.dtype)
    usage = jax.jit(anytime.predict).lower(path, many).compile().memory_analysis()
    assert usage.temp_size_in_bytes < many.size
    expected = anytime.predict(path, X.astype(np.float32), budget=budget)
    np.testing.assert_allclose(anytime.predict(path, X, budget=budget), expected, atol=1e-5)


def through_bytes(function, *arguments):
    return jax.export.deserialize(jax.export.export(jax.jit(function))(*arguments).serialize())


@every_kernel
def test_every_result_keeps_its_structure_through_serialisation(kernel):
    X, y, weights = problem(kernel.targets)
    result = jax.eval_shape(lambda X: kernel.fit(X, y, weights=weights), X)
    restored = through_bytes(lambda result: result, result)
    assert restored.out_tree == jax.tree.structure(result)
    assert restored.in_tree == jax.tree.structure(((result,), {}))


@pytest.mark.slow
def test_a_serialised_fit_gives_a_path_that_predicts():
    X, y, _ = problem("real")

    def fit(X, y):
        return anytime.fit(X, y, max_steps=3)

    path = through_bytes(fit, X, y).call(X, y)
    assert isinstance(path, anytime.Path)
    np.testing.assert_allclose(anytime.predict(path, X), anytime.predict(fit(X, y), X))


def test_records_serialise_when_defined_twice_and_refuse_to_store_code():
    def define():
        class Own(Record):
            values: jax.Array
            option: object = static()

        return Own

    for kind in (define(), define()):
        record = kind(values=np.ones(2), option=(np.int64(3), ("a", None), 0.5))
        assert through_bytes(lambda r: r, record).out_tree == jax.tree.structure(record)
    with pytest.raises(TypeError, match="Own cannot be serialised"):
        through_bytes(lambda r: r, record.replace(option=print))


def precisions_in(function, *arguments):
    products = re.findall(r"stablehlo\.dot_general.*", function.lower(*arguments).as_text())
    assert products
    found = (re.search(r"precision = \[(\w+), \1\]", line) for line in products)
    return {match[1] if match else "DEFAULT" for match in found}


@pytest.mark.slow
def test_faster_products_are_had_only_by_asking_jaxsel():
    X, y, _ = problem("real")

    def total(X):
        return anytime.predict(anytime.fit(X, y, max_steps=2), X).sum()

    # The same jitted functions throughout, so that a stale trace would show.
    value, slope = jax.jit(total), jax.jit(jax.grad(total))
    assert precisions_in(value, X) == precisions_in(slope, X) == {"HIGHEST"}
    for name in ("high", "default"):
        with jaxsel.matmul_precision(name):
            assert precisions_in(value, X) == {name.upper()}
            # JAX pins its own derivatives of factorisations.
            assert precisions_in(slope, X) - {"HIGHEST"} == {name.upper()}
    with jax.default_matmul_precision("default"):
        assert precisions_in(value, X) == precisions_in(slope, X) == {"HIGHEST"}
    with pytest.raises(ValueError, match="precision must be one of"):
        jaxsel.matmul_precision("fast")


def test_the_pin_is_lifted_only_from_a_program_compiled_for_a_cpu():
    seen = []

    @compiled()
    def inner(x):
        seen.append(jax.config.jax_default_matmul_precision)
        return x @ x

    outer = compiled()(lambda x: inner(x))
    x = jax.device_put(np.ones(3), jax.devices("cpu")[0])
    outer(x)
    assert precisions_in(jax.jit(outer), x) == {"HIGHEST"}
    assert seen == ["default", "highest"]


def test_each_precision_has_programs_of_its_own(compilations):
    X, _, _ = problem("real")
    linalg.rows_view(X)
    compilations.clear()
    with jaxsel.matmul_precision("high"):
        linalg.rows_view(X)
    assert compilations
    compilations.clear()
    linalg.rows_view(X)
    assert not compilations


@pytest.fixture
def rows_stay(monkeypatch):
    """Give a context that fails if a quarter of X, or as much made from it, goes to the host.

    NumPy reads a CPU array through the buffer protocol, which no guard sees, so its own entry
    points are watched, beside the methods by which JAX hands an array over.
    """

    @contextlib.contextmanager
    def watch(X):
        fetched = []

        def watched(function):
            def call(*args, **kwargs):
                first = args[0] if args else None
                if isinstance(first, jax.Array) and first.shape[:1] >= X.shape[:1]:
                    fetched.append(first.size)
                return function(*args, **kwargs)

            return call

        with monkeypatch.context() as patch:
            for name in ("array", "asarray", "asanyarray", "ascontiguousarray"):
                patch.setattr(np, name, watched(getattr(np, name)))
            for name in ("__array__", "__dlpack__", "tolist"):
                patch.setattr(type(X), name, watched(getattr(type(X), name)))
            yield
        assert max(fetched, default=0) < X.size / 4, "X went to the host"

    return watch


def table(classifies=False, dtype=np.float64):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(700, 12)) + np.arange(12)
    y = X[:, 0] - X[:, 3] + 3 + 0.5 * rng.normal(size=700)
    return X.astype(dtype), (y > 0).astype(int) if classifies else y


def outcome(make, X, y, **more):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = make().fit(X, y, **more)
    return model, [str(warning.message) for warning in caught]


def assert_fits_alike(rows_stay, make, X, y, **more):
    expected, expected_warnings = outcome(make, X, y, **more)
    resident = jnp.asarray(X)
    with rows_stay(resident), jax.enable_x64(False):
        found, found_warnings = outcome(make, resident, y, **more)
    assert found_warnings == expected_warnings
    np.testing.assert_array_equal(found.get_support(), expected.get_support())
    for method in ("predict_proba", "predict", "score_samples"):
        if hasattr(expected, method):
            wanted, got = (getattr(model, method)(X) for model in (expected, found))
            assert got.dtype == wanted.dtype
            tolerance = 1e-4 if got.dtype == np.float32 else 1e-10
            np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance)
            break
    return found_warnings


@pytest.mark.sweep
@over([row for row in ESTIMATORS if row.options.get("model", "naive_bayes") == "naive_bayes"])
def test_estimators_leave_a_device_array_on_the_device(make, rows_stay):
    X, y = table(make.classifies)
    assert_fits_alike(rows_stay, make, X, y, sample_weight=np.arange(700) % 3)


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize(
    "make",
    [
        lambda: jaxsel.FoBaCovariance(max_features=2),
        lambda: jaxsel.PathCV(jaxsel.AnytimeRegressor(missing="mean"), cv=3),
        lambda: jaxsel.StabilitySelection(jaxsel.AnytimeRegressor(), random_state=0),
    ],
    ids=["covariance", "path-cv", "stability"],
)
def test_other_selectors_leave_it_there_too(make, rows_stay):
    assert_fits_alike(rows_stay, make, *table())


@pytest.mark.slow
@pytest.mark.parametrize("model", ["additive", UnitFree()], ids=["additive", "own"])
def test_models_that_need_the_host_get_a_copy_which_the_watch_sees(model, rows_stay):
    (X, y), make = table(), jaxsel.AnytimeRegressor(model=model, max_steps=2).fit
    expected = make(X, y).predict(X)
    with pytest.raises(AssertionError, match="went to the host"), rows_stay(on := jnp.asarray(X)):
        found = make(on, y)
    np.testing.assert_array_equal(found.predict(X), expected)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.int32, np.float16, jnp.bfloat16])
def test_a_device_array_of_any_dtype_is_read_as_numpy_is(dtype, rows_stay):
    assert_fits_alike(rows_stay, jaxsel.AnytimeRegressor, *table(dtype=dtype))


@pytest.mark.slow
def test_gaps_and_excluded_columns_are_mended_on_the_device(rows_stay):
    X, y = table(dtype=np.float32)
    X[:, 7], X[::5, [0, 7]], X[9, 2] = 0.1, np.nan, np.inf
    assert_fits_alike(rows_stay, lambda: jaxsel.AnytimeRegressor(missing="mean", exclude=2), X, y)


@pytest.mark.exhaustive
def test_wild_cells_and_dependent_columns_are_noticed_on_the_device(rows_stay):
    X, y = table()
    X[5, 0], X[:, 2] = 1e6, X[:, 1]
    said = assert_fits_alike(rows_stay, lambda: jaxsel.AnytimeRegressor(always=[1, 2]), X, y)
    assert len(said) == 1 and "column 2 in always" in said[0]
    assert jaxsel.AnytimeRegressor().fit(jnp.asarray(X), y).outliers_[0]["gaps"] == 1
    # A wild value is judged on a sample of up to 4096 rows, so the table must be taller than that.
    X, labels = np.tile(X, (30, 1)), np.tile(table(classifies=True)[1], 30)
    assert_fits_alike(rows_stay, lambda: jaxsel.SparseBoostClassifier(n_steps=200), X, labels)


@pytest.mark.slow
def test_a_feature_under_rounding_is_found_on_the_device(rows_stay):
    X, noise = table(dtype=np.float32)
    y = 3000 * X[:, 0] + X[:, 1] + 0.01 * noise
    resident = jnp.asarray(X)
    with rows_stay(resident):
        assert jaxsel.AnytimeRegressor().fit(resident, y).order_[:2].tolist() == [0, 1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("value", "options", "message"),
    [
        (np.nan, {}, "NaN in column 4"),
        (np.inf, {"missing": "mean"}, "infinity.* column 4"),
        (1e300, {"dtype": "float32"}, "too large for float32, in column 4"),
    ],
)
def test_a_bad_cell_on_the_device_is_named(value, options, message, rows_stay):
    X, y = table()
    X[30, 4] = X[31, 1] = value
    resident = jnp.asarray(X)
    for given in (X, resident):
        with rows_stay(resident), pytest.raises(ValueError, match=message):
            jaxsel.AnytimeRegressor(**options).fit(given, y)


@pytest.mark.exhaustive
def test_chunks_on_the_device_stay_there_but_for_a_sample(rows_stay):
    X, y = (np.concatenate([part] * 13) for part in table())
    resident = jnp.asarray(X)
    with rows_stay(resident):
        found = jaxsel.AnytimeRegressor().fit_chunks([(resident, y)] * 2)
    expected = jaxsel.AnytimeRegressor().fit_chunks([(X, y)] * 2)
    np.testing.assert_array_equal(found.coef_, expected.coef_)


_ON_A_MESH = """
import jax, numpy as np, jaxsel
jax.config.update("jax_num_cpu_devices", 2)
X = np.random.default_rng(0).normal(size=(41, 6)).astype("float16")
y = 2.0 * X[:, 4] - X[:, 1]
for mesh in (jax.make_mesh((2,), ("rows",)), jax.sharding.Mesh(jax.devices(), ("rows",))):
    A, b, weights = jaxsel.linalg.shard_rows(X, y, mesh=mesh)
    assert jaxsel.anytime.fit(A, b, weights=weights, max_steps=2).order.tolist() == [4, 1]
    assert jaxsel.AnytimeRegressor(max_steps=2).fit(A, b, weights).order_.tolist() == [4, 1]
"""


@pytest.mark.exhaustive
def test_kernels_and_estimators_take_half_precision_on_a_mesh():
    subprocess.run([sys.executable, "-c", _ON_A_MESH], check=True, timeout=300)


@pytest.mark.slow
def test_an_estimator_under_jit_points_to_the_kernels():
    X = np.random.default_rng(0).normal(size=(20, 3))
    model = jaxsel.FoBaRegressor(max_features=1)
    for call in (model.fit(X, X[:, 0]).predict, lambda traced: model.fit(traced, X[:, 0]).coef_):
        with pytest.raises(TypeError, match="use the kernels"):
            jax.jit(call)(X)

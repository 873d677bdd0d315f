"""`foba.minimize` on pytrees, from a start, with closures, and with modules among its arguments."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxsel import Status, foba

pytestmark = pytest.mark.xdist_group("minimize")
rng = np.random.default_rng(0)
X = rng.normal(size=(80, 9)) + 0.5 * rng.normal(size=(80, 1))
y = X @ [3, 0, 0, -2, 0.1, 0, 1, 0, 0.5] + 0.3 * rng.normal(size=80)


def squares(params, X, y):
    return jnp.mean(jnp.square(X @ params - y))


def tree_squares(params, X, y):
    return squares(jnp.append(params["a"], params["b"]), X, y)


def as_tree(vector):
    return {"a": np.reshape(vector[:6], (2, 3)), "b": np.asarray(vector[6:])}


def fit_on(columns):
    params = np.zeros(9)
    params[columns] = np.linalg.lstsq(X[:, columns], y)[0]
    return params


@pytest.mark.exhaustive
def test_a_pytree_gives_the_answer_of_a_vector():
    groups, always = np.array([0, 0, 0, 1, 1, 1, 0, 2, 3]), np.arange(9) == 7
    flat = foba.minimize(squares, 9, args=(X, y), max_features=1, groups=groups, always=always)
    found = foba.minimize(
        tree_squares,
        as_tree(np.zeros(9)),
        args=(X, y),
        max_features=1,
        groups={"a": np.array([[0], [1]]), "b": groups[6:]},
        always={"a": False, "b": always[6:]},
    )
    jax.tree.map(np.testing.assert_allclose, found.params, as_tree(fit_on([0, 1, 2, 6, 7])))
    jax.tree.map(np.testing.assert_array_equal, found.support, as_tree(flat.support))


@pytest.mark.slow
def test_a_full_start_is_pruned_as_by_plain_backward_elimination():
    kept = [0, 1, 2, 4, 5, 6, 7, 8]
    while len(kept) > 3:
        params = fit_on(kept)
        kept.remove(min(kept, key=lambda j: squares(params * (np.arange(9) != j), X, y)))
    found = foba.minimize(squares, np.ones(9), args=(X, y), max_features=3, exclude=[3])
    np.testing.assert_allclose(found.params, fit_on(kept), atol=1e-9)
    assert (found.size, found.n_steps, found.status) == (3, 0, Status.SIZE_REACHED)


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("limit", [{"max_features": 3}, {"tol": 1.5}])
def test_a_sparse_start_is_added_to_and_its_mistakes_are_undone(limit):
    found = foba.minimize(squares, 1.0 * (np.arange(9) == 0), args=(X, y), **limit)
    np.testing.assert_allclose(found.params, fit_on([0, 3, 6]), atol=1e-9)
    assert 0 not in found.moved


@pytest.mark.slow
@pytest.mark.parametrize(("rule", "tol"), [("gradient", 1.5), ("objective", 0.6)])
def test_a_tolerance_removes_the_weak_groups_of_a_start(rule, tol):
    found = foba.minimize(squares, np.ones(9), args=(X, y), tol=tol, rule=rule)
    np.testing.assert_allclose(found.params, fit_on([0, 3, 6]), atol=1e-9)
    assert found.status == Status.THRESHOLD


@pytest.mark.exhaustive
def test_an_entry_may_be_a_list():
    options = {
        "groups": {"a": [[0], [1]], "b": [0, 2, 3]},
        "always": {"a": False, "b": [False, True, False]},
    }
    found = foba.minimize(
        tree_squares, as_tree(np.zeros(9)), args=(X, y), max_features=1, **options
    )
    jax.tree.map(np.testing.assert_allclose, found.params, as_tree(fit_on([0, 1, 2, 6, 7])))


def test_a_traced_start_of_zeros_is_no_start():
    def best(start):
        return foba.minimize(squares, start, args=(X, y), max_features=3).params

    np.testing.assert_allclose(jax.jit(best)(np.zeros(9)), fit_on([0, 3, 6]), atol=1e-9)


@pytest.mark.exhaustive
def test_a_network_loses_its_useless_inputs():
    import equinox as eqx

    target = np.tanh(X[:, 2] - X[:, 5])
    network = eqx.nn.MLP(9, "scalar", 3, 1, activation=jnp.tanh, key=jax.random.key(0))
    params, rest = eqx.partition(network, eqx.is_array)

    def loss(params, rest):
        decay = sum(jnp.square(leaf).sum() for leaf in jax.tree.leaves(params))
        return jnp.mean((jax.vmap(eqx.combine(params, rest))(X) - target) ** 2) + 1e-4 * decay

    def first_layer(value, others):
        tree = jax.tree.map(lambda _: others, params)
        return eqx.tree_at(lambda tree: tree.layers[0].weight, tree, value)

    options = {"groups": first_layer(np.arange(9), 0), "always": first_layer(False, True)}
    found = foba.minimize(loss, params, args=(rest,), max_features=2, **options)
    assert np.flatnonzero(found.params.layers[0].weight.any(axis=0)).tolist() == [2, 5]
    assert found.value == pytest.approx(loss(found.params, rest)) and found.value < 1e-3


@pytest.mark.exhaustive
def test_closures_work_under_grad_jvp_and_vmap():
    def best(y, rows):
        return foba.minimize(
            lambda w: squares(w, jnp.asarray(X)[rows], y), 9, max_features=3
        ).params

    rows, inverse = np.arange(80), np.zeros((9, 80))
    inverse[[0, 3, 6]] = np.linalg.pinv(X[:, [0, 3, 6]])
    np.testing.assert_allclose(jax.grad(lambda y: best(y, rows)[3])(y), inverse[3], atol=1e-9)
    change = jax.jvp(lambda y: best(y, rows), (y,), (X[:, 1],))[1]
    np.testing.assert_allclose(change, inverse @ X[:, 1], atol=1e-9)
    both = jax.vmap(best)(np.stack([y, -y[::-1]]), np.stack([rows, rows[::-1]]))
    np.testing.assert_allclose(both, [inverse @ y, -inverse @ y], atol=1e-9)


@pytest.mark.slow
def test_a_module_among_the_arguments_is_differentiated():
    import equinox as eqx

    layers = [eqx.nn.Linear(9, 4, key=jax.random.key(0)), eqx.nn.Lambda(jnp.tanh)]
    network = eqx.nn.Sequential([*layers, eqx.nn.Dropout(inference=True)])

    def loss(params, network, name):
        assert name == "plain"
        return squares(params, jax.vmap(network)(X), y)

    def value(network):
        found = foba.minimize(loss, 4, args=(network, "plain"), max_features=2)
        return found.value, found.params

    gradient, params = eqx.filter_grad(value, has_aux=True)(network)
    expected = eqx.filter_grad(lambda network: loss(params, network, "plain"))(network)
    np.testing.assert_allclose(gradient.layers[0].weight, expected.layers[0].weight, atol=1e-8)


@pytest.mark.slow
def test_a_range_among_the_arguments_is_an_array():
    def on_rows(params, X, rows):
        return squares(params, X[rows], y)

    found = foba.minimize(on_rows, 9, args=(X, range(80)), max_features=3)
    np.testing.assert_allclose(found.params, fit_on([0, 3, 6]), atol=1e-9)


@pytest.mark.exhaustive
def test_half_precision_arguments_give_float32_parameters():
    narrow = [jnp.asarray(array, jnp.bfloat16) for array in (X, y)]
    found = foba.minimize(squares, 9, args=tuple(narrow), max_features=3)
    assert found.params.dtype == np.float32
    np.testing.assert_allclose(found.params, fit_on([0, 3, 6]), atol=0.01)


def test_mistakes_are_named():
    start = as_tree(np.zeros(9))
    for params, options, words in [
        (start, {"groups": {"a": 0}}, "groups must be laid out as the parameters"),
        (start, {"always": {"a": True, "b": np.ones(2, bool)}}, "always must be laid out"),
        (start, {"always": {"a": 0, "b": 1}}, r"always\['a'\] must be True, False or a boolean"),
        (start, {"exclude": {"a": False, "b": np.array([2])}}, r"exclude\['b'\] must be True"),
        (start, {"groups": {"a": 0, "b": None}}, r"groups\['b'\] is None"),
        (np.zeros((3, 3)), {"always": np.array([2])}, "always must be True, False or a boolean"),
        ({"a": np.arange(3)}, {}, r"parameters\['a'\] must be an array of floats"),
        (start, {"args": ({1},)}, "args holds a set"),
        (2.5, {}, "n_params must be a static integer"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            foba.minimize(tree_squares, params, max_features=1, **options)

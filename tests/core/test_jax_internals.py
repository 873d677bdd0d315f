"""What jaxsel assumes of JAX's unstable corners. A failure here means that JAX has changed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxsel._core import jax_internals
from jaxsel._core.arrays import is_traced
from jaxsel._core.branching import any_in_batch
from jaxsel._core.compiling import compiled
from jaxsel._core.jax_internals import default_device, is_outermost


def in_scan(function):
    return lambda x: jax.lax.map(function, x)


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap, jax.grad, jax.jacfwd, in_scan])
def test_every_transformation_is_noticed(transform):
    known, seen = jnp.ones(2), []

    def look(x):
        seen.append((is_outermost(), is_traced({"x": x, "known": known}), is_traced(known)))
        return x.sum()

    look(known)
    transform(look)(known)
    assert seen == [(True, False, False), (False, True, False)]


@pytest.mark.parametrize("chosen", [None, "cpu", "device"])
def test_the_default_device_is_where_new_arrays_go(chosen):
    with jax.default_device(jax.devices("cpu")[-1] if chosen == "device" else chosen):
        assert {default_device()} == jnp.zeros(1).devices()


def test_a_compiled_function_is_traced_and_compiled_once_for_each_shape(compilations):
    import chex

    chex.clear_trace_counter()

    @compiled()
    @chex.assert_max_traces(2)
    def double(x):
        return 2 * x

    for x in (np.ones(2), np.zeros(2), np.ones(3)):
        np.testing.assert_array_equal(double(x), 2 * x)
    assert sum("double" in name for name in compilations) == 2


def test_a_compiled_function_works_inside_transformations():
    cube = compiled()(lambda x: x**3)
    assert jax.jit(jax.vmap(jax.grad(cube)))(np.array([1.0, 2.0])).tolist() == [3, 12]


def test_an_unknown_compiler_option_goes_and_the_others_stay(monkeypatch):
    known = jax_internals.cpu_options(level=1)
    assert known["xla_backend_optimization_level"] == 1
    assert ("xla_cpu_use_fusion_emitters" in known) == (jax.__version_info__ < (0, 11))
    monkeypatch.setitem(jax_internals._CPU_OPTIONS, "xla_no_such_option", True)
    assert jax_internals._known_options.__wrapped__().keys() == known.keys()


def test_nested_vmaps_share_one_union_and_keep_a_real_branch():
    masks = np.zeros((2, 3, 2), bool)
    masks[1, 2, 0] = True
    union = jax.vmap(jax.vmap(any_in_batch, out_axes=None), out_axes=None)(masks)
    assert union.tolist() == [True, False]

    def branch(x):
        return jax.lax.cond(any_in_batch(x > 0), jnp.sin, jnp.cos, x)

    assert "stablehlo.case" in jax.jit(jax.vmap(branch)).lower(np.ones(2)).as_text()


def test_one_process_has_its_own_count():
    assert jax_internals.max_over_processes(7) == 7

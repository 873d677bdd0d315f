"""How kernels are compiled."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
import jax.extend

from jaxsel._core.tuning import default_device

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# Kernels spend their time in matrix products, which these leave alone. They halve the time to
# compile on the versions of XLA that know them.
_QUICK_CPU_COMPILE = {"xla_cpu_use_fusion_emitters": False, "xla_backend_optimization_level": 1}


def full_precision(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Pin matrix products, which accelerators otherwise round to 10 or 7 bits."""

    @functools.wraps(function)
    def pinned(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with jax.default_matmul_precision("highest"):
            return function(*args, **kwargs)

    return pinned


def compiled(
    *static_names: str, donate: str | None = None
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Return a decorator for ``jax.jit`` at full precision."""

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        options: dict[str, Any] = {"static_argnames": static_names, "donate_argnames": donate}
        pinned = full_precision(on_auto_axes(function))
        plain = jax.jit(pinned, **options)
        quick = jax.jit(pinned, **options, compiler_options=_QUICK_CPU_COMPILE)

        @functools.wraps(function)
        def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            # Only an outermost jit may carry options.
            use_quick = is_outermost() and default_device().platform == "cpu" and _knows_options()
            return (quick if use_quick else plain)(*args, **kwargs)

        return call

    return decorate


def is_outermost() -> bool:
    """Tell whether no transformation encloses the caller."""
    current = jax.extend.core.find_top_trace(())
    with jax.core.eval_context():
        return current is jax.extend.core.find_top_trace(())


@functools.cache
def _knows_options() -> bool:
    try:
        jax.jit(lambda: 0).lower().compile(compiler_options=_QUICK_CPU_COMPILE)  # type: ignore[arg-type]
    except jax.errors.JaxRuntimeError:
        return False
    return True


def on_auto_axes(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Leave it to the compiler to sum over devices, which an Explicit mesh will not do unasked."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        leaves, structure = jax.tree.flatten((args, kwargs))
        arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}
        meshes = [jax.typeof(array).sharding.mesh for array in arrays.values()]
        meshes = [m for m in (*meshes, jax.sharding.get_abstract_mesh()) if m.explicit_axes]
        if not meshes:
            return function(*args, **kwargs)

        def on_arrays(arrays: dict[int, jax.Array]) -> Result:
            args, kwargs = jax.tree.unflatten(
                structure, map(arrays.get, range(len(leaves)), leaves)
            )
            return function(*args, **kwargs)

        with jax.sharding.use_abstract_mesh(meshes[0]):
            whole = jax.sharding.PartitionSpec()
            return jax.sharding.auto_axes(on_arrays, out_sharding=whole)(arrays)

    return call

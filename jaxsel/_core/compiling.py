"""How kernels are compiled, and how many of their programs are kept."""

import collections
import contextlib
import functools
import inspect
import math
import threading
from collections.abc import Callable, Hashable

import jax
import numpy as np

from jaxsel._core.arrays import is_jax_array
from jaxsel._core.devices import following_arguments
from jaxsel._core.executables import Stored
from jaxsel._core.jax_internals import cpu_options, default_device, is_outermost
from jaxsel._core.pytree import register_records
from jaxsel._core.tuning import SETTINGS
from jaxsel._core.types import Arguments, PyTree, Result, Returning

register_records()


# On a CPU, the size of a job sets how hard XLA optimises its code, and nothing else. A job on
# fewer numbers than this runs in far less time than optimising would take.
_SMALL_JOB = 2**17
# From here on, running outweighs even XLA's slowest way of compiling.
LONG_JOB = 2**27

_PRECISIONS = ("highest", "high", "default")
# Unlike a plain thread-local value, this is part of the key of every jit, the user's included.
_PRECISION = jax.make_user_context(default_value="highest")


class Store:
    """The most recently used functions, each jitted for one kind of arguments.

    JAX frees a program with the last reference to its function. Left to itself it keeps thousands,
    and as each takes up to some hundreds of Linux's 65530 memory maps, the process would abort.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._held: collections.OrderedDict[Hashable, Returning] = collections.OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable, make: Callable[[], Returning[Result]]) -> Returning[Result]:
        """Return the function under a key, made if it is not here, and drop the stalest."""
        with self._lock:
            self._held[key] = found = self._held.pop(key, None) or make()
            while len(self._held) > self.capacity:
                self._held.popitem(last=False)
        return found


PROGRAMS = Store(capacity=96)
# Functions that were called inside another program, or under a user's transformation.
TRACES = Store(capacity=256)


def matmul_precision(precision: str) -> contextlib.AbstractContextManager[object]:
    """Return a context in which float32 matrix products may trade digits for speed.

    Kernels and estimators ignore ``jax.default_matmul_precision``, and follow this instead. It
    holds for the current thread. Put it outside ``jit`` and ``grad``. Each value compiles programs
    of its own, and none affects float64. Tolerances remain those of float32, so rounding may change
    close choices, lose small gains, and let a dependent column into a model.

    Parameters
    ----------
    precision : {"highest", "high", "default"}
        As in `jax.lax.Precision`. Outside this context it is ``"highest"``. The other two mean
        TF32 on a recent NVIDIA GPU, and three passes or one of bfloat16 on a TPU. A CPU keeps all
        digits with each, and under your own ``jit`` is fastest with ``"default"``.

    Returns
    -------
    context manager

    Examples
    --------
    >>> from jaxsel import anytime
    >>> with matmul_precision("high"):
    ...     path = anytime.fit(np.eye(4), np.array([0.0, 0.0, 5.0, 0.0]), max_steps=1)
    >>> path.order.tolist()
    [2]
    """
    if precision not in _PRECISIONS:
        raise ValueError(f"precision must be one of {list(_PRECISIONS)}, not {precision!r}.")
    return _PRECISION(precision)


def with_present_settings(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Let another thread call a function under this one's device settings and precision."""
    settings, precision = SETTINGS.value, _PRECISION.value

    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with SETTINGS(settings), _PRECISION(precision):
            return function(*args, **kwargs)

    return call


def full_precision(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Pin matrix products, which accelerators otherwise round to 10 or 7 bits.

    Only `matmul_precision` and `_unpinned` lower the pin.
    """

    @functools.wraps(function)
    def pinned(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with jax.default_matmul_precision(_PRECISION.value):
            return function(*args, **kwargs)

    return pinned


def _unpinned(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Lift the pin from a program that is sure to run on a CPU, which keeps all digits anyway.

    There JAX 0.12 gives a pinned matrix-vector product a plain loop, up to 70 times slower. A
    program of the user's stays pinned, since it may yet be lowered for any device.
    """

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with _PRECISION("default"):
            return function(*args, **kwargs)

    return call


def compiled(
    *static_names: str, donate: str | None = None, work: Callable[..., int] | None = None
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Return a decorator for ``jax.jit`` at full precision, with an effort that suits the job.

    A job's size is that of its arguments, or if larger, ``work(*args, **kwargs)`` or the ``work``
    property of any record among them.
    """

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        names = list(inspect.signature(function).parameters)

        def jitted(cpu_effort: int | None) -> Callable[Arguments, Result]:
            # A new function each time, since JAX's caches hang on to the one that they are given.
            fresh = full_precision(_on_auto_axes(function))
            return jax.jit(
                fresh if cpu_effort is None else _unpinned(fresh),
                static_argnames=static_names,
                donate_argnames=donate,
                compiler_options=None if cpu_effort is None else cpu_options(cpu_effort),
            )

        @following_arguments
        @functools.wraps(function)
        def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            given = dict(zip(names, args, strict=False)) | kwargs
            fixed = tuple(given.pop(name, None) for name in static_names)
            leaves, structure = jax.tree.flatten(given)
            # Far quicker than jax.typeof. The jitted function makes any finer distinction itself.
            types = tuple((np.shape(leaf), getattr(leaf, "dtype", None)) for leaf in leaves)
            device = default_device()
            key = function, fixed, structure, types, device, _PRECISION.value, SETTINGS.value
            if not is_outermost():  # only an outermost jit may carry options
                return TRACES.get(key, lambda: jitted(None))(*args, **kwargs)

            def make() -> Returning[Result]:
                size = sum(math.prod(shape) for shape, _ in types)
                size = max(size, work(*args, **kwargs) if work else 0, *_stated_work(given))
                effort = (
                    (size > _SMALL_JOB) + (size >= LONG_JOB) if device.platform == "cpu" else None
                )
                return Stored(
                    (call, fixed, effort, _PRECISION.value),
                    lambda: jitted(effort),
                    statics={*static_names, *map(names.index, static_names)},
                )

            return PROGRAMS.get(key, make)(*args, **kwargs)

        return call

    return decorate


def _stated_work(arguments: PyTree) -> list[int]:
    def states(node: object) -> bool:
        return hasattr(type(node), "work")

    return [node.work for node in jax.tree.leaves(arguments, states) if states(node)]


def of_leaves(
    function: Returning[Result], args: PyTree, kwargs: PyTree, is_free: Callable[[object], bool]
) -> tuple[Returning[Result], list[jax.Array]]:
    """Restate a call as a function of some leaves of its arguments; return that, and those leaves.

    JAX's transformations take only arrays, so all other leaves are held fixed.
    """
    leaves, structure = jax.tree.flatten((args, kwargs))
    free = {place: leaf for place, leaf in enumerate(leaves) if is_free(leaf)}

    def call(*arrays: jax.Array) -> Result:
        given = dict(enumerate(leaves)) | dict(zip(free, arrays, strict=True))
        args, kwargs = jax.tree.unflatten(structure, given.values())
        return function(*args, **kwargs)

    return call, list(free.values())


def _on_auto_axes(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Leave it to the compiler to sum over devices, which an Explicit mesh will not do unasked."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        on_arrays, arrays = of_leaves(function, args, kwargs, is_jax_array)
        meshes = [jax.typeof(array).sharding.mesh for array in arrays]
        meshes = [m for m in (*meshes, jax.sharding.get_abstract_mesh()) if m.explicit_axes]
        if not meshes:
            return function(*args, **kwargs)
        with jax.sharding.use_abstract_mesh(meshes[0]):
            whole = jax.sharding.PartitionSpec()
            return jax.sharding.auto_axes(on_arrays, out_sharding=whole)(*arrays)

    return call

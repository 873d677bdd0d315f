"""All that leans on JAX's internals or unstable corners: look here first after an upgrade."""

import copyreg
import functools
import hashlib
import math
import os
import pathlib
import pickle
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.extend
import numpy as np
from jax._src import cache_key, compilation_cache, config, layout, lru_cache
from jax._src.lib import lapack
from jax.experimental import multihost_utils, serialize_executable
from jax.interpreters import ad, batching, mlir

from jaxsel._core.arrays import is_traced
from jaxsel._core.types import PyTree, Result, Returning

# The older code generator compiles twice as fast, and one module a program takes half the memory
# maps. Neither option touches matrix products, but the older generator turns a scatter into a loop
# of tiny operations, which a long job cannot afford.
_LEVEL, _NEW_GENERATOR = "xla_backend_optimization_level", "xla_cpu_use_fusion_emitters"
_CPU_OPTIONS = {_NEW_GENERATOR: False, "xla_cpu_parallel_codegen_split_count": 1}


def is_outermost() -> bool:
    """Tell whether no transformation encloses the caller."""
    current = jax.extend.core.find_top_trace(())
    with jax.core.eval_context():
        return current is jax.extend.core.find_top_trace(())


def default_device() -> jax.Device:  # type: ignore[name-defined]
    """Return the device on which uncommitted arrays are placed."""
    chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen


def _layers(value: object) -> Iterator[Any]:
    """Yield a value, and then what each ``vmap`` or derivative wraps, as far as a ``jit``."""
    yield value
    while isinstance(value, jax.core.Tracer):
        inner = [name for name in ("val", "primal") if hasattr(type(value), name)]
        yield (value := getattr(value, inner[0], None) if inner else None)


def devices_of(value: object) -> set[jax.Device]:  # type: ignore[name-defined]
    """Return the local devices that an array is committed to; none if a ``jit`` hides them."""
    *_, array = _layers(value)
    is_committed = isinstance(array, jax.Array) and array.committed
    return array.sharding.addressable_devices if is_committed else set()


def cpu_options(level: int) -> dict[str, bool | int]:
    """Return the options that compile quickly for a CPU, at an effort of 0, 1 or 2."""
    chosen = {_LEVEL: level, _NEW_GENERATOR: level > 1}
    return {name: chosen.get(name, own) for name, own in _known_options().items()}


@functools.cache
def _known_options() -> dict[str, bool | int]:
    """Leave out each option that this XLA has dropped: one that it does not know fails them all."""
    options = _CPU_OPTIONS | {_LEVEL: 0}
    while True:
        try:
            jax.jit(lambda: 0).lower().compile(compiler_options=options)  # type: ignore[arg-type]
        except jax.errors.JaxRuntimeError as error:
            unknown = [name for name in options if name in str(error)]
            if not unknown:
                raise
            del options[unknown[0]]
        else:
            return options


def use_disk_cache(folder: str) -> None:
    """Keep every compiled program in a folder, although JAX may have looked for one already."""
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)
    compilation_cache.reset_cache()
    compilation_cache._initialize_cache()
    if type(own := compilation_cache._cache) is lru_cache.LRUCache:
        own.__class__ = _MendingCache


class _MendingCache(lru_cache.LRUCache):
    """Replaces an entry that was cut short or damaged. JAX's keeps it, and warns at every use."""

    def get(self, key: str) -> bytes | None:
        entry = super().get(key)
        try:
            return entry if entry and compilation_cache.decompress_executable(entry) else None
        except Exception:  # of whichever library JAX found to compress with
            return None

    def put(self, key: str, value: bytes) -> None:
        pathlib.Path(self.path, key + lru_cache._CACHE_SUFFIX).unlink(missing_ok=True)
        super().put(key, value)


def jit_settings() -> Hashable:
    """Return the settings under which JAX would trace a jitted function anew."""
    return config.trace_context()


def settings_for_a_thread() -> Callable[[], None]:
    """Return a function that gives a new thread what JAX's contexts have set in this one."""
    holders = config.config._value_holders.values()
    local = [(own, own.get_local()) for own in holders if isinstance(own, config.State)]

    def adopt() -> None:
        for own, value in local:
            own.set_local(value)

    return adopt


def compiler_identity(device: jax.Device) -> tuple[object, ...]:  # type: ignore[name-defined]
    """Describe a device, its compiler and JAX's settings, alike in every process that has them."""
    digest = hashlib.sha256()
    cache_key._hash_accelerator_config(digest, np.array([device]))  # a CPU's instruction set too
    settings = [(name, repr(own)) for name, own in sorted(config.config.values.items())]
    flags = [os.environ.get(name) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")]
    settings = [own for own in settings if own[0] != "jax_compilation_cache_dir"]
    return device.id, device.client.platform_version, digest.digest(), settings, flags


def compiled_afresh(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    """Compile past JAX's disk cache: a CPU's program that was loaded loses its code when stored."""
    # That cache cannot be switched off for one call. But it is asked for another kind of key, under
    # which nothing is ever written.
    other_key = config.compilation_cache_include_metadata_in_key
    with other_key(not other_key.value), config.persistent_cache_min_compile_time_secs(math.inf):
        return lowered.compile()


def executable_to_bytes(program: jax.stages.Compiled) -> bytes:
    """Return a compiled program as a pickle."""
    # JAX knows this one object by identity, yet pickles a copy. The types of a loaded program's
    # results would then equal no others, and a loop that is traced on them would fail.
    copyreg.pickle(layout.AutoLayoutSingleton, lambda _: "AutoLayout")
    return pickle.dumps(serialize_executable.serialize(program))


def executable_from(content: bytes) -> jax.stages.Compiled:
    """Load such a pickle on the default device."""
    _link_lapack(device := default_device())
    code, inputs, outputs = pickle.loads(content)
    return serialize_executable.deserialize_and_load(code, inputs, outputs, device.client, [device])


@functools.cache
def _link_lapack(device: jax.Device) -> None:  # type: ignore[name-defined]
    """Have JAX look up LAPACK, as it does only when lowering: a loaded program would crash."""
    if device.platform == "cpu":
        lapack.prepare_lapack_call("potrf_ffi", np.float32)


def with_vmap_rule(
    function: Returning[Result], rule: Returning[Result], *, batched_result: bool
) -> Returning[Result]:
    """Make ``vmap`` call ``rule(which arrays are batched, *arrays)``, batch axes leading."""

    def apply(batch_size: int, batched: list[bool], *arrays: jax.Array) -> tuple[Result, object]:
        result = rule(batched, *arrays)
        return result, jax.tree.map(lambda _: batched_result, result)

    call = jax.custom_batching.custom_vmap(function)
    call.def_vmap(apply)
    return call


def with_batch_size(function: Returning[Result]) -> Returning[Result]:
    """Call ``function(size, *arrays)`` with the number of ``vmap`` elements, even through ``jit``.

    The result has no derivative.
    """

    def rule(batched: list[bool], *arrays: jax.Array) -> Result:
        axes, count = [0 if flag else None for flag in batched], len(arrays[batched.index(True)])

        def together(size: int, *arrays: jax.Array) -> Result:
            return jax.vmap(functools.partial(function, size * count), axes)(*arrays)

        return with_batch_size(together)(*arrays)

    return with_vmap_rule(lambda *arrays: function(1, *arrays), rule, batched_result=True)


def vmap_size(value: PyTree) -> int:
    """Return the size of the ``vmap`` batch that a value is part of; 1 if a ``jit`` hides it."""
    batched = (own for own in _layers(value) if hasattr(type(own), "batch_dim"))
    return math.prod(
        np.shape(own.val)[own.batch_dim] for own in batched if own.batch_dim is not None
    )


def hoist_closure(
    function: Returning[jax.Array], example: jax.Array, known: Sequence[object]
) -> tuple[Returning[jax.Array], tuple[jax.Array, ...]] | None:
    """Return the function with what it closes over as further arguments, and those.

    Return None if it closes over no traced value but the ``known`` ones. Unlike
    ``jax.closure_convert``, this also takes the integers and the values under a ``vmap``.
    """
    program = jax.make_jaxpr(function)(example)
    traced = list(filter(is_traced, program.consts))
    if {*map(id, traced)} <= {*map(id, known)}:
        return None
    if axes := frozenset().union(*map(varying_axes, traced)):
        return _hoist_varying(function, example, axes)
    jaxpr = program.jaxpr

    def closed(argument: jax.Array, *constants: jax.Array) -> jax.Array:
        return jax.core.eval_jaxpr(jaxpr, constants, argument)[0]

    return closed, tuple(program.consts)


def _hoist_varying(
    function: Returning[jax.Array], example: jax.Array, axes: frozenset[str]
) -> tuple[Returning[jax.Array], tuple[jax.Array, ...]]:
    """Hoist within a ``shard_map``, for a kernel that hides what varies between the devices.

    The traced program has that built in, so each input gets its label back on the way in. The
    argument is a device's own: were it shared, its gradient would be summed over the devices.
    """
    program = jax.make_jaxpr(lambda own: function(relabel_varying(own, axes)))(example)
    jaxpr, labels = program.jaxpr, [varying_axes(own) for own in program.consts]

    # Without a checkpoint, a derivative would carry labelled values out into the kernel.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def closed(argument: jax.Array, *constants: jax.Array) -> jax.Array:
        given = list(map(relabel_varying, constants, labels))
        return relabel_varying(jax.core.eval_jaxpr(jaxpr, given, argument)[0], frozenset())

    # The program sums the gradient of a shared value, so the kernel must not take it for one.
    return closed, tuple(relabel_varying(own, axes) for own in program.consts)


def varying_axes(array: jax.Array) -> frozenset[str]:
    """Return the axes of an enclosing ``shard_map`` along which JAX holds an array to vary."""
    return jax.typeof(array).manual_axis_type.varying


def relabel_varying(array: jax.Array, axes: frozenset[str]) -> jax.Array:
    """Change an array's `varying_axes`, and nothing else. JAX's own cast can only add to them."""
    return _relabel().bind(array, axes=axes)


def _relabelled(aval: PyTree, *, axes: frozenset[str]) -> PyTree:
    sharding = aval.sharding.update(mesh=jax.sharding.get_abstract_mesh())  # a constant has none
    return aval.update(
        sharding=sharding, manual_axis_type=aval.manual_axis_type.update(varying=axes)
    )


@functools.cache  # so that only a use inside shard_map adds to JAX's tables of rules
def _relabel() -> jax.extend.core.Primitive:
    def transposed(back: jax.Array, given: PyTree, axes: frozenset[str]) -> list[jax.Array]:
        return [relabel_varying(back, given.aval.manual_axis_type.varying)]

    primitive = jax.extend.core.Primitive("relabel_varying")
    primitive.def_impl(lambda array, axes: array)
    primitive.def_abstract_eval(_relabelled)
    mlir.register_lowering(primitive, lambda _, array, axes: [array])
    batching.defvectorized(primitive)
    ad.deflinear2(primitive, transposed)
    return primitive


def max_over_processes(count: int) -> int:
    """Return the largest of the counts that the processes pass. All of them must call this."""
    return int(multihost_utils.process_allgather(np.int32(count)).max())

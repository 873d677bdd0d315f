"""Running a job on a CPU to learn which programs it calls, and how often their loops turn.

A compiler cannot know the turns of an open loop, nor which way a branch goes. So each of those gets
a name from the place in jaxsel that made it, and in one run also a counter.
"""

import collections
import contextlib
import dataclasses
import itertools
import traceback
import zlib
from collections.abc import Callable
from unittest import mock

import jax
from jax import lax

from jaxsel._core import compiling


@dataclasses.dataclass
class Program:
    make: Callable  # returns the jitted function
    args: tuple  # with shapes in place of the arrays
    kwargs: dict
    calls: int = 0


@dataclasses.dataclass
class Run:
    programs: dict = dataclasses.field(default_factory=dict)
    counts: collections.Counter = dataclasses.field(default_factory=collections.Counter)

    def share(self, site, part):
        """Return how often a loop's body, or a branch, ran each time that its site was reached."""
        return self.counts[site, part] / max(self.counts[site, "reached"], 1)


def _site():
    """Name the calls that led here, from the start of the program."""
    traced = itertools.dropwhile(lambda f: "/jax/" not in f.filename, traceback.extract_stack())
    places = [(frame.filename, frame.lineno) for frame in traced if "/jaxsel/" in frame.filename]
    return f"site{zlib.crc32(repr(places).encode())}"


@contextlib.contextmanager
def named_sites(counts=None):
    """Name every open loop and branch that is traced; given a counter, also count their parts."""
    while_loop, fori_loop, cond, switch = lax.while_loop, lax.fori_loop, lax.cond, lax.switch

    def counted(site, part, function):
        def call(*args):
            if counts is not None:
                jax.debug.callback(lambda: counts.update([(site, part)]))
            return function(*args)

        return call

    def at_site(control, parts):
        site = _site()
        with jax.named_scope(site):
            parts = [counted(site, number, part) for number, part in enumerate(parts)]
            return counted(site, "reached", control)(*parts)

    def forget_traces():
        compiling.PROGRAMS._held.clear()
        compiling.TRACES._held.clear()
        jax.clear_caches()

    patches = {
        "while_loop": lambda test, body, x: at_site(lambda f: while_loop(test, f, x), [body]),
        "fori_loop": lambda a, b, body, x: at_site(lambda f: fori_loop(a, b, f, x), [body]),
        "cond": lambda flag, yes, no, *x: at_site(lambda f, g: cond(flag, g, f, *x), [no, yes]),
        "switch": lambda index, ways, *x: at_site(lambda *f: switch(index, f, *x), ways),
    }
    # JAX's disk cache otherwise ignores the names, and may give a program with earlier ones.
    option = "jax_compilation_cache_include_metadata_in_key"
    earlier = getattr(jax.config, option)
    forget_traces()
    jax.config.update(option, True)
    try:
        with mock.patch.multiple(lax, **patches):
            yield
    finally:
        jax.config.update(option, earlier)
        forget_traces()


def observe(job):
    """Run a job, and return what it called."""
    run, get = Run(), compiling.PROGRAMS.get

    def shape_of(leaf):
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if hasattr(leaf, "nbytes") else leaf

    def recording(key, make):
        def call(*args, **kwargs):
            shapes = jax.tree.map(shape_of, (args, kwargs))
            run.programs.setdefault(key, Program(make, *shapes)).calls += 1
            return get(key, make)(*args, **kwargs)

        return call

    with named_sites(run.counts), mock.patch.object(compiling.PROGRAMS, "get", recording):
        jax.block_until_ready(job())
        jax.effects_barrier()
    return run

"""Jobs that need a process of their own: with four devices, or under a time limit."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from benchmarks.hlo import exchanges
from benchmarks.kernels import KERNELS, problem
from jaxsel import anytime, etana, foba

BATCH = PartitionSpec("batch")


def meshes():
    return {
        "auto": Mesh(np.array(jax.devices()), ("batch",)),
        "explicit": jax.make_mesh((4,), ("batch",)),
    }


def spread(mesh, shared, batch):
    return jax.device_put(
        (shared, batch), (NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, BATCH))
    )


def check(function, shared, batch, ways=("auto", "explicit", "shard_map")):
    """Hold a function of a sharded batch to its answer on one device, and to no traffic."""
    expected = jax.jit(function)(shared, batch)
    for way in ways:
        mesh = meshes().get(way, meshes()["auto"])
        own, arguments = function, spread(mesh, shared, batch)
        if way == "shard_map":
            own = jax.shard_map(
                function, mesh=mesh, in_specs=(PartitionSpec(), BATCH), out_specs=BATCH
            )
        program = jax.jit(own).lower(*arguments).compile()
        assert exchanges(program.as_text()) == [], way
        found = program(*arguments)
        assert len(found.addressable_shards[0].data) == len(found) // 4, way
        np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-8, err_msg=way)


def every_kernel(part):
    """Take the three ways in turn, as each compiles for seconds; with one more argument, all."""
    ways = "auto", "explicit", "shard_map"
    for number, kernel in enumerate(KERNELS):
        if kernel.name.startswith(part):
            X, y, weights = problem(kernel.targets)
            rolled = [np.stack([np.roll(a, k) for k in range(8)]) for a in (y, weights)]

            def answers(X, batch, kernel=kernel):
                def one(targets, own):
                    return kernel.predict(kernel.fit(X, targets, weights=own), X)

                return jax.vmap(one)(*batch)

            print(kernel.name, flush=True)
            check(answers, X, rolled, ways if len(sys.argv) > 3 else [ways[number % 3]])


def signals():
    rng = np.random.default_rng(0)
    D, Y = rng.normal(size=(16, 300)), rng.normal(size=(512, 16))

    def by_vmap(D, Y):
        return jax.vmap(lambda y: anytime.fit(D, y, rule="omp", max_steps=4).coef[-1])(Y)

    def by_codes(D, Y):
        return anytime.sparse_code(D, Y, max_atoms=4, tol=4.0).dense()

    def by_sweeps(_, Y):
        def one(y):
            first = jax.nn.sigmoid(y.reshape(2, 8))
            return etana.backward_sweep(jnp.stack([first, 1 - first], -1), np.arange(8) % 2).loss

        return jax.vmap(one)(Y)

    for function in (by_vmap, by_codes, by_sweeps):
        check(function, D, Y)
    auto, explicit = meshes().values()
    for mesh in (auto, explicit):  # without jit
        found = by_codes(*spread(mesh, D, Y))
        assert len(found.addressable_shards[0].data) == 128
        np.testing.assert_allclose(found, by_codes(D, Y))

    # The gradient in what all devices share is the sum of theirs.
    def gradient(function):
        return jax.jit(jax.grad(lambda D, Y: jnp.square(function(D, Y)).sum()))

    for function in (by_vmap, by_codes):
        expected = gradient(function)(D, Y)
        mapped = jax.shard_map(
            function, mesh=auto, in_specs=(PartitionSpec(), BATCH), out_specs=BATCH
        )
        for own, mesh in [(function, auto), (function, explicit), (mapped, auto)]:
            with jax.set_mesh(mesh):
                np.testing.assert_allclose(gradient(own)(*spread(mesh, D, Y)), expected, atol=1e-8)


def closures():
    """Minimise, within ``shard_map``, a function that closes over shared and own values."""
    rng = np.random.default_rng(0)
    X, Y, scale = rng.normal(size=(12, 5)), rng.normal(size=(4, 12)), rng.uniform(1, 2, size=5)

    def best(X, y):
        def squares(params):
            return jnp.mean(jnp.square(X @ (scale * params) - y[0]))

        return foba.minimize(squares, 5, max_features=2).params[None]

    def total(function):
        def squares(X, Y):
            params = function(X, Y)
            return jnp.square(params).sum(), params

        return jax.jit(jax.grad(squares, (0, 1), has_aux=True))

    mesh = meshes()["auto"]
    mapped = jax.shard_map(best, mesh=mesh, in_specs=(PartitionSpec(), BATCH), out_specs=BATCH)
    found = total(mapped)(*spread(mesh, X, Y))
    supports = [np.flatnonzero(row) for row in np.asarray(found[1])]

    def refits(X, Y):
        fits = [
            jnp.zeros(5).at[own].set(jnp.linalg.pinv((X * scale)[:, own]) @ y)
            for y, own in zip(Y, supports, strict=True)
        ]
        return jnp.stack(fits)

    assert all(len(own) == 2 for own in supports)
    jax.tree.map(
        lambda *both: np.testing.assert_allclose(*both, atol=1e-8), found, total(refits)(X, Y)
    )


def gradient_of_many_fits():
    rng = np.random.default_rng(0)
    D, Y = (rng.normal(size=shape).astype(np.float32) for shape in ((64, 512), (1024, 64)))

    def loss(D, Y):
        def error(y):
            path = anytime.fit(D, y, rule="omp", max_steps=16, route="gram")
            return jnp.square(anytime.predict(path, D) - y).sum()

        return jax.vmap(error)(Y).mean()

    gradient = jax.jit(jax.grad(loss))
    assert all(np.isfinite(gradient(D, Y)).all() for _ in range(4))


if __name__ == "__main__":
    job = globals()[sys.argv[1]]
    if job is not gradient_of_many_fits:
        jax.config.update("jax_num_cpu_devices", 4)
        jax.config.update("jax_enable_x64", True)
    job(*sys.argv[2:3])

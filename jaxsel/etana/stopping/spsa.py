"""Simultaneous perturbation stochastic approximation."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import lax

from jaxsel._core.branching import repeat_while, select
from jaxsel._core.checks import check_count
from jaxsel._core.compiling import full_precision

if TYPE_CHECKING:
    import optax


@full_precision
def spsa(
    fun: Callable[[jax.Array, jax.Array], jax.Array],
    params: jax.Array,
    *,
    key: jax.Array,
    n_iterations: int,
    optimizer: optax.GradientTransformation,
    perturbation: optax.Schedule,
    n_perturbations: int = 1,
    tol: float | None = None,
    arrange: Callable[[jax.Array], jax.Array] | None = None,
) -> jax.Array:
    """Minimise a noisy function from its values alone.

    Each iteration moves all parameters at once by plus or minus a small amount, both ways, and
    takes the difference of the two values as a gradient. Runs under ``jit`` and ``vmap``.

    Parameters
    ----------
    fun : callable
        ``fun(params, key)`` gives a scalar. All evaluations of an iteration get the same key, so
        that they can draw the same rows.
    params : array
        The starting point.
    key : PRNG key
    n_iterations : int, static
    optimizer : optax.GradientTransformation
    perturbation : optax.Schedule
        The size of the move at each iteration.
    n_perturbations : int, static
        The number of directions averaged in an iteration.
    tol : float, optional
        Stop at the first gradient whose norm is below this.
    arrange : callable, optional
        Applied to each iteration's signs, of shape ``(n_perturbations, *params.shape)``. A
        parameter that it gives a 0 is not perturbed, and has no gradient.

    Returns
    -------
    Array with the shape of ``params``

    Examples
    --------
    >>> import optax
    >>> found = spsa(
    ...     lambda x, key: jnp.sum((x - 3) ** 2),
    ...     jnp.zeros(2),
    ...     key=jax.random.key(0),
    ...     n_iterations=100,
    ...     optimizer=optax.sgd(0.1),
    ...     perturbation=optax.constant_schedule(0.1),
    ... )
    >>> [round(x, 3) for x in found.tolist()]
    [3.0, 3.0]
    """
    import optax

    n_iterations = check_count("n_iterations", n_iterations)
    shape = (check_count("n_perturbations", n_perturbations, 1), *jnp.shape(params))

    def iterate(state: tuple) -> tuple:
        t, running, params, memory = state
        sign_key, fun_key = jax.random.split(jax.random.fold_in(key, t))
        signs = jnp.where(jax.random.bits(sign_key, shape, jnp.uint8) & 1, 1, -1)
        signs = signs if arrange is None else arrange(signs)
        size = jnp.asarray(perturbation(t), params.dtype)
        gradient = spsa_gradient(lambda x: fun(x, fun_key), params, signs.astype(size.dtype), size)
        update, new_memory = optimizer.update(gradient, memory, params)
        moved = optax.apply_updates(params, update), new_memory
        if tol is None:
            return t + 1, running, *moved
        goes_on = running & (jnp.sum(gradient**2) >= tol**2)
        return t + 1, goes_on, *select(running, moved, (params, memory))

    params = jnp.asarray(params)
    state = jnp.int32(0), jnp.array(True), params, optimizer.init(params)
    if tol is None:
        return lax.scan(lambda state, _: (iterate(state), None), state, length=n_iterations)[0][2]
    return repeat_while(lambda state: state[1] & (state[0] < n_iterations), iterate, state)[2]


def spsa_gradient(
    fun: Callable[[jax.Array], jax.Array], params: jax.Array, signs: jax.Array, size: jax.Array
) -> jax.Array:
    """Return ``Z (H(theta + b Z) - H(theta - b Z)) / (2 b)``, averaged over the signs Z given.

    References
    ----------
    Spall (1992), IEEE Transactions on Automatic Control 37(3).
    """
    up, down = jax.vmap(fun)(params[None] + size * jnp.concatenate([signs, -signs])).reshape(2, -1)
    return jnp.tensordot(up - down, signs, 1) / (2 * size * len(signs))

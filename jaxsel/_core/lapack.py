"""Factorisations and triangular solves. The package calls LAPACK only through these.

On a CPU, jaxlib 0.10 shares a batched call out among XLA's threads and waits for them. When as
many such calls run at once as there are threads, all wait for ever. So under ``vmap`` a CPU takes
the matrices one at a time, as LAPACK does in any case, and solves small triangles without LAPACK.
Other devices keep the batched call.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxsel._core.batching import over_elements
from jaxsel._core.compiling import full_precision
from jaxsel._core.jax_internals import with_vmap_rule
from jaxsel._core.numerics import with_derivative_of
from jaxsel._core.types import Result, Returning

_SMALL_TRIANGLE = 32


def _one_at_a_time(
    function: Returning[Result], in_lockstep: Returning[Result] | None = None
) -> Returning[Result]:
    """Wrap a function through which no derivative will be taken.

    ``in_lockstep`` does the same without LAPACK, for work too small to be worth a call each.
    """

    def rule(batched: list[bool], *arrays: jax.Array) -> Result:
        element, own = over_elements(wrapped, arrays, batched)
        axes = [0 if flag else None for flag in batched]

        def on_cpu() -> Result:
            if in_lockstep is None:
                return lax.map(element, own)
            return jax.vmap(in_lockstep, axes)(*arrays)

        return lax.platform_dependent(cpu=on_cpu, default=lambda: jax.vmap(function, axes)(*arrays))

    # The lambda hides default arguments, which JAX would take for arrays.
    wrapped = with_vmap_rule(lambda *arrays: function(*arrays), rule, batched_result=True)
    return wrapped


@functools.partial(jax.jit, static_argnames="lower")
@full_precision
def solve_triangular(matrix: jax.Array, b: jax.Array, *, lower: bool = False) -> jax.Array:
    """Solve ``matrix @ x = b`` for a vector or a matrix b, reading only one triangle."""

    def solver(trans: str) -> Returning[jax.Array]:
        solve = functools.partial(jax.scipy.linalg.solve_triangular, lower=lower, trans=trans)

        def substitute(matrix: jax.Array, b: jax.Array) -> jax.Array:
            is_turned = trans == "T"
            return _substitute(matrix if is_turned else matrix.T, b, forward=lower != is_turned)

        is_small = b.size <= _SMALL_TRIANGLE
        return lambda _, b: _one_at_a_time(solve, substitute if is_small else None)(matrix, b)

    triangle = jnp.tril(matrix) if lower else jnp.triu(matrix)
    columns = b.reshape(len(b), -1)
    x = lax.custom_linear_solve(lambda x: triangle @ x, columns, solver("N"), solver("T"))
    return x.reshape(b.shape)


def _substitute(columns: jax.Array, b: jax.Array, *, forward: bool) -> jax.Array:
    """Solve a triangular system, given its columns, by taking each unknown out of the rest."""
    places = jnp.arange(len(b), dtype=jnp.int32)

    def eliminate(x: jax.Array, place: jax.Array) -> tuple[jax.Array, None]:
        column = columns[place]
        known, is_later = x[place] / column[place], places > place if forward else places < place
        x = jnp.where(is_later[:, None], x - column[:, None] * known[None], x)
        return jnp.where((places == place)[:, None], known[None], x), None

    return lax.scan(eliminate, b, places, reverse=not forward)[0]


def cho_solve(lower: jax.Array, b: jax.Array) -> jax.Array:
    """Solve ``L L' x = b``."""
    return solve_triangular(lower.T, solve_triangular(lower, b, lower=True))


def solve_positive(matrix: jax.Array, b: jax.Array) -> jax.Array:
    """Solve a positive definite system."""
    return cho_solve(cholesky(matrix), b)


@jax.custom_jvp
def cholesky(matrix: jax.Array) -> jax.Array:
    """Return L with ``L L' = matrix``, from its lower triangle; NaN unless positive definite."""
    return _one_at_a_time(functools.partial(lax.linalg.cholesky, symmetrize_input=False))(matrix)


@cholesky.defjvp
@full_precision
def _cholesky_change(
    primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """``dL = L Phi(inv(L) dA inv(L'))``; Phi keeps the lower triangle, with half the diagonal.

    Murray (2016), "Differentiation of the Cholesky decomposition", equation 6.
    """
    lower, (change,) = cholesky(*primals), tangents
    half = solve_triangular(lower, (change + change.T) / 2, lower=True)
    inner = solve_triangular(lower, half.T, lower=True)
    return lower, lower @ ((jnp.tril(inner) + jnp.tril(inner, -1)) / 2)


def qr(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return Q and R."""
    known = _one_at_a_time(jnp.linalg.qr)(lax.stop_gradient(matrix))
    return with_derivative_of(jnp.linalg.qr, known, matrix)


def eigh(matrix: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the eigenvalues and eigenvectors of a symmetric matrix, with no derivative."""
    return _one_at_a_time(jnp.linalg.eigh)(lax.stop_gradient(matrix))

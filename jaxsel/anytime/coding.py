"""Sparse coding: the public entry to orthogonal matching pursuit of many signals at once."""

from __future__ import annotations

import dataclasses
import functools
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsel._core.batching import (
    batch_size,
    in_blocks,
    map_in_batches,
    slice_tree,
    stack_over_tiles,
)
from jaxsel._core.checks import (
    as_array,
    check_count,
    check_flag,
    check_mask,
    check_option,
    clip_size,
)
from jaxsel._core.compiling import LONG_JOB, compiled
from jaxsel._core.jax_internals import is_outermost, vmap_size
from jaxsel._core.lapack import cho_solve, cholesky, solve_triangular
from jaxsel._core.memory import require_memory
from jaxsel._core.meshes import kernel, on_own_rows
from jaxsel._core.numerics import set_padded, take_padded, with_derivative_of
from jaxsel._core.pytree import Record, static
from jaxsel._core.shapes import as_floats, require_shape
from jaxsel._core.threads import across_cores, n_threads
from jaxsel._core.tuning import block_sizes, by_device
from jaxsel._core.types import ArrayLike, PyTree, Returning
from jaxsel.anytime.pursuit import Dictionary, Fit, Pursuit

ROUTES = ("auto", "gram", "residuals")
_LARGEST_GRAM = 4096
# A step takes n p multiplications from residuals, in one fast product for many signals, and
# max_atoms p from the Gram matrix, in a slow one for each. So that pays only for long signals.
_LONG_SIGNAL, _ROWS_PER_ATOM = 256, 8


class Codes(Record):
    """Each signal as a sum of a few atoms.

    Attributes
    ----------
    atoms : Array of shape (..., max_atoms)
        Columns of D in order of arrival, padded with -1.
    values : Array of shape (..., max_atoms)
        Their coefficients, padded with 0.
    residual : Array of shape (..., n)
        Each signal less its reconstruction.
    status : Array of shape (...)
        `jaxsel.Status` codes: THRESHOLD where ``tol`` was met, SIZE_REACHED at ``max_atoms``, and
        NO_GAIN where no atom could explain more. With ``positive``, STEP_CAP means that three times
        ``max_atoms`` steps did not settle which atoms stay.
    """

    atoms: jax.Array
    values: jax.Array
    residual: jax.Array
    status: jax.Array
    n_atoms: int = static()

    def dense(self) -> jax.Array:
        """Return the (..., p) coefficients of all atoms."""
        if self.atoms.ndim == 1:
            return _spreader(self.n_atoms)(self.atoms, self.values)
        return on_own_rows(_spreader(self.n_atoms), (self.atoms, self.values), (True, True))


@functools.cache  # one function for each width, so that its program is found again
def _spreader(n_atoms: int) -> Returning[jax.Array]:
    def spread(atoms: jax.Array, values: jax.Array) -> jax.Array:
        return set_padded(jnp.zeros(n_atoms, values.dtype), atoms, values)

    @compiled()
    def spread_all(atoms: jax.Array, values: jax.Array) -> jax.Array:
        return jnp.vectorize(spread, signature="(k),(k)->(p)")(atoms, values)

    return spread_all


@kernel
def sparse_code(
    D: ArrayLike,
    Y: ArrayLike,
    *,
    max_atoms: int,
    tol: ArrayLike | None = None,
    positive: bool = False,
    exclude: ArrayLike | None = None,
    route: str = "auto",
) -> Codes:
    """Write each of many signals as a sum of a few atoms, by orthogonal matching pursuit.

    Nothing is centred. Atoms are compared at unit norm, and their values refer to D as given.
    ``values`` and ``residual`` are differentiable in D and Y, with the atoms held fixed.

    Parameters
    ----------
    D : array of shape (n, p)
        The dictionary, with an atom in each column.
    Y : array of shape (..., n)
        Signals along the last axis, such as (batch, tokens, width). If the first axis is spread
        over devices, each device codes its own.
    max_atoms : int, static
        The most atoms for each signal.
    tol : float or array of shape (...), optional
        A signal is done once the squared norm of its residual is at most this.
    positive : bool, static
        Whether to keep the values positive. They are then the non-negative least-squares fit on
        their atoms, and an atom that would turn negative makes room for another.
    exclude : boolean array of shape (p,) or (..., p), or static indices, optional
        Atoms that may not be used, by any signal or by each. An axis of length 1 is broadcast.
    route : {"auto", "gram", "residuals"}, static
        "residuals" multiplies the residuals by D at every step, and needs no p x p array. "gram"
        forms the Gram matrix, which is quicker for few atoms of long signals. "auto" goes by the
        shapes.

    Returns
    -------
    Codes

    Notes
    -----
    A pursuit also ends where the best correlation is under 16 epsilons of the signal's norm, or
    where the chosen atoms leave under 100 epsilons of the best atom's squared norm.

    References
    ----------
    Pati, Rezaiifar and Krishnaprasad (1993), "Orthogonal matching pursuit". Rubinstein,
    Zibulevsky and Elad (2008), on batches. Lawson and Hanson (1974), chapter 23, for ``positive``.

    Examples
    --------
    >>> import numpy as np
    >>> codes = sparse_code(np.eye(3), np.array([[0.0, 2, -5], [1, 0, 0]]), max_atoms=2)
    >>> codes.atoms.tolist(), codes.values.tolist()
    ([[2, 1], [0, -1]], [[-5.0, 2.0], [1.0, 0.0]])
    """
    check_option("route", route, ROUTES)
    D = as_floats(D, "D")
    Y = as_floats(Y, "Y", D.dtype)
    require_shape("D", D, (None, None), "shape (n, atoms), with an atom in each column")
    n, p = D.shape
    leading = (None,) * max(Y.ndim - 1, 0)
    require_shape("Y", Y, (*leading, n), f"shape (signals, {n}), with a signal in each row")
    if not (D.size and Y.size):
        raise ValueError(f"D and Y may not be empty, but have the shapes {D.shape} and {Y.shape}.")
    size = clip_size("max_atoms", check_count("max_atoms", max_atoms, 1), p, "atoms")
    limits, positive = _check_tol(0 if tol is None else tol, Y), check_flag("positive", positive)
    if route == "auto":
        is_repaid = p <= min(Y.size // n * vmap_size(Y) // vmap_size(D) * size, _LARGEST_GRAM)
        is_long = n >= max(_LONG_SIGNAL, _ROWS_PER_ATOM * size)
        route = "gram" if is_repaid and is_long else "residuals"
    if route == "gram":
        require_memory(p * p, D.dtype, f"The Gram matrix of {p} atoms", "use route='residuals'")
    coder = _Coder(size, positive, with_gram=route == "gram", has_tol=tol is not None)
    for_all, for_each = _check_exclude(exclude, Y, p)
    if Y.ndim == 1:
        return coder(D, for_all, Y, limits)
    arrays = D, for_all, Y, limits, *for_each
    return on_own_rows(coder, arrays, (False, False, *[True] * len(arrays[2:])))


def _check_tol(tol: ArrayLike, Y: jax.Array) -> jax.Array:
    """Return a tolerance for each signal."""
    limit = tol.astype(Y.dtype) if isinstance(tol, jax.Array) else as_array(tol, Y.dtype, "tol")
    shape = Y.shape[:-1]
    require_shape("tol", limit, shape if limit.ndim else (), "a number, or one for each signal")
    if not isinstance(limit, np.ndarray):
        return jnp.broadcast_to(limit, shape)
    if not (limit >= 0).all():
        raise ValueError("tol must be non-negative.")
    return as_floats(np.broadcast_to(limit, shape), "tol", Y.dtype)


def _check_exclude(exclude: Any, Y: jax.Array, p: int) -> tuple[jax.Array, list[jax.Array]]:
    """Return the mask for all signals, which may be empty, and that for each if there is one."""
    none = jax.device_put(np.zeros(0, bool))
    if exclude is None:
        return none, []
    mask = exclude if isinstance(exclude, jax.Array | range | set) else np.asarray(exclude)
    if np.ndim(mask) <= 1:  # type: ignore[arg-type]
        return jax.device_put(check_mask("exclude", exclude, p)), []
    assert not isinstance(mask, range | set)
    shape = (*Y.shape[:-1], p)
    fits = all(own in (1, full) for own, full in zip(mask.shape, shape, strict=False))
    if mask.dtype != bool or mask.ndim != Y.ndim or mask.shape[-1] != p or not fits:
        raise ValueError(
            f"exclude must be a boolean mask of shape {(p,)} or {shape}, where a leading axis "
            f"may have length 1; not {mask.dtype} of shape {mask.shape}."
        )
    return none, [jnp.broadcast_to(mask, shape)]


@dataclasses.dataclass(frozen=True)
class _Coder:
    """The static options, as a function of the arrays on one device."""

    size: int
    positive: bool
    with_gram: bool
    has_tol: bool

    def __call__(self, D: jax.Array, exclude: jax.Array, *signals: jax.Array) -> Codes:
        """Code Y, given with its tolerances and any masks."""
        # The steps on a small dictionary are too short for XLA to share out among the cores.
        Y = signals[0]
        is_worth_it = is_outermost() and Y.ndim > 1 and D.shape[1] * Y.size * self.size >= LONG_JOB
        threads = min(n_threads(self.size * D.nbytes // 8), len(Y)) if is_worth_it else 1
        if threads == 1:
            return _sparse_code(D, exclude, signals, self)
        parts = _dealt(signals, threads)
        codes = across_cores(lambda own: _sparse_code(D, exclude, own, self), parts, threads)
        return _joined(list(codes), len(Y))


@compiled("count")
def _dealt(arrays: PyTree, count: int) -> list[PyTree]:
    """Cut the leading axis into equal parts, filling up the last with zeros."""
    blocks = jax.tree.map(lambda own: in_blocks(own, -(-len(own) // count)), arrays)
    return [jax.tree.map(operator.itemgetter(i), blocks) for i in range(len(blocks[0]))]


@compiled("length")
def _joined(parts: list[Codes], length: int) -> Codes:
    return jax.tree.map(lambda *own: jnp.concatenate(own)[:length], *parts)


@compiled("coder", work=lambda D, _, signals, coder: 4 * D.shape[1] * signals[0].size * coder.size)
def _sparse_code(
    D: jax.Array, exclude: jax.Array, signals: tuple[jax.Array, ...], coder: _Coder
) -> Codes:
    leading = signals[0].shape[:-1]
    Y, limits, *masks = (own.reshape(-1, *own.shape[len(leading) :]) for own in signals)
    pursuit = Pursuit(
        dictionary=Dictionary.of(lax.stop_gradient(D), with_gram=coder.with_gram),
        exclude=exclude if exclude.size else None,
        size=coder.size,
        positive=coder.positive,
        has_tol=coder.has_tol,
    )
    # Without a Gram matrix, each step reads all of D, which enough signals must share.
    fewest_signals = 1 if coder.with_gram else by_device(cpu=128, accelerator=1024)
    most = block_sizes().batch_elements // fewest_signals
    given = lax.stop_gradient((Y, limits, masks[0] if masks else None))

    def code(start: jax.Array, count: int) -> tuple[Fit, jax.Array, jax.Array, jax.Array]:
        # Far more signals can share their first product than have room for their factors.
        signals = jax.vmap(pursuit.read)(*slice_tree(given, start, count))
        return map_in_batches(pursuit.code, signals, item_size=min(pursuit.state_size, most))

    together = batch_size(pursuit.front + len(D))
    fit, values, residual, status = stack_over_tiles(code, len(Y), size=together)
    values, residual = with_derivative_of(_refit, (values, residual), D, Y, fit)
    codes = Codes(
        atoms=fit.atoms, values=values, residual=residual, status=status, n_atoms=D.shape[1]
    )
    return jax.tree.map(lambda own: own.reshape((*leading, *own.shape[1:])), codes)


def _refit(D: jax.Array, Y: jax.Array, fits: Fit) -> tuple[jax.Array, jax.Array]:
    """Return the least-squares values on given atoms, and the residuals.

    Any fixed change of basis gives the same function. The pursuit's own makes the atoms nearly
    orthonormal, so their Gram matrix neither overflows nor is singular to within rounding.
    """

    def one(own: tuple[jax.Array, Fit]) -> tuple[jax.Array, jax.Array]:
        y, fit = own
        chosen = take_padded(D, fit.atoms, axis=1).T * fit.inverse_norm[:, None]
        basis = solve_triangular(fit.triangle.T, chosen, lower=True)
        gram = basis @ basis.T + jnp.diag((fit.atoms < 0).astype(D.dtype))
        along = cho_solve(cholesky(gram), basis @ y)
        return solve_triangular(fit.triangle, along) * fit.inverse_norm, y - along @ basis

    return map_in_batches(one, (Y, lax.stop_gradient(fits)), item_size=fits.atoms.shape[1] * len(D))

"""The result of a boosting run, and prediction from it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsel._core.arrays import is_traced
from jaxsel._core.batching import in_blocks, map_in_batches, sum_over_tiles
from jaxsel._core.checks import as_array
from jaxsel._core.compiling import compiled, full_precision
from jaxsel._core.meshes import kernel
from jaxsel._core.numerics import set_padded, take_padded
from jaxsel._core.pytree import static
from jaxsel._core.sizes import resize
from jaxsel._core.tuning import block_sizes
from jaxsel._core.types import Array, ArrayLike
from jaxsel._data.matrix import Matrix, MatrixLike, as_matrix, check_width
from jaxsel._models.boosted import Ensemble
from jaxsel._models.terms import Lines, Terms
from jaxsel.boosting.learner import take_terms

_NEVER = np.iinfo(np.int32).max
_LONGEST_SUM = 64  # the most steps in a running sum, which is a product with a triangular matrix
_ONE_FOR_EACH_MODEL = ("df", "rss", "criterion", "centred_intercept")

Result = TypeVar("Result")


class Path(Ensemble):
    """Every step of a boosting run.

    Arrays of length ``steps + 1`` start with the model before any step, and repeat the last model
    past ``n_steps``. If y had several columns, every array has a leading axis over them.

    Attributes
    ----------
    order : Array of shape (steps,)
        Each step's candidate, padded with -1. For the linear and spline learners this is a
        column; `columns` gives the columns for any learner.
    n_steps : Array of shape ()
    best_step : Array of shape ()
        The first step with the least criterion, or the last one if there was no criterion.
    status : Array of shape ()
        A `jaxsel.Status` code; ``STEP_CAP`` if the criterion was still falling at the last step
        that was allowed.
    df : Array of shape (steps + 1,)
        The trace of the boosting operator.
    rss : Array of shape (steps + 1,)
    criterion : Array of shape (steps + 1,)
        Infinity where it is undefined.
    sparse : boolean Array of shape ()
        Whether the run is SparseL2Boost's.
    """

    order: jax.Array
    n_steps: jax.Array
    best_step: jax.Array
    status: jax.Array
    df: jax.Array
    rss: jax.Array
    criterion: jax.Array
    sparse: jax.Array
    n_features: int = static()
    binary: bool = static()

    @property
    def columns(self) -> jax.Array:
        """The columns of each step, of shape (steps, 1) or, for pairs, (steps, 2)."""
        return self._each(lambda path: take_padded(path.terms.columns, path.slots, fill=-1))

    @property
    def is_linear(self) -> bool:
        """Whether the learner is the linear one, which alone has `coefficients`."""
        return isinstance(self.terms, Lines)

    def support(self, step: ArrayLike | None = None) -> jax.Array:
        """Return the (p,) mask of columns in use at a step, by default the best."""
        return _support(self, self._checked(step))

    def coefficients(self, step: ArrayLike | None = None) -> jax.Array:
        """Return the linear learner's (p,) coefficients on the scale of X, by default the best."""
        return self.coefficients_and_intercept(step)[0]

    def intercept_at(self, step: ArrayLike | None = None) -> jax.Array:
        """Return the intercept that goes with `coefficients` at the same step."""
        return self.coefficients_and_intercept(step)[1]

    def coefficients_and_intercept(
        self, step: ArrayLike | None = None
    ) -> tuple[jax.Array, jax.Array]:
        """Return `coefficients` and `intercept_at` from one pass over the steps."""
        if not self.is_linear:
            raise ValueError(
                "only the linear learner has coefficients; use effects for the others."
            )
        return _coefficients(self, self._checked(step))

    def effects(self, X: MatrixLike, step: ArrayLike | None = None) -> tuple[jax.Array, jax.Array]:
        """Return each term's share of the prediction at a step, by default the best.

        Returns
        -------
        columns : Array of shape (k, 1) or (k, 2)
            The columns of each term; -1 for terms not in use. Each cut of a stump is a term,
            and so is the line of each column that is always in.
        effects : Array of shape (k, m)
            With a constant, they add up to the prediction for the m rows of X.
        """
        return _effects(self, check_width(as_matrix(X), self.n_features), self._checked(step))

    def step_at(self, step: ArrayLike) -> jax.Array:
        """Return the step that stands for each requested one, which may lie past the end."""
        return jnp.minimum(jnp.asarray(step).astype(jnp.int32), jnp.max(self.n_steps))

    def mean_losses(self, X: MatrixLike, y: ArrayLike, weights: jax.Array) -> jax.Array:
        """Return half the weighted mean squared error of every step on other rows."""
        matrix = as_matrix(X)

        def squared(fit: jax.Array, y: jax.Array) -> jax.Array:
            return jnp.square((jnp.clip(fit, 0, 1) if self.binary else fit) - y) / 2

        def of(path: Path, y: jax.Array) -> jax.Array:
            return staged_losses(path, squared, matrix, y, weights / weights.sum())

        Y = jnp.asarray(y, self.rss.dtype).T
        return of(self, Y) if self.order.ndim == 1 else jax.vmap(of)(self, Y).sum(axis=0)

    def first_selected(self, count: int) -> jax.Array:
        """Return the mask of the first few columns to enter, and of those that are always in."""
        arrival = self._each(_arrival).reshape(-1, self.n_features).min(axis=0)
        optional = jnp.where(arrival > 0, arrival, _NEVER)
        first = jnp.argsort(optional, stable=True)[:count]
        return set_padded(arrival == 0, jnp.where(optional[first] < _NEVER, first, -1), True)

    def _step_or_best(self, step: jax.Array | None) -> jax.Array:
        return self.best_step if step is None else step

    def _each(self, function: Callable[[Path], Result]) -> Result:
        """Apply a function to the path of every target."""
        if self.order.ndim == 1:
            return function(self)
        return jax.vmap(lambda path: path._each(function))(self)

    def _checked(self, step: ArrayLike | None, most_axes: int = 0) -> jax.Array | None:
        if step is None:
            return None
        steps, last = as_array(step), self.order.shape[-1]
        if steps.dtype.kind not in "iu" or steps.ndim > most_axes:
            raise ValueError(f"step must be an integer or None, not {step!r}.")
        if not is_traced(steps) and not np.all((steps >= 0) & (steps <= last)):
            raise ValueError(f"step must be from 0 to {last}, not {step}.")
        return steps.astype(np.int32)


@kernel
def predict(path: Path, X: MatrixLike, *, step: ArrayLike | None = None) -> jax.Array:
    """Predict with the model at a step. Differentiable in the path and X.

    Columns that the model does not use are ignored, whatever they hold.

    Parameters
    ----------
    path : Path
    X : array of shape (m, p)
    step : int or integer array of shape (s,), optional
        By default the best step. A traced step that is out of range gives NaN.

    Returns
    -------
    Array of shape (s, m, t)
        Without the axes that ``step`` and y lacked. After a binary fit these are probabilities,
        not yet clipped to [0, 1].
    """
    matrix = check_width(as_matrix(X), path.n_features)
    return _predict(path, matrix, path._checked(step, most_axes=1))


@compiled()
def _predict(path: Path, matrix: Matrix, step: jax.Array | None) -> jax.Array:
    def one(path: Path) -> jax.Array:
        wanted = path._step_or_best(step)
        steps = jnp.atleast_1d(wanted)
        coef = jax.vmap(path.coef_at, out_axes=1)(steps)

        def total(counted: jax.Array, terms: Terms, x: jax.Array, coef: jax.Array) -> jax.Array:
            return terms.total(x.swapaxes(0, 1), (coef * counted[:, None, None]).swapaxes(0, 1))

        x = _values(path, matrix, path.columns_at(steps.max())).swapaxes(0, 1)
        ones = jnp.ones(len(coef), coef.dtype)
        fit = sum_over_tiles(total, ones, path.terms, x, coef, size=_terms_at_a_time(path, matrix))
        always = _always_effects(path, matrix).sum(axis=1)
        fit += always[None] + path.centred_intercept[steps][:, None]
        valid = (steps >= 0) & (steps < len(path.centred_intercept))
        return jnp.where(valid[:, None], fit, jnp.nan).reshape(*wanted.shape, -1)

    fits = path._each(one)
    return fits if path.order.ndim == 1 else jnp.moveaxis(fits, 0, -1)


@full_precision
def staged_losses(
    path: Ensemble,
    loss: Callable[[jax.Array, jax.Array], jax.Array],
    matrix: Matrix,
    y: jax.Array,
    weights: jax.Array,
) -> jax.Array:
    """Return the weighted sum of ``loss(fit, y)`` over the rows at every step."""
    values = _values(path, matrix, path.terms.columns)
    n_models = len(path.centred_intercept)
    size = min(_terms_at_a_time(path, matrix), n_models, _LONGEST_SUM)

    def advance(fit: jax.Array, block: tuple[jax.Array, ...]) -> tuple[jax.Array, jax.Array]:
        slots, increments, intercept = block
        x = take_padded(values, slots, axis=1)
        steps = take_terms(path.terms, slots).effects(x, increments)
        fits = fit[:, None] + steps @ np.tri(size, dtype=fit.dtype).T
        losses = loss(fits + intercept[None], y[:, None])
        return fits[:, -1], weights @ jnp.where(weights[:, None] > 0, losses, 0)

    # Model 0 comes from a step that adds nothing.
    blocks = (
        in_blocks(jnp.pad(path.slots, (1, 0), constant_values=-1), size, -1),
        in_blocks(jnp.pad(path.increments, ((1, 0), (0, 0))), size),
        in_blocks(path.centred_intercept, size),
    )
    first = _always_effects(path, matrix).sum(axis=1)
    return lax.scan(advance, first, blocks)[1].ravel()[:n_models]


def stacked(paths: list[Path]) -> Path:
    """Give the paths of several targets a leading axis, the shorter ones padded to the longest."""
    longest = max(paths, key=lambda path: len(path.order))
    return _stack([_padded_like(longest, path) for path in paths])


def _padded_like(longest: Path, path: Path) -> Path:
    """Pad a path to the lengths of another, on the host so that nothing compiles."""
    if len(path.order) == len(longest.order):
        return path

    def padded(values: Array, like: Array, fill: int = 0) -> Array:
        return resize(values, len(like), fill=fill) if values.ndim else values

    def repeating_last(values: Array) -> np.ndarray:
        return np.take(np.asarray(values), np.arange(len(longest.df)), mode="clip")

    longer = jax.tree.map(padded, path, longest)
    columns = padded(path.terms.columns, longest.terms.columns, -1)
    return longer.replace(
        order=padded(path.order, longest.order, -1),
        slots=padded(path.slots, longest.slots, -1),
        terms=longer.terms.replace(columns=columns),
        **{name: repeating_last(getattr(path, name)) for name in _ONE_FOR_EACH_MODEL},
    )


@compiled()
def _stack(paths: list[Path]) -> Path:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *paths)


def _terms_at_a_time(path: Ensemble, matrix: Matrix) -> int:
    """Return how many terms to evaluate at a time. Rows are never split: they may be sharded."""
    n_features = path.increments.shape[1]
    fewest = _LONGEST_SUM // 4 if n_features == 1 else 1
    return max(block_sizes().tile_elements // (matrix.shape[0] * n_features), fewest)


def _values(path: Ensemble, matrix: Matrix, columns: jax.Array) -> jax.Array:
    """Return the (m, k, 1 or 2) values of the columns of k terms, in the path's dtype."""
    shape, dtype = (matrix.shape[0], *columns.shape), path.increments.dtype
    if not columns.size:
        return jnp.zeros(shape, dtype)
    return matrix.take(columns.ravel()).astype(dtype).reshape(shape)


def _always_effects(path: Ensemble, matrix: Matrix) -> jax.Array:
    x = _values(path, matrix, path.always.columns)
    return path.always.effects(x, path.always_coef[:, None])


def _arrival(path: Path) -> jax.Array:
    """Return the step at which each column enters."""
    steps = jnp.arange(1, len(path.slots) + 1, dtype=jnp.int32)[:, None]
    arrival = jnp.full(path.n_features, _NEVER, jnp.int32)
    arrival = arrival.at[path.columns].min(steps, mode="drop", wrap_negative_indices=False)
    return set_padded(arrival, path.always.columns[:, 0], 0)


@compiled()
def _support(path: Path, step: jax.Array | None) -> jax.Array:
    return path._each(lambda path: _arrival(path) <= path._step_or_best(step))


@compiled()
def _coefficients(path: Path, step: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    return path._each(lambda path: path.line_at(path._step_or_best(step), path.n_features))


@compiled()
def _effects(path: Path, matrix: Matrix, step: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    def one(path: Path) -> tuple[jax.Array, jax.Array]:
        at = path._step_or_best(step)
        columns, coef = path.columns_at(at), path.coef_at(at)

        def effect(item: tuple[Terms, jax.Array, jax.Array]) -> jax.Array:
            term, values, coef = item
            terms = jax.tree.map(lambda leaf: leaf[None], term)
            return terms.total(values[:, None], coef[None, None])[0]

        values = _values(path, matrix, columns).swapaxes(0, 1)
        item_size = matrix.shape[0] * coef.shape[1]
        effects = map_in_batches(effect, (path.terms, values, coef), item_size=item_size)
        always = jnp.pad(
            path.always.columns, ((0, 0), (0, columns.shape[1] - 1)), constant_values=-1
        )
        return jnp.vstack([always, columns]), jnp.vstack([_always_effects(path, matrix).T, effects])

    return path._each(one)

"""Orthogonal matching pursuit of one signal, written so that a ``vmap`` of it shares the products.

Each step adds the atom that is most correlated with the residual, and refits all values.

A `PartialCholesky` updates whatever columns it carries. Here it also carries the n coordinate axes:
along them its rows are an orthonormal basis Q of the chosen atoms, and its correlations are the
residual itself, which so keeps the digits that ``|y|^2 - |Q y|^2`` would lose. In front of the
axes come either all p atoms, whose correlations then need no further product, or only one slot for
each chosen atom.
"""

from typing import Self

import jax
import jax.numpy as jnp

from jaxsel._core.arrays import epsilon
from jaxsel._core.batching import map_over_tiles
from jaxsel._core.branching import first_status, repeat, repeat_while
from jaxsel._core.lapack import cho_solve
from jaxsel._core.numerics import resolution, safe_divide, set_padded, take_padded
from jaxsel._core.products import column_squares, transposed
from jaxsel._core.pytree import Record, static
from jaxsel._core.status import Status
from jaxsel._core.tuning import block_sizes, by_device
from jaxsel.linalg.cholesky import PartialCholesky, cholesky_add, cholesky_remove, cholesky_start
from jaxsel.linalg.scores import first_best

_SMALL_DICTIONARY = 2**23  # numbers, which are worth a copy
_LEAST_TILES = 16  # so that a tile's copies stay well below the size of a larger one
_STEPS_PER_ATOM = 3  # Lawson and Hanson's cap, where atoms can leave again


class Dictionary(Record):
    """Atoms that are compared at unit norm. A large D is read in place."""

    D: jax.Array  # (n, p)
    inverse_norm: jax.Array  # (p,) 0 for an atom of zeros
    atoms: jax.Array | None  # (p, n) at unit norm: a copy, from which an atom is quicker to read
    gram: jax.Array | None
    is_finite: jax.Array

    @classmethod
    def of(cls, D: jax.Array, *, with_gram: bool) -> Self:
        """Measure the columns of (n, p) D."""

        def inverse_norms(tile: jax.Array) -> jax.Array:
            largest = jnp.abs(tile).max(axis=0)  # taken out first, so that no square overflows
            norms = jnp.sqrt(column_squares(safe_divide(tile, largest[None])))
            return safe_divide(safe_divide(1, norms), largest)

        size = min(
            block_sizes().tile_elements, max(D.size, _SMALL_DICTIONARY) // _LEAST_TILES
        ) // len(D)
        inverse, atoms = map_over_tiles(inverse_norms, D, size=size), None
        if with_gram or D.size <= _SMALL_DICTIONARY:
            atoms = transposed(D * inverse[None])
        return cls(
            D=D,
            inverse_norm=inverse,
            atoms=atoms,
            gram=atoms @ atoms.T if with_gram and atoms is not None else None,
            is_finite=jnp.isfinite(inverse).all(),
        )

    def take(self, atoms: jax.Array) -> jax.Array:
        """Return (k, n) atoms of unit norm, with zeros for the padding -1."""
        if self.atoms is not None:
            return take_padded(self.atoms, atoms)
        return take_padded(self.D, atoms, axis=1).T * take_padded(self.inverse_norm, atoms)[:, None]

    def correlate(self, vector: jax.Array) -> jax.Array:
        """Return a vector's products with all atoms at unit norm."""
        if self.atoms is not None:
            return vector @ self.atoms.T
        return (vector @ self.D) * self.inverse_norm


class Signal(Record):
    """A signal and its tolerance, in the ``unit`` of its largest entry."""

    y: jax.Array
    unit: jax.Array
    tol: jax.Array
    floor: jax.Array  # of a correlation that is more than rounding
    front: jax.Array  # its correlations with the columns in front of the coordinate axes
    exclude: jax.Array | None  # the mask of atoms that it may not use


class State(Record):
    """Where one signal stands."""

    factor: PartialCholesky
    atom_in: jax.Array | None  # (size,) the atom in each slot, if there is no Gram matrix
    feasible: jax.Array  # (size,) the latest values with none below 0, if they must be positive
    n_steps: jax.Array
    status: jax.Array


class Fit(Record):
    """A signal's atoms, and the factor with which to solve on them."""

    atoms: jax.Array  # (size,) padded with -1
    inverse_norm: jax.Array  # (size,)
    triangle: jax.Array  # (size, size) R, where R'R is their Gram matrix at unit norm


class Pursuit(Record):
    """A dictionary, and the options that all signals share."""

    dictionary: Dictionary
    exclude: jax.Array | None  # the mask of atoms that no signal may use
    size: int = static()
    positive: bool = static()
    has_tol: bool = static()

    @property
    def front(self) -> int:
        """How many columns the factor carries in front of the coordinate axes."""
        return self.size if self.dictionary.gram is None else self.dictionary.D.shape[1]

    @property
    def state_size(self) -> int:
        """How many numbers the pursuit of one signal works on."""
        n, p = self.dictionary.D.shape
        return self.size * (self.front + n) + p

    def read(self, y: jax.Array, tol: jax.Array, exclude: jax.Array | None) -> Signal:
        """Scale a signal, and take its products with the atoms if the factor is to carry those."""
        largest = jnp.abs(y).max()
        unit = jnp.where(largest > 0, largest, 1)
        y, has_gram = y / unit, self.dictionary.gram is not None
        front = self.dictionary.correlate(y) if has_gram else jnp.zeros(self.size, y.dtype)
        floor = resolution(y) * jnp.linalg.norm(y)
        return Signal(
            y=y, unit=unit, tol=tol / unit / unit, floor=floor, front=front, exclude=exclude
        )

    def code(self, signal: Signal) -> tuple[Fit, jax.Array, jax.Array, jax.Array]:
        """Return a signal's atoms, their values, the residual and a status."""
        y, unit, tol = signal.y, signal.unit, signal.tol

        def step(state: State) -> State:
            state = self._add(state, signal)
            return self._checked(self._make_feasible(state) if self.positive else state, tol)

        length = min(self.size, by_device(cpu=2, accelerator=16))  # steps between checks
        state = repeat_while(
            lambda state: state.status == Status.RUNNING,
            lambda state: repeat(step, state, length),
            self._checked(self._start(signal), tol),
        )
        atoms, values = self._atoms(state), state.factor.coefficients()[:, 0]
        chosen = self.dictionary.take(atoms)
        # One round of iterative refinement restores what the normal equations lose.
        values += cho_solve(state.factor.triangle.T, chosen @ (y - values @ chosen))
        values = values.clip(min=0) if self.positive else values
        inverse_norm = take_padded(self.dictionary.inverse_norm, atoms)
        fit = Fit(atoms=atoms, inverse_norm=inverse_norm, triangle=state.factor.triangle)
        return fit, values * (unit * inverse_norm), (y - values @ chosen) * unit, state.status

    def _start(self, signal: Signal) -> State:
        y, has_gram = signal.y, self.dictionary.gram is not None
        correlation = jnp.concatenate([signal.front, y])
        return State(
            factor=cholesky_start(
                correlation[None], jnp.ones_like(correlation), capacity=self.size
            ),
            atom_in=None if has_gram else jnp.full(self.size, -1, jnp.int32),
            feasible=jnp.zeros(self.size, y.dtype),
            n_steps=jnp.int32(0),
            status=first_status(
                (~(self.dictionary.is_finite & jnp.isfinite(y).all()), Status.NON_FINITE),
                (~(signal.tol >= 0), Status.INVALID_INPUT),
                otherwise=Status.RUNNING,
            ),
        )

    def _atoms(self, state: State) -> jax.Array:
        columns = state.factor.columns
        return columns if state.atom_in is None else take_padded(state.atom_in, columns, fill=-1)

    def _checked(self, state: State, tol: jax.Array) -> State:
        residual = state.factor.correlation[0, self.front :]
        status = first_status(
            (state.status != Status.RUNNING, state.status),
            (self.has_tol and residual @ residual <= tol, Status.THRESHOLD),
            (state.factor.rank == self.size, Status.SIZE_REACHED),
            (state.n_steps == _STEPS_PER_ATOM * self.size, Status.STEP_CAP),
            otherwise=Status.RUNNING,
        )
        return state.replace(status=status)

    def _add(self, state: State, signal: Signal) -> State:
        """Add the best atom, or end the pursuit if it explains nothing."""
        factor, gram, front = state.factor, self.dictionary.gram, self.front
        known, residual = jnp.split(factor.correlation[0], [front])
        correlation = self.dictionary.correlate(residual) if gram is None else known
        score = correlation if self.positive else jnp.abs(correlation)
        eligible = score > signal.floor
        for barred in (self.exclude, signal.exclude):
            eligible = eligible if barred is None else eligible & ~barred
        pick = first_best(score, 4 * epsilon(score) * jnp.abs(score), eligible)
        atom, running = self.dictionary.take(pick[None])[0], state.status == Status.RUNNING
        if gram is None:  # the atom takes a free slot, whose column of the factor is Q d
            column = jnp.argmax(set_padded(jnp.ones(front, bool), factor.columns, False))
            along = factor.rows @ jnp.pad(atom, (front, 0))
            # A full factor has no free slot, and must stay as it is.
            along = jnp.where(running, along, factor.rows[:, column])
            factor = factor.replace(rows=factor.rows.at[:, column].set(along))
            products = jax.nn.one_hot(column, front, dtype=atom.dtype)
        else:
            column, products = pick, gram[pick]
        column = jnp.where(running & (pick >= 0), column, -1).astype(jnp.int32)
        own = (atom * residual) @ jnp.ones_like(atom)  # which a batch takes in one product
        factor = factor.replace(correlation=set_padded(factor.correlation[0], column, own)[None])
        # Rounding can make an atom look independent of n others, which already span everything.
        factor, added, _ = cholesky_add(
            factor,
            column[None],
            jnp.concatenate([products, atom])[None],
            max_rank=jnp.int32(len(atom)),
        )
        return state.replace(
            factor=factor,
            atom_in=None if state.atom_in is None else set_padded(state.atom_in, column, pick),
            n_steps=state.n_steps + added[0],
            status=first_status((running & ~added[0], Status.NO_GAIN), otherwise=state.status),
        )

    def _make_feasible(self, state: State) -> State:
        """Run Lawson and Hanson's inner loop, until the least-squares values z are all positive.

        From the last feasible values x, go towards z until one reaches 0, and drop its atom.
        """

        def blocked(turn: tuple[PartialCholesky, jax.Array, jax.Array]) -> jax.Array:
            return (turn[0].columns >= 0) & (turn[2] <= 0)

        def drop(turn: tuple[PartialCholesky, jax.Array, jax.Array]) -> tuple:
            (factor, x, z), negative = turn, blocked(turn)
            reach = jnp.where(negative, safe_divide(x, x - z), 1)
            leaves = negative & (reach == reach.min())
            x = jnp.where(leaves, 0, x + reach.min() * (z - x))
            factor = cholesky_remove(factor, leaves)
            stays_first = jnp.argsort(leaves, stable=True)
            return factor, x[stays_first], factor.coefficients()[:, 0]

        start = state.factor, state.feasible, state.factor.coefficients()[:, 0]
        factor, _, z = repeat_while(lambda turn: blocked(turn).any(), drop, start)
        return state.replace(factor=factor, feasible=z)

"""Predicting with the model at any step of a boosting run."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxsel._core.arrays import namespace
from jaxsel._core.checks import check_count
from jaxsel._core.pytree import Record
from jaxsel._core.types import Array
from jaxsel._models.boosted import Ensemble, Links, nearest_probabilities
from jaxsel._models.linear import likeliest, probabilities
from jaxsel._models.loops import map_arrays, over_rows
from jaxsel._models.terms import Lines, Terms
from jaxsel.serving.predictor import Ordered, beside
from jaxsel.tables.types import Codes, Label, Resident, TableLike

if TYPE_CHECKING:
    from jaxsel import boosting

_MOST_STAGES, _MOST_FITS = 32, 2**24  # that share one pass over the rows


class _Sum(Record):
    """Some terms, with their (s, k, f) coefficients in s models."""

    terms: Terms
    coef: Array

    def inputs(self, values: Array) -> Array:
        """Return each term's columns of the values; half a pair has zeros for its other half."""
        columns = self.terms.columns
        x = values[:, columns]
        return x if columns.shape[1] == 1 else namespace(x).where(columns[None] >= 0, x, 0)


class _Models(Record):
    """The models of t runs at s steps, on the few columns that they use."""

    sums: tuple[tuple[_Sum, ...], ...]  # of each run
    intercepts: Array  # (s, t)
    links: Array | None  # see `Links`

    @property
    def widest(self) -> int:
        """The most features that one of the sums has for a row."""
        return max((own.coef[0].size for run in self.sums for own in run), default=1)


def _scores(models: _Models, values: Array) -> Array:
    """Return the (m, s, t) fits of some rows, or through the links their scores."""
    xp = namespace(values)

    def of_rows(rows: Array) -> Array:
        zeros = xp.zeros((len(models.intercepts), len(rows)), rows.dtype)
        totals = [
            sum((own.terms.total(own.inputs(rows), own.coef) for own in run), zeros)
            for run in models.sums
        ]
        fits = xp.stack(totals, axis=2) + models.intercepts[:, None]
        if models.links is not None:
            fits = fits @ models.links[:, :-1] + models.links[:, -1:]
        return fits.swapaxes(0, 1)

    return over_rows(of_rows, values, row_size=models.widest)


def _effects(models: _Models, values: Array) -> Array:
    """Return the (m, terms) effects in the first model, with the terms of all runs side by side."""

    def of_rows(rows: Array) -> Array:
        sums = [own for run in models.sums for own in run]
        effects = [own.terms.effects(own.inputs(rows), own.coef[0]) for own in sums]
        return namespace(rows).concatenate([rows[:, :0], *effects], axis=1)

    return over_rows(of_rows, values, row_size=models.widest)


def check_step(step: int | None, last: int) -> int | None:
    """Require None, or a step from 0 to the last."""
    if step is not None and check_count("step", step) > last:
        raise ValueError(f"step must be at most n_steps={last}, not {step}.")
    return None if step is None else int(step)


class BoostedPredictor(Ordered):
    """A run of boosting, or one for each of more than two classes."""

    path_: boosting.Path
    coef_: np.ndarray
    intercept_: np.ndarray
    _step: int | None  # of the model that answers by default; None for each run's best
    _last_step: int  # that may be asked for; the path's arrays may be longer
    _links: Links | None = None

    def predict(self, X: TableLike, *, step: int | None = None) -> Array:
        """Predict with the model at a step.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (m, p)
        step : int, optional
            By default the one that the model was fitted with, or else the best. If the run ended
            early, a later step gives its last model, up to ``n_steps`` or by default up to 1000.

        Returns
        -------
        array of shape (m,)
        """
        return self._predict("predict", X, step)

    def staged_predict(self, X: TableLike) -> Iterator[Array]:
        """Yield the prediction at every step that was taken, from step 0."""
        return self._staged("predict", X)

    def effects(self, X: TableLike, *, step: int | None = None) -> dict[Label, Array]:
        """Return each selected term's effect on some rows, to plot against its columns.

        The arguments are `predict`'s. With a constant, the effects add up to the prediction (for
        a classifier, to the decision function).

        Returns
        -------
        dict
            From a column's name or index, or a pair of them, to an array of shape (m,), or
            (m, classes) for more than two classes.
        """
        codes, (models, columns) = self._read_checked(X), self._models(self._steps_for(step))
        by_term = iter(np.asarray(self.table_.evaluate(_effects, models, codes, columns)).T)
        totals: dict[Label, np.ndarray] = {}
        for target, run in enumerate(models.sums):
            for places in (places for own in run for places in own.terms.columns):
                name, effect = self._term_name(columns[places[places >= 0]]), next(by_term)
                if name not in totals:  # a column's stumps share a name, as do a category's levels
                    totals[name] = np.zeros((len(effect), len(models.sums)), effect.dtype)
                totals[name][:, target] += effect
        if models.links is not None:
            totals = {name: total @ models.links[0, :-1] for name, total in totals.items()}
        return {name: beside(codes, self._squeezed(total)) for name, total in totals.items()}

    @property
    def coef_names_(self) -> np.ndarray:
        """The name of each column of ``coef_``; a category has one for each level."""
        return self.table_.encoding.expanded_names()

    @property
    def order_(self) -> np.ndarray:  # type: ignore[override]
        """The columns' indices, in the order in which the whole run first picks them."""
        arrivals = np.min([self._arrivals(run) for run, _ in self._runs(None)], axis=0)
        order = np.argsort(arrivals, kind="stable")[: np.sum(arrivals < np.inf)]
        return self.table_.features.labels[order]

    def _arrivals(self, run: Ensemble) -> np.ndarray:
        """Return the step at which each input column is first picked; infinity for ``always``."""
        slots, first = np.unique(run.slots, return_index=True)
        term, half = np.nonzero((slots >= 0)[:, None] & (run.terms.columns[slots] >= 0))
        arrivals = np.full(self.table_.encoding.n_columns, np.inf)
        sources = self.table_.source[run.terms.columns[slots[term], half]]
        np.minimum.at(arrivals, sources, first[term] + 1)
        return np.where(self.table_.features.always, np.inf, arrivals)

    def _move_to(self, step: int | None) -> None:
        """Make the model at a step the one that answers, and set its attributes."""
        self._step = check_step(step, self._last_step)
        runs = self._runs(steps := self._steps_for(None))
        used = [run.columns_at(own[0]).ravel() for run, own in runs]
        self.support_ = self.table_.support_of(
            np.concatenate([*used, runs[0][0].always.columns[:, 0]])
        )
        if not isinstance(self.path_.terms, Lines):
            return
        lines = [run.line_at(own[0], self.path_.n_features) for run, own in runs]
        coef, intercept = map(np.array, zip(*lines, strict=True))
        if self._links is None:
            self.coef_, self.intercept_ = (
                (coef, intercept) if len(runs) > 1 else (coef[0], intercept[0])
            )
        else:
            link = self._links.at(steps)[0]
            self.coef_, self.intercept_ = link[:-1].T @ coef, intercept @ link[:-1] + link[-1]

    def _predict(self, method: str, X: TableLike, step: int | None) -> Array:
        codes = self._read_checked(X)
        return beside(codes, self._answer(method, next(self._stages(codes, self._steps_for(step)))))

    def _staged(self, method: str, X: TableLike) -> Iterator[Array]:
        codes = self._read_checked(X)
        for scores in self._stages(codes, np.arange(int(self.path_.n_steps.max()) + 1)):
            yield beside(codes, self._answer(method, scores))

    def _answer(self, method: str, scores: Array) -> Array:
        """Return what a method makes of (m, t) scores."""
        return self._squeezed(scores)

    def _squeezed(self, by_run: Array) -> Array:
        return by_run if self.path_.n_steps.ndim else by_run[:, 0]

    def _steps_for(self, step: int | None) -> np.ndarray | None:
        """Return the one step that an argument stands for, or None for each run's best."""
        step = check_step(self._step if step is None else step, self._last_step)
        return None if step is None else np.array([step])

    def _stages(self, codes: Codes | Resident, steps: np.ndarray | None) -> Iterator[Array]:
        """Yield the (m, t) scores at each of some rising steps, or once at the best steps."""
        if steps is None:
            yield self._scores(codes, None)[:, 0]
            return
        size = max(min(_MOST_STAGES, _MOST_FITS // (codes.shape[0] * self.path_.n_steps.size)), 1)
        for start in range(0, len(steps), size):
            # With the terms of the last step in every block, a device compiles one program.
            block = self._scores(codes, steps[start : start + size], until=steps[-1])
            yield from block.swapaxes(0, 1)

    def _scores(self, codes: Codes | Resident, steps: np.ndarray | None, until: int = 0) -> Array:
        models, columns = self._models(steps, until)
        return self.table_.evaluate(_scores, models, codes, columns)

    def _runs(self, steps: np.ndarray | None) -> list[tuple[Ensemble, np.ndarray]]:
        """Return the run of each target, with some steps or else with its best one."""
        path, names = self.path_, [field.name for field in dataclasses.fields(Ensemble)]  # type: ignore[arg-type]
        whole, runs = Ensemble(**{name: getattr(path, name) for name in names}), []
        for target, best in enumerate(np.atleast_1d(path.best_step)):
            run = map_arrays(operator.itemgetter(target), whole) if path.best_step.ndim else whole
            runs.append((run, np.array([best]) if steps is None else steps))
        return runs

    def _models(self, steps: np.ndarray | None, until: int = 0) -> tuple[_Models, np.ndarray]:
        """Return the models at some rising steps, and the kernel's columns that they read."""
        runs = self._runs(steps)
        sums = [_sums_in_use(run, own, max(own[-1], until)) for run, own in runs]
        used = [own.terms.columns.ravel() for run in sums for own in run]
        columns = np.unique(np.concatenate([[-1], *used]))[1:]

        def renumbered(own: _Sum) -> _Sum:
            places = np.searchsorted(columns, own.terms.columns, side="right") - 1
            return own.replace(terms=own.terms.replace(columns=places))

        return _Models(
            sums=tuple(tuple(map(renumbered, run)) for run in sums),
            intercepts=np.stack([run.centred_intercept[own] for run, own in runs], axis=1),
            links=None if self._links is None else self._links.at(steps),
        ), columns

    def _term_name(self, columns: np.ndarray) -> Label:
        """Return the name of the input column behind some of the kernel's, or a pair of names."""
        sources = dict.fromkeys(self.table_.source[columns[columns >= 0]])
        names = tuple(map(self.table_.features.name, sources))
        return names[0] if len(names) == 1 else names


def _sums_in_use(run: Ensemble, steps: np.ndarray, until: int) -> list[_Sum]:
    """Return a run's lines from step 0, and the terms that have arrived by the step ``until``."""

    def first(count: Any, arrays: Any) -> Any:
        return map_arrays(operator.itemgetter(slice(count)), arrays)

    n_always, n_terms = np.sum(run.always.columns >= 0), run.slots[:until].max(initial=-1) + 1
    sums = []
    if n_always:
        coef = run.always_coef[None, :n_always, None].repeat(len(steps), axis=0)
        sums.append(_Sum(terms=first(n_always, run.always), coef=coef))
    if n_terms:
        slots, increments = run.slots[: steps[-1]], run.increments[: steps[-1]]
        run = run.replace(terms=first(n_terms, run.terms), slots=slots, increments=increments)
        sums.append(_Sum(terms=run.terms, coef=run.coefs_at(steps)))
    return sums


class BoostedClassPredictor(BoostedPredictor):
    """The same for classes, whose links turn the fits into scores."""

    def decision_function(self, X: TableLike, *, step: int | None = None) -> Array:
        """Return the (m,) log-odds, or (m, classes) scores; the arguments are `predict`'s."""
        return self._predict("decision_function", X, step)

    def predict_proba(self, X: TableLike, *, step: int | None = None) -> Array:
        """Return the (m, classes) probabilities; the arguments are `predict`'s."""
        return self._predict("predict_proba", X, step)

    def staged_predict_proba(self, X: TableLike) -> Iterator[Array]:
        """Yield the probabilities at every step that was taken, from step 0."""
        return self._staged("predict_proba", X)

    def _answer(self, method: str, scores: Array) -> Array:
        scores = self._squeezed(scores)
        if method == "decision_function":
            return scores
        if method == "predict":
            return self.table_.label(likeliest(scores))
        if self._links is not None and not self._links.is_logistic:
            return nearest_probabilities(np.asarray(scores) + 0.5)
        least = np.finfo(scores.dtype).eps
        return probabilities(scores).clip(least, 1 - least)

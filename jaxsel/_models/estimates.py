"""A fit without a penalty, and how sure it is of any sum of its coefficients."""

import numpy as np

from jaxsel._core.pytree import Record

_ROUNDING = 1e-6  # the share of a contrast that may lie in a direction that the rows never saw
_UNBOUNDED = 100  # a standard error of a logarithm, for one standard deviation of a column


class Estimates(Record):
    """The (1 + k, t) weights of ``[1, (x - centre) / scale]``, with two of their covariances.

    Each covariance is ``R R'`` for a root R of shape (1 + k, t, any).
    """

    coef: np.ndarray
    centre: np.ndarray
    scale: np.ndarray
    sandwich_root: np.ndarray
    model_root: np.ndarray
    unseen: np.ndarray  # (k, any): the directions in which the rows do not vary
    df: float

    @property
    def is_unbounded(self) -> np.ndarray:
        """The (k,) mask of columns along which a likelihood has all but ceased to curve."""
        return np.abs(self.model_root[1:]).max(axis=(1, 2), initial=0) > _UNBOUNDED

    def of(self, contrasts: np.ndarray, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the (s, m) values and standard errors of (m, 1 + k) contrasts, for (s, t) outputs.

        A contrast weighs the intercept and the coefficients in the units of X. Its error is the
        larger of two. The sandwich holds where the model is wrong, but it trusts residuals, and a
        rare level that is fitted perfectly has none.
        """
        first = contrasts[:, :1]
        slopes = (contrasts[:, 1:] - first * self.centre[None]) / self.scale[None]
        rows = np.hstack([first, slopes])
        errors = [
            np.linalg.norm(np.einsum("mk,ktr,st->smr", rows, root, outputs, optimize=True), axis=2)
            for root in (self.sandwich_root, self.model_root)
        ]
        blind = np.linalg.norm(slopes @ self.unseen, axis=1)
        is_known = (blind <= _ROUNDING * np.linalg.norm(rows, axis=1))[None]
        values = outputs @ self.coef.T @ rows.T
        return np.where(is_known, values, np.nan), np.where(is_known, np.maximum(*errors), np.inf)

"""Fits a `[lookup]`: a random effect for each value of a column, such as an exact amount or a rare category.

It is a step of boosting. Each fold's network gets effects from the residuals that it leaves on its own training rows,
and its held-out rows judge them. The layer has the mean of the folds' effects, as the model has that of their logits.
"""

import math
from typing import NamedTuple

import numpy as np

from netapix.backends.types import Array
from netapix.nn.layers.corrections import Lookup
from netapix.training.corrections.likelihood import Likelihood, is_significant

PRIOR_STRENGTHS = (0.25, 1, 4, 16, 64)  # in rows without a residual, which shrink each effect towards 0
MAX_VALUES_PER_COLUMN = 2500  # the commonest
MAX_VALUES = 10_000
MIN_STANDARD_ERRORS = 0.5  # of a column's gain; few, since effects that are only chance do little harm once shrunk
MATCH_RADIUS = 0.01  # of the gap to the column's nearest other value
MIN_RELATIVE_RADIUS = 1e-6  # float32 could not match within less


class ColumnEffects(NamedTuple):
    column: int
    values: Array
    radii: Array
    effects: Array  # [value, output]


class _Bar(NamedTuple):
    """What a column's gain must exceed."""

    nats: float
    standard_errors: float


class Booster:
    """The logits of each fold's network, as [fold, row, output], to which it adds the columns' effects in turn."""

    def __init__(self, logits: Array, folds: Array, groups: Array, likelihood: Likelihood) -> None:
        """`folds` has the fold that holds each row out, or -1 if all train on it."""
        self._logits = logits
        self._likelihood = likelihood
        self._held_out = np.flatnonzero(folds >= 0)
        self._folds = folds[self._held_out]
        self._groups = groups[self._held_out]
        self._held_out_likelihood = likelihood.take(self._held_out)
        self._update_terms()

    @property
    def held_out_logits(self) -> Array:
        """Those of each held-out row, from the fold that did not train on it."""
        return self._logits[self._folds, self._held_out]

    def fit(self, cells: Array, has_rare_categories: Array) -> list[ColumnEffects]:
        """The effects of each column of the rows' `cells` that has any.

        A column that `has_rare_categories` needs only some gain, since the networks could not tell those apart.
        """
        min_gain = max(1, math.log(cells.shape[1] / 3))  # nats; the more columns are tried, the more chance can give
        fitted = []
        value_count = 0
        for column, values in enumerate(cells.T):
            bar = _Bar(0, 0) if has_rare_categories[column] else _Bar(min_gain, MIN_STANDARD_ERRORS)
            effects = self._fit_column(column, values, bar, min(MAX_VALUES_PER_COLUMN, MAX_VALUES - value_count))
            if effects:
                fitted.append(effects)
                value_count += len(effects.values)
        return fitted

    def _update_terms(self) -> None:
        """Compute each fold's weighted residuals and curvatures as [fold, 2·output, row], with 0 where it holds out."""
        likelihood = self._likelihood
        by_fold = [np.hstack([likelihood.residuals(one), likelihood.curvatures(one)]) for one in self._logits]
        self._terms = np.ascontiguousarray((likelihood.weights * by_fold).swapaxes(1, 2))
        self._terms[self._folds, :, self._held_out] = 0
        self._nats = self._held_out_likelihood.nats(self.held_out_logits)

    def _sum_terms(self, value_indices: Array) -> Array:
        """The terms of the rows that have each value, summed, as [fold, value, 2·output]."""
        sums = np.apply_along_axis(lambda terms: np.bincount(value_indices, terms), 2, self._terms)
        return sums.swapaxes(1, 2)

    def _fit_column(self, column: int, cells: Array, bar: _Bar, max_values: int) -> ColumnEffects | None:
        """A column's effects, if they gain enough. They are then added to the logits."""
        values, value_indices, counts = np.unique(cells, return_inverse=True, return_counts=True)
        if not 2 < len(values) < len(cells):  # a network tells two values apart by itself
            return None
        gaps = np.diff(values)
        radii = MATCH_RADIUS * np.fmin(np.append(np.inf, gaps), np.append(gaps, np.inf))
        is_kept = np.isfinite(radii) & (radii > MIN_RELATIVE_RADIUS * abs(values))  # which drops NaN
        is_kept[np.argsort(-counts * is_kept, kind="stable")[max_values:]] = False

        sums = self._sum_terms(value_indices) * is_kept[:, None]
        held_out_sums = sums[self._folds, value_indices[self._held_out]]
        logits = self.held_out_logits
        gains = {
            strength: self._nats - self._held_out_likelihood.nats(logits + _newton_step(held_out_sums, strength))
            for strength in PRIOR_STRENGTHS
        }
        strength = max(gains, key=lambda strength: gains[strength].sum())
        if not is_significant(gains[strength], self._groups, bar.nats, bar.standard_errors):
            return None

        effects = _newton_step(sums, strength)
        self._logits += effects[:, value_indices]
        self._update_terms()
        return ColumnEffects(column, values[is_kept], radii[is_kept], effects.mean(axis=0)[is_kept])


def _newton_step(sums: Array, prior_strength: float) -> Array:
    residuals, curvatures = np.split(sums, 2, axis=-1)
    return residuals / (curvatures + prior_strength)


def to_layer(fitted: list[ColumnEffects]) -> tuple[Lookup, dict[str, Array]]:
    """The layer, and its weights by role."""
    layer = Lookup(columns=tuple(one.column for one in fitted), counts=tuple(len(one.values) for one in fitted))
    roles = ("values", "radii", "effects")
    return layer, {role: np.concatenate([getattr(one, role) for one in fitted]) for role in roles}

"""Fits a `[lookup]`: a random effect for each value that recurs in a column, such as one tax code's exact amount."""

from typing import NamedTuple

import numpy as np

from netapix.backends.types import Array
from netapix.nn.layers.corrections import Lookup
from netapix.training.corrections.likelihood import Likelihood, is_significant

PRIOR_STRENGTHS = (0.25, 1, 4, 16, 64)  # in rows without an error, which shrink each effect towards 0
MAX_VALUES_PER_COLUMN = 2500  # the commonest
MAX_VALUES = 10_000
MIN_GAIN = 2  # nats, beyond a standard error; little, since an effect that is only chance is shrunk to next to nothing
MATCH_RADIUS = 0.01  # of the gap to the column's nearest other value
MIN_RELATIVE_RADIUS = 1e-6  # float32 could not match within less


class ColumnEffects(NamedTuple):
    column: int
    values: Array
    radii: Array
    effects: Array  # [value, output]
    held_out_shifts: Array  # [row, output]: each row's effect as the other groups' rows give it


def fit_effects(cells: Array, logits: Array, likelihood: Likelihood, groups: Array) -> list[ColumnEffects]:
    """The effects of each column that has any, fitted in turn on what those before it leave. `cells` are its rows'."""
    fitted: list[ColumnEffects] = []
    errors = _Errors.from_logits(logits, likelihood)
    for column, values in enumerate(cells.T):
        effects = _fit_column(column, values, errors, likelihood, groups)
        if effects and sum(len(other.values) for other in (*fitted, effects)) <= MAX_VALUES:
            fitted.append(effects)
            errors = _Errors.from_logits(errors.logits + effects.held_out_shifts, likelihood)
    return fitted


def to_layer(fitted: list[ColumnEffects]) -> tuple[Lookup, dict[str, Array]]:
    """The layer, and its weights by role."""
    layer = Lookup(columns=tuple(one.column for one in fitted), counts=tuple(len(one.values) for one in fitted))
    roles = ("values", "radii", "effects")
    return layer, {role: np.concatenate([getattr(one, role) for one in fitted]) for role in roles}


class _Errors(NamedTuple):
    """What every column's fit needs to know of the current logits."""

    logits: Array
    nats: Array
    gradient: Array
    terms: Array  # [row, 2·output]: the weighted residuals, and then the weighted curvatures

    @staticmethod
    def from_logits(logits: Array, likelihood: Likelihood) -> "_Errors":
        terms = likelihood.weights * np.hstack([likelihood.residuals(logits), likelihood.curvatures(logits)])
        return _Errors(logits, likelihood.nats(logits), likelihood.gradient(logits), terms)


def _fit_column(
    column: int, cells: Array, errors: _Errors, likelihood: Likelihood, groups: Array
) -> ColumnEffects | None:
    values, value_indices, counts = np.unique(cells, return_inverse=True, return_counts=True)
    if len(values) < 3:  # a network tells two values apart by itself
        return None
    gaps = np.diff(values)
    radii = MATCH_RADIUS * np.fmin(np.append(np.inf, gaps), np.append(gaps, np.inf))
    is_kept = np.isfinite(values) & (radii > MIN_RELATIVE_RADIUS * abs(values))
    is_kept[np.argsort(-counts * is_kept, kind="stable")[MAX_VALUES_PER_COLUMN:]] = False
    rows = np.flatnonzero((is_kept & (counts > 1))[value_indices])  # only these can be corrected by others
    if not len(rows):
        return None

    sums = _sum_by(value_indices, errors.terms)
    other_sums = sums[value_indices[rows]] - _own_group_sums(value_indices[rows], groups[rows], errors.terms[rows])
    first_order_gains = -(errors.gradient[rows] * _newton_step(other_sums, PRIOR_STRENGTHS[2])).sum(axis=1)
    if not is_significant(first_order_gains, cost=0, standard_errors=1):  # a quick test, which most columns fail
        return None

    row_likelihood = likelihood.take(rows)
    gains = {
        strength: errors.nats[rows] - row_likelihood.nats(errors.logits[rows] + _newton_step(other_sums, strength))
        for strength in PRIOR_STRENGTHS
    }
    strength = max(gains, key=lambda strength: gains[strength].sum())
    if not is_significant(gains[strength], MIN_GAIN, standard_errors=1):
        return None
    shifts = np.zeros_like(errors.logits)
    shifts[rows] = _newton_step(other_sums, strength)
    return ColumnEffects(column, values[is_kept], radii[is_kept], _newton_step(sums[is_kept], strength), shifts)


def _newton_step(sums: Array, prior_strength: float) -> Array:
    residuals, curvatures = np.split(sums, 2, axis=1)
    return residuals / (curvatures + prior_strength)


def _sum_by(indices: Array, terms: Array) -> Array:
    """The sums of the rows of `terms` that have each index."""
    return np.column_stack([np.bincount(indices, column) for column in terms.T])


def _own_group_sums(value_indices: Array, groups: Array, terms: Array) -> Array:
    """For each row, the sum of the `terms` of the rows that have both its value and its group."""
    _, pair_indices = np.unique(
        groups.astype(np.int64) * (value_indices.max() + 1) + value_indices, return_inverse=True
    )
    return _sum_by(pair_indices, terms)[pair_indices]

"""Quantiles about a point forecast: how a network gives them, their loss and their calibration.

For the quantile at each *level*, the network gives the logarithm of a *width*, and

    quantile = forecast + Φ⁻¹(level) · width · factor

So each lies on its own side of the forecast, and an output of 0 is a normal distribution. The *factor* comes from
calibration. Arrays are [sample, step, level, target], with one level for forecasts and truths.
"""

from collections.abc import Sequence

import numpy as np

from netapix.autograd.tensor import Tensor
from netapix.backends.types import Array

MAX_LOG_WIDTH = 7
# A fitted factor counts half with this many held-out samples, or with a stretch of this many horizons: however many
# series there are, a calm year is calm for all.
HALF_TRUST_SAMPLES = 5
HALF_TRUST_HORIZONS = 1
# The rest goes to a factor of 1, or of up to 1.5 for so few samples that the network has learnt their noise.
MAX_OVERFIT = 0.5
HALF_OVERFIT_SAMPLES = 20
FACTOR_RANGE = 0.01, 100


def normal_scores(levels: Sequence[float]) -> Array:
    """Φ⁻¹ of each level, as [level, 1]."""
    from statistics import NormalDist  # which is slow to import

    return np.array([NormalDist().inv_cdf(level) for level in levels]).reshape(-1, 1)


def to_offsets(log_widths: Array, levels: Sequence[float]) -> Array:
    """Each quantile's signed distance from the forecast, before calibration."""
    return normal_scores(levels) * np.exp(log_widths.clip(-MAX_LOG_WIDTH, MAX_LOG_WIDTH))


def inner_levels(levels: Sequence[float]) -> list[tuple[int, int]]:
    """Pairs of a level's index and that of its neighbour towards the median, from the median outwards."""
    upper = [(index, index - 1) for index in range(1, len(levels)) if levels[index - 1] > 0.5]
    lower = [(index, index + 1) for index in range(len(levels) - 1) if levels[index + 1] < 0.5]
    return upper + lower[::-1]


def without_crossing(offsets: Array, levels: Sequence[float]) -> Array:
    """Move each quantile out at least as far as its inner neighbour."""
    offsets = offsets.copy()
    for index, inner in inner_levels(levels):
        outermost = np.maximum if levels[index] > 0.5 else np.minimum
        offsets[:, :, index] = outermost(offsets[:, :, index], offsets[:, :, inner])
    return offsets


def pinball_loss(log_widths: Tensor, residuals: Tensor, weights: Tensor, levels: Sequence[float]) -> Tensor:
    """The mean of max(level·e, (level - 1)·e), where e = truth - quantile. `residuals` are truth - forecast."""
    offsets = log_widths.clip(-MAX_LOG_WIDTH, MAX_LOG_WIDTH).exp() * normal_scores(levels)
    errors = (residuals - offsets) * weights
    return (0.5 * errors.abs() + errors * (np.reshape(levels, (-1, 1)) - 0.5)).mean()


def fit_factors(offsets: Array, residuals: Array, levels: Sequence[float], horizon_count: float) -> Array:
    """The factors, as [level, target], with which the right share of held-out truths lies beyond each quantile.

    It is split conformal prediction. Two levels like 0.1 and 0.9 share a factor, since a held-out stretch mostly errs
    to one side, which says little about the next. Every step of the horizon counts the same. `horizon_count` is the
    length of that stretch.
    """
    tails = np.minimum(levels, 1 - np.array(levels)).round(9)
    factors = np.ones(offsets.shape[2:])
    for tail in np.unique(tails[tails < 0.5]):
        for target in range(offsets.shape[3]):
            ratios = residuals[..., target] / offsets[:, :, tails == tail, target]
            factors[tails == tail, target] = _fit_factor(ratios, tail)
    sample_count = len(residuals)
    trust = 1 / (1 + max(HALF_TRUST_SAMPLES / sample_count, HALF_TRUST_HORIZONS / horizon_count))
    default_factor = 1 + MAX_OVERFIT / (1 + sample_count / HALF_OVERFIT_SAMPLES)
    return trust * factors + (1 - trust) * default_factor


def _fit_factor(ratios: Array, tail: float) -> float:
    """The value that the share `tail` of `ratios` exceed. Those are [sample, step, level], with NaN for no truth."""
    is_present = ~np.isnan(ratios)
    if not is_present.any():
        return 1.0
    step_weights = np.broadcast_to(1 / np.maximum(is_present.sum(axis=0), 1), ratios.shape)
    order = np.argsort(ratios[is_present])
    cumulative = np.cumsum(step_weights[is_present][order])
    factor = np.interp((1 - tail) * cumulative[-1], cumulative, ratios[is_present][order])
    return float(np.clip(factor, *FACTOR_RANGE))

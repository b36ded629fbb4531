"""The Theta method (Assimakopoulos and Nikolopoulos, 2000), for many series at once.

In the form of Hyndman and Billah (2003): take the season out, smooth exponentially with half the linear trend as a
drift, and put the season back. Arrays are [sample, step], and `is_observed` is False where a value was filled in.
"""

import functools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from netapix.backends.types import Array

DRIFT_SHARE = 0.5
SMOOTHING_FACTORS = (0.05, 0.15, 0.3, 0.5, 0.75, 1.0)
MAX_SMOOTHED_STEPS = 64
LIKELIHOOD_POWER = 0.5  # tempers the weights of the smoothing factors, since an average of several is more robust
SEASON_MEMORY = 0.75  # the weight of a season beside the one after it
SEASON_SHRINKAGE = 1.25  # times the share of a seasonal pattern that noise would explain
MIN_SEASONS = 1.5
MIN_SMOOTH_PERIOD = 24  # steps; so long a season is smooth enough to be told from noise after
MIN_SMOOTH_SEASONS = 0.9  # about one of them
OUTLIER_LIMIT = 3  # typical deviations, at which a value counts half
ROBUST_ITERATIONS = 2
MIN_RATIO_FOR_LOGS = 0.01  # of the least value to the mean; nearer to 0, a seasonal factor would blow noise up
_TINY = 1e-300


def theta_forecast(history: Array, is_observed: Array, period: int, horizon: int) -> Array:
    """The next `horizon` steps. The length of `history` is a multiple of `period`."""
    is_multiplicative = (history.min(axis=1) > MIN_RATIO_FOR_LOGS * abs(history.mean(axis=1)))[:, None]
    additive = np.log(history, out=history.copy(), where=is_multiplicative)
    season = _seasonal_indices(additive, is_observed, period) if period > 1 else np.zeros((len(history), 1))

    adjusted = additive - np.tile(season, history.shape[1] // period)
    np.exp(adjusted, out=adjusted, where=is_multiplicative)
    drift = DRIFT_SHARE * _slope(adjusted, is_observed)
    level = _smoothed_level(adjusted - drift * np.arange(1 - history.shape[1], 1), is_observed)
    forecast = level + drift * np.arange(1, horizon + 1)

    season_ahead = season[:, np.arange(horizon) % period]
    factors = np.exp(season_ahead, out=np.ones_like(forecast), where=is_multiplicative)
    return np.where(is_multiplicative, forecast * factors, forecast + season_ahead)


def masked_mean(values: Array, weights: Array) -> Array:
    """The weighted mean over axis 1, which is kept. Without any weight, it is 0."""
    return (values * weights).sum(axis=1, keepdims=True) / np.maximum(weights.sum(axis=1, keepdims=True), _TINY)


def _seasonal_indices(values: Array, is_observed: Array, period: int) -> Array:
    """Each phase's mean deviation from the trend, as [sample, period], shrunk as by James and Stein."""
    deviations = (values - _trend(values, is_observed, period)).reshape(len(values), -1, period)
    ages = np.arange(deviations.shape[1])[::-1, None]
    recency = is_observed.reshape(deviations.shape) * SEASON_MEMORY**ages
    weights = recency
    for _ in range(ROBUST_ITERATIONS):
        weights = recency * _outlier_weights(deviations - masked_mean(deviations, weights), recency)
    means = masked_mean(deviations, weights)

    effective_counts = np.maximum(weights.sum(axis=1) ** 2 / np.maximum((weights**2).sum(axis=1), _TINY), 1)
    degrees_of_freedom = np.maximum((1 - 1 / effective_counts).sum(axis=1), 1e-9)
    noise_variance = masked_mean((deviations - means) ** 2, weights).sum(axis=(1, 2)) / degrees_of_freedom
    indices = means[:, 0] - means.mean(axis=2)
    season_counts = is_observed.sum(axis=1) / period
    has_repeats = season_counts >= MIN_SEASONS
    # Without repeats, the differences between neighbouring phases bound the noise, if a season has many.
    roughness = (np.diff(indices, axis=1) ** 2).mean(axis=1) / 2
    variance_of_means = np.where(has_repeats, noise_variance / effective_counts.mean(axis=1), roughness)
    has_season = has_repeats | ((period >= MIN_SMOOTH_PERIOD) & (season_counts >= MIN_SMOOTH_SEASONS))
    noise_share = variance_of_means / np.maximum(indices.var(axis=1, ddof=1), variance_of_means + _TINY)
    return indices * (has_season * np.maximum(1 - SEASON_SHRINKAGE * noise_share, 0))[:, None]


def _outlier_weights(residuals: Array, weights: Array) -> Array:
    """Cauchy's weights for [sample, season, phase], so that a strike or a lockdown does not hide the season."""
    flat_shape = (len(residuals), -1)
    # The mean of the roots is, like a median, hardly moved by a few large values.
    typical = masked_mean(np.sqrt(abs(residuals)).reshape(flat_shape), weights.reshape(flat_shape)) ** 2
    return 1 / (1 + (residuals / np.maximum(OUTLIER_LIMIT * typical[..., None], _TINY)).clip(-1e9, 1e9) ** 2)


def _trend(values: Array, is_observed: Array, period: int) -> Array:
    """The centred moving average over one period. It is level before a series starts, and drifts on at its end."""
    half = period // 2
    kernel = np.full(2 * half + 1, 1 / period)
    if period % 2 == 0:
        kernel[[0, -1]] /= 2
    averages = np.einsum("stk,k->st", sliding_window_view(values, len(kernel), axis=1), kernel)
    first_whole = np.minimum(is_observed.argmax(axis=1), averages.shape[1] - 1)[:, None]
    averages = np.take_along_axis(averages, np.maximum(np.arange(-half, averages.shape[1]), first_whole), axis=1)
    slope = (averages[:, -1:] - averages[:, [-1 - period]]) / period
    return np.hstack([averages, averages[:, -1:] + DRIFT_SHARE * slope * np.arange(1, half + 1)])


def _slope(values: Array, is_observed: Array) -> Array:
    """The slope of the least-squares line, as [sample, 1]."""
    steps = np.arange(values.shape[1])
    centred_steps = steps - masked_mean(steps, is_observed)
    covariance = masked_mean(centred_steps * (values - values[:, -1:]), is_observed)
    return covariance / np.maximum(masked_mean(centred_steps**2, is_observed), _TINY)


def _smoothed_level(values: Array, is_observed: Array) -> Array:
    """The last level of simple exponential smoothing, as [sample, 1]: a mean over the factors, by how well each did."""
    values = values[:, -MAX_SMOOTHED_STEPS:]
    is_observed = is_observed[:, -MAX_SMOOTHED_STEPS:]
    mean = masked_mean(values, is_observed) + values[:, -1:] * ~is_observed.any(axis=1, keepdims=True)
    observed = (values - mean) * is_observed
    is_scored = (is_observed & (is_observed.cumsum(axis=1) > 1))[:, 1:]

    last_levels = []
    squared_errors = []
    for factor in SMOOTHING_FACTORS:
        decay = _decay_matrix(factor, values.shape[1])
        levels = (observed @ decay) / np.maximum(is_observed @ decay, _TINY)  # as pandas' `ewm`, with gaps
        last_levels.append(levels[:, -1])
        squared_errors.append(((observed[:, 1:] - levels[:, :-1]) ** 2 * is_scored).sum(axis=1))
    log_likelihoods = -LIKELIHOOD_POWER * is_scored.sum(axis=1) / 2 * np.log(np.array(squared_errors) + _TINY)
    weights = np.exp(log_likelihoods - log_likelihoods.max(axis=0))
    return mean + masked_mean(np.transpose(last_levels), weights.T)


@functools.cache
def _decay_matrix(factor: float, length: int) -> Array:
    """The weight of step i in the level after step j, at [i, j]. It is never 0 for i ≤ j, so it bridges gaps."""
    ages = np.arange(length) - np.arange(length)[:, None]
    return np.triu(max(1 - factor, 1e-3) ** np.maximum(ages, 0))

"""Cuts samples from a timeline, in the layout that `Series` describes.

A forecast's *start* is the index of its first step. Targets are read only from the steps before that.
"""

from typing import NamedTuple

import numpy as np

from netapix.backends.types import Array
from netapix.features.series.calendar import calendar_features
from netapix.features.series.schema import Series
from netapix.features.series.spikes import without_spikes
from netapix.features.series.theta import masked_mean, theta_forecast
from netapix.features.series.timelines import Timeline

MIN_SCALE_OVER_STD = 0.1  # a series that repeats itself exactly would else have no scale
CONSTANT_SCALE_OVER_LEVEL = 0.01
MAX_CHANGE = 5  # standard deviations
MIN_RECENT_STEPS = 4
MIN_VOLATILITY = 0.1  # scales
MAX_LEVEL_OVER_SCALE = 100  # the network is told how near 0 a series is, and beyond this it makes no difference


class _Units(NamedTuple):
    """What each sample's targets are measured by, as [sample, step, target]. Only `prior` has more than one step."""

    level: Array
    scale: Array
    prior: Array


def cut_samples(series: Series, timeline: Timeline, starts: Array) -> Array:
    """The samples of the forecasts with these `starts`, as [sample, value] in the user's units."""
    window = _cut_window(series, timeline, starts)
    units = None
    if series.is_scaled_by_series:
        naive = series.repeat_season(window)  # before the spikes are cut off
        history, is_observed = _cut_history(series, timeline, starts)
        history = without_spikes(history, is_observed, series.seasonal_period, np.array(series.min_scales))
        units = _fit_units(series, history, is_observed)
        window[..., : series.targets] = history[:, -series.window :]
    parts = [window, calendar_features(timeline.times_at(starts), series.features)]
    if series.parts["future"].size:
        parts.append(_cut_future(series, timeline, starts, window, units))
    parts.append(np.tile(timeline.static, (len(starts), 1)))
    if units:
        parts += [_history_features(series, window, units), units.level, units.scale, naive]
    return np.hstack([part.reshape(len(starts), -1) for part in parts])


def cut_targets(series: Series, timeline: Timeline, starts: Array) -> Array:
    """The true values of the forecasts with these `starts`, as [sample, value], with NaN where there is none."""
    targets = timeline.targets_at(starts[:, None] + np.arange(series.horizon))
    if series.is_scaled_by_series:  # a target without a past has no scale
        previous_rows, _ = timeline.latest_rows(starts - 1)
        has_no_past = np.isnan(timeline.filled_values[previous_rows, None, : series.targets])
        targets = np.where(has_no_past, np.nan, targets)
    return targets.reshape(len(starts), -1)


def ends_in_spike(series: Series, timeline: Timeline, start: int) -> Array:
    """For each target, whether its last value before `start` is cut off as a spike."""
    history, is_observed = _cut_history(series, timeline, np.array([start]))
    cleaned = without_spikes(history, is_observed, series.seasonal_period, np.array(series.min_scales))
    return (history != cleaned)[0, -1]


def _cut_window(series: Series, timeline: Timeline, starts: Array) -> Array:
    """The part `window`. Missing values are forward-filled."""
    rows, is_own = timeline.latest_rows(starts[:, None] + np.arange(-series.window, 0))
    is_imputed = ~is_own | np.isnan(timeline.targets[rows]).any(axis=2)
    window = np.concatenate([timeline.filled_values[rows], is_imputed[..., None]], axis=2)
    # A model of format version 2 was trained with leading NaNs imputed by the mean, so those are left in.
    if not series.channels[0].is_legacy:
        window[..., : series.targets] = _backfill(window[..., : series.targets])
    return window


def _cut_history(series: Series, timeline: Timeline, starts: Array) -> tuple[Array, Array]:
    """The filled targets of the `series.context` steps before each start, and which of them were observed."""
    steps = starts[:, None] + np.arange(-series.context, 0)
    rows, _ = timeline.latest_rows(steps)
    history = np.nan_to_num(_backfill(timeline.filled_values[:, : series.targets][rows]))
    return history, ~np.isnan(timeline.targets_at(steps))


def _fit_units(series: Series, history: Array, is_observed: Array) -> _Units:
    """Each sample's level, scale and prior.

    The scale is the error of the seasonal naive forecast, so that a mean absolute error in these units is a MASE.
    """
    recent = history[:, -series.window :]
    is_recent = is_observed[:, -series.window :].copy()
    is_recent[:, -1] = True  # so that there is a level after any gap
    level = masked_mean(recent, is_recent)
    std = np.sqrt(masked_mean((recent - level) ** 2, is_recent))

    period = series.seasonal_period
    has_pair = is_observed[:, period:] & is_observed[:, :-period]
    # The std counts as one more error, for a series that is shorter than a season.
    errors = np.concatenate([abs(history[:, period:] - history[:, :-period]), std], axis=1)
    scale = masked_mean(errors, np.concatenate([has_pair, np.ones(std.shape, bool)], axis=1))
    scale = np.maximum(scale, MIN_SCALE_OVER_STD * std)
    is_constant = np.ptp(history, axis=1, keepdims=True) == 0
    scale = np.where(is_constant, CONSTANT_SCALE_OVER_LEVEL * abs(level), scale)
    scale = np.where(scale > 0, scale, series.min_scales)

    if series.prior is None:
        return _Units(level, scale, level.repeat(series.horizon, axis=1))
    priors = [
        theta_forecast(history[..., target], is_observed[..., target], period, series.horizon)
        for target in range(series.targets)
    ]
    return _Units(level, scale, np.stack(priors, axis=2))


def _history_features(series: Series, window: Array, units: _Units) -> Array:
    """What a small network cannot work out from the window, and a band depends on, as [sample, feature, target]."""
    values = np.nan_to_num(window[..., : series.targets])
    lag = series.seasonal_period if series.seasonal_period + 2 < series.window else 1
    changes = values[:, lag:] - values[:, :-lag]
    jitter = np.diff(changes, axis=1)
    recent = slice(-max(series.seasonal_period, MIN_RECENT_STEPS), None)
    features = [np.arcsinh(np.clip(units.level / units.scale, -MAX_LEVEL_OVER_SCALE, MAX_LEVEL_OVER_SCALE))]
    for differences in (changes[:, recent], jitter[:, recent], jitter):
        volatility = masked_mean(abs(differences), np.ones(differences.shape)) / units.scale
        features.append(np.log(MIN_VOLATILITY + volatility))
    return np.concatenate(features, axis=1)


def _cut_future(series: Series, timeline: Timeline, starts: Array, window: Array, units: _Units | None) -> Array:
    """The part `future`, as [sample, step, channel]."""
    shape = (len(starts), series.horizon, -1)
    steps = starts[:, None] + np.arange(series.horizon)
    rows, _ = timeline.latest_rows(steps)
    lags = window[:, series.lag_steps, : series.targets]
    known = timeline.filled_values[:, series.known_channels][rows]
    numbers = timeline.filled_values[:, series.known_number_channels][rows]
    changes = _standardized_changes(numbers, window[..., series.known_number_channels])

    distances = np.arange(1, series.horizon + 1)
    position = np.stack([2 * distances / series.horizon - 1, 1 / distances], axis=1)
    first_step = steps.min()
    calendar = calendar_features(timeline.times_at(np.arange(first_step, steps.max() + 1)), series.step_features)
    groups = [lags.reshape(shape), known, changes, np.tile(position, (len(starts), 1, 1)), calendar[steps - first_step]]
    return np.concatenate([units.prior, *groups] if units else groups, axis=2)


def _standardized_changes(values: Array, past: Array) -> Array:
    """How far `values` lie from the mean of their `past`. Unlike a price itself, that means the same in any series."""
    is_observed = ~np.isnan(past)
    past = np.nan_to_num(past)
    mean = masked_mean(past, is_observed)
    spread = np.sqrt(masked_mean((past - mean) ** 2, is_observed)) + CONSTANT_SCALE_OVER_LEVEL * abs(mean)
    changes = np.clip(values - mean, -MAX_CHANGE * spread, MAX_CHANGE * spread)
    return changes / np.where(spread > 0, spread, 1)


def _backfill(windows: Array) -> Array:
    """Replace the leading NaNs in [sample, step, target] by the first value, as if those rows were absent."""
    is_missing = np.isnan(windows)
    first_values = np.take_along_axis(windows, is_missing.argmin(axis=1, keepdims=True), axis=1)
    return np.where(is_missing, first_values, windows)

"""The rules for which steps of a timeline start a forecast that can be trained on or scored.

Each gives the step indices of those *starts*. A timeline may begin with a *history*: rows from another table.
"""

import numpy as np

from netapix.backends.types import Array
from netapix.features.series.schema import Series
from netapix.features.series.timelines import Timeline

MIN_OBSERVED_SHARE = 0.25  # of a window's steps that must have a target


def after_full_history(series: Series, timeline: Timeline) -> Array:
    """The steps at which the first target is known, and in enough of a whole window before."""
    steps = timeline.step_indices[~np.isnan(timeline.targets[:, 0])]
    observed_in_window = np.arange(len(steps)) - np.searchsorted(steps, steps - series.window)
    return steps[(steps >= series.min_history) & (observed_in_window >= MIN_OBSERVED_SHARE * series.window)]


def after_short_history(series: Series, timeline: Timeline) -> Array:
    """The steps at which the first target is known, after a good season of it, or half of a shorter series."""
    steps = timeline.step_indices[~np.isnan(timeline.targets[:, 0])]
    min_count = min(series.window, series.seasonal_period + 2, len(steps) // 2)
    return steps[max(2, min_count) :]


def at_own_rows(timeline: Timeline) -> Array:
    """The steps after the history at which a target is known, and was before."""
    has_value = ~np.isnan(timeline.targets)
    has_past = has_value.cumsum(axis=0) > 1
    return timeline.step_indices[(has_value & has_past).any(axis=1) & ~timeline.is_history]


def at_end_of_history(series: Series, timeline: Timeline) -> tuple[Array, int]:
    """The one step after the history, if a truth lies within the horizon from there; and how many lie beyond."""
    steps = timeline.step_indices[timeline.has_target & ~timeline.is_history]
    if not timeline.is_history.any():
        return steps[:0], 0
    start = timeline.step_indices[timeline.is_history][-1:] + 1
    is_beyond = steps >= start + series.horizon
    return start[:0] if is_beyond.all() else start, int(is_beyond.sum())

"""`Backtest`: where in their series some forecasts with known truths lie."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from netapix.backends.types import Array
from netapix.features.series.schema import Series
from netapix.features.series.timelines import Timeline


@dataclass(frozen=True)
class Backtest:
    """The arrays have an entry for each sample, and are sorted by series and then by start."""

    series: Series
    timelines: Sequence[Timeline]
    series_indices: Array  # into `timelines`
    starts: Array  # the step index of each forecast's first step
    naive: Array  # the seasonal naive forecast, as [sample, value]

    def take(self, rows: Array) -> Self:
        return dataclasses.replace(
            self, series_indices=self.series_indices[rows], starts=self.starts[rows], naive=self.naive[rows]
        )

    @property
    def horizon_count(self) -> float:
        """How many horizons the samples of a series span, on average."""
        _, first_samples, counts = np.unique(self.series_indices, return_index=True, return_counts=True)
        spans = self.starts[first_samples + counts - 1] - self.starts[first_samples] + 1
        return float(spans.mean() / self.series.horizon)

    @functools.cached_property
    def mase_scales(self) -> Array:
        """MASE's denominators, as [series, target]: the error of the seasonal naive forecast, one step ahead.

        It is taken within a series' history, if it has one in another table. It is NaN for a series that never changes.
        """
        scales = []
        for timeline in self.timelines:
            past = timeline.take(timeline.is_history) if timeline.is_history.any() else timeline
            errors = naive_errors(past, self.series.seasonal_period)
            if np.isnan(errors).all():  # it is shorter than a season
                errors = naive_errors(past, lag=1)
            totals = np.nansum(errors, axis=0)
            scales.append(np.where(totals > 0, totals, np.nan) / np.maximum((~np.isnan(errors)).sum(axis=0), 1))
        return np.array(scales)

    def steps_from_end(self) -> Array:
        """For each sample, the number of later ones in its series. It is infinite in the first half of a series."""
        counts = np.bincount(self.series_indices)
        later_counts = np.cumsum(counts)[self.series_indices] - 1 - np.arange(len(self.starts))
        return np.where(later_counts < counts[self.series_indices] // 2, later_counts, np.inf)

    def without_held_out(self, targets: Array, held_out: Array) -> Array:
        """The `targets` with NaN wherever an earlier sample reaches the steps of the `held_out` samples."""
        first_held_out = np.full(len(self.timelines), np.inf)
        np.minimum.at(first_held_out, self.series_indices[held_out], self.starts[held_out])
        steps = self.starts[:, None] + np.arange(self.series.horizon)
        is_hidden = steps >= first_held_out[self.series_indices, None]
        is_hidden[held_out] = False
        return np.where(is_hidden.repeat(self.series.targets, axis=1), np.nan, targets)


def naive_errors(timeline: Timeline, lag: int) -> Array:
    """The absolute difference of each row's targets from those `lag` steps before, with NaN where one is missing."""
    return abs(timeline.targets - timeline.targets_at(timeline.step_indices - lag))

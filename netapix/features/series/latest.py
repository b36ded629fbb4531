"""Reads the sample that follows each series' last value, with all that casts doubt on its forecast.

A *timeline* is one of a table's series on a regular grid of steps, and a forecast's *start* is its first step's index.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from netapix.backends.types import Array
from netapix.errors import format_list, pluralize
from netapix.features.diagnostics import Diagnostics
from netapix.features.rows import ArrayRows, Origin
from netapix.features.series.reading import read_timelines
from netapix.features.series.schema import Series
from netapix.features.series.timelines import Timeline, in_file_order
from netapix.features.series.windows import cut_samples, ends_in_spike
from netapix.features.table.category import Category

if TYPE_CHECKING:
    from netapix.formats.tables.table import DataTable

MAX_FLOAT32_OFFSET = 2**19  # scales from 0, at which float32 resolves a sixteenth of one


def read_latest(series: Series, table: DataTable, diagnostics: Diagnostics, is_float32: bool) -> ArrayRows:
    """One sample for each series. That of a series which cannot be forecast is zeros, and its origin says why."""
    timelines = read_timelines(series, table, diagnostics)
    if series.keeps_file_order:
        timelines = [timelines[index] for index in in_file_order(timelines)]
    latest_time = max(timeline.times[timeline.has_target].max(initial=-np.inf) for timeline in timelines)

    samples = np.zeros((len(timelines), series.size))
    origins = []
    for sample, timeline in zip(samples, timelines, strict=True):
        problem = _reason_to_skip(series, timeline, latest_time)
        if problem:
            diagnostics.warn(None, timeline.rows[-1], problem)
            origins.append(Origin(timeline.rows[-1:], timeline.ids, (), problem))
            continue
        forecast = _LatestForecast(series, timeline, diagnostics)
        forecast.check(latest_time)
        sample[:] = cut_samples(series, timeline, np.array([forecast.start]))
        if is_float32 and series.largest_offset(sample[None]) > MAX_FLOAT32_OFFSET:
            forecast.warn(
                f"{timeline.title} changes so little for its size that its forecast is rounded; train on it too"
            )
        origins.append(forecast.origin())

    if all(origin.problem for origin in origins):
        for origin in origins:
            diagnostics.reject(None, origin.rows[-1], origin.problem)
    diagnostics.restrict_warnings_to(np.concatenate([origin.rows for origin in origins]))
    return ArrayRows(samples, origins=origins)


def _reason_to_skip(series: Series, timeline: Timeline, latest_time: float) -> str | None:
    """Why a series that is new, or has ended, gets no forecast. `latest_time` is that of any series' last value."""
    is_unknown = np.isnan(timeline.targets).all(axis=0)
    if is_unknown.all() or (is_unknown.any() and series.is_scaled_by_series):
        name = series.target_names[is_unknown.argmax()]
        return f"a forecast needs earlier values of {name}, and {timeline.title} has none"
    if series.future and timeline.has_target[-1] and timeline.times[-1] < latest_time:
        last_time = series.clock.format_time(timeline.times[-1])
        return f"{timeline.title} ends at {last_time}, before others and without rows to forecast, so it is left out"
    return None


class _LatestForecast:
    """The forecast after a timeline's last value. Messages about it name that value's row."""

    def __init__(self, series: Series, timeline: Timeline, diagnostics: Diagnostics) -> None:
        self._series = series
        self._timeline = timeline
        self._diagnostics = diagnostics
        self._row = timeline.rows[timeline.has_target][-1]
        step_indices = timeline.step_indices
        self.start = int(step_indices[timeline.has_target][-1]) + 1
        self._steps = self.start + np.arange(series.horizon)
        self._in_window = (self.start - series.window <= step_indices) & (step_indices < self.start)
        self._in_horizon = np.isin(step_indices, self._steps)

    def origin(self) -> Origin:
        timeline = self._timeline
        rows = timeline.rows[self._in_window]
        if self._series.future:
            rows = np.append(timeline.rows[self._in_horizon], rows)
        return Origin(rows, timeline.ids, timeline.format_times(self._steps), timeline=timeline, start=self.start)

    def warn(self, text: str) -> None:
        self._diagnostics.warn(None, self._row, text)

    def check(self, latest_time: float) -> None:
        self._check_history()
        if self._series.future:
            self._check_known_inputs()
        else:
            self._check_unused_inputs()
        if self._timeline.times_at(self._steps[-1:])[0] < latest_time:
            self.warn("this series ends so long before others that all of its forecast lies in their past")

    def _check_history(self) -> None:
        series = self._series
        timeline = self._timeline
        window = series.window
        subjects = [
            timeline.title if series.targets == 1 else f"'{name}' in {timeline.title}" for name in series.target_names
        ]
        observed_counts = (~np.isnan(timeline.targets[self._in_window])).sum(axis=0).tolist()
        for subject, count in zip(subjects, observed_counts, strict=True):
            if self.start < window or 2 * count < window:
                self.warn(f"the model goes by {series.min_history} steps, and {subject} has {count}")
            elif count < window:
                self.warn(f"{subject} lacks {window - count} of its last {window} steps, which are filled in")

        length = self.start - int(timeline.step_indices[timeline.has_target][0])
        if window <= length < series.min_history:
            self.warn(f"the model goes by {series.min_history} steps, and {timeline.title} has {length}")
        if series.is_scaled_by_series:
            for subject in np.array(subjects)[ends_in_spike(series, timeline, self.start)]:
                self.warn(f"the last value of {subject} is far from the usual ones, and is taken as a one-off")

    def _check_known_inputs(self) -> None:
        """Reject a series that lacks a row for a step to forecast, or a value that training always had."""
        series = self._series
        timeline = self._timeline
        rows, has_row = timeline.latest_rows(self._steps)
        if not has_row.all():
            problem = (
                f"this model takes {format_list(series.future, 20)} for the {pluralize(series.horizon, 'step')} after "
                f"the last value, and {timeline.title} has no row for {self._first_time(~has_row)}; add those rows, "
                f"with {format_list(series.target_names)} left empty"
            )
            self._diagnostics.reject(None, self._row, problem)
            return
        for column in series.future_columns:
            is_missing = np.isnan(timeline.values[rows, series.channel_indices[column.name][0]])
            if is_missing.all() or (is_missing.any() and not column.missing_share):
                time = self._first_time(is_missing)
                problem = f"'{column.name}' must be known ahead, and {timeline.title} has no value for {time}"
                self._diagnostics.reject(None, self._row, problem)
            else:
                gap_rows = timeline.rows[rows[is_missing]]
                self._diagnostics.warn(column.name, gap_rows, "a gap, which takes the value before it")

    def _first_time(self, step_mask: Array) -> str:
        return self._timeline.format_times(self._steps[step_mask])[0]

    def _check_unused_inputs(self) -> None:
        """Warn if the steps to forecast have values that their author may expect to count."""
        series = self._series
        values_ahead = self._timeline.values[self._in_horizon]
        names = []
        for column in series.channels[series.targets :]:
            values = values_ahead[:, series.channel_indices[column.name]]
            is_given = values == 1 if isinstance(column, Category) else ~np.isnan(values)
            if is_given.any():
                names.append(column.name)
        if names:
            self.warn(
                f"the values of {format_list(names)} in the steps to forecast are not used; `init --future` would"
            )

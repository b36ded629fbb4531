"""`Series`: the schema that turns a table's rows into timelines, and the timelines into sliding windows.

A *timeline* is one series on a regular grid of time steps, and a *step index* is a position on that grid.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from netapix import notices
from netapix.backends.types import Array
from netapix.errors import DataError
from netapix.features.diagnostics import Diagnostics
from netapix.features.series.calendar import FEATURE_WIDTHS, calendar_features
from netapix.features.series.clock import UNITS, Clock
from netapix.features.table.category import Category
from netapix.features.table.column import Column
from netapix.features.table.spelling import read_labels
from netapix.spec import Spec

if TYPE_CHECKING:
    from netapix.formats.tables.table import DataTable


class SeriesRows(NamedTuple):
    """One series' rows, in time order."""

    ids: dict[str, str]  # the cells that identify the series, by column
    rows: Array  # indices into the table
    times: Array


class Timeline(NamedTuple):
    """One series on its clock's grid, with at most one row for each step."""

    ids: dict[str, str]
    rows: Array
    times: Array
    step_indices: Array  # each row's number of steps since the first
    values: Array  # [row, channel], with NaN where a value is missing

    def head(self, count: int) -> Timeline:
        return Timeline(self.ids, self.rows[:count], self.times[:count], self.step_indices[:count], self.values[:count])


@dataclass
class Repairs:
    """Counts of what had to be fixed to make timelines of a table's rows."""

    is_reordered: bool = False
    copies: int = 0  # rows dropped for an equal row of the same step
    conflicts: int = 0  # rows dropped for a different row of the same step
    missing_steps: int = 0
    empty_cells: int = 0
    rows_without_time: int = 0

    def describe(self) -> str:
        counts = {
            f"dropped {self.copies:,} repeated rows": self.copies,
            f"dropped {self.conflicts:,} rows for a later one of the same step": self.conflicts,
            f"filled {self.missing_steps:,} missing steps from the step before": self.missing_steps,
            f"filled {self.empty_cells:,} empty cells from the row before": self.empty_cells,
            f"left out {self.rows_without_time:,} rows without a time": self.rows_without_time,
        }
        phrases = ["sorted the rows by time"] if self.is_reordered else []
        return "; ".join(phrases + [phrase for phrase, count in counts.items() if count])


def split_series(table: DataTable, times: Array, keys: Sequence[str]) -> Iterator[SeriesRows]:
    """Group a table's rows by the columns `keys`, and sort each group by time. Rows whose time is NaN are left out."""
    factorized = {name: read_labels(table[name], table.decimals.get(name)) for name in keys}
    key_indices = [indices for indices, _ in factorized.values()]
    order = np.lexsort((times, *key_indices[::-1]))
    order = order[~np.isnan(times[order])]
    if not len(order):
        raise DataError(f"{table.source}: no row has a time")
    key_changes = np.zeros(len(order) - 1, bool)
    for indices in key_indices:
        key_changes |= np.diff(indices[order]) != 0
    for rows in np.split(order, np.flatnonzero(key_changes) + 1):
        ids = {name: labels[indices[rows[0]]] for name, (indices, labels) in factorized.items()}
        yield SeriesRows(ids, rows, times[rows])


@dataclass(frozen=True)
class Series:
    """The schema of one or more time series in a table.

    A sample is a window of [step, channel], and then the calendar features of the step after it. The window's last
    channel flags the steps whose target was imputed.
    """

    time: Column
    keys: tuple[str, ...]  # the columns that tell one series from another
    channels: tuple[Column, ...]  # the targets come first
    targets: int  # how many of the channels are forecast
    clock: Clock
    window: int  # steps that the model sees
    horizon: int  # steps that it forecasts
    features: tuple[str, ...] = ()  # the names of the calendar features
    season: int = 1  # the naive forecast repeats the value from this many steps before

    def validate(self) -> None:
        are_positive = min(self.targets, self.horizon, self.season, self.clock.step) > 0
        are_names_valid = set(self.features) <= set(FEATURE_WIDTHS) and self.clock.unit in UNITS
        if not (are_positive and are_names_valid and self.season <= self.window and self.targets <= len(self.channels)):
            raise ValueError("its 'series' is malformed")

    def replace(self, **changes: object) -> Series:
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]

    @property
    def target_names(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.channels[: self.targets])

    @property
    def widths(self) -> list[int]:
        """The number of values that each column has in one step. A category is one-hot."""
        return [len(column.values) if isinstance(column, Category) else 1 for column in self.channels]

    @property
    def window_spec(self) -> Spec:
        return Spec.of(self.window, sum(self.widths) + 1)

    @property
    def size(self) -> int:
        """The number of values in a sample."""
        return self.window_spec.size + sum(FEATURE_WIDTHS[name] for name in self.features)

    def timelines(self, table: DataTable, diagnostics: Diagnostics) -> list[Timeline]:
        """Read a table as one timeline for each series, and note what had to be repaired.

        A bad row that is to be skipped counts as a missing step.
        """
        values = np.hstack([self._read_channel(column, table, diagnostics) for column in self.channels], dtype=float)
        times = self.time.transform(table, diagnostics)[:, 0]
        diagnostics.raise_if_errors()
        repairs = Repairs(rows_without_time=int((np.isnan(times) & ~diagnostics.failed).sum()))
        all_series = list(split_series(table, np.where(diagnostics.failed, np.nan, times), self.keys))
        timelines = [self._timeline(series_rows, values, repairs, diagnostics) for series_rows in all_series]
        description = repairs.describe()
        if description:
            notices.note(f"{table.source}: {description}")
        return timelines

    def _read_channel(self, column: Column, table: DataTable, diagnostics: Diagnostics) -> Array:
        """One column's values as [row, width]."""
        values = column.transform(table, diagnostics)
        if column not in self.channels[: self.targets]:
            column.warn_of_missing(column.is_missing(table, values), diagnostics)
        if isinstance(column, Category):
            return values == 1 + np.arange(
                len(column.values)
            )  # one-hot; all 0 for an unknown category, whose code is 0
        return values

    def _timeline(self, series_rows: SeriesRows, values: Array, repairs: Repairs, diagnostics: Diagnostics) -> Timeline:
        """Put one series on the grid, keeping the last of several rows for one step. It adds to `repairs`."""
        step_indices = self.clock.step_indices(series_rows.times, series_rows.times[0])
        is_last = np.append(np.diff(step_indices) > 0, True)
        rows = series_rows.rows[is_last]
        timeline = Timeline(series_rows.ids, rows, series_rows.times[is_last], step_indices[is_last], values[rows])

        comparable = np.nan_to_num(values[series_rows.rows], nan=np.inf)  # so that two missing values are equal
        dropped = np.flatnonzero(~is_last)
        is_copy = (comparable[dropped] == comparable[dropped + 1]).all(axis=1)
        conflicting_steps = step_indices[dropped[~is_copy]]
        kept_rows = rows[np.searchsorted(timeline.step_indices, conflicting_steps)]
        message = "rows of one step differ, and only the last is used"
        diagnostics.warn_unlike_training(column=None, rows=kept_rows, text=message)

        repairs.is_reordered |= bool((np.diff(rows) < 0).any())
        repairs.copies += int(is_copy.sum())
        repairs.conflicts += int((~is_copy).sum())
        repairs.missing_steps += int(timeline.step_indices[-1]) + 1 - len(rows)
        repairs.empty_cells += int(np.isnan(timeline.values).sum())
        return timeline

    def windows(self, timeline: Timeline, step_indices: Array, times: Array) -> Array:
        """The samples whose forecasts start at these `step_indices` and `times`. Missing values are forward-filled."""
        steps = step_indices[:, None] + np.arange(-self.window, 0)
        rows = (np.searchsorted(timeline.step_indices, steps, "right") - 1).clip(0)  # the latest row up to each step
        lacks_row = timeline.step_indices[rows] != steps
        lacks_target = np.isnan(timeline.values[rows, : self.targets]).any(axis=2)
        is_imputed = lacks_row | lacks_target
        windows = np.concatenate([_forward_fill(timeline.values)[rows], is_imputed[..., None]], axis=2)

        targets = windows[..., : self.targets]
        # A model of format version 2 was trained with leading NaNs imputed by the mean, so those are left in.
        if np.isnan(targets).any() and not self.channels[0].is_legacy:
            targets[:] = _backfill(targets)
        return np.hstack([windows.reshape(len(step_indices), -1), calendar_features(times, self.features)])

    def future_targets(self, timeline: Timeline, step_indices: Array) -> Array:
        """The targets of the forecasts that start at these `step_indices`, with NaN where there is none."""
        steps = step_indices[:, None] + np.arange(self.horizon)
        rows = np.searchsorted(timeline.step_indices, steps).clip(max=len(timeline.step_indices) - 1)
        is_present = (timeline.step_indices[rows] == steps)[..., None]
        return np.where(is_present, timeline.values[rows, : self.targets], np.nan).reshape(len(step_indices), -1)

    def naive_forecast(self, samples: Array) -> Array:
        """The seasonal naive forecast for a batch of samples."""
        windows = samples[:, : self.window_spec.size].reshape(len(samples), self.window, -1)
        steps = np.arange(self.horizon) % self.season - self.season
        return np.nan_to_num(windows[:, steps, : self.targets]).reshape(len(samples), -1)


def _forward_fill(values: Array) -> Array:
    """Replace each NaN in [row, channel] by the last value above it, if there is one."""
    observed_rows = np.where(np.isnan(values), 0, np.arange(len(values))[:, None])
    return np.take_along_axis(values, np.maximum.accumulate(observed_rows), axis=0)


def _backfill(windows: Array) -> Array:
    """Replace the leading NaNs in [sample, step, target] by the first value, as if those rows were absent."""
    is_missing = np.isnan(windows)
    first_values = np.take_along_axis(windows, is_missing.argmin(axis=1, keepdims=True), axis=1)
    return np.where(is_missing, first_values, windows)

"""`Timeline`: one of a table's series on a regular grid of steps. Once read, it has at most one row for each."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from netapix.backends.types import Array
from netapix.errors import DataError, format_list
from netapix.features.diagnostics import Diagnostics
from netapix.features.series.clock import Clock, usual_month_day
from netapix.features.series.time_column import Time, format_offset
from netapix.features.table.column import Column
from netapix.features.table.spelling import read_labels

if TYPE_CHECKING:
    from netapix.formats.tables.table import DataTable

NO_ROW = -1  # in `Timeline.rows`, for a step that comes from another table
RECENT_ROWS = 12  # that show which day of the month a series keeps to
_ROW_FIELDS = ("rows", "times", "offsets", "values")  # of a `Timeline`, with an entry for each row


class SeriesRows(NamedTuple):
    """One series' rows, in time order."""

    ids: dict[str, str]  # the cells that identify the series, by column
    rows: Array  # indices into the table
    times: Array


@dataclass(frozen=True)
class Timeline:
    """One series on its clock's grid. The arrays but `static` have an entry for each row."""

    ids: dict[str, str]
    clock: Clock
    rows: Array
    times: Array  # local
    offsets: Array  # from UTC, or NaN
    values: Array  # [row, channel], with NaN where a value is missing
    static: Array
    target_count: int

    @functools.cached_property
    def step_indices(self) -> Array:
        """Each row's number of steps since the first."""
        return self.locate(self)

    def locate(self, other: Timeline) -> Array:
        """The step indices that the rows of `other` have on this timeline's grid."""
        origin = grid_times(self.clock, self.times[:1], self.offsets[:1])[0]
        return self.clock.step_indices(grid_times(self.clock, other.times, other.offsets), origin)

    @property
    def targets(self) -> Array:
        return self.values[:, : self.target_count]

    @property
    def is_history(self) -> Array:
        """A mask of the rows that come from another table."""
        return self.rows == NO_ROW

    @property
    def has_target(self) -> Array:
        """A mask of the rows that have a value for any target."""
        return np.asarray(~np.isnan(self.targets).all(axis=1))

    @functools.cached_property
    def filled_values(self) -> Array:
        """The values with each NaN replaced by the last value above it, if there is one."""
        observed_rows = np.where(np.isnan(self.values), 0, np.arange(len(self.values))[:, None])
        return np.take_along_axis(self.values, np.maximum.accumulate(observed_rows), axis=0)

    @property
    def title(self) -> str:
        return f"series {format_list(list(self.ids.values()))}" if self.ids else "this series"

    def take(self, rows: Array | slice) -> Timeline:
        """The timeline of some of its rows. Its steps count from the first of those."""
        arrays = {name: getattr(self, name)[rows] for name in _ROW_FIELDS}
        return dataclasses.replace(self, **arrays)

    def after(self, earlier: Timeline) -> Timeline:
        """This timeline, with the rows of another table's `earlier` one before its own."""
        earlier = dataclasses.replace(earlier, rows=np.full(len(earlier.rows), NO_ROW))
        arrays: dict[str, Any] = {}
        for name in _ROW_FIELDS:
            arrays[name] = np.concatenate([getattr(earlier, name), getattr(self, name)])
        return dataclasses.replace(self, **arrays, static=np.where(np.isnan(self.static), earlier.static, self.static))

    def latest_rows(self, steps: Array) -> tuple[Array, Array]:
        """The index of the latest row up to each step, or else the first; and whether it is that step's own."""
        rows = (np.searchsorted(self.step_indices, steps, "right") - 1).clip(0)
        return rows, self.step_indices[rows] == steps

    def targets_at(self, steps: Array) -> Array:
        """The targets of these steps, along a new last axis, with NaN where there is none."""
        rows, is_own = self.latest_rows(steps)
        return np.where(is_own[..., None], self.targets[rows], np.nan)

    def times_at(self, steps: Array) -> Array:
        """The time of each step: its row's, or else the one that follows from the row before."""
        rows, is_own = self.latest_rows(steps)
        month_day = usual_month_day(self.times[-RECENT_ROWS:]) if self.clock.unit == "month" else None
        later_times = self.clock.times_after(self.times[rows], steps - self.step_indices[rows], month_day)
        return np.where(is_own, self.times[rows], later_times)

    def format_times(self, steps: Array) -> list[str]:
        """The times of these steps as text. A time of day has the latest offset from UTC, if the rows have any."""
        texts = [self.clock.format_time(time) for time in self.times_at(steps).tolist()]
        if not self.clock.counts_elapsed_time:
            return texts
        offsets = self.offsets[self.latest_rows(steps)[0]].tolist()
        return [
            text if np.isnan(offset) else text + format_offset(offset)
            for text, offset in zip(texts, offsets, strict=True)
        ]


def grid_times(clock: Clock, times: Array, offsets: Array) -> Array:
    """The times that the clock counts its steps in: UTC, or the local ones."""
    return times - np.nan_to_num(offsets) if clock.counts_elapsed_time else times


def read_times(time: Column, table: DataTable, diagnostics: Diagnostics) -> tuple[Array, Array]:
    """Each row's local time, and its offset from UTC or NaN."""
    times = time.transform(table, diagnostics)[:, 0]
    if isinstance(time, Time) and time.offsets:
        return times, time.read_offsets(table, diagnostics)
    return times, np.full(len(times), np.nan)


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


def in_file_order(timelines: Sequence[Timeline]) -> list[int]:
    """The indices of the timelines, in the order in which their table first names them."""
    first_rows = [timeline.rows[~timeline.is_history].min() for timeline in timelines]
    return np.argsort(first_rows).tolist()

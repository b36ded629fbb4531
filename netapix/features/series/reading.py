"""Reads a table as *timelines*, one for each series, and repairs or refuses its repeats and gaps."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from netapix import notices
from netapix.backends.types import Array
from netapix.errors import DataError, format_list
from netapix.features.diagnostics import Diagnostics
from netapix.features.series.schema import Series
from netapix.features.series.timelines import Timeline, grid_times, read_times, split_series
from netapix.features.table.category import Category
from netapix.features.table.column import Column

if TYPE_CHECKING:
    from netapix.formats.tables.table import DataTable

# The shares of a series' rows that `duplicates=few` drops: for a later row of the same time, and in all. An unsteady
# clock puts different times into one step.
MAX_CORRECTED_SHARE = 0.1
MAX_MERGED_SHARE = 1 / 3
MAX_QUIET_GAP_SHARE = 0.2  # of the steps, or of a column's cells, that may be filled in without a warning


@dataclass
class _Repairs:
    """Counts of what had to be fixed to make timelines of a table's rows."""

    is_reordered: bool = False
    copies: int = 0  # rows dropped for an equal row of the same step
    conflicts: int = 0  # rows merged with a different row of the same step
    missing_steps: int = 0
    empty_cells: int = 0
    rows_without_time: int = 0

    def describe(self, duplicates: str) -> str:
        merged = "averaged {:,} rows with" if duplicates == "mean" else "dropped {:,} rows for"
        counts = {
            f"dropped {self.copies:,} repeated rows": self.copies,
            f"{merged.format(self.conflicts)} a later one of the same step": self.conflicts,
            f"filled {self.missing_steps:,} missing steps from the step before": self.missing_steps,
            f"filled {self.empty_cells:,} empty cells from the row before": self.empty_cells,
            f"left out {self.rows_without_time:,} rows without a time": self.rows_without_time,
        }
        phrases = ["sorted the rows by time"] if self.is_reordered else []
        return "; ".join(phrases + [phrase for phrase, count in counts.items() if count])


def read_timelines(series: Series, table: DataTable, diagnostics: Diagnostics) -> list[Timeline]:
    """One timeline for each series, sorted by their ids. It notes what had to be repaired.

    A bad row that is to be skipped counts as a missing step.
    """
    return _TimelineReader(series, table, diagnostics).read()


class _TimelineReader:
    def __init__(self, series: Series, table: DataTable, diagnostics: Diagnostics) -> None:
        self._series = series
        self._table = table
        self._diagnostics = diagnostics
        self._repairs = _Repairs()

    def read(self) -> list[Timeline]:
        series = self._series
        diagnostics = self._diagnostics
        values = self._read_channels()
        static = {column: self._read_static(column) for column in series.static}
        times, offsets = read_times(series.time, self._table, diagnostics)
        diagnostics.raise_if_errors()
        self._repairs.rows_without_time = int((np.isnan(times) & ~diagnostics.failed).sum())

        sort_times = np.where(diagnostics.failed, np.nan, grid_times(series.clock, times, offsets))
        timelines = []
        for ids, rows, _ in split_series(self._table, sort_times, series.keys):
            timeline = Timeline(
                ids=ids,
                clock=series.clock,
                rows=rows,
                times=times[rows],
                offsets=offsets[rows],
                values=values[rows],
                static=self._static_values(static, rows),
                target_count=series.targets,
            )
            timelines.append(self._merge_duplicates(timeline))
            self._count_gaps(timelines[-1])
        self._warn_of_respelled_names(timelines)
        if diagnostics.is_training:
            self._warn_of_many_gaps(timelines)
        description = self._repairs.describe(series.duplicates)
        if description:
            notices.note(f"{self._table.source}: {description}")
        return timelines

    def _warn_of_respelled_names(self, timelines: Sequence[Timeline]) -> None:
        """Warn of series like `North` and `north.`, which are likely one."""
        from netapix.formats.tables.table import name_key

        by_loose_ids: dict[tuple[str, ...], Timeline] = {}
        for timeline in timelines:
            loose_ids = tuple(name_key(name).rstrip(".") for name in timeline.ids.values())
            other = by_loose_ids.setdefault(loose_ids, timeline)
            if other is not timeline:
                problem = f"{timeline.title} and {other.title} are taken as two, though only their spelling differs"
                self._diagnostics.warn(None, np.append(timeline.rows, other.rows), problem)

    def _warn_of_many_gaps(self, timelines: Sequence[Timeline]) -> None:
        """Warn of so many gaps that they may stand for 0, or come from times that were misread."""
        source = self._table.source
        missing_steps = self._repairs.missing_steps
        step_count = missing_steps + sum(len(timeline.rows) for timeline in timelines)
        if missing_steps > MAX_QUIET_GAP_SHARE * step_count:
            notices.warn(
                f"{source}: {missing_steps:,} of {step_count:,} steps of {self._series.clock} have no row, and count "
                "as unknown. If they mean 0, add their rows; if the times are misread, set time_format= or step="
            )
        for column in self._series.future_columns:
            if not isinstance(column, Category) and (column.missing_share or 0) > MAX_QUIET_GAP_SHARE:
                notices.warn(
                    f"{source}: {column.missing_share:.0%} of '{column.name}' is empty, and takes the value before; "
                    "if that means 0, write it"
                )

    def _read_channels(self) -> Array:
        """All channels as [row, channel]. A row without a target need have only what is known ahead."""
        series = self._series
        table = self._table
        channels = [column.transform(table, self._diagnostics) for column in series.channels[: series.targets]]
        has_target = ~np.isnan(np.hstack(channels)).all(axis=1)
        for name, values in zip(series.target_names, channels, strict=True):
            if name in series.nonnegative:
                self._diagnostics.warn(name, values[:, 0] < 0, "a value below 0, which this model never forecasts")

        for column in series.channels[series.targets :]:
            values = column.transform(table, self._diagnostics)
            is_missing = column.is_missing(table, values)
            is_known_ahead = column.name in series.future
            column.warn_of_missing(is_missing & (has_target | is_known_ahead), self._diagnostics)
            if isinstance(column, Category):
                values = _one_hot(column, values)
                if is_known_ahead and "" not in column.values:
                    values[is_missing] = np.nan
            channels.append(values)
        return np.hstack(channels, dtype=float)

    def _read_static(self, column: Column) -> Array:
        """A column's numbers, or its category indices, with NaN for an empty cell."""
        values = column.transform(self._table, self._diagnostics)
        return np.where(column.is_missing(self._table, values), np.nan, values[:, 0])

    def _static_values(self, static: Mapping[Column, Array], rows: Array) -> Array:
        """One series' static columns side by side, each from the latest row that has it."""
        parts = [np.empty(0)]
        for column, all_values in static.items():
            values = all_values[rows]
            values = values[~np.isnan(values)]
            if len(np.unique(values)) > 1:
                self._diagnostics.warn(column.name, rows, "several values in one series, of which the last is used")
            if not len(values) and not column.missing_share:
                self._diagnostics.warn(column.name, rows, "no value for this series")
            latest = values[-1] if len(values) else np.nan
            parts.append(_one_hot(column, np.array([latest])) if isinstance(column, Category) else np.array([latest]))
        return np.concatenate(parts)

    def _merge_duplicates(self, timeline: Timeline) -> Timeline:
        """Leave one row for each step, by the schema's rule for rows that differ."""
        steps = timeline.step_indices
        is_last = np.append(np.diff(steps) > 0, True)
        if is_last.all():
            return timeline
        # Infinity makes two missing values equal.
        comparable = np.nan_to_num(np.column_stack([timeline.times, timeline.values]), nan=np.inf)
        earlier = np.flatnonzero(~is_last)
        conflicts = earlier[(comparable[earlier] != comparable[earlier + 1]).any(axis=1)]
        self._repairs.copies += len(earlier) - len(conflicts)
        self._repairs.conflicts += len(conflicts)

        merged = timeline.take(is_last)
        if self._series.duplicates == "mean":
            starts = np.flatnonzero(np.append(True, is_last[:-1]))
            sums = np.add.reduceat(np.nan_to_num(timeline.values), starts)
            counts = np.add.reduceat(~np.isnan(timeline.values), starts, dtype=float)
            return dataclasses.replace(merged, values=sums / np.where(counts, counts, np.nan))
        if len(conflicts) and self._series.duplicates != "last":
            self._refuse_conflicts(timeline, conflicts)
        kept_rows = merged.rows[np.searchsorted(steps[is_last], steps[conflicts])]
        self._diagnostics.warn(None, kept_rows, "rows of one step differ, and only the last is used")
        return merged

    def _refuse_conflicts(self, timeline: Timeline, conflicts: Array) -> None:
        """Raise if too many of these rows, each of which differs from the next, have its time or its step."""
        times = grid_times(timeline.clock, timeline.times, timeline.offsets)
        at_same_time = conflicts[times[conflicts] == times[conflicts + 1]]
        are_corrections = len(at_same_time) <= max(1, MAX_CORRECTED_SHARE * len(times))
        if self._series.duplicates == "few" and are_corrections and len(conflicts) <= MAX_MERGED_SHARE * len(times):
            return
        table = self._table
        first = at_same_time[0] if len(at_same_time) else conflicts[0]
        row, other_row = timeline.rows[first : first + 2].tolist()
        shared = "a time" if len(at_same_time) else f"a step of {timeline.clock}"
        other_names = [
            name for name in table.names if name not in (*self._series.target_names, *self._series.time_names)
        ]
        differing = [name for name in other_names if table[name].cell(row) != table[name].cell(other_row)]
        remedies = ["Remove one of them"]
        if self._diagnostics.is_training:
            if not len(at_same_time):
                remedies.append("set a shorter step=, or number the periods in a column and take that as the time")
            if differing:
                remedies.append(f"add the column that tells their series apart to series= ({format_list(differing)}?)")
            remedies.append("set duplicates=mean or duplicates=last")
        raise DataError(
            f"{table.source}: {table.position(row)} and {table.position(other_row)} share {shared} but differ, "
            f"as {len(conflicts):,} of the {len(times):,} rows of {timeline.title} do. {', or '.join(remedies)}"
        )

    def _count_gaps(self, timeline: Timeline) -> None:
        """Count what windows will fill in. Rows after the last target are no gaps, but the steps to forecast."""
        repairs = self._repairs
        repairs.is_reordered |= bool((np.diff(timeline.rows) < 0).any())
        rows_with_target = np.flatnonzero(timeline.has_target)
        if len(rows_with_target):
            last_row = int(rows_with_target[-1])
            repairs.missing_steps += int(timeline.step_indices[last_row]) - last_row
            repairs.empty_cells += int(np.isnan(timeline.values[: last_row + 1]).sum())


def _one_hot(column: Category, indices: Array) -> Array:
    """It is all 0 for an unknown category, whose index is 0, and all NaN for an index of NaN."""
    return np.where(np.isnan(indices), np.nan, indices == 1 + np.arange(len(column.values)))

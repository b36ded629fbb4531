"""How a table's rows become timelines, and those become windows."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from netapix import notices
from netapix.backends.types import Array
from netapix.errors import DataError
from netapix.features.findings import Findings
from netapix.features.series.clock import FEATURES, Clock, calendar
from netapix.features.table.category import Category
from netapix.features.table.column import Column
from netapix.features.table.spelling import read_labels
from netapix.spec import Spec

if TYPE_CHECKING:
    from netapix.formats.tables.table import Table


class SeriesRows(NamedTuple):
    """One series' rows, in time order."""

    ids: dict[str, str]  # the cells that tell it from the others
    rows: Array  # of the table
    times: Array


class Timeline(NamedTuple):
    """One series, with a row for each step that has one."""

    ids: dict[str, str]
    rows: Array
    times: Array
    slots: Array  # steps since its first
    values: Array  # [row, channel], with NaN for a gap

    def head(self, count: int) -> Timeline:
        return Timeline(self.ids, self.rows[:count], self.times[:count], self.slots[:count], self.values[:count])


@dataclass
class Repairs:
    """What had to be mended to make timelines of a table's rows."""

    is_reordered: bool = False
    copies: int = 0
    conflicts: int = 0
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
        phrases = ["put the rows in time order"] if self.is_reordered else []
        return "; ".join(phrases + [phrase for phrase, count in counts.items() if count])


def split_runs(table: Table, times: Array, keys: Sequence[str]) -> Iterator[SeriesRows]:
    """The series that the `keys` tell apart. Rows whose time is NaN are left out."""
    labelled = {name: read_labels(table[name], table.decimals.get(name)) for name in keys}
    groups = [indices for indices, _ in labelled.values()]
    order = np.lexsort((times, *groups[::-1]))
    order = order[~np.isnan(times[order])]
    if not len(order):
        raise DataError(f"{table.source}: no row has a time")
    starts_series = np.zeros(len(order) - 1, bool)
    for indices in groups:
        starts_series |= np.diff(indices[order]) != 0
    for rows in np.split(order, np.flatnonzero(starts_series) + 1):
        yield SeriesRows(
            {name: labels[indices[rows[0]]] for name, (indices, labels) in labelled.items()}, rows, times[rows]
        )


@dataclass(frozen=True)
class Series:
    """The schema of a series. A sample is a `window` of channels, and then the calendar of the step after it."""

    time: Column
    keys: tuple[str, ...]
    channels: tuple[Column, ...]  # the targets come first; a last channel flags the steps that were filled in
    targets: int
    clock: Clock
    window: int
    horizon: int
    features: tuple[str, ...] = ()  # of the calendar
    season: int = 1  # the naive forecast repeats the value of so many steps before

    def validate(self) -> None:
        are_positive = min(self.targets, self.horizon, self.season, self.clock.step) > 0
        is_known = set(self.features) <= set(FEATURES) and self.clock.unit in ("number", "second", "month", "workday")
        if not (are_positive and is_known and self.season <= self.window and self.targets <= len(self.channels)):
            raise ValueError("its 'series' is malformed")

    def replace(self, **changes: object) -> Series:
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]

    @property
    def target_names(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.channels[: self.targets])

    @property
    def widths(self) -> list[int]:
        """Of each column in a window, where a category is one-hot."""
        return [len(column.values) if isinstance(column, Category) else 1 for column in self.channels]

    @property
    def window_spec(self) -> Spec:
        return Spec.of(self.window, sum(self.widths) + 1)

    @property
    def size(self) -> int:
        return self.window_spec.size + sum(FEATURES[name] for name in self.features)

    def timelines(self, table: Table, findings: Findings) -> list[Timeline]:
        """A note says what had to be mended. A bad row that is to be skipped counts as a missing step."""
        values = np.hstack([self._read_channel(column, table, findings) for column in self.channels], dtype=float)
        times = self.time.transform(table, findings)[:, 0]
        findings.check()
        repairs = Repairs(rows_without_time=int((np.isnan(times) & ~findings.failed).sum()))
        runs = list(split_runs(table, np.where(findings.failed, np.nan, times), self.keys))
        timelines = [self._timeline(run, values, repairs, findings) for run in runs]
        if description := repairs.describe():
            notices.note(f"{table.source}: {description}")
        return timelines

    def _read_channel(self, column: Column, table: Table, findings: Findings) -> Array:
        values = column.transform(table, findings)
        if column not in self.channels[: self.targets]:
            column.warn_of_gaps(column.is_missing(table, values), findings)
        return values == 1 + np.arange(len(column.values)) if isinstance(column, Category) else values

    def _timeline(self, run: SeriesRows, values: Array, repairs: Repairs, findings: Findings) -> Timeline:
        slots = self.clock.slots(run.times, run.times[0])
        is_last = np.append(np.diff(slots) > 0, True)  # of the rows of one step
        rows = run.rows[is_last]
        timeline = Timeline(run.ids, rows, run.times[is_last], slots[is_last], values[rows])
        comparable = np.nan_to_num(values[run.rows], nan=np.inf)
        dropped = np.flatnonzero(~is_last)
        is_copy = (comparable[dropped] == comparable[dropped + 1]).all(axis=1)
        repairs.is_reordered |= bool((np.diff(rows) < 0).any())
        repairs.copies += int(is_copy.sum())
        repairs.conflicts += int((~is_copy).sum())
        repairs.missing_steps += int(timeline.slots[-1]) + 1 - len(rows)
        repairs.empty_cells += int(np.isnan(timeline.values).sum())
        contested_rows = rows[np.searchsorted(timeline.slots, slots[dropped[~is_copy]])]
        findings.warn_unlike_training(None, contested_rows, "rows of one step differ, and only the last is used")
        return timeline

    def windows(self, timeline: Timeline, slots: Array, times: Array) -> Array:
        """The samples that forecast from these steps on. Each step in a window takes the latest row up to it."""
        own_rows = np.where(np.isnan(timeline.values), 0, np.arange(len(timeline.rows))[:, None])
        filled = np.take_along_axis(timeline.values, np.maximum.accumulate(own_rows), 0)
        steps = slots[:, None] + np.arange(-self.window, 0)
        rows = (np.searchsorted(timeline.slots, steps, "right") - 1).clip(0)
        is_filled = (timeline.slots[rows] != steps) | np.isnan(timeline.values[rows, : self.targets]).any(axis=2)
        windows = np.concatenate([filled[rows], is_filled[..., None]], axis=2)
        targets = windows[..., : self.targets]
        if np.isnan(targets).any() and not self.channels[0].is_legacy:  # version 2 learnt these gaps as the mean
            targets[:] = _backfill(targets)
        return np.hstack([windows.reshape(len(slots), -1), calendar(times, self.features)])

    def futures(self, timeline: Timeline, slots: Array) -> Array:
        """The targets from these steps on, with NaN where there is none."""
        steps = slots[:, None] + np.arange(self.horizon)
        rows = np.searchsorted(timeline.slots, steps).clip(max=len(timeline.slots) - 1)
        is_present = (timeline.slots[rows] == steps)[..., None]
        return np.where(is_present, timeline.values[rows, : self.targets], np.nan).reshape(len(slots), -1)

    def naive(self, samples: Array) -> Array:
        """The seasonal naive forecast."""
        windows = samples[:, : self.window_spec.size].reshape(len(samples), self.window, -1)
        steps = np.arange(self.horizon) % self.season - self.season
        return np.nan_to_num(windows[:, steps, : self.targets]).reshape(len(samples), -1)


def _backfill(windows: Array) -> Array:
    """[sample, step, target] with the first value in place of the gaps before it, as when those rows are absent."""
    is_missing = np.isnan(windows)
    first_values = np.take_along_axis(windows, is_missing.argmin(axis=1, keepdims=True), axis=1)
    return np.where(is_missing, first_values, windows)

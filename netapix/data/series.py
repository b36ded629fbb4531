"""A table with a time column: every step that has enough steps before it is a sample."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from netapix import notices
from netapix.backends.types import Array
from netapix.data.kinds import guess_kind, why_useless
from netapix.data.samples import Samples
from netapix.data.source import ReadOptions, Source
from netapix.errors import DataError, counted, listing
from netapix.features.base import blocks
from netapix.features.clock import Clock
from netapix.features.columns.base import Column, Options
from netapix.features.columns.category import Category
from netapix.features.columns.date import Date
from netapix.features.columns.number import Boolean, Number
from netapix.features.series import Series, SeriesInput, Timeline, runs_of
from netapix.features.table import KINDS
from netapix.features.task import Task
from netapix.formats.description import Description
from netapix.formats.table import Table
from netapix.spec import Spec
from netapix.streams import spill

MOST_CATEGORIES = 12  # of a column that goes into the window, where each takes a channel
USUAL_WINDOW, LONGEST_USUAL = 28, 336
LEAST_KNOWN = 0.25  # of a window's steps


def time_column(table: Table, name: str, options: Options) -> Column:
    return Number(name) if table.is_numeric(name) else Date.of(table, name, options)


def repeated_share(table: Table, time: Column, keys: Sequence[str]) -> float:
    """Of the rows that are not mere copies, those that share their time with another of their series."""
    times = sum(len(np.unique(own)) for _, _, own in runs_of(table, time, keys))
    rows = len(set(zip(*table.texts(table.names), strict=True))) if times < len(table) else times
    return 1 - times / rows


class SeriesSource(Source):
    def __init__(self, table: Table, reading: ReadOptions) -> None:
        self.name, self.table = str(table.source), table
        if reading.task and isinstance(reading.task.input, SeriesInput):
            series, self._lines = reading.task.input.series, reading.task.input.series.timelines(table)
        else:
            series = self._series(reading)
            self._lines = series.timelines(table)
            series = self._with_window(series, reading.settings.window)
        self.series, names = series, [column.name for column in (series.time, *series.channels)]
        decimal = table.decimal or (next(iter(table.proven_marks)) if len(table.proven_marks) == 1 else None)
        given = SeriesInput(Spec.of(series.size), None, (*names, *series.keys), decimal=decimal, series=series)
        self.known = Description(
            **given.described(),
            target_shape=(series.horizon * series.targets,),
            target_columns=tuple(names[1 : 1 + series.targets]),
        )
        # For each sample: which of the series it is from, and the place in that of its first step.
        self.origins = np.array(
            [(number, row) for number, line in enumerate(self._lines) for row in self._starts(line)]
        )

    def _series(self, reading: ReadOptions) -> Series:
        table, settings = self.table, reading.settings
        if not reading.target or reading.autoencoder:
            raise DataError(f"{self.name}: say which column to forecast, with target= in [config]")
        time = time_column(table, table.resolve(settings.time or ""), settings.column_options)
        keys, targets = table.resolve_list(settings.series), table.resolve_list(reading.target)
        if wrong := [name for name in targets if name in (time.name, *keys) or not table.is_numeric(name)]:
            raise DataError(f"{self.name}: a forecast is of a column of numbers, which {listing(wrong)} is not")
        runs = [np.unique(times) for _, _, times in runs_of(table, time, keys)]
        if max(map(len, runs)) < 3:
            raise DataError(
                f"{self.name}: a series needs rows of many times, and '{time.name}' has at most two in each"
            )
        declared = {name: kind for kind in KINDS.values() for name in table.resolve_list(getattr(settings, kind.key))}
        channels: list[Column] = [Number(name) for name in targets]
        for name in table.names:
            if name not in (time.name, *keys, *targets, *table.resolve_list(reading.ignore)):
                if column := channel_of(table, name, declared.get(name)):
                    channels.append(column)
                else:
                    notices.note(
                        f"{self.name}: left out '{name}': a window takes numbers, and categories of a few values"
                    )
        clock, span = Clock.of(runs, isinstance(time, Date)), max(run[-1] - run[0] for run in runs)
        series = Series(
            time, keys, tuple(channels), len(targets), clock, 1, settings.horizon, clock.features_for(span, len(table))
        )
        if not keys and repeated_share(table, time, keys) > 0.4:
            raise DataError(
                f"{self.name}: many rows share a time; name the column that tells their series apart, with series="
            )
        return series

    def _with_window(self, series: Series, given: int | None) -> Series:
        """A few of the longest seasons that the data can spare, and the lag that makes the best naive forecast."""
        longest = max(len(line.rows) for line in self._lines)
        seasons = [lag for lag in series.clock.seasons() if lag <= longest / 4]
        season = max(seasons, default=1)
        usual = season * math.ceil(max(USUAL_WINDOW if season < 12 else 0, season, 2 * series.horizon, 24) / season)
        window = given or max(2, min(usual, max(season, LONGEST_USUAL), max(season, longest // 5)))

        def miss(lag: int) -> float:
            own = dataclasses.replace(
                series, window=lag, season=lag, features=(), channels=series.channels[: series.targets]
            )
            errors: list[Array] = [np.zeros(1)]
            for line in self._lines:
                rows = np.flatnonzero(line.slots >= window)[:: max(1, len(self.table) // 2000) | 1]
                line = line._replace(values=line.values[:, : series.targets])
                if len(rows):
                    naive = own.naive(own.windows(line, line.slots[rows], line.times[rows]))
                    errors.append(abs(naive - own.futures(line, line.slots[rows])).ravel())
            return float(np.nanmean(np.concatenate(errors)))

        return dataclasses.replace(
            series, window=window, season=min((1, *(lag for lag in seasons if lag <= window)), key=miss)
        )

    def _starts(self, line: Timeline) -> list[int]:
        window, has_target = self.series.window, ~np.isnan(line.values[:, 0])
        slots = line.slots[has_target]
        known = np.searchsorted(slots, line.slots) - np.searchsorted(slots, line.slots - window)
        return np.flatnonzero(has_target & (line.slots >= window) & (known >= LEAST_KNOWN * window)).tolist()

    def load(self, task: Task) -> Samples:
        series = task.input.series if isinstance(task.input, SeriesInput) else self.series
        if not len(self.origins):
            raise DataError(
                f"{self.name}: a sample needs {series.window} earlier steps of {series.clock}, "
                f"and the longest series has {counted(max(len(line.rows) for line in self._lines), 'row')}"
            )
        if (task.input.spec.size, task.target.spec.size) != (series.size, self.known.target_size):
            raise DataError(
                f"{self.name}: the network turns {task.input.spec.size} values into {task.target.spec.size}, "
                f"but the series has {series.size} and {self.known.target_size}; leave those sizes out of the config"
            )
        cuts = np.searchsorted(self.origins[:, 0], np.arange(1, len(self._lines)))
        parts = [
            (line, rows[block])
            for line, rows in zip(self._lines, np.split(self.origins[:, 1], cuts), strict=True)
            for block in blocks(len(rows), series.size)
        ]
        inputs = spill(
            (series.windows(line, line.slots[rows], line.times[rows]) for line, rows in parts), series.size, np.float64
        )
        targets = np.concatenate([series.futures(line, line.slots[rows]) for line, rows in parts])
        samples = Samples.checked(self.name, inputs, np.nan_to_num(targets), gaps=True)
        samples.targets, samples.target_gaps = targets, bool(np.isnan(targets).any())
        samples.times = times = np.concatenate([line.times[rows] for line, rows in parts])
        samples.lead = (series.horizon - 1) * (series.clock.seconds or series.clock.step)
        lines, name = self.table.lines[np.concatenate([line.rows[rows] for line, rows in parts])], self.name
        samples.name_of = lambda row: f"{name}:{lines[row]} ({series.clock.in_words(times[row])})"
        return samples


def channel_of(table: Table, name: str, declared: type[Column] | None) -> Column | None:
    """A column as a window can take it, if it can."""
    kind = declared or guess_kind(table, name)
    if kind not in (Number, Boolean, Category) or (not declared and why_useless(table, name, kind)):
        return None
    column = kind.of(table, name, Options())
    return None if isinstance(column, Category) and not 0 < len(column.values) <= MOST_CATEGORIES else column

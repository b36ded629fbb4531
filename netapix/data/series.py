"""A table with a time column: every step that has enough steps before it is a sample."""

import math
from collections.abc import Sequence

import numpy as np

from netapix import notices
from netapix.backends.types import Array
from netapix.config.settings import Settings
from netapix.data import schema
from netapix.data.samples import Samples
from netapix.data.source import ReadOptions, Source
from netapix.errors import DataError, counted, listing
from netapix.features.decimals import settle_decimals
from netapix.features.findings import TableFindings
from netapix.features.series.clock import Clock
from netapix.features.series.forecast import Forecast
from netapix.features.series.input import SeriesInput
from netapix.features.series.windows import Series, Timeline, split_runs
from netapix.features.table.category import Category
from netapix.features.table.column import Column, ColumnOptions
from netapix.features.table.date import Date
from netapix.features.table.guessing import guess_kind, why_useless
from netapix.features.table.number import Boolean, Number
from netapix.features.task import Task
from netapix.formats.tables.table import Table
from netapix.spec import Spec
from netapix.streams import blocks, spill

MAX_CATEGORIES = 12  # of a column that goes into the window, where each takes a channel
USUAL_WINDOW = 28
LONGEST_USUAL_WINDOW = 336
MIN_KNOWN_SHARE = 0.25  # of a window's steps


def read_times(table: Table, time: Column, skip_bad: bool = False) -> Array:
    findings = TableFindings(table, skip_bad)
    times = time.transform(table, findings)[:, 0]
    findings.check()
    return times


def repeated_share(table: Table, times: Array, keys: Sequence[str]) -> float:
    """Of the rows that are not mere copies, those that share their time with another of their series."""
    steps = sum(len(np.unique(run.times)) for run in split_runs(table, times, keys))
    if steps == len(table):
        return 0.0
    table.prefetch(table.names)
    texts = (cells.text for cells in table.cells.values() if cells.has_text)
    return 1 - steps / len(set(zip(*texts, strict=True)))


def channel_of(table: Table, name: str, declared: type[Column] | None) -> Column | None:
    """A column as a window can take it, if it can."""
    kind = declared or guess_kind(table, name)
    if kind not in (Number, Boolean, Category) or (not declared and why_useless(table, name, kind)):
        return None
    column = kind.fit(table, name, ColumnOptions())
    return None if isinstance(column, Category) and not 0 < len(column.values) <= MAX_CATEGORIES else column


class SeriesSource(Source):
    series: Series

    def __init__(self, table: Table, options: ReadOptions) -> None:
        self.name = str(table.source)
        self._options = options
        settings = options.settings
        stated_decimal = schema.stated_decimal(settings)
        if options.task and isinstance(options.task.input, SeriesInput):
            self.table = options.task.apply_decimals(table)
            if stated_decimal:
                self.table = settle_decimals(table, options.task.columns, stated_decimal)
            self._read(options.task.input.series)
            targets = options.task.target.columns
            if set(table.resolve_list(settings.target)) != set(map(table.resolve, targets)):
                raise DataError(f"{self.name}: this model forecasts {listing(targets)}, and so no other target")
        else:
            ignored = table.resolve_list(settings.ignore)
            self.table = settle_decimals(table, [name for name in table.names if name not in ignored], stated_decimal)
            self._read(self._settle_schema(settings))
            self.series = self._with_window(self.series, settings.window)
        series = self.series
        self.task = Task.of(
            SeriesInput(spec=Spec.of(series.size), series=series),
            target=Forecast(spec=Spec.of(series.horizon * series.targets), columns=series.target_names),
        )

    def _read(self, series: Series) -> None:
        findings = TableFindings(self.table, self._options.skip_bad)
        findings.is_training = self._options.task is None
        self.series = series
        self._timelines = series.timelines(self.table, findings)
        self._warnings = findings.summary()

    def _settle_schema(self, settings: Settings) -> Series:
        """All but the window."""
        table = self.table
        if not settings.target or self._options.autoencoder:
            raise DataError(f"{self.name}: say which column to forecast, with target= in [config]")
        time = schema.time_column(table, table.resolve(settings.time or ""), settings.column_options)
        time = time.replace(bounds=None)  # later times are what a forecast is for
        keys = table.resolve_list(settings.series)
        targets = table.resolve_list(settings.target)
        if wrong := [name for name in targets if name in (time.name, *keys) or not table[name].is_numeric]:
            raise DataError(f"{self.name}: a forecast is of a column of numbers, which {listing(wrong)} is not")
        times = read_times(table, time, self._options.skip_bad)
        runs = [np.unique(run.times) for run in split_runs(table, times, keys)]
        if max(map(len, runs)) < 3:
            raise DataError(
                f"{self.name}: a series needs rows of many times, and '{time.name}' has at most two in each"
            )

        # A window is taken about its own level, so a target may leave the range of training.
        channels: list[Column] = [Number.fit(table, name, ColumnOptions()).replace(bounds=None) for name in targets]
        declared = schema.declared_kinds(table, settings)
        taken = {time.name, *keys, *targets, *table.resolve_list(settings.ignore)}
        for name in (name for name in table.names if name not in taken):
            if column := channel_of(table, name, declared.get(name)):
                channels.append(column)
            else:
                notices.note(f"{self.name}: left out '{name}': a window takes numbers, and categories of a few values")
        if not keys and repeated_share(table, times, keys) > 0.4:
            raise DataError(
                f"{self.name}: many rows share a time; name the column that tells their series apart, with series="
            )
        clock = Clock.of(runs, isinstance(time, Date))
        calendar = clock.features_for(max(run[-1] - run[0] for run in runs), len(table))
        return Series(time, keys, tuple(channels), len(targets), clock, 1, settings.horizon, calendar)

    def _with_window(self, series: Series, stated: int | None) -> Series:
        """A few of the longest seasons that the data can spare, and the lag that makes the best naive forecast."""
        longest = max(len(timeline.rows) for timeline in self._timelines)
        seasons = [lag for lag in series.clock.seasons() if lag <= longest / 4]
        season = max(seasons, default=1)
        usual = season * math.ceil(max(USUAL_WINDOW if season < 12 else 0, season, 2 * series.horizon, 24) / season)
        window = stated or max(2, min(usual, max(season, LONGEST_USUAL_WINDOW), max(season, longest // 5)))

        def naive_error(lag: int) -> float:
            lagged = series.replace(window=lag, season=lag, features=(), channels=series.channels[: series.targets])
            errors: list[Array] = [np.zeros(1)]
            for timeline in self._timelines:
                rows = np.flatnonzero(timeline.slots >= window)[:: max(1, len(self.table) // 2000) | 1]
                timeline = timeline._replace(values=timeline.values[:, : series.targets])
                if len(rows):
                    naive = lagged.naive(lagged.windows(timeline, timeline.slots[rows], timeline.times[rows]))
                    errors.append(abs(naive - lagged.futures(timeline, timeline.slots[rows])).ravel())
            return float(np.nanmean(np.concatenate(errors)))

        lags = [1, *(lag for lag in seasons if lag <= window)]
        return series.replace(window=window, season=min(lags, key=naive_error))

    def _first_steps(self, timeline: Timeline) -> Array:
        """The rows from which a sample's forecast can start."""
        window = self.series.window
        has_target = ~np.isnan(timeline.values[:, 0])
        slots = timeline.slots[has_target]
        known_steps = np.searchsorted(slots, timeline.slots) - np.searchsorted(slots, timeline.slots - window)
        return np.flatnonzero(has_target & (timeline.slots >= window) & (known_steps >= MIN_KNOWN_SHARE * window))

    def load(self, task: Task) -> Samples:
        if isinstance(task.input, SeriesInput) and task.input.series != self.series:  # that of earlier weights
            with notices.muted():
                self._read(task.input.series)
        series = self.series
        starts = [self._first_steps(timeline) for timeline in self._timelines]
        if not any(map(len, starts)):
            longest = max(len(timeline.rows) for timeline in self._timelines)
            raise DataError(
                f"{self.name}: a sample needs {series.window} earlier steps of {series.clock}, "
                f"and the longest series has {counted(longest, 'row')}"
            )
        sizes = series.size, series.horizon * series.targets
        if (task.input.spec.size, task.target.spec.size) != sizes:
            raise DataError(
                f"{self.name}: the network turns {task.input.spec.size} values into {task.target.spec.size}, "
                f"but the series has {sizes[0]} and {sizes[1]}; leave those sizes out of the config"
            )
        parts = [
            (timeline, rows[block])
            for timeline, rows in zip(self._timelines, starts, strict=True)
            for block in blocks(len(rows), series.size)
        ]
        windows = (series.windows(timeline, timeline.slots[rows], timeline.times[rows]) for timeline, rows in parts)
        targets = np.concatenate([series.futures(timeline, timeline.slots[rows]) for timeline, rows in parts])
        times = np.concatenate([timeline.times[rows] for timeline, rows in parts])
        lines = self.table.lines[np.concatenate([timeline.rows[rows] for timeline, rows in parts])]
        source = self.name
        samples = Samples(
            source,
            dict.fromkeys(task.inputs, spill(windows, series.size, np.float64)),
            targets,
            name_of=lambda row: f"{source}:{lines[row]} ({series.clock.in_words(times[row])})",
            times=times,
            dates=times if series.clock.unit == "number" else times.astype("datetime64[s]"),
            series=np.repeat(np.arange(len(starts)), list(map(len, starts))),
            lead=(series.horizon - 1) * (series.clock.seconds or series.clock.step),
            warnings=self._warnings,
        )
        return samples.check(input_gaps=True, target_gaps=True)

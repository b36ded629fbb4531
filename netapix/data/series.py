"""`SeriesSource`: a table with a time column as sliding windows. Each step with enough history is a sample.

A `Series` is the schema. Its `keys` are the columns that tell one series from another, its `channels` are the columns
in a window, and its `targets` is the number of leading channels to forecast, `horizon` steps ahead. Its `clock` is the
frequency, and a *season* is a period in steps, such as 24 for hourly data. A `Timeline` is one series' rows, each with
its index on the clock's grid of steps.
"""

import math
from collections.abc import Sequence

import numpy as np

from netapix import notices
from netapix.backends.types import Array
from netapix.config.settings import Settings
from netapix.data import schema
from netapix.data.samples import Samples
from netapix.data.source import ReadOptions, Source
from netapix.errors import DataError, format_list, pluralize
from netapix.features.decimals import infer_decimals
from netapix.features.diagnostics import TableDiagnostics
from netapix.features.series.clock import Clock
from netapix.features.series.forecast import Forecast
from netapix.features.series.input import SeriesInput
from netapix.features.series.windows import Series, Timeline, split_series
from netapix.features.table.category import Category
from netapix.features.table.column import Column, ColumnOptions
from netapix.features.table.date import Date
from netapix.features.table.guessing import guess_kind, reason_to_drop
from netapix.features.table.number import Boolean, Number
from netapix.features.task import Task
from netapix.formats.tables.table import DataTable
from netapix.spec import Spec
from netapix.streams import block_slices, spill_to_disk

MAX_CATEGORIES = 12  # of a column that goes into the window, where each takes a channel
MAX_DUPLICATE_TIME_SHARE = 0.4  # with more rows that share their time, a table holds several series
MIN_OBSERVED_SHARE = 0.25  # of a window's steps that must have a target
MIN_DISTINCT_TIMES = 3  # in the longest series

# The default window, in steps.
MIN_DEFAULT_WINDOW = 24
SHORT_SEASON = 12
WINDOW_FOR_SHORT_SEASONS = 28
MAX_DEFAULT_WINDOW = 336
MIN_WINDOWS_PER_SERIES = 5  # it is shortened to fit this many times into the longest series

MIN_SEASON_REPEATS = 4  # in the longest series, for a season to be considered
NAIVE_ERROR_SAMPLE_ROWS = 2000


def read_times(table: DataTable, time: Column, skip_bad: bool = False) -> Array:
    """Each row's time, as a number."""
    diagnostics = TableDiagnostics(table, skip_bad)
    times = time.transform(table, diagnostics)[:, 0]
    diagnostics.raise_if_errors()
    return times


def duplicate_time_share(table: DataTable, times: Array, keys: Sequence[str]) -> float:
    """The share of the distinct rows that repeat a time within their series, which `keys` tell apart."""
    step_count = sum(len(np.unique(rows.times)) for rows in split_series(table, times, keys))
    if step_count == len(table):  # no time repeats, so the other columns need not be read
        return 0.0
    table.prefetch(table.names)
    texts = (cells.text for cells in table.cells.values() if cells.has_text)
    distinct_row_count = len(set(zip(*texts, strict=True)))
    return 1 - step_count / distinct_row_count


def fit_channel(table: DataTable, name: str, declared_kind: type[Column] | None) -> Column | None:
    """A column fitted as a channel of the window, or None unless it is numbers, booleans or a few categories.

    A column whose kind the config does not declare is also None if there is a reason to drop it.
    """
    kind = declared_kind or guess_kind(table, name)
    if kind not in (Number, Boolean, Category):
        return None
    if not declared_kind and reason_to_drop(table, name, kind):
        return None
    column = kind.fit(table, name, ColumnOptions())
    if isinstance(column, Category) and not 0 < len(column.values) <= MAX_CATEGORIES:
        return None
    return column


class SeriesSource(Source):
    """A table of one or more time series. Its schema is a trained model's, or else is fitted on the table."""

    table: DataTable
    series: Series  # the schema that the timelines were last read by

    def __init__(self, table: DataTable, options: ReadOptions) -> None:
        self.name = str(table.source)
        self._options = options
        if options.task and isinstance(options.task.input, SeriesInput):
            self._use_trained_schema(table, options.task, options.task.input.series)
        else:
            self._fit_new_schema(table)
        series = self.series
        self.task = Task.from_features(
            SeriesInput(spec=Spec.of(series.size), series=series),
            target=Forecast(spec=Spec.of(series.horizon * series.targets), columns=series.target_names),
        )

    def _use_trained_schema(self, table: DataTable, task: Task, series: Series) -> None:
        """Read the table by a trained model's schema. Raises if the settings name other targets than the model's."""
        settings = self._options.settings
        decimal = schema.configured_decimal(settings)
        self.table = task.apply_decimals(table)
        if decimal:  # the config's decimal mark overrides the model's
            self.table = infer_decimals(table, task.columns, decimal)
        self._read_timelines(series)
        targets = task.target.columns
        if set(table.resolve_list(settings.target)) != set(map(table.resolve, targets)):
            raise DataError(f"{self.name}: this model forecasts {format_list(targets)}, and so no other target")

    def _fit_new_schema(self, table: DataTable) -> None:
        settings = self._options.settings
        ignored = table.resolve_list(settings.ignore)
        used_columns = [name for name in table.names if name not in ignored]
        self.table = infer_decimals(table, used_columns, schema.configured_decimal(settings))
        self._read_timelines(self._fit_columns_and_clock(settings))
        self.series = self._fit_window(self.series, settings.window)

    def _read_timelines(self, series: Series) -> None:
        """Adopt a schema, and read the table by it into one timeline for each series."""
        diagnostics = TableDiagnostics(self.table, self._options.skip_bad)
        diagnostics.is_training = self._options.task is None
        self.series = series
        self._timelines = series.timelines(self.table, diagnostics)
        self._warnings = diagnostics.summary()

    def _fit_columns_and_clock(self, settings: Settings) -> Series:
        """Fit the time column, the channels, the step and the calendar: all of the schema but the window."""
        table = self.table
        if not settings.target or self._options.autoencoder:
            raise DataError(f"{self.name}: say which column to forecast, with target= in [config]")
        time = schema.fit_time_column(table, table.resolve(settings.time or ""), settings.column_options)
        time = time.replace(bounds=None)  # no warning of times beyond the training range: a forecast is for those
        keys = table.resolve_list(settings.series)
        targets = table.resolve_list(settings.target)
        invalid = [name for name in targets if name in (time.name, *keys) or not table[name].is_numeric]
        if invalid:
            raise DataError(f"{self.name}: a forecast is of a column of numbers, which {format_list(invalid)} is not")

        times = read_times(table, time, self._options.skip_bad)
        times_by_series = [np.unique(rows.times) for rows in split_series(table, times, keys)]
        if max(map(len, times_by_series)) < MIN_DISTINCT_TIMES:
            raise DataError(
                f"{self.name}: a series needs rows of many times, and '{time.name}' has at most two in each"
            )
        channels = self._fit_channels(targets, index_columns=(time.name, *keys))
        if not keys and duplicate_time_share(table, times, keys) > MAX_DUPLICATE_TIME_SHARE:
            raise DataError(
                f"{self.name}: many rows share a time; name the column that tells their series apart, with series="
            )

        clock = Clock.infer(times_by_series, dated=isinstance(time, Date))
        longest_span = max(series_times[-1] - series_times[0] for series_times in times_by_series)
        return Series(
            time=time,
            keys=keys,
            channels=channels,
            targets=len(targets),
            clock=clock,
            window=1,  # until `_fit_window`
            horizon=settings.horizon,
            features=clock.features_for(longest_span, len(table)),
        )

    def _fit_channels(self, targets: Sequence[str], index_columns: Sequence[str]) -> tuple[Column, ...]:
        """Fit the columns of the window: the targets first, and then every other column that can be a channel."""
        table = self.table
        settings = self._options.settings
        # Targets get no bounds: a forecaster centres each window, so values outside the training range are expected.
        channels: list[Column] = [Number.fit(table, name, ColumnOptions()).replace(bounds=None) for name in targets]
        declared = schema.declared_kinds(table, settings)
        excluded = {*index_columns, *targets, *table.resolve_list(settings.ignore)}
        for name in table.names:
            if name in excluded:
                continue
            column = fit_channel(table, name, declared.get(name))
            if column:
                channels.append(column)
            else:
                notices.note(f"{self.name}: left out '{name}': a window takes numbers, and categories of a few values")
        return tuple(channels)

    def _fit_window(self, series: Series, window: int | None) -> Series:
        """Return `series` with its window, or a default one, and the lag whose seasonal naive forecast errs least."""
        longest = max(len(timeline.rows) for timeline in self._timelines)
        seasons = [lag for lag in series.clock.seasons() if lag <= longest / MIN_SEASON_REPEATS]
        if not window:
            window = _default_window(max(seasons, default=1), series.horizon, longest)
        lags = [1, *(lag for lag in seasons if lag <= window)]
        best_lag = min(lags, key=lambda lag: self._naive_error(series, lag, window))
        return series.replace(window=window, season=best_lag)

    def _naive_error(self, series: Series, lag: int, window: int) -> float:
        """The mean absolute error of repeating the targets of `lag` steps before, on a sample of the rows."""
        target_channels = series.channels[: series.targets]
        lagged = series.replace(window=lag, season=lag, features=(), channels=target_channels)
        # The stride is odd, so as not to keep in step with an even season.
        stride = max(1, len(self.table) // NAIVE_ERROR_SAMPLE_ROWS) | 1
        errors: list[Array] = [np.zeros(1)]  # so that there is a mean even if no row has enough history
        for timeline in self._timelines:
            rows = np.flatnonzero(timeline.step_indices >= window)[::stride]  # the same rows for every lag
            if not len(rows):
                continue
            targets_only = timeline._replace(values=timeline.values[:, : series.targets])
            step_indices = timeline.step_indices[rows]
            predicted = lagged.naive_forecast(lagged.windows(targets_only, step_indices, timeline.times[rows]))
            errors.append(abs(predicted - lagged.future_targets(targets_only, step_indices)).ravel())
        return float(np.nanmean(np.concatenate(errors)))

    def _forecast_starts(self, timeline: Timeline) -> Array:
        """The rows that can start a forecast: the first target is known there, and in enough of the window before."""
        window = self.series.window
        steps = timeline.step_indices
        has_first_target = ~np.isnan(timeline.values[:, 0])
        observed_steps = steps[has_first_target]
        observed_in_window = np.searchsorted(observed_steps, steps) - np.searchsorted(observed_steps, steps - window)
        has_full_window = steps >= window
        return np.flatnonzero(has_first_target & has_full_window & (observed_in_window >= MIN_OBSERVED_SHARE * window))

    def load(self, task: Task) -> Samples:
        """A sample for each row that can start a forecast: the window before it, and the targets from it on."""
        # After a warm start, the task may have the earlier model's schema.
        if isinstance(task.input, SeriesInput) and task.input.series != self.series:
            with notices.muted():
                self._read_timelines(task.input.series)
        series = self.series
        start_rows = [self._forecast_starts(timeline) for timeline in self._timelines]
        if not any(map(len, start_rows)):
            longest = max(len(timeline.rows) for timeline in self._timelines)
            raise DataError(
                f"{self.name}: a sample needs {series.window} earlier steps of {series.clock}, "
                f"and the longest series has {pluralize(longest, 'row')}"
            )
        output_size = series.horizon * series.targets
        if task.input.spec.size != series.size or task.target.spec.size != output_size:
            raise DataError(
                f"{self.name}: the network turns {task.input.spec.size} values into {task.target.spec.size}, "
                f"but the series has {series.size} and {output_size}; leave those sizes out of the config"
            )
        samples = self._cut_windows(task, start_rows)
        return samples.validate_and_fingerprint(allow_missing_inputs=True, allow_missing_targets=True)

    def _cut_windows(self, task: Task, start_rows: Sequence[Array]) -> Samples:
        """The samples at each timeline's `start_rows`. Their windows are written to disk a block at a time."""
        series = self.series
        chunks = []
        for timeline, rows in zip(self._timelines, start_rows, strict=True):
            chunks += [(timeline, rows[block]) for block in block_slices(len(rows), series.size)]
        windows = (
            series.windows(timeline, timeline.step_indices[rows], timeline.times[rows]) for timeline, rows in chunks
        )
        targets = np.concatenate(
            [series.future_targets(timeline, timeline.step_indices[rows]) for timeline, rows in chunks]
        )
        times = np.concatenate([timeline.times[rows] for timeline, rows in chunks])
        lines = self.table.lines[np.concatenate([timeline.rows[rows] for timeline, rows in chunks])]
        source = self.name
        step_length = series.clock.seconds or series.clock.step  # a clock without dates has no seconds
        return Samples(
            source,
            dict.fromkeys(task.inputs, spill_to_disk(windows, series.size, np.float64)),
            targets,
            name_of=lambda row: f"{source}:{lines[row]} ({series.clock.format_time(times[row])})",
            times=times,
            dates=times if series.clock.unit == "number" else times.astype("datetime64[s]"),
            series=np.repeat(np.arange(len(start_rows)), list(map(len, start_rows))),
            target_lead=(series.horizon - 1) * step_length,  # how far past its time a sample's targets reach
            warnings=self._warnings,
        )


def _default_window(season: int, horizon: int, series_length: int) -> int:
    """A few whole seasons that cover twice the horizon, as far as the data can spare them."""
    min_steps = max(MIN_DEFAULT_WINDOW, season, 2 * horizon)
    if season < SHORT_SEASON:
        min_steps = max(min_steps, WINDOW_FOR_SHORT_SEASONS)
    whole_seasons = season * math.ceil(min_steps / season)
    max_steps = max(season, min(MAX_DEFAULT_WINDOW, series_length // MIN_WINDOWS_PER_SERIES))
    window = min(whole_seasons, max_steps)
    return max(2, window)

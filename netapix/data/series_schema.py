"""Fits a `Series`, the schema of a table of time series, from the table and the config.

Its `keys` are the columns that tell one series from another, and its `channels` are the columns in a window. A *season*
is a period in steps, such as 24 for hourly data, and a *timeline* is one series on its grid of steps.
"""

import math
from collections.abc import Sequence

import numpy as np

from netapix import notices
from netapix.backends.types import Array
from netapix.config.settings import Settings
from netapix.data.schema import declared_kinds
from netapix.errors import DataError, format_list
from netapix.features.diagnostics import TableDiagnostics
from netapix.features.series.backtest import naive_errors
from netapix.features.series.clock import Clock
from netapix.features.series.schema import Series
from netapix.features.series.time_column import fit_time
from netapix.features.series.timelines import Timeline, read_times, split_series
from netapix.features.table.category import Category
from netapix.features.table.column import Column, ColumnOptions
from netapix.features.table.date import Date
from netapix.features.table.guessing import guess_kind, reason_to_drop
from netapix.features.table.number import Boolean, Number
from netapix.features.table.spelling import read_labels
from netapix.formats.tables.table import DataTable

MAX_CATEGORIES = 12  # of a column that goes into the window, where each takes a channel
MAX_NAMED_CATEGORIES = 100  # of a column that `future=` or `static=` names
MIN_DISTINCT_TIMES = 3  # in the longest series
FISCAL_YEARS_AS_MONTHS = Clock("month", 13)  # from 2000/01 to 2001/02

# The default window, in steps.
MIN_DEFAULT_WINDOW = 24
SHORT_SEASON = 12
WINDOW_FOR_SHORT_SEASONS = 28
MAX_DEFAULT_WINDOW = 336
MIN_WINDOWS_PER_SERIES = 5  # it is shortened to fit this many times into the longest series

MIN_SEASON_REPEATS = 4  # in the longest series, for a season to be considered
NAIVE_ERROR_SAMPLE_ROWS = 2000
NAIVE_ERROR_SAMPLE_SERIES = 200
RANDOM_WALK_ERROR_RATIO = 0.8  # below this share of the seasonal naive error, the last value is the one to beat


def fit_time_of(table: DataTable, settings: Settings) -> Column:
    return fit_time(table, table.resolve_list(settings.time), settings.column_options, settings.time_format)


def read_all_times(table: DataTable, time: Column, skip_bad: bool) -> tuple[Array, Array]:
    """Each row's local time, and its offset from UTC. It raises for a cell that is no time."""
    diagnostics = TableDiagnostics(table, skip_bad)
    times, offsets = read_times(time, table, diagnostics)
    diagnostics.raise_if_errors()
    return times, offsets


def fit_channel(
    table: DataTable, name: str, declared_kind: type[Column] | None, max_categories: int = MAX_CATEGORIES
) -> Column | None:
    """A column fitted as a channel of the window, or None unless it is numbers, booleans or a few categories.

    A column whose kind the config does not declare is also None if there is a reason to drop it.
    """
    kind = declared_kind or guess_kind(table, name)
    if kind not in (Number, Boolean, Category):
        return None
    if not declared_kind and reason_to_drop(table, name, kind):
        return None
    column = kind.fit(table, name, ColumnOptions())
    if isinstance(column, Category) and not 0 < len(column.values) <= max_categories:
        return None
    return column


def is_static(table: DataTable, name: str, rows_by_series: Sequence[Array]) -> bool:
    """True if a column has at most one value in each series, apart from empty cells."""
    indices, _ = read_labels(table[name], table.decimals.get(name))
    is_filled = table[name].matches(lambda texts: texts != "")
    return all(len(np.unique(indices[rows[is_filled[rows]]])) <= 1 for rows in rows_by_series)


def fit_columns_and_clock(table: DataTable, settings: Settings, skip_bad: bool) -> Series:
    """All of the schema that is needed to read timelines. `fit_window` adds the rest."""
    if not settings.target or settings.target == "input":
        raise DataError(f"{table.source}: say which column to forecast, with target= in [config]")
    time = fit_time_of(table, settings)
    keys = table.resolve_list(settings.series)
    index_names = (*table.resolve_list(settings.time), *keys)
    targets = table.resolve_list(settings.target)
    invalid = [name for name in targets if name in index_names or not table[name].is_numeric]
    if invalid:
        raise DataError(f"{table.source}: a forecast is of a column of numbers, which {format_list(invalid)} is not")
    nonnegative = table.resolve_list(settings.nonnegative)

    times, _ = read_all_times(table, time, skip_bad)
    all_series = list(split_series(table, times, keys))
    times_by_series = [np.unique(series.times) for series in all_series]
    if max(map(len, times_by_series)) < MIN_DISTINCT_TIMES:
        raise DataError(f"{table.source}: a series needs rows of many times, and '{time.name}' has at most two in each")
    is_dated = isinstance(time, Date)
    clock = Clock.parse(settings.step, is_dated) if settings.step else Clock.infer(times_by_series, is_dated)
    if clock == FISCAL_YEARS_AS_MONTHS and not settings.step:
        raise table.error(time.name, 0, "looks like a fiscal year, and not a month; write its first year alone")
    longest_span = max(series_times[-1] - series_times[0] for series_times in times_by_series)

    future = _fit_named_columns(table, settings, "future", excluded=[*index_names, *targets])
    static = _fit_named_columns(
        table, settings, "static", excluded=[*table.resolve_list(settings.time), *targets, *future]
    )
    varying = [name for name in static if not is_static(table, name, [series.rows for series in all_series])]
    if varying:
        raise DataError(f"{table.source}: {format_list(varying)} changes within a series; take it out of static=")
    # Targets get no bounds: a forecaster centres each window, so values outside the training range are expected.
    channels = [Number.fit(table, name, ColumnOptions()).replace(bounds=None) for name in targets]
    covariates = _fit_covariates(table, settings, future, excluded=[*index_names, *targets, *static])
    return Series(
        time=time,
        keys=keys,
        channels=(*channels, *covariates),
        targets=len(targets),
        clock=clock,
        window=1,
        horizon=settings.horizon,
        features=clock.features_for(longest_span, len(table)),
        period=settings.season,
        future=tuple(future),
        static=tuple(static.values()),
        prior=settings.prior,
        nonnegative=tuple(name for name in nonnegative if name in targets),
        duplicates=settings.duplicates,
        keeps_file_order=True,
    )


def _fit_named_columns(table: DataTable, settings: Settings, key: str, excluded: Sequence[str]) -> dict[str, Column]:
    """Fit the columns that the config's `key` lists. None may be left out, as the user counts on them."""
    declared = declared_kinds(table, settings)
    columns = {}
    for name in table.resolve_list(getattr(settings, key)):
        if name in excluded or name in table.resolve_list(settings.ignore):
            raise DataError(f"{table.source}: '{name}' is a target, the time, a key or ignored; take it out of {key}=")
        column = fit_channel(table, name, declared.get(name) or guess_kind(table, name), MAX_NAMED_CATEGORIES)
        if column is None:
            raise DataError(
                f"{table.source}: {key}= takes numbers, and categories of up to {MAX_NAMED_CATEGORIES} recurring "
                f"values, which '{name}' is not"
            )
        columns[name] = column
    return columns


def _fit_covariates(
    table: DataTable, settings: Settings, future: dict[str, Column], excluded: Sequence[str]
) -> list[Column]:
    """The window's columns besides the targets, in the table's order."""
    declared = declared_kinds(table, settings)
    ignored = table.resolve_list(settings.ignore)
    columns = []
    for name in table.names:
        if name in excluded or name in ignored:
            continue
        column = future.get(name) or fit_channel(table, name, declared.get(name))
        if column:
            columns.append(column)
        else:
            notices.note(f"{table.source}: left out '{name}': a window takes numbers, and categories of a few values")
    return columns


def fit_window(series: Series, timelines: Sequence[Timeline], settings: Settings) -> Series:
    """Return `series` with its window, the lag of its naive forecast and, with `scaling=series`, its least scales."""
    longest = max(len(timeline.rows) for timeline in timelines)
    seasons = [lag for lag in series.clock.seasons() if lag <= longest / MIN_SEASON_REPEATS]
    window = settings.window or _default_window(series.period or max(seasons, default=1), series.horizon, longest)
    if series.period:
        is_usable = series.period <= window and not _is_like_random_walk(series, timelines)
        season = series.period if is_usable else 1
    else:
        lags = [1, *(lag for lag in seasons if lag <= window)]
        season = min(lags, key=lambda lag: _sampled_naive_error(timelines, lag, window, series.horizon))
    min_scales = _least_magnitudes(timelines) if settings.scaling == "series" else ()
    return series.replace(window=window, season=season, min_scales=min_scales)


def relative_naive_errors(timelines: Sequence[Timeline], lags: Sequence[int]) -> Array:
    """The error of repeating the value of each lag before, over the mean of those errors, averaged over the series."""
    ratios = []
    for timeline in timelines[:: 1 + len(timelines) // NAIVE_ERROR_SAMPLE_SERIES]:
        errors = np.stack([naive_errors(timeline, lag) for lag in lags])
        totals = errors[:, ~np.isnan(errors).any(axis=0)].sum(axis=1)  # on the same rows for every lag
        if totals.any():
            ratios.append(totals / totals.mean())
    return np.mean(ratios, axis=0) if ratios else np.ones(len(lags))


def _is_like_random_walk(series: Series, timelines: Sequence[Timeline]) -> bool:
    """True if the last value is a far better forecast than that of a season before, in the middle of the horizon."""
    lag = (series.horizon + 1) // 2
    if lag >= series.seasonal_period:
        return False
    recent_error, seasonal_error = relative_naive_errors(timelines, [lag, series.seasonal_period])
    return bool(recent_error < RANDOM_WALK_ERROR_RATIO * seasonal_error)


def _sampled_naive_error(timelines: Sequence[Timeline], lag: int, window: int, horizon: int) -> float:
    """The mean absolute error of repeating the last `lag` steps over the horizon, on a sample of the rows."""
    row_count = sum(len(timeline.rows) for timeline in timelines)
    stride = max(1, row_count // NAIVE_ERROR_SAMPLE_ROWS) | 1  # odd, so as not to keep in step with an even season
    steps = np.arange(horizon)
    errors: list[Array] = [np.zeros(1)]  # so that there is a mean even if no row has enough history
    for timeline in timelines:
        starts = timeline.step_indices[timeline.step_indices >= window][::stride, None]  # the same for every lag
        rows, _ = timeline.latest_rows(starts + steps % lag - lag)
        predicted = timeline.filled_values[rows, : timeline.target_count]
        errors.append(abs(predicted - timeline.targets_at(starts + steps)).ravel())
    return float(np.nanmean(np.concatenate(errors)))


def _least_magnitudes(timelines: Sequence[Timeline]) -> tuple[float, ...]:
    """Each target's smallest magnitude but 0, which is 1 for a count."""
    magnitudes = abs(np.concatenate([timeline.targets for timeline in timelines]))
    least = np.where(magnitudes > 0, magnitudes, np.inf).min(axis=0)
    return tuple(np.where(np.isfinite(least), least, 1.0).tolist())


def _default_window(season: int, horizon: int, series_length: int) -> int:
    """A few whole seasons that cover twice the horizon, as far as the data can spare them."""
    min_steps = max(MIN_DEFAULT_WINDOW, season, 2 * horizon)
    if season < SHORT_SEASON:
        min_steps = max(min_steps, WINDOW_FOR_SHORT_SEASONS)
    whole_seasons = season * math.ceil(min_steps / season)
    max_steps = max(season, min(MAX_DEFAULT_WINDOW, series_length // MIN_WINDOWS_PER_SERIES))
    window = min(whole_seasons, max_steps)
    return max(2, window)

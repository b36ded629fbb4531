"""The recipe for forecasting: a small network that corrects each series' own Theta forecast.

As in TiDE (Das and others, 2023), one part sums up the past, and another decodes each step from that summary and from
what is known of the step. Strong weight decay pulls it towards no correction, so a short series comes to no harm.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from netapix import notices
from netapix.backends.types import Array
from netapix.config.settings import Settings
from netapix.data import series_schema
from netapix.data.schema import COLUMN_KINDS, configured_decimal, declared_kinds
from netapix.data.series import SeriesSource
from netapix.data.source import ReadOptions
from netapix.errors import ConfigError, DataError, format_list, pluralize
from netapix.features.decimals import infer_decimals
from netapix.features.series.schema import Series
from netapix.features.series.time_column import Time
from netapix.features.series.timelines import Timeline, split_series
from netapix.features.table.guessing import guess_kind, reason_to_drop
from netapix.formats.tables.table import DataTable
from netapix.recipes.recipe import InitOptions, Recipe, choose_batch_size, key_lines, section, without_blank_line
from netapix.recipes.series_keys import find_unforced_key, guess_keys

QUANTILES = 0.1, 0.9

MIN_SEASON_REPEATS = 2  # in the longest series
MAX_GUESSED_SEASON = 60  # steps, where the times are no dates
SEASON_ERROR_RATIO = 0.8  # of the naive error at a guessed season, to the least at any shorter lag
MIN_DIP_SHARE = 2 / 3
WINDOW_SEASONS = 3
MIN_WINDOW = 12
MAX_SEASONAL_WINDOW = 168  # steps, unless one season is longer

DESIRED_UPDATES = 3000
DECODER_WIDTH = 64
KNOWN_INPUTS_FACTOR = 2  # on both of those, since inputs that are known ahead leave more to learn
STEP_BUDGET = 30_000_000  # the most forecast steps that a run sees, unless that is under `MIN_EPOCHS`
MIN_EPOCHS = 2
MAX_EPOCHS = 100
MIN_SAMPLES_FOR_LARGE_BATCH = 30_000
MIN_SAMPLES_FOR_LAST_EPOCH = 10_000
MIN_SAMPLES_TO_VALIDATE = 8
VALIDATION_RANGE = 10, 35  # per cent


def recipe(table: DataTable, settings: Settings, options: InitOptions) -> Recipe:
    """Choose the targets, the columns that tell series apart and the other inputs, and write a config for them."""
    if options.task not in (None, "numbers") or options.pretrained or options.size:
        raise ConfigError(f"{table.source}: a series forecasts numbers, and takes no --task, --start or --size")
    ignored = table.resolve_list(options.ignore)
    table = infer_decimals(table, [name for name in table.names if name not in ignored], configured_decimal(settings))
    column_keys = _column_keys(table, settings, options)
    if "duplicates" not in options.keys:
        column_keys["duplicates"] = "refuse"
    settings = dataclasses.replace(settings, **column_keys)
    with notices.muted():
        first_reading = SeriesSource(table, ReadOptions(settings, options.skip_bad))
    series_keys = _series_keys(first_reading.series, first_reading.timelines, settings, options)
    settings = dataclasses.replace(settings, **series_keys)

    source = SeriesSource(table, ReadOptions(settings, options.skip_bad))
    series = source.series
    sample_counts = [len(starts) for starts in source.forecast_starts()]
    sample_count = sum(sample_counts)
    _report(series, settings, len(source.timelines))

    lines = [*key_lines(column_keys), f"horizon={series.horizon}  # steps to forecast"]
    lines += _commented_lines(series_keys) + _training_keys(series, sample_counts, options.has_validation)
    lines += _layers(series)
    summary = f"{pluralize(sample_count, 'sample')}, each from {series.window} steps to the next {series.horizon}"
    return Recipe(sample_count, summary, lines, source.task)


# Columns


def _column_keys(table: DataTable, settings: Settings, options: InitOptions) -> dict[str, Any]:
    """The keys that give each column its role and its kind."""
    ignored = list(table.resolve_list(options.ignore))
    time = series_schema.fit_time_of(table, settings)
    future = table.resolve_list(settings.future)
    names = [name for name in table.names if name not in (*table.resolve_list(settings.time), *ignored)]
    targets = _target_columns(table, [name for name in names if name not in future], options)
    names = [name for name in names if name not in targets]

    times, offsets = series_schema.read_all_times(table, time, options.skip_bad)
    candidates = [name for name in names if name not in future]
    keys = table.resolve_list(settings.series) or _guess_keys(table, times - np.nan_to_num(offsets), candidates)
    static = table.resolve_list(settings.static) or _guess_static(table, times, keys, candidates)

    declared = declared_kinds(table, settings)
    columns = {}
    for name in names:
        if name in future or name in static:
            kind = declared.get(name) or guess_kind(table, name)
            columns[name] = series_schema.fit_channel(table, name, kind, series_schema.MAX_NAMED_CATEGORIES)
        elif name not in keys:
            columns[name] = series_schema.fit_channel(table, name, declared.get(name))
    named_by_user = (*future, *table.resolve_list(settings.static))  # reading says why one of those is of no use
    unusable = [name for name, column in columns.items() if not column and name not in named_by_user]

    lists = {
        "target": targets,
        "series": keys,
        "static": [name for name in static if name not in unusable],
        "ignore": ignored + unusable,
        # The config states each column's kind, where the user can correct it.
        **{kind.key: [name for name, column in columns.items() if type(column) is kind] for kind in COLUMN_KINDS},
    }
    config_keys = {key: ",".join(names) for key, names in lists.items() if names}
    if isinstance(time, Time) and time.pattern:
        config_keys["time_format"] = time.pattern
    return config_keys


def _guess_keys(table: DataTable, times: Array, candidates: list[str]) -> tuple[str, ...]:
    keys = guess_keys(table, times, candidates)
    possible_key = None if keys else find_unforced_key(table, times, candidates)
    if possible_key:
        notices.warn(
            f"{table.source}: all rows are taken as one series, as no two share a time; "
            f"if '{possible_key}' names separate ones, add --set series={possible_key}"
        )
    return keys


def _guess_static(table: DataTable, times: Array, keys: tuple[str, ...], candidates: list[str]) -> tuple[str, ...]:
    """The columns that differ between the series, but not within one."""
    if not keys:
        return ()
    rows_by_series = [series.rows for series in split_series(table, times, keys)]
    names = [name for name in candidates if name not in keys and table[name].has_text]
    constant_names = [name for name in names if series_schema.is_static(table, name, rows_by_series)]
    return tuple(name for name in constant_names if not reason_to_drop(table, name, guess_kind(table, name)))


def _target_columns(table: DataTable, candidates: list[str], options: InitOptions) -> tuple[str, ...]:
    """The columns that `--target` names, or else the last numeric one."""
    targets = table.resolve_list(options.target)
    if not targets:
        numeric_names = [name for name in candidates if table[name].is_numeric]
        if not numeric_names:
            raise DataError(f"{table.source}: there is no column of numbers to forecast")
        targets = (numeric_names[-1],)
    if not options.target:
        notices.note(f"Forecasting the last column of numbers, '{targets[0]}'. Choose another with --target.")
    return targets


# Seasons, the window and the forecast


def _series_keys(
    series: Series, timelines: Sequence[Timeline], settings: Settings, options: InitOptions
) -> dict[str, Any]:
    """The keys that say how the series are seen, apart from those that the user has set."""
    longest = max(int(timeline.step_indices[-1]) + 1 for timeline in timelines)
    season = settings.season or _choose_season(series, timelines, longest)
    minima = np.nan_to_num(np.concatenate([timeline.targets for timeline in timelines])).min(axis=0)
    keys = {
        "season": season,
        "window": _choose_window(series, season, longest),
        "scaling": "series",
        "prior": None if options.keys.get("scaling") == "global" else "theta",
        "quantiles": QUANTILES,
        "nonnegative": ",".join(name for name, low in zip(series.target_names, minima, strict=True) if low >= 0),
    }
    return {name: value for name, value in keys.items() if value and name not in options.keys}


def _choose_season(series: Series, timelines: Sequence[Timeline], longest: int) -> int:
    """The calendar's season that repeats best or, without dates, the lag at which the series clearly repeats."""
    if series.clock.seconds:
        seasons = [lag for lag in series.clock.seasons() if MIN_SEASON_REPEATS * lag <= longest]
        return seasons[series_schema.relative_naive_errors(timelines, seasons).argmin()] if seasons else 1
    lags = range(1, 1 + min(MAX_GUESSED_SEASON, longest // series_schema.MIN_SEASON_REPEATS))
    errors = series_schema.relative_naive_errors(timelines, lags) if lags else np.ones(1)
    # A season is a dip in the errors. Its multiples dip as deep, so the first that nearly does is taken.
    dips = errors / np.maximum.accumulate(np.maximum(errors, 1e-9))
    deepest = dips.min()
    if deepest > SEASON_ERROR_RATIO:
        return 1
    is_nearly_as_deep = 1 - dips >= MIN_DIP_SHARE * (1 - deepest)
    is_below_next = np.append(errors[:-1] <= errors[1:], True)
    return lags[np.argmax(is_nearly_as_deep & is_below_next)]


def _choose_window(series: Series, season: int, longest: int) -> int:
    """A few whole seasons, including the calendar's longest where the series can spare it."""
    calendar_seasons = [lag for lag in series.clock.seasons() if WINDOW_SEASONS * lag <= longest]
    desired_steps = min(max(WINDOW_SEASONS * season, series.horizon), MAX_SEASONAL_WINDOW)
    desired_seasons = math.ceil(max(desired_steps, MIN_WINDOW, *calendar_seasons) / season)
    affordable_seasons = max(1, longest // 2 // season)
    return max(2, season * min(desired_seasons, affordable_seasons))


_COMMENTS = {
    "season": "steps after which it repeats; 1 for none",
    "window": "steps that the network sees",
    "scaling": "each series is measured by its own history",
    "prior": "the classical forecast that the network corrects",
    "quantiles": "the band; `none` for no band",
    "nonnegative": "never forecast below 0",
}


def _commented_lines(keys: dict[str, Any]) -> list[str]:
    texts = {name: ",".join(map(str, value)) if isinstance(value, tuple) else value for name, value in keys.items()}
    return [f"{line}  # {_COMMENTS[name]}" for name, line in zip(texts, key_lines(texts), strict=True)]


def _report(series: Series, settings: Settings, series_count: int) -> None:
    if series.keys:
        notices.note(
            f"{format_list(series.keys)} names {series_count:,} separate series, which one network learns together."
        )
    if settings.time_format:
        notices.note(f"The times are read as {settings.time_format}.")
    season = f", and a season is {series.seasonal_period} steps" if series.seasonal_period > 1 else ""
    channels = format_list([column.name for column in series.channels], 20)
    calendar = f", and by the calendar ({', '.join(series.features)})" if series.features else ""
    notices.note(
        f"A step is {series.clock}{season}. A forecast goes by the last {series.window} of {channels}{calendar}."
    )
    if series.future:
        notices.note(
            f"Known ahead: {format_list(series.future, 20)}. A forecast needs their rows for each of its steps."
        )
    if series.static:
        notices.note(f"Constant within a series: {format_list([column.name for column in series.static], 20)}.")
    if series.nonnegative:
        notices.note(f"Never below 0, in the data and so in the forecasts: {format_list(series.nonnegative, 20)}.")
    if settings.ignore:
        notices.note(f"Left out: {settings.ignore}.")


# Training


def _training_keys(series: Series, sample_counts: list[int], has_validation: bool) -> list[str]:
    """`sample_counts` has each series' number of samples."""
    sample_count = sum(sample_counts)
    batch_size = choose_batch_size(sample_count, 64 if sample_count < MIN_SAMPLES_FOR_LARGE_BATCH else 256)
    updates = DESIRED_UPDATES * (KNOWN_INPUTS_FACTOR if series.future else 1)
    desired_epochs = math.ceil(updates * batch_size / sample_count)
    affordable_epochs = STEP_BUDGET // (sample_count * series.horizon)
    epochs = max(MIN_EPOCHS, min(MAX_EPOCHS, desired_epochs, affordable_epochs))
    lines = [f"epochs={epochs}  # passes over the data", f"batch={batch_size}"]
    if sample_count < MIN_SAMPLES_TO_VALIDATE:
        lines += ["validation=0  # too few samples to hold any out"]
    elif not has_validation:
        # Without a whole year, the held-out steps would speak against all that is learnt of the other months.
        year_steps = round(series.clock.steps_per_year) if "month" in series.features else 0
        steps = max(series.horizon, year_steps)
        share = sum(min(steps, count // 2) for count in sample_counts) / sample_count
        percent = int(np.clip(math.ceil(100 * share), *VALIDATION_RANGE))
        lines += [
            f"validation={percent}%",
            "holdout=latest  # the last steps of each series, which also calibrate the band",
            "refit=1  # then it trains once more, on those too",
        ]
    if sample_count >= MIN_SAMPLES_FOR_LAST_EPOCH:
        lines += ["best=last  # with this many samples it does not overfit, and one stretch would choose by chance"]
    return [
        *lines,
        "learning=adamw",
        "eta=0.003  # the peak learning rate",
        "schedule=cosine",
        "warmup=0.05",
        f"decay={0.5 if 'holiday' in series.features else 1}",  # a day that comes once a year is soon decayed away
        "decay_biases=0",
        "average=0.99",
    ]


def _layers(series: Series) -> list[str]:
    """The network. The sizes of its outputs are left to the data, so that they follow `horizon` and `quantiles`."""
    parts = [f"input.{name}" for name in ("window", "calendar", "static") if series.parts[name].size]
    join = "concat" if len(parts) > 1 else "reshape"
    lines = section(join, f"from={','.join(parts)}", comment="sums up the past")
    lines += without_blank_line(section("connected", "output=128", "activation=relu"))
    lines += without_blank_line(section("dropout", "rate=0.3", "name=past"))
    lines += section("connected", "name=direct", comment="gives every step at once")
    if series.parts["future"].size:
        lines += _step_decoder(series) + section("add", "from=direct")
    lines += without_blank_line(section("scale", "start=0.1  # it starts with almost no correction"))
    return lines + section("loss", "activation=mae  # aims at the median; msqe aims at the mean")


def _step_decoder(series: Series) -> list[str]:
    width = f"output={DECODER_WIDTH * (KNOWN_INPUTS_FACTOR if series.future else 1)}"
    lines = section("connected", "from=past", width, "name=summary")
    comment = "decodes each step, from that summary and what is known of the step"
    lines += section("connected", "from=input.future", "along=channels", width, comment=comment)
    lines += without_blank_line(section("add", "from=summary", "activation=relu"))
    lines += without_blank_line(section("connected", "along=channels", width, "activation=relu"))
    lines += without_blank_line(section("connected", "along=channels"))
    return lines + without_blank_line(section("reshape"))

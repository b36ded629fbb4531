"""The recipe for forecasting: an MLP on the calendar and the latest steps, which are centred on their own level."""

import dataclasses
import itertools
import math
from typing import Any

import numpy as np

from netapix import notices
from netapix.backends.types import Array
from netapix.config.settings import Settings
from netapix.data.samples import Samples
from netapix.data.schema import COLUMN_KINDS, configured_decimal, declared_kinds, fit_time_column
from netapix.data.series import MAX_DUPLICATE_TIME_SHARE, SeriesSource, duplicate_time_share, fit_channel, read_times
from netapix.data.source import ReadOptions
from netapix.errors import ConfigError, DataError, format_list, pluralize
from netapix.features.decimals import infer_decimals
from netapix.features.series.windows import Series, split_series
from netapix.formats.tables.table import DataTable
from netapix.recipes.recipe import (
    MIN_SAMPLES_TO_VALIDATE,
    InitOptions,
    Recipe,
    choose_batch_size,
    key_lines,
    section,
    without_blank_line,
)

DESIRED_UPDATES = 4000
SAMPLE_BUDGET = 1_500_000  # the most samples that a run sees, unless that is under `MIN_EPOCHS`
MIN_EPOCHS = 3
MAX_EPOCHS = 200
MIN_SAMPLES_FOR_LARGE_BATCH = 30_000

# For guessing the columns that tell series apart
MAX_KEY_CANDIDATES = 8
MIN_SERIES_LENGTH = 5  # rows, on average and at the median
MAX_REMAINING_DUPLICATE_SHARE = 0.02

# For telling a random walk
MAX_WINDOWS_SAMPLED = 2000
RANDOM_WALK_ERROR_RATIO = 0.6


def recipe(table: DataTable, settings: Settings, options: InitOptions) -> Recipe:
    """Choose the targets, the columns that tell series apart and the other inputs, and write a config for them."""
    if options.task not in (None, "numbers") or options.pretrained or options.size:
        raise ConfigError(f"{table.source}: a series forecasts numbers, and takes no --task, --start or --size")
    ignored = list(table.resolve_list(options.ignore))
    table = infer_decimals(table, [name for name in table.names if name not in ignored], configured_decimal(settings))
    time = fit_time_column(table, table.resolve(settings.time or ""), settings.column_options)
    other_names = [name for name in table.names if name != time.name and name not in ignored]
    targets = _target_columns(table, other_names, options)
    other_names = [name for name in other_names if name not in targets]
    series_keys = table.resolve_list(settings.series)
    if not series_keys:
        series_keys = _guess_series_keys(table, read_times(table, time, options.skip_bad), other_names)

    declared = declared_kinds(table, settings)
    channels = {name: fit_channel(table, name, declared.get(name)) for name in other_names if name not in series_keys}
    config_keys: dict[str, Any] = {"target": ",".join(targets), "series": ",".join(series_keys)}
    unusable = [name for name, column in channels.items() if not column]  # `fit_channel` gave None
    config_keys["ignore"] = ",".join(ignored + unusable)
    for kind in COLUMN_KINDS:  # the config states each column's kind, where the user can correct it
        config_keys[kind.key] = ",".join(name for name, column in channels.items() if type(column) is kind)
    config_keys = {name: value for name, value in config_keys.items() if value}

    source = SeriesSource(table, ReadOptions(dataclasses.replace(settings, **config_keys), options.skip_bad))
    series = source.series
    samples = source.load(source.task)
    _report_window(series)
    if "ignore" in config_keys:
        notices.note(f"Left out: {config_keys['ignore']}.")

    lines = key_lines(config_keys)
    lines += [f"horizon={series.horizon}  # steps to forecast", f"window={series.window}  # steps that it goes by"]
    summary = f"{pluralize(len(samples), 'sample')}, each from {series.window} steps to the next {series.horizon}"
    lines += _training_keys(len(samples)) + _layers(series, samples)
    return Recipe(len(samples), summary, lines, source.task)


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


def _report_window(series: Series) -> None:
    channels = format_list([column.name for column in series.channels], 20)
    calendar = f", and by the calendar ({', '.join(series.features)})" if series.features else ""
    notices.note(f"A step is {series.clock}. A forecast goes by the last {series.window} of {channels}{calendar}.")


def _guess_series_keys(table: DataTable, times: Array, candidates: list[str]) -> tuple[str, ...]:
    """The one or two columns that tell apart the rows which share a time, or none."""
    if duplicate_time_share(table, times, ()) < MAX_DUPLICATE_TIME_SHARE:
        return ()
    max_series = len(table) / MIN_SERIES_LENGTH
    low_cardinality = [name for name in candidates if 1 < table[name].text.n_unique() <= max_series]
    low_cardinality.sort(key=lambda name: table[name].is_numeric)  # columns of words come first
    for key_count in (1, 2):
        for keys in itertools.combinations(low_cardinality[:MAX_KEY_CANDIDATES], key_count):
            series_lengths = [len(series.rows) for series in split_series(table, times, keys)]
            separates_series = duplicate_time_share(table, times, keys) < MAX_REMAINING_DUPLICATE_SHARE
            if separates_series and np.median(series_lengths) >= MIN_SERIES_LENGTH:
                notices.note(
                    f"{format_list(keys)} names {len(series_lengths):,} separate series, "
                    "which one network learns together."
                )
                return keys
    return ()


def _is_like_random_walk(series: Series, samples: Samples) -> bool:
    """True if a window's last value predicts the next one much better than its mean does."""
    rows = slice(None, None, max(1, len(samples) // MAX_WINDOWS_SAMPLED))
    windows = samples.first_input[rows, : series.window_spec.size].reshape(-1, *series.window_spec.shape)
    history = windows[..., 0]  # of the first target
    next_values = samples.targets[rows, 0]
    last_value_error = np.nanmean(abs(next_values - history[:, -1]))
    mean_value_error = np.nanmean(abs(next_values - history.mean(axis=1)))
    return bool(last_value_error < RANDOM_WALK_ERROR_RATIO * mean_value_error)


def _training_keys(sample_count: int) -> list[str]:
    batch_size = choose_batch_size(sample_count, 64 if sample_count < MIN_SAMPLES_FOR_LARGE_BATCH else 256)
    desired_epochs = math.ceil(DESIRED_UPDATES * batch_size / sample_count)
    affordable_epochs = SAMPLE_BUDGET // sample_count
    epochs = max(MIN_EPOCHS, min(MAX_EPOCHS, desired_epochs, affordable_epochs))
    lines = [f"epochs={epochs}  # passes over the data", f"batch={batch_size}"]
    if sample_count >= MIN_SAMPLES_TO_VALIDATE:
        lines += ["validation=10%  # the latest stretch"]
    else:
        lines += ["validation=0  # too few samples to hold any out"]
    return [
        *lines,
        "learning=adamw",
        "eta=0.003  # the peak learning rate",
        "schedule=cosine",
        "warmup=0.05",
        "decay=0.3",
        "decay_biases=0",
        "average=0.99",
    ]


def _layers(series: Series, samples: Samples) -> list[str]:
    """An MLP with a linear skip connection, between a layer that centres each window and one that undoes that."""
    level = "last" if _is_like_random_walk(series, samples) else "mean"
    level_keys = [f"channels={len(series.target_names)}", f"level={level}"]
    lines = section(
        "centre", *level_keys, comment="takes each window about its own level, so that a trend does no harm"
    )
    if series.features:
        lines += section("concat", "from=input.calendar", "name=features")
    else:
        lines += section("reshape", "name=features")
    for _ in range(2):
        lines += section("connected", "output=128", "activation=relu")
        lines += without_blank_line(section("dropout", "rate=0.1"))
    # A join with one name in `from` takes the layer above as well.
    lines += section("concat", "from=features", comment="a direct way, for what is linear")
    lines += without_blank_line(section("connected"))
    small_gain = "start=0.01  # it starts from the level itself, which is hard to beat where a series wanders"
    lines += without_blank_line(section("scale", small_gain))
    return lines + section("restore", "from=input", *level_keys) + section("loss", "activation=mae")

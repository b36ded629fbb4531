"""The recipe for a series: a network on the latest steps, taken about their own level, and on the calendar."""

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
from netapix.data.series import SeriesSource, duplicate_time_share, fit_channel, read_times
from netapix.data.source import ReadOptions
from netapix.errors import ConfigError, DataError, counted, listing
from netapix.features.decimals import settle_decimals
from netapix.features.series.windows import Series, split_runs
from netapix.formats import npx
from netapix.formats.tables.table import Table
from netapix.recipes.recipe import InitOptions, Recipe, batch_for, section

UPDATES = 4000  # that a run aims for
MOST_SAMPLES = 1_500_000  # that it sees, unless that is under three epochs


def recipe(table: Table, settings: Settings, options: InitOptions) -> Recipe:
    if options.task not in (None, "numbers") or options.start or options.size:
        raise ConfigError(f"{table.source}: a series forecasts numbers, and takes no --task, --start or --size")
    ignored = list(table.resolve_list(options.ignore))
    table = settle_decimals(table, [name for name in table.names if name not in ignored], configured_decimal(settings))
    time = fit_time_column(table, table.resolve(settings.time or ""), settings.column_options)
    others = [name for name in table.names if name != time.name and name not in ignored]
    if not (
        targets := table.resolve_list(options.target) or tuple(name for name in others if table[name].is_numeric)[-1:]
    ):
        raise DataError(f"{table.source}: there is no column of numbers to forecast")
    if not options.target:
        notices.note(f"Forecasting the last column of numbers, '{targets[0]}'. Choose another with --target.")
    others = [name for name in others if name not in targets]
    keys = table.resolve_list(settings.series) or _series_keys(table, read_times(table, time, options.skip_bad), others)
    declared = declared_kinds(table, settings)
    channels = {name: fit_channel(table, name, declared.get(name)) for name in others if name not in keys}
    chosen: dict[str, Any] = {"target": ",".join(targets), "series": ",".join(keys)}
    chosen["ignore"] = ",".join([*ignored, *(name for name, column in channels.items() if not column)])
    chosen |= {
        kind.key: ",".join(name for name, column in channels.items() if type(column) is kind) for kind in COLUMN_KINDS
    }
    chosen = {name: value for name, value in chosen.items() if value}
    source = SeriesSource(table, ReadOptions(dataclasses.replace(settings, **chosen), options.skip_bad))
    series = source.series
    samples = source.load(source.task)
    notices.note(
        f"A step is {series.clock}. A forecast goes by the last {series.window} of "
        f"{listing([column.name for column in series.channels], 20)}"
        + (f", and by the calendar ({', '.join(series.features)})." if series.features else ".")
    )
    if "ignore" in chosen:
        notices.note(f"Left out: {chosen['ignore']}.")
    lines = [f"{name}={npx.quote(value)}" for name, value in chosen.items()]
    lines += [f"horizon={series.horizon}  # steps to forecast", f"window={series.window}  # steps that it goes by"]
    summary = f"{counted(len(samples), 'sample')}, each from {series.window} steps to the next {series.horizon}"
    return Recipe(len(samples), summary, lines + _network(series, samples), source.task)


def _series_keys(table: Table, times: Array, among: list[str]) -> tuple[str, ...]:
    """The fewest columns that tell apart the rows which share a time."""
    if duplicate_time_share(table, times, ()) < 0.4:
        return ()
    few = [name for name in among if 1 < table[name].text.n_unique() <= len(table) / 5]
    few.sort(key=lambda name: table[name].is_numeric)
    for keys in itertools.chain(*(itertools.combinations(few[:8], count) for count in (1, 2))):
        runs = list(split_runs(table, times, keys))
        if duplicate_time_share(table, times, keys) < 0.02 and np.median([len(run.rows) for run in runs]) >= 5:
            notices.note(f"{listing(keys)} names {len(runs):,} separate series, which one network learns together.")
            return keys
    return ()


def _network(series: Series, samples: Samples) -> list[str]:
    count = len(samples)
    batch = batch_for(len(samples), 64 if len(samples) < 30_000 else 256)
    epochs = max(3, min(200, math.ceil(UPDATES * batch / count), MOST_SAMPLES // count))
    some = slice(None, None, max(1, count // 2000))
    window = samples.first_input[some, : series.window_spec.size].reshape(-1, *series.window_spec.shape)[..., 0]
    wanders = np.nanmean(abs(samples.targets[some, 0] - window[:, -1])) < 0.6 * np.nanmean(
        abs(samples.targets[some, 0] - window.mean(axis=1))
    )
    level = [f"channels={series.targets}", f"level={'last' if wanders else 'mean'}"]
    lines = [f"epochs={epochs}  # passes over the data", f"batch={batch}"]
    lines += [
        "validation=10%  # the latest stretch" if count >= 20 else "validation=0  # too few samples to hold any out"
    ]
    lines += [
        "learning=adamw",
        "eta=0.003  # the peak learning rate",
        "schedule=cosine",
        "warmup=0.05",
        "decay=0.3",
        "decay_biases=0",
        "average=0.99",
    ]
    lines += section("centre  # takes each window about its own level, so that a trend does no harm", *level)
    lines += section("concat", "from=input.calendar") if series.features else section("reshape")
    lines += ["name=features"]
    for _ in range(2):
        lines += [*section("connected", "output=128", "activation=relu"), "[dropout]", "rate=0.1"]
    lines += [
        *section("concat  # a direct way, for what is linear", "from=features"),
        "[connected]",
        "[scale]",
        "start=0.01  # it starts from the level itself, which is hard to beat where a series wanders",
    ]
    return lines + section("restore", "from=input", *level) + section("loss", "activation=mae")

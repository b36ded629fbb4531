"""`SeriesSource`: a table with a time column as sliding windows. Each step with enough history is a sample.

A `Series` is the schema, and a `Timeline` is one series' rows, each with its index on a grid of steps. A forecast's
*start* is the index of its first step. The *history* is another table, with the rows that come before this one's.
"""

import zlib
from collections.abc import Sequence

import numpy as np

from netapix import notices
from netapix.backends.types import Array
from netapix.data import schema, series_starts
from netapix.data.samples import Samples
from netapix.data.series_schema import fit_columns_and_clock, fit_window
from netapix.data.source import ReadOptions, Source
from netapix.errors import DataError, format_list, pluralize
from netapix.features.decimals import infer_decimals
from netapix.features.diagnostics import TableDiagnostics
from netapix.features.series.backtest import Backtest
from netapix.features.series.forecast import Forecast
from netapix.features.series.input import SeriesInput
from netapix.features.series.reading import read_timelines
from netapix.features.series.schema import Series
from netapix.features.series.timelines import Timeline
from netapix.features.series.windows import cut_samples, cut_targets
from netapix.features.task import Task
from netapix.formats.tables.table import DataTable
from netapix.spec import Spec
from netapix.streams import block_slices, spill_to_disk


class SeriesSource(Source):
    """A table of one or more time series. Its schema is a trained model's, or else is fitted on the table."""

    table: DataTable
    series: Series  # the schema that the timelines were last read by
    timelines: list[Timeline]

    def __init__(self, table: DataTable, options: ReadOptions, history: DataTable | None = None) -> None:
        self.name = str(table.source)
        self._options = options
        self._history = history
        if options.task and isinstance(options.task.input, SeriesInput):
            self.table = self._apply_decimals(self._with_trained_targets(table, options.task), options.task)
            if history is not None:
                has_trained_targets = all(map(history.has_column, options.task.target.columns))
                history = history if has_trained_targets else self._with_trained_targets(history, options.task)
                self._history = self._apply_decimals(history, options.task)
            self._read_timelines(options.task.input.series)
        else:
            self._fit_new_schema(table)
        self.task = _task_for(self.series, options.settings.quantiles or ())

    def _with_trained_targets(self, table: DataTable, task: Task) -> DataTable:
        """The table with the targets that the settings name under the model's names, if it lacks those."""
        names = table.resolve_list(self._options.settings.target)
        trained_names = task.target.columns
        present = [table.resolve(name) for name in trained_names if table.has_column(name)]
        if set(names) == set(present) and len(present) == len(trained_names):
            return table
        if present or len(names) != len(trained_names):
            raise DataError(f"{self.name}: this model forecasts {format_list(trained_names)}, and so no other target")
        return table.renamed(dict(zip(names, trained_names, strict=True)))

    def _apply_decimals(self, table: DataTable, task: Task) -> DataTable:
        decimal = schema.configured_decimal(self._options.settings)  # which overrides the model's
        return infer_decimals(table, task.columns, decimal) if decimal else task.apply_decimals(table)

    def _fit_new_schema(self, table: DataTable) -> None:
        settings = self._options.settings
        ignored = table.resolve_list(settings.ignore)
        used_columns = [name for name in table.names if name not in ignored]
        self.table = infer_decimals(table, used_columns, schema.configured_decimal(settings))
        self._read_timelines(fit_columns_and_clock(self.table, settings, self._options.skip_bad))
        self.series = fit_window(self.series, self.timelines, settings)

    def _read_timelines(self, series: Series) -> None:
        """Adopt a schema, and read the table by it into one timeline for each series."""
        self.series = series
        self._warnings: list[str] = []
        self.timelines = self._timelines_of(self.table)
        if self._history is not None:
            self.timelines = _with_history(self.timelines, self._timelines_of(self._history), self._options.once)
            self._check_history(str(self._history.source))

    def _timelines_of(self, table: DataTable) -> list[Timeline]:
        diagnostics = TableDiagnostics(table, self._options.skip_bad)
        diagnostics.is_training = self._options.purpose == "train"
        timelines = read_timelines(self.series, table, diagnostics)
        self._warnings += diagnostics.summary()
        return timelines

    def _check_history(self, history_name: str) -> None:
        """Warn of series that the history does not lead up to. Validation data need not follow on the training data."""
        lacking = [timeline.title for timeline in self.timelines if not timeline.is_history.any()]
        if lacking and self._options.purpose == "evaluate":
            problem = f"{self.name}: {history_name} has no rows that come before those of {format_list(lacking)}"
            if len(lacking) == len(self.timelines):
                raise DataError(problem)
            self._warnings.append(problem)
        widest = max(self.timelines, key=_steps_after_history)
        missing_steps = _steps_after_history(widest)
        if missing_steps:
            gap = pluralize(missing_steps, "step")
            self._warnings.append(f"{self.name}: {widest.title} lacks {gap} after {history_name}, which count as gaps")

    # Samples

    def load(self, task: Task) -> Samples:
        """A sample for each step that can start a forecast: the window before it, and the targets from it on."""
        # After a warm start, the task may have the earlier model's schema.
        if isinstance(task.input, SeriesInput) and task.input.series != self.series:
            with notices.muted():
                self._read_timelines(task.input.series)
        series = self.series
        output_size = (self._options.task or self.task).target.spec.size
        if task.input.spec.size != series.size or task.target.spec.size != output_size:
            raise DataError(
                f"{self.name}: the network turns {task.input.spec.size} values into {task.target.spec.size}, "
                f"but the series has {series.size} and {output_size}; leave those sizes out of the config"
            )
        samples = self._cut_windows(task, self.forecast_starts())
        samples.validate_and_fingerprint(allow_missing_inputs=True, allow_missing_targets=True)
        if series.is_scaled_by_series:  # the last bits of a prior depend on the machine, and a run may move to another
            samples.fingerprint = _fingerprint(self.timelines)
        return samples

    def forecast_starts(self) -> list[Array]:
        """The starts of each timeline's samples. Raises if there are none at all."""
        if self._options.once:
            return self._single_starts()
        if self._options.purpose == "evaluate" and self._history is None:
            return self._starts_without_history()
        starts = []
        for timeline in self.timelines:
            if timeline.is_history.any():
                starts.append(series_starts.at_own_rows(timeline))
            elif self.series.is_scaled_by_series:
                starts.append(series_starts.after_short_history(self.series, timeline))
            else:
                starts.append(series_starts.after_full_history(self.series, timeline))
        self._require_any(starts)
        return starts

    def _starts_without_history(self) -> list[Array]:
        """A backtest's starts. It avoids short histories, which would blame the model for where the file begins."""
        series = self.series
        remedy = "; give the rows before these with --history"
        starts = [series_starts.after_full_history(series, timeline) for timeline in self.timelines]
        if series.is_scaled_by_series and not any(map(len, starts)):
            starts = [series_starts.after_short_history(series, timeline) for timeline in self.timelines]
            problem = f"the model goes by {series.min_history} steps, and these forecasts have fewer"
            self._warnings.append(f"{self.name}: {problem}{remedy}")
        self._require_any(starts, remedy)
        unscored = [timeline.title for timeline, steps in zip(self.timelines, starts, strict=True) if not len(steps)]
        if unscored:
            self._warnings.append(f"{self.name}: too few rows to score {format_list(unscored)}{remedy}")
        return starts

    def _single_starts(self) -> list[Array]:
        """The start of one forecast for each timeline, at the end of its history."""
        results = [series_starts.at_end_of_history(self.series, timeline) for timeline in self.timelines]
        starts = [steps for steps, _ in results]
        beyond_count = sum(count for _, count in results)
        reach = f"the {pluralize(self.series.horizon, 'step')} after the history"
        if not any(map(len, starts)):
            raise DataError(f"{self.name}: no value lies within {reach}")
        if beyond_count:
            self._warnings.append(f"{self.name}: left out {pluralize(beyond_count, 'row')} beyond {reach}")
        return starts

    def _require_any(self, starts: Sequence[Array], remedy: str = "") -> None:
        if not any(map(len, starts)):
            longest = max(len(timeline.rows) for timeline in self.timelines)
            raise DataError(
                f"{self.name}: a sample needs {self.series.window} earlier steps of {self.series.clock}, "
                f"and the longest series has {pluralize(longest, 'row')}{remedy}"
            )

    def _cut_windows(self, task: Task, starts: Sequence[Array]) -> Samples:
        """The samples at each timeline's `starts`. Their windows are written to disk a block at a time."""
        series = self.series
        width = series.size + series.context * series.targets
        blocks = []
        for timeline, steps in zip(self.timelines, starts, strict=True):
            blocks += [(timeline, steps[block]) for block in block_slices(len(steps), width)]
        windows = spill_to_disk((cut_samples(series, *block) for block in blocks), series.size, np.float64)
        times = np.concatenate([timeline.times_at(steps) for timeline, steps in blocks])
        lines = self.table.lines[np.concatenate([_first_rows(timeline, steps) for timeline, steps in blocks])]
        backtest = Backtest(
            series=series,
            timelines=self.timelines,
            series_indices=np.repeat(np.arange(len(starts)), list(map(len, starts))),
            starts=np.concatenate(starts),
            naive=series.naive_forecast(windows),
        )
        source = self.name
        step_length = series.clock.seconds or series.clock.step  # a clock without dates has no seconds
        return Samples(
            source,
            dict.fromkeys(task.inputs, windows),
            np.concatenate([cut_targets(series, *block) for block in blocks]),
            name_of=lambda row: f"{source}:{lines[row]} ({series.clock.format_time(times[row])})",
            times=times,
            backtest=backtest,
            target_lead=(series.horizon - 1) * step_length,  # how far past its time a sample's targets reach
            warnings=list(dict.fromkeys(self._warnings)),
        )


def _fingerprint(timelines: Sequence[Timeline]) -> int:
    """A CRC-32 of the values as they were read."""
    fingerprint = 0
    for timeline in timelines:
        for values in (timeline.times, timeline.values, timeline.static):
            fingerprint = zlib.crc32(np.nan_to_num(values, nan=np.inf).tobytes(), fingerprint)
    return fingerprint


def _task_for(series: Series, levels: Sequence[float]) -> Task:
    least_values = dict(zip(series.target_names, series.min_scales, strict=False))  # only with `scaling=series`
    target = Forecast(
        spec=Spec.of(series.horizon * series.targets * (1 + len(levels))),
        columns=series.target_names,
        levels=tuple(levels),
        has_prior=bool(series.prior),
        nonnegative=series.nonnegative,
        counts=tuple(name for name in series.nonnegative if least_values.get(name, 0) >= 1),
    )
    return Task.from_features(SeriesInput(spec=Spec.of(series.size), series=series), target=target)


def _with_history(timelines: Sequence[Timeline], history: Sequence[Timeline], once: bool) -> list[Timeline]:
    """Each timeline after the same series of the `history`, if that has it."""
    by_ids = {tuple(past.ids.values()): past.take(past.has_target) for past in history if past.has_target.any()}
    return [_joined(by_ids.get(tuple(timeline.ids.values())), timeline, once) for timeline in timelines]


def _joined(past: Timeline | None, timeline: Timeline, once: bool) -> Timeline:
    """The timeline after its `past`.

    Steps that both have stay the timeline's, unless that would leave no past, or the forecast is made `once` from the
    past's end.
    """
    if past is None:
        return timeline
    steps = past.locate(timeline)
    is_later = steps > past.step_indices[-1]
    is_earlier = past.step_indices < steps[0]
    if (is_later & timeline.has_target).any() and (once or not is_earlier.any()):
        return timeline.take(is_later).after(past)
    return timeline.after(past.take(is_earlier)) if is_earlier.any() else timeline


def _steps_after_history(timeline: Timeline) -> int:
    """The number of steps between a timeline's history and its own rows."""
    count = int(timeline.is_history.sum())
    return int(timeline.step_indices[count] - timeline.step_indices[count - 1]) - 1 if count else 0


def _first_rows(timeline: Timeline, starts: Array) -> Array:
    """The table's first row from each start on."""
    return timeline.rows[np.searchsorted(timeline.step_indices, starts)]

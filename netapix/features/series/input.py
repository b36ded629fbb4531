"""`SeriesInput`: the latest steps of a time series, as a network's input.

A *timeline* is one of a table's series on a regular grid of time steps, and a *window* is the steps that a forecast is
made from. A *warm start* trains on from the weights of an earlier model, whose input is `previous`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from netapix import notices
from netapix.backends.types import Array
from netapix.errors import format_list, pluralize
from netapix.features.base import InputFeature
from netapix.features.decimals import NumberFormat
from netapix.features.diagnostics import Diagnostics
from netapix.features.registry import to_dict
from netapix.features.rows import ArrayRows, Origin, Rows
from netapix.features.scaling import MAX_OFFSET, MIN_STD, SampleScaling, Scaling
from netapix.features.series.schema import Series
from netapix.features.series.time_column import Time
from netapix.features.series.timelines import Timeline, in_file_order, read_timelines
from netapix.features.series.windows import cut_samples
from netapix.features.table.category import Category
from netapix.features.table.column import Column, merge_number_formats
from netapix.features.table.number import Number
from netapix.spec import Spec

if TYPE_CHECKING:
    from netapix.formats.tables.table import DataTable

# A column that is constant in the training rows keeps its random weights. Its std is set to this many times its range,
# so that later values barely move the output.
UNLEARNT_DAMPING = 100
MAX_OFFSET_AFTER_TRAINING = 2**19  # scales from 0, at which float32 resolves a sixteenth of one


@dataclass(frozen=True, kw_only=True)
class SeriesInput(InputFeature):
    """A window of the latest steps, and what is known of the steps to forecast, in the layout of `Series`."""

    kind: ClassVar[str] = "series"
    query_form: ClassVar[str] = "series"  # what a request for a prediction holds

    series: Series
    needs_float64: bool = False  # some series lies so far from 0 that float32 would round its changes away

    @property
    def columns(self) -> tuple[str, ...]:
        series = self.series
        names = (column.name for column in (*series.channels, *series.static))
        return tuple(dict.fromkeys([*series.time_names, *names, *series.keys]))

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.float64) if self.needs_float64 else super().dtype

    def get_sample_scaling(self) -> SampleScaling | None:
        return self.series.input_scaling

    @property
    def has_schema(self) -> bool:
        """True: trained weights depend on the order of its channels and of their categories."""
        return True

    @property
    def imputes_missing(self) -> bool:
        """True: a missing value that no other step can fill becomes the training mean."""
        return True

    @property
    def number_formats(self) -> dict[str, NumberFormat]:
        return merge_number_formats([self.series.time, *self.series.channels, *self.series.static])

    def validate(self) -> None:
        super().validate()
        if self.series.size != self.spec.size:
            raise ValueError("its 'series' does not fit its shapes")

    def summary(self) -> dict[str, Any]:
        return super().summary() | {"series": to_dict(self.series)}

    def form_fields(self) -> list[dict[str, Any]]:
        series = self.series
        times = [series.time.replace(name=name) for name in series.time_names]
        keys = [Category(name=name) for name in series.keys]
        fields = {column.name: column.form_field() for column in (*times, *series.channels, *keys, *series.static)}
        return [field | {"future": True} if name in series.future else field for name, field in fields.items()]

    def parts(self) -> dict[str, Spec]:
        """The slices of a sample that a config can name, as in `from=input.calendar`."""
        return self.series.parts

    def column_indices(self) -> dict[str, Array]:
        """The indices of each column's values within a sample. The calendar features count as the time column's.

        Targets that are scaled by series are left out, since one series' values mean nothing in another's sample.
        """
        series = self.series
        columns = [*series.channels[len(series.min_scales) :], *series.static]
        indices = {column.name: series.column_indices(column).ravel() for column in columns}
        known_numbers = [column for column in series.future_columns if isinstance(column, Number)]
        for column, changes in zip(known_numbers, series.future_indices("changes").T, strict=True):
            indices[column.name] = np.append(indices[column.name], changes)
        if series.features:
            indices[series.time.name] = np.append(series.part_indices("calendar"), series.future_indices("calendar"))
        return indices

    # Training

    def fit(self, values: Array, rows: Array) -> Self:
        """Fit a scaling for each numeric column on the training windows' last steps, so that no target leaks."""
        series = self.series
        mean = np.zeros(self.spec.size)
        std = np.ones(self.spec.size)
        for column in (*series.channels[len(series.min_scales) :], *series.static):
            if isinstance(column, Number):
                indices = series.column_indices(column).ravel()
                numbers = values[rows, indices[0 if column in series.static else series.window - 1]]
                mean[indices], std[indices] = _channel_scale(column, numbers[~np.isnan(numbers)])
        return self.replace(
            scaling=Scaling.from_arrays(mean, std), needs_float64=self._has_offset_beyond(values, MAX_OFFSET)
        )

    def _has_offset_beyond(self, samples: Array, limit: float) -> bool:
        """True if any sample's level lies more than `limit` of its scales from 0."""
        levels, scales = np.split(samples[:, self.series.part_indices("units")], 2, axis=1)
        return bool((abs(levels) > limit * scales).any())

    def reuse_schema(self, previous: InputFeature) -> InputFeature:
        """A warm start's input to build the network with: `previous`, with its columns widened by this one's values.

        It is this input itself if the two differ in their `_layout`.
        """
        if not (isinstance(previous, SeriesInput) and _layout(self.series) == _layout(previous.series)):
            return self
        by_name = {column.name: column for column in (*self.series.channels, *self.series.static)}

        def widened(columns: tuple[Column, ...]) -> tuple[Column, ...]:
            return tuple(column.merge(by_name.get(column.name, column)) for column in columns)

        time = self.series.time
        if not isinstance(time, Time):  # whose pattern is that of the new data
            time = previous.series.time.merge(time)
        series = previous.series.replace(
            time=time,
            channels=widened(previous.series.channels),
            static=widened(previous.series.static),
            nonnegative=self.series.nonnegative,
            duplicates=self.series.duplicates,
        )
        return previous.replace(series=series)

    def warm_start(self, previous: InputFeature) -> InputFeature:
        """Reuse the warm-start model's input if it has the same columns. Warn if it forecast other targets."""
        if isinstance(previous, SeriesInput) and previous.series.target_names != self.series.target_names:
            previous_targets = format_list(previous.series.target_names)
            notices.warn(
                f"the starting weights forecast {previous_targets}, "
                f"and now learn {format_list(self.series.target_names)}"
            )
        return self.reuse_schema(previous) if set(previous.columns) == set(self.columns) else self

    # Reading

    def read_table(self, table: DataTable, diagnostics: Diagnostics) -> Rows:
        """Read one sample for each series, which forecasts the steps after its last value."""
        timelines = read_timelines(self.series, table, diagnostics)
        if self.series.keeps_file_order:
            timelines = [timelines[index] for index in in_file_order(timelines)]
        samples, origins = zip(*(self._latest_sample(timeline, diagnostics) for timeline in timelines), strict=True)
        if all(origin.problem for origin in origins):
            for origin in origins:
                diagnostics.reject(None, origin.rows[-1], origin.problem)
        diagnostics.restrict_warnings_to(np.concatenate([origin.rows for origin in origins]))
        return ArrayRows(np.stack(samples), origins=origins)

    def _latest_sample(self, timeline: Timeline, diagnostics: Diagnostics) -> tuple[Array, Origin]:
        """The sample that follows a series' last target value, and its origin. Without values, it is zeros."""
        series = self.series
        is_unknown = np.isnan(timeline.targets).all(axis=0)
        if is_unknown.all() or (is_unknown.any() and series.is_scaled_by_series):
            name = series.target_names[is_unknown.argmax()]
            problem = f"a forecast needs earlier values of {name}, and {timeline.title} has none"
            diagnostics.warn(None, timeline.rows[-1], problem)
            return np.zeros(series.size), Origin(timeline.rows[-1:], timeline.ids, (), problem)

        last_row = np.flatnonzero(timeline.has_target)[-1]
        start = int(timeline.step_indices[last_row]) + 1
        steps = start + np.arange(series.horizon)
        in_window = (start - series.window <= timeline.step_indices) & (timeline.step_indices < start)
        in_horizon = np.isin(timeline.step_indices, steps)
        named_row = timeline.rows[last_row]  # in messages

        observed_counts = (~np.isnan(timeline.targets[in_window])).sum(axis=0).tolist()
        for name, observed_steps in zip(series.target_names, observed_counts, strict=True):
            if observed_steps < series.window:
                subject = timeline.title if series.targets == 1 else f"'{name}' in {timeline.title}"
                diagnostics.warn(None, named_row, self._describe_shortfall(subject, observed_steps, start))
        length = start - int(timeline.step_indices[timeline.has_target][0])
        if series.window <= length < series.min_history:
            problem = f"the model goes by {series.min_history} steps, and {timeline.title} has {length}"
            diagnostics.warn(None, named_row, problem)
        if series.future:
            self._check_known_inputs(timeline, steps, named_row, diagnostics)
            rows = np.append(timeline.rows[in_horizon], timeline.rows[in_window])
        else:
            self._warn_of_unused_inputs(timeline.values[in_horizon], named_row, diagnostics)
            rows = timeline.rows[in_window]

        samples = cut_samples(series, timeline, np.array([start]))
        if not self.needs_float64 and self._has_offset_beyond(samples, MAX_OFFSET_AFTER_TRAINING):
            problem = f"{timeline.title} changes so little for its size that its forecast is rounded; train on it too"
            diagnostics.warn(None, named_row, problem)
        (sample,) = samples
        return sample, Origin(rows, timeline.ids, timeline.format_times(steps), timeline=timeline, start=start)

    def _check_known_inputs(self, timeline: Timeline, steps: Array, named_row: int, diagnostics: Diagnostics) -> None:
        """Reject a series that lacks a row for one of the `steps` to forecast, or a value that training always had."""
        series = self.series
        rows, has_row = timeline.latest_rows(steps)
        if not has_row.all():
            (time,) = timeline.format_times(steps[~has_row][:1])
            problem = (
                f"this model takes {format_list(series.future, 20)} for the {pluralize(len(steps), 'step')} after the "
                f"last value, and {timeline.title} has no row for {time}; add those rows, with "
                f"{format_list(series.target_names)} left empty"
            )
            diagnostics.reject(None, named_row, problem)
            return
        for column in series.future_columns:
            is_missing = np.isnan(timeline.values[rows, series.channel_indices[column.name][0]])
            if is_missing.all() or (is_missing.any() and not column.missing_share):
                (time,) = timeline.format_times(steps[is_missing][:1])
                problem = f"'{column.name}' must be known ahead, and {timeline.title} has no value for {time}"
                diagnostics.reject(None, named_row, problem)
            else:
                diagnostics.warn(column.name, timeline.rows[rows[is_missing]], "a gap, which takes the value before it")

    def _warn_of_unused_inputs(self, values_ahead: Array, named_row: int, diagnostics: Diagnostics) -> None:
        """Warn if the steps to forecast have values, as [row, channel], that their author may expect to count."""
        series = self.series
        names = []
        for column in series.channels[series.targets :]:
            values = values_ahead[:, series.channel_indices[column.name]]
            is_given = values == 1 if isinstance(column, Category) else ~np.isnan(values)
            if is_given.any():
                names.append(column.name)
        if names:
            problem = f"the values of {format_list(names)} in the steps to forecast are not used; `init --future` would"
            diagnostics.warn(None, named_row, problem)

    def _describe_shortfall(self, subject: str, observed_steps: int, series_length: int) -> str:
        """The warning for a window with unobserved steps: that the series is short, or that some are filled in."""
        window = self.series.window
        is_mostly_missing = 2 * observed_steps < window
        if series_length < window or is_mostly_missing:
            return f"the model goes by {self.series.min_history} steps, and {subject} has {observed_steps}"
        missing = f"{window - observed_steps} of its last {window} steps"
        return f"{subject} lacks {missing}, which are filled in"

    def check_array(self, values: Array, diagnostics: Diagnostics) -> None:
        """Warn of missing values in windows that came as an array, and not from a table."""
        has_missing = np.isnan(values).sum(axis=1) > 0
        diagnostics.warn(None, has_missing, "this window has gaps, which are taken as the training mean")


def _layout(series: Series) -> tuple[object, ...]:
    """What two schemas must share for one to stand in for the other."""
    columns = series.time.name, set(series.keys), series.target_names, set(series.future)
    steps = series.window, series.horizon, series.clock.seconds or series.clock.step, series.period
    return *columns, *steps, {column.name for column in series.static}, series.is_scaled_by_series, series.prior


def _channel_scale(column: Number, values: Array) -> tuple[float, float]:
    """The mean and std of a column's training `values`, or else a scale that keeps its later values small."""
    low, high = column.bounds or (0.0, 0.0)  # over all the table's rows, including those that are held out
    mean = values.mean(dtype=float) if len(values) else (low + high) / 2
    std = values.std(dtype=float) if len(values) else 0.0
    if std > MIN_STD:
        return mean, std
    is_constant_throughout = high - low <= MIN_STD
    if is_constant_throughout:
        return mean, 1.0
    notices.warn(
        f"'{column.name}' varies only in the latest rows, which are not trained on, so nothing is learnt from it; "
        "add it to ignore= in [config]"
    )
    return mean, UNLEARNT_DAMPING * (high - low)

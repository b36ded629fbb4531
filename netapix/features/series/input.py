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
from netapix.errors import format_list
from netapix.features.base import InputFeature
from netapix.features.decimals import NumberFormat
from netapix.features.diagnostics import Diagnostics
from netapix.features.registry import to_dict
from netapix.features.rows import ArrayRows, Origin, Rows
from netapix.features.scaling import MIN_STD, Scaling
from netapix.features.series.windows import Series, Timeline
from netapix.features.table.category import Category
from netapix.features.table.column import merge_number_formats
from netapix.features.table.number import Number
from netapix.spec import Spec

if TYPE_CHECKING:
    from netapix.formats.tables.table import DataTable

# A column that is constant in the training rows keeps its random weights. Its std is set to this many times its range,
# so that later values barely move the output.
UNLEARNT_DAMPING = 100


@dataclass(frozen=True, kw_only=True)
class SeriesInput(InputFeature):
    """A window of the latest steps as [step, channel] flattened, followed by the next step's calendar features."""

    kind: ClassVar[str] = "series"
    query_form: ClassVar[str] = "series"  # what a request for a prediction holds

    # The schema. Its `keys` are the columns that tell one series from another, and its `channels` are the columns of
    # values, of which the first `targets` are forecast. `widths` is each one's number of values in a step.
    series: Series

    @property
    def columns(self) -> tuple[str, ...]:
        return self.series.time.name, *(column.name for column in self.series.channels), *self.series.keys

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
        return merge_number_formats([self.series.time, *self.series.channels])

    def validate(self) -> None:
        super().validate()
        if self.series.size != self.spec.size:
            raise ValueError("its 'series' does not fit its shapes")

    def summary(self) -> dict[str, Any]:
        return super().summary() | {"series": to_dict(self.series)}

    def form_fields(self) -> list[dict[str, Any]]:
        keys = (Category(name=name) for name in self.series.keys)
        return [column.form_field() for column in (self.series.time, *self.series.channels, *keys)]

    def parts(self) -> dict[str, Spec]:
        """The two slices of a sample that a config can name, as in `from=input.calendar`."""
        window = self.series.window_spec
        return {"window": window, "calendar": Spec.of(self.series.size - window.size)}

    def column_indices(self) -> dict[str, Array]:
        """The indices of each column's values within a sample. The calendar features count as the time column's."""
        series = self.series
        window = np.arange(series.window_spec.size).reshape(series.window_spec.shape)
        by_channel = np.split(window, np.cumsum(series.widths), axis=1)
        # The last part is the channel that flags imputed steps, which belongs to no column.
        indices = {column.name: part.ravel() for column, part in zip(series.channels, by_channel, strict=False)}
        has_calendar = bool(series.features)
        if has_calendar:
            indices[series.time.name] = np.arange(window.size, self.spec.size)
        return indices

    # Training

    def fit(self, values: Array, rows: Array) -> Self:
        """Fit a scaling for each numeric column on the training windows' last steps, so that no target leaks."""
        step_count, channel_count = self.series.window_spec.shape
        window_size = step_count * channel_count
        last_steps = values[rows, window_size - channel_count : window_size]
        mean = np.zeros(self.spec.size)
        std = np.ones(self.spec.size)
        channel = 0
        for column, width in zip(self.series.channels, self.series.widths, strict=True):
            if isinstance(column, Number):
                numbers = last_steps[:, channel]
                in_every_step = slice(channel, window_size, channel_count)
                mean[in_every_step], std[in_every_step] = _channel_scale(column, numbers[~np.isnan(numbers)])
            channel += width
        return self.replace(scaling=Scaling.from_arrays(mean, std))

    def reuse_schema(self, previous: InputFeature) -> InputFeature:
        """A warm start's input to build the network with: `previous`, with its columns widened by this one's values.

        It is this input itself if the two differ in their time column, keys, targets, window, horizon or clock.
        """
        if not (isinstance(previous, SeriesInput) and _layout(self.series) == _layout(previous.series)):
            return self
        by_name = {column.name: column for column in self.series.channels}
        channels = tuple(column.merge(by_name.get(column.name, column)) for column in previous.series.channels)
        time = previous.series.time.merge(self.series.time)
        return previous.replace(series=previous.series.replace(time=time, channels=channels))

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
        """Read one sample for each series: the window that forecasts the steps after its last value."""
        timelines = self.series.timelines(table, diagnostics)
        samples, origins = zip(*(self._latest_window(timeline, diagnostics) for timeline in timelines), strict=True)
        diagnostics.restrict_warnings_to(np.concatenate([origin.rows for origin in origins]))
        return ArrayRows(np.stack(samples), origins=origins)

    def _latest_window(self, timeline: Timeline, diagnostics: Diagnostics) -> tuple[Array, Origin]:
        """The sample that ends at a series' last target value, and its origin: its rows, ids and forecast times.

        A series without any target value is rejected, and gets a sample of zeros.
        """
        series = self.series
        title = f"series {format_list(list(timeline.ids.values()))}" if timeline.ids else "this series"
        # Trailing rows without a target are the steps to forecast, so the window ends before them.
        rows_with_target = np.flatnonzero(~np.isnan(timeline.values[:, : series.targets]).all(axis=1))
        if not len(rows_with_target):
            problem = f"a forecast needs earlier values of {series.channels[0].name}, and {title} has none"
            diagnostics.reject(None, timeline.rows[-1], problem)
            return np.zeros(series.size), Origin(timeline.rows[-1:], timeline.ids, ())
        timeline = timeline.head(rows_with_target[-1] + 1)
        next_step = timeline.step_indices[-1] + 1
        in_window = timeline.step_indices >= next_step - series.window

        is_observed = ~np.isnan(timeline.values[in_window, : series.targets])
        for name, observed_steps in zip(series.target_names, is_observed.sum(axis=0).tolist(), strict=True):
            if observed_steps < series.window:
                subject = title if series.targets == 1 else f"'{name}' in {title}"
                diagnostics.warn(None, timeline.rows[-1], self._describe_shortfall(subject, observed_steps, next_step))

        forecast_times = series.clock.times_after(timeline.times[-1], np.arange(1, series.horizon + 1))
        (sample,) = series.windows(timeline, np.array([next_step]), forecast_times[:1])
        steps = [series.clock.format_time(time) for time in forecast_times]
        return sample, Origin(timeline.rows[in_window], timeline.ids, steps)

    def _describe_shortfall(self, subject: str, observed_steps: int, series_length: int) -> str:
        """The warning for a window with unobserved steps: that the series is short, or that some are filled in."""
        window = self.series.window
        is_mostly_missing = 2 * observed_steps < window
        if series_length < window or is_mostly_missing:
            return f"the model goes by {window} steps, and {subject} has {observed_steps}"
        missing = f"{window - observed_steps} of its last {window} steps"
        return f"{subject} lacks {missing}, which are filled in"

    def check_array(self, values: Array, diagnostics: Diagnostics) -> None:
        """Warn of missing values in windows that came as an array, and not from a table."""
        has_missing = np.isnan(values).sum(axis=1) > 0
        diagnostics.warn(None, has_missing, "this window has gaps, which are taken as the training mean")


def _layout(series: Series) -> tuple[object, ...]:
    """What two schemas must share for one to stand in for the other."""
    return series.time.name, set(series.keys), series.target_names, series.window, series.horizon, series.clock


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

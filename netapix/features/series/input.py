"""`SeriesInput`: the latest steps of a time series, as a network's input.

A *window* is the steps that a forecast is made from. A *warm start* trains on from the weights of an earlier model,
whose input is `previous`.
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
from netapix.features.rows import Rows
from netapix.features.scaling import MAX_OFFSET, MIN_STD, SampleScaling, Scaling
from netapix.features.series.latest import read_latest
from netapix.features.series.schema import Series
from netapix.features.series.time_column import Time
from netapix.features.table.category import Category
from netapix.features.table.column import Column, merge_number_formats
from netapix.features.table.number import Number
from netapix.spec import Spec

if TYPE_CHECKING:
    from netapix.formats.tables.table import DataTable

# A column that is constant in the training rows keeps its random weights. Its std is set to this many times its range,
# so that later values barely move the output.
UNLEARNT_DAMPING = 100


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
            scaling=Scaling.from_arrays(mean, std), needs_float64=series.largest_offset(values) > MAX_OFFSET
        )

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
        return read_latest(self.series, table, diagnostics, is_float32=not self.needs_float64)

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
    if std > MIN_STD and np.ptp(values):  # the std of a constant need not round to 0
        return mean, std
    is_constant_throughout = high - low <= MIN_STD
    if is_constant_throughout:
        return mean, 1.0
    notices.warn(
        f"'{column.name}' varies only in the latest rows, which are not trained on, so nothing is learnt from it; "
        "add it to ignore= in [config]"
    )
    return mean, UNLEARNT_DAMPING * (high - low)

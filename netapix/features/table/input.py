"""A table's numbers, booleans, dates and categories, as one input."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np

from netapix import notices
from netapix.backends.types import Array
from netapix.errors import DataError, format_list
from netapix.features.base import InputFeature, iter_blocks
from netapix.features.decimals import NumberFormat, infer_decimals
from netapix.features.diagnostics import Diagnostics
from netapix.features.rows import ArrayRows, Rows
from netapix.features.scaling import MIN_STD, Scaling
from netapix.features.table.category import Category
from netapix.features.table.column import NEWLY_MISSING_WARNING, Column, column_slices, merge_number_formats
from netapix.features.table.number import Number
from netapix.nn.layer import Layer
from netapix.nn.layers.table import Table as TableLayer
from netapix.spec import Spec

if TYPE_CHECKING:
    from netapix.formats.tables.table import DataTable

KIND_ORDER = ("number", "boolean", "date", "category")  # the order of the columns in a sample
MAX_FITTED_ROWS = 100_000  # a sample of this size is plenty for a median


class _Limits(NamedTuple):
    """The plausible values of all columns as arrays, so that a wide table is checked in one step."""

    starts: Array  # the index of each column's first value in a sample
    low: Array
    high: Array
    is_complete: Array  # True where training had no missing value


@dataclass(frozen=True, kw_only=True)
class TableInput(InputFeature):
    """A table's columns as one vector: the scaled numbers, and then the categories' indices.

    Missing values stay NaN, and a `[table]` layer encodes both those and the indices. A `plain` table has only numbers,
    and needs no such layer: its missing values are imputed with the column's mean.
    """

    kind: ClassVar[str] = "table"
    layer_hint: ClassVar[str] = "a [table]"  # what a message advises if no layer takes it

    schema: tuple[Column, ...]
    plain: bool = False

    @staticmethod
    def from_columns(columns: Sequence[Column], plain: bool = False) -> TableInput:
        schema = tuple(sorted(columns, key=lambda column: KIND_ORDER.index(column.kind)))
        return TableInput(spec=Spec.of(sum(column.width for column in schema)), schema=schema, plain=plain)

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.schema)

    @property
    def has_schema(self) -> bool:
        """True if trained weights depend on how its columns are encoded, such as on the categories' indices."""
        return not self.plain

    @property
    def imputes_missing(self) -> bool:
        """True if NaN becomes 0 after scaling, which is the column's mean. Without a scaling, no mean is known."""
        return self.plain and self.scaling is not None

    @property
    def number_formats(self) -> dict[str, NumberFormat]:
        return merge_number_formats(self.schema)

    @functools.cached_property
    def category_sizes(self) -> tuple[int, ...]:
        """The one-hot size of each categorical column, with a position for rare and unknown categories."""
        return tuple(len(column.encoded_values) + 1 for column in self.schema if isinstance(column, Category))

    @property
    def number_count(self) -> int:
        return self.spec.size - len(self.category_sizes)

    def validate(self) -> None:
        super().validate()
        if sum(column.width for column in self.schema) != self.spec.size or len(set(self.columns)) < len(self.schema):
            raise ValueError("its 'columns' do not fit its shapes")

    def summary(self) -> dict[str, Any]:
        kinds = None if self.plain else [column.summary() for column in self.schema]
        return super().summary() | {"kinds": kinds}

    def describe_columns(self, count: int) -> dict[str, str]:
        return {column.name: column.describe(count) for column in self.schema}

    def form_fields(self) -> list[dict[str, Any]]:
        return [column.form_field() for column in self.schema]

    def column_indices(self) -> dict[str, Array]:
        return {column.name: np.arange(span.start, span.stop) for column, span in column_slices(self.schema)}

    # Reading

    def read_table(self, table: DataTable, diagnostics: Diagnostics) -> Rows:
        """Read the columns side by side as [row, value], unscaled. Problems go into `diagnostics`."""
        width = sum(column.width for column in self.schema)
        if width != self.spec.size:
            raise DataError(
                f"{table.source}: the network takes {self.spec.size} inputs, but there are {len(self.schema)} columns: "
                f"{format_list(self.columns)}"
            )
        table.prefetch(column.name for column in self.schema if isinstance(column, Category))
        values = np.empty((len(table), width))
        is_empty = np.ones(len(table), bool)
        cannot_impute = self.plain and self.fitted and not self.scaling  # trained on unscaled values, so no means
        for column, span in column_slices(self.schema):
            values[:, span] = column.transform(table, diagnostics)
            is_missing = column.is_missing(table, values[:, span])
            is_empty &= is_missing
            if cannot_impute:
                problem = "is a gap, which this network has no value for"
                diagnostics.reject(column.name, is_missing & ~diagnostics.failed, problem)
            else:
                column.warn_of_missing(is_missing, diagnostics)
        return ArrayRows(values, is_empty)

    def check_array(self, values: Array, diagnostics: Diagnostics) -> None:
        """Warn of outliers, new missing values and bad category indices in a [sample, value] array from a user."""
        self._check_ranges(values, diagnostics)
        categories = [column for column in self.schema if isinstance(column, Category)]
        for column, indices in zip(categories, values[:, self.number_count :].T, strict=True):
            column.check_indices(indices, diagnostics)

    def _check_ranges(self, values: Array, diagnostics: Diagnostics) -> None:
        limits = self._limits
        first_values = values[:, limits.starts]
        is_outlier = (first_values < limits.low) | (first_values > limits.high)
        is_newly_missing = np.isnan(first_values) & limits.is_complete
        problems = {"far outside the range of the training data": is_outlier, NEWLY_MISSING_WARNING: is_newly_missing}
        for problem, mask in problems.items():
            for index in np.flatnonzero(mask.any(axis=0)):
                text = f"value {limits.starts[index]}, which is taken as column '{self.columns[index]}', is {problem}"
                diagnostics.warn(None, mask[:, index], text)

    @functools.cached_property
    def _limits(self) -> _Limits:
        starts = np.array([span.start for _, span in column_slices(self.schema)])
        low, high = np.transpose([column.plausible_range for column in self.schema])
        is_complete = np.array([column.missing_share == 0 for column in self.schema])
        return _Limits(starts, low, high, is_complete)

    # Training

    def fit(self, values: Array, rows: Array) -> Self:
        """Fit the numbers' scaling: as StandardScaler for a plain table, and else as RobustScaler."""
        if self.plain:
            return self.replace(scaling=self._merge_scaling(Scaling.fit(iter_blocks(values, rows))))
        rows = rows[:: max(1, len(rows) // MAX_FITTED_ROWS)]
        centres = np.zeros(self.spec.size)
        spreads = np.ones(self.spec.size)
        for index in range(self.number_count):
            centres[index], spreads[index] = _robust_scale(values[rows, index])
        return self.replace(scaling=self._merge_scaling(Scaling.from_arrays(centres, spreads)))

    def _merge_scaling(self, scaling: Scaling) -> Scaling:
        """Use the newly fitted `scaling` only for the columns that `warm_start` has left as NaN."""
        if not self.scaling:
            return scaling
        is_new = np.isnan(self.scaling.mean)
        return Scaling.from_arrays(*np.where(is_new, scaling.arrays, self.scaling.arrays))

    def check_mixup(self) -> None:
        if self.category_sizes:
            notices.warn("mixup blends the numbers of categories into none at all; remove it, or those columns")

    def reuse_schema(self, previous: InputFeature) -> InputFeature:
        """Return the warm-start model's input, `previous`, whose columns also accept the values in this data."""
        if not isinstance(previous, TableInput):
            return previous
        by_name = {column.name: column for column in self.schema}
        schema = (column.merge(by_name.get(column.name, column)) for column in previous.schema)
        return previous.replace(schema=tuple(schema))

    def warm_start(self, previous: InputFeature) -> InputFeature:
        """Take over the schema of the warm-start model's input, `previous`, if it still fits.

        Otherwise warn, and keep at most the scaling of the columns that both have.
        """
        if not previous.columns:
            return self.replace(fitted=True)  # the weights learnt unscaled values, so `fit` must be skipped
        has_all_columns = set(previous.columns) <= set(self.columns)
        if isinstance(previous, TableInput) and has_all_columns and previous.plain == self.plain:
            return self.reuse_schema(previous).replace(spec=self.spec)

        if set(previous.columns) == set(self.columns):
            notices.warn("the starting weights read these columns in another way, since gaps or their kinds differ")
        else:
            before = format_list(previous.columns)
            notices.warn(f"the starting weights took the columns {before}, and now take {format_list(self.columns)}")
        has_one_value_per_column = len(previous.columns) == len(self.columns) == self.spec.size
        if not (previous.scaling and has_one_value_per_column):
            return self

        # Shared columns keep their scaling. New ones get NaN, which `fit` replaces.
        scales = dict(zip(previous.columns, np.transpose(previous.scaling.arrays), strict=True))
        mean, std = np.transpose([scales.get(name, (np.nan, np.nan)) for name in self.columns])
        return self.replace(scaling=Scaling.from_arrays(mean, std))

    # In a network

    def configure(self, layer: Layer) -> Layer:
        """Give a `[table]` layer the sizes of the categorical columns, and the bins that each number can fill."""
        if not isinstance(layer, TableLayer) or self.plain:
            return layer
        has_rare = any(isinstance(column, Category) and column.encoded_count is not None for column in self.schema)
        layer = dataclasses.replace(layer, categories=self.category_sizes or None, rare=has_rare or layer.rare)
        if layer.edges != "capped":
            return layer
        bin_counts = []
        for column in self.schema[: len(self.schema) - len(self.category_sizes)]:
            fillable = layer.bins if column.distinct_count is None else max(1, column.distinct_count - 1)
            bin_counts += [min(layer.bins, fillable)] * column.width
        has_fewer = any(count < layer.bins for count in bin_counts)
        return dataclasses.replace(layer, bin_counts=tuple(bin_counts) if has_fewer else None)

    def adapter(self, layer: Layer) -> Layer | None:
        """The `[table]` layer to insert before a `layer` that would otherwise get NaN and raw category indices."""
        return None if self.plain else self.configure(TableLayer())


def _robust_scale(values: Array) -> tuple[float, float]:
    """The median and the interquartile range, since one mistyped value would ruin a mean and a standard deviation."""
    values = values[~np.isnan(values)]
    if not len(values):
        return 0.0, 1.0
    minimum, lower_quartile, median, upper_quartile, maximum = np.quantile(values, [0, 0.25, 0.5, 0.75, 1]).tolist()
    for spread in (upper_quartile - lower_quartile, (maximum - minimum) / 2):  # the first is 0 if most are equal
        if spread > MIN_STD:
            return median, spread
    return median, 1.0


def read_in_order(table: DataTable, spec: Spec, diagnostics: Diagnostics) -> Rows:
    """Read every column as a number, by position, for a network that stores no column names."""
    table = infer_decimals(table, table.names)
    schema = tuple(Number(name=name, decimal=table.decimals.get(name)) for name in table.names)
    return TableInput(spec=spec, schema=schema, plain=True, fitted=True).read_table(table, diagnostics)

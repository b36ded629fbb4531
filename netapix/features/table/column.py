"""`Column`, the base of all kinds of table column. Each is a transformer with `fit` and `transform`."""

from __future__ import annotations

import abc
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, TypeVar

import numpy as np

from netapix.backends.types import Array
from netapix.errors import pluralize
from netapix.features.decimals import NumberFormat
from netapix.features.diagnostics import Diagnostics
from netapix.features.registry import Registered, to_dict

if TYPE_CHECKING:
    from netapix.formats.tables.table import DataTable

C = TypeVar("C", bound="Column")
Bounds = tuple[float, float]
NEWLY_MISSING_WARNING = "a gap, which training never saw there"
DEFAULT_MISSING_SHARE = 0.5  # for a legacy model, which did not store one
MIN_PLAUSIBLE_PROBABILITY = 1e-3  # a wholly empty column that is less likely than this gets a warning


class ColumnOptions(NamedTuple):
    """The keys of [config] that bear on how a column is read."""

    day_first: bool | None = None
    word_grams: int = 2
    letter_grams: int = 0
    text_length: int = 0
    vocabulary: int = 100_000
    lookup: bool = False


@dataclass(frozen=True, kw_only=True)
class Column(Registered, abc.ABC):
    """One column's fitted schema, and the transform from its cells to numbers."""

    kinds: ClassVar[dict[str, type[Column]]] = {}
    key: ClassVar[str]  # the key of [config] that lists the columns of this kind

    name: str
    missing_share: float | None = None  # the share of training rows without a value; None in a legacy model
    distinct_count: int | None = None  # of a number's or a boolean's training values

    @classmethod
    @abc.abstractmethod
    def fit(cls, table: DataTable, name: str, options: ColumnOptions) -> Self:
        """Infer the schema of the column `name` from a training table."""

    @abc.abstractmethod
    def transform(self, table: DataTable, diagnostics: Diagnostics) -> Array:
        """Read the column as [row, width], with NaN where it is missing. Bad cells go into `diagnostics`."""

    @property
    def is_legacy(self) -> bool:
        """Whether it comes from a file of format version 1 or 2."""
        return self.missing_share is None

    @property
    def width(self) -> int:
        """The number of values that one cell becomes."""
        return 1

    @property
    def number_formats(self) -> dict[str, NumberFormat]:
        """`{name: format}` if its cells are read as numbers, and else empty."""
        return {}

    @property
    def plausible_range(self) -> Bounds:
        """The limits beyond which the first of a cell's `width` values is unlike anything in training."""
        return -np.inf, np.inf

    def is_missing(self, table: DataTable, values: Array) -> Array:
        """A mask of the rows that have no value. `values` is the result of `transform`."""
        return np.isnan(values[:, 0])

    def warn_of_missing(self, is_missing: Array, diagnostics: Diagnostics) -> None:
        """Warn of missing values if training had none, or if the whole column is missing and that is improbable."""
        if self.missing_share == 0:
            diagnostics.warn_unlike_training(self.name, is_missing, NEWLY_MISSING_WARNING)
        elif is_missing.all():
            probability = (self.missing_share or DEFAULT_MISSING_SHARE) ** len(is_missing)
            if probability < MIN_PLAUSIBLE_PROBABILITY:
                diagnostics.warn_unlike_training(self.name, is_missing, "a gap, as all of this column is empty")

    def merge(self, other: Column) -> Self:
        """Return a copy that also accepts the values of `other`, the same column fitted on further training data."""
        return self.replace(missing_share=max(self.missing_share or 0.0, other.missing_share or 0.0))

    def describe(self, row_count: int) -> str:
        """A description for `init` to print."""
        missing_count = round((self.missing_share or 0) * row_count)
        if not missing_count:
            return self.kind
        return f"{self.kind}, with {pluralize(missing_count, 'gap')}"

    def form_field(self) -> dict[str, Any]:
        """The column's field in the form that `netapix serve` shows."""
        return {"name": self.name, "kind": self.kind}

    def summary(self) -> dict[str, Any]:
        return to_dict(self)


@dataclass(frozen=True, kw_only=True)
class RangedColumn(Column, abc.ABC):
    """A column whose values have an order, so that one can lie far outside those of training."""

    bounds: Bounds | None = None  # the minimum and maximum in training

    @staticmethod
    def fit_statistics(values: Array) -> dict[str, Any]:
        """The fields `missing_share` and `bounds`, fitted on the training values."""
        present = values[np.isfinite(values)]
        bounds = (float(present.min()), float(present.max())) if len(present) else None
        return {"missing_share": 1 - len(present) / len(values), "bounds": bounds}

    @property
    def plausible_range(self) -> Bounds:
        """The training range, extended by its own length on each side."""
        if not self.bounds:
            return super().plausible_range
        low, high = self.bounds
        margin = high - low + 1e-6 * abs(high)
        return low - margin, high + margin

    def warn_of_outliers(self, values: Array, diagnostics: Diagnostics) -> None:
        low, high = self.plausible_range
        is_outlier = (values < low) | (values > high)
        diagnostics.warn_unlike_training(
            self.name, is_outlier, f"a {self.kind} far outside the range of the training data"
        )

    def merge(self, other: Column) -> Self:
        column = super().merge(other)
        if not (isinstance(other, RangedColumn) and self.bounds and other.bounds):
            return column
        low = min(self.bounds[0], other.bounds[0])
        high = max(self.bounds[1], other.bounds[1])
        return column.replace(bounds=(low, high))


def column_slices(columns: Sequence[C]) -> Iterator[tuple[C, slice]]:
    """Yield each column with its slice of a sample, in which they lie side by side."""
    start = 0
    for column in columns:
        yield column, slice(start, start + column.width)
        start += column.width


def merge_number_formats(columns: Iterable[Column]) -> dict[str, NumberFormat]:
    """The format of each of these columns that is read as numbers, by name."""
    formats: dict[str, NumberFormat] = {}
    for column in columns:
        formats |= column.number_formats
    return formats

"""What every kind of column does."""

from __future__ import annotations

import abc
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, TypeVar

import numpy as np

from netapix.backends.types import Array
from netapix.errors import counted
from netapix.features.decimals import NumberFormat
from netapix.features.findings import Findings
from netapix.features.registry import Registered, to_dict

if TYPE_CHECKING:
    from netapix.formats.tables.table import Table

C = TypeVar("C", bound="Column")
Bounds = tuple[float, float]
NEW_GAP = "a gap, which training never saw there"
ASSUMED_SHARE = 0.5  # of gaps, for a model that did not keep its own
UNLIKELY = 1e-3  # the chance of a column of nothing but gaps, below which that gets a warning


class ColumnOptions(NamedTuple):
    """The keys of [config] that bear on how a column is read."""

    day_first: bool | None = None
    word_grams: int = 2
    letter_grams: int = 0
    text_length: int = 0
    vocabulary: int = 100_000


@dataclass(frozen=True, kw_only=True)
class Column(Registered, abc.ABC):
    kinds: ClassVar[dict[str, type[Column]]] = {}
    key: ClassVar[str]  # of [config], which lists the columns of this kind

    name: str
    missing_share: float | None = None  # of the training rows; None in a model that did not keep it

    @classmethod
    @abc.abstractmethod
    def fit(cls, table: Table, name: str, options: ColumnOptions) -> Self:
        """With all that it must remember of this table to read any other alike."""

    @abc.abstractmethod
    def transform(self, table: Table, findings: Findings) -> Array:
        """[row, width], with NaN for a gap. A cell that is wrong or doubtful goes into `findings`."""

    @property
    def is_legacy(self) -> bool:
        """Whether it comes from a file of format version 1 or 2."""
        return self.missing_share is None

    @property
    def width(self) -> int:
        return 1

    @property
    def number_formats(self) -> dict[str, NumberFormat]:
        """Its name with its format, if it is read as numbers."""
        return {}

    @property
    def plausible_range(self) -> Bounds:
        """The limits beyond which its first value is unlike anything in training."""
        return -np.inf, np.inf

    def is_missing(self, table: Table, values: Array) -> Array:
        """A mask of the gaps, given what `transform` gave."""
        return np.isnan(values[:, 0])

    def warn_of_gaps(self, is_missing: Array, findings: Findings) -> None:
        if self.missing_share == 0:
            findings.warn_unlike_training(self.name, is_missing, NEW_GAP)
        elif is_missing.all() and (self.missing_share or ASSUMED_SHARE) ** len(is_missing) < UNLIKELY:
            findings.warn_unlike_training(self.name, is_missing, "a gap, as all of this column is empty")

    def widened(self, other: Column) -> Self:
        """With the range of values that it has in another table too, for a model that goes on to learn from that."""
        return self.replace(missing_share=max(self.missing_share or 0, other.missing_share or 0))

    def describe(self, count: int) -> str:
        """What `init` says of it, for a table of so many rows."""
        gaps = round((self.missing_share or 0) * count)
        return self.kind + (f", with {counted(gaps, 'gap')}" if gaps else "")

    def form_field(self) -> dict[str, Any]:
        return {"name": self.name, "kind": self.kind}

    def summary(self) -> dict[str, Any]:
        return to_dict(self)


@dataclass(frozen=True, kw_only=True)
class RangedColumn(Column, abc.ABC):
    """A column whose values have an order, so that one can lie far outside those of training."""

    bounds: Bounds | None = None  # the least and the greatest in training

    @staticmethod
    def measure(values: Array) -> dict[str, Any]:
        """Its fields, from the training values."""
        present = values[np.isfinite(values)]
        bounds = (float(present.min()), float(present.max())) if len(present) else None
        return {"missing_share": 1 - len(present) / len(values), "bounds": bounds}

    @property
    def plausible_range(self) -> Bounds:
        """The training range, and as much again on each side."""
        if not self.bounds:
            return super().plausible_range
        least, greatest = self.bounds
        margin = greatest - least + 1e-6 * abs(greatest)
        return least - margin, greatest + margin

    def warn_of_outliers(self, values: Array, findings: Findings) -> None:
        least, greatest = self.plausible_range
        is_far = (values < least) | (values > greatest)
        findings.warn_unlike_training(self.name, is_far, f"a {self.kind} far outside the range of the training data")

    def widened(self, other: Column) -> Self:
        column = super().widened(other)
        if isinstance(other, RangedColumn) and self.bounds and other.bounds:
            return column.replace(bounds=(min(self.bounds[0], other.bounds[0]), max(self.bounds[1], other.bounds[1])))
        return column


def column_slices(columns: Sequence[C]) -> Iterator[tuple[C, slice]]:
    """Where each column lies when they stand side by side."""
    stops = itertools.accumulate(column.width for column in columns)
    return ((column, slice(stop - column.width, stop)) for column, stop in zip(columns, stops, strict=True))
